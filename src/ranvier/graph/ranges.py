"""What is known of a tensor's elements at compile time, and how each function changes that."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from ctypes import c_float
from typing import NamedTuple

import ml_dtypes

from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip, Fn

INF = math.inf
EXACT = 1 << 24
"""Float32 holds every integer up to this magnitude."""
SMALLEST_NORMAL = 2.0**-126
LARGEST = (2 - 2.0**-23) * 2.0**127


class Range(NamedTuple):
    """Every element that is not NaN lies in [low, high]. The bounds of an integer tensor are Python integers."""

    low: float
    high: float
    nan: bool = False
    whole: bool = False
    """Whether every finite element is an integer."""

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def small(self) -> bool:
        """Whether the elements are integers on which float32 is exact."""
        return self.whole and self.low >= -EXACT and self.high <= EXACT

    @property
    def bits(self) -> int:
        """How many bits these integers need, not counting a sign."""
        return max(int(self.high), ~int(self.low), 0).bit_length()

    def join(self, other: Range) -> Range:
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Range(low, high, self.nan or other.nan, self.whole and other.whole)

    def meet(self, other: Range) -> Range:
        """What both say. Ranges that share nothing describe NaNs or code that never runs, so either will do."""
        low, high = max(self.low, other.low), min(self.high, other.high)
        return Range(low, high, self.nan and other.nan, self.whole or other.whole) if low <= high else self

    def contains(self, other: Range) -> bool:
        return self.low <= other.low and other.high <= self.high


def integers(low: float, high: float) -> Range:
    return Range(low, high, False, True)


ANYTHING = Range(-INF, INF, nan=True)


def _limits(dtype: DType) -> Range:
    if dtype.is_float:
        return ANYTHING
    if dtype.is_signed:
        return integers(-(1 << dtype.bits - 1), (1 << dtype.bits - 1) - 1)
    return integers(0, 1 if dtype is DType.PRED else (1 << dtype.bits) - 1)


LIMITS = {dtype: _limits(dtype) for dtype in DType}
_FORMATS = {
    dtype: (float(info.eps), float(info.smallest_normal), float(info.max))
    for dtype in DType
    if dtype.is_float and (info := ml_dtypes.finfo(dtype.numpy))
}


def fits(known: Range, dtype: DType) -> bool:
    return LIMITS[dtype].contains(known)


def holds(dtype: DType, source: DType, known: Range) -> bool:
    """Whether the float type `dtype` has each value of the type `source` that lies in `known`."""
    if source.is_float:
        return source is dtype or dtype.bits > source.bits
    return known.magnitude * _FORMATS[dtype][0] <= 2


def wrapped(known: Range, dtype: DType) -> Range:
    """The range of integers once they have wrapped around into `dtype`."""
    limits = LIMITS[dtype]
    shift = (known.low - limits.low) // (1 << dtype.bits) * (1 << dtype.bits)
    return integers(known.low - shift, known.high - shift) if known.high - shift <= limits.high else limits


def loosened(known: Range, error: float) -> Range:
    """Allows for a relative error."""
    low, high = known.low, known.high
    low, high = low * (1 - math.copysign(error, low)), high * (1 + math.copysign(error, high))
    return Range(low, high, known.nan, known.whole)


def rounded(known: Range, dtype: DType) -> Range:
    """The range after the chip has rounded to float32 and then, unless it keeps the precision, to `dtype`."""
    if known is ANYTHING:
        return LIMITS[dtype]
    low, high = c_float(known.low).value, c_float(known.high).value
    if dtype.is_integer:
        first, last = LIMITS[dtype][:2]
        return integers(round(min(max(low, first), last)), round(min(max(high, first), last)))
    epsilon, smallest, largest = _FORMATS[dtype]
    if dtype is not DType.F32 and not (known.whole and max(-low, high) * epsilon <= 2):
        low, high = loosened(Range(low, high), epsilon)[:2]
        low, high = -INF if low < -largest else min(low, largest), INF if high > largest else max(high, -largest)
    # Subnormals round coarsely, and may be flushed.
    if 0 < abs(low) < smallest:
        low = 0.0 if low > 0 else -smallest
    if 0 < abs(high) < smallest:
        high = 0.0 if high < 0 else smallest
    return Range(low, high, known.nan, known.whole)


def add(a: Range, b: Range) -> Range:
    nan = a.nan or b.nan or (a.high == INF and b.low == -INF) or (a.low == -INF and b.high == INF)
    low = -INF if -INF in (a.low, b.low) else a.low + b.low
    return Range(low, INF if INF in (a.high, b.high) else a.high + b.high, nan, a.whole and b.whole)


def negate(a: Range) -> Range:
    return Range(-a.high, -a.low, a.nan, a.whole)


def subtract(a: Range, b: Range) -> Range:
    return add(a, negate(b))


def multiply(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0 for x in a[:2] for y in b[:2]]
    nan = (
        a.nan or b.nan or (a.magnitude == INF and b.low <= 0 <= b.high) or (b.magnitude == INF and a.low <= 0 <= a.high)
    )
    return Range(min(corners), max(corners), nan, a.whole and b.whole)


def absolute(a: Range) -> Range:
    return Range(max(a.low, -a.high, 0), a.magnitude, a.nan, a.whole)


def maximum(a: Range, b: Range) -> Range:
    return Range(max(a.low, b.low), max(a.high, b.high), a.nan or b.nan, a.whole and b.whole)


def minimum(a: Range, b: Range) -> Range:
    return Range(min(a.low, b.low), min(a.high, b.high), a.nan or b.nan, a.whole and b.whole)


def sign(a: Range) -> Range:
    return Range((a.low > 0) - (a.low < 0), (a.high > 0) - (a.high < 0), a.nan, True)


def total(a: Range, count: int) -> Range:
    """The sum of at most `count` elements."""
    return Range(min(a.low * count, 0), max(a.high * count, 0), a.nan or (a.low, a.high) == (-INF, INF), a.whole)


def _reciprocal(a: Range) -> Range:
    if a.low <= 0 <= a.high:
        return Range(-INF, INF, a.nan)  # A zero may have either sign.
    return loosened(Range(1 / a.high, 1 / a.low, a.nan), 2.0**-21)


def _truth(always: bool, never: bool, a: Range, b: Range) -> Range:
    return integers(int(always and not a.nan and not b.nan), int(not never))


def _equal(a: Range, b: Range) -> Range:
    return _truth(a.low == a.high == b.low == b.high, a.high < b.low or b.high < a.low, a, b)


_ACTIVATION_ERROR = 2.0**-10
_EXP_FLUSHES_BELOW = -87


def _rising(function: Callable[[float], float]) -> Callable[[Range], Range]:
    return lambda a: loosened(Range(function(a.low), function(a.high), a.nan), _ACTIVATION_ERROR)


def _between(low: float, high: float) -> Callable[[Range], Range]:
    return lambda a: loosened(Range(low, high, a.nan or a.magnitude == INF), _ACTIVATION_ERROR)


def _rectified(a: Range) -> Range:
    return loosened(Range(-0.31, max(a.high, 0), a.nan or a.low == -INF), _ACTIVATION_ERROR)


def _exp(x: float) -> float:
    return math.exp(x) if x < 100 else INF


def exp(a: Range) -> Range:
    known = _rising(_exp)(a)
    return known._replace(low=0) if a.low < _EXP_FLUSHES_BELOW else known


log = _rising(lambda x: math.log(x) if x > 0 else -INF)
sqrt = _rising(lambda x: math.sqrt(max(x, 0)))


def rsqrt(a: Range) -> Range:
    low = a.high**-0.5 if a.high > 0 else 0
    return loosened(Range(low, a.low**-0.5 if a.low > 0 else INF, a.nan), _ACTIVATION_ERROR)


ARITHMETIC: dict[Chip, Callable[..., Range]] = {
    Chip.COPY: lambda a: a,
    Chip.ROUND: lambda a: a,
    Chip.ADD: add,
    Chip.SUBTRACT: subtract,
    Chip.MULTIPLY: multiply,
    Chip.MAXIMUM: maximum,
    Chip.MINIMUM: minimum,
    Chip.EQUAL: _equal,
    Chip.NOT_EQUAL: lambda a, b: subtract(integers(1, 1), _equal(a, b)),
    Chip.LESS: lambda a, b: _truth(a.high < b.low, a.low >= b.high, a, b),
    Chip.LESS_EQUAL: lambda a, b: _truth(a.high <= b.low, a.low > b.high, a, b),
    Chip.GREATER: lambda a, b: _truth(a.low > b.high, a.high <= b.low, a, b),
    Chip.GREATER_EQUAL: lambda a, b: _truth(a.low >= b.high, a.high < b.low, a, b),
    Chip.RECIPROCAL: _reciprocal,
    Chip.ABS: absolute,
    Chip.SIGN: sign,
    Chip.EXP: exp,
    Chip.LOG: log,
    Chip.SQRT: sqrt,
    Chip.RSQRT: rsqrt,
    Chip.SIN: _between(-1, 1),
    Chip.ARCTAN: _rising(math.atan),
    Chip.TANH: _rising(math.tanh),
    Chip.ERF: _rising(math.erf),
    Chip.SIGMOID: _rising(lambda x: 1 / (1 + _exp(-x))),
    Chip.SILU: _rectified,
    Chip.MISH: _rectified,
    Chip.GELU: _rectified,
    Chip.GELU_APPRX_TANH: _rectified,
    Chip.GELU_DX: _between(-0.2, 1.2),
}
"""The range of each function that the chip computes in float32, before its result is rounded."""

_BITWISE = {Fn.AND: operator.and_, Fn.OR: operator.or_, Fn.XOR: operator.xor}


def _invert(dtype: DType, a: Range) -> Range:
    ones = -1 if dtype.is_signed else LIMITS[dtype].high
    return integers(ones - a.high, ones - a.low)


def same_width(a: Range) -> Range:
    """Every integer that needs no more bits than those of `a`."""
    return integers(-(1 << a.bits) if a.low < 0 else 0, (1 << a.bits) - 1)


def _bitwise(fn: Fn, dtype: DType, a: Range, b: Range) -> Range:
    if a.low == a.high and b.low == b.high:
        value = _BITWISE[fn](int(a.low), int(b.low))
        return integers(value, value)
    if fn is Fn.XOR and _invert(dtype, b) == integers(0, 0):
        return _invert(dtype, a)
    if fn is Fn.AND and max(a.low, b.low) >= 0:
        if b.low == b.high and a.low >= 0 and not int(b.low) & int(same_width(a).high):
            return integers(0, 0)
        return integers(0, min(side.high for side in (a, b) if side.low >= 0))
    either = same_width(a.join(b))
    if either.low < 0:
        return either
    return integers(max(a.low, b.low) if fn is Fn.OR else 0, min(either.high, a.high + b.high))


def _shift(fn: Fn, dtype: DType, a: Range, amount: Range) -> Range:
    """Amounts are unsigned, and those past the width act like the width."""
    least, most = (0, dtype.bits) if amount.low < 0 else (min(int(n), dtype.bits) for n in amount[:2])
    if fn is Fn.SHIFT_LEFT:
        return multiply(a, integers(1 << least, 1 << most)) if least < dtype.bits else integers(0, 0)
    a = wrapped(a, DType(f"{'u' if fn is Fn.SHIFT_RIGHT_LOGICAL else ''}int{dtype.bits}"))
    corners = [int(x) >> n for x in a[:2] for n in (least, most)]
    return integers(min(corners), max(corners))


def _divide(a: Range, b: Range) -> Range:
    if b.low > 0:
        corners = [x // y if x >= 0 else -(-x // y) for x in a[:2] for y in b[:2]]
        return integers(min(corners), max(corners))
    by_zero = integers(-1, 0 if b.high >= 0 else -1)
    return by_zero.join(integers(0 if min(a.low, b.low) >= 0 else -a.magnitude, a.magnitude))


def _remainder(a: Range, b: Range) -> Range:
    bound = a.magnitude if b.low <= 0 <= b.high else b.magnitude - 1
    return integers(max(min(a.low, 0), -bound), min(max(a.high, 0), bound))


def _power(dtype: DType, a: Range, b: Range) -> Range:
    bound = max(a.magnitude, 1) ** int(min(max(b.high, 0), dtype.bits))
    return integers(0 if a.low >= 0 else -bound, bound)


_INTEGER: dict[Fn, Callable[..., Range]] = {
    Fn.ADD: add,
    Fn.SUBTRACT: subtract,
    Fn.MULTIPLY: multiply,
    Fn.DIVIDE: _divide,
    Fn.REMAINDER: _remainder,
    Fn.MAXIMUM: maximum,
    Fn.MINIMUM: minimum,
    Fn.NEGATE: negate,
    Fn.ABS: absolute,
    Fn.SIGN: sign,
}


def of_integer(fn: Fn, dtype: DType, operands: Sequence[Range]) -> Range:
    """The range of an integer function of HLO, before its result wraps around."""
    if fn in _INTEGER:
        return _INTEGER[fn](*operands)
    if fn in _BITWISE:
        return _bitwise(fn, dtype, *operands)
    if fn is Fn.NOT:
        return _invert(dtype, *operands)
    if fn is Fn.POWER:
        return _power(dtype, *operands)
    if fn in (Fn.POPCOUNT, Fn.COUNT_LEADING_ZEROS):
        return integers(0, dtype.bits)
    return _shift(fn, dtype, *operands)
