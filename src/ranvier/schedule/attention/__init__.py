"""Attention with its scores kept on chip: queries across partitions, keys along them, and a softmax that runs online
when the keys come in more than one block."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ranvier.kernel.ir import Kernel
from ranvier.machine.ir import Piece
from ranvier.schedule.attention.band import LONG_ROW, Band
from ranvier.schedule.attention.banded import BandedAttention
from ranvier.schedule.attention.biases import Linear
from ranvier.schedule.attention.roles import Scoring
from ranvier.schedule.attention.softmax import Attention
from ranvier.schedule.builder import Builder
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import Lanes, Sizes, box_of, sizes_text


@dataclass(frozen=True)
class AttentionPlan:
    kernel: Kernel
    scoring: Scoring | None
    form: Linear | None
    """If there is one, the Tensor engine adds its biases."""
    lanes: Lanes
    """Queries."""
    width: Sizes
    """The part of each value that one matmul takes."""
    key_tile: Sizes
    key_lanes: Lanes
    key_block: Sizes
    item: Sizes
    block: Sizes
    group: Sizes
    """The tiles of queries that go through each phase together, sharing the instructions on their statistics."""
    turns_by_dma: bool
    band: Band | None
    """If there is one, it cuts a head's queries into blocks, and each tile of them meets only its own keys."""
    estimated_ns: float

    @property
    def single_pass(self) -> bool:
        return all(size == axis.extent for axis, size in self.key_block.items())

    def describe(self) -> str:
        return (
            f"{sizes_text(self.lanes)} lie across the partitions, and meet {sizes_text(self.key_block)} at once. "
            f"A block is {sizes_text(self.block)}."
        )

    def build(self, operands: Operands, budget: Budget) -> list[Piece]:
        labels = dict.fromkeys(self.kernel.axes, "head") | dict.fromkeys(self.lanes, "query")
        if self.band and self.turns_by_dma and self.band.longest < LONG_ROW:
            # Loading the next head would hold up the queue that transposes weights, for longer than a row takes.
            budget = replace(budget, unrolled=False)
        builder = Builder(self.kernel, operands, budget, labels | dict.fromkeys(self.key_block, "key"))
        if self.band:
            BandedAttention(self, builder, self.band).everything()
            return builder.pieces
        attention = Attention(self, builder)
        for item in builder.grid(box_of(self.kernel.axes), self.item):
            attention.evaluator.item = item | box_of(self.key_block) if self.single_pass else item
            for block in builder.cover(item, self.block):
                attention.block(block)
        return builder.pieces
