"""What `load` returns: an instance of the model's own class, without weights, whose calls go to the device."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ranvier.base import files
from ranvier.runtime.package import Package
from ranvier.torch.errors import InputRuntimeError, InputTypeError
from ranvier.transformers import generation, ranks, saving
from ranvier.transformers.saving import Parts

_PARTIAL_CALL = re.compile(r"get_\w+_features|get_image_embeddings")
"""The methods by which transformers runs one tower of a model."""


class CompiledModel:
    """Stands before the model's own class, which brings `generate()`, `config` and the rest."""

    _parts: Parts

    @property
    def packages(self) -> dict[str, Package]:
        """The entry points that have been compiled, by name."""
        decoder, encoder = self._parts.decoder, self._parts.encoder
        shapes = {key: shape.traced.package for key, shape in encoder.shapes.items()} if encoder else {}
        return shapes | (decoder.steps.package.entry_points if decoder else {})

    @property
    def device(self) -> torch.device:
        """Where the inputs and outputs are."""
        return torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return self._parts.dtype

    def save_pretrained(self, save_directory: files.StrPath) -> None:
        """Writes all that `ranvier.transformers.load` needs."""
        saving.save(self, self._parts, save_directory)

    def _supports_logits_to_keep(self) -> bool:
        return True

    def _apply(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Behind `to`, `half` and the like."""
        converted = convert(torch.empty(0, dtype=self.dtype))
        if (converted.dtype, converted.device) != (self.dtype, self.device):
            problem = f"the model was compiled for {self.dtype}, and takes its inputs on the CPU"
            raise InputRuntimeError("on-device", f"{problem}. Convert the original, and load that.")
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        raise InputRuntimeError("on-device", "the weights are packed. Use save_pretrained, or the original model.")

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise InputTypeError("on-device", "a compiled model cannot be pickled or copied. Use save_pretrained.")

    def _load_from_state_dict(self, *args: Any) -> None:
        raise InputRuntimeError("on-device", "the weights are packed. Change the original's, and load it again.")


def compiled_model(skeleton: PreTrainedModel, parts: Parts) -> Any:
    """Turns `skeleton`, which is on the meta device, into the model that `parts` run."""
    own = type(skeleton)
    encoder, decoder = parts.encoder, parts.decoder
    source_reader = skeleton.get_encoder() if encoder and decoder else None
    for name, module in skeleton.named_modules():
        if name and module is not source_reader:
            module.register_forward_pre_hook(functools.partial(_refuse_part, name))
    if decoder:
        runners = {"forward": functools.partial(generation.forward, decoder, encoder)}
        skeleton.generation_config.cache_implementation = None
    else:
        assert encoder
        names = ["forward", *filter(_PARTIAL_CALL.fullmatch, dir(own))]
        runners = {name: functools.partial(encoder.call, name) for name in names}
    if source_reader is not None and encoder:
        run = functools.partial(encoder.call, "forward")
        source_reader.forward = _method(type(source_reader).forward, run).__get__(source_reader)
    methods = {name: _method(getattr(own, name), run) for name, run in runners.items()}
    if decoder and decoder.sizes.ranks > 1:
        methods["generate"] = ranks.drawing_alike()(own.generate)  # type: ignore[attr-defined]
    # Pipelines tell what a model can do by the name of its class.
    skeleton.__class__ = type(own.__name__, (CompiledModel, own), methods | {"__module__": own.__module__})
    vars(skeleton)["_parts"] = parts
    return skeleton.eval()


def _method(original: Callable[..., Any], run: Callable[[dict[str, Any]], Any]) -> Callable[..., Any]:
    """With the signature of `original`, which `generate()` and pipelines read."""
    _, *parameters = inspect.signature(original).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
            problem = f"{original.__name__} got too many arguments by position"
            raise InputTypeError("wrong-inputs", f"{problem}. Give them by name.")
        arguments = dict(zip(names, args, strict=False)) | kwargs
        as_record = arguments.pop("return_dict", None)
        with torch.no_grad():
            result = run(arguments)
        as_record = self.config.return_dict if as_record is None else as_record
        return result.to_tuple() if not as_record and hasattr(result, "to_tuple") else result

    return method


def _refuse_part(name: str, module: nn.Module, inputs: Any) -> None:
    problem = f"{name} cannot run by itself, because its weights are packed into the compiled model"
    raise InputRuntimeError("on-device", f"{problem}. Call the whole model, or load that part of the original.")
