"""The settings under which kernels are simulated, and the stand-in `nki` modules."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

from ranvier.errors import InputError, UnsupportedError
from ranvier.sim.trace import Trace
from ranvier.target import TARGETS, Target

_MODULES = ("nki", "nki.isa", "nki.isa.constants", "nki.language", "nki.collectives", "nki.typing")
_TARGET_VARIABLE = "NEURON_PLATFORM_TARGET_OVERRIDE"
_LNC_VARIABLE = "NEURON_LOGICAL_NC_CONFIG"
_GENERATIONS = {"gen2": "trn1", "gen3": "trn2"}

Advance = Callable[[int], object]
Progress = Callable[[str, int], AbstractContextManager[Advance]]


@dataclass(frozen=True)
class Settings:
    target: Target | str | None = None
    lnc: int | None = None
    strict: bool = False
    on_launch: Callable[[Trace], object] | None = None
    progress: Progress | None = None

    def resolve_target(self) -> Target:
        if isinstance(self.target, Target):
            return self.target
        name = self.target or os.environ.get(_TARGET_VARIABLE) or "trn2"
        if target := TARGETS.get(_GENERATIONS.get(name, name)):
            return target
        origin = "" if self.target else f" (from {_TARGET_VARIABLE})"
        choices = ", ".join([*TARGETS, *_GENERATIONS])
        raise UnsupportedError("nki-target", f"cannot simulate the target {name!r}{origin}; choose one of {choices}")

    def resolve_lnc(self) -> int | None:
        """The logical core size that the runtime is set to, if it is set."""
        text = os.environ.get(_LNC_VARIABLE)
        if self.lnc or not text:
            return self.lnc
        if text not in ("1", "2"):
            raise InputError("nki-launch", f"{_LNC_VARIABLE} is {text!r}; set it to 1 or 2")
        return int(text)


_own: ContextVar[Settings | None] = ContextVar("settings", default=None)
_open: list[Settings] = []
_displaced: dict[str, ModuleType] = {}
_lock = threading.RLock()


def current_settings() -> Settings:
    """This thread's settings. A thread without any of its own follows the newest."""
    return _own.get() or next(reversed(_open), Settings())


@contextmanager
def simulating(
    target: Target | str | None = None,
    *,
    lnc: int | None = None,
    strict: bool = False,
    on_launch: Callable[[Trace], object] | None = None,
    progress: Progress | None = None,
) -> Iterator[None]:
    """Make `import nki` give the simulator, and run kernels with these settings.

    `target` and `lnc` default to the vendor's environment variables, read at each launch. `strict` turns warnings
    into errors. `on_launch` is given each launch's trace before it runs. A long launch runs inside
    `progress(name, instructions)`. An enclosing context's `strict` and `on_launch` still hold.
    """
    outer = current_settings()
    settings = Settings(target, lnc, strict or outer.strict, on_launch or outer.on_launch, progress)
    with _lock:
        if not _open:
            _install()
        _open.append(settings)
    token = _own.set(settings)
    try:
        yield
    finally:
        _own.reset(token)
        with _lock:
            _open.remove(settings)
            if not _open:
                _uninstall()


def _install() -> None:
    ours = {name: import_module(f"ranvier.sim.{name}") for name in _MODULES}
    _displaced.update({name: sys.modules[name] for name in _MODULES if name in sys.modules})
    sys.modules.update(ours)


def _uninstall() -> None:
    for name in _MODULES:
        sys.modules.pop(name, None)
    sys.modules.update(_displaced)
    _displaced.clear()
