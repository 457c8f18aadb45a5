"""Reading and writing the user's files: failures become clear errors, and a failed write leaves the old file whole."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ranvier.errors import InputError

StrPath = str | os.PathLike[str]


@contextmanager
def reading(path: StrPath) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb") as stream:
            yield stream
    except OSError as error:
        raise InputError("unreadable-file", f"cannot read {path}: {error.strerror}. Check the path.") from None


def read(path: StrPath) -> bytes:
    with reading(path) as stream:
        return stream.read()


@contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Reports a failure of the file system inside the block as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise InputError("unwritable-file", f"cannot write {path}: {error.strerror}. Choose another path.") from None


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` only once the block has finished."""
    with writing(path):
        if os.path.exists(path) and not os.path.isfile(path):  # A device or a pipe must not be replaced.
            with open(path, "wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        partial = target.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            with open(partial, "xb") as stream:
                yield stream
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def require_folder(path: StrPath) -> None:
    """Refuses at once an output path that would fail only after the work is done."""
    with writing(path):
        if os.path.isdir(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        os.stat(os.path.join(os.path.dirname(path), os.curdir))
