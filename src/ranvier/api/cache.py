"""The compile cache: one entry for each graph, set of options and compiler."""

import functools
import hashlib
import io
import json
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, replace
from pathlib import Path, PurePath
from typing import Any

from ranvier import __version__
from ranvier.base import store
from ranvier.base.store import location
from ranvier.errors import InputError
from ranvier.graph import serialize
from ranvier.graph.ir import Model
from ranvier.options import Options
from ranvier.runtime import archive
from ranvier.runtime.code import Code

__all__ = ["Entry", "Slot", "location"]

_RECORD = "entry.json"


@dataclass(frozen=True)
class Entry:
    code: Code
    notices: Sequence[str]
    stages: Sequence[tuple[str, float]]


@functools.cache
def _compiler_digest() -> str:
    """The version alone would not tell one checkout from the next."""
    digest = hashlib.sha256(__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class Slot:
    """The place of one compilation in the cache."""

    def __init__(self, url: str, model: Model, options: Options) -> None:
        graph = serialize.to_data(model.graph)
        # The kernels name a source file without its folder, so a moved project finds its entries.
        checks = [*model.checks, *(limit.check for limit in model.limits)]
        graph["sources"] += [astuple(check.source) for check in checks]
        self._files = list(dict.fromkeys(file for _, _, file, _ in graph["sources"]))
        names = {file: [number, PurePath(file).name] for number, file in enumerate(self._files)}
        graph["sources"] = [[name, module, names[file], line] for name, module, file, line in graph["sources"]]
        signature = [model.name, model.macs, sorted(model.aliases.items()), sorted(model.state), model.seed]
        signature += [[(check.kind, check.message) for check in checks], [astuple(x)[1:] for x in model.limits]]
        signature += [sorted(model.complex_inputs), sorted(model.complex_outputs), model.lengths, model.output_names]
        key = json.dumps([_compiler_digest(), asdict(options), signature, graph])
        self._place = store.Place(url, key.encode())
        self.name = self._place.name

    def load(self) -> Entry | None:
        data = self._place.read()
        if data is None:
            return None
        with archive.opened(io.BytesIO(data), functools.partial(InputError, "unusable-cache")) as reader:
            return self._relocated(Code.read(reader, self.name), json.loads(reader.read(_RECORD)))

    def _relocated(self, code: Code, record: dict[str, Any]) -> Entry:
        moved = dict(zip(record["files"], self._files, strict=True))
        manifest = code.manifest | {"files": [moved.get(file, file) for file in code.manifest["files"]]}
        notices = record["notices"]
        for old, new in moved.items():
            notices = [notice.replace(f"{old}:", f"{new}:") for notice in notices]
        return Entry(replace(code, manifest=manifest), notices, record["stages"])

    def store(self, entry: Entry) -> None:
        record = {"files": self._files, "notices": entry.notices, "stages": entry.stages}
        stream = io.BytesIO()
        archive.write(stream, entry.code.members() | {_RECORD: [json.dumps(record).encode()]})
        self._place.write(stream.getvalue())
