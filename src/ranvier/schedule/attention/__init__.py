"""Attention with its scores kept on chip: queries across partitions, keys along them, and a softmax that runs online
when the keys come in more than one block."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ranvier.base.affine import Affine, ceil_div
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Attend, Axes, Axis, Kernel
from ranvier.machine.ir import (
    Access,
    AffineSelect,
    Engine,
    Memory,
    Piece,
    RangeSelect,
    Stage,
    TensorScalar,
)
from ranvier.schedule.attention.band import Band, scale_of
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.arithmetic import Arithmetic, Step
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.transfer import close_store, open_store
from ranvier.schedule.builder.transpose import transpose, transpose_by_dma
from ranvier.schedule.contraction import multiply
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import (
    Box,
    Frame,
    Lanes,
    Panel,
    Sizes,
    Span,
    aligned,
    box_of,
    extents,
    fill,
    sizes_of,
    sizes_text,
    tile_count,
    volume,
)
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, PATTERN_FREE_DIMS

LARGEST = float(np.finfo(np.float32).max)
TOTALLED_TILES_MAX = 4
_MASKED_KEYS = 3 * MATMUL_MOVING_MAX
"""Two such tiles leave two banks of PSUM for the results."""
_DONE = object()
TINY = float(np.finfo(np.float32).tiny)


class Scoring(NamedTuple):
    """The dot from which scores are made."""

    product: int
    queries: int
    keys: int
    summed: Axes
    depth: Lanes


@dataclass(frozen=True)
class AttentionPlan:
    kernel: Kernel
    scoring: Scoring | None
    lanes: Lanes
    """Queries."""
    width: Sizes
    """The part of each value that one matmul takes."""
    key_tile: Sizes
    key_lanes: Lanes
    key_block: Sizes
    item: Sizes
    block: Sizes
    group: Sizes
    """The tiles of queries that go through each phase together, sharing the instructions on their statistics."""
    turns_by_dma: bool
    band: Band | None
    """If there is one, a block is all the queries of a head, and each tile of them meets only its own keys."""
    estimated_ns: float

    @property
    def single_pass(self) -> bool:
        return all(size == axis.extent for axis, size in self.key_block.items())

    def describe(self) -> str:
        return (
            f"{sizes_text(self.lanes)} lie across the partitions, and meet {sizes_text(self.key_block)} at once. "
            f"A block is {sizes_text(self.block)}."
        )

    def build(self, operands: Operands, budget: Budget) -> list[Piece]:
        labels = dict.fromkeys(self.kernel.axes, "head") | dict.fromkeys(self.lanes, "query")
        if self.band and self.turns_by_dma:  # A whole head's keys would hold up the queue that transposes its weights.
            budget = replace(budget, turning_loads=False)
        builder = Builder(self.kernel, operands, budget, labels | dict.fromkeys(self.key_block, "key"))
        attention = _Attention(self, builder)
        for item in builder.grid(box_of(self.kernel.axes), self.item):
            attention.evaluator.item = item | box_of(self.key_block) if self.single_pass else item
            for block in builder.cover(item, self.block):
                if self.band:
                    attention.banded(block, self.band)
                else:
                    attention.block(block)
        return builder.pieces


class _Weights(NamedTuple):
    """For each query, over some keys."""

    offset: Panel
    """The largest score, negated."""
    total: Panel | None
    """None if the Tensor engine is to work it out."""
    mixed: Panel
    """The exponentials with keys across partitions, or, summed over all keys so far, the values that they weight."""


def _number(box: Box, within: Box, tile: Sizes) -> Affine:
    """Which of the tiles of `within` this is."""
    place = Affine()
    for axis, size in tile.items():
        place = place * ceil_div(within[axis].size, size) + (box[axis].start - within[axis].start).exactly_over(size)
    return place


def _make_finite(builder: Builder, weights: Panel) -> None:
    """Clears the top bit of each exponent, which no value below 2 has. A NaN lives on in its own query's total."""
    size = weights.buffer.size * weights.dtype.bytes
    # The last tile of queries may be short, so no word may hold weights of two tiles.
    pitches = [weights.strides.get(axis, 0) * weights.dtype.bytes for axis in weights.lanes]
    if any(length % 4 for length in (size, *pitches)):
        dtype, mask = DType.U16, 0xBFFF
    else:
        dtype, mask = DType.U32, 0xBFFFBFFF if weights.dtype.bytes == 2 else 0xBFFFFFFF
    bits = Access(
        weights.buffer, dtype, Affine(), ((1, size // dtype.bytes),), Frame(weights.box, weights.lanes, ()).partitions
    )
    builder.emit(TensorScalar(Engine.VECTOR, bits, bits, (Stage(Chip.BITWISE_AND, mask),)))


class _Attention:
    def __init__(self, plan: AttentionPlan, builder: Builder) -> None:
        self.plan, self.builder, self.kernel, self.evaluator = plan, builder, plan.kernel, Evaluator(builder)
        self.number = self.kernel.reductions[-1]
        op, (self.scores, self.values), _ = self.kernel.values[self.number]
        assert isinstance(op, Attend)
        self.op = op
        self.row_tile = {axis: plan.lanes.get(axis, 1) for axis in plan.block if axis not in plan.width}
        self.key_tile = {axis: 1 for axis in plan.key_block if axis not in plan.key_tile} | plan.key_tile
        self.score_tile = self.key_tile
        """Scores leave PSUM two banks at a time where those are gapless, which halves the cost of issuing.

        One tile of PSUM may hold only one sum of several steps.
        """
        scoring = plan.scoring
        self.one_step = scoring is None or tile_count(extents(scoring.summed), scoring.depth) == 1
        if volume(plan.key_tile) == MATMUL_MOVING_MAX and self.one_step:
            first = next(iter(plan.key_tile))
            self.score_tile = self.key_tile | {first: 2 * plan.key_tile[first]}
        self.scale = None
        """If scores leave PSUM unscaled, and masked by the same instruction, what the exponential scales them by."""
        if plan.band and plan.band.unmasked is not None and scoring and self.one_step and builder.target.range_select:
            self.scale = scale_of(self.kernel, plan.band.unmasked, scoring.product)
        self.short = tile_count(extents(plan.key_block), plan.key_lanes) == 1
        """Whether one matmul sums over all the keys, so that several heads can share a bank."""
        few_keys = tile_count(extents(plan.key_block), plan.key_lanes) <= TOTALLED_TILES_MAX
        self.totals_by_tensor = (
            plan.single_pass and not plan.band and few_keys and builder.target.exact_tensor_transpose
        )
        """A product with ones is quicker than reading a sum out of Scalar, for each short row."""

    def _rows(self, box: Box) -> Frame:
        return Frame({axis: box[axis] for axis in self.row_tile}, self.plan.lanes, ())

    def _wide(self, box: Box) -> Frame:
        return Frame(box, self.plan.lanes, tuple(self.plan.width))

    def block(self, block: Box) -> None:
        builder, plan, keys = self.builder, self.plan, box_of(self.plan.key_block)
        running = None if plan.single_pass else self._online(block, keys)
        results = [open_store(builder, store, block, plan.lanes) for store in self.kernel.stores]
        for group in builder.cover(block, plan.block if running else plan.group):
            weights = running or self._weigh(block, group, keys, None)
            self._finish(block, group, keys, weights, results)
        for store, result in zip(self.kernel.stores, results, strict=True):
            close_store(builder, store, result)

    def _finish(self, block: Box, group: Box, keys: Box, weights: _Weights, results: list[Panel]) -> None:
        plan = self.plan
        scale = self._reciprocals(group, self._positive(group, weights.total or self._totals(group, weights.mixed)))
        heads = self._heads_in_a_bank(group, volume(plan.width), len(plan.width)) if self.short else {}
        for box in self.builder.cover(group, self.row_tile | heads):
            frame = Frame(box, plan.lanes, (*heads, *plan.width))
            mixed = self._mix(block, frame, keys, weights.mixed) if plan.single_pass else weights.mixed
            self._write(block, frame, mixed, scale, results)

    def _write(self, block: Box, frame: Frame, mixed: Panel, scale: Panel, results: list[Panel]) -> None:
        self.evaluator.block = block
        self.evaluator.bind(self.number, frame, mixed, Step(Chip.MULTIPLY, scale))
        for store, result in zip(self.kernel.stores, results, strict=True):
            self.evaluator.write_store(store, frame, result)

    def banded(self, block: Box, band: Band) -> None:
        """No two tiles of queries are alike, so there is no loop to pipeline. Each phase lags by a tile instead."""
        builder = self.builder
        results = [open_store(builder, store, block, self.plan.lanes) for store in self.kernel.stores]
        groups = builder.cover(block, self.plan.lanes, unroll=band.query.extent)
        begun: list[Iterator[None]] = []
        # The shortest rows come last, since the next head waits for them to drain.
        for group, seen in sorted(zip(groups, band.rows(), strict=True), key=lambda pair: -len(pair[1])):
            begun.append(self._phases(block, group, {band.key: Span(Affine(seen.start), len(seen))}, results))
            begun = [phases for phases in begun if next(phases, _DONE) is not _DONE]
        while begun:
            begun = [phases for phases in begun if next(phases, _DONE) is not _DONE]
        for store, result in zip(self.kernel.stores, results, strict=True):
            close_store(builder, store, result)

    def _phases(self, block: Box, group: Box, keys: Box, results: list[Panel]) -> Iterator[None]:
        frame = Frame(self._rows(group).box | keys, self.plan.lanes, tuple(self.key_tile))
        scores, peak = (self._raw_scores if self.scale else self._score)(block, frame, keys)
        yield
        exponentials, total = self._exponentials(frame, scores, self._offset(frame, peak, None))
        assert total is not None
        if not self.plan.turns_by_dma:
            yield
        turned = self._turned(exponentials)
        yield
        total = self._positive(group, total)
        yield
        scale = self._reciprocals(group, total)
        mixed = self._mix(block, self._wide(group), keys, turned)
        yield
        self._write(block, self._wide(group), mixed, scale, results)

    def _totals(self, group: Box, weights: Panel) -> Panel:
        builder, keys = self.builder, box_of(self.plan.key_block)
        ones = builder.constant(1.0, weights.dtype, self.plan.key_lanes)
        rows, tile = self._rows(group), {axis: self.plan.key_lanes.get(axis, 1) for axis in keys}
        each = Axis("tiles", tile_count(sizes_of(keys), tile))
        parts = builder.panel("totals", DType.F32, Frame(rows.box | box_of([each]), rows.lanes, (each,)), Memory.PSUM)
        by_row = parts._replace(strides={axis: stride for axis, stride in parts.strides.items() if axis != each})
        for box in builder.cover(rows.box | keys, self.row_tile | tile):
            some = {axis: box[axis] for axis in keys}
            multiply(builder, weights, ones, self._rows(box), some, by_row._replace(offset=_number(box, keys, tile)))
        if each.extent == 1:
            return by_row
        totals = builder.panel("total", DType.F32, rows)
        for frame in builder.frames(rows.box, rows.lanes, totals, most=PATTERN_FREE_DIMS - 1):
            wide = Frame(frame.box | box_of([each]), frame.lanes, (*frame.free, each))
            Arithmetic(builder, wide).reduce(totals, Chip.ADD, parts, 1)
        return totals

    def _positive(self, group: Box, totals: Panel) -> Panel:
        """A wholly masked row's total is 0, and any other is about 1 or more."""
        if not self.op.zero_masked_rows:
            return totals
        result = self.builder.panel("positive", DType.F32, self._rows(group))
        for frame in self.builder.frames(result.box, self.plan.lanes, result):
            Arithmetic(self.builder, frame).binary(result, Chip.ADD, totals, TINY)
        return result

    def _reciprocals(self, group: Box, totals: Panel) -> Panel:
        scale = self.builder.panel("scale", DType.F32, self._rows(group))
        for frame in self.builder.frames(scale.box, self.plan.lanes, scale):
            Arithmetic(self.builder, frame).reciprocal(scale, totals)
        return scale

    def _online(self, block: Box, keys: Box) -> _Weights:
        builder = self.builder
        offset, total = (builder.panel(name, DType.F32, self._rows(block)) for name in ("offset", "total"))
        running = _Weights(offset, total, builder.panel("mixed", DType.F32, self._wide(block)))
        for panel, start in (offset, LARGEST), (total, 0.0), (running.mixed, 0.0):
            builder.copy(panel, start, panel.box)
        for some in builder.cover(keys, self.plan.key_block):
            for box in builder.cover(block, self.row_tile):
                rows, new = self._rows(box), self._weigh(block, box, some, running.offset)
                emit, decay = Arithmetic(builder, rows), builder.panel("decay", DType.F32, rows)
                emit.activate(decay, Chip.EXP, running.offset, scale=-1.0, bias=new.offset)
                builder.copy(running.offset, new.offset, rows.box)
                decayed = Step(Chip.MULTIPLY, decay)
                assert new.total is not None
                emit.with_scalars(total, total, [decayed, Step(Chip.ADD, new.total)])
                mixed = self._mix(block, self._wide(box), some, new.mixed)
                Arithmetic(builder, self._wide(box)).binary(running.mixed, Chip.ADD, running.mixed, mixed, decayed)
        return running

    def _mix(self, block: Box, frame: Frame, keys: Box, weights: Panel) -> Panel:
        values = self._values(block, keys)
        mixed = self.builder.panel("mixed", DType.F32, frame, Memory.PSUM)
        for box in self.builder.cover(frame.box, self.row_tile):
            multiply(self.builder, weights, values, self._wide(box), keys, mixed)
        return mixed

    def _held(self, keys: Box) -> Box:
        """The keys that are on chip while these are worked on."""
        return box_of(keys) if self.plan.band else keys

    def _values(self, block: Box, keys: Box) -> Panel:
        frame = Frame(block | self._held(keys), self.plan.key_lanes, tuple(self.plan.width))
        return self.evaluator.operand(self.values, frame, stationary=False)

    def _weigh(self, block: Box, group: Box, keys: Box, earlier: Panel | None) -> _Weights:
        """The exponentials of a group of queries' scores against one block of keys."""
        frame = Frame(self._rows(group).box | keys, self.plan.lanes, tuple(self.key_tile))
        scores, peak = self._score(block, frame, keys)
        offset = self._offset(frame, peak, earlier)
        exponentials, total = self._exponentials(frame, scores, offset)
        return _Weights(offset, total, self._turned(exponentials))

    def _offset(self, frame: Frame, peak: Panel, earlier: Panel | None) -> Panel:
        """A block may be wholly masked, so the maximum is kept finite: -inf minus -inf would be NaN."""
        builder, rows = self.builder, self._rows(frame.box)
        offset = builder.panel("offset", DType.F32, rows)
        steps = [Step(Chip.MULTIPLY, -1.0), Step(Chip.MINIMUM, earlier or LARGEST)]
        if self.scale:  # Masked scores are finite here, and must stay far below the offset.
            steps = [Step(Chip.MULTIPLY, -self.scale), Step(Chip.MINIMUM, self.scale * LARGEST / 2)]
        for part in builder.frames(rows.box, rows.lanes, offset):
            Arithmetic(builder, part).with_scalars(offset, peak, steps)
        return offset

    def _exponentials(self, frame: Frame, scores: Panel, offset: Panel) -> tuple[Panel, Panel | None]:
        builder = self.builder
        total = None if self.totals_by_tensor else builder.panel("total", DType.F32, self._rows(frame.box))
        weights = builder.panel("exp", self.kernel.values[self.values].dtype, frame)
        for box in builder.cover(frame.box, self.row_tile):
            Arithmetic(builder, frame._replace(box=box)).activate(weights, Chip.EXP, scores, self.scale, offset, total)
        return weights, total

    def _turned(self, weights: Panel) -> Panel:
        builder, plan = self.builder, self.plan
        if not builder.target.exact_tensor_transpose and weights.dtype.bytes > 1:
            _make_finite(builder, weights)
        across = Frame(weights.box, plan.key_lanes, tuple(plan.lanes))
        if plan.turns_by_dma:
            return transpose_by_dma(builder, weights, across)
        return transpose(builder, weights, across, finite=True, unroll=4)

    def _stretches(self, rows: Box, keys: Box) -> list[tuple[Box, bool]]:
        """The keys in parts, and whether the edge of a band runs through each."""
        band = self.plan.band
        if band is None or band.unmasked is None:
            return [(keys, False)]
        (start, size), (first, count) = keys[band.key], rows[band.query]
        clear = band.keys(first.constant, first.constant + count - 1, by_all=True) or range(start.constant, 0)
        cuts = start.constant, clear.start, clear.start + len(clear), start.constant + size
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

    def _score(self, block: Box, frame: Frame, keys: Box) -> tuple[Panel, Panel]:
        """The scores, and the largest for each query."""
        builder, plan, rows = self.builder, self.plan, self._rows(frame.box)
        dtype = self.kernel.values[self.scores].dtype
        scores = builder.panel("scores", dtype if dtype.bytes > 1 else DType.F32, frame)
        stretches = self._stretches(rows.box, keys)
        counts = [tile_count(sizes_of(some), self.score_tile) for some, _ in stretches]
        each = Axis("tiles", sum(counts))
        peaks = builder.panel("peaks", DType.F32, Frame(rows.box | box_of([each]), plan.lanes, (each,)))
        by_row = peaks._replace(strides={axis: stride for axis, stride in peaks.strides.items() if axis != each})
        value = self.scores if plan.band is None or plan.band.unmasked is None else plan.band.unmasked
        for (some, is_edge), before in zip(stretches, accumulate(counts, initial=0), strict=False):
            for part in self._scored_tiles(block, frame.box | some, some):
                peak = by_row._replace(offset=_number(part.box, some, self.score_tile) + before)
                self.evaluator.block = frame.box if plan.band else block | keys
                one_row = len(part.free) == len(plan.key_tile)
                has_peak = self.evaluator.write(value, part, scores, peak if one_row and not is_edge else None)
                if is_edge and plan.band:
                    self._mask(scores, part, plan.band)
                if not has_peak:
                    Arithmetic(builder, part).reduce(peak, Chip.MAXIMUM, scores, len(plan.key_tile))
        return scores, self._largest(rows, peaks, each) if each.extent > 1 else by_row

    def _raw_scores(self, block: Box, frame: Frame, keys: Box) -> tuple[Panel, Panel]:
        """As `_score`, for a band that one instruction can mask, and without their scale."""
        builder, band, lanes, rows = self.builder, self.plan.band, self.plan.lanes, self._rows(frame.box)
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
            builder.emit(RangeSelect(Engine.VECTOR, *aligned(part, scores, product), start, low, high, peak))
        return scores, self._largest(rows, peaks, each) if each.extent > 1 else by_row

    def _largest(self, rows: Frame, peaks: Panel, each: Axis) -> Panel:
        peak = self.builder.panel("peak", DType.F32, rows)
        for box in self.builder.cover(peaks.box, self.row_tile):
            Arithmetic(self.builder, Frame(box, rows.lanes, (each,))).reduce(peak, Chip.MAXIMUM, peaks, 1)
        return peak

    def _heads_at_once(self, box: Box, keys: Box) -> Sizes:
        """Short rows of several heads share a bank, and so one instruction."""
        plan, length = self.plan, volume(sizes_of(keys))
        if not self.one_step or length != volume(plan.key_tile) or length > PARTITIONS:
            return {}
        assert plan.scoring is not None
        heads = self._heads_in_a_bank(box, length, len(plan.key_tile))
        return heads if heads.keys() <= set(self.kernel.axes_of[plan.scoring.product]) else {}

    def _heads_in_a_bank(self, box: Box, length: int, dims: int) -> Sizes:
        """As many heads as fill a bank, if each has `length` elements in `dims` dimensions."""
        heads = [axis for axis in reversed(self.row_tile) if axis not in self.plan.lanes]
        return fill(heads, sizes_of(box), MATMUL_MOVING_MAX // length, most=min(1, PATTERN_FREE_DIMS - dims))

    def _scored_tiles(self, block: Box, box: Box, keys: Box) -> Iterator[Frame]:
        """Each tile of scores, with its dot of queries and keys computed if it has one."""
        plan = self.plan
        if plan.scoring is None:
            parts = self.builder.cover(box, self.row_tile | self.score_tile)
            yield from (Frame(part, plan.lanes, tuple(plan.key_tile)) for part in parts)
            return
        for frame, product in self._products(block, box, keys, self.score_tile):
            self.evaluator.bind(plan.scoring.product, frame, product)
            yield frame

    def _products(self, block: Box, box: Box, keys: Box, tile: Sizes, unroll: int = 1) -> Iterator[tuple[Frame, Panel]]:
        builder, plan, scoring, free = self.builder, self.plan, self.plan.scoring, tuple(self.plan.key_tile)
        assert scoring is not None
        summed = box_of(scoring.summed)
        held = Frame(block | self._held(keys) | summed, scoring.depth, free)
        matched = self.evaluator.operand(scoring.keys, held, stationary=False)
        queries = self.evaluator.operand(scoring.queries, held._replace(free=tuple(plan.lanes)), stationary=True)
        heads = self._heads_at_once(box, keys)
        for part in builder.cover(box, self.row_tile | tile | heads, unroll=unroll):
            frame = Frame(part, plan.lanes, (*heads, *free))
            product = builder.panel("products", DType.F32, frame, Memory.PSUM)
            for bank in builder.cover(part, self.row_tile | self.key_tile):
                multiply(builder, queries, matched, Frame(bank, plan.lanes, free), summed, product)
            yield frame, product
