"""Reductions and scans, with any combiner and any number of operands."""

import math
from collections.abc import Sequence

import numpy as np

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph.ir import Node
from ranvier.graph.library.combiners import Combiner, combined, reducer, skipping, with_initial
from ranvier.graph.library.common import element, is_nan, other_axes, pad_axis, ramp, stack, widened, with_extent
from ranvier.graph.ops import Fn, Window

_IN_ORDER = 9
"""So few elements are combined strictly from left to right. It covers a 3x3 window."""
_SCAN_BLOCK = 16
_SCANNED_MAX = 1024
"""Rounding errors grow with the number of terms that are added one after another."""
_LARGEST_DOUBLED = 1 << 22
"""Up to this many elements, fewer steps matter more than less work."""


def reduce(operands: Sequence[Node], initials: Sequence[Node], axes: Sequence[int], combine: Combiner) -> list[Node]:
    """As HLO's `reduce`. The combiner must be associative, but need not be commutative."""
    first = operands[0]
    if fn := reducer(combine, first.dtype):
        return with_initial(combine, initials, [b.reduce(fn, x, axes) for x in operands])
    if first.size == 0:
        shape = [first.shape[axis] for axis in other_axes(first.rank, axes)]
        return [b.broadcast_to(initial, shape) for initial in initials]
    return fold(operands, axes, combine, initials)


def reduce_where(
    present: Node, operands: Sequence[Node], initials: Sequence[Node], axes: Sequence[int], combine: Combiner
) -> list[Node]:
    """`reduce` over only the elements where `present` holds."""
    if fn := reducer(combine, operands[0].dtype):
        masked = [b.select(present, x, b.identity(fn, x.dtype)) for x in operands]
        if 0 < math.prod(present.shape[axis] for axis in axes) <= _IN_ORDER:
            return with_initial(fn, initials, fold(masked, axes, fn))
        return reduce(masked, initials, axes, fn)
    operands = [b.broadcast_to(x, present.shape) for x in operands]
    return reduce([*operands, present], [*initials, b.scalar(1, DType.PRED)], axes, skipping(combine))[:-1]


def fold(operands: Sequence[Node], axes: Sequence[int], combine: Combiner, initials: Sequence[Node] = ()) -> list[Node]:
    """Combines neighbours along `axes`, which are not empty, halving their number until few are left."""
    first = operands[0]
    kept = other_axes(first.rank, axes)
    shape = [first.shape[axis] for axis in kept]
    count = math.prod(first.shape[axis] for axis in axes)
    rows, last = [b.transpose(x, [*kept, *sorted(axes)]) for x in operands], len(kept)
    leftovers: list[list[Node]] = []
    while count > _IN_ORDER:
        rows = [b.reshape(x, [*shape, count]) for x in rows]
        if count % 2:
            leftovers.insert(0, [element(x, last, count - 1) for x in rows])
        count //= 2
        evens, odds = ([b.slice_axis(x, last, start, 2 * count, 2) for x in rows] for start in (0, 1))
        rows = combined(combine, evens, odds)
    few = [[_at(x, place) for x in rows] for place in np.ndindex(rows[0].shape[last:])]
    start = [[b.broadcast_to(initial, shape) for initial in initials]] if initials else []
    result, *rest = start + few + leftovers
    for values in rest:
        result = combined(combine, result, values)
    return result


def _at(x: Node, place: Sequence[int]) -> Node:
    """`x[..., *place]`."""
    shape = x.shape[: x.rank - len(place)]
    return b.reshape(b.slice_(x, [*[0] * len(shape), *place], [*shape, *(index + 1 for index in place)]), shape)


def arg_extreme(fn: Fn, x: Node, axis: int) -> tuple[Node, Node]:
    """The `MAXIMUM` or `MINIMUM` along `axis`, and its first position. A NaN wins."""
    best = b.reduce(reducer(fn, x.dtype) or fn, x, [axis], keep_axes=True)
    found = b.or_(b.equal(x, best), is_nan(x)) if x.dtype.is_float else b.equal(x, best)
    extent = x.shape[axis]
    position = b.reduce(Fn.MINIMUM, b.select(found, ramp(x.rank, axis, extent), extent - 1), [axis])
    return b.reshape(best, position.shape), position


