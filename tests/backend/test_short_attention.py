"""Attention whose scores stay in PSUM, and biases that the Tensor engine adds, against eager PyTorch."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ranvier.torch
from ranvier import timing

CHIPS = ["--target trn1", "--lnc 1", "--lnc 2"]
IN_PSUM = "stay in PSUM"
UPPER_STOREY = "tile_position=(64, 0), tile_size=(64, {width})"
LOWEST = torch.finfo(torch.bfloat16).min


def halves(*shape):
    return torch.randn(shape).bfloat16()


def eighths(*shape):
    """Their sums are exact in bfloat16."""
    return (16 * halves(*shape)).round() / 8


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
    inputs = *halves(3, 6, 3, length, 24), *(eighths(*shape) for shape in shapes)
    traced, _ = compiled(attend, inputs, chip)
    assert_near(traced, attend, *inputs)
    assert_near_once_spoilt(traced, attend, inputs, inputs[-1])


class Windows(nn.Module):
    """Its matmuls only shuffle features, so eager PyTorch in float32 has the same scores however large they are."""

    def __init__(self, heads, depth, queries, keys):
        super().__init__()
        self.heads, features = heads, heads * depth
        self.bias = nn.Parameter(eighths(heads, queries, keys))
        self.maps = nn.ModuleList(nn.Linear(features, features, bias=False) for _ in range(4))
        for each in self.maps:
            each.weight.data = torch.eye(features)[torch.randperm(features)]

    def forward(self, x, y, *masks):
        parts = self.maps[0](x), self.maps[1](y), self.maps[2](y)
        by_head = (part.unflatten(3, (self.heads, -1)).transpose(2, 3) for part in parts)
        return self.maps[3](attend(*by_head, *masks, self.bias).transpose(2, 3).flatten(3))


@pytest.mark.parametrize("chip", CHIPS[1:])
@pytest.mark.parametrize("has_own_mask", [False, True])
@pytest.mark.parametrize(
    ("batch", "windows", "heads", "queries", "keys", "depth"),
    [
        (4, 16, 3, 49, 49, 32),
        (2, 25, 7, 49, 49, 32),
        (6, 9, 3, 64, 64, 64),
        (2, 35, 4, 16, 16, 32),
        (2, 19, 2, 25, 7, 64),
    ],
)
def test_windows_that_share_the_partitions_stay_apart(chip, has_own_mask, batch, windows, heads, queries, keys, depth):
    torch.manual_seed(0)
    layer = Windows(heads, depth, queries, keys).bfloat16()
    x, y = (halves(batch, windows, length, heads * depth) for length in (queries, keys))
    mask = eighths(windows if has_own_mask else 1, 1, queries, keys)
    traced, source = compiled(layer, (x, y, mask), chip)
    assert UPPER_STOREY.format(width=depth) in source
    layer = layer.float()
    for scale in 1, 2.0**14, 2.0**60:
        assert_near(traced, layer, scale * x, y, mask)
    x[0, 1, 2, 3], y[0, 2, -1, 0], y[-1, windows // 2, 0, 0] = math.nan, math.nan, math.nan
    assert_near_once_spoilt(traced, layer, (x, y, mask), mask)


@pytest.mark.parametrize("chip", CHIPS[1:])
@pytest.mark.parametrize(("windows", "heads", "length"), [(64, 4, 32), (64, 8, 16)])
def test_an_infinite_value_stays_in_its_window_and_its_feature(chip, windows, heads, length):
    torch.manual_seed(0)
    inputs = tuple(halves(3, windows, heads, length, 32))
    traced, source = compiled(attend, inputs, chip)
    assert UPPER_STOREY.format(width=32) in source
    inputs[2][1, 0, -1, 3], inputs[2][9, 2, 0, 4], inputs[2][-1, -1, 5, 0] = math.inf, -math.inf, math.nan
    assert_near(traced, attend, *inputs)


def test_small_windows_keep_vector_busy_and_their_values_in_full_partitions():
    traced, source = compiled(Windows(4, 32, 49, 49).bfloat16(), halves(2, 4, 48, 49, 128), "--lnc 1")
    assert "bf16[49, " not in source
    (kernel,) = (each for each in timing.profile(traced.package).to_json()["kernels"] if "attention" in each["name"])
    assert kernel["time_ns"] < 1.2 * kernel["engine_busy_ns"]["vector"] < 80_000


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


class Cosines(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.temperatures = nn.Parameter(torch.linspace(-3, 9, math.prod(shape)).view(shape))

    def forward(self, query, keys, values):
        scores = F.normalize(query, dim=-1) @ F.normalize(keys, dim=-1).mT
        return (scores * self.temperatures).softmax(-1) @ values


@pytest.mark.parametrize(("shape", "joins_the_queries"), [((3, 1, 1), True), ((7, 3, 1, 1), True), ((3, 1, 36), False)])
def test_a_temperature_for_each_head_takes_no_pass_over_the_scores(shape, joins_the_queries):
    torch.manual_seed(0)
    layer, inputs = Cosines(shape).bfloat16(), halves(3, 7, 3, 36, 32)
    traced, source = compiled(layer, inputs, "--lnc 1")
    assert (IN_PSUM in source) == joins_the_queries
    inputs[0, 1, 2, 3] = 0
    inputs[0, 2] *= 1e15
    assert_near(traced, layer.float(), *inputs, tolerance=0.06)
