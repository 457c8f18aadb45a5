"""Element-wise functions and conversions as HLO defines them."""

import math
from collections.abc import Callable

import numpy as np

from ranvier.base.dtypes import Array, DType
from ranvier.graph.ops import Fn


def widened(x: Array, dtype: DType) -> Array:
    """`x`, whose type is `dtype`, in the type that its arithmetic is done in."""
    return x.astype(np.float32) if dtype.is_float and dtype.bits < 32 else x


def apply(fn: Fn, dtype: DType, *operands: Array) -> Array:
    """`fn` of operands of type `dtype`. A result from narrow floats is not yet rounded."""
    if fn is Fn.SELECT:
        return np.where(operands[0], operands[1], operands[2])
    table = FLOAT_FUNCTIONS if dtype.is_float else _INTEGER_FUNCTIONS
    return np.asarray(table[fn](*(widened(x, dtype) for x in operands)))


def convert(x: Array, source: DType, target: DType) -> Array:
    """Integers wrap. Floats truncate towards zero and saturate, and NaN becomes 0."""
    if source.is_float and target.is_integer:
        return saturated(np.trunc(np.nan_to_num(x.astype(np.float64), nan=0.0)), target)
    if target.bits < 32 and target.is_float and source.bits < 32:
        x = x.astype(np.float32)  # Not every pair of narrow types has a direct cast.
    return x.astype(target.numpy, copy=False)


def saturated(whole: Array, target: DType) -> Array:
    """Whole float64 numbers as the nearest integers of type `target`."""
    limits = np.iinfo(target.value)
    too_high = whole >= float(limits.max)
    inside = np.where(too_high, 0, np.maximum(whole, float(limits.min))).astype(target.numpy)
    return np.where(too_high, np.array(limits.max, target.numpy), inside)


def unsigned(x: Array) -> Array:
    return np.asarray(x).view(f"u{x.dtype.itemsize}")


def _divide(x: Array, y: Array) -> Array:
    divisor = np.where(y == 0, np.ones_like(y), y)
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, divisor)) // divisor)


def _remainder(x: Array, y: Array) -> Array:
    return np.where(y == 0, x, np.fmod(x, y))


def _power(base: Array, exponent: Array) -> Array:
    negative = exponent < 0
    result = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), np.zeros_like(base), result)


def shift_left(x: Array, amount: Array) -> Array:
    return np.asarray(unsigned(x) << unsigned(amount)).view(x.dtype)  # NumPy, like HLO, gives 0 past the width.


def shift_right_logical(x: Array, amount: Array) -> Array:
    return np.asarray(unsigned(x) >> unsigned(amount)).view(x.dtype)


def _shift_right_arithmetic(x: Array, amount: Array) -> Array:
    signed = f"i{x.dtype.itemsize}"
    capped = np.minimum(unsigned(amount), 8 * x.dtype.itemsize - 1).astype(signed)
    return np.asarray(x.view(signed) >> capped).view(x.dtype)


def _count_leading_zeros(x: Array) -> Array:
    smeared = unsigned(x)
    for step in range(x.dtype.itemsize.bit_length() + 2):
        smeared = smeared | smeared >> (1 << step)
    return np.asarray(np.bitwise_count(~smeared))


def _maximum(x: Array, y: Array) -> Array:
    return np.where((x == 0) & (y == 0), x + y, np.maximum(x, y))  # The sum orders -0 below +0.


def _round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _each(function: Callable[[float], float], x: Array) -> Array:
    return np.fromiter(map(function, np.ravel(x).tolist()), np.float64, np.size(x)).reshape(np.shape(x))


def _normal_cdf(x: Array) -> Array:
    return 0.5 * _each(math.erfc, x.astype(np.float64) * -math.sqrt(0.5))


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x.astype(np.float64))))


def _gelu_tanh(x: Array) -> Array:
    x = x.astype(np.float64)
    return np.asarray(x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _gelu_gradient(x: Array) -> Array:
    x = x.astype(np.float64)
    return np.asarray(_normal_cdf(x) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))


_SHARED_FUNCTIONS: dict[Fn, Callable[..., Array]] = {
    Fn.ADD: np.add,
    Fn.SUBTRACT: np.subtract,
    Fn.MULTIPLY: np.multiply,
    Fn.EQUAL: np.equal,
    Fn.NOT_EQUAL: np.not_equal,
    Fn.LESS: np.less,
    Fn.LESS_EQUAL: np.less_equal,
    Fn.GREATER: np.greater,
    Fn.GREATER_EQUAL: np.greater_equal,
    Fn.NEGATE: np.negative,
    Fn.ABS: np.abs,
}

_INTEGER_FUNCTIONS: dict[Fn, Callable[..., Array]] = {
    **_SHARED_FUNCTIONS,
    Fn.DIVIDE: _divide,
    Fn.REMAINDER: _remainder,
    Fn.MAXIMUM: np.maximum,
    Fn.MINIMUM: np.minimum,
    Fn.POWER: _power,
    Fn.AND: np.bitwise_and,
    Fn.OR: np.bitwise_or,
    Fn.XOR: np.bitwise_xor,
    Fn.NOT: np.invert,
    Fn.SHIFT_LEFT: shift_left,
    Fn.SHIFT_RIGHT_LOGICAL: shift_right_logical,
    Fn.SHIFT_RIGHT_ARITHMETIC: _shift_right_arithmetic,
    Fn.SIGN: np.sign,
    Fn.POPCOUNT: lambda x: np.bitwise_count(unsigned(x)),
    Fn.COUNT_LEADING_ZEROS: _count_leading_zeros,
}

FLOAT_FUNCTIONS: dict[Fn, Callable[..., Array]] = {
    **_SHARED_FUNCTIONS,
    Fn.DIVIDE: np.divide,
    Fn.REMAINDER: np.fmod,
    Fn.MAXIMUM: _maximum,
    Fn.MINIMUM: lambda x, y: -_maximum(-x, -y),
    Fn.POWER: np.power,
    Fn.ATAN2: np.arctan2,
    Fn.SIGN: lambda x: np.copysign(np.sign(x), x),
    Fn.FLOOR: np.floor,
    Fn.CEIL: np.ceil,
    Fn.ROUND_HALF_EVEN: np.rint,
    Fn.ROUND_HALF_AWAY: _round_half_away,
    Fn.EXP: np.exp,
    Fn.EXPM1: np.expm1,
    Fn.LOG: np.log,
    Fn.LOG1P: np.log1p,
    Fn.SQRT: np.sqrt,
    Fn.RSQRT: lambda x: 1 / np.sqrt(x.astype(np.float64)),
    Fn.CBRT: np.cbrt,
    Fn.SIN: np.sin,
    Fn.COS: np.cos,
    Fn.TAN: np.tan,
    Fn.TANH: np.tanh,
    Fn.ERF: lambda x: _each(math.erf, x),
    Fn.SIGMOID: _sigmoid,
    Fn.SILU: lambda x: x * _sigmoid(x),
    Fn.MISH: lambda x: x * np.tanh(np.logaddexp(x.astype(np.float64), 0)),
    Fn.GELU: lambda x: x * _normal_cdf(x),
    Fn.GELU_TANH: _gelu_tanh,
    Fn.GELU_GRADIENT: _gelu_gradient,
}


NARROWING_ADVICE = "Use float32 there, or accept its precision with --narrow-float64 (narrow_float64=True)."


def narrows_exactly(x: Array) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(x.astype(np.float32), x, equal_nan=True)
