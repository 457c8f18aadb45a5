"""Reductions, pooling and convolutions."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph import library, ops
from ranvier.graph.ops import Fn, Window
from tests.support.xla import braces, module, numbers, scalar_computation, typed

# Composing the maps x -> a * x + b is associative, but does not commute.
COMPOSE = scalar_computation(
    "f",
    ["s32"] * 4,
    "m = s32[] multiply(a, c)\nt = s32[] multiply(b, c)\ns = s32[] add(t, d)\nr = (s32[], s32[]) tuple(m, s)",
)
ONE_AND_ZERO = "one = s32[] constant(1)\nzero = s32[] constant(0)\n"


@st.composite
def slidings(draw, dilated=True):
    """One axis: its extent, its window, its base dilation, and the number of positions."""
    extent, spacing = draw(st.integers(1, 9)), draw(st.sampled_from([1, 1, 2, 3, 4] if dilated else [1]))
    size, stride = draw(st.integers(1, 5)), draw(st.integers(1, 4))
    dilation = draw(st.sampled_from([1, 1, 2, 3] if dilated else [1]))
    low, high = (draw(st.sampled_from([0, 0, 1, 3, -1] if dilated else [0, min(1, size - 1)])) for _ in range(2))
    reach = (extent - 1) * spacing + 1
    window = Window(size, stride, dilation, low, max(high, (size - 1) * dilation + 1 - reach - low))
    return extent, window, spacing, window.positions(reach)


def window_text(axes, extra=""):
    fields = {
        "size": [w.size for _, w, _, _ in axes],
        "stride": [w.stride for _, w, _, _ in axes],
        "pad": [f"{w.low}_{w.high}" for _, w, _, _ in axes],
        "lhs_dilate": [spacing for _, _, spacing, _ in axes],
        "rhs_dilate": [w.dilation for _, w, _, _ in axes],
    }
    return (
        "window={" + " ".join(f"{name}={'x'.join(map(str, values))}" for name, values in fields.items()) + extra + "}"
    )


def shapes(axes):
    return [axis[0] for axis in axes], [axis[3] for axis in axes]


def odd_numbers(shape):
    return [numbers(shape, "s32", seed) | np.int32(1) for seed in (0, 1)]


@pytest.mark.parametrize(("shape", "axes"), [([3, 77], [1]), ([5, 2, 7], [0, 2]), ([4], [0]), ([3, 0], [1])])
def test_reduce_keeps_the_order_of_its_elements(check, shape, axes):
    arrays, kept = odd_numbers(shape), typed("s32", [n for a, n in enumerate(shape) if a not in axes])
    body = f"{ONE_AND_ZERO}r = ({kept}, {kept}) reduce(p0, p1, one, zero), dimensions={braces(axes)}, to_apply=f"
    check(module(arrays, body, COMPOSE), *arrays)


@given(st.lists(slidings(), min_size=1, max_size=3), st.sampled_from(["add", "maximum"]))
def test_reduce_window(check, axes, opcode):
    shape, result = shapes(axes)
    arrays = numbers(shape), np.array(0 if opcode == "add" else -0.5, np.float32)
    combine = scalar_computation("f", ["f32"] * 2, f"r = f32[] {opcode}(a, b)")
    body = f"r = {typed('f32', result)} reduce-window(p0, p1), {window_text(axes)}, to_apply=f"
    check(module(arrays, body, combine), *arrays)


@given(st.lists(slidings(), min_size=1, max_size=2))
def test_reduce_window_of_two_operands(check, axes):
    shape, result = shapes(axes)
    arrays, each = odd_numbers(shape), typed("s32", result)
    body = f"{ONE_AND_ZERO}r = ({each}, {each}) reduce-window(p0, p1, one, zero), {window_text(axes)}, to_apply=f"
    check(module(arrays, body, COMPOSE), *arrays)


@pytest.mark.parametrize("length", [2, 33, 96, 1031])
@pytest.mark.parametrize("padding", ["{}_0", "0_{}"])
def test_cumulative_sum(check, length, padding):
    x, add = numbers([length, 3], "s32"), scalar_computation("f", ["s32"] * 2, "r = s32[] add(a, b)")
    window = f"window={{size={length}x1 pad={padding.format(length - 1)}x0_0}}"
    check(module([x], f"{ONE_AND_ZERO}r = s32[{length},3] reduce-window(p0, zero), {window}, to_apply=f", add), x)


@pytest.mark.parametrize("padding", ["12_0", "0_12"])
def test_a_custom_cumulative_window_keeps_the_order_of_its_elements(check, padding):
    arrays = odd_numbers([13])
    body = f"r = (s32[13], s32[13]) reduce-window(p0, p1, one, zero), window={{size=13 pad={padding}}}, to_apply=f"
    check(module(arrays, ONE_AND_ZERO + body, COMPOSE), *arrays)


def test_a_long_cumulative_window_is_linear_work():
    n = 10**6
    x, zero = b.parameter(0, [n], DType.F32), b.scalar(0, DType.F32)
    graph = b.function([x], lambda x: library.reduce_window([x], [zero], [Window(n, low=n - 1)], Fn.ADD))
    pools = [node for node in graph.nodes if isinstance(node.op, ops.ReduceWindow)]
    assert sum(node.size * math.prod(w.size for w in node.op.windows) for node in pools) < 40 * n
    assert len(graph.nodes) < 60


@settings(max_examples=15)
@given(
    st.lists(slidings(dilated=False), min_size=1, max_size=3),
    st.sampled_from(["GE", "LT"]),
    st.sampled_from(["add(a, b)", "copy(b)"]),
)
def test_select_and_scatter(check, axes, direction, combination):
    shape, positions = shapes(axes)
    arrays = numbers(shape, spread=4), numbers(positions), np.array(0.5, np.float32)
    select = scalar_computation("s", ["f32"] * 2, f"r = pred[] compare(a, b), direction={direction}")
    combine = scalar_computation("f", ["f32"] * 2, f"r = f32[] {combination}")
    body = f"r = {typed('f32', shape)} select-and-scatter(p0, p1, p2), {window_text(axes)}, select=s, scatter=f"
    check(module(arrays, body, select, combine), *arrays)


def test_the_gradient_of_a_plain_max_pool_is_element_wise():
    types = [b.parameter(0, [8, 16, n, n], DType.F32) for n in (24, 12)]
    windows, zero = [Window(), Window(), Window(2, 2), Window(2, 2)], b.scalar(0, DType.F32)
    graph = b.function(types, lambda x, g: [library.select_and_scatter(x, g, zero, windows, Fn.GREATER_EQUAL)])
    assert all(
        isinstance(n.op, ops.View | ops.Elementwise | ops.Iota | ops.Constant | ops.Parameter) for n in graph.nodes
    )


@given(st.lists(slidings(), min_size=1, max_size=3), st.sampled_from([(1, 1), (2, 1), (1, 2)]), st.data())
def test_convolution(check, axes, groupings, data):
    (groups, batch_groups), (space, result) = groupings, shapes(axes)
    digits = "012"[: len(axes)]
    extents = [
        {"b": 2 * batch_groups, "f": 3 * groups, **dict(zip(digits, space, strict=True))},
        {"o": 4, "i": 3, **{digit: axis[1].size for digit, axis in zip(digits, axes, strict=True)}},
        {"b": 2, "f": 4, **dict(zip(digits, result, strict=True))},
    ]
    labels = ["".join(data.draw(st.permutations(list(each)))) for each in extents]
    image, filters, output = ([each[label] for label in order] for each, order in zip(extents, labels, strict=True))
    reversal = " rhs_reversal=" + "x".join(data.draw(st.sampled_from("01")) for _ in axes)
    arrays = numbers(image), numbers(filters, seed=1)
    body = f"r = {typed('f32', output)} convolution(p0, p1), {window_text(axes, reversal)}, "
    body += "dim_labels={}_{}->{}, ".format(*labels) + f"feature_group_count={groups}, batch_group_count={batch_groups}"
    check(module(arrays, body), *arrays)


def test_negative_padding_with_a_window_as_large_as_the_input(check):
    arrays = numbers([2, 3, 4]), numbers([5, 3, 4], seed=1)
    body = "r = f32[2,5,1] convolution(p0, p1), window={size=4 pad=-1_1}, dim_labels=bf0_oi0->bf0"
    check(module(arrays, body), *arrays)


@pytest.mark.parametrize(("taps", "stride", "convolutions"), [(4, 2, 1), (3, 2, 4), (32, 16, 1)])
def test_a_transposed_convolution_multiplies_no_inserted_zeros(taps, stride, convolutions):
    def upsample(image, filters):
        options = {"strides": [stride] * 2, "padding": [1, 1], "output_padding": [0, 0], "dilations": [1, 1]}
        return [library.conv_transpose(image, filters, **options)]

    types = [b.parameter(0, shape, DType.F32) for shape in ([1, 8, 100, 100], [8, 4, taps, taps])]
    parts = [node for node in b.function(types, upsample).nodes if isinstance(node.op, ops.Conv)]
    assert len(parts) == convolutions
    assert sum(node.args[1].size * math.prod(node.shape[2:]) for node in parts) <= types[1].size * 101**2
