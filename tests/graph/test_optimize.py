"""Each rewrite gives the graph that it promises, and the values of the graph that it was given."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranvier.base.dtypes import DType
from ranvier.frontends import hlo
from ranvier.graph import build as b
from ranvier.graph import ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ir import Graph
from ranvier.graph.ops import Fn, Window
from ranvier.graph.optimize import optimize
from ranvier.graph.prepare import fold_weights
from ranvier.graph.text import op_name
from ranvier.options import Options
from tests.support.legal import graph_of
from tests.support.run import assert_close

F32, S32 = DType.F32, DType.S32


def normal(*shape):
    return np.random.default_rng(len(shape) + sum(shape)).standard_normal(shape, np.float32)


def work(graph):
    """The ops that cost something."""
    return Counter(op_name(node.op) for node in graph.nodes if node.args and not isinstance(node.op, ops.View))


def optimized(function, *arrays, weights=None, tolerance=1e-5):
    graph = graph_of(function, *arrays)
    result = fold_weights(optimize(graph, Options()))
    for actual, expected in zip(*(evaluate(g, arrays, weights or {}) for g in (result, graph)), strict=True):
        assert_close(actual, expected, tolerance)
    return result


def test_identities_and_repeated_work_vanish():
    def function(x):
        one = b.convert(b.full(x.shape, 1, S32), F32)
        first, second = (b.apply(Fn.EXP, b.add(b.multiply(one, x), 0)) for _ in range(2))
        return b.add(b.maximum(first, -math.inf), b.divide(second, 1))

    assert work(optimized(function, normal(3, 4))) == {"exp": 1, "add": 1}


def test_infinities_and_nans_survive():
    x = np.float32([np.inf, np.nan, 1])
    assert work(optimized(lambda x: [b.multiply(x, 0), b.subtract(x, x), b.equal(x, x)], x)).total() == 3


@pytest.mark.parametrize(
    ("middle", "final", "steps"),
    [(DType.S64, DType.U8, 1), (DType.F32, DType.S32, 1), (DType.F32, DType.S8, 2), (DType.BF16, DType.F32, 2)],
)
def test_only_lossless_conversions_are_skipped(middle, final, steps):
    graph = optimized(lambda x: b.convert(b.convert(x, middle), final), np.int16([-32767, -1, 301]), tolerance=0)
    assert work(graph) == {"convert": steps}


def test_a_reciprocal_is_taken_once_unless_the_quotient_must_be_exact():
    x, divisor = np.arange(1, 201, dtype=np.float32).reshape(100, 2) * 41, np.float32([41, 47])
    graph = optimized(lambda x, y: b.apply(Fn.TANH, b.divide(x, y)), x, divisor)
    assert [node.size for node in graph.nodes if node.op == ops.Elementwise(Fn.DIVIDE)] == [2]
    assert work(optimized(lambda x, y: b.apply(Fn.FLOOR, b.divide(x, y)), x, divisor)) == {"divide": 1, "floor": 1}


def test_empty_tensors_are_left_only_at_the_boundary():
    def function(x, nothing):
        return [b.concatenate([x, b.apply(Fn.EXP, nothing)], 0), b.apply(Fn.EXP, nothing)]

    assert not work(optimized(function, normal(2, 3), normal(0, 3)))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data())
def test_any_chain_of_views_keeps_its_elements(data):
    x = np.arange(72, dtype=np.int32).reshape(4, 3, 6)

    def step(view):
        axis = data.draw(st.integers(0, view.rank - 1))
        extent, kind = view.shape[axis], data.draw(st.integers(0, 6))
        start = data.draw(st.integers(0, extent - 1))
        rows = data.draw(st.sampled_from([n for n in range(1, 13) if view.size % n == 0]))
        return [
            lambda: b.reshape(view, (rows, view.size // rows)),
            lambda: b.move_axis(view, axis, 0),
            lambda: b.reverse(view, [axis]),
            lambda: b.slice_axis(view, axis, start, extent, 1 + rows % 2),
            lambda: b.move_axis(b.broadcast_to(view, (2, *view.shape)), 0, axis + 1),
            lambda: b.concatenate([b.slice_axis(view, axis, start, extent), b.slice_axis(view, axis, 0, start)], axis),
            lambda: b.concatenate([view, view], axis),
        ][kind]()

    def chain(view):
        for _ in range(data.draw(st.integers(2, 6))):
            view = step(view)
        return view

    optimized(chain, x)


@pytest.mark.parametrize(
    ("rows", "gathers"),
    [([0, 0, 1, 1, 2, 2], 0), ([5, 3, 1], 0), ([2, 1, 0, 3, 2, 1, 4, 3, 2], 0), ([0, 1, 3], 1), ([0, 0, 1, 2], 1)],
)
def test_a_regular_gather_is_a_view(rows, gathers):
    graph = optimized(lambda table: b.gather(table, b.constant(np.int32(rows)), 4, 4), normal(6, 4))
    assert work(graph).total() == gathers


def test_pieces_of_one_tensor_join_into_a_view():
    def function(x):
        first, rest = b.slice_axis(x, 1, 0, 2), b.slice_axis(x, 1, 2, 7)
        return [b.concatenate([first, rest], 1), b.concatenate([x, x, x], 0)]

    assert not work(optimized(function, normal(3, 8)))


@pytest.mark.parametrize(("fill", "pads"), [(0, 0), (1, 1)])
def test_zero_padding_joins_a_convolution(fill, pads):
    def function(image, filters):
        padded = b.pad(b.pad(image, fill, (0, 1, 0, 0), (0, 0, 2, 0)), fill, (0, 1, 1, 0), (0, 0, 0, 0))
        return b.conv(b.transpose(padded, (0, 3, 1, 2)), filters, [Window(3, low=1), Window(2, 2)])

    assert work(optimized(function, normal(1, 5, 6, 2), normal(4, 2, 3, 2))) == Counter(conv=1, pad=pads)


def _erf_gelu(x, half=0.5, scale=0.5**0.5):
    return b.multiply(b.multiply(half, x), b.add(1, b.apply(Fn.ERF, b.multiply(x, scale))))


def _tanh_gelu(x, cubic=0.044715):
    inner = b.multiply(math.sqrt(2 / math.pi), b.add(x, b.multiply(cubic, b.apply(Fn.POWER, x, 3))))
    return b.multiply(x, b.multiply(0.5, b.add(b.apply(Fn.TANH, inner), 1)))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (_erf_gelu, {"gelu": 1}),
        (lambda x: b.divide(b.multiply(x, b.add(b.apply(Fn.ERF, b.divide(x, 2**0.5)), 1)), 2), {"gelu": 1}),
        (lambda x: _erf_gelu(x, half=3, scale=0.6), {"gelu": 1, "multiply": 2}),
        (_tanh_gelu, {"gelu_tanh": 1}),
        (lambda x: _tanh_gelu(x, cubic=0.05), {"tanh": 1, "multiply": 6, "add": 2}),
        (lambda x: b.multiply(b.divide(1, b.add(1, b.apply(Fn.EXP, b.apply(Fn.NEGATE, x)))), x), {"silu": 1}),
    ],
)
def test_activations_are_recognised(function, expected):
    assert work(optimized(function, 3 * normal(50))) == expected


def test_a_run_time_coefficient_is_not_assumed():
    assert "gelu" not in work(optimized(lambda x, scale: _erf_gelu(x, scale=scale), normal(50), np.float32(0.3)))


def _softmax(x, axis, sum_axis=None):
    weights = b.apply(Fn.EXP, b.subtract(x, b.reduce(Fn.MAXIMUM, x, [axis], keep_axes=True)))
    return b.divide(weights, b.reduce(Fn.ADD, weights, [axis if sum_axis is None else sum_axis], keep_axes=True))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda s, v: b.dot(_softmax(s, 2), v), {"attend": 1}),
        (lambda s, v: b.dot(v, _softmax(s, 1)), {"attend": 1}),
        (lambda s, v: b.dot(_softmax(s, 1), v), {"softmax": 1, "dot": 1}),
        (lambda s, v: [b.dot(p := _softmax(s, 2), v), p], {"softmax": 1, "dot": 1}),
    ],
)
def test_attention_is_recognised_where_rows_are_summed_over(function, expected):
    assert work(optimized(function, normal(2, 5, 5), normal(2, 5, 5) + 1)) == expected


def test_statistics_of_different_axes_are_no_softmax():
    assert "softmax" not in work(optimized(lambda x: _softmax(x, 1, sum_axis=0), normal(4, 4)))


def test_masked_rows_keep_their_zeros():
    def function(scores, values):
        masked = b.reduce(Fn.AND, b.equal(scores, -math.inf), [2], keep_axes=True)
        return b.dot(b.select(masked, 0, _softmax(scores, 2)), values)

    scores = normal(1, 3, 4)
    scores[0, 1] = -np.inf
    assert work(optimized(function, scores, normal(1, 4, 2))) == {"attend": 1}


def test_batch_norm_folds_into_the_filters():
    weights = {"filters": normal(4, 2, 3), **{name: normal(4) + i for i, name in enumerate("abcd", 5)}}
    filters, bias, mean, variance, offset = (b.weight(name, x.shape, F32) for name, x in weights.items())

    def function(image):
        def spread(vector):
            return b.reshape(vector, (4, 1))

        centred = b.subtract(b.add(b.conv(image, filters, [Window(3)]), spread(bias)), spread(mean))
        return b.add(b.divide(centred, b.apply(Fn.SQRT, spread(variance))), spread(offset))

    assert work(optimized(function, normal(1, 2, 6), weights=weights)) == {"conv": 1, "add": 1}


def test_a_scale_along_another_axis_stays_out_of_the_weights():
    weights = {"w": normal(1, 4, 4), "s": normal(4, 1)}
    w, s = (b.weight(name, x.shape, F32) for name, x in weights.items())
    graph = optimized(lambda x: b.multiply(b.dot(x, w), s), normal(1, 4, 4), weights=weights)
    assert work(graph) == {"dot": 1, "multiply": 1}


def test_a_group_norm_scales_once():
    def function(x, mean, inverse, scale):
        normal = b.multiply(b.subtract(b.reshape(x, (2, 3, 256)), mean), inverse)
        return b.multiply(b.reshape(normal, x.shape), scale)

    graph = optimized(function, normal(2, 6, 8, 16), normal(2, 3, 1), normal(2, 3, 1) + 3, normal(6, 1, 1))
    assert sorted(node.size for node in graph.nodes if node.op == ops.Elementwise(Fn.MULTIPLY)) == [12, 1536]


def test_a_loop_carries_only_what_it_needs():
    def function(x, y):
        initial = [x, y, b.full(x.shape, 2, F32), y]
        body = b.function(
            initial, lambda x, y, two, dead: [b.add(b.multiply(x, two), y), y, two, b.apply(Fn.EXP, dead)]
        )
        return b.repeat(3, body, initial)[:2]

    graph = optimized(function, normal(3), normal(3) + 1)
    (loop,) = [node for node in graph.nodes if isinstance(node.op, ops.Repeat)]
    assert loop.args == graph.parameters
    assert graph.outputs[1] is graph.parameters[1]


def test_a_known_branch_is_inlined():
    def function(x):
        sides = [b.function([x], lambda x, fn=fn: [b.apply(fn, x)]) for fn in (Fn.EXP, Fn.SIN)]
        return b.if_(b.less(b.scalar(2, S32), 1), *sides, [x])

    assert work(optimized(function, normal(3))) == {"sin": 1}


def test_a_collective_of_constants_is_not_folded():
    graph = fold_weights(optimize(Graph((), (b.add(b.rank(4), 1),)), Options()))
    assert (work(graph)["collective"], work(graph)["add"]) == (1, 1)


def test_a_long_chain_does_not_recurse():
    def function(x):
        for _ in range(1500):
            x = b.reshape(b.transpose(b.reshape(b.add(x, 0), (2, 3)), (1, 0)), (6,))
        return x

    assert not work(optimized(function, normal(6)))


@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("bert_base", {"attend": 12, "gelu": 12}, ["exp", "erf"]),
        ("gpt2", {"attend": 12}, ["exp", "power", "concatenate"]),
        ("sdxl_vae_decoder_104x152", {"attend": 1, "silu": 29}, ["gather", "select", "softmax"]),
        ("resnet50", {"reducewindow": 1}, ["pad", "while", "repeat"]),
    ],
)
def test_real_models_come_out_clean(shared, name, present, absent):
    left = work(optimize(hlo.read(shared / "hlo" / f"{name}.pb").graph, Options()))
    assert {op: left[op] for op in [*present, *absent]} == present | dict.fromkeys(absent, 0)
