"""A compiled pipeline as a folder: an ordinary one of diffusers, with one more folder inside."""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import ranvier.torch
from ranvier.base import files
from ranvier.diffusers.parts import Part, Program
from ranvier.errors import InputError, UsageError
from ranvier.options import Options

FOLDER = "ranvier"
MANIFEST = Path(FOLDER, "pipeline.json")
_FORMAT = 1


@dataclass(frozen=True, slots=True)
class Saved:
    options: Options
    defaults: Mapping[str, Any]
    parts: Sequence[Part]
    calls: Counter[tuple[Part, str]]


def save(ordinary: Any, saved: Saved, folder: files.StrPath, options: Mapping[str, Any]) -> None:
    """The files are moved into place only once all are written. `ordinary` has no adapters and no compiled parts."""
    if options.get("push_to_hub") or options.get("variant"):
        raise UsageError("bad-option", "a compiled pipeline is saved to a folder, with no variant. Upload that folder.")
    components = {name: x for name, x in ordinary.components.items() if hasattr(x, "parameters")}
    if any(weight.is_meta for network in components.values() for weight in network.parameters()):
        raise InputError("wrong-weights", "the pipeline is on the meta device, so it has no weights to save.")
    with files.writing(folder):
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".ranvier-") as staging:
            ordinary.save_pretrained(staging, **options)
            _write(saved, Path(staging), {name: str(x.dtype).removeprefix("torch.") for name, x in components.items()})
            _move(Path(staging), Path(folder))


def _write(saved: Saved, folder: Path, dtypes: Mapping[str, str]) -> None:
    (folder / FOLDER).mkdir()
    programs = []
    for part in saved.parts:
        for key, program in part.programs.items():
            program.traced.save(folder / FOLDER / f"{part.name}-{key}.pt")
            calls = saved.calls[part, key]
            programs.append({"part": part.name, "key": key, "weights": program.weights, "calls": calls})
    manifest = {
        "format": _FORMAT,
        "options": asdict(saved.options),
        "defaults": saved.defaults,
        "dtypes": dtypes,
        "split": [part.name for part in saved.parts if part.is_split],
        "programs": programs,
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def _move(staging: Path, folder: Path) -> None:
    written = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
    # An earlier save's index of shards would be read in place of the new weights.
    indexes = [old for path in staging.iterdir() for old in (folder / path.name).glob("*.safetensors.index.json")]
    stale = {*indexes, *(folder / FOLDER).glob(f"*-{'[0-9a-f]' * 16}.pt")}
    for name in sorted(written, key=lambda name: name == MANIFEST):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(staging / name, folder / name)
    for old in stale - {folder / name for name in written}:
        old.unlink()


@dataclass(frozen=True, slots=True)
class Manifest:
    folder: Path
    options: Options
    defaults: dict[str, Any]
    dtypes: dict[str, str]
    split: list[str]
    programs: list[tuple[str, str, str, int]]

    @staticmethod
    def read(folder: Path) -> "Manifest":
        try:
            data = json.loads(files.read(folder / MANIFEST))
            if data["format"] > _FORMAT:
                problem = f"{folder} was saved by a later release of Ranvier"
                raise InputError("newer-package", f"{problem}. Upgrade Ranvier.")
            options = Options(**data["options"] | {"keep_fp32": tuple(data["options"]["keep_fp32"])})
            programs = [(x["part"], x["key"], x["weights"], x["calls"]) for x in data["programs"]]
            return Manifest(folder, options, dict(data["defaults"]), dict(data["dtypes"]), data["split"], programs)
        except (KeyError, TypeError, ValueError) as error:
            problem = f"{folder / MANIFEST} is damaged ({type(error).__name__}: {error})"
            raise InputError("damaged-package", f"{problem}. Copy it again, or delete it to compile afresh.") from None

    def restore(self, parts: Sequence[Part]) -> Counter[tuple[Part, str]]:
        """Gives each part its programs. One whose weights have changed since then packs them at its first call."""
        named, calls = {part.name: part for part in parts}, Counter[tuple[Part, str]]()
        for name, key, weights, count in self.programs:
            if part := named.get(name):
                part.programs[key] = Program(ranvier.torch.load(self.folder / FOLDER / f"{name}-{key}.pt"), weights)
                calls[part, key] = count
        for part in parts:
            part.is_split = part.name in self.split
        return +calls
