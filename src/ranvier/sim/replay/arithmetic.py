"""The values of the computing instructions.

Each function is named after its instruction, and takes its outputs, inputs and options in the trace's order. Tiles
arrive as (partitions, elements) arrays.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from ranvier.sim.dtypes import FLOAT32, TFLOAT32, Array
from ranvier.sim.operators import BITWISE, LOGICAL
from ranvier.sim.replay.alerts import THREAD, taint
from ranvier.sim.replay.convert import as_element, bits, copy, has_nan, lowest, store, truncate_to_tfloat32, widen
from ranvier.sim.replay.engines import Engine
from ranvier.sim.replay.functions import OPERATORS, UFUNCS, check_range
from ranvier.target.ranges import VALID_INPUTS

_ONE_THREAD_PRODUCTS = 2**16
"""A BLAS that cannot be held to one thread may share out a larger product, which loses floating-point flags."""
_CONFLICTING_PITCH = 1024
"""Rows this many bytes apart share the processor's cache sets, which makes reading down a column very slow."""
_SHORT_AXIS = 12
"""NumPy reduces an axis up to this long more slowly than a loop over it does."""

tensor_copy = copy


def _workspace(dst: Array) -> Array:
    """Where to compute a float32 result: in `dst` itself if it is float32."""
    return dst if dst.dtype is FLOAT32 else np.empty(dst.shape, FLOAT32)


def _apply(op: str, left: Any, right: Any, reverse: bool, out: Array) -> Array:
    if reverse and right is not None:
        left, right = right, left
    return OPERATORS[op](left, right, out=out)


def memset(dst: Array, value: float) -> None:
    dst[...] = as_element(value, dst.dtype)


@lru_cache(maxsize=64)
def _affine_steps(partitions: int, pattern: tuple[tuple[int, int], ...], multiplier: int) -> Array:
    values = multiplier * np.arange(partitions)
    for step, count in pattern:
        values = values[..., None] + step * np.arange(count)
    return values.reshape(partitions, -1).astype(np.int32)


def affine_values(partitions: int, pattern: tuple[tuple[int, int], ...], offset: int, multiplier: int) -> Array:
    values: Array = _affine_steps(partitions, pattern, multiplier) + np.int64(offset).astype(np.int32)
    return values


def iota(dst: Array, pattern: tuple[tuple[int, int], ...], offset: int, multiplier: int) -> None:
    values = affine_values(len(dst), pattern, offset, multiplier)
    if dst.dtype.kind not in "iu":
        store(dst, widen(values))
        return
    dst[...] = values
    if dst.itemsize < 4 or (dst.dtype.kind == "u" and lowest(values, None) < 0):
        taint(dst != values, f"an iota that does not fit {dst.dtype}")


def tensor_tensor(dst: Array, left: Array, right: Array, op: str, native: bool) -> None:
    if op in BITWISE:
        size = dst.itemsize
        OPERATORS[op](bits(left, size), bits(right, size), out=bits(dst, size))
    elif native:
        _integer_arithmetic(dst, left, right, op)
    else:
        store(dst, OPERATORS[op](widen(left), widen(right), out=_workspace(dst)))


def _integer_arithmetic(dst: Array, left: Array, right: Array, op: str) -> None:
    if op in ("add", "subtract", "multiply"):
        UFUNCS[op](bits(left, 4), bits(right, 4), out=bits(dst, 4))
        return
    through_float = np.empty_like(dst)
    tensor_tensor(through_float, left, right, op, native=False)
    exponent_or_right = np.maximum(right, 0) if op == "power" else right
    dst[...] = UFUNCS[op](left.astype(np.int64), exponent_or_right)
    taint(dst != through_float, f"whether the GpSimd engine computes nl.{op} of 32-bit integers exactly")


