"""Attention whose rows each fit a bank of PSUM. An instruction takes as long to start as a row, so rows share them.

Scores stay in PSUM: Vector finds the maxima of a whole bank at once, and Scalar exponentiates from there. A column of
ones beside the values gives each row's total. Heads with few queries lie one above another on the partitions, and
queries and keys are multiplied on whichever partitions their home has them.
"""

from __future__ import annotations

import itertools
import sys
from dataclasses import dataclass
from typing import NamedTuple

from ranvier.base.affine import ZERO, Affine, ceil_div, coalesce
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.graph.ranges import LARGEST
from ranvier.kernel.ir import Kernel, Load
from ranvier.machine import ir
from ranvier.machine.ir import Access, Buffer, Engine, Memory, Piece, Stage, whole
from ranvier.schedule.attention.biases import Biases, Linear
from ranvier.schedule.attention.roles import Roles
from ranvier.schedule.attention.scores import tile_number
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.arithmetic import Arithmetic, Step
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.transfer import close_store, open_store
from ranvier.schedule.builder.transpose import transpose
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.schedule.seats import seat_of
from ranvier.schedule.tiles import (
    Box,
    Frame,
    Lanes,
    Panel,
    Sizes,
    Span,
    box_of,
    even,
    extents,
    sizes_of,
    sizes_text,
    tile_count,
    volume,
)
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, PATTERN_FREE_DIMS

_STARTED = Affine(1)


@dataclass(frozen=True)
class Packing:
    """What lies on the partitions."""

    roles: Roles
    form: Linear
    layers: Lanes
    """The heads that lie one above another in the queries and the keys. Each has its own rows of the array."""
    slots: Lanes
    """The heads that lie one above another in the scores. Each has its own columns of the array."""
    queries: Lanes
    """Those in one slot."""

    @property
    def depth(self) -> Lanes:
        assert self.roles.scoring is not None
        return self.layers | self.roles.scoring.depth

    @property
    def length(self) -> int:
        return volume(extents(self.roles.keys))

    @property
    def slot_height(self) -> int:
        return PARTITIONS // volume(self.slots)

    @property
    def has_gaps(self) -> bool:
        """Whether some slot has fewer queries than partitions."""
        return bool(self.slots) and volume(extents(self.queries)) % self.slot_height > 0

    def rows(self, tile: Lanes) -> Sizes:
        """`tile`, and one of every other head and query. Outermost first."""
        return {axis: tile.get(axis, 1) for axis in reversed((*self.roles.queries, *self.roles.heads))}

    def pitch(self, sizes: Sizes) -> int:
        """The room that one head's queries take once they are transposed. Each starts on a word."""
        queries = {axis: sizes[axis] for axis in self.queries}
        return self.slot_height * tile_count(queries, self.queries) if self.slots else 2 * ceil_div(volume(queries), 2)


