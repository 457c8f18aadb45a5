"""Rules that compute at compile time what depends on constants alone."""

import numpy as np

from ranvier.base.dtypes import Array, DType
from ranvier.graph import build, ops
from ranvier.graph.interpret import ContractViolation, evaluate
from ranvier.graph.ir import CONTROL, Graph, Node, beneath_views
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.rewriter import Facts, fn_of, rule

_LARGEST_FOLDED = 4096
_FOLDING_WORK = 1 << 16
_POSITIONS_MAX = 1 << 20
_INDEX_WORK = 1 << 28
_MOST_NODES = 200


def known_value(node: Node, work: int) -> Array | None:
    """The value of `node`, if it needs no input, no weight and at most `work` elements of arithmetic."""
    stack, seen = [node], {node}
    while stack:
        inner = stack.pop()
        work -= _work(inner)
        unknown = isinstance(inner.op, (ops.Parameter, ops.Weight, ops.Prepared, ops.Collective, ops.Custom, *CONTROL))
        if unknown or work < 0 or len(seen) > _MOST_NODES:
            return None
        stack += [arg for arg in set(inner.args) if arg not in seen]
        seen.update(inner.args)
    try:
        return evaluate(Graph((), (node,)), [])[0]
    except ContractViolation:
        return None  # The node may stand in a branch that is never taken.


def known_index(index: Node, facts: Facts) -> Array | None:
    if index not in facts.indices:
        facts.indices[index] = known_value(index, _INDEX_WORK) if index in facts.static else None
    return facts.indices[index]


def _work(node: Node) -> int:
    if isinstance(node.op, ops.Conv):
        return node.size * node.args[1].size + node.args[0].size
    if isinstance(node.op, ops.ReduceWindow):
        return node.size * int(np.prod([window.size for window in node.op.windows], dtype=object))
    return 0 if isinstance(node.op, ops.Constant) else node.size


@rule(ops.Op)
def drop_empty_work(node: Node, facts: Facts) -> Node | None:
    if node.size == 0 and not isinstance(node.op, ops.Constant):
        return Node(ops.Constant(b""), (), node.shape, node.dtype)
    return None


@rule(ops.Constant)
def shrink_uniform_constant(node: Node, facts: Facts) -> Node | None:
    assert isinstance(node.op, ops.Constant)
    first = node.op.data[: node.dtype.bytes]
    if node.rank and node.size and node.op.data.count(first) == node.size:
        return build.broadcast(Node(ops.Constant(first), (), (), node.dtype), node.shape, ())
    return None


@rule(ops.Op)
def fold_small_constant(node: Node, facts: Facts) -> Node | None:
    if node not in facts.static or node.size > _LARGEST_FOLDED or isinstance(node.op, ops.Constant):
        return None
    if isinstance(node.op, ops.View | ops.Iota) and (node.size > 1 or build.splat_value(node) is not None):
        return None
    value = known_value(node, _FOLDING_WORK)
    return None if value is None else build.constant(value)


@rule(Fn.SUBTRACT, Fn.LESS, Fn.LESS_EQUAL, Fn.GREATER, Fn.GREATER_EQUAL)
def compare_with_positions(node: Node, facts: Facts) -> Node | None:
    """A mask's positions, once shifted by a window or an offset, would be folded to a table that hides its band."""
    if node not in facts.static or node.size <= _LARGEST_FOLDED or node.args[0].dtype not in (DType.S32, DType.S64):
        return None
    if all(isinstance(beneath_views(x).op, ops.Iota) for x in node.args):
        return None
    left, right = map(_first_position, node.args)
    if left is None or right is None or node.args[0].op == node.args[1].op:
        return None
    places = [build.iota(node.shape, x.op.axes[0], x.dtype) for x in node.args if isinstance(x.op, ops.Broadcast)]
    distance = build.subtract(*places)
    if fn_of(node) is Fn.SUBTRACT:
        return build.add(distance, left - right)
    return Node(node.op, (distance, build.full(node.shape, right - left, distance.dtype)), node.shape, node.dtype)


def _first_position(x: Node) -> int | None:
    """Where `x` starts, if it counts up by one along a single axis."""
    if not isinstance(x.op, ops.Broadcast) or len(x.op.axes) != 1:
        return None
    values = known_value(x.args[0], _POSITIONS_MAX)
    if values is None or values.size < 2 or abs(int(values[0])) > _POSITIONS_MAX:
        return None
    return int(values[0]) if np.array_equal(values, values[0] + np.arange(values.size)) else None
