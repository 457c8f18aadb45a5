"""`manifest.json`: a compiled program as the plain data that the runner reads, and back."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any, assert_never

from ranvier import __version__
from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.errors import InputError
from ranvier.options import Options
from ranvier.runtime.boundary import Json
from ranvier.runtime.program import (
    Call,
    Encoding,
    If,
    KernelCall,
    Launch,
    Port,
    Program,
    Release,
    Rename,
    Repeat,
    Step,
    While,
)

if TYPE_CHECKING:
    from ranvier.compiler import Compiled
    from ranvier.graph.ir import Check, Model

FORMAT = 2
"""Rises whenever an older Ranvier could misread a package."""


def describe(model: "Model", compiled: "Compiled", originals: Mapping[str, tuple[Sequence[int], str]]) -> Json:
    """`originals` gives the shape and type of each of the model's weights that is packed."""
    program = compiled.program
    inputs = [write_port(*pair) for pair in zip(compiled.inputs, program.inputs, strict=True)]
    outputs = [write_port(*pair) for pair in zip(compiled.outputs, program.outputs, strict=True)]
    for port, name in zip(outputs, model.output_names, strict=False):
        port["name"] = name
    for port in (*(inputs[index] for index in model.complex_inputs), *(outputs[x] for x in model.complex_outputs)):
        port["complex"] = True
    for index in model.state:
        inputs[index]["state"] = inputs[index]["name"]
    for output, index in model.aliases.items():
        if index in model.state:
            outputs[output]["state"] = inputs[index]["name"]
    if model.seed is not None:
        inputs[model.seed]["role"] = "seed"
    if model.checks:
        outputs[-1]["role"] = "status"
    if model.lengths:
        outputs[-2 if model.checks else -1]["role"] = "lengths"
    for output, axis in model.lengths:
        outputs[output].setdefault("padded", []).append(axis)
    sources: dict[Source, int] = {}
    steps = _write_steps(program.steps, sources)
    checks = [_write_check(check, sources) for check in model.checks]
    limits = [
        _write_check(limit.check, sources)
        | {"input": limit.parameter, "low": limit.low, "high": limit.high, "ignored": limit.ignored}
        | {"offset": limit.offset, "shape": list(limit.shape), "strides": list(limit.strides)}
        for limit in model.limits
    ]
    files = {file: index for index, file in enumerate(dict.fromkeys(source.file for source in sources))}
    options = asdict(compiled.options) | {"keep_fp32": list(compiled.options.keep_fp32)}
    weights = zip(program.weights, compiled.preparation.outputs, strict=True)
    return {
        "format": FORMAT,
        "compiler": f"ranvier {__version__}",
        "name": model.name,
        "target": options.pop("target"),
        "lnc": options.pop("lnc"),
        "options": options,
        "macs": model.macs,
        "kernels": program.kernels,
        "hbm_peak_bytes": program.hbm_peak_bytes,
        "inputs": inputs,
        "outputs": outputs,
        "weights": [{"tensor": name, "size": node.size, "dtype": node.dtype.value} for name, node in weights],
        "model_weights": [
            {"name": name, "shape": list(shape), "dtype": dtype} for name, (shape, dtype) in originals.items()
        ],
        "launches": [_write_launch(launch) for launch in program.launches],
        "steps": steps,
        "limits": limits,
        "checks": checks,
        "files": list(files),
        "sources": [[source.name, source.module, files[source.file], source.line] for source in sources],
        "simulator_only": False,
    }


def _write_check(check: "Check", sources: dict[Source, int]) -> Json:
    return {"kind": check.kind, "message": check.message, "source": sources.setdefault(check.source, len(sources))}


def without_folders(manifest: Json) -> Json:
    """A file that is shipped names the model's source files, but not where they were."""
    return manifest | {"files": [PureWindowsPath(file).name for file in manifest["files"]]}


