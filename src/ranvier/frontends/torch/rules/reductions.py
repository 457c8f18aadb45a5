"""Reductions, scans and sorting."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ranvier.base.dtypes import DType
from ranvier.frontends.torch.registry import Call, aten, prims, rule, wide, widened, with_axis
from ranvier.graph import build, library
from ranvier.graph.ir import Node, beneath_reshapes
from ranvier.graph.ops import Fn

Dims = int | Sequence[int] | None


def _axes(x: Node, dims: Dims) -> list[int]:
    """No axes, or none named, means all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.rank for dim in dims) if dims and x.rank else list(range(x.rank))


def _accumulator(call: Call, x: Node) -> Node:
    return build.convert(build.convert(x, call.dtype), wide(call.dtype))


def mean_over(x: Node, axes: Sequence[int]) -> Node:
    """Keeps the axes. For the statistics of a normalisation, where speed comes before the last bit."""
    count = math.prod(x.shape[axis] for axis in axes)
    return build.multiply(build.reduce(Fn.ADD, x, axes, keep_axes=True), 1 / count if count else math.nan)


def exact_mean(x: Node, axes: Sequence[int]) -> Node:
    """As `mean_over`, but by a division, which is corrected where that can be seen."""
    return build.divide(build.reduce(Fn.ADD, x, axes, keep_axes=True), math.prod(x.shape[axis] for axis in axes))


def moments(x: Node, axes: Sequence[int]) -> tuple[Node, Node, Node]:
    """The mean, the deviations from it and the biased variance. Two passes, because E[x²] - E[x]² cancels."""
    count = math.prod(x.shape[axis] for axis in axes)
    if not count or abs(float(np.float32(1 / count)) * count - 1) <= 2.0**-25:
        mean = mean_over(x, axes)
    else:
        # This count's reciprocal rounds so badly that equal numbers would deviate from their mean. Its first bits
        # multiply exactly.
        total, unit = build.reduce(Fn.ADD, x, axes, keep_axes=True), 2.0 ** -(count.bit_length() + 5)
        leading = 1 / count // unit * unit
        mean = build.add(build.multiply(total, leading), build.multiply(total, 1 / count - leading))
    deviations = build.subtract(x, mean)
    return mean, deviations, mean_over(build.multiply(deviations, deviations), axes)


def accumulate(fn: Fn, call: Call, x: Node, dims: Dims = None, keepdim: bool = False, **_: Any) -> Node:
    if call.dtype is DType.PRED:
        fn = Fn.OR if fn is Fn.ADD else Fn.AND
    return build.reduce(fn, _accumulator(call, x), _axes(x, dims))