def tensor_scalar(
    dst: Array, data: Array, first: Any, second: Any, op0: str, reverse0: bool, op1: str | None, reverse1: bool
) -> None:
    bitwise = op0 in BITWISE
    if bitwise:
        out, data, first, second = (bits(each, dst.itemsize) for each in (dst, data, first, second))
    else:
        out, data = _workspace(dst), widen(data)
    if op1 and type(second) is np.ndarray:
        second = second.copy()  # It may lie in `dst`, which the first step overwrites.
    _apply(op0, data, first, reverse0, out)
    if op1:
        _apply(op1, out, second, reverse1, out)
    if not bitwise:
        store(dst, out)


def scalar_tensor_tensor(
    engine: Engine,
    dst: Array,
    total: Array | None,
    data: Array,
    first: Any,
    second: Array,
    op0: str,
    reverse0: bool,
    op1: str,
    reverse1: bool,
    command: str | None = None,
) -> None:
    inner = _apply(op0, widen(data), widen(first), reverse0, np.empty(dst.shape, FLOAT32))
    values = _apply(op1, inner, widen(second), reverse1, dst if dst.dtype is FLOAT32 else inner)
    store(dst, values)
    if command:
        engine.reduce("add", command, values, total)


def activation(
    engine: Engine,
    dst: Array,
    total: Array | None,
    data: Array,
    bias: Any,
    scale: Any,
    op: str,
    command: str,
    reduce_op: str = "add",
    negated: str | None = None,
) -> None:
    out, values = _workspace(dst), widen(data)
    if type(bias) is np.ndarray:
        bias = bias.astype(FLOAT32)
    if type(scale) is not float or scale != 1.0:
        values = np.multiply(values, widen(scale), out=out)
    if bias is not None:
        values = _apply("subtract" if negated else "add", values, bias, negated == "data", out)
    if op in VALID_INPUTS:
        check_range(op, values)
    if op != "copy":
        values = engine.activations[op](values, out)
    store(dst, values)
    if total is not None or command != "idle":
        engine.reduce(reduce_op, command, values, total)


def exponential(
    engine: Engine, dst: Array, total: Array | None, src: Array, maximum: Any, initial: Any, command: str
) -> None:
    out = np.empty(dst.shape, FLOAT32)
    values = engine.activations["exp"](np.subtract(widen(src), maximum, out=out), out)
    engine.reduce("add", command, values, total, initial)
    store(dst, values)


def reciprocal(dst: Array, data: Array) -> None:
    store(dst, np.reciprocal(widen(data), out=_workspace(dst)))


def nc_matmul(
    dst: Array,
    stationary: Array,
    moving: Array,
    accumulate: bool,
    fresh: Array | None,
    tile_size: object,
    tile_position: object,
    inferred: bool,
    is_transpose: bool,
    exact: bool,
    double_row: bool,
    onezero: bool,
) -> None:
    if exact and not accumulate and np.array_equal(moving, np.eye(len(moving))):
        dst[...] = stationary.T
        return
    left, right = _factor(stationary), _factor(moving)
    if double_row:
        left, right = left.reshape(2 * len(left), -1), right.reshape(2 * len(right), -1)
    product = np.matmul(left.T, right, out=None if accumulate or dst.dtype is not FLOAT32 else dst)
    write_product(dst, product, accumulate, fresh)
    if product.size * len(left) > _ONE_THREAD_PRODUCTS and has_nan(product):
        explained = np.isnan(left.T).any(1, keepdims=True) | np.isnan(right).any(0)
        if (np.isnan(product) & ~explained).any():
            THREAD.alerts.append(None)


def write_product(dst: Array, product: Array, accumulate: bool, fresh: Array | None) -> None:
    if accumulate:
        if fresh is not None:
            dst[fresh] = 0
        store(dst, np.add(widen(dst), product, out=_workspace(dst)))
    else:
        store(dst, product)


def _factor(tile: Array) -> Array:
    """The engine reads only the bits that tfloat32 has, whatever a `view` left in the others."""
    values: Array = truncate_to_tfloat32(tile) if tile.dtype is TFLOAT32 else widen(tile)
    return values


