"""Looks at a network that its user may change at any time, and sees through its LoRA layers.

The compiler is only ever shown the network without adapters, and their effect as part of the weights. So another
adapter is only other weights.
"""

import copy
import hashlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ranvier.base.torch_tensors import to_array
from ranvier.errors import UnsupportedError

_PLAIN = (type(None), bool, int, float, str, torch.dtype)
_NO_SETTINGS = frozenset({"config", "generation_config", "name_or_path", "peft_config", "lora_scale", "forward"})
"""The config is looked at once, and not in each layer that refers to it. The others do not bear on a call's result."""
_SET_BY_SAVING = frozenset({"architectures", "dtype", "model_type", "transformers_version"})


class StandIn:
    """What Ranvier sets as a module's `forward`."""


def _is_adapted(module: nn.Module) -> bool:
    """Whether it is one of peft's layers."""
    return "base_layer" in module._modules and hasattr(module, "merge")


def _layers(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each layer once for each place that it has. One of peft's counts as a whole."""
    yield path, module
    if not _is_adapted(module):
        for name, child in module._modules.items():
            if child is not None:
                yield from _layers(child, f"{path}.{name}")


def _base(layer: Any) -> Any:
    return layer.get_base_layer() if _is_adapted(layer) else layer


def structure(network: nn.Module) -> str:
    """A digest of all that tracing depends on: layers, their settings, and the types of the weights."""
    facts: list[object] = [_config(network)]
    for path, layer in _layers(network):
        layer = _base(layer)
        own = vars(layer)
        if "forward" in own:
            require_own_forward(layer, type(network).__name__ + path)
        settings = [(name, _spell(x)) for name, x in own.items() if name[0] != "_" and name not in _NO_SETTINGS]
        tensors = [(name, _spell(x)) for name, x in (layer._parameters | layer._buffers).items()]
        hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()] if path else []
        facts.append((path, type(layer).__name__, sorted(settings), tensors, [id(x) for x in hooks if _is_users(x)]))
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _config(network: nn.Module) -> list[tuple[str, Any]]:
    config = getattr(network, "config", {})
    fields = config if isinstance(config, dict) else vars(config)
    return sorted((name, _spell(x, 0)) for name, x in fields.items() if name[0] != "_" and name not in _SET_BY_SAVING)


def require_own_forward(layer: nn.Module, name: str) -> None:
    if not isinstance(vars(layer).get("forward", StandIn()), StandIn):
        problem = f"{name} has its forward replaced, as offloading and step caches do"
        raise UnsupportedError("unsupported-model", f"{problem}. Turn that off: it cannot be compiled.")


def _is_users(hook: Callable[..., Any]) -> bool:
    """transformers collects hidden states through hooks, which it adds when they are first asked for."""
    return not getattr(hook, "__module__", "").startswith("transformers.")


def _spell(value: Any, depth: int = 2) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):
        return tuple(value.shape), value.dtype
    if isinstance(value, list | tuple):
        return [_spell(item, depth) for item in value]
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    inner = [(name, _spell(x, depth - 1)) for name, x in fields.items()] if depth else []
    return getattr(value, "__name__", type(value).__name__), inner


def adapters(network: nn.Module, scale: float) -> str:
    """A digest of which adapters act, and how strongly."""
    facts = [
        (path, scale, x.active_adapters, x.merged_adapters, x.disable_adapters, getattr(x, "scaling", None))
        for path, x in _layers(network)
        if _is_adapted(x)
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def checksums(network: nn.Module) -> tuple[int, int]:
    """Of the weights, and of the tensors outside the state dict. A write through `.data` leaves no other sign."""
    saved = network.state_dict(keep_vars=True)
    others = [buffer for name, buffer in network.named_buffers() if name not in saved]
    others += [x for layer in network.modules() for x in vars(layer).values() if isinstance(x, Tensor)]
    return _checksum(list(saved.values())), _checksum(others)


def _checksum(tensors: list[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        if not tensor.is_meta:
            total = zlib.crc32(np.ascontiguousarray(to_array(tensor)).reshape(-1).view(np.uint8).data, total)
    return total


def plain(network: nn.Module, scale: float = 1.0) -> Any:
    """The network as it computes now, with its adapters merged. It shares the weights that they leave alone."""
    made: dict[int, nn.Module] = {}

    def twin(layer: Any, merges: bool) -> Any:
        if id(layer) not in made:
            made[id(layer)] = bare = _bare_copy(layer)
            is_adapted = _is_adapted(layer)
            for name, child in layer._modules.items():
                bare._modules[name] = None if child is None else twin(child, merges and not is_adapted)
            if merges and is_adapted:
                made[id(layer)] = _merged(copy.deepcopy(bare), scale)
        return made[id(layer)]

    result = twin(network, merges=True)
    result._forward_pre_hooks.clear()  # The original runs them, around the compiled call.
    result._forward_hooks.clear()
    return result


def _bare_copy(layer: nn.Module) -> Any:
    """Without Ranvier's stand-in, and without the marks by which a model knows that it has adapters."""
    bare = object.__new__(type(layer))
    for name, value in vars(layer).items():
        if not isinstance(value, StandIn) and name not in ("peft_config", "_hf_peft_config_loaded"):
            vars(bare)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    return bare


def _merged(layer: Any, scale: float) -> Any:
    """As the layer's own `forward` chooses."""
    with torch.no_grad():
        if layer.disable_adapters:
            if layer.merged:
                layer.unmerge()
        elif not layer.merged:
            if scale != 1:
                layer.scale_layer(scale)
            layer.merge()
    return layer.get_base_layer()
