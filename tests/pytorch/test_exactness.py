"""Results that eager PyTorch gives exactly, and where it keeps Inf and NaN."""

import math

import pytest
import torch
from torch import nn, tensor
from torch.nn import functional as F

import ranvier.torch
from ranvier import InputError, sim

INF, NAN = math.inf, math.nan
WHOLE = torch.arange(1.0, 130)


def results(model, *inputs, flags=""):
    """Every activation is off by the error that real chips are reported to have."""
    compiled = ranvier.torch.trace(model, inputs, compiler_args=f"--no_cache {flags}")
    with sim.configured(perturb=True), torch.no_grad():
        return compiled(*inputs), model(*inputs)


def assert_equal(model, *inputs, flags=""):
    torch.testing.assert_close(*results(model, *inputs, flags=flags), rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def _nans_are_expected(monkeypatch):
    monkeypatch.setenv("RANVIER_STRICT", "0")


@pytest.mark.parametrize("count", [41, 47, 49])
def test_means_of_equal_numbers(count):
    def statistics(x):
        mean, image = x.mean(1), x[None, None]
        pooled = F.avg_pool2d(image, (1, count)), F.adaptive_avg_pool2d(image, (3, 1))
        return mean, mean.long(), x - mean[:, None], x.var(1), x.std(1), x.sum(1) / (x > 0).sum(1), *pooled

    assert_equal(statistics, tensor([[1.0], [3], [7]]).repeat(1, count))
    assert_equal(lambda x: (x.mean() - 1 >= 0, x.var() == 0), torch.ones(count))


def test_normalising_equal_numbers_gives_zeros():
    assert_equal(lambda x: (F.layer_norm(x, [41]), F.group_norm(x[:, None], 1) == 0), WHOLE[:, None].repeat(1, 41))


def test_powers():
    def powers(n):
        small = n.clamp(0, 10)
        return 2**n, n.exp2().log2(), torch.ldexp(n, n.long()), 10**small, (10**small).log10(), (small - 5) ** small

    assert_equal(powers, torch.arange(-30.0, 31))


def test_roots_and_quotients():
    assert_equal(lambda n: ((n * n).sqrt(), (n * n - 1).sqrt().long(), ((n * n) ** 0.5).floor(), n / n), WHOLE)
    assert_equal(lambda n: (n / 7, n.rsqrt() == 0.25), WHOLE)


def test_roots_of_squares_as_integers():
    def roots(n):
        root = (n * n).sqrt()
        return root.long(), root.max().int(), root.cumsum(0).long(), torch.hypot(3.0 * n, 4.0 * n).long()

    assert_equal(roots, WHOLE.long())


def test_ldexp_and_frexp_over_the_whole_range():
    assert_equal(
        lambda x, n: (torch.ldexp(x * 2.0**-140, 2 * n), torch.ldexp(x * 2.0**120, -2 * n), *(x * 2.0**-140).frexp()),
        WHOLE,
        WHOLE.long(),
    )


def test_a_division_by_zero_that_is_masked_makes_no_nan():
    def masked(x):
        total = x.sum(1, keepdim=True)
        gradient = torch.func.grad(lambda y: y.norm(dim=1).sum())(x)
        return torch.where(total == 0, 5, x / total), torch.where(x > 0, x / x, -1), gradient

    torch.testing.assert_close(*results(masked, tensor([[0.0, 0], [3, 4]])), rtol=1e-4, atol=0)


def test_where_a_cholesky_factorisation_fails():
    assert_equal(lambda x: torch.linalg.cholesky_ex(x.diag_embed()).info, tensor([[1.0, 2, -1], [1, 0, 1], [1, 1, 1]]))


def test_activations_at_their_landmarks():
    def decisions(x):
        return x.exp() == 1, x.cos() == 1, x.sigmoid() > 0.5, x.sigmoid().floor(), x.tanh().long(), x.erf().long()

    assert_equal(decisions, tensor([0.0, 1e-3, -1e-3, 30, -30]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_numbers_in_half_precision(dtype):
    def with_numbers(x, number):
        sums = x + 1.7, 1.7 - x, x + number, torch.add(x, x.flip(0), alpha=1.7)
        return *sums, x * 1.7, x * number, number * x, x % 1.7, x.fmod(1.7)

    assert_equal(with_numbers, (3 * torch.randn(256)).to(dtype), tensor(1.7))


def test_rounding_on_purpose():
    layer = nn.Linear(4, 4)
    magic = torch.full((4,), 1.5 * 2**23)
    assert_equal(lambda x: ((layer(x) * 10 + 12582912.0) - 12582912.0, layer(x) + magic - magic), torch.randn(8, 4))
    assert_equal(lambda x: (x * 2.0**-140 * 2.0**100, x * 2.0**127 * 2.0**-127), 4 * torch.randn(50))

    def compensated(total, step):
        new = total + step
        return (new - total) - step, step + 192 - 192

    assert_equal(compensated, (100 * torch.randn(50)).bfloat16(), torch.randn(50).bfloat16())


def test_signs_of_zero():
    def signs(x):
        zeros = x + 0, x - 0, x.abs(), x.relu().abs(), -x, x * 0, x.round(), x.ceil(), x.trunc(), x // 3, x / 3
        return [(zero == 0) & zero.signbit() for zero in zeros]

    assert_equal(signs, tensor([0.0, -0.0, 0.25, -0.25]))


@pytest.mark.parametrize(
    "model",
    [
        lambda x, a, b: x * ((a.item() + 1e8) - 1e8),
        lambda x, a, b: x * (a.item() * 0.1 / b.item() - 1 / 300),
        lambda x, a, b: x * (torch.sym_sqrt(b.item()) ** 3 - 5.196152),
        lambda x, a, b: x * (a.item() > 0.1) + (b.item() + 2**24) % 2,
        lambda x, a, b: x * math.floor(b.item() * 1e9 / 7) - 428571428,
    ],
)
def test_python_arithmetic_on_items_keeps_more_than_float32(model):
    actual, expected = results(model, torch.ones(2), tensor(0.1), tensor(3))
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


def test_python_arithmetic_beyond_float32_raises():
    compiled = ranvier.torch.trace(lambda x: x * (x.item() * x.item() / 1e30), tensor(2.0))
    for beyond in 1e20, 1e-25:
        with pytest.raises(InputError, match="range of float32"):
            compiled(tensor(beyond))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(("width", "factors"), [(100, (1.3, 1.5)), (10, (1.3, 2.05)), (70, (2.3, 2)), (5, (1, 41))])
def test_nearest_resizing(mode, width, factors):
    assert_equal(lambda x: F.interpolate(x, scale_factor=factors, mode=mode), torch.randn(1, 2, 3, width))


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resizing_bytes(mode, antialias):
    image = torch.randint(256, (1, 3, 14, 9), dtype=torch.uint8)
    actual, expected = results(lambda x: F.interpolate(x, (6, 12), mode=mode, antialias=antialias), image)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1 if mode == "bilinear" else 2)


def test_the_real_terms_of_a_spectrum_are_real():
    assert_equal(lambda x: torch.fft.rfft(x).angle()[:, ::8] >= 0, -torch.rand(9, 16))


def spoiled(*shape):
    x = torch.randn(shape)
    x.view(-1)[[0, x.numel() // 2, -1]] = tensor([NAN, INF, -INF])
    return x


def causal(key):
    return F.scaled_dot_product_attention(torch.ones_like(key), key, torch.ones_like(key), is_causal=True)


def late_nan():
    key = torch.randn(1, 2, 16, 8)
    key[0, 0, 12] = NAN
    return key


def sampling(mode, padding, axes):
    image = torch.randn(1, 2, *[4] * axes)
    return lambda grid: F.grid_sample(image, grid, mode, padding, align_corners=False)


CONTAINED = {
    "antialiased": (lambda x: F.interpolate(x, (3, 4), mode="bilinear", antialias=True), lambda: spoiled(1, 1, 7, 9)),
    "bilinear": (lambda x: F.interpolate(x, (9, 9), mode="bilinear"), lambda: spoiled(1, 1, 4, 4)),
    "bicubic": (lambda x: F.interpolate(x, (13, 13), mode="bicubic"), lambda: spoiled(2, 1, 8, 8)),
    "resize gradient": (
        lambda g: torch.ops.aten.upsample_bilinear2d_backward(g, [4, 6], [1, 1, 11, 13], False),
        lambda: spoiled(1, 1, 4, 6),
    ),
    "pool gradient": (
        lambda g: torch.ops.aten._adaptive_avg_pool2d_backward(g, torch.ones(1, 7, 8)),
        lambda: spoiled(1, 3, 3),
    ),
    "cumsum": (lambda x: x.flip(1).cumsum(1), lambda: spoiled(3, 40)),
    "index_add": (lambda x: torch.zeros(9, 4).index_add(0, torch.arange(20) % 7, x), lambda: spoiled(20, 4)),
    "solve": (
        lambda x: torch.linalg.solve_triangular(torch.ones(6, 6).tril(), x, upper=False).isfinite(),
        lambda: spoiled(6, 4),
    ),
    "causal": (causal, late_nan),
    "no product": (lambda x: torch.addmm(torch.ones(4), x, x, alpha=0), lambda: spoiled(4, 4)),
    **{
        f"grid {mode} {padding} {axes}": (sampling(mode, padding, axes), lambda a=axes: spoiled(1, *[3] * a, a) / 2)
        for mode in ("bilinear", "nearest")
        for padding in ("zeros", "border", "reflection")
        for axes in (2, 3)
    },
}


@pytest.mark.usefixtures("_nans_are_expected")
@pytest.mark.filterwarnings("ignore::ranvier.sim.KernelWarning")
@pytest.mark.parametrize("name", CONTAINED)
def test_inf_and_nan_stay_where_eager_keeps_them(name):
    model, make = CONTAINED[name]
    torch.testing.assert_close(*results(model, make()), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    "model",
    [
        lambda t, x: t[1:] - t[:-1],
        lambda t, x: t.long(),
        lambda t, x: x.double().cumsum(0).float(),
        lambda t, x: (x.double() + 1e9 - 1e9).float(),
        lambda t, x: x.double() > 0.1,
        lambda t, x: x.double().log2(),
        lambda t, x: x.long().double(),
        lambda t, x: (x * tensor([0.1, 1, 2], dtype=torch.float64)).float(),
    ],
)
def test_float64_is_refused_unless_it_may_be_narrowed(model):
    inputs = tensor([1.0, 2, 4], dtype=torch.float64), tensor([1.0, 2, 4])
    with pytest.raises(InputError, match="narrow_float64"):
        results(model, *inputs)
    results(model, *inputs, flags="--narrow-float64")


class Schedule(nn.Module):
    def __init__(self, scales):
        super().__init__()
        self.register_buffer("betas", torch.linspace(1e-4, 0.02, 10, dtype=torch.float64))
        self.register_buffer("scales", tensor(scales, dtype=torch.float64))

    def forward(self, t, x, step):
        alphas = (1 - self.betas).cumprod(0)[step].float()
        counts = (x > 0).double().sum()
        return (
            self.betas.cumsum(0)[1:],
            t.float(),
            x.double().relu(),
            alphas,
            counts,
            (x.double() + x).float(),
            (x * self.scales).float(),
        )


def test_float64_that_narrows_exactly_or_is_folded_needs_no_option():
    inputs = torch.randn(3, dtype=torch.float64), torch.randn(3), tensor([7])
    assert_equal(Schedule([0.5, 3, -1.25]), *inputs)
    with pytest.raises(InputError, match="scales"):
        results(Schedule([0.1, 3, 1]), *inputs)