def in_a_bank(sizes: Sizes, tile: Sizes, length: int) -> Sizes:
    """The whole tiles, of `length` elements each, that share a bank of PSUM so that `sizes` take the fewest."""
    counts = {axis: sizes[axis] // size for axis, size in tile.items() if sizes[axis] >= 2 * size}
    options = []
    for axes in itertools.permutations(counts, min(len(counts), PATTERN_FREE_DIMS - 1)):
        bank, room = dict(tile), MATMUL_MOVING_MAX // length
        for axis in axes:
            bank[axis] *= even(counts[axis], room)
            room //= bank[axis] // tile[axis]
        options.append(bank)
    return min(reversed(options), key=lambda bank: tile_count({axis: sizes[axis] for axis in tile}, bank))


def turned_from(kernel: Kernel, number: int, sizes: Sizes, lanes: Lanes) -> Lanes | None:
    """The lanes of a value's home, if a block of it is transposed straight from there."""
    op = kernel.values[number].op
    seat = seat_of(kernel, op) if isinstance(op, Load) else None
    if not seat or not seat.lanes or seat.first_partition or not seat.lanes.keys().isdisjoint(lanes):
        return None
    return seat.lanes if all(seat.covers_whole_tiles(axis, sizes[axis]) for axis in seat.lanes) else None


class Part(NamedTuple):
    packing: Packing
    item: Sizes
    block: Sizes
    group: Sizes
    """The queries that go through each phase together."""


@dataclass(frozen=True)
class ShortPlan:
    parts: tuple[Part, ...]
    estimated_ns: float

    def describe(self) -> str:
        packing, _, block, _ = self.parts[0]
        return (
            f"{sizes_text(packing.slots | packing.queries)} lie across the partitions, and their scores stay in PSUM. "
            f"A block is {sizes_text(block)}."
        )

    def build(self, operands: Operands, budget: Budget) -> list[Piece]:
        return [piece for part in self.parts for piece in _Short(part, operands, budget).build()]


class _Bank(NamedTuple):
    """Tiles of scores, or of their exponentials, side by side."""

    box: Box
    buffer: Buffer
    height: int


class _Short:
    def __init__(self, part: Part, operands: Operands, budget: Budget) -> None:
        self.part, self.packing, self.roles = part, part.packing, part.packing.roles
        packing, roles, self.kernel = self.packing, self.roles, self.roles.kernel
        labels = dict.fromkeys(self.kernel.axes, "head") | dict.fromkeys(roles.lanes, "query")
        self.builder = Builder(self.kernel, operands, budget, labels)
        self.evaluator = Evaluator(self.builder)
        self.keys = box_of(reversed(roles.keys))
        self.biases = Biases(self.evaluator, packing.form, packing.queries, tuple(self.keys))
        self.tile = packing.rows(packing.slots | packing.queries)
        (self.width,) = roles.width
        self.dtype = self.kernel.values[roles.values].dtype

    def build(self) -> list[Piece]:
        builder, part = self.builder, self.part
        for item in builder.grid(box_of(self.kernel.axes), part.item):
            self.evaluator.item = item | self.keys
            for block in builder.cover(item, part.block):
                self._block(block)
        return builder.pieces

    def _block(self, block: Box) -> None:
        builder, stores = self.builder, self.kernel.stores
        results = [open_store(builder, store, block, self.roles.lanes) for store in stores]
        for group in builder.cover({axis: block[axis] for axis in self.tile}, self.part.group):
            exponentials = self._exponentials([self._scores(block, box) for box in self._banks(group, self.tile)])
            key_tile = {axis: self.roles.key_lanes.get(axis, 1) for axis in self.keys}
            key_tiles = builder.cover(self.keys, key_tile, unroll=sys.maxsize)
            weights = [self._turned(group, keys, exponentials) for keys in key_tiles]
            tile = self.packing.rows(self.roles.lanes)
            for box in self._banks(group, tile, self.width.extent + 1):
                frame = Frame(box, self.roles.lanes, tuple(axis for axis in box if box[axis].size > tile[axis]))
                self._write(block, frame, self._mixed(block, frame, weights), results)
        for store, result in zip(stores, results, strict=True):
            close_store(builder, store, result)

    def _banks(self, group: Box, tile: Sizes, length: int = 0) -> list[Box]:
        bank = in_a_bank(sizes_of(group), tile, length or self.packing.length)
        return list(self.builder.cover(group, bank, units=tile, unroll=sys.maxsize))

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
                rows, step = moving.partitions if packing.layers else 0, _STARTED if is_started else ZERO
                builder.emit(ir.Matmul(Engine.TENSOR, dst, stationary, moving, step, columns=columns, rows=rows))
                for pair in list(self.biases.operands(block, slot | self.keys, queries))[added:]:
                    builder.emit(ir.Matmul(Engine.TENSOR, dst, *pair, _STARTED, columns=columns))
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
        self._start(dst)
        return 0

    def _start(self, dst: Access) -> None:
        """A tile of PSUM may hold only one sum, so one product clears it all, and the others add to its parts."""

        def make() -> Panel:
            row = self.builder.buffer("zeros", DType.BF16, MATMUL_MOVING_MAX)
            self.builder.emit(ir.Memset(Engine.VECTOR, whole(row, 1), 0.0))
            return Panel(row, DType.BF16, {}, {}, {})

        zeros = whole(self.builder.once("zeros", {}, make).buffer, 1)
        stationary, moving = (zeros._replace(dims=((1, count),)) for count in (dst.partitions, dst.count))
        self.builder.emit(ir.Matmul(Engine.TENSOR, dst, stationary, moving, ZERO))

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
                rows = bank.buffer.size // length
                scores = whole(bank.buffer, height)._replace(dims=((length, rows), (1, length)))
                peaks = offsets._replace(offset=Affine(place), dims=((1, rows),))
                builder.emit(ir.Reduce(Engine.VECTOR, peaks, Chip.MAXIMUM, scores, 1, negated=True))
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

    def _turned(self, group: Box, keys: Box, exponentials: list[_Bank]) -> Panel:
        """One tile of keys across the partitions, with each head's queries in one line."""
        builder, packing, lanes = self.builder, self.packing, self.roles.key_lanes
        weights = builder.panel("turned", self.dtype, Frame(group | keys, lanes, (*packing.slots, *packing.queries)))
        pitch, queries = packing.pitch(sizes_of(group)), volume({axis: group[axis].size for axis in packing.queries})
        strides = {a: s if a in packing.queries else s // queries * pitch for a, s in weights.strides.items()}
        buffer = builder.buffer("landing", self.dtype, weights.buffer.size // queries * pitch, Memory.PSUM)
        landing = weights._replace(buffer=buffer, strides=strides)
        first, count = tile_number(keys, self.keys, dict.fromkeys(self.keys, 1)), volume(sizes_of(keys))
        for bank in exponentials:
            height = self._height(bank.box)
            line = packing.slot_height if packing.slots else height
            for box in builder.cover(bank.box, self.tile):
                src = self._row(bank, box)
                src = src._replace(offset=src.offset + first, dims=((1, count),), partitions=height)
                dst = landing.access(Frame(box | keys, lanes, ()), coalesce([(pitch, height // line), (1, line)]))
                builder.emit(ir.Transpose(Engine.TENSOR, dst, src))
        builder.copy(weights, landing, weights.box)
        return weights

    def _values(self, block: Box) -> Panel:
        """Each with a 1 after its end."""
        builder, number, width = self.builder, self.roles.values, self.width
        frame = Frame(block | self.keys, self.roles.key_lanes, (width,)).narrow(self.kernel.axes_of[number])

        def make() -> Panel:
            wider = frame.box | {width: Span(ZERO, width.extent + 2 - width.extent % 2)}
            panel = builder.panel("values", self.dtype, frame._replace(box=wider))
            builder.copy(panel, 1.0, wider | {width: Span(Affine(width.extent), 1)})
            if lanes := turned_from(self.kernel, number, sizes_of(frame.box), frame.lanes):
                at_home = self.evaluator.operand(number, Frame(frame.box, lanes, ()), stationary=False)
                transpose(builder, at_home, frame, into=panel)
            else:
                self.evaluator.stage(number, frame, panel)
            return panel

        return builder.once(("values", *frame.box.values()), frame.box, make)

    def _mixed(self, block: Box, frame: Frame, weights: list[Panel]) -> Panel:
        """The weighted values, and after each the total of its weights."""
        builder, values, lanes = self.builder, self._values(block), self.roles.lanes
        wider = {self.width: Span(ZERO, self.width.extent + 1)}
        mixed = builder.panel("mixed", DType.F32, Frame(frame.box | wider, lanes, (self.width,)), Memory.PSUM)
        is_started = bool(frame.free and weights[1:])
        if is_started:
            self._start(whole(mixed.buffer, frame.partitions))
        for box in builder.cover(frame.box, self.packing.rows(lanes)):
            dst = mixed.access(Frame(box | wider, lanes, (self.width,)))
            for step, some in enumerate(weights, is_started):
                here = some.box | box | wider
                stationary = some.access(Frame(here, some.lanes, tuple(lanes)))
                moving = values.access(Frame(here, some.lanes, (self.width,)))
                builder.emit(ir.Matmul(Engine.TENSOR, dst, stationary, moving, Affine(step)))
        return mixed

    def _write(self, block: Box, rows: Frame, mixed: Panel, results: list[Panel]) -> None:
        builder, evaluator, number = self.builder, self.evaluator, self.kernel.reductions[-1]
        scale = builder.panel("scale", DType.F32, rows)
        strides = {axis: stride for axis, stride in mixed.strides.items() if axis != self.width}
        Arithmetic(builder, rows).reciprocal(scale, mixed._replace(strides=strides, offset=Affine(self.width.extent)))
        frame = Frame(rows.box | box_of([self.width]), rows.lanes, (*rows.free, self.width))
        is_all = [store.value for store in self.kernel.stores] == [number]
        dst = results[0] if is_all else builder.panel("weighted", DType.F32, frame)
        # A wholly masked row's total is 0, and so are its sums.
        Arithmetic(builder, frame).combine(dst, scale, Step(Chip.MINIMUM, LARGEST), Step(Chip.MULTIPLY, mixed))
        if not is_all:
            evaluator.block = block
            evaluator.bind(number, frame, dst)
            for store, result in zip(self.kernel.stores, results, strict=True):
                evaluator.write_store(store, frame, result)
