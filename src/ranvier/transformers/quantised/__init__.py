"""Quantised models, set up so that a trace sees their narrow weights. The libraries that made them do the rest."""

from typing import Any

from transformers import PreTrainedModel

from ranvier.errors import UnsupportedError, require_extra
from ranvier.torch.errors import InputValueError
from ranvier.transformers.quantised import float8
from ranvier.transformers.quantised.twins import is_torchaos, twin_of

_METHODS = (*float8.METHODS, "compressed-tensors", "torchao")


def method_of(config: Any) -> str | None:
    """How a checkpoint was quantised, by transformers' name for that."""
    settings = getattr(config, "quantization_config", None)
    method = settings.get("quant_method") if isinstance(settings, dict) else getattr(settings, "quant_method", None)
    return method and str(getattr(method, "value", method))


def check_option(quantize: Any) -> None:
    if quantize is not None:
        require_extra("torchao", "quantize=", "quantize")
        from ranvier.transformers.quantised import ao

        ao.check(quantize)


def loading_options(name: str, config: Any, options: dict[str, Any]) -> dict[str, Any]:
    """For `from_pretrained`, so that it loads a checkpoint with this config as it is stored."""
    method = method_of(config)
    if method == "fp8" and not options.keys() & {"config", "quantization_config", "distributed_config"}:
        require_extra("accelerate", name, "quantize")
        float8.keep_narrow(config)
        return options | {"config": config}
    if method in ("compressed-tensors", "torchao"):
        require_extra(method, name, "quantize")
    elif method and method not in _METHODS:
        problem = f"{name} is quantised by {method}, and load takes fp8, compressed-tensors and torchao"
        advice = "Use such a checkpoint, or the original one with quantize="
        raise UnsupportedError("unsupported-model", f"{problem}. {advice}.")
    return options


def narrow_form(model: PreTrainedModel, quantize: Any) -> Any:
    """`model` itself, unless it is quantised or is to be. Then a twin, which shares all its other tensors."""
    method = method_of(model.config)
    if quantize is not None and method:
        raise InputValueError("bad-option", f"the model is already quantised, by {method}. Leave out quantize.")
    if method in float8.METHODS:
        return float8.narrowed(twin_of(model))
    if method == "compressed-tensors":
        from ranvier.transformers.quantised import compressed

        return compressed.narrowed(twin_of(model))
    if quantize is not None or any(map(is_torchaos, model.parameters())):
        from ranvier.transformers.quantised import ao

        twin = twin_of(model)
        return ao.narrowed(twin if quantize is None else ao.quantised(twin, quantize))
    return model
