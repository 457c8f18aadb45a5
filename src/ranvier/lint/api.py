"""Use of the NKI API, checked against the signatures of the simulator's `nki` modules."""

import ast
import inspect
from collections.abc import Iterator
from difflib import get_close_matches
from enum import EnumType
from functools import cache
from importlib import import_module
from types import ModuleType

from ranvier.lint.module import Finding, Kernel, Module, argument, error, warning

_MODULES = ("nki.isa", "nki.language", "nki.collectives")
_SLICE = "use slices or `.ap`"
_REMOVED = {
    "nki.language.arange": _SLICE,
    "nki.language.mgrid": _SLICE,
    "nki.language.par_dim": "axis 0 is always the partition axis",
    "nki.isa.tensor_copy_dynamic_src": "use `tensor_copy` with `.ap(..., scalar_offset=)`",
    "nki.isa.tensor_copy_dynamic_dst": "use `tensor_copy` with `.ap(..., scalar_offset=)`",
}
_DEPRECATED = {
    **{f"nki.language.{kind}_range": "`range`" for kind in ("affine", "sequential", "static")},
    **{
        f"nki.isa.{name}_engine": f"`nisa.engine.{name}`"
        for name in ("tensor", "vector", "scalar", "gpsimd", "unknown")
    },
    "nki.language.dynamic_range": "`nl.fori_loop`, as NKI 0.7 needs",
    "nki.isa.constants": "the same name in `nki.isa`",
}
_NOT_ON_HARDWARE = {f"nki.language.{name}" for name in ("divide", "mod", "fmod")}
_NOT_OPERATORS = {
    f"nki.language.{name}" for name in ("floor", "ceil", "trunc", "cos", "tan", "negative", "logical_not")
}
_OPERATOR_PARAMETERS = ("op", "op0", "op1", "reduce_op", "cmp_op", "comp_op0", "comp_op1")
_ENUM_PARAMETERS = {
    **{name: name for name in ("engine", "dge_mode", "oob_mode", "reduce_cmd", "dma_engine")},
    "perf_mode": "matmul_perf_mode",
}


def check_api(module: Module) -> Iterator[Finding]:
    for kernel in module.kernels:
        yield from _check_entry(kernel, module)
        parts = {node.value for node in kernel.nodes if isinstance(node, ast.Attribute)}
        for node in kernel.nodes:
            if isinstance(node, ast.Call):
                yield from _check_call(node, module)
            elif isinstance(node, ast.Name | ast.Attribute) and node not in parts and (name := module.resolve(node)):
                yield from _check_name(node, name)


@cache
def _api() -> dict[str, ModuleType]:
    return {name: import_module(f"ranvier.sim.{name}") for name in _MODULES}


@cache
def _find(name: str) -> tuple[object, str]:
    """What a dotted name refers to, or else advice. Only the members of modules and enums are followed."""
    parts = name.split(".")
    found: object = _api().get(".".join(parts[:2]))
    for part in parts[2:]:
        if not isinstance(found, ModuleType | EnumType):
            return None, ""
        if not hasattr(found, part):
            known = [each for each in dir(found) if not each.startswith("_")]
            close = get_close_matches(part, known, n=1)
            return None, f"did you mean `{close[0]}`?" if close else "see the API reference"
        found = getattr(found, part)
    return found, ""


def _check_name(node: ast.expr, name: str) -> Iterator[Finding]:
    stem = ".".join(name.split(".")[:3])
    if name.startswith("neuronxcc.nki"):
        yield error(node, "old-namespace", "`neuronxcc.nki` cannot be used in a kernel; import from `nki`")
    elif stem in _REMOVED:
        yield error(node, "unknown-name", f"`{stem}` was removed; {_REMOVED[stem]}")
    elif stem in _DEPRECATED:
        yield warning(node, "deprecated", f"`{stem}` is deprecated; use {_DEPRECATED[stem]}")
    elif name in _NOT_ON_HARDWARE:
        yield error(node, "not-on-hardware", f"`{name}` does not compile for a device, which has no division")
    elif advice := _find(name)[1]:
        yield error(node, "unknown-name", f"`{name}` does not exist; {advice}")