def dumps(manifest: Json) -> bytes:
    """One line for each key, or for each item of a list, so that the file is both small and fit for `diff`."""

    def entry(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join("  " + json.dumps(item, separators=(",", ":")) for item in value) + "\n ]"
        return json.dumps(value)

    return ("{\n" + ",\n".join(f' "{key}": {entry(value)}' for key, value in manifest.items()) + "\n}\n").encode()


def loads(data: bytes, origin: str) -> Json:
    manifest: Json = json.loads(data)
    if manifest["format"] > FORMAT:
        raise InputError(
            "newer-package",
            f"{origin} is in package format {manifest['format']}, which is newer than the format {FORMAT} that this "
            "Ranvier reads. Upgrade Ranvier, or compile the model again.",
        )
    return _from_format_1(manifest) if manifest["format"] == 1 else manifest


def _from_format_1(manifest: Json) -> Json:
    """Its kernels hold forms that the simulator runs, and real chips get wrong."""
    kept = {key: value for key, value in manifest.items() if key != "metadata"}
    return kept | {"limits": [], "checks": [], "simulator_only": True}


def read_options(manifest: Json) -> Options:
    options = manifest["options"] | {"keep_fp32": tuple(manifest["options"]["keep_fp32"])}
    return Options(target=manifest["target"], lnc=manifest["lnc"], **options)


def read_port(port: Json) -> Port:
    shape, encoding = tuple(port["shape"]), Encoding(port["encoding"])
    return Port(port["name"], shape, DType(port["dtype"]), encoding, port.get("complex", False))


def read_program(manifest: Json) -> Program:
    files = manifest["files"]
    sources = [Source(name, module, files[file], line) for name, module, file, line in manifest["sources"]]
    return Program(
        steps=_read_steps(manifest["steps"], sources),
        launches=tuple(_read_launch(launch) for launch in manifest["launches"]),
        inputs=tuple(port["tensor"] for port in manifest["inputs"]),
        outputs=tuple(port["tensor"] for port in manifest["outputs"]),
        weights=tuple(weight["tensor"] for weight in manifest["weights"]),
        kernels=manifest["kernels"],
        hbm_peak_bytes=manifest["hbm_peak_bytes"],
    )


def write_port(port: Port, tensor: str | None = None) -> Json:
    shape, dtype = list(port.shape), port.dtype.value
    written = {"name": port.name, "shape": shape, "dtype": dtype, "encoding": port.encoding.value, "tensor": tensor}
    return written | ({"complex": True} if port.is_complex else {})


def _write_launch(launch: Launch) -> Json:
    parameters = [[size, dtype.value] for size, dtype in launch.parameters]
    return {"name": launch.name, "instructions": launch.instructions, "parameters": parameters}


def _read_launch(launch: Json) -> Launch:
    parameters = tuple((size, DType(dtype)) for size, dtype in launch["parameters"])
    return Launch(launch["name"], parameters, launch["instructions"])


def _write_steps(steps: Sequence[Step], sources: dict[Source, int]) -> list[Json]:
    """Numbers each new source in `sources` as it goes."""

    def numbered(kernel: KernelCall) -> list[Any]:
        return [kernel.function, [sources.setdefault(source, len(sources)) for source in kernel.sources]]

    def write(step: Step) -> Json:
        match step:
            case Call(launch, arguments, results, kernels):
                tensors = {"arguments": list(arguments), "results": list(results)}
                return {"call": launch, **tensors, "kernels": [numbered(kernel) for kernel in kernels]}
            case Rename(targets, names):
                return {"rename": list(names), "to": list(targets)}
            case Release(names):
                return {"release": list(names)}
            case Repeat(count, body):
                return {"repeat": count, "body": block(body)}
            case While(condition, predicate, body):
                return {"while": predicate, "condition": block(condition), "body": block(body)}
            case If(predicate, then, otherwise):
                return {"if": predicate, "then": block(then), "otherwise": block(otherwise)}
        assert_never(step)

    def block(steps: Sequence[Step]) -> list[Json]:
        return [write(step) for step in steps]

    return block(steps)


def _read_steps(steps: Sequence[Json], sources: Sequence[Source]) -> tuple[Step, ...]:
    def read(step: Json) -> Step:
        if "call" in step:
            kernels = [KernelCall(name, tuple(sources[i] for i in numbers)) for name, numbers in step["kernels"]]
            return Call(step["call"], tuple(step["arguments"]), tuple(step["results"]), tuple(kernels))
        if "rename" in step:
            return Rename(tuple(step["to"]), tuple(step["rename"]))
        if "release" in step:
            return Release(tuple(step["release"]))
        if "repeat" in step:
            return Repeat(step["repeat"], block(step["body"]))
        if "if" in step:
            return If(step["if"], block(step["then"]), block(step["otherwise"]))
        return While(block(step["condition"]), step["while"], block(step["body"]))

    def block(steps: Sequence[Json]) -> tuple[Step, ...]:
        return tuple(read(step) for step in steps)

    return block(steps)
