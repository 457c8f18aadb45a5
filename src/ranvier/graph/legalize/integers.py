"""HLO's element-wise functions on integers and predicates, each in the cheapest form that its ranges allow."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ranvier.base.dtypes import DType
from ranvier.graph import ops, ranges
from ranvier.graph.legalize import division, pairs, values, words
from ranvier.graph.legalize.pairs import Pair
from ranvier.graph.legalize.values import F32, S32, U8, U32, Value, cast, constant, native
from ranvier.graph.ops import Chip, Fn
from ranvier.graph.ranges import EXACT, Range, fits

STORAGE = {dtype: dtype for dtype in DType} | {DType.PRED: U8, DType.S64: S32, DType.U64: U32, DType.F64: F32}
"""The type that holds a value on the chip, unless it is `Wide`."""


class Wide(NamedTuple):
    """A 64-bit integer that may not fit 32 bits."""

    pair: Pair
    range: Range
    rough: Value | None = None
    """As `Value.rough`."""


Lowered = Value | Wide
"""A node's value on the chip. An integer has its `STORAGE` type; a float has any type that holds it."""


def is_wide(dtype: DType, known: Range) -> bool:
    return dtype.bits == 64 and dtype.is_integer and not fits(known, STORAGE[dtype])


def as_pair(x: Lowered) -> Pair:
    return x.pair if isinstance(x, Wide) else pairs.extend(x)


def from_pair(pair: Pair, dtype: DType, known: Range) -> Lowered:
    """`known` is the range as a `dtype`."""
    if pair.ceiling <= ranges.LIMITS[dtype].high:
        known = known.meet(ranges.integers(int(pair.high.low) * pairs.WORD + pair.low.low, pair.ceiling))
    if is_wide(dtype, known):
        return Wide(pair.within(known), known)
    return words.convert(pair.low, STORAGE[dtype]).within(known)


def within(x: Lowered, dtype: DType, known: Range) -> Lowered:
    if isinstance(x, Value):
        return x.within(known)
    return with_rough(from_pair(x.pair, dtype, x.range.meet(known)), x.rough)


def with_rough(x: Lowered, stand_in: Value | None) -> Lowered:
    if isinstance(x, Wide):
        return x._replace(rough=stand_in)
    if x.number is None and not x.range.small:
        x.rough = x.rough or stand_in
    return x


def rough(x: Lowered) -> Value:
    """Something for float32 arithmetic to read in place of `x`, where only its values below 2^24 matter."""
    if x.rough is not None:
        return x.rough
    return x if isinstance(x, Value) else pairs.approximate(x.pair, signed=x.range.low < 0)


def of_number(number: int, dtype: DType) -> Lowered:
    known = ranges.wrapped(ranges.integers(number, number), dtype)
    return Wide(pairs.of_number(number), known) if is_wide(dtype, known) else constant(number, STORAGE[dtype])


def convert(x: Lowered, dtype: DType) -> Lowered:
    known = ranges.wrapped(x.range, dtype)
    if isinstance(x, Value) and not is_wide(dtype, known):
        result: Lowered = words.convert(x, STORAGE[dtype])
    else:
        result = from_pair(as_pair(x), dtype, known)
    return with_rough(result, x.rough if known == x.range else None)


def select(predicate: Value, a: Lowered, b: Lowered, dtype: DType) -> Lowered:
    if predicate.number is not None:
        return a if predicate.number else b
    if isinstance(a, Value) and isinstance(b, Value):
        result: Lowered = values.select(predicate, a, b, a.dtype)
    else:
        result = from_pair(pairs.select(predicate, as_pair(a), as_pair(b)), dtype, a.range.join(b.range))
    return with_rough(result, values.select(predicate, rough(a), rough(b)) if a.rough or b.rough else None)


def compare(fn: Chip, a: Lowered, b: Lowered, dtype: DType) -> Value:
    outcome = ranges.ARITHMETIC[fn](a.range, b.range)
    if outcome.low == outcome.high:
        return constant(outcome.low, U8)
    if min(a.range.magnitude, b.range.magnitude) < EXACT:
        return native(fn, U8, rough(a), rough(b))
    if isinstance(a, Value) and isinstance(b, Value):
        return words.compare(fn, a, b)
    return pairs.compare(fn, as_pair(a), as_pair(b), dtype.is_signed)


def _extreme(fn: Fn, a: Lowered, b: Lowered, dtype: DType, known: Range) -> Lowered:
    approximate = native(Chip(fn), F32, rough(a), rough(b))
    if known.magnitude < EXACT:
        return cast(approximate, STORAGE[dtype])
    first = compare(Chip.GREATER_EQUAL if fn is Fn.MAXIMUM else Chip.LESS_EQUAL, a, b, dtype)
    return with_rough(select(first, a, b, dtype), approximate)


