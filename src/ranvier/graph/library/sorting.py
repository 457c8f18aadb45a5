"""Stable sorting and top-k.

Plain numbers go to `ranking` or `counting`. In any other order, short rows compare all pairs and long ones pass a
bitonic network.
"""

from collections.abc import Callable, Sequence

from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph.ir import Node
from ranvier.graph.library.common import as_rows, from_rows, is_nan, not_, pad_axis, ramp, stack, with_extent
from ranvier.graph.library.counting import counted_order, counting_ns
from ranvier.graph.library.gathers import take_along
from ranvier.graph.library.ranking import digits_of, leading_positions, ranking_ns
from ranvier.graph.library.reductions import arg_extreme
from ranvier.graph.ops import Fn

Comparator = Callable[..., Node]
"""Takes two values of the first operand, then two of the second and so on; says whether the first goes first."""

_SHORT_ROW = 256
_FEW_PAIRS = 2**22
_STEP_NS = 30_000
_ELEMENT_NS = 0.2


def sort(operands: Sequence[Node], axis: int, before: Comparator) -> list[Node]:
    """As HLO's stable `sort`. The result is a permutation even if `before` is no ordering, as `<` is not with NaNs."""
    first = operands[0]
    b.require(0 <= axis < first.rank and all(x.shape == first.shape for x in operands), "cannot sort", *operands)
    if first.size == 0 or first.shape[axis] == 1:
        return list(operands)
    rows = [as_rows(x, axis) for x in operands]
    if _is_short(rows[0]):
        order = sort_with_indices(_ranks(rows, before), 1, within=(0, first.shape[axis]))[1]
        rows = [take_along(x, order, 1) for x in rows]
    else:
        rows = _through_network(rows, before)[:-1]
    return [from_rows(x, first, axis) for x in rows]


def sort_with_indices(
    x: Node, axis: int, *, descending: bool = False, within: tuple[int, int] | None = None
) -> tuple[Node, Node]:
    """The sorted values and their s32 positions. NaN is the largest value, and the two zeros are equal.

    Integers are quicker to sort if they are known to lie `within` a narrow range.
    """
    return top_k(x, x.shape[axis], axis, largest=descending, within=within)


def top_k(
    x: Node, k: int, axis: int, *, largest: bool = True, within: tuple[int, int] | None = None
) -> tuple[Node, Node]:
    """The first `k` of `sort_with_indices`."""
    b.require(0 <= axis < x.rank and 0 <= k <= x.shape[axis], f"cannot take the top {k} along axis {axis}", x)
    shape = with_extent(x.shape, axis, k)
    if 0 in shape or x.shape[axis] == 1:
        return b.slice_axis(x, axis, 0, k), b.full(shape, 0, DType.S32)
    if k == 1 and (largest or not x.dtype.is_float):
        best, position = arg_extreme(Fn.MAXIMUM if largest else Fn.MINIMUM, x, axis)
        return b.reshape(best, shape), b.reshape(position, shape)
    rows = as_rows(x, axis)
    digits = digits_of(rows, largest=largest, within=within)
    kinds = within[1] - within[0] + 1 if within and len(digits) == 1 and max(map(abs, within)) < 2**30 else 2**16
    ranked_ns, network_ns = ranking_ns(digits, k), _network_ns(rows)
    if counting_ns(rows, kinds) < min(ranked_ns, network_ns):
        positions = b.slice_axis(counted_order(digits[0], kinds), 1, 0, k)
        values = take_along(rows, positions, 1)
    elif ranked_ns < network_ns:
        positions = leading_positions(digits, k)
        values = take_along(rows, positions, 1)
    else:
        before: Comparator = (lambda left, right: _smaller(right, left)) if largest else _smaller
        values, positions = (b.slice_axis(each, 1, 0, k) for each in _through_network([rows], before))
    return from_rows(values, x, axis), from_rows(positions, x, axis)