def extreme(fn: Fn, call: Call, x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    if x.dtype is DType.PRED:
        fn = Fn.OR if fn is Fn.MAXIMUM else Fn.AND
    return build.reduce(fn, x, _axes(x, dims))


def logical(fn: Fn, call: Call, x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    return build.reduce(fn, build.convert(x, DType.PRED), [] if dims in ([], ()) else _axes(x, dims))


def _ordered(x: Node) -> Node:
    return build.convert(x, DType.U8) if x.dtype is DType.PRED else x


def extreme_and_index(fn: Fn, call: Call, x: Node, dim: int | None, keepdim: bool = False) -> tuple[Node, Node]:
    return library.arg_extreme(fn, *with_axis(_ordered(x), dim))


def index_of_extreme(fn: Fn, call: Call, x: Node, dim: int | None, keepdim: bool = False) -> Node:
    return extreme_and_index(fn, call, x, dim)[1]


def cumulative(fn: Fn, call: Call, x: Node, dim: int, **_: Any) -> Node:
    return library.cumulative(fn, *with_axis(_accumulator(call, x), dim))


def running_extreme(overtakes: Fn, call: Call, x: Node, dim: int) -> list[Node]:
    x, axis = with_axis(_ordered(x), dim)

    def later_if_it_overtakes(value: Node, index: Node, later: Node, later_index: Node) -> list[Node]:
        wins = build.or_(build.apply(overtakes, later, value), build.not_equal(later, later))
        return [build.select(wins, later, value), build.select(wins, later_index, index)]

    return library.scan([x, build.iota(x.shape, axis)], axis, later_if_it_overtakes)


for _rule, _fn, *_targets in (
    (accumulate, Fn.ADD, aten.sum, prims.sum),
    (accumulate, Fn.MULTIPLY, aten.prod, prims.prod),
    (extreme, Fn.MAXIMUM, aten.amax, aten.max.default),
    (extreme, Fn.MINIMUM, aten.amin, aten.min.default),
    (logical, Fn.OR, aten.any, aten._is_any_true),
    (logical, Fn.AND, aten.all, aten._is_all_true),
    (extreme_and_index, Fn.MAXIMUM, aten.max.dim),
    (extreme_and_index, Fn.MINIMUM, aten.min.dim),
    (index_of_extreme, Fn.MAXIMUM, aten.argmax),
    (index_of_extreme, Fn.MINIMUM, aten.argmin),
    (cumulative, Fn.ADD, aten.cumsum),
    (cumulative, Fn.MULTIPLY, aten.cumprod),
    (running_extreme, Fn.GREATER_EQUAL, aten.cummax),
    (running_extreme, Fn.LESS_EQUAL, aten.cummin),
):
    rule(*_targets)(partial(_rule, _fn))


@rule(aten.mean)
def mean(call: Call, x: Node, dims: Dims = None, keepdim: bool = False, **_: Any) -> Node:
    return exact_mean(_accumulator(call, x), _axes(x, dims))


@rule(aten.var_mean.correction)
def variance_and_mean(call: Call, x: Node, dims: Dims, *, correction: float | None, **_: Any) -> tuple[Node, Node]:
    axes = _axes(x, dims)
    x = widened(x)
    average = exact_mean(x, axes)
    deviations = build.subtract(x, average)
    freedom = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    squares = build.reduce(Fn.ADD, build.multiply(deviations, deviations), axes, keep_axes=True)
    return build.divide(squares, max(freedom, 0)), average


@rule(aten.var.correction)
def variance(call: Call, x: Node, dims: Dims, **keywords: Any) -> Node:
    return variance_and_mean(call, x, dims, **keywords)[0]


@rule(prims.var)
def variance_primitive(call: Call, x: Node, dims: Dims, correction: float | None, **_: Any) -> Node:
    return variance(call, x, dims, correction=correction)


@rule(aten.logcumsumexp)
def log_cumulative_sum_of_exponentials(call: Call, x: Node, dim: int) -> Node:
    def log_add(left: Node, right: Node) -> list[Node]:
        high, low = build.maximum(left, right), build.minimum(left, right)
        infinite = build.equal(build.apply(Fn.ABS, high), math.inf)
        gap = build.subtract(build.select(infinite, 0, low), build.select(infinite, 0, high))
        return [build.add(high, build.apply(Fn.LOG1P, build.apply(Fn.EXP, gap)))]

    x, axis = with_axis(widened(x), dim)
    return library.scan([x], axis, log_add)[0]


def _with_known_positions(call: Call, result: tuple[Node, Node], extent: int) -> tuple[Node, Node]:
    positions = beneath_reshapes(result[1])
    call.checks.bounds.assume(positions, 0, extent - 1)
    if result[1].rank == 1:
        call.checks.bounds.distinct.add(positions)
    return result


def _range_of(call: Call, x: Node) -> tuple[int, int] | None:
    known = call.checks.bounds.of(x)
    return (int(known.low), int(known.high)) if x.dtype.is_integer else None


@rule(aten.sort.default, aten.sort.stable)
def sort(call: Call, x: Node, dim: int, descending: bool, **_: Any) -> tuple[Node, Node]:
    x, axis = with_axis(_ordered(x), dim)
    result = library.sort_with_indices(x, axis, descending=descending, within=_range_of(call, x))
    return _with_known_positions(call, result, x.shape[axis])


@rule(aten.topk)
def top_k(call: Call, x: Node, k: int, dim: int, largest: bool, is_sorted: bool) -> tuple[Node, Node]:
    if x.rank == 0 or k == 0:
        return x, build.full(x.shape, 0, DType.S32)
    result = library.top_k(x, k, dim % x.rank, largest=largest, within=_range_of(call, x))
    return _with_known_positions(call, result, x.shape[dim])
