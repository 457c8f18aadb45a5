"""The gamma function's family: its logarithm and derivatives, its incomplete forms, and Hurwitz's zeta."""

import math
from typing import Any

import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from ranvier.frontends.torch.decompositions.elementary import erfc, polynomial, real_function
from ranvier.frontends.torch.registry import aten

_STIRLING_START = 6
"""From here on, the first terms of Stirling's series reach the precision of float32."""


@real_function(aten.lgamma)
def lgamma(x: Tensor) -> Tensor:
    positive = torch.where(x <= 0, 1 - x, x)
    small = positive.clamp(max=_STIRLING_START)
    rising = math.prod([small + step for step in range(1, _STIRLING_START)], start=small)
    shifts = positive < _STIRLING_START
    z = torch.where(shifts, positive + _STIRLING_START, positive).clamp(max=torch.finfo(torch.float32).max)
    series = polynomial(1 / (z * z), [1 / 12, -1 / 360, 1 / 1260]) / z
    value = (z - 0.5) * (z.log() - 1) + (math.log(2 * math.pi) - 1) / 2 + series - torch.where(shifts, rising, 1).log()
    offset = torch.where(x.isinf(), 0, x) - torch.where(x.isinf(), 0, x).round()
    reflected = math.log(math.pi) - (math.pi * offset).sin().abs().log() - value.clamp(max=1e38)
    return torch.where(x <= 0, reflected, value)


@real_function(aten.digamma)
def digamma(x: Tensor) -> Tensor:
    positive = torch.where(x < 0, 1 - x, x)
    z = positive + _STIRLING_START
    value = z.log() - 0.5 / z - polynomial(1 / (z * z), [0, 1 / 12, -1 / 120, 1 / 252])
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
    total = polynomial(inverse, tail) * inverse**order
    for step in reversed(range(start)):
        total = total + math.factorial(order) * (1 / (positive + step)) ** (order + 1)
    # Each derivative of the cotangent is a polynomial in it.
    derivative = Polynomial([0, 1])
    for _ in range(order):
        derivative = derivative.deriv() * Polynomial([-1, 0, -1])
    offset = torch.where(x < 0, x, 0.5) - torch.where(x < 0, x, 0.0).round()
    cotangent = 1 / (math.pi * torch.where(offset == 0, 0.5, offset)).tan()
    reflected = -total - math.pi ** (order + 1) * polynomial(cotangent, derivative.coef.astype(float).tolist())
    return torch.where(x < 0, torch.where(offset == 0, sign * math.inf, reflected), sign * total)


def _hurwitz(power: Tensor, start: Tensor) -> Tensor:
    """For a power above 1 and a positive start: the first terms, and Euler and Maclaurin's formula for the rest."""
    terms = (start[..., None] + torch.arange(_STIRLING_START + 1)) ** -power[..., None]
    far = start + _STIRLING_START
    power = power.clamp(max=100)  # Beyond, the last term is zero.
    tail, rising = far / (power - 1) + 0.5, power / far
    for k, number in _BERNOULLI.items():
        tail = tail + rising * (number / math.factorial(k))
        rising = rising * ((power + (k - 1)) / far) * ((power + k) / far)
    return terms[..., :-1].sum(-1) + terms[..., -1] * tail


@real_function(aten.special_zeta)
def zeta(power: Tensor | float, start: Tensor | float) -> Tensor:
    """The negative terms of the sum are the difference of two sums of positive ones."""
    x, q = torch.broadcast_tensors(*(torch.as_tensor(each).float() for each in (power, start)))
    is_pole = (q <= 0) & (q == q.floor())
    safe_x, safe_q = torch.where(x <= 1, 2, x), torch.where(is_pole, 0.5, q.clamp(max=1e38))
    is_negative = safe_q < 0
    fraction = torch.where(is_negative, safe_q - safe_q.floor(), safe_q)
    starts = [fraction, torch.where(is_negative, 1 - fraction, 2), torch.where(is_negative, 1 - safe_q, 2)]
    positive, nearest, furthest = _hurwitz(safe_x, torch.stack(starts))
    value = positive + torch.where(safe_x.clamp(max=2**24) % 2 == 1, furthest - nearest, nearest - furthest)
    value = torch.where(is_pole, math.inf, torch.where(is_negative & (x != x.floor()), math.nan, value))
    return torch.where(x == 1, math.inf, torch.where(x < 1, math.nan, value))


_UNIFORM_START = 20
"""From here on, two terms of Temme's expansion reach the precision of float32."""


def _tail_for_small(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """One of the incomplete gamma functions, and whether it is the upper: by a series, or by a continued fraction."""
    near, far = torch.minimum(x, a + 1), torch.maximum(x, a + 1)
    series = (near[..., None] / (a[..., None] + torch.arange(1, 33))).cumprod(-1).sum(-1) + 1
    fraction = far + 41 - a
    for k in range(20, 0, -1):
        fraction = far + (2 * k - 1) - a - k * (k - a) / fraction
    is_upper = x > a + 1
    return (a * x.log() - x - lgamma(a + 1)).exp() * torch.where(is_upper, a / fraction, series), is_upper


def _tail_for_large(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    excess = (x - a) / a
    is_near = excess.abs() < 0.3
    near, far = torch.where(is_near, excess, 0), torch.where(is_near, 1, excess)
    near_eta = near * polynomial(-near, [2 / (k + 2) for k in range(12)]).sqrt()
    far_eta = far.sign() * (2 * (far - torch.where(is_near, 2, x / a).clamp(min=1e-30).log())).sqrt()
    near_terms = polynomial(near_eta, [-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835])
    near_terms = near_terms + polynomial(near_eta, [-1 / 540, -1 / 288, 1 / 378]) / a
    far_terms = 1 / far - 1 / far_eta + (far_eta**-3 - far**-3 - far**-2 - 1 / (12 * far)) / a
    distance = torch.where(is_near, near_eta, far_eta).abs() * (a / 2).sqrt()
    rest = (-distance * distance).exp() * (2 * math.pi * a).rsqrt() * torch.where(is_near, near_terms, far_terms)
    return erfc(distance) / 2 + torch.where(x > a, rest, -rest), x > a


def _incomplete(a: Tensor, x: Tensor, *, upper: bool) -> Tensor:
    a, x = torch.broadcast_tensors(a, x)
    safe_a, safe_x = a.clamp(1e-30, 1e30), x.clamp(1e-38, 1e30)
    small = _tail_for_small(safe_a.clamp(max=_UNIFORM_START), safe_x)
    large = _tail_for_large(safe_a.clamp(min=_UNIFORM_START), safe_x)
    tail, is_upper = (torch.where(a < _UNIFORM_START, *pair) for pair in zip(small, large, strict=True))
    value = torch.where(is_upper == upper, tail, 1 - tail).clamp(0, 1)
    is_none, is_all = (x == 0) | (a == math.inf), (a == 0) | (x == math.inf)
    value = torch.where(is_none, float(upper), torch.where(is_all, float(not upper), value))
    return torch.where((a < 0) | (x < 0) | (is_none & is_all), math.nan, value)


@real_function(aten.igamma)
def lower_incomplete_gamma(a: Tensor, x: Tensor) -> Tensor:
    return _incomplete(a, x, upper=False)


@real_function(aten.igammac)
def upper_incomplete_gamma(a: Tensor, x: Tensor) -> Tensor:
    return _incomplete(a, x, upper=True)