def nc_transpose(dst: Array, data: Array, exact: bool) -> None:
    if data.strides[0] % _CONFLICTING_PITCH == 0:
        padded = np.empty((len(data), data.shape[1] + 16), data.dtype)[:, :-16]
        padded[...] = data
        data = padded
    if exact:
        dst[...] = data.T
        return
    values = widen(data)
    if np.isfinite(values).all():
        store(dst, values.T + 0.0)
    else:
        store(dst, (values[:, :, None] * np.eye(len(data), dtype=FLOAT32)[:, None, :]).sum(0))


def _reduce_last(op: str, values: Array) -> Array:
    ufunc, length = UFUNCS[op], values.shape[-1]
    if op in LOGICAL:
        return np.asarray(ufunc.reduce(values != 0, -1), FLOAT32)
    if length > _SHORT_AXIS or values.size < _SHORT_AXIS * 128:
        return np.asarray(ufunc.reduce(values, -1))
    total = values[..., 0].copy()
    for index in range(1, length):
        ufunc(total, values[..., index], out=total)
    return total


def tensor_reduce(dst: Array, data: Array, op: str, negate: bool) -> None:
    if op in BITWISE:
        bits(dst, dst.itemsize)[...] = _reduce_last(op, bits(data, dst.itemsize).reshape(*dst.shape, -1))
    else:
        total = _reduce_last(op, widen(data).reshape(*dst.shape, -1))
        store(dst, -total if negate else total)


def tensor_partition_reduce(dst: Array, data: Array, op: str) -> None:
    if op == "average":
        store(dst, widen(data).mean(0, keepdims=True))
    else:
        tensor_reduce(dst.T, data.T, op, negate=False)


def tensor_scalar_reduce(
    engine: Engine,
    dst: Array,
    total: Array | None,
    data: Array,
    operand: Any,
    initial: Any,
    op0: str,
    reduce_op: str,
    negate: bool,
    command: str,
) -> None:
    values = OPERATORS[op0](widen(data), operand, out=_workspace(dst))
    store(dst, values)
    registers = engine.reduce(reduce_op, command, values, None, initial)
    if total is not None:
        store(total, -registers if negate else registers)


def tensor_scalar_cumulative(
    engine: Engine, dst: Array, src: Array, operand: Any, initial: Any, op0: str, op1: str, command: str
) -> None:
    registers = engine.start(op1, command, len(dst), initial)
    values = OPERATORS[op0](widen(src), operand, out=np.empty(dst.shape, FLOAT32))
    for column in values.T:
        registers[:, 0] = UFUNCS[op1](column, registers[:, 0], out=column)
    store(dst, values)


def tensor_tensor_scan(
    dst: Array, data0: Array, data1: Array, initial: Any, op0: str, reverse0: bool, op1: str, reverse1: bool
) -> None:
    results = np.empty(dst.shape[::-1], FLOAT32)
    previous = widen(initial)[:, 0] if type(initial) is np.ndarray else initial
    for first, second, result in zip(widen(data0).T, widen(data1).T, results, strict=True):
        previous = _apply(op1, _apply(op0, first, previous, reverse0, result), second, reverse1, result)
    store(dst, results.T)


def bn_stats(dst: Array, data: Array) -> None:
    values, stats = widen(data), np.zeros(dst.shape, FLOAT32)
    for parity in range(min(2, values.shape[1])):
        half = values[:, parity::2]
        count = half.shape[1]
        stats[:, 3 * parity : 3 * parity + 3] = np.stack(
            [np.full(len(half), count), half.mean(1), half.var(1) * count], 1
        )
    store(dst, stats)


def bn_aggr(dst: Array, data: Array) -> None:
    counts, means, spreads = widen(data).reshape(len(data), -1, 3).transpose(2, 0, 1)
    total = counts.sum(1, keepdims=True)
    mean = (counts * means).sum(1, keepdims=True) / total
    variance = (spreads + counts * np.square(means - mean)).sum(1, keepdims=True) / total
    store(dst, np.hstack([mean, variance]))
