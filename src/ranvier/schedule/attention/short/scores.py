"""Fills banks of PSUM with the scores of short rows, and subtracts each row's maximum."""

from __future__ import annotations

import math
import sys
from typing import NamedTuple

from ranvier.base.affine import ZERO, Affine, ceil_div, coalesce
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.graph.ranges import LARGEST
from ranvier.machine import ir
from ranvier.machine.ir import Access, Buffer, Engine, Memory, Stage, whole
from ranvier.schedule.attention.biases import STARTED, Biases, Stack, stack_height
from ranvier.schedule.attention.scores import tile_number
from ranvier.schedule.attention.short.packing import Packing, start_sums
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.tiles import Box, Frame, Panel, Sizes, box_of, extents, sizes_of, tile_count, volume
from ranvier.target import PARTITIONS, PATTERN_FREE_DIMS


class Bank(NamedTuple):
    """Tiles of scores, or of their exponentials, side by side."""

    box: Box
    buffer: Buffer
    height: int


class Scorer:
    def __init__(self, packing: Packing, evaluator: Evaluator, tile: Sizes) -> None:
        """Tiles lie in a bank in the order of `tile`'s axes."""
        self.packing, self.evaluator, self.builder, self.tile = packing, evaluator, evaluator.builder, tile
        self.keys = box_of(reversed(packing.roles.keys))
        self.biases = Biases(evaluator, packing.form, packing.queries, tuple(self.keys))

    def rows(self, bank: Bank) -> Access:
        length = self.packing.length
        return whole(bank.buffer, bank.height)._replace(dims=((length, bank.buffer.size // length), (1, length)))

    def row(self, bank: Bank, box: Box) -> Access:
        """The tile at `box`."""
        length = self.packing.length
        place = tile_number(box, bank.box, self.tile) * length
        return Access(bank.buffer, bank.buffer.dtype, place, ((1, length),), bank.height)

    def height(self, box: Box) -> int:
        packing = self.packing
        slots = Frame(box, packing.slots, ()).partitions
        return slots * packing.slot_height if packing.slots else Frame(box, packing.queries, ()).partitions

    def operands(self, block: Box, part: Box) -> tuple[Panel, Panel]:
        """The queries of a part of a block, and the block's keys."""
        packing, scoring = self.packing, self.packing.roles.scoring
        assert scoring is not None
        held = Frame(block | self.keys | box_of(scoring.summed), packing.depth, tuple(self.keys))
        keys = self.evaluator.operand(scoring.keys, held, stationary=False)
        return self.biases.queries(scoring, held._replace(free=tuple(packing.queries)), part), keys

    def scores(self, block: Box, part: Box, box: Box) -> Bank:
        """Those of `box`, whose queries are scaled with all of `part`."""
        builder, packing = self.builder, self.packing
        has_empty_slots = any(box[axis].size % size for axis, size in packing.slots.items() if box[axis].size > size)
        is_started = bool(packing.form.matmuls or packing.has_gaps or has_empty_slots)
        height = PARTITIONS if is_started else self.height(box)
        size = tile_count(sizes_of(box), self.tile) * packing.length
        bank = Bank(box, builder.buffer("scores", DType.F32, size, Memory.PSUM), height)
        added = self._start(block, bank) if is_started else None
        operands, columns = self.operands(block, part), packing.slot_height if packing.slots else 0
        for tile in builder.cover(box, self.tile):
            slots = list(builder.cover(tile, dict.fromkeys(packing.slots, 1), unroll=sys.maxsize))
            row, sums = self.row(bank, tile), []
            for number, slot in enumerate(slots):
                queries = Frame(slot, packing.queries, ()).partitions
                sums.append(row._replace(partitions=queries, first_partition=Affine(number * columns)))
                stationary, moving = self._in_slot(operands, slot)
                rows, step = moving.partitions if packing.layers else 0, STARTED if is_started else ZERO
                builder.emit(ir.Matmul(Engine.TENSOR, sums[-1], stationary, moving, step, columns=columns, rows=rows))
            # Products of different slots run at once only if they follow one another.
            for slot, dst in zip(slots, sums, strict=True):
                self.biases.add(block, slot | self.keys, dst, added=added, columns=columns)
        return bank

    def _start(self, block: Box, bank: Bank) -> int | Stack | None:
        """Starts the sums with a bias that one product can give to the whole bank, or else with zeros. Says which."""
        packing, dst = self.packing, whole(bank.buffer)
        counts = {axis: ceil_div(bank.box[axis].size, size) for axis, size in self.tile.items()}
        varied = {*packing.slots, *(axis for axis, count in counts.items() if count > 1)}
        is_one_tile = packing.queries == extents(packing.queries) and packing.length <= PARTITIONS
        for stack in packing.form.stacks if packing.slots and is_one_tile else ():
            if varied.isdisjoint(self.evaluator.kernel.axes_of[stack[0].number]):
                height, spreader = stack_height(stack), self.biases.spreader(stack).buffer
                stationary = self._in_every_slot(stack, block).access(Frame(bank.box, {}, ()), [(1, PARTITIONS)])
                moving = whole(spreader, height)._replace(dims=((0, volume(counts)), (1, packing.length)))
                self.builder.emit(ir.Matmul(Engine.TENSOR, dst, stationary._replace(partitions=height), moving, ZERO))
                return stack
        for number in packing.form.shared[:1]:
            bias = self.biases.shared(number, block)
            frame = Frame(bank.box | self.keys, {}, tuple(self.keys))
            walk = [(bias.strides.get(axis, 0) * self.tile[axis], count) for axis, count in counts.items()]
            dims = coalesce((*walk, *bias.dims(frame)))
            if len(dims) <= PATTERN_FREE_DIMS and bias.strides.keys().isdisjoint(packing.slots):
                weight = self.biases.weight(PARTITIONS)
                self.builder.emit(ir.Matmul(Engine.TENSOR, dst, weight, bias.access(frame, dims), ZERO))
                return number
        start_sums(self.builder, dst)
        return None

    def _in_every_slot(self, stack: Stack, block: Box) -> Panel:
        """A stack of biases, with each head's queries repeated along a line as they are across the partitions."""
        builder, packing, biases = self.builder, self.packing, self.biases.stack(stack, block)

        def make() -> Panel:
            queries, slots, height = volume(packing.queries), volume(packing.slots), stack_height(stack)
            heads = biases.buffer.size // queries
            lines = builder.buffer("slotted", DType.BF16, heads * PARTITIONS)
            if packing.has_gaps:
                builder.emit(ir.Memset(Engine.GPSIMD, whole(lines, height), 0.0))
            dst = whole(lines, height)._replace(dims=((PARTITIONS, heads), (packing.slot_height, slots), (1, queries)))
            src = whole(biases.buffer, height)._replace(dims=((queries, heads), (0, slots), (1, queries)))
            builder.emit(ir.Copy(Engine.VECTOR, dst, src))
            strides = {a: s // queries * PARTITIONS for a, s in biases.strides.items() if a not in packing.queries}
            return biases._replace(buffer=lines, strides=strides)

        return builder.once(("slotted", biases.buffer), biases.box, make)

    def _in_slot(self, operands: tuple[Panel, Panel], slot: Box) -> list[Access]:
        """One slot's queries, and their keys."""
        packing, scoring = self.packing, self.packing.roles.scoring
        assert scoring is not None
        box = slot | self.keys | box_of(scoring.summed)
        first = Affine.combine((slot[axis].start, volume(scoring.depth)) for axis in packing.layers)
        return [
            panel.access(Frame(box, scoring.depth, free))._replace(first_partition=first)
            for panel, free in zip(operands, (tuple(packing.queries), tuple(self.keys)), strict=True)
        ]

    def peaks(self, bank: Bank) -> Access:
        rows = self.rows(bank)
        peaks = whole(self.builder.buffer("peaks", DType.F32, rows.count // self.packing.length), bank.height)
        self.builder.emit(ir.Reduce(Engine.VECTOR, peaks, Chip.MAXIMUM, rows, 1))
        return peaks

    def centre(self, dst: Access, bank: Bank, peaks: Access) -> None:
        """`dst` has a row in its last dimension.

        It is float16, whose rounding of the scores that matter is finer than bfloat16's of their exponentials.
        """
        *outer, (_, length) = dst.dims
        places = [(math.prod(count for _, count in outer[n + 1 :]), count) for n, (_, count) in enumerate(outer)]
        scores = self.rows(bank)._replace(dims=(*((step * length, count) for step, count in places), (1, length)))
        # -inf minus -inf would be NaN, so a wholly masked row's maximum is kept finite.
        stages = Stage(Chip.MAXIMUM, -LARGEST), Stage(Chip.SUBTRACT, scores, reversed=True)
        spread = peaks._replace(dims=(*places, (0, length)))
        self.builder.emit(ir.ScalarTensorTensor(Engine.VECTOR, dst, spread, stages))
