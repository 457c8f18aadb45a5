"""Computes a rotary embedding half by half, so that its exchanged halves are never joined in memory."""

from ranvier.graph import build, ops
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.rewriter import Facts, fn_of, rule

ELEMENTS_MIN = 1 << 20
"""On fewer, issuing each instruction twice costs more than the copy does."""


@rule(Fn.ADD)
def rotate_each_half(node: Node, facts: Facts) -> Node | None:
    """`x * cos + concatenate(-second, first) * sin`, where `first` and `second` are the halves of `x`."""
    if node.size < ELEMENTS_MIN or not facts.private(*node.args):
        return None
    if any(fn_of(term) is not Fn.MULTIPLY for term in node.args):
        return None
    for straight, crossed in node.args, node.args[::-1]:
        for joined, sin in crossed.args, crossed.args[::-1]:
            if isinstance(joined.op, ops.Concatenate) and _joins_halves(joined, straight.args):
                halves = [_half(straight, joined, sin, joined.op.axis, number) for number in range(2)]
                return build.concatenate(halves, joined.op.axis)
    return None


def _half(straight: Node, joined: Node, sin: Node, axis: int, number: int) -> Node:
    other = joined.args[number]
    start, stop = number * other.shape[axis], (number + 1) * other.shape[axis]
    x, cos, sin = (build.slice_axis(each, axis, start, stop) for each in (*straight.args, sin))
    if fn_of(other) is Fn.NEGATE:
        return build.subtract(build.multiply(x, cos), build.multiply(other.args[0], sin))
    return build.add(build.multiply(x, cos), build.multiply(other, sin))


def _joins_halves(joined: Node, wholes: tuple[Node, ...]) -> bool:
    parts = [part.args[0] if fn_of(part) is Fn.NEGATE else part for part in joined.args]
    if len(parts) != 2 or parts[0].shape != parts[1].shape:
        return False
    return all(isinstance(part.op, ops.Slice) and part.args[0] in wholes for part in parts)
