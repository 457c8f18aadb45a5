"""Resampling along one axis, and its gradient."""

import math
from typing import Literal

import numpy as np

from ranvier.base.dtypes import Array, DType
from ranvier.graph import build as b
from ranvier.graph.interpret import evaluate
from ranvier.graph.ir import Graph, Node
from ranvier.graph.library.common import element, ramp, stack, widened, with_extent
from ranvier.graph.library.gathers import take
from ranvier.graph.library.scatters import put_points
from ranvier.graph.ops import Fn

Mode = Literal["floor", "half_pixel", "align_corners"]
"""Which points of the two grids coincide: their first samples, their outer edges, or their first and last samples."""


def resize_nearest(x: Node, axis: int, size: int, *, scale: float | None = None, mode: Mode = "floor") -> Node:
    """`scale` is the distance in `x` from one result to the next, if it is not the ratio of the extents."""
    extent = x.shape[axis]
    if factor := _repeats(extent, size, scale, mode):
        kept = [a + (a > axis) for a in range(x.rank)]
        repeated = b.broadcast(x, with_extent(x.shape, axis, extent, factor), kept)
        return b.reshape(repeated, with_extent(x.shape, axis, size))
    return take(x, _nearest(extent, size, scale, mode), axis)


def resize_nearest_gradient(gradient: Node, axis: int, extent: int, *, mode: Mode = "floor") -> Node:
    """The gradient of `resize_nearest` for an input of that `extent`."""
    size = gradient.shape[axis]
    if factor := _repeats(extent, size, None, mode):
        return b.reduce(Fn.ADD, b.reshape(gradient, with_extent(gradient.shape, axis, extent, factor)), [axis + 1])
    zeros = b.full(with_extent(gradient.shape, axis, extent), 0, gradient.dtype)
    return put_points(zeros, [_nearest(extent, size, None, mode)], [axis], b.move_axis(gradient, axis, 0), Fn.ADD)


def resize_linear(x: Node, axis: int, size: int, *, scale: float | None = None, mode: Mode = "half_pixel") -> Node:
    if size == x.shape[axis] and scale in (None, 1):
        return x
    neighbours, weights = _neighbours(x.shape[axis], size, scale, mode)
    if enlarged := _enlarged(x, axis, neighbours, weights):
        return enlarged
    wide = widened(take(x, neighbours, axis))
    weights = b.reshape(b.convert(weights, wide.dtype), [2, size, *[1] * (x.rank - axis - 1)])
    lower, upper = (b.multiply(element(wide, axis, side), element(weights, 0, side)) for side in (0, 1))
    return b.convert(b.add(lower, upper), x.dtype)


def _enlarged(x: Node, axis: int, *tables: Node) -> Node | None:
    """With no gather, if each gap between two elements has equally many results.

    Those beyond either end lie in a gap of their own, up to a copy of whichever element they read there.
    """
    extent, size = x.shape[axis], tables[0].shape[1]
    if extent < 2 or size < 2 * extent or size % extent:
        return None
    neighbours, weights = evaluate(Graph((), tables), [])
    factor = size // extent
    first = factor - factor // 2
    gaps = (np.arange(size) + first) // factor
    sources = np.concatenate([neighbours[1, :1], np.arange(extent), neighbours[0, -1:]])
    regular = np.stack([sources[gaps], sources[gaps + 1]])
    is_in_order = (regular == neighbours).all(0)
    if not (is_in_order | (regular == neighbours[::-1]).all(0)).all():
        return None
    shares = np.pad(np.where(is_in_order, weights, weights[::-1]), [(0, 0), (first, factor - first)], mode="edge")
    before, after = (b.slice_axis(x, axis, int(end), int(end) + 1) for end in sources[[0, -1]])
    extended, shape = b.concatenate([before, x, after], axis), with_extent(x.shape, axis, extent + 1, factor)
    terms = []
    for side in 0, 1:
        ends = b.slice_axis(extended, axis, side, side + extent + 1)
        repeated = b.broadcast(widened(ends), shape, [a + (a > axis) for a in range(x.rank)])
        share = b.convert(b.constant(shares[side].reshape(extent + 1, factor)), repeated.dtype)
        terms.append(b.multiply(repeated, b.broadcast(share, shape, [axis, axis + 1])))
    results = b.reshape(b.convert(b.add(*terms), x.dtype), with_extent(x.shape, axis, size + factor))
    return b.slice_axis(results, axis, first, first + size)


