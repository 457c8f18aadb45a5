"""A compiled model without the values of its weights: what an entry point and a cache entry have in common."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ranvier.runtime import archive, manifest
from ranvier.runtime.boundary import Json

if TYPE_CHECKING:
    from ranvier.compiler import Compiled
    from ranvier.graph.ir import Model

MANIFEST = "manifest.json"
KERNELS = "kernels.py"
PREPARATION = "preparation.json"


@dataclass(frozen=True)
class Code:
    manifest: Json
    source: str
    preparation: bytes | None
    """The graph that packs the weights, as JSON. `None` once there is no weight left to compute."""

    @staticmethod
    def of(model: "Model", compiled: "Compiled") -> "Code":
        from ranvier.graph import serialize

        graph = serialize.to_data(compiled.preparation, sources=False)
        weights = {
            fields["name"]: (shape, dtype) for op, fields, _, shape, dtype, _ in graph["nodes"] if op == "Weight"
        }
        described = manifest.describe(model, compiled, weights)
        return Code(described, compiled.source, json.dumps(graph, separators=(",", ":")).encode())

    def members(self, folder: str = "") -> dict[str, list[archive.Piece]]:
        members = {MANIFEST: manifest.dumps(self.manifest), KERNELS: self.source.encode()}
        if self.preparation is not None:
            members[PREPARATION] = self.preparation
        return {folder + name: [content] for name, content in members.items()}

    @staticmethod
    def read(reader: archive.Reader, origin: str, folder: str = "") -> "Code":
        # The format comes first: a newer one may keep its checksums in another way.
        described = manifest.loads(reader.unchecked(folder + MANIFEST), origin)
        reader.read(folder + MANIFEST)
        prepares = described["model_weights"] or reader.has(folder + PREPARATION)
        preparation = reader.read(folder + PREPARATION) if prepares else None
        return Code(described, reader.read(folder + KERNELS).decode(), preparation)
