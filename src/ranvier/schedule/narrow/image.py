"""Loads a strip of an image straight to the partitions that multiply it, shifted for each tap that has its own.

Nothing is padded in HBM. A shifted row brings in its neighbour's ends, which are then set to zero.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ranvier.base.affine import ZERO, Affine, Dim, ceil_div, coalesce
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Axis, Load
from ranvier.machine.ir import CORE, Access, Allocate, Buffer, Dma, Engine, Memory, Memset
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.arithmetic import Arithmetic
from ranvier.schedule.builder.shared_bank import zeros
from ranvier.schedule.narrow.layer import Layer, Side
from ranvier.schedule.narrow.strips import Sharing
from ranvier.schedule.tiles import Box, Frame, Lanes, Panel, Span, box_of, coalesce_together

SPARE_SHARE = 0.25
"""So much of a row may be loaded for nothing, if that joins the rows into one run."""


class Reach(NamedTuple):
    """The elements that a partition holds along one side."""

    side: Side
    first: Affine
    """Where the first lies in the image, for the first tap."""
    step: int
    size: int
    spread: int
    """How much further on they lie for the last tap that has a partition."""

    def before(self, shift: int) -> int:
        """How many lie before the image, if all are shifted so."""
        return 0 if self.first.terms else min(self.size, max(0, ceil_div(-self.first.constant - shift, self.step)))

    def until(self, shift: int) -> int:
        left = self.side.inner.extent - self.first.constant - shift
        return self.size if self.first.terms else min(self.size, max(0, ceil_div(left, self.step)))

    @property
    def most_shifted(self) -> int:
        """For the last tap, on the second core."""
        return self.spread + self.side.core_step

    @property
    def loaded(self) -> range:
        return range(self.before(self.most_shifted), self.until(0))

    @property
    def first_loaded(self) -> Affine:
        return self.first + Affine.of(CORE, self.side.core_step) + self.loaded.start * self.step


def reaches(layer: Layer, stacked: int, rows: Span, columns: Span) -> tuple[Reach, Reach]:
    """For these lines of the convolution. Rows that a stride skips are left out, and such columns are not."""

    def reach(side: Side, lines: Span, is_stacked: bool, step: int) -> Reach:
        window = side.window
        spread = window.span - 1 if is_stacked else 0
        size = ((lines.size - 1) * window.stride + window.span - 1 - spread) // step + 1
        return Reach(side, lines.start * window.stride + -window.low, step, size, spread)

    row_step = layer.rows.window.stride if stacked else 1
    return reach(layer.rows, rows, stacked > 0, row_step), reach(layer.columns, columns, stacked > 1, 1)


def row_pitch(load: Load, rows: Reach, columns: Reach) -> tuple[int, int]:
    """The distance between rows on chip, and how much of each is loaded."""
    in_hbm = load.index.terms[rows.side.inner] * rows.step
    joins = len(columns.loaded) == columns.size <= in_hbm <= (1 + SPARE_SHARE) * columns.size
    return (in_hbm, in_hbm) if joins else (columns.size, len(columns.loaded))


def load_strip(builder: Builder, layer: Layer, sharing: Sharing, box: Box, first_partition: int) -> Panel:
    """`box` has the strip's image, its lines and all that is summed."""
    load, depth = layer.plain_load, layer.depth(sharing.stacked)
    assert load is not None
    rows, columns = reaches(layer, sharing.stacked, box[layer.rows.line], box[layer.columns.line])
    pitch, run = row_pitch(load, rows, columns)
    buffer = builder.buffer("strip", layer.kernel.values[layer.image].dtype, rows.size * pitch)
    held = box_of(depth) | {reach.side.inner: Span(ZERO, reach.size) for reach in (rows, columns)}
    strides = {layer.rows.inner: pitch, layer.columns.inner: 1}
    tile = Panel(buffer, buffer.dtype, held, depth, strides, ZERO, first_partition)
    if rows.loaded and columns.loaded:
        steps = pitch, rows.step * load.index.terms[layer.rows.inner]
        here, there = coalesce_together([[(step, len(rows.loaded)), (1, run)] for step in steps])
        near = tile.access(Frame(held, depth, ()), here)
        near = near._replace(offset=Affine(rows.loaded.start * pitch + columns.loaded.start))
        builder.emit(Dma(Engine.DMA, near, _source(builder, layer, load, box, (rows, columns), depth, there)))
    slid = {}
    for reach in rows, columns:
        _clear_padding(builder, tile, reach, sharing)
        side, unit = reach.side, strides[reach.side.inner]
        slid[side.line] = side.window.stride // reach.step * unit
        slid |= {} if side.tap in depth else {side.tap: side.window.dilation * unit}
    return tile._replace(box=box, strides=slid)


def _source(
    builder: Builder, layer: Layer, load: Load, box: Box, held: tuple[Reach, Reach], depth: Lanes, along: list[Dim]
) -> Access:
    """The strip in HBM. `along` is the walk of one partition."""
    steps, (rows, columns) = load.index.terms, (side.inner for side in layer.sides)
    corner = {axis: box[axis].start for axis in layer.batch} | dict.fromkeys((*layer.channels, rows, columns), ZERO)
    plane = load.index.substitute(corner) + Affine.of(CORE, load.core_step)
    start = plane + Affine.combine((reach.first_loaded, steps[reach.side.inner]) for reach in held)
    channels = next(((steps.get(axis, 0), axis.extent) for axis in layer.channels), (0, 1))
    taps = [(side.window.dilation * steps[side.inner], side.tap.extent) for side in layer.sides if side.tap in depth]
    buffer = builder.operands.own[load.operand]
    far = Access(buffer, buffer.dtype, start, (channels, *taps, *along))
    least, greatest = start.bounds()
    greatest += (layer.kernel.instances - 1) * layer.kernel.operands[load.operand].instance_step
    if least < 0 or greatest + _length(far.dims) > buffer.size:
        far = _with_margins(builder, far, plane, (rows.extent - 1) * steps[rows] + columns.extent)
    across = coalesce([*taps[:1], far.dims[0], *taps[1:]])
    return far._replace(dims=(*(across or [(1, 1)]), *(along or [(1, 1)])))


