"""Statistics of rows that are taken in blocks, or that share their instructions with other rows."""

import math

import pytest
import torch
from torch.nn import functional as F

import ranvier.torch
from ranvier import timing
from ranvier.base.dtypes import DType
from tests.backend import cases


@pytest.mark.filterwarnings("ignore:.*makes a NaN")
@pytest.mark.parametrize("shape", [(110, 30_011), (3, 35, 30_720)])
def test_a_long_softmax_reads_its_rows_twice_and_keeps_eagers_infinities(shape, monkeypatch):
    monkeypatch.delenv("RANVIER_STRICT", raising=False)
    torch.manual_seed(0)
    x = 10 * torch.randn(shape)
    rows = x.view(-1, shape[-1])
    rows[0, :20_000], rows[1], rows[2, 7], rows[3, -1] = -math.inf, -math.inf, math.inf, math.nan
    rows[4], rows[5, 9000:] = torch.finfo(x.dtype).min, 3e38
    traced = ranvier.torch.trace(lambda x: x.softmax(-1), x, compiler_args="--lnc 1")
    torch.testing.assert_close(traced(x), x.softmax(-1), rtol=1e-4, atol=1e-9, equal_nan=True)
    assert timing.profile(traced.package).hbm_bytes < 3.3 * x.nbytes


@pytest.mark.parametrize("side", [(256, 200), (251, 199)])
def test_a_variance_in_blocks_survives_a_large_mean_and_a_trend(side):
    torch.manual_seed(0)
    x = torch.randn(1, 64, *side) + 300 + torch.linspace(-2, 2, side[0])[:, None]
    traced = ranvier.torch.trace(lambda x: F.group_norm(x, 8), x, compiler_args="--lnc 1")
    torch.testing.assert_close(traced(x), F.group_norm(x.double(), 8).float(), rtol=0, atol=3e-4)
    assert timing.profile(traced.package).hbm_bytes < 3.3 * x.nbytes


@pytest.mark.parametrize("shape", [(1300, 768), (5, 641, 200), (2049, 1025)])
@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_rows_that_share_the_instructions_of_their_statistics(shape, target):
    operands = shape, shape[-1:], shape[-1:]
    cases.check(cases.layer_norm, cases.torch_layer_norm, *operands, dtype=DType.BF16, target=target)


@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_two_engines_share_the_moments_of_a_long_row(target):
    torch.manual_seed(0)
    x = torch.randn(300, 4001) + 1000 * torch.randn(300, 1) + torch.linspace(-3, 3, 4001)
    traced = ranvier.torch.trace(lambda x: torch.var_mean(x, 1), x, compiler_args=f"--target {target} --lnc 1")
    torch.testing.assert_close(
        traced(x), tuple(each.float() for each in torch.var_mean(x.double(), 1)), rtol=2e-4, atol=1e-4
    )
    assert "bn_stats" in traced.package.source


@pytest.mark.parametrize("options", ["--target trn1", "--lnc 2"])
@pytest.mark.parametrize(("shape", "axis"), [((17,), 0), ((131, 1024), 1), ((3, 20_011), 1), ((2, 1500, 5), 1)])
def test_running_results_take_the_chips_own_scan(shape, axis, options, monkeypatch):
    def running(x):
        return x.cumsum(axis), (1 + x / 100).cumprod(axis), x.flip(axis).cumsum(axis)

    monkeypatch.delenv("RANVIER_STRICT", raising=False)
    torch.manual_seed(0)
    x = torch.randn(shape)
    x.view(-1)[-5] = math.inf
    traced = ranvier.torch.trace(running, x, compiler_args=options)
    torch.testing.assert_close(traced(x), running(x), rtol=1e-4, atol=1e-3)
    assert "tensor_tensor_scan" in traced.package.source
