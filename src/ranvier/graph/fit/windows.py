"""Gives each convolution and pooling the form in which it fills the chip."""

import math
from dataclasses import replace

from ranvier.graph import build, ops
from ranvier.graph.ir import Node

HALO_SPAN_MAX = 512
HALO_TAPS_MAX = 128
HALO_EDGE_CASES_MAX = 150
STACKED_TAPS_MIN = 25
STACKED_PLACES_MIN = 512
THIN_CHANNELS = 32
"""With fewer channels than this, taps join the channels on the partitions, which a halo would forbid."""


def is_worth_stacking(conv: Node) -> bool:
    """Whether a convolution has so many taps, over so large an image, that loading each row of them apart pays."""
    return math.prod(conv.args[1].shape[2:]) >= STACKED_TAPS_MIN and math.prod(conv.shape[2:]) >= STACKED_PLACES_MIN


def slides_over_halo(node: Node) -> bool:
    """Whether a window op reads from a padded copy of its tile on chip. If not, padding is applied in HBM."""
    op = node.op
    assert isinstance(op, ops.Conv | ops.ReduceWindow)
    windows = op.windows
    if isinstance(op, ops.Conv):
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
