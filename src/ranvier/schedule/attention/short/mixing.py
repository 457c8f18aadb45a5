"""Sums the values by the weights of short rows, and divides by each row's total."""

from __future__ import annotations

from ranvier.base.affine import ZERO, Affine
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.graph.ranges import LARGEST
from ranvier.kernel.ir import Axes
from ranvier.machine import ir
from ranvier.machine.ir import Engine, Memory, whole
from ranvier.schedule.attention.short.packing import Packing, banks_of, start_sums, turned_from
from ranvier.schedule.attention.short.weights import Weigher
from ranvier.schedule.builder.arithmetic import Arithmetic, Step
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.transpose import transpose
from ranvier.schedule.tiles import (
    Box,
    Frame,
    Panel,
    Sizes,
    Span,
    box_of,
    sizes_of,
)


class Mixer:
    def __init__(self, packing: Packing, evaluator: Evaluator) -> None:
        self.packing, self.roles, self.evaluator, self.builder = packing, packing.roles, evaluator, evaluator.builder
        self.kernel, self.keys = evaluator.kernel, box_of(reversed(self.roles.keys))
        self.weigher = Weigher(packing, evaluator)
        (self.width,) = self.roles.width
        self.dtype = self.kernel.values[self.roles.values].dtype

    def attend(self, block: Box, group: Box, results: list[Panel]) -> None:
        weights = self.weigher.weights(block, group)
        builder, packing, lanes, width = self.builder, self.packing, self.roles.lanes, box_of([self.width])
        tile = packing.rows(lanes)
        for box in banks_of(builder, group, tile, self.width.extent + 1):
            rows = Frame(box, lanes, _side_by_side(box, tile))
            mixed, scale = self._mixed(block, rows, weights), builder.panel("scale", DType.F32, rows)
            strides = {axis: stride for axis, stride in mixed.strides.items() if axis != self.width}
            Arithmetic(builder, rows).reciprocal(
                scale, mixed._replace(strides=strides, offset=Affine(self.width.extent))
            )
            frame = Frame(box | width, lanes, (*rows.free, self.width))
            write_results(self.evaluator, block, frame, mixed, scale, results)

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
            start_sums(builder, whole(mixed.buffer, frame.partitions))
        for box in builder.cover(frame.box, self.packing.rows(lanes)):
            dst = mixed.access(Frame(box | wider, lanes, (self.width,)))
            for step, some in enumerate(weights, is_started):
                here = some.box | box | wider
                stationary = some.access(Frame(here, some.lanes, tuple(lanes)))
                moving = values.access(Frame(here, some.lanes, (self.width,)))
                builder.emit(ir.Matmul(Engine.TENSOR, dst, stationary, moving, Affine(step)))
        return mixed


def write_results(
    evaluator: Evaluator, block: Box, frame: Frame, mixed: Panel, scale: Panel, results: list[Panel]
) -> None:
    builder, stores, number = evaluator.builder, evaluator.kernel.stores, evaluator.kernel.reductions[-1]
    is_all = [store.value for store in stores] == [number]
    dst = results[0] if is_all else builder.panel("weighted", DType.F32, frame)
    # A wholly masked row's total is 0, and so are its sums.
    Arithmetic(builder, frame).combine(dst, scale, Step(Chip.MINIMUM, LARGEST), Step(Chip.MULTIPLY, mixed))
    if not is_all:
        evaluator.block = block
        evaluator.bind(number, frame, dst)
        for store, result in zip(stores, results, strict=True):
            evaluator.write_store(store, frame, result)


def _side_by_side(box: Box, tile: Sizes) -> Axes:
    return tuple(axis for axis in box if box[axis].size > tile[axis])
