"""64-bit integers as two uint32 words. A word that is known to be zero, or is never used, costs nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ranvier.graph.legalize import values, words
from ranvier.graph.legalize.rounding import floor
from ranvier.graph.legalize.values import F32, S32, U8, U32, Value, cast, constant, minimum, native
from ranvier.graph.legalize.words import ONE, ZERO
from ranvier.graph.ops import Chip
from ranvier.graph.ranges import EXACT, Range, integers

WORD = 1 << 32


class Pair(NamedTuple):
    low: Value
    high: Value

    @property
    def ceiling(self) -> int:
        """No element is larger, read as unsigned."""
        return int(self.high.high) * WORD + int(self.low.high)

    def within(self, known: Range) -> Pair:
        if known.low < 0:
            return self
        first, last = int(known.low) >> 32, int(known.high) >> 32
        return Pair(self.low.within(known) if last == 0 else self.low, self.high.within(integers(first, last)))


def of_number(number: int) -> Pair:
    return Pair(constant(number, U32), constant(number >> 32, U32))


def extend(x: Value) -> Pair:
    low = words.convert(x, U32)
    return Pair(low, words.sign_mask(low) if x.low < 0 else ZERO)


def wordwise(function: Callable[..., Value], *operands: Pair) -> Pair:
    return Pair(function(*[x.low for x in operands]), function(*[x.high for x in operands]))


def select(predicate: Value, on_true: Pair, on_false: Pair) -> Pair:
    return wordwise(lambda a, b: values.select(predicate, a, b, U32), on_true, on_false)


def invert(x: Pair) -> Pair:
    return Pair(~x.low, ~x.high)


def add(a: Pair, b: Pair, carry: Value = ZERO) -> Pair:
    high = words.add_with_carry(a.high, b.high, words.carry_out(a.low, b.low, carry))
    return Pair(words.add_with_carry(a.low, b.low, carry), high)


def subtract(a: Pair, b: Pair) -> Pair:
    return add(a, invert(b), ONE)


def multiply(a: Pair, b: Pair) -> Pair:
    low, high = words.long_multiply(a.low, b.low)
    return Pair(low, words.add(high, words.add(words.multiply(a.low, b.high), words.multiply(a.high, b.low))))


def is_negative(x: Pair) -> Value:
    return words.signed(x.high) < 0


def is_zero(x: Pair) -> Value:
    return (x.low | x.high).equals(0)


def _flipped(x: Pair, mask: Value) -> Pair:
    return Pair(x.low ^ mask, x.high ^ mask)


def negate_if(predicate: Value, x: Pair) -> Pair:
    return add(_flipped(x, words.unsigned(cast(-predicate, S32))), of_number(0), cast(predicate, U32))


def compare(fn: Chip, a: Pair, b: Pair, signed: bool) -> Value:
    if fn in (Chip.EQUAL, Chip.NOT_EQUAL):
        return native(fn, U8, (a.low ^ b.low) | (a.high ^ b.high), 0)
    first, second = (words.signed(a.high), words.signed(b.high)) if signed else (a.high, b.high)
    tied = words.compare(Chip.EQUAL, first, second)
    return values.select(tied, words.compare(fn, a.low, b.low), words.compare(fn, first, second), U8)


def _amounts(amount: Pair) -> tuple[Value, Value, Value]:
    """n, 32 - n and n - 32. Negative ones wrap far past the width, where a word's shift gives zero."""
    n = values.select(amount.high.equals(0), minimum(amount.low, 64), 64, U32)
    return n, words.unsigned(cast(32 - n, S32)), words.unsigned(cast(n - 32, S32))


def shift_left(x: Pair, amount: Pair) -> Pair:
    n, short_of, beyond = _amounts(amount)
    crossing = x.low if n.number == 32 else words.shift_right(x.low, short_of) | words.shift_left(x.low, beyond)
    return Pair(words.shift_left(x.low, n), words.shift_left(x.high, n) | crossing)


def shift_right(x: Pair, amount: Pair) -> Pair:
    n, short_of, beyond = _amounts(amount)
    crossing = x.high if n.number == 32 else words.shift_left(x.high, short_of) | words.shift_right(x.high, beyond)
    return Pair(words.shift_right(x.low, n) | crossing, words.shift_right(x.high, n))


def shift_right_arithmetic(x: Pair, amount: Pair) -> Pair:
    mask = words.sign_mask(x.high)
    return _flipped(shift_right(_flipped(x, mask), amount), mask)


def popcount(x: Pair) -> Pair:
    return Pair(words.add(words.popcount(x.low), words.popcount(x.high)), ZERO)


def count_leading_zeros(x: Pair) -> Pair:
    length = values.select(x.high.equals(0), words.bit_length(x.low), words.bit_length(x.high) + 32)
    return Pair(cast(64 - length, U32), ZERO)


def approximate(x: Pair, signed: bool) -> Value:
    """A float32 within three roundings of `x`, and equal to it up to 2^24 in magnitude."""
    if not signed:
        return x.high * WORD + x.low
    return (words.signed(x.high) * WORD + (x.low & 0xFFFF0000)) + (x.low & 0xFFFF)


def to_float(x: Pair) -> Value:
    """An unsigned integer, rounded once: two exact 24-bit halves are added, the lower with a sticky bit."""
    if x.high.number == 0:
        return cast(x.low, F32)
    long = x.high >= 1 << 16
    shortened = shift_right(x, of_number(16))
    x = select(long, Pair(shortened.low | cast((x.low & 0xFFFF) > 0, U32), shortened.high), x)
    rounded = shift_right(x, of_number(24)).low * EXACT + (x.low & EXACT - 1)
    return rounded * values.maximum(long * 65536, 1)


def from_float(x: Value) -> Pair:
    """Rounds to nearest a float in [0, 2^64)."""
    if x.high < WORD:
        return Pair(cast(x, U32), ZERO)
    high = floor(x * 2.0**-32)
    return Pair(cast(x - high * WORD, U32), cast(high, U32))
