"""HLO's `convert` and `bitcast-convert` between any two types."""

from ranvier.base.dtypes import DType
from ranvier.graph import ranges
from ranvier.graph.legalize import integers, pairs, values
from ranvier.graph.legalize.integers import STORAGE, Lowered, Wide
from ranvier.graph.legalize.pairs import Pair
from ranvier.graph.legalize.rounding import bits, truncate
from ranvier.graph.legalize.values import F32, U32, Value, cast, clamp, maximum, minimum, select
from ranvier.graph.ranges import LIMITS

_BIAS_GAP = 1023 - 127


def convert(x: Lowered, source: DType, dtype: DType) -> Lowered:
    if dtype is DType.PRED:
        return integers.rough(x).differs(0)
    if isinstance(x, Wide):
        return cast(_wide_to_float(x), STORAGE[dtype]) if dtype.is_float else integers.convert(x, dtype)
    if dtype.is_float:
        # The engines convert as they read, so a conversion that changes no value waits until a type is required.
        return x if ranges.holds(STORAGE[dtype], x.dtype, x.range) else cast(x, STORAGE[dtype])
    return _to_integer(x, dtype) if source.is_float else integers.convert(x, dtype)


def _wide_to_float(x: Wide) -> Value:
    if x.range.low >= 0:
        result = pairs.to_float(x.pair)
    else:
        negative = pairs.is_negative(x.pair)
        magnitude = pairs.negate_if(negative, x.pair).within(ranges.absolute(x.range))
        result = pairs.to_float(magnitude) * (negative * -2 + 1)
    return result.within(ranges.rounded(x.range, F32))


def _to_integer(x: Value, dtype: DType) -> Lowered:
    """Truncates and saturates. NaN gives zero."""
    if x.range.nan:
        x = select(x.equals(x), x, 0).within(x.range.join(ranges.integers(0, 0))._replace(nan=False))
    whole = truncate(x if dtype.is_signed else maximum(x, 0))
    limits = LIMITS[dtype]
    known = ranges.integers(*(int(min(max(bound, limits.low), limits.high)) for bound in whole.range[:2]))
    if not integers.is_wide(dtype, known):
        return cast(whole, STORAGE[dtype]).within(known)
    negative = whole < 0
    pair = pairs.negate_if(negative, pairs.from_float(minimum(abs(maximum(whole, limits.low)), 2.0**64 - 2.0**40)))
    pair = pairs.select(whole >= limits.high + 1, pairs.of_number(int(limits.high)), pair)
    return integers.with_rough(integers.from_pair(pair, dtype, known), whole)


def bitcast(x: Lowered, source: DType, dtype: DType) -> Lowered:
    if dtype is DType.PRED:
        return convert(bitcast(x, source, DType.U8), DType.U8, dtype)
    if source.is_integer and dtype.is_integer:
        return integers.convert(x, dtype)
    if dtype is DType.F64:
        return _from_float64_bits(integers.as_pair(x))
    assert isinstance(x, Value)
    if source is DType.F64:
        return integers.from_pair(_float64_bits(x), dtype, LIMITS[dtype])
    return values.bitcast(cast(x, STORAGE[source]), dtype)


def _float64_bits(x: Value) -> Pair:
    """The bits of the float64 with the same value."""
    subnormal = abs(x) < ranges.SMALLEST_NORMAL
    word = bits(x * maximum(subnormal * 2.0**24, 1))
    field = (word >> 23) & 0xFF
    exponent = select(field.equals(0), 0, select(field.equals(0xFF), 0x7FF, field + _BIAS_GAP - subnormal * 24), U32)
    return Pair(word << 29, (word & 1 << 31) | (exponent << 20) | ((word >> 3) & 0xFFFFF))


def _from_float64_bits(x: Pair) -> Value:
    """Drops the bits that float32 lacks, so that a number below 2 stays below 2, as random numbers need."""
    field = (x.high >> 20) & 0x7FF
    exponent = cast(clamp(field - _BIAS_GAP, 0, 0xFF), U32)
    fraction = ((x.high & 0xFFFFF) << 3) | (x.low >> 29)
    representable = ((exponent > 0) & (exponent < 0xFF)) | field.equals(0x7FF)
    return values.bitcast((x.high & 1 << 31) | (exponent << 23) | select(representable, fraction, 0, U32), F32)
