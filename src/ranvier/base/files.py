"""Reading and writing the user's files: failures become clear errors, and a failed write leaves the old file whole."""

import errno
import fcntl
import itertools
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ranvier.errors import InputError

StrPath = str | os.PathLike[str]

OWNER_ONLY = 0o600
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NAME_BYTES = 200
"""How much of a file's name its partial file has, leaving room within the 255 bytes that a name may take."""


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


def is_out_of_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _OUT_OF_SPACE


def unwritable(path: StrPath, error: OSError) -> InputError:
    advice = "Free some space, or choose another path." if is_out_of_space(error) else "Choose another path."
    return InputError("unwritable-file", f"cannot write {path}: {error.strerror or error}. {advice}")


@contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Reports a failure of the file system inside the block as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise unwritable(path, error) from None


@contextmanager
def replacing(path: StrPath, *, private: bool = False) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` only once the block has finished.

    Until then it lies in a hidden file that only its owner can read. If the process is killed, the next write to `path`
    removes that. The new file has the old one's permissions, unless it is `private`.
    """
    with writing(path):
        if os.path.exists(path) and not os.path.isfile(path):  # A device or a pipe must not be replaced.
            with open(path, "wb") as device:
                yield device
            return
        target = Path(os.path.realpath(path))
        old = target.stat() if target.exists() else None
        if old and not os.access(target, os.W_OK):  # A rename would take no notice that it is write-protected.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        partial, descriptor = _claim_partial(target, OWNER_ONLY if private or old else 0o666)
        try:
            mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
            _set_mode(descriptor, OWNER_ONLY)
            with open(partial, "w+b", opener=lambda *_: os.dup(descriptor)) as stream:
                yield stream
            os.fsync(descriptor)  # Some file systems find out only now that they are full.
            _set_mode(descriptor, _inherited_mode(descriptor, old) if old and not private else mode)
            partial.replace(target)
        finally:
            if _is_named(descriptor, partial):
                partial.unlink()
            os.close(descriptor)


def _claim_partial(target: Path, mode: int) -> tuple[Path, int]:
    """A new file, locked for as long as it is open. One that nobody has locked was left by a writer that died."""
    stem = os.fsdecode(os.fsencode(target.name)[:_NAME_BYTES])
    for number in itertools.count():
        partial = target.with_name(f".{stem}.{number}.partial")
        _remove_if_abandoned(partial)
        try:
            descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        except FileExistsError:
            continue
        with suppress(OSError):  # Where there are no locks, nobody else can take one either.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if _is_named(descriptor, partial):
            return partial, descriptor
        os.close(descriptor)  # Another writer took it for abandoned, just before the lock.
    raise AssertionError("the count never ends")


def _remove_if_abandoned(partial: Path) -> None:
    with suppress(OSError):
        descriptor = os.open(partial, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_named(descriptor, partial):
                partial.unlink()
        finally:
            os.close(descriptor)


def _is_named(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    except FileNotFoundError:
        return False


def _inherited_mode(descriptor: int, old: os.stat_result) -> int:
    """The old file's group keeps its rights, and no other group gains them."""
    mode = stat.S_IMODE(old.st_mode)
    try:
        os.fchown(descriptor, -1, old.st_gid)
    except OSError:
        return mode & ~stat.S_IRWXG
    return mode


def _set_mode(descriptor: int, mode: int) -> None:
    with suppress(OSError):  # FAT and some network mounts have no permissions to set.
        os.fchmod(descriptor, mode)


def is_same(first: StrPath, second: StrPath) -> bool:
    """Whether two paths lead to one regular file, by any kind of link, or would once it was written."""
    if os.path.exists(first) and os.path.exists(second):
        return os.path.isfile(first) and os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)


def require_folder(path: StrPath) -> None:
    """Refuses at once an output path that would fail only after the work is done."""
    with writing(path):
        if os.path.isdir(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        os.stat(os.path.join(os.path.dirname(path), os.curdir))
