"""What the encoder and the decoder both need."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedModel

Flags = str | Sequence[str] | None

_TOLERANCE = 1e-4
"""Of the relative distance between two float32 results that differ only in the order of their sums."""
_HALVES = (torch.bfloat16, torch.float16)


def in_float32() -> TorchDispatchMode:
    """Runs a 16-bit model without its rounding, which would hide a real difference. It widens one weight at a time."""
    return _Widening()  # type: ignore[no-untyped-call]


class _Widening(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.float() if value.dtype in _HALVES else value
            return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value

        if func is torch.ops.aten.detach.default:  # A layer may read a weight's `data`, and later put that back.
            return func(*args)
        args, kwargs = pytree.tree_map(widened, (args, kwargs or {}))
        return func(*args, **kwargs)


def moved_to(device: torch.device, inputs: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda x: x.to(device), inputs)


def takes(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def agree(found: Tensor, expected: Tensor) -> bool:
    """Whether two results differ by no more than float32's rounding."""
    if found.shape != expected.shape:
        return False
    differs = found != expected
    distance = (found[differs].double() - expected[differs].double()).norm()
    size = expected.double().nan_to_num(0, 0, 0).norm()
    return bool(distance <= _TOLERANCE * size)


def lengthened(tensor: Tensor, length: int, value: int | None = None, axis: int = 1) -> Tensor:
    """`tensor` followed by `value`, or else by copies of its last slice."""
    shape = list(tensor.shape)
    shape[axis] = length - shape[axis]
    filling = tensor.narrow(axis, -1, 1).expand(shape) if value is None else tensor.new_full(shape, value)
    return torch.cat([tensor, filling], axis)


def skeleton_of(kind: type[PreTrainedModel], config: Any) -> Any:
    """The model without its weights."""
    config = copy.deepcopy(config)
    for setting in "distributed_config", "quantization_config":
        vars(config).pop(setting, None)
    with torch.device("meta"):
        return kind(config).eval()
