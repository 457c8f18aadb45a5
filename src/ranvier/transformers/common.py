"""What the encoder and the decoder both need."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Flags = str | Sequence[str] | None

_TOLERANCE = {torch.bfloat16: 0.15, torch.float16: 0.03}
"""Of the relative distance between two eager results that differ only in the order of their sums."""


def takes(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two results of a model that computes in `dtype` differ by no more than its rounding."""
    if found.shape != expected.shape:
        return False
    differs = found != expected
    distance = (found[differs].double() - expected[differs].double()).norm()
    size = expected.double().nan_to_num(0, 0, 0).norm()
    return bool(distance <= _TOLERANCE.get(dtype, 1e-4) * size)


def lengthened(tensor: Tensor, length: int, value: int | None = None, axis: int = 1) -> Tensor:
    """`tensor` followed by `value`, or else by copies of its last slice."""
    shape = list(tensor.shape)
    shape[axis] = length - shape[axis]
    filling = tensor.narrow(axis, -1, 1).expand(shape) if value is None else tensor.new_full(shape, value)
    return torch.cat([tensor, filling], axis)
