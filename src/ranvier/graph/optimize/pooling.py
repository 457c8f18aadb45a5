"""A rule that pools along one axis at a time, where windows overlap so much that this takes fewer steps."""

import math

from ranvier.graph import build, ops
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.rewriter import Facts, rule

_WORTHWHILE = 0.6
_SIZE_MIN = 1 << 16
"""A smaller result is not worth another kernel."""


@rule(ops.ReduceWindow)
def pool_axis_by_axis(node: Node, facts: Facts) -> Node | None:
    op, (x,) = node.op, node.args
    assert isinstance(op, ops.ReduceWindow)
    axis = next(axis for axis, window in enumerate(op.windows) if window.size > 1)
    rounds_between = (
        op.fn in (Fn.ADD, Fn.MULTIPLY) and node.dtype.is_float and (node.dtype.bits < 32 or node in facts.exact)
    )
    if rounds_between or node.size < _SIZE_MIN or x.dtype is not node.dtype:
        return None
    taps, own = math.prod(window.size for window in op.windows), op.windows[axis].size
    between = x.size // x.shape[axis] * node.shape[axis]
    if between * (own + 1) + node.size * taps // own >= _WORTHWHILE * node.size * taps:
        return None
    first = [window if place == axis else ops.Window() for place, window in enumerate(op.windows)]
    rest = [ops.Window() if place == axis else window for place, window in enumerate(op.windows)]
    return build.reduce_window(op.fn, build.reduce_window(op.fn, x, first), rest)
