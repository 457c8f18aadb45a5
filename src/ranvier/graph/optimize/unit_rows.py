"""Recognises rows that are divided by their own length, and so are neither very large nor far from zero."""

from ranvier.graph import ops
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.rewriter import fn_of

_LONGEST_PATH = 16


def has_unit_rows(node: Node) -> bool:
    """Whether it multiplies each row by a function of the root of its squares' sum."""
    if fn_of(node) is not Fn.MULTIPLY or not node.rank or not isinstance(node.args[1].op, ops.Broadcast):
        return False
    rows, source = node.args[0], node.args[1].args[0]
    if source.size * node.shape[-1] != node.size or node.rank - 1 in node.args[1].op.axes:
        return False
    functions: list[Fn | None] = []
    while source.args and not isinstance(source.op, ops.Reduce) and len(functions) < _LONGEST_PATH:
        functions.append(fn_of(source))
        source = source.args[fn_of(source) is Fn.DIVIDE]
    if source.op != ops.Reduce(Fn.ADD, (node.rank - 1,)) or {Fn.SQRT, Fn.RSQRT}.isdisjoint(functions):
        return False
    (squares,) = source.args
    return fn_of(squares) is Fn.MULTIPLY and squares.args == (rows, rows)
