"""Bessel functions, and Airy's. Their coefficients are worked out here, from their series and integrals."""

import math
from functools import partial

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor

from ranvier.base.dtypes import Array
from ranvier.frontends.torch.decompositions.elementary import Formula, polynomial, real_function
from ranvier.frontends.torch.registry import aten

_WAVES_START = 8.0
"""From here on, Hankel's expansion reaches the precision of float32."""
_DECAY_START = 2.0
"""Beyond this, the series of K cancels."""
_SERIES_TERMS = 24


def _hankel_terms(order: float) -> list[float]:
    return [math.prod((4 * order**2 - (2 * j + 1) ** 2) / (8 * j + 8) for j in range(k)) for k in range(10)]


def _clenshaw(x: Tensor, series: Chebyshev) -> Tensor:
    low, high = map(float, series.domain)
    twice = (x - (low + high) / 2) * (4 / (high - low))
    total, previous = torch.zeros_like(x), torch.zeros_like(x)
    for coefficient in series.coef[:0:-1].tolist():
        total, previous = twice * total - previous + coefficient, total
    return twice / 2 * total - previous + float(series.coef[0])


def _power_series(x: Tensor, coefficients: list[float], low: float, high: float) -> Tensor:
    """Chebyshev's basis spares float32 the cancellation between the terms."""
    return _clenshaw(x, Polynomial(coefficients).convert(domain=[low, high], kind=Chebyshev).trim(1e-9))


def _series(x: Tensor, order: int, sign: int, limit: float) -> tuple[Tensor, Tensor]:
    """J, or I if `sign` is 1, and the series that Y or K has beside its multiple of that."""
    terms = [sign**k / (math.factorial(k) * math.factorial(k + order)) for k in range(_SERIES_TERMS)]
    digammas = [sum(1 / j for j in range(1, k + 1)) - np.euler_gamma for k in range(_SERIES_TERMS + 1)]
    weighted = [term * (digammas[k] + digammas[k + order]) for k, term in enumerate(terms)]
    first, second = (_power_series(x * x / 4, each, 0, limit**2 / 4) * (x / 2) ** order for each in (terms, weighted))
    return first, second


def _waves(x: Tensor, order: float) -> tuple[Tensor, Tensor]:
    """J and Y of a large operand. The phase is turned afterwards, since subtracting it would round the operand."""
    terms, inverse = _hankel_terms(order), 1 / x
    even, odd = polynomial(-inverse * inverse, terms[::2]), polynomial(-inverse * inverse, terms[1::2]) * inverse
    phase = (order / 2 + 0.25) * math.pi
    cosine = x.cos() * math.cos(phase) + x.sin() * math.sin(phase)
    sine = x.sin() * math.cos(phase) - x.cos() * math.sin(phase)
    amplitude = x.rsqrt() * math.sqrt(2 / math.pi)
    return amplitude * (even * cosine - odd * sine), amplitude * (even * sine + odd * cosine)


def first_kind(order: int, x: Tensor) -> Tensor:
    near = _series(x.clamp(-_WAVES_START, _WAVES_START), order, -1, _WAVES_START)[0]
    far = _waves(x.abs().clamp(min=_WAVES_START), order)[0]
    return torch.where(x.abs() < _WAVES_START, near, far * x.sign() if order else far)


def second_kind(order: int, x: Tensor) -> Tensor:
    small = torch.where(x <= 0, 1, x.clamp(max=_WAVES_START))
    regular, rest = _series(small, order, -1, _WAVES_START)
    near = (2 * (small / 2).log() * regular - rest - (2 / small if order else 0)) / math.pi
    value = torch.where(x < _WAVES_START, near, _waves(x.clamp(min=_WAVES_START), order)[1])
    return torch.where(x < 0, math.nan, torch.where(x == 0, -math.inf, value))


