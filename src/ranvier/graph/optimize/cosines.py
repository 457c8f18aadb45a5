"""Cosine attention has a temperature for each head. That joins the queries' own scale, and saves the scores a pass."""

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.rewriter import Facts, fn_of, remade, rule

_LONGEST_PATH = 10


@rule(Fn.MULTIPLY)
def scale_the_unit_rows(node: Node, facts: Facts) -> Node | None:
    temperature = node.args[1]
    if not isinstance(temperature.op, ops.Broadcast) or temperature not in facts.static or node in facts.exact:
        return None
    if not temperature.op.axes or temperature.op.axes[-1] >= node.rank - 2:
        return None
    *after, product = _recast(node.args[0])
    if not isinstance(product.op, ops.Dot) or product.shape[1:] != node.shape[-2:]:
        return None
    *before, rows = _recast(product.args[0])
    path = *after, product, *before, rows
    is_wide = all(each.dtype in (DType.BF16, DType.F32) for each in path)
    if not (is_wide and facts.private(*path) and _has_unit_rows(rows)) or rows.shape[:-1] != node.shape[:-1]:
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


def _has_unit_rows(node: Node) -> bool:
    """Whether it scales each row by a function of its squares' sum. Such rows are far from overflowing."""
    if fn_of(node) is not Fn.MULTIPLY or not isinstance(node.args[1].op, ops.Broadcast):
        return False
    source = node.args[1].args[0]
    if source.size * node.shape[-1] != node.size or node.rank - 1 in node.args[1].op.axes:
        return False
    for _ in range(_LONGEST_PATH):
        if isinstance(source.op, ops.Reduce) or not source.args:
            break
        source = source.args[fn_of(source) is Fn.DIVIDE]
    return source.op == ops.Reduce(Fn.ADD, (node.rank - 1,)) and source.args[0].args == (node.args[0],) * 2
