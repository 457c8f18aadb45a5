"""Python's arithmetic on numbers that `.item()` takes from tensors.

A Python float is a float64, which the chip lacks. It is held as the sum of two float32, which gives 48 bits, and a
check raises an error if it leaves the range in which that works.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ranvier.base.dtypes import DType
from ranvier.frontends.torch.registry import Call, as_node, aten, rule
from ranvier.frontends.torch.rules.pointwise import COMPARISON_OPS, floored_quotient, floored_remainder
from ranvier.graph import build
from ranvier.graph.build import Operand, add, multiply, subtract
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn

_SMALLEST, _LARGEST = 2.0**-100, 2.0**127
_LONGEST_PRODUCT = 8
_OUT_OF_RANGE = (
    "Python arithmetic on the result of .item() left the range of float32, which is the chip's widest type. "
    "Rescale it, or compute it outside the model"
)

Pair = tuple[Node, Node]
"""The nearest float32, and what is left."""

number_rule = partial(rule, computed_numbers=True)


class Double(Node):
    """The float32 nearest to a Python float. To tensor ops it is an ordinary scalar."""

    __slots__ = ("rest",)

    def __init__(self, nearest: Node, rest: Node) -> None:
        super().__init__(nearest.op, nearest.args, (), DType.F32)
        self.rest = rest


def _is_float(x: Operand) -> bool:
    return x.dtype.is_float if isinstance(x, Node) else isinstance(x, float)


def _negated(x: Node) -> Node:
    return build.apply(Fn.NEGATE, x)


def _is_finite(x: Node) -> Node:
    return build.less(build.apply(Fn.ABS, x), math.inf)


def _pair(call: Call, x: Operand) -> Pair:
    nearest = as_node(x, DType.F32)
    if isinstance(x, Double):
        return x, x.rest
    if not isinstance(x, Node):
        if x and math.isfinite(x) and not _SMALLEST <= abs(x) <= _LARGEST:
            call.checks.holds(build.scalar(0, DType.PRED), _OUT_OF_RANGE)
            return nearest, build.scalar(0, DType.F32)
        return nearest, build.scalar(x - float(np.float32(x)) if math.isfinite(x) else 0, DType.F32)
    if x.dtype.bits == 64:
        return nearest, build.convert(subtract(x, build.convert(nearest, x.dtype)), DType.F32)
    return nearest, build.scalar(0, DType.F32)


def _exact_sum(a: Node, b: Node) -> Pair:
    """Knuth's two-sum."""
    total = add(a, b)
    from_b = subtract(total, a)
    return total, add(subtract(a, subtract(total, from_b)), subtract(b, from_b))


def _halves(x: Node) -> Pair:
    leading = build.bitcast(build.and_(build.bitcast(x, DType.U32), 0xFFFFF000), DType.F32)
    return leading, subtract(x, leading)


def _exact_product(a: Node, b: Node) -> Pair:
    """Dekker's: products of 12-bit halves are exact."""
    product = multiply(a, b)
    error = _negated(product)
    for part in _halves(a):
        for factor in _halves(b):
            error = add(error, multiply(part, factor))
    return product, error


def _sum(a: Pair, b: Pair) -> Pair:
    (total, error), (rests, rest_error) = _exact_sum(a[0], b[0]), _exact_sum(a[1], b[1])
    total, error = _exact_sum(total, add(error, rests))
    return _exact_sum(total, add(error, rest_error))


def _difference(a: Pair, b: Pair) -> Pair:
    return _sum(a, (_negated(b[0]), _negated(b[1])))


def _product(a: Pair, b: Pair) -> Pair:
    product, error = _exact_product(a[0], b[0])
    return _exact_sum(product, add(error, add(multiply(a[0], b[1]), multiply(a[1], b[0]))))


def _quotient(a: Pair, b: Pair) -> Pair:
    estimate = build.divide(a[0], b[0])
    left = _difference(a, _product(b, (estimate, build.scalar(0, DType.F32))))
    return _exact_sum(estimate, build.divide(left[0], b[0]))


_IN_PAIRS = {Fn.ADD: _sum, Fn.SUBTRACT: _difference, Fn.MULTIPLY: _product, Fn.DIVIDE: _quotient}


def _float_arithmetic(fn: Fn, call: Call, left: Operand, right: Operand) -> Node:
    a, b = _pair(call, left), _pair(call, right)
    if fn is Fn.DIVIDE:
        nonzero = build.not_equal(b[0], 0)
        call.checks.divisor(build.convert(nonzero, DType.U8), "a number")
        b = build.select(nonzero, b[0], 1), b[1]
    rough = build.apply(fn, a[0], b[0])
    size, finite = build.apply(Fn.ABS, rough), build.and_(_is_finite(a[0]), _is_finite(b[0]))
    fits = build.less_equal(size, _LARGEST)
    if fn in (Fn.MULTIPLY, Fn.DIVIDE):
        is_zero = build.or_(build.equal(a[0], 0), build.equal(b[0], 0))
        fits = build.and_(fits, build.or_(is_zero, build.greater_equal(size, _SMALLEST)))
    call.checks.holds(build.or_(fits, build.apply(Fn.NOT, finite)), _OUT_OF_RANGE)
    usable = build.and_(finite, fits)
    a, b = ((build.select(usable, x[0], 1), x[1]) for x in (a, b))
    nearest, rest = _IN_PAIRS[fn](a, b)
    return Double(build.select(usable, nearest, rough), build.select(usable, rest, 0))


def arithmetic(fn: Fn, call: Call, left: Operand, right: Operand) -> Node:
    if fn is Fn.DIVIDE or _is_float(left) or _is_float(right):
        return _float_arithmetic(fn, call, left, right)
    return build.apply(fn, as_node(left, DType.S64), as_node(right, DType.S64))


