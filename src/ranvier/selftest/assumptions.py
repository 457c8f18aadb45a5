"""Checks of what the simulator assumes where the vendor's documents are silent. Names are those of its manual."""

from collections.abc import Iterator

import ml_dtypes
import numpy as np

from ranvier.selftest.check import SHAPE, Array, Check, integers, uniform
from ranvier.selftest.forms import activations
from ranvier.sim.replay.accuracy import RELATIVE_ERRORS

UNTESTED = {"collective-arithmetic": "it needs several ranks"}

_ROUNDING = 2e-6
_CHAINED_GATHERS = 32


def assumptions() -> Iterator[Check]:
    for group in _special_values, _rounding, _transfers, _loops, _cores:
        yield from group()


def _row(*values: float) -> Array:
    return np.array([values], np.float32)


def _special_values() -> Iterator[Check]:
    tiny = _row(1e-40, -3e-42, 2.0**-126)
    halves = np.full_like(tiny, 0.5)
    yield Check("subnormals: Vector", "tensor_tensor", (tiny, halves, "multiply", "vector"), tiny * halves)
    yield Check("subnormals: Scalar", "activation", (tiny, "copy"), tiny)
    yield Check("subnormals: Tensor", "matmul_twice", (_row(1), tiny), 2 * tiny)
    nibbles, one = np.arange(16, dtype=np.uint8)[None], np.ones((1, 1), ml_dtypes.bfloat16)
    yield Check("subnormals: float8 on Tensor", "matmul_of_codes", (nibbles, one), nibbles.T / np.float32(512))

    left, right = _row(np.nan, 1, np.nan), _row(1, np.nan, np.nan)
    for op in "maximum", "minimum", "equal", "not_equal", "less", "greater_equal":
        expected = getattr(np, op)(left, right).astype(np.float32)
        yield Check(f"nan-propagates: {op}", "tensor_tensor", (left, right, op, "vector"), expected)
    yield Check("nan-propagates: reduction", "reduce", (_row(1, np.nan, 2), "maximum"), _row(np.nan))
    for op in "exp", "relu", "tanh":
        yield Check(f"nan-propagates: {op}", "activation", (_row(np.nan), op), _row(np.nan))

    for dtype, large in ("float16", 1e5), ("bfloat16", 3.4e38):
        arguments = _row(large, -large, 1), dtype, "vector"
        yield Check(f"narrowing-overflow: {dtype}", "convert", arguments, _row(np.inf, -np.inf, 1))

    whole = np.array([[2**31 - 1, -(2**31), 123_456_789]], np.int32)
    for op, other in ("add", whole), ("subtract", whole[:, ::-1].copy()), ("multiply", whole):
        yield Check(
            f"integer-wraps: {op}", "tensor_tensor", (whole, other, op, "gpsimd"), getattr(np, op)(whole, other)
        )


def _rounding() -> Iterator[Check]:
    long = uniform(0, (SHAPE[0], 4096), low=0, high=1)
    total = long.astype(np.float64).sum(1, keepdims=True)
    yield Check("summation-order", "reduce", (long, "add"), total, 1e-5)
    for check in activations():
        reported = RELATIVE_ERRORS.get(check.name.removeprefix("activation "), 0.0)
        yield check._replace(name=f"activation-accuracy: {check.name}", tolerance=reported + _ROUNDING)
    yield Check("exp-flushes", "activation", (_row(-87.5, -95, -103, -np.inf), "exp"), _row(0, 0, 0, 0))

    # Each of these rounds to 1 in bfloat16.
    near_one = np.full((1, 256), 1 + 2.0**-9, np.float32)
    yield Check("running-sum-unrounded", "sum_while_narrowing", (near_one,), _row(256.5))

    huge = np.repeat(1e37 * uniform(5, (SHAPE[0], 1)), SHAPE[1], axis=1)
    yield Check("scale-rounds-first", "exp_below_scaled_maximum", (huge, 1.37), np.ones(SHAPE, np.float32), 1e-4)

    step = 2.0**-10
    between = _row(1 + 0.5 * step, 1 + 1.5 * step, 1 + 0.75 * step, 1 + 0.25 * step)
    nearest = _row(1, 1 + 2 * step, 1 + step, 1)
    yield Check("tf32-rounding", "matmul_tfloat", (_row(1), between), nearest)


def _transfers() -> Iterator[Check]:
    x = uniform(0)
    flat, (rows, columns) = x.ravel(), SHAPE
    yield Check("row-broadcast: a row", "load_pattern", (flat, 0, 0, 1, *SHAPE), np.broadcast_to(x[0], SHAPE))
    yield Check("row-broadcast: an element", "load_pattern", (flat, 0, columns, 0, *SHAPE), x[:, [0] * columns])
    yield Check("dma-order", "load_reshaped", (x, 8), x.reshape(8, -1))

    # Rows are two steps long, so the one at the last step starts inside the tensor and ends outside.
    index, updates, scattered = np.array([[4], [rows - 1]], np.int32), uniform(1, (2, 2 * columns)), x.copy()
    scattered[4:6] = updates[0].reshape(2, columns)
    yield Check("dynamic-bounds", "scatter_rows", (x, index, updates), scattered)
    yield Check("gather-on-v2", "gather_rows", (x, index), x[index[:, 0]], generations=(2,))

    # Each gather reads the indices of the next, so one that starts early changes the end of the chain.
    table, start = integers(5, 128, (128, 1)), integers(6, 128, (128, 1))
    for producer in "dma", "vector":
        end = start
        for _ in range(_CHAINED_GATHERS):
            end = table[end[:, 0]]
        arguments = table, start, _CHAINED_GATHERS, producer
        yield Check(f"offset-order: indices from {producer}", "chain_of_gathers", arguments, end)


def _loops() -> Iterator[Check]:
    # The body's tiles add up to more than SBUF. A back end that spilled them, and did not refuse, would also pass.
    x = np.round(uniform(0, (SHAPE[0], 8192)))
    yield Check("loop-reuses-tiles", "count_through_fresh_tiles", (x, 2, 12), x + 24)


def _cores() -> Iterator[Check]:
    x = uniform(0)
    swapped = np.roll(x, SHAPE[0] // 2, 0)
    yield Check("barrier-per-tensor", "swap_between_cores", (x, 3), swapped, cores=2)
    yield Check("collective-barrier", "swap_around_collective", (x,), swapped, cores=2)
