"""The vendor's `--io-config`, which names a graph's inputs, with their shapes and types, and its outputs."""

import json
import os
from collections.abc import Mapping
from typing import Any

import fsspec

from ranvier.base import files
from ranvier.errors import InputError, UsageError

IoConfig = files.StrPath | Mapping[str, Any]
"""A file, a URL, the JSON itself, or what it stands for."""

_EXAMPLE = '{"inputs": {"x:0": [[1, 100, 100, 3], "float32"]}, "outputs": ["y:0"]}'


def parse(given: IoConfig | None) -> dict[str, Any]:
    """A member that is left out is empty, and the model then decides it."""
    config = {} if given is None else given if isinstance(given, Mapping) else _read(os.fspath(given))
    if not isinstance(config, Mapping) or not set(config) <= {"inputs", "outputs"}:
        raise _wrong('must be an object with the members "inputs" and "outputs"')
    inputs, outputs = config.get("inputs", {}), config.get("outputs", [])
    if not isinstance(inputs, Mapping):
        raise _wrong('must have an object as "inputs"')
    for name, described in inputs.items():
        match described:
            case [[*shape], str()] if all(type(size) is int and size >= 0 for size in shape):
                pass
            case _:
                raise _wrong(f"must give the input {name!r} a shape of known sizes, and a type")
    if not isinstance(outputs, list | tuple) or not all(isinstance(name, str) for name in outputs):
        raise _wrong('must have a list of names as "outputs"')
    return {"inputs": dict(inputs), "outputs": list(outputs)}


def _read(given: str) -> object:
    data: str | bytes = given
    if not given.lstrip().startswith("{"):
        try:
            with fsspec.open(given, "rb") if "://" in given else open(given, "rb") as stream:
                data = stream.read()
        except (OSError, ImportError, ValueError) as error:
            raise InputError("unreadable-file", f"cannot read the io-config {given}: {error}.") from None
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise _wrong(f"is not JSON ({error})") from None


def _wrong(problem: str) -> UsageError:
    return UsageError("bad-option", f"the io-config {problem}. An example is {_EXAMPLE}")
