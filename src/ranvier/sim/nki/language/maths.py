"""The mathematical functions of `nki.language`, written in `nki.isa`."""

import math
from typing import Any

from ranvier.sim import rules
from ranvier.sim.faults import KernelError, here
from ranvier.sim.nki import isa
from ranvier.sim.nki import operators as op
from ranvier.sim.nki.isa.reductions import first_reduced_axis
from ranvier.sim.nki.language.allocation import ndarray, psum, sbuf
from ranvier.sim.nki.language.creation import broadcast_to, converted, full
from ranvier.sim.operators import ARITHMETIC, Operator
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.tracer import tracer

_TURN_IN_PARTS = (6.28125, math.tau - 6.28125)
"""The first has so few bits that its multiples are exact."""
_WHOLE_FROM = 2.0**23
"""Every float32 of this size or more is a whole number."""


def unary(operator: Operator, x: NkiTensor, dtype: Any) -> NkiTensor:
    rules.tensor("x", x)
    dtype = dtype or x.dtype
    match operator.meaning:
        case "copy":
            return converted(x, dtype)
        case "negative":
            return binary(op.multiply, x, -1.0, dtype)
        case "logical_not":
            return binary(op.logical_xor, x, 1.0, dtype)
        case "invert":
            return binary(op.bitwise_xor, x, -1, dtype)
        case "sin" | "cos":
            return _sine(x, 0.25 if operator is op.cos else 0.0, dtype)
        case "tan":
            secant = unary(op.reciprocal, unary(op.cos, x, "float32"), None)
            return binary(op.multiply, unary(op.sin, x, "float32"), secant, dtype)
        case "floor":
            return _round_towards(op.subtract, op.greater, x, dtype)
        case "ceil":
            return _round_towards(op.add, op.less, x, dtype)
        case "trunc":
            magnitude = unary(op.floor, unary(op.abs, x, "float32"), None)
            return binary(op.multiply, magnitude, unary(op.sign, x, "float32"), dtype)
    result = ndarray(x.shape, dtype)
    if operator is op.reciprocal:
        isa.reciprocal(result, x)
    elif operator is op.rsqrt:
        isa.tensor_scalar(result, x, op.rsqrt, None)
    else:
        isa.activation(result, operator, x)
    return result


def _sine(x: NkiTensor, lead: float, dtype: Any) -> NkiTensor:
    """The sine of `x` plus `lead` turns. Unlike the activation, it takes any angle."""
    turns = binary(op.add, binary(op.multiply, x, 1 / math.tau, "float32"), lead, None)
    whole = binary(op.subtract, converted(converted(turns, "int32"), "float32"), lead, None)
    angle = converted(x, "float32")
    for part in _TURN_IN_PARTS:
        isa.scalar_tensor_tensor(angle, whole, op.multiply, -part, op.add, angle)
    isa.tensor_scalar(angle, angle, op.maximum, -math.pi, op1=op.minimum, operand1=math.pi)
    result = ndarray(x.shape, dtype)
    isa.activation(result, op.sin, angle)
    return result


def _round_towards(step: Operator, overshot: Operator, x: NkiTensor, dtype: Any) -> NkiTensor:
    value = converted(x, "float32")
    nearest = converted(converted(value, "int32"), "float32")
    rounded = binary(step, nearest, binary(overshot, nearest, value, None), None)
    return where(binary(op.less, unary(op.abs, value, None), _WHOLE_FROM, None), rounded, value, dtype)


def checked_binary(operator: Operator, x: Any, y: Any, dtype: Any) -> NkiTensor:
    """The reference describes two forms that the release notes list as not working."""
    shapes = {each.shape for each in (x, y) if isinstance(each, NkiTensor)}
    if len(shapes) > 1:
        tracer().undocumented(f"whether {operator} broadcasts; its release notes say that it does not")
    if operator is op.power and not isinstance(y, NkiTensor):
        tracer().undocumented("whether nl.power takes a constant exponent; its release notes say that it does not")
    return binary(operator, x, y, dtype)


