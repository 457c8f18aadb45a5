"""The TorchScript form of a traced module: one tensor that holds its archive, and a call to one op."""

import keyword
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._recursive import create_script_module
from torch.utils.weak import WeakTensorKeyDictionary

from ranvier.torch.calling.outputs import Layout
from ranvier.torch.runtime import Runtime

ARCHIVE = "ranvier_archive"

_runtimes: Any = WeakTensorKeyDictionary()


def runtime_in(archive: Tensor) -> Runtime:
    """An archive is unpacked once, and its runtime lives as long as it does."""
    if archive not in _runtimes:
        _runtimes[archive] = Runtime.from_archive(archive)
    runtime: Runtime = _runtimes[archive]
    return runtime


def _run(archive: Tensor, values: Sequence[Any]) -> list[Tensor]:
    runtime = runtime_in(archive)
    given = {name: value for name, value in zip(runtime.arguments.names, values, strict=True) if value is not None}
    return runtime.run(given)


_library: Any = torch.library.Library("ranvier", "DEF")
# TorchScript must take the op to have side effects, or it would merge and drop calls that change state.
_library.define("run(Tensor archive, Any[] arguments) -> Tensor[]", alias_analysis="CONSERVATIVE")
_library.impl("run", _run, "CompositeImplicitAutograd")


def _expression(layout: Layout, holder: nn.Module) -> str:
    """The user's keys and values become attributes of `holder`, so that none of them is read as code."""

    def attribute(value: Any) -> str:
        name = f"constant_{len(vars(holder))}"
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
    reserved = ("self", "torch", "ranvier_inputs", "ranvier_outputs", "Any", "Dict", "List", "Tensor", "int", "str")
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name not in reserved


def script_module(runtime: Runtime) -> Any:
    """Its archive stays empty until it is saved, so that the weights are not held twice."""
    holder = nn.Module()
    setattr(holder, ARCHIVE, torch.empty(0, dtype=torch.uint8))
    result = _expression(runtime.layout, holder)
    names = [name if _is_usable(name) else f"ranvier_{index}" for index, name in enumerate(runtime.arguments.names)]
    module = create_script_module(holder, lambda _: [], share_types=False)
    module.define(
        f"def forward(self{''.join(f', {name}: Any = None' for name in names)}):\n"
        f"    ranvier_inputs = torch.jit.annotate(List[Any], [{', '.join(names)}])\n"
        f"    ranvier_outputs = torch.ops.ranvier.run(self.{ARCHIVE}, ranvier_inputs)\n"
        f"    return {result}\n"
    )
    _runtimes[getattr(module, ARCHIVE)] = runtime
    return module
