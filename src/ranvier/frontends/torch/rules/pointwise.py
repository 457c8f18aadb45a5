"""Element-wise ops, with PyTorch's type promotion."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from ranvier.base.dtypes import DType
from ranvier.base.torch_tensors import element_type
from ranvier.frontends.torch.registry import Call, as_node, aten, prims, rule, wide, widened
from ranvier.graph import build, library
from ranvier.graph.ir import Node
from ranvier.graph.library import functions
from ranvier.graph.ops import Fn

Operand = build.Operand

_FUNCTIONS = {
    Fn.MULTIPLY: (aten.mul, prims.mul),
    Fn.REMAINDER: (aten.fmod,),
    Fn.MAXIMUM: (aten.maximum, aten.clamp_min),
    Fn.MINIMUM: (aten.minimum, aten.clamp_max),
    Fn.ATAN2: (aten.atan2,),
    Fn.AND: (aten.bitwise_and, aten.logical_and),
    Fn.OR: (aten.bitwise_or, aten.logical_or),
    Fn.XOR: (aten.bitwise_xor, aten.logical_xor),
    Fn.NOT: (aten.bitwise_not, aten.logical_not),
    Fn.SHIFT_LEFT: (aten.bitwise_left_shift, aten.__lshift__),
    Fn.NEGATE: (aten.neg,),
    Fn.ABS: (aten.abs,),
    Fn.FLOOR: (aten.floor,),
    Fn.CEIL: (aten.ceil,),
    Fn.ROUND_HALF_EVEN: (aten.round.default,),
    Fn.EXP: (aten.exp,),
    Fn.EXPM1: (aten.expm1,),
    Fn.LOG: (aten.log,),
    Fn.LOG1P: (aten.log1p,),
    Fn.SQRT: (aten.sqrt,),
    Fn.RSQRT: (aten.rsqrt,),
    Fn.SIN: (aten.sin,),
    Fn.COS: (aten.cos,),
    Fn.TAN: (aten.tan,),
    Fn.TANH: (aten.tanh,),
    Fn.ERF: (aten.erf,),
    Fn.SIGMOID: (aten.sigmoid,),
    Fn.SILU: (aten.silu,),
    Fn.MISH: (aten.mish,),
}
COMPARISON_OPS = {
    Fn.EQUAL: "eq",
    Fn.NOT_EQUAL: "ne",
    Fn.LESS: "lt",
    Fn.LESS_EQUAL: "le",
    Fn.GREATER: "gt",
    Fn.GREATER_EQUAL: "ge",
}
"""The name of each comparison, in ATen and in Python's `operator`."""
_ON_BOOLEANS = {Fn.ADD: Fn.OR, Fn.MAXIMUM: Fn.OR, Fn.MULTIPLY: Fn.AND, Fn.MINIMUM: Fn.AND}
_ROUNDINGS = (Fn.FLOOR, Fn.CEIL, Fn.ROUND_HALF_EVEN)
_LARGEST_MULTIPLIED_POWER = 8

pointwise = partial(rule, computed_numbers=True)


def promoted(fn: Fn, dtype: DType, *operands: Operand) -> list[Node]:
    """The operands in one type. PyTorch rounds them to `dtype`, all but a number that it multiplies or divides by."""
    last = operands[-1]
    if isinstance(last, Node):
        would_round = last.rank == 0 and last.dtype not in (dtype, DType.PRED)
    else:
        would_round = build.splat_value(build.scalar(last, dtype)) != last
    if fn in (Fn.MULTIPLY, Fn.DIVIDE) and would_round:
        return [widened(as_node(operands[0], dtype)), as_node(last, wide(dtype))]
    return [as_node(x, dtype) for x in operands]


def function(fn: Fn, call: Call, *operands: Operand) -> Node:
    nodes = promoted(fn, call.dtype, *operands)
    if fn in _ROUNDINGS and not call.dtype.is_float:
        return nodes[0]
    if fn in (Fn.DIVIDE, Fn.REMAINDER):
        call.checks.divisor(_divisor_of(call, nodes[1]))
    return build.apply(_ON_BOOLEANS.get(fn, fn) if call.dtype is DType.PRED else fn, *nodes)


def _divisor_of(call: Call, divisor: Node) -> Node:
    """An empty result divides by nothing."""
    return build.broadcast_to(divisor, call.shape) if 0 in call.shape else divisor


def compare(fn: Fn, call: Call, left: Operand, right: Operand) -> Node:
    numbers = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    dtype = element_type(torch.result_type(*(numbers.get(type(x), x) for x in call.operands[:2])))
    return build.apply(fn, as_node(left, dtype), as_node(right, dtype))


