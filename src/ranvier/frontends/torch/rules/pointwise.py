"""Element-wise ops, with PyTorch's type promotion."""

import math
import operator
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
}
_COMPARISONS = {
    Fn.EQUAL: (aten.eq, operator.eq),
    Fn.NOT_EQUAL: (aten.ne, operator.ne),
    Fn.LESS: (aten.lt, operator.lt),
    Fn.LESS_EQUAL: (aten.le, operator.le),
    Fn.GREATER: (aten.gt, operator.gt),
    Fn.GREATER_EQUAL: (aten.ge, operator.ge),
}
_NUMBER_ARITHMETIC = {
    Fn.ADD: operator.add,
    Fn.SUBTRACT: operator.sub,
    Fn.MULTIPLY: operator.mul,
    Fn.DIVIDE: operator.truediv,
    Fn.NEGATE: operator.neg,
    Fn.MAXIMUM: torch.sym_max,
    Fn.MINIMUM: torch.sym_min,
}
_ON_BOOLEANS = {Fn.ADD: Fn.OR, Fn.MAXIMUM: Fn.OR, Fn.MULTIPLY: Fn.AND, Fn.MINIMUM: Fn.AND}
_ROUNDINGS = (Fn.FLOOR, Fn.CEIL, Fn.ROUND_HALF_EVEN)
_LARGEST_MULTIPLIED_POWER = 8

pointwise = partial(rule, computed_numbers=True)


def promoted(dtype: DType, *operands: Operand) -> list[Node]:
    """The operands in one type. A 16-bit result is computed in float32 if its own type would round an operand."""

    def fits(x: Operand) -> bool:
        if isinstance(x, Node):
            return x.dtype in (dtype, DType.PRED)
        return build.splat_value(build.scalar(x, dtype)) == x

    common = dtype if wide(dtype) is dtype or all(map(fits, operands)) else wide(dtype)
    return [as_node(x, common) for x in operands]


def function(fn: Fn, call: Call, *operands: Operand) -> Node:
    nodes = promoted(call.dtype, *operands)
    if fn in _ROUNDINGS and not call.dtype.is_float:
        return nodes[0]
    return build.apply(_ON_BOOLEANS.get(fn, fn) if call.dtype is DType.PRED else fn, *nodes)


def _number_type(example: Any) -> DType:
    return DType.F32 if isinstance(example, float | torch.SymFloat) else DType.S64


def compare(fn: Fn, call: Call, left: Operand, right: Operand) -> Node:
    examples = call.operands[:2]
    if any(isinstance(x, torch.Tensor) for x in examples):
        numbers = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
        dtype = element_type(torch.result_type(*(numbers.get(type(x), x) for x in examples)))
    else:
        dtype = DType.F32 if DType.F32 in map(_number_type, examples) else DType.S64
    return build.apply(fn, as_node(left, dtype), as_node(right, dtype))


def number_arithmetic(fn: Fn, call: Call, *operands: Operand) -> Node:
    return build.apply(fn, *(as_node(x, _number_type(call.node.meta["val"])) for x in operands))


def composite(formula: Callable[[Node], Node], call: Call, x: Node) -> Node:
    return formula(build.convert(x, call.dtype))


for _name in "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh":
    rule(getattr(aten, _name))(partial(composite, getattr(functions, _name)))
for _fn, _targets in _FUNCTIONS.items():
    pointwise(*_targets)(partial(function, _fn))
for _fn, _targets in _COMPARISONS.items():
    pointwise(*_targets)(partial(compare, _fn))
for _fn, _target in _NUMBER_ARITHMETIC.items():
    pointwise(_target)(partial(number_arithmetic, _fn))


@pointwise(aten._local_scalar_dense, aten.item, torch.sym_float)
def item(call: Call, x: Node) -> Node:
    number = build.reshape(x, ())
    return number if x.dtype is DType.PRED else build.convert(number, _number_type(call.node.meta["val"]))


def _scaled(call: Call, x: Operand, alpha: Operand) -> Operand:
    return x if alpha == 1 else function(Fn.MULTIPLY, call, x, alpha)


@pointwise(aten.add, prims.add)
def add(call: Call, x: Operand, y: Operand, alpha: Operand = 1) -> Node:
    return function(Fn.ADD, call, x, _scaled(call, y, alpha))


@pointwise(aten.sub, prims.sub)
def subtract(call: Call, x: Operand, y: Operand, alpha: Operand = 1) -> Node:
    return function(Fn.SUBTRACT, call, x, _scaled(call, y, alpha))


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


@pointwise(aten.floor_divide)
def floor_divide(call: Call, dividend: Operand, divisor: Operand) -> Node:
    x, y = (as_node(operand, wide(call.dtype)) for operand in (dividend, divisor))
    remainder, quotient = build.apply(Fn.REMAINDER, x, y), build.divide(x, y)
    excess = build.convert(_remainder_has_wrong_sign(remainder, y), x.dtype)
    if not call.dtype.is_float:
        return build.subtract(quotient, excess)
    # Flooring the rounded quotient would be one too high where it rounded up to a whole number, as in 1 // 0.1.
    whole = build.apply(Fn.ROUND_HALF_EVEN, build.divide(build.subtract(x, remainder), y))
    return build.select(build.equal(y, 0), quotient, build.subtract(whole, excess))


@pointwise(aten.remainder)
def remainder(call: Call, dividend: Operand, divisor: Operand) -> Node:
    x, y = promoted(call.dtype, dividend, divisor)
    truncated = build.apply(Fn.REMAINDER, x, y)
    return build.select(_remainder_has_wrong_sign(truncated, y), build.add(truncated, y), truncated)


@pointwise(aten.pow)
def power(call: Call, base: Operand, exponent: Operand) -> Node:
    x = as_node(base, wide(call.dtype))
    if isinstance(exponent, Node):
        if isinstance(base, Node) or not call.dtype.is_float or base <= 0 or base == 1:
            return function(Fn.POWER, call, x, exponent)
        return build.apply(Fn.EXP, build.multiply(build.convert(exponent, x.dtype), math.log(base)))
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
