"""What crosses the boundary, what loops know of their values, and what common code costs."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ir import Graph, Node
from ranvier.graph.legalize import legalize
from ranvier.graph.ops import Fn
from ranvier.options import Options
from tests.support.legal import graph_of, instructions, interpreted

F32, BF16, S32, S64 = DType.F32, DType.BF16, DType.S32, DType.S64
LONGS, ROWS = np.arange(6, dtype=np.int64), np.zeros((8, 100), np.float32)


def encodings(function, *arrays, aliases=None, **options):
    _, inputs, outputs = legalize(graph_of(function, *arrays), Options(**options), aliases or {})
    return [port.encoding.value for port in (*inputs, *outputs)]


def assert_same(run, function, *arrays, **options):
    graph = graph_of(function, *arrays)
    for actual, expected in zip(run(graph, *arrays, **options), evaluate(graph, arrays), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_an_output_is_narrowed_only_if_it_must_fit():
    def function(x):
        return [build.maximum(x, 3), build.add(x, 1), build.less(x, 2)]

    assert encodings(function, LONGS) == ["narrowed", "narrowed", "pair", "plain"]
    assert encodings(function, LONGS, native_int64=True) == ["pair", "pair", "pair", "plain"]


def test_scalars_and_seeds_keep_all_their_bits():
    def function(scalar, seed, looped, index):
        state = build.convert(build.add(build.multiply(seed, 214013), 2531011), DType.U64)
        body = build.function([looped], lambda x: [build.apply(Fn.SHIFT_RIGHT_LOGICAL, x, 3)])
        high = build.apply(Fn.SHIFT_RIGHT_LOGICAL, state, 32)
        return [build.convert(x, S32) for x in (scalar, high, *build.repeat(2, body, [looped]), index)]

    assert encodings(function, np.int64(1), LONGS, LONGS, LONGS)[:4] == ["pair", "pair", "pair", "narrowed"]


def test_aliases_share_an_encoding():
    def function(count, copy, index):
        return [build.add(count, 1), count, build.minimum(index, 5)]

    assert encodings(function, LONGS, LONGS, LONGS, aliases={0: 0, 1: 1, 2: 2}) == ["pair", "pair", "narrowed"] * 2
    assert encodings(lambda x: build.clamp(x, 0, 1), np.int64(1), aliases={0: 0}) == ["pair", "pair"]


def test_ports_keep_names_shapes_and_types():
    named, unused = build.parameter(0, (2, 0), DType.PRED, "mask"), build.parameter(1, (3,), DType.U64)
    legal, inputs, outputs = legalize(Graph((named, unused), (named,)), Options(native_int64=True))
    assert [(p.name, p.shape, p.dtype) for p in (*inputs, *outputs)] == [
        ("mask", (2, 0), DType.PRED),
        ("input1", (3,), DType.U64),
        ("output0", (2, 0), DType.PRED),
    ]
    assert [x.type for x in (*legal.parameters, *legal.outputs)] == ["u8[2,0]", "u32[3,2]", "u8[2,0]"]


def test_weights_change_representation_at_compile_time():
    weights = {"wide": np.int64([2**40, -1]), "double": np.float64([0.5, 3]), "flags": np.array([True, False])}
    leaves = [build.weight(name, (2,), DType(x.dtype.name)) for name, x in weights.items()]
    graph = Graph((), tuple(Node(ops.Prepared(x), (), x.shape, x.dtype) for x in leaves))
    for actual, expected in zip(interpreted(graph, weights=weights), weights.values(), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def counted(i, total, x):
    return [build.add(i, 1), build.add(build.multiply(total, 1_000_003), i), build.add(x, build.convert(i, F32))]


def loop_start(x):
    return [build.scalar(0, S64), build.scalar(1, S64), x]


def repeat_loop(x):
    return build.repeat(9, build.function(loop_start(x), counted), loop_start(x))


def while_loop(x):
    condition = build.function(loop_start(x), lambda i, *_: [build.greater(9, i)])
    return build.while_(condition, build.function(loop_start(x), counted), loop_start(x))


@pytest.mark.parametrize("loop", [repeat_loop, while_loop])
def test_counters_stay_narrow_while_other_values_grow(run, loop):
    assert_same(run, loop, ROWS)
    assert encodings(loop, ROWS) == ["plain", "narrowed", "pair", "plain"]


def test_a_range_that_spreads_through_many_loop_values(run):
    def function(x):
        start = [x, *[build.full(x.shape, 1, S64)] * 6]
        body = build.function(start, lambda *xs: [build.multiply(xs[0], 70_000), *xs[:-1]])
        return build.repeat(8, body, start)

    assert_same(run, function, LONGS)


@pytest.mark.parametrize("depth", [2, 5])
def test_nested_loops(run, depth):
    def function(x, left=depth):
        if not left:
            return [build.add(build.multiply(x, 3), 1)]
        return build.repeat(2, build.function([x], lambda y: function(y, left - 1)), [x])

    assert_same(run, function, LONGS)


@pytest.mark.parametrize("taken", [False, True])
def test_branches_agree_on_a_layout(run, taken):
    def function(predicate, x):
        narrow = build.function([x], lambda y: [build.clamp(y, -1, 2), build.less(y, 2), build.scalar(7, S64)])
        wide = build.function([x], lambda y: [build.multiply(y, -(2**40)), build.less(y, 4), build.scalar(7, S64)])
        return build.if_(predicate, narrow, wide, [x])

    assert_same(run, function, np.array(taken), LONGS)


def test_a_long_chain_needs_no_recursion():
    def function(x):
        for _ in range(5000):
            x = build.add(build.transpose(x, (1, 0)), 1)
        return x

    assert instructions(graph_of(function, ROWS), ROWS.size) == ["add"] * 5000


def rms_norm(x):
    wide = build.convert(x, F32)
    mean = build.divide(build.reduce(Fn.ADD, build.multiply(wide, wide), (1,), keep_axes=True), 100)
    scale = build.apply(Fn.RSQRT, build.broadcast_to(build.add(mean, 1e-6), x.shape))
    return build.convert(build.multiply(wide, scale), x.dtype)


def causal_mask(x):
    row, column = (build.iota(x.shape, axis, S64) for axis in range(2))
    return build.select(build.less_equal(column, build.add(row, 3)), x, -np.inf)


def flat_index(x):
    row, column = (build.iota(x.shape, axis, S64) for axis in range(2))
    return build.add(build.multiply(row, 100), column)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (rms_norm, ["multiply", "multiply"]),
        (causal_mask, ["less_equal", "select"]),
        (flat_index, ["add"]),
        (lambda x: build.softmax(x, 1, zero_masked_rows=True), ["subtract", "exp", "multiply"]),
        (
            lambda x: build.apply(Fn.TANH, build.divide(x, build.reduce(Fn.ADD, x, (1,), keep_axes=True))),
            ["multiply", "tanh"],
        ),
        (lambda x: build.apply(Fn.POWER, x, 3), ["multiply", "multiply"]),
        (lambda x: build.apply(Fn.LOG, build.clamp(x, 1e-3, 10)), ["maximum", "minimum", "log"]),
        (lambda x: build.multiply(x, build.convert(build.greater(x, 0), x.dtype)), ["greater", "multiply"]),
    ],
)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_common_code_has_no_guards_on_its_large_tensors(function, expected, dtype):
    assert instructions(graph_of(function, ROWS.astype(dtype.numpy)), ROWS.size) == expected


def test_clamping_a_64_bit_index_takes_two_instructions():
    graph = graph_of(lambda x: build.convert(build.clamp(x, 0, 999), S32), LONGS)
    assert instructions(graph, 1) == ["maximum", "minimum"]


def test_a_product_of_widened_operands_reads_and_writes_the_narrow_type():
    x = np.zeros((1, 4, 4), BF16.numpy)
    graph = graph_of(lambda a, b: build.convert(build.dot(build.convert(a, F32), build.convert(b, F32)), BF16), x, x)
    assert [node.dtype for node in legalize(graph, Options())[0].nodes] == [BF16] * 3


def test_quotients_stay_exact_across_control_flow(run):
    def function(a, b):
        divides = build.function([a, b], lambda a, b: [build.divide(a, b), b])
        floors = build.function([a], lambda x: [build.apply(Fn.FLOOR, x)])
        inside = build.repeat(1, divides, [a, b])[0]
        return [
            build.convert(inside, S32),
            *build.if_(build.scalar(1, DType.PRED), floors, floors, [build.divide(a, b)]),
        ]

    divisors = np.arange(1, 200, dtype=np.float32)
    assert_same(run, function, 3 * divisors, divisors)


def as_an_inner_value(fn, *operands):
    result = build.apply(fn, *operands)
    return build.dot_general(result, result, ([0], [0])) if result.dtype.is_float else result


def test_the_documented_costs_are_current():
    page = (Path(__file__).parents[2] / "docs" / "numerics.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (\d+) \| ?(\d*) \| ?(\d*) \|$", page, re.MULTILINE)
    assert rows
    for name, *counts in rows:
        for dtype, count in zip(("float32", "int32", "int64"), counts, strict=True):
            if count:
                operands = [np.zeros(2, dtype)] * (2 if counts[1] else 1)
                # An output would be corrected, so the result goes on into a product.
                graph = graph_of(partial(as_an_inner_value, Fn(name)), *operands)
                assert len(instructions(graph, 1, native_int64=True)) == int(count), (name, dtype)
