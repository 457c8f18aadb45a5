"""Adapts the calls of a step that is being traced."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import REDUCE_OP_TO_STR, traceable_collective_remaps
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ranvier.errors import InputError, UnsupportedError

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_ATTENTION_WITHOUT_DROPOUT = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


class StandIns(TorchFunctionMode):
    """Replaces the model's tensors by identity, for code that holds a parameter itself, as an optimizer does.

    It also replaces `torch.distributed`'s collectives with the functional ones.
    """

    def __init__(self, stand_ins: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(type(leaf) in (Tensor, nn.Parameter) for leaf in pytree.arg_tree_leaves(*args, **(kwargs or {}))):
            args, kwargs = pytree.tree_map_only(Tensor, self._replace, (args, kwargs))
        if func in traceable_collective_remaps:
            named = inspect.signature(func).bind(*args, **(kwargs or {})).arguments
            reduction = {"op": REDUCE_OP_TO_STR[named["op"]]} if "op" in named else {}
            functional: Callable[..., Any] = traceable_collective_remaps[func]
            return functional(**named | reduction)
        if func in _BACKWARD:
            with _refusing_random_ops():
                return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _replace(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._stand_ins:
            return self._stand_ins[id(tensor)]
        if type(tensor) in (Tensor, nn.Parameter) and tensor.requires_grad and torch.is_grad_enabled():
            raise InputError(
                "wrong-weights",
                f"the step uses a tensor of shape {list(tensor.shape)} that needs a gradient and is not in the model. "
                "Give compile_step an nn.ModuleList of all the modules that the step calls.",
            )
        return tensor


@contextmanager
def _refusing_random_ops() -> Iterator[None]:
    """A checkpoint repeats its dropout by rewinding the host's generator, which the device does not follow."""
    mode = get_proxy_mode()
    assert mode is not None
    nodes = mode.tracer.graph.nodes
    earlier = len(nodes)
    yield
    for node in list(nodes)[earlier:]:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random and node.target is not _ATTENTION_WITHOUT_DROPOUT:
            raise UnsupportedError(
                "unsupported-op",
                f"the backward pass would draw again for {node.target}, and get other values than the forward pass. "
                "Keep dropout out of torch.utils.checkpoint, or turn gradient checkpointing off.",
            )
