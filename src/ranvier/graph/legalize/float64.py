"""Refuses float64 arithmetic, which the chip lacks, unless float32 gives the same results."""

import math
from collections.abc import Mapping
from enum import Enum, auto

from ranvier.base.dtypes import DType
from ranvier.errors import UnsupportedError
from ranvier.graph import build, ops, ranges
from ranvier.graph.interpret.arithmetic import NARROWING_ADVICE, narrows_exactly
from ranvier.graph.ir import (
    Graph,
    Node,
    beneath_views,
    located,
    map_nested,
    nested_graphs,
    rebuilt,
    replaced,
    substituted,
)
from ranvier.graph.legalize.integers import Lowered
from ranvier.graph.ops import Fn

_CHOICES = frozenset({Fn.SELECT, Fn.MAXIMUM, Fn.MINIMUM, Fn.NEGATE, Fn.ABS})
"""These give the same whether their operands are rounded or their result is."""
_EXACT = frozenset({Fn.FLOOR, Fn.CEIL, Fn.ROUND_HALF_EVEN, Fn.ROUND_HALF_AWAY, Fn.SIGN, Fn.REMAINDER})
_WHOLE = frozenset({Fn.ADD, Fn.SUBTRACT, Fn.MULTIPLY})


class _Need(Enum):
    ROUNDED = auto()
    """The value is only converted to a narrower float, so its float32 rounding will do."""
    EXACT = auto()


def has_float64(graph: Graph) -> bool:
    nested = (inner for node in graph.nodes for inner in nested_graphs(node.op))
    return DType.F64 in {node.dtype for node in graph.nodes} or any(map(has_float64, nested))


def known_bits(output: Node) -> Node | None:
    """A float64 output that is computed while compiling passes through the chip whole, as a uint64."""
    leaf = beneath_views(output)
    if output.dtype is not DType.F64 or not output.size or not isinstance(leaf.op, ops.Constant | ops.Prepared):
        return None
    recipe = substituted([output], {leaf: leaf.op.recipe})[0] if isinstance(leaf.op, ops.Prepared) else output
    with located(output.source):
        return Node(ops.Prepared(build.bitcast(recipe, DType.U64)), (), output.shape, DType.U64)


def narrowed_safely(graph: Graph, values: Mapping[Node, Lowered], *, outermost: bool = True) -> Graph:
    """`graph`, with a test on each weight that must narrow exactly. `values` gives the ranges that are known."""
    needs = {x: _Need.EXACT for x in graph.outputs if x.dtype is DType.F64}
    tested: set[Node] = set()
    for node in reversed(graph.nodes):
        exact = node in needs and node.size > 0 and (needs[node] is _Need.EXACT or _rounds_many_times(node))
        if exact and isinstance(node.op, ops.Prepared | ops.Weight):
            tested.add(node)
        elif exact and not _stays_exact(node, values, outermost):
            where = f" at {node.source}" if str(node.source) else ""
            problem = f"the model computes in float64{where}, and the chip has only float32, which would change it."
            raise UnsupportedError("float64", f"{problem} {NARROWING_ADVICE}")
        passes_on = _commutes_with_rounding(node) and not exact
        for arg in node.args:
            if arg.dtype is DType.F64 and needs.get(arg) is not _Need.EXACT:
                needs[arg] = _Need.ROUNDED if passes_on else _Need.EXACT

    def choose(node: Node, new: Mapping[Node, Node]) -> Node:
        if node in tested:
            return _tested(node)
        return rebuilt(node, map_nested(node.op, lambda inner: narrowed_safely(inner, {}, outermost=False)), new)

    return Graph(graph.parameters, tuple(replaced(graph.outputs, choose)))


def _tested(leaf: Node) -> Node:
    recipe = leaf.op.recipe if isinstance(leaf.op, ops.Prepared) else leaf
    return Node(ops.Prepared(Node(ops.FitsFloat32(), (recipe,), leaf.shape, leaf.dtype)), (), leaf.shape, leaf.dtype)


def _rounds_many_times(node: Node) -> bool:
    sums = isinstance(node.op, ops.Dot | ops.Conv | ops.Attend | ops.Reduce | ops.ReduceWindow | ops.Collective)
    return sums and not _commutes_with_rounding(node)


def _commutes_with_rounding(node: Node) -> bool:
    op = node.op
    if isinstance(op, ops.Convert):
        return node.dtype.is_float
    if isinstance(op, ops.Elementwise | ops.Reduce | ops.ReduceWindow):
        return op.fn in _CHOICES
    if isinstance(op, ops.Collective):
        return op.fn in _CHOICES or op.exchange not in (ops.Exchange.ALL_REDUCE, ops.Exchange.REDUCE_SCATTER)
    return isinstance(op, ops.MOVES)


def _halves(node: Node, fn: Fn) -> bool:
    """Halving a few times changes nothing but the last bits of a subnormal. Doubling may overflow."""
    factor = build.splat_value(node.args[-1]) if fn is Fn.MULTIPLY else None
    return factor is not None and abs(math.frexp(factor)[0]) == 0.5 and 2.0**-10 < abs(factor) <= 1


def _stays_exact(node: Node, values: Mapping[Node, Lowered], outermost: bool) -> bool:
    """Whether float32 holds every value of `node`, given that it holds those of its operands."""
    op = node.op
    if isinstance(op, ops.Parameter):
        return not outermost  # What enters or leaves a loop or a branch is made to be exact.
    if isinstance(op, ops.Constant):
        return narrows_exactly(build.constant_value(node))
    if isinstance(op, ops.Convert):
        source = node.args[0]
        known = values[source].range if source in values else ranges.LIMITS[source.dtype]
        return source.dtype.is_float or known.small
    if isinstance(op, ops.Iota):
        return node.shape[op.axis] <= ranges.EXACT
    if isinstance(op, ops.Result) or _commutes_with_rounding(node):
        return True
    if isinstance(op, ops.Elementwise) and (op.fn in _EXACT or _halves(node, op.fn)):
        return True
    whole = isinstance(op, ops.Dot | ops.Conv) or getattr(op, "fn", None) in _WHOLE
    known_whole = all(x in values and values[x].range.whole for x in node.args)
    return whole and known_whole and node in values and values[node].range.magnitude < ranges.EXACT
