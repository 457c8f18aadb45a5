"""The quantize and dequantize ops that PyTorch's flows leave in a model. Their own kernels are written in Python."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ranvier.frontends.torch.registry import decomposition


def _by_pytorch(name: str, x: Tensor, scale: Any, *args: Any, **kwargs: Any) -> Any:
    """The module that has the kernels is the one that defined the op, so it is loaded already."""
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
