"""Functions of real numbers that the graph has no op for."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from ranvier.frontends.torch.registry import at_least_float32, aten, decomposition

Formula = Callable[..., Tensor]

_STIRLING_START = 6
"""From here on, the first terms of Stirling's series reach the precision of float32."""


def real_function(*targets: Any) -> Callable[[Formula], Formula]:
    """Registers a formula that is computed in float32 or wider. The lowering converts its result to the op's type."""

    def register(formula: Formula) -> Formula:
        @wraps(formula)
        def promoted(*arguments: Any, **keywords: Any) -> Any:
            if any(isinstance(x, Tensor) and x.is_complex() for x in arguments):
                return NotImplemented
            return formula(*(at_least_float32(x) if isinstance(x, Tensor) else x for x in arguments), **keywords)

        decomposition(*targets)(promoted)
        return formula

    return register


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    total = torch.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@real_function(aten.log2)
def log2(x: Tensor) -> Tensor:
    # Powers of two must give whole numbers, because the result is often floored.
    estimate = x.log() / math.log(2)
    whole = estimate.round()
    return torch.where(x == 2.0**whole, whole, estimate)


@real_function(aten.log10)
def log10(x: Tensor) -> Tensor:
    estimate = x.log() / math.log(10)
    whole = estimate.round()
    return torch.where(x == 10.0**whole, whole, estimate)


@real_function(aten.exp2)
def exp2(x: Tensor) -> Tensor:
    return torch.pow(2.0, x)


@real_function(aten.logaddexp)
def logaddexp(x: Tensor, y: Tensor) -> Tensor:
    # Two equal infinities are never subtracted: the runtime reports even a NaN that is not used.
    large, small = torch.maximum(x, y), torch.minimum(x, y)
    return large + (small - torch.where(large.isinf(), 0, large)).exp().log1p()


@real_function(aten.atan)
def atan(x: Tensor) -> Tensor:
    return torch.atan2(x, torch.ones_like(x))


@real_function(aten.hypot)
def hypot(x: Tensor, y: Tensor) -> Tensor:
    large, small = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    ratio = torch.where(large.isinf(), 0, small) / torch.where(large == 0, 1, large)
    return torch.where(x.isinf() | y.isinf(), math.inf, large * (1 + ratio * ratio).sqrt())


@real_function(aten.angle)
def angle(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, (x < 0) * math.pi)


@real_function(aten.round.decimals)
def round_to_decimals(x: Tensor, *, decimals: int) -> Tensor:
    power = 10.0 ** abs(decimals)
    return (x * power).round() / power if decimals >= 0 else (x / power).round() * power


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x²) erfc(x) for x of at least 1.5, by Laplace's continued fraction."""
    tail = x
    for term in range(20, 0, -1):
        tail = x + (term / 2) / tail
    return 1 / (math.sqrt(math.pi) * tail)


@real_function(aten.erfc)
def erfc(x: Tensor) -> Tensor:
    return torch.where(x < 1.5, 1 - x.erf(), (-x * x).exp() * _scaled_tail(x.clamp(min=1.5)))


@real_function(aten.special_erfcx)
def erfcx(x: Tensor) -> Tensor:
    small = x.clamp(max=1.5)
    return torch.where(x < 1.5, (small * small).exp() * (1 - small.erf()), _scaled_tail(x.clamp(min=1.5)))


def _inverse_erfc(tail: Tensor) -> Tensor:
    """For `tail` in (0, 1]: Newton's method on log erfc, which is concave, from the bound erfc(x) <= exp(-x²)."""
    target = tail.log()
    x = (-target).sqrt()
    for _ in range(4):
        scaled = erfcx(x)
        x = x + (scaled.log() - x * x - target) * scaled * (math.sqrt(math.pi) / 2)
    return x


@real_function(aten.erfinv)
def erfinv(y: Tensor) -> Tensor:
    series = y * (math.sqrt(math.pi) / 2) * _polynomial(y * y * math.pi, [1, 1 / 12, 7 / 480, 127 / 40320])
    edge = y.abs() == 1
    general = y.sign() * torch.where(edge, math.inf, _inverse_erfc(torch.where(edge, 1, 1 - y.abs())))
    return torch.where(y.abs() < 0.2, series, general)


@real_function(aten.special_ndtri)
def inverse_normal_distribution(p: Tensor) -> Tensor:
    tail = 2 * torch.minimum(p, 1 - p)
    distance = torch.where(tail == 0, math.inf, _inverse_erfc(torch.where(tail == 0, 1, tail)))
    return math.sqrt(2) * torch.where(p < 0.5, -distance, distance)


@real_function(aten.lgamma)
def lgamma(x: Tensor) -> Tensor:
    positive = torch.where(x <= 0, 1 - x, x)
    small = positive.clamp(max=_STIRLING_START)
    rising = math.prod([small + step for step in range(1, _STIRLING_START)], start=small)
    shifts = positive < _STIRLING_START
    z = torch.where(shifts, positive + _STIRLING_START, positive).clamp(max=torch.finfo(torch.float32).max)
    series = _polynomial(1 / (z * z), [1 / 12, -1 / 360, 1 / 1260]) / z
    value = (z - 0.5) * (z.log() - 1) + (math.log(2 * math.pi) - 1) / 2 + series - torch.where(shifts, rising, 1).log()
    offset = torch.where(x.isinf(), 0, x) - torch.where(x.isinf(), 0, x).round()
    reflected = math.log(math.pi) - (math.pi * offset).sin().abs().log() - value.clamp(max=1e38)
    return torch.where(x <= 0, reflected, value)


