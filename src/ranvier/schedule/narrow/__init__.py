"""Convolutions of few channels over large images, and a pooling that follows one.

A matmul of such a layer would fill a corner of the array. So the image is cut into strips, and a round of them lies on
different partitions, each beside its own rows of the array. The array's columns take different groups of a strip's
rows, which land in one bank and leave it together. No image is ever multiplied by a zero that the model lacks.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ranvier.base.affine import ZERO, Affine
from ranvier.machine.ir import Engine, Piece
from ranvier.schedule.builder import Builder, runs
from ranvier.schedule.narrow.layer import Layer
from ranvier.schedule.narrow.products import multiply, stage_image, stage_weights
from ranvier.schedule.narrow.results import Results
from ranvier.schedule.narrow.strips import Sharing, bands, moving_tile
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import Box, Panel, Sizes, Span, box_of, even, sizes_text, tile_count

UNROLLED_ROUNDS = 2


class _Region(NamedTuple):
    """A part of the result whose rounds are all built alike."""

    box: Box
    round: Sizes
    in_a_group: int
    columns: list[Span]
    """Those of the strips that lie side by side."""

    @property
    def is_a_loop(self) -> bool:
        return tile_count({axis: self.box[axis].size for axis in self.round}, self.round) > UNROLLED_ROUNDS


class _Round(NamedTuple):
    """Strips that are ready to be multiplied."""

    parts: list[Box]
    in_a_group: int
    images: list[Panel]
    weights: Panel


@dataclass(frozen=True)
class NarrowPlan:
    layer: Layer
    sharing: Sharing
    group: Sizes
    """Its rows and columns of the result."""
    together: Sizes
    """The strips of one round, along each axis."""
    in_one_piece: bool
    rounds_in_a_piece: int
    """The batch is cut so that no piece needs a loop on the device, whose transfers are slow to issue."""
    estimated_ns: float

    def describe(self) -> str:
        sharing = self.sharing
        return (
            f"One matmul sums {sizes_text(self.layer.depth(sharing.stacked))} in {sharing.height} x {sharing.width} "
            f"of the array. A strip is {sharing.groups} times {sizes_text(self.group)}."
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
        for region in self._regions():
            for box in builder.grid(region.box, region.round):
                self._finish(builder, self._stage(builder, box, region))
        return builder.pieces

    def _in_one_piece(self, builder: Builder) -> None:
        """No loop's pipeline overlaps rounds that differ, so each of those is staged before the last is multiplied."""
        staged: list[_Round] = []
        regions = list(self._regions())
        for region in [region for region in regions if not region.is_a_loop]:
            for box in builder.cover(region.box, region.round, unroll=UNROLLED_ROUNDS):
                staged.append(self._stage(builder, box, region))
                if staged[1:]:
                    self._finish(builder, staged.pop(0))
        for last in staged:
            self._finish(builder, last)
        for region in [region for region in regions if region.is_a_loop]:
            for box in builder.cover(region.box, region.round):
                self._finish(builder, self._stage(builder, box, region))

    def _regions(self) -> Iterator[_Region]:
        """Where strips do not divide the columns, the last repeats a few of its neighbour's."""
        layer, (rows, columns) = self.layer, self.group
        width, abreast = self.group[columns], self.together.get(columns, 1)
        spans = [Span(Affine(min(start, columns.extent - width)), width) for start in range(0, columns.extent, width)]
        images = {axis: self.together.get(axis, 1) for axis in reversed(layer.batch)}
        for band in bands(layer.rows, self.group[rows], self.sharing.groups, self.together.get(rows, 1)):
            for batch in self._batches(band.rows, band.rows.size // band.at_once):
                box = box_of(layer.kernel.axes) | batch | {rows: band.rows}
                for first in range(0, len(spans), abreast):
                    yield _Region(box, images | {rows: band.at_once}, band.in_a_group, spans[first : first + abreast])

    def _batches(self, rows: Span, rounds: int) -> Iterator[Box]:
        """Shifted rows may overhang the tensor's ends, where they need another transfer. Those images are set apart."""
        layer, (head, tail), start = self.layer, self.layer.rows.edges(), rows.start.constant
        if not layer.batch:
            yield {}
            return
        axis = layer.batch[-1]
        ends = {"head": start < head, "tail": start + rows.size > layer.rows.place.extent - tail}
        for run in runs(axis.extent, self.together.get(axis, 1), **(ends if self.sharing.stacked else {})):
            end = run.start + run.count * run.size
            step = even(run.count, max(1, self.rounds_in_a_piece // rounds)) * run.size
            for first in range(run.start, end, step):
                yield {axis: Span(Affine(first), min(step, end - first))}

    def _stage(self, builder: Builder, box: Box, region: _Region) -> _Round:
        layer, sharing, (rows, columns) = self.layer, self.sharing, self.group
        weights = builder.once("weights", {}, lambda: stage_weights(builder, layer, sharing))
        sizes = dict.fromkeys(layer.batch, 1) | {rows: sharing.groups * region.in_a_group}
        whole_rows = builder.cover(box, sizes, unroll=sharing.strips)
        parts = [part | {columns: span} for part in whole_rows for span in region.columns]
        images = [
            stage_image(builder, layer, sharing, part, place * sharing.height) for place, part in enumerate(parts)
        ]
        return _Round(parts, region.in_a_group, images, weights)

    def _finish(self, builder: Builder, staged: _Round) -> None:
        layer, sharing, (parts, in_a_group, images, weights) = self.layer, self.sharing, staged
        lines = layer.lines(self.group | {layer.rows.place: in_a_group})
        for features in builder.cover(box_of(layer.features), dict.fromkeys(layer.features, 1) | layer.lanes):
            results = [Results(builder, layer, sharing, part | features, in_a_group) for part in parts]
            strips = list(zip(images, results, strict=True))
            for some in builder.cover({line: Span(ZERO, size) for line, size in lines.items()}, moving_tile(lines)):
                multiply(builder, layer, sharing, weights.over(weights.box | features), some, strips)
            for each in results:
                each.store()
