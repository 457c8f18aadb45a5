"""The TorchScript form of a traced module.

Its methods each call one op. An empty tensor stands for its runtime, which TorchScript asks for a package whenever it
saves or copies the module, so the state is always saved as it stands.
"""

import io
import keyword
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

import torch
from torch import Tensor, nn
from torch.jit._recursive import create_script_module
from torch.jit._script import RecursiveScriptModule

from ranvier.errors import InputError
from ranvier.runtime import archive
from ranvier.torch import held, placing, stored
from ranvier.torch.calling.outputs import Layout
from ranvier.torch.live import Source
from ranvier.torch.runtime import Runtime

ARCHIVE = "ranvier_archive"

_OWN_NAMES = {"forward", "training", "package", "packages", "config", "dtype", "device", held.PACKED}
_RESERVED = ("self", "torch", "Any", "Dict", "List", "Tuple", "Tensor", "int", "str", "bool", "float")


@dataclass(frozen=True)
class Opened:
    runtime: Runtime
    sources: Sequence[Source]
    """Of the module's parameters and buffers."""

    def call(self, method: str, tensors: Sequence[Tensor], given: Mapping[str, Any]) -> list[Tensor]:
        assigned = held.adopt(self.sources, tensors)
        outputs = self.runtime.methods[method].run(given)
        for source, tensor in assigned:
            tensor.detach().copy_(source.read())
        return outputs


_OPENED = "_ranvier_opened"
"""An attribute of the handle. PyTorch 2.9 keeps those while only C++ holds a tensor, and loses weak references."""
_placeholder_bytes: ContextVar[int | None] = ContextVar("placeholder", default=None)


def _register(handle: Tensor, runtime: Runtime) -> Opened:
    result = vars(handle)[_OPENED] = Opened(runtime, held.sources_of(runtime))
    return result


def opened(handle: Tensor) -> Opened:
    """A module of format 1 holds its whole archive instead, which is unpacked once."""
    if _OPENED in vars(handle):
        return cast(Opened, vars(handle)[_OPENED])
    if handle.numel() == 0:
        problem = "this module was saved without its package, as it is after torch.jit.freeze"
        raise InputError("damaged-package", f"{problem}. Save it as it is, with torch.jit.save or its .save method.")
    return _register(handle, _read(handle))


def _read(data: Tensor) -> Runtime:
    runtime = stored.read(data.detach().numpy(), "the module")
    placing.place_as_asked(runtime)
    return runtime


def _call(handle: Tensor, tensors: Sequence[Tensor], method: str, values: Sequence[Any]) -> list[Tensor]:
    module = opened(handle)
    return module.call(method, tensors, _given(module.runtime.methods[method], values))


def _given(runtime: Runtime, values: Sequence[Any]) -> dict[str, Any]:
    return {name: value for name, value in zip(runtime.arguments.names, values, strict=True) if value is not None}