def binary(operator: Operator, x: Any, y: Any, dtype: Any) -> NkiTensor:
    tiles = [each for each in (x, y) if isinstance(each, NkiTensor)]
    if not tiles or len({tile.ndim for tile in tiles}) > 1:
        raise KernelError("nki-operand", here(f"{operator} needs a tile, or two of one rank, not {x!r} and {y!r}"))
    shape = tuple(map(max, zip(*(tile.shape for tile in tiles), strict=True)))
    result = ndarray(shape, dtype or max(tiles, key=lambda tile: ("float" in tile.dtype, tile.itemsize)).dtype)
    if len(tiles) == 1 and operator is not op.power:
        reverse = tiles[0] is not x
        isa.tensor_scalar(result, tiles[0], operator, x if reverse else y, reverse0=reverse)
        return result
    x, y = (broadcast_to(e, shape) if isinstance(e, NkiTensor) else full(shape, e, "float32") for e in (x, y))
    if operator.meaning not in ARITHMETIC or x.buffer is y.buffer is psum:
        x, y = (converted(each) if each.buffer is psum else each for each in (x, y))
    isa.tensor_tensor(result, x, y, operator)
    return result


def reduce(operator: Operator, x: NkiTensor, axis: Any, dtype: Any, keepdims: bool) -> NkiTensor:
    rules.tensor("x", x)
    kept = x.shape[: first_reduced_axis(x, axis)]
    result = ndarray(kept + (1,) * ((x.ndim if keepdims else 2) - len(kept)), dtype or x.dtype)
    isa.tensor_reduce(result, operator, x, axis)
    return result


def mean(x: NkiTensor, axis: Any, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
    total = reduce(op.add, x, axis, "float32", keepdims)
    return binary(op.multiply, total, total.size / x.size, dtype or x.dtype)


def var(x: NkiTensor, axis: Any, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
    centred = binary(op.subtract, x, mean(x, axis, "float32", keepdims=True), "float32")
    return mean(unary(op.square, centred, None), axis, dtype or x.dtype, keepdims=True)


def all(x: NkiTensor, axis: Any, dtype: Any = None) -> NkiTensor:
    return reduce(op.logical_and, x, axis, dtype, keepdims=False)


def softmax(x: NkiTensor, axis: Any = -1, dtype: Any = None) -> NkiTensor:
    shifted = binary(op.subtract, x, reduce(op.maximum, x, axis, "float32", keepdims=True), "float32")
    weights = unary(op.exp, shifted, None)
    scale = unary(op.reciprocal, reduce(op.add, weights, axis, None, keepdims=True), None)
    return binary(op.multiply, weights, scale, dtype or x.dtype)


def rms_norm(
    x: NkiTensor, w: NkiTensor, axis: Any, n: int, epsilon: float = 1e-06, dtype: Any = None, compute_dtype: Any = None
) -> NkiTensor:
    inner = compute_dtype or "float32"
    total = reduce(op.add, unary(op.square, x, inner), axis, None, keepdims=True)
    scale = unary(op.rsqrt, binary(op.add, binary(op.multiply, total, 1 / n, None), epsilon, None), None)
    return binary(op.multiply, binary(op.multiply, x, scale, inner), w, dtype or x.dtype)


def where(condition: NkiTensor, x: Any, y: Any, dtype: Any = None) -> NkiTensor:
    dtype = dtype or next((each.dtype for each in (x, y) if isinstance(each, NkiTensor)), "float32")
    shape = condition.shape
    chosen, result = (
        converted(broadcast_to(each, shape), dtype) if isinstance(each, NkiTensor) else full(shape, each, dtype)
        for each in (x, y)
    )
    isa.tensor_copy_predicated(result, chosen, binary(op.not_equal, condition, 0.0, "uint8"))
    return result


def dropout(x: NkiTensor, rate: Any, dtype: Any = None) -> NkiTensor:
    result = ndarray(x.shape, x.dtype)
    isa.dropout(result, x, rate)
    return result if dtype is None else converted(result, dtype)


def random_seed(seed: NkiTensor) -> None:
    isa.set_rng_seed(seed)


def rand(shape: Any, dtype: Any, buffer: Any = sbuf, name: str = "") -> NkiTensor:
    bits, result = ndarray(shape, "uint16"), ndarray(shape, dtype, buffer, name)
    isa.rng(bits)
    isa.tensor_scalar(result, bits, op.multiply, 2.0**-16)
    return result