def comparison(fn: Fn, call: Call, left: Operand, right: Operand) -> Node:
    if not (_is_float(left) or _is_float(right)):
        return build.apply(fn, as_node(left, DType.S64), as_node(right, DType.S64))
    a, b = _pair(call, left), _pair(call, right)
    return build.select(build.equal(a[0], b[0]), build.apply(fn, a[1], b[1]), build.apply(fn, a[0], b[0]))


@number_rule(torch.sym_ite)
def choice(call: Call, condition: Node | bool, on_true: Operand, on_false: Operand) -> Node:
    test = as_node(condition, DType.PRED)
    if not (_is_float(on_true) or _is_float(on_false)):
        return build.select(test, as_node(on_true, DType.S64), as_node(on_false, DType.S64))
    return Double(*map(partial(build.select, test), _pair(call, on_true), _pair(call, on_false)))


def extreme(fn: Fn, call: Call, left: Operand, right: Operand) -> Node:
    return choice(call, comparison(fn, call, right, left), right, left)


@number_rule(operator.neg)
def negative(call: Call, x: Node) -> Node:
    return Double(*map(_negated, _pair(call, x))) if _is_float(x) else _negated(build.convert(x, DType.S64))


@number_rule(operator.abs)
def absolute(call: Call, x: Node) -> Node:
    return choice(call, build.less(x, 0), negative(call, x), x)


@number_rule(math.floor)
def floor(call: Call, x: Node) -> Node:
    if not _is_float(x):
        return x
    nearest, rest = _pair(call, x)
    call.checks.holds(build.less(build.apply(Fn.ABS, nearest), 2.0**62), "a float does not fit a 64-bit integer")
    whole = build.apply(Fn.FLOOR, nearest)
    beyond = build.select(build.equal(whole, nearest), build.apply(Fn.FLOOR, rest), 0)
    return add(build.convert(whole, DType.S64), build.convert(beyond, DType.S64))


@number_rule(math.ceil)
def ceiling(call: Call, x: Node) -> Node:
    return _negated(floor(call, negative(call, x)))


@number_rule(math.trunc, torch.sym_int)
def truncated(call: Call, x: Node) -> Node:
    return build.select(build.less(x, 0), ceiling(call, x), floor(call, x))


@number_rule(operator.pow)
def power(call: Call, base: Operand, exponent: Operand) -> Any:
    if exponent == 0.5 and isinstance(base, Node):
        return square_root(call, base)
    if isinstance(exponent, Node) or exponent != int(exponent) or not 0 < abs(exponent) <= _LONGEST_PRODUCT:
        return NotImplemented
    product = base
    for _ in range(abs(int(exponent)) - 1):
        product = arithmetic(Fn.MULTIPLY, call, product, base)
    return product if exponent > 0 else arithmetic(Fn.DIVIDE, call, 1, product)


@number_rule(torch.sym_sqrt, torch._sym_sqrt, math.sqrt)  # type: ignore[attr-defined]
def square_root(call: Call, x: Node) -> Node:
    nearest, rest = _pair(call, x)
    call.checks.holds(build.apply(Fn.NOT, build.less(nearest, 0)), "the square root of a negative number is taken")
    rough = build.apply(Fn.SQRT, build.maximum(nearest, 0))
    usable = build.and_(build.greater(nearest, _SMALLEST), build.less(nearest, _LARGEST))
    root = build.select(usable, rough, 1)
    left = _difference((build.select(usable, nearest, 1), rest), _exact_product(root, root))
    nearest, rest = _exact_sum(root, build.divide(left[0], multiply(root, 2)))
    return Double(build.select(usable, nearest, rough), build.select(usable, rest, 0))


def integer_division(divide: Callable[[Node, Node], Node], call: Call, left: Operand, right: Operand) -> Any:
    if _is_float(left) or _is_float(right):
        return NotImplemented
    call.checks.divisor(divisor := as_node(right, DType.S64))
    return divide(as_node(left, DType.S64), divisor)


def bitwise(fn: Fn, call: Call, *operands: Operand) -> Node:
    dtype = DType.PRED if isinstance(call.node.meta["val"], bool | torch.SymBool) else DType.S64
    return build.apply(fn, *(as_node(x, dtype) for x in operands))


@number_rule(aten._local_scalar_dense, aten.item)
def item(call: Call, x: Node) -> Node:
    number = build.reshape(x, ())
    if x.dtype in (DType.PRED, DType.F64):
        return number
    return build.convert(number, DType.F32 if x.dtype.is_float else DType.S64)


@number_rule(torch.sym_float)
def as_float(call: Call, x: Node) -> Node:
    return Double(*_pair(call, x))


for _fn, _name in COMPARISON_OPS.items():
    number_rule(getattr(operator, _name))(partial(comparison, _fn))
number_rule(operator.add)(partial(arithmetic, Fn.ADD))
number_rule(operator.sub)(partial(arithmetic, Fn.SUBTRACT))
number_rule(operator.mul)(partial(arithmetic, Fn.MULTIPLY))
number_rule(operator.truediv)(partial(arithmetic, Fn.DIVIDE))
number_rule(torch.sym_max)(partial(extreme, Fn.GREATER))
number_rule(torch.sym_min)(partial(extreme, Fn.LESS))
number_rule(operator.floordiv)(partial(integer_division, floored_quotient))
number_rule(operator.mod)(partial(integer_division, floored_remainder))
number_rule(operator.and_)(partial(bitwise, Fn.AND))
number_rule(operator.or_)(partial(bitwise, Fn.OR))
number_rule(operator.not_, torch.sym_not)(partial(bitwise, Fn.NOT))
