"""Adapters that call `nki.jit` functions, which choose their framework by the arguments' type."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .base import Adapter, ArgumentError, Array, Buffer, Launch, dtype_named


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
        self.device = device

    def put(self, array: Array) -> Buffer:
        if not hasattr(self.torch, array.dtype.name):
            raise ArgumentError(f"PyTorch has no type {array.dtype.name}. Use the JAX or NumPy adapter.")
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
    def __init__(self, core: int | None = None) -> None:
        self.xla = importlib.import_module("torch_xla")
        super().__init__(self.xla.device(), core)

    def launch(self, launch: Launch, buffers: Sequence[Buffer]) -> Sequence[Buffer]:
        results = super().launch(launch, buffers)
        self.xla.sync()  # All the launches before a sync would otherwise merge into one NEFF.
        return results


class Jax(Adapter):
    def __init__(self, core: int | None = None) -> None:
        super().__init__(core)
        self.jax = importlib.import_module("jax")
        self.jitted: dict[Launch, Callable[..., Sequence[Buffer]]] = {}

    def put(self, array: Array) -> Buffer:
        return self.jax.device_put(array, may_alias=False)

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
