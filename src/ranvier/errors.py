"""The errors that Ranvier raises. Each carries a code that `ranvier explain` knows."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec

__all__ = ["Error", "InputError", "InternalError", "Notice", "UnsupportedError", "UsageError"]


class Error(Exception):
    """The base of every error that Ranvier raises. `code` is a short kebab-case name for the cause."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"[{self.code}] {self.message}"


class InputError(Error):
    """The user's model, inputs or options are at fault."""


class UnsupportedError(InputError):
    """The input is valid, but Ranvier cannot compile it."""


class UsageError(InputError):
    """A flag or option is unknown, or has a value that it cannot take."""


class InternalError(Error):
    """Ranvier is at fault."""


class Notice(UserWarning):
    """Something that changes values or where they are computed, such as narrowing float64."""


_collected: ContextVar[list[str] | None] = ContextVar("notices", default=None)


@contextmanager
def collecting_notices() -> Iterator[list[str]]:
    """Lists the notices that this thread gives inside the block. They are still given."""
    notices: list[str] = []
    token = _collected.set(notices)
    try:
        yield notices
    finally:
        _collected.reset(token)


def notify(message: str | Warning) -> None:
    """Gives a `Notice` at the user's own line: the nearest caller outside Ranvier."""
    if (notices := _collected.get()) is not None:
        notices.append(str(message))
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("ranvier", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, Notice, stacklevel=level)


def require_extra(name: str, purpose: str, extra: str = "") -> None:
    """`name` is a module, and the extra that installs it unless that has another."""
    if find_spec(name.replace("-", "_")) is None:
        extra = extra or name
        advice = f"Install Ranvier with its {extra} extra: pip install '.[{extra}]' in a clone, or pip install {name}."
        raise InputError("missing-extra", f"{purpose} needs {name}, which is not installed. {advice}")


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name in a model cannot drive the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)