def scan(operands: Sequence[Node], axis: int, combine: Combiner, *, reverse: bool = False) -> list[Node]:
    """Inclusive running results, in one step for each doubling of the length. The lower position is on the left."""
    values, extent, reach = list(operands), operands[0].shape[axis], 1
    if extent > _SCAN_BLOCK and not reverse and max(x.size for x in operands) > _LARGEST_DOUBLED:
        return _scan_by_pairs(values, axis, combine)

    def completed(x: Node, part: Node) -> Node:
        if reverse:
            return b.concatenate([part, b.slice_axis(x, axis, extent - reach, extent)], axis)
        return b.concatenate([b.slice_axis(x, axis, 0, reach), part], axis)

    while reach < extent:
        earlier = [b.slice_axis(x, axis, 0, extent - reach) for x in values]
        later = [b.slice_axis(x, axis, reach, extent) for x in values]
        changes = zip(values, earlier if reverse else later, combined(combine, earlier, later), strict=True)
        values = [x if new is old else completed(x, new) for x, old, new in changes]
        reach *= 2
    return values


def _scan_by_pairs(operands: Sequence[Node], axis: int, combine: Combiner) -> list[Node]:
    """Scans the totals of neighbours, and fills in between. That takes twice the steps, but linear work and memory."""
    extent = operands[0].shape[axis]
    pairs = extent // 2
    evens, odds = ([b.slice_axis(x, axis, start, 2 * pairs, 2) for x in operands] for start in (0, 1))
    at_odds = scan(combined(combine, evens, odds), axis, combine)
    later = [b.slice_axis(x, axis, 2, extent, 2) for x in operands]
    at_evens = combined(combine, [b.slice_axis(x, axis, 0, (extent - 1) // 2) for x in at_odds], later)

    def interleaved(x: Node, odd: Node, even: Node) -> Node:
        both = b.reshape(
            stack([odd, pad_axis(even, axis, pairs, 0)], axis + 1), with_extent(odd.shape, axis, 2 * pairs)
        )
        return b.concatenate([b.slice_axis(x, axis, 0, 1), b.slice_axis(both, axis, 0, extent - 1)], axis)

    return list(map(interleaved, operands, at_odds, at_evens))


def cumulative(fn: Fn, x: Node, axis: int, *, reverse: bool = False) -> Node:
    """Inclusive running results of one of the reducers."""
    if x.size == 0:
        return x
    flipped = [axis] if reverse else []
    running = _running(reducer(fn, x.dtype) or fn, b.reverse(widened(x), flipped), axis, lag=0)
    return b.convert(b.reverse(running, flipped), x.dtype)


def _running(fn: Fn, x: Node, axis: int, lag: int) -> Node:
    """Scans short blocks, then their totals. With a `lag` of 1, each result leaves out its own element."""
    extent = x.shape[axis]
    if x.dtype is DType.F32 and extent > _SCAN_BLOCK and not lag:
        return b.move_axis(_running_in_rows(fn, b.move_axis(x, axis, x.rank - 1)), x.rank - 1, axis)
    if extent <= _SCAN_BLOCK:
        windows = [Window()] * x.rank
        windows[axis] = Window(extent, low=extent - 1 + lag)
        return b.slice_axis(b.reduce_window(fn, x, windows), axis, 0, extent)
    sizes = range(_SCAN_BLOCK, _SCAN_BLOCK // 4, -1)
    size = next((size for size in sizes if extent % size == 0), _SCAN_BLOCK)
    count = ceil_div(extent, size)
    padded = pad_axis(x, axis, count * size, b.identity(fn, x.dtype))
    blocks = b.reshape(padded, with_extent(x.shape, axis, count, size))
    before = _running(fn, b.reduce(fn, blocks, [axis + 1], keep_axes=True), axis, lag=1)
    whole = b.apply(fn, before, _running(fn, blocks, axis + 1, lag))
    return b.slice_axis(b.reshape(whole, padded.shape), axis, 0, extent)


def _running_in_rows(fn: Fn, x: Node) -> Node:
    """Along the last axis, with the chip's own scan for each block."""
    extent = x.shape[-1]
    if extent <= _SCANNED_MAX:
        return b.reshape(b.scan_rows(fn, b.reshape(x, [x.size // extent, extent])), x.shape)
    sizes = range(_SCANNED_MAX, _SCANNED_MAX // 4, -1)
    size = next((size for size in sizes if extent % size == 0), _SCANNED_MAX)
    count, axis = ceil_div(extent, size), x.rank - 1
    padded = pad_axis(x, axis, count * size, b.identity(fn, x.dtype))
    blocks = _running_in_rows(fn, b.reshape(padded, with_extent(x.shape, axis, count, size)))
    before = _running(fn, b.slice_axis(blocks, axis + 1, size - 1, size), axis, lag=1)
    return b.slice_axis(b.reshape(b.apply(fn, before, blocks), padded.shape), axis, 0, extent)
