"""Gathers and scatters of rows: one row to a partition, addressed by the DMA engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ranvier.base.affine import Affine, coalesce
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Kernel, Load, Store
from ranvier.machine.ir import Access, Buffer, Dma, Engine, Piece
from ranvier.schedule.arithmetic import Arithmetic
from ranvier.schedule.builder import Builder
from ranvier.schedule.evaluate import Evaluator
from ranvier.schedule.plan import Machine
from ranvier.schedule.tiles import (
    Frame,
    Lanes,
    Sizes,
    box_of,
    by_stride,
    extents,
    fill,
    pick_lanes,
    start_of,
    tile_count,
)
from ranvier.schedule.transfer import close_store


def addressing(kernel: Kernel) -> tuple[Load | Store, int] | None:
    """A kernel's indirect access and the value that numbers its rows."""
    store = kernel.stores[0]
    op, args, _ = kernel.values[store.value]
    if store.row is not None:
        return store, store.row
    return (op, args[0]) if isinstance(op, Load) and args else None


@dataclass(frozen=True)
class IndirectPlan:
    family: ClassVar[str] = "indirect"
    kernel: Kernel
    lanes: Lanes
    along: Sizes
    estimated_ns: float = 0

    def build(self, operands: Sequence[Buffer], machine: Machine) -> list[Piece]:
        kernel, (store,) = self.kernel, self.kernel.stores
        table, row = addressing(kernel) or (store, 0)
        columns = table.index.terms
        rows = [axis for axis in kernel.axes if axis not in columns]
        builder = Builder(kernel, operands, machine, dict.fromkeys(rows, "row") | dict.fromkeys(columns, "col"))
        evaluator, buffer = Evaluator(builder), operands[table.operand]
        item = {axis: self.lanes.get(axis, 1) for axis in rows}
        if tile_count(extents(columns), self.along) * 4 * len(kernel.values) > machine.block_instructions:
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
                offset: Affine = start_of(table.index, box)
                far = Access(buffer, buffer.dtype, offset, dims, shift=shift, pitch=table.pitch)
                if table is store:
                    evaluator.write(store.value, frame, panel)
                    builder.emit(Dma(Engine.DMA, far, panel.access(frame)))
                else:
                    builder.emit(Dma(Engine.DMA, panel.access(frame), far))
                    close_store(builder, store, panel)
        return builder.pieces


def propose(kernel: Kernel, machine: Machine) -> Iterator[IndirectPlan]:
    table, _ = addressing(kernel) or (kernel.stores[0], 0)
    rows = [axis for axis in reversed(kernel.axes) if axis not in table.index.terms]
    columns = by_stride(table.index.terms, table.index)
    room = machine.sbuf_bytes // (8 * (2 + len(kernel.values)))
    yield IndirectPlan(kernel, pick_lanes(rows, extents(rows)), fill(columns, extents(columns), room))
