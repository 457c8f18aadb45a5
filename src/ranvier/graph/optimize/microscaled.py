"""Gives the chip's MX instruction a product of 8-bit floats that share a power of two in each run of 32."""

import math
from functools import reduce

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.ir import Node, beneath_views
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.codes import Quantised, as_quantised, prepared, run_length
from ranvier.graph.optimize.rewriter import Facts, fn_of, remade, rule
from ranvier.target import MX_GROUP_PARTITIONS, MX_PACKING, MX_SCALES_PER_QUADRANT, PARTITIONS, QUADRANT

GROUP = MX_GROUP_PARTITIONS * MX_PACKING
DEPTH_MAX = 1 << 15
"""The whole sum's operands must fit in SBUF."""

_FORMATS = (DType.F8E4M3FN, DType.F8E5M2)
_FULL_RANGE = (DType.BF16, DType.F32)
_BIAS, _NAN = 127, 255
_DEEPEST = 16


@rule(ops.Dot)
def multiply_as_mx(node: Node, facts: Facts) -> Node | None:
    """For many rows only, since with few the time goes in loading the weights.

    The chip adds such products in pairs with 11 bits, so float32 operands are left alone.
    """
    (batch, rows, depth), op = node.args[0].shape, node.op
    if batch > 1 or rows < PARTITIONS or rows % 2 or node.shape[2] < 2 or node in facts.static:
        return None
    if depth % (QUADRANT * MX_PACKING) or not QUADRANT * MX_PACKING < depth <= DEPTH_MAX:
        return None
    if node.args[0].dtype is not DType.BF16 or node.dtype not in _FULL_RANGE or op != ops.Dot():
        return None
    left, right = (as_quantised(x, facts) for x in node.args)
    if left is None or right is None:
        return None
    sides = _packed(left.map(lambda part: build.transpose(part, (0, 2, 1)))), _packed(right)
    if sides[0] is None or sides[1] is None:
        return None
    operands = [
        prepared(part) if x in facts.static else part
        for parts in zip(sides[0], sides[1], strict=True)
        for part, x in zip(parts, node.args, strict=True)
    ]
    product = Node(ops.ScaledDot(left.codes.dtype, right.codes.dtype), operands, node.shape[1:], node.dtype)
    return build.reshape(product, node.shape)


def _packed(operand: Quantised) -> tuple[Node, Node] | None:
    """The words and the scales of [1, depth, columns]."""
    codes, zeros, scales = operand
    if codes.dtype not in _FORMATS or zeros or scales is None or run_length(scales, 1) % GROUP:
        return None
    exponents = _exponent(scales)
    if exponents is None:
        return None
    _, depth, columns = codes.shape
    distinct = build.slice_axis(build.reshape(exponents, (depth, columns)), 0, 0, depth, GROUP)
    biased = build.convert(build.clamp(build.add(distinct, _BIAS), 0, _NAN), DType.U8)
    padded = build.pad(biased, _BIAS, [0, 0], [QUADRANT - MX_SCALES_PER_QUADRANT, 0])

    # Words are put together along the summed axis, since that is how codes lie, and only then transposed.
    bits = build.reshape(
        build.transpose(build.bitcast(codes, DType.U8), (0, 2, 1)), (columns, depth // MX_PACKING, MX_PACKING)
    )
    parts = (build.convert(build.slice_axis(bits, 2, place, place + 1), DType.U32) for place in range(MX_PACKING))
    words = reduce(build.or_, (build.apply(Fn.SHIFT_LEFT, part, 8 * place) for place, part in enumerate(parts)))
    return build.transpose(build.reshape(words, words.shape[:2]), (1, 0)), padded


def _exponent(x: Node, depth: int = _DEEPEST) -> Node | None:
    """If `x` is by its making a power of two, that power, in float32. NaN counts as one past the largest."""
    if x.dtype is DType.F8E8M0FNU:
        return build.subtract(build.convert(build.bitcast(x, DType.U8), DType.F32), _BIAS)
    if not depth or x.dtype not in _FULL_RANGE:
        return None
    if (value := build.splat_value(x)) is not None:
        if math.isnan(value):
            return build.full(x.shape, _NAN - _BIAS, DType.F32)
        fraction, power = math.frexp(value)
        return build.full(x.shape, power - 1, DType.F32) if fraction == 0.5 else None
    if fn_of(x) is Fn.POWER:
        is_power = build.splat_value(x.args[0]) == 2 and _is_whole(x.args[1])
        return build.convert(x.args[1], DType.F32) if is_power else None
    if fn_of(x) is Fn.SELECT:
        one, other = (_exponent(each, depth - 1) for each in x.args[1:])
        return one and other and build.select(x.args[0], one, other)
    if not isinstance(x.op, ops.View | ops.Convert) or (inner := _exponent(x.args[0], depth - 1)) is None:
        return None
    return remade(x, [inner], dtype=DType.F32) if isinstance(x.op, ops.View) else inner


def _is_whole(x: Node) -> bool:
    x = beneath_views(x)
    if isinstance(x.op, ops.Convert):
        return x.args[0].dtype.is_integer or _is_whole(x.args[0])
    if fn_of(x) in (Fn.ADD, Fn.SUBTRACT):
        offset = build.splat_value(x.args[1])
        return offset is not None and float(offset).is_integer() and _is_whole(x.args[0])
    return False
