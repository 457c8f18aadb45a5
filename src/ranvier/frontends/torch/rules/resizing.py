"""Resizing, one axis at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ranvier.base.dtypes import Array, DType
from ranvier.base.torch_tensors import to_array
from ranvier.frontends.torch.registry import Call, aten, rule, widened
from ranvier.graph import build, library
from ranvier.graph.ir import Node
from ranvier.graph.library.common import with_extent
from ranvier.graph.ops import Fn

_PROBED_EXTENT = 129
"""PyTorch picks its kernel by whether the result's extents add up to more than 128."""
_PROBED_CHANNELS = 4


def _factors(call: Call, scales: Sequence[Any]) -> list[float | None]:
    if call.node.target._overloadname == "vec":  # type: ignore[union-attr]
        scales = scales[0] or [None] * (len(call.shape) - 2)
    return [scale if scale and scale > 0 else None for scale in scales]


def _spatial(call: Call, scales: Sequence[Any]) -> list[tuple[int, int, float | None]]:
    """Each spatial axis, its new extent, and the input step for each output element if the user gave a factor."""
    steps = [scale and 1 / scale for scale in _factors(call, scales)]
    return list(zip(range(2, len(call.shape)), call.shape[2:], steps, strict=True))


def _nearest_positions(call: Call, axis: int, factor: float | None) -> Array:
    """Asks PyTorch, whose kernels round differently and ignore the factor at some sizes and layouts."""
    example, target = call.operands[0], call.node.target.overloadpacket.default  # type: ignore[union-attr]
    layout = suggest_memory_format(example)
    channels = 1 if layout is torch.contiguous_format else min(example.shape[1], _PROBED_CHANNELS)
    others = [1, channels, *(min(size, _PROBED_EXTENT) for size in call.shape[2:])]
    shape, sizes = with_extent(others, axis, example.shape[axis]), with_extent(others, axis, call.shape[axis])
    factors = [factor if other == axis else None for other in range(2, len(shape))]
    with unset_fake_temporarily():
        dtype = torch.float64 if example.dtype is torch.float64 or shape[axis] > 1 << 24 else torch.float32
        places = torch.arange(shape[axis], dtype=dtype, device="cpu").view(with_extent([1] * len(shape), axis, -1))
        resized = target(places.expand(shape).contiguous(memory_format=layout), sizes[2:], *factors)
        return to_array(resized[tuple(slice(None) if other == axis else 0 for other in range(len(shape)))].int())


@rule(
    *(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d),
    *(aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d),
)
def nearest(call: Call, x: Node, sizes: Sequence[int], *scales: Any) -> Node:
    if x.size == 0:
        return x
    for axis, factor in enumerate(_factors(call, scales), 2):
        positions, extent, size = _nearest_positions(call, axis, factor), x.shape[axis], call.shape[axis]
        if np.array_equal(positions, np.arange(extent).repeat(size // extent)):
            x = library.resize_nearest(x, axis, size)
        else:
            x = library.take(x, build.constant(positions), axis)
    return x


def _in_floats(x: Node) -> Node:
    """The only integers that PyTorch interpolates are the bytes of an image."""
    return widened(x) if x.dtype.is_float else build.convert(x, DType.F32)


def _as_stored(call: Call, x: Node) -> Node:
    """PyTorch rounds an image of bytes after each axis."""
    return x if call.dtype.is_float else build.clamp(build.apply(Fn.FLOOR, build.add(x, 0.5)), 0, 255)


def _in_order(call: Call, scales: Sequence[Any]) -> list[tuple[int, int, float | None]]:
    """Where each pass is rounded the order shows, and PyTorch starts with the width."""
    return _spatial(call, scales)[:: 1 if call.dtype.is_float else -1]


@rule(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)
def linear(call: Call, x: Node, sizes: Sequence[int], align_corners: bool, *scales: Any) -> Node:
    x = _in_floats(x)
    for axis, size, step in _in_order(call, scales):
        if size == x.shape[axis]:
            continue
        if align_corners:
            x = library.resize_linear(x, axis, size, mode="align_corners")
        else:
            x = library.resize_linear(x, axis, size, scale=step, mode="half_pixel")
        x = _as_stored(call, x)
    return x


def _triangle(distance: Array) -> Array:
    weights: Array = np.maximum(0, 1 - np.abs(distance))
    return weights


def _cubic(distance: Array, slope: float) -> Array:
    """Keys' kernel, whose derivative at distance 1 is `slope`."""
    d = np.abs(distance)
    near, far = ((slope + 2) * d - (slope + 3)) * d * d + 1, slope * (((d - 5) * d + 8) * d - 4)
    return np.where(d < 1, near, np.where(d < 2, far, 0))


def _single(x: Any) -> Any:
    """Rounded to float32, in which PyTorch works out positions. That decides which pixels a result reads."""
    return np.float32(x).astype(np.float64)


def _step(extent: int, size: int, step: float | None, align_corners: bool) -> Any:
    if align_corners:
        return _single((extent - 1) / (size - 1) if size > 1 else 0)
    return _single(step or extent / size)


@rule(aten.upsample_bicubic2d)
def bicubic(call: Call, x: Node, sizes: Sequence[int], align_corners: bool, *scales: Any) -> Node:
    x = _in_floats(x)
    for axis, size, given in _in_order(call, scales):
        step, outputs = _step(x.shape[axis], size, given, align_corners), np.arange(size)[:, None]
        centres = _single(outputs * step if align_corners else (outputs + 0.5) * step - 0.5)
        taps = np.floor(centres) + np.arange(-1, 3)
        x = _as_stored(call, library.resample(x, axis, taps, _cubic(taps - centres, -0.75)))
    return x


def antialiased(
    kernel: Callable[[Array], Array], radius: int, call: Call, x: Node, sizes: Any, align_corners: bool, *scales: Any
) -> Node:
    x = _in_floats(x)
    for axis, size, given in _in_order(call, scales):
        extent = x.shape[axis]
        if size == extent:
            continue
        step = _step(extent, size, given, align_corners)
        stretch = max(step, 1)
        centres = _single((np.arange(size)[:, None] + 0.5) * step)
        firsts = np.maximum(np.floor(_single(centres - radius * stretch) + 0.5), 0)
        stops = np.minimum(np.floor(_single(centres + radius * stretch) + 0.5), extent)
        taps = firsts + np.arange((stops - firsts).max())
        weights = kernel(_single((_single(taps - centres) + 0.5) * _single(1 / stretch))) * (taps < stops)
        x = _as_stored(call, library.resample(x, axis, taps, weights / weights.sum(1, keepdims=True), taps < stops))
    return x


rule(aten._upsample_bilinear2d_aa)(partial(antialiased, _triangle, 1))
rule(aten._upsample_bicubic2d_aa)(partial(antialiased, partial(_cubic, slope=-0.5), 2))
