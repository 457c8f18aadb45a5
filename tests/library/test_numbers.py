"""Bits, random numbers, norms and linear algebra."""

import itertools

import numpy as np
import pytest

from tests.support.xla import interpreted, module, numbers, typed


@pytest.mark.parametrize("algorithm", ["three_fry", "philox", "default"])
@pytest.mark.parametrize(
    ("words", "dtype", "shape"),
    [(2, "u32", [3, 5, 3]), (2, "u32", []), (3, "u32", [3, 4]), (2, "u64", [7]), (3, "u8", [1, 9]), (2, "u16", [6])],
)
def test_random_bits_are_xlas(check, algorithm, words, dtype, shape):
    words = 2 if algorithm == "three_fry" else words
    state = np.array([0xFEDCBA9876543210, 2**64 - 2, 2**32 - 1][:words], np.uint64)
    body = f"r = (u64[{words}], {typed(dtype, shape)}) rng-bit-generator(p0), algorithm=rng_{algorithm}"
    check(module([state], body), state)


@pytest.mark.parametrize(
    ("dtype", "distribution", "mean", "deviation"),
    [("f32", "uniform", 1, 8 / 12**0.5), ("s32", "uniform", 0.5, (63 / 12) ** 0.5), ("f32", "normal", -3, 5)],
)
def test_rng_has_the_right_moments(dtype, distribution, mean, deviation):
    each = f"{dtype}[20000] rng(low, high), distribution=rng_{distribution}"
    body = f"low = {dtype}[] constant(-3)\nhigh = {dtype}[] constant(5)\nx = {each}\ny = {each}\n"
    seed = np.uint32([[1, 2], [3, 4]])
    x, y = interpreted(module([], body + f"r = ({dtype}[20000], {dtype}[20000]) tuple(x, y)"), seed)
    assert (x.mean(), x.std()) == pytest.approx((mean, deviation), abs=0.04 * deviation)
    assert abs(np.corrcoef(x, y)[0, 1]) < 0.03
    assert distribution == "normal" or -3 <= x.min() <= x.max() < 5


@pytest.mark.parametrize(
    ("dtype", "shape", "result"),
    [("f32", [3], "u8[3,4]"), ("s8", [3, 4], "s32[3]"), ("u32", [2], "u64[]"), ("s32", [], "s16[2]")],
)
def test_bitcast_between_widths(check, dtype, shape, result):
    x = numbers(shape, dtype)
    check(module([x], f"r = {result} bitcast-convert(p0)"), x)


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize(("dtype", "bits"), [("f32", "u32"), ("f16", "u16"), ("bf16", "u16")])
@pytest.mark.parametrize(("exponent", "mantissa"), [(5, 10), (8, 3), (3, 1), (4, 30)])
def test_reduce_precision(check, dtype, bits, exponent, mantissa):
    x = numbers([2000], bits).view(numbers([], dtype).dtype)
    body = f"r = {dtype}[2000] reduce-precision(p0), exponent_bits={exponent}, mantissa_bits={mantissa}"
    check(module([x], body), x, tolerance=0)


@pytest.mark.parametrize("dtype", ["s8", "u16", "s32", "u32", "s64", "u64"])
def test_the_upper_half_of_a_product(dtype):
    x, y = numbers([50], dtype), numbers([50], dtype, seed=1)
    (high,) = interpreted(module([x, y], f"r = {dtype}[50] mulhi(p0, p1)"), x, y)
    assert high.tolist() == [a * b >> 8 * x.itemsize for a, b in zip(x.tolist(), y.tolist(), strict=True)]


def test_total_order_comparison(check):
    values = np.array([-np.nan, -np.inf, -1, -0.0, 0.0, 1, np.inf, np.nan], np.float32)
    arrays = np.repeat(values, 8), np.tile(values, 8)
    check(module(arrays, "r = pred[64] compare(p0, p1), direction=LT, type=TOTALORDER"), *arrays)


@pytest.mark.parametrize("name", ["asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"])
def test_inverse_and_hyperbolic_functions(name):
    x = np.array([0, 1e-20, 1e-3, 0.5, 0.999, 1, 1.001, 3, 89, 1e30, np.inf, np.nan], np.float32)
    x = np.concatenate([x, -x])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(interpreted(module([x], f"r = f32[24] {name}(p0)"), x)[0], expected, rtol=1e-5)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_batch_norm(check, axis):
    shape = [4, 5, 6]
    whole, each = typed("f32", shape), typed("f32", [shape[axis]])
    arrays = numbers(shape), numbers(shape, seed=1), *(1 + abs(numbers([shape[axis]], seed=seed)) for seed in range(4))
    options = f"epsilon=0.01, feature_index={axis}"
    triple = f"({whole}, {each}, {each})"
    body = f"""i = {whole} batch-norm-inference(p0, p2, p3, p4, p5), {options}
        t = {triple} batch-norm-training(p0, p2, p3), {options}
        g = {triple} batch-norm-grad(p0, p2, p4, p5, p1), {options}
        r = ({whole}, {triple}, {triple}) tuple(i, t, g)"""
    check(module(arrays, body), *arrays)


SOLVES = [(5, *flags) for flags in itertools.product([True, False], repeat=3)]


@pytest.mark.parametrize(
    ("n", "left", "lower", "transpose"), [*SOLVES, (1, True, True, False), (131, True, False, True)]
)
def test_triangular_solve_reads_one_triangle(check, n, left, lower, transpose):
    a = numbers([2, n, n]) / np.float32(n) + 2 * np.eye(n, dtype=np.float32)
    a = np.where(np.tri(n, dtype=bool) if lower else np.tri(n, dtype=bool).T, a, np.float32(1e6))
    rhs = numbers([2, n, 3] if left else [2, 3, n], seed=1)
    options = f"left_side={left}, lower={lower}, unit_diagonal={left != lower}".lower()
    options += f", transpose_a={'TRANSPOSE' if transpose else 'NO_TRANSPOSE'}"
    check(module([a, rhs], f"r = {typed('f32', rhs.shape)} triangular-solve(p0, p1), {options}"), a, rhs)


@pytest.mark.parametrize(("n", "lower"), [(1, "true"), (6, "true"), (17, "false")])
def test_cholesky_gives_nan_only_for_the_matrix_that_has_no_factor(check, n, lower):
    x = numbers([3, n, n])
    a = x @ x.transpose(0, 2, 1) + np.eye(n, dtype=np.float32)
    a[1, -1, -1] = -1
    check(module([a], f"r = f32[3,{n},{n}] cholesky(p0), lower={lower}"), a)
