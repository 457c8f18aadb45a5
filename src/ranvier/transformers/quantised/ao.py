"""Quantises by torchao, and shows a trace which of its weights have only four bits."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torchao.core.config import AOBaseConfig
from torchao.quantization import (
    Float8WeightOnlyConfig,
    Int8WeightOnlyConfig,
    IntxUnpackedToInt8Tensor,
    IntxWeightOnlyConfig,
    PerGroup,
    dequantize_affine,
    quantize_,
)
from transformers.pytorch_utils import Conv1D

from ranvier.torch.errors import InputValueError
from ranvier.transformers.quantised.twins import compute

NAMES = ("fp8", "int8", "int4")
_GROUP_MAX, _GROUP_MIN = 128, 32
_INT4 = torch.int4  # type: ignore[attr-defined]
_INT4_LIMITS = -8, 7


def check(quantize: Any) -> None:
    if not isinstance(quantize, AOBaseConfig) and quantize not in NAMES:
        problem = f"quantize must be {', '.join(map(repr, NAMES))} or a config of torchao, and is {quantize!r}"
        raise InputValueError("bad-option", f"{problem}.")


def quantised(model: Any, quantize: Any) -> Any:
    """Every linear layer and expert, but for the last layer, whose weight is often the embedding too."""
    head, count = model.get_output_embeddings(), 0
    for path, module in list(model.named_modules()):
        if type(module) is nn.Linear and module is not head:
            quantize_(module, _config(quantize, module.in_features))
            count += 1
        elif isinstance(module, Conv1D) or path.endswith(".experts"):
            matrices = [name for name, x in module.named_parameters(recurse=False) if x.ndim > 1 and "bias" not in name]
            for name in matrices:
                _quantise_parameter(module, name, quantize)
            count += len(matrices)
    if not count:
        raise InputValueError("bad-option", f"{type(model).__name__} has no linear layer. Leave out quantize.")
    return model


def _config(quantize: Any, inputs: int) -> Any:
    """A layer whose inputs make no groups of a useful size gets 8 bits in the place of 4."""
    group = math.gcd(inputs, _GROUP_MAX)
    if quantize == "int4" and group >= _GROUP_MIN:
        return IntxWeightOnlyConfig(_INT4, PerGroup(group))
    if quantize == "fp8":
        return Float8WeightOnlyConfig(set_inductor_config=False)
    return Int8WeightOnlyConfig(set_inductor_config=False) if quantize in NAMES else quantize


def _quantise_parameter(module: nn.Module, name: str, quantize: Any) -> None:
    """By way of a linear layer with the same rows."""
    weight, is_turned = getattr(module, name), isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
    weight = weight.mT if is_turned else weight
    layer = nn.Linear(weight.shape[-1], 1, bias=False, device="meta")
    layer.weight = nn.Parameter(weight.flatten(0, -2).contiguous(), requires_grad=False)
    quantize_(layer, _config(quantize, layer.in_features))
    module._parameters[name] = layer.weight
    compute(module, name, partial(_shaped, _reader(name, layer.weight), weight.shape, is_turned))


def _shaped(read: Callable[[Any], Tensor], shape: torch.Size, is_turned: bool, layer: Any) -> Tensor:
    weight = read(layer).reshape(shape)
    return weight.mT if is_turned else weight


def narrowed(model: Any) -> Any:
    for module in model.modules():
        weight = module._parameters.get("weight")
        if _has_four_bits(weight) and weight.activation_quantization is None:
            compute(module, "weight", _reader("weight", weight))
    return model


def _has_four_bits(weight: Any) -> bool:
    return isinstance(weight, IntxUnpackedToInt8Tensor) and weight.target_dtype is _INT4


def _reader(name: str, weight: Any) -> Callable[[Any], Tensor]:
    """A symmetric weight has zero points too, which are all 0."""
    has_zeros = _has_four_bits(weight) and not weight.is_meta and bool(weight.zero_point.any())
    return partial(_dequantised, name, has_zeros)


def _dequantised(name: str, has_zeros: bool, layer: Any) -> Tensor:
    """torchao holds four bits in a byte. The clamp changes nothing, and tells the compiler so."""
    weight = getattr(layer, f"{name}_codes")
    if not _has_four_bits(weight):
        return cast(Tensor, weight.dequantize())
    codes = weight.qdata.clamp(*_INT4_LIMITS)
    scaling = weight.block_size, weight.scale, weight.zero_point if has_zeros else None
    return cast(Tensor, dequantize_affine(codes, *scaling, torch.int8, *_INT4_LIMITS, output_dtype=weight.dtype))
