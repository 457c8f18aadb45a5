"""Two ways to make `import nki` give the simulator: for the whole process, or for one module."""

import builtins
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from ranvier.sim.settings import configured, current_settings, process_wide
from ranvier.target import Target

_MODULES = ("nki", "nki.isa", "nki.isa.constants", "nki.language", "nki.collectives", "nki.typing")

_displaced: dict[str, ModuleType] = {}
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def simulating(target: Target | str | None = None, **settings: Any) -> Iterator[None]:
    """Make `import nki` give the simulator in the whole process, and run kernels with the settings of `configured`."""
    ours = {name: import_module(f"ranvier.sim.{name}") for name in _MODULES}
    with configured(target, **settings):
        own = current_settings()
        with _lock:
            if not process_wide:
                _displaced.update({name: sys.modules[name] for name in _MODULES if name in sys.modules})
                sys.modules.update(ours)
            process_wide.append(own)
        try:
            yield
        finally:
            with _lock:
                process_wide.remove(own)
                if not process_wide:
                    for name in _MODULES:
                        sys.modules.pop(name, None)
                    sys.modules.update(_displaced)
                    _displaced.clear()


def load_module(source: str | bytes, filename: str = "kernels.py") -> ModuleType:
    """Run `source` as a module whose own `import nki` statements give the simulator. `sys.modules` is left alone."""
    module = ModuleType("kernels")
    vars(module).update(__file__=filename, __builtins__=vars(builtins) | {"__import__": _import})
    exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    return module


def _import(
    name: str,
    globals: Mapping[str, object] | None = None,
    locals: Mapping[str, object] | None = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> ModuleType:
    if level or name not in _MODULES:
        return __import__(name, globals, locals, fromlist, level)
    module = import_module(f"ranvier.sim.{name}")
    return module if fromlist else import_module("ranvier.sim.nki")
