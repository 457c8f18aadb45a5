"""Integer division from the chip's reciprocal.

As in XLA, the quotient is rounded towards zero, and dividing by zero gives all ones and leaves the whole dividend.
"""

from ranvier.graph.legalize import pairs, words
from ranvier.graph.legalize.pairs import Pair
from ranvier.graph.legalize.values import F32, S32, U32, Value, cast, constant, maximum, native, select
from ranvier.graph.ops import Chip
from ranvier.graph.ranges import EXACT, Range, integers

_ONE_STEP = 1 << 20
"""Below this, float32's error cannot move a quotient across the half unit that `_divide_small` leaves."""
_UNDERESTIMATE = 1 - 2.0**-19
_BITS_PER_STEP = 18


def _float32_suffices(a: Value, b: Value) -> bool:
    """A constant's reciprocal is rounded correctly, so the nearest quotient is then at most one too large."""
    if max(a.range.magnitude, b.range.magnitude) < _ONE_STEP:
        return True
    return b.number is not None and a.range.magnitude < min(EXACT - abs(b.number), abs(b.number) * 2**22)


def _divide_small(a: Value, b: Value) -> tuple[Value, Value]:
    dividend, divisor = abs(a), maximum(abs(b), 1)
    inverse = native(Chip.RECIPROCAL, F32, divisor)
    if max(dividend.high, divisor.high) < _ONE_STEP:
        magnitude = cast((dividend - (divisor - 1) * 0.5) * inverse, S32)
    else:
        nearest = cast(dividend * inverse, S32)
        magnitude = cast(nearest - (nearest * divisor > dividend), S32)
    magnitude = magnitude.within(integers(0, a.range.magnitude))
    quotient = magnitude * ((a < 0) ^ (b < 0)) * -2 + magnitude if min(a.low, b.low) < 0 else magnitude
    remainder = cast(a - quotient * b, S32)
    return words.convert(select(b.equals(0), -1, quotient, S32), a.dtype), words.convert(remainder, a.dtype)


def _divide_unsigned(a: Pair, b: Pair) -> tuple[Pair, Pair]:
    """Subtracts estimates that are never too large, so nothing overflows. `b` is not zero."""
    inverse = native(Chip.RECIPROCAL, F32, pairs.approximate(b, signed=False)) * _UNDERESTIMATE
    at_most = integers(0, a.ceiling)
    quotient, left = pairs.of_number(0), a.ceiling // max(int(b.low.low), 1)
    while True:
        estimate = maximum(pairs.approximate(a, signed=False) * inverse - 0.5, 0)
        step = pairs.from_float(estimate.within(Range(0, left)))
        quotient = pairs.add(quotient, step).within(at_most)
        a = pairs.subtract(a, pairs.multiply(step, b).within(at_most)).within(at_most)
        if left < 1 << _BITS_PER_STEP - 1:
            break
        left = (left >> _BITS_PER_STEP) + 2
    short = pairs.compare(Chip.GREATER_EQUAL, a, b, signed=False)
    quotient = pairs.add(quotient, Pair(cast(short, U32), words.ZERO))
    return quotient.within(at_most), pairs.select(short, pairs.subtract(a, b), a).within(at_most)


def divide_pairs(a: Pair, b: Pair, a_range: Range, b_range: Range) -> tuple[Pair, Pair]:
    """The quotient and remainder. The ranges tell whether the operands are signed."""
    magnitudes, signs = [], []
    for x, known in ((a, a_range), (b, b_range)):
        signs.append(pairs.is_negative(x) if known.low < 0 else x.low < 0)
        magnitudes.append(pairs.negate_if(signs[-1], x).within(integers(0, known.magnitude)))
    dividend, divisor = magnitudes
    by_zero = pairs.is_zero(b)
    quotient, remainder = _divide_unsigned(dividend, Pair(divisor.low | cast(by_zero, U32), divisor.high))
    quotient, remainder = pairs.negate_if(signs[0] ^ signs[1], quotient), pairs.negate_if(signs[0], remainder)
    return pairs.select(by_zero, pairs.of_number(-1), quotient), pairs.select(by_zero, a, remainder)


def divide_words(a: Value, b: Value) -> tuple[Value, Value]:
    """The quotient and remainder."""
    if b.number is not None and b.number > 0 and int(b.number).bit_count() == 1:
        mask = int(b.number) - 1
        if a.low >= 0:
            return a >> mask.bit_length(), a & mask
        if a.range.magnitude >= _ONE_STEP:
            bias = words.sign_mask(a) & mask
            biased = words.add(a, bias)
            return words.shift_right_arithmetic(biased, constant(mask.bit_length(), a.dtype)), words.subtract(
                biased & mask, bias
            )
    if _float32_suffices(a, b):
        return _divide_small(a, b)
    quotient, remainder = divide_pairs(pairs.extend(a), pairs.extend(b), a.range, b.range)
    return words.convert(quotient.low, a.dtype), words.convert(remainder.low, a.dtype)
