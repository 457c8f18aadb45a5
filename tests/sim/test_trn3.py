"""What NeuronCore-v4 adds. The expected values come from the vendor's formulas, worked out element by element."""

import math

import ml_dtypes
import numpy as np
import pytest

from ranvier import sim, timing
from tests.support.kernels import compute, nisa, nki, nl, normal, on_tiles, output, tile

BF16 = ml_dtypes.bfloat16
E4M3, E5M2, E2M1 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"


@pytest.fixture(autouse=True)
def _on_trn3(_strict):
    with sim.configured("trn3"):
        yield


def psum(rows, columns, dtype="float32"):
    return nl.ndarray((rows, columns), dtype, nl.psum)


def product(dtype, columns, terms=1):
    def body(stationary, moving):
        total = psum(8, columns, dtype)
        for term in range(terms):
            nisa.nc_matmul(total, stationary, moving, accumulate=term > 0)
        result = nl.ndarray(total.shape, dtype)
        for first in range(0, columns, 4096):
            part = slice(first, min(first + 4096, columns))
            nisa.tensor_copy(result[:, part], total[:, part])
        return result

    return body


@pytest.mark.parametrize(("dtype", "widest"), [("float32", 4096), ("bfloat16", 8192)])
def test_a_matmul_may_fill_psum(dtype, widest):
    left, right = np.round(normal(16, 8)), np.round(normal(16, widest + 1))
    assert (on_tiles(product(dtype, widest), left, right[:, :widest].copy()) == (left.T @ right)[:, :widest]).all()
    with pytest.raises(sim.KernelError, match=r"larger than|must be between 1 and|bytes"):
        on_tiles(product(dtype, widest + 1), left, right)
    with sim.configured("trn2"), pytest.raises(sim.KernelError, match=r"between 1 and 512|must be float32"):
        on_tiles(product(dtype, 513), left, right[:, :513].copy())


def test_a_sum_in_bfloat16_is_rounded_after_each_matmul():
    total = on_tiles(product("bfloat16", 4, terms=300), np.ones((1, 8), np.float32), np.ones((1, 4), np.float32))
    assert (total == 256).all()


def test_the_standard_fp8_reaches_448_but_does_not_mix_with_the_older():
    left, right = np.full((2, 8), 448, ml_dtypes.float8_e4m3fn), np.full((2, 4), 256, ml_dtypes.float8_e4m3fn)
    assert (on_tiles(product("float32", 4), left, right) == 2 * 448 * 256).all()
    with pytest.raises(sim.KernelError, match="both float8_e4m3 and float8_e4m3fn"):
        on_tiles(product("float32", 4), left, np.ones((2, 4), ml_dtypes.float8_e4m3))
    with sim.configured("trn2"), pytest.raises(sim.KernelError, match="needs NeuronCore-v4"):
        on_tiles(product("float32", 4), left, right)


def scale_row(partition, start=0):
    return partition // 32 * 32 + partition % 32 // 8 + start


def mx_operand(element, partitions, columns, seed, start):
    """The packed words, the tile of scales, and the values that they stand for."""
    rng = np.random.default_rng(seed)
    elements = (3 * rng.standard_normal((partitions, columns, 4))).astype(getattr(ml_dtypes, element))
    codes, bits = elements.view(np.uint8).astype(np.uint32), 4 if element == E2M1 else 8
    words = sum(codes[..., place] << bits * place for place in range(4)).astype(f"uint{4 * bits}")
    scales = rng.integers(122, 132, (partitions, columns), np.uint8)
    factors = np.stack([2.0 ** (scales[scale_row(row, start)] - 127.0) for row in range(partitions)])
    return words, scales, elements.astype(np.float64) * factors[..., None]


