"""A copy of a model that may be changed, and weights that are computed whenever they are read."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def twin_of(model: nn.Module) -> Any:
    """Its modules are new, and its tensors are the original's."""
    shared = (*model.parameters(), *model.buffers(), getattr(model, "hf_quantizer", None))
    return copy.deepcopy(model, {id(each): each for each in shared})


def compute(module: nn.Module, name: str, function: Callable[[Any], Tensor]) -> None:
    """From now on the attribute is `function(module)`. A tensor that had its name becomes `<name>_codes`."""
    if name in module._parameters:
        module._parameters[f"{name}_codes"] = module._parameters.pop(name)
    module.__class__ = type(type(module).__name__, (type(module),), {name: property(function)})


def is_torchaos(tensor: Tensor) -> bool:
    """Told without importing torchao, which may not be installed."""
    return type(tensor).__module__.startswith("torchao")


class _WeightsOnly(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) > 1 and is_torchaos(args[1]):
            args = (args[0], args[1].dequantize(), *args[2:])
        return func(*args, **(kwargs or {}))


@contextmanager
def unrounded(model: nn.Module) -> Iterator[None]:
    """Inside the block no layer quantises its input, which would blow the least difference up to a whole step."""
    rounding = [each for each in model.modules() if getattr(each, "quantization_scheme", None)]
    rounding = [each for each in rounding if getattr(each, "quantization_enabled", True)]
    try:
        for module in rounding:
            vars(module)["quantization_enabled"] = False
        with _WeightsOnly():
            yield
    finally:
        for module in rounding:
            vars(module)["quantization_enabled"] = True