def _power(base: Lowered, exponent: Lowered, dtype: DType) -> Lowered:
    """By squaring. A negative exponent gives zero, unless the base is 1 or -1."""
    zero, one = of_number(0, dtype), of_number(1, dtype)
    result, square = one, base
    for place in range(max(exponent.range.bits, 1)):
        word = as_pair(exponent)[place // 32]
        factor = select((word & 1 << place % 32) > 0, square, one, dtype)
        result = apply(Fn.MULTIPLY, dtype, [result, factor])
        square = apply(Fn.MULTIPLY, dtype, [square, square])
    if exponent.range.low >= 0:
        return result
    return select((rough(exponent) < 0) & abs(rough(base)).differs(1), zero, result, dtype)


_WORDS: dict[Fn, Callable[..., Value]] = {
    Fn.ADD: words.add,
    Fn.SUBTRACT: words.subtract,
    Fn.MULTIPLY: words.multiply,
    Fn.DIVIDE: lambda a, b: division.divide_words(a, b)[0],
    Fn.REMAINDER: lambda a, b: division.divide_words(a, b)[1],
    Fn.AND: operator.and_,
    Fn.OR: operator.or_,
    Fn.XOR: operator.xor,
    Fn.NOT: operator.invert,
    Fn.SHIFT_LEFT: words.shift_left,
    Fn.SHIFT_RIGHT_LOGICAL: words.shift_right,
    Fn.SHIFT_RIGHT_ARITHMETIC: words.shift_right_arithmetic,
    Fn.POPCOUNT: words.popcount,
    Fn.COUNT_LEADING_ZEROS: lambda x: cast(x.dtype.bits - words.bit_length(x), x.dtype),
}
_PAIRS: dict[Fn, Callable[..., Pair]] = {
    Fn.ADD: pairs.add,
    Fn.SUBTRACT: pairs.subtract,
    Fn.MULTIPLY: pairs.multiply,
    Fn.AND: lambda a, b: pairs.wordwise(operator.and_, a, b),
    Fn.OR: lambda a, b: pairs.wordwise(operator.or_, a, b),
    Fn.XOR: lambda a, b: pairs.wordwise(operator.xor, a, b),
    Fn.NOT: pairs.invert,
    Fn.SHIFT_LEFT: pairs.shift_left,
    Fn.SHIFT_RIGHT_LOGICAL: pairs.shift_right,
    Fn.SHIFT_RIGHT_ARITHMETIC: pairs.shift_right_arithmetic,
    Fn.POPCOUNT: pairs.popcount,
    Fn.COUNT_LEADING_ZEROS: pairs.count_leading_zeros,
}


def _needs_all_64_bits(fn: Fn, first: Value) -> bool:
    """Whether the result depends on the width, even when it and the operands fit 32 bits."""
    if fn in (Fn.POPCOUNT, Fn.SHIFT_RIGHT_LOGICAL):
        return first.low < 0
    return fn is Fn.COUNT_LEADING_ZEROS or (fn is Fn.SHIFT_RIGHT_ARITHMETIC and first.high >= 1 << 31)


def _arithmetic(fn: Fn, dtype: DType, args: Sequence[Lowered], known: Range) -> Lowered:
    narrow = [x for x in args if isinstance(x, Value)]
    if dtype.bits < 64 or not (len(narrow) < len(args) or is_wide(dtype, known) or _needs_all_64_bits(fn, narrow[0])):
        return _WORDS[fn](*narrow)
    operands = [as_pair(x) for x in args]
    if fn in (Fn.DIVIDE, Fn.REMAINDER):
        results = division.divide_pairs(operands[0], operands[1], args[0].range, args[1].range)
        return from_pair(results[fn is Fn.REMAINDER], dtype, known)
    return from_pair(_PAIRS[fn](*operands), dtype, known)


def apply(fn: Fn, dtype: DType, args: Sequence[Lowered]) -> Lowered:
    """`dtype` is that of the operands."""
    x = args[0]
    if fn in ops.COMPARISONS:
        return compare(Chip(fn), x, args[1], dtype)
    known = ranges.wrapped(ranges.of_integer(fn, dtype, [arg.range for arg in args]), dtype)
    result: Lowered
    if known.low == known.high:
        return of_number(int(known.low), dtype)
    if fn in (Fn.MAXIMUM, Fn.MINIMUM):
        result = _extreme(fn, x, args[1], dtype, known)
    elif fn is Fn.NEGATE:
        result = apply(Fn.SUBTRACT, dtype, [of_number(0, dtype), x])
    elif fn is Fn.SIGN:
        result = cast(values.clamp(rough(x), -1, 1), STORAGE[dtype])
    elif fn is Fn.ABS and x.range.small and x.range.low > ranges.LIMITS[dtype].low:
        result = cast(abs(rough(x)), STORAGE[dtype])
    elif fn is Fn.ABS:
        result = select(rough(x) < 0, apply(Fn.NEGATE, dtype, args), x, dtype)
    elif fn is Fn.POWER:
        result = _power(x, args[1], dtype)
    else:
        result = _arithmetic(fn, dtype, args, known)
    return within(result, dtype, known)


def wrap_negative(index: Lowered, extent: int, dtype: DType) -> Lowered:
    """`index + extent` where the index is negative, which cannot overflow though the bare sum could."""
    offset = select(rough(index) < 0, of_number(extent, dtype), of_number(0, dtype), dtype)
    known = ranges.integers(min(index.range.low + extent, 0), max(index.range.high, extent - 1))
    if isinstance(index, Value) and isinstance(offset, Value) and not index.range.small:
        return values.exact(Chip.EXACT_ADD, index, offset).within(known)
    return within(apply(Fn.ADD, dtype, [index, offset]), dtype, known)


LOGIC = {Fn.ADD: Fn.OR, Fn.MAXIMUM: Fn.OR, Fn.MULTIPLY: Fn.AND, Fn.MINIMUM: Fn.AND, Fn.SUBTRACT: Fn.XOR}
"""What arithmetic means on predicates."""


def apply_to_predicates(fn: Fn, args: Sequence[Lowered]) -> Value:
    if fn is Fn.NOT:
        return rough(args[0]).equals(0)
    result = apply(LOGIC.get(fn, fn), U8, args)
    assert isinstance(result, Value)
    return result & 1
