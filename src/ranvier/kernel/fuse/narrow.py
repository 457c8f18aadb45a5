"""What fusion does differently around a convolution of few channels."""

import math
from collections import Counter
from collections.abc import Mapping

from ranvier.graph import ops
from ranvier.graph.fit.windows import POOL_SPAN_MAX, THIN_CHANNELS, is_narrow
from ranvier.graph.ir import Graph, Node, beneath_reshapes
from ranvier.graph.ops import Fn

STEPS_MAX = 12
CHANNEL_BYTES_MAX = 128 << 10

_FOLDS = (Fn.MAXIMUM, Fn.MINIMUM, Fn.ADD)
SHUFFLED_MIN = 1 << 14
SPREAD_FACTOR_MAX = 4


def thin_images(graph: Graph) -> tuple[set[Node], set[Node]]:
    """Each tap loads such an image again, so it should be stored just as it is read.

    Also gives those of them that are too large to lie on their few partitions, and so stay whole in HBM.
    """
    convolutions = (node for node in graph.nodes if isinstance(node.op, ops.Conv) and is_narrow(node))
    images = [node.args[0] for node in convolutions if node.args[0].shape[1] < THIN_CHANNELS]
    large = (image for image in images if image.size // image.shape[1] * image.dtype.bytes > CHANNEL_BYTES_MAX)
    return set(map(beneath_reshapes, images)), set(map(beneath_reshapes, large))


def pooled_layers(graph: Graph, users: Mapping[Node, int]) -> set[Node]:
    """The narrow convolutions that only a pooling reads, and the steps between the two."""
    return {step for node in graph.nodes if _is_small_pooling(node) for step in _layer_before(node, users)}


def _is_small_pooling(node: Node) -> bool:
    op = node.op
    if not isinstance(op, ops.ReduceWindow) or op.fn not in _FOLDS or node.rank != 4 or not node.dtype.is_float:
        return False
    return (
        op.windows[:2] == (ops.Window(),) * 2
        and min(node.shape[2:]) > 1
        and all(
            1 < window.stride <= window.size == window.span <= POOL_SPAN_MAX and max(window.low, window.high) <= 1
            for window in op.windows[2:]
        )
    )


def _layer_before(pooling: Node, users: Mapping[Node, int]) -> set[Node]:
    """Its steps may take one number for each channel, and nothing else."""
    pending, read = [pooling.args[0]], Counter(pooling.args)
    layer: set[Node] = set()
    convolutions = 0
    while pending:
        node = pending.pop()
        if node in layer or (isinstance(node.op, ops.Broadcast) and set(node.op.axes) <= {1}):
            continue
        if isinstance(node.op, ops.Conv) and is_narrow(node):
            convolutions += 1
        elif isinstance(node.op, ops.Native) and len(layer) < STEPS_MAX:
            pending += node.args
            read.update(set(node.args))
        else:
            return set()
        layer.add(node)
    return layer if convolutions == 1 and all(read[node] == users[node] for node in layer) else set()


def spread_features(graph: Graph) -> set[Node]:
    """The results of convolutions whose features become neighbouring places, with few channels left.

    Features lie across the partitions, so a store in that order would move single elements. They are stored as they
    are instead, and a copy that has whole rows in each partition interleaves them.
    """
    found: set[Node] = set()
    convolved: set[Node] = set()
    for node in graph.nodes:
        follows = isinstance(node.op, ops.Native | ops.Reshape) and not convolved.isdisjoint(node.args)
        if follows or isinstance(node.op, ops.Conv):
            convolved.add(node)
        elif isinstance(node.op, ops.Transpose) and node.args[0] in convolved and _spreads_few(node, node.op):
            found.add(beneath_reshapes(node.args[0]))
    return found


def _spreads_few(node: Node, op: ops.Transpose) -> bool:
    (split,), places = node.args, beneath_reshapes(node.args[0]).shape[2:]
    ends_with_features = math.prod(split.shape[op.permutation[-1] + 1 :]) >= math.prod(places) > 1
    channels = node.shape[op.permutation.index(1)] if op.permutation[-1] > 1 else 1
    return (
        ends_with_features
        and channels < THIN_CHANNELS
        and node.shape[-1] <= SPREAD_FACTOR_MAX
        and node.size >= SHUFFLED_MIN
    )