def composite(formula: Callable[[Node], Node], call: Call, x: Node) -> Node:
    return formula(build.convert(x, call.dtype))


for _name in "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh":
    rule(getattr(aten, _name))(partial(composite, getattr(functions, _name)))
for _fn, _targets in _FUNCTIONS.items():
    pointwise(*_targets)(partial(function, _fn))
for _fn, _name in COMPARISON_OPS.items():
    pointwise(getattr(aten, _name))(partial(compare, _fn))


def _terms(call: Call, x: Operand, y: Operand, alpha: Operand) -> list[Node]:
    """`x` and `alpha * y`. The product is not rounded to a 16-bit type."""
    if alpha == 1:
        return promoted(Fn.ADD, call.dtype, x, y)
    first, second, factor = (widened(as_node(each, call.dtype)) for each in (x, y, alpha))
    return [first, build.apply(Fn.AND if call.dtype is DType.PRED else Fn.MULTIPLY, second, factor)]


@pointwise(aten.add, prims.add)
def add(call: Call, x: Operand, y: Operand, alpha: Operand = 1) -> Node:
    terms = _terms(call, x, y, alpha)
    for zero, other in terms, terms[::-1]:
        if call.dtype.is_float and build.is_positive_zero(zero):
            # Adding zero turns -0 into 0. The graph drops that addition, as XLA does, but keeps this form of it.
            return build.subtract(other, build.full(zero.shape, -0.0, zero.dtype))
    return build.apply(Fn.OR if call.dtype is DType.PRED else Fn.ADD, *terms)


@pointwise(aten.sub, prims.sub)
def subtract(call: Call, x: Operand, y: Operand, alpha: Operand = 1) -> Node:
    return build.subtract(*_terms(call, x, y, alpha))


@pointwise(aten.rsub)
def subtract_from(call: Call, x: Operand, y: Operand, alpha: Operand = 1) -> Node:
    return subtract(call, y, x, alpha)


def _truncated(x: Node) -> Node:
    return build.select(build.less(x, 0), build.apply(Fn.CEIL, x), build.apply(Fn.FLOOR, x))


def _remainder_has_wrong_sign(remainder: Node, divisor: Node) -> Node:
    return build.and_(build.not_equal(remainder, 0), build.xor(build.less(remainder, 0), build.less(divisor, 0)))


