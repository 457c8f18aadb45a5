"""The cache's folder: one sealed file for each entry, on any fsspec file system.

An entry is made from a model, and holds some of its constants. So it is encrypted, with a key that comes from the same
description as its name does: only someone who already has the whole model can read it. There are no locks. A reader
takes an entry that fails to open, for any reason, for a miss.
"""

import hashlib
import os
import re
import secrets
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PurePath
from typing import Any

import platformdirs

from ranvier.base import files
from ranvier.errors import InputError, notify

_NONCE_BYTES = 12
_PRIVATE_FOLDER = 0o700
# The folder may be shared with the vendor's cache, or with anything else. Only files named like this are ours.
_OURS = re.compile(r"\.?ranvier-[0-9a-f]{64}\.[a-z]+(?P<partial>\.[0-9a-f]+\.partial)?")


@dataclass(frozen=True)
class Stored:
    path: str
    bytes: int
    written: datetime
    partial: bool


def location(asked: bool | str | None = True) -> str:
    if isinstance(asked, str):
        return asked
    return os.environ.get("NEURON_COMPILE_CACHE_URL") or _own_folder()


def _own_folder() -> str:
    return platformdirs.user_cache_dir("ranvier")


@contextmanager
def _opened(url: str) -> Iterator[tuple[Any, str]]:
    """The file system and the folder in it. Each file system has its own errors, so all are caught."""
    import fsspec

    try:
        yield fsspec.url_to_fs(url, use_listings_cache=False)
    except Exception as error:
        cause = error.message if isinstance(error, InputError) else f"{error}."
        raise InputError("unusable-cache", f"cannot use the cache at {url}: {cause}") from None


def _is_local(system: Any) -> bool:
    return "file" in system.protocol


class Place:
    """Where the entry of one `description` is kept. That must hold everything that the entry was made from."""

    def __init__(self, url: str, description: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        key = hashlib.sha256(description).digest()
        self.name = f"ranvier-{hashlib.sha256(key).hexdigest()}.entry"
        self._cipher = AESGCM(key)
        self._url = url

    def read(self) -> bytes | None:
        with suppress(InputError), _opened(self._url) as (system, folder):
            path = f"{folder}/{self.name}"
            sealed = _read_own(path) if _is_local(system) else system.cat_file(path)
            return self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
        return None

    def write(self, data: bytes) -> None:
        try:
            with _opened(self._url) as (system, folder):
                nonce = secrets.token_bytes(_NONCE_BYTES)
                sealed = nonce + self._cipher.encrypt(nonce, data, None)
                if _is_local(system):
                    _write_own(Path(folder, self.name), sealed)
                else:
                    if "s3" not in system.protocol:  # There it would create a bucket.
                        system.makedirs(folder, exist_ok=True)
                    system.pipe_file(f"{folder}/{self.name}", sealed)
        except InputError as error:
            notify(f"{error.message} The result is not affected.")


def _read_own(path: str) -> bytes:
    """An entry holds code that will be run, so one that another user could have written does not count."""
    with open(path, "rb") as stream:
        found = os.fstat(stream.fileno())
        if found.st_uid not in (0, os.geteuid()) or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(path)
        return stream.read()


def _write_own(path: Path, data: bytes) -> None:
    path.parent.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
    if path.parent == Path(_own_folder()):  # A folder that the user named keeps its permissions.
        path.parent.chmod(_PRIVATE_FOLDER)
    with files.replacing(path, private=True) as stream:
        stream.write(data)


def contents(url: str) -> list[Stored]:
    """Our files in the cache, the newest first."""
    found = []
    with _opened(url) as (system, folder):
        for info in system.ls(folder, detail=True) if system.exists(folder) else ():
            if ours := _OURS.fullmatch(PurePath(info["name"]).name):
                with suppress(FileNotFoundError):
                    written = system.modified(info["name"])
                    found.append(Stored(info["name"], info["size"], written, bool(ours["partial"])))
    return sorted(found, key=lambda stored: stored.written, reverse=True)


def remove(url: str, doomed: Sequence[Stored]) -> None:
    with _opened(url) as (system, _):
        for stored in doomed:
            with suppress(FileNotFoundError):
                system.rm_file(stored.path)
