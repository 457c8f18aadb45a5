"""HLO's element-wise functions on floats."""

import operator
from collections.abc import Callable, Sequence

from ranvier.base.dtypes import DType
from ranvier.graph import ranges
from ranvier.graph.legalize import exactness, exponentials, quotients, rounding, trigonometry
from ranvier.graph.legalize.values import F32, Value, cast, native
from ranvier.graph.ops import COMPARISONS, Chip, Fn

_DIRECT = {
    fn: Chip(fn)
    for fn in (
        *(Fn.ADD, Fn.SUBTRACT, Fn.MULTIPLY, Fn.MAXIMUM, Fn.MINIMUM, Fn.SIGN, *COMPARISONS),
        *(Fn.EXP, Fn.TANH, Fn.ERF, Fn.SIGMOID, Fn.SILU, Fn.MISH, Fn.GELU),
    )
} | {Fn.GELU_TANH: Chip.GELU_APPRX_TANH, Fn.GELU_GRADIENT: Chip.GELU_DX}


def _magnitude(x: Value) -> Value:
    """A range does not say whether a zero is negative."""
    return native(Chip.ABS, F32, x) if x.low == 0 and x.dtype.is_float else abs(x)


_EXPANDED: dict[Fn, Callable[..., Value]] = {
    Fn.NEGATE: operator.neg,
    Fn.ABS: _magnitude,
    Fn.DIVIDE: quotients.divide,
    Fn.REMAINDER: quotients.remainder,
    Fn.FLOOR: rounding.floor,
    Fn.CEIL: rounding.ceil,
    Fn.ROUND_HALF_EVEN: rounding.nearest,
    Fn.ROUND_HALF_AWAY: rounding.nearest_away,
    Fn.POWER: exponentials.power,
    Fn.EXPM1: exponentials.expm1,
    Fn.LOG: exponentials.log,
    Fn.LOG1P: exponentials.log1p,
    Fn.SQRT: exponentials.sqrt,
    Fn.RSQRT: exponentials.rsqrt,
    Fn.CBRT: exponentials.cbrt,
    Fn.SIN: trigonometry.sin,
    Fn.COS: trigonometry.cos,
    Fn.TAN: trigonometry.tan,
    Fn.ATAN2: trigonometry.atan2,
}


def apply(fn: Fn, dtype: DType, args: Sequence[Value], *, exact: bool) -> Value:
    """`dtype` is that of the result. `exact` asks for the true result wherever float32 holds it."""
    if exact and fn in exactness.FUNCTIONS:
        result = exactness.FUNCTIONS[fn](*args)
    elif fn in _DIRECT:
        return native(_DIRECT[fn], dtype, *args)
    else:
        result = _EXPANDED[fn](*args)
    return result if ranges.holds(dtype, result.dtype, result.range) else cast(result, dtype)


def common_type(args: Sequence[Value], dtype: DType) -> DType:
    """The float type of one of the operands if it holds them all, and otherwise `dtype`, which does."""

    def holds(candidate: DType, x: Value) -> bool:
        return ranges.holds(candidate, x.dtype, x.range) if x.number is None else cast(x, candidate).number == x.number

    candidates = [x.dtype for x in args if x.number is None and x.dtype.is_float]
    return next((c for c in dict.fromkeys(candidates) if all(holds(c, x) for x in args)), dtype)
