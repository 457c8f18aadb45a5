"""Float division and remainder."""

import math

from ranvier.graph import ranges
from ranvier.graph.legalize.rounding import (
    copy_sign,
    halves,
    nearest_small,
    power_of_two,
    significand_and_exponent,
    truncate,
)
from ranvier.graph.legalize.values import F32, Value, cast, clamp, maximum, minimum, native, select
from ranvier.graph.ops import Chip
from ranvier.graph.ranges import INF, SMALLEST_NORMAL, Range

_TINY, _HUGE = 2.0**-100, 2.0**100
_RESIDUAL_SAFE = Range(2.0**-90, 2.0**126)
"""Where no partial product of a quotient and its divisor overflows or underflows."""
_STEP_BITS = 12


def reciprocal(x: Value) -> Value:
    return native(Chip.RECIPROCAL, F32, x)


def _is_power_of_two(x: Value) -> bool:
    return x.number is not None and abs(math.frexp(x.number)[0]) == 0.5


def _invertible(a: Value, b: Value) -> tuple[Value, Value]:
    """The same ratio, with a divisor whose reciprocal is a normal float."""
    magnitude = abs(b)
    scale = maximum((magnitude < _TINY) * 2.0**32, 1) * maximum((magnitude > _HUGE).equals(0), 2.0**-32)
    return a * scale, b * scale


def divide(a: Value, b: Value) -> Value:
    """Within two units in the last place, if the divisor's reciprocal is a normal float."""
    return divide_any(a, b) if b.number is not None else a * reciprocal(b)


def divide_any(a: Value, b: Value) -> Value:
    a, b = _invertible(a, b)
    return a * reciprocal(b)


def divide_precisely(a: Value, b: Value) -> Value:
    """Corrects the quotient by its exact residual, so that one which float32 holds comes out exactly."""
    if _is_power_of_two(b):
        return divide(a, b)
    a, b = _invertible(a, b)
    inverse = reciprocal(b)
    estimate = a * inverse
    known = ranges.loosened(estimate.range, 2.0**-21)
    if a.range.whole and max(a.range.magnitude, b.range.magnitude, known.magnitude) < 2.0**64:
        return _corrected(a, b, estimate, inverse).within(known)
    sizes = abs(a), abs(estimate)
    safe = (minimum(*sizes) > _RESIDUAL_SAFE.low) & (maximum(*sizes) < _RESIDUAL_SAFE.high)
    if not 0 < abs(b).low <= abs(b).high < INF:
        usable = (abs(b) > 0) & (abs(b) < INF)
        b, inverse = select(usable, b, 1), select(usable, inverse, 1)
    corrected = _corrected(select(safe, a, 0), b, select(safe, estimate, 0), inverse)
    return select(safe, corrected, estimate).within(known)


def _corrected(a: Value, b: Value, estimate: Value, inverse: Value) -> Value:
    residual = a
    for part in halves(estimate):
        for factor in halves(b):
            residual = residual - part * factor
    return estimate + residual * inverse


def _normalised(x: Value) -> tuple[Value, Value]:
    """`significand_and_exponent` of any positive finite float."""
    subnormal = x < SMALLEST_NORMAL
    significand, exponent = significand_and_exponent(x * maximum(subnormal * 2.0**24, 1))
    return cast(significand, F32), exponent - subnormal * 24


def remainder(a: Value, b: Value) -> Value:
    """C's `fmod`, which is exact: long division of the significands, 12 bits at a time."""
    x, y = abs(a), abs(b)
    finite = select(x.equals(INF), 0, x)
    if _is_power_of_two(y) and y.low >= 1:
        rest = finite - truncate(finite * reciprocal(y)) * y
    else:
        rest = select(x >= y, _long_remainder(finite, y), x)
        rest = select(y.differs(y), y, rest) if y.range.nan else rest
    rest = rest.within(Range(0, INF, nan=True, whole=a.range.whole and b.range.whole))
    result = select(x.equals(INF) | y.equals(0), math.nan, copy_sign(rest, a))
    bound = min(x.high, y.high)
    return result.within(
        Range(-bound if a.low < 0 else 0, bound, a.range.nan or b.range.nan or x.high == INF or y.low == 0)
    )


def _long_remainder(x: Value, y: Value) -> Value:
    """Meaningful where x >= y > 0, and free of NaNs elsewhere."""
    (rest, x_exponent), (modulus, y_exponent) = _normalised(x), _normalised(y)
    parts, inverse = halves(modulus), reciprocal(modulus)
    gap = x_exponent - y_exponent
    widest = math.frexp(min(x.high, ranges.LARGEST))[1] - math.frexp(min(max(y.low, 2.0**-149), ranges.LARGEST))[1]
    for done in range(-_STEP_BITS, max(widest, 0), _STEP_BITS):
        if done >= 0:
            rest = rest * power_of_two(clamp(gap - done, 0, _STEP_BITS))
        times = nearest_small(rest * inverse)
        rest = (rest - times * parts[0]) - times * parts[1]
    rest = rest + (rest < 0) * modulus
    normal = clamp(y_exponent, 1, 254)
    return rest * 2.0**-23 * power_of_two(y_exponent - normal) * power_of_two(normal - 127)
