"""Scatters whose rows may coincide, in terms of `Scatter`, whose rows may not.

`index` is [groups, n] and each update is [groups, n, length]. Rows of different groups never coincide, and an index of
`table.size // pitch` drops its row.
"""

import math
from collections.abc import Sequence

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph.ir import Node
from ranvier.graph.library.combiners import Combiner, combined, reducer
from ranvier.graph.library.common import is_nan, pad_axis, ramp, widened
from ranvier.graph.library.gathers import take, take_along
from ranvier.graph.library.reductions import scan
from ranvier.graph.library.rows import read_rows, write_rows
from ranvier.graph.library.sorting import sort_with_indices
from ranvier.graph.ops import Fn

_PAIRED_BY_MATMUL = 2048
"""Up to this many rows, comparing each index with every other is quicker than sorting."""
_PAIRED_BY_SELECT = 32
_SMALL_WORK = 2**20
_ROUNDS_BLOCK = 256


def write_distinct_rows(
    tables: Sequence[Node], index: Node, updates: Sequence[Node], pitch: int, combine: Combiner | None
) -> list[Node]:
    index, length = b.reshape(index, [index.size]), updates[0].shape[-1]
    rows = [b.reshape(update, [index.size, length]) for update in updates]
    if combine:
        readable = b.minimum(index, (tables[0].size - length) // pitch)
        rows = combined(combine, [_current(table, readable, pitch, length) for table in tables], rows)
    return [write_rows(table, index, new, pitch) for table, new in zip(tables, rows, strict=True)]


def _current(table: Node, index: Node, pitch: int, length: int) -> Node:
    fill = b.splat_value(table)
    return read_rows(table, index, pitch, length) if fill is None else b.full([index.size, length], fill, table.dtype)


def write_colliding_rows(
    tables: Sequence[Node], index: Node, updates: Sequence[Node], pitch: int, combine: Combiner | None
) -> list[Node]:
    """Rows are one `pitch` long."""
    if combine is Fn.SUBTRACT:
        combine, updates = Fn.ADD, [b.apply(Fn.NEGATE, update) for update in updates]
    fn = reducer(combine, tables[0].dtype)
    if combine and not (fn and len(tables) == 1):
        return _in_blocks(tables, index, updates, pitch, combine)
    (groups, count), dropped = index.shape, tables[0].size // pitch
    if fn and groups == 1 and dropped <= count and _can_pair(fn, dropped, updates[0]):
        return [_dense(fn, tables[0], index, updates[0])]
    if _can_pair(fn, count, updates[0]):
        same = _matches(index, index)
        last = b.reduce(Fn.MAXIMUM, b.select(same, ramp(3, 2, count), 0), [2])
        is_last = b.equal(last, ramp(2, 1, count))
        merged = [_merged(fn, same, updates[0])] if fn else updates
    else:
        index, is_last, merged = _sorted_and_merged(fn, index, updates, dropped)
    return write_distinct_rows(tables, b.select(is_last, index, dropped), merged, pitch, fn)


def _by_matmul(fn: Fn, targets: int, update: Node) -> bool:
    is_sum = fn is Fn.ADD and update.dtype.is_float and update.shape[2] > 1
    return is_sum and targets * update.size > _SMALL_WORK and update.shape[1] < 2**24


def _can_pair(fn: Fn | None, targets: int, update: Node) -> bool:
    """Whether to compare every update with each of `targets` rows."""
    if fn is None or update.shape[2] == 1 or _by_matmul(fn, targets, update):
        return targets <= _PAIRED_BY_MATMUL
    return targets <= _PAIRED_BY_SELECT or targets * update.size <= _SMALL_WORK


def _matches(targets: Node, index: Node) -> Node:
    """[groups, targets, n]."""
    return b.equal(b.reshape(targets, [*targets.shape, 1]), b.reshape(index, [index.shape[0], 1, index.shape[1]]))


def _merged(fn: Fn, same: Node, update: Node) -> Node:
    """For each target, the combination of the rows that `same` assigns to it."""
    groups, targets, count = same.shape
    if _by_matmul(fn, targets, update):
        return _summed(same, update)
    rows = b.reshape(b.transpose(update, [0, 2, 1]), [groups, 1, update.shape[2], count])
    chosen = b.select(b.reshape(same, [groups, targets, 1, count]), rows, b.identity(fn, update.dtype))
    return b.reduce(fn, chosen, [3])


def _summed(same: Node, update: Node) -> Node:
    """A 0/1 matmul would spread Inf and NaN to every row, so they are counted apart."""
    finite = b.less(b.apply(Fn.ABS, update), math.inf)
    sums = b.dot(b.convert(same, update.dtype), b.select(finite, update, 0))

    def reaches(infinity: float) -> Node:
        flags = b.convert(b.or_(b.equal(update, infinity), is_nan(update)), DType.BF16)
        return b.greater(b.dot(b.convert(same, DType.BF16), flags), 0)

    up, down = reaches(math.inf), reaches(-math.inf)
    return b.select(b.and_(up, down), math.nan, b.select(up, math.inf, b.select(down, -math.inf, sums)))


def _dense(fn: Fn, table: Node, index: Node, update: Node) -> Node:
    """With fewer rows in the table than updates, every row is worked out and nothing is scattered."""
    rows = b.reshape(table, [1, table.size // update.shape[2], update.shape[2]])
    same = _matches(ramp(2, 1, rows.shape[1]), index)
    touched = b.reduce(Fn.OR, same, [2], keep_axes=True)
    return b.reshape(b.select(touched, b.apply(fn, rows, _merged(fn, same, update)), rows), table.shape)


def _sorted_and_merged(
    fn: Fn | None, index: Node, updates: Sequence[Node], dropped: int
) -> tuple[Node, Node, list[Node]]:
    """Sorts the rows by index, so that the last of each run of equal indices can take the run's combination."""
    groups, count = index.shape
    index, order = sort_with_indices(index, 1, within=(0, dropped))
    rows = [take_along(update, b.broadcast(order, update.shape, (0, 1)), 1) for update in updates]
    is_last = b.not_equal(index, b.pad(index, -1, [0, -1], [0, 1]))
    if fn is None:
        return index, is_last, rows

    def within_runs(left_index: Node, left: Node, right_index: Node, right: Node) -> list[Node]:
        return [right_index, b.select(b.equal(left_index, right_index), b.apply(fn, left, right), right)]

    _, running = scan([b.reshape(index, [groups, count, 1]), widened(rows[0])], 1, within_runs)
    return index, is_last, [b.convert(running, rows[0].dtype)]


def _in_blocks(
    tables: Sequence[Node], index: Node, updates: Sequence[Node], pitch: int, combine: Combiner
) -> list[Node]:
    """An unknown combiner need not be associative, so each update meets the table in its turn."""
    groups, count = index.shape
    if count <= _ROUNDS_BLOCK:
        return _in_rounds(tables, index, updates, pitch, combine)
    blocks = ceil_div(count, _ROUNDS_BLOCK)

    def split(x: Node, fill: int) -> Node:
        return b.reshape(pad_axis(x, 1, blocks * _ROUNDS_BLOCK, fill), [groups, blocks, _ROUNDS_BLOCK, *x.shape[2:]])

    def body(block: Node, *values: Node) -> list[Node]:
        given, current = values[: -len(tables)], values[-len(tables) :]
        these_indices, *these_updates = (take(x, block, 1) for x in given)
        return [b.add(block, 1), *given, *_in_rounds(current, these_indices, these_updates, pitch, combine)]

    carried = [b.scalar(0, DType.S32), split(index, tables[0].size // pitch), *(split(u, 0) for u in updates), *tables]
    return b.repeat(blocks, b.function(carried, body), carried)[-len(tables) :]


def _in_rounds(
    tables: Sequence[Node], index: Node, updates: Sequence[Node], pitch: int, combine: Combiner
) -> list[Node]:
    """Round `r` applies the `r`th update of every row."""
    count, dropped = index.shape[1], tables[0].size // pitch
    earlier = b.and_(_matches(index, index), b.less(ramp(3, 2, count), ramp(3, 1, count)))
    turns = b.select(b.less(index, dropped), b.reduce(Fn.ADD, b.convert(earlier, DType.S32), [2]), 0)

    def condition(turn: Node, turns: Node, *_: Node) -> list[Node]:
        return [b.less_equal(turn, b.reduce(Fn.MAXIMUM, turns, [0, 1]))]

    def body(turn: Node, turns: Node, index: Node, *values: Node) -> list[Node]:
        given, current = values[: len(tables)], values[len(tables) :]
        written = write_distinct_rows(current, b.select(b.equal(turns, turn), index, dropped), given, pitch, combine)
        return [b.add(turn, 1), turns, index, *given, *written]

    carried = [b.scalar(0, DType.S32), turns, index, *updates, *tables]
    return b.while_(b.function(carried, condition), b.function(carried, body), carried)[-len(tables) :]
