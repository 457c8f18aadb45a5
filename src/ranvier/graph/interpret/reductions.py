"""Ops that combine many elements into one: reductions, pooling, products and softmax."""

from collections.abc import Iterator, Sequence

import ml_dtypes
import numpy as np

from ranvier.base.dtypes import Array, DType
from ranvier.graph import build, ops
from ranvier.graph.interpret import chip, movement
from ranvier.graph.interpret.arithmetic import convert, widened
from ranvier.graph.ir import Node, Shape
from ranvier.graph.ops import Fn, Window

_COMBINE: dict[Fn, np.ufunc] = {
    Fn.ADD: np.add,
    Fn.MULTIPLY: np.multiply,
    Fn.MAXIMUM: np.maximum,
    Fn.MINIMUM: np.minimum,
    Fn.AND: np.bitwise_and,
    Fn.OR: np.bitwise_or,
    Fn.XOR: np.bitwise_xor,
}


def reduce(op: ops.Reduce | ops.ReduceWindow, node: Node, x: Array, legalized: bool) -> Array:
    source = node.args[0].dtype
    on_chip = (legalized or source is not node.dtype) and op.fn not in (Fn.AND, Fn.OR, Fn.XOR)
    working = DType.F32 if on_chip or (source.is_float and source.bits < 32) else source
    x = x.astype(working.numpy, copy=False)
    combine, identity = _COMBINE[op.fn], build.identity(op.fn, working)
    if isinstance(op, ops.Reduce):
        # NumPy sums pairwise only along the last axis; float64 makes the others as accurate.
        accumulator = np.float64 if source.is_float and op.fn is Fn.ADD else x.dtype
        result = np.asarray(combine.reduce(x, op.axes, accumulator, initial=identity))
    else:
        result = np.full(node.shape, identity, x.dtype)
        for _, tap in _taps(x, op.windows, node.shape, np.array(identity, x.dtype)):
            combine(result, tap, out=result)
    return chip.stored(result.astype(np.float32), node) if on_chip else result


def scan(op: ops.Scan, node: Node, x: Array, legalized: bool) -> Array:
    result = _COMBINE[op.fn].accumulate(x, 1)
    return chip.stored(result, node) if legalized else result


def _taps(x: Array, windows: Sequence[Window], positions: Shape, fill: Array) -> Iterator[tuple[Shape, Array]]:
    """Each place in a window over the trailing axes, with the element that it sees at every position."""
    lead = x.shape[: x.ndim - len(windows)]
    if any(window.low or window.high for window in windows):
        extents = [w.low + extent + w.high for w, extent in zip(windows, x.shape[len(lead) :], strict=True)]
        low = (0,) * len(lead) + tuple(window.low for window in windows)
        x = movement.pad(x, fill, low, (0,) * x.ndim, (*lead, *extents))
    strides = tuple(window.stride for window in windows)
    for tap in np.ndindex(*(window.size for window in windows)):
        starts = tuple(place * window.dilation for place, window in zip(tap, windows, strict=True))
        yield tap, x[(slice(None),) * len(lead) + movement.lattice(starts, strides, positions)]


def _accumulator(node: Node, legalized: bool) -> DType:
    source = node.args[1].dtype
    if legalized and not source.is_float:
        raise chip.ContractViolation(node, "the Tensor engine takes no integers")
    if DType.F64 in (source, node.dtype):
        return DType.F64
    return DType.F32 if source.is_float or node.dtype.is_float else node.dtype


def _product(total: Array, accumulator: DType, node: Node, legalized: bool) -> Array:
    return chip.stored(total, node) if legalized else convert(total, accumulator, node.dtype)


def dot(node: Node, left: Array, right: Array, legalized: bool) -> Array:
    working = _accumulator(node, legalized)
    total = np.matmul(left.astype(working.numpy, copy=False), right.astype(working.numpy, copy=False))
    return _product(total, working, node, legalized)


def scaled_dot(op: ops.ScaledDot, node: Node, operands: Sequence[Array]) -> Array:
    def values(words: Array, exponents: Array, dtype: DType) -> Array:
        codes = np.ascontiguousarray(words).view(dtype.numpy).reshape(*words.shape, 4).astype(np.float64)
        scales: Array = exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float64).repeat(8, 0)
        return codes * scales[: len(words), :, None]

    left, right = values(operands[0], operands[2], op.left), values(operands[1], operands[3], op.right)
    return np.tensordot(left, right, ([0, 2], [0, 2])).astype(node.dtype.numpy)


def conv(op: ops.Conv, node: Node, image: Array, filters: Array, legalized: bool) -> Array:
    working = _accumulator(node, legalized)
    image, filters = image.astype(working.numpy, copy=False), filters.astype(working.numpy, copy=False)
    batch, features, channels = image.shape[0], filters.shape[0] // op.groups, filters.shape[1]
    total = np.zeros((batch, op.groups, features, node.size // (batch * filters.shape[0])), working.numpy)
    for tap, seen in _taps(image, op.windows, node.shape[2:], np.zeros((), working.numpy)):
        matrix = np.ascontiguousarray(np.moveaxis(filters, (0, 1), (-2, -1))[tap]).reshape(
            op.groups, features, channels
        )
        total += matrix @ seen.reshape(batch, op.groups, channels, -1)
    return _product(total.reshape(node.shape), working, node, legalized)


def softmax(x: Array, dtype: DType, zero_masked_rows: bool) -> Array:
    x = widened(x, dtype)
    highest = x.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(x - highest)
    weights /= weights.sum(-1, keepdims=True)
    return np.where(highest == -np.inf, 0, weights) if zero_masked_rows else np.asarray(weights)


def log_sums(x: Array, dtype: DType) -> Array:
    x = widened(x, dtype)
    highest = np.maximum(x.max(-1, keepdims=True), np.finfo(np.float32).min)
    totals = np.exp(x - highest).sum(-1, keepdims=True)
    return np.asarray((highest + np.log(np.maximum(totals, 0.5))) * (totals > 0))
