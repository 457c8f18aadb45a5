"""From a path, bytes or text to an `HloModuleProto`."""

import io
import os
import re
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError

from ranvier.base import files
from ranvier.base.lazy import lazy
from ranvier.base.location import Source
from ranvier.errors import InputError, printable
from ranvier.frontends.hlo import limits, partial_groups, schema, xla
from ranvier.frontends.hlo.ranks import Grid
from ranvier.frontends.hlo.schema import Proto

ModelSource = files.StrPath | bytes
"""A string is the model's text if it holds a line break or an opening brace, and otherwise a path."""

_SUFFIXES = (".pb", ".hlo", ".mlir", ".mlirbc", ".stablehlo", ".txt")
"""What a directory is searched for, most wanted first."""
_PREAMBLE = rb"(?:\xef\xbb\xbf)?(?:\s|//[^\r\n]*+|/\*.*?\*/)*+"
_HLO_TEXT = re.compile(_PREAMBLE + rb"(?:HloModule|ENTRY)\s", re.DOTALL)
_MLIR_TEXT = re.compile(_PREAMBLE + rb'(?:module[\s{]|func\.func\s|"builtin\.module"|[#!][\w.]+ = )', re.DOTALL)
_MLIR_BYTECODE = b"ML\xefR"
_ELIDED = re.compile(r"constant\(\s*\{\s*\.\.\.|dense_resource<__elided__>")
"""XLA's parser would make up values for such a constant."""
_UNSPECIFIED_API = ", api_version=API_VERSION_UNSPECIFIED"
"""XLA prints this for the vendor's custom calls, and its own parser refuses it."""
_WRAPPERS = 2
"""An `HloSnapshot` holds an `HloProto`, which holds the module."""


@dataclass(frozen=True)
class Module:
    proto: Proto
    label: str
    """What messages call the model. It is kept out of the graph, which must not depend on paths."""
    text: str = ""
    """The HLO text that the module was parsed from, if any."""
    grid: Grid | None = None
    """Only text can state it."""

    @lazy
    def _frames(self) -> dict[int, tuple[str, int]]:
        """The file and line of each stack frame."""
        index = self.proto.stack_frame_index
        return {
            number: (_numbered(index.file_names, location.file_name_id) or "", location.line)
            for number, frame in enumerate(index.stack_frames, 1)
            if (location := _numbered(index.file_locations, frame.file_location_id))
        }

    def source(self, instruction: Proto) -> Source:
        if not instruction.HasField("metadata"):
            return Source(instruction.name)
        metadata = instruction.metadata
        file, line = metadata.source_file, metadata.source_line
        if not file:
            file, line = self._frames.get(metadata.stack_frame_id, (file, line))
        return Source(instruction.name, metadata.op_name, "" if file == xla.UNNAMED_FILE else file, line)

    def place(self, instruction: Proto) -> str:
        """The instruction's name and origin, and where it stands in the model, for an error."""
        definition = re.search(rf"^[ \t]*(?:ROOT )?%?{re.escape(instruction.name)} = ", self.text, re.MULTILINE)
        line = self.text.count("\n", 0, definition.start()) + 1 if definition else 0
        if instruction.metadata.source_file == xla.UNNAMED_FILE:
            line = instruction.metadata.source_line
        return printable(f"{str(self.source(instruction))[:300]} in {self.label}" + (f":{line}" if line else ""))


def _numbered(table: Proto, number: int) -> Proto:
    return table[number - 1] if 0 < number <= len(table) else None


