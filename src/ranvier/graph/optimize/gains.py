"""Moves a narrow norm's scale and shift into the weights and biases of the layers that read it.

Such layers are too shallow to hide a pass over the norm's result. In bfloat16 the scaled weights are rounded again, and
that result no longer is.
"""

from collections.abc import Callable, Mapping

from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.graph import build, ops
from ranvier.graph.ir import Graph, Node, beneath_views, located, replaced
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.mixing import Users, users_in
from ranvier.graph.optimize.rewriter import fn_of, remade
from ranvier.graph.optimize.unit_rows import has_unit_rows

WIDTH_MAX = 512
WEIGHTS_MAX = 1 << 21
"""Another entry point may use the weights as they are, and a second copy of more would show."""
_FOLLOWED_MAX = 32


def fold_gains(graph: Graph, is_kept: Callable[[Source], bool]) -> Graph:
    scaled = [node for node in graph.nodes if _applies(node, Fn.MULTIPLY) and _is_normalised(node.args[0])]
    scaled = [node for node in scaled if not is_kept(node.source)]
    if not scaled:
        return graph
    users, skipped, layers = users_in(graph), set[Node](), dict[Node, tuple[Node, Node | None]]()
    for node in scaled:
        user, *others = users[node]
        shifted = user if user and not others and user.args[0] is node and _applies(user, Fn.ADD) else None
        if readers := _layers(shifted or node, users):
            skipped.update(filter(None, (node, shifted)))
            layers |= dict.fromkeys(readers, (_vector(node), shifted and _vector(shifted)))
    biased = {each: layer for layer, (_, shift) in layers.items() if shift and (each := _biased(layer, users))}

    def change(old: Node, new: Mapping[Node, Node]) -> Node | None:
        with located(old.source):
            if old in skipped:
                return new[old.args[0]]
            if old in biased:
                return _shifted(new[old.args[0]], biased[old], layers[biased[old]][1], _vector(old))
            if old in layers:
                return _scaled(old, new[old.args[0]], *layers[old], has_bias=old in biased.values())
        return None

    return Graph(graph.parameters, tuple(replaced(graph.outputs, change))) if layers else graph


def _is_weight(node: Node) -> bool:
    node = beneath_views(node)
    return isinstance(beneath_views(node.args[0] if isinstance(node.op, ops.Convert) else node).op, ops.Weight)


def _applies(node: Node, fn: Fn) -> bool:
    """Whether it applies a weight along its last axis."""
    if fn_of(node) is not fn or node.dtype not in (DType.BF16, DType.F32) or not node.rank:
        return False
    other = node.args[1]
    is_one_row = node.size == node.shape[-1] and not isinstance(other.op, ops.Broadcast)
    return (is_one_row or other.op == ops.Broadcast((node.rank - 1,))) and _is_weight(other)


def _vector(node: Node) -> Node:
    """The weight that it applies."""
    other = node.args[1]
    return other.args[0] if isinstance(other.op, ops.Broadcast) else build.reshape(other, [other.size])


def _is_normalised(node: Node) -> bool:
    """A shift might cancel a large offset of other rows, which would magnify the weights' rounding."""
    node = node.args[0] if isinstance(node.op, ops.Convert) else node
    return node.shape[-1] <= WIDTH_MAX and has_unit_rows(node)


def _layers(result: Node, users: Users) -> list[Node]:
    """The products that read it, if nothing else does, and its rows reach them whole."""
    pending, moved, found = [result], {result}, []
    while pending:
        for user in users[pending.pop()]:
            if user and _is_layer(user, result, users):
                found.append(user)
            elif not (user and _keeps_rows(user)) or len(moved) > _FOLLOWED_MAX:
                return []
            elif user not in moved:
                moved.add(user)
                pending.append(user)
    return found if all(moved.issuperset(node.args) for node in moved - {result}) else []


def _is_layer(node: Node, result: Node, users: Users) -> bool:
    """With weights of its own. Shared ones would need a copy for each norm."""
    if not isinstance(node.op, ops.Dot) or node.shape[0] > 1 or node.dtype.bytes < result.dtype.bytes:
        return False
    weights = node.args[1]
    while isinstance(weights.op, ops.View) and len(users[weights]) == 1:
        weights = weights.args[0]
    return isinstance(weights.op, ops.Weight) and len(users[weights]) == 1 and node.args[1].size <= WEIGHTS_MAX


def _keeps_rows(node: Node) -> bool:
    if not node.rank or node.shape[-1:] != node.args[0].shape[-1:]:
        return False
    if isinstance(node.op, ops.Transpose):
        return node.op.permutation[-1] == node.rank - 1
    return isinstance(node.op, ops.Reshape | ops.Slice | ops.Concatenate)


def _biased(layer: Node, users: Users) -> Node | None:
    """The addition of its own bias."""
    user, *others = users[layer]
    if user and not others and isinstance(user.op, ops.Reshape) and _keeps_rows(user):
        layer, (user, *others) = user, users[user]
    is_wide = user and not others and user.dtype is DType.F32
    return user if user and is_wide and user.args[0] is layer and _applies(user, Fn.ADD) else None


def _scaled(layer: Node, rows: Node, scale: Node, shift: Node | None, *, has_bias: bool) -> Node:
    weights = layer.args[1]
    weights = build.multiply(weights, build.broadcast(scale, weights.shape, [1]))
    if shift is None or has_bias:
        return remade(layer, (rows, weights))
    return build.convert(_shifted(remade(layer, (rows, weights), dtype=DType.F32), layer, shift, None), layer.dtype)


def _shifted(product: Node, layer: Node, shift: Node | None, bias: Node | None) -> Node:
    assert shift is not None
    total = build.dot(build.reshape(shift, [1, 1, shift.size]), layer.args[1], DType.F32)
    total = build.reshape(total, [total.size])
    return build.add(
        product, build.broadcast(build.add(bias, total) if bias else total, product.shape, [product.rank - 1])
    )