@real_function(aten.digamma)
def digamma(x: Tensor) -> Tensor:
    positive = torch.where(x < 0, 1 - x, x)
    z = positive + _STIRLING_START
    value = z.log() - 0.5 / z - _polynomial(1 / (z * z), [0, 1 / 12, -1 / 120, 1 / 252])
    for step in range(_STIRLING_START):
        value = value - 1 / (positive + step)
    offset = torch.where(x < 0, x, 0.5) - torch.where(x < 0, x, 0.0).round()
    reflected = torch.where(offset == 0, math.nan, value - math.pi / (math.pi * offset).tan())
    return torch.where(x < 0, reflected, value)


_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66}
_HIGHEST_POLYGAMMA = 8


@real_function(aten.polygamma, aten.special_polygamma)
def polygamma(order: int, x: Tensor) -> Any:
    """The first terms of its sum and Euler and Maclaurin's formula for the rest, reflected for a negative operand."""
    if order == 0:
        return digamma(x)
    if order > _HIGHEST_POLYGAMMA:
        return NotImplemented
    positive, start = torch.where(x < 0, 1 - x, x), _STIRLING_START + order
    inverse, sign = 1 / (positive + start), (-1) ** (order + 1)
    tail = [math.factorial(order - 1), math.factorial(order) / 2]
    tail += [_BERNOULLI.get(k, 0) * math.factorial(k + order - 1) / math.factorial(k) for k in range(2, 11)]
    total = _polynomial(inverse, tail) * inverse**order
    for step in reversed(range(start)):
        total = total + math.factorial(order) * (1 / (positive + step)) ** (order + 1)
    # Each derivative of the cotangent is a polynomial in it.
    derivative = Polynomial([0, 1])
    for _ in range(order):
        derivative = derivative.deriv() * Polynomial([-1, 0, -1])
    offset = torch.where(x < 0, x, 0.5) - torch.where(x < 0, x, 0.0).round()
    cotangent = 1 / (math.pi * torch.where(offset == 0, 0.5, offset)).tan()
    reflected = -total - math.pi ** (order + 1) * _polynomial(cotangent, derivative.coef.astype(float).tolist())
    return torch.where(x < 0, torch.where(offset == 0, sign * math.inf, reflected), sign * total)


@real_function(aten.special_spherical_bessel_j0)
def spherical_bessel(x: Tensor) -> Tensor:
    usual = torch.where((x.abs() < 1e-4) | x.isinf(), 1, x)
    return torch.where(x.isinf(), 0, torch.where(x.abs() < 1e-4, 1, usual.sin() / usual))


@decomposition(aten.nextafter)
def next_after(x: Tensor, towards: Tensor) -> Any:
    x, towards = (each.to(torch.result_type(x, towards)) for each in (x, towards))
    integer = {2: torch.int16, 4: torch.int32}.get(x.dtype.itemsize)
    if integer is None:
        return NotImplemented
    stepped = x.view(integer) + torch.where((towards > x) == (x > 0), 1, -1).to(integer)
    smallest = torch.where(towards < 0, torch.iinfo(integer).min + 1, 1).to(integer)
    result = torch.where(x == 0, smallest, stepped).view(x.dtype)
    return torch.where(x.isnan(), x, torch.where((x == towards) | towards.isnan(), towards, result))


_BESSEL_SWITCH = 9.0


def _scaled_bessel(x: Tensor, order: int) -> Tensor:
    """exp(-|x|) I(order, |x|): the power series near zero, and beyond that the asymptotic one."""
    near, far = x.abs().clamp(max=_BESSEL_SWITCH), x.abs().clamp(min=_BESSEL_SWITCH)
    powers = [(_BESSEL_SWITCH / 2) ** (2 * k) / (math.factorial(k) * math.factorial(k + order)) for k in range(17)]
    terms = [math.prod(((2 * j + 1) ** 2 - 4 * order**2) / (8 * j + 8) for j in range(k)) for k in range(8)]
    series = _polynomial((near / _BESSEL_SWITCH) ** 2, powers) * (near / 2) ** order * (-near).exp()
    return torch.where(x.abs() < _BESSEL_SWITCH, series, _polynomial(1 / far, terms) * (2 * math.pi * far).rsqrt())


@real_function(aten.special_i0e)
def i0e(x: Tensor) -> Tensor:
    return _scaled_bessel(x, 0)


@real_function(aten.special_i1e)
def i1e(x: Tensor) -> Tensor:
    return _scaled_bessel(x, 1) * x.sign()


def _unscaled(scaled: Formula, x: Tensor) -> Tensor:
    x = x.clamp(-1e3, 1e3)  # Further out the scaled function is zero, and the product would be NaN.
    return scaled(x) * x.abs().exp()


@real_function(aten.i0, aten.special_modified_bessel_i0)
def i0(x: Tensor) -> Tensor:
    return _unscaled(i0e, x)


@real_function(aten.special_i1, aten.special_modified_bessel_i1)
def i1(x: Tensor) -> Tensor:
    return _unscaled(i1e, x)


@decomposition(aten.fmax)
def fmax(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(y.isnan() | (x > y), x, y)


@decomposition(aten.fmin)
def fmin(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(y.isnan() | (x < y), x, y)
