"""Joins the small groups of a convolution, down to single channels, along the diagonal of one matrix for each tap.

The zeros of those matrices turn one channel's Inf or NaN into a NaN in its neighbours, at the same place of the same
image. So this is done only where what follows mixes the channels there anyway, and gives the very same NaNs. An Inf
that would not become a NaN there travels as the largest finite number, whose product with its own weight overflows.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import ml_dtypes

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.fit.windows import THIN_CHANNELS, is_narrow, is_worth_stacking, slides_over_halo
from ranvier.graph.ir import Graph, Node, located, replaced
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.mixing import Users, infinities_are_mixed, nans_are_mixed, users_in
from ranvier.graph.optimize.rewriter import fn_of, remade
from ranvier.target import PARTITIONS

_CHANNELS_MIN = 32
_LARGEST = float(ml_dtypes.finfo(DType.BF16.numpy).max)
_ENLARGEMENT = 2.0**24
"""Of the weights, so that even a small one overflows."""
_CLAMPS = (Fn.MAXIMUM, Fn.MINIMUM)
_RECTIFYING = (Fn.SILU, Fn.MISH, Fn.GELU, Fn.GELU_TANH)


def join_groups(graph: Graph) -> Graph:
    if not any(map(_has_small_groups, graph.nodes)):
        return graph
    users, static = users_in(graph), set[Node]()
    for node in graph.nodes:
        if static.issuperset(node.args) and not isinstance(node.op, ops.Parameter | ops.Result | ops.Collective):
            static.add(node)

    def spread(old: Node, new: Mapping[Node, Node]) -> Node | None:
        if not _has_small_groups(old) or old.args[1] not in static:
            return None
        image, filters = (new[arg] for arg in old.args)
        keeps_nans = nans_are_mixed(old, 1, users)
        if infinities_are_mixed(old, 1, users) or (keeps_nans and _is_clamped(old.args[0])):
            return _joined(old, image, filters, _quickest(old))
        with located(old.source):
            return _overflowing(old, image, filters, users) if keeps_nans else None

    return Graph(graph.parameters, tuple(replaced(graph.outputs, spread)))


def _has_small_groups(node: Node) -> bool:
    """Vector is quicker than Tensor over single channels of float32, or of windows that do not overlap."""
    if not isinstance(node.op, ops.Conv) or node.args[1].dtype not in (DType.BF16, DType.F16, DType.F32):
        return False
    (image, filters), channels = node.args, node.args[1].shape[1]
    overlap = node.size * math.prod(filters.shape[2:]) > image.size
    is_small = channels < THIN_CHANNELS and (channels > 1 or (filters.dtype.bytes == 2 and overlap))
    return is_small and _most_joined(node) > 1 and _most_joined(node) * channels >= _CHANNELS_MIN


def _most_joined(node: Node) -> int:
    """How many groups fit the array together."""
    assert isinstance(node.op, ops.Conv)
    groups = node.op.groups
    size = max(node.args[1].shape[1], node.shape[1] // groups)
    return max((count for count in range(1, PARTITIONS // size + 1) if groups % count == 0), default=1)


def _quickest(node: Node) -> int:
    """Small groups waste less of the array, which they can fill with their taps and by running side by side."""
    assert isinstance(node.op, ops.Conv)
    channels = node.op.groups
    is_depthwise = node.args[1].shape[:2] == (channels, 1)
    return (
        THIN_CHANNELS
        if is_depthwise and channels % THIN_CHANNELS == 0 and is_worth_stacking(node)
        else _most_joined(node)
    )


def _overflowing(node: Node, image: Node, filters: Node, users: Users) -> Node | None:
    """The image shrinks as much as the weights grow, so that only an Inf's stand-in overflows.

    Two overflows of unlike sign within one matmul may give Inf for NaN. So a matmul must take a single term of each
    sum, or else nothing may bring an Inf back within bounds.
    """
    if filters.dtype is DType.F16:
        return None
    bound = _stand_ins(node, filters)
    finite = build.minimum(build.multiply(image, 1 / _ENLARGEMENT), build.broadcast(bound, image.shape, [1]))
    if not _is_bounded_below(image):
        finite = build.maximum(finite, build.broadcast(build.multiply(bound, -1), image.shape, [1]))
    result = _joined(node, finite, build.multiply(filters, _ENLARGEMENT), _most_joined(node))
    _, channels, taps, *_ = result.args[1].shape
    may_stack_taps = not slides_over_halo(result) or (is_narrow(result) and channels * taps <= PARTITIONS)
    takes_single_terms = filters.shape[1] == 1 and not may_stack_taps
    return (
        result
        if takes_single_terms or (filters.shape[1] > 1 and nans_are_mixed(node, 1, users, unbounded=True))
        else None
    )


def _stand_ins(node: Node, filters: Node) -> Node:
    """For each channel. Where some weight is too small to overflow, an Inf stays as it is, and spreads as NaNs."""
    assert isinstance(node.op, ops.Conv)
    (features, channels, *taps), groups = filters.shape, node.op.groups
    sizes = build.reshape(build.apply(Fn.ABS, filters), [groups, features // groups, channels, math.prod(taps)])
    least = build.reshape(build.reduce(Fn.MINIMUM, sizes, [1, 3]), [groups * channels])
    return build.select(build.less(least, 2 / _ENLARGEMENT), build.full(least.shape, math.inf, least.dtype), _LARGEST)


def _joined(node: Node, image: Node, filters: Node, count: int) -> Node:
    """With `count` groups as one."""
    assert isinstance(node.op, ops.Conv)
    (features, channels, *taps), groups = filters.shape, node.op.groups // count
    own = [groups, count, features // node.op.groups, channels, *taps]
    shape = [*own[:3], count, *own[3:]]
    with located(node.source):
        is_own = build.equal(build.iota(shape, 1), build.iota(shape, 3))
        rows = build.broadcast(build.reshape(filters, own), shape, [0, 1, 2, *range(4, len(shape))])
        diagonals = Node(ops.Prepared(build.select(is_own, rows, 0)), (), tuple(shape), filters.dtype)
        weights = build.reshape(diagonals, [features, count * channels, *taps])
    return remade(node, (image, weights), replace(node.op, groups=groups))


def _is_clamped(node: Node) -> bool:
    seen = set()
    while True:
        bound = build.splat_value(node.args[1]) if fn_of(node) in _CLAMPS else None
        if bound is not None and abs(bound) < 2**15:
            seen.add(fn_of(node))
        elif not isinstance(node.op, ops.Convert | ops.View):
            return seen == set(_CLAMPS)
        node = node.args[0]


def _is_bounded_below(node: Node) -> bool:
    while isinstance(node.op, ops.Convert | ops.View):
        node = node.args[0]
    bound = build.splat_value(node.args[1]) if fn_of(node) is Fn.MAXIMUM else None
    return fn_of(node) in _RECTIFYING or (bound is not None and math.isfinite(bound))
