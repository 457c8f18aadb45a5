"""Norms whose statistics Vector, Scalar and Tensor share in each way, against eager PyTorch in float64."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn

import ranvier.torch
from ranvier.schedule.columns import compact_plans
from tests.backend.stacks import assert_as_near_as_eager

CHIPS = ["--target trn1", "--lnc 1", "--lnc 2"]
TOLERANCES = {torch.bfloat16: 0.02, torch.float32: 1e-3}


def norm(width):
    layer = nn.LayerNorm(width, eps=1e-12)
    nn.init.normal_(layer.weight, 1, 0.1)
    nn.init.normal_(layer.bias, 0, 0.1)
    return layer


def assert_near(traced, model, x):
    expected = model.double()(x.double())
    tolerance = TOLERANCES[x.dtype]
    torch.testing.assert_close(traced(x).double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("rows", "width"), [(8200, 97), (2100, 386), (1030, 769), (2051, 1282), (131, 4099)])
def test_rows_far_from_zero(chip, dtype, rows, width):
    torch.manual_seed(0)
    model, x = norm(width).to(dtype), (torch.randn(rows, width) + 100 * torch.randn(rows, 1)).to(dtype)
    traced = ranvier.torch.trace(model, x, compiler_args=chip)
    summing = "bn_stats" if width % 2 or width < 512 else "nc_matmul"
    assert dtype is torch.float32 or chip != "--lnc 1" or summing in traced.package.source
    x[2, 0], x[-1, -1] = math.nan, math.nan
    x[4:100] = torch.randn(96, 1).bfloat16()
    x[3] *= 1e10
    x[100, 1::2] = 0  # Seen as float32, each pair is then subnormal.
    assert_near(traced, model, x)


@pytest.mark.parametrize("chip", CHIPS)
def test_two_norms_in_one_kernel(chip):
    torch.manual_seed(0)
    model, x = nn.Sequential(norm(101), norm(101)).bfloat16(), torch.randn(4500, 101).bfloat16()
    assert_near(ranvier.torch.trace(model, x, compiler_args=chip), model, x)


class Transposed(nn.Module):
    def forward(self, x):
        return x.mT


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("down_the_partitions", [False, True])
def test_a_variance_that_overflows_leaves_the_bias(chip, down_the_partitions):
    torch.manual_seed(0)
    layer, turn = norm(256).bfloat16(), Transposed() if down_the_partitions else nn.Identity()
    model, x = nn.Sequential(turn, layer, turn), torch.randn(700, 256).bfloat16()
    x[5] *= 1e25
    expected = layer(x).detach()
    expected[5] = layer.bias
    actual = ranvier.torch.trace(model, turn(x).contiguous(), compiler_args=chip)(turn(x).contiguous())
    torch.testing.assert_close(turn(actual), expected, rtol=0.02, atol=0.02)


class BetweenLayers(nn.Module):
    """Products leave their results, and want their inputs, with the features across the partitions."""

    def __init__(self, layer, width):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(width, width), layer, nn.Linear(width, width)

    def forward(self, x):
        return self.last(self.norm(self.first(x.mT).tanh())).mT.contiguous()


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("rows", "width"), [(3136, 32), (2131, 96), (1568, 192), (97, 320), (500, 700)])
@pytest.mark.parametrize("kind", [norm, nn.RMSNorm])
def test_a_norm_between_two_products(kind, rows, width, dtype, chip, monkeypatch):
    torch.manual_seed(0)
    model, x = BetweenLayers(kind(width), width).to(dtype), torch.randn(width, rows).to(dtype)
    traced = ranvier.torch.trace(model, x, compiler_args=chip)
    x[3, 5], x[-1, -1] = math.nan, math.nan
    assert_near(traced, model, x)


class MergedPatches(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(width, width), norm(4 * width), nn.Linear(4 * width, 70)

    def forward(self, x):
        x = self.first(x).tanh()
        return self.last(self.norm(torch.cat([x[:, row::2, column::2] for column in (0, 1) for row in (0, 1)], -1)))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("side", "width"), [(28, 96), (18, 128), (10, 200), (26, 37)])
def test_a_norm_of_merged_patches(side, width, chip):
    torch.manual_seed(0)
    model, x = MergedPatches(width).bfloat16(), torch.randn(3, side, side, width).bfloat16()
    assert_near(ranvier.torch.trace(model, x, compiler_args=chip), model, x)


def test_a_norm_from_rows_across_the_partitions_to_columns_across_them():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 160), nn.GELU(), norm(160), nn.Linear(160, 160)), torch.randn(1428, 16)
    assert_near(ranvier.torch.trace(model, x, compiler_args="--lnc 1"), model, x)


@pytest.mark.parametrize("chip", CHIPS[1:])
@pytest.mark.parametrize(("rows", "width"), [(1025, 384), (1153, 96), (2049, 192)])
def test_a_single_row_left_over_from_a_transposed_norm(rows, width, chip):
    torch.manual_seed(0)
    model, x = BetweenLayers(norm(width), width).bfloat16(), torch.randn(width, rows).bfloat16()
    assert_near(ranvier.torch.trace(model, x, compiler_args=chip), model, x)


@pytest.fixture(params=[False, True], ids=["centred by Vector", "centred by Tensor"])
def compact(request, monkeypatch):
    """Any norm that can have compact statistics gets them. Says whether Tensor centres it, if that can."""
    propose = compact_plans.propose

    def preferred(slabs, budget):
        for plan in propose(slabs, budget):
            yield replace(
                plan, estimated_ns=plan.estimated_ns * (1e-6 if bool(plan.centred) == request.param else 1e-3)
            )

    monkeypatch.setattr(compact_plans, "propose", preferred)
    return request.param


@pytest.mark.filterwarnings("ignore:.*nki-nan")
@pytest.mark.parametrize("chip", CHIPS[1:])
@pytest.mark.parametrize(("rows", "width"), [(4480, 96), (2131, 100), (1030, 192), (1153, 255), (700, 384), (333, 7)])
def test_compact_statistics_of_awkward_rows(rows, width, chip, compact, monkeypatch):
    torch.manual_seed(0)
    layer = norm(width).bfloat16()
    model, x = nn.Sequential(Transposed(), layer, Transposed()), torch.randn(rows, width) + 100 * torch.randn(rows, 1)
    x = x.bfloat16()
    traced = ranvier.torch.trace(model, x.mT.contiguous(), compiler_args=f"{chip} --no_cache")
    assert "spread0" in traced.package.source
    assert width not in (96, 192) or ("centring0" in traced.package.source) == compact
    x[2, 0], x[3, 1], x[-1, -1], x[5, :2] = math.nan, math.inf, -math.inf, torch.tensor([math.inf, -math.inf])
    x[6:100] = torch.randn(94, 1)
    x[100] *= 1e10
    x[101] *= 1e25
    expected = layer.double()(x.double()).detach()
    expected[101] = layer.bias.detach()
    monkeypatch.delenv("RANVIER_STRICT", raising=False)
    actual = traced(x.mT.contiguous()).mT.double()
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02, equal_nan=True)


class Reading(nn.Module):
    """A norm, and what is made of its result."""

    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, norm(48)
        self.first, self.second = nn.Linear(48, 48), nn.Linear(48, 48, bias=False)
        nn.init.normal_(self.norm.bias, 1, 1)

    def forward(self, x):
        return self.function(self, self.norm(x))


READINGS = {
    "two layers": (lambda m, y: m.first(y) * m.second(y), True),
    "rolled": (lambda m, y: m.first(y.roll((1, 2), (0, 1)).transpose(0, 1)[1:]), True),
    "also added": (lambda m, y: m.first(y) + y, False),
    "padded": (lambda m, y: m.first(nn.functional.pad(y, (0, 0, 1, 1))), False),
    "joined to other rows": (lambda m, y: m.second(torch.cat([y, torch.ones_like(y)])), False),
    "with its features rolled": (lambda m, y: m.first(y.roll(5, 2)), False),
    "summed over tokens": (lambda m, y: m.first(y.mT), False),
}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", READINGS)
def test_a_norms_scale_and_shift_move_only_into_layers_that_read_whole_rows(name, dtype):
    torch.manual_seed(0)
    function, is_folded = READINGS[name]
    model, x = Reading(function).to(dtype), torch.randn(5, 48, 48).to(dtype)
    traced = ranvier.torch.trace(model, x, compiler_args="--lnc 1")
    assert ("norm_weight" not in traced.package.source) == is_folded
    assert_as_near_as_eager(traced, model, x)


def saved_bytes(traced, folder):
    traced.package.save(folder / "model.rvr")
    return (folder / "model.rvr").stat().st_size


def test_layers_that_share_their_weights_keep_one_copy(tmp_path):
    layer = nn.Linear(512, 512)
    model = nn.Sequential(*(each for _ in range(4) for each in (norm(512), layer, nn.ReLU()))).bfloat16()
    traced = ranvier.torch.trace(model, torch.randn(16, 512).bfloat16(), compiler_args="--lnc 1")
    assert saved_bytes(traced, tmp_path) < 2 * layer.weight.nbytes


def test_one_row_and_many_share_the_scaled_weights(tmp_path):
    model = nn.Sequential(norm(384), nn.Linear(384, 1536)).bfloat16()
    examples = {
        f"of_{rows}": ranvier.torch.Example("forward", torch.randn(1, rows, 384).bfloat16()) for rows in (256, 1)
    }
    traced = ranvier.torch.trace_module(model, examples, compiler_args="--lnc 1")
    assert "norm_weight" not in traced.package.source
    assert saved_bytes(traced, tmp_path) < 1.2 * model[1].weight.nbytes


@pytest.mark.parametrize("flags", ["--auto-cast-type fp8_e4m3", "--auto-cast-type fp16", "--keep-fp32 norm"])
def test_a_scale_stays_out_of_weights_that_could_not_hold_it(flags):
    model, x = Reading(READINGS["two layers"][0]), torch.randn(5, 48, 48)
    traced = ranvier.torch.trace(model, x, compiler_args=f"--lnc 1 --auto-cast matmult {flags}")
    assert "norm_weight" in traced.package.source
