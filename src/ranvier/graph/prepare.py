"""Moves work on weights and constants from the device to compile time."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ir import Graph, Node, beneath_reshapes, beneath_views, map_nested, rebuilt, replaced
from ranvier.target import PARTITIONS

_SMALL_BYTES = 1 << 18
"""Loading this much costs less than a kernel that computes it."""
_FOLDED_MASK_MAX = (2 * PARTITIONS) ** 2
"""So small a mask hides at most one tile, and as a constant it lets two cores share the queries."""
_MODEST_BYTES = 1 << 26
"""What the host may hold on the way, and the package may gain, however small the weights are."""
_MOST_GROWTH = 8
"""Beyond that, how many times the size of its largest weight an intermediate value may be."""

_FUSING = (ops.Elementwise, ops.Convert, ops.Bitcast, ops.Softmax)
_RUN_TIME = (ops.Parameter, ops.Collective, ops.Repeat, ops.While, ops.If, ops.Custom)


@dataclass(frozen=True, slots=True)
class _Static:
    """A value that the host can compute."""

    largest_weight: int
    footprint: int
    """The bytes that the device must load to have the value."""
    folds: bool


def fold_weights(graph: Graph) -> Graph:
    """Replaces each largest part that is worth computing ahead by a `Prepared` leaf. No `Weight` is left outside one.

    Views of a weight stay outside, since the back end packs through them.
    """

    def fold(inner: Graph) -> Graph:
        static = _static_values(inner)
        folded = {node for node, value in static.items() if value.folds} - _bands(inner)
        folded |= _rearranged_tables(inner, static)

        def choose(node: Node, new: Mapping[Node, Node]) -> Node:
            return _leaf(node, static[node]) if node in folded else rebuilt(node, map_nested(node.op, fold_nested), new)

        outputs = replaced(inner.outputs, choose, lambda node: () if node in folded else node.args)
        return Graph(inner.parameters, tuple(outputs))

    fold_nested = cache(fold)
    return fold(graph)


def _bands(graph: Graph) -> set[Node]:
    """The comparisons of positions that mask attention's scores. Left to be seen, they let it skip whole tiles."""
    scores = (beneath_reshapes(node.args[0]) for node in graph.nodes if isinstance(node.op, ops.Attend))
    masks = (beneath_views(each.args[0]) for each in scores if each.op == ops.Elementwise(ops.Fn.SELECT))
    return {
        mask
        for mask in masks
        if mask.size > _FOLDED_MASK_MAX
        and mask.args
        and all(isinstance(beneath_views(arg).op, ops.Iota) for arg in mask.args)
    }


def _rearranged_tables(graph: Graph, static: Mapping[Node, _Static]) -> set[Node]:
    """A gather addresses its table as it is stored, so there the back end cannot pack through a view."""
    tables = (node.args[0] for node in graph.nodes if isinstance(node.op, ops.Gather))
    views = (table for table in tables if table in static and isinstance(table.op, ops.View))
    return {
        view
        for view in views
        if view.size * view.dtype.bytes <= static[view].footprint and beneath_reshapes(view) is not beneath_views(view)
    }


def _leaf(node: Node, static: _Static) -> Node:
    if node.dtype.is_integer and not static.largest_weight and node.size * node.dtype.bytes <= _SMALL_BYTES:
        # Legalisation picks cheap integer arithmetic by the range of a constant's values.
        return build.constant(evaluate(Graph((), (node,)), [])[0])
    return Node(ops.Prepared(node), (), node.shape, node.dtype)


def _in_float64(node: Node) -> bool:
    """Only the host can do that."""
    return any(x.dtype is DType.F64 for x in node.args)


def _static_values(graph: Graph) -> dict[Node, _Static]:
    static: dict[Node, _Static] = {}
    for node in graph.nodes:
        if isinstance(node.op, _RUN_TIME) or not all(map(static.__contains__, node.args)):
            continue
        if isinstance(node.op, ops.Prepared) and node.dtype.bytes == 1:
            continue  # Codes that were set aside to stay narrow, however few they are.
        size = node.size * node.dtype.bytes
        if isinstance(node.op, (ops.Weight, ops.Prepared)):
            static[node] = _Static(max(size, 1), size, folds=isinstance(node.op, ops.Weight))
            continue
        largest = max([static[arg].largest_weight for arg in node.args], default=0)
        footprint = sum(static[arg].footprint for arg in set(node.args))
        limit = max(_MODEST_BYTES, _MOST_GROWTH * largest, footprint)
        if isinstance(node.op, ops.Constant):
            static[node] = _Static(0, size, folds=False)
        elif size > limit:
            continue
        elif isinstance(node.op, (ops.View, ops.Iota)):
            static[node] = _Static(largest, min(size, footprint), folds=False)
        elif isinstance(node.op, _FUSING) and size > max(_SMALL_BYTES, footprint) and not _in_float64(node):
            static[node] = _Static(largest, footprint, folds=False)
        else:
            static[node] = _Static(largest, size, folds=True)
    return static
