"""An open compiler for AWS Trainium and Inferentia2."""

from importlib import import_module
from typing import TYPE_CHECKING

from ranvier.errors import Error, InputError, InternalError, Notice, UnsupportedError, UsageError

if TYPE_CHECKING:
    from ranvier.api import compile
    from ranvier.runtime.memory import DeviceArray
    from ranvier.runtime.package import Package, load

__version__ = "0.1.0"
__all__ = [
    "DeviceArray",
    "Error",
    "InputError",
    "InternalError",
    "Notice",
    "Package",
    "UnsupportedError",
    "UsageError",
    "compile",
    "load",
]

# Imported on first use, so that the command line starts without NumPy.
_HOMES = {
    "DeviceArray": "ranvier.runtime.memory",
    "compile": "ranvier.api",
    "Package": "ranvier.runtime.package",
    "load": "ranvier.runtime.package",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
