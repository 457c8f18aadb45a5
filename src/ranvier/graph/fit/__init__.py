"""The last rewrites of the graph, which know the shape of the chip: 128 partitions on each core."""

import math

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.fit.windows import pad_in_hbm
from ranvier.graph.ir import Graph, Node, rewrite
from ranvier.target import PARTITIONS

PICKS_MIN = 1024
TABLE_MAX = 16384
TABLE_PER_PICK = 2
LONG_ROW = 1 << 14
PARTIAL_ROW_MIN = 256


def fit_to_chip(graph: Graph, cores: int) -> Graph:
    def rule(node: Node) -> Node | None:
        if isinstance(node.op, (ops.Conv, ops.ReduceWindow)):
            return pad_in_hbm(node)
        if isinstance(node.op, ops.Reduce):
            return _spread_rows(node, node.op, cores * PARTITIONS)
        if isinstance(node.op, ops.Reverse):
            return _reverse_rows(node, node.op)
        if isinstance(node.op, ops.Gather):
            return _pick_on_chip(node)
        return None

    return rewrite(graph, rule)


def _pick_on_chip(node: Node) -> Node | None:
    """A DMA takes as long over one element as over a row, so a small table is given to every partition instead."""
    table, index = node.args
    is_worthwhile = index.size >= max(PICKS_MIN, table.size // TABLE_PER_PICK) and index.size % PARTITIONS == 0
    if node.op != ops.Gather(1) or node.shape[1] != 1 or table.size > TABLE_MAX or not is_worthwhile:
        return None
    tables = build.broadcast(build.reshape(table, [table.size]), (PARTITIONS, table.size), [1])
    return build.reshape(build.pick(tables, build.reshape(index, (PARTITIONS, index.size // PARTITIONS))), node.shape)


def _reverse_rows(node: Node, op: ops.Reverse) -> Node | None:
    """No access pattern runs backwards over partitions, so many long rows are reversed by gathering them."""
    outer = node.shape[: op.axes[-1] + 1]
    length = node.size // math.prod(outer)
    if length < PARTIAL_ROW_MIN or max(node.shape[axis] for axis in op.axes) < PARTITIONS // 4:
        return None
    rows = build.reverse(build.reshape(build.iota([math.prod(outer)], 0), outer), op.axes)
    return build.reshape(build.gather(node.args[0], build.reshape(rows, [rows.size]), length, length), node.shape)


def _spread_rows(node: Node, op: ops.Reduce, lanes: int) -> Node | None:
    """Reduces a few long rows in two steps, the first of which has a row for every partition."""
    source = node.args[0]
    length = source.size // node.size
    if length < LONG_ROW or 2 * node.size > lanes:
        return None
    extents = [source.shape[axis] for axis in op.axes]

    def aligned(parts: int) -> bool:
        """Cutting a row on a boundary of its own axes keeps the views beneath it free."""
        for extent in extents:
            if parts % extent:
                return extent % parts == 0
            parts //= extent
        return True

    def passes(parts: int) -> float:
        return ceil_div(node.size * parts, lanes) / parts

    parts = min(filter(aligned, range(1, min(4 * lanes, length // PARTIAL_ROW_MIN) + 1)), key=passes)
    kept = [axis for axis in range(source.rank) if axis not in op.axes]
    rows = build.reshape(build.transpose(source, [*kept, *op.axes]), [node.size, length])
    exact = op.fn not in (ops.Fn.ADD, ops.Fn.MULTIPLY)
    partial_type = source.dtype if exact else DType.F32

    def reduce_parts(x: Node, count: int) -> Node:
        x = build.reshape(x, [node.size, count, x.shape[1] // count])
        return Node(ops.Reduce(op.fn, (2,)), (x,), x.shape[:2], partial_type)

    if passes(parts) <= 2 * node.size / lanes or 4 * parts >= length // PARTIAL_ROW_MIN:
        partials = reduce_parts(rows, parts)
    else:
        parts = min(lanes // node.size, length // PARTIAL_ROW_MIN)
        whole = length - length % parts
        pieces = [reduce_parts(build.slice_axis(rows, 1, 0, whole), parts)]
        if whole < length:
            pieces.append(reduce_parts(build.slice_axis(rows, 1, whole, length), 1))
        partials = build.concatenate(pieces, 1)
    return build.reshape(Node(ops.Reduce(op.fn, (1,)), (partials,), (node.size,), node.dtype), node.shape)
