"""Functions of real numbers that the graph has no op for."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ranvier.frontends.torch.registry import at_least_float32, aten, decomposition

Formula = Callable[..., Tensor]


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


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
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
    series = y * (math.sqrt(math.pi) / 2) * polynomial(y * y * math.pi, [1, 1 / 12, 7 / 480, 127 / 40320])
    edge = y.abs() == 1
    general = y.sign() * torch.where(edge, math.inf, _inverse_erfc(torch.where(edge, 1, 1 - y.abs())))
    return torch.where(y.abs() < 0.2, series, general)


@real_function(aten.special_ndtri)
def inverse_normal_distribution(p: Tensor) -> Tensor:
    tail = 2 * torch.minimum(p, 1 - p)
    distance = torch.where(tail == 0, math.inf, _inverse_erfc(torch.where(tail == 0, 1, tail)))
    return math.sqrt(2) * torch.where(p < 0.5, -distance, distance)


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


@decomposition(aten.fmax)
def fmax(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(y.isnan() | (x > y), x, y)


@decomposition(aten.fmin)
def fmin(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(y.isnan() | (x < y), x, y)


@decomposition(aten.frexp.Tensor)
def frexp(x: Tensor) -> Any:
    if x.dtype is torch.float64:
        return NotImplemented
    x = x.float()
    is_tiny, is_usual = x.abs() < 2.0**-100, x.isfinite() & (x != 0)
    bits = torch.where(is_tiny, x * 2.0**64, x).view(torch.int32)
    exponent = ((bits >> 23) & 0xFF) - torch.where(is_tiny, 126 + 64, 126)
    mantissa = ((bits & ~(0xFF << 23)) | (126 << 23)).view(torch.float32)
    return torch.where(is_usual, mantissa, x), torch.where(is_usual, exponent, 0)


@decomposition(aten.ldexp.Tensor)
def ldexp(x: Tensor, exponent: Tensor) -> Any:
    """With an integer exponent the result may be finite where the power of two is not, so that comes in parts."""
    if not x.is_floating_point() or exponent.is_floating_point() or exponent.is_complex():
        return NotImplemented
    x, exponent = at_least_float32(x), exponent.float()
    last = exponent.clamp(-126, 127)
    middle = (exponent - last).clamp(-126, 127)
    return x * (exponent - last - middle).clamp(-126, 127).exp2() * middle.exp2() * last.exp2()
