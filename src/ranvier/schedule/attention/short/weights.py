"""Makes the weights of short rows: scores, their exponentials, and those with the keys across the partitions."""

from __future__ import annotations

import itertools
import sys

from ranvier.base.affine import Affine, coalesce
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.graph.ranges import LARGEST
from ranvier.machine import ir
from ranvier.machine.ir import Engine, Memory, Stage, whole
from ranvier.schedule.attention.scores import tile_number
from ranvier.schedule.attention.short.packing import Packing, banks_of
from ranvier.schedule.attention.short.scores import Bank, Scorer
from ranvier.schedule.builder.arithmetic import Arithmetic
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.tiles import (
    Box,
    Frame,
    Panel,
    sizes_of,
    volume,
)


class Weigher:
    def __init__(self, packing: Packing, evaluator: Evaluator) -> None:
        self.packing, self.roles, self.evaluator, self.builder = packing, packing.roles, evaluator, evaluator.builder
        self.tile = packing.rows(packing.slots | packing.queries)
        self.scorer = Scorer(packing, evaluator, self.tile)
        self.keys = self.scorer.keys
        self.dtype = evaluator.kernel.values[self.roles.values].dtype

    def weights(self, block: Box, group: Box) -> list[Panel]:
        """For each tile of keys."""
        builder, packing = self.builder, self.packing
        banks = [self.scorer.scores(block, block, box) for box in banks_of(builder, group, self.tile, packing.length)]
        banks = self._centred(banks) if packing.centres else self._exponentials(banks)
        key_tile = {axis: self.roles.key_lanes.get(axis, 1) for axis in self.keys}
        return [self._turned(group, keys, banks) for keys in builder.cover(self.keys, key_tile, unroll=sys.maxsize)]

    def _exponentials(self, banks: list[Bank]) -> list[Bank]:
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
                builder.emit(ir.Reduce(Engine.VECTOR, peaks, Chip.MAXIMUM, self.scorer.rows(bank), 1, negated=True))
            if stages:
                builder.emit(ir.TensorScalar(Engine.VECTOR, offsets, offsets, tuple(stages)))
            for bank, place in zip(alike, places, strict=True):
                results.append(bank._replace(buffer=builder.buffer("exp", self.dtype, bank.buffer.size)))
                for box in builder.cover(bank.box, self.tile):
                    offset = offsets._replace(offset=tile_number(box, bank.box, self.tile) + place, dims=((1, 1),))
                    dst, src = self.scorer.row(results[-1], box), self.scorer.row(bank, box)
                    builder.emit(
                        ir.Activation(Engine.SCALAR, dst, Chip.EXP, src, scale if scale != 1 else None, offset)
                    )
        return results

    def _centred(self, banks: list[Bank]) -> list[Bank]:
        peaks, results = [self.scorer.peaks(bank) for bank in banks], []
        for bank, some in zip(banks, peaks, strict=True):
            results.append(bank._replace(buffer=self.builder.buffer("centred", DType.F16, bank.buffer.size)))
            self.scorer.centre(self.scorer.rows(results[-1]), bank, some)
        return results

    def _turned(self, group: Box, keys: Box, banks: list[Bank]) -> Panel:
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
            height = self.scorer.height(bank.box)
            line = packing.slot_height if packing.slots else height
            for box in builder.cover(bank.box, self.tile):
                src = self.scorer.row(bank, box)
                src = src._replace(offset=src.offset + first, dims=((1, count),), partitions=height)
                dst = landing.access(Frame(box | keys, lanes, ()), coalesce([(pitch, height // line), (1, line)]))
                builder.emit(ir.Transpose(Engine.TENSOR, dst, src))
        if not packing.centres:
            builder.copy(weights, landing, weights.box)
        for frame in builder.frames(weights.box, lanes, weights) if packing.centres else ():
            Arithmetic(builder, frame).activate(weights, Chip.EXP, landing, packing.form.late_scale)
        return weights
