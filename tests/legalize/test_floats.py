"""Float functions against NumPy in float64, over the whole range of float32."""

import math

import numpy as np
import pytest

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ops import Fn
from tests.support.legal import edge_floats, every_pair, graph_of, interpreted

EXACT = {
    Fn.NEGATE: np.negative,
    Fn.FLOOR: np.floor,
    Fn.CEIL: np.ceil,
    Fn.ROUND_HALF_EVEN: np.rint,
    Fn.ROUND_HALF_AWAY: lambda x: np.copysign(np.floor(abs(x) + 0.5), x),
}
SMOOTH = {
    Fn.ABS: np.abs,
    Fn.SIGN: np.sign,
    Fn.EXP: np.exp,
    Fn.EXPM1: np.expm1,
    Fn.LOG: np.log,
    Fn.LOG1P: np.log1p,
    Fn.SQRT: np.sqrt,
    Fn.RSQRT: lambda x: 1 / np.sqrt(x),
    Fn.CBRT: np.cbrt,
    Fn.SIN: np.sin,
    Fn.COS: np.cos,
    Fn.TAN: np.tan,
    Fn.TANH: np.tanh,
}
TWO_OPERANDS = {Fn.POWER: np.power, Fn.ATAN2: np.arctan2, Fn.REMAINDER: np.fmod}
BOUNDS = [(-np.inf, np.inf), (0, np.inf), (1e-5, np.inf), (0, 1), (1e-3, 1e3), (-3, 3), (-5000, 5000), (1e-30, 1e30)]


def reference(function, *arrays):
    with np.errstate(all="ignore"):
        return function(*(x.astype(np.float64) for x in arrays)).astype(arrays[0].dtype)


def assert_accurate(actual, expected, tolerance=2e-5):
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol=tolerance, atol=1e-37)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def operand_pairs():
    return every_pair(edge_floats(6), edge_floats(6, seed=1))


@pytest.mark.parametrize("bounds", BOUNDS, ids=str)
def test_functions_of_one_operand(run, bounds):
    x = edge_floats(500)
    functions = EXACT | SMOOTH
    graph = graph_of(lambda x: [build.apply(fn, build.clamp(x, *bounds)) for fn in functions], x)
    clamped = np.clip(np.where((x == 0) & (bounds[0] == 0), 0, x), *np.float32(bounds))
    for (fn, function), actual in zip(functions.items(), run(graph, x), strict=True):
        expected = reference(function, clamped)
        if fn in (Fn.SIN, Fn.COS):
            np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=3e-7)
        else:
            assert_accurate(actual, expected, 0 if fn in EXACT else 2e-5)


def test_rounding_keeps_the_sign_of_zero(run):
    x = edge_floats()
    results = run(graph_of(lambda x: [build.apply(fn, x) for fn in EXACT], x), x)
    for function, actual in zip(EXACT.values(), results, strict=True):
        assert_same_bits(actual, reference(function, x))


@pytest.mark.parametrize(("dtype", "tolerance"), [(DType.BF16, 2**-7), (DType.F16, 2**-10)], ids=str)
def test_every_16_bit_operand(run, dtype, tolerance):
    x = np.arange(0, 1 << 16, 7, dtype=np.uint16).view(dtype.numpy)
    functions = EXACT | SMOOTH
    results = run(graph_of(lambda x: [build.apply(fn, x) for fn in functions], x), x)
    for function, actual in zip(functions.values(), results, strict=True):
        expected = reference(function, x).astype(np.float64)
        np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=tolerance, atol=1e-7)


@pytest.mark.parametrize("fn", TWO_OPERANDS)
def test_functions_of_two_operands(run, fn):
    a, b = operand_pairs()
    (actual,) = run(graph_of(lambda a, b: build.apply(fn, a, b), a, b), a, b)
    expected = reference(TWO_OPERANDS[fn], a, b)
    if fn is Fn.REMAINDER:
        assert_same_bits(actual, expected)
    else:
        # A result within the tolerance of the largest float may land on either side of it.
        actual, expected = (np.clip(x, -3.4e38, 3.4e38) for x in (actual, expected))
        assert_accurate(actual, expected, 3e-5)


@pytest.mark.parametrize("number", [0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.5, 0.1, 10, 100, -8, math.inf])
def test_functions_with_a_constant(run, number):
    x = edge_floats()
    x = x[~((x == 0) & np.signbit(x)) & (x != -np.inf)] if abs(number) == 0.5 else x
    fixed = np.full_like(x, number)
    functions = TWO_OPERANDS | {Fn.DIVIDE: np.divide}
    cases = [(fn, flip) for fn in functions for flip in (1, -1) if (fn, flip) != (Fn.DIVIDE, -1)]
    results = run(graph_of(lambda x: [build.apply(fn, *(x, number)[::flip]) for fn, flip in cases], x), x)
    for (fn, flip), actual in zip(cases, results, strict=True):
        expected = reference(functions[fn], *(x, fixed)[::flip])
        assert_accurate(np.clip(actual, -3.4e38, 3.4e38), np.clip(expected, -3.4e38, 3.4e38), 3e-5)


