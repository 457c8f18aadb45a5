"""Makes the weights of short rows: scores, their exponentials, and those with the keys across the partitions."""

from __future__ import annotations

import itertools
import sys
from typing import NamedTuple

from ranvier.base.affine import ZERO, Affine, ceil_div, coalesce
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.graph.ranges import LARGEST
from ranvier.machine import ir
from ranvier.machine.ir import Access, Buffer, Engine, Memory, Stage, whole
from ranvier.schedule.attention.biases import STARTED, Biases
from ranvier.schedule.attention.scores import tile_number
from ranvier.schedule.attention.short.packing import Packing, banks_of, start_sums
from ranvier.schedule.builder.arithmetic import Arithmetic
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.tiles import (
    Box,
    Frame,
    Panel,
    box_of,
    sizes_of,
    tile_count,
    volume,
)
from ranvier.target import PARTITIONS, PATTERN_FREE_DIMS


class _Bank(NamedTuple):
    """Tiles of scores, or of their exponentials, side by side."""

    box: Box
    buffer: Buffer
    height: int


class Weigher:
    def __init__(self, packing: Packing, evaluator: Evaluator) -> None:
        self.packing, self.roles, self.evaluator, self.builder = packing, packing.roles, evaluator, evaluator.builder
        self.keys = box_of(reversed(self.roles.keys))
        self.biases = Biases(evaluator, packing.form, packing.queries, tuple(self.keys))
        self.tile = packing.rows(packing.slots | packing.queries)
        self.dtype = evaluator.kernel.values[self.roles.values].dtype

    def weights(self, block: Box, group: Box) -> list[list[Panel]]:
        """For each layer of the group, and each tile of keys."""
        builder, packing = self.builder, self.packing
        layers = list(builder.cover(group, dict.fromkeys(packing.layers, 1), unroll=sys.maxsize))
        finish, banks = self._centred if packing.centres else self._exponentials, []
        for layer in layers:
            banks.append(
                finish([self._scores(block, box) for box in banks_of(builder, layer, self.tile, packing.length)])
            )
        key_tile = {axis: self.roles.key_lanes.get(axis, 1) for axis in self.keys}
        key_tiles = list(builder.cover(self.keys, key_tile, unroll=sys.maxsize))
        return [
            [self._turned(layer, keys, some) for keys in key_tiles] for layer, some in zip(layers, banks, strict=True)
        ]

    def _rows(self, bank: _Bank) -> Access:
        length = self.packing.length
        return whole(bank.buffer, bank.height)._replace(dims=((length, bank.buffer.size // length), (1, length)))

    def _row(self, bank: _Bank, box: Box) -> Access:
        """The tile at `box`."""
        length = self.packing.length
        place = tile_number(box, bank.box, self.tile) * length
        return Access(bank.buffer, bank.buffer.dtype, place, ((1, length),), bank.height)

    def _scores(self, block: Box, box: Box) -> _Bank:
        builder, packing = self.builder, self.packing
        is_started = bool(packing.form.matmuls or packing.has_gaps)
        height = PARTITIONS if is_started else self._height(box)
        size = tile_count(sizes_of(box), self.tile) * packing.length
        bank = _Bank(box, builder.buffer("scores", DType.F32, size, Memory.PSUM), height)
        added = self._start_with_biases(block, bank) if is_started else 0
        columns = packing.slot_height if packing.slots else 0
        for tile in builder.cover(box, self.tile):
            for number, slot in enumerate(builder.cover(tile, dict.fromkeys(packing.slots, 1), unroll=sys.maxsize)):
                queries = Frame(slot, packing.queries, ()).partitions
                dst = self._row(bank, tile)._replace(partitions=queries, first_partition=Affine(number * columns))
                stationary, moving = self._operands(block, slot)
                rows, step = moving.partitions if packing.layers else 0, STARTED if is_started else ZERO
                builder.emit(ir.Matmul(Engine.TENSOR, dst, stationary, moving, step, columns=columns, rows=rows))
                self.biases.add(block, slot | self.keys, dst, skipped=added, columns=columns)
        return bank

    def _height(self, box: Box) -> int:
        packing = self.packing
        slots = Frame(box, packing.slots, ()).partitions
        return slots * packing.slot_height if packing.slots else Frame(box, packing.queries, ()).partitions

    def _start_with_biases(self, block: Box, bank: _Bank) -> int:
        """Says how many it has added: a shared one if a single pattern walks it, or else none."""
        dst = whole(bank.buffer)
        for number in self.packing.form.shared[:1]:
            bias = self.biases.shared(number, block)
            frame = Frame(bank.box | self.keys, {}, tuple(self.keys))
            tiles = ((axis, size, ceil_div(bank.box[axis].size, size)) for axis, size in self.tile.items())
            walk = [(bias.strides.get(axis, 0) * size, count) for axis, size, count in tiles]
            dims = coalesce((*walk, *bias.dims(frame)))
            if len(dims) <= PATTERN_FREE_DIMS and bias.strides.keys().isdisjoint(self.packing.slots):
                weight = self.biases.weight(PARTITIONS)
                self.builder.emit(ir.Matmul(Engine.TENSOR, dst, weight, bias.access(frame, dims), ZERO))
                return 1
        start_sums(self.builder, dst)
        return 0

    def _operands(self, block: Box, slot: Box) -> list[Access]:
        """One slot's queries, and their keys."""
        packing, scoring = self.packing, self.roles.scoring
        assert scoring is not None
        inner = self.keys | box_of(scoring.summed)
        held = Frame(block | inner, packing.depth, tuple(self.keys))
        keys = self.evaluator.operand(scoring.keys, held, stationary=False)
        queries = self.biases.queries(scoring, held._replace(free=tuple(packing.queries)))
        first = Affine.combine((slot[axis].start, volume(scoring.depth)) for axis in packing.layers)
        return [
            panel.access(Frame(slot | inner, scoring.depth, tuple(free)))._replace(first_partition=first)
            for panel, free in ((queries, packing.queries), (keys, self.keys))
        ]

    def _exponentials(self, banks: list[_Bank]) -> list[_Bank]:
        builder, length, scale = self.builder, self.packing.length, self.packing.form.late_scale
        # -inf minus -inf would be NaN, so a wholly masked row's maximum is kept finite.
        stages = [Stage(Chip.MULTIPLY, scale)] * (scale != 1)
        stages += [Stage(Chip.MINIMUM, LARGEST)] * self.roles.op.zero_masked_rows
        results = []
        for height, same in itertools.groupby(sorted(banks, key=lambda bank: -bank.height), lambda bank: bank.height):
            alike = list(same)
            *places, count = itertools.accumulate((bank.buffer.size // length for bank in alike), initial=0)
            offsets = whole(builder.buffer("offsets", DType.F32, count), height)
            for bank, place in zip(alike, places, strict=True):
                peaks = offsets._replace(offset=Affine(place), dims=((1, bank.buffer.size // length),))
                builder.emit(ir.Reduce(Engine.VECTOR, peaks, Chip.MAXIMUM, self._rows(bank), 1, negated=True))
            if stages:
                builder.emit(ir.TensorScalar(Engine.VECTOR, offsets, offsets, tuple(stages)))
            for bank, place in zip(alike, places, strict=True):
                results.append(bank._replace(buffer=builder.buffer("exp", self.dtype, bank.buffer.size)))
                for box in builder.cover(bank.box, self.tile):
                    offset = offsets._replace(offset=tile_number(box, bank.box, self.tile) + place, dims=((1, 1),))
                    dst, src = self._row(results[-1], box), self._row(bank, box)
                    builder.emit(
                        ir.Activation(Engine.SCALAR, dst, Chip.EXP, src, scale if scale != 1 else None, offset)
                    )
        return results

    def _centred(self, banks: list[_Bank]) -> list[_Bank]:
        """In float16, whose rounding of the scores that matter is finer than bfloat16's of their exponentials."""
        builder, length = self.builder, self.packing.length
        rows = [self._rows(bank) for bank in banks]
        peaks = [whole(builder.buffer("peaks", DType.F32, each.count // length), each.partitions) for each in rows]
        for scores, peak in zip(rows, peaks, strict=True):
            builder.emit(ir.Reduce(Engine.VECTOR, peak, Chip.MAXIMUM, scores, 1))
        results = []
        for bank, scores, peak in zip(banks, rows, peaks, strict=True):
            results.append(bank._replace(buffer=builder.buffer("centred", DType.F16, bank.buffer.size)))
            stages = Stage(Chip.MAXIMUM, -LARGEST), Stage(Chip.SUBTRACT, scores, reversed=True)
            spread = peak._replace(dims=(*peak.dims, (0, length)))
            builder.emit(ir.ScalarTensorTensor(Engine.VECTOR, self._rows(results[-1]), spread, stages))
        return results

    def _turned(self, group: Box, keys: Box, banks: list[_Bank]) -> Panel:
        """One tile of keys across the partitions, with each head's queries in one line."""
        builder, packing, lanes = self.builder, self.packing, self.roles.key_lanes
        weights = builder.panel("turned", self.dtype, Frame(group | keys, lanes, (*packing.slots, *packing.queries)))
        dtype = banks[0].buffer.dtype
        pitch, queries = packing.pitch(sizes_of(group)), volume({axis: group[axis].size for axis in packing.queries})
        strides = {a: s if a in packing.queries else s // queries * pitch for a, s in weights.strides.items()}
        buffer = builder.buffer("landing", dtype, weights.buffer.size // queries * pitch, Memory.PSUM)
        landing = weights._replace(buffer=buffer, dtype=dtype, strides=strides)
        first, count = tile_number(keys, self.keys, dict.fromkeys(self.keys, 1)), volume(sizes_of(keys))
        for bank in banks:
            height = self._height(bank.box)
            line = packing.slot_height if packing.slots else height
            for box in builder.cover(bank.box, self.tile):
                src = self._row(bank, box)
                src = src._replace(offset=src.offset + first, dims=((1, count),), partitions=height)
                dst = landing.access(Frame(box | keys, lanes, ()), coalesce([(pitch, height // line), (1, line)]))
                builder.emit(ir.Transpose(Engine.TENSOR, dst, src))
        if not packing.centres:
            builder.copy(weights, landing, weights.box)
        for frame in builder.frames(weights.box, lanes, weights) if packing.centres else ():
            Arithmetic(builder, frame).activate(weights, Chip.EXP, landing, packing.form.late_scale)
        return weights
