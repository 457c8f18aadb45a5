"""A counting sort, for long rows of few distinct numbers, such as the experts to which tokens are routed."""

import math

from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph.ir import Node
from ranvier.graph.library.common import pad_axis, ramp
from ranvier.graph.library.gathers import take_along
from ranvier.graph.library.ranking import KERNELS_NS, SCATTERED_NS
from ranvier.graph.library.reductions import cumulative
from ranvier.graph.library.rows import write_rows
from ranvier.graph.ops import Fn
from ranvier.target import PARTITIONS

F32 = DType.F32

_BLOCK = 128
_KINDS_MAX = 1024
_EXACT_MAX = 1 << 23
_STAGES = 8


def counting_ns(rows: Node, kinds: int) -> float:
    if kinds > _KINDS_MAX or rows.size > _EXACT_MAX:
        return math.inf
    return _STAGES * KERNELS_NS + rows.size * (3 * (kinds + _BLOCK) / PARTITIONS + SCATTERED_NS)


def counted_order(digit: Node, kinds: int) -> Node:
    """The positions of each row's digits, which are below `kinds`, from the largest. Equal ones keep their order."""
    count, extent = digit.shape
    length = extent + -extent % _BLOCK
    padded = pad_axis(digit, 1, length, 0)  # It comes last, and so loses its ties.
    kind = b.reshape(b.subtract(kinds - 1, padded), [count * length // _BLOCK, _BLOCK])
    wide = b.convert(kind, F32)
    others = b.reshape(wide, [kind.shape[0], 1, _BLOCK])

    of_kind = b.equal(others, b.convert(ramp(3, 1, kinds), F32))
    totals = b.reshape(b.reduce(Fn.ADD, b.convert(of_kind, F32), [2]), [count, length // _BLOCK, kinds])
    by_kind = b.reshape(b.transpose(totals, (0, 2, 1)), [count, totals.size // count])
    before = b.reshape(b.subtract(cumulative(Fn.ADD, by_kind, 1), by_kind), [count, kinds, length // _BLOCK])
    starts = take_along(b.reshape(b.transpose(before, (0, 2, 1)), [kind.shape[0], kinds]), kind, 1)

    is_earlier = b.less(ramp(3, 2, _BLOCK), ramp(3, 1, _BLOCK))
    ties = b.and_(b.equal(others, b.reshape(wide, [*kind.shape, 1])), is_earlier)
    ranks = b.reshape(b.add(starts, b.reduce(Fn.ADD, b.convert(ties, F32), [2])), padded.shape)
    places = b.add(b.clamp(b.convert(ranks, DType.S32), 0, length - 1), b.multiply(ramp(2, 0, count), length))
    positions = b.reshape(b.iota(padded.shape, 1), [count, length, 1])
    order = write_rows(b.full(padded.shape, 0, DType.S32), places, positions, 1)
    return b.clamp(b.slice_axis(order, 1, 0, extent), 0, extent - 1)
