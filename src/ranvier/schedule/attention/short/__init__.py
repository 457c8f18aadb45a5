"""Attention whose rows each fit a bank of PSUM. An instruction takes as long to start as a row, so rows share them.

Scores stay in PSUM, where Vector finds the maxima of a whole bank at once, and the Tensor engine gives each row's
total. Heads with few queries lie one above another on the partitions, and queries and keys are multiplied on whichever
partitions their home has them. Small windows go through `upright`, and other rows through `weights` and `mixing`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ranvier.machine.ir import Piece
from ranvier.schedule.attention.short.mixing import Mixer
from ranvier.schedule.attention.short.packing import Packing
from ranvier.schedule.attention.short.upright import Upright
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.transfer import close_store, open_store
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import Sizes, box_of, sizes_text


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
        return [piece for part in self.parts for piece in _pieces(part, operands, budget)]


def _pieces(part: Part, operands: Operands, budget: Budget) -> list[Piece]:
    packing, roles, kernel = part.packing, part.packing.roles, part.packing.roles.kernel
    builder = Builder(
        kernel, operands, budget, dict.fromkeys(kernel.axes, "head") | dict.fromkeys(roles.lanes, "query")
    )
    evaluator = Evaluator(builder)
    attend = (Upright if packing.upright else Mixer)(packing, evaluator).attend
    for item in builder.grid(box_of(kernel.axes), part.item):
        evaluator.item = item | box_of(roles.keys)
        for block in builder.cover(item, part.block):
            results = [open_store(builder, store, block, packing.result_lanes) for store in kernel.stores]
            for group in builder.cover({axis: block[axis] for axis in packing.rows({})}, part.group):
                attend(block, group, results)
            for store, result in zip(kernel.stores, results, strict=True):
                close_store(builder, store, result)
    return builder.pieces
