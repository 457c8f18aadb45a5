"""Gives each convolution and pooling the form in which it fills the chip."""

import math
from dataclasses import replace

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.ir import Node
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS

HALO_SPAN_MAX = 512
HALO_TAPS_MAX = 128
HALO_EDGE_CASES_MAX = 150
STACKED_TAPS_MIN = 25
STACKED_PLACES_MIN = 512
THIN_CHANNELS = 32
"""With fewer channels than this, taps join the channels on the partitions."""
NARROW_CHANNELS_MAX = PARTITIONS // 2
NARROW_PLACES_MIN = 1024
NARROW_STRIP_MAX = 1 << 14
NARROW_FILTER_BYTES_MAX = 32 << 10
NARROW_STEPS_MAX = 200
"""With no more in a partition, and no more matmuls for one row, the smallest strip fits any budget."""
COLUMN_PARTS_MAX = 8
POOL_SPAN_MAX = 3


def is_narrow(conv: Node) -> bool:
    """Whether a convolution leaves half of the array's rows empty, and has images large enough to take in strips."""
    assert isinstance(conv.op, ops.Conv)
    windows, (image, filters) = conv.op.windows, conv.args
    if len(windows) != 2 or conv.op.groups > 1 or filters.shape[1] > NARROW_CHANNELS_MAX:
        return False
    return (
        filters.dtype in (DType.BF16, DType.F16, DType.F32)
        and all(window.stride < window.size and max(window.low, window.high) < window.span for window in windows)
        and math.prod(window.span for window in windows) <= HALO_SPAN_MAX
        and min(*conv.shape[2:], *image.shape[2:]) > 1
        and math.prod(conv.shape[2:]) >= NARROW_PLACES_MIN
        and _smallest_strip_fits(conv, *windows)
    )


def _smallest_strip_fits(conv: Node, rows: ops.Window, columns: ops.Window) -> bool:
    """That gives one row of a pooling, for a part of the columns."""
    features, width, taps = conv.shape[1], conv.shape[3], rows.size * columns.size
    part = max(min(width, MATMUL_MOVING_MAX), ceil_div(width, COLUMN_PARTS_MAX)) + POOL_SPAN_MAX
    elements = (rows.span + (POOL_SPAN_MAX - 1) * rows.stride) * (columns.span + part * columns.stride)
    return (
        elements <= NARROW_STRIP_MAX
        and taps * features * conv.args[1].dtype.bytes <= NARROW_FILTER_BYTES_MAX
        and (taps + POOL_SPAN_MAX**2) * ceil_div(part, MATMUL_MOVING_MAX) * ceil_div(features, PARTITIONS)
        <= NARROW_STEPS_MAX
    )


def is_worth_stacking(conv: Node) -> bool:
    """Whether a convolution has so many taps, over so large an image, that loading each row of them apart pays."""
    return math.prod(conv.args[1].shape[2:]) >= STACKED_TAPS_MIN and math.prod(conv.shape[2:]) >= STACKED_PLACES_MIN


def slides_over_halo(node: Node) -> bool:
    """Whether a window op reads from a padded copy of its tile on chip. If not, padding is applied in HBM."""
    op = node.op
    assert isinstance(op, ops.Conv | ops.ReduceWindow)
    windows = op.windows
    if isinstance(op, ops.Conv):
        if is_narrow(node):
            return True
        channels = node.args[1].shape[1]
        lanes = op.groups if channels == 1 else channels
        if channels == THIN_CHANNELS and is_worth_stacking(node):
            return False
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


def _bare(windows: tuple[ops.Window, ...]) -> tuple[ops.Window, ...]:
    return tuple(replace(window, low=0, high=0) for window in windows)
