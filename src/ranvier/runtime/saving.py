"""The members of a package's file: written in the present format, and read in every format."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from ranvier.base.dtypes import Array, DType
from ranvier.errors import InputError
from ranvier.runtime import archive, boundary, manifest, storage, unzipped
from ranvier.runtime.adapters import Neff
from ranvier.runtime.boundary import Json
from ranvier.runtime.code import MANIFEST, Code
from ranvier.runtime.entry import Entry
from ranvier.runtime.memory import State, Traffic, Weight
from ranvier.runtime.unzipped import INDEX, WEIGHTS

MAIN = "main"
"""The name of the entry point of a package that has only one."""

_ATTACHMENTS = "attachments/"
_SHIPPED = ("__init__.py", "boundary.py", "memory.py", "runner.py", "unzipped.py", "adapters/*.py")
_TENSOR_RECORD = re.compile(r"[^/]+/(data|constants)/\d+")
_ZIP_SIGNATURE = b"PK\x03\x04"


def write(stream: BinaryIO, entries: Mapping[str, Entry], attachments: Mapping[str, Array]) -> None:
    """The caller holds the lock of each state."""
    storage.require_unchanged([*attachments.values(), *(x for entry in entries.values() for x in entry.stored())])
    members: dict[str, list[archive.Piece]] = {}
    tensors: dict[str, Array] = {}
    weight_keys: dict[Weight, str] = {}
    groups: dict[State, int] = {}
    index: Json = {"entry_points": [], "toolchain": None}
    for number, (name, entry) in enumerate(entries.items()):
        folder = f"entry_points/{number}/" if number else ""
        members |= replace(entry.code, manifest=manifest.without_folders(entry.code.manifest)).members(folder)
        weights = {x: weight_keys.setdefault(weight, folder + x) for x, weight in (entry.weights or {}).items()}
        group = groups.setdefault(entry.state, len(groups))
        for launch, neff in entry.neffs.items():
            members[f"{folder}{launch}.neff"] = [neff.data]
            index["toolchain"] = dict(neff.toolchain)
        described = {
            "name": name,
            "folder": folder,
            "weights": None if entry.weights is None else weights,
            "state_group": group,
            "state": _store_state(entry, group, tensors),
            "neffs": {launch: dict(neff.binding) for launch, neff in entry.neffs.items()},
        }
        index["entry_points"].append(described)
    members[INDEX] = [manifest.dumps(index)]
    members |= _runner()
    members[WEIGHTS] = archive.tensor_file({key: weight.data for weight, key in weight_keys.items()} | tensors)
    archive.write(stream, members | {_ATTACHMENTS + name: [data] for name, data in attachments.items()})


def _store_state(entry: Entry, group: int, tensors: dict[str, Array]) -> dict[str, str]:
    """Adds the entry point's state to `tensors`, and gives the key of each."""
    keys = {}
    for name, port in boundary.state_ports(entry.code.manifest).items():
        array = entry.state.arrays[name]
        if array.lost != unzipped.NO_VALUE:
            keys[name] = key = f"state/{group}/{port['encoding']}/{name}"
            if key not in tensors:
                is_alike = array.port["encoding"] == port["encoding"]
                tensors[key] = array.flat() if is_alike else boundary.encode(array.get(), port)
    return keys


def _runner() -> dict[str, list[archive.Piece]]:
    here = Path(__file__).parent
    paths = {f"model_runtime/{x.relative_to(here).as_posix()}": x for each in _SHIPPED for x in sorted(here.glob(each))}
    return {name: [path.read_bytes()] for name, path in {"model.py": here / "model.py.txt", **paths}.items()}


def damaged(origin: str, problem: str) -> InputError:
    advice = "Copy it again, or make it with `ranvier compile`. A NEFF from the vendor's compiler cannot be read."
    return InputError("damaged-package", f"{origin} is damaged, or is not a package ({problem}). {advice}")


def read(reader: archive.Reader, origin: str) -> tuple[dict[str, Entry], dict[str, Array]]:
    """The entry points and the attachments of a package, or of a PyTorch module that was saved with some inside."""
    found = [_read_package(each, origin) for each in _packages_in(reader)]
    if len(found) == 1:
        return found[0]
    if not found:
        raise ValueError(f"it has no {MANIFEST}")
    return {f"{n}/{name}": entry for n, (entries, _) in enumerate(found) for name, entry in entries.items()}, {}


def _packages_in(reader: archive.Reader, depth: int = 2) -> Iterator[archive.Reader]:
    """TorchScript stores a package as a tensor. In format 1, another archive of PyTorch's lies between the two."""
    if reader.has(MANIFEST):
        yield reader
    elif depth:
        for name in filter(_TENSOR_RECORD.fullmatch, reader.names):
            if (data := reader.in_place(name))[:4].tobytes() == _ZIP_SIGNATURE:
                yield from _packages_in(archive.Reader(data), depth - 1)


def _read_package(reader: archive.Reader, origin: str) -> tuple[dict[str, Entry], dict[str, Array]]:
    first = Code.read(reader, origin)
    index = _index_of_format_1(first) if first.manifest["format"] == 1 else json.loads(reader.read(INDEX))
    listed = index["entry_points"]
    codes = [Code.read(reader, origin, each["folder"]) if each["folder"] else first for each in listed]
    sizes = {key: size for each, code in zip(listed, codes, strict=True) for key, size in _sizes(each, code.manifest)}
    stored = reader.tensors(WEIGHTS, sizes)
    others = {name: reader.array(name) for name in reader.sums if name != WEIGHTS}
    weights: dict[str, Weight] = {}
    states: dict[int, State] = {}
    entries = {}
    for each, code in zip(listed, codes, strict=True):
        own: dict[str, Weight] | None = None
        if each["weights"] is not None:
            own = {}
            for weight in code.manifest["weights"]:
                key = each["weights"][weight["tensor"]]
                own[weight["tensor"]] = weights.setdefault(key, Weight(stored[key].view(DType(weight["dtype"]).numpy)))
        traffic = Traffic()
        initial = unzipped.state_of(code.manifest, each["state"], stored, traffic)
        state = states.setdefault(each["state_group"], initial)
        state.arrays = initial.arrays | state.arrays
        neffs = {
            launch: Neff(others[f"{each['folder']}{launch}.neff"], binding, index["toolchain"])
            for launch, binding in each["neffs"].items()
        }
        migrated = replace(code, manifest=code.manifest | {"format": manifest.FORMAT})
        entries[each["name"]] = Entry(migrated, own, state, traffic, neffs)
    return entries, {name.removeprefix(_ATTACHMENTS): x for name, x in others.items() if name.startswith(_ATTACHMENTS)}


def _sizes(listed: Json, described: Json) -> Iterator[tuple[str, int]]:
    for weight in described["weights"] if listed["weights"] is not None else ():
        yield listed["weights"][weight["tensor"]], weight["size"] * DType(weight["dtype"]).bytes
    ports = boundary.state_ports(described)
    for name, key in listed["state"].items():
        yield key, boundary.device_bytes(ports[name])


def _index_of_format_1(code: Code) -> Json:
    entry = {
        "name": MAIN,
        "folder": "",
        "weights": {weight["tensor"]: weight["tensor"] for weight in code.manifest["weights"]},
        "state_group": 0,
        "state": {name: f"state/{name}" for name in boundary.state_ports(code.manifest)},
        "neffs": {},
    }
    return {"entry_points": [entry], "toolchain": None}
