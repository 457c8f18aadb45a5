"""Cosine attention has a temperature for each head. That joins the queries' own scale, and saves the scores a pass."""

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.ir import Graph, Node
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.rewriter import Facts, apply_rules, fn_of, remade, rule
from ranvier.graph.optimize.unit_rows import has_unit_rows

_LONGEST_PATH = 10


def merge_temperatures(graph: Graph) -> Graph:
    return apply_rules(graph, [_scale_the_unit_rows]) if any(map(_scales_each_head, graph.nodes)) else graph


def _scales_each_head(node: Node) -> bool:
    if fn_of(node) is not Fn.MULTIPLY or not isinstance(spread := node.args[1].op, ops.Broadcast):
        return False
    if not spread.axes or spread.axes[-1] >= node.rank - 2:
        return False
    product = _recast(node.args[0])[-1]
    return isinstance(product.op, ops.Dot) and product.shape[1:] == node.shape[-2:]


@rule(Fn.MULTIPLY)
def _scale_the_unit_rows(node: Node, facts: Facts) -> Node | None:
    temperature = node.args[1]
    if not _scales_each_head(node) or temperature not in facts.static or node in facts.exact:
        return None
    assert isinstance(temperature.op, ops.Broadcast)
    *after, product = _recast(node.args[0])
    *before, rows = _recast(product.args[0])
    path = *after, product, *before, rows
    is_wide = all(each.dtype in (DType.BF16, DType.F32) for each in path)
    if not (is_wide and facts.private(*path) and has_unit_rows(rows)) or rows.shape[:-1] != node.shape[:-1]:
        return None
    x, inverse = rows.args[0], rows.args[1].args[0]
    factors = build.broadcast(build.convert(temperature.args[0], rows.dtype), rows.shape[:-1], temperature.op.axes)
    scale = build.multiply(build.reshape(inverse, factors.shape), factors)
    result = remade(rows, (x, build.broadcast(scale, rows.shape, range(scale.rank))))
    for step in reversed(path[:-1]):
        result = remade(step, (result, *step.args[1:]))
    return result


def _recast(node: Node) -> list[Node]:
    """It, and what lies beneath its changes of shape and type."""
    path = [node]
    while isinstance(path[-1].op, ops.Reshape | ops.Convert) and len(path) < _LONGEST_PATH:
        path.append(path[-1].args[0])
    return path
