"""Functions whose result is exact wherever the true one is a float32, as 3 is for the root of 9.

The chip's activations are good to about 1e-5, so these correct what they give. They are used where that can be seen.
"""

from collections.abc import Callable

from ranvier.graph import ranges
from ranvier.graph.legalize import exponentials, trigonometry
from ranvier.graph.legalize.quotients import divide_precisely, reciprocal
from ranvier.graph.legalize.rounding import halves, nearest
from ranvier.graph.legalize.values import F32, S32, Value, cast, clamp, constant, maximum, minimum, native, select
from ranvier.graph.ops import Chip, Fn
from ranvier.graph.ranges import INF

_CORRECTED_ROOTS = 2.0**-100, 2.0**126
"""Here no partial product of a root with itself overflows or underflows."""
_EXPONENT_BITS = 8


def sqrt(x: Value) -> Value:
    """One step of Newton's method, with an exact residual."""
    estimate = exponentials.sqrt(x)
    safe = (x > _CORRECTED_ROOTS[0]) & (x < _CORRECTED_ROOTS[1])
    root = select(safe, estimate, 1)
    leading, trailing = halves(root)
    residual = ((select(safe, x, 1) - leading * leading) - leading * trailing * 2) - trailing * trailing
    return select(safe, root + residual * (reciprocal(root) * 0.5), estimate).within(estimate.range)


def rsqrt(x: Value) -> Value:
    return divide_precisely(constant(1), sqrt(x))


def cbrt(x: Value) -> Value:
    estimate = exponentials.cbrt(x)
    whole = nearest(estimate)
    return select((whole * whole * whole).equals(x), whole, estimate)


def power(x: Value, y: Value) -> Value:
    """A small whole power is a product of repeated squares."""
    estimate = exponentials.power(x, y)
    if y.number in (0.5, -0.5):
        return sqrt(x) if y.number == 0.5 else rsqrt(x)
    if y.number is not None or exponentials.is_binary_base(x):
        return estimate if y.range.whole or y.number is None else select(x.equals(1), 1, estimate)
    usable = nearest(y).equals(y) & (abs(y) < 1 << _EXPONENT_BITS)
    count = cast(select(usable, abs(y), 0).within(ranges.integers(0, (1 << _EXPONENT_BITS) - 1)), S32)
    product, square = constant(1), x
    for place in range(count.range.bits):
        product, square = product * select((count & 1 << place) > 0, square, 1), square * square
    estimate = select(x.equals(1), 1, estimate)
    if y.low < 0:
        # A reciprocal of infinity would lose the results that are subnormal.
        usable, product = usable & ((y >= 0) | (abs(product) < INF)), select(y < 0, reciprocal(product), product)
    return select(usable, product, estimate)


def _saturating(fn: Chip, limit: float) -> Callable[[Value], Value]:
    """For an odd function that is 1 in float32 from `limit` on."""
    return lambda x: clamp(native(fn, F32, x) * maximum((abs(x) >= limit) * 2, 1), -1, 1)


def sigmoid(x: Value) -> Value:
    """Also keeps to the right side of one half, which is where a classifier decides."""
    estimate = minimum(native(Chip.SIGMOID, F32, x) * maximum((x >= 17.5) * 2, 1), 1)
    return select(x > 0, maximum(estimate, 0.5), select(x.equals(0), 0.5, minimum(estimate, 0.5)))


FUNCTIONS: dict[Fn, Callable[..., Value]] = {
    Fn.DIVIDE: divide_precisely,
    Fn.SQRT: sqrt,
    Fn.RSQRT: rsqrt,
    Fn.CBRT: cbrt,
    Fn.POWER: power,
    Fn.EXP: lambda x: select(x.equals(0), 1, exponentials.exp(x)),
    Fn.SIN: lambda x: clamp(trigonometry.sin(x), -1, 1),
    Fn.COS: lambda x: select(x.equals(0), 1, clamp(trigonometry.cos(x), -1, 1)),
    Fn.TANH: _saturating(Chip.TANH, 9.1),
    Fn.ERF: _saturating(Chip.ERF, 4.0),
    Fn.SIGMOID: sigmoid,
}
