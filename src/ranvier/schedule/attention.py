"""Attention with its scores kept on chip: queries across partitions, keys along them, and a softmax that runs online
when the keys come in more than one block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from ranvier.affine import Affine, ceil_div
from ranvier.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Attend, Axes, Axis, Kernel
from ranvier.machine.ir import Buffer, Piece
from ranvier.schedule.arithmetic import Arithmetic, Step
from ranvier.schedule.builder import Builder
from ranvier.schedule.contraction import multiply
from ranvier.schedule.evaluate import Evaluator
from ranvier.schedule.plan import Machine
from ranvier.schedule.tiles import Box, Frame, Lanes, Panel, Sizes, box_of, sizes_of, tile_count
from ranvier.schedule.transfer import close_store, open_store
from ranvier.schedule.transpose import transpose

LARGEST = float(np.finfo(np.float32).max)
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
    family: ClassVar[str] = "attention"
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
    estimated_ns: float

    def build(self, operands: Sequence[Buffer], machine: Machine) -> list[Piece]:
        labels = dict.fromkeys(self.kernel.axes, "head") | dict.fromkeys(self.lanes, "query")
        builder = Builder(self.kernel, operands, machine, labels | dict.fromkeys(self.key_block, "key"))
        attention = _Attention(self, builder)
        for item in builder.grid(box_of(self.kernel.axes), self.item):
            for block in builder.cover(item, self.block):
                attention.block(block)
        return builder.pieces


class _Running(NamedTuple):
    """For each query, over the keys so far."""

    offset: Panel
    """The largest score, negated."""
    total: Panel
    mixed: Panel


class _Attention:
    def __init__(self, plan: AttentionPlan, builder: Builder) -> None:
        self.plan, self.builder, self.kernel, self.evaluator = plan, builder, plan.kernel, Evaluator(builder)
        self.number = self.kernel.reductions[-1]
        op, (self.scores, self.values), _ = self.kernel.values[self.number]
        assert isinstance(op, Attend)
        self.op = op
        self.tile = {axis: (plan.lanes | plan.width).get(axis, 1) for axis in plan.block}

    def _rows(self, box: Box) -> Frame:
        return Frame({axis: span for axis, span in box.items() if axis not in self.plan.width}, self.plan.lanes, ())

    def block(self, block: Box) -> None:
        builder, plan, width = self.builder, self.plan, tuple(self.plan.width)
        keys, running = box_of(plan.key_block), None
        if any(size < axis.extent for axis, size in plan.key_block.items()):
            running = _Running(
                builder.panel("offset", DType.F32, self._rows(block)),
                builder.panel("total", DType.F32, self._rows(block)),
                builder.panel("mixed", DType.F32, Frame(block, plan.lanes, width)),
            )
            for panel, start in zip(running, (LARGEST, 0.0, 0.0), strict=True):
                builder.copy(panel, start, panel.box)
            for some in builder.cover(keys, plan.key_block):
                for box in builder.cover(block, self.tile):
                    self._accumulate(
                        Frame(box, plan.lanes, width), running, self._mix(block, box, some, running.offset)
                    )
        results = [open_store(builder, store, block, plan.lanes) for store in self.kernel.stores]
        for box in builder.cover(block, self.tile):
            frame, rows = Frame(box, plan.lanes, width), self._rows(box)
            _, total, mixed = running or self._mix(block, box, keys, None)
            emit = Arithmetic(builder, rows)
            if self.op.zero_masked_rows:
                emit.binary(total, Chip.MAXIMUM, total, TINY)
            scale = builder.panel("scale", DType.F32, rows)
            emit.reciprocal(scale, total)
            self.evaluator.block = block
            self.evaluator.bind(self.number, frame, mixed, Step(Chip.MULTIPLY, scale))
            for store, result in zip(self.kernel.stores, results, strict=True):
                self.evaluator.write_store(store, frame, result)
        for store, result in zip(self.kernel.stores, results, strict=True):
            close_store(builder, store, result)

    def _mix(self, block: Box, box: Box, keys: Box, earlier: Panel | None) -> _Running:
        """One tile of queries against one block of keys."""
        builder, plan, rows = self.builder, self.plan, self._rows(box)
        order = tuple(axis for axis in plan.key_block if axis not in plan.key_tile) + tuple(plan.key_tile)
        frame = Frame(rows.box | keys, plan.lanes, order)
        scores, peak = self._score(block, frame, keys)

        # A block may be wholly masked, so the maximum is kept finite: -inf minus -inf would be NaN.
        offset = builder.panel("offset", DType.F32, rows)
        steps = [Step(Chip.MULTIPLY, -1.0), Step(Chip.MINIMUM, earlier or LARGEST)]
        Arithmetic(builder, rows).with_scalars(offset, peak, steps)
        values = self.evaluator.operand(
            self.values, Frame(block | keys, plan.key_lanes, tuple(plan.width)), stationary=False
        )
        weights, total = builder.panel("weights", values.dtype, frame), builder.panel("total", DType.F32, rows)
        Arithmetic(builder, frame).activate(weights, Chip.EXP, scores, bias=offset, total=total)
        across = Frame(frame.box, plan.key_lanes, tuple(plan.lanes))
        turned = transpose(builder, weights, across, for_matmul=True, unroll=4)
        return _Running(
            offset, total, multiply(builder, turned, values, Frame(box, plan.lanes, tuple(plan.width)), keys)
        )

    def _score(self, block: Box, frame: Frame, keys: Box) -> tuple[Panel, Panel]:
        """The scores, and the largest for each query."""
        builder, evaluator, plan, scoring = self.builder, self.evaluator, self.plan, self.plan.scoring
        free = tuple(plan.key_tile)
        if scoring:
            summed = box_of(scoring.summed)
            whole = block | keys | summed
            queries = evaluator.operand(
                scoring.queries, Frame(whole, scoring.depth, tuple(plan.lanes)), stationary=True
            )
            matched = evaluator.operand(scoring.keys, Frame(whole, scoring.depth, free), stationary=False)
        evaluator.block = block | keys
        dtype = self.kernel.values[self.scores].dtype
        scores = builder.panel("scores", dtype if dtype.bytes > 1 else DType.F32, frame)
        tile = {axis: plan.key_tile.get(axis, 1) for axis in frame.free}
        rows = self._rows({axis: span for axis, span in frame.box.items() if axis not in keys})
        count = tile_count(sizes_of(keys), tile)
        peaks = builder.buffer("peaks", DType.F32, scores.buffer.partitions, count)
        for box in builder.cover(frame.box, tile):
            part = Frame(box, plan.lanes, free)
            if scoring:
                evaluator.bind(scoring.product, part, multiply(builder, queries, matched, part, summed))
            place = Affine()
            for axis, size in tile.items():
                place = place * ceil_div(keys[axis].size, size) + (box[axis].start - keys[axis].start).exactly_over(
                    size
                )
            peak = Panel(peaks, DType.F32, rows.box, plan.lanes, {}, place)
            if not evaluator.write(self.scores, part, scores, peak):
                Arithmetic(builder, part).reduce(peak, Chip.MAXIMUM, scores, len(free))
        every = Axis("tiles", count)
        each = Panel(peaks, DType.F32, rows.box | box_of([every]), plan.lanes, {every: 1} if count > 1 else {})
        if count == 1:
            return scores, each
        peak = builder.panel("peak", DType.F32, rows)
        Arithmetic(builder, Frame(each.box, plan.lanes, (every,))).reduce(peak, Chip.MAXIMUM, each, 1)
        return scores, peak

    def _accumulate(self, frame: Frame, running: _Running, new: _Running) -> None:
        rows = self._rows(frame.box)
        emit, decay = Arithmetic(self.builder, rows), self.builder.panel("decay", DType.F32, rows)
        emit.activate(decay, Chip.EXP, running.offset, scale=-1.0, bias=new.offset)
        self.builder.copy(running.offset, new.offset, rows.box)
        emit.with_scalars(running.total, running.total, [Step(Chip.MULTIPLY, decay), Step(Chip.ADD, new.total)])
        Arithmetic(self.builder, frame).binary(
            running.mixed, Chip.ADD, running.mixed, new.mixed, Step(Chip.MULTIPLY, decay)
        )
