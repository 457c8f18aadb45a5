"""Checkpoints with `float8_e4m3fn` weights and a scale for each block, which transformers widens if it has no GPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import FineGrainedFP8Config
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from ranvier.errors import UnsupportedError
from ranvier.transformers.common import skeleton_of
from ranvier.transformers.quantised.twins import compute

_KEPT_NARROW = "ranvier-fp8"
METHODS = ("fp8", _KEPT_NARROW)
_SCALES = "_scale_inv"
_EXPONENT_BIAS = 127


@register_quantization_config(_KEPT_NARROW)
class _Config(FineGrainedFP8Config):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.quant_method = _KEPT_NARROW  # type: ignore[assignment]


@register_quantizer(_KEPT_NARROW)
class _Loader(FineGrainedFP8HfQuantizer):
    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """No kernel of a GPU will run."""


def keep_narrow(config: Any) -> None:
    """Has `from_pretrained` load the weights as they are stored."""
    config.quantization_config = config.quantization_config | {"quant_method": _KEPT_NARROW}


def narrowed(model: Any) -> Any:
    """Puts the model's plain layers in the place of those that call a GPU."""
    plain, block = skeleton_of(type(model), model.config), model.config.quantization_config.weight_block_size
    for path, module in list(model.named_modules()):
        tensors = dict(module.named_parameters(recurse=False))
        if names := [name.removesuffix(_SCALES) for name in tensors if name.endswith(_SCALES)]:
            layer = plain.get_submodule(path)
            layer._parameters.update(tensors)
            if hasattr(layer, "config"):
                layer.config = module.config
            for name in names:
                if tensors[name].dtype is torch.float8_e4m3fn:
                    layer._parameters[name + _SCALES] = _as_floats(tensors[name + _SCALES])
                    compute(layer, name, partial(_weight, name, block, model.dtype))
                elif tensors[name].itemsize == 1:
                    problem = f"{path}.{name} is packed in {tensors[name].dtype}, and not in float8_e4m3fn"
                    raise UnsupportedError("unsupported-model", f"{problem}. Load it yourself, and pass the model.")
            model.set_submodule(path, layer)
    return model


def _as_floats(scales: Tensor) -> torch.nn.Parameter:
    """Scales of one byte are powers of two."""
    if scales.itemsize == 1:
        scales = (scales.view(torch.uint8).float() - _EXPONENT_BIAS).exp2()
    return torch.nn.Parameter(scales, requires_grad=False)


def _weight(name: str, block: tuple[int, int] | None, dtype: torch.dtype, layer: Any) -> Tensor:
    codes, scales = getattr(layer, f"{name}_codes"), getattr(layer, name + _SCALES)
    if block:
        rows, columns = codes.shape[-2:]
        scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    elif scales.ndim:
        scales = scales.reshape(*scales.shape[: codes.ndim - 2], -1, 1)
        scales = scales.repeat_interleave(codes.shape[-2] // scales.shape[-2], -2)
    result: Tensor = (codes.float() * scales.float()).to(dtype)
    return result
