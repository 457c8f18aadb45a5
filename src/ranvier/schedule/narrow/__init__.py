"""Convolutions of few channels over large images, and a pooling that follows one.

A matmul of such a layer would fill a corner of the array. So the image is cut into strips, and several lie on
different partitions, each beside its own rows of the array. The array's columns take different groups of a strip's
rows, which land in one bank and leave it together. No image is ever multiplied by a zero that the model lacks.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ranvier.base.affine import ZERO, Affine
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Axis, Load
from ranvier.machine.ir import Access, Engine, Matmul, Memory, Piece
from ranvier.schedule.builder import Builder, runs
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.halo import stage_halo
from ranvier.schedule.narrow.image import load_strip, zeros
from ranvier.schedule.narrow.layer import Layer
from ranvier.schedule.narrow.results import Results, Strip, repeated
from ranvier.schedule.narrow.strips import Band, Sharing, bands, moving_tile, own_columns
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import Box, Frame, Panel, Sizes, Span, box_of, even, sizes_text, tile_count, volume
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS

UNROLLED_ROUNDS = 2


class _Round(NamedTuple):
    """The strips that share the array, ready to be multiplied."""

    parts: list[Box]
    in_a_group: int
    images: list[Panel]
    weights: Panel


@dataclass(frozen=True)
class NarrowPlan:
    layer: Layer
    sharing: Sharing
    in_a_group: int
    """Rows of the result."""
    images: Sizes
    in_an_image: int
    """So many strips of each of these images are multiplied at once."""
    in_one_piece: bool
    rounds_in_a_piece: int
    """The batch is cut so that no piece needs a loop on the device, whose transfers are slow to issue."""
    estimated_ns: float

    def describe(self) -> str:
        sharing = self.sharing
        return (
            f"One matmul sums {sizes_text(self.layer.depth(sharing.stacked))} in {sharing.height} x {sharing.width} "
            f"of the array. A strip is {sharing.groups} x {self.in_a_group} of {self.layer.rows.place.name}."
        )

    def build(self, operands: Operands, budget: Budget) -> list[Piece]:
        layer = self.layer
        labels = dict.fromkeys(layer.batch, "b") | dict.fromkeys(layer.features, "m")
        for side in layer.sides:
            labels |= {side.place: "n", side.line: "n", side.tap: "k"}
        builder = Builder(layer.kernel, operands, budget, labels)
        if budget.target.separate_ports and all(layer.kernel.operands[number].home for number in layer.kernel.written):
            builder.filler = Engine.GPSIMD  # It has no stores to issue.
        if self.in_one_piece:
            for _ in builder.grid({}, {}):
                self._in_one_piece(builder)
            return builder.pieces
        for band, region in self._regions():
            for box in builder.grid(region, self._sizes(band)):
                self._multiply(builder, self._round(builder, box, band))
        return builder.pieces

    def _sizes(self, band: Band) -> Sizes:
        return dict.fromkeys(reversed(self.layer.batch), 1) | self.images | {self.layer.rows.place: band.at_once}

    def _in_one_piece(self, builder: Builder) -> None:
        """No loop's pipeline overlaps rounds that differ, so each of those is staged before the last is multiplied."""
        staged: list[_Round] = []
        for band, region in self._regions():
            sizes = self._sizes(band)
            if tile_count({axis: region[axis].size for axis in sizes}, sizes) <= UNROLLED_ROUNDS:
                for box in builder.cover(region, sizes, unroll=UNROLLED_ROUNDS):
                    staged.append(self._round(builder, box, band))
                    if staged[1:]:
                        self._multiply(builder, staged.pop(0))
                continue
            if staged:
                self._multiply(builder, staged.pop())
            for box in builder.cover(region, sizes):
                self._multiply(builder, self._round(builder, box, band))
        if staged:
            self._multiply(builder, staged.pop())

    def _regions(self) -> Iterator[tuple[Band, Box]]:
        """Shifted rows may overhang the tensor's ends, where they need more transfers. Those images are set apart."""
        layer, everything = self.layer, box_of(self.layer.kernel.axes)
        head, tail = layer.rows.edges()
        for band in bands(layer.rows, self.in_a_group, self.sharing.groups, self.in_an_image):
            region = everything | {layer.rows.place: band.rows}
            if not layer.batch:
                yield band, region
                continue
            start, axis = band.rows.start.constant, layer.batch[-1]
            is_top, is_bottom = start < head, start + band.rows.size > layer.rows.place.extent - tail
            ends = {"head": is_top, "tail": is_bottom} if self.sharing.stacked else {}
            for run in runs(axis.extent, self.images.get(axis, 1), **ends):
                most = max(1, self.rounds_in_a_piece * band.at_once // band.rows.size)
                end, step = run.start + run.count * run.size, even(run.count, most) * run.size
                for first in range(run.start, end, step):
                    yield band, region | {axis: Span(Affine(first), min(step, end - first))}

    def _round(self, builder: Builder, box: Box, band: Band) -> _Round:
        sharing = self.sharing
        weights = builder.once("weights", {}, lambda: self._weights(builder))
        sizes = dict.fromkeys(self.images, 1) | {self.layer.rows.place: sharing.groups * band.in_a_group}
        parts = list(builder.cover(box, sizes, unroll=sharing.strips))
        images = [self._image(builder, part, number * sharing.height) for number, part in enumerate(parts)]
        return _Round(parts, band.in_a_group, images, weights)

    def _multiply(self, builder: Builder, staged: _Round) -> None:
        layer, sharing, place = self.layer, self.sharing, self.layer.rows.place
        parts, in_a_group, images, weights = staged
        tile = dict.fromkeys(layer.features, 1) | layer.lanes
        for features in builder.cover(box_of(layer.features), tile):
            strips = [
                Strip(part | features | {place: Span(part[place].start, in_a_group)}, part[place].size // in_a_group)
                for part in parts
            ]
            results = [Results(builder, layer, sharing, strip) for strip in strips]
            lines = {layer.rows.line: Span(ZERO, layer.rows.line_count(in_a_group))}
            lines[layer.columns.line] = own_columns(layer.columns)
            for some in builder.cover(lines, moving_tile(layer, in_a_group)):
                self._tile(builder, weights.over(weights.box | features), some, strips, images, results)
            for each in results:
                each.store()

    def _weights(self, builder: Builder) -> Panel:
        """A copy beside each part of the array's rows."""
        layer, sharing = self.layer, self.sharing
        lanes, depth = repeated(layer, sharing), layer.depth(sharing.stacked)
        frame = Frame(box_of((*depth, *sharing.steps(layer), *layer.features, *lanes)), depth, tuple(lanes))
        op, _, dtype = layer.kernel.values[layer.weights]
        evaluator = Evaluator(builder)
        is_packed = isinstance(op, Load) and layer.kernel.operands[op.operand].packable
        if is_packed and volume(depth) == sharing.height and sharing.repeats == 1 and len(layer.features) == 1:
            copies = Axis("strip", sharing.strips)
            everywhere = Frame(box_of([copies]) | frame.box, {copies: copies.extent} | depth, frame.free)
            return evaluator.operand(layer.weights, everywhere, stationary=True)._replace(box=frame.box, lanes=depth)
        panel = builder.panel("weights", dtype, frame)
        evaluator.stage(layer.weights, frame, panel)
        for strip in range(1, sharing.strips):
            builder.copy(panel._replace(first_partition=strip * sharing.height), panel, frame.box, any_zero=True)
        return panel

    def _image(self, builder: Builder, part: Box, first_partition: int) -> Panel:
        layer = self.layer
        box = {axis: part[axis] for axis in layer.batch} | box_of(layer.depth(len(layer.sides)))
        box |= {
            layer.rows.line: layer.rows.lines(part[layer.rows.place]),
            layer.columns.line: own_columns(layer.columns),
        }
        if layer.plain_load:
            return load_strip(builder, layer, self.sharing, box, first_partition)
        return stage_halo(Evaluator(builder), layer.halo, layer.image, Frame(box, layer.depth(0), ()), first_partition)

    def _tile(
        self,
        builder: Builder,
        weights: Panel,
        lines: Box,
        strips: list[Strip],
        images: list[Panel],
        results: list[Results],
    ) -> None:
        """The same `lines` of every group. Neighbouring matmuls take different parts of the array, and so overlap."""
        layer, sharing, row = self.layer, self.sharing, self.layer.rows.line
        height, width = sharing.height % PARTITIONS, sharing.width % PARTITIONS
        firsts = [lines | {row: Span(image.box[row].start + lines[row].start, lines[row].size)} for image in images]
        frames = [each.frame(first) for each, first in zip(results, firsts, strict=True)]
        banks = [builder.panel("psum", DType.F32, frame, Memory.PSUM) for frame in frames]
        sums = [bank.access(frame) for bank, frame in zip(banks, frames, strict=True)]
        is_opened = sharing.is_opened(layer)
        for image, dst in zip(images, sums, strict=True) if is_opened else ():
            zero = zeros(builder, image.dtype, MATMUL_MOVING_MAX).buffer
            left, right = (
                Access(zero, zero.dtype, ZERO, ((1, count),), 1, Affine(image.first_partition))
                for count in (dst.partitions, dst.count)
            )
            builder.emit(Matmul(Engine.TENSOR, dst, left, right, ZERO, rows=height))
        steps, pitch = sharing.steps(layer), strips[0].box[layer.rows.place].size * layer.rows.pool.stride
        for step in builder.cover(box_of(steps), dict.fromkeys(steps, 1)):
            progress = Affine.combine([(span.start, 1) for span in step.values()], is_opened)
            stationary = weights.access(Frame(weights.box | step, weights.lanes, ()))
            for group in sorted(range(sharing.groups), key=lambda group: -(group % sharing.overlaid)):
                start = group // sharing.overlaid * sharing.width
                for strip, image, first, dst, each in zip(strips, images, firsts, sums, results, strict=True):
                    if group >= strip.groups:
                        continue
                    is_widest = (group + 1) % sharing.overlaid == 0
                    end = start + sharing.width if is_widest else sharing.first_partition(group) + each.features
                    count = min(end, dst.partitions) - start
                    box = image.box | step | first | {row: Span(first[row].start + group * pitch, first[row].size)}
                    left = stationary._replace(dims=((1, count),), first_partition=Affine(image.first_partition))
                    right = image.access(Frame(box, image.lanes, tuple(lines)))
                    part = dst._replace(partitions=count, first_partition=Affine(start))
                    builder.emit(Matmul(Engine.TENSOR, part, left, right, progress, columns=width, rows=height))
        for each, frame, bank in zip(results, frames, banks, strict=True):
            each.take(frame, bank)
