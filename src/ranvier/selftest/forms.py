"""One check for each form of instruction that the compiler emits."""

import math
from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np

from ranvier.selftest.check import SHAPE, SINCE_V3, Array, Check, integers, uniform

_ROUNDING = 1e-5
_POLYNOMIAL = 1e-3
"""The vendor gives no error bound for activations. This is what Ranvier promises of a float32 model."""

_ARITHMETIC = ("add", "subtract", "multiply", "maximum", "minimum")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
_COLUMN = (SHAPE[0], 1)

_erf = np.vectorize(math.erf)
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "copy": np.copy,
    "square": np.square,
    "relu": lambda x: np.maximum(x, 0),
    "abs": np.abs,
    "sign": np.sign,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "sin": np.sin,
    "arctan": np.arctan,
    "tanh": np.tanh,
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_apprx_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_dx": lambda x: (1 + _erf(x / math.sqrt(2))) / 2 + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
}


def forms() -> Iterator[Check]:
    for group in _transfers, _matmuls, _movements, _element_wise, activations, _reductions, _control:
        yield from group()


def _transfers() -> Iterator[Check]:
    x = uniform(0)
    flat, (rows, columns) = x.ravel(), SHAPE
    yield Check("dma_copy within HBM", "copy_within_hbm", (x,), x)
    yield Check("dma_copy with strides", "load_pattern", (flat, 1, columns, 2, rows, columns // 2), x[:, 1::2])
    yield Check("dma_copy with a scalar offset", "load_at_offset", (x, np.array([[5]], np.int32), 8, columns), x[5:13])
    index = np.array([[7], [0], [31], [2]], np.int32)
    yield Check("dma_copy gathering rows", "gather_rows", (x, index), x[index[:, 0]])
    updates, scattered = uniform(1, (4, columns)), x.copy()
    scattered[[7, 0, 2]] = updates[[0, 1, 3]]
    index = np.array([[7], [0], [rows], [2]], np.int32)
    yield Check("dma_copy scattering rows, one out of bounds", "scatter_rows", (x, index, updates), scattered)
    half = x.astype(ml_dtypes.bfloat16)
    yield Check("dma_transpose", "transposing_load", (half,), half.T, generations=SINCE_V3)
    blocks = uniform(1, (128, 3 * 128)).astype(ml_dtypes.bfloat16)
    turned = blocks.reshape(128, 3, 128).T.reshape(blocks.shape)
    yield Check("dma_transpose of blocks within SBUF", "transposing_blocks", (blocks,), turned, generations=SINCE_V3)
    tall = uniform(2, (1040, 2 * 128)).astype(ml_dtypes.bfloat16)
    wide = tall.reshape(1040, 2, 128).T.reshape(128, -1)
    yield Check("dma_transpose of blocks from HBM", "transposing_load_of_blocks", (tall,), wide, generations=SINCE_V3)
    for queue in "sync", "scalar":
        yield Check(f"dma_copy issued by {queue}", "load_on_queue", (x, queue), x, generations=SINCE_V3)
    yield Check("dma_copy to an argument", "update_in_place", (x,), x + 1)


def _matmuls() -> Iterator[Check]:
    left, right = uniform(0), uniform(1, (SHAPE[0], 100))
    for dtype in np.float32, ml_dtypes.bfloat16, np.float16:
        operands = left.astype(dtype), right.astype(dtype)
        expected = 2 * operands[0].astype(np.float64).T @ operands[1].astype(np.float64)
        yield Check(f"nc_matmul of {dtype.__name__}, accumulating", "matmul_twice", operands, expected, _ROUNDING)
    yield Check("nc_matmul of tfloat32", "matmul_tfloat", (left, right), left.T @ right, 2e-3)
    ones = integers(2, 2, dtype=np.float32)
    yield Check("nc_matmul of float32 by ones and zeros", "matmul_by_ones", (ones, right), ones.T @ right, _ROUNDING)
    narrow = [integers(seed, 8, (128, 64), ml_dtypes.float8_e4m3) for seed in (5, 6)]
    rows = [each.astype(np.float32).reshape(256, 32) for each in narrow]
    codes = tuple(each.view(np.uint8) for each in narrow)
    yield Check("nc_matmul of float8 in pairs", "matmul_in_pairs", codes, rows[0].T @ rows[1], 0, SINCE_V3)
    yield from _matmuls_of_trn3()
    wide, other = (integers(seed, 4, (128, 128), ml_dtypes.bfloat16) for seed in (3, 4))
    twice = 2 * wide.astype(np.float32).T @ other.astype(np.float32)
    for width, generations in (64, (2, *SINCE_V3)), (32, SINCE_V3):
        name = f"nc_matmul on {width} columns of the array"
        yield Check(name, "matmul_in_columns", (wide, other, width), twice, 0, generations)
    yield from _matmuls_of_narrow_layers(wide, other)
    yield from _matmuls_of_attention(wide, other)
    totals = wide.astype(np.float32).sum(1, keepdims=True)
    yield Check("nc_matmul of pairs that were transposed as float32", "sum_rows_in_pairs", (wide,), totals, 0, SINCE_V3)
    product = wide.astype(np.float32).T @ other.astype(np.float32)
    yield Check("nc_matmul in turns with another's", "matmul_in_turns", (wide, other), 3 * (product + product.T), 0)


def _matmuls_of_attention(left: Array, right: Array) -> Iterator[Check]:
    stationary, moving = left.astype(np.float32), right.astype(np.float32)
    for side in 32, 64:
        name, expected = f"nc_matmul on {side} rows and columns of the array", stationary[-side:].T @ moving[-side:]
        yield Check(name, "matmul_in_quarters", (left, right, side), expected, 0, SINCE_V3)
    operands = np.full((1, 128), 0.75, np.float16), right[:1, :64], left, right
    expected = 0.75 * np.tile(moving[:1, :64], 2) + stationary.T @ moving
    yield Check("nc_matmul adding to parts of one sum", "matmul_into_parts", operands, expected, 0, SINCE_V3)
    lowest, spreader = np.diag(np.full(32, ml_dtypes.finfo(left.dtype).min)), 8 * np.eye(32, dtype=np.float16)
    expected = np.diag(np.full(32, -np.inf, np.float32))
    yield Check("nc_matmul of bfloat16 by float16, overflowing", "matmul_of_two_types", (lowest, spreader), expected)


def _matmuls_of_narrow_layers(wide: Array, other: Array) -> Iterator[Check]:
    def by_rows(height: int) -> Array:
        left, right = (each.astype(np.float32).reshape(-1, height, 128) for each in (wide, other))
        return np.einsum("pkm,pkn->mpn", left, right)  # type: ignore[no-any-return]

    for height, width in (32, 32), (64, 32), (32, 64):
        name, sums = f"nc_matmul on {height} x {width} of the array, into one sum", 2 * by_rows(height).reshape(128, -1)
        yield Check(name, "matmul_in_parts", (wide, other, height, width), sums, 0, SINCE_V3)
    products = by_rows(64)
    overlaid = np.where(np.arange(128)[:, None, None] % 64 < 16, products[..., 64:], products[..., :64])
    yield Check(
        "nc_matmul over part of another's result", "matmul_overlaid", (wide, other), overlaid.reshape(128, -1), 0
    )


def _matmuls_of_trn3() -> Iterator[Check]:
    left, right = (integers(seed, 4, (128, columns), ml_dtypes.bfloat16) for seed, columns in ((7, 128), (8, 1024)))
    twice = 2 * left.astype(np.float32).T @ right.astype(np.float32)
    yield Check("nc_matmul across two banks", "matmul_twice", (left, right), twice, 0, (4,))
    codes = [integers(seed, 4, (128, 32, 4), ml_dtypes.float8_e4m3fn) for seed in (1, 2)]
    powers = [integers(seed, 2, (128, 32), np.float32) for seed in (3, 4)]
    rows = np.arange(128) // 32 * 32 + np.arange(128) % 32 // 8
    values = [each.astype(np.float32) * 2 ** power[rows, :, None] for each, power in zip(codes, powers, strict=True)]
    words = [each.view(np.uint32)[..., 0] for each in codes]
    operands = tuple(words + [(each + 127).astype(np.uint8) for each in powers])
    yield Check("nc_matmul_mx", "matmul_of_mx", operands, np.einsum("pmk,pnk->mn", *values), 0, (4,))


def _movements() -> Iterator[Check]:
    x, y, whole = uniform(0), uniform(1), integers(2, 2**31)
    half = x.astype(ml_dtypes.bfloat16)
    yield Check("nc_transpose of float32 on Tensor", "transpose_on_tensor", (x, "float32"), x.T, _ROUNDING)
    for dtype, generations in ("float32", (2,)), ("bfloat16", SINCE_V3):
        name = f"nc_transpose of bfloat16 into {dtype} on Tensor"
        yield Check(name, "transpose_on_tensor", (half, dtype), half.T, generations=generations)
    column = uniform(2, _COLUMN)
    yield Check(
        "nc_transpose of a repeated column", "spread_column", (column,), np.tile(column.T, (128, 1)), 0, SINCE_V3
    )
    yield Check("nc_transpose of int32 on Vector", "transpose_on_vector", (whole,), whole.T)
    for engine in "vector", "scalar", "gpsimd":
        generations = SINCE_V3 if engine == "scalar" else (2, *SINCE_V3)
        yield Check(f"tensor_copy of int32 on {engine}", "convert", (whole, "int32", engine), whole, 0, generations)
        yield Check(f"tensor_copy to bfloat16 on {engine}", "convert", (x, "bfloat16", engine), half, 0, generations)
    words = integers(6, 2**16, dtype=np.uint16)
    yield Check("activation copy of uint16", "convert_by_activation", (words, "float32"), words.astype(np.float32))
    halves = np.array([[-2.5, -0.5, 0.5, 1.5, 2.5, 2.6, 3e9, -3e9]], np.float32)
    rounded = np.array([[-2, 0, 0, 2, 2, 3, 2**31 - 1, -(2**31)]], np.int32)
    yield Check("tensor_copy to int32", "convert", (halves, "int32", "vector"), rounded)
    yield Check("activation copy to int32", "convert_by_activation", (halves, "int32"), rounded)
    predicate = integers(3, 2, dtype=np.uint8)
    yield Check("tensor_copy_predicated of a tile", "copy_where", (predicate, x, y), np.where(predicate, x, y))
    indices = integers(4, SHAPE[1], dtype=np.uint32)
    yield Check("nc_n_gather", "pick", (x, indices), np.take_along_axis(x, indices, 1))
    for engine in "vector", "gpsimd":
        yield Check(f"memset on {engine}", "fill", (x, -np.inf, engine), np.where(np.arange(SHAPE[1]) < 8, -np.inf, x))
    row, column = np.indices(SHAPE)
    yield Check("iota", "iota", (whole,), 5 + 1000 * row + 10 * (column // 4) - column % 4)
    yield Check("affine_select", "lower_triangle", (x,), np.where(column <= row, x, -np.inf))
    kept = np.where((row <= column + 12) & (column <= row), x, np.finfo(np.float32).min)
    yield Check("range_select", "band", (x, 12), np.hstack([kept, kept.max(1, keepdims=True)]), 0, SINCE_V3)
    keys = uniform(5, low=0.1, high=9)
    yield Check("max8 and nc_match_replace8", "largest_sixteen", (keys,), np.sort(keys)[:, :-17:-1])


def _element_wise() -> Iterator[Check]:
    # Halves make ties for the comparisons, and exact sums and products.
    x, y, column = (np.round(2 * values) / 2 for values in (uniform(0), uniform(1), uniform(2, _COLUMN)))
    for op in _ARITHMETIC + _COMPARISONS:
        function = getattr(np, op)
        yield Check(f"tensor_tensor {op}", "tensor_tensor", (x, y, op, "vector"), function(x, y).astype(np.float32))
        expected = function(x, column).astype(np.float32)
        yield Check(f"tensor_scalar {op}", "tensor_scalar", (x, column, op, "vector"), expected)
    for op in "add", "multiply":
        expected = getattr(np, op)(x, column)
        yield Check(
            f"tensor_scalar {op} on Scalar", "tensor_scalar", (x, column, op, "scalar"), expected, generations=SINCE_V3
        )
    squares = uniform(3, low=0.1, high=9)
    yield Check("tensor_scalar rsqrt on GpSimd", "root_on_gpsimd", (squares,), squares**-0.5, _POLYNOMIAL, SINCE_V3)
    yield Check("tensor_scalar, two operators", "tensor_scalar_twice", (x, column), np.maximum(column - x, 0.5))
    yield Check("scalar_tensor_tensor", "scalar_tensor_tensor", (x, column, y), x * column - y)

    bits, amounts = integers(3, 2**32, dtype=np.uint32), integers(4, 32, dtype=np.uint32)
    for op in (*_BITWISE, "left_shift", "right_shift"):
        other = integers(5, 2**32, dtype=np.uint32) if op in _BITWISE else amounts
        function, first = getattr(np, op), other[:, :1].copy()
        yield Check(f"tensor_tensor {op}", "tensor_tensor", (bits, other, op, "vector"), function(bits, other))
        yield Check(f"tensor_scalar {op}", "tensor_scalar", (bits, first, op, "vector"), function(bits, first))
    yield Check("tensor_scalar on a view of the bits", "mask_bits", (x + 0.25, 2**31 - 1), np.abs(x + 0.25))
    for op, high in ("add", 2**30), ("subtract", 2**30), ("multiply", 2**15):
        left, right = integers(6, high), integers(7, high)
        expected = getattr(np, op)(left, right)
        yield Check(f"tensor_tensor {op} of int32 on GpSimd", "tensor_tensor", (left, right, op, "gpsimd"), expected)


def activations() -> Iterator[Check]:
    for op, function in _ACTIVATIONS.items():
        x = uniform(0, low=0.1, high=9) if op in ("log", "sqrt", "rsqrt") else uniform(0, low=-1.5, high=1.5)
        yield Check(f"activation {op}", "activation", (x, op), function(x.astype(np.float64)), _POLYNOMIAL)
    x = uniform(0, low=0.1, high=9)
    yield Check("reciprocal", "reciprocal", (x,), 1 / x, _ROUNDING)


def _reductions() -> Iterator[Check]:
    x, scale, bias = uniform(0), uniform(1, _COLUMN), uniform(2, _COLUMN)
    for op in "add", "multiply", "maximum", "minimum":
        expected = getattr(np, op).reduce(x.astype(np.float64), 1, keepdims=True)
        yield Check(f"tensor_reduce {op}", "reduce", (x, op), expected, _ROUNDING)
    for op, first in ("add", -0.0), ("multiply", 1.0), ("maximum", -np.inf), ("minimum", np.inf):
        yield Check(f"tensor_tensor_scan {op}", "scan", (x, op, first), getattr(np, op).accumulate(x, 1), _ROUNDING)
    far = (x + 100).astype(np.float64)
    yield Check("bn_stats and bn_aggr", "mean_and_variance", (x + 100,), np.stack([far.mean(1), far.var(1)], 1), 1e-4)
    yield Check("tensor_reduce maximum, negated", "reduce", (x, "maximum", True), -x.max(1, keepdims=True))
    bits = integers(3, 2**32, (SHAPE[0], 3), np.uint32)
    for op in _BITWISE:
        yield Check(f"tensor_reduce {op}", "reduce", (bits, op), getattr(np, op).reduce(bits, 1, keepdims=True))
    yield Check("tensor_scalar_reduce", "largest_product", (x, scale), (x * scale).max(1, keepdims=True))
    total = np.exp(x * scale + bias).sum(1, keepdims=True)
    yield Check("activation with scale, bias and sum", "summed_exponentials", (x, scale, bias), total, _POLYNOMIAL)


def _control() -> Iterator[Check]:
    x = uniform(0)
    yield Check("fori_loop with a counter tile", "sum_in_device_loop", (x, 8), x.reshape(4, 8, -1).sum(0), _ROUNDING)
    yield Check("core_barrier", "swap_between_cores", (x, 1), np.roll(x, SHAPE[0] // 2, 0), cores=2)
    yield Check("sendrecv", "swap_through_sbuf", (x,), np.roll(x, SHAPE[0] // 2, 0), cores=2)
    for kind in "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute":
        yield Check(f"{kind} with one rank", "exchange_with_itself", (x, kind), x)
    yield Check("rank_id as an offset", "row_of_rank", (x,), x[:1])
