"""The file that a compiler bug leaves behind: the model's graph without its weights, which `ranvier compile` reads."""

import json
import secrets
import shlex
import tempfile
from pathlib import Path, PurePath

import numpy as np

from ranvier import __version__
from ranvier.base import files
from ranvier.errors import InputError
from ranvier.graph import build, ops, serialize
from ranvier.graph.ir import Graph, Model, Node, rewrite
from ranvier.options import Options

SUFFIX = ".repro.json"


def leave(model: Model, options: Options) -> str:
    """Writes the file, and returns the words that tell the user of it."""
    graph = serialize.to_data(_without_values(model.graph))
    graph["sources"] = [[name, module, PurePath(file).name, line] for name, module, file, line in graph["sources"]]
    data = {
        "compiler": __version__,
        "name": model.name,
        "aliases": list(model.aliases.items()),
        "state": sorted(model.state),
        "graph": graph,
    }
    try:
        with files.writing("a temporary file"):
            path = Path(tempfile.gettempdir(), f"ranvier-{secrets.token_hex(6)}{SUFFIX}")
        with files.replacing(path, private=True) as stream:
            stream.write(json.dumps(data, separators=(",", ":")).encode())
    except InputError as error:
        return f"This is a bug in Ranvier. Please report it. No reproducer could be written: {error.message}"
    command = shlex.join(["ranvier", "compile", str(path), *_flags(options)])
    return (
        f"This is a bug in Ranvier. Please report it with this file, which holds no weights. To replay:\n    {command}"
    )


def _without_values(graph: Graph) -> Graph:
    """Frameworks embed weights as constants, of any type and size. Only one that is a single number keeps its value."""
    names: dict[ops.Op, str] = {}

    def hide(node: Node) -> Node | None:
        if not isinstance(node.op, ops.Constant) or node.size <= 1 or build.splat_value(node) is not None:
            return None
        name = names.setdefault(node.op, f"constant {len(names)}")
        return build.weight(f"{name} {node.type}", node.shape, node.dtype)

    return rewrite(graph, hide)


def _flags(options: Options) -> list[str]:
    flags = {
        "--target": options.target,
        "--lnc": options.lnc,
        "--auto-cast": options.auto_cast,
        "--auto-cast-type": options.auto_cast_type,
        "--keep-fp32": ",".join(options.keep_fp32),
        "--native-int64": "enabled" if options.native_int64 else "",
        "--optlevel": options.optlevel,
        "--max-instructions": options.max_instructions,
    }
    words = [f"{flag}={value}" for flag, value in flags.items() if value]
    return [*words, "--narrow-float64"] if options.narrow_float64 else words


def read(path: files.StrPath) -> Model:
    """The model, with zeros for its weights."""
    try:
        data = json.loads(files.read(path))
        graph = serialize.from_data(data["graph"])
        weights = {}

        def note(node: Node) -> None:
            if isinstance(node.op, ops.Weight):
                weights[node.op.name] = np.broadcast_to(np.zeros((), node.dtype.numpy), node.shape)

        rewrite(graph, note)
        return Model(graph, data["name"], weights, dict(data["aliases"]), frozenset(data["state"]))
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError("damaged-graph", f"{path} is not a whole reproducer ({error}). Copy it again.") from None
