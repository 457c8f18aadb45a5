"""Discrete Fourier transforms, as matmuls. A long one is split into two shorter ones, as by Cooley and Tukey."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from ranvier.base.dtypes import Array, DType
from ranvier.errors import UnsupportedError
from ranvier.graph import build as b
from ranvier.graph.ir import Node
from ranvier.graph.library.common import pad_axis, widened, with_extent
from ranvier.graph.library.complex_numbers import Complex, bilinear, multiply

LONGEST_PRIME = 8192
"""A length with no factors takes a square matrix of that side."""
_LONGEST_UNSPLIT = 1024
_WAVES = (np.cos, 0.25), (np.sin, 0.0)
"""Each with the fraction of a turn at which it is first zero."""


def transform(z: Complex, axes: Sequence[int], *, inverse: bool = False, scale: float = 1) -> Complex:
    """Every result is multiplied by `scale`."""
    for axis in axes:
        length = z.real.shape[axis]
        z, scale = _along(z, axis, length, length, 1 if inverse else -1, np.array(scale)), 1
    return z


def real_transform(x: Node, axes: Sequence[int], terms: int, scale: float = 1) -> Complex:
    """Keeps the first `terms` along the last of `axes`."""
    *others, last = axes
    z = transform(_along(x, last, x.shape[last], terms, -1, np.array(scale)), others)
    # A term that is its own mirror image is real. A sum of zeros could give it the phase -pi.
    shape = z.imag.shape
    mirrored = [b.broadcast(b.constant(2 * np.arange(shape[a]) % max(x.shape[a], 1) == 0), shape, [a]) for a in axes]
    return Complex(z.real, b.select(reduce(b.and_, mirrored), 0, z.imag))


def inverse_real_transform(z: Complex, axes: Sequence[int], length: int, scale: float = 1) -> Node:
    """`length` is that of the result along the last of `axes`."""
    *others, last = axes
    z = transform(z, others, inverse=True)
    z = z.each(lambda part: b.slice_axis(part, last, 0, min(part.shape[last], length // 2 + 1)))
    terms = np.arange(z.real.shape[last])
    # Each term stands for its mirror image too, except the constant one and the one at half the length.
    counts = np.where((terms == 0) | (2 * terms == length), 1, 2)
    return _along(z, last, length, length, 1, counts * scale).real


def _rotations(steps: Array, length: int, sign: int, weights: Array, dtype: DType) -> Complex:
    """At a quarter turn one of the parts is zero, and not 1e-16."""
    turns = steps % length / length
    waves = (np.where(turns % 0.5 == zero, 0, wave(sign * 2 * np.pi * turns)) for wave, zero in _WAVES)
    return Complex(*(b.constant((wave * weights).astype(dtype.numpy)) for wave in waves))


def _along(z: Complex | Node, axis: int, length: int, terms: int, sign: int, weights: Array) -> Complex:
    """The first `terms` of a transform of `length` points, each times its weight. Missing points are zero."""
    z = widened(z) if isinstance(z, Node) else z.each(widened)
    real = z if isinstance(z, Node) else z.real
    rows = max((n for n in range(1, math.isqrt(length) + 1) if length % n == 0), default=1)
    if length > _LONGEST_UNSPLIT and rows > 1:
        return _in_two_steps(z, axis, rows, length // rows, sign, weights).each(
            lambda x: b.slice_axis(x, axis, 0, terms)
        )
    if length > LONGEST_PRIME:
        problem = f"a Fourier transform's length has the prime factor {length}, and the limit is {LONGEST_PRIME}."
        raise UnsupportedError("limit-exceeded", f"{problem} Pad it to a length with smaller factors.")
    steps = np.outer(np.arange(real.shape[axis]), np.arange(terms))
    matrix = _rotations(steps, max(length, 1), sign, weights.reshape(-1, 1), real.dtype)

    def product(x: Node, by: Node) -> Node:
        return b.move_axis(b.dot_general(x, by, ([axis], [0])), x.rank - 1, axis)

    return matrix.each(lambda part: product(real, part)) if isinstance(z, Node) else bilinear(product, z, matrix)


def _in_two_steps(z: Complex | Node, axis: int, rows: int, columns: int, sign: int, weights: Array) -> Complex:
    """Lays the points out as a matrix, and transforms its columns and then, after a rotation, its rows."""
    length, one = rows * columns, np.array(1)

    def as_matrix(x: Node) -> Node:
        if weights.ndim:
            x = b.multiply(x, b.broadcast(b.constant(weights.astype(x.dtype.numpy)), x.shape, [axis]))
        return b.reshape(pad_axis(x, axis, length, 0), with_extent(x.shape, axis, rows, columns))

    def as_sequence(x: Node) -> Node:
        return b.reshape(b.move_axis(x, axis + 1, axis), (*x.shape[:axis], length, *x.shape[axis + 2 :]))

    half_done = _along(as_matrix(z) if isinstance(z, Node) else z.each(as_matrix), axis, rows, rows, sign, one)
    shape, dtype = half_done.real.shape, half_done.real.dtype
    turns = _rotations(np.outer(range(rows), range(columns)), length, sign, one if weights.ndim else weights, dtype)
    turned = multiply(half_done, turns.each(lambda part: b.broadcast(part, shape, [axis, axis + 1])))
    return _along(turned, axis + 1, columns, columns, sign, one).each(as_sequence)
