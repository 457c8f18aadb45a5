"""Trims loops and branches to the values that matter."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ranvier.graph import build, ops
from ranvier.graph.ir import CONTROL, Graph, Node, beneath_views, located, substituted

_LEAVES = (ops.Constant, ops.Weight, ops.Iota)


def has_control_flow(graph: Graph) -> bool:
    return any(isinstance(node.op, CONTROL) for node in graph.nodes)


def prune_control_flow(graph: Graph) -> Graph:
    """Drops unused and empty carried values, moves constants inside, and inlines what is known to run once."""
    if not has_control_flow(graph):
        return graph
    live = set(graph.outputs)
    wanted: dict[Node, set[int]] = defaultdict(set)
    for node in reversed(graph.nodes):
        if node not in live:
            continue
        if isinstance(node.op, ops.Result):
            if node.size and not _passes_through(node.args[0].op, node.op.index):
                wanted[node.args[0]].add(node.op.index)
            elif node.size:
                live.add(node.args[0].args[node.op.index])
            live.add(node.args[0])
        elif isinstance(node.op, ops.Repeat | ops.While):
            wanted[node] = _carried(node.op, wanted[node])
            live.update(node.args[index] for index in wanted[node])
        else:
            live.update(node.args)

    new = {parameter: parameter for parameter in graph.parameters}
    results: dict[Node, Mapping[int, Node]] = {}
    for node in graph.nodes:
        if node not in live or node in new:
            continue
        with located(node.source):
            if isinstance(node.op, ops.If):
                results[node] = _branch(node.op, [new[arg] for arg in node.args], sorted(wanted[node]))
            elif isinstance(node.op, ops.Repeat | ops.While):
                results[node] = _loop(node.op, {index: new[node.args[index]] for index in sorted(wanted[node])})
            elif isinstance(node.op, ops.Custom):
                results[node] = dict(enumerate(build.custom(node.op.kernel, [new[arg] for arg in node.args])))
            elif not isinstance(node.op, ops.Result):
                new[node] = Node(node.op, [new[arg] for arg in node.args], node.shape, node.dtype)
            elif not node.size:
                new[node] = build.full(node.shape, 0, node.dtype)
            elif _passes_through(node.args[0].op, node.op.index):
                new[node] = new[node.args[0].args[node.op.index]]
            else:
                new[node] = results[node.args[0]][node.op.index]
    return Graph(graph.parameters, tuple(new[output] for output in graph.outputs))


def _passes_through(op: ops.Op, index: int) -> bool:
    return isinstance(op, ops.Repeat | ops.While) and op.body.outputs[index] is op.body.parameters[index]


def _carried(op: ops.Repeat | ops.While, wanted: set[int]) -> set[int]:
    """The carried values that the wanted results, and the condition, depend on."""
    if not wanted:
        return set()
    carried = set(wanted) | (_used([op.condition]) if isinstance(op, ops.While) else set())
    indices = {parameter: index for index, parameter in enumerate(op.body.parameters)}
    stack = [op.body.outputs[index] for index in carried]
    seen = set(stack)
    while stack:
        node = stack.pop()
        needed = node.args
        if node in indices:
            carried.add(indices[node])
            needed = (op.body.outputs[indices[node]],)
        stack += [arg for arg in needed if arg not in seen]
        seen.update(needed)
    return carried


def _used(graphs: Iterable[Graph]) -> set[int]:
    used: set[int] = set()
    for graph in graphs:
        nodes = set(graph.nodes)
        used.update(index for index, parameter in enumerate(graph.parameters) if parameter in nodes)
    return used


def _is_literal(node: Node) -> bool:
    """Whether a nested graph can hold its own copy of `node` for nothing."""
    return isinstance(beneath_views(node).op, _LEAVES)


def _inlined(graph: Graph, operands: Mapping[int, Node], outputs: Iterable[int]) -> list[Node]:
    given = {graph.parameters[index]: operand for index, operand in operands.items()}
    return substituted([graph.outputs[index] for index in outputs], given)


def _narrowed(graph: Graph, operands: Mapping[int, Node], kept: Sequence[int], outputs: Sequence[int]) -> Graph:
    """`graph` with only the `kept` parameters; the other operands are literals, and are copied in."""
    literals = {index: operand for index, operand in operands.items() if index not in kept}

    def body(*parameters: Node) -> list[Node]:
        return _inlined(graph, literals | dict(zip(kept, parameters, strict=True)), outputs)

    return prune_control_flow(build.function([operands[index] for index in kept], body))


def _once(graph: Graph, operands: Mapping[int, Node], outputs: Sequence[int]) -> dict[int, Node]:
    pruned = prune_control_flow(Graph(graph.parameters, tuple(graph.outputs[index] for index in outputs)))
    return dict(zip(outputs, _inlined(pruned, operands, range(len(outputs))), strict=True))


def _loop(op: ops.Repeat | ops.While, operands: Mapping[int, Node]) -> Mapping[int, Node]:
    kept = [index for index, x in operands.items() if not (_passes_through(op, index) and _is_literal(x)) and x.size]
    if not kept or (isinstance(op, ops.While) and build.splat_value(op.condition.outputs[0]) == 0):
        return operands
    if isinstance(op, ops.Repeat) and op.count == 1:
        return _once(op.body, operands, kept)
    body, initial = _narrowed(op.body, operands, kept, kept), [operands[index] for index in kept]
    if isinstance(op, ops.Repeat):
        return dict(zip(kept, build.repeat(op.count, body, initial), strict=True))
    return dict(zip(kept, build.while_(_narrowed(op.condition, operands, kept, [0]), body, initial), strict=True))


def _branch(op: ops.If, args: Sequence[Node], wanted: Sequence[int]) -> Mapping[int, Node]:
    branches = [
        Graph(side.parameters, tuple(side.outputs[index] for index in wanted)) for side in (op.then, op.otherwise)
    ]
    predicate, operands = args[0], {index: args[1 + index] for index in sorted(_used(branches))}
    if (known := build.splat_value(predicate)) is not None:
        return _once(op.then if known else op.otherwise, operands, wanted)
    kept = [index for index, operand in operands.items() if not _is_literal(operand) and operand.size]
    then, otherwise = (_narrowed(side, operands, kept, wanted) for side in (op.then, op.otherwise))
    return dict(zip(wanted, build.if_(predicate, then, otherwise, [operands[index] for index in kept]), strict=True))
