"""A functional FX graph, and what each of its placeholders and outputs means."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree as pytree

from ranvier.frontends.torch.registry import ASSERTIONS
from ranvier.frontends.torch.sources import op_name


def has_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def needed(graph: fx.Graph) -> list[fx.Node]:
    """The calls that the graph's outputs and assertions depend on, in order."""
    live = {
        *graph.output_node().all_input_nodes,
        *(node for node in graph.nodes if node.target in ASSERTIONS or node.meta.get("asserts")),
    }
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in live and node.op != "placeholder"]


def is_static(example: Any) -> bool:
    """Whether every tensor in a node's example value has a known shape."""
    tensors = [leaf for leaf in pytree.tree_leaves(example) if isinstance(leaf, torch.Tensor)]
    return not any(map(varying_axes, tensors))


def varying_axes(example: torch.Tensor) -> list[int]:
    """Those whose size depends on data."""
    return [
        axis for axis, extent in enumerate(example.shape) if isinstance(extent, torch.SymInt) and free_symbols(extent)
    ]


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
    tied: Mapping[str, str] = field(default_factory=dict)
    """Keys of the state dict that have the same memory as a tensor in `names`, and that tensor's name."""
    strides: Mapping[fx.Node, tuple[int, ...]] = field(default_factory=dict)
    """Inputs whose strides the result depends on. A call's must be the same on each axis longer than 1."""
    from_start: Collection[fx.Node] = ()
    """Those of them that must also start at the start of their storage."""
    reshaped: Mapping[fx.Node, tuple[int | None, ...]] = field(default_factory=dict)
    """Inputs whose shape is changed in place. Each new axis is that old one, or if None has a single element."""

    @property
    def histogram(self) -> Counter[str]:
        return Counter(op_name(node.target) for node in needed(self.module.graph) if is_operator(node))
