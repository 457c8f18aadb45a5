"""Instructions that compute each element of `dst` from the same element of their inputs."""

from collections.abc import Sequence
from math import prod
from typing import Any

from ranvier.sim import rules
from ranvier.sim.dtypes import INTEGERS, ITEM_BYTES, PACKED, WORDS
from ranvier.sim.faults import KernelError, here
from ranvier.sim.nki.isa import constants
from ranvier.sim.nki.isa.constants import engine, reduce_cmd
from ranvier.sim.operators import ARITHMETIC, BITWISE, UNARY, operator_name
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.trace import Engine, Register
from ranvier.sim.tracer import NkiInstruction, tracer

FLOAT32_ONLY = ("float32",)
PATTERN_PAIRS_MAX = 4
_BINARY = ARITHMETIC | (BITWISE - {"invert"}) | {"power"}
_FIRST_OF_SCALAR = ARITHMETIC | BITWISE | UNARY
_ON_SCALAR_ENGINE = (("multiply", "add"), ("multiply", None), ("add", None))
_ADD_ONLY = frozenset({"add"})


def tensor_copy(dst: NkiTensor, src: NkiTensor, engine: Any = engine.unknown, name: Any = None) -> NkiInstruction:
    state = tracer()
    rules.elementwise(dst, "src", src)
    allowed: tuple[Engine, ...] = ("vector", "gpsimd") if state.generation < 3 else ("vector", "scalar", "gpsimd")
    chosen = rules.choose_engine(rules.member(engine, constants.engine), allowed)
    if chosen == "gpsimd":
        rules.for_gpsimd(dst=dst, src=src)
    return state.record("tensor_copy", chosen, (dst,), (src,))


def memset(dst: NkiTensor, value: Any, engine: Any = engine.unknown, name: Any = None) -> NkiInstruction:
    rules.tile("dst", dst)
    chosen = rules.choose_engine(rules.member(engine, constants.engine), ("vector", "gpsimd"))
    if chosen == "gpsimd":
        rules.for_gpsimd(dst=dst)
    if dst.dtype in PACKED:
        rules.within(f"`value` for a {dst.dtype} tile", value, 0, 0)
    return tracer().record("memset", chosen, (dst,), (fill_value("value", value, dst),))


def fill_value(role: str, value: Any, dst: NkiTensor) -> float:
    """A constant to be stored in `dst` as it is: an integer tile takes only an integer of its own width."""
    if dst.dtype not in INTEGERS:
        return rules.constant(role, value)
    bits = 8 * ITEM_BYTES[dst.dtype]
    number = rules.integer(f"{role}` for a tile of `{dst.dtype}", value)
    if not -(2 ** (bits - 1)) <= number < 2**bits:
        raise KernelError("nki-operand", here(f"`{role}` is {number}, which does not fit {dst.dtype}"))
    return number


def iota(
    dst: NkiTensor, pattern: Any, offset: Any = 0, channel_multiplier: int = 0, name: Any = None
) -> NkiInstruction:
    rules.tile("dst", dst)
    rules.for_gpsimd(dst=dst)
    return tracer().record("iota", "gpsimd", (dst,), (), affine_options(dst, pattern, offset, channel_multiplier))


def affine_options(dst: NkiTensor, pattern: Sequence[Sequence[int]], offset: Any, multiplier: int) -> dict[str, Any]:
    rules.within("the number of [step, count] pairs", len(pattern), 1, PATTERN_PAIRS_MAX)
    pairs = tuple((rules.integer("step", step), rules.integer("count", count)) for step, count in pattern)
    rules.within("the product of the pattern's counts", prod(count for _, count in pairs), dst.free_size, dst.free_size)
    return {
        "pattern": pairs,
        "offset": offset if isinstance(offset, Register) else rules.integer("offset", offset),
        "channel_multiplier": rules.integer("channel_multiplier", multiplier),
    }


def tensor_tensor(
    dst: NkiTensor, data1: NkiTensor, data2: NkiTensor, op: Any, engine: Any = engine.unknown, name: Any = None
) -> NkiInstruction:
    rules.beside("data2", data2, data1, rules.elementwise(dst, "data1", data1))
    rules.not_both_in_psum("data1", data1, "data2", data2)
    operation = operator_name(op, _BINARY)
    words = dst.dtype in WORDS and data1.dtype in WORDS and data2.dtype in WORDS
    allowed: tuple[Engine, ...]
    if operation in BITWISE:
        check_bitwise(dst, data1=data1, data2=data2)
        allowed = ("vector",)
    elif operation == "power":
        allowed = ("gpsimd",)
    elif words and dst.storage.memory == data1.storage.memory == data2.storage.memory == "sbuf":
        # On v2, GpSimd has no other integer operators, and the vendor's compiler gives those to Vector.
        native = tracer().generation >= 3 or operation in ("add", "subtract", "multiply")
        allowed = ("gpsimd", "vector") if native else ("vector", "gpsimd")
    else:
        allowed = ("vector", "gpsimd") if operation in ("add", "multiply") else ("vector",)
    chosen = rules.choose_engine(rules.member(engine, constants.engine), allowed, operation)
    if chosen == "gpsimd":
        rules.for_gpsimd(dst=dst, data1=data1, data2=data2)
    options = {"op": operation, "native": words and chosen == "gpsimd"}
    return tracer().record("tensor_tensor", chosen, (dst,), (data1, data2), options)


