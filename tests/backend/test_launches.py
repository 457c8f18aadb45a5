"""Launches stay within their budget and few in number, and HBM is planned."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.compiler import compile_model
from ranvier.errors import InputError
from ranvier.graph import build
from ranvier.graph.ir import Graph, Model, located
from ranvier.graph.ops import Fn
from ranvier.kernel.steps import Tensor
from ranvier.link.launch import Use, wire
from ranvier.lint import lint
from ranvier.machine import ir
from ranvier.machine.code import Function
from ranvier.options import Options
from ranvier.runtime.program import Call
from tests.backend import cases
from tests.backend.cases import Known, check, compiled
from tests.support.run import compile_graph


def layers(x, *weights):
    for weight in weights:
        x = cases.softmax(cases.matmul(x, weight))
    return x


def distinct_launches(count, batch, **options):
    return len(compiled(layers, [batch, 1024], *[Known([1024, 1024])] * count, **options).program.launches)


@pytest.mark.parametrize("lnc", [1, 2])
def test_one_op_larger_than_the_budget_is_cut_to_fit(lnc):
    shapes = [1, 130, 75, 300], Known([130, 130, 3, 3])
    convolve = partial(cases.conv, padding=1)
    assert compiled(convolve, *shapes, dtype=DType.F32).program.launches[0].instructions > 2000
    package = check(convolve, partial(F.conv2d, padding=1), *shapes, max_instructions=1000, lnc=lnc)
    assert max(launch.instructions for launch in package.program.launches) <= 1000


@pytest.mark.parametrize("budget", [2000, 100_000])
@pytest.mark.parametrize(("count", "batch"), [(3, 256), (12, 2048), (24, 4099), (7, 65536)])
def test_doubling_layers_or_batch_adds_at_most_two_launches(count, batch, budget):
    launches = partial(distinct_launches, max_instructions=budget)
    assert max(launches(2 * count, batch), launches(count, 2 * batch)) <= launches(count, batch) + 2


def test_very_long_windows_and_rows_fit_the_smallest_budget():
    def long_rows(table):
        return build.gather(table, build.constant(np.array([2, 0], np.int32)), 4_000_003, 4_000_003)

    long_window = compiled(cases.conv, [3, 400, 2000], Known([2, 400, 283]), max_instructions=1000)
    for result in long_window, compiled(long_rows, [3, 4_000_003], max_instructions=1000):
        assert max(launch.instructions for launch in result.program.launches) <= 1000


def test_a_deep_model_reuses_hbm():
    activation, weight = 65536 * 1024 * 2, 1024 * 1024 * 2
    program = compiled(layers, [65536, 1024], *[Known([1024, 1024])] * 40).program
    assert sum(isinstance(step, Call) for step in program.steps) > 1
    assert 2 * activation <= program.hbm_peak_bytes - 40 * weight <= 5 * activation


def test_a_model_too_large_is_told_its_size_and_the_ranks_that_would_hold_it():
    with pytest.raises(InputError, match=r"(?s)needs 32\b.*GiB of HBM.*largest tensors.*at least 2 ranks") as refusal:
        compiled(layers, [8, 32768], *[Known([32768, 32768])] * 16)
    assert refusal.value.code == "hbm-limit"


def test_a_tensor_beyond_32_bit_addresses_is_refused():
    with pytest.raises(InputError, match="2,147,483,648 elements"):
        compiled(lambda x: build.apply(Fn.TANH, x), [2**31])


def test_values_that_a_loop_swaps_or_keeps():
    def loop(x, y):
        body = build.function([x, x, y], lambda a, b, c: [build.add(b, c), a, c])
        first, second, kept = build.repeat(3, body, [x, x, y])
        return build.add(first, kept), build.multiply(second, y)

    check(loop, lambda x, y: (x + 3 * y, (x + y) * y), [130, 5], [130, 5], lnc=2)


def test_a_value_used_by_two_kernels_is_stored_by_the_first():
    def both(x, weight):
        shared = build.apply(Fn.TANH, x)
        return cases.softmax(shared), cases.matmul(shared, weight)

    package = check(both, lambda x, w: (x.tanh().softmax(-1), torch.tanh(x) @ w), [200, 300], [300, 50])
    assert package.program.kernels == 2


def test_a_table_is_stored_before_the_gather_that_reads_it():
    def pick_then_scale(x):
        table = build.apply(Fn.EXP, x)
        row = build.gather(table, build.constant(np.array([2], np.int32)), 5, 5)
        return build.multiply(table, row)

    check(pick_then_scale, lambda x: x.exp() * x.exp()[2], [4, 5])


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize(("shape", "in_place"), [([64, 66], True), ([3, 5], False)])
def test_an_output_is_written_into_the_input_donated_for_it(shape, in_place, lnc):
    graph = cases.graph_of(lambda x, y: (build.multiply(x, y), build.add(x, y)), [shape, shape])
    package = compile_graph(Model(graph, aliases={1: 0}), lnc=lnc)
    x, y = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    np.testing.assert_array_equal(package.run(x.copy(), y), [x * y, x + y])
    assert (package.program.outputs[1] == package.program.inputs[0]) == in_place


def test_names_from_the_model_stay_in_comments():
    name = 'x"""\nimport os\r\u2028# coding: utf-7\x00'
    with located(Source(name, name, f"/home/someone/{name}.py", 3)):
        x = build.parameter(0, [4], DType.F32, name)
        graph = Graph((x,), (build.apply(Fn.TANH, x),))
    source = compile_model(Model(graph), Options()).source
    assert source.isascii() and "someone" not in source and not lint(source)
    assert re.findall(r"^.*import os.*$", source, re.MULTILINE)[0].startswith("#")


def test_the_same_graph_gives_the_same_text():
    texts = {compiled(cases.attention, *[[3, 200, 40]] * 3, lnc=2).source for _ in range(3)}
    assert len(texts) == 1


@pytest.mark.parametrize("shape", [(300, 700), (4100, 96), (129, 2050)])
def test_the_highest_level_is_never_slower_than_the_default(shape):
    def layer(x, scale, offset, weight):
        return cases.softmax(cases.matmul(cases.layer_norm(x, scale, offset), weight))

    shapes = shape, shape[-1:], shape[-1:], cases.Known([shape[-1], 900])
    default, highest = (cases.profiled(layer, *shapes, optlevel=level).latency_ns for level in (2, 3))
    assert highest <= default


def test_scratch_that_several_members_of_a_pair_read_is_given_away_only_once():
    def use(written, *read):
        buffers = [ir.Buffer(f"b{number}", ir.Memory.HBM, DType.F32, 0, size) for number in range(1 + len(read))]
        copies = (ir.Dma(ir.Engine.DMA, ir.whole(buffers[0]), ir.whole(buffer)) for buffer in buffers[1:])
        return Use(Function("kernel", tuple(buffers), tuple(copies)), (written, *read), ())

    size = 1 << 24
    given, shared, *others, result = (Tensor(size, DType.F32, Source()) for _ in range(6))
    uses = use(shared, given), use(others[0], shared, shared), use(others[1], given), use(others[2], given)
    *_, last = wire([*uses, use(result, *others)], {given}, {result}, 1, given).code.steps
    assert len(set(last.tensors)) == 4
