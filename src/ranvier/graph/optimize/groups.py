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
_ENLARGEMENT_MAX = 2.0**64
"""The inputs shrink by as much, and must not become subnormal."""
_EXPONENT = 0x7F800000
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
    assert isinstance(node.op, ops.Conv)
    groups = node.op.groups
    by_channel = build.reshape(
        filters, [groups, filters.shape[0] // groups, filters.shape[1], math.prod(filters.shape[2:])]
    )
    factor, bound = _enlargements(by_channel)

    def over_image(vector: Node) -> Node:
        return build.broadcast(build.reshape(vector, [vector.size]), image.shape, [1])

    finite = build.minimum(build.multiply(image, over_image(build.apply(Fn.DIVIDE, 1, factor))), over_image(bound))
    if not _is_bounded_below(image):
        finite = build.maximum(finite, over_image(build.multiply(bound, -1)))
    enlarged = build.multiply(by_channel, build.broadcast(factor, by_channel.shape, [0, 2]))
    result = _joined(node, finite, build.reshape(enlarged, filters.shape), _most_joined(node))
    _, channels, taps, *_ = result.args[1].shape
    may_stack_taps = not slides_over_halo(result) or (is_narrow(result) and channels * taps <= PARTITIONS)
    takes_single_terms = filters.shape[1] == 1 and not may_stack_taps
    return (
        result
        if takes_single_terms or (filters.shape[1] > 1 and nans_are_mixed(node, 1, users, unbounded=True))
        else None
    )


def _enlargements(by_channel: Node) -> tuple[Node, Node]:
    """For each channel, a power of two that brings all its weights to 2 or more, and what stands in for an Inf.

    Where no such power serves, an Inf stays as it is, and spreads as NaNs.
    """
    sizes = build.apply(Fn.ABS, build.convert(by_channel, DType.F32))
    least, most = (build.reduce(fn, sizes, [1, 3]) for fn in (Fn.MINIMUM, Fn.MAXIMUM))
    power = build.bitcast(build.and_(build.bitcast(least, DType.U32), _EXPONENT), DType.F32)
    wanted = build.maximum(build.apply(Fn.DIVIDE, 2, power), 1)
    serves = build.and_(build.less(wanted, _ENLARGEMENT_MAX), build.less(build.multiply(most, wanted), _LARGEST))
    bound = build.select(serves, build.full(least.shape, _LARGEST, DType.F32), math.inf)
    return build.convert(build.select(serves, wanted, 1), by_channel.dtype), build.convert(bound, by_channel.dtype)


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
