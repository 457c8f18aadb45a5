"""Complex tensors as pairs of real ones: enough for rotary embeddings, spectrograms and Fourier layers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch.utils import _pytree as pytree

from ranvier.base.dtypes import DType
from ranvier.errors import UnsupportedError
from ranvier.frontends.torch.registry import RULES, Call, Complex, as_node, aten, complex_rule, prims, wide
from ranvier.frontends.torch.rules import contractions, creation, indexing, reductions, views  # noqa: F401
from ranvier.graph import build
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn

Operand = Complex | Node | complex

_LONGEST_TRANSFORM = 8192
"""A transform is a matmul by a square matrix of this side."""

_EACH_PART = (
    *views.RESHAPES,
    *creation.ZEROS,
    *(aten.expand, aten.permute, aten.transpose.int, aten.t, aten.flip, aten.slice.Tensor, aten.select.int),
    *(aten.split.Tensor, aten.split_with_sizes, aten.unbind.int, aten.repeat, aten.unfold, aten.diagonal.default),
    *(aten.index_select, aten.gather.default, aten.index.Tensor, aten.embedding, aten.sum, aten.mean, aten.cumsum),
    *(aten.cat, aten.roll, aten.slice_scatter, aten.select_scatter, aten.copy.default, aten.constant_pad_nd),
    *(prims.broadcast_in_dim, prims.transpose, prims.cat, prims.sum),
)


def from_pairs(x: Node) -> Complex:
    real, imag = (build.reshape(build.slice_axis(x, x.rank - 1, at, at + 1), x.shape[:-1]) for at in (0, 1))
    return Complex(real, imag)


def to_pairs(z: Complex) -> Node:
    return build.concatenate([build.reshape(part, (*part.shape, 1)) for part in (z.real, z.imag)], z.real.rank)


def _parts(z: Operand, dtype: DType) -> tuple[Node, Node]:
    if isinstance(z, Node):
        return build.convert(z, dtype), build.full(z.shape, 0, dtype)
    return as_node(z.real, dtype), as_node(z.imag, dtype)


@complex_rule(*_EACH_PART)
def on_each_part(call: Call, *arguments: Any, **keywords: Any) -> Any:
    """For ops that move or add elements. Real tensors other than indices are promoted."""
    if call.dtype is DType.PRED or (call.node.target is aten.constant_pad_nd.default and arguments[-1] != 0):
        return NotImplemented
    first = arguments[0]
    if isinstance(first, Node) and not first.dtype.is_float:
        arguments = (build.convert(first, call.dtype), *arguments[1:])

    def apply(part: int) -> Any:
        def pick(x: Any) -> Any:
            is_data = isinstance(x, Complex) or (isinstance(x, Node) and x.dtype.is_float)
            return _parts(x, call.dtype)[part] if is_data else x

        return RULES[call.node.target](call, *pytree.tree_map(pick, arguments), **keywords)

    if not call.example.is_complex():
        return apply(0)
    return pytree.tree_map(Complex, apply(0), apply(1))


@complex_rule(aten.view_as_complex)
def view_as_complex(call: Call, x: Node) -> Complex:
    return from_pairs(x)


@complex_rule(aten.view_as_real)
def view_as_real(call: Call, z: Complex) -> Node:
    return to_pairs(z)


@complex_rule(aten.complex)
def join(call: Call, real: Node, imag: Node) -> Complex:
    return Complex(build.broadcast_to(real, call.shape), build.broadcast_to(imag, call.shape))


@complex_rule(aten.polar)
def polar(call: Call, magnitude: Node, angle: Node) -> Complex:
    return Complex(*(build.multiply(magnitude, build.apply(fn, angle)) for fn in (Fn.COS, Fn.SIN)))


@complex_rule(aten.exp)
def exponential(call: Call, z: Complex) -> Complex:
    return polar(call, build.apply(Fn.EXP, z.real), z.imag)


@complex_rule(aten._conj, aten.conj_physical, aten._conj_physical, prims.conj, prims.conj_physical)
def conjugate(call: Call, z: Complex) -> Complex:
    return replace(z, imag=build.apply(Fn.NEGATE, z.imag))


def _squared_magnitude(real: Node, imag: Node) -> Node:
    return build.add(build.multiply(real, real), build.multiply(imag, imag))


@complex_rule(aten.abs)
def magnitude(call: Call, z: Complex) -> Node:
    return build.apply(Fn.SQRT, _squared_magnitude(z.real, z.imag))


@complex_rule(aten.angle)
def angle(call: Call, z: Complex) -> Node:
    return build.apply(Fn.ATAN2, z.imag, z.real)


def _bilinear(product: Any, left: tuple[Node, Node], right: tuple[Node, Node]) -> Complex:
    (a, b), (c, d) = left, right
    return Complex(build.subtract(product(a, c), product(b, d)), build.add(product(a, d), product(b, c)))


@complex_rule(aten.mul)
def multiply(call: Call, left: Operand, right: Operand) -> Complex:
    dtype = wide(call.dtype)
    for z, factor in (left, right), (right, left):
        if isinstance(factor, Node | int | float):
            return Complex(*(build.multiply(part, as_node(factor, dtype)) for part in _parts(z, dtype)))
    return _bilinear(build.multiply, _parts(left, dtype), _parts(right, dtype))


@complex_rule(aten.neg)
def negate(call: Call, z: Complex) -> Complex:
    return multiply(call, z, -1)


@complex_rule(aten.div.Tensor, aten.div.Scalar)
def divide(call: Call, left: Operand, right: Operand) -> Complex:
    real, imag = _parts(right, wide(call.dtype))
    norm = _squared_magnitude(real, imag)
    return multiply(call, left, Complex(build.divide(real, norm), build.divide(build.apply(Fn.NEGATE, imag), norm)))


def combine(fn: Fn, call: Call, left: Operand, right: Operand, alpha: complex = 1) -> Complex:
    dtype = wide(call.dtype)
    right = right if alpha == 1 else multiply(call, right, alpha)
    return Complex(*(build.apply(fn, *pair) for pair in zip(_parts(left, dtype), _parts(right, dtype), strict=True)))


complex_rule(aten.add)(partial(combine, Fn.ADD))
complex_rule(aten.sub)(partial(combine, Fn.SUBTRACT))


@complex_rule(aten.where.self)
def where(call: Call, condition: Node, on_true: Operand, on_false: Operand) -> Complex:
    pairs = zip(_parts(on_true, call.dtype), _parts(on_false, call.dtype), strict=True)
    return Complex(*(build.select(condition, *pair) for pair in pairs))


@complex_rule(aten.matmul, aten.mm, aten.bmm, aten.mv, aten.dot)
def matmul(call: Call, left: Complex, right: Complex) -> Complex:
    return _bilinear(partial(contractions.matmul, call), _parts(left, call.dtype), _parts(right, call.dtype))


def _transform(
    z: Complex | Node, axis: int, length: int, outputs: int, sign: int, weights: Any, dtype: DType
) -> Complex:
    """The first `outputs` terms of a discrete Fourier transform of `length` points, each input times its weight."""
    if length > _LONGEST_TRANSFORM:
        raise UnsupportedError(
            "unsupported-op",
            f"it transforms {length} points, and the limit is {_LONGEST_TRANSFORM}. Use shorter frames.",
        )
    real, imag = _parts(z, dtype)
    turns = np.outer(np.arange(real.shape[axis]), np.arange(outputs)) % length / length
    cosines, sines = (
        build.constant((wave(sign * 2 * np.pi * turns) * np.reshape(weights, (-1, 1))).astype(dtype.numpy))
        for wave in (np.cos, np.sin)
    )

    def product(x: Node, matrix: Node) -> Node:
        return build.move_axis(build.dot_general(x, matrix, ([axis], [0])), x.rank - 1, axis)

    if isinstance(z, Node):
        return Complex(product(real, cosines), product(real, sines))
    return _bilinear(product, (real, imag), (cosines, sines))


def _scale(length: int, normalization: int) -> float:
    return (1, 1 / math.sqrt(length), 1 / length)[normalization]


@complex_rule(aten._fft_c2c)
def complex_transform(call: Call, z: Complex, axes: Sequence[int], normalization: int, forward: bool) -> Complex:
    for axis in axes:
        length = z.real.shape[axis]
        z = _transform(z, axis, length, length, -1 if forward else 1, _scale(length, normalization), wide(call.dtype))
    return z


@complex_rule(aten._fft_r2c)
def real_transform(call: Call, x: Node, axes: Sequence[int], normalization: int, onesided: bool) -> Complex:
    *others, last = axes
    length = x.shape[last]
    z = _transform(x, last, length, call.shape[last], -1, _scale(length, normalization), wide(call.dtype))
    return complex_transform(call, z, others, normalization, forward=True)


@complex_rule(aten._fft_c2r)
def inverse_real_transform(call: Call, z: Complex, axes: Sequence[int], normalization: int, length: int) -> Node:
    *others, last = axes
    z = complex_transform(call, z, others, normalization, forward=False)
    terms = np.arange(z.real.shape[last])
    # Each term stands for its mirror image too, except the constant one and the one at half the length.
    counts = np.where((terms == 0) | (2 * terms == length), 1, 2) * (2 * terms <= length)
    return _transform(z, last, length, length, 1, counts * _scale(length, normalization), wide(call.dtype)).real
