"""Gives a depthwise convolution to the Tensor engine, as a product with a diagonal matrix for each tap.

The zeros of those matrices turn one channel's Inf or NaN into a NaN in its neighbours, at the same place of the same
image. So this is done only where what follows mixes the channels there anyway, and gives the very same NaNs.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ranvier.graph import build, ops
from ranvier.graph.fit.windows import THIN_CHANNELS, is_worth_stacking
from ranvier.graph.ir import Graph, Node, located, replaced
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.rewriter import fn_of, remade
from ranvier.target import PARTITIONS

_CHANNELS_MIN = 32
_LONGEST_PATH = 16
_AFFINE = (Fn.ADD, Fn.SUBTRACT, Fn.MULTIPLY)
_CLAMPS = (Fn.MAXIMUM, Fn.MINIMUM)

Users = Mapping[Node, Sequence[Node | None]]
"""None stands for the graph's caller."""


def spread_depthwise(graph: Graph) -> Graph:
    if not any(map(_is_depthwise, graph.nodes)):
        return graph
    users: dict[Node, list[Node | None]] = defaultdict(list)
    static: set[Node] = set()
    for node in graph.nodes:
        if static.issuperset(node.args) and not isinstance(node.op, ops.Parameter | ops.Result | ops.Collective):
            static.add(node)
        for arg in dict.fromkeys(node.args):
            users[arg].append(node)
    for output in graph.outputs:
        users[output].append(None)

    def spread(old: Node, new: Mapping[Node, Node]) -> Node | None:
        if _is_depthwise(old) and old.args[1] in static and _is_mixed(old, users):
            return _on_diagonals(old, *(new[arg] for arg in old.args))
        return None

    return Graph(graph.parameters, tuple(replaced(graph.outputs, spread)))


def _is_depthwise(node: Node) -> bool:
    if not isinstance(node.op, ops.Conv) or node.args[1].dtype.bytes != 2 or not node.dtype.is_float:
        return False
    return node.op.groups == node.shape[1] == node.args[0].shape[1] and _group_size(node.op.groups) >= _CHANNELS_MIN


def _group_size(channels: int) -> int:
    return max(size for size in range(1, PARTITIONS + 1) if channels % size == 0)


def _on_diagonals(node: Node, image: Node, filters: Node) -> Node:
    assert isinstance(node.op, ops.Conv)
    channels, _, *taps = filters.shape
    # Small groups waste less of the array, which they can fill with their taps and by running side by side.
    size = THIN_CHANNELS if channels % THIN_CHANNELS == 0 and is_worth_stacking(node) else _group_size(channels)
    shape = [channels // size, size, size, *taps]
    with located(node.source):
        is_own = build.equal(build.iota(shape, 1), build.iota(shape, 2))
        rows = build.broadcast(build.reshape(filters, [*shape[:2], *taps]), shape, [0, 1, *range(3, len(shape))])
        diagonals = Node(ops.Prepared(build.select(is_own, rows, 0)), (), tuple(shape), filters.dtype)
        weights = build.reshape(diagonals, [channels, size, *taps])
    return remade(node, (image, weights), replace(node.op, groups=channels // size))


def _is_mixed(conv: Node, users: Users) -> bool:
    """Follows the result to a layer norm, or, if no Inf can come in, to a convolution of all the channels."""
    node, axis, no_infinities = conv, 1, _is_clamped(conv.args[0])
    for _ in range(_LONGEST_PATH):
        user, *others = users[node]
        if others or user is None:
            return _is_normalised(node, axis, users)
        if isinstance(user.op, ops.Conv):
            return no_infinities and axis == 1 and user.op.groups == 1 and user.args[1] is not node
        if isinstance(user.op, ops.Transpose):
            axis = user.op.permutation.index(axis)
        elif not user.dtype.is_float or not (
            isinstance(user.op, ops.Convert) or fn_of(user) in _AFFINE or (no_infinities and fn_of(user) in _CLAMPS)
        ):
            return False
        node = user
    return False


def _is_clamped(node: Node) -> bool:
    seen = set()
    while True:
        bound = build.splat_value(node.args[1]) if fn_of(node) in _CLAMPS else None
        if bound is not None and abs(bound) < 2**15:
            seen.add(fn_of(node))
        elif not isinstance(node.op, ops.Convert | ops.View):
            return seen == set(_CLAMPS)
        node = node.args[0]


def _is_normalised(x: Node, axis: int, users: Users) -> bool:
    """Whether `x` is only centred along `axis` and then scaled by a function of its variance there."""
    total, centred = _sum_and_other(axis, users[x])
    if not total or not centred or fn_of(centred) is not Fn.SUBTRACT or not _leads_to(total, centred, users):
        return False
    square, *scaled = sorted(users[centred], key=lambda user: user is None or user.args != (centred, centred))
    if square is None or len(scaled) != 1 or scaled[0] is None:
        return False
    variance, other = _sum_and_other(axis, users[square])
    multiplies = fn_of(square) is fn_of(scaled[0]) is Fn.MULTIPLY
    return multiplies and variance is not None and other is None and _leads_to(variance, scaled[0], users)


def _sum_and_other(axis: int, its_users: Sequence[Node | None]) -> tuple[Node | None, Node | None]:
    sums = [user for user in its_users if user and user.op == ops.Reduce(Fn.ADD, (axis,))]
    others = [user for user in its_users if user not in sums]
    if len(sums) != 1 or others[1:] or None in others:
        return None, None
    return sums[0], others[0] if others else None


def _leads_to(statistic: Node, end: Node, users: Users) -> bool:
    """Whether a statistic is used nowhere but in `end`, after steps that keep a NaN."""
    for _ in range(_LONGEST_PATH):
        user, *others = users[statistic]
        if user is end or others or user is None:
            return user is end and not others
        keeps_nan = fn_of(user) in (*_AFFINE, Fn.RSQRT) or isinstance(user.op, ops.Reshape | ops.Broadcast)
        if not keeps_nan:
            return False
        statistic = user
    return False
