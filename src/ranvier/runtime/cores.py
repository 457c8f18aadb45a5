"""The cores of this process. Packages share them, so that a tensor passes from one to another without a copy."""

import os
import weakref
from collections.abc import Container

from ranvier import device as devices
from ranvier.runtime.memory import Core, Lock

_cores: weakref.WeakValueDictionary[object, Core] = weakref.WeakValueDictionary()
_opening = Lock()


def core(device: str, target: str, lnc: int, index: int, *, built: bool, in_use: Container[Core]) -> Core:
    """It stays open as long as something is on it. `in_use` are the cores known to suit this code."""
    key = device, devices.adapter_name(device), target, lnc, index
    found = _cores.get(key)
    if found is not None and found in in_use:
        return found
    with _opening:
        # Making an adapter checks the chip and the toolchain, even if the core is open already.
        adapter = devices.make_adapter(device, target=target, lnc=lnc, core=index, built=built)
        return _cores.setdefault(key, Core(adapter))


def forget() -> None:
    """The next run opens its core afresh."""
    _cores.clear()


os.register_at_fork(after_in_child=forget)
