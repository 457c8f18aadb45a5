"""Gathers a model's checks while a front end builds its graph, and turns them into limits and a status."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.checks.bounds import Bounds
from ranvier.graph.checks.origins import origins
from ranvier.graph.checks.state import kept_on_failure
from ranvier.graph.ir import Check, Graph, Limit, Model, Node, current_source, located
from ranvier.graph.ops import Fn
from ranvier.graph.ranges import LIMITS, integers

Body = Callable[..., Sequence[Node]]
"""Builds the results of a branch or loop from its parameters."""


@dataclass(frozen=True, slots=True)
class _Within:
    """Every element of `value` must lie in [low, high], or equal `ignored`."""

    check: Check
    value: Node
    low: int
    high: int
    ignored: int | None = None


class Checks:
    """Each check is credited to the source that is being built, and counts as made after all the earlier ones."""

    def __init__(self) -> None:
        self.bounds = Bounds()
        self._table: list[Check] = []
        self._pending: list[_Within | Node] = []
        """The checks of the graph that is being built. A node is the status of a branch or loop in it."""

    def index(self, index: Node, low: int, high: int, *, ignored: int | None = None, what: str = "an index") -> None:
        message = f"{what} is out of range: it must be from {low} to {high}"
        message += "" if ignored is None or low <= ignored <= high else f", or {ignored}"
        self._add(_Within(Check("index", message, current_source()), index, low, high, ignored))

    def divisor(self, divisor: Node, what: str = "an integer") -> None:
        if divisor.dtype.is_integer:
            check = Check("division", f"{what} is divided by zero", current_source())
            self._add(_Within(check, build.not_equal(divisor, 0), 1, 1))

    def holds(self, condition: Node, message: str) -> None:
        """Every element of `condition` must be true."""
        self._add(_Within(Check("assertion", message, current_source()), build.convert(condition, DType.PRED), 1, 1))

    def branch(self, predicate: Node, then: Body, otherwise: Body, operands: Sequence[Node]) -> list[Node]:
        """As `build.if_`, for branches that may make checks."""
        sides = [self._function(operands, body) for body in (then, otherwise)]
        if all(status is None for _, status in sides):
            return build.if_(predicate, sides[0][0], sides[1][0], operands)
        on_true, on_false = (Graph(g.parameters, (*g.outputs, status or _passed())) for g, status in sides)
        *results, status = build.if_(predicate, on_true, on_false, operands)
        self._pending.append(status)
        return results

    def loop(self, condition: Body, body: Body, operands: Sequence[Node]) -> list[Node]:
        """As `build.while_`, for a condition and a body that may make checks. The loop ends once one has failed."""
        (test, test_status), (step, step_status) = self._function(operands, condition), self._function(operands, body)
        if test_status is None and step_status is None:
            return build.while_(test, step, operands)
        so_far = build.parameter(len(operands), (), DType.S32)
        goes_on = build.and_(test.outputs[0], build.equal(_first_failure([so_far, test_status]), 0))
        unread = build.parameter(len(operands), (), DType.S32)
        carried = Graph((*step.parameters, unread), (*step.outputs, step_status or _passed()))
        *results, status = build.while_(Graph((*test.parameters, so_far), (goes_on,)), carried, [*operands, _passed()])
        self._pending.append(status)
        if test_status is not None:
            condition(*results)  # A condition cannot pass a status on, so its last checks are made again.
        return results

    def finish(self, model: Model) -> Model:
        """`model` with the checks that have been made on its nodes."""
        inputs = {x: index for index, x in enumerate(model.graph.parameters) if index not in model.state}
        limits: dict[Limit, None] = {}
        on_device: list[_Within | Node] = []
        for entry in self._pending:
            if isinstance(entry, _Within) and (found := self._limits(entry, inputs)) is not None:
                limits |= dict.fromkeys(found)
            else:
                on_device.append(entry)
        self.bounds.forget_derived()
        for limit in limits:
            whole = model.graph.parameters[limit.parameter]
            if limit.shape == (whole.size,) and limit.strides == (1,) and limit.ignored is None:
                self.bounds.assume(whole, limit.low, limit.high)
        model = replace(model, limits=tuple(limits))
        if (status := self._status(on_device)) is None:
            return model
        state = {output: index for output, index in model.aliases.items() if index in model.state}
        graph = kept_on_failure(Graph(model.graph.parameters, (*model.graph.outputs, status)), state)
        return replace(model, graph=graph, checks=tuple(self._table))

    def _add(self, entry: _Within) -> None:
        if self._may_fail(entry):
            self._pending.append(entry)

    def _may_fail(self, entry: _Within) -> bool:
        if entry.value.size == 0:
            return False
        known = self.bounds.of(entry.value)
        inside = entry.low <= known.low and known.high <= entry.high
        return not inside and not known.low == known.high == entry.ignored

    def _limits(self, entry: _Within, inputs: dict[Node, int]) -> list[Limit] | None:
        """What the host can check in place of `entry`."""
        if entry.check.kind != "index" or (found := origins(entry.value, inputs)) is None:
            return None
        parts, others = found
        if any(self._may_fail(replace(entry, value=other)) for other in others):
            return None
        allowed = entry.low, entry.high, entry.ignored
        return [Limit(entry.check, inputs[x.input], *allowed, x.offset, x.shape, x.strides) for x in parts]

    def _function(self, like: Sequence[Node], body: Body) -> tuple[Graph, Node | None]:
        outer, self._pending = self._pending, []
        try:
            return build.function(like, body), self._status(self._pending)
        finally:
            self._pending = outer

    def _status(self, entries: Sequence[_Within | Node]) -> Node | None:
        statuses, made = [], set()
        for entry in entries:
            if isinstance(entry, Node):
                statuses.append(entry)
                continue
            value = _distinct_elements(entry.value)
            key = value, entry.low, entry.high, entry.ignored
            if key not in made and self._may_fail(entry):
                made.add(key)
                self._table.append(entry.check)
                with located(entry.check.source):
                    failed = build.reduce(Fn.OR, _outside(value, entry), range(value.rank))
                    statuses.append(build.multiply(build.convert(failed, DType.S32), len(self._table)))
        return _first_failure(statuses) if statuses else None


def _passed() -> Node:
    return build.scalar(0, DType.S32)


def _distinct_elements(x: Node) -> Node:
    while isinstance(x.op, ops.Reshape | ops.Transpose | ops.Broadcast):
        x = x.args[0]
    return x


def _outside(x: Node, entry: _Within) -> Node:
    if x.dtype is DType.PRED:
        return build.apply(Fn.NOT, x)
    if entry.low > entry.high:
        return build.full(x.shape, 1, DType.PRED)
    valid = integers(entry.low, entry.high).meet(LIMITS[x.dtype])
    outside = build.or_(build.less(x, valid.low), build.greater(x, valid.high))
    if entry.ignored is None or not LIMITS[x.dtype].contains(integers(entry.ignored, entry.ignored)):
        return outside
    return build.and_(outside, build.not_equal(x, entry.ignored))


def _first_failure(statuses: Sequence[Node | None]) -> Node:
    first, *later = [status for status in statuses if status is not None]
    for status in later:
        with located(status.source):
            first = build.select(build.equal(first, 0), status, first)
    return first
