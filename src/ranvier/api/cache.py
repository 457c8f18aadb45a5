"""The compile cache: one checksummed file for each graph, set of options and compiler, on any fsspec file system.

There are no locks. A writer renames a finished file into place, and a reader takes anything amiss for a miss.
"""

import functools
import hashlib
import io
import json
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path, PurePath
from typing import Any

from ranvier import __version__
from ranvier.errors import InputError, notify
from ranvier.graph import serialize
from ranvier.graph.ir import Model
from ranvier.options import Options
from ranvier.runtime import archive
from ranvier.runtime.code import Code

_RECORD = "entry.json"
# The folder may be shared with the vendor's cache, or with anything else. Only files named like this are ours.
_OURS = re.compile(r"ranvier-[0-9a-f]{64}\.zip(?P<partial>\.[0-9a-f]{16}\.partial)?")


@dataclass(frozen=True)
class Entry:
    code: Code
    notices: Sequence[str]
    stages: Sequence[tuple[str, float]]


@dataclass(frozen=True)
class Stored:
    path: str
    bytes: int
    written: datetime
    partial: bool


def location(asked: bool | str | None = True) -> str:
    if isinstance(asked, str):
        return asked
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("NEURON_COMPILE_CACHE_URL") or os.path.join(home, "ranvier")


@functools.cache
def _compiler_digest() -> str:
    """The version alone would not tell one checkout from the next."""
    digest = hashlib.sha256(__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@contextmanager
def _opened(url: str) -> Iterator[tuple[Any, str]]:
    """The file system and the folder in it. Each file system has its own errors, so all are caught."""
    import fsspec

    try:
        yield fsspec.url_to_fs(url, use_listings_cache=False)
    except Exception as error:
        raise InputError("unusable-cache", f"cannot use the cache at {url}: {error}") from None


class Slot:
    """The place of one compilation in the cache."""

    def __init__(self, url: str, model: Model, options: Options) -> None:
        graph = serialize.to_data(model.graph)
        # The kernels name a source file without its folder, so a moved project finds its entries.
        self._files = list(dict.fromkeys(file for _, _, file, _ in graph["sources"]))
        names = {file: [number, PurePath(file).name] for number, file in enumerate(self._files)}
        graph["sources"] = [[name, module, names[file], line] for name, module, file, line in graph["sources"]]
        signature = [model.name, model.macs, sorted(model.aliases.items()), sorted(model.state)]
        key = json.dumps([_compiler_digest(), asdict(options), signature, graph])
        self.name = f"ranvier-{hashlib.sha256(key.encode()).hexdigest()}.zip"
        self._url = url

    def load(self) -> Entry | None:
        with suppress(InputError):
            with _opened(self._url) as (system, folder):
                data = system.cat_file(f"{folder}/{self.name}")
            with archive.opened(io.BytesIO(data), functools.partial(InputError, "unusable-cache")) as reader:
                record = json.loads(reader.read(_RECORD))
                if record["name"] == self.name:
                    return self._relocated(Code.read(reader, self.name), record)
        return None

    def _relocated(self, code: Code, record: dict[str, Any]) -> Entry:
        moved = dict(zip(record["files"], self._files, strict=True))
        manifest = code.manifest | {"files": [moved.get(file, file) for file in code.manifest["files"]]}
        notices = record["notices"]
        for old, new in moved.items():
            notices = [notice.replace(f"{old}:", f"{new}:") for notice in notices]
        return Entry(replace(code, manifest=manifest), notices, record["stages"])

    def store(self, entry: Entry) -> None:
        record = {"name": self.name, "files": self._files, "notices": entry.notices, "stages": entry.stages}
        stream = io.BytesIO()
        archive.write(stream, entry.code.members() | {_RECORD: [json.dumps(record).encode()]})
        try:
            with _opened(self._url) as (system, folder):
                partial = f"{folder}/{self.name}.{secrets.token_hex(8)}.partial"
                if "s3" not in system.protocol:  # There it would create a bucket.
                    system.makedirs(folder, exist_ok=True)
                try:
                    system.pipe_file(partial, stream.getvalue())
                    system.mv(partial, f"{folder}/{self.name}")
                except BaseException:
                    with suppress(OSError):
                        system.rm_file(partial)
                    raise
        except InputError as error:
            notify(f"{error.message}. The result is not affected.")


def contents(url: str) -> list[Stored]:
    """Our files in the cache, the newest first."""
    found = []
    with _opened(url) as (system, folder):
        for info in system.ls(folder, detail=True) if system.exists(folder) else ():
            if ours := _OURS.fullmatch(PurePath(info["name"]).name):
                with suppress(FileNotFoundError):
                    found.append(
                        Stored(info["name"], info["size"], system.modified(info["name"]), bool(ours["partial"]))
                    )
    return sorted(found, key=lambda stored: stored.written, reverse=True)


def remove(url: str, doomed: Sequence[Stored]) -> None:
    with _opened(url) as (system, _):
        for stored in doomed:
            with suppress(FileNotFoundError):
                system.rm_file(stored.path)
