"""The interpreter against XLA CPU, and the contracts that it enforces for the chip."""

import jax
import numpy as np
import pytest
from jax import lax

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.interpret import ContractViolation, evaluate
from ranvier.graph.ir import Graph, Node
from ranvier.graph.ops import Chip, Fn, Window


def run(function, *arrays, **options):
    arrays = [np.asarray(array) for array in arrays]
    graph = build.function([build.constant(array) for array in arrays], lambda *nodes: [function(*nodes)])
    return evaluate(graph, arrays, **options)[0]


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


INTEGER_BINARY = {
    Fn.ADD: lax.add,
    Fn.SUBTRACT: lax.sub,
    Fn.MULTIPLY: lax.mul,
    Fn.DIVIDE: lax.div,
    Fn.REMAINDER: lax.rem,
    Fn.SHIFT_LEFT: lax.shift_left,
    Fn.SHIFT_RIGHT_LOGICAL: lax.shift_right_logical,
    Fn.SHIFT_RIGHT_ARITHMETIC: lax.shift_right_arithmetic,
}
INTEGER_UNARY = {Fn.POPCOUNT: lax.population_count, Fn.COUNT_LEADING_ZEROS: lax.clz, Fn.SIGN: lax.sign}


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integer_arithmetic_is_xlas(dtype):
    limits = np.iinfo(dtype)
    edges = np.array([0, 1, 2, 7, -1, -7, limits.bits - 1, limits.bits]).astype(dtype)
    edges = np.concatenate([edges, np.array([limits.min, limits.max], dtype)])
    x, y = np.meshgrid(edges, edges)
    with jax.enable_x64():
        binary = jax.jit(lambda x, y: {fn: f(x, y) for fn, f in INTEGER_BINARY.items()})(x, y)
        unary = jax.jit(lambda x: {fn: f(x) for fn, f in INTEGER_UNARY.items()})(x)
    for fn, expected in binary.items():
        np.testing.assert_array_equal(run(lambda x, y, fn=fn: build.apply(fn, x, y), x, y), expected, str(fn))
        assert run(lambda x, y, fn=fn: build.apply(fn, x, y), x[4, 5], y[4, 5]) == np.asarray(expected)[4, 5]
    for fn, expected in unary.items():
        np.testing.assert_array_equal(run(lambda x, fn=fn: build.apply(fn, x), x), expected, str(fn))


def test_float_functions_are_xlas():
    functions = {
        Fn.SIGN: lax.sign,
        Fn.ROUND_HALF_AWAY: lax.round,
        Fn.RSQRT: lax.rsqrt,
        Fn.ERF: lax.erf,
        Fn.SIGMOID: lax.logistic,
        Fn.SILU: jax.nn.silu,
        Fn.MISH: jax.nn.mish,
        Fn.GELU: lambda x: jax.nn.gelu(x, approximate=False),
        Fn.GELU_TANH: jax.nn.gelu,
        Fn.GELU_GRADIENT: jax.vmap(jax.grad(lambda x: jax.nn.gelu(x, approximate=False))),
    }
    x = np.array([0.0, -0.0, 0.49999997, 0.5, -2.5, 3.0, -7.0, 1e9, np.inf, np.nan], np.float32)
    results = jax.jit(lambda x: {fn: f(x) for fn, f in functions.items()})(x)
    for fn, expected in results.items():
        np.testing.assert_allclose(run(lambda x, fn=fn: build.apply(fn, x), x), expected, 1e-5, 1e-6, err_msg=fn)


@pytest.mark.parametrize("dtype", [DType.S8, DType.U32, DType.S64, DType.U64, DType.PRED, DType.BF16])
def test_conversion_truncates_and_saturates(dtype):
    x = np.array([0.9, -1.9, 2.5, 300, -300, 2.0**32, 2.0**63, 1e30, -np.inf, np.nan], np.float32)
    with jax.enable_x64():
        expected = np.asarray(lax.convert_element_type(x, dtype.numpy))
    assert run(lambda x: build.convert(x, dtype), x).tobytes() == expected.tobytes()


def test_grouped_dilated_convolution():
    image, filters = normal(2, 6, 9, 8), normal(4, 3, 3, 2)
    windows = [Window(3, 2, 1, 1, 2), Window(2, 1, 3, 0, 1)]
    expected = lax.conv_general_dilated(image, filters, (2, 1), [(1, 2), (0, 1)], None, (1, 3), feature_group_count=2)
    np.testing.assert_allclose(run(lambda x, w: build.conv(x, w, windows, 2), image, filters), expected, atol=1e-5)


