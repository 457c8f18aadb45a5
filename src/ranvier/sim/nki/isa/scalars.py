"""NKI 0.7's integers that are computed on the device. Only those of 32 bits are simulated."""

from typing import Any

from ranvier.sim import rules
from ranvier.sim.faults import KernelError, here
from ranvier.sim.nki.isa.control import VirtualRegister, register_load, register_store
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.tracer import NkiInstruction, tracer


class NkiScalar(VirtualRegister):
    dtype = "int32"

    def __repr__(self) -> str:
        return "a scalar"

    def __bool__(self) -> bool:
        return self._refuse()

    def __add__(self, other: Any) -> Any:
        return _compute("add", self, other)

    def __sub__(self, other: Any) -> Any:
        return _compute("subtract", self, other)

    def __rsub__(self, other: Any) -> Any:
        return _compute("subtract", other, self)

    def __mul__(self, other: Any) -> Any:
        return _compute("multiply", self, other)

    def __neg__(self) -> Any:
        return _compute("subtract", 0, self)

    __radd__, __rmul__ = __add__, __mul__


def _compute(op: str, *operands: Any) -> NkiScalar:
    result = NkiScalar()
    inputs = tuple(each if isinstance(each, NkiScalar) else rules.integer("operand", each) for each in operands)
    tracer().record("scalar_alu", "sync", (result,), inputs, {"op": op})
    return result


def scalar_load(src: NkiTensor) -> NkiScalar:
    rules.tensor("src", src)
    rules.has_dtype("src", src, ("int32",))
    result = NkiScalar()
    register_load(result, src)
    return result


def scalar_store(dst: NkiTensor, value: NkiScalar) -> NkiInstruction:
    if not isinstance(value, NkiScalar):
        raise KernelError("nki-operand", here(f"`value` must be an NkiScalar, but it is {value!r}; use `memset`"))
    rules.tensor("dst", dst)
    rules.has_dtype("dst", dst, ("int32",))
    return register_store(dst, value)