def resize_linear_gradient(gradient: Node, axis: int, extent: int, *, mode: Mode = "half_pixel") -> Node:
    """The gradient of `resize_linear` for an input of that `extent`."""
    size, wide = gradient.shape[axis], widened(gradient)
    if size == extent:
        return gradient
    neighbours, weights = _neighbours(extent, size, None, mode)
    weights = b.reshape(b.convert(weights, wide.dtype), [2, size, *[1] * (wide.rank - 1)])
    zeros = b.full(with_extent(wide.shape, axis, extent), 0, wide.dtype)
    shares = b.multiply(weights, b.move_axis(wide, axis, 0))
    return b.convert(put_points(zeros, [neighbours], [axis], shares, Fn.ADD), gradient.dtype)


def resample(x: Node, axis: int, taps: Array, weights: Array, used: Array | None = None) -> Node:
    """Result `i` is the sum over `j` of `weights[i, j]` times the element at `taps[i, j]`, clamped to the axis.

    A tap that is not `used` cannot just have no weight, since zero times infinity is NaN. It takes a share of the
    heaviest one.
    """
    if used is not None:
        weights = np.where(used, weights, 0)
        heaviest = np.abs(weights).argmax(1)[:, None]
        sharing = ~used | (np.arange(taps.shape[1]) == heaviest)
        taps = np.where(sharing, np.take_along_axis(taps, heaviest, 1), taps)
        # Shares are powers of two, so that they add up exactly: some are one size, and the rest are twice that.
        count = sharing.sum(1, keepdims=True)
        parts = 2 ** np.ceil(np.log2(count))
        shares = np.where(sharing.cumsum(1) <= parts - count, 2, 1) / parts
        weights = np.where(sharing, np.take_along_axis(weights, heaviest, 1) * shares, weights)
    taken = take(x, b.constant(taps.clip(0, x.shape[axis] - 1).astype(np.int32)), axis)
    factors = b.broadcast(b.constant(weights.astype(x.dtype.numpy)), taken.shape, (axis, axis + 1))
    result = b.reduce(Fn.ADD, b.multiply(taken, factors), [axis + 1])
    if used is None or used.any(1).all():
        return result
    return b.select(b.broadcast(b.constant(np.asarray(used.any(1))), result.shape, [axis]), result, 0)


def _repeats(extent: int, size: int, scale: float | None, mode: Mode) -> int:
    """How often nearest resampling repeats each element, or 0 if it does more than that."""
    if extent == 0 or size == 0 or size % extent or (mode == "align_corners" and extent not in (1, size)):
        return 0
    return size // extent if scale is None or math.isclose(scale * size, extent) else 0


def _coordinates(extent: int, size: int, scale: float | None, mode: Mode) -> Node:
    """Where each result falls in the input. PyTorch and XLA both work this out in f32."""
    outputs = b.convert(ramp(1, 0, size), DType.F32)
    if mode == "align_corners":
        return b.multiply(outputs, (extent - 1) / max(size - 1, 1))
    return b.multiply(b.add(outputs, 0.5) if mode == "half_pixel" else outputs, scale or extent / max(size, 1))


def _nearest(extent: int, size: int, scale: float | None, mode: Mode) -> Node:
    rounding = Fn.ROUND_HALF_AWAY if mode == "align_corners" else Fn.FLOOR
    return b.convert(b.minimum(b.apply(rounding, _coordinates(extent, size, scale, mode)), extent - 1), DType.S32)


def _neighbours(extent: int, size: int, scale: float | None, mode: Mode) -> tuple[Node, Node]:
    """The two inputs of each result and their weights, each as [2, size]."""
    at = _coordinates(extent, size, scale, mode)
    at = b.maximum(b.subtract(at, 0.5) if mode == "half_pixel" else at, 0)
    lower = b.minimum(b.apply(Fn.FLOOR, at), extent - 1)
    # Past the last element both neighbours are that one. Each keeps its weight, so that an infinity stays one.
    beyond = b.minimum(b.subtract(at, lower), 1)
    both = stack([lower, b.minimum(b.add(lower, 1), extent - 1)], 0)
    return b.convert(both, DType.S32), stack([b.subtract(1, beyond), beyond], 0)
