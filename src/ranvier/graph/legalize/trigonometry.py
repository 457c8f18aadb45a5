"""Sine, cosine, tangent and `atan2` for any float32, from activations that are valid near zero."""

import math
from fractions import Fraction

from ranvier.graph.legalize import words
from ranvier.graph.legalize.quotients import divide, divide_any
from ranvier.graph.legalize.rounding import bits, copy_sign, nearest_small, significand_and_exponent
from ranvier.graph.legalize.values import F32, S32, U32, Value, cast, clamp, maximum, minimum, native, select
from ranvier.graph.ops import Chip
from ranvier.graph.ranges import INF, Range

_NEAR = 2.0**13
"""Up to here, a count of quarter turns times an 11-bit piece of pi / 2 is exact."""
_DIRECT = 3.14


def _pi() -> Fraction:
    """Machin's formula, to more bits than any float32 needs."""
    series = [Fraction((-1) ** k, 2 * k + 1) for k in range(50)]
    fifth, other = (sum(term / n ** (2 * k + 1) for k, term in enumerate(series)) for n in (5, 239))
    return Fraction(16 * fifth - 4 * other)


def _pieces(number: Fraction, widths: tuple[int, ...]) -> list[float]:
    """Floats with so many significant bits each, which add up to `number`."""
    pieces = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        pieces.append(float(round(number / unit) * unit))
        number -= Fraction(pieces[-1])
    return pieces


_PI = _pi()
_QUARTER_TURN = _pieces(_PI / 2, (11, 11, 11, 24))
_TURNS_PER_RADIAN = [int(2 ** (32 * place) / (2 * _PI)) % 2**32 for place in range(7)]
"""The words of 1 / (2 pi), starting with its whole part."""
_FIRST_EXPONENT = 150 - 32
"""The exponent field at which the bits that matter start with the first of those words."""


def _reduce_near(x: Value) -> tuple[Value, Value]:
    quarters = nearest_small(x * (2 / math.pi))
    for piece in _QUARTER_TURN:
        x = x - quarters * piece
    return x, quarters


def _reduce_far(magnitude: Value) -> tuple[Value, Value]:
    """Multiplies the significand by just those bits of 1 / (2 pi) that reach the fraction of a turn."""
    significand, exponent = significand_and_exponent(magnitude)
    start = cast(maximum(exponent - _FIRST_EXPONENT, 0), U32)
    window = []
    for place in range(3):
        word = select(start >= 32, _TURNS_PER_RADIAN[place + 1], _TURNS_PER_RADIAN[place], U32)
        for skipped in range(2, 5):
            word = select(start >= 32 * skipped, _TURNS_PER_RADIAN[place + skipped], word, U32)
        window.append(word)
    shift = start & 31
    leading, trailing = ((window[i] << shift) | ((window[i + 1] >> 1) >> (shift ^ 31)) for i in range(2))
    turns = words.add(words.multiply(significand, leading), cast(significand * trailing * 2.0**-32, U32))
    quarters = (turns >> 30) + ((turns >> 29) & 1)
    return words.signed(turns << 2) * (math.pi / 2**33), quarters


def _reduce(x: Value) -> tuple[Value, Value]:
    """An angle within about pi / 4 of zero, and how many quarter turns `x` lies beyond it, modulo 4."""
    defined = select(abs(x) < INF, x, 0)
    angle, quarters = _reduce_near(clamp(defined, -_NEAR, _NEAR))
    if x.range.magnitude > _NEAR:
        far, sign = abs(defined) > _NEAR, (x < 0) * -2 + 1
        far_angle, far_quarters = _reduce_far(abs(defined))
        angle, quarters = select(far, far_angle * sign, angle), select(far, far_quarters * sign, quarters)
    return select(abs(x) < INF, angle, math.nan), cast(quarters, S32)


def _sine(x: Value, extra_quarters: int) -> Value:
    if x.range.magnitude + extra_quarters * math.pi / 2 <= _DIRECT:
        return native(Chip.SIN, F32, x + extra_quarters * math.pi / 2)
    angle, quarters = _reduce(x)
    quarters = cast(quarters + extra_quarters, S32)
    result = native(Chip.SIN, F32, ((quarters & 1) * (math.pi / 2) + angle) * (1 - (quarters & 2)))
    return result.within(Range(-INF, INF, nan=x.range.nan or x.range.magnitude == INF))


def sin(x: Value) -> Value:
    return _sine(x, 0)


def cos(x: Value) -> Value:
    return _sine(x, 1)


def tan(x: Value) -> Value:
    angle, quarters = _reduce(x)
    odd = (quarters & 1) > 0
    sine, cosine = native(Chip.SIN, F32, angle), native(Chip.SIN, F32, angle + math.pi / 2)
    return divide(select(odd, -cosine, sine), select(odd, sine, cosine))


def atan2(y: Value, x: Value) -> Value:
    across, up = abs(x), abs(y)
    # Equal sides may be two zeros or two infinities, which cannot be divided.
    tied = across.equals(up)
    ratio = divide_any(select(tied, up > 0, minimum(across, up)), select(tied, 1, maximum(across, up)))
    angle = native(Chip.ARCTAN, F32, ratio.within(Range(0, 1.001, nan=True)))
    angle = select(up > across, math.pi / 2 - angle, angle)
    angle = angle if x.low > 0 else select(bits(x) >> 31 > 0, math.pi - angle, angle)
    return copy_sign(angle, y)
