"""Attention whose scores stay in PSUM, and biases that the Tensor engine adds, against eager PyTorch."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ranvier.torch

CHIPS = ["--target trn1", "--lnc 1", "--lnc 2"]
IN_PSUM = "stay in PSUM"
LOWEST = torch.finfo(torch.bfloat16).min


def halves(*shape):
    return torch.randn(shape).bfloat16()


def attend(query, keys, values, *biases):
    return F.scaled_dot_product_attention(query, keys, values, sum(biases[1:], biases[0]) if biases else None)


def by_rows_and_columns(query, keys, values, rows, columns):
    return attend(query, keys, values, (rows[..., None] + columns[..., None, :]).flatten(-2))


def wide(inputs):
    return [x.float() if x.is_floating_point() else x for x in inputs]


def assert_near(traced, function, *inputs, tolerance=0.03):
    """An infinite value gives NaN or an infinity, by whether its weight is rounded to 0."""
    actual, expected = traced(*inputs).float(), function(*wide(inputs))
    actual, expected = (x.masked_fill(x.isinf(), math.nan) for x in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def compiled(function, inputs, chip):
    traced = ranvier.torch.trace(function, tuple(inputs), compiler_args=chip)
    return traced, " ".join(traced.package.source.split())


@pytest.mark.parametrize("chip", CHIPS[1:])
@pytest.mark.parametrize(
    ("batch", "heads", "queries", "keys", "depth", "width"),
    [(5, 3, 49, 49, 32, 32), (3, 7, 17, 23, 24, 9), (2, 3, 192, 192, 64, 64), (2, 2, 197, 131, 80, 33)],
)
def test_a_spoilt_head_leaves_its_neighbours_alone(chip, batch, heads, queries, keys, depth, width):
    torch.manual_seed(0)
    inputs = halves(batch, heads, queries, depth), halves(batch, heads, keys, depth), halves(batch, heads, keys, width)
    traced, source = compiled(attend, inputs, chip)
    assert IN_PSUM in source
    assert_near(traced, attend, *inputs)
    assert_near(traced, attend, 2.0**60 * inputs[0], *inputs[1:])
    inputs[0][0, 0, -1, 0], inputs[1][1, 1, 0, 0], inputs[2][0, -1, 3, 1] = math.nan, math.nan, math.inf
    assert_near(traced, attend, *inputs)


class Layer(nn.Module):
    """Between matmuls, queries and keys lie in SBUF with several heads on the partitions."""

    def __init__(self, heads, depth):
        super().__init__()
        self.heads = heads
        self.maps = nn.ModuleList(nn.Linear(heads * depth, heads * depth) for _ in range(4))

    def forward(self, x, *biases):
        parts = (each(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for each in self.maps[:3])
        return self.maps[3](attend(*parts, *biases).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("batch", "heads", "length", "depth"),
    [(10, 6, 49, 32), (33, 7, 49, 32), (4, 5, 128, 64), (2, 4, 160, 64), (9, 3, 30, 64)],
)
def test_heads_are_multiplied_where_they_lie(chip, batch, heads, length, depth):
    torch.manual_seed(0)
    layer = Layer(heads, depth).bfloat16()
    is_token = torch.arange(length) < torch.arange(batch).view(-1, 1, 1, 1) * 20
    inputs = 2 * halves(batch, length, heads * depth), is_token
    traced, source = compiled(layer, inputs, chip)
    assert chip != "--lnc 1" or f"tile_size=({depth}, " in source
    assert chip != "--lnc 1" or heads != 7 or "nl.log" in source
    inputs[0][-1, 5, 0] = math.nan
    assert_near(traced, Layer.float(layer), *inputs)


def assert_near_once_spoilt(traced, function, inputs, bias):
    """Hides some keys and some whole rows, which makes no NaN on the chip. Then spoils two rows."""
    rows = bias.view(-1, bias.shape[-1])
    rows[::3, ::2] = -math.inf
    rows[1::7, 1:] = LOWEST
    rows[2::11] = -math.inf
    assert_near(traced, function, *inputs)
    rows[4, 0], rows[-1, -1] = math.inf, math.nan
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="nki-nan"):
        patch.delenv("RANVIER_STRICT")
        assert_near(traced, function, *inputs)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("length", "shapes"),
    [
        (49, [(1, 3, 49, 49), (6, 1, 49, 49)]),
        (100, [(6, 3, 100, 100)]),
        (197, [(1, 3, 197, 197)]),
        (650, [(6, 1, 650, 650)]),
        (75, [(6, 1, 1, 75)]),
        (600, [(6, 1, 1, 600)]),
    ],
)
def test_biases_that_hide_keys_or_spoil_rows(chip, length, shapes):
    torch.manual_seed(0)
    inputs = *halves(3, 6, 3, length, 24), *((16 * halves(*shape)).round() / 8 for shape in shapes)
    traced, _ = compiled(attend, inputs, chip)
    assert_near(traced, attend, *inputs)
    assert_near_once_spoilt(traced, attend, inputs, inputs[-1])


@pytest.mark.parametrize("chip", CHIPS)
def test_a_row_of_the_lowest_float_weighs_all_keys_alike(chip):
    torch.manual_seed(0)
    inputs = *halves(3, 4, 2, 50, 24), torch.zeros(4, 1, 50, 50).bfloat16()
    inputs[-1][:, :, 7] = LOWEST
    assert_near(compiled(attend, inputs, chip)[0], attend, *inputs)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("heads", "height", "width"), [(6, 14, 14), (5, 5, 9), (2, 20, 32), (1, 33, 35)])
def test_a_bias_for_each_digit_of_the_keys(chip, heads, height, width):
    torch.manual_seed(0)
    length = height * width
    inputs = *halves(3, 2, heads, length, 40), halves(2, heads, length, height), halves(2, heads, length, width)
    traced, source = compiled(by_rows_and_columns, inputs, chip)
    assert chip != "--lnc 1" or "spreader" in source
    assert_near(traced, by_rows_and_columns, *inputs)
    inputs[-1][..., 1::5, 2] = -math.inf
    assert_near_once_spoilt(traced, by_rows_and_columns, inputs, inputs[-2])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 5e-3)])
def test_other_types_with_shared_keys_and_a_gate(dtype, tolerance):
    def gated(query, keys, values, gate):
        return F.scaled_dot_product_attention(query, keys, values, enable_gqa=True) * gate.sigmoid()

    torch.manual_seed(0)
    query, gate = torch.randn(2, 3, 6, 301, 20, dtype=dtype)
    inputs = query, *torch.randn(2, 3, 2, 77, 20, dtype=dtype), gate
    assert_near(compiled(gated, inputs, "--lnc 1")[0], gated, *inputs, tolerance=tolerance)
