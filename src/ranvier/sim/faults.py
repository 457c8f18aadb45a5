"""How the simulator reports a broken rule or a doubt: always with the kernel's own file and line."""

import sys
import warnings
from types import FrameType

from ranvier.errors import InputError
from ranvier.sim.trace import Doubt, Site, Storage

DEVICE_RULE = "nki-device"
_PACKAGE = "ranvier.sim."


class KernelError(InputError):
    """A kernel breaks a rule of NKI or of the hardware."""


class KernelWarning(UserWarning):
    """A kernel runs here, but might not run the same way on a device."""


def is_ours(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith(_PACKAGE))


def caller() -> tuple[Site, str]:
    """The line that called into the simulator, and the name of the function that it called."""
    frame, called = sys._getframe(1), ""
    while is_ours(frame) and frame.f_back:
        frame, called = frame.f_back, frame.f_code.co_name
    return Site(frame.f_code, frame.f_lasti), called


def here(message: str) -> str:
    """`message`, placed at the line that called into the simulator."""
    site, called = caller()
    return f"{site}: {message}" if called.startswith("_") else f"{site}: {called}: {message}"


def describe(storage: Storage) -> str:
    return f"the tensor made at {storage.site}" if storage.site else f"`{storage.name}`"


def report(doubt: Doubt, strict: bool) -> None:
    if strict:
        raise KernelError(doubt.code, f"{doubt.site}: {doubt.message}")
    warnings.warn_explicit(f"[{doubt.code}] {doubt.message}", KernelWarning, doubt.site.file, doubt.site.line)


def deprecated(old: str, new: str) -> None:
    site, _ = caller()
    registry = _DEPRECATIONS_SEEN.setdefault(site.file, {})
    message = f"{old} is an older spelling of NKI; write {new}"
    warnings.warn_explicit(message, DeprecationWarning, site.file, site.line, registry=registry)


_DEPRECATIONS_SEEN: dict[str, dict[str | tuple[str, type[Warning], int], int]] = {}
