"""Which cores a module runs on."""

import weakref
from collections import Counter
from contextvars import ContextVar

from ranvier import device
from ranvier.runtime.package import Package
from ranvier.torch.errors import InputValueError
from ranvier.torch.runtime import Runtime

Request = tuple[int, int | None]
"""The first core, or -1 for the least used; and how many, or `None` for all."""

asked: ContextVar[Request | None] = ContextVar("cores", default=None)
defaults: list[Request] = []
_placed: weakref.WeakSet[Package] = weakref.WeakSet()


def core_count(package: Package) -> int:
    return device.core_count(device.choose(), package.options.target, package.options.lnc)


def place(runtime: Runtime, start: int, count: int | None) -> None:
    package = runtime.package
    total = core_count(package)
    count = total if count is None else 1 if count == -1 else count
    if count < 1 or start < -1 or max(start, 0) + count > total:
        problem = f"cannot take {count} cores from core {start}: this process has {total}, counted from 0"
        raise InputValueError("no-such-core", f"{problem}. NEURON_RT_VISIBLE_CORES says which it may use.")
    if start == -1:
        users = Counter(core for other in _placed if other is not package for core in other.cores)
        start = min(range(total - count + 1), key=lambda first: sum(users[first + n] for n in range(count)))
    package.place(range(start, start + count))
    _placed.add(package)


def place_as_asked(runtime: Runtime) -> None:
    """For a module that has just been loaded."""
    if request := asked.get() or next(iter(defaults), None):
        place(runtime, *request)
