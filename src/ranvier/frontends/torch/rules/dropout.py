"""Dropout, whose masks are too large to draw from Threefry: that takes the chip hundreds of cycles an element."""

from ranvier.base.dtypes import DType
from ranvier.frontends.torch.registry import Call, aten, rule, widened
from ranvier.graph import build
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn

_LEVELS = 1 << 16
_TERMS = 32
_FEWEST_MULTIPLIED = 1 << 12


def _random_levels(call: Call, size: int) -> Node:
    """`size` integers that are uniform below `_LEVELS`.

    Each is the inner product of a row and a column of random bytes, modulo `_LEVELS`, which is work for the Tensor
    engine. The terms are independent, so any bias or correlation that one of them has falls to its `_TERMS`th power.
    """
    if size < _FEWEST_MULTIPLIED:
        return build.convert(build.and_(call.lowering.random_bits([size]), _LEVELS - 1), DType.S32)
    columns = 1 << (size.bit_length() // 2)
    rows = -(-size // columns)
    words = call.lowering.random_bits([_TERMS, 1, -(-(rows + columns) // 4)])
    shifted = build.apply(Fn.SHIFT_RIGHT_LOGICAL, words, build.multiply(build.iota([4, 1], 0, DType.U32), 8))
    factors = build.reshape(build.convert(build.and_(shifted, 0xFF), DType.S32), [_TERMS, shifted.size // _TERMS])
    left, right = build.slice_axis(factors, 1, 0, rows), build.slice_axis(factors, 1, rows, rows + columns)
    levels = build.and_(build.dot_general(left, right, ([0], [0])), _LEVELS - 1)
    return build.slice_axis(build.reshape(levels, [levels.size]), 0, 0, size)


@rule(aten.native_dropout.default)
def dropout(call: Call, x: Node, p: float, train: bool | None) -> tuple[Node, Node]:
    if train is False or x.size == 0:
        return x, build.full(x.shape, 1, DType.PRED)
    kept = build.reshape(build.greater_equal(_random_levels(call, x.size), round(p * _LEVELS)), x.shape)
    scaled = build.multiply(widened(x), 1 / (1 - p) if p < 1 else 0)
    return build.multiply(scaled, build.convert(kept, scaled.dtype)), kept
