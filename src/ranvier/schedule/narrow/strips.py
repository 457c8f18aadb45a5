"""How the array and the image are shared out."""

from collections.abc import Iterator
from typing import NamedTuple

from ranvier.base.affine import Affine, ceil_div
from ranvier.graph.ops import Window
from ranvier.schedule.builder import runs
from ranvier.schedule.narrow.layer import Layer, Side
from ranvier.schedule.tiles import Sizes, Span, even, volume
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS


class Sharing(NamedTuple):
    """Each part of the array's rows takes a strip, and each part of its columns a group of that strip's rows."""

    stacked: int
    """The taps of so many sides lie across the partitions, with the channels. The others are steps of the sum."""
    height: int
    width: int
    """The size of one part of the array."""
    features: int
    overlaid: int
    """The groups in one part. Each product gives its features several times, and the next overwrites all but one."""

    @property
    def strips(self) -> int:
        return PARTITIONS // self.height

    @property
    def groups(self) -> int:
        return PARTITIONS // self.width * self.overlaid

    @property
    def is_dense(self) -> bool:
        """Whether no spare partitions lie between the groups."""
        return self.width in (self.overlaid * self.features, PARTITIONS)

    @property
    def repeats(self) -> int:
        """How often a part holds the features. Spare partitions repeat them, so that none holds garbage."""
        return ceil_div(self.width, self.features) if self.width < PARTITIONS else self.overlaid

    def first_partition(self, group: int) -> int:
        part, place = divmod(group, self.overlaid)
        return part * self.width + place * self.features

    def steps(self, layer: Layer) -> Sizes:
        return {side.tap: side.tap.extent for side in layer.sides[self.stacked :]}

    def is_opened(self, layer: Layer) -> bool:
        """Whether a product of zeros starts each bank's sum. A bank may hold only one, to which all parts then add."""
        return self.width < PARTITIONS and volume(self.steps(layer)) > 1


class Band(NamedTuple):
    """Rows of the result whose strips are all built alike."""

    rows: Span
    at_once: int
    in_a_group: int


def strips_of(side: Side, in_a_group: int, groups: int) -> list[tuple[int, int]]:
    """The rows that go in whole strips, and then those of each shorter strip, each with the rows of its groups.

    A row that pools the padding below is a strip by itself, since only a first group can be filled.
    """
    end = side.place.extent - bool(side.pool.high)
    rest = end % (groups * in_a_group)
    fewer = ceil_div(rest, groups) or 1
    last = rest % fewer
    return [(end - rest, in_a_group), (rest - last, fewer), (last, last), (side.place.extent - end, 1)]


def bands(side: Side, in_a_group: int, groups: int, together: int) -> Iterator[Band]:
    (start, _), *others = strips_of(side, in_a_group, groups)
    head, tail = side.edges()
    at_once = together * groups * in_a_group
    for run in runs(start, at_once, head=head, tail=max(0, tail - (side.place.extent - start))):
        yield Band(Span(Affine(run.start), run.count * run.size), run.size, in_a_group)
    for size, fewer in others:
        if size:
            yield Band(Span(Affine(start), size), size, fewer)
        start += size


def moving_tile(lines: Sizes) -> Sizes:
    """The lines of one matmul."""
    rows, columns = lines
    width = even(lines[columns], MATMUL_MOVING_MAX)
    return {rows: even(lines[rows], MATMUL_MOVING_MAX // width), columns: width}


def pools_at_once(layer: Layer, lines: Sizes) -> bool:
    """Whether each matmul gives whole windows that abut. With their rows set apart, one pattern then walks them all."""
    abut = all(side.pool == Window(side.pool.size, side.pool.size) for side in layer.sides)
    return layer.is_pooled and abut and moving_tile(lines)[layer.rows.line] % layer.rows.pool.size == 0