def _store(handle: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    if (size := _placeholder_bytes.get()) is not None:
        return torch.empty(size, dtype=torch.uint8, device="meta")
    module = opened(handle)
    held.adopt(module.sources, tensors)
    return stored.to_archive(module.runtime)


def _restore(data: Tensor) -> list[Tensor]:
    handle = torch.empty(0, dtype=torch.uint8)
    return [handle, *(source.tensor() for source in _register(handle, _read(data)).sources)]


def _run_format_1(data: Tensor, values: Sequence[Any]) -> list[Tensor]:
    runtime = opened(data).runtime
    try:
        return runtime.run(_given(runtime, values))
    finally:
        if runtime.is_stateful:
            refresh(data)


def refresh(handle: Tensor) -> None:
    """A module of format 1 is not told when it is saved, so its archive must follow every change."""
    if handle.numel():
        handle.data = stored.to_archive(opened(handle).runtime)


_library: Any = torch.library.Library("ranvier", "DEF")
_OPS: dict[str, Callable[..., Any]] = {
    "call(Tensor handle, Tensor[] held, str method, Any[] arguments) -> Tensor[]": _call,
    "store(Tensor handle, Tensor[] held) -> Tensor": _store,
    "restore(Tensor archive) -> Tensor[]": _restore,
    "run(Tensor archive, Any[] arguments) -> Tensor[]": _run_format_1,
}
for _schema, _function in _OPS.items():
    # TorchScript must take the ops to have side effects, or it would merge and drop calls that change state.
    _library.impl(_library.define(_schema, alias_analysis="CONSERVATIVE"), _function, "CompositeImplicitAutograd")


def _expression(layout: Layout, holder: nn.Module) -> str:
    """The user's keys and values become attributes of `holder`, so that none of them is read as code."""

    def attribute(value: Any) -> str:
        name = f"ranvier_constant_{len(vars(holder))}"
        setattr(holder, name, value)
        return f"self.{name}"

    if layout["kind"] == "tensor":
        return f"ranvier_outputs[{layout['index']}]"
    if layout["kind"] == "value":
        return "None" if layout["value"] is None else attribute(layout["value"])
    items = [_expression(item, holder) for item in layout["items"]]
    if layout["kind"] == "tuple":
        return f"({''.join(f'{item}, ' for item in items)})"
    element = "Tensor" if all(item["kind"] == "tensor" for item in layout["items"]) else "Any"
    if layout["kind"] == "list":
        return f"torch.jit.annotate(List[{element}], [{', '.join(items)}])"
    key_type = int if layout["keys"] and all(type(key) is int for key in layout["keys"]) else str
    pairs = (f"{attribute(key_type(key))}: {item}" for key, item in zip(layout["keys"], items, strict=True))
    return f"torch.jit.annotate(Dict[{key_type.__name__}, {element}], {{{', '.join(pairs)}}})"


def _is_usable(name: str) -> bool:
    is_name = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return is_name and name not in _RESERVED and not name.startswith("ranvier_")


def is_free(name: str) -> bool:
    """Whether a traced module can have an attribute of this name."""
    is_private = name.startswith("_")
    return _is_usable(name) and not is_private and name not in _OWN_NAMES and not hasattr(RecursiveScriptModule, name)


def attribute_names(module: Opened) -> list[str]:
    """For each source, its own name as far as TorchScript allows."""
    names: list[str] = []
    for index, source in enumerate(module.sources):
        name = re.sub(r"\W+", "_", source.name, flags=re.ASCII).strip("_")
        is_taken = name in names or name in module.runtime.methods or not is_free(name)
        names.append(held.PACKED if source.opaque else f"ranvier_state_{index}" if is_taken else name)
    return names


def script_module(runtime: Runtime) -> Any:
    holder, handle = nn.Module(), torch.empty(0, dtype=torch.uint8)
    setattr(holder, ARCHIVE, handle)
    inside = _register(handle, runtime)
    names = attribute_names(inside)
    aliased = {name for plan in runtime.all_plans for name, _ in plan.aliased.values()}
    for name, source in zip(names, inside.sources, strict=True):
        kind: Any = holder._parameters if source.opaque or source.name in aliased else holder._buffers
        kind[name] = source.tensor()
    tensors = f"torch.jit.annotate(List[Tensor], [{', '.join(f'self.{name}' for name in names)}])"
    lines = []
    for name, method in {"forward": runtime, **runtime.methods}.items():
        parameters = [x if _is_usable(x) else f"ranvier_{index}" for index, x in enumerate(method.arguments.names)]
        lines += [
            f"def {name}(self{''.join(f', {parameter}: Any = None' for parameter in parameters)}):",
            f"    ranvier_inputs = torch.jit.annotate(List[Any], [{', '.join(parameters)}])",
            f"    ranvier_outputs = torch.ops.ranvier.call(self.{ARCHIVE}, {tensors}, '{method.name}', ranvier_inputs)",
            f"    return {_expression(method.layout, holder)}",
        ]
    others = {name: x for name, x in vars(holder).items() if name == "training" or name.startswith("ranvier_constant")}
    lines += [
        "def __getstate__(self):",
        f"    return torch.ops.ranvier.store(self.{ARCHIVE}, {tensors}), {', '.join(f'self.{x}' for x in others)}",
        f"def __setstate__(self, saved: Tuple[Tensor, {', '.join(map(_script_type, others.values()))}]) -> None:",
        "    tensors = torch.ops.ranvier.restore(saved[0])",
        *(f"    self.{name} = tensors[{index}]" for index, name in enumerate([ARCHIVE, *names])),
        *(f"    self.{name} = saved[{index}]" for index, name in enumerate(others, 1)),
    ]
    module = create_script_module(holder, lambda _: [], share_types=False)
    module.define("\n".join(lines) + "\n")
    return module


def _script_type(value: object) -> str:
    return next(kind.__name__ for kind in (bool, int, float, str) if isinstance(value, kind))


def write(module: Any, stream: BinaryIO, options: Mapping[str, Any]) -> None:
    """Writes the file that `torch.jit.save` would, which would hold the package in memory and abort on a full disk.

    The package goes straight to its record. PyTorch then writes the rest, around a tensor of that size with no data.
    """
    with zipfile.ZipFile(stream, "w") as file:
        with archive.adding(file, "archive/data/0", aligned=True) as record:
            stored.write(opened(getattr(module, ARCHIVE)).runtime, cast(BinaryIO, record))
        token = _placeholder_bytes.set(file.getinfo("archive/data/0").file_size)
        try:
            rest = zipfile.ZipFile(io.BytesIO(module._c.save_to_buffer(**options)))
        finally:
            _placeholder_bytes.reset(token)
        for name in rest.namelist():
            content = rest.read(name)
            if name == "archive/data.pkl":
                content = content.replace(_pickled("meta"), _pickled("cpu"), 1)
            if name != "archive/data/0" and not name.endswith(".debug_pkl"):
                file.writestr(zipfile.ZipInfo(name), content)


def _pickled(text: str) -> bytes:
    return b"X" + len(text).to_bytes(4, "little") + text.encode()