def _check_call(call: ast.Call, module: Module) -> Iterator[Finding]:
    name = module.resolve(call.func)
    function = _find(name)[0] if name else None
    if not inspect.isfunction(function):
        return
    signature = _signature(name)
    keywords = {keyword.arg: keyword for keyword in call.keywords if keyword.arg}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        for unknown in [keyword for keyword in keywords if keyword not in signature.parameters]:
            advice = (
                "slice the operands instead" if unknown == "mask" else f"it takes {', '.join(signature.parameters)}"
            )
            yield error(keywords.pop(unknown), "arguments", f"`{name}` has no parameter `{unknown}`; {advice}")

    unpacks = any(isinstance(each, ast.Starred) for each in call.args)
    complete = not unpacks and len(keywords) == len(call.keywords)
    bind = signature.bind if complete else signature.bind_partial
    try:
        bound = bind(*([] if unpacks else call.args), **{key: keyword.value for key, keyword in keywords.items()})
    except TypeError as problem:
        yield error(call, "arguments", f"`{name}`: {problem}")
        return
    for parameter, value in bound.arguments.items():
        yield from _check_argument(name, parameter, value, module)


@cache
def _signature(name: str) -> inspect.Signature:
    function = _find(name)[0]
    assert callable(function)
    return inspect.signature(function)


def _check_argument(function: str, parameter: str, value: ast.expr, module: Module) -> Iterator[Finding]:
    if isinstance(value, ast.Constant) and value.value is not None:
        if parameter in _ENUM_PARAMETERS:
            message = f"`{parameter}` takes a member of `nisa.{_ENUM_PARAMETERS[parameter]}`, not {value.value!r}"
            yield error(value, "literal-enum", message)
        elif parameter == "buffer":
            yield error(value, "literal-enum", f"`buffer` takes a memory such as `nl.sbuf`, not {value.value!r}")
    elif parameter in _OPERATOR_PARAMETERS and module.resolve(value) in _NOT_OPERATORS:
        message = f"`{module.resolve(value)}` is not a hardware operator, so `{function}` cannot apply it"
        yield error(value, "not-on-hardware", message)
    elif function == "nki.isa.tensor_scalar" and module.resolve(value) == "nki.language.power":
        yield error(value, "not-on-hardware", "`tensor_scalar` cannot apply `nl.power`; use `tensor_tensor`")


def _check_entry(kernel: Kernel, module: Module) -> Iterator[Finding]:
    decorator = module.jit_decorator(kernel.function)
    if decorator is None:
        return
    if module.resolve(getattr(decorator, "func", decorator)) != "nki.jit":
        yield error(decorator, "old-namespace", "`neuronxcc.nki.jit` is gone; use `nki.jit`")
    for keyword in decorator.keywords if isinstance(decorator, ast.Call) else ():
        if keyword.arg == "platform_target":
            yield error(keyword, "arguments", "`nki.jit` takes no target; set NEURON_PLATFORM_TARGET_OVERRIDE")
        elif keyword.arg == "mode":
            yield warning(keyword, "deprecated", "`mode` is ignored; the arguments' types choose the framework")

    values: dict[str, list[ast.expr]] = {}
    for node in kernel.nodes:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            values.setdefault(node.targets[0].id, []).append(node.value)
    for statement in kernel.function.body:
        if isinstance(statement, ast.Return) and statement.value:
            for result in getattr(statement.value, "elts", [statement.value]):
                made = values.get(result.id, []) if isinstance(result, ast.Name) else []
                if made and all(_is_private(value, module) for value in made):
                    yield error(result, "output-buffer", "a returned tensor must be made with `buffer=nl.shared_hbm`")


def _is_private(value: ast.expr, module: Module) -> bool:
    if not isinstance(value, ast.Call) or module.resolve(value.func) != "nki.language.ndarray":
        return False
    buffer = argument(value, 2, "buffer")
    private = [f"nki.language.{memory}" for memory in ("sbuf", "psum", "hbm", "private_hbm")]
    return buffer is None or module.resolve(buffer) in private
