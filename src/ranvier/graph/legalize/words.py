"""Exact arithmetic, with wrap-around, on integers of up to 32 bits. Operands share a type."""

from ranvier.base.dtypes import DType
from ranvier.graph import ranges
from ranvier.graph.legalize.values import (
    F32,
    S32,
    U8,
    U32,
    Value,
    bitcast,
    cast,
    constant,
    exact,
    maximum,
    native,
    select,
)
from ranvier.graph.ops import Chip
from ranvier.graph.ranges import Range, fits, integers

_SIGNED = {dtype.bits: dtype for dtype in DType if dtype.is_signed}
_UNSIGNED = {dtype.bits: dtype for dtype in DType if dtype.is_integer and not dtype.is_signed}
_TOP = 1 << 31
_HALF = 0xFFFF
ZERO, ONE = constant(0, U32), constant(1, U32)


def signed(x: Value) -> Value:
    return bitcast(x, _SIGNED[x.dtype.bits])


def unsigned(x: Value) -> Value:
    return bitcast(x, _UNSIGNED[x.dtype.bits])


def convert(x: Value, dtype: DType) -> Value:
    """Keeps the low bits, extending the sign of a signed operand."""
    if dtype.bits == x.dtype.bits:
        return bitcast(x, dtype)
    if fits(x.range, dtype):
        return cast(x, dtype)
    if dtype.bits > x.dtype.bits:
        return bitcast(cast(x, _SIGNED[dtype.bits]), dtype)
    return bitcast(cast(x & (1 << dtype.bits) - 1, _UNSIGNED[dtype.bits]), dtype)


def _in_float32(fn: Chip, a: Value, b: Value, result: Range) -> Value | None:
    if not (result.small and a.range.small and b.range.small):
        return None
    return convert(native(fn, a.dtype if fits(result, a.dtype) else S32, a, b), a.dtype)


def _low_sum(a: Value, b: Value, carry: Value) -> Value:
    """The sum without the operands' top bits, which cannot overflow."""
    return (
        add(add(a & _TOP - 1, carry), b & _TOP - 1)
        if a.number is not None
        else add(a & _TOP - 1, add(b & _TOP - 1, carry))
    )


def add(a: Value, b: Value) -> Value:
    if a.number == 0 or b.number == 0:
        return b if a.number == 0 else a
    result = ranges.add(a.range, b.range)
    if simple := _in_float32(Chip.ADD, a, b, result):
        return simple
    if fits(result, a.dtype):
        return exact(Chip.EXACT_ADD, a, b)
    return bitcast(add_with_carry(unsigned(a), unsigned(b), ZERO), a.dtype)


def _sum_range(a: Value, b: Value, carry: Value) -> Range:
    return ranges.add(ranges.add(a.range, b.range), carry.range)


def add_with_carry(a: Value, b: Value, carry: Value) -> Value:
    """The low word of a sum of uint32."""
    if fits(_sum_range(a, b, carry), U32):
        return add(a, add(b, carry))
    tops = a if b.high < _TOP else b if a.high < _TOP else a ^ b
    return _low_sum(a, b, carry) ^ (tops & _TOP)


def carry_out(a: Value, b: Value, carry: Value) -> Value:
    if fits(_sum_range(a, b, carry), U32):
        return ZERO
    below = _low_sum(a, b, carry)
    if min(a.high, b.high) < _TOP:
        return ((a if b.high < _TOP else b) & below) >> 31
    return ((a & b) | ((a ^ b) & below)) >> 31


def subtract(a: Value, b: Value) -> Value:
    result = ranges.subtract(a.range, b.range)
    if simple := _in_float32(Chip.SUBTRACT, a, b, result):
        return simple
    if a.dtype is S32 and (b.number is not None or (fits(result, S32) and b.low > -_TOP)):
        return add(a, multiply(b, constant(-1, S32)))
    return bitcast(add_with_carry(unsigned(a), ~unsigned(b), ONE), a.dtype)


def multiply(a: Value, b: Value) -> Value:
    if a.number is not None:
        if b.number is not None:
            return constant(int(a.number) * int(b.number), a.dtype)
        a, b = b, a
    result = ranges.multiply(a.range, b.range)
    if simple := _in_float32(Chip.MULTIPLY, a, b, result):
        return simple
    if b.number is not None and b.number > 0 and int(b.number).bit_count() == 1:
        return a << int(b.number).bit_length() - 1
    if a.dtype.bits == 32 and fits(result, a.dtype):
        return exact(Chip.EXACT_MULTIPLY, a, b)
    if a.dtype.bits < 32:
        return convert(multiply(cast(unsigned(a), U32), cast(unsigned(b), U32)), a.dtype)
    return bitcast(long_multiply(unsigned(a), unsigned(b))[0], a.dtype)


def long_multiply(a: Value, b: Value) -> tuple[Value, Value]:
    """The low and high words of a product of uint32, from 16-bit halves."""
    if a.high * b.high < 1 << 32:
        return multiply(a, b), ZERO
    a_low, a_high, b_low, b_high = a & _HALF, a >> 16, b & _HALF, b >> 16
    bottom = multiply(a_low, b_low)
    first = add(multiply(a_high, b_low), bottom >> 16)
    second = add(multiply(a_low, b_high), first & _HALF)
    high = add(multiply(a_high, b_high), add(first >> 16, second >> 16))
    return (second << 16) | (bottom & _HALF), high


def compare(fn: Chip, a: Value, b: Value) -> Value:
    if min(a.range.magnitude, b.range.magnitude) < ranges.EXACT:
        return native(fn, U8, a, b)
    if fn in (Chip.EQUAL, Chip.NOT_EQUAL):
        return native(fn, U8, a ^ b, 0)
    # Both differences are exact in float32, and the first is either zero or larger than the second.
    return native(fn, U8, (a & ~_HALF) - (b & ~_HALF), (b & _HALF) - (a & _HALF))


def sign_mask(x: Value) -> Value:
    """All ones where the top bit is set."""
    return bitcast(cast(-(signed(x) < 0), _SIGNED[x.dtype.bits]), x.dtype)


def _logical_shift(fn: Chip, x: Value, amount: Value) -> Value:
    operand, amount, width = unsigned(x), unsigned(amount), x.dtype.bits
    if x.low >= 0 and amount.high < width:
        return exact(fn, x, bitcast(amount, x.dtype))
    return bitcast(select(amount < width, exact(fn, operand, amount & width - 1), 0, operand.dtype), x.dtype)


def shift_left(x: Value, amount: Value) -> Value:
    return _logical_shift(Chip.LEFT_SHIFT, x, amount)


def shift_right(x: Value, amount: Value) -> Value:
    return _logical_shift(Chip.RIGHT_SHIFT, x, amount)


def shift_right_arithmetic(x: Value, amount: Value) -> Value:
    mask = sign_mask(x)
    return shift_right(x ^ mask, amount) ^ mask


def popcount(x: Value) -> Value:
    counts, width = unsigned(x), 1
    bits = counts.range.bits
    while width < bits:
        fields = ((1 << x.dtype.bits) - 1) // ((1 << width) + 1)
        counts, width = add(counts & fields, (counts >> width) & fields), width * 2
    return bitcast(counts.within(integers(0, bits)), x.dtype)


def bit_length(x: Value) -> Value:
    """Reads the exponent of the operand as a float, once the bit that could round it up is cleared."""
    x = unsigned(x)
    leading = x if x.range.small else x & ~(x >> 1)
    return maximum((bitcast(cast(leading, F32), U32) >> 23) - 126, 0).within(integers(0, x.dtype.bits))
