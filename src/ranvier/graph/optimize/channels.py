"""Rules that merge scales and shifts by channel: an inference batch norm into its layer, a group norm's into one."""

import math

from ranvier.base.affine import coalesce
from ranvier.graph import build, ops
from ranvier.graph.ir import Node, Shape
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.algebra import is_moderate
from ranvier.graph.optimize.placement import as_plain_view, placement
from ranvier.graph.optimize.rewriter import Facts, fn_of, remade, rule

_LONGEST_PATH = 8
_MOST_SHIFTS = 2
"""A bias and a mean."""
_FEW = 64
"""A vector is cheap to compute on if it is repeated this many times."""
_AFFINE = (Fn.ADD, Fn.SUBTRACT, Fn.MULTIPLY)


def _split(node: Node, facts: Facts) -> tuple[Node, Node] | None:
    """(x, vector), if `node` adds, subtracts or multiplies by a vector that is known at compile time."""
    fn = fn_of(node)
    if fn not in _AFFINE or node in facts.static:
        return None
    x, known = node.args[::-1] if node.args[0] in facts.static and fn is not Fn.SUBTRACT else node.args
    is_vector = isinstance(known.op, ops.Broadcast) and len(known.op.axes) <= 1
    return (x, known) if is_vector and known in facts.static else None


def _follows_a_layer(node: Node, facts: Facts) -> bool:
    for _ in range(_LONGEST_PATH):
        if isinstance(node.op, (ops.Conv, ops.Dot)):
            return node.args[1] in facts.static
        if isinstance(node.op, (ops.View, ops.Convert)):
            node = node.args[0]
        elif parts := _split(node, facts):
            node = parts[0]
    return False


def _may_reassociate(node: Node, facts: Facts) -> bool:
    return node.dtype.is_float and node.dtype.bits >= 32 and node not in facts.exact


def _along_one_axis(first: Node, second: Node) -> bool:
    """Whether both vectors vary by the same channel. One number for all channels does not count."""
    return first.op == second.op and first.args[0].size > 1


@rule(*_AFFINE)
def merge_scales_and_shifts(node: Node, facts: Facts) -> Node | None:
    """A layer's bias and the normalisation after it become `x * scale + shift`.

    Only a scale by channel lets two shifts meet. Without one, as in `(x + c) - c`, their rounding may be the point.
    """
    outer = _split(node, facts) if _may_reassociate(node, facts) else None
    if outer is None or not _follows_a_layer(outer[0], facts):
        return None
    (middle, last), fn = outer, fn_of(node)
    inner = _split(middle, facts) if facts.private(middle) and fn_of(middle) is Fn.MULTIPLY else None
    if inner is None or not _along_one_axis(inner[1], last):
        return None
    (x, scale), shift = inner, build.apply(Fn.NEGATE, last) if fn is Fn.SUBTRACT else last
    if fn is Fn.MULTIPLY:
        return build.multiply(x, build.multiply(scale, last))
    for _ in range(_MOST_SHIFTS):
        parts = _split(x, facts) if fn_of(x) in (Fn.ADD, Fn.SUBTRACT) and facts.private(x) else None
        if parts is None or x in facts.exact or not _along_one_axis(scale, parts[1]):
            break
        x, shift = parts[0], Node(x.op, (shift, build.multiply(parts[1], scale)), node.shape, node.dtype)
    return None if x is inner[0] else build.add(build.multiply(x, scale), shift)


@rule(Fn.MULTIPLY)
def scale_the_weights(node: Node, facts: Facts) -> Node | None:
    """Narrow weights are left alone: scaling would round them a second time."""
    parts = _split(node, facts) if _may_reassociate(node, facts) else None
    if parts is None:
        return None
    x, scale = parts
    layer = x.args[0] if isinstance(x.op, ops.Reshape) else x
    if not isinstance(layer.op, ops.Conv | ops.Dot) or not facts.private(x, layer):
        return None
    image, weights = layer.args
    if weights not in facts.static or weights.dtype is not node.dtype:
        return None
    output_axis, weight_axis = (1, 0) if isinstance(layer.op, ops.Conv) else (2, 2)
    vector = scale.args[0]
    if (number := build.splat_value(vector)) is not None and not is_moderate(number):
        return None
    if vector.size > 1:
        if vector.size != layer.shape[output_axis]:
            return None
        along_features = coalesce((int(axis == output_axis), extent) for axis, extent in enumerate(layer.shape))
        probe = Node(scale.op, (build.parameter(0, vector.shape, vector.dtype),), scale.shape, scale.dtype)
        if list(placement(probe).dims) != along_features:
            return None
    factors = build.broadcast(vector, weights.shape, [weight_axis] * vector.rank)
    return build.reshape(remade(layer, (image, build.multiply(weights, factors))), node.shape)


def _by_channel(spread: Node, shape: Shape) -> Node | None:
    """The broadcast `spread`, reshaped, as a broadcast again."""
    if not isinstance(spread.op, ops.Broadcast):
        return None
    view = as_plain_view(placement(spread), shape)
    return view if view and isinstance(view.op, ops.Broadcast) else None


@rule(Fn.MULTIPLY)
def merge_group_and_channel_scales(node: Node, facts: Facts) -> Node | None:
    """A group norm scales by group and then, in another shape, by channel. One scale by channel does for both.

    The mean is subtracted again in that shape, so that the centred tensor need not be stored for the variance's sake.
    """
    reshaped, second = node.args
    if not isinstance(reshaped.op, ops.Reshape) or not isinstance(second.op, ops.Broadcast):
        return None
    scaled = reshaped.args[0]
    if fn_of(scaled) is not Fn.MULTIPLY or not facts.private(reshaped, scaled) or not _may_reassociate(node, facts):
        return None
    x, first = scaled.args[0], _by_channel(scaled.args[1], node.shape)
    if first is None or not isinstance(first.op, ops.Broadcast):
        return None
    if math.prod(node.shape[axis] for axis in {*first.op.axes, *second.op.axes}) * _FEW > node.size:
        return None
    mean = _by_channel(x.args[1], node.shape) if fn_of(x) is Fn.SUBTRACT else None
    centred = build.subtract(build.reshape(x.args[0], node.shape), mean) if mean else build.reshape(x, node.shape)
    return build.multiply(centred, build.multiply(first, second))
