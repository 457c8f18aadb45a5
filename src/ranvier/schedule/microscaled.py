"""Products of MX data. A block of the right operand stays in SBUF, and the left's tiles sweep past it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Kernel, ScaledContract
from ranvier.machine.ir import Engine, Memory, Piece, ScaledMatmul
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.transfer import close_store, open_store
from ranvier.schedule.contraction.tiles import matmuls_ns
from ranvier.schedule.cost import Cost
from ranvier.schedule.estimate import duration, staging_cost, store_cost
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import (
    Box,
    Frame,
    Lanes,
    Sizes,
    box_of,
    extents,
    fill,
    ladder,
    sizes_text,
    tile_count,
)
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, QUADRANT

_BLOCKS_AT_ONCE = 2


def _contract(kernel: Kernel) -> ScaledContract:
    op = kernel.values[kernel.reductions[0]].op
    assert isinstance(op, ScaledContract)
    return op


def _depth(kernel: Kernel) -> Lanes:
    groups, places = _contract(kernel).over
    return {groups: min(groups.extent, PARTITIONS // QUADRANT), places: QUADRANT}


@dataclass(frozen=True)
class MicroscaledPlan:
    kernel: Kernel
    lanes: Lanes
    free: Sizes
    held: Sizes
    sweep: Sizes
    """The rows that one point of the grid computes."""
    estimated_ns: float

    def describe(self) -> str:
        tile = f"{sizes_text(self.lanes)} by {sizes_text(self.free)}"
        return f"One matmul of MX data sums {sizes_text(_depth(self.kernel))} into {tile}."

    def build(self, operands: Operands, budget: Budget) -> list[Piece]:
        labels = (
            dict.fromkeys(self.lanes, "m") | dict.fromkeys(self.held, "n") | dict.fromkeys(_depth(self.kernel), "k")
        )
        builder = Builder(self.kernel, operands, budget, labels)
        evaluator = Evaluator(builder)
        for item in builder.grid(box_of(self.kernel.axes), self.held | self.sweep):
            evaluator.item = item
            for block in builder.cover(item, self.held | self.lanes, blocks=True):
                self._block(builder, evaluator, block)
        return builder.pieces

    def _block(self, builder: Builder, evaluator: Evaluator, block: Box) -> None:
        kernel, op, depth = self.kernel, _contract(self.kernel), _depth(self.kernel)
        (number,), (store,), summed = kernel.reductions, kernel.stores, box_of(op.over)
        evaluator.block = block
        frees = [tuple(self.lanes), tuple(self.free)] * 2
        panels = [
            evaluator.operand(arg, Frame(block | summed, depth, free), stationary=False)
            for arg, free in zip(kernel.values[number].args, frees, strict=True)
        ]
        result = open_store(builder, store, block, self.lanes)
        for box in builder.cover(block, dict.fromkeys(self.held, 1) | self.free | self.lanes):
            frame = Frame(box, self.lanes, tuple(self.free))
            psum = builder.panel("psum", DType.F32, frame, Memory.PSUM)
            for step in builder.cover(summed, depth):
                left, right, *scales = (
                    panel.access(Frame(box | step, depth, free)) for panel, free in zip(panels, frees, strict=True)
                )
                progress = step[op.over[0]].start.exactly_over(depth[op.over[0]])
                builder.emit(
                    ScaledMatmul(
                        Engine.TENSOR,
                        psum.access(frame),
                        left,
                        right,
                        progress,
                        stationary_scale=scales[0],
                        moving_scale=scales[1],
                        formats=op.formats,
                    )
                )
            evaluator.bind(number, frame, psum)
            evaluator.write_store(store, frame, result)
        close_store(builder, store, result)


def propose(kernel: Kernel, budget: Budget) -> Iterator[MicroscaledPlan]:
    (rows,), (store,), depth = kernel.along, kernel.stores, _depth(kernel)
    summed, lanes = extents(depth), {rows: min(rows.extent, PARTITIONS)}
    features = [axis for axis in reversed(kernel.axes) if axis != rows]
    left, right, left_scales, right_scales = kernel.values[kernel.reductions[0]].args

    def staging(numbers: tuple[int, int], sizes: Sizes) -> Cost:
        words, scales = (staging_cost(kernel, number, sizes | summed, depth, budget) for number in numbers)
        return words.plus(scales)

    swept = staging((left, left_scales), lanes)
    for width in MATMUL_MOVING_MAX, PARTITIONS:
        free = fill(features, extents(features), width, most=1)
        work = Cost(tensor_ns=matmuls_ns(extents(kernel.axes) | summed, depth, lanes, free, DType.BF16, budget))
        for rung, held in enumerate(ladder(features, free)):
            kept = staging((right, right_scales), held)
            block = swept.plus(store_cost(kernel, store, held | lanes, lanes, budget))
            if (rung or width > PARTITIONS) and _BLOCKS_AT_ONCE * (kept.room + block.room) > budget.sbuf_bytes:
                break
            length = block.instructions + tile_count(held, free) * (tile_count(summed, depth) + 1)
            sweep = {rows: min(rows.extent, PARTITIONS * max(1, budget.block_instructions // length))}
            total = work.plus(kept, tile_count(extents(kernel.axes), held | sweep))
            total = total.plus(block, tile_count(extents(kernel.axes), held | lanes))
            yield MicroscaledPlan(kernel, lanes, free, held, sweep, duration(total) + kept.serial_ns)
