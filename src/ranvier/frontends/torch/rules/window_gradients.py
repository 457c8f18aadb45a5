"""The backward ops of pooling and resizing."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ranvier.base.torch_tensors import to_array
from ranvier.errors import UnsupportedError
from ranvier.frontends.torch.registry import Call, aten, rule, widened
from ranvier.frontends.torch.rules.pooling import pool_windows, window_sizes
from ranvier.graph import build, library
from ranvier.graph.ir import Node
from ranvier.graph.library.pooling_gradient import is_small_and_overlapping, max_pool_gradient
from ranvier.graph.ops import Fn, Window

Sizes = Sequence[int]
AxisMap = Callable[[int, torch.Tensor], torch.Tensor]
"""Applies an op along the given spatial axis of a tensor whose other spatial extents are `_SPARE`."""

MAX_MATRIX_ELEMENTS = 1 << 24
_SPARE = 2
"""Not 1, with which PyTorch's antialiased resizing gives wrong values."""


def max_pool_backward(count: int, call: Call, gradient: Node, x: Node, *settings: Any) -> Node:
    """Finds each window's maximum again, which is cheaper than scattering to the indices."""
    windows = pool_windows(x.shape, gradient.shape, count, *settings[:4])
    if is_small_and_overlapping(x, windows):
        return max_pool_gradient(x, gradient, windows)

    def stays(kept: Node, new: Node) -> Node:
        return build.apply(Fn.NOT, build.or_(build.greater(new, kept), build.not_equal(new, new)))

    gradient = widened(gradient)
    return library.select_and_scatter(x, gradient, build.scalar(0, gradient.dtype), windows, stays)


def indexed_pool_backward(count: int, call: Call, gradient: Node, x: Node, *settings: Any) -> Node:
    planes = math.prod(x.shape[:-count])
    gradient, indices = (build.reshape(y, (planes, math.prod(y.shape[-count:]))) for y in (gradient, settings[-1]))
    zeros = build.full((planes, math.prod(x.shape[-count:])), 0, gradient.dtype)
    return build.reshape(library.put_along(zeros, indices, gradient, 1, Fn.ADD), x.shape)


def _spread(gradient: Node, windows: Sequence[Window], shape: Sizes) -> Node:
    """For each element of a tensor of `shape`, the sum of `gradient` over the windows that hold it."""
    for axis, (window, extent) in enumerate(zip(windows, shape, strict=True)):
        before, positions, after = gradient.shape[:axis], gradient.shape[axis], gradient.shape[axis + 1 :]
        low, high, gaps = ([0] * gradient.rank for _ in range(3))
        if window.size == window.stride:
            kept = [other + (other > axis) for other in range(gradient.rank)]
            repeated = build.broadcast(gradient, (*before, positions, window.size, *after), kept)
            low[axis], high[axis] = -window.low, extent + window.low - positions * window.size
            gradient = build.pad(build.reshape(repeated, (*before, positions * window.size, *after)), 0, low, high)
        else:
            gaps[axis] = window.stride - 1
            low[axis], high[axis] = (
                window.size - 1 - window.low,
                extent + window.low - (positions - 1) * window.stride - 1,
            )
            sliding = [Window(window.size if other == axis else 1) for other in range(gradient.rank)]
            gradient = build.reduce_window(Fn.ADD, build.pad(gradient, 0, low, high, gaps), sliding)
    return gradient