def load(source: ModelSource) -> Module:
    label, data = _contents(source)
    _require_size(label, len(data))
    if re.fullmatch(_PREAMBLE, data):
        raise InputError("invalid-model", f"{label} is empty. Export the model again.")
    if data.startswith(_MLIR_BYTECODE):
        return Module(_parsed(xla.to_proto("stablehlo", data, label), label), label)
    if not (is_hlo := bool(_HLO_TEXT.match(data))) and not _MLIR_TEXT.match(data):
        return Module(_parsed(data, label), label)
    text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors="replace").read()
    if elided := _ELIDED.search(text):
        line = text.count("\n", 0, elided.start()) + 1
        raise InputError(
            "invalid-model",
            f"the constant at {label}:{line} was printed without its values. "
            "Export the model as a proto, or print it with its large constants.",
        )
    text, added = partial_groups.completed(text.replace(_UNSPECIFIED_API, ""))
    proto = _parsed(xla.to_proto("hlo" if is_hlo else "stablehlo", text.encode(), label), label)
    partial_groups.restore(proto, added)
    return Module(proto, label, text if is_hlo else "", _stated_grid(text))


def _stated_grid(text: str) -> Grid | None:
    header = re.search(r"^[ \t]*(?:HloModule|module)\b.*", text, re.MULTILINE)
    counts = dict(
        re.findall(r"\b(replica_count|num_replicas|num_partitions) ?= ?(\d{1,9})", header[0] if header else "")
    )
    grid = Grid(int(counts.get("replica_count", counts.get("num_replicas", 1))), int(counts.get("num_partitions", 1)))
    return grid if grid.ranks > 1 else None


def _contents(source: ModelSource) -> tuple[str, bytes]:
    if isinstance(source, bytes):
        return "the model", source
    if isinstance(source, str) and (not source or (re.search(r"[\n{\0]", source) and not os.path.exists(source))):
        return "the model", source.encode(errors="replace")
    path = model_in(Path(source)) if os.path.isdir(source) else source
    with files.reading(path) as stream:
        _require_size(str(path), os.fstat(stream.fileno()).st_size)
        return str(path), stream.read() if os.path.isfile(path) else stream.read(limits.FILE_BYTES + 1)


def _require_size(label: str, size: int) -> None:
    if size > limits.FILE_BYTES:
        advice = "Export the weights as parameters, not as constants."
        raise limits.exceeded(f"{label} holds {size:,} bytes", limits.FILE_BYTES, advice)


def model_in(folder: Path) -> Path:
    for suffix in _SUFFIXES:
        # torch_neuronx leaves a `metaneff.pb`, which describes the inputs, beside the graph.
        named = (path for path in folder.glob("[!.]*") if path.suffix.lower() == suffix)
        found = sorted(path for path in named if path.is_file() and "metaneff" not in path.name)
        if len(found) > 1:
            names = printable(", ".join(path.name for path in found[:5]))
            raise InputError("unknown-format", f"{folder} holds {len(found)} models ({names}). Name one of them.")
        if found:
            return found[0]
    raise InputError("unknown-format", f"{folder} holds no model. Expected a file ending in {', '.join(_SUFFIXES)}.")


def _parsed(data: bytes, label: str) -> Proto:
    try:
        outline = schema.Outline.FromString(data)
        for _ in range(_WRAPPERS):
            if _is_module(outline.first):
                data, outline = outline.first, schema.Outline.FromString(outline.first)
        _require_count(outline, label)
        module = schema.Module.FromString(data)
    except DecodeError:
        module = schema.Module()
    if not module.computations:
        raise InputError(
            "invalid-model",
            f"{label} is not an HLO proto, HLO text or StableHLO, or it is truncated or damaged. Export it again.",
        )
    return module


def _is_module(data: bytes) -> bool:
    """Tells a wrapped message from a module's name, which lies in the same field and starts with no line feed."""
    return data.startswith(b"\n") or b"\x1a" in data


def _require_count(outline: Proto, label: str) -> None:
    count = len(outline.parts)
    if count <= limits.INSTRUCTIONS:
        count = sum(len(schema.ComputationOutline.FromString(part).instructions) for part in outline.parts)
    if count > limits.INSTRUCTIONS:
        advice = "Write repeated work as a loop, or split the model."
        raise limits.exceeded(f"{label} has {count:,} instructions", limits.INSTRUCTIONS, advice)
