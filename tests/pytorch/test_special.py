"""Special functions and factorisations, beyond the sizes and ranges of OpInfo's samples, with rough activations."""

import pytest
import torch
from torch import linalg, special

import ranvier.torch
from ranvier import InputError
from tests.pytorch.support import assert_same
from tests.pytorch.test_exactness import results

POSITIVE = torch.logspace(-6, 4, 301)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "floor"),
    [
        *((f"bessel_{kind}{order}", 3e-5) for kind in "jy" for order in (0, 1)),
        *((f"{scaled}modified_bessel_k{order}", 1e-36) for scaled in ("", "scaled_") for order in (0, 1)),
        ("airy_ai", 1e-4),
    ],
)
def test_bessel_functions(name, floor):
    function = getattr(special, name)
    x = torch.cat([-POSITIVE[:230], POSITIVE]) if "_j" in name or "airy" in name else POSITIVE
    torch.testing.assert_close(results(function, x)[0].double(), function(x.double()), rtol=2e-4, atol=floor)


@pytest.mark.slow
def test_incomplete_gamma_functions_and_zeta():
    a = POSITIVE[120::6, None]
    x = a * torch.tensor([0.01, 0.3, 0.69, 0.71, 0.9, 0.99, 1, 1.01, 1.1, 1.29, 1.31, 2, 10, 100])
    for function in special.gammainc, special.gammaincc:
        expected = function(a.double(), x.double())
        torch.testing.assert_close(results(function, a, x)[0].double(), expected, rtol=0, atol=1e-3)
    power, start = torch.tensor([[2.0], [3], [8], [25]]), torch.tensor([-300.25, -1.7, -0.2, 0.1, 1, 7, 1000])
    torch.testing.assert_close(*results(special.zeta, power, start), rtol=3e-3, atol=1e-30)


def test_a_polynomial_whose_degree_is_data():
    assert_same(*results(special.legendre_polynomial_p, torch.linspace(-1, 1, 5), torch.arange(-1, 7)[:, None]), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 2), (2, 21, 33)])
def test_factorisations(shape):
    def factorise(a):
        square = a @ a.mT - 1
        values = linalg.svdvals(a * 1e30) / 1e30, linalg.eigvalsh(square)
        return *values, linalg.pinv(a), *linalg.qr(a), linalg.matrix_exp(square / 9)

    assert_same(*results(factorise, torch.randn(shape)), 1e-4)


def test_vectors_of_arbitrary_sign_are_refused_and_the_values_are_not():
    a = torch.randn(2, 2)
    with pytest.raises(InputError, match="arbitrary sign"):
        ranvier.torch.trace(lambda a: linalg.svd(a).U, a)
    assert_same(*results(lambda a: linalg.svd(a).S, a))
