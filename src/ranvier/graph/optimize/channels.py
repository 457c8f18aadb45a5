"""Rules that fold what follows a layer, such as an inference batch norm, into its weights and one bias."""

from ranvier.graph import build, ops
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.placement import merged, placement
from ranvier.graph.optimize.rewriter import Facts, fn_of, remade, rule

_LONGEST_PATH = 8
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
        if isinstance(node.op, ops.Conv | ops.Dot):
            return node.args[1] in facts.static
        if isinstance(node.op, ops.View | ops.Convert):
            node = node.args[0]
        elif parts := _split(node, facts):
            node = parts[0]
    return False


def _may_reassociate(node: Node, facts: Facts) -> bool:
    return node.dtype.is_float and node.dtype.bits >= 32 and node not in facts.exact


@rule(*_AFFINE)
def merge_scales_and_shifts(node: Node, facts: Facts) -> Node | None:
    """Any run of them becomes `x * scale + shift`."""
    outer = _split(node, facts) if _may_reassociate(node, facts) else None
    if outer is None or not _follows_a_layer(outer[0], facts):
        return None
    (middle, second), fn = outer, fn_of(node)
    if fn is Fn.SUBTRACT:
        return build.add(middle, build.apply(Fn.NEGATE, second))
    inner = _split(middle, facts) if facts.private(middle) else None
    if inner is None:
        return None
    x, first = inner
    assert fn and isinstance(first.op, ops.Broadcast) and isinstance(second.op, ops.Broadcast)
    if len({*first.op.axes, *second.op.axes}) > 1:
        return None
    if fn_of(middle) is fn:
        return build.apply(fn, x, build.apply(fn, first, second))
    return build.add(build.multiply(x, second), build.multiply(first, second)) if fn_of(middle) is Fn.ADD else None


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
    if vector.size > 1:
        if vector.size != layer.shape[output_axis]:
            return None
        along_features = merged((extent, int(axis == output_axis)) for axis, extent in enumerate(layer.shape))
        probe = Node(scale.op, (build.parameter(0, vector.shape, vector.dtype),), scale.shape, scale.dtype)
        if placement(probe).digits != along_features:
            return None
    factors = build.broadcast(vector, weights.shape, [weight_axis] * vector.rank)
    return build.reshape(remade(layer, (image, build.multiply(weights, factors))), node.shape)
