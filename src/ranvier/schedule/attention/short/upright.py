"""Attends within small windows, and gives results with their heads and their width across the partitions.

One transposition and one exponential serve the windows of both storeys. Each stage takes its operands from SBUF and
leaves its results there, so it can run a step behind the one before, and hold no bank of PSUM meanwhile.
"""

from __future__ import annotations

import sys

from ranvier.base.affine import ZERO, Affine
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.machine import ir
from ranvier.machine.ir import Access, Engine, Memory, whole
from ranvier.schedule.attention.scores import tile_number
from ranvier.schedule.attention.short.mixing import write_results
from ranvier.schedule.attention.short.packing import STOREY, Packing
from ranvier.schedule.attention.short.scores import Bank, Scorer
from ranvier.schedule.attention.short.storeys import Storeys, in_storeys, stacked_values
from ranvier.schedule.builder.arithmetic import Arithmetic
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.tiles import Box, Frame, Panel, box_of, sizes_of, strides_in, volume
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, PATTERN_FREE_DIMS, PSUM_BANK_BYTES

_TINY = 2.0**-60
"""Within the range of `log`. A wholly masked row's total is 0, as are its sums, and any other is about 1 or more."""


class Upright:
    def __init__(self, packing: Packing, evaluator: Evaluator) -> None:
        self.packing, self.roles, self.evaluator, self.builder = packing, packing.roles, evaluator, evaluator.builder
        self.windows = packing.windows
        self.scorer = Scorer(packing, evaluator, self.windows | packing.queries)
        self.keys = self.scorer.keys
        (self.width,) = self.roles.width

    def attend(self, block: Box, group: Box, results: list[Panel]) -> None:
        builder, free = self.builder, (*self.windows, *self.roles.lanes)
        for storeys in in_storeys(builder, self.packing, group):
            frame = Frame(storeys.group | box_of([self.width]), self.packing.result_lanes, free)
            self.scorer.operands(block, storeys.group)  # The queries are scaled a step ahead.
            builder.next_stage()
            centred = self._centred(block, storeys)
            builder.next_stage()
            weights = [storeys.each(layer) for layer in self._weights(centred, storeys)]
            values = stacked_values(self.evaluator, block, storeys)  # Tensor turns them while it waits for the weights.
            scale = self._scale(frame, storeys, weights)
            builder.next_stage()
            mixed = self._mixed(frame, storeys, weights, values)
            long = [axis for axis in free if frame.box[axis].size > 1]
            for box in builder.cover(frame.box, dict.fromkeys(long[:-PATTERN_FREE_DIMS], 1)):
                part = Frame(box, frame.lanes, tuple(long[-PATTERN_FREE_DIMS:]))
                write_results(self.evaluator, block, part, mixed, scale, results)

    def _layers(self, box: Box) -> list[Box]:
        return list(self.builder.cover(box, dict.fromkeys(self.packing.layers, 1), unroll=sys.maxsize))

    def _centred(self, block: Box, storeys: Storeys) -> list[Access]:
        """Each layer's scores less their maxima. Vector finds the next layer's while it waits for those."""
        centred: list[Access] = []
        waiting: list[tuple[Bank, Access]] = []
        for layer in self._layers(storeys.group):
            bank = self.scorer.scores(block, storeys.group, layer)
            peaks = self.scorer.peaks(bank)
            centred += [self._in_lines(*each, storeys) for each in waiting]
            waiting = [(bank, peaks)]
        return [*centred, self._in_lines(*waiting[0], storeys)]

    def _in_lines(self, bank: Bank, peaks: Access, storeys: Storeys) -> Access:
        """A line holds a row of each storey, as far apart as they are to be across the partitions."""
        length, line = self.packing.length, storeys.height
        count = peaks.count // storeys.count
        lines = whole(self.builder.buffer("centred", DType.F16, count * line), bank.height)
        if line > storeys.count * length:  # What lies between them is transposed too.
            gaps = lines._replace(offset=Affine(length), dims=((line, count), (1, STOREY - length)))
            self.builder.emit(ir.Memset(Engine.GPSIMD, gaps, 0.0))
        self.scorer.centre(lines._replace(dims=((STOREY, storeys.count), (line, count), (1, length))), bank, peaks)
        return lines

    def _weights(self, centred: list[Access], storeys: Storeys) -> list[Panel]:
        """For each layer, those of the lowest storey. Layers that land in one bank share an exponential."""
        builder, packing, lowest, height = self.builder, self.packing, storeys.lowest, storeys.height
        sizes = {axis: lowest[axis].size for axis in (*self.windows, *packing.queries)}
        strides, size = strides_in(list(sizes), sizes, {})
        queries, pitch = volume(packing.queries), packing.pitch(sizes)
        padded = {axis: stride // queries * pitch for axis, stride in strides.items() if axis in self.windows}
        windows, weights = size // queries, []
        together = PSUM_BANK_BYTES // DType.F16.bytes // (windows * pitch)
        for end in reversed(range(len(centred), 0, -together)):  # The fewest go first, so that Scalar starts sooner.
            layers = centred[max(0, end - together) : end]
            rows = len(layers) * windows
            landing = builder.buffer("landing", DType.F16, rows * pitch, Memory.PSUM)
            for number, lines in enumerate(layers):
                self._transpose(
                    Panel(landing, DType.F16, lowest, {}, padded, Affine(number * windows * pitch)), lines, height
                )
            buffer = builder.buffer("weights", DType.BF16, rows * queries)
            dst = whole(buffer, height)._replace(dims=((queries, rows), (1, queries)))
            src = whole(landing, height)._replace(dims=((pitch, rows), (1, queries)))
            builder.emit(ir.Activation(Engine.SCALAR, dst, Chip.EXP, src, packing.form.late_scale))
            panel = Panel(buffer, DType.BF16, lowest, self.roles.key_lanes, strides)
            weights += [panel._replace(offset=Affine(number * size)) for number in range(len(layers))]
        return weights

    def _transpose(self, landing: Panel, lines: Access, length: int) -> None:
        for tile in self.builder.cover(landing.box, self.windows):
            queries, place = self.scorer.height(tile), tile_number(tile, landing.box, self.windows) * length
            src = lines._replace(offset=place, dims=((1, length),), partitions=queries)
            dst = Access(landing.buffer, landing.dtype, landing.start(tile), ((1, queries),), length)
            self.builder.emit(ir.Transpose(Engine.TENSOR, dst, src))

    def _sums(self, name: str, frame: Frame, storeys: Storeys) -> Panel:
        """Gapless room in PSUM, in which the storeys meet where two banks do."""
        strides, size = strides_in(frame.free, sizes_of(frame.box), {})
        skipped = MATMUL_MOVING_MAX - size // 2 if storeys.count > 1 else 0
        buffer = self.builder.buffer(name, DType.F32, skipped + size, Memory.PSUM)
        return Panel(buffer, DType.F32, frame.box, frame.lanes, strides, Affine(skipped))

    def _multiply(self, sums: Panel, stationary: Access, weights: Panel, frame: Frame, layer: int) -> None:
        """Every layer has its own columns of the array, and every storey its own rows."""
        width, rows = self.width.extent, PARTITIONS // self.packing.storeys
        moving = weights.access(Frame(frame.box | self.keys, weights.lanes, frame.free))
        dst = sums.access(frame)._replace(partitions=width, first_partition=Affine(layer * width))
        self.builder.emit(ir.Matmul(Engine.TENSOR, dst, stationary, moving, ZERO, columns=width, rows=rows))

    def _scale(self, frame: Frame, storeys: Storeys, weights: list[list[Panel]]) -> Panel:
        """The reciprocal of each row's total, beside each of its sums. `weights` are by layer, and then by storey."""
        builder, totals = self.builder, self._sums("totals", frame, storeys)
        ones = builder.ones(DType.BF16, PARTITIONS, self.width.extent)._replace(partitions=self.packing.length)
        for layer, by_storey in enumerate(weights):
            for box, some in zip(storeys.boxes, by_storey, strict=True):
                stationary = ones._replace(first_partition=Affine(some.first_partition))
                self._multiply(totals, stationary, some, frame._replace(box=frame.box | box), layer)
        # Vector's reciprocal takes six cycles an element, and these two share their tables with the softmax.
        logs, scale = (builder.panel(name, DType.F32, frame) for name in ("logs", "scale"))
        Arithmetic(builder, frame).activate(logs, Chip.LOG, totals, bias=_TINY)
        Arithmetic(builder, frame).activate(scale, Chip.EXP, logs, -1.0)
        return scale

    def _mixed(self, frame: Frame, storeys: Storeys, weights: list[list[Panel]], values: list[Panel]) -> Panel:
        mixed = self._sums("mixed", frame, storeys)
        for window in self.builder.cover(storeys.lowest, dict.fromkeys(self.windows, 1)):
            for storey, some in enumerate(values):
                queries = Frame(frame.box | storeys.above(window, storey), frame.lanes, tuple(self.roles.lanes))
                for layer, head in enumerate(self._layers(queries.box)):
                    stationary = some.access(Frame(head | self.keys, some.lanes, (self.width,)))
                    self._multiply(mixed, stationary, weights[layer][storey], queries, layer)
        return mixed
