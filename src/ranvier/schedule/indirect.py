"""Gathers and scatters of rows: one row to a partition, addressed by the DMA engine."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ranvier.base.affine import Affine
from ranvier.kernel.ir import Axis, Kernel, Load, Store
from ranvier.machine.ir import Piece
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.rows import move_rows
from ranvier.schedule.builder.transfer import close_store
from ranvier.schedule.estimate import duration, fetch_cost, fetched, store_cost
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.schedule.routes import moving_rows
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
    tile_count,
    volume,
)
from ranvier.target import PARTITIONS

PART_BYTES_MIN = 2048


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
        columns = [axis for axis in table.index.terms if axis not in self.lanes]
        rows = [axis for axis in kernel.axes if axis not in columns]
        builder = Builder(kernel, operands, budget, dict.fromkeys(rows, "row") | dict.fromkeys(columns, "col"))
        evaluator, dtype = Evaluator(builder), kernel.operands[table.operand].dtype
        item = {axis: self.lanes.get(axis, 1) for axis in rows}
        if tile_count(extents(columns), self.along) * 4 * len(kernel.values) > budget.block_instructions:
            item |= {axis: self.along.get(axis, 1) for axis in columns}
        for block in builder.grid(box_of(kernel.axes), item):
            for box in builder.cover(block, {axis: self.along.get(axis, 1) for axis in columns}):
                frame = Frame(box, self.lanes, tuple(self.along))
                panel = builder.panel("picked", dtype, frame)
                if table is store:
                    evaluator.write(store.value, frame, panel)
                move_rows(evaluator, table, row, panel)
                if table is not store:
                    close_store(builder, store, panel)
        return builder.pieces


def propose(kernel: Kernel, budget: Budget) -> Iterator[IndirectPlan]:
    table, _ = addressing(kernel)
    rows = [axis for axis in reversed(kernel.axes) if axis not in table.index.terms]
    yield _plan(kernel, rows, budget)
    if not table.index.terms:
        return
    # A row moves through one partition, so a few long rows are better cut in parts.
    outermost = by_stride(table.index.terms, table.index)[-1]
    row_bytes = volume(extents(table.index.terms)) * kernel.operands[table.operand].dtype.bytes
    most = min(PARTITIONS // volume(extents(rows)), row_bytes // PART_BYTES_MIN)
    count = next((count for count in range(most, 1, -1) if outermost.extent % count == 0), None)
    if count:
        part, within = Axis("part", count), Axis("within", outermost.extent // count)
        in_parts = kernel.substitute({outermost: Affine.of(part, within.extent) + Affine.of(within)})
        yield _plan(in_parts, [part, *rows], budget)


def _plan(kernel: Kernel, spread: list[Axis], budget: Budget) -> IndirectPlan:
    table, row = addressing(kernel)
    columns = by_stride([axis for axis in table.index.terms if axis not in spread], table.index)
    room = budget.sbuf_bytes // (8 * (2 + len(kernel.values)))
    lanes, along = pick_lanes(spread, extents(spread)), fill(columns, extents(columns), room)
    sizes = dict.fromkeys(kernel.axes, 1) | lanes | along
    cost = moving_rows(table.index, kernel.axes_of[row], sizes, lanes, kernel.operands[table.operand].dtype, budget)
    for number in fetched(kernel, [row] if isinstance(table, Load) else [row, table.value]):
        cost = cost.plus(fetch_cost(kernel, number, sizes, lanes, budget))
    if isinstance(table, Load):
        cost = cost.plus(store_cost(kernel, kernel.stores[0], sizes, lanes, budget))
    return IndirectPlan(kernel, lanes, along, duration(cost) * tile_count(extents(kernel.axes), sizes))
