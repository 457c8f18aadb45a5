"""Gives each convolution and pooling the form in which it fills the chip."""

import math
from dataclasses import replace

import numpy as np

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.ir import Node
from ranvier.target import PARTITIONS

HALO_SPAN_MAX = 512
HALO_TAPS_MAX = 128
HALO_EDGE_CASES_MAX = 150
THIN_CHANNELS = 32
"""With fewer channels than this, taps join the channels on the partitions, which a halo would forbid."""
PACKING_MIN_PIXELS = 1 << 16
_HARMLESS = (ops.Chip.ADD, ops.Chip.COPY, ops.Chip.MAXIMUM, ops.Chip.MINIMUM)
"""These make no NaN of the zeros in a spare image."""


def slides_over_halo(node: Node) -> bool:
    """Whether a window op reads from a padded copy of its tile on chip. If not, padding is applied in HBM."""
    op = node.op
    assert isinstance(op, ops.Conv | ops.ReduceWindow)
    windows = op.windows
    if isinstance(op, ops.Conv):
        channels = node.args[1].shape[1]
        lanes = op.groups if channels == 1 else channels
    else:
        lanes = math.prod(extent for extent, window in zip(node.shape, windows, strict=True) if window == ops.Window())
    return (
        lanes >= THIN_CHANNELS
        and 1 < math.prod(window.span for window in windows) <= HALO_SPAN_MAX
        and math.prod(window.size for window in windows) <= HALO_TAPS_MAX
        and math.prod(window.low + window.high + 1 for window in windows) <= HALO_EDGE_CASES_MAX
        and all(max(window.low, window.high) < window.span and window.stride <= window.span for window in windows)
    )


def pad_in_hbm(node: Node) -> Node:
    op = node.op
    assert isinstance(op, ops.Conv | ops.ReduceWindow)
    if slides_over_halo(node) or not any(window.low or window.high for window in op.windows):
        return node
    image = node.args[0]
    fill = build.identity(op.fn, image.dtype) if isinstance(op, ops.ReduceWindow) else 0
    lead = [0] * (image.rank - len(op.windows))
    padded = build.pad(image, fill, lead + [w.low for w in op.windows], lead + [w.high for w in op.windows])
    return Node(replace(op, windows=_bare(op.windows)), (padded, *node.args[1:]), node.shape, node.dtype)


def pack_images(node: Node) -> Node:
    """Convolves several images of a batch at once, by block-diagonal filters, where one would leave the array idle."""
    op, (image, filters) = node.op, node.args
    assert isinstance(op, ops.Conv)
    batch, (features, channels) = image.shape[0], filters.shape[:2]
    room = min(PARTITIONS // max(features, channels), batch)
    pixels = node.size // features
    if op.groups > 1 or room < 4 or pixels < PACKING_MIN_PIXELS or image.dtype is DType.F32:
        return pad_in_hbm(node)
    packs = ceil_div(batch, room)
    together = ceil_div(batch, packs)
    blocks = _block_diagonal(filters, together)
    shape = [packs, together * channels, *image.shape[2:]]
    low, high, windows = [0] * image.rank, [packs * together - batch] + [0] * (image.rank - 1), op.windows
    if not slides_over_halo(build.conv(build.full(shape, 0, image.dtype), blocks, windows)):
        low[2:], high[2:], windows = [w.low for w in windows], [w.high for w in windows], _bare(windows)
    image = build.pad(image, 0, low, high)
    packed = build.conv(build.reshape(image, [*shape[:2], *image.shape[2:]]), blocks, windows, dtype=node.dtype)
    return build.slice_axis(build.reshape(packed, [packs * together, *node.shape[1:]]), 0, 0, batch)


def before_dropping_spare_images(node: Node) -> Node | None:
    """Applies a bias or a clamp to all of a packed convolution's images, so that it can still be fused there."""
    assert isinstance(node.op, ops.Native)
    cut = [arg for arg in node.args if not isinstance(arg.op, ops.Broadcast) or 0 in arg.op.axes]
    if node.op.fn not in _HARMLESS or len(cut) != 1 or not isinstance(cut[0].op, ops.Slice):
        return None
    source = origin = cut[0].args[0]
    while isinstance(origin.op, ops.Reshape | ops.Native) and node.depth - origin.depth < 8:
        origin = max(origin.args, key=lambda arg: arg.depth)
    leading = source.shape[1:] == node.shape[1:] and cut[0].op == ops.Slice((0,) * node.rank, (1,) * node.rank)
    if not (leading and isinstance(origin.op, ops.Conv) and source.size < 2 * node.size):
        return None
    args = [source if arg is cut[0] else Node(arg.op, arg.args, source.shape, arg.dtype) for arg in node.args]
    return build.slice_axis(Node(node.op, args, source.shape, node.dtype), 0, 0, node.shape[0])


def _bare(windows: tuple[ops.Window, ...]) -> tuple[ops.Window, ...]:
    return tuple(replace(window, low=0, high=0) for window in windows)


def _block_diagonal(filters: Node, copies: int) -> Node:
    features, channels, *taps = filters.shape
    shape = [copies, features, copies, channels, *taps]
    diagonal = build.broadcast(build.constant(np.eye(copies, dtype=np.uint8)), shape, (0, 2))
    known = _known(filters)
    spread = build.broadcast(known or filters, shape, (1, 3, *range(4, len(shape))))
    blocks = build.native(ops.Chip.SELECT, filters.dtype, diagonal, spread, 0)
    blocks = build.reshape(blocks, [copies * features, copies * channels, *taps])
    return Node(ops.Prepared(blocks), (), blocks.shape, blocks.dtype) if known else blocks


def _known(node: Node) -> Node | None:
    """The recipe for `node`, if it is a view of something prepared at compile time."""
    if isinstance(node.op, ops.Prepared):
        return node.op.recipe
    source = _known(node.args[0]) if isinstance(node.op, ops.View) else None
    return source and Node(node.op, (source,), node.shape, node.dtype)
