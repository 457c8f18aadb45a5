"""What the tuned schedules cost. The pinned figures may fall; one that rises is a regression."""

from functools import partial

import pytest

from ranvier.graph import build
from ranvier.graph.ops import Fn
from ranvier.target import cycles
from tests.backend import cases
from tests.backend.cases import Known, profiled

BF16 = 2


@pytest.mark.parametrize("rows", [1, 127, 128, 129, 1000])
def test_softmax_reads_its_input_once(rows):
    assert profiled(cases.softmax, [rows, 3001]).hbm_bytes == 2 * rows * 3001 * BF16


@pytest.mark.parametrize("rows", [128, 1024])
def test_layer_norm_reads_its_input_once(rows):
    scale_and_offset_for_every_partition = 2 * 128
    traffic = profiled(cases.layer_norm, [rows, 3001], Known([3001]), Known([3001])).hbm_bytes
    assert traffic == (2 * rows + scale_and_offset_for_every_partition) * 3001 * BF16


def test_bias_and_activation_cost_no_trip_to_hbm():
    shapes = [1024, 1024], Known([1024, 2048])
    fused = cases.compiled(cases.linear_silu, *shapes, Known([2048]))
    assert fused.program.kernels == 1
    output = 1024 * 2048 * BF16
    assert (
        profiled(cases.linear_silu, *shapes, Known([2048])).hbm_bytes
        < profiled(cases.matmul, *shapes).hbm_bytes + output
    )


def test_scores_never_reach_hbm():
    assert profiled(cases.attention, *[[2, 1500, 64]] * 3).hbm_bytes == 4 * 2 * 1500 * 64 * BF16


@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_a_large_dot_keeps_the_tensor_engine_useful(target):
    profile = profiled(cases.matmul, [4096, 4096], [4096, 4096], target=target)
    useful_ns = 4096**3 / (128 * 128 * 512) * cycles.product_ns(cycles.Product(128, 128, 512), profile.target)
    assert useful_ns >= 0.9 * max(profile.engine_busy_ns.values())


def test_a_chain_with_several_live_values_is_not_cut_at_every_op():
    def rounds(x, y):
        for _ in range(60):
            x, y = build.add(x, y), build.multiply(build.apply(Fn.TANH, y), x)
        return x, y

    assert cases.compiled(rounds, [100], [100]).program.kernels <= 8


def two_layers(x, first, second):
    return cases.matmul(build.apply(Fn.TANH, cases.matmul(x, first)), second)


@pytest.mark.parametrize("rows", [1, 100, 300])
def test_a_small_intermediate_never_reaches_hbm(rows):
    traffic = profiled(two_layers, [rows, 256], Known([256, 640]), Known([640, 256])).hbm_bytes
    assert traffic == 2 * (rows + 640) * 256 * BF16


PINNED = {
    "matmul": (cases.matmul, [[1500, 1250], Known([1250, 2503])], 17_516_500, 889),
    "decode": (cases.matmul, [[1, 4096], Known([4096, 3584])], 29_375_488, 1_059),
    "conv": (partial(cases.conv, padding=1), [[1, 256, 104, 152], Known([256, 256, 3, 3])], 35_500_032, 1_676),
    "thin_conv": (partial(cases.conv, padding=1), [[16, 3, 224, 224], Known([16, 3, 3, 3])], 83_955_104, 15_727),
    "attention": (cases.attention, [[2, 2048, 128]] * 3, 4_194_304, 1_564),
    "layer_norm": (cases.layer_norm, [[1001, 4096], Known([4096]), Known([4096])], 20_594_688, 132),
}


@pytest.mark.parametrize("name", PINNED)
def test_bytes_and_instructions_do_not_creep_back(name):
    function, shapes, hbm_bytes, instructions = PINNED[name]
    profile = profiled(function, *shapes)
    assert profile.hbm_bytes <= hbm_bytes
    assert profile.work.instructions <= instructions


def test_a_product_over_small_windows_takes_several_at_a_time():
    def into_windows(x, first, second):
        rows = build.reshape(build.apply(Fn.TANH, cases.matmul(x, first)), [32, 7, 2, 7, 256])
        windows = build.reshape(build.transpose(rows, [0, 2, 1, 3, 4]), [3136, 256])
        return cases.matmul(build.apply(Fn.TANH, cases.matmul(windows, second)), first)

    def in_order(x, first, second):
        return cases.matmul(build.apply(Fn.TANH, two_layers(x, first, second)), first)

    shapes = [3136, 256], Known([256, 256]), Known([256, 256])
    assert profiled(into_windows, *shapes, lnc=1).latency_ns < 1.1 * profiled(in_order, *shapes, lnc=1).latency_ns
