"""The module that `trace` returns, and what can be done to one."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn
from torch.jit._script import RecursiveScriptModule

from ranvier.base import files
from ranvier.errors import InputError, Notice
from ranvier.runtime.package import Package
from ranvier.torch.calling.outputs import rebuild, with_classes
from ranvier.torch.errors import InputValueError
from ranvier.torch.runtime import Runtime
from ranvier.torch.script import ARCHIVE, runtime_in, script_module


class TracedModule(RecursiveScriptModule):
    """Called like the model that it was traced from. It also has that model's `config`, `dtype` and `device`."""

    @staticmethod
    def of(runtime: Runtime, config: Any = None) -> "TracedModule":
        module: TracedModule = script_module(runtime)
        object.__setattr__(module, "__class__", TracedModule)
        for name, value in ("dtype", runtime.dtype), ("device", torch.device("cpu")), ("config", config):
            if value is not None:
                object.__setattr__(module, name, value)
        return module

    @property
    def packages(self) -> list[Package]:
        """One for each bucket, and with CPU fallback for each stretch on the device."""
        return runtime_of(self).packages

    @property
    def package(self) -> Package:
        """The first of `packages`. There is usually no other."""
        return self.packages[0]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch._C._get_tracing_state():
            return self.__prepare_scriptable__()._c._get_method("forward")(*args, **kwargs)
        runtime = runtime_of(self)
        return rebuild(runtime.layout, runtime.run(runtime.arguments.by_name(args, kwargs)))

    def __prepare_scriptable__(self) -> "TracedModule":
        """Inside another TorchScript module, this one is not told when it is saved."""
        _fill_archive(self)
        return self

    @contextmanager
    def _archived(self) -> Iterator[None]:
        archive = getattr(self, ARCHIVE)
        was_empty = archive.numel() == 0
        _fill_archive(self)
        try:
            yield
        finally:
            if was_empty:
                archive.data = torch.empty(0, dtype=torch.uint8)

    def save_to_buffer(self, *args: Any, **kwargs: Any) -> bytes:
        with self._archived():
            saved: bytes = self._c.save_to_buffer(*args, **kwargs)
        return saved

    def save(self, f: files.StrPath, **kwargs: Any) -> None:
        """As `torch.jit.save`, with the state as it now stands. A failure leaves an existing file whole."""
        with files.replacing(f) as stream, self._archived():
            self._c.save(str(stream.name), **kwargs)  # By name, because a buffer would be two more copies.

    def __deepcopy__(self, memo: Any) -> "TracedModule":
        runtime = runtime_of(self)
        twin = replace(
            Runtime.from_archive(runtime.to_archive()), layout=runtime.layout, batching=replace(runtime.batching)
        )
        return TracedModule.of(twin, vars(self).get("config"))

    def __copy__(self) -> "TracedModule":
        return TracedModule.of(runtime_of(self), vars(self).get("config"))


def runtime_of(module: Any) -> Runtime:
    """Of a traced module, also one that `torch.jit.load` has read."""
    if not isinstance(module, torch.jit.ScriptModule) or not hasattr(module, ARCHIVE):
        problem = f"a {type(module).__name__} was not traced by Ranvier"
        raise InputValueError(
            "not-traced", f"{problem}. Give the result of ranvier.torch.trace, or a saved copy of it."
        )
    return runtime_in(getattr(module, ARCHIVE))


def _fill_archive(module: Any) -> None:
    getattr(module, ARCHIVE).data = runtime_of(module).to_archive()


def _refresh_archive(module: Any) -> None:
    if getattr(module, ARCHIVE).numel():
        _fill_archive(module)


def load(f: files.StrPath | BinaryIO) -> TracedModule:
    """As `torch.jit.load`, but the result returns the model's own output classes, and has `package`.

    The file holds code, so load only what you would trust as a script.
    """
    name = "the stream" if hasattr(f, "read") else f
    data = f.read() if hasattr(f, "read") else files.read(f)
    try:
        loaded = torch.jit.load(io.BytesIO(data))
    except (RuntimeError, ValueError) as error:
        problem = f"{name} is damaged, or is not a module that Ranvier traced"
        raise InputError(
            "damaged-package", f"{problem}. Trace the model again, and save it with torch.jit.save."
        ) from error
    del data
    runtime = runtime_of(loaded)
    missing: list[str] = []
    runtime.layout = with_classes(runtime.layout, missing)
    if missing:
        warnings.warn(f"{missing[0]} cannot be imported, so a plain dict or tuple stands for it.", Notice, stacklevel=2)
    return TracedModule.of(runtime)


def dynamic_batch(neuron_script: Any) -> Any:
    """Lets the module take any batch size, on axis 0 of every input. It changes the module, and returns it."""
    runtime = runtime_of(neuron_script)
    traced = {shape[0] for plan in runtime.plans for shape, _ in plan.inputs.values() if shape}
    if runtime.is_stateful or runtime.buckets or any(plan.writes for plan in runtime.plans):
        problem = "the model has buckets, keeps state or writes its inputs, so its batch cannot be cut into chunks"
        raise InputValueError("wrong-inputs", f"{problem}. Trace it at each batch size with bucket_model_trace.")
    if len(traced) > 1:
        problem = f"the example inputs disagree on axis 0, where they have {sorted(traced)}"
        raise InputValueError("wrong-inputs", f"{problem}. Trace a model whose inputs all have the batch first.")
    runtime.batching.enable()
    _refresh_archive(neuron_script)
    return neuron_script


def replace_weights(neuron_model: Any, weights: nn.Module | Mapping[str, Tensor]) -> None:
    """Packs the weights of a module or state dict in place of the traced ones, without compiling again."""
    runtime_of(neuron_model).replace_weights(weights.state_dict() if isinstance(weights, nn.Module) else weights)
    _refresh_archive(neuron_model)
