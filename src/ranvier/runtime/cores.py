"""The cores of this process. Packages share them, so that a tensor passes from one to another without a copy."""

import os
import weakref

from ranvier import device as devices
from ranvier.runtime.memory import Core, Lock

_cores: weakref.WeakValueDictionary[object, Core] = weakref.WeakValueDictionary()
_opening = Lock()


def core(device: str, target: str, lnc: int, index: int, *, built: bool) -> Core:
    """It stays open as long as something is on it."""
    key = device, devices.adapter_name(device), target, lnc, index
    if (found := _cores.get(key)) is not None:
        return found
    with _opening:
        found = _cores.get(key) or Core(devices.make_adapter(device, target=target, lnc=lnc, core=index, built=built))
        _cores[key] = found
    return found


def forget() -> None:
    """The next run opens its core afresh."""
    _cores.clear()


os.register_at_fork(after_in_child=forget)
