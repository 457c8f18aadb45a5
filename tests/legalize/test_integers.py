"""Integer results equal those of HLO's own arithmetic, bit for bit."""

from functools import partial

import numpy as np
import pytest

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ops import Fn, Window
from tests.support.legal import INTEGERS, edge_floats, edge_integers, every_pair, graph_of

UNARY = [Fn.NOT, Fn.NEGATE, Fn.ABS, Fn.SIGN, Fn.POPCOUNT, Fn.COUNT_LEADING_ZEROS]
BINARY = [
    *(Fn.ADD, Fn.SUBTRACT, Fn.MULTIPLY, Fn.DIVIDE, Fn.REMAINDER, Fn.MAXIMUM, Fn.MINIMUM, Fn.AND, Fn.OR, Fn.XOR),
    *(Fn.SHIFT_LEFT, Fn.SHIFT_RIGHT_LOGICAL, Fn.SHIFT_RIGHT_ARITHMETIC, *sorted(ops.COMPARISONS)),
]
each_type = pytest.mark.parametrize("dtype", INTEGERS, ids=str)


def assert_exact(run, function, *arrays, native_int64=True):
    graph = graph_of(function, *arrays)
    results = run(graph, *arrays, native_int64=native_int64)
    for node, actual, expected in zip(graph.outputs, results, evaluate(graph, arrays), strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(
            actual, expected, err_msg=f"{node.op} {[build.splat_value(x) for x in node.args]}"
        )


def random_integers(dtype, *shape):
    return np.frombuffer(np.random.default_rng(1).bytes(np.prod(shape) * dtype.bytes), dtype.numpy).reshape(shape)


def every_function(a, b):
    return [build.apply(fn, a) for fn in UNARY] + [build.apply(fn, a, b) for fn in BINARY]


@each_type
def test_functions_over_the_whole_range(run, dtype):
    assert_exact(run, every_function, *every_pair(edge_integers(dtype), edge_integers(dtype, seed=1)))


@pytest.mark.parametrize("dtype", [DType.S64, DType.U64], ids=str)
def test_functions_of_narrowed_inputs_use_all_64_bits(run, dtype):
    edges = edge_integers(DType.S32 if dtype.is_signed else DType.U32).astype(dtype.numpy)
    for shifts in (False, True):  # A right shift would make the inputs pairs, so it gets converted ones.
        arrays = every_pair(edges, edges)
        if shifts:
            arrays = [x.astype(np.int32 if dtype.is_signed else np.uint32) for x in arrays]

        def function(a, b, shifts=shifts):
            results = every_function(build.convert(a, dtype), build.convert(b, dtype))
            return [x for x in results if ("shift" in x.op.fn) == shifts]

        assert_exact(run, function, *arrays, native_int64=False)


@each_type
@pytest.mark.parametrize("number", [0, 1, -1, 2, 7, -8, 32, 65536, 1000003, 2**31, 2**32 + 5])
def test_functions_with_a_constant(run, dtype, number):
    def function(x):
        return [build.apply(fn, *pair) for fn in BINARY for pair in ((x, number), (number, x))]

    assert_exact(run, function, edge_integers(dtype))


@pytest.mark.parametrize("bound", [1000, 2**20 - 1, 3 * 2**22 - 1, 2**24 - 700, 2**24])
def test_division_of_bounded_integers(run, bound):
    random = np.random.default_rng(0)
    divisors = random.integers(-bound, bound, 3000) >> random.integers(0, 20, 3000)
    dividends = random.integers(-bound, bound, 3000) // np.maximum(abs(divisors), 1) * divisors
    dividends += random.integers(-1, 2, 3000)

    def function(a, b):
        a, b = build.clamp(a, -bound, bound), build.clamp(b, -bound, bound)
        return [build.apply(fn, a, by) for fn in (Fn.DIVIDE, Fn.REMAINDER) for by in (b, 3, 5, -7, 49, 64, 641)]

    assert_exact(run, function, dividends.astype(np.int32), divisors.astype(np.int32))


@pytest.mark.parametrize("dtype", [DType.S8, DType.U16, DType.S32, DType.S64], ids=str)
def test_power(run, dtype):
    exponents = np.array([0, 1, 2, 3, 5, 31, 64, 127, -1, -2, -128]).astype(dtype.numpy)

    def function(a, b):
        return [build.apply(Fn.POWER, a, b), build.apply(Fn.POWER, a, 3), build.apply(Fn.POWER, 2, b)]

    assert_exact(run, function, *every_pair(edge_integers(dtype, 4), exponents))


def test_predicates(run):
    logic = [Fn.AND, Fn.OR, Fn.XOR, Fn.MAXIMUM, Fn.MINIMUM, *sorted(ops.COMPARISONS)]

    def function(a, b):
        converted = [build.convert(a, dtype) for dtype in DType if dtype is not DType.F8E8M0FNU]
        return [build.apply(Fn.NOT, a), build.select(a, b, a), *converted, *(build.apply(fn, a, b) for fn in logic)]

    assert_exact(run, function, *every_pair([False, True], [False, True]))


@each_type
def test_conversions_from_integers(run, dtype):
    ties = [(1 << place) + (1 << place - 24) + nudge for place in (25, 30, 40, 47, 48, 62) for nudge in (-1, 0, 1)]
    x = np.concatenate([edge_integers(dtype, 300), np.array(ties + [-n for n in ties]).astype(dtype.numpy)])
    assert_exact(run, lambda x: [build.convert(x, to) for to in (*INTEGERS, DType.PRED, DType.F32)], x)


@pytest.mark.parametrize("dtype", [DType.F32, DType.BF16, DType.F16], ids=str)
def test_floats_truncate_and_saturate(run, dtype):
    with np.errstate(over="ignore"):
        x = edge_floats().astype(dtype.numpy)
    assert_exact(run, lambda x: [build.convert(x, to) for to in (*INTEGERS, DType.PRED)], x)


def test_bits_of_float64(run):
    x = edge_floats()
    x = x[~np.isnan(x)].astype(np.float64)
    run = partial(run, narrow_float64=True)
    assert_exact(run, lambda x: build.bitcast(x, DType.S64), x)
    assert_exact(run, lambda x: build.bitcast(x, DType.F64), x[(abs(x) > 1e-37) | (x == 0)].view(np.uint64))


@pytest.mark.parametrize("dtype", [*INTEGERS, DType.PRED], ids=str)
def test_reductions(run, dtype):
    x = random_integers(DType.U8, 3, 7, 45) > 9 if dtype is DType.PRED else random_integers(dtype, 3, 7, 45) | 1
    x[1] = x[1, 0, 0] if dtype is DType.PRED else x[1, 0, 0] ^ (x[1] & 6)
    windows = [
        (Window(), Window(3, 2, low=1), Window(5, 3, 2)),
        (Window(), Window(2, low=3), Window(6, 7, high=2)),
    ]

    def function(x):
        reducers = sorted(ops.REDUCERS)
        pooled = [build.reduce_window(fn, x, window) for fn in reducers for window in windows]
        return [build.reduce(fn, x, axes) for fn in reducers for axes in ((1, 2), (0,))] + pooled

    assert_exact(run, function, x)


@pytest.mark.parametrize(("dtype", "length"), [(DType.S32, 70_001), (DType.U8, 2**20 + 3)], ids=str)
def test_long_sums(run, dtype, length):
    x = random_integers(dtype, length) | 0x7F
    assert_exact(run, lambda x: build.reduce(Fn.ADD, build.convert(x, DType.S64), (0,)), x)


@each_type
@pytest.mark.parametrize("length", [3, 300, 17_000])
def test_dot(run, dtype, length):
    left, right = random_integers(dtype, 2, 2, length) | 0x70, random_integers(dtype, 2, length, 3) | 0x70
    wider = DType.S32 if dtype.bits < 32 else DType.S64
    assert_exact(run, lambda a, b: [build.dot(a, b), build.dot(a, b, wider)], left, right)


def test_dot_of_predicates(run):
    assert_exact(run, build.dot, random_integers(DType.U8, 1, 5, 9) > 200, random_integers(DType.U8, 1, 9, 4) > 100)


@pytest.mark.parametrize(
    ("dtype", "channels", "taps"),
    [(DType.S8, 4, 3), (DType.S32, 4, 3), (DType.S16, 6000, 3), (DType.U8, 1, 16_500)],
    ids=str,
)
def test_convolution(run, dtype, channels, taps):
    image, filters = random_integers(dtype, 1, 2 * channels, 2 * taps + 5), random_integers(dtype, 4, channels, taps)
    windows = [Window(taps, stride=2, dilation=2, low=1, high=2)]
    assert_exact(run, lambda a, b: build.conv(a, b, windows, groups=2, dtype=DType.S32), image, filters)


@pytest.mark.parametrize("dtype", [DType.S64, DType.U64], ids=str)
def test_wide_integers_move_as_pairs(run, dtype):
    def function(x, index):
        small = build.iota((2, 4), 1, dtype)
        joined = build.concatenate([build.reverse(x, (0,)), small], 0)
        rows = build.gather(joined, index, 4, 4)
        return [build.pad(small, 2**40, (1, 0), (0, 1)), build.scatter(joined, index, build.xor(rows, -5), 4), x]

    assert_exact(run, function, random_integers(dtype, 3, 4), np.int32([4, 0]))


@pytest.mark.parametrize("dtype", [DType.S8, DType.S32, DType.S64], ids=str)
@pytest.mark.parametrize("native_int64", [False, True])
def test_negative_indices_count_from_the_end(run, dtype, native_int64):
    x = edge_integers(dtype if native_int64 or dtype.bits < 64 else DType.S32).astype(dtype.numpy)

    def function(x):
        wrapped = build.select(build.less(x, 0), build.add(x, 100), x)
        return [wrapped, build.clamp(wrapped, 0, 99)]

    assert_exact(run, function, x, native_int64=native_int64)
