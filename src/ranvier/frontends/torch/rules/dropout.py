"""Dropout, whose masks are too large to draw from Threefry: that takes the chip hundreds of cycles an element."""

import math
from collections.abc import Sequence

import numpy as np

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.frontends.torch.generator import SALT_BYTES
from ranvier.frontends.torch.registry import Call, aten, rule, widened
from ranvier.graph import build
from ranvier.graph.ir import Node
from ranvier.graph.library.common import element

_LEVELS = 1 << 16
_TERMS = SALT_BYTES // 2
_FEWEST_MULTIPLIED = 1 << 12
_LOPSIDED = 4
"""A square product has sides that add up to twice the root of its size."""


def _random_levels(call: Call, shape: Sequence[int]) -> Node:
    """Integers that are uniform below `_LEVELS`.

    Each is the inner product of a row and a column of random bytes, modulo `_LEVELS`, which is work for the Tensor
    engine. The terms are independent, so any bias or correlation that one of them has falls to its `_TERMS`th power.
    """
    size = math.prod(shape)
    if size < _FEWEST_MULTIPLIED:
        return build.convert(build.and_(call.lowering.random.bits(shape), _LEVELS - 1), DType.S32)
    # A matrix of the mask that is a block of the product can be laid out as its readers want it.
    *_, height, width = 1, *shape
    count = size // (height * width)
    down = min((n for n in range(1, count + 1) if count % n == 0), key=lambda n: n * height + count // n * width)
    rows, columns = down * height, count // down * width
    if rows + columns <= _LOPSIDED * math.isqrt(size):
        blocks = build.reshape(_products(call, rows, columns), [down, height, count // down, width])
        return build.reshape(build.transpose(blocks, [0, 2, 1, 3]), shape)
    columns = 1 << (size.bit_length() // 2)
    levels = _products(call, ceil_div(size, columns), columns)
    return build.reshape(build.slice_axis(build.reshape(levels, [levels.size]), 0, 0, size), shape)


def _products(call: Call, rows: int, columns: int) -> Node:
    """The bytes come from a fixed table. A fresh salt for each term and side makes them new at each draw."""
    table = np.random.default_rng(0).integers(256, size=(_TERMS, rows + columns), dtype=np.int32)
    salts = build.reshape(call.lowering.random.salt(), [2, _TERMS, 1])
    left, right = (
        build.xor(build.constant(part), element(salts, 0, side))
        for side, part in enumerate(np.split(table, [rows], axis=1))
    )
    return build.and_(build.dot_general(left, right, ([0], [0])), _LEVELS - 1)


@rule(aten.native_dropout.default)
def dropout(call: Call, x: Node, p: float, train: bool | None) -> tuple[Node, Node]:
    if train is False or x.size == 0:
        return x, build.full(x.shape, 1, DType.PRED)
    kept = build.greater_equal(_random_levels(call, x.shape), round(p * _LEVELS))
    scaled = build.multiply(widened(x), 1 / (1 - p) if p < 1 else 0)
    return build.multiply(scaled, build.convert(kept, scaled.dtype)), kept
