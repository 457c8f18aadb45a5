"""What a running launch needs to itself, so that launches in several threads need no lock."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from ranvier.sim.dtypes import Array

_CACHE_LINE = 64
_PAGE = 4096


class Workspace:
    """Memory for tiles. Launch after launch reuses the same few blocks, which keeps them in the processor's cache."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[int, int, int], Array] = {}

    def block(self, core: int, size_class: int, index: int) -> Array:
        key = core, size_class, index
        if key not in self._blocks:
            size = 1 << size_class
            spare = np.empty(size + _PAGE, np.uint8)
            # Blocks that start at the same place in a page would compete for the same cache sets.
            start = ((index * 7 + size_class) * _CACHE_LINE - spare.ctypes.data) % _PAGE
            self._blocks[key] = spare[start : start + size]
        return self._blocks[key]


_idle: list[Workspace] = []


@contextmanager
def borrowed_workspace() -> Iterator[Workspace]:
    """There are only as many workspaces as launches have ever run at once."""
    try:
        workspace = _idle.pop()
    except IndexError:
        workspace = Workspace()
    try:
        yield workspace
    finally:
        _idle.append(workspace)


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


class _SerialBlas:
    """Holds BLAS to one thread while any launch runs.

    A tile's product is too small to share: on a busy machine, BLAS's threads wait far longer than they work.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users: list[int] = []
        self._limit = ExitStack()
        os.register_at_fork(
            before=self._lock.acquire, after_in_parent=self._lock.release, after_in_child=self._forget_other_threads
        )

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit.enter_context(_blas().limit(limits=1))
            self._users.append(threading.get_ident())

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users.remove(threading.get_ident())
            if not self._users:
                self._limit.close()

    def _forget_other_threads(self) -> None:
        self._users = [user for user in self._users if user == threading.get_ident()]
        self._lock.release()
        if not self._users:
            self._limit.close()


SERIAL_BLAS = _SerialBlas()
