"""No command writes over a file that it reads, or writes two things to one file."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path

from ranvier.base import files
from ranvier.errors import UsageError

_WRITTEN = ("output", "outputs", "logfile", "trace", "html")
"""The arguments that name a file to write. Every other path, but a folder for --dump-ir, is read."""


def refuse(args: argparse.Namespace) -> None:
    given = vars(args)
    written = {f"--{name}": given[name] for name in _WRITTEN if isinstance(given.get(name), Path)}
    for flag, path in written.items():
        for what, source in _read(given):
            if files.is_same(path, source):
                raise UsageError("bad-option", f"{flag} would overwrite the {what}, {source}. Choose another file.")
        for other in written:
            if other < flag and files.is_same(path, written[other]):
                raise UsageError("bad-option", f"{other} and {flag} both name {path}. Choose another file.")


def _read(given: Mapping[str, object]) -> Iterator[tuple[str, Path]]:
    for name, value in given.items():
        for item in value if isinstance(value, list) else [value]:
            if name == "script" and isinstance(item, str):
                yield "script's own file", Path(item)
            elif name == "io_config" and isinstance(item, str):
                yield "io-config", Path(item)
            elif isinstance(item, Path) and name not in (*_WRITTEN, "dump_ir"):
                yield from ((name, path) for path in _files_of(name, item))


def _files_of(name: str, path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if name == "model":
        from ranvier.frontends import tensorflow
        from ranvier.frontends.hlo import loading

        if tensorflow.is_saved_model(path):
            return [*path.glob("*.pb"), *path.glob("*.pbtxt"), *path.glob("variables/*"), *path.glob("assets/*")]
        return [loading.model_in(path)]
    return [*path.glob("*.safetensors"), *path.glob("*.json")]