def test_pooling_pads_with_the_identity():
    x = normal(5, 7) - 10
    expected = lax.reduce_window(x, -np.inf, lax.max, (2, 3), (1, 2), [(1, 0), (1, 1)])
    pooled = run(lambda x: build.reduce_window(Fn.MAXIMUM, x, [Window(2, low=1), Window(3, 2, 1, 1, 1)]), x)
    np.testing.assert_array_equal(pooled, expected)


def test_views_copy_nothing():
    x = normal(6, 8).astype(DType.BF16.numpy)
    viewed = run(
        lambda x: build.reverse(build.transpose(build.strided(x, (3, 2, 4), (16, 0, -2), 7), (2, 0, 1)), [1]), x
    )
    assert np.shares_memory(viewed, x)
    np.testing.assert_array_equal(viewed[:, :, 1], x[4::-2, ::-2].T)


def test_attention_zeroes_masked_rows_only_when_asked():
    scores, values = normal(1, 3, 4), normal(1, 4, 2)
    scores[0, 1] = -np.inf
    expected = np.asarray(jax.nn.softmax(scores) @ values)
    for zero, wanted in (False, expected), (True, np.nan_to_num(expected)):
        got = run(lambda s, v, zero=zero: Node(ops.Attend(zero), (s, v), (1, 3, 2), DType.F32), scores, values)
        np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_control_flow():
    def collatz_steps(start):
        like = [start, start]

        def step(n, steps):
            halve = build.function([n], lambda n: [build.divide(n, 2)])
            triple = build.function([n], lambda n: [build.add(build.multiply(n, 3), 1)])
            return [build.if_(build.equal(build.and_(n, 1), 0), halve, triple, [n])[0], build.add(steps, 1)]

        unfinished = build.function(like, lambda n, steps: [build.greater(n, 1)])
        return build.while_(unfinished, build.function(like, step), [start, build.scalar(0, DType.S32)])[1]

    assert run(collatz_steps, np.int32(27)) == 111


def test_the_chip_rounds_and_saturates_in_float32():
    x = np.array([0.5, 1.5, -2.5, 1e10], np.float32)
    assert run(lambda x: build.native(Chip.COPY, DType.S32, x), x).tolist() == [0, 2, -2, 2**31 - 1]
    assert run(lambda x: build.native(Chip.ADD, DType.S32, x, 1), np.int32(2**24)) == 2**24
    numbers = np.array([2**24, 1], np.int32)
    assert run(lambda x: build.reduce(Fn.ADD, x, [0]), numbers) == 2**24 + 1
    assert run(lambda x: build.reduce(Fn.ADD, x, [0]), numbers, legalized=True) == 2**24


@pytest.mark.parametrize(
    ("function", "value", "problem"),
    [
        (lambda x: build.native(Chip.LOG, DType.F32, x), np.float32(0), "outside"),
        (lambda x: build.native(Chip.SIN, DType.F32, x), np.float32(3.2), "outside"),
        (lambda x: build.native(Chip.COPY, DType.S32, x), np.float32("nan"), "NaN"),
        (lambda x: build.native(Chip.EXACT_MULTIPLY, DType.S32, x, x), np.int32(46341), "overflows"),
        (lambda x: build.native(Chip.LEFT_SHIFT, DType.U8, x, 8), np.uint8(1), "width"),
        (lambda x: build.gather(x, x, 1, 2), np.int32([0, 1]), "outside the table"),
        (lambda x: build.scatter(x, x, build.reshape(x, (2, 1)), 1), np.int32([1, 1]), "overlap"),
    ],
)
def test_undefined_results_raise(function, value, problem):
    with pytest.raises(ContractViolation, match=problem):
        run(function, value)


def test_scatter_drops_the_row_past_the_end():
    table, index, rows = np.zeros((3, 2), np.float32), np.int32([3, 1, 3]), normal(3, 2)
    result = run(lambda *nodes: build.scatter(*nodes, 2), table, index, rows)
    np.testing.assert_array_equal(result, [[0, 0], rows[1], [0, 0]])


def test_a_long_chain_does_not_recurse():
    node = start = build.parameter(0, (), DType.S32)
    for _ in range(5000):
        node = build.add(node, start)
    assert evaluate(Graph((start,), (node,)), [np.int32(1)])[0] == 5001
