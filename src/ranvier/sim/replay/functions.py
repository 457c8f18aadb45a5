"""The engines' operators and activation functions, on float32 or on bit patterns."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ranvier.sim.dtypes import Array
from ranvier.sim.replay.alerts import taint
from ranvier.sim.replay.convert import highest, lowest
from ranvier.target.ranges import VALID_INPUTS

Function = Callable[..., Array]


def _shift(ufunc: np.ufunc) -> Function:
    def shift(value: Array, count: Any, out: Array) -> Array:
        too_far = np.greater_equal(count, 8 * out.itemsize)
        if too_far.any():
            taint(np.broadcast_to(too_far, out.shape), "a shift by the element's width or more")
        result: Array = ufunc(value, count, out=out)
        return result

    return shift


def _rsqrt(x: Array, out: Array) -> Array:
    return np.reciprocal(np.sqrt(x, out=out), out=out)


UFUNCS: dict[str, np.ufunc] = {
    name: getattr(np, name)
    for group in (
        ("add", "subtract", "multiply", "maximum", "minimum", "power"),
        ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal"),
        ("logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"),
    )
    for name in group
}
OPERATORS: dict[str, Function] = {
    **UFUNCS,
    "left_shift": _shift(np.left_shift),
    "right_shift": _shift(np.right_shift),
    "invert": lambda x, _, out: np.invert(x, out=out),
    "abs": lambda x, _, out: np.abs(x, out=out),
    "reciprocal": lambda x, _, out: np.reciprocal(x, out=out),
    "rsqrt": lambda x, _, out: _rsqrt(x, out),
}
"""Each is called as `f(left, right, out=...)`."""

IDENTITIES = {"add": 0.0, "subtract": 0.0, "multiply": 1.0, "maximum": -math.inf, "minimum": math.inf}

_ERF_FIT = (1.418526228e-07, -5.668483153e-06, 8.763737749e-05, -6.197848041e-04, -1.918306186e-04, 0.1027690557)
_ERF_SERIES = (*_ERF_FIT, 1.128379274)
"""erf(x) = tanh(x p(x^2)) to a relative 1e-7: a minimax fit on [0, 4], beyond which p keeps growing."""
_GELU_SERIES = tuple(-math.sqrt(2) * c / 2**power for power, c in zip(range(6, -1, -1), _ERF_SERIES, strict=True))
_GELU_TANH_SERIES = tuple(-2 * math.sqrt(2 / math.pi) * c for c in (0.044715, 1.0))
_GELU_SLOPE = 1.702


def _odd_polynomial(x: Array, series: tuple[float, ...]) -> Array:
    square = np.square(x)
    total: Array = square * series[0]
    for coefficient in series[1:-1]:
        total += coefficient
        total *= square
    total += series[-1]
    total *= x
    return total


def _over_one_plus_exp(numerator: Any, exponent: Array, out: Array) -> Array:
    """Overwrites `exponent`."""
    np.exp(exponent, out=exponent)
    exponent += 1
    result: Array = np.divide(numerator, exponent, out=out)
    return result


def _sigmoid(x: Array, out: Array) -> Array:
    return _over_one_plus_exp(1.0, -x, out)


def _softplus(x: Array, out: Array) -> Array:
    result: Array = np.add(np.maximum(x, 0), np.log1p(np.exp(-np.abs(x))), out=out)
    return result


def _silu_dx(x: Array, out: Array) -> Array:
    gate = _sigmoid(x, np.empty_like(x))
    result: Array = np.multiply(gate, 1 + x * (1 - gate), out=out)
    return result


def _gelu_dx(x: Array, out: Array) -> Array:
    slope = x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    result: Array = np.add(_over_one_plus_exp(1.0, _odd_polynomial(x, _GELU_SERIES), out), slope, out=out)
    return result


ACTIVATIONS: dict[str, Function] = {
    "copy": np.positive,
    **{name: getattr(np, name) for name in ("square", "abs", "sign", "exp", "log", "sqrt", "tanh", "sin", "arctan")},
    "reciprocal": np.reciprocal,
    "rsqrt": _rsqrt,
    "relu": lambda x, out: np.maximum(x, 0, out=out),
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "mish": lambda x, out: np.multiply(x, np.tanh(_softplus(x, np.empty_like(x))), out=out),
    "silu": lambda x, out: _over_one_plus_exp(x, -x, out),
    "silu_dx": _silu_dx,
    "erf": lambda x, out: np.tanh(_odd_polynomial(x, _ERF_SERIES), out=out),
    "erf_dx": lambda x, out: np.multiply(np.exp(-x * x), 2 / math.sqrt(math.pi), out=out),
    "gelu": lambda x, out: _over_one_plus_exp(x, _odd_polynomial(x, _GELU_SERIES), out),
    "gelu_dx": _gelu_dx,
    "gelu_apprx_tanh": lambda x, out: _over_one_plus_exp(x, _odd_polynomial(x, _GELU_TANH_SERIES), out),
    "gelu_apprx_sigmoid": lambda x, out: _over_one_plus_exp(x, -_GELU_SLOPE * x, out),
    "gelu_apprx_sigmoid_dx": lambda x, out: _silu_dx(_GELU_SLOPE * x, out),
}
"""Each is called as `f(x, out)`, where `out` may be `x`."""


def check_range(function: str, x: Array) -> None:
    low, high = VALID_INPUTS[function]
    values = np.abs(x) if function == "reciprocal" else x
    if not (low <= lowest(values, None) and highest(values, None) <= high):
        outside = (values < low) | (values > high)
        if outside.any():
            valid = f"{'magnitudes ' if function == 'reciprocal' else ''}[{low:.4g}, {high:.4g}]"
            taint(outside, f"nl.{function} of {x[outside][0]:g}, outside its range of {valid}", invalid=True)