@pointwise(aten.div)
def divide(call: Call, x: Operand, y: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return floor_divide(call, x, y)
    quotient = function(Fn.DIVIDE, call, x, y)
    return _truncated(quotient) if rounding_mode and call.dtype.is_float else quotient


@pointwise(prims.div)
def divide_primitive(call: Call, x: Operand, y: Operand) -> Node:
    return function(Fn.DIVIDE, call, x, y)


def floored_quotient(x: Node, y: Node) -> Node:
    remainder, quotient = build.apply(Fn.REMAINDER, x, y), build.divide(x, y)
    excess = build.convert(_remainder_has_wrong_sign(remainder, y), x.dtype)
    if not x.dtype.is_float:
        return build.subtract(quotient, excess)
    # Flooring the rounded quotient would be one too high where it rounded up to a whole number, as in 1 // 0.1.
    whole = build.subtract(build.apply(Fn.ROUND_HALF_EVEN, build.divide(build.subtract(x, remainder), y)), excess)
    signed_zero = build.multiply(build.clamp(quotient, -1, 1), 0)
    return build.select(build.equal(y, 0), quotient, build.select(build.equal(whole, 0), signed_zero, whole))


def floored_remainder(x: Node, y: Node) -> Node:
    truncated = build.apply(Fn.REMAINDER, x, y)
    return build.select(_remainder_has_wrong_sign(truncated, y), build.add(truncated, y), truncated)


@pointwise(aten.floor_divide)
def floor_divide(call: Call, dividend: Operand, divisor: Operand) -> Node:
    x, y = map(widened, promoted(Fn.DIVIDE, call.dtype, dividend, divisor))
    call.checks.divisor(_divisor_of(call, y))
    quotient = floored_quotient(x, y)
    if call.dtype.is_integer and (by := call.checks.bounds.of(y)).low > 0:
        of = call.checks.bounds.of(x)
        corners = [int(a // b) for a in of[:2] for b in by[:2]]
        call.checks.bounds.assume(quotient, min(corners), max(corners))
    return quotient


@pointwise(aten.remainder)
def remainder(call: Call, dividend: Operand, divisor: Operand) -> Node:
    x, y = promoted(Fn.REMAINDER, call.dtype, dividend, divisor)
    call.checks.divisor(_divisor_of(call, y))
    result = floored_remainder(x, y)
    if call.dtype.is_integer and (by := call.checks.bounds.of(y)).low > 0:
        call.checks.bounds.assume(result, 0, int(by.high) - 1)
    return result


@pointwise(aten.pow)
def power(call: Call, base: Operand, exponent: Operand) -> Node:
    x = widened(as_node(base, call.dtype))
    if isinstance(exponent, Node):
        return build.apply(Fn.POWER, x, widened(as_node(exponent, call.dtype)))
    if call.dtype.is_float:
        exponent = build.splat_value(build.scalar(exponent, call.dtype)) or 0
    if exponent == 0:
        return build.full(x.shape, 1, x.dtype)
    if abs(exponent) == 0.5:
        return build.apply(Fn.SQRT if exponent > 0 else Fn.RSQRT, x)
    if abs(exponent) <= _LARGEST_MULTIPLIED_POWER and exponent == int(exponent):
        product = reduce(build.multiply, [x] * abs(int(exponent)))
        return product if exponent > 0 else build.divide(1, product)
    return build.apply(Fn.POWER, x, exponent)


@pointwise(aten.bitwise_right_shift, aten.__rshift__)
def shift_right(call: Call, x: Operand, amount: Operand) -> Node:
    return function(Fn.SHIFT_RIGHT_ARITHMETIC if call.dtype.is_signed else Fn.SHIFT_RIGHT_LOGICAL, call, x, amount)


@rule(aten.reciprocal)
def reciprocal(call: Call, x: Node) -> Node:
    return function(Fn.DIVIDE, call, 1, x)


@rule(aten.trunc)
def truncate(call: Call, x: Node) -> Node:
    return _truncated(x) if x.dtype.is_float else x


@rule(aten.sign, aten.sgn)
def sign(call: Call, x: Node) -> Node:
    if x.dtype is DType.PRED:
        return x
    # Unlike HLO's sign, PyTorch's gives 0 for NaN.
    return build.subtract(build.convert(build.greater(x, 0), x.dtype), build.convert(build.less(x, 0), x.dtype))


@rule(aten.signbit)
def sign_bit(call: Call, x: Node) -> Node:
    if x.dtype.is_float:
        x = build.bitcast(build.convert(x, DType.F32), DType.S32)
    return build.less(x, 0)


@rule(aten.isnan)
def is_nan(call: Call, x: Node) -> Node:
    return build.not_equal(x, x)


@rule(aten.relu)
def relu(call: Call, x: Node) -> Node:
    return build.maximum(x, 0)


@rule(aten.leaky_relu)
def leaky_relu(call: Call, x: Node, slope: float) -> Node:
    x = widened(x)
    scaled = build.multiply(x, slope)
    return build.maximum(x, scaled) if 0 < slope <= 1 else build.select(build.greater(x, 0), x, scaled)


@rule(aten.gelu)
def gelu(call: Call, x: Node, *, approximate: str) -> Node:
    return build.apply(Fn.GELU_TANH if approximate == "tanh" else Fn.GELU, x)


@rule(aten.gelu_backward)
def gelu_gradient(call: Call, gradient: Node, x: Node, *, approximate: str) -> Any:
    if approximate == "tanh":
        return NotImplemented
    return build.multiply(widened(gradient), build.apply(Fn.GELU_GRADIENT, widened(x)))


@pointwise(aten.clamp, aten.hardtanh)
def clamp(call: Call, x: Node, low: Operand | None, high: Operand | None) -> Node:
    for fn, bound in (Fn.MAXIMUM, low), (Fn.MINIMUM, high):
        if bound is not None:
            x = function(fn, call, x, as_node(bound, call.dtype))
    return x


@pointwise(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar, prims.where)
def where(call: Call, condition: Node, on_true: Operand, on_false: Operand) -> Node:
    choices = as_node(on_true, call.dtype), as_node(on_false, call.dtype)
    return build.select(build.convert(condition, DType.PRED), *choices)


@pointwise(aten.masked_fill)
def masked_fill(call: Call, x: Node, mask: Node, fill: Operand) -> Node:
    return where(call, mask, fill, x)


@rule(aten.view.dtype, aten.view_copy.dtype)
def reinterpret(call: Call, x: Node, dtype: torch.dtype) -> Node:
    if DType.PRED in (x.dtype, call.dtype):
        x = build.convert(x, DType.U8) if x.dtype is DType.PRED else x
    target = DType.U8 if call.dtype is DType.PRED else call.dtype
    if target.bytes > x.dtype.bytes:
        x = build.reshape(x, (*call.shape, target.bytes // x.dtype.bytes))
    return build.reshape(library.bitcast(x, target), call.shape)
