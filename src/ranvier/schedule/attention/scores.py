"""Computes a group of queries' scores against some keys, and the largest of each row."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

from ranvier.base.affine import Affine, ceil_div
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.graph.ranges import LARGEST
from ranvier.kernel.ir import Axis
from ranvier.machine.ir import (
    AffineSelect,
    Engine,
    Memory,
    Memset,
    RangeSelect,
    whole,
)
from ranvier.schedule.attention.band import Band, scale_of
from ranvier.schedule.attention.biases import Biases, Linear
from ranvier.schedule.builder.arithmetic import Arithmetic, Step
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.contraction import multiply
from ranvier.schedule.tiles import (
    Box,
    Frame,
    Panel,
    Sizes,
    Span,
    aligned,
    box_of,
    extents,
    fill,
    sizes_of,
    tile_count,
    volume,
)
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, PATTERN_FREE_DIMS

if TYPE_CHECKING:
    from ranvier.schedule.attention import AttentionPlan

BANKS = 3
"""For one tile of scores. Two such tiles leave two banks of PSUM for the results."""
_MASKED_KEYS = BANKS * MATMUL_MOVING_MAX


def tile_number(box: Box, within: Box, tile: Sizes) -> Affine:
    """Which of the tiles of `within` this is."""
    place = Affine()
    for axis, size in tile.items():
        place = place * ceil_div(within[axis].size, size) + (box[axis].start - within[axis].start).exactly_over(size)
    return place


class Scores(NamedTuple):
    values: Panel
    peak: Panel
    """The largest of each row."""
    is_offset: bool = False
    """Whether that is already negated, and no more than `LARGEST`."""


class Scorer:
    def __init__(self, plan: AttentionPlan, evaluator: Evaluator) -> None:
        self.plan, self.builder, self.kernel, self.evaluator = plan, evaluator.builder, plan.kernel, evaluator
        self.scores = self.kernel.values[self.kernel.reductions[-1]].args[0]
        self.row_tile = {axis: plan.lanes.get(axis, 1) for axis in plan.block if axis not in plan.width}
        self.key_tile = {axis: 1 for axis in plan.key_block if axis not in plan.key_tile} | plan.key_tile
        self.score_tile = self.key_tile
        """Scores leave PSUM several banks at a time where those are gapless, which saves on the cost of issuing.

        One tile of PSUM may hold only one sum of several steps.
        """
        scoring = plan.scoring
        self.one_step = scoring is None or (tile_count(extents(scoring.summed), scoring.depth) == 1 and not plan.form)
        if volume(plan.key_tile) == MATMUL_MOVING_MAX and self.one_step:
            first = next(iter(plan.key_tile))
            self.score_tile = self.key_tile | {first: BANKS * plan.key_tile[first]}
        self.biases = Biases(evaluator, plan.form or Linear(1, (), ()), plan.lanes, tuple(plan.key_block))
        self.resident: Box | None = None
        """Under a band, the keys that are on chip, of which each tile of queries meets some."""
        self.scale = None
        """If scores leave PSUM unscaled, and masked by the same instruction, what the exponential scales them by."""
        if (
            plan.band
            and plan.band.unmasked is not None
            and scoring
            and self.one_step
            and self.builder.target.range_select
        ):
            self.scale = scale_of(self.kernel, plan.band.unmasked, scoring.product)

    def rows(self, box: Box) -> Frame:
        return Frame({axis: box[axis] for axis in self.row_tile}, self.plan.lanes, ())

    def held(self, keys: Box) -> Box:
        """The keys that are on chip while these are worked on."""
        return self.resident or keys

    def score(self, block: Box, frame: Frame, keys: Box) -> Scores:
        return (self._raw if self.scale else self._scaled)(block, frame, keys)

    def _stretches(self, rows: Box, keys: Box) -> list[tuple[Box, bool]]:
        """The keys in parts, and whether the edge of a band runs through each."""
        band = self.plan.band
        if band is None or band.unmasked is None:
            return [(keys, False)]
        (start, size), (first, count) = keys[band.key], rows[band.query]
        clear = band.keys(first.constant, first.constant + count - 1, by_all=True) or range(start.constant, 0)
        begin, stop = start.constant, start.constant + size
        cuts = [min(stop, max(begin, cut)) for cut in (begin, clear.start, clear.start + len(clear), stop)]
        spans = [Span(Affine(begin), end - begin) for begin, end in pairwise(cuts)]
        return [({band.key: span}, place != 1) for place, span in enumerate(spans) if span.size]

    def _mask(self, scores: Panel, part: Frame, band: Band) -> None:
        (key, length), (query, count) = part.box[band.key], part.box[band.query]
        tile, ahead = scores.access(part), key - query
        if ahead.bounds()[0] - (count - 1) < band.low:
            self.builder.emit(AffineSelect(Engine.GPSIMD, tile, ahead + -band.low, ((1, length),), -1, tile, -math.inf))
        if ahead.bounds()[1] + length - 1 > band.high:
            start = ahead * -1 + band.high
            self.builder.emit(AffineSelect(Engine.GPSIMD, tile, start, ((-1, length),), 1, tile, -math.inf))

    def _scaled(self, block: Box, frame: Frame, keys: Box) -> Scores:
        builder, plan, rows = self.builder, self.plan, self.rows(frame.box)
        dtype = self.kernel.values[self.scores].dtype
        scores = builder.panel("scores", dtype if dtype.bytes > 1 else DType.F32, frame)
        stretches = self._stretches(rows.box, keys)
        counts = [tile_count(sizes_of(some), self.score_tile) for some, _ in stretches]
        each = Axis("tiles", sum(counts) + (sum(counts) > 1))
        peaks = builder.panel("peaks", DType.F32, Frame(rows.box | box_of([each]), plan.lanes, (each,)))
        by_row = peaks._replace(strides={axis: stride for axis, stride in peaks.strides.items() if axis != each})
        if each.extent > 1:  # One more place bounds the maximum. GpSimd has the time to fill it.
            builder.emit(Memset(Engine.GPSIMD, whole(peaks.buffer, rows.partitions), -LARGEST))
        value = self.scores if plan.band is None or plan.band.unmasked is None else plan.band.unmasked
        for (some, is_edge), before in zip(stretches, accumulate(counts, initial=0), strict=False):
            for part, sums in self._scored_tiles(block, frame.box | some, some):
                peak = by_row._replace(offset=tile_number(part.box, some, self.score_tile) + before)
                self.evaluator.block = frame.box if plan.band else block | keys
                if plan.form and sums:
                    steps = [Step(Chip.MULTIPLY, plan.form.late_scale)]
                    Arithmetic(builder, part).with_scalars(scores, sums, steps, peak)
                    continue
                one_row = len(part.free) == len(plan.key_tile)
                has_peak = self.evaluator.write(value, part, scores, peak if one_row and not is_edge else None)
                if is_edge and plan.band:
                    self._mask(scores, part, plan.band)
                if not has_peak:
                    Arithmetic(builder, part).reduce(peak, Chip.MAXIMUM, scores, len(plan.key_tile))
        if each.extent == 1:
            return Scores(scores, by_row)
        return Scores(scores, self._largest(rows, peaks, each, negated=True), is_offset=True)

    def _raw(self, block: Box, frame: Frame, keys: Box) -> Scores:
        """As `_scaled`, for a band that one instruction can mask, and without their scale."""
        builder, band, lanes, rows = self.builder, self.plan.band, self.plan.lanes, self.rows(frame.box)
        assert band is not None

        def bound(distance: int) -> Panel:
            def make() -> Panel:
                first = Frame({band.query: Span(Affine(), PARTITIONS)}, lanes, ())
                column = builder.panel("bound", DType.F32, first)
                Arithmetic(builder, first).count(column, Affine.of(band.query) + (distance + band.query.extent), 0)
                return column

            return builder.once(("bound", distance), {}, make)

        scores, bounds = builder.panel("scores", DType.F32, frame), (bound(band.low), bound(band.high))
        each = Axis("tiles", ceil_div(keys[band.key].size, _MASKED_KEYS))
        peaks = builder.panel("peaks", DType.F32, Frame(rows.box | box_of([each]), lanes, (each,)))
        by_row = peaks._replace(strides={})
        tiles = self._products(block, frame.box, keys, {band.key: _MASKED_KEYS}, unroll=each.extent)
        for number, (part, product) in enumerate(tiles):
            low, high = (column.access(rows) for column in bounds)
            start = (part.box[band.key].start - part.box[band.query].start).constant + band.query.extent
            peak = by_row._replace(offset=Affine(number)).access(rows)
            masked, unmasked = aligned(part, scores, product)
            builder.emit(RangeSelect(Engine.VECTOR, masked, unmasked, start, low, high, peak))
        return Scores(scores, self._largest(rows, peaks, each) if each.extent > 1 else by_row)

    def _largest(self, rows: Frame, peaks: Panel, each: Axis, *, negated: bool = False) -> Panel:
        peak = self.builder.panel("peak", DType.F32, rows)
        for box in self.builder.cover(peaks.box, self.row_tile):
            Arithmetic(self.builder, Frame(box, rows.lanes, (each,))).reduce(
                peak, Chip.MAXIMUM, peaks, 1, negated=negated
            )
        return peak

    def _heads_at_once(self, box: Box, keys: Box) -> Sizes:
        """Short rows of several heads share a bank, and so one instruction."""
        plan, length = self.plan, volume(sizes_of(keys))
        if not self.one_step or length != volume(plan.key_tile) or length > PARTITIONS:
            return {}
        assert plan.scoring is not None
        heads = self.heads_in_a_bank(box, length, len(plan.key_tile))
        return heads if heads.keys() <= set(self.kernel.axes_of[plan.scoring.product]) else {}

    def heads_in_a_bank(self, box: Box, length: int, dims: int) -> Sizes:
        """As many heads as fill a bank, if each has `length` elements in `dims` dimensions."""
        heads = [axis for axis in reversed(self.row_tile) if axis not in self.plan.lanes]
        return fill(heads, sizes_of(box), MATMUL_MOVING_MAX // length, most=min(2, PATTERN_FREE_DIMS - dims))

    def _scored_tiles(self, block: Box, box: Box, keys: Box) -> Iterator[tuple[Frame, Panel | None]]:
        """Each tile of scores, with its dot of queries and keys computed if it has one."""
        plan = self.plan
        if plan.scoring is None:
            parts = self.builder.cover(box, self.row_tile | self.score_tile)
            yield from ((Frame(part, plan.lanes, tuple(plan.key_tile)), None) for part in parts)
            return
        for frame, product in self._products(block, box, keys, self.score_tile):
            self.evaluator.bind(plan.scoring.product, frame, product)
            yield frame, product

    def _products(self, block: Box, box: Box, keys: Box, tile: Sizes, unroll: int = 1) -> Iterator[tuple[Frame, Panel]]:
        builder, plan, scoring, free = self.builder, self.plan, self.plan.scoring, tuple(self.plan.key_tile)
        assert scoring is not None
        summed = box_of(scoring.summed)
        held = Frame(block | self.held(keys) | summed, scoring.depth, free)
        matched = self.evaluator.operand(scoring.keys, held, stationary=False)
        queries = self.biases.queries(scoring, held._replace(free=tuple(plan.lanes)))
        heads = self._heads_at_once(box, keys)
        for part in builder.cover(box, self.row_tile | tile | heads, unroll=unroll):
            frame = Frame(part, plan.lanes, (*heads, *free))
            product = builder.panel("products", DType.F32, frame, Memory.PSUM)
            for bank in builder.cover(part, self.row_tile | self.key_tile):
                multiply(builder, queries, matched, Frame(bank, plan.lanes, free), summed, product)
            self.biases.add(block, part, product.access(frame))
            yield frame, product
