"""Adapters that call `nki.jit` functions, which choose their framework by the arguments' type."""

import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .base import Adapter, ArgumentError, Array, Buffer, DeviceError, Launch, dtype_named

_NARROWING_VARIABLES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")
_USE_THE_DEFAULT = "Use the default adapter, which needs no framework."


class NumPy(Adapter):
    """NumPy arrays have no device handle, so every tensor returns to the host between launches."""

    shares_memory = True

    def put(self, array: Array) -> Buffer:
        return array

    def get(self, buffer: Buffer) -> Array:
        return np.asarray(buffer)

    def copy(self, buffer: Buffer) -> Buffer:
        return buffer.copy()

    def launch(self, launch: Launch, buffers: Sequence[Buffer]) -> Sequence[Buffer]:
        return _call(launch, *buffers)


class Torch(Adapter):
    """Native PyTorch, whose tensors live on the device "neuron"."""

    def __init__(self, device: object = "neuron", core: int | None = None) -> None:
        super().__init__(core)
        self.torch = importlib.import_module("torch")
        self.device = f"{device}:{core}" if core and device == "neuron" else device

    def core_count(self) -> int:
        return int(self.torch.neuron.device_count())

    def put(self, array: Array) -> Buffer:
        if not hasattr(self.torch, array.dtype.name):
            raise ArgumentError(f"PyTorch has no type {array.dtype.name}. {_USE_THE_DEFAULT}")
        data = self.torch.from_numpy(np.require(array, requirements="W").view(np.uint8))
        return data.view(getattr(self.torch, array.dtype.name)).to(self.device, copy=True)

    def get(self, buffer: Buffer) -> Array:
        data: Array = buffer.to("cpu", copy=True).view(self.torch.uint8).numpy()
        return data.view(dtype_named(str(buffer.dtype).removeprefix("torch.")))

    def copy(self, buffer: Buffer) -> Buffer:
        return buffer.clone()

    def launch(self, launch: Launch, buffers: Sequence[Buffer]) -> Sequence[Buffer]:
        return _call(launch, *buffers)


class TorchXla(Torch):
    """torch_xla stores or labels some types as others, and a kernel takes its arguments' labels on trust."""

    def __init__(self, core: int | None = None) -> None:
        for name in _NARROWING_VARIABLES:
            if os.environ.get(name, "0").lower() not in ("", "0", "false"):
                problem = f"{name} makes torch_xla store float32 as bfloat16, which the kernels would misread"
                raise DeviceError("bad-option", f"{problem}. Unset it, and compile with --auto-cast instead.")
        self.xla = importlib.import_module("torch_xla")
        super().__init__(self.xla.device(core) if core else self.xla.device(), core)

    def core_count(self) -> int:
        return int(self.xla.device_count())

    def put(self, array: Array) -> Buffer:
        _require_stored_whole(array.dtype)
        return super().put(array)

    def launch(self, launch: Launch, buffers: Sequence[Buffer]) -> Sequence[Buffer]:
        labelled = [self._labelled(x, dtype) for x, (_, dtype) in zip(buffers, launch.parameters, strict=True)]
        results = super().launch(launch, labelled)
        self.xla.sync()  # All the launches before a sync would otherwise merge into one NEFF.
        return results

    def _labelled(self, buffer: Buffer, dtype: np.dtype[Any]) -> Buffer:
        """An unsigned result is labelled signed. Only an upload is sure to change the label and keep the bits."""
        _require_stored_whole(dtype)
        mislabelled = dtype == np.uint32 and buffer.dtype == self.torch.int32
        return self.put(self.get(buffer).view(dtype)) if mislabelled else buffer


def _require_stored_whole(dtype: np.dtype[Any]) -> None:
    if dtype in (np.int16, np.uint16):
        raise ArgumentError(
            f"torch_xla stores {dtype.name} in 32 bits, which kernels would misread. {_USE_THE_DEFAULT}"
        )


class Jax(Adapter):
    def __init__(self, core: int | None = None) -> None:
        super().__init__(core)
        self.jax = importlib.import_module("jax")
        self.device = self.jax.local_devices()[core or 0]
        self.jitted: dict[Launch, Callable[..., Sequence[Buffer]]] = {}

    def core_count(self) -> int:
        return len(self.jax.local_devices())

    def put(self, array: Array) -> Buffer:
        return self.jax.device_put(array, self.device, may_alias=False)

    def get(self, buffer: Buffer) -> Array:
        return np.array(buffer)

    def copy(self, buffer: Buffer) -> Buffer:
        return buffer.copy()

    def launch(self, launch: Launch, buffers: Sequence[Buffer]) -> Sequence[Buffer]:
        if launch not in self.jitted:
            self.jitted[launch] = self.jax.jit(lambda *args: _call(launch, *args), donate_argnums=launch.written)
        return self.jitted[launch](*buffers)


def _call(launch: Launch, *buffers: Buffer) -> tuple[Buffer, ...]:
    results: Any = launch.kernel()[launch.lnc](*buffers)
    return tuple(results) if isinstance(results, tuple | list) else (results,)
