"""The geometry of tiles.

A *block* is the part of an iteration space that moves to or from HBM at once, and a *tile* is the part that one
instruction works on. *Lanes* are the axes that lie across the partitions.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ranvier.base.affine import ZERO, Affine, Dim, ceil_div, coalesce
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Axes, Axis
from ranvier.machine.ir import Access, Buffer
from ranvier.target import PARTITIONS, PATTERN_FREE_DIMS


class Span(NamedTuple):
    start: Affine
    size: int


Box = dict[Axis, Span]
Sizes = dict[Axis, int]
Lanes = Sizes
"""Outermost first. Only the first may be ragged, so a short tile is always a prefix of the partitions."""
Pairs = tuple[tuple[Axis, int], ...]
"""The items of some sizes or strides, as the key of a cache. Their order counts."""


def box_of(axes: Iterable[Axis]) -> Box:
    return {axis: Span(ZERO, axis.extent) for axis in axes}


def extents(axes: Iterable[Axis]) -> Sizes:
    sizes = {}
    for axis in axes:  # A comprehension is a call of its own, and nothing is called more often than this.
        sizes[axis] = axis.extent
    return sizes


def sizes_of(box: Box) -> Sizes:
    return {axis: span.size for axis, span in box.items()}


def volume(sizes: Mapping[Axis, int]) -> int:
    return math.prod(sizes.values())


def tile_count(sizes: Mapping[Axis, int], tile: Mapping[Axis, int]) -> int:
    """How many tiles cover `sizes`. An axis that `tile` does not name is walked one element at a time."""
    count = 1
    for axis, size in sizes.items():
        count *= -(-size // tile[axis]) if axis in tile else size
    return count


def start_of(index: Affine, box: Box) -> Affine:
    return Affine.combine([(box[axis].start, stride) for axis, stride in index.terms.items()], index.constant)


def narrow(box: Box, axes: Iterable[Axis], lanes: Lanes) -> Box:
    """The part of `box` on which something that varies along `axes` depends. It fills whole lanes in any case."""
    narrowed = {axis: box[axis] for axis in axes}
    for axis, tile in lanes.items():
        narrowed.setdefault(axis, Span(ZERO, tile))
    return narrowed


class Frame(NamedTuple):
    """How the elements of `box` are laid before an instruction. Axes in neither `lanes` nor `free` have size 1."""

    box: Box
    lanes: Lanes
    free: Axes
    """Outermost first. A lane axis here walks over whole tiles."""

    @property
    def partitions(self) -> int:
        return math.prod([min(tile, self.box[axis].size) for axis, tile in self.lanes.items()])

    def narrow(self, axes: Axes) -> Frame:
        return Frame(narrow(self.box, axes, self.lanes), self.lanes, tuple(a for a in self.free if a in axes))


class Panel(NamedTuple):
    """Values in on-chip memory, over `box`. They repeat along any axis that has no stride."""

    buffer: Buffer
    dtype: DType
    box: Box
    lanes: Lanes
    strides: Sizes
    """In elements of a partition. For a lane axis, from one tile to the next."""
    offset: Affine = ZERO
    first_partition: int = 0

    def dims(self, frame: Frame) -> list[Dim]:
        return [
            (self.strides.get(axis, 0), ceil_div(frame.box[axis].size, self.lanes.get(axis, 1))) for axis in frame.free
        ]

    def start(self, box: Box) -> Affine:
        parts = [(self.offset, 1)]
        for axis, stride in self.strides.items():
            if box[axis].start is not self.box[axis].start:
                distance = box[axis].start - self.box[axis].start
                parts.append((distance.exactly_over(self.lanes[axis]) if axis in self.lanes else distance, stride))
        return Affine.combine(parts)

    def access(self, frame: Frame, dims: Sequence[Dim] | None = None) -> Access:
        dims = coalesce(self.dims(frame)) if dims is None else dims
        first = Affine(self.first_partition) if self.first_partition else ZERO
        return Access(self.buffer, self.dtype, self.start(frame.box), tuple(dims) or ((1, 1),), frame.partitions, first)

    def over(self, box: Box) -> Panel:
        """The same values, for a part of its box."""
        return self._replace(box=box, offset=self.start(box))


def aligned(frame: Frame, *panels: Panel) -> list[Access]:
    """Accesses of one shape, as simple as all the panels allow."""
    walks = coalesce_together([panel.dims(frame) for panel in panels])
    return [panel.access(frame, walk) for panel, walk in zip(panels, walks, strict=True)]


def coalesce_together(walks: Sequence[Sequence[Dim]]) -> list[list[Dim]]:
    merged: list[list[Dim]] = [[] for _ in walks]
    for level in zip(*walks, strict=True):
        if level[0][1] == 1:
            continue
        joins = all(done and done[-1][0] == stride * count for done, (stride, count) in zip(merged, level, strict=True))
        for done, (stride, count) in zip(merged, level, strict=True):
            done.append((stride, count * done.pop()[1] if joins else count))
    return merged


def dense_strides(sizes: Sizes, lanes: Lanes, inner: Sequence[Axis]) -> tuple[Sizes, int]:
    """Strides and size of a gapless panel: tiles of lanes outermost, and the axes of `inner` innermost."""
    order = [*lanes, *(axis for axis in sizes if axis not in lanes and axis not in inner)]
    order += [axis for axis in inner if axis in sizes and axis not in lanes]
    return strides_in(order, sizes, lanes)


def strides_in(order: Sequence[Axis], sizes: Sizes, lanes: Lanes) -> tuple[Sizes, int]:
    """Strides and size of a gapless panel whose axes lie in `order`, outermost first."""
    strides, size = {}, 1
    for axis in reversed(order):
        count = ceil_div(sizes[axis], lanes.get(axis, 1))
        if count > 1:
            strides[axis] = size
            size *= count
    return strides, size


def same_lanes(one: Lanes, other: Lanes) -> bool:
    return list(one.items()) == list(other.items())


def sizes_text(sizes: Sizes) -> str:
    return " x ".join(f"{size} of {axis.name}" for axis, size in sizes.items() if size > 1) or "one element"


def by_stride(axes: Iterable[Axis], index: Affine) -> list[Axis]:
    """Innermost in memory first, and last those that `index` ignores."""
    return sorted(axes, key=lambda axis: abs(index.terms.get(axis, math.inf)))


def even(size: int, limit: int) -> int:
    """The smallest tile that covers `size` in as few steps as `limit` does."""
    return ceil_div(size, ceil_div(size, limit))


def fill(
    order: Sequence[Axis], sizes: Sizes, limit: int, most: int = PATTERN_FREE_DIMS, *, balanced: bool = True
) -> Sizes:
    """A tile of at most `limit` elements: whole axes in `order`, then part of the next. Outermost first."""
    tile: Sizes = {}
    for axis in order:
        size = sizes[axis]
        if limit < 2 or len(tile) == most:
            break
        if size > 1:
            tile[axis] = even(size, limit) if balanced else min(size, limit)
            limit //= size
    return dict(reversed(tile.items()))


def pick_lanes(order: Sequence[Axis], sizes: Sizes) -> Lanes:
    """The axes that fill the partitions best. Among near equals, those that come first in `order`."""
    sizes = {axis: sizes[axis] for axis in order}
    best: Lanes = {}
    fewest = math.inf
    for first in range(len(order)):
        lanes = fill(order[first:], sizes, PARTITIONS, balanced=False)
        count = tile_count(sizes, lanes)
        if count < 0.9 * fewest:
            best, fewest = lanes, count
        if 0.9 * fewest <= volume(sizes) // PARTITIONS:  # No choice takes fewer.
            break
    return best


def doubled(block: Sizes, axis: Axis, tile: Sizes) -> Sizes:
    """`block` with about twice as many whole tiles along `axis`."""
    unit = tile.get(axis, 1)
    tiles = even(ceil_div(axis.extent, unit), 2 * ceil_div(block[axis], unit))
    return block | {axis: min(axis.extent, unit * tiles)}


def ladder(order: Sequence[Axis], tile: Sizes) -> list[Sizes]:
    """Blocks of whole tiles, each about twice the last, from one tile to all of the axes in `order`."""
    blocks = [{axis: tile.get(axis, 1) for axis in order}]
    for axis in order:
        while blocks[-1][axis] < axis.extent:
            blocks.append(doubled(blocks[-1], axis, tile))
    return blocks