def _length(dims: Sequence[Dim]) -> int:
    return 1 + sum(stride * (count - 1) for stride, count in dims)


def _with_margins(builder: Builder, far: Access, plane: Affine, plane_length: int) -> Access:
    """The same walk, through a copy of what it takes from each channel's plane. What lies outside is never used."""
    (stride, channels), *within = far.dims
    start, length = far.offset - plane, _length(within)
    assert start.terms.keys() <= {CORE}, "a strip at the edge of an image is a run by itself"
    copied, wanted = min(length, plane_length), start.bounds()
    first, second = (min(max(0, each), plane_length - copied) for each in wanted)
    shifts = first - wanted[0], second - wanted[1]
    lead = max(0, -min(shifts))
    pitch = lead + max(length, max(shifts) + copied)
    scratch = Buffer(builder.operands.fresh_name("margins"), Memory.HBM, far.dtype, 0, channels * pitch, private=True)
    dst = Access(
        scratch,
        far.dtype,
        Affine.of(CORE, shifts[1] - shifts[0]) + (lead + shifts[0]),
        ((pitch, channels), (1, copied)),
    )
    src = far._replace(offset=plane + Affine.of(CORE, second - first) + first, dims=((stride, channels), (1, copied)))
    builder.emit(Allocate(scratch))
    builder.emit(Dma(Engine.DMA, dst, src))
    return Access(scratch, far.dtype, Affine(lead), ((pitch, channels), *within))


def _clear_padding(builder: Builder, tile: Panel, reach: Reach, sharing: Sharing) -> None:
    """What is padding for every tap is filled, and what is so for some is masked."""
    loaded = reach.loaded
    for _, ends, frame in _ends(tile, reach, range(loaded.start), range(loaded.stop, reach.size)):
        builder.emit(Memset(builder.filler, ends.access(frame), 0.0))
    early = range(loaded.start, min(loaded.stop, reach.before(0)))
    late = range(max(loaded.start, reach.until(reach.most_shifted)), loaded.stop)
    side = reach.side
    if side.tap == next(iter(tile.lanes), None) and not side.core_step:
        for place in early:
            above = ceil_div(-reach.first.constant - place * reach.step, side.window.dilation)
            builder.copy(tile, 0.0, tile.box | {side.tap: Span(ZERO, above), side.inner: Span(Affine(place), 1)})
        early = range(0)
    for some, ends, frame in _ends(tile, reach, early, late):
        tests = [(each, Chip.LESS if each is early else Chip.GREATER_EQUAL) for each in some]
        zero, mask = (
            each._replace(box=frame.box, lanes=tile.lanes, first_partition=tile.first_partition)
            for each in (zeros(builder, tile.dtype, 1), _mask(builder, frame, reach, tests, sharing))
        )
        Arithmetic(builder, frame).copy_where(ends, zero, mask)


def _ends(tile: Panel, reach: Reach, first: range, last: range) -> Iterator[tuple[list[range], Panel, Frame]]:
    """Two stretches along one side. If they are equally long, one instruction takes both."""
    inner, (rows, columns) = reach.side.inner, tile.strides
    for some in [[first, last]] if len(first) == len(last) and first.stop <= last.start else [[first], [last]]:
        if some[0]:
            axis, step = Axis("end", len(some)), (some[-1].start - some[0].start) * tile.strides[inner]
            box = tile.box | {inner: Span(Affine(some[0].start), len(some[0]))} | box_of([axis])
            ends = tile._replace(box=box, strides=tile.strides | {axis: step}, offset=tile.start(box))
            yield some, ends, Frame(box, tile.lanes, (rows, axis, columns))


def _mask(builder: Builder, frame: Frame, reach: Reach, ends: list[tuple[range, Chip]], sharing: Sharing) -> Panel:
    """Which elements of each end lie outside the image, for every part of the array's rows."""
    side, lanes, (_, axis, _) = reach.side, frame.lanes, frame.free
    one = Frame(box_of(lanes) | {side.inner: Span(ZERO, len(ends[0][0]))}, lanes, (side.inner,))
    starts = tuple((reach.first.constant + each.start * reach.step, test) for each, test in ends)

    def make() -> Panel:
        offsets = builder.panel("offsets", DType.S32, one)
        mask = builder.panel("padding", DType.U8, Frame(one.box | box_of([axis]), lanes, (axis, side.inner)))
        index = Affine(0, {side.inner: reach.step} | ({side.tap: side.window.dilation} if side.tap in lanes else {}))
        Arithmetic(builder, one).count(offsets, index, side.core_step)
        for number, (start, test) in enumerate(starts):
            end = Arithmetic(builder, one._replace(box=one.box | {axis: Span(Affine(number), 1)}))
            end.binary(mask, test, offsets, (0 if test is Chip.LESS else side.inner.extent) - start)
        for strip in range(1, sharing.strips):
            builder.copy(mask._replace(first_partition=strip * sharing.height), mask, mask.box)
        return mask

    return builder.once(("padding", *one.box.items(), starts), {}, make)
