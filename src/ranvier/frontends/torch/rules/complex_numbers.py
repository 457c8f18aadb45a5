"""Complex tensors as pairs of real ones: enough for rotary embeddings, spectrograms and Fourier layers."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.utils import _pytree as pytree

from ranvier.base.dtypes import DType
from ranvier.frontends.torch.registry import RULES, Call, Complex, as_node, aten, complex_rule, prims, wide
from ranvier.frontends.torch.rules import contractions, creation, indexing, reductions, views  # noqa: F401
from ranvier.graph import build
from ranvier.graph.ir import Node
from ranvier.graph.library import complex_numbers, fourier
from ranvier.graph.library.complex_numbers import from_pairs as from_pairs
from ranvier.graph.library.complex_numbers import to_pairs as to_pairs
from ranvier.graph.ops import Fn

Operand = Complex | Node | complex

_EACH_PART = (
    *views.RESHAPES,
    *creation.ZEROS,
    *(aten.expand, aten.permute, aten.transpose.int, aten.t, aten.flip, aten.slice.Tensor, aten.select.int),
    *(aten.split.Tensor, aten.split_with_sizes, aten.unbind.int, aten.repeat, aten.unfold, aten.diagonal.default),
    *(aten.index_select, aten.gather.default, aten.index.Tensor, aten.embedding, aten.sum, aten.mean, aten.cumsum),
    *(aten.cat, aten.roll, aten.slice_scatter, aten.select_scatter, aten.copy.default, aten.constant_pad_nd),
    *(prims.broadcast_in_dim, prims.transpose, prims.cat, prims.sum),
)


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


def _as_complex(z: Operand, dtype: DType) -> Complex:
    return Complex(*_parts(z, dtype))


def function(formula: Callable[..., Complex | Node], call: Call, *operands: Operand) -> Complex | Node:
    widest = [call.dtype, *(z.real.dtype for z in operands if isinstance(z, Complex))]
    return formula(*(_as_complex(z, wide(max(widest, key=lambda dtype: dtype.bits))) for z in operands))


for _formula, *_targets in (
    (complex_numbers.conjugate, aten._conj, aten.conj_physical, aten._conj_physical, prims.conj, prims.conj_physical),
    (complex_numbers.magnitude, aten.abs),
    (complex_numbers.angle, aten.angle),
    (complex_numbers.sign, aten.sgn),
    (complex_numbers.exp, aten.exp),
    (complex_numbers.log, aten.log),
    (complex_numbers.sqrt, aten.sqrt),
    (complex_numbers.sin, aten.sin),
    (complex_numbers.cos, aten.cos),
    (complex_numbers.power, aten.pow),
):
    complex_rule(*_targets)(partial(function, _formula))


@complex_rule(aten.polar)
def polar(call: Call, magnitude: Node, angle: Node) -> Complex:
    return complex_numbers.polar(magnitude, angle)


@complex_rule(aten.mul)
def multiply(call: Call, left: Operand, right: Operand) -> Complex:
    dtype = wide(call.dtype)
    for z, factor in (left, right), (right, left):
        if isinstance(factor, Node | int | float):
            return Complex(*(build.multiply(part, as_node(factor, dtype)) for part in _parts(z, dtype)))
    return complex_numbers.multiply(_as_complex(left, dtype), _as_complex(right, dtype))


@complex_rule(aten.neg)
def negate(call: Call, z: Complex) -> Complex:
    return multiply(call, z, -1)


@complex_rule(aten.div.Tensor, aten.div.Scalar)
def divide(call: Call, left: Operand, right: Operand) -> Complex:
    dtype = wide(call.dtype)
    if isinstance(right, Node | int | float):
        return Complex(*(build.divide(part, as_node(right, dtype)) for part in _parts(left, dtype)))
    return complex_numbers.divide(_as_complex(left, dtype), _as_complex(right, dtype))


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
    return complex_numbers.bilinear(partial(contractions.matmul, call), left, right)


def _scale(lengths: Sequence[int], normalization: int) -> float:
    points = math.prod(lengths)
    return (1, 1 / math.sqrt(points), 1 / points)[normalization]


@complex_rule(aten._fft_c2c)
def complex_transform(call: Call, z: Complex, axes: Sequence[int], normalization: int, forward: bool) -> Complex:
    scale = _scale([call.shape[axis] for axis in axes], normalization)
    return fourier.transform(z, axes, inverse=not forward, scale=scale)


@complex_rule(aten._fft_r2c)
def real_transform(call: Call, x: Node, axes: Sequence[int], normalization: int, onesided: bool) -> Complex:
    scale = _scale([x.shape[axis] for axis in axes], normalization)
    return fourier.real_transform(x, axes, call.shape[axes[-1]], scale)


@complex_rule(aten._fft_c2r)
def inverse_real_transform(call: Call, z: Complex, axes: Sequence[int], normalization: int, length: int) -> Node:
    return fourier.inverse_real_transform(z, axes, length, _scale([call.shape[axis] for axis in axes], normalization))
