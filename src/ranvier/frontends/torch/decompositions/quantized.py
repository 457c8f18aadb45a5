"""The ops that PyTorch's quantisation flows leave in a model."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ranvier.frontends.torch.registry import decomposition

aten = torch.ops.aten


def _by_pytorch(name: str, x: Tensor, scale: Any, *args: Any, **kwargs: Any) -> Any:
    """Its kernels are written in Python. Their module is the one that defined the op, so it is loaded."""
    if isinstance(scale, Tensor) and scale.dtype is torch.float64:
        scale = scale.float()  # Observers give float64 scales, with which the whole tensor would be widened.
    return getattr(import_module("torch.ao.quantization.fx._decomposed"), name)(x, scale, *args, **kwargs)


def _with_tensors(name: str, x: Tensor, scale: Tensor, zero: Tensor, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's kernel reads these two as Python numbers."""
    return _by_pytorch(name, x, scale.reshape(()), zero.reshape(()), *args, **kwargs)


for _verb in "quantize", "dequantize":
    for _name in (f"{_verb}_per_{unit}" for unit in ("tensor", "channel", "token")):
        decomposition(f"quantized_decomposed::{_name}")(partial(_by_pytorch, _name))
    decomposition(f"quantized_decomposed::{_verb}_per_tensor.tensor")(partial(_with_tensors, f"{_verb}_per_tensor"))
_GROUPS = "dequantize_per_channel_group"
decomposition(f"quantized_decomposed::{_GROUPS}")(partial(_by_pytorch, _GROUPS))


@decomposition(aten._scaled_mm.default)
def scaled_matmul(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    bias: Tensor | None = None,
    result_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    *_: Any,
) -> Any:
    """With one scale for each operand, or one for each row and column. bfloat16 holds every 8-bit float."""
    by_lines = left_scale.shape == (len(left), 1) and right_scale.shape == (1, right.shape[1])
    if result_scale is not None or not (by_lines or left_scale.numel() == right_scale.numel() == 1):
        return NotImplemented
    dtype = dtype or left.dtype
    working = torch.float32 if dtype is torch.float32 else torch.bfloat16
    result = aten.mm.dtype(left.to(working), right.to(working), torch.float32) * (left_scale * right_scale)
    return (result if bias is None else result + bias).to(dtype)


@decomposition(aten._weight_int8pack_mm.default)
def int8_weight_matmul(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, codes.to(x.dtype) * scales[:, None])
