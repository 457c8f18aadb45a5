"""The boundary of a launch: host arrays in, and host arrays of the same kind out."""

import copy
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import zip_longest
from math import prod
from typing import Any

import numpy as np

from ranvier.errors import notify
from ranvier.sim.dtypes import BITS, ITEM_BYTES, NUMPY, Array
from ranvier.sim.faults import KernelError, caller, here, report
from ranvier.sim.geometry import row_major
from ranvier.sim.indexing import dtype_name
from ranvier.sim.objects import NKIObject
from ranvier.sim.settings import current_settings
from ranvier.sim.tensor import NkiTensor, whole
from ranvier.sim.trace import Doubt, Storage, Trace

_NAMES = {dtype: name for name, dtype in reversed(NUMPY.items())}
_NARROWED = {"int64": "int32", "float64": "float32"}
_CONSTANTS = (type(None), bool, int, float, str, Enum, np.generic, np.dtype)


@dataclass(frozen=True)
class Spec:
    """The shape and type of a tensor argument, for tracing without data."""

    shape: tuple[int, ...]
    dtype: str


def map_tensors(value: Any, is_tensor: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """A copy of `value` in which `change` has replaced each tensor."""
    if is_tensor(value):
        return change(value)
    if isinstance(value, tuple | list):
        items = [map_tensors(item, is_tensor, change) for item in value]
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, dict):
        return {key: map_tensors(item, is_tensor, change) for key, item in value.items()}
    if isinstance(value, NKIObject) and hasattr(value, "__dict__") and not isinstance(value, Enum):
        clone = copy.copy(value)
        vars(clone).update(map_tensors(vars(value), is_tensor, change))
        return clone
    return value


class Arguments:
    def __init__(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._func, self._given = func, (args, kwargs)
        self._tensors: list[Any] = []
        self._specs: list[Spec] = []
        self._copied: list[tuple[Any, Array]] = []
        for value in (*args, *kwargs.values()):
            if isinstance(value, list):
                raise KernelError("nki-launch", here("a list cannot be a kernel's argument; pass a tuple"))
        self.key = _key(map_tensors(self._given, _is_tensor, self._add))
        """Equal for launches that trace alike; None when an argument could change unseen."""

    def storages(self) -> tuple[Storage, ...]:
        args, kwargs = self._given
        parameters = self._func.__code__.co_varnames[: self._func.__code__.co_argcount]
        names: list[str] = []
        for name, value in (*zip_longest(parameters[: len(args)], args, fillvalue="args"), *kwargs.items()):
            found: list[Any] = []
            map_tensors(value, _is_tensor, found.append)
            names += [name] * len(found)
        storages = []
        for name, spec in zip(names, self._specs, strict=True):
            if not prod(spec.shape):
                raise KernelError("nki-launch", here(f"`{name}` has the shape {spec.shape}; a tensor cannot be empty"))
            nbytes = prod(spec.shape) * ITEM_BYTES[spec.dtype]
            storages.append(Storage("shared_hbm", spec.shape or (1,), spec.dtype, name, None, nbytes, 0))
        return tuple(storages)

    def as_tensors(self, storages: tuple[Storage, ...]) -> Any:
        remaining = iter(storages)
        return map_tensors(self._given, _is_tensor, lambda _: whole(next(remaining)))

    def buffers(self, trace: Trace, written: Collection[Storage]) -> dict[Storage, Array]:
        """The bytes of each argument. They are the caller's own wherever its layout allows."""
        buffers = {}
        for storage, tensor in zip(trace.arguments, self._tensors, strict=True):
            array = _as_array(tensor, storage.dtype)
            dense = np.ascontiguousarray(array, NUMPY[storage.dtype])
            if storage in written:
                if not array.flags.writeable:
                    raise KernelError("nki-launch", here(f"the kernel writes to `{storage.name}`, which is read-only"))
                if not np.may_share_memory(array, dense):
                    self._copied.append((array, dense))
            buffers[storage] = dense.reshape(-1).view(np.uint8)
        for storage in (each for each in trace.arguments if each in written):
            for other, buffer in buffers.items():
                if other is not storage and np.may_share_memory(buffer, buffers[storage]):
                    self._doubt(f"passing one buffer as both `{storage.name}` and `{other.name}`")
        return buffers

    def deliver(self, returned: Any, trace: Trace, buffers: Mapping[Storage, Array]) -> Any:
        """What the kernel returned, with host arrays for tensors."""
        for array, dense in self._copied:
            array[...] = dense.reshape(array.shape)
        given = dict(zip(trace.arguments, self._tensors, strict=True))
        as_torch = any(_is_torch(tensor) for tensor in self._tensors)

        def host(result: NkiTensor) -> Any:
            storage, dtype = result.storage, NUMPY["float32" if result.dtype == "tfloat32" else result.dtype]
            unchanged = (storage.shape, row_major(storage.shape), storage.dtype)
            if storage in given and (result.shape, result.strides, result.dtype) == unchanged:
                return given[storage]
            strides = [stride * dtype.itemsize for stride in result.strides]
            array: Array = np.ndarray(result.shape, dtype, buffers[storage], result.offset * dtype.itemsize, strides)
            return _to_torch(array) if as_torch else array

        return map_tensors(returned, lambda value: isinstance(value, NkiTensor), host)

    def _add(self, tensor: Any) -> Spec:
        if isinstance(tensor, np.ndarray):
            name = _NAMES.get(tensor.dtype) or tensor.dtype.name
        else:
            name = str(tensor.dtype).removeprefix("torch.")
        if name in _NARROWED and _is_torch(tensor):
            notify(f"a {name} tensor enters the kernel as {_NARROWED[name]}")
            name = _NARROWED[name]
        spec = Spec(tuple(tensor.shape), dtype_name(name))
        if not spec.shape:
            self._doubt("tensors of rank 0; this one is taken to have the shape (1,)")
        self._tensors.append(tensor)
        self._specs.append(spec)
        return spec

    def _doubt(self, what: str) -> None:
        doubt = Doubt("nki-undocumented", f"the vendor does not document {what}", caller()[0])
        report(doubt, current_settings().strict)


def _key(value: Any) -> Any:
    if isinstance(value, Spec):
        return value.shape, value.dtype
    if isinstance(value, dict):
        value = tuple(value.items())
    if isinstance(value, tuple):
        keys = tuple(map(_key, value))
        return None if None in keys else ("tuple", keys)
    if isinstance(value, _CONSTANTS):
        return type(value), repr(value)
    return (value,) if inspect.isfunction(value) else None


def _is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray | Spec) or (hasattr(value, "__dlpack__") and hasattr(value, "dtype"))


def _as_array(tensor: Any, dtype: str) -> Array:
    if isinstance(tensor, Spec):
        raise KernelError("nki-launch", here("a Spec has no values; give it to `trace_kernel`, or pass an array"))
    if not _is_torch(tensor):
        return np.asarray(tensor)
    if tensor.element_size() != ITEM_BYTES[dtype]:
        return np.asarray(tensor.detach())
    # NumPy knows neither bfloat16 nor float8 as PyTorch spells them, so the bits cross as integers.
    bits = getattr(sys.modules["torch"], BITS[tensor.element_size()].name)
    return np.asarray(tensor.detach().view(bits)).view(NUMPY[dtype])


def _to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    if not hasattr(torch, array.dtype.name):
        raise KernelError("nki-dtype", here(f"PyTorch has no {array.dtype.name} to return; pass NumPy arrays"))
    return torch.from_numpy(array.view(BITS[array.itemsize])).view(getattr(torch, array.dtype.name))
