"""Matmuls and convolutions on the Tensor engine.

One operand's block stays in SBUF while the other's sweep past it. Producers run as blocks are loaded, and consumers
as tiles leave PSUM. A convolution is the same nest, with its taps as further summed axes over a halo.
"""

from __future__ import annotations

from dataclasses import dataclass

from ranvier.base.affine import Affine
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Axes, Kernel
from ranvier.machine.ir import Engine, Matmul, Memory, Piece
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.arithmetic import Arithmetic
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.transfer import close_store, open_store
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import Box, Frame, Lanes, Panel, Sizes, box_of, sizes_text


def multiply(
    builder: Builder, stationary: Panel, moving: Panel, frame: Frame, summed: Box, psum: Panel | None = None
) -> Panel:
    """One tile of the product, summed over all of `summed`, in PSUM."""
    depth = stationary.lanes
    psum = psum or builder.panel("psum", DType.F32, frame, Memory.PSUM)
    dst = psum.access(frame)
    for step in builder.cover(summed, depth | {axis: 1 for axis in summed if axis not in depth}):
        box = frame.box | step
        progress = Affine.combine(
            [((step[axis].start - summed[axis].start).exactly_over(depth.get(axis, 1)), 1) for axis in summed]
        )
        operands = (
            stationary.access(Frame(box, depth, tuple(frame.lanes))),
            moving.access(Frame(box, depth, frame.free)),
        )
        builder.emit(Matmul(Engine.TENSOR, dst, *operands, progress))
    return psum


@dataclass(frozen=True)
class ContractionPlan:
    kernel: Kernel
    stationary: int
    moving: int
    depth: Lanes
    """The summed axes that lie across the partitions of both operands."""
    lanes: Lanes
    free: Sizes
    item: Sizes
    """The part of the output that one point of the grid computes."""
    block: Sizes
    """The part that is computed from one block of each operand. The sweeping operand's axes come last."""
    summed_block: Sizes
    estimated_ns: float

    def describe(self) -> str:
        return (
            f"v{self.stationary} is stationary. One matmul sums {sizes_text(self.depth)} into "
            f"{sizes_text(self.lanes)} by {sizes_text(self.free)}. A block is {sizes_text(self.block)}."
        )

    def build(self, operands: Operands, budget: Budget) -> list[Piece]:
        kernel = self.kernel
        labels = dict.fromkeys(kernel.axes, "b") | dict.fromkeys(self.summed_block, "k")
        mine, theirs = kernel.axes_of[self.stationary], kernel.axes_of[self.moving]
        labels |= {axis: "m" if axis in mine else "n" for axis in kernel.axes if (axis in mine) != (axis in theirs)}
        builder = Builder(kernel, operands, budget, labels)
        evaluator = Evaluator(builder)
        for item in builder.grid(box_of(kernel.axes), self.item):
            evaluator.item = item
            for block in builder.cover(item, self.block, blocks=True):
                self._block(builder, evaluator, block)
        return builder.pieces

    def _block(self, builder: Builder, evaluator: Evaluator, block: Box) -> None:
        (number,), stores = self.kernel.reductions, self.kernel.stores
        free: Axes = tuple(self.free)
        tile = {axis: (self.lanes | self.free).get(axis, 1) for axis in self.block}
        evaluator.block = block

        def operands(summed: Box) -> tuple[Panel, Panel]:
            return (
                evaluator.operand(
                    self.stationary, Frame(block | summed, self.depth, tuple(self.lanes)), stationary=True
                ),
                evaluator.operand(self.moving, Frame(block | summed, self.depth, free), stationary=False),
            )

        everything = box_of(self.summed_block)
        sums = None
        if any(size < axis.extent for axis, size in self.summed_block.items()):
            sums = builder.panel("sums", DType.F32, Frame(block, self.lanes, free))
            builder.copy(sums, 0.0, block)
            for summed in builder.cover(everything, self.summed_block):
                panels = operands(summed)
                for box in builder.cover(block, tile):
                    frame = Frame(box, self.lanes, free)
                    Arithmetic(builder, frame).binary(sums, Chip.ADD, multiply(builder, *panels, frame, summed), sums)
        else:
            panels = operands(everything)
        results = [open_store(builder, store, block, self.lanes) for store in stores]
        for box in builder.cover(block, tile):
            frame = Frame(box, self.lanes, free)
            evaluator.bind(number, frame, sums or multiply(builder, *panels, frame, everything))
            for store, result in zip(stores, results, strict=True):
                evaluator.write_store(store, frame, result)
        for store, result in zip(stores, results, strict=True):
            close_store(builder, store, result)
