"""Ops that move elements without changing them."""

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from ranvier.base.dtypes import Array
from ranvier.graph import ops
from ranvier.graph.interpret.chip import ContractViolation
from ranvier.graph.ir import Node, Shape


def view(op: ops.Op, x: Array, shape: Shape) -> Array:
    match op:
        case ops.Reshape():
            return x.reshape(shape)
        case ops.Transpose(permutation):
            return x.transpose(permutation)
        case ops.Broadcast(axes):
            return np.broadcast_to(np.expand_dims(x, [axis for axis in range(len(shape)) if axis not in axes]), shape)
        case ops.Slice(starts, steps):
            return x[lattice(starts, steps, shape)]
        case ops.Reverse(axes):
            return np.flip(x, axes)
        case ops.Strided(offset, strides):
            # `as_strided` rebuilds the array from its type's name, which NumPy knows only for its own types.
            words = np.ravel(x)[offset:].view(f"u{x.itemsize}")
            return as_strided(words, shape, [stride * x.itemsize for stride in strides], writeable=False).view(x.dtype)
    raise AssertionError(f"{op} is not a view")


def lattice(starts: Shape, steps: Shape, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + n * step, step) for start, step, n in zip(starts, steps, shape, strict=True))


def pad(x: Array, fill: Array, low: Shape, interior: Shape, shape: Shape) -> Array:
    padded = np.full(shape, fill, x.dtype)
    padded[lattice(low, tuple(gap + 1 for gap in interior), x.shape)] = x
    return padded


def gather(node: Node, table: Array, index: Array, pitch: int) -> Array:
    if node.size == 0:
        return np.empty(node.shape, table.dtype)
    starts = _row_starts(node, index, pitch, node.shape[1], table.size)
    words = np.ravel(table).view(f"u{table.itemsize}")
    return np.asarray(sliding_window_view(words, node.shape[1])[starts]).view(table.dtype)


def pick(node: Node, table: Array, index: Array) -> Array:
    if index.min() < 0 or index.max() >= table.shape[1]:
        raise ContractViolation(node, "an index lies outside its row")
    return np.take_along_axis(table, index, axis=1)


def largest(node: Node, keys: Array) -> Array:
    falling = np.sort(keys, axis=1)[:, ::-1]
    as_floats = falling.view(np.float32)
    if not (np.isfinite(as_floats) & (as_floats >= np.finfo(np.float32).tiny)).all() or (np.diff(falling) == 0).any():
        raise ContractViolation(node, "the keys of a row are not distinct, positive and normal")
    return falling[:, : node.shape[1]]


def scatter(node: Node, table: Array, index: Array, rows: Array, pitch: int) -> Array:
    kept, length = index != table.size // pitch, rows.shape[1]
    starts = _row_starts(node, index[kept], pitch, length, table.size)
    if (np.diff(np.sort(starts)) < length).any():
        raise ContractViolation(node, "rows overlap")
    result = table.flatten()
    result[starts[:, None] + np.arange(length)] = rows[kept]
    return result.reshape(table.shape)


def _row_starts(node: Node, index: Array, pitch: int, length: int, size: int) -> Array:
    starts = index.astype(np.int64) * pitch
    outside = index[(starts < 0) | (starts + length > size)]
    if outside.size:
        raise ContractViolation(node, f"row {outside[0]} is outside the table")
    return starts