def average_pool_backward(
    count: int,
    call: Call,
    gradient: Node,
    x: Node,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Node:
    windows = pool_windows(x.shape, gradient.shape, count, kernel, stride, padding)
    gradient = widened(gradient)
    sizes = window_sizes(x.shape[-count:], windows[-count:], count_padding, divisor, gradient.dtype)
    return _spread(build.divide(gradient, sizes), list(map(Window.trimmed, windows, x.shape)), x.shape)


def _transposed(gradient: Node, shape: Sizes, count: int, forward: AxisMap) -> Node:
    """The gradient of an op that is linear along each of the last `count` axes. PyTorch's own op gives the matrices."""
    gradient = widened(gradient)
    for spatial, axis in enumerate(range(len(shape) - count, len(shape))):
        extent, size = shape[axis], gradient.shape[axis]
        if extent * max(extent, size) > MAX_MATRIX_ELEMENTS:
            problem = f"its gradient from {size} to {extent} elements needs a matrix of over {MAX_MATRIX_ELEMENTS}"
            raise UnsupportedError("limit-exceeded", f"{problem}. Resize by a whole factor, or in pieces.")
        with unset_fake_temporarily():
            basis = torch.eye(extent, dtype=torch.float32, device="cpu")
            basis = basis.view(1, extent, *_only(spatial, [extent] * count, 1))
            images = forward(spatial, basis.expand(1, extent, *_only(spatial, [extent] * count, _SPARE)))
            matrix = to_array(images[0][:, *_only(spatial, [slice(None)] * count, 0)])
        # A product with the matrix would spread an Inf or a NaN along the axis, through its zeros.
        used = matrix != 0
        taps = np.argsort(~used, axis=1, kind="stable")[:, : max(used.sum(1).max(), 1)]
        weights = np.take_along_axis(matrix, taps, 1)
        gradient = library.resample(gradient, axis, taps, weights, weights != 0)
    return gradient


def _only(spatial: int, values: Sequence[Any], otherwise: Any) -> list[Any]:
    return [value if other == spatial else otherwise for other, value in enumerate(values)]


def adaptive_average_pool_backward(count: int, op: Any, call: Call, gradient: Node, x: Node) -> Node:
    if gradient.size == 0:
        return build.full(x.shape, 0, x.dtype)
    if any(extent % size for extent, size in zip(x.shape, gradient.shape, strict=True)):
        sizes = gradient.shape[-count:]
        return _transposed(gradient, x.shape, count, lambda spatial, basis: op(basis, _only(spatial, sizes, _SPARE)))
    windows = [Window(extent // size, extent // size) for extent, size in zip(x.shape, gradient.shape, strict=True)]
    return _spread(build.divide(widened(gradient), x.size // gradient.size), windows, x.shape)


def resize_backward(op: Any, call: Call, gradient: Node, sizes: Sizes, shape: Sizes, *settings: Any) -> Node:
    count = len(sizes)
    align_corners, scales = settings[:-count], settings[-count:]
    factors = [(size / extent, scale) for size, extent, scale in zip(sizes, shape[2:], scales, strict=True)]
    is_whole = all(factor.is_integer() and scale in (None, factor) for factor, scale in factors)
    is_nearest = not align_corners
    if is_whole and (is_nearest or count == 1):
        gradient = widened(gradient)
        for axis in range(2, gradient.rank):
            if is_nearest:
                gradient = library.resize_nearest_gradient(gradient, axis, shape[axis])
            else:
                mode: Any = "align_corners" if align_corners[0] else "half_pixel"
                gradient = library.resize_linear_gradient(gradient, axis, shape[axis], mode=mode)
        return gradient

    def forward(spatial: int, basis: torch.Tensor) -> Any:
        return op(basis, _only(spatial, sizes, _SPARE), *align_corners, *_only(spatial, scales, None))

    return _transposed(gradient, shape, count, forward)


for _count in 2, 3:
    rule(getattr(aten, f"max_pool{_count}d_with_indices_backward").default)(partial(max_pool_backward, _count))
    rule(getattr(aten, f"adaptive_max_pool{_count}d_backward").default)(partial(indexed_pool_backward, _count))
    rule(getattr(aten, f"avg_pool{_count}d_backward").default)(partial(average_pool_backward, _count))
    rule(getattr(aten, f"_adaptive_avg_pool{_count}d_backward").default)(
        partial(adaptive_average_pool_backward, _count, getattr(aten, f"_adaptive_avg_pool{_count}d"))
    )
for _name in (
    *(f"{kind}{count}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for count in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
):
    rule(getattr(aten, f"{_name}_backward").default)(partial(resize_backward, getattr(aten, _name).default))
