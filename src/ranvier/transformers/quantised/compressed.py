"""Checkpoints of compressed-tensors, whose layers would otherwise all be widened by the first call."""

from functools import partial
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationStatus
from torch import Tensor

from ranvier.transformers.quantised.twins import compute

_NARROW_FORMATS = ("pack-quantized", "naive-quantized", "int-quantized", "float-quantized", "mxfp8-quantized")


def narrowed(model: Any) -> Any:
    """Each layer decompresses its weight when it reads it. Formats with no narrow form here are widened now."""
    if hook := vars(model).pop("ct_decompress_hook", None):
        del model._forward_pre_hooks[hook.id]
    for module in list(model.modules()):
        scheme = getattr(module, "quantization_scheme", None)
        if scheme and scheme.weights and module.quantization_status is QuantizationStatus.COMPRESSED:
            form = getattr(scheme.format, "value", scheme.format)
            compressor = BaseCompressor.get_value_from_registry(form)
            if form in _NARROW_FORMATS:
                shape = getattr(module, "weight_shape", None)
                compute(module, "weight", partial(_weight, compressor, None if shape is None else shape.tolist()))
            else:
                compressor.decompress_module(module)
    return model


def _weight(compressor: Any, shape: list[int] | None, layer: Any) -> Tensor:
    parts: dict[str, Any] = {name.removesuffix("_codes"): x for name, x in layer.named_parameters(recurse=False)}
    if shape:
        parts["weight_shape"] = torch.Size(shape)
    result: Tensor = compressor.decompress(parts, layer.quantization_scheme)["weight"]
    return result
