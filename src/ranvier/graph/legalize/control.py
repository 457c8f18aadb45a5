"""Loops and branches: finds a range for each value that crosses their boundary, and lays it out to match."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops, ranges
from ranvier.graph.ir import Graph, Node, nested_graphs
from ranvier.graph.legalize import storage
from ranvier.graph.legalize.integers import Lowered
from ranvier.graph.legalize.values import U8, Value
from ranvier.graph.ops import Fn
from ranvier.graph.ranges import INF, LIMITS, Range

Lower = Callable[[Graph, Sequence[Lowered]], dict[Node, Lowered]]
"""Lowers a graph with the given values for its parameters."""

_WIDENINGS = 3
"""After this many failed guesses at a loop's ranges, every value that changes gets its type's whole range."""
_DEEPEST_SEARCH = 3
"""Each guess lowers the loops inside again, so loops that nest deeper than this get no guesses."""


@dataclass(frozen=True)
class _Nested:
    """A graph lowered for parameters in given ranges, before the layout of its outputs is chosen."""

    graph: Graph
    parameters: tuple[Node, ...]
    values: dict[Node, Lowered]

    @property
    def ranges(self) -> list[Range]:
        return [self.values[output].range for output in self.graph.outputs]

    def finished(self, layouts: Sequence[Range]) -> Graph:
        outputs = self.graph.outputs
        return Graph(self.parameters, tuple(_flat([self.values[x] for x in outputs], outputs, layouts)))


def _flat(args: Sequence[Lowered], like: Sequence[Node], layouts: Sequence[Range]) -> list[Node]:
    triples = zip(args, like, layouts, strict=True)
    return [part for x, old, layout in triples for part in storage.parts(x, old.dtype, layout, old.shape)]


def _enter(lower: Lower, graph: Graph, layouts: Sequence[Range], known: Sequence[Range]) -> _Nested:
    parameters: list[Node] = []
    args = []
    for old, layout, actual in zip(graph.parameters, layouts, known, strict=True):
        types = storage.part_types(old.dtype, layout)
        parts = [build.parameter(len(parameters) + i, old.shape, dtype) for i, dtype in enumerate(types)]
        parameters += parts
        args.append(storage.assembled(parts, old.dtype, actual))
    return _Nested(graph, tuple(parameters), lower(graph, args))


def _results(control: Node, like: Sequence[Node], layouts: Sequence[Range]) -> list[Lowered]:
    results, index = [], 0
    for old, layout in zip(like, layouts, strict=True):
        types = storage.part_types(old.dtype, layout)
        parts = [Node(ops.Result(index + i), (control,), old.shape, dtype) for i, dtype in enumerate(types)]
        results.append(storage.assembled(parts, old.dtype, layout))
        index += len(parts)
    return results


def branch(lower: Lower, node: Node, args: Sequence[Lowered]) -> list[Lowered]:
    op, (predicate, *operands) = node.op, args
    assert isinstance(op, ops.If) and isinstance(predicate, Value)
    known = [x.range for x in operands]
    then, otherwise = (_enter(lower, graph, known, known) for graph in (op.then, op.otherwise))
    layouts = [a.join(b) for a, b in zip(then.ranges, otherwise.ranges, strict=True)]
    lowered = ops.If(then.finished(layouts), otherwise.finished(layouts))
    control = Node(lowered, [predicate.at(()), *_flat(operands, node.args[1:], known)], (), DType.PRED)
    return _results(control, op.then.outputs, layouts)


def custom(node: Node, args: Sequence[Lowered]) -> list[Lowered]:
    """A kernel's tensors have the chip's own types, so each stays one tensor."""
    assert isinstance(node.op, ops.Custom)
    results = build.custom(node.op.kernel, _flat(args, node.args, [x.range for x in args]))
    return [storage.assembled([x], x.dtype, LIMITS[x.dtype]) for x in results]


def _counter_range(parameter: Node, output: Node, start: Range, steps: int) -> Range | None:
    """Every value of a counter in `steps` steps, if `output` is `parameter` plus a constant."""
    if output.op != ops.Elementwise(Fn.ADD) or parameter not in output.args or not parameter.dtype.is_integer:
        return None
    step = build.splat_value(output.args[output.args[0] is parameter])
    if step is None:
        return None
    known = ranges.add(start, ranges.total(ranges.integers(step, step), steps))
    return known if ranges.fits(known, parameter.dtype) else None


_MIRRORED = {Fn.LESS: Fn.GREATER, Fn.LESS_EQUAL: Fn.GREATER_EQUAL, Fn.GREATER: Fn.LESS, Fn.GREATER_EQUAL: Fn.LESS_EQUAL}


def _where_true(condition: _Nested, known: Sequence[Range]) -> list[Range]:
    """The ranges of a loop's values once its condition has held."""
    narrowed = dict(zip(condition.graph.parameters, known, strict=True))
    holding, seen = list(condition.graph.outputs), set()
    while holding:
        node = holding.pop()
        if node in seen or not isinstance(node.op, ops.Elementwise):
            continue
        seen.add(node)
        if node.op.fn is Fn.AND:
            holding += node.args
        elif node.op.fn in _MIRRORED and node.args[0].dtype.is_integer:
            for fn, (x, other) in ((node.op.fn, node.args), (_MIRRORED[node.op.fn], node.args[::-1])):
                bound, strict = condition.values[other].range, fn in (Fn.LESS, Fn.GREATER)
                below = fn in (Fn.LESS, Fn.LESS_EQUAL)
                if x in narrowed:
                    allowed = Range(-INF, bound.high - strict) if below else Range(bound.low + strict, INF)
                    narrowed[x] = narrowed[x].meet(allowed)
    return list(narrowed.values())


