"""Keeps a run whose check fails from changing the model's state, which the device updates in place."""

from collections.abc import Mapping

from ranvier.graph import build, ops
from ranvier.graph.ir import Graph, Node, located, ordered, replaced
from ranvier.graph.optimize.rewriter import apply_rules
from ranvier.graph.optimize.updates import write_only_the_change


def kept_on_failure(graph: Graph, state: Mapping[int, int]) -> Graph:
    """The graph's last output is the status. `state` maps each output that is state to its parameter."""
    graph = apply_rules(graph, [write_only_the_change])
    status = graph.outputs[-1]
    before_status = set(ordered([status]))
    with located(status.source):
        passed = build.equal(status, 0)
    outputs = list(graph.outputs)
    dropping: set[Node] = set()
    for output, parameter in state.items():
        new, old = outputs[output], graph.parameters[parameter]
        writes = _scatters_into(old, new)
        if writes is not None and before_status.isdisjoint(writes):
            # Dropping a scatter's rows costs nothing, where a select would copy all of a cache on every run.
            dropping.update(writes)
        else:
            with located(new.source):
                outputs[output] = build.select(passed, new, old)

    def guarded(write: Node, new: Mapping[Node, Node]) -> Node | None:
        if write not in dropping:
            return None
        assert isinstance(write.op, ops.Scatter)
        table, index, rows = (new[arg] for arg in write.args)
        return build.scatter(table, build.select(passed, index, table.size // write.op.pitch), rows, write.op.pitch)

    return Graph(graph.parameters, tuple(replaced(outputs, guarded)))


def _scatters_into(old: Node, new: Node) -> list[Node] | None:
    """The scatters that make `new` of `old`, if `new` would be `old` without them."""
    chain, node = [], new
    while isinstance(node.op, ops.Scatter | ops.Reshape | ops.Transpose):
        chain.append(node)
        node = node.args[0]
    for step in reversed(chain):
        if isinstance(step.op, ops.Transpose):
            node = build.transpose(node, step.op.permutation)
        else:
            node = build.reshape(node, step.shape)
    return [step for step in chain if isinstance(step.op, ops.Scatter)] if node is old else None