@pytest.mark.parametrize(
    ("first", "second", "partitions", "start"), [(E4M3, E4M3, 128, 0), (E2M1, E5M2, 64, 4), (E5M2, E2M1, 32, 12)]
)
def test_mx_matmul(first, second, partitions, start):
    left, right = mx_operand(first, partitions, 6, 0, start), mx_operand(second, partitions, 5, 1, start)

    def body(stationary, stationary_scale, moving, moving_scale):
        operands = stationary.view(f"{first}_x4"), moving.view(f"{second}_x4")
        total = psum(6, 5)
        for _ in range(2):
            nisa.nc_matmul_mx(total, *operands, stationary_scale[start:], moving_scale[start:])
        return total

    expected = 2 * np.einsum("pmk,pnk->mn", left[2], right[2])
    np.testing.assert_allclose(on_tiles(body, *left[:2], *right[:2]), expected, rtol=1e-6)


def quantized(x, element):
    data, scales = nl.ndarray((64, 3), f"{element}_x4"), nl.ndarray((64, 3), "uint8")
    nisa.quantize_mx(data, x, scales)
    return data, scales


@pytest.mark.parametrize(("element", "top"), [(E4M3, 8), (E5M2, 15)])
def test_quantize_mx(element, top):
    x = (normal(64, 12) * 10.0 ** np.arange(-6, 6)).astype(BF16)
    x[8:16, :4], x[0, 4] = 0, 255

    def body(x):
        data, scales = quantized(x, element)
        return data.view("uint8"), scales[:4], scales[32:36]

    data, *quadrants = on_tiles(body, x)
    scales = np.concatenate(quadrants)
    for row, column in np.ndindex(8, 3):
        group = np.s_[8 * row : 8 * row + 8, 4 * column : 4 * column + 4]
        values = x[group].astype(np.float64)
        exponent = math.floor(math.log2(np.abs(values).max())) - (top - 1) if values.any() else -127
        assert scales[row, column] == exponent + 127
        assert (data[group] == (values / 2.0**exponent).astype(getattr(ml_dtypes, element)).view(np.uint8)).all()


def test_the_partitions_between_scales_stay_unwritten_and_do_no_harm():
    def body(x):
        data, scales = quantized(x, E4M3)
        nisa.nc_matmul_mx(total := psum(2, 3), data[:, :2], data, scales[:, :2], scales)
        return total

    x = np.ones((64, 12), BF16)
    assert (on_tiles(body, x) == 256).all()
    with pytest.raises(sim.KernelError, match="nki-poison"):
        on_tiles(lambda x: quantized(x, E4M3)[1], x)


def test_one_unwritten_element_spoils_its_group_alone():
    def kernel(quadrant):
        x = nl.ndarray((64, 12), "bfloat16")
        nisa.memset(x[:32], 1.0)
        nisa.memset(x[32:, :11], 1.0)
        return output(quantized(x, E4M3)[1][quadrant : quadrant + 4])

    assert (nki.jit(kernel)(0) == 120).all()
    with pytest.raises(sim.KernelError, match="4 of 12 values"):
        nki.jit(kernel)(32)


@pytest.mark.parametrize(
    ("op0", "op1", "reverse", "formula"),
    [
        ("multiply", "add", {}, lambda x, a, b: x * a + b),
        ("multiply", "subtract", {}, lambda x, a, b: x * a - b),
        ("multiply", "subtract", {"reverse1": True}, lambda x, a, b: b - x * a),
        ("subtract", "bypass", {}, lambda x, a, b: x - a),
        ("subtract", "bypass", {"reverse0": True}, lambda x, a, b: a - x),
        ("bypass", "bypass", {}, lambda x, a, b: x),
    ],
)
def test_activate2(op0, op1, reverse, formula):
    def body(x, column):
        dst, top = tile(4, 9), tile(4, 1)
        keep = {"reduce_op": nl.maximum, "reduce_res": top, "reduce_cmd": nisa.reduce_cmd.reset_reduce}
        nisa.activate2(dst, nl.tanh, x, column, 0.25, getattr(nl, op0), getattr(nl, op1), **reverse, **keep)
        return dst, top

    x, column = normal(4, 9), normal(4, 1, seed=1)
    values, top = on_tiles(body, x, column)
    np.testing.assert_allclose(values, np.tanh(formula(x, column, 0.25)), atol=1e-6)
    assert (top[:, 0] == values.max(1)).all()


