"""Gathers and scatters of rows: one row to a partition, addressed by the DMA engine."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ranvier.base.affine import Affine, coalesce
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Kernel, Load, Store
from ranvier.machine.ir import CORE, Access, Dma, Engine, Piece
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.arithmetic import Arithmetic
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.transfer import close_store
from ranvier.schedule.cost import Cost, transfers_ns
from ranvier.schedule.estimate import duration, fetch_cost, fetched, store_cost
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import (
    Frame,
    Lanes,
    Sizes,
    box_of,
    by_stride,
    extents,
    fill,
    pick_lanes,
    sizes_text,
    start_of,
    tile_count,
    volume,
)


def addressing(kernel: Kernel) -> tuple[Load | Store, int]:
    """A kernel's indirect access and the value that numbers its rows."""
    store = kernel.stores[0]
    if store.row is not None:
        return store, store.row
    op, args, _ = kernel.values[store.value]
    assert isinstance(op, Load)
    return op, args[0]


@dataclass(frozen=True)
class IndirectPlan:
    kernel: Kernel
    lanes: Lanes
    along: Sizes
    estimated_ns: float

    def describe(self) -> str:
        return f"One row to a partition, {sizes_text(self.lanes)} at a time."

    def build(self, operands: Operands, budget: Budget) -> list[Piece]:
        kernel, (store,) = self.kernel, self.kernel.stores
        table, row = addressing(kernel)
        columns = table.index.terms
        rows = [axis for axis in kernel.axes if axis not in columns]
        builder = Builder(kernel, operands, budget, dict.fromkeys(rows, "row") | dict.fromkeys(columns, "col"))
        evaluator, buffer = Evaluator(builder), operands.own[table.operand]
        item = {axis: self.lanes.get(axis, 1) for axis in rows}
        if tile_count(extents(columns), self.along) * 4 * len(kernel.values) > budget.block_instructions:
            item |= {axis: self.along.get(axis, 1) for axis in columns}
        for block in builder.grid(box_of(kernel.axes), item):
            across = Frame({axis: block[axis] for axis in rows}, self.lanes, ())
            numbers = builder.panel("rows", DType.S32, across)
            evaluator.write(row, across, numbers)
            shift = Arithmetic(builder, across).column(numbers)
            for box in builder.cover(block, {axis: self.along.get(axis, 1) for axis in columns}):
                frame = Frame(box, self.lanes, tuple(self.along))
                panel = builder.panel("picked", buffer.dtype, frame)
                run = coalesce((columns[axis], box[axis].size) for axis in self.along) or [(1, 1)]
                dims = ((table.pitch, frame.partitions), *run)
                offset = start_of(table.index, box) + Affine.of(CORE, table.core_step)
                far = Access(buffer, buffer.dtype, offset, dims, shift=shift, pitch=table.pitch)
                if table is store:
                    evaluator.write(store.value, frame, panel)
                    builder.emit(Dma(Engine.DMA, far, panel.access(frame)))
                else:
                    builder.emit(Dma(Engine.DMA, panel.access(frame), far))
                    close_store(builder, store, panel)
        return builder.pieces


def propose(kernel: Kernel, budget: Budget) -> Iterator[IndirectPlan]:
    table, row = addressing(kernel)
    rows = [axis for axis in reversed(kernel.axes) if axis not in table.index.terms]
    columns = by_stride(table.index.terms, table.index)
    room = budget.sbuf_bytes // (8 * (2 + len(kernel.values)))
    lanes, along = pick_lanes(rows, extents(rows)), fill(columns, extents(columns), room)
    sizes = dict.fromkeys(kernel.axes, 1) | lanes | along
    cost = Cost(transfers_ns(volume(lanes), 1, volume(along) * kernel.operands[table.operand].dtype.bytes, 1, budget))
    for number in fetched(kernel, [row] if isinstance(table, Load) else [row, table.value]):
        cost = cost.plus(fetch_cost(kernel, number, sizes, lanes, budget))
    if isinstance(table, Load):
        cost = cost.plus(store_cost(kernel, kernel.stores[0], sizes, lanes, budget))
    yield IndirectPlan(kernel, lanes, along, duration(cost) * tile_count(extents(kernel.axes), sizes))
