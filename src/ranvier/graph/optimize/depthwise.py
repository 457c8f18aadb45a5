"""Gives a depthwise convolution to the Tensor engine, as a product with a diagonal matrix for each tap.

The zeros of those matrices turn one channel's Inf or NaN into a NaN in its neighbours, at the same place of the same
image. So this is done only where what follows mixes the channels there anyway, and gives the very same NaNs. An Inf
that would not become a NaN there travels as the largest finite number, whose product with its own weight overflows.
"""

from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import replace

import ml_dtypes

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.fit.windows import THIN_CHANNELS, is_narrow, is_worth_stacking, slides_over_halo
from ranvier.graph.ir import Graph, Node, located, replaced
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.mixing import Users, infinities_are_mixed, nans_are_mixed
from ranvier.graph.optimize.rewriter import fn_of, remade
from ranvier.target import PARTITIONS

_CHANNELS_MIN = 32
_LARGEST = float(ml_dtypes.finfo(DType.BF16.numpy).max)
_ENLARGEMENT = 2.0**24
"""Of the weights, so that even a small one overflows. Sums must then stay this far below the largest number."""
_CLAMPS = (Fn.MAXIMUM, Fn.MINIMUM)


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

    scaling_back: dict[Node, Node] = {}
    """The steps that take in the undoing of an enlargement, and their static factors."""

    def spread(old: Node, new: Mapping[Node, Node]) -> Node | None:
        if factor := scaling_back.get(old):
            with located(old.source):
                smaller = remade(factor, [build.multiply(new[factor].args[0], 1 / _ENLARGEMENT)])
            return remade(old, [smaller if arg is factor else new[arg] for arg in old.args])
        if not _is_depthwise(old) or old.args[1] not in static:
            return None
        image, filters = (new[arg] for arg in old.args)
        keeps_nans = nans_are_mixed(old, 1, users)
        if infinities_are_mixed(old, 1, users) or (keeps_nans and _is_clamped(old.args[0])):
            return _on_diagonals(old, image, filters, _quickest_size(old))
        with located(old.source):
            enlarged = _overflowing(old, image, filters) if keeps_nans else None
            if enlarged is None:
                return None
            scaling = _next_scaling(old, users, static)
            scaling_back.update(scaling)
            return enlarged if scaling else build.multiply(enlarged, 1 / _ENLARGEMENT)

    return Graph(graph.parameters, tuple(replaced(graph.outputs, spread)))


def _is_depthwise(node: Node) -> bool:
    if not isinstance(node.op, ops.Conv) or node.args[1].dtype.bytes != 2 or not node.dtype.is_float:
        return False
    return node.op.groups == node.shape[1] == node.args[0].shape[1] and _group_size(node.op.groups) >= _CHANNELS_MIN


def _group_size(channels: int) -> int:
    return max(size for size in range(1, PARTITIONS + 1) if channels % size == 0)


def _quickest_size(node: Node) -> int:
    """Small groups waste less of the array, which they can fill with their taps and by running side by side."""
    channels = node.shape[1]
    return THIN_CHANNELS if channels % THIN_CHANNELS == 0 and is_worth_stacking(node) else _group_size(channels)


def _overflowing(node: Node, image: Node, filters: Node) -> Node | None:
    """The enlarged result. Each tap needs a matmul of its own, or two overflows of unlike sign might not give NaN."""
    if filters.dtype is not DType.BF16:
        return None
    finite = build.maximum(build.minimum(image, _LARGEST), -_LARGEST)
    result = _on_diagonals(node, finite, build.multiply(filters, _ENLARGEMENT), _group_size(node.shape[1]))
    _, channels, taps, *_ = result.args[1].shape
    may_stack_taps = is_narrow(result) and channels * taps <= PARTITIONS
    return result if slides_over_halo(result) and not may_stack_taps else None


def _on_diagonals(node: Node, image: Node, filters: Node, size: int) -> Node:
    assert isinstance(node.op, ops.Conv)
    channels, _, *taps = filters.shape
    shape = [channels // size, size, size, *taps]
    with located(node.source):
        is_own = build.equal(build.iota(shape, 1), build.iota(shape, 2))
        rows = build.broadcast(build.reshape(filters, [*shape[:2], *taps]), shape, [0, 1, *range(3, len(shape))])
        diagonals = Node(ops.Prepared(build.select(is_own, rows, 0)), (), tuple(shape), filters.dtype)
        weights = build.reshape(diagonals, [channels, size, *taps])
    return remade(node, (image, weights), replace(node.op, groups=channels // size))


def _is_clamped(node: Node) -> bool:
    seen = set()
    while True:
        bound = build.splat_value(node.args[1]) if fn_of(node) in _CLAMPS else None
        if bound is not None and abs(bound) < 2**15:
            seen.add(fn_of(node))
        elif not isinstance(node.op, ops.Convert | ops.View):
            return seen == set(_CLAMPS)
        node = node.args[0]


def _next_scaling(node: Node, users: Users, static: Set[Node]) -> dict[Node, Node]:
    """A batch norm's multiplication and its factor, if only conversions that keep the range come before it."""
    while True:
        user, *others = users[node]
        if others or user is None or user.dtype not in (DType.BF16, DType.F32):
            return {}
        if not isinstance(user.op, ops.Convert):
            factor = user.args[-1]
            is_scaling = fn_of(user) is Fn.MULTIPLY and isinstance(factor.op, ops.Broadcast) and factor in static
            return {user: factor} if is_scaling else {}
        node = user
