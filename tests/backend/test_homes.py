"""Chains of kernels whose tensors stay in SBUF: their values, and what they move."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ranvier.torch
from ranvier import timing
from ranvier.base.dtypes import DType
from ranvier.graph import build
from ranvier.graph.ir import Model
from ranvier.graph.ops import Fn
from tests.backend import cases
from tests.backend.cases import Known, check
from tests.backend.stacks import Step, assert_as_near_as_eager
from tests.support.run import compile_graph

CHIPS = [{"target": "inf2", "lnc": 1}, {"target": "trn2", "lnc": 1}, {"target": "trn2", "lnc": 2}]
TWO_CORES = {"target": "trn2", "lnc": 2}
WIDTH, INNER = 384, 1024
LAYER = [Known([WIDTH]), Known([WIDTH]), Known([WIDTH, INNER]), Known([INNER]), Known([INNER, WIDTH])]


def layers(x, scale, offset, up, bias, down):
    for _ in range(3):
        hidden = build.apply(Fn.TANH, build.add(cases.matmul(cases.layer_norm(x, scale, offset), up), bias))
        x = build.add(x, build.multiply(cases.matmul(hidden, down), 1 / 64))
    return x


def torch_layers(x, scale, offset, up, bias, down):
    for _ in range(3):
        x = x + torch.tanh(cases.torch_layer_norm(x, scale, offset) @ up + bias) @ down / 64
    return x


def convolutions(x, first, second, third):
    for filters in first, second, third:
        x = build.maximum(build.multiply(cases.conv(x, filters, padding=filters.shape[2] // 2), 1 / 32), 0.0)
    return x


def torch_convolutions(x, first, second, third):
    for filters in first, second, third:
        x = F.relu(F.conv2d(x, filters, padding=filters.shape[2] // 2) / 32)
    return x


@pytest.mark.parametrize("chip", CHIPS, ids=str)
@pytest.mark.parametrize("rows", [2, 128, 198])
def test_a_stack_of_layers_moves_only_its_input_its_output_and_its_weights(rows, chip):
    package = check(layers, torch_layers, [rows, WIDTH], *LAYER, **chip)
    needed = 4 * (2 * rows * WIDTH + 3 * 2 * WIDTH * INNER)
    assert timing.profile(package).hbm_bytes <= 1.2 * needed


@pytest.mark.parametrize("budget", [1000, 100_000])
@pytest.mark.parametrize("rows", [3, 197])
def test_two_cores_share_an_odd_number_of_rows(rows, budget):
    check(layers, torch_layers, [rows, WIDTH], *LAYER, max_instructions=budget, **TWO_CORES)


@pytest.mark.parametrize("budget", [1000, 100_000])
@pytest.mark.parametrize(("height", "taps"), [(28, 3), (30, 5), (27, 3)])
def test_two_cores_slide_windows_over_each_others_rows(height, taps, budget):
    filters = [Known([64, 64, size, size]) for size in (1, taps, taps)]
    shapes = [1, 64, height, 40], *filters
    check(convolutions, torch_convolutions, *shapes, dtype=DType.BF16, max_instructions=budget, **TWO_CORES)


def test_a_batch_too_large_for_sbuf_is_taken_in_slices():
    shapes = [12, 128, 48, 48], *[Known([128, 128, 1, 1])] * 3
    package = check(convolutions, torch_convolutions, *shapes, target="inf2", lnc=1)
    assert timing.profile(package).hbm_bytes <= 1.1 * 2 * 4 * np.prod(shapes[0])


@pytest.mark.parametrize("chip", CHIPS[:2], ids=str)
def test_small_tiles_share_the_array(chip):
    shapes = [2, 48, 33, 35], Known([24, 48, 3, 3]), Known([40, 24, 3, 3]), Known([8, 40, 1, 1])
    assert "tile_position" in check(convolutions, torch_convolutions, *shapes, dtype=DType.BF16, **chip).source


@pytest.mark.parametrize("keys", [512, 700])
def test_long_rows_of_attention_are_transposed_by_dma(keys):
    shapes = [2, 300, 64], [2, keys, 64], [2, keys, 64]
    package = check(cases.attention, F.scaled_dot_product_attention, *shapes, dtype=DType.BF16, **CHIPS[1])
    assert "dma_transpose" in package.source


@pytest.mark.parametrize("chip", CHIPS, ids=str)
@pytest.mark.parametrize("dtype", [DType.F32, DType.BF16])
def test_a_nan_stays_in_its_row_through_every_transposition(dtype, chip):
    shapes = [200, WIDTH], *LAYER
    rng = np.random.default_rng(0)
    x, *weights = (rng.standard_normal(tuple(shape), np.float32).astype(dtype.numpy) for shape in shapes)
    x[5, 7] = x[150, 300] = np.nan
    named = {f"w{number}": weight for number, weight in enumerate(weights, 1)}
    package = compile_graph(Model(cases.graph_of(layers, shapes, dtype), weights=named), **chip)
    (result,) = package.run(x, device="sim")
    assert np.flatnonzero(np.isnan(result.astype(np.float32)).any(1)).tolist() == [5, 150]


def test_a_tensor_that_loses_its_home_does_not_keep_an_order_that_only_suits_sbuf():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv1d(24, 24, 1), torch.nn.ReLU(), torch.nn.Conv1d(24, 24, 1, stride=2))
    model, x = model.bfloat16().eval(), torch.randn(2, 24, 41666).bfloat16()
    whole, first = (ranvier.torch.trace(each, x, compiler_args="--lnc 1") for each in (model, model[:2]))
    torch.testing.assert_close(whole(x), model(x), rtol=0.02, atol=0.02)
    assert timing.profile(whole.package).latency_ns < 2.5 * timing.profile(first.package).latency_ns


def test_a_plan_splits_no_axis_that_another_home_needs_whole():
    """The values have two heads to a slab, and the weights number their rows by all five."""
    torch.manual_seed(0)
    layers, bias = [torch.nn.Linear(64, 320) for _ in range(3)], torch.randn(1, 1, 5, 1, 4).bfloat16()

    def attend(x, *projections):
        *inputs, last = projections
        heads = (layer(x).unflatten(-1, (5, 64)).transpose(-2, -3) for layer in inputs)
        return last(F.scaled_dot_product_attention(*heads, bias.to(x.dtype)).transpose(-2, -3).flatten(-2))

    model, x = Step(attend, *layers, torch.nn.Linear(320, 64)).bfloat16(), torch.randn(8, 1, 4, 64).bfloat16()
    assert_as_near_as_eager(ranvier.torch.trace(model, x, compiler_args="--lnc 1"), model, x)
