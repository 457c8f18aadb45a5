"""Operations on the bits of numbers."""

import ml_dtypes

from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph.ir import Node
from ranvier.graph.library.common import element, is_nan, stack, unsigned
from ranvier.graph.ops import Fn


def shift_left(x: Node, amount: int) -> Node:
    return b.apply(Fn.SHIFT_LEFT, x, amount) if amount else x


def shift_right(x: Node, amount: int) -> Node:
    return b.apply(Fn.SHIFT_RIGHT_LOGICAL, x, amount) if amount else x


def split_words(x: Node, dtype: DType) -> list[Node]:
    """The unsigned `x` as words of the narrower unsigned `dtype`, least significant first."""
    return [b.convert(shift_right(x, low), dtype) for low in range(0, x.dtype.bits, dtype.bits)]


def join_words(words: list[Node], dtype: DType) -> Node:
    result = b.convert(words[0], dtype)
    for index, word in enumerate(words[1:], 1):
        result = b.or_(result, shift_left(b.convert(word, dtype), index * word.dtype.bits))
    return result


def bitcast(x: Node, dtype: DType) -> Node:
    """As HLO's `bitcast-convert`: a narrower type adds a last axis, and a wider one takes it away."""
    if x.dtype.bits == dtype.bits:
        return b.bitcast(x, dtype)
    x = b.bitcast(x, unsigned(x.dtype.bits))
    if x.dtype.bits > dtype.bits:
        return b.bitcast(stack(split_words(x, unsigned(dtype.bits)), x.rank), dtype)
    count = dtype.bits // x.dtype.bits
    b.require(x.shape[-1:] == (count,), f"a bitcast to {dtype} needs a last axis of {count}", x)
    return b.bitcast(join_words([element(x, x.rank - 1, i) for i in range(count)], unsigned(dtype.bits)), dtype)


def multiply_high(left: Node, right: Node) -> Node:
    """The upper half of the product of two integers."""
    dtype = left.dtype
    if dtype.bits < 64:
        wide = DType(f"{'' if dtype.is_signed else 'u'}int{2 * dtype.bits}")
        return b.convert(shift_right(b.multiply(b.convert(left, wide), b.convert(right, wide)), dtype.bits), dtype)
    (a_low, a_high), (b_low, b_high) = ((b.and_(x, 2**32 - 1), shift_right(x, 32)) for x in (left, right))
    first = b.add(b.multiply(a_high, b_low), shift_right(b.multiply(a_low, b_low), 32))
    second = b.add(b.multiply(a_low, b_high), b.and_(first, 2**32 - 1))
    high = b.add(b.multiply(a_high, b_high), b.add(shift_right(first, 32), shift_right(second, 32)))
    if not dtype.is_signed:
        return high
    # Read as unsigned, a negative factor is 2**64 too large, which adds the other factor to the upper half.
    return b.subtract(high, b.add(b.select(b.less(left, 0), right, 0), b.select(b.less(right, 0), left, 0)))


def total_order_key(x: Node) -> Node:
    """Integers that compare as `x` does in IEEE's total order: -NaN, -Inf, ..., -0, +0, ..., +Inf, +NaN."""
    if not x.dtype.is_float:
        return x
    x = _as_on_the_chip(x)
    bits = b.bitcast(x, DType(f"int{x.dtype.bits}"))
    sign = b.apply(Fn.SHIFT_RIGHT_ARITHMETIC, bits, x.dtype.bits - 1)
    return b.xor(bits, shift_right(sign, 1))


def reduce_precision(x: Node, exponent_bits: int, mantissa_bits: int) -> Node:
    """As HLO's: rounds to nearest even, overflows to Inf, and flushes what would be subnormal to zero."""
    b.require(x.dtype.is_float and exponent_bits > 0 and mantissa_bits >= 0, "cannot reduce the precision", x)
    narrow = _as_on_the_chip(x)
    info, width = ml_dtypes.finfo(narrow.dtype.numpy), narrow.dtype.bits
    if exponent_bits >= info.nexp and mantissa_bits >= info.nmant:
        return x
    bits = b.bitcast(narrow, unsigned(width))
    sign, magnitude = b.and_(bits, 1 << width - 1), b.and_(bits, (1 << width - 1) - 1)
    if (dropped := info.nmant - mantissa_bits) > 0:
        bias = b.add(b.and_(shift_right(magnitude, dropped), 1), (1 << dropped - 1) - 1)
        magnitude = b.and_(b.add(magnitude, bias), -(1 << dropped))
    if exponent_bits < info.nexp:
        exponent = shift_right(magnitude, info.nmant)
        middle, reach = (1 << info.nexp - 1) - 1, (1 << exponent_bits - 1) - 1
        magnitude = b.select(b.greater(exponent, middle + reach), ((1 << info.nexp) - 1) << info.nmant, magnitude)
        magnitude = b.select(b.less_equal(exponent, middle - reach), 0, magnitude)
    return b.convert(b.select(is_nan(narrow), narrow, b.bitcast(b.or_(sign, magnitude), narrow.dtype)), x.dtype)


def _as_on_the_chip(x: Node) -> Node:
    """The chip holds an f64 as an f32, so those are the bits to work on."""
    return b.convert(x, DType.F32) if x.dtype is DType.F64 else x
