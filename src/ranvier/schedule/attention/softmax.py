"""Turns scores into weights, and sums the values by them: in one pass, or online."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ranvier.base.affine import Affine
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.graph.ranges import LARGEST
from ranvier.kernel.ir import Attend, Axis
from ranvier.machine.ir import (
    Access,
    Engine,
    Memory,
    Stage,
    TensorScalar,
)
from ranvier.schedule.attention.scores import Scorer, Scores, tile_number
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.arithmetic import Arithmetic, Step
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.transfer import close_store, open_store
from ranvier.schedule.builder.transpose import transpose, transpose_by_dma
from ranvier.schedule.contraction import multiply
from ranvier.schedule.tiles import (
    Box,
    Frame,
    Panel,
    Span,
    aligned,
    box_of,
    extents,
    sizes_of,
    tile_count,
    volume,
)
from ranvier.target import PARTITIONS, PATTERN_FREE_DIMS

if TYPE_CHECKING:
    from ranvier.schedule.attention import AttentionPlan

TINY = float(np.finfo(np.float32).tiny)
TOTALLED_TILES_MAX = 4
_SCALAR_HAS_TIME = 2048
"""Over a row this long, Scalar is well ahead of Vector."""


class Weights(NamedTuple):
    """For each query, over some keys."""

    offset: Panel
    """The largest score, negated."""
    total: Panel | None
    """None if the Tensor engine is to work it out."""
    mixed: Panel
    """The exponentials with keys across partitions, or, summed over all keys so far, the values that they weight."""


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


class Attention:
    def __init__(self, plan: AttentionPlan, builder: Builder) -> None:
        self.plan, self.builder, self.kernel, self.evaluator = plan, builder, plan.kernel, Evaluator(builder)
        self.number = self.kernel.reductions[-1]
        op, (_, self.values), _ = self.kernel.values[self.number]
        assert isinstance(op, Attend)
        self.op = op
        self.scorer = Scorer(plan, self.evaluator)
        self.row_tile, self.key_tile, self._rows = self.scorer.row_tile, self.scorer.key_tile, self.scorer.rows
        self.short = tile_count(extents(plan.key_block), plan.key_lanes) == 1
        """Whether one matmul sums over all the keys, so that several heads can share a bank."""
        few_keys = tile_count(extents(plan.key_block), plan.key_lanes) <= TOTALLED_TILES_MAX
        is_plain = plan.single_pass and not plan.band and not op.log_sums
        self.totals_by_tensor = is_plain and few_keys and builder.target.exact_tensor_transpose
        """A product with ones is quicker than reading a sum out of Scalar, for each short row."""
        length = volume(plan.key_block)
        self.centres_by_vector = self.totals_by_tensor and 2 * length < builder.target.costs.scalar_start_cycles
        """Starting Scalar for each very short row would take longer than a pass of Vector over them all."""
        self.scalar_has_time = builder.target.scalar_copies and length >= _SCALAR_HAS_TIME

    def _wide(self, box: Box) -> Frame:
        return Frame(box, self.plan.lanes, tuple(self.plan.width))

    def block(self, block: Box) -> None:
        builder, plan, keys = self.builder, self.plan, box_of(self.plan.key_block)
        running = None if plan.single_pass else self._online(block, keys)
        results = [open_store(builder, store, block, plan.lanes) for store in self.kernel.stores]
        for group in [block] if running else self._groups(block):
            weights = running or self._weigh(block, group, keys)
            self._finish(block, group, keys, weights, results)
        for store, result in zip(self.kernel.stores, results, strict=True):
            close_store(builder, store, result)

    def _groups(self, block: Box) -> Iterator[Box]:
        """The short ones of all heads come last, since one in an inner loop would stop its pipeline."""
        group = self.plan.group
        whole = {axis: max(size, block[axis].size - block[axis].size % size) for axis, size in group.items()}
        for part in self.builder.cover(block, whole):
            yield from self.builder.cover(part, group)

    def _finish(self, block: Box, group: Box, keys: Box, weights: Weights, results: list[Panel]) -> None:
        plan = self.plan
        if self.op.log_sums:
            assert weights.total is not None
            self._write_log_sums(block, group, weights.offset, weights.total, results)
            return
        scale = self._reciprocals(group, weights.total or self._positive(group, self._totals(group, weights.mixed)))
        heads = self.scorer.heads_in_a_bank(group, volume(plan.width), len(plan.width)) if self.short else {}
        for box in self.builder.cover(group, self.row_tile | heads):
            frame = Frame(box, plan.lanes, (*heads, *plan.width))
            mixed = self._mix(block, frame, keys, weights.mixed) if plan.single_pass else weights.mixed
            self._write(block, frame, mixed, scale, results)

    def _write(self, block: Box, frame: Frame, mixed: Panel, scale: Panel, results: list[Panel]) -> None:
        self.evaluator.block = block
        self.evaluator.bind(self.number, frame, mixed, Step(Chip.MULTIPLY, scale))
        for store, result in zip(self.kernel.stores, results, strict=True):
            self.evaluator.write_store(store, frame, result)

    def _write_log_sums(self, block: Box, group: Box, offset: Panel, total: Panel, results: list[Panel]) -> None:
        """A wholly masked row's total is 0, and any other is about 1 or more."""
        sums, seen = (self.builder.panel(name, DType.F32, self._rows(group)) for name in ("log_sums", "seen"))
        self.evaluator.block = block
        for frame in self.builder.frames(sums.box, self.plan.lanes, sums):
            emit = Arithmetic(self.builder, frame)
            emit.binary(sums, Chip.MAXIMUM, total, 0.5)
            emit.activate(sums, Chip.LOG, sums)
            emit.binary(sums, Chip.SUBTRACT, sums, offset)
            emit.binary(seen, Chip.GREATER, total, 0.0)
            self.evaluator.bind(self.number, frame, sums, Step(Chip.MULTIPLY, seen))
            for store, result in zip(self.kernel.stores, results, strict=True):
                self.evaluator.write_store(store, frame, result)

    def _totals(self, group: Box, weights: Panel) -> Panel:
        builder, keys = self.builder, box_of(self.plan.key_block)
        ones = builder.constant(1.0, weights.dtype, self.plan.key_lanes)
        rows, tile = self._rows(group), {axis: self.plan.key_lanes.get(axis, 1) for axis in keys}
        each = Axis("tiles", tile_count(sizes_of(keys), tile))
        parts = builder.panel("totals", DType.F32, Frame(rows.box | box_of([each]), rows.lanes, (each,)), Memory.PSUM)
        by_row = parts._replace(strides={axis: stride for axis, stride in parts.strides.items() if axis != each})
        for box in builder.cover(rows.box | keys, self.row_tile | tile):
            some = {axis: box[axis] for axis in keys}
            multiply(
                builder, weights, ones, self._rows(box), some, by_row._replace(offset=tile_number(box, keys, tile))
            )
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
            if self.scalar_has_time:
                dst, src = aligned(frame, result, totals)
                self.builder.emit(TensorScalar(Engine.SCALAR, dst, src, (Stage(Chip.ADD, TINY),)))
            else:
                Arithmetic(self.builder, frame).binary(result, Chip.ADD, totals, TINY)
        return result

    def _reciprocals(self, group: Box, totals: Panel) -> Panel:
        scale = self.builder.panel("scale", DType.F32, self._rows(group))
        for frame in self.builder.frames(scale.box, self.plan.lanes, scale):
            Arithmetic(self.builder, frame).reciprocal(scale, totals)
        return scale

    def _online(self, block: Box, keys: Box) -> Weights:
        running = self._running(block)
        for some in self.builder.cover(keys, self.plan.key_block):
            for box in self.builder.cover(block, self.row_tile):
                frame = self._scored(box, some)
                scores = self.scorer.score(block, frame, some)
                offset = self._offset(frame, scores, running.offset)
                fall = self._lower_offset(running, box, offset)
                exponentials, total = self._exponentials(frame, scores.values, offset)
                assert total is not None
                turned = None if self.op.log_sums else self._turned(exponentials)
                decay = self._add_total(running, box, fall, total)
                if turned:
                    self._add_mixed(running, box, self._mix(block, self._wide(box), some, turned), decay)
        if running.total and not self.op.log_sums:
            return running._replace(total=self._positive(block, running.total))
        return running

    def _running(self, block: Box) -> Weights:
        builder = self.builder
        offset, total = (builder.panel(name, DType.F32, self._rows(block)) for name in ("offset", "total"))
        running = Weights(offset, total, builder.panel("mixed", DType.F32, self._wide(block)))
        for panel, start in (offset, self._highest_offset), (total, 0.0), (running.mixed, 0.0):
            builder.copy(panel, start, panel.box)
        return running

    def _lower_offset(self, running: Weights, box: Box, offset: Panel) -> Panel:
        """Gives its fall. Nothing later needs the running offset, so the rest of a row can lag behind this."""
        rows = self._rows(box)
        fall = self.builder.panel("fall", DType.F32, rows)
        Arithmetic(self.builder, rows).binary(fall, Chip.SUBTRACT, offset, running.offset)
        self.builder.copy(running.offset, offset, rows.box)
        return fall

    def _add_total(self, running: Weights, box: Box, fall: Panel, total: Panel) -> Step:
        """Gives the step that brings earlier sums to the new offset."""
        assert running.total is not None
        rows = self._rows(box)
        emit, decay = Arithmetic(self.builder, rows), self.builder.panel("decay", DType.F32, rows)
        emit.activate(decay, Chip.EXP, fall)
        emit.with_scalars(running.total, running.total, [Step(Chip.MULTIPLY, decay), Step(Chip.ADD, total)])
        return Step(Chip.MULTIPLY, decay)

    def _add_mixed(self, running: Weights, box: Box, mixed: Panel, decay: Step) -> None:
        Arithmetic(self.builder, self._wide(box)).binary(running.mixed, Chip.ADD, running.mixed, mixed, decay)

    def _mix(self, block: Box, frame: Frame, keys: Box, weights: Panel) -> Panel:
        values = self._values(block, keys)
        mixed = self.builder.panel("mixed", DType.F32, frame, Memory.PSUM)
        for box in self.builder.cover(frame.box, self.row_tile):
            multiply(self.builder, weights, values, self._wide(box), keys, mixed)
        return mixed

    def _values(self, block: Box, keys: Box) -> Panel:
        frame = Frame(block | self.scorer.held(keys), self.plan.key_lanes, tuple(self.plan.width))
        return self.evaluator.operand(self.values, frame, stationary=False)

    def _scored(self, group: Box, keys: Box) -> Frame:
        return Frame(self._rows(group).box | keys, self.plan.lanes, tuple(self.key_tile))

    def _weigh(self, block: Box, group: Box, keys: Box) -> Weights:
        """The exponentials of a group of queries' scores against all the keys."""
        frame = self._scored(group, keys)
        scores = self.scorer.score(block, frame, keys)
        offset = self._offset(frame, scores, None)
        exponentials, total = self._exponentials(frame, scores.values, offset)
        if self.op.log_sums:
            return Weights(offset, total, exponentials)
        return Weights(offset, total and self._positive(group, total), self._turned(exponentials))

    @property
    def _highest_offset(self) -> float:
        """Scores that are masked before they are scaled are finite, and must stay far below the offset."""
        return self.scorer.scale * LARGEST / 2 if self.scorer.scale else LARGEST

    def _offset(self, frame: Frame, scores: Scores, earlier: Panel | None) -> Panel:
        """A block may be wholly masked, so the maximum is kept finite: -inf minus -inf would be NaN."""
        if scores.is_offset and not earlier:
            return scores.peak
        builder, rows = self.builder, self._rows(frame.box)
        # Vector takes two operands in one cycle if one of them is in PSUM.
        offset = builder.panel("offset", DType.F32, rows, Memory.PSUM if self.centres_by_vector else Memory.SBUF)
        steps = [Step(Chip.MULTIPLY, -(self.scorer.scale or 1.0)), Step(Chip.MINIMUM, earlier or self._highest_offset)]
        for part in builder.frames(rows.box, rows.lanes, offset):
            Arithmetic(builder, part).with_scalars(offset, scores.peak, steps[scores.is_offset :])
        return offset

    def _exponentials(self, frame: Frame, scores: Panel, offset: Panel) -> tuple[Panel, Panel | None]:
        builder = self.builder
        total = None if self.totals_by_tensor else builder.panel("total", DType.F32, self._rows(frame.box))
        weights = self._room_for_weights(frame)
        if self.centres_by_vector:
            centred = builder.panel("centred", DType.F32, frame)
            for part in builder.frames(frame.box, frame.lanes, weights):
                Arithmetic(builder, part).binary(centred, Chip.ADD, scores, offset)
                Arithmetic(builder, part).activate(weights, Chip.EXP, centred)
            return weights, total
        for box in builder.cover(frame.box, self.row_tile):
            Arithmetic(builder, frame._replace(box=box)).activate(
                weights, Chip.EXP, scores, self.scorer.scale, offset, total
            )
        return weights, total

    def _room_for_weights(self, frame: Frame) -> Panel:
        """A transfer transposes only whole tiles, so zeros fill the last. No matmul reads them."""
        builder, dtype = self.builder, self.kernel.values[self.values].dtype
        is_transferred = self.plan.turns_by_dma and not self.op.log_sums and frame.partitions == PARTITIONS
        if not is_transferred or len(self.plan.key_lanes) > 1:
            return builder.panel("exp", dtype, frame)
        (key,) = self.plan.key_lanes
        start, size = frame.box[key]
        spare = -size % PARTITIONS
        weights = builder.panel("exp", dtype, frame._replace(box=frame.box | {key: Span(start, size + spare)}))
        if spare:
            builder.copy(weights, 0.0, frame.box | {key: Span(start + size, spare)})
        return weights

    def _turned(self, weights: Panel) -> Panel:
        builder, plan = self.builder, self.plan
        if not builder.target.exact_tensor_transpose and weights.dtype.bytes > 1:
            _make_finite(builder, weights)
        across = Frame(weights.box, plan.key_lanes, tuple(plan.lanes))
        if plan.turns_by_dma:
            return transpose_by_dma(builder, weights, across)
        return transpose(builder, weights, across, finite=True, unroll=4)