def _depth(graph: Graph) -> int:
    """How deeply loops nest in `graph`."""
    inner = [(node.op, nested) for node in graph.nodes for nested in nested_graphs(node.op)]
    return max((_depth(nested) + (not isinstance(op, ops.If)) for op, nested in inner), default=0)


class _Loop:
    def __init__(self, lower: Lower, op: ops.Repeat | ops.While, starts: Sequence[Range]) -> None:
        self.lower, self.op, self.starts = lower, op, starts
        self.limits = [LIMITS[parameter.dtype] for parameter in op.body.parameters]
        self.settled: dict[int, tuple[Range, Range]] = {}
        """For values that need no search: the range over the whole loop, and on entry to the body."""
        for index, (parameter, output) in enumerate(zip(op.body.parameters, op.body.outputs, strict=True)):
            start = starts[index]
            if output is parameter:
                self.settled[index] = start, start
            elif not parameter.dtype.is_integer:
                self.settled[index] = self.limits[index], self.limits[index]
            elif isinstance(op, ops.Repeat) and (whole := _counter_range(parameter, output, start, op.count)):
                self.settled[index] = whole, _counter_range(parameter, output, start, op.count - 1) or whole

    def attempt(self, guesses: Sequence[Range]) -> tuple[ops.Op | None, list[Range], list[Range]]:
        """The lowered op if the guesses hold, the layouts that it uses, and the ranges that the values reach."""
        layouts = [self.settled[i][0] if i in self.settled else guess for i, guess in enumerate(guesses)]
        entering = [self.settled[i][1] if i in self.settled else guess for i, guess in enumerate(guesses)]
        if isinstance(self.op, ops.While):
            condition = _enter(self.lower, self.op.condition, layouts, layouts)
            entering = _where_true(condition, entering)
        body = _enter(self.lower, self.op.body, layouts, entering)
        reached = [
            layouts[i] if i in self.settled else start.join(end)
            for i, (start, end) in enumerate(zip(self.starts, body.ranges, strict=True))
        ]
        if not all(map(Range.contains, layouts, reached)):
            return None, layouts, reached
        if isinstance(self.op, ops.Repeat):
            return ops.Repeat(self.op.count, body.finished(layouts)), layouts, reached
        return ops.While(condition.finished([LIMITS[U8]]), body.finished(layouts)), layouts, reached

    def solve(self) -> tuple[ops.Op, list[Range]]:
        """Guesses that the values stay as they start, widens each bound that moves, and then narrows once."""
        guesses, searching = list(self.starts), _depth(self.op.body) < _DEEPEST_SEARCH
        for _ in range(_WIDENINGS if searching else 0):
            op, layouts, reached = self.attempt(guesses)
            if op is None:
                guesses = list(map(_widened, layouts, reached, self.limits))
                continue
            if reached != layouts:
                tighter, tighter_layouts, _ = self.attempt(reached)
                if tighter is not None:
                    return tighter, tighter_layouts
            return op, layouts
        op, layouts, _ = self.attempt(self.limits)
        assert op is not None
        return op, layouts


def _widened(guess: Range, reached: Range, limits: Range) -> Range:
    low = guess.low if reached.low >= guess.low else limits.low
    return guess._replace(low=low, high=guess.high if reached.high <= guess.high else limits.high)


def loop(lower: Lower, node: Node, args: Sequence[Lowered]) -> list[Lowered]:
    assert isinstance(node.op, ops.Repeat | ops.While)
    op, layouts = _Loop(lower, node.op, [x.range for x in args]).solve()
    return _results(Node(op, _flat(args, node.args, layouts), (), DType.PRED), node.args, layouts)
