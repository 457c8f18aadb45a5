"""Statistics of rows that are too long for SBUF, taken block by block so that one reading gives two of them."""

import math
from collections.abc import Mapping
from functools import cache, reduce

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.ir import Graph, Node, located, replaced
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.rewriter import fn_of
from ranvier.graph.ranges import LARGEST
from ranvier.target import PARTITIONS

_HELD_BYTES_MAX = 56 << 10
"""A row this long fits in a partition beside its result, with room for the next."""
_BLOCK_MAX = 6144
_BLOCK_MIN = 1024
_BLOCKS_MIN = 4 * PARTITIONS


def take_in_blocks(graph: Graph) -> Graph:
    softmaxes = {node for node in graph.nodes if _is_long_softmax(node)}
    sums: dict[tuple[Node, ops.Op], Node] = {
        (node.args[0], node.op): node for node in graph.nodes if isinstance(node.op, ops.Reduce)
    }
    variances = {node: x for node in sums.values() if (x := _centred(node)) and (x, node.op) in sums}
    if not (softmaxes or variances):
        return graph
    totals = {sums[x, node.op] for node, x in variances.items()}
    block_sums = cache(_block_sums)

    def change(old: Node, new: Mapping[Node, Node]) -> Node | None:
        with located(old.source):
            if old in softmaxes:
                return _softmax(old, new[old.args[0]])
            if old in totals:
                return _added_up(old, [total for _, total in block_sums(new[old.args[0]])])
            if old in variances:
                centre = new[old.args[0].args[0].args[1]]
                return _added_up(old, [_squares(*each, centre) for each in block_sums(new[variances[old]])])
        return None

    return Graph(graph.parameters, tuple(replaced(graph.outputs, change)))


def _is_long(x: Node, length: int) -> bool:
    stored = x.args[0] if isinstance(x.op, ops.Convert) else x
    fills_the_partitions = x.size >= _BLOCKS_MIN * _BLOCK_MAX
    return length * stored.dtype.bytes > _HELD_BYTES_MAX and x.shape[-1] >= _BLOCK_MIN and fills_the_partitions


def _is_long_softmax(node: Node) -> bool:
    return isinstance(node.op, ops.Softmax) and node.dtype.bits in (16, 32) and _is_long(node.args[0], node.shape[-1])


def _centred(node: Node) -> Node | None:
    """`x`, if `node` sums the squares of its deviations from one number for each long row."""
    op, (squares,) = node.op, node.args
    assert isinstance(op, ops.Reduce)
    if op.fn is not Fn.ADD or squares.dtype is not DType.F32 or fn_of(squares) is not Fn.MULTIPLY:
        return None
    deviations, again = squares.args
    if again is not deviations or fn_of(deviations) is not Fn.SUBTRACT or squares.rank - 1 not in op.axes:
        return None
    x, centre = deviations.args
    repeats = isinstance(centre.op, ops.Broadcast) and x.rank - 1 not in centre.op.axes
    return x if repeats and _is_long(x, math.prod(x.shape[axis] for axis in op.axes)) else None


def _blocks(x: Node) -> list[Node]:
    """The last axis as two: whole blocks, and then a shorter one if some is left."""
    *rows, length = x.shape
    size = next((size for size in range(_BLOCK_MAX, _BLOCK_MIN - 1, -1) if length % size == 0), _BLOCK_MAX)
    whole = length - length % size
    parts = [(0, whole, size), (whole, length, length - whole)]
    return [
        build.reshape(build.slice_axis(x, x.rank - 1, start, stop), [*rows, (stop - start) // each, each])
        for start, stop, each in parts
        if stop > start
    ]


def _along(fn: Fn, x: Node) -> Node:
    return build.reduce(fn, x, [x.rank - 1], keep_axes=True)


def _block_sums(x: Node) -> list[tuple[Node, Node]]:
    return [(blocks, _along(Fn.ADD, blocks)) for blocks in _blocks(x)]


def _squares(blocks: Node, total: Node, centre: Node) -> Node:
    """For each block: the squares about its own mean, and what the distance of that from `centre` adds."""
    length = blocks.shape[-1]
    mean = build.multiply(total, 1 / length)
    deviations = build.subtract(blocks, mean)
    centre = build.reshape(build.slice_axis(centre, centre.rank - 1, 0, 1), [*blocks.shape[:-2], 1, 1])
    distance = build.subtract(mean, centre)
    between = build.multiply(build.multiply(distance, distance), length)
    return build.add(_along(Fn.ADD, build.multiply(deviations, deviations)), between)


def _added_up(reduction: Node, parts: list[Node]) -> Node:
    sums = (Node(reduction.op, (build.reshape(x, x.shape[:-1]),), reduction.shape, reduction.dtype) for x in parts)
    return reduce(build.add, sums)


def _softmax(node: Node, x: Node) -> Node:
    """A block may hold nothing but -inf, so its maximum is kept finite."""
    assert isinstance(node.op, ops.Softmax)
    tops, sums = [], []
    for blocks in _blocks(x):
        blocks = build.convert(blocks, DType.F32)
        top = build.maximum(_along(Fn.MAXIMUM, blocks), -LARGEST)
        tops.append(build.reshape(top, blocks.shape[:-1]))
        sums.append(build.reshape(_along(Fn.ADD, build.apply(Fn.EXP, build.subtract(blocks, top))), blocks.shape[:-1]))
    top = reduce(build.maximum, (_along(Fn.MAXIMUM, each) for each in tops))
    shares = (
        build.multiply(each, build.apply(Fn.EXP, build.subtract(own, top)))
        for each, own in zip(sums, tops, strict=True)
    )
    total = reduce(build.add, (_along(Fn.ADD, share) for share in shares))
    total = build.maximum(total, 0.5) if node.op.zero_masked_rows else total  # Any other row adds up to 1 or more.
    weights = build.apply(Fn.EXP, build.subtract(build.convert(x, DType.F32), top))
    return build.convert(build.multiply(weights, build.divide(1, total)), node.dtype)
