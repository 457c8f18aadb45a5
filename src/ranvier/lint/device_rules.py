"""The rules reported from devices that can be seen in the text of one function. The simulator checks them all."""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ranvier.lint.module import Finding, Function, Kernel, Module, argument, body_nodes, bound_names, warning
from ranvier.sim.reported.catalogue import explain

_ALLOCATORS = {"ndarray": 1, "zeros": 1, "ones": 1, "full": 2}
"""The position of `dtype` in each. `buffer` and `name` follow it."""
_VIEWS = ("ap", "view", "reshape")
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute")
_ON_V2 = "on inf2 and trn1"

_Breach = tuple[str, str, ast.expr]


class _Allocation(NamedTuple):
    call: ast.Call
    dtype: str
    memory: str
    named: bool


def check_device_rules(module: Module, generations: Collection[int]) -> Iterator[Finding]:
    for kernel in module.kernels:
        text = _Text(kernel, module)
        found = list(text.psum_in_loops())
        for call in text.calls:
            found += text.on_any_chip(call)
            if 2 in generations:
                found += text.on_v2(call)
        yield from (warning(node, rule, explain(rule, what)) for rule, what, node in found)


class _Text:
    def __init__(self, kernel: Kernel, module: Module) -> None:
        self._kernel, self._module = kernel, module
        self.calls = [node for node in kernel.nodes if isinstance(node, ast.Call)]
        self._values: defaultdict[str, list[ast.expr]] = defaultdict(list)
        self._returned: set[str] = set()
        for node in kernel.nodes:
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                self._values[node.targets[0].id].append(node.value)
            elif isinstance(node, ast.Return):
                self._returned |= set(map(_variable, getattr(node.value, "elts", [node.value])))

    def _name(self, node: ast.expr | None) -> str:
        """The last part of a name from NKI, such as `copy` for `nl.copy`."""
        name = self._module.resolve(node) if node else ""
        return name.rpartition(".")[2] if name.startswith("nki.") else ""

    def _allocation(self, node: ast.expr | None) -> _Allocation | None:
        """Where a tensor, or the one that it is a view of, was made, if the text leaves no doubt."""
        values = self._values.get(_variable(node), [])
        if len(values) != 1 or not isinstance(call := values[0], ast.Call) or self._name(call.func) not in _ALLOCATORS:
            return None
        first = _ALLOCATORS[self._name(call.func)]
        dtype, buffer, name = (argument(call, first + at, key) for at, key in enumerate(("dtype", "buffer", "name")))
        return _Allocation(call, self._name(dtype), self._name(buffer) if buffer else "sbuf", name is not None)

    def on_any_chip(self, call: ast.Call) -> Iterator[_Breach]:
        function = self._name(call.func)
        if function == "tensor_copy_predicated" and (src := argument(call, 1, "src")) and _number(src) is not None:
            yield "R10", "`tensor_copy_predicated` has a constant as `src`", src
        elif function == "core_barrier":
            data = argument(call, 0, "data")
            made = self._allocation(data)
            if made and made.memory == "shared_hbm" and not made.named and _variable(data) not in self._returned:
                yield "R2", "each core gets its own copy of this unnamed `shared_hbm` tensor", made.call
        elif function in _COLLECTIVES:
            for buffers in argument(call, 0, "srcs"), argument(call, 1, "dsts"):
                for buffer in getattr(buffers, "elts", ()):
                    yield from self._collective_buffer(buffer)
        elif isinstance(call.func, ast.Attribute) and call.func.attr == "ap":
            yield from self._pattern(call)

    def _collective_buffer(self, buffer: ast.expr) -> Iterator[_Breach]:
        function, name, made = self._kernel.function, _variable(buffer), self._allocation(buffer)
        given = name in {each.arg for each in function.args.args} and name not in self._values
        if self._module.jit_decorator(function) and (given or (made and name in self._returned)):
            yield "R19", f"a collective uses `{name}`, which is the kernel's own input or output", buffer
        elif made and made.memory.endswith("hbm") and not made.named:
            yield "R20", f"`{name}` is a collective's buffer, and has no name", made.call

    def _pattern(self, call: ast.Call) -> Iterator[_Breach]:
        made, offset, index = self._allocation(call), argument(call, 1, "offset"), argument(call, 2, "scalar_offset")
        if index and not isinstance(index, ast.Constant) and _number(offset) and made and "hbm" not in made.memory:
            yield "R7", "a `scalar_offset` on a tile comes with a static offset", call
        if isinstance(index, ast.Subscript) and self._allocation(index):
            yield "R8", "a `scalar_offset` is a slice", index
        match argument(call, 0, "pattern"):
            case ast.List(elts=[ast.List(elts=[stride, _]), *_]) if (_number(stride) or 0) < 0:
                yield "R29", "a pattern has a negative stride on its first axis", stride

    def on_v2(self, call: ast.Call) -> Iterator[_Breach]:
        function = self._name(call.func)
        if function in ("activation", "activation_reduce") and self._name(argument(call, 1, "op")) == "copy":
            bias = argument(call, 3 if function == "activation" else 5, "bias")
            if bias and self._allocation(bias):
                yield "R1", f"nl.copy has a tile as its `bias`, {_ON_V2}", bias
        elif function == "tensor_scalar":
            data, operators = (
                self._allocation(argument(call, 1, "data")),
                (argument(call, 2, "op0"), argument(call, 5, "op1")),
            )
            if data and data.dtype == "int32" and "multiply" in map(self._name, operators):
                yield "R11", f"`tensor_scalar` multiplies int32 data, {_ON_V2}", call
        elif function == "tensor_tensor" and self._name(argument(call, 4, "engine")) == "gpsimd":
            data, op = self._allocation(argument(call, 1, "data1")), self._name(argument(call, 3, "op"))
            floats = data is not None and "float" in data.dtype
            if op not in ("", "power") and (floats or op not in ("add", "subtract", "multiply")):
                yield "R18", f"nl.{op} of this type runs on GpSimd, {_ON_V2}", call
        elif function == "nc_transpose":
            dst = self._allocation(argument(call, 0, "dst"))
            if dst and dst.memory == "psum" and dst.dtype not in ("", "float32"):
                yield "R30", f"the Tensor engine transposes into {dst.dtype}, {_ON_V2}", call

    def psum_in_loops(self) -> Iterator[_Breach]:
        """Only the bodies of device loops may be nested functions."""
        for body in (node for node in self._kernel.nodes if isinstance(node, Function)):
            for call in body_nodes(body):
                if isinstance(call, ast.Call) and self._name(call.func) in ("nc_matmul", "nc_transpose"):
                    dst = argument(call, 0, "dst")
                    made = self._allocation(dst)
                    if made and made.memory == "psum" and _variable(dst) not in bound_names(body):
                        yield "R3", f"a device loop writes `{_variable(dst)}`, which is PSUM from outside it", call


def _variable(node: ast.expr | None) -> str:
    match node:
        case ast.Name(id=name):
            return name
        case ast.Subscript(value=inner):
            return _variable(inner)
        case ast.Call(func=ast.Attribute(value=inner, attr=method)) if method in _VIEWS:
            return _variable(inner)
    return ""


def _number(node: ast.expr | None) -> float | None:
    match node:
        case ast.Constant(value=int(value) | float(value)):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(value) | float(value))):
            return -value
    return None