def check_bitwise(dst: NkiTensor, **inputs: Any) -> None:
    rules.has_dtype("dst", dst, INTEGERS)
    for role, value in inputs.items():
        if type(value) is NkiTensor:
            rules.has_dtype(role, value, INTEGERS)
            if value.itemsize != dst.itemsize:
                tracer().undocumented(f"bitwise operators between {value.dtype} and {dst.dtype}")


def tensor_scalar(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Any,
    operand0: Any,
    reverse0: bool = False,
    op1: Any = None,
    operand1: Any = None,
    reverse1: bool = False,
    engine: Any = engine.unknown,
    name: Any = None,
) -> NkiInstruction:
    first = rules.elementwise(dst, "data", data)
    inner = operator_name(op0, _FIRST_OF_SCALAR, "op0")
    bitwise = inner in BITWISE
    outer = None if op1 is None else operator_name(op1, BITWISE if bitwise else ARITHMETIC, "op1")
    operand0 = scalar_operand("operand0", operand0, inner, data, first)
    if outer:
        operand1 = scalar_operand("operand1", operand1, outer, data, first)
    elif operand1 is not None:
        raise KernelError("nki-operand", here("`operand1` is given without `op1`"))
    if bitwise:
        check_bitwise(dst, data=data, operand0=operand0, operand1=operand1)
    allowed: tuple[Engine, ...] = ("gpsimd",) if inner == "rsqrt" else ("vector",)
    if (inner, outer) in _ON_SCALAR_ENGINE:
        allowed = ("vector", "scalar")
    chosen = rules.choose_engine(rules.member(engine, constants.engine), allowed, "this pair of operators")
    if chosen == "gpsimd":
        rules.for_gpsimd(dst=dst, data=data, operand0=operand0, operand1=operand1)
    options = {"op0": inner, "reverse0": reverse0, "op1": outer, "reverse1": reverse1}
    return tracer().record("tensor_scalar", chosen, (dst,), (data, operand0, operand1), options)


def scalar_operand(role: str, value: Any, operation: str, data: NkiTensor, first: int) -> Any:
    if operation in ARITHMETIC:
        return rules.column(role, value, data, first, FLOAT32_ONLY)
    if operation in UNARY or operation == "invert":
        if value is not None and value != 0:
            raise KernelError("nki-operand", here(f"{operation} is unary, so `{role}` must be None or 0"))
        return None
    return rules.column(role, value, data, first) if type(value) is NkiTensor else rules.integer(role, value)


def scalar_tensor_tensor(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Any,
    operand0: Any,
    op1: Any,
    operand1: NkiTensor,
    reverse0: bool = False,
    reverse1: bool = False,
    name: Any = None,
    *,
    reduce_cmd: Any = reduce_cmd.idle,
    reduce_op: Any = None,
    reduce_res: NkiTensor | None = None,
) -> NkiInstruction:
    first = rules.elementwise(dst, "data", data)
    rules.beside("operand1", operand1, data, first)
    rules.not_both_in_psum("data", data, "operand1", operand1)
    inputs = (data, rules.column("operand0", operand0, data, first), operand1)
    options = two_steps(op0, reverse0, op1, reverse1)
    if reduce_cmd is not constants.reduce_cmd.idle or reduce_res is not None:
        options["reduce_cmd"] = running_sum("vector", reduce_cmd, reduce_op, reduce_res, data)
    return tracer().record("scalar_tensor_tensor", "vector", (dst, reduce_res), inputs, options)


def running_sum(
    engine: Engine, reduce_cmd: Any, op: Any, result: NkiTensor | None, data: NkiTensor, ops: frozenset[str] = _ADD_ONLY
) -> str:
    command = rules.member(reduce_cmd, constants.reduce_cmd)
    if command == "load_reduce":
        raise KernelError("nki-operand", here("there is no value for `reduce_cmd.load_reduce` to load"))
    if op is not None or command in ("reduce", "reset_reduce"):
        operator_name(op, ops, "reduce_op")
    if command != "idle" or result is not None:
        rules.accumulator(engine, command, result, data)
    return command


def two_steps(op0: Any, reverse0: bool, op1: Any, reverse1: bool) -> dict[str, Any]:
    return {
        "op0": operator_name(op0, ARITHMETIC, "op0"),
        "reverse0": reverse0,
        "op1": operator_name(op1, ARITHMETIC, "op1"),
        "reverse1": reverse1,
    }


def reciprocal(dst: NkiTensor, data: NkiTensor, name: Any = None) -> NkiInstruction:
    rules.elementwise(dst, "data", data)
    return tracer().record("reciprocal", "vector", (dst,), (data,))
