"""Loops whose trip count can be worked out, and branches with many arms."""

from collections.abc import Callable, Sequence

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph import ops
from ranvier.graph.ir import Graph, Node
from ranvier.graph.library.rows import clamped
from ranvier.graph.ops import Fn

Arm = Callable[..., Sequence[Node]]

_MIRRORED = {
    Fn.LESS: Fn.GREATER,
    Fn.LESS_EQUAL: Fn.GREATER_EQUAL,
    Fn.GREATER: Fn.LESS,
    Fn.GREATER_EQUAL: Fn.LESS_EQUAL,
    Fn.NOT_EQUAL: Fn.NOT_EQUAL,
}


def while_loop(condition: Graph, body: Graph, initial: Sequence[Node]) -> list[Node]:
    """A `Repeat` if a counter steps from one constant to another, and otherwise a `While`."""
    general = b.while_(condition, body, initial)
    count = _trip_count(condition, body, initial)
    return general if count is None else b.repeat(count, body, initial)


def switch(index: Node, arms: Sequence[Arm], operands: Sequence[Node]) -> list[Node]:
    """Calls arm `index` with `operands`, or the last arm if there is no such one."""
    last = len(arms) - 1

    def among(first: int, stop: int) -> Arm:
        def choose(index: Node, *values: Node) -> Sequence[Node]:
            if stop - first == 1:
                return arms[first](*values)
            middle, passed = (first + stop) // 2, [index, *values]
            halves = b.function(passed, among(first, middle)), b.function(passed, among(middle, stop))
            return b.if_(b.less(index, middle), *halves, passed)

        return choose

    return list(among(0, len(arms))(b.select(b.less(index, 0), last, clamped(index, last)), *operands))


def _known(node: Node) -> int | None:
    """The value of an integer constant, seen through conversions that keep it."""
    types = [node.dtype]
    while isinstance(node.op, ops.Convert | ops.Reshape):
        node = node.args[0]
        types.append(node.dtype)
    value = b.splat_value(node)
    return int(value) if value is not None and all(_holds(dtype, value) for dtype in types) else None


def _holds(dtype: DType, value: float) -> bool:
    return dtype.is_integer and b.identity(Fn.MAXIMUM, dtype) <= value <= b.identity(Fn.MINIMUM, dtype)


def _step(counter: Node, updated: Node) -> int | None:
    if updated.op == ops.Elementwise(Fn.ADD) and counter in updated.args:
        return _known(updated.args[updated.args[0] is counter])
    if updated.op == ops.Elementwise(Fn.SUBTRACT) and updated.args[0] is counter:
        step = _known(updated.args[1])
        return step and -step
    return None


def _trip_count(condition: Graph, body: Graph, initial: Sequence[Node]) -> int | None:
    (test,) = condition.outputs
    if not isinstance(test.op, ops.Elementwise) or test.op.fn not in _MIRRORED:
        return None
    for fn, (counter, bound) in ((test.op.fn, test.args), (_MIRRORED[test.op.fn], test.args[::-1])):
        if isinstance(bound.op, ops.Parameter) and body.outputs[bound.op.index] is body.parameters[bound.op.index]:
            bound = initial[bound.op.index]
        if not isinstance(counter.op, ops.Parameter):
            continue
        slot = counter.op.index
        start, stop, step = _known(initial[slot]), _known(bound), _step(body.parameters[slot], body.outputs[slot])
        if start is not None and stop is not None and step:
            count = _steps_until_false(fn, start, stop, step)
            return count if count is not None and _holds(counter.dtype, start + count * step) else None
    return None


def _steps_until_false(fn: Fn, start: int, stop: int, step: int) -> int | None:
    if fn is Fn.NOT_EQUAL:
        count, overshoot = divmod(stop - start, step)
        return None if overshoot or count < 0 else count
    direction = 1 if fn in (Fn.LESS, Fn.LESS_EQUAL) else -1
    distance = (stop - start) * direction + (fn in (Fn.LESS_EQUAL, Fn.GREATER_EQUAL))
    return max(ceil_div(distance, abs(step)), 0) if step * direction > 0 else None