def _scaled_decay(x: Tensor, order: float) -> Tensor:
    """exp(x) K(order, x) from `_DECAY_START` on: a polynomial in 1 / x, through values of its integral."""

    def integral(inverses: Array) -> Array:
        steps = np.arange(-40, 41)[:, None] / 4
        angles = steps * np.sqrt(inverses)
        sums: Array = (np.exp((1 - np.cosh(angles)) / inverses) * np.cosh(order * angles)).sum(0) / 8
        return sums

    return _clenshaw(1 / x, Chebyshev.interpolate(integral, 7, [0, 1 / _DECAY_START])) * x.rsqrt()


def decaying(order: int, is_scaled: bool, x: Tensor) -> Tensor:
    small, large = torch.where(x <= 0, 1, x.clamp(max=_DECAY_START)), x.clamp(min=_DECAY_START)
    regular, rest = _series(small, order, 1, _DECAY_START)
    near = rest / 2 - (small / 2).log() * regular
    near, far = 1 / small - near if order else near, _scaled_decay(large, order)
    near, far = (near * small.exp(), far) if is_scaled else (near, far * (-large).exp())
    return torch.where(x < 0, math.nan, torch.where(x == 0, math.inf, torch.where(x < _DECAY_START, near, far)))


for _order in 0, 1:
    real_function(getattr(aten, f"special_bessel_j{_order}"))(partial(first_kind, _order))
    real_function(getattr(aten, f"special_bessel_y{_order}"))(partial(second_kind, _order))
    real_function(getattr(aten, f"special_modified_bessel_k{_order}"))(partial(decaying, _order, False))
    real_function(getattr(aten, f"special_scaled_modified_bessel_k{_order}"))(partial(decaying, _order, True))


@real_function(aten.special_airy_ai)
def airy(x: Tensor) -> Tensor:
    """Its series near zero, and on either side a Bessel function of the order 1/3."""
    low, high = -((1.5 * _WAVES_START) ** (2 / 3)), (1.5 * _DECAY_START) ** (2 / 3)
    terms = [3 ** (-2 / 3) / math.gamma(2 / 3), -(3 ** (-1 / 3)) / math.gamma(1 / 3), 0]
    for k in range(3, 3 * _SERIES_TERMS):
        terms.append(terms[k - 3] / (k * (k - 1)))
    size = x.abs().clamp(high, 1e20)
    estimate = size.rsqrt()
    root = size * estimate * (1.5 - 0.5 * size * estimate * estimate)  # The phase needs a better root than the chip's.
    operand = size * root * (2 / 3)
    first, second = _waves(operand.clamp(min=_WAVES_START), 1 / 3)
    left = (first - second / math.sqrt(3)) / 2
    right = _scaled_decay(operand, 1 / 3) * (-operand).exp() / (math.pi * math.sqrt(3))
    outside = root * torch.where(x < 0, left, right)
    value = torch.where((x < low) | (x > high), outside, _power_series(x.clamp(low, high), terms, low, high))
    return torch.where(x.isinf(), math.nan, value)


@real_function(aten.special_spherical_bessel_j0)
def spherical_bessel(x: Tensor) -> Tensor:
    usual = torch.where((x.abs() < 1e-4) | x.isinf(), 1, x)
    return torch.where(x.isinf(), 0, torch.where(x.abs() < 1e-4, 1, usual.sin() / usual))


_MODIFIED_SWITCH = 9.0


def _scaled_bessel(x: Tensor, order: int) -> Tensor:
    """exp(-|x|) I(order, |x|): the power series near zero, and beyond that the asymptotic one."""
    near, far = x.abs().clamp(max=_MODIFIED_SWITCH), x.abs().clamp(min=_MODIFIED_SWITCH)
    powers = [(_MODIFIED_SWITCH / 2) ** (2 * k) / (math.factorial(k) * math.factorial(k + order)) for k in range(17)]
    terms = [(-1) ** k * term for k, term in enumerate(_hankel_terms(order)[:8])]
    series = polynomial((near / _MODIFIED_SWITCH) ** 2, powers) * (near / 2) ** order * (-near).exp()
    return torch.where(x.abs() < _MODIFIED_SWITCH, series, polynomial(1 / far, terms) * (2 * math.pi * far).rsqrt())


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
