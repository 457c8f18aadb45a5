"""Logarithms, roots and powers over the whole of float32, from activations that are valid on part of it.

Operands are scaled and clamped before an activation sees them, and special values are put in afterwards.
"""

import math

from ranvier.graph import ranges
from ranvier.graph.legalize.quotients import reciprocal
from ranvier.graph.legalize.rounding import copy_sign, nearest, nearest_small, power_of_two
from ranvier.graph.legalize.values import F32, Value, clamp, constant, maximum, minimum, native, select
from ranvier.graph.ops import Chip
from ranvier.graph.ranges import INF, Range
from ranvier.target.ranges import VALID_INPUTS

_VALID = {fn: Range(*VALID_INPUTS[fn]) for fn in (Chip.LOG, Chip.SQRT, Chip.RSQRT)}
_SMALLEST = 2.0**-149
_DOWN = 2.0**-16
_LONGEST_PRODUCT = 64
"""Whole constant exponents up to this become multiplications."""


def exp(x: Value) -> Value:
    return native(Chip.EXP, F32, x)


def expm1(x: Value) -> Value:
    return native(Chip.TANH, F32, x * 0.5) * (exp(x) + 1)


def _activation(fn: Chip, scaled: Value, x: Value) -> Value:
    """`scaled` is in range wherever `x` is positive and finite."""
    scaled = maximum(scaled, _VALID[fn].low) if x.low <= 0 else scaled
    return native(fn, F32, minimum(scaled, _VALID[fn].high) if x.high == INF else scaled)


def _nan_if_negative(result: Value, x: Value, known: Range) -> Value:
    return select(x < 0, math.nan, result).within(known._replace(nan=known.nan or x.low < 0))


def log(x: Value, smallest: float = _SMALLEST) -> Value:
    """No positive element is below `smallest`."""
    valid = _VALID[Chip.LOG]
    if valid.contains(x.range):
        return native(Chip.LOG, F32, x)
    scaled, offset = x, constant(0)
    if max(x.low, smallest) < valid.low:
        tiny = x < valid.low
        scaled, offset = scaled * maximum(tiny * 2.0**100, 1), tiny * (-100 * math.log(2))
    if x.high > valid.high:
        scaled, offset = scaled * maximum(x <= valid.high, 2.0**-100), offset + (x > valid.high) * (100 * math.log(2))
    result = _activation(Chip.LOG, scaled, x) + offset
    result = select(x.equals(0), -INF, select(x.equals(INF), INF, result))
    return _nan_if_negative(result, x, ranges.log(x.range))


def log1p(x: Value) -> Value:
    """Adds back what rounding `1 + x` lost."""
    near = clamp(x, -1, 1)
    return log(x + 1, smallest=2.0**-24) + (near - ((near + 1) - 1))


def _root(fn: Chip, x: Value) -> Value:
    """A square root or its reciprocal, right for positive finite operands and finite for the others."""
    valid = _VALID[fn]
    up, down = 2.0**32, _DOWN
    if valid.contains(x.range):
        return native(fn, F32, x)
    if x.low * down * down >= valid.low or x.high * up * up <= valid.high:
        scale = down if x.low * down * down >= valid.low else up
        return _activation(fn, x * (scale * scale), x) * (scale if fn is Chip.RSQRT else 1 / scale)
    scales = maximum((x < 1) * up, down)
    undo = scales if fn is Chip.RSQRT else maximum((x >= 1) * (1 / down), 1 / up)
    return _activation(fn, x * scales * scales, x) * undo


def sqrt(x: Value) -> Value:
    # Each product with x is on the right side of every true root, so it only takes over at zero or at infinity.
    result = _root(Chip.SQRT, x)
    result = minimum(x * 2.0**80, result) if x.low <= 0 else result
    result = maximum(x * 2.0**-70, result) if x.high == INF else result
    return _nan_if_negative(result, x, ranges.sqrt(x.range))


def _before_step(x: Value, fn: Chip, otherwise: float) -> tuple[Value, float]:
    """`x` as `fn` of a tensor and a modest number, so that it is finite just where that tensor is."""
    if x.step and x.step[0] is fn and 2.0**-60 <= x.step[2] <= 1:
        return x.step[1:]
    return x, otherwise


def _inverse_deviation(x: Value) -> Value:
    """For `x` well above zero, as in a norm. The sum is guarded, and the activation itself scales it and adds."""
    variance, epsilon = _before_step(x, Chip.ADD, 0)
    total, share = _before_step(variance, Chip.MULTIPLY, 1)
    scaled = minimum(total, ranges.LARGEST) * (share * _DOWN**2) + epsilon * _DOWN**2
    root = native(Chip.RSQRT, F32, scaled.within(_VALID[Chip.RSQRT]._replace(nan=True)))
    return ((total < INF) * root * _DOWN).within(ranges.rsqrt(x.range))


def rsqrt(x: Value) -> Value:
    if x.high == INF and x.low * _DOWN**2 >= 2 * _VALID[Chip.RSQRT].low:
        return _inverse_deviation(x)
    result = _root(Chip.RSQRT, x)
    result = result * (x < INF) if x.high == INF else result
    known = ranges.rsqrt(x.range)
    if x.low < 0:
        result, known = select(x.equals(0), copy_sign(constant(INF), x), result), known._replace(low=-INF)
    return _nan_if_negative(select(x.equals(0), INF, result) if x.low == 0 else result, x, known)


def cbrt(x: Value) -> Value:
    return copy_sign(exp(log(abs(x)) * (1 / 3)), x)


def _whole_power(x: Value, exponent: int) -> Value:
    if exponent < 2:
        return x if exponent else constant(1)
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _exp2(x: Value) -> Value:
    """Exact for whole numbers. The scale is applied in two parts, since each must be a normal float."""
    x = clamp(x, -160, 160)
    whole = nearest_small(select(x.equals(x), x, 0) if x.range.nan else x)
    first = clamp(whole, -100, 100)
    fraction = x - whole
    result = (
        select(fraction.equals(0), 1, exp(fraction * math.log(2))) * power_of_two(first) * power_of_two(whole - first)
    )
    return result.within(Range(0, INF, x.range.nan))


def is_binary_base(x: Value) -> bool:
    return x.number is not None and math.frexp(x.number)[0] == 0.5 and x.number != 1


def power(x: Value, y: Value) -> Value:
    """C's `pow`."""
    if y.number is not None and y.range.whole and abs(y.number) <= _LONGEST_PRODUCT:
        product = _whole_power(x, abs(int(y.number)))
        return product if y.number >= 0 else reciprocal(product)
    if y.number in (0.5, -0.5):
        return sqrt(x) if y.number == 0.5 else rsqrt(x)
    if x.number is not None and is_binary_base(x):
        return _exp2(y * math.log2(x.number))
    magnitude = abs(x)
    # Neither factor may be infinite or NaN where the other is zero, since the power is then 1.
    exponent = clamp(y, -(2.0**100), 2.0**100)
    exponent = select(x.equals(1), 0, exponent) if y.range.nan else exponent
    result = exp(select(y.equals(0), 0, log(magnitude)) * exponent)
    whole = nearest(y).equals(y)
    if x.low >= 0:
        return result
    half = y * 0.5
    odd = whole & nearest(half).differs(half)
    result = select(odd, copy_sign(result, x), result)
    return select((x < 0) & (x > -INF) & whole.equals(0), math.nan, result)
