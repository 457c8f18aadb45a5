"""A functional FX graph, and what each of its placeholders and outputs means."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ranvier.errors import UnsupportedError
from ranvier.frontends.torch.lower import needed
from ranvier.frontends.torch.sources import op_name


def has_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def is_operator(node: fx.Node) -> bool:
    """As a user counts them: neither picking one of an op's results nor arithmetic on sizes."""
    return isinstance(node.target, torch._ops.OperatorBase)


@dataclass(frozen=True, eq=False)
class Captured:
    """Every placeholder that holds a tensor is in exactly one of `inputs`, `weights`, `constants` and `state`."""

    module: fx.GraphModule
    inputs: Sequence[fx.Node]
    outputs: Sequence[fx.Node]
    names: Mapping[fx.Node, str]
    """Of each placeholder: the path of an argument, or the key in the state dict."""
    weights: Mapping[fx.Node, torch.Tensor] = field(default_factory=dict)
    constants: Mapping[fx.Node, torch.Tensor] = field(default_factory=dict)
    """Tensors that are in no state dict, so that new weights leave them as they are."""
    state: Mapping[fx.Node, torch.Tensor] = field(default_factory=dict)
    updates: Mapping[fx.Node, fx.Node] = field(default_factory=dict)
    """The new value of each state tensor, and of each input that the model writes."""
    name: str = "model"
    root: str = ""
    """The path of the user's model in the exported module."""

    @property
    def histogram(self) -> Counter[str]:
        return Counter(op_name(node.target) for node in needed(self.module.graph) if is_operator(node))

    @staticmethod
    def of(program: ExportedProgram, name: str, root: str = "", input_names: Sequence[str] = ()) -> "Captured":
        """`program` must be functional."""
        signature, graph = program.graph_signature, program.graph
        placeholders = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
        by_target = {spec.target or spec.arg.name: node for node, spec in placeholders.items()}
        outputs, updates = [], {}
        for value, result in zip(graph.output_node().args[0], signature.output_specs, strict=True):
            if result.kind is OutputKind.USER_OUTPUT:
                outputs += [value] if isinstance(value, fx.Node) else []
            elif result.target is not None:
                updates[by_target[result.target]] = value
        inputs: list[fx.Node] = []
        names: dict[fx.Node, str] = {}
        stored: dict[str, dict[fx.Node, Any]] = {"weights": {}, "constants": {}, "state": {}}
        for node, spec in placeholders.items():
            if not isinstance(node.meta.get("val"), torch.Tensor):
                if node.users:
                    problem = f"the input {spec.target or node.name} is not a tensor. Export again with it fixed."
                    raise UnsupportedError("unsupported-type", problem)
            elif spec.target is None or spec.kind is InputKind.USER_INPUT:
                names[node] = input_names[len(inputs)] if input_names else node.name
                inputs.append(node)
            else:
                names[node] = spec.target.removeprefix(f"{root}.")
                saved = spec.target in program.state_dict
                tensor: Any = program.state_dict[spec.target] if saved else program.constants[spec.target]
                is_weight = saved or isinstance(tensor, torch.nn.Parameter) or not has_values(tensor)
                stored["state" if node in updates else "weights" if is_weight else "constants"][node] = tensor
        return Captured(program.graph_module, inputs, outputs, names, updates=updates, name=name, root=root, **stored)