def _network_ns(rows: Node) -> float:
    bits = (rows.shape[1] - 1).bit_length()
    return bits**2 * (_STEP_NS + _ELEMENT_NS * (rows.shape[0] << bits))


def _is_short(rows: Node) -> bool:
    return rows.shape[1] <= _SHORT_ROW or rows.size * rows.shape[1] <= _FEW_PAIRS


def _smaller(left: Node, right: Node) -> Node:
    if not left.dtype.is_float:
        return b.less(left, right)
    return b.or_(b.less(left, right), b.and_(is_nan(right), not_(is_nan(left))))


def _precedes(before: Comparator, lefts: Sequence[Node], rights: Sequence[Node], left_is_earlier: Node) -> Node:
    """`before`, with ties going to the element that came earlier."""
    pairs = list(zip(lefts, rights, strict=True))
    forwards = before(*(x for pair in pairs for x in pair))
    backwards = before(*(x for pair in pairs for x in pair[::-1]))
    return b.select(left_is_earlier, not_(backwards), forwards)


def _ranks(rows: Sequence[Node], before: Comparator) -> Node:
    """For each element, how many others precede it."""
    count, extent = rows[0].shape
    shape = (count, extent, extent)
    others, selves = ([b.broadcast(x, shape, (0, axis)) for x in rows] for axis in (2, 1))
    ahead = _precedes(before, others, selves, b.less(ramp(3, 2, extent), ramp(3, 1, extent)))
    return b.reduce(Fn.ADD, b.convert(ahead, DType.S32), [2])


def _through_network(rows: Sequence[Node], before: Comparator) -> list[Node]:
    """The sorted rows, then each element's former position.

    This is Stone's form of the bitonic network, in which every step is the same: compare the two halves of the row,
    and interleave them. That rotates the bits of each slot's number, so successive steps pair slots that differ in
    successively lower bits. A stage is one full rotation, whose steps do nothing until they fall within a sorted block.
    """
    count, extent = rows[0].shape
    bits = (extent - 1).bit_length()
    width = 1 << bits

    def halves(x: Node) -> tuple[Node, Node]:
        return b.slice_axis(x, 1, 0, width // 2), b.slice_axis(x, 1, width // 2, width)

    def interleaved(evens: Node, odds: Node) -> Node:
        return b.reshape(stack([evens, odds], 2), [evens.shape[0], width])

    def step(distance: Node, block: Node, falling: Node, *values: Node) -> list[Node]:
        lows, highs = zip(*map(halves, values), strict=True)
        low_at, high_at = (b.clamp(side[-1], 0, width) for side in (lows, highs))
        is_earlier = b.less(low_at, high_at)
        is_padding = b.greater_equal(b.maximum(low_at, high_at), extent)
        in_order = b.select(is_padding, is_earlier, _precedes(before, lows[:-1], highs[:-1], is_earlier))
        swap = b.and_(b.less(distance, block), b.equal(in_order, halves(falling)[0]))
        moved = [
            interleaved(b.select(swap, high, low), b.select(swap, low, high))
            for low, high in zip(lows, highs, strict=True)
        ]
        return [b.apply(Fn.SHIFT_RIGHT_LOGICAL, distance, 1), block, interleaved(*halves(falling)), *moved]

    def stage(block: Node, *values: Node) -> list[Node]:
        falling = b.not_equal(b.and_(ramp(2, 1, width), block), 0)
        carried = [b.scalar(width // 2, DType.S32), block, falling, *values]
        return [b.apply(Fn.SHIFT_LEFT, block, 1), *b.repeat(bits, b.function(carried, step), carried)[3:]]

    start = [b.scalar(2, DType.S32), *(pad_axis(x, 1, width, 0) for x in rows), b.iota([count, width], 1)]
    return [b.slice_axis(x, 1, 0, extent) for x in b.repeat(bits, b.function(start, stage), start)[1:]]
