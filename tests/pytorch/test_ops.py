"""What OpInfo's float32 samples leave out: integers, complex numbers, computed positions, layers and control flow."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ranvier.torch
from tests.pytorch.support import assert_same, check


def test_integer_and_boolean_arithmetic():
    def arithmetic(a, b, flags):
        divisions = a // b, a % b, torch.div(a, b, rounding_mode="trunc"), a.fmod(b), a / b
        logic = flags + flags.flip(0), flags * a, flags.sum(), flags.cumsum(0), flags.amax()
        return (
            *divisions,
            *logic,
            a**2,
            a >> 1,
            a << 2,
            a & 6,
            (a * 0.5).long(),
            a.clamp(-3, 4),
            a > 2.5,
            a.to(torch.int8),
        )

    a = torch.tensor([-7, 7, 0, 300, -8])
    check(arithmetic, a, torch.tensor([2, -2, 3, 7, -4]), a > 0)


def test_adding_logarithms_makes_no_nan_of_infinities():
    values = torch.tensor([-torch.inf, -200, 0.5, 200, torch.inf])
    check(torch.logaddexp, values, values[:, None])


def test_writes_through_views_and_masks():
    def write(x, rows):
        y = x.clone()
        y[1:, ::2] += 1
        y[y > 1] = 0
        y.t()[0] = 5
        y.diagonal().mul_(2)
        y[rows, -1] = x[rows, 0]
        y[x[:, 0] > 0, 1:3] = 9
        y.view(-1)[3:9].neg_()
        return y, y.as_strided((2, 2), (5, 1), 1)

    check(write, torch.randn(4, 5), torch.tensor([-1, 0]))


def test_numbers_read_from_tensors():
    def pick(x, position, scale):
        y = x.clone()
        y[position] = 1
        return x[position] * scale.item(), x[:, position.item() - 1], y

    traced = check(pick, torch.randn(4, 5), torch.tensor(2), torch.tensor(1.5))
    x = torch.randn(4, 5)
    torch.testing.assert_close(
        traced(x, torch.tensor(0), torch.tensor(2.0)), pick(x, torch.tensor(0), torch.tensor(2.0))
    )


def test_complex_rotation_and_spectrogram():
    turns = torch.polar(torch.ones(6, 2), torch.randn(6, 2))

    def spectral(x, sound):
        rotated = torch.view_as_real(torch.view_as_complex(x.view(6, 2, 2)) * turns).flatten(1)
        spectrum = torch.stft(sound, 16, 5, window=torch.hann_window(16), return_complex=True)
        return rotated, spectrum, spectrum.abs() ** 2, torch.fft.irfft(torch.fft.rfft(x).conj() / 2j)

    check(spectral, torch.randn(6, 4), torch.randn(50))


@pytest.mark.parametrize(
    ("layer", "steps"),
    [
        (lambda: nn.LSTM(3, 6, num_layers=2, proj_size=4, bias=False), 7),
        (lambda: nn.GRU(3, 5, bidirectional=True), 6),
        (lambda: nn.RNN(3, 5, nonlinearity="relu", batch_first=True), 3),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers(layer, steps):
    check(layer().eval(), torch.randn(steps, 2, 3))


def test_a_long_sequence_adds_no_code():
    layer = nn.LSTM(3, 4)
    short, long = (ranvier.torch.trace(layer, torch.zeros(steps, 1, 3)).package for steps in (100, 1000))
    assert long.program.kernels == short.program.kernels


def test_attention_with_grouped_heads_and_a_wholly_masked_row():
    mask = torch.rand(2, 1, 5, 7) > 0.4
    mask[0, 0, 2] = False

    def attend(query, key, value, mask):
        masked = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        return masked, F.scaled_dot_product_attention(query[:, :2], key, value, is_causal=True, scale=0.3)

    check(attend, torch.randn(2, 4, 5, 8), torch.randn(2, 2, 7, 8), torch.randn(2, 2, 7, 6), mask)


@pytest.mark.parametrize("sizes", [[5, 5, 5], [0, 0, 17], [1, 9, 0, 6, 1], [0, 1, 0, 0, 0, 1], [4]], ids=str)
def test_grouped_matmul_whatever_the_split(sizes):
    x, weights = torch.randn(sum(sizes), 8), torch.randn(len(sizes), 8, 16)
    ends = torch.tensor(sizes).cumsum(0).int()
    traced = ranvier.torch.trace(torch._grouped_mm, (x.bfloat16(), weights.bfloat16(), ends))
    expected = torch.cat([rows @ weight for rows, weight in zip(x.split(sizes), weights, strict=True)])
    assert_same(traced(x.bfloat16(), weights.bfloat16(), ends).float(), expected, tolerance=0.02)


def test_a_window_far_larger_than_its_input_costs_no_more_than_the_input():
    def pool(x):
        return F.avg_pool2d(x, 100_000, ceil_mode=True), F.max_pool2d(x, 100_000, ceil_mode=True, return_indices=True)

    assert check(pool, torch.randn(2, 64, 5, 7)).package.describe()["hbm_peak_bytes"] < 2**20


def test_resizing_by_awkward_factors():
    def resize(x):
        modes = "nearest", "nearest-exact", "bilinear", "bicubic", "area"
        smooth = [F.interpolate(x, (4, 13), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")]
        return *smooth, *(F.interpolate(x, scale_factor=(1.7, 0.6), mode=mode) for mode in modes)

    check(resize, torch.randn(1, 2, 9, 7))


def test_branches_and_loops():
    def control(x, limit):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,))
        return torch.while_loop(lambda i, y: i < limit, lambda i, y: (i + 1, y * x), (torch.tensor(0), y))

    traced = check(control, torch.ones(3), torch.tensor(2))
    assert traced(-torch.ones(3), torch.tensor(3))[1].tolist() == [2, 2, 2]


def test_random_ops_follow_their_distributions_and_the_seed():
    def draw(weights):
        drawn = torch.multinomial(weights, 2000, replacement=True)
        return torch.rand(2000), torch.rand(2000), torch.randn(2000), drawn

    weights = torch.tensor([1.0, 0, 3])
    traced = ranvier.torch.trace(draw, weights)
    torch.manual_seed(1)
    uniform, other, normal, drawn = traced(weights)
    assert 0 <= uniform.min() <= uniform.max() < 1 and abs(uniform.mean() - 0.5) < 0.03
    assert abs(torch.corrcoef(torch.stack([uniform, other]))[0, 1]) < 0.1
    assert abs(normal.mean()) < 0.1 and abs(normal.std() - 1) < 0.1
    assert (drawn == 1).sum() == 0 and abs((drawn == 2).float().mean() - 0.75) < 0.04
    assert not torch.equal(traced(weights)[0], uniform)
    torch.manual_seed(1)
    assert torch.equal(traced(weights)[0], uniform)


def test_a_mask_that_layers_share_is_not_stored():
    def attend(x, valid):
        places = torch.arange(x.shape[2])
        mask = (places[:, None] >= places) & valid & (valid.cumsum(0)[:, None] > places // 2)
        for _ in range(2):
            x = F.scaled_dot_product_attention(x, x, x, mask)
        return x

    check(attend, torch.randn(1, 2, 70, 8), torch.arange(70) % 5 < 4)
    long = ranvier.torch.trace(attend, (torch.empty(1, 1, 4096, 8), torch.ones(4096, dtype=torch.bool)))
    assert long.package.program.hbm_peak_bytes < 4096**2 // 4
