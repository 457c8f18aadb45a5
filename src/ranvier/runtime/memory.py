"""Cores, and the tensors that stay on them. It is shipped in every package."""

import math
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from .adapters import Adapter, ArgumentError, Buffer, Launch, dtype_named
from .boundary import Array, Json, decode, device_dtype, encode, spell


class StateError(ArgumentError):
    """A tensor has no value that could be read."""


class Lock:
    """Re-entrant, and free in a forked child, where the thread that held it does not exist."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *failure: object) -> None:
        self._lock.release()

    def after_fork(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _after_fork() -> None:
    for lock in _locks:
        lock.after_fork()


os.register_at_fork(after_in_child=_after_fork)


class Traffic:
    """Counts what crosses between the host and the device."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.uploads = self.uploaded_bytes = self.downloads = self.downloaded_bytes = self.launches = 0

    def __repr__(self) -> str:
        return f"Traffic({vars(self)})"


class Core:
    """An adapter that threads may share. Each core has its own lock, so several can be busy at once."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self._lock = Lock()

    def put(self, array: Array, traffic: Traffic) -> Buffer:
        with self._lock:
            traffic.uploads += 1
            traffic.uploaded_bytes += array.nbytes
            return self.adapter.put(array)

    def get(self, buffer: Buffer, traffic: Traffic) -> Array:
        with self._lock:
            array = self.adapter.get(buffer)
            traffic.downloads += 1
            traffic.downloaded_bytes += array.nbytes
            return array

    def copy(self, buffer: Buffer) -> Buffer:
        with self._lock:
            return self.adapter.copy(buffer)

    def launch(self, launch: Launch, buffers: Sequence[Buffer], traffic: Traffic) -> Sequence[Buffer]:
        with self._lock:
            traffic.launches += 1
            return self.adapter.launch(launch, buffers)

    def wait(self) -> None:
        with self._lock:
            self.adapter.wait()


class DeviceArray:
    """A tensor that stays on a core. `get()` or `numpy.asarray` copies it to the host."""

    def __init__(self, buffer: Buffer, port: Json, core: Core | None, traffic: Traffic) -> None:
        """With no `core`, `buffer` is a flat array on the host, which nothing writes."""
        self.shape: tuple[int, ...] = tuple(port["shape"])
        self.dtype = dtype_named(port["dtype"])
        self.buffer, self.port, self.core, self.traffic = buffer, port, core, traffic
        self.lost: str | None = None
        """Why it has no value, if it has none."""

    def __repr__(self) -> str:
        return f"<DeviceArray {spell(self.port)}>"

    def get(self) -> Array:
        return decode(self.flat(), self.port).copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a DeviceArray can only be copied to the host")
        return self.get().astype(dtype or self.dtype, copy=False)

    def flat(self) -> Array:
        """As the device holds it. This may be the device's own memory."""
        self.require_value()
        flat: Array = self.buffer if self.core is None else self.core.get(self.buffer, self.traffic)
        return flat.view(device_dtype(self.port))

    def copy(self, traffic: Traffic) -> "DeviceArray":
        twin = DeviceArray(self.core.copy(self.buffer) if self.core else self.buffer, self.port, self.core, traffic)
        twin.lost = self.lost
        return twin

    def assign(self, array: Array) -> None:
        """Takes a copy of `array`, which has this shape and type."""
        self.buffer, self.core, self.lost = encode(array, self.port).copy(), None, None

    def require_value(self) -> None:
        if self.lost:
            raise StateError(f"{spell(self.port)} {self.lost}")

    def lose(self, reason: str) -> None:
        self.buffer, self.core, self.lost = None, None, reason

    def move(self, core: Core, port: Json, traffic: Traffic) -> Buffer:
        """Brings it to `core`, encoded for `port`, through the host if it is elsewhere."""
        self.require_value()
        if math.prod(self.shape) and (self.core is not core or self.port["encoding"] != port["encoding"]):
            flat = self.flat() if self.port["encoding"] == port["encoding"] else encode(self.get(), port)
            flat = flat.copy() if core.adapter.shares_memory else np.require(flat, requirements="A")
            self.buffer, self.port, self.core = core.put(flat, traffic), port, core
        return self.buffer


class State(Lock):
    """Tensors that stay on the device between runs, by name. A run holds the lock throughout."""

    def __init__(self, arrays: dict[str, DeviceArray]) -> None:
        super().__init__()
        self.arrays = arrays
        self.changing: list[DeviceArray] = []

    def after_fork(self) -> None:
        super().after_fork()
        for array in self.changing:
            array.lose("was being changed by another thread when this process was forked. Give it a new value.")
        self.changing = []


class Weight:
    """A packed weight. Every entry point that has it uses one copy on each core."""

    def __init__(self, data: Array) -> None:
        self.data = data
        self._copies: weakref.WeakValueDictionary[Core, DeviceArray] = weakref.WeakValueDictionary()
        self._lock = Lock()

    def on(self, core: Core, traffic: Traffic) -> DeviceArray:
        """The copy lasts as long as someone holds it."""
        with self._lock:
            if (copy := self._copies.get(core)) is None:
                port = {"name": "weight", "shape": self.data.shape, "dtype": self.data.dtype.name, "encoding": "plain"}
                buffer = core.put(np.require(self.data, requirements="A"), traffic)
                copy = self._copies[core] = DeviceArray(buffer, port, core, traffic)
            return copy
