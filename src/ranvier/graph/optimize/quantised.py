"""Keeps quantised weights narrow until they are on the chip: a product takes their codes, and its sums the scales."""

import math
from functools import reduce

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.ir import Node, beneath_views
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.codes import (
    Operand,
    Quantised,
    as_quantised,
    fitted,
    gathered_operand,
    is_float8,
    on_distinct,
    run_length,
    stored_operand,
)
from ranvier.graph.optimize.placement import Placement, as_view, placement
from ranvier.graph.optimize.rewriter import Facts, remade, rule
from ranvier.target import PARTITIONS

F32 = DType.F32

_GROUP_PER_ROW = 4
"""Scaling each group's sums beats scaling the weights while a group has this many terms for each row."""


def may_be_codes(node: Node) -> bool:
    """A quick test, which spares most graphs these rules. Wider integers may hold packed codes."""
    is_packed = isinstance(node.op, ops.Weight) and node.dtype is DType.S32 and node.rank > 1
    return is_packed or (node.dtype.bytes == 1 and node.dtype is not DType.PRED)


@rule(ops.Gather)
def gather_the_codes(node: Node, facts: Facts) -> Node | None:
    """Only the rows that are wanted are dequantised, as for an embedding or a routed expert."""
    (table, index), length = node.args, node.shape[1]
    if table not in facts.static or index in facts.static or node.op != ops.Gather(length):
        return None
    weights = as_quantised(table, facts) if table.dtype.bytes > 1 else None
    if weights is None:
        return None

    def rows_of(part: Node) -> Node:
        pattern = placement(part)
        axes = pattern.by_axis((table.size // length, length))
        if axes is None or all(stride for stride, _ in axes[1]):
            return build.gather(part, index, length, length)
        rows, columns = axes
        distinct = [(stride, count) for stride, count in columns if stride]
        counts = [count for _, count in distinct]
        compact = as_view(Placement(pattern.base, pattern.offset, (*rows, *distinct)), [table.size // length, *counts])
        chosen = build.gather(compact, index, math.prod(counts), math.prod(counts))
        kept = [0, *(1 + place for place, (stride, _) in enumerate(columns) if stride)]
        spread = build.broadcast(
            build.reshape(chosen, [index.size, *counts]), [index.size, *(count for _, count in columns)], kept
        )
        return build.reshape(spread, node.shape)

    return weights.map(rows_of).value(node.dtype)


@rule(ops.Dot)
def multiply_by_the_codes(node: Node, facts: Facts) -> Node | None:
    left, right = node.args
    if node in facts.static or not node.dtype.is_float or node.dtype is DType.F64:
        return None
    is_turned = left in facts.static
    x, other = (right, left) if is_turned else (left, right)
    inputs, weights = as_quantised(x, facts), as_quantised(other, facts)
    if weights is None:
        return None
    is_plain_int8 = weights.codes.dtype is DType.S8 and isinstance(beneath_views(weights.codes).op, ops.Weight)
    if not (weights.scales or is_plain_int8 or weights.codes.dtype is DType.F8E4M3FN):
        return None
    if not is_turned:
        return _product(node, x, inputs, weights, facts)
    product = _product(node, _turned(x), inputs and inputs.map(_turned), weights.map(_turned), facts)
    return product and _turned(product)


def _turned(x: Node) -> Node:
    return build.transpose(x, (0, 2, 1))


def _product(dot: Node, x: Node, inputs: Quantised | None, weights: Quantised, facts: Facts) -> Node | None:
    depth = x.shape[2]
    group = math.gcd(depth, *(run_length(part, 1) for part in (weights.zeros, weights.scales) if part))
    scales_the_sums = group == depth or group >= _GROUP_PER_ROW * x.shape[1]
    source, exact = beneath_views(weights.codes), x.dtype is F32 or weights.zeros is not None
    if _is_static(source, facts):
        operand = stored_operand(weights.codes, exact=exact)
    elif isinstance(source.op, ops.Gather) and source.args[0] in facts.static:
        operand = gathered_operand(weights.codes, exact=exact)
    elif group == depth:
        operand = Operand(weights.codes)
    else:
        return None
    if operand.data is weights.codes and not (weights.scales and scales_the_sums):
        return None

    after = [operand.factor] if operand.factor else []
    is_plain_float8 = operand.data.dtype in (DType.F8E4M3, DType.F8E5M2) and operand.unit == 1 and not exact
    if is_plain_float8 and group == depth and (narrow := _narrow_inputs(inputs)):
        x, after = narrow[0], after + narrow[1]
    if is_float8(x):
        x = build.convert(x, DType.BF16)  # That is exact, so the chip has no need to do it.
    weights = _in_units(weights, operand)
    if group == depth and weights.scales and operand.factor:
        merged = build.multiply(build.convert(build.slice_axis(weights.scales, 1, 0, 1), F32), after.pop(0))
        weights = weights._replace(scales=build.broadcast_to(merged, weights.codes.shape))
    result = _scaled_sums(dot, x, weights, group) if scales_the_sums else _dot(dot, x, weights.value(x.dtype))
    return build.convert(reduce(build.multiply, after, result), dot.dtype)


def _is_static(codes: Node, facts: Facts) -> bool:
    """The reader may have narrowed them itself."""
    return codes in facts.static or (isinstance(codes.op, ops.Convert) and codes.args[0] in facts.static)


def _narrow_inputs(inputs: Quantised | None) -> tuple[Node, list[Node]] | None:
    """Many rows that are in 8 bits too, and what to multiply their sums by. Some chips take those twice as fast."""
    if inputs is None or not is_float8(inputs.codes) or inputs.zeros or inputs.codes.shape[1] < PARTITIONS:
        return None
    if inputs.scales and run_length(inputs.scales, 2) < inputs.codes.shape[2]:
        return None
    data, factor = fitted(inputs.codes, [2]) if inputs.codes.dtype is DType.F8E4M3FN else (inputs.codes, None)
    scales = inputs.scales and build.convert(build.slice_axis(inputs.scales, 2, 0, 1), F32)
    return data, [each for each in (factor, scales) if each]


def _dot(like: Node, x: Node, codes: Node) -> Node:
    product = build.dot(x, build.convert(codes, x.dtype), F32)
    return remade(product, product.args, like.op)


def _in_units(weights: Quantised, operand: Operand) -> Quantised:
    """With the zeros and scales that go with the operand's data."""
    _, zeros, scales = weights
    if operand.unit != 1:
        assert scales is not None
        zeros = zeros or (build.full(scales.shape, 0, F32) if operand.offset else None)
        zeros = zeros and on_distinct(
            zeros, lambda each: build.multiply(build.subtract(build.convert(each, F32), operand.offset), operand.unit)
        )
        wide = scales.dtype if scales.dtype is DType.BF16 else F32
        scales = on_distinct(scales, lambda each: build.divide(build.convert(each, wide), operand.unit))
    return Quantised(operand.data, zeros, scales)


def _scaled_sums(dot: Node, x: Node, weights: Quantised, group: int) -> Node:
    """Sums each group of codes apart, in float32, and then scales and adds up those sums."""
    (batch, _, depth), (codes, zeros, scales) = x.shape, weights

    def for_each_group(part: Node) -> Node:
        spread = build.reshape(part, (batch, depth // group, group, codes.shape[2]))
        return build.convert(build.slice_axis(spread, 2, 0, 1), F32)

    sums = _group_sums(dot, x, codes, group)
    if zeros:
        totals = _group_sums(dot, x, build.full((batch, depth, 1), 1, x.dtype), group)
        sums = build.subtract(sums, build.multiply(totals, for_each_group(zeros)))
    return build.reduce(Fn.ADD, build.multiply(sums, for_each_group(scales)) if scales else sums, [1])


def _group_sums(dot: Node, x: Node, codes: Node, group: int) -> Node:
    """As [batch, groups, rows, features]. Short groups share a matmul, in which each has rows of its own."""
    (batch, rows, depth), features = x.shape, codes.shape[2]
    together = math.gcd(depth // group, max(1, PARTITIONS // group))
    tiles = depth // (together * group)
    left = build.transpose(build.reshape(x, (batch, rows, tiles, 1, together, group)), (0, 2, 3, 1, 4, 5))
    if together > 1:
        shape = (batch, tiles, together, rows, together, group)
        left = build.select(build.equal(build.iota(shape, 2), build.iota(shape, 4)), left, 0)
    left = build.reshape(left, (batch * tiles, together * rows, together * group))
    sums = _dot(dot, left, build.reshape(codes, (batch * tiles, together * group, features)))
    return build.reshape(sums, (batch, depth // group, rows, features))