def test_exponential_subtracts_and_sums():
    def body(x, top):
        dst, total = tile(4, 9), tile(4, 1)
        nisa.exponential(dst, x, top, None, nisa.reduce_cmd.load_reduce, 2.0)
        nisa.exponential(dst, x, top, total, nisa.reduce_cmd.reduce)
        return dst, total

    x = normal(4, 9)
    values, total = on_tiles(body, x, top := x.max(1, keepdims=True))
    np.testing.assert_allclose(values, np.exp(x - top), rtol=1e-6)
    np.testing.assert_allclose(total[:, 0], 2 + 2 * np.exp(x - top).sum(1), rtol=1e-6)


def test_rand2_is_uniform_between_its_bounds():
    values = compute(lambda dst, x: nisa.rand2(dst, -1.0, 3.0), normal(128, 64))
    assert -1 <= values.min() < -0.99 and 2.99 < values.max() <= 3 and abs(values.mean() - 1) < 0.1


def mx(partitions=32, columns=2, start=0):
    data, scales = tile(partitions, columns, dtype="uint32").view(f"{E4M3}_x4"), tile(128, columns, dtype="uint8")
    nisa.nc_matmul_mx(psum(columns, columns), data, data, scales, scales[start:])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: mx(partitions=48), "multiple of 32"),
        (lambda: mx(columns=3), "multiple of 2"),
        (lambda: mx(start=16), "must start at 0, 4, 8, 12"),
        (lambda: nisa.quantize_mx(tile(32, 1), tile(32, 4), tile(4, 1)), "must be bfloat16 or float16"),
        (lambda: nisa.dma_copy(tile(1, 1), tile(1, 1), priority=4), "between 0 and 3"),
        (lambda: nisa.activate2(tile(1, 1), nl.exp, tile(1, 1), 1.0, 1.0, nl.add, nl.add), "only if `op0`"),
        (lambda: nisa.activate2(tile(1, 1), nl.prelu, tile(1, 1), 1.0, 1.0, nl.add, nl.bypass), "simulator does not"),
        (lambda: nisa.exponential(tile(1, 1), tile(1, 1), reduce_init=1.0), "needs `reduce_cmd.load_reduce`"),
        (lambda: nisa.tensor_copy_predicated(tile(1, 1), 1.0, tile(1, 1, dtype="uint8")), "R10"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(sim.KernelError, match=message):
        sim.trace_kernel(nki.jit(lambda: body()))


def test_the_profile_gives_the_documented_rates_and_says_that_it_is_uncalibrated():
    def profile(issue):
        return timing.profile_traces([sim.trace_kernel(nki.jit(lambda: issue() and None))])

    def multiply(dtype, instruction, *scales):
        operands = (nl.ndarray((128, columns), dtype) for columns in (128, 4096))
        return profile(lambda: instruction(psum(128, 4096), *operands, *(make() for make in scales)))

    plain = multiply("bfloat16", nisa.nc_matmul)
    scales = (lambda columns=columns: nl.ndarray((128, columns), "uint8") for columns in (128, 4096))
    packed = multiply(f"{E4M3}_x4", nisa.nc_matmul_mx, *scales)
    teraflops = [each.work.flops / each.engine_busy_ns["tensor"] / 1e3 for each in (plain, packed)]
    assert teraflops == pytest.approx([79, 315], rel=0.01) and "uncalibrated" in plain.notes[0]

    def busy_ns(engine, issue, dtype="bfloat16"):
        return profile(lambda: issue(*(nl.ndarray((128, 2**14), dtype) for _ in "ab"))).engine_busy_ns[engine]

    def copy(dst, src):
        return nisa.tensor_copy(dst, src, nisa.engine.scalar)

    slow = busy_ns("scalar", copy, "float32")
    assert slow / busy_ns("scalar", copy) == pytest.approx(2, rel=0.03)
    assert slow / busy_ns("vector", nisa.exponential) == pytest.approx(4, rel=0.03)
