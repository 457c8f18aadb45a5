"""A compiled model without the values of its weights: what a package and a cache entry have in common."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ranvier.base.dtypes import Array
from ranvier.compiler import Compiled
from ranvier.graph import interpret, serialize
from ranvier.graph.ir import Graph, Model
from ranvier.runtime import archive, manifest
from ranvier.runtime.runner import Json

MANIFEST = "manifest.json"
KERNELS = "kernels.py"
PREPARATION = "preparation.json"


@dataclass(frozen=True)
class Code:
    manifest: Json
    source: str
    preparation: Graph | None
    """`None` once there is no weight left to compute."""

    @staticmethod
    def of(model: Model, compiled: Compiled) -> "Code":
        return Code(manifest.describe(model, compiled), compiled.source, compiled.preparation)

    def members(self) -> dict[str, list[archive.Piece]]:
        members = {MANIFEST: manifest.dumps(self.manifest), KERNELS: self.source.encode()}
        if self.preparation is not None:
            data = serialize.to_data(self.preparation, sources=False)
            members[PREPARATION] = json.dumps(data, separators=(",", ":")).encode()
        return {name: [content] for name, content in members.items()}

    @staticmethod
    def read(reader: archive.Reader, origin: str) -> "Code":
        # The format comes first: a newer one may keep its checksums in another way.
        described = manifest.loads(reader.unchecked(MANIFEST), origin)
        reader.read(MANIFEST)
        prepares = described["model_weights"] or reader.has(PREPARATION)
        preparation = serialize.from_data(json.loads(reader.read(PREPARATION))) if prepares else None
        return Code(described, reader.read(KERNELS).decode(), preparation)

    def prepare(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        """The device tensors that stand for the model's weights and constants. None shares memory with `weights`."""
        assert self.preparation is not None
        values = interpret.evaluate(self.preparation, [], weights)[::-1]
        return {entry["tensor"]: np.array(values.pop(), order="C").reshape(-1) for entry in self.manifest["weights"]}
