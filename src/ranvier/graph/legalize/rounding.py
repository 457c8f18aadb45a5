"""Rounding floats to whole numbers, and taking them apart."""

from ranvier.graph import ranges
from ranvier.graph.legalize.values import F32, S32, U32, Value, bitcast, cast, select
from ranvier.graph.ranges import INF, Range

_SPACED = 2.0**23
"""From here to 2^24, float32 holds the integers and nothing else, so adding it rounds a fraction away."""
_JUST_UNDER_HALF = 0.5 - 2.0**-25


def bits(x: Value) -> Value:
    return bitcast(cast(x, F32), U32)


def copy_sign(magnitude: Value, x: Value) -> Value:
    """`magnitude` has no sign bit."""
    if x.low >= 0:
        return magnitude
    return bitcast(bits(magnitude) | (bits(x) & 1 << 31), F32).within(
        magnitude.range.join(ranges.negate(magnitude.range))
    )


def _whole_near(result: Value, x: Value) -> Value:
    low, high = (bound if abs(bound) == INF else bound // 1 for bound in (x.low, -x.high))
    return result.within(Range(low, -high, x.range.nan, whole=True))


def nearest_small(x: Value) -> Value:
    """Rounds to nearest even a value within 2^22 of zero. The sign of a zero is lost."""
    return _whole_near((x + 1.5 * _SPACED) - 1.5 * _SPACED, x)


def nearest(x: Value) -> Value:
    if x.range.whole:
        return x
    magnitude = abs(x)
    rounded = select(magnitude >= _SPACED, magnitude, (magnitude + _SPACED) - _SPACED)
    return _whole_near(copy_sign(rounded, x), x)


def floor(x: Value) -> Value:
    if x.range.whole:
        return x
    rounded = nearest(x)
    return _whole_near(rounded - (rounded > x), x)


def ceil(x: Value) -> Value:
    return x if x.range.whole else -floor(-x)


def truncate(x: Value) -> Value:
    return x if x.range.whole else _whole_near(copy_sign(floor(abs(x)), x), x)


def nearest_away(x: Value) -> Value:
    return x if x.range.whole else _whole_near(copy_sign(floor(abs(x) + _JUST_UNDER_HALF), x), x)


def power_of_two(exponent: Value) -> Value:
    """For a whole exponent from -126 to 127."""
    return bitcast(cast(exponent * _SPACED + 127 * _SPACED, S32), F32).within(Range(0, ranges.LARGEST))


def halves(x: Value) -> tuple[Value, Value]:
    """Two floats of at most 12 significant bits that add up to a finite `x`, so that their products are exact."""
    leading = bitcast(bits(x) & 0xFFFFF000, F32)
    return leading, x - leading


def significand_and_exponent(x: Value) -> tuple[Value, Value]:
    """For a positive normal float, the uint32 m in [2^23, 2^24) and the e for which it is m * 2^(e - 150)."""
    word = bits(x)
    return (word & (1 << 23) - 1) | 1 << 23, (word >> 23) & 0xFF
