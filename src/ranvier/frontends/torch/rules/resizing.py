"""Resizing, one axis at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ranvier.base.dtypes import Array
from ranvier.frontends.torch.registry import Call, aten, rule, widened
from ranvier.graph import build, library
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn


def _spatial(call: Call, scales: Sequence[Any]) -> list[tuple[int, int, float | None]]:
    """Each spatial axis, its new extent, and the input step for each output element if the user gave a factor."""
    count = len(call.shape) - 2
    if call.node.target._overloadname == "vec":  # type: ignore[union-attr]
        scales = scales[0] or [None] * count
    steps = [1 / scale if scale and scale > 0 else None for scale in scales]
    return list(zip(range(2, 2 + count), call.shape[2:], steps, strict=True))


def nearest(mode: Any, call: Call, x: Node, sizes: Sequence[int], *scales: Any) -> Node:
    for axis, size, step in _spatial(call, scales):
        # PyTorch's plain mode ignores the factor where the extent stays or doubles.
        obvious = mode == "floor" and size in (x.shape[axis], 2 * x.shape[axis])
        x = library.resize_nearest(x, axis, size, scale=None if obvious else step, mode=mode)
    return x


for _mode, _targets in {
    "floor": (aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d),
    "half_pixel": (aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d),
}.items():
    rule(*_targets)(partial(nearest, _mode))


@rule(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)
def linear(call: Call, x: Node, sizes: Sequence[int], align_corners: bool, *scales: Any) -> Any:
    if not x.dtype.is_float:
        return NotImplemented
    x = widened(x)
    for axis, size, step in _spatial(call, scales):
        if size == x.shape[axis]:
            continue
        if align_corners:
            x = library.resize_linear(x, axis, size, mode="align_corners")
        else:
            x = library.resize_linear(x, axis, size, scale=step, mode="half_pixel")
    return x


def _triangle(distance: Array) -> Array:
    weights: Array = np.maximum(0, 1 - np.abs(distance))
    return weights


def _cubic(distance: Array, slope: float) -> Array:
    """Keys' kernel, whose derivative at distance 1 is `slope`."""
    d = np.abs(distance)
    near, far = ((slope + 2) * d - (slope + 3)) * d * d + 1, slope * (((d - 5) * d + 8) * d - 4)
    return np.where(d < 1, near, np.where(d < 2, far, 0))


def _step(extent: int, size: int, step: float | None, align_corners: bool) -> float:
    if align_corners:
        return (extent - 1) / (size - 1) if size > 1 else 0
    return step or extent / size


def _resample(x: Node, axis: int, taps: Array, weights: Array) -> Node:
    """Output `i` is the sum over `j` of `weights[i, j]` times the input at `taps[i, j]`, clamped to the axis."""
    taken = library.take(x, build.constant(taps.clip(0, x.shape[axis] - 1).astype(np.int32)), axis)
    factors = build.broadcast(build.constant(weights.astype(x.dtype.numpy)), taken.shape, (axis, axis + 1))
    return build.reduce(Fn.ADD, build.multiply(taken, factors), [axis + 1])


@rule(aten.upsample_bicubic2d)
def bicubic(call: Call, x: Node, sizes: Sequence[int], align_corners: bool, *scales: Any) -> Any:
    if not x.dtype.is_float:
        return NotImplemented
    x = widened(x)
    for axis, size, given in _spatial(call, scales):
        step, outputs = _step(x.shape[axis], size, given, align_corners), np.arange(size)[:, None]
        centres = outputs * step if align_corners else (outputs + 0.5) * step - 0.5
        taps = np.floor(centres) + np.arange(-1, 3)
        x = _resample(x, axis, taps, _cubic(taps - centres, -0.75))
    return x


def antialiased(
    kernel: Callable[[Array], Array], radius: int, call: Call, x: Node, sizes: Any, align_corners: bool, *scales: Any
) -> Any:
    if not x.dtype.is_float:
        return NotImplemented
    x = widened(x)
    for axis, size, given in _spatial(call, scales):
        extent = x.shape[axis]
        if size == extent:
            continue
        step = _step(extent, size, given, align_corners)
        stretch = max(step, 1)
        centres = (np.arange(size)[:, None] + 0.5) * step
        firsts = np.maximum(np.floor(centres - radius * stretch + 0.5), 0)
        stops = np.minimum(np.floor(centres + radius * stretch + 0.5), extent)
        taps = firsts + np.arange((stops - firsts).max())
        weights = kernel((taps - centres + 0.5) / stretch) * (taps < stops)
        x = _resample(x, axis, taps, weights / weights.sum(1, keepdims=True))
    return x


rule(aten._upsample_bilinear2d_aa)(partial(antialiased, _triangle, 1))
rule(aten._upsample_bicubic2d_aa)(partial(antialiased, partial(_cubic, slope=-0.5), 2))
