"""Instructions that apply a function from the engines' tables, and may reduce its results."""

from typing import Any

from ranvier.sim import rules
from ranvier.sim.dtypes import NUMPY, PACKED
from ranvier.sim.faults import KernelError, here
from ranvier.sim.nki.isa import constants
from ranvier.sim.nki.isa.constants import engine, reduce_cmd
from ranvier.sim.nki.isa.elementwise import FLOAT32_ONLY, running_sum
from ranvier.sim.operators import ACTIVATIONS, Operator, operator_name
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.tracer import NkiInstruction, tracer

_BIAS_TYPES = frozenset(NUMPY) - {"tfloat32"}
_STEPS = frozenset({"multiply", "add", "subtract", "bypass"})
_REDUCTIONS = frozenset({"add", "maximum", "minimum"})
_NOT_SIMULATED = ("prelu", "log1p", "abs_max", "abs_min")
_OF_EXPONENTIAL = frozenset(NUMPY) - PACKED - {"bool", "float8_e4m3fn", "float8_e8m0fnu"}


def activation(
    dst: NkiTensor,
    op: Any,
    data: NkiTensor,
    bias: Any = None,
    scale: Any = 1.0,
    reduce_op: Any = None,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: Any = reduce_cmd.idle,
    name: Any = None,
    *,
    engine: Any = engine.scalar,
) -> NkiInstruction:
    first = rules.elementwise(dst, "data", data)
    function = operator_name(op, ACTIVATIONS)
    scale = rules.column("scale", scale, data, first, FLOAT32_ONLY)
    if bias is not None:
        bias = rules.column("bias", bias, data, first, _BIAS_TYPES)
        if type(bias) is float and function != "copy":
            rules.needs_generation(3, "a constant `bias`")
        if function == "reciprocal":
            rules.needs_generation(3, "a `bias` with nl.reciprocal")
    if engine is not constants.engine.scalar:
        rules.not_simulated("activations on another `engine` than Scalar")
    options = {"op": function, "reduce_cmd": running_sum("scalar", reduce_cmd, reduce_op, reduce_res, data)}
    return tracer().record("activation", "scalar", (dst, reduce_res), (data, bias, scale), options)


def activation_reduce(
    dst: NkiTensor,
    op: Any,
    data: NkiTensor,
    reduce_op: Any,
    reduce_res: NkiTensor,
    bias: Any = None,
    scale: Any = 1.0,
    name: Any = None,
) -> NkiInstruction:
    return activation(dst, op, data, bias, scale, reduce_op, reduce_res, reduce_cmd.reset_reduce)


def activate2(
    dst: NkiTensor,
    op: Any,
    data: NkiTensor,
    imm0: Any,
    imm1: Any,
    op0: Any,
    op1: Any,
    relu_param: Any = 0.0,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_op: Any = None,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: Any = reduce_cmd.idle,
    name: Any = None,
    *,
    engine: Any = engine.scalar,
) -> NkiInstruction:
    """It is recorded as an `activation` that may negate a term, and keep a maximum or minimum."""
    rules.needs_generation(4)
    for each in op, reduce_op:
        if isinstance(each, Operator) and each.meaning in _NOT_SIMULATED:
            rules.not_simulated(repr(each))
    if engine is not constants.engine.scalar:
        rules.not_simulated("activations on another `engine` than Scalar")
    first = rules.elementwise(dst, "data", data)
    steps = operator_name(op0, _STEPS, "op0"), operator_name(op1, _STEPS - {"multiply"}, "op1")
    if steps[1] != "bypass" and steps[0] != "multiply":
        raise KernelError("nki-operator", here(f"`op1` can be nl.{steps[1]} only if `op0` is nl.multiply"))
    if (reverse0 and steps[0] == "bypass") or (reverse1 and steps[1] == "bypass"):
        raise KernelError("nki-operand", here("a step that is bypassed cannot be reversed"))
    if type(imm0) is NkiTensor and type(imm1) is NkiTensor:
        rules.has_dtype("imm1", imm1, (imm0.dtype,))

    scale, bias, negated = 1.0, None, None
    for role, step, operand, reverse in ("imm0", steps[0], imm0, reverse0), ("imm1", steps[1], imm1, reverse1):
        if step == "multiply":
            scale = rules.column(role, operand, data, first)
        elif step != "bypass":
            bias = rules.column(role, operand, data, first)
        if step == "subtract":
            negated = "data" if reverse else "bias"
    options = {
        "op": operator_name(op, ACTIVATIONS),
        "reduce_cmd": running_sum("scalar", reduce_cmd, reduce_op, reduce_res, data, _REDUCTIONS),
        "reduce_op": reduce_op.meaning if reduce_op else "add",
        "negated": negated,
    }
    return tracer().record("activation", "scalar", (dst, reduce_res), (data, bias, scale), options)


def exponential(
    dst: NkiTensor,
    src: NkiTensor,
    max_value: Any = 0.0,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: Any = reduce_cmd.idle,
    reduce_init: Any = 0.0,
    name: Any = None,
) -> NkiInstruction:
    rules.needs_generation(4)
    first = rules.elementwise(dst, "src", src)
    rules.has_dtype("src", src, _OF_EXPONENTIAL - {"tfloat32"})
    rules.has_dtype("dst", dst, _OF_EXPONENTIAL - {"uint32"})
    maximum = rules.column("max_value", max_value, src, first, FLOAT32_ONLY)
    initial = rules.column("reduce_init", reduce_init, src, first, FLOAT32_ONLY)
    command = rules.member(reduce_cmd, constants.reduce_cmd)
    if command == "reset":
        raise KernelError("nki-operand", here("`reduce_cmd.reset` is not supported; use `reset_reduce`"))
    if command != "load_reduce" and (type(initial) is NkiTensor or initial):
        raise KernelError("nki-operand", here("`reduce_init` needs `reduce_cmd.load_reduce`"))
    rules.accumulator("vector", command, reduce_res, src)
    return tracer().record("exponential", "vector", (dst, reduce_res), (src, maximum, initial), {"reduce_cmd": command})
