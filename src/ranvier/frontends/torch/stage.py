"""Builds the `Model` for a captured graph, or for one stretch of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import fx

from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.base.torch_tensors import to_array
from ranvier.errors import UnsupportedError
from ranvier.frontends.torch.captured import Captured, has_values, is_static, needed, varying_axes
from ranvier.frontends.torch.lower import Lowering, Value, constant, leaf
from ranvier.frontends.torch.registry import Complex
from ranvier.frontends.torch.rules.complex_numbers import to_pairs
from ranvier.graph import build, ops
from ranvier.graph.ir import SEED_SHAPE, Graph, Model, Node, Shape, located

SEED = "random seed"
"""The name of the last input of a model that has random ops."""


@dataclass(frozen=True, slots=True)
class Stage:
    """Calls that run on the device together. Weights, constants and state are at hand without being inputs."""

    calls: Sequence[fx.Node]
    inputs: Sequence[fx.Node]
    outputs: Sequence[fx.Node]
    updates: Mapping[fx.Node, fx.Node]
    """New values of state."""

    @staticmethod
    def whole(captured: Captured) -> "Stage":
        """Its outputs are the model's, and then the new value of each input that the model writes."""
        written = [captured.updates[node] for node in captured.inputs if node in captured.updates]
        updates = {node: captured.updates[node] for node in captured.state}
        return Stage(needed(captured.module.graph), captured.inputs, [*captured.outputs, *written], updates)


def _macs(graph: Graph) -> int:
    total = 0
    for node in graph.nodes:
        if isinstance(node.op, ops.Dot):
            total += node.size * node.args[0].shape[2]
        elif isinstance(node.op, ops.Conv):
            total += node.size * (node.args[1].size // node.args[1].shape[0])
    return total


def to_model(captured: Captured, stage: Stage | None = None) -> Model:
    """Weights share the memory of PyTorch's tensors. Fake and meta ones get nodes, but no values."""
    stage = stage or Stage.whole(captured)
    parameters: list[Node] = []
    values: dict[fx.Node, Value] = {}

    def parameter(name: str, shape: Shape, dtype: DType) -> Node:
        parameters.append(build.parameter(len(parameters), shape, dtype, name))
        return parameters[-1]

    read = {operand for node in stage.calls for operand in node.all_input_nodes}
    read.update(stage.outputs, stage.updates, stage.updates.values())
    state = [node for node in captured.state if node in read]
    for node in (*stage.inputs, *state, *(node for node in (*captured.weights, *captured.constants) if node in read)):
        name, example = captured.names.get(node, node.name), node.meta["val"]
        if not is_static(example):
            problem = f"the input {name} has the dynamic shape {list(example.shape)}. Export without dynamic_shapes."
            raise UnsupportedError("dynamic-shape", problem)
        with located(Source(name)):
            if node in captured.constants:
                values[node] = constant(captured.constants[node])
            else:
                values[node] = leaf(example, partial(build.weight if node in captured.weights else parameter, name))
    lowering = Lowering(partial(parameter, SEED, SEED_SHAPE, DType.U32), captured.root)
    for node in stage.calls:
        values[node] = lowering.call(node, values)

    def result(node: fx.Node) -> Node:
        value = values[node]
        return to_pairs(value) if isinstance(value, Complex) else value

    outputs = list(map(result, stage.outputs))
    aliases = {len(outputs) + offset: len(stage.inputs) + offset for offset in range(len(state))}
    for node, old in zip(state, parameters[len(stage.inputs) :], strict=False):
        new = result(stage.updates.get(node, node))
        outputs.append(build.broadcast_to(build.convert(new, old.dtype), old.shape))
    padded = [(index, axis) for index, node in enumerate(stage.outputs) for axis in varying_axes(node.meta["val"])]
    if padded:
        sizes = [build.maximum(lowering.true_size(stage.outputs[index], axis), 0) for index, axis in padded]
        outputs.append(build.concatenate([build.reshape(build.convert(x, DType.S32), [1]) for x in sizes], 0))
    graph = Graph(tuple(parameters), tuple(outputs))
    weights: dict[str, torch.Tensor] = {captured.names[n]: x for n, x in captured.weights.items() if n in read}
    model = Model(
        graph,
        captured.name,
        weights={name: to_array(tensor) for name, tensor in weights.items() if has_values(tensor)},
        aliases=aliases,
        state=frozenset(aliases.values()),
        seed=len(parameters) - 1 if len(parameters) > len(stage.inputs) + len(state) else None,
        lengths=tuple(padded),
        macs=_macs(graph),
        histogram=captured.histogram,
    )
    return lowering.checks.finish(model)
