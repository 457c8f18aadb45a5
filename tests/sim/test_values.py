"""What each instruction computes, against NumPy in float64 or the vendor's worked examples."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ranvier import sim
from tests.support.kernels import compute, nisa, nl, normal, on_tiles, tile

erf = np.vectorize(math.erf)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) / 2


def slope(function):
    return lambda x: (function(x + 1e-5) - function(x - 1e-5)) / 2e-5


ACTIVATIONS = {
    **{name: getattr(np, name) for name in ("copy", "square", "abs", "sign", "exp", "tanh")},
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "silu": lambda x: x * sigmoid(x),
    "silu_dx": slope(lambda x: x * sigmoid(x)),
    "erf": erf,
    "erf_dx": slope(erf),
    "gelu": gelu,
    "gelu_dx": slope(gelu),
    "gelu_apprx_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "gelu_apprx_sigmoid": lambda x: x * sigmoid(1.702 * x),
    "gelu_apprx_sigmoid_dx": slope(lambda x: x * sigmoid(1.702 * x)),
}
LIMITED = {
    **{name: getattr(np, name) for name in ("log", "sqrt", "reciprocal", "sin", "arctan")},
    "rsqrt": lambda x: x**-0.5,
}


@pytest.mark.parametrize("name", [*ACTIVATIONS, *LIMITED])
def test_activation(name):
    low, high = (1e-3, 1.5) if name in LIMITED else (-12, 12)
    x = np.linspace(low, high, 4096, dtype=np.float32).reshape(8, -1)
    actual = compute(lambda dst, x: nisa.activation(dst, getattr(nl, name), x), x)
    assert_allclose(actual, (ACTIVATIONS | LIMITED)[name](x.astype(np.float64)), rtol=1e-6, atol=1e-6)


def test_erf_and_gelu_hold_far_from_zero_and_near_it():
    x = np.array([[-np.inf, -1e30, -50, 1e-20, 50, 1e30, np.inf]], np.float32)
    assert_allclose(on_tiles(nl.erf, x), erf(x), rtol=1e-6)
    assert_allclose(on_tiles(nl.gelu, x[:, 1:]), gelu(x[:, 1:].astype(np.float64)), rtol=1e-6)


def test_activation_scales_adds_and_keeps_a_running_sum():
    def body(x, scale, bias):
        dst, total = tile(*x.shape, dtype="bfloat16"), tile(5, 1)
        nisa.activation(dst, nl.copy, x, reduce_op=nl.add, reduce_cmd=nisa.reduce_cmd.reset_reduce)
        nisa.activation(dst, nl.exp, x, bias, scale, nl.add, total, nisa.reduce_cmd.reduce)
        return total

    x, scale, bias = normal(5, 40), normal(5, 1, seed=1), normal(5, 1, seed=2)
    assert_allclose(on_tiles(body, x, scale, bias)[:, 0], (x + np.exp(x * scale + bias)).sum(1), rtol=1e-5)


@pytest.mark.parametrize("width", [7, 4096])
@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3", "float8_e5m2"])
def test_floats_round_to_the_nearest_even(name, width):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    bits = np.random.default_rng(0).integers(2**32, size=(2, width), dtype=np.uint32)
    bits[0] &= 0xFFFF8000  # Many exact ties.
    x = np.nan_to_num(bits.view(np.float32))
    x[1, :4] = np.inf, -0.0, np.finfo(np.float32).min, 1e-40
    with np.errstate(over="ignore"):
        expected = x.astype(dtype)
    narrow = compute(nisa.tensor_copy, x, dtype=name)
    assert narrow.tobytes() == expected.tobytes()
    assert compute(nisa.tensor_copy, narrow, dtype="float32").tobytes() == expected.astype(np.float32).tobytes()


@pytest.mark.parametrize("name", ["bfloat16", "tfloat32"])
def test_a_nan_survives_rounding(name):
    x = np.full((1, 4096), 0x7FFFFFFF, np.uint32).view(np.float32)
    assert np.isnan(compute(nisa.tensor_copy, x, dtype=name).astype(np.float32)).all()


def test_tfloat32_keeps_ten_bits():
    x = np.array([[1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-10, 1 + 2**-11 + 2**-20]], np.float32)
    assert_array_equal(compute(nisa.tensor_copy, x, dtype="tfloat32"), [[1, 1 + 2**-9, 1 + 2**-10, 1 + 2**-10]])
    product = on_tiles(lambda x: nl.matmul(nl.ones((1, 1), "tfloat32"), x.view("tfloat32"), transpose_x=True), x)
    assert_array_equal(product, [[1, 1 + 2**-10, 1 + 2**-10, 1]])


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        ("int8", [0, 2, 2, -2, 127, -128, 127]),
        ("uint8", [0, 2, 2, 0, 255, 0, 255]),
        ("int32", [0, 2, 2, -2, 2**31 - 1, -(2**31), 2**31 - 1]),
        ("uint32", [0, 2, 2, 0, 2**31, 0, 2**32 - 1]),
    ],
)
def test_integers_round_to_even_and_saturate(dtype, expected):
    x = np.array([[0.5, 1.5, 2.5, -1.7, 2**31, -1e20, np.inf]], np.float32)
    assert compute(nisa.tensor_copy, x, dtype=dtype)[0].tolist() == expected


def test_only_gpsimd_adds_32_bit_integers_exactly():
    x, y = np.array([[2**30 + 1, 2**31 - 1]], np.int32), np.ones((1, 2), np.int32)
    assert compute(lambda *t: nisa.tensor_tensor(*t, nl.add), x, y).tolist() == [[2**30 + 2, -(2**31)]]
    assert compute(lambda *t: nisa.tensor_tensor(*t, nl.add, nisa.engine.vector), x, y).tolist() == [[2**30, 2**31 - 1]]
    assert compute(lambda *t: nisa.tensor_tensor(*t, nl.add), x, y, buffer=nl.psum)[0, 0] == 2**30


def test_a_copy_is_exact_unless_it_changes_type():
    x = np.array([[2**24 + 1]], np.int32)
    assert compute(nisa.dma_copy, x).item() == 2**24 + 1
    assert compute(nisa.dma_copy, x, dtype="uint32").item() == 2**24


@pytest.mark.parametrize(
    "name",
    ["add", "subtract", "multiply", "maximum", "minimum", "power", "equal", "less", "greater_equal", "logical_xor"],
)
def test_binary_operators(name):
    x, y = np.abs(normal(3, 20)).round(), normal(3, 20, seed=1).round()
    expected = getattr(np, name)(x, np.abs(y)).astype(np.float32)
    assert_allclose(compute(lambda *t: nisa.tensor_tensor(*t, getattr(nl, name)), x, np.abs(y)), expected, rtol=1e-6)


def test_bitwise_operators_work_on_bits_and_shift_logically():
    x = np.array([[-8, 2**30 + 1]], np.int32)
    shifted = compute(lambda dst, x: nisa.tensor_scalar(dst, x, nl.right_shift, 1, op1=nl.bitwise_xor, operand1=-1), x)
    assert_array_equal(shifted.view(np.uint32), ~(x.view(np.uint32) >> 1))
    assert_array_equal(compute(lambda dst, x: nisa.tensor_scalar(dst, x, nl.invert, None), x), ~x)


def test_operands_can_be_reversed_and_results_written_in_place():
    def body(x, y, column):
        nisa.tensor_scalar(x, x, nl.subtract, column, True, nl.subtract, 3.0, True)
        nisa.scalar_tensor_tensor(y, x, nl.multiply, 2.0, nl.subtract, y, reverse1=True)
        return y

    x, y, column = normal(4, 6), normal(4, 6, seed=1), normal(4, 1, seed=2)
    assert_allclose(on_tiles(body, x, y, column), y - 2 * (3 - (column - x)), rtol=1e-6)


def test_iota_and_affine_select():
    expected = 7 - 2 * np.arange(3)[:, None] + np.array([0, 1, 10, 11])
    assert_array_equal(compute(lambda d: nisa.iota(d, [[10, 2], [1, 2]], 7, -2), shape=(3, 4), dtype="int32"), expected)
    x = normal(5, 5)
    masked = compute(lambda dst, x: nisa.affine_select(dst, [[-1, 5]], 1, x, 0.0, nl.greater_equal), x)
    assert_array_equal(masked, np.tril(x))


def test_matmul_accumulates():
    def product(dst, a, b):
        nisa.nc_matmul(dst, a[:64], b[:64], accumulate=False)
        nisa.nc_matmul(dst, a[64:], b[64:], accumulate=True, tile_position=(64, 0), tile_size=(64, 128))

    a, b = normal(128, 70).astype(ml_dtypes.bfloat16), normal(128, 300, seed=1).astype(np.float16)
    actual = compute(product, a, b, shape=(70, 300), dtype="float32", buffer=nl.psum)
    assert_allclose(actual, a.astype(np.float64).T @ b.astype(np.float64), atol=1e-4)


def test_inferred_accumulation_goes_element_by_element():
    def products(dst, ones):
        nisa.memset(dst, 100.0)
        nisa.nc_matmul(dst[:, 0:2], ones[:, 0:1], ones[:, 0:2])
        nisa.nc_matmul(dst[:, 1:4], ones[:, 0:1], ones[:, 0:3])

    assert compute(products, np.ones((1, 5), np.float32), buffer=nl.psum).tolist() == [[1, 2, 1, 1, 100]]


def test_double_row_contracts_over_two_axes():
    a, b = (normal(16, 2, n, seed=n).astype(ml_dtypes.float8_e4m3) for n in (3, 5))
    actual = compute(
        lambda *t: nisa.nc_matmul(*t, perf_mode=nisa.matmul_perf_mode.double_row),
        *(a, b),
        shape=(3, 5),
        dtype="float32",
        buffer=nl.psum,
    )
    assert_allclose(actual, np.einsum("kim,kin->mn", a.astype(np.float64), b.astype(np.float64)), atol=1e-5)


def test_a_tensor_engine_transpose_is_exact_only_from_v3():
    x = np.array([[1, np.inf], [-0.0, 4], [5, 6]], np.float32)
    assert on_tiles(nl.transpose, x).tobytes() == x.T.tobytes()
    with sim.simulating("trn1"):
        assert on_tiles(nl.transpose, x[1:]).tobytes() == (x[1:].T + 0).tobytes()
        with pytest.raises(sim.KernelError, match="nc_transpose makes a NaN"):
            on_tiles(nl.transpose, x)
        assert compute(nisa.nc_transpose, x, shape=(2, 3)).tobytes() == x.T.tobytes()


@pytest.mark.parametrize("shape", [(3, 4, 50), (128, 40, 3)])
@pytest.mark.parametrize("name", ["add", "maximum", "multiply", "logical_or"])
def test_tensor_reduce(name, shape):
    x = normal(*shape)
    actual = compute(lambda dst, x: nisa.tensor_reduce(dst, getattr(nl, name), x, 2, negate=True), x, shape=shape[:2])
    assert_allclose(actual, -getattr(np, name).reduce(x, 2).astype(np.float32), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("op", "reference"), [(nl.add, np.sum), (nl.max, np.max), (nl.average, np.mean)])
def test_partition_reduce(op, reference):
    x = normal(40, 6)
    actual = compute(lambda dst, x: nisa.tensor_partition_reduce(dst, op, x), x, shape=(1, 6))
    assert_allclose(actual[0], reference(x, 0), rtol=1e-5)


def test_tensor_scalar_reduce():
    def body(x):
        dst, top = tile(*x.shape), tile(4, 1)
        load = nisa.reduce_cmd.load_reduce
        nisa.tensor_scalar_reduce(dst, x, nl.multiply, 2.0, nl.max, top, False, load, 1.5, reduce_res_negate=True)
        return dst, top

    x = normal(4, 3)
    dst, top = on_tiles(body, x)
    assert_array_equal(dst, 2 * x)
    assert_array_equal(top[:, 0], -(2 * x).max(1, initial=1.5))


def test_scans():
    x, y = normal(3, 9), normal(3, 9, seed=1)
    expected, state = np.empty_like(x), 0.5
    for column in range(9):
        expected[:, column] = state = x[:, column] * state + y[:, column]
    assert_allclose(compute(lambda *t: nisa.tensor_tensor_scan(*t, 0.5, nl.multiply, nl.add), x, y), expected, 1e-6)
    running = compute(
        lambda *t: nisa.tensor_scalar_cumulative(*t, nl.multiply, nl.subtract, 1.0), np.float32([[1, 5, 7]])
    )
    assert running.tolist() == [[1, 4, 3]]


def test_batch_norm_statistics():
    def moments(dst, x):
        stats = tile(4, 12)
        nisa.bn_stats(stats[:, :6], x[:, :1])
        nisa.bn_stats(stats[:, 6:], x[:, 1:])
        nisa.bn_aggr(dst, stats)

    x = normal(4, 300) + 3
    assert_allclose(compute(moments, x, shape=(4, 2)), np.stack([x.mean(1), x.var(1)], 1), rtol=1e-5)


def test_selections():
    def body(x, keep, low):
        copied, selected, ranged, top = nl.full(x.shape, 9.0, "float32"), tile(3, 8), tile(3, 8), tile(3, 1)
        nisa.tensor_copy_predicated(copied, x, keep, reverse_pred=True)
        nisa.select_reduce(selected, keep, x, low)
        high = nl.full((3, 1), 6.0, "float32")
        nisa.range_select(ranged, x, nl.greater_equal, nl.less, low, high, reduce_res=top, range_start=1)
        return copied, selected, ranged, top

    x, keep, low = normal(3, 8), (normal(3, 8, seed=1) > 0).astype(np.uint8) * 7, np.float32([[0], [2], [5]])
    copied, selected, ranged, top = on_tiles(body, x, keep, low)
    assert_array_equal(copied, np.where(keep, 9, x))
    assert_array_equal(selected, np.where(keep, x, low))
    expected = np.where((np.arange(1, 9) >= low) & (np.arange(1, 9) < 6), x, np.finfo(np.float32).min)
    assert_array_equal(ranged, expected)
    assert_array_equal(top[:, 0], expected.max(1))


def test_gathers_within_partitions():
    x, indices = normal(32, 10), np.random.default_rng(0).integers(5, size=(32, 2))
    actual = compute(nisa.nc_n_gather, x, indices.astype(np.uint32), shape=(32, 2))
    assert_array_equal(actual, np.take_along_axis(x, indices, 1))
    actual = compute(lambda *t: nisa.local_gather(*t, 2, 20), x, indices.astype(np.uint16), shape=(32, 20, 2))
    for rows in (slice(0, 16), slice(16, 32)):
        assert_array_equal(actual[rows], x[rows].reshape(16, 5, 2)[:, indices[rows].flatten("F")[:20]])


def test_stream_shuffle():
    def body(x):
        nisa.nc_stream_shuffle(x, x, [255, *range(31)])
        return x

    x = normal(64, 3)
    assert_array_equal(on_tiles(body, x), x[[0, *range(31), 32, *range(32, 63)]])


def test_searches_match_the_vendors_worked_example():
    def body(data, vals):
        top, replaced, found, matched = tile(1, 8), tile(1, 11), tile(1, 8, dtype="uint16"), tile(1, 8, dtype="uint32")
        nisa.max8(top, data)
        nisa.nc_find_index8(found, data[:, :10], vals)
        nisa.nc_match_replace8(replaced, data, vals, -1.0, matched)
        return top, found, replaced, matched

    top, found, replaced, matched = on_tiles(body, np.float32([[1, 2, 3, 4, *[8] * 7]]), np.float32([[3, *[8] * 7]]))
    assert top.tolist() == [[*[8] * 7, 4]]
    assert found.tolist() == [[2, 4, 5, 6, 7, 8, 9, 0xFFFF]]
    assert replaced.tolist() == [[1, 2, -1, 4, *[-1] * 7]]
    assert matched.tolist() == [[2, 10, 9, 8, 7, 6, 5, 4]]


def test_nonzero_and_sequence_bounds():
    found = compute(lambda *t: nisa.nonzero_with_count(*t, 16), np.int32([[0, 1, 1, 0, 0, 1, 0, 0]]), shape=(1, 9))
    assert found.tolist() == [[17, 18, 21, -1, -1, -1, -1, -1, 3]]
    bounds = compute(nisa.sequence_bounds, np.int32([[1, 1, 2, 0]]), shape=(1, 2, 4))
    assert bounds.tolist() == [[[0, 0, 2, 4], [2, 2, 3, -1]]]


def test_equal_seeds_give_equal_streams():
    def body(seed):
        nl.random_seed(seed)
        first, second = nl.rand((64, 64), "float32"), nl.rand((64, 64), "float32")
        nl.random_seed(seed)
        again, state, before, after = nl.rand((64, 64), "float32"), *(tile(128, 6, dtype="uint32") for _ in range(3))
        nisa.rand_get_state(state)
        nisa.rng(before, nisa.engine.gpsimd)
        nisa.rand_set_state(state)
        nisa.rng(after, nisa.engine.gpsimd)
        return first, second, again, before, after, nl.dropout(nl.ones((64, 64), "float32"), 0.25)

    first, second, again, before, after, kept = on_tiles(body, np.int32([[42]]))
    assert_array_equal(first, again)
    assert_array_equal(before, after)
    assert (first != second).mean() > 0.99
    assert_allclose([first.mean(), kept.mean()], [0.5, 0.75], atol=0.03)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("ours", "reference"),
    [
        *((getattr(nl, name), getattr(np, name)) for name in ("floor", "ceil", "trunc", "negative", "cos", "tan")),
        (nl.softmax, softmax),
        (lambda x: nl.var(x, 1), lambda x: x.var(1, keepdims=True)),
        (lambda x: nl.all(x, 1), lambda x: x.all(1, keepdims=True)),
        (lambda x: nl.subtract(1.0, nl.sum(x, 1)), lambda x: 1 - x.sum(1, keepdims=True)),
        (lambda x: nl.rms_norm(x, x[0:1], 1, 6), lambda x: x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * x[0]),
        (lambda x: nl.where(nl.greater(x, 0.0), x, 7.0), lambda x: np.where(x > 0, x, 7)),
        (lambda x: nl.matmul(x, x, transpose_x=True), lambda x: x.T @ x),
        (lambda x: nl.sin(nl.multiply(x, 64.0)), lambda x: np.sin(64 * x)),
        (lambda x: nl.rsqrt(nl.abs(x)), lambda x: abs(x) ** -0.5),
    ],
)
def test_language_functions(ours, reference):
    x = normal(5, 6).clip(-3, 3)
    assert_allclose(on_tiles(ours, x), reference(x), rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_broadcast_over_partitions(dtype):
    row = np.arange(700, dtype=dtype)[None]
    assert_array_equal(on_tiles(lambda x: nl.broadcast_to(x, (100, 700)), row), np.broadcast_to(row, (100, 700)))
