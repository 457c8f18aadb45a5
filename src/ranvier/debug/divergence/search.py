"""Finds the shortest start of a model that computes a wrong value.

Each try compiles and runs the model up to some op, with every value that is alive there as an output. So nothing is
assumed of the compiler's fusion or layouts, and the same search works on a device.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ranvier import api
from ranvier.base.compare import relative_error
from ranvier.base.dtypes import Array
from ranvier.base.location import Source
from ranvier.debug.shrink import surgery
from ranvier.errors import Notice
from ranvier.frontends.hlo import loading, lowering
from ranvier.frontends.hlo.oracle import Oracle
from ranvier.graph import ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ir import Graph, Model, Node
from ranvier.options import Options, Settings

_CONTROL = (ops.Repeat, ops.While, ops.If)


@dataclass(frozen=True, slots=True)
class Departure:
    source: Source
    error: float


def worst_error(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    return max(map(relative_error, actual, expected), default=0.0)


def _first(count: int, error_after: Callable[[int], float], tolerance: float) -> tuple[int, float] | None:
    """A step that is wrong although the one before it is right."""
    right, wrong, error = -1, count, 0.0
    while wrong - right > 1:
        middle = (right + wrong) // 2
        if (found := error_after(middle)) > tolerance:
            wrong, error = middle, found
        else:
            right = middle
    return (wrong, error) if wrong < count else None


def first_miscompiled(
    model: Model, options: Options, arguments: Sequence[Array], tolerance: float, device: str | None
) -> Departure | None:
    """Compares compiled code with the interpreter, which computes the graph as the front end read it."""
    graph = model.graph
    steps = [index for index, node in enumerate(graph.nodes) if _is_step(node)]

    def error_after(step: int) -> float:
        start = Graph(graph.parameters, _alive(graph, steps[step]))
        with warnings.catch_warnings(action="ignore", category=Notice):
            package = api.build(Model(start, model.name, model.weights), Settings(options, cache=False))
            return worst_error(package.run(*arguments, device=device), evaluate(start, arguments, model.weights))

    found = _first(len(steps), error_after, tolerance)
    return found and Departure(graph.nodes[steps[found[0]]].source, found[1])


def _is_step(node: Node) -> bool:
    return bool(node.args) and not isinstance(node.op, (ops.Reshape, ops.Broadcast, *_CONTROL))


def _alive(graph: Graph, last: int) -> tuple[Node, ...]:
    """The values up to position `last` that a later node, or the caller, needs."""
    done = set(graph.nodes[: last + 1])
    needed = [*graph.outputs, *(arg for node in graph.nodes[last + 1 :] for arg in node.args)]
    alive: dict[Node, None] = {}
    for node in needed:
        while node in done and isinstance(node.op, ops.Reshape | ops.Broadcast):
            node = node.args[0]
        if node in done and _is_step(node):
            alive[node] = None
    return tuple(alive)


def first_misread(source: loading.ModelSource, arguments: dict[str, Array], tolerance: float) -> Departure | None:
    """Compares the interpreter with XLA CPU. `arguments` are by parameter name."""
    module = surgery.tidied(loading.load(source).proto)
    steps = surgery.removable(module)

    def error_after(step: int) -> float:
        start = surgery.without(module, steps[step + 1 :], bypass=False)
        if start is None:
            return 0.0
        graph = lowering.lower(loading.Module(start, "the model")).graph
        given = [arguments[node.op.name] for node in graph.parameters if isinstance(node.op, ops.Parameter)]
        return worst_error(evaluate(graph, given), Oracle(start.SerializeToString())(*given))

    if found := _first(len(steps), error_after, tolerance):
        instruction = next(i for i in surgery.entry_of(module).instructions if i.id == steps[found[0]])
        return Departure(loading.Module(module, "the model").source(instruction), found[1])
    return None
