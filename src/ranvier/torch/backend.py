"""The back end for `torch.compile(model, backend="ranvier")`."""

import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, SubclassGetAttrAOTInput
from torch._functorch.aot_autograd import aot_module_simplified
from torch.utils._python_dispatch import _disable_current_modes

from ranvier import flags
from ranvier.errors import UsageError, notify
from ranvier.frontends.torch import RECORDING, Captured, is_static
from ranvier.options import Settings
from ranvier.torch.partition import compile_plan
from ranvier.torch.plan import Plan
from ranvier.torch.training.mirror import checksum

__all__ = ["backend"]


def backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """`options` may hold `compiler_args`, as for `trace`."""
    if unknown := set(options or {}) - {"compiler_args"}:
        raise UsageError("bad-option", f"torch.compile's options may hold compiler_args, but not {unknown.pop()!r}.")
    reason = getattr(graph, "compile_subgraph_reason", None)
    if reason is not None and reason.graph_break:
        place = f" at {reason.user_stack[-1].filename}:{reason.user_stack[-1].lineno}" if reason.user_stack else ""
        message = f"torch.compile left the graph{place}, so that step runs on the host. fullgraph=True forbids this."
        notify(message)
    return _Specializer(graph, flags.parse((options or {}).get("compiler_args")))


class _Specializer:
    """Compiles the graph for each set of sizes that it meets, since Dynamo may hand over one graph for all of them."""

    def __init__(self, graph: fx.GraphModule, settings: Settings) -> None:
        self._graph, self._settings = graph, settings
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        # Dynamo passes a float that has changed between calls as a tensor, and reads it back with .item().
        self._floats = [
            getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False) and _is_only_read_back(node)
            for node in graph.graph.find_nodes(op="placeholder")
        ]

    def __call__(self, *args: Any) -> Any:
        values = [x.item() if is_float else x for x, is_float in zip(args, self._floats, strict=True)]
        tensors = [x for x in values if isinstance(x, Tensor)]
        key = (torch.is_grad_enabled(), *map(_signature, values))
        if key not in self._compiled:
            weights = {index for index, x in enumerate(tensors) if isinstance(x, torch.nn.Parameter)}
            # Weights that are being trained change at every step, so only inference packs them.
            training = partial(_compile, self._settings, ())
            with RECORDING:
                self._compiled[key] = aot_module_simplified(
                    _with_numbers(self._graph, values),
                    tensors,
                    fw_compiler=training,
                    bw_compiler=training,
                    inference_compiler=partial(_compile, self._settings, weights),
                )
        return self._compiled[key](*tensors)


def _is_only_read_back(node: fx.Node) -> bool:
    return all(user.op == "call_method" and user.target == "item" for user in node.users)


def _signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.requires_grad
    return repr(value)


def _with_numbers(module: fx.GraphModule, values: Sequence[Any]) -> fx.GraphModule:
    """A copy of `module` that takes only the tensors among `values`, and has the others built in."""
    graph = fx.Graph()
    pairs = zip(module.graph.find_nodes(op="placeholder"), values, strict=True)
    numbers = {node: value for node, value in pairs if not isinstance(value, Tensor)}
    copies: dict[fx.Node, Any] = dict(numbers)
    for node in module.graph.nodes:
        if node.target == "item" and node.args[0] in numbers:
            copies[node] = numbers[node.args[0]]
        elif node not in numbers:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {key: node.meta[key] for key in ("stack_trace", "nn_module_stack") if key in node.meta}
    return fx.GraphModule(module, graph)


def _compile(settings: Settings, weights: Collection[int], module: fx.GraphModule, _: Any) -> Callable[..., Any]:
    """`weights` number the caller's tensors, of which AOTAutograd may have split some, as it does a DTensor."""

    def is_weight(node: fx.Node) -> bool:
        origin = node.meta["desc"]
        while isinstance(origin, SubclassGetAttrAOTInput):
            origin = origin.base
        return isinstance(node.meta.get("val"), Tensor) and isinstance(origin, PlainAOTInput) and origin.idx in weights

    nodes = module.graph.find_nodes(op="placeholder")
    return AtenGraph(module, settings, [index for index, node in enumerate(nodes) if weights and is_weight(node)])


@dataclass(eq=False)
class AtenGraph:
    """Runs a functional ATen graph, called with a list of tensors. It compiles at the first call, when it has values.

    The arguments at `weights` are packed, and packed again if their values change. They are compared by checksum,
    because a write through `.data` leaves no other sign.
    """

    module: fx.GraphModule
    settings: Settings
    weights: Collection[int] = ()
    plan: Plan | None = None
    checksums: Sequence[int] = ()
    lock: threading.Lock = field(default_factory=threading.Lock)
    _boxed_call = True

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        with self.lock:  # Dynamo gives one graph to all the models of a class, and each has its own weights.
            return self._run(args)

    def _run(self, args: Sequence[Any]) -> list[Any]:
        nodes = self.module.graph.find_nodes(op="placeholder")
        results: Any = self.module.graph.output_node().args[0]
        weights = {nodes[index]: args[index] for index in self.weights}
        inputs = {node: x for node, x in zip(nodes, args, strict=True) if isinstance(x, Tensor) and node not in weights}
        checksums = list(map(checksum, weights.values()))
        computed = [node for node in results if isinstance(node, fx.Node) and node not in nodes]
        if self.plan is None:
            captured = Captured(self.module, list(inputs), computed, {node: node.name for node in nodes}, weights)
            # The first call runs under a mode of AOTAutograd's, inside which no decomposition can be traced.
            with _disable_current_modes():
                self.plan = compile_plan(captured, self.settings)
        elif checksums != self.checksums:
            self.plan.replace_weights({node.name: tensor for node, tensor in weights.items()})
        self.checksums = checksums
        outputs = self.plan.run({node.name: tensor for node, tensor in inputs.items()})
        values = dict(zip(nodes, args, strict=True))
        values |= {node: _laid_out(x, node.meta["val"]) for node, x in zip(computed, outputs, strict=True)}
        return [values[result] if isinstance(result, fx.Node) else result for result in results]


def _laid_out(tensor: Tensor, example: Tensor) -> Tensor:
    """The code after the graph was traced against eager's strides, and may take views that need them."""
    if not is_static(example):
        return tensor
    like = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype)
    if like.stride() == tensor.stride() or torch._debug_has_internal_overlap(like):
        return tensor
    return like.copy_(tensor)
