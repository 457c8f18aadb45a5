"""Reads a dequantised tensor as its codes, zeros and scales, and puts codes in a form that the Tensor engine takes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.checks.bounds import Bounds
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.placement import placement
from ranvier.graph.optimize.rewriter import Facts, fn_of, remade
from ranvier.target import PARTITIONS

_DEEPEST = 16
_CHIP_FLOAT8_MAX = 240
_NIBBLE_MAX = 15
_NIBBLE_UNIT = 2.0**-9
"""The sixteen smallest `float8_e4m3` are the multiples of this, so four bits are a float with no conversion."""


class Quantised(NamedTuple):
    """`(codes - zeros) * scales`, all of one shape."""

    codes: Node
    zeros: Node | None = None
    scales: Node | None = None

    def map(self, function: Callable[[Node], Node]) -> "Quantised":
        return Quantised(function(self.codes), *(part and function(part) for part in (self.zeros, self.scales)))

    def value(self, dtype: DType) -> Node:
        """Rounded once, if the scales are wider than `dtype`."""
        working = dtype if self.scales is None or self.scales.dtype is dtype else DType.F32
        result = build.convert(self.codes, working)
        for function, part in (build.subtract, self.zeros), (build.multiply, self.scales):
            if part:
                result = function(result, on_distinct(part, lambda each: build.convert(each, working)))
        return build.convert(result, dtype)


def is_float8(x: Node) -> bool:
    return x.dtype in (DType.F8E4M3, DType.F8E4M3FN, DType.F8E5M2)


def as_quantised(node: Node, facts: Facts, depth: int = _DEEPEST) -> Quantised | None:
    """Looks through views, and through roundings to 16 bits or more, whose loss is only an error."""
    if is_float8(node):
        return Quantised(node)
    if not depth or not node.dtype.is_float or node.dtype is DType.F64 or not node.args:
        return None
    source = node.args[0]
    if isinstance(node.op, ops.Convert):
        return _integers(source, facts) if source.dtype.is_integer else as_quantised(source, facts, depth - 1)
    if isinstance(node.op, ops.View):
        inner = as_quantised(source, facts, depth - 1)
        return inner and inner.map(lambda part: remade(node, [part], dtype=part.dtype))
    if fn_of(node) is Fn.SUBTRACT and (zeros := _repeated(node.args[1])):
        inner = as_quantised(source, facts, depth - 1)
        if inner and not (inner.zeros or inner.scales):
            return inner._replace(zeros=zeros)
    for unscaled, factor in (node.args, node.args[::-1]) if fn_of(node) is Fn.MULTIPLY else ():
        scales = _repeated(factor)
        inner = as_quantised(unscaled, facts, depth - 1) if scales else None
        if inner and not inner.scales:
            return inner._replace(scales=scales)
    return None


def _integers(node: Node, facts: Facts) -> Quantised | None:
    if fn_of(node) is Fn.SUBTRACT and node.dtype.is_signed and node.dtype.bits > 16:
        codes, zeros = _before_widening(node.args[0]), _repeated(node.args[1])
        if codes.dtype.bytes == 1 and zeros:
            return Quantised(codes, zeros)
    node = _before_widening(node)
    if node.dtype.bytes == 1:
        return Quantised(node)
    if node in facts.static:
        low, span = _span(node)
        for dtype, least in (DType.S8, -128), (DType.U8, 0):
            if least <= low and low + span <= least + 255:
                return Quantised(build.convert(node, dtype))
    return None


def _before_widening(x: Node) -> Node:
    widens = isinstance(x.op, ops.Convert) and x.args[0].dtype in (DType.S8, DType.U8) and x.dtype.is_signed
    return x.args[0] if widens and x.dtype.bytes > 1 else x


def _span(x: Node) -> tuple[int, int]:
    """The least that it can be, and how much more."""
    known = Bounds().of(x)
    return int(known.low), int(known.high - known.low)


def _repeated(x: Node) -> Node | None:
    """`x` as views of something smaller, if it is that but for conversions."""
    views: list[Node] = []
    types: list[DType] = []
    base = x
    while isinstance(base.op, ops.View | ops.Convert):
        if isinstance(base.op, ops.View):
            views.append(base)
        else:
            types.append(base.dtype)
        base = base.args[0]
    if base.size >= x.size:
        return None
    for dtype in reversed(types):
        base = build.convert(base, dtype)
    for view in reversed(views):
        base = remade(view, [base], dtype=base.dtype)
    return base


def on_distinct(x: Node, function: Callable[[Node], Node]) -> Node:
    """An element-wise function, applied beneath the views that repeat `x`."""
    if not isinstance(x.op, ops.View):
        return function(x)
    inner = on_distinct(x.args[0], function)
    return remade(x, [inner], dtype=inner.dtype)


def run_length(x: Node, axis: int) -> int:
    """How many elements in a row along `axis` are sure to be one and the same."""
    axes = placement(x).by_axis(x.shape)
    stride, count = axes[axis][-1] if axes and axes[axis] else (1, 1)
    return 1 if stride else count


def prepared(recipe: Node, *, nibbles: bool = False) -> Node:
    return Node(ops.Prepared(recipe, nibbles), (), recipe.shape, recipe.dtype)


class Operand(NamedTuple):
    """Codes as `data * factor`, or as `data / unit + offset`. A factor does not vary along what a product sums."""

    data: Node
    factor: Node | None = None
    unit: float = 1
    offset: int = 0


def fitted(codes: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    """`float8_e4m3fn` as the chip's own type and a factor, which is 2 wherever something along `axes` would not fit.

    Halving rounds the codes below 2^-5, which are then 2^13 times smaller than one that they are summed with.
    """
    wide = build.convert(codes, DType.F32)
    overflows = build.greater(build.apply(Fn.ABS, wide), _CHIP_FLOAT8_MAX)
    halves = build.reduce(Fn.OR, overflows, axes, keep_axes=True)
    one = build.full(halves.shape, 1, DType.F32)
    data = build.convert(build.multiply(wide, build.select(halves, 0.5, one)), DType.F8E4M3)
    return data, build.select(halves, 2, one)


def stored_operand(codes: Node, *, exact: bool) -> Operand:
    """For the [batch, k, n] codes of a weight. They lie in strips, so that every use packs them alike."""
    batch, depth, features = codes.shape
    operand = Operand(codes)
    if codes.dtype.is_integer:
        low, span = _span(codes)
        if span <= _NIBBLE_MAX:
            operand = Operand(build.bitcast(build.subtract(codes, low), DType.F8E4M3), unit=_NIBBLE_UNIT, offset=low)
    elif codes.dtype is DType.F8E4M3FN and not exact:
        data, factor = fitted(codes, [1])
        operand = Operand(data, prepared(factor))
    width = features if features % PARTITIONS else PARTITIONS
    strips = build.transpose(build.reshape(operand.data, (batch, depth, features // width, width)), (0, 2, 1, 3))
    stored = build.transpose(prepared(strips, nibbles=operand.unit != 1), (0, 2, 1, 3))
    return operand._replace(data=build.reshape(stored, codes.shape))


def gathered_operand(codes: Node, *, exact: bool) -> Operand:
    """For views of rows that are gathered from a weight."""
    if codes.dtype is not DType.F8E4M3FN or exact:
        return Operand(codes)
    if isinstance(codes.op, ops.View):
        inner = gathered_operand(codes.args[0], exact=exact)
        return inner._replace(data=remade(codes, [inner.data], dtype=inner.data.dtype))
    table, index = codes.args
    data, factor = fitted(table, range(table.rank))
    return Operand(remade(codes, [prepared(data), index], dtype=data.dtype), prepared(build.reshape(factor, (1, 1, 1))))
