"""What a traced module shows as its parameters and buffers: its state, and its packed weights."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ranvier.runtime import storage
from ranvier.torch.errors import InputRuntimeError
from ranvier.torch.live import LiveTensor, Source
from ranvier.torch.plan import check_type
from ranvier.torch.runtime import Runtime

PACKED = "packed_weights"

_DIGEST_BYTES = 32


@dataclass(eq=False)
class StateSource(Source):
    name: str
    shape: Sequence[int]
    dtype: torch.dtype
    runtime: Runtime

    def read(self) -> Tensor:
        return self.runtime.read_state(self.name, self.dtype)

    def write(self, value: Tensor) -> None:
        self.runtime.write_state(self.name, value)


class PackedSource(Source):
    """The bytes of all the weights, and then a digest of them and of how they were packed.

    It has the model's type, because code that asks a module for its type looks at a parameter.
    """

    name = PACKED
    opaque = (
        "a traced module keeps its weights only as the device needs them, so they can be saved and loaded, but not "
        "used as numbers or converted. Change the model's own, and call ranvier.torch.replace_weights or trace again."
    )

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self.dtype = runtime, runtime.dtype
        self._packages = [package for package in runtime.packages if package.weight_types]
        self._on_host = [(plan.host_weights, name) for plan in runtime.all_plans for name in plan.host_weights]
        self._sizes = [package.describe()["weight_bytes"] for package in self._packages]
        self._sizes += [weights[name].numel() * weights[name].itemsize for weights, name in self._on_host]
        self.shape = (math.ceil((sum(self._sizes) + _DIGEST_BYTES) / self.dtype.itemsize),)

    def _digest(self, data: np.ndarray) -> bytes:
        recipes = [package.packing for package in self._packages] + [name.encode() for _, name in self._on_host]
        return hashlib.sha256(b"".join([storage.digest(data), *recipes])).digest()

    def read(self) -> Tensor:
        packed = torch.zeros(self.shape, dtype=self.dtype)
        data, end = packed.view(torch.uint8).numpy(), 0
        with self._runtime.lock:
            arrays = [array for package in self._packages for array in package.packed_weights()]
            arrays += [bytes_of(weights[name]) for weights, name in self._on_host]
        for chunk in (chunk for array in arrays for chunk in storage.chunks(array)):
            data[end : end + len(chunk)] = chunk
            end += len(chunk)
        data[end : end + _DIGEST_BYTES] = np.frombuffer(self._digest(data[:end]), np.uint8)
        return packed

    def write(self, value: Tensor) -> None:
        data, end = bytes_of(value), sum(self._sizes)
        if data[end : end + _DIGEST_BYTES].tobytes() != self._digest(data[:end]):
            problem = f"{PACKED} has been changed, or comes from a module that was compiled in another way"
            raise InputRuntimeError("wrong-weights", f"{problem}. Load the model's own state dict instead.")
        parts = iter(np.split(data, np.cumsum(self._sizes)))
        with self._runtime.lock:
            for package in self._packages:
                package.set_packed_weights(next(parts))
            for weights, name in self._on_host:
                weights[name] = tensor_from(next(parts), weights[name].shape, weights[name].dtype)


def bytes_of(tensor: Tensor) -> np.ndarray:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


def tensor_from(data: np.ndarray, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(tuple(shape), dtype=dtype)
    bytes_of(tensor)[:] = data
    return tensor


def sources_of(runtime: Runtime) -> list[Source]:
    sources: list[Source] = [StateSource(name, *kind, runtime) for name, kind in runtime.state_types.items()]
    if any(plan.weight_types for plan in runtime.all_plans):
        sources.append(PackedSource(runtime))
    return sources


def adopt(sources: Sequence[Source], tensors: Sequence[Tensor]) -> list[tuple[Source, Tensor]]:
    """Takes the values of tensors that were assigned to the module in place of its own, and lists the state so held."""
    assigned = []
    for source, tensor in zip(sources, tensors, strict=True):
        if not (isinstance(tensor, LiveTensor) and tensor.source is source):
            check_type(source.name, tensor, (tuple(source.shape), source.dtype), "the module's")
            source.write(tensor.detach().clone() if isinstance(tensor, LiveTensor) else tensor)
            assigned += [] if source.opaque else [(source, tensor)]
    return assigned
