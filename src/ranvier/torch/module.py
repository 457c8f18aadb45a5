"""The module that `trace` returns, and what can be done to one."""

import io
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit._script import RecursiveScriptModule

from ranvier.base import files
from ranvier.base.dtypes import Array
from ranvier.errors import InputError, notify
from ranvier.runtime import archive, storage
from ranvier.runtime.package import Package
from ranvier.torch import held, placing, script, stored
from ranvier.torch.batching import Batching
from ranvier.torch.calling.outputs import rebuild, with_classes
from ranvier.torch.errors import InputValueError
from ranvier.torch.live import LiveTensor
from ranvier.torch.outline import Outline
from ranvier.torch.runtime import Runtime
from ranvier.torch.script import ARCHIVE
from ranvier.torch.state import held_by

_CONFIGURED_FLAGS = ("return_dict", "output_attentions", "output_hidden_states", "use_cache")


class TracedModule(RecursiveScriptModule):
    """Called like the model that it was traced from. It also has that model's `config`, `dtype` and `device`."""

    @staticmethod
    def of(runtime: Runtime, config: Any = None, outline: Outline | None = None) -> "TracedModule":
        module: TracedModule = script.script_module(runtime)
        object.__setattr__(module, "__class__", TracedModule)
        inside = script.opened(getattr(module, ARCHIVE))
        own = {"_inside": inside, "_held": script.attribute_names(inside), "config": config, "_outline": outline}
        # PyTorch 2.9 may drop the attributes of a tensor that only C++ holds.
        own["_alive"] = [module._c.getattr(name) for name in (ARCHIVE, *script.attribute_names(inside))]
        own["_flags"] = {name: getattr(config, name, None) for name in _CONFIGURED_FLAGS}
        for name, value in (own | {"dtype": runtime.dtype, "device": torch.device("cpu")}).items():
            if value is not None:
                object.__setattr__(module, name, value)
        return module

    @property
    def packages(self) -> list[Package]:
        """The entry points: one for each method or bucket, and with CPU fallback for each stretch on the device."""
        return runtime_of(self).packages

    @property
    def package(self) -> Package:
        """The first of `packages`. There is usually no other."""
        return self.packages[0]

    @property
    def code(self) -> str:
        """The TorchScript of `forward`, as on any scripted module."""
        return str(self._c._get_method("forward").code)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call_method(self._inside.runtime.name, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name != "forward" and "_inside" in vars(self) and name in self._inside.runtime.methods:
            return partial(self._call_method, name)
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in (settings := getattr(vars(self).get("_outline"), "__dict__", {})):
                return settings[name]
            raise

    def _call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if torch._C._get_tracing_state():
            return self._c._get_method(name)(*args, **kwargs)
        method = runtime_of(self).methods[name]
        kwargs = {key: value for key, value in kwargs.items() if not self._is_as_configured(method, key, value)}
        return rebuild(method.layout, self._inside.call(name, self._tensors(), method.arguments.by_name(args, kwargs)))

    def _is_as_configured(self, method: Runtime, key: str, value: Any) -> bool:
        """A Hugging Face model takes these flags from its config if they are left out. `generate()` gives them."""
        is_flag = key in _CONFIGURED_FLAGS and method.arguments.frozen.get(key, "None") == "None"
        return is_flag and isinstance(value, bool) and value is vars(self).get("_flags", {}).get(key)

    def _tensors(self) -> list[Tensor]:
        return [self._c.getattr(name) for name in self._held]

    def _write(self, stream: BinaryIO, options: Mapping[str, Any]) -> None:
        held.adopt(self._inside.sources, self._tensors())
        script.write(self, stream, options)

    def save_to_buffer(self, **options: Any) -> bytes:
        stream = io.BytesIO()
        self._write(stream, options)
        return stream.getvalue()

    def save(self, f: files.StrPath, **options: Any) -> None:
        """As `torch.jit.save`, with the state as it now stands. A failure leaves an existing file whole."""
        with files.replacing(f) as stream:
            self._write(stream, options)

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[..., "TracedModule"], tuple[Any, ...]]:
        return _unpickle, (self.save_to_buffer(), vars(self).get("config"), self.training)

    def __deepcopy__(self, memo: Any) -> "TracedModule":
        held.adopt(self._inside.sources, self._tensors())
        return TracedModule.of(runtime_of(self).twin(), vars(self).get("config"), vars(self).get("_outline")).train(
            self.training
        )

    def __copy__(self) -> "TracedModule":
        return TracedModule.of(runtime_of(self), vars(self).get("config"), vars(self).get("_outline")).train(
            self.training
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Also takes the state dict of the model that was traced."""
        runtime, missing = runtime_of(self), args[2]
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        weights = {name for plan in runtime.all_plans for name in (*plan.weight_types, *plan.tied)}
        if not weights.isdisjoint(given):
            runtime.replace_weights(given)
            state_dict = {prefix + held.PACKED: getattr(self, held.PACKED)}
        else:
            state_dict = {prefix + key: value for key, value in given.items() if key not in runtime.state_types}
        for source, name in zip(self._inside.sources, self._held, strict=True):
            if source.name in given:
                state_dict[prefix + name] = given[source.name]
        before = len(missing)
        super()._load_from_state_dict(state_dict, prefix, *args)
        if not weights.isdisjoint(given):  # The model's own state dict need not list all its state.
            del missing[before:]


def runtime_of(module: Any) -> Runtime:
    """Of a traced module, also one that `torch.jit.load` has read."""
    if not _is_traced(module):
        problem = f"a {type(module).__name__} was not traced by Ranvier"
        raise InputValueError(
            "not-traced", f"{problem}. Give the result of ranvier.torch.trace, or a saved copy of it."
        )
    inside = script.opened(getattr(module, ARCHIVE))
    if inside.sources and (packed := inside.sources[-1]).opaque and hasattr(module, held.PACKED):
        given = getattr(module, held.PACKED)
        if not (isinstance(given, LiveTensor) and given.source is packed):  # As after load_state_dict(assign=True).
            held.adopt([packed], [given])
            module._c.setattr(held.PACKED, packed.tensor())
    return inside.runtime


def _is_traced(module: Any) -> bool:
    return isinstance(module, torch.jit.ScriptModule) and hasattr(module, ARCHIVE)


def runtimes_in(module: nn.Module) -> list[Runtime]:
    """Of each traced module that is `module` or lies inside it."""
    return [runtime_of(part) for part in module.modules() if _is_traced(part)]


def load(f: files.StrPath | BinaryIO) -> TracedModule:
    """As `torch.jit.load`, but the result returns the model's own output classes, and a large file is only mapped.

    The file holds code, so load only what you would trust as a script.
    """
    if hasattr(f, "read"):
        return TracedModule.of(_read(np.frombuffer(f.read(), np.uint8), "the stream"))
    with files.reading(f) as stream:
        data = storage.content(stream, str(f))
    return TracedModule.of(_read(data, str(f)))


def _unpickle(data: bytes, config: Any, training: bool) -> TracedModule:
    return TracedModule.of(_read(np.frombuffer(data, np.uint8), "the pickled module"), config).train(training)


def _read(data: Array, origin: str) -> Runtime:
    def refuse(problem: str) -> InputError:
        advice = "Trace the model again, and save it with torch.jit.save."
        found = f"{origin} is damaged, or is not a module that Ranvier traced ({problem})"
        return InputError("damaged-package", f"{found}. {advice}")

    with archive.opened(data, refuse) as reader:
        records = [name for name in reader.names if re.fullmatch(r"[^/]+/data/\d+", name)]
        code = [name for name in reader.names if re.fullmatch(r"[^/]+/code/.*\.py", name)]
        for name in reader.names if code else ():
            reader.check_crc(name)
        if not code and not records:
            runtime = stored.read(data, origin)
        elif len(records) == len(code) == 1 and re.findall(
            rb"^class |ranvier_archive :", reader.unchecked(code[0]), re.M
        ) == [b"class ", b"ranvier_archive :"]:
            runtime = stored.read(reader.in_place(records[0]), origin)
        else:
            problem = f"{origin} is not itself a module that Ranvier traced"
            raise InputValueError("not-traced", f"{problem}. If it has some inside, open it with torch.jit.load.")
    missing: list[str] = []
    for method in runtime.methods.values():
        method.layout = with_classes(method.layout, missing)
    if missing:
        notify(f"{missing[0]} cannot be imported, so a plain dict or tuple stands for it.")
    placing.place_as_asked(runtime)
    return runtime


def dynamic_batch(neuron_script: Any) -> Any:
    """Lets the module take any batch size, on axis 0 of every input. It changes the module, and returns it."""
    runtime = runtime_of(neuron_script)
    enable_batching(runtime, runtime.batching)
    script.refresh(getattr(neuron_script, ARCHIVE))
    return neuron_script


def enable_batching(runtime: Runtime, batching: Batching) -> None:
    if runtime.is_stateful or any(plan.changed_inputs or plan.strides for plan in runtime.plans):
        problem = "the model keeps state, writes its inputs or reads their memory, so its batch cannot be cut up"
        raise InputValueError("wrong-inputs", f"{problem}. Trace it at each batch size with bucket_model_trace.")
    for plan in runtime.plans:
        if len(traced := {shape[0] for shape, _ in plan.inputs.values() if shape}) > 1:
            problem = f"the example inputs disagree on axis 0, where they have {sorted(traced)}"
            raise InputValueError("wrong-inputs", f"{problem}. Trace a model whose inputs all have the batch first.")
    batching.enable()


def replace_weights(neuron_model: Any, weights: nn.Module | Mapping[str, Tensor] | files.StrPath) -> None:
    """Packs new weights in place of the traced ones, without compiling again.

    They come from a module, a state dict, a safetensors file or a folder of such files.
    """
    runtime = runtime_of(neuron_model)
    if isinstance(weights, nn.Module):
        names = {
            name for plan in runtime.all_plans for name in (*plan.weight_types, *plan.constants, *plan.state_types)
        }
        loose = {name: tensor for name in names if isinstance(tensor := held_by(weights, name), Tensor)}
        weights = loose | weights.state_dict()
    runtime.replace_weights(weights)
    script.refresh(getattr(neuron_model, ARCHIVE))