def test_division(run):
    a, b = operand_pairs()
    usable = ~((abs(b) < 2.0**-126) & (b != 0))
    a, b = a[usable], b[usable]
    (actual,) = run(graph_of(build.divide, a, b), a, b)
    assert_accurate(np.clip(actual, -3.4e38, 3.4e38), np.clip(reference(np.divide, a, b), -3.4e38, 3.4e38), 1e-6)


def floored_quotients(a, b):
    return [build.apply(Fn.FLOOR, build.divide(a, by)) for by in (b, 49, 0.1)]


def test_quotients_that_meet_a_discontinuity_are_exact(run):
    a, b = every_pair(np.arange(-60, 60, dtype=np.float32), np.arange(1, 120, dtype=np.float32))
    a, b = np.concatenate([a * b, a * b * np.float32(0.1)]), np.concatenate([b, b * np.float32(0.1)])
    results = run(graph_of(floored_quotients, a, b), a, b)
    np.testing.assert_array_equal(results, [np.floor(a / np.float32(by)) for by in (b, 49, 0.1)])


def test_corrected_quotients_over_the_whole_range(run):
    a, b = operand_pairs()
    for actual, by in zip(run(graph_of(floored_quotients, a, b), a, b), (b, 49, 0.1), strict=True):
        with np.errstate(all="ignore"):
            expected = np.floor(a / np.float32(by))
        np.testing.assert_allclose(np.clip(actual, -3.4e38, 3.4e38), np.clip(expected, -3.4e38, 3.4e38), 2e-7, 1)


def test_whole_powers_convert_exactly(run):
    a, b = every_pair(np.arange(-7, 11, dtype=np.float32), np.arange(6, dtype=np.float32))

    def function(a, b):
        return [build.convert(build.apply(Fn.POWER, *pair), DType.S32) for pair in ((a, b), (2, build.multiply(b, 6)))]

    np.testing.assert_array_equal(run(graph_of(function, a, b), a, b), [a.astype(int) ** b, 2 ** (b.astype(int) * 6)])


@pytest.mark.parametrize("precise", [False, True])
@pytest.mark.parametrize("fn", [*EXACT, *SMOOTH, *TWO_OPERANDS, Fn.DIVIDE])
def test_no_nan_is_made_unless_the_result_is_one(run, fn, precise):
    arrays = [edge_floats()] if fn in EXACT | SMOOTH else operand_pairs()
    graph = graph_of(lambda *xs: build.apply(Fn.FLOOR if precise else Fn.NEGATE, build.apply(fn, *xs)), *arrays)
    usable = ~np.isnan(evaluate(graph, arrays)[0]) & ~np.isnan(arrays).any(0)
    if fn is Fn.DIVIDE and not precise:
        usable &= abs(arrays[1]) >= 2.0**-126
    arrays = [np.where(usable, x, np.float32(1)) for x in arrays]

    def watch(node, value):
        assert not (isinstance(node.op, ops.Native) and np.isnan(value).any()), node.op

    (result,) = run(graph, *arrays, **({"watch": watch} if run is interpreted else {}))
    assert not np.isnan(result).any()


@pytest.mark.parametrize("dtype", [DType.F32, DType.BF16, DType.F16], ids=str)
def test_softmax_of_masked_rows(run, dtype):
    x = np.random.default_rng(0).normal(0, 3, (4, 50)).astype(dtype.numpy)
    x[1], x[2, 1:], x[3] = -np.inf, -np.inf, -60000
    graph = graph_of(lambda x: build.softmax(x, 1, zero_masked_rows=True), x)
    (actual,), (expected,) = run(graph, x), evaluate(graph, [x])
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=2e-2, atol=1e-6)


def test_narrowing_and_widening_again_rounds(run):
    x = np.random.default_rng(0).normal(size=300).astype(np.float32)
    graph = graph_of(lambda x: build.subtract(x, build.convert(build.convert(x, DType.BF16), DType.F32)), x)
    np.testing.assert_array_equal(run(graph, x)[0], x - x.astype(DType.BF16.numpy).astype(np.float32))


@pytest.mark.parametrize("source", [DType.PRED, DType.S8, DType.F8E5M2, DType.BF16], ids=str)
def test_every_op_reads_a_widened_operand_as_its_own_type(run, source):
    x = np.random.default_rng(0).integers(-3, 4, (1, 4, 4)).astype(source.numpy)

    def function(x):
        wide = build.convert(x, DType.F32)
        windows = [ops.Window(), ops.Window(2, low=2), ops.Window(2, high=1)]
        return [
            *(wide, build.bitcast(wide, DType.U32), build.pad(wide, 0.3, (0, 1, 0), (0, 0, 1)), build.dot(wide, wide)),
            *(build.reduce_window(fn, wide, windows) for fn in (Fn.ADD, Fn.MAXIMUM, Fn.MINIMUM)),
            *(build.select(build.less(wide, 1), wide, fill) for fill in (0.1, -np.inf)),
            *(
                build.concatenate([wide, build.add(wide, 0.5)], 1),
                build.softmax(wide, 2),
                build.convert(wide, DType.U16),
            ),
            *build.repeat(2, build.function([wide], lambda y: [build.multiply(y, 1.1)]), [wide]),
        ]

    graph = graph_of(function, x)
    for actual, expected in zip(run(graph, x), evaluate(graph, [x]), strict=True):
        assert_accurate(actual, expected, 1e-6 if expected.dtype == np.float32 else 0)
