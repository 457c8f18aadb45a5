"""Work on rows that each fit one partition: a row's largest keys, its elements at given places, or its scan."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ranvier.base.affine import Affine
from ranvier.base.dtypes import DType
from ranvier.graph import build
from ranvier.graph.ops import Fn
from ranvier.kernel.ir import Axes, Kernel, Largest, Pick, Scan
from ranvier.machine import ir
from ranvier.machine.ir import Engine, Piece
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.transfer import close_store, open_store
from ranvier.schedule.cost import Cost, pass_ns
from ranvier.schedule.estimate import duration, staging_cost, store_cost
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.schedule.seats import seated_lanes
from ranvier.schedule.tiles import (
    Box,
    Frame,
    Lanes,
    Panel,
    Span,
    box_of,
    extents,
    fill,
    pick_lanes,
    sizes_text,
    tile_count,
    volume,
)

FOUND_AT_ONCE = 8
PICKED_AT_ONCE = 2048


def _searched_axes(kernel: Kernel) -> Axes:
    op = kernel.values[kernel.reductions[0]].op
    assert isinstance(op, Largest | Pick | Scan)
    return op.over


@dataclass(frozen=True)
class SelectionPlan:
    kernel: Kernel
    lanes: Lanes
    estimated_ns: float

    def describe(self) -> str:
        return f"One row to a partition, {sizes_text(self.lanes)} at a time."

    def build(self, operands: Operands, budget: Budget) -> list[Piece]:
        kernel, (store,) = self.kernel, self.kernel.stores
        rows = {axis: self.lanes.get(axis, 1) for axis in kernel.axes if axis not in kernel.along}
        builder = Builder(kernel, operands, budget, dict.fromkeys(rows, "row") | dict.fromkeys(kernel.along, "place"))
        evaluator = Evaluator(builder)
        ways: dict[type, Callable[[Evaluator, Box], None]] = {
            Largest: self._largest,
            Pick: self._pick,
            Scan: self._scan,
        }
        select = ways[type(kernel.values[store.value].op)]
        for block in builder.grid(box_of(kernel.axes), rows):
            select(evaluator, block)
        return builder.pieces

    def _row(self, block: Box) -> Frame:
        over = _searched_axes(self.kernel)
        rows = {axis: span for axis, span in block.items() if axis not in self.kernel.along}
        return Frame(rows | box_of(over), self.lanes, over)

    def _largest(self, evaluator: Evaluator, block: Box) -> None:
        """Each round finds eight keys, and strikes them out for the next."""
        builder, (store,), (place,) = evaluator.builder, self.kernel.stores, self.kernel.along
        row = self._row(block)
        keys = builder.panel("keys", DType.S32, row)
        evaluator.stage(self.kernel.values[store.value].args[0], row, keys)
        left = keys._replace(dtype=DType.F32).access(row)
        result = open_store(builder, store, block, self.lanes)

        def found(box: Box) -> ir.Access:
            eight = result._replace(dtype=DType.F32).access(Frame(box, self.lanes, (place,)))
            builder.emit(ir.LargestEight(Engine.VECTOR, eight, left))
            return eight

        earlier = place.extent - FOUND_AT_ONCE
        for box in builder.cover(block | {place: Span(Affine(), earlier)}, {place: FOUND_AT_ONCE}) if earlier else ():
            builder.emit(ir.StrikeOut(Engine.VECTOR, left, left, found(box)))
        found(block | {place: Span(Affine(earlier), FOUND_AT_ONCE)})
        close_store(builder, store, result)

    def _scan(self, evaluator: Evaluator, block: Box) -> None:
        builder, (store,) = evaluator.builder, self.kernel.stores
        op, (source,), dtype = self.kernel.values[store.value]
        row = self._row(block)
        terms, result = evaluator.value(source, row), open_store(builder, store, block, self.lanes)
        assert isinstance(op, Scan) and isinstance(terms, Panel)
        src, dst = terms.access(row), result.access(Frame(block, self.lanes, self.kernel.along))
        ones = builder.constant(1.0, dtype, self.lanes).access(row)
        first = -0.0 if op.fn is Fn.ADD else float(build.identity(op.fn, dtype))
        builder.emit(ir.Scan(Engine.VECTOR, dst, op.fn.value, src, ones, first))
        close_store(builder, store, result)

    def _pick(self, evaluator: Evaluator, block: Box) -> None:
        builder, kernel, (store,) = evaluator.builder, self.kernel, self.kernel.stores
        source, index = kernel.values[store.value].args
        row = self._row(block)
        table = evaluator.value(source, row)
        assert isinstance(table, Panel)
        along = fill(kernel.along[::-1], extents(kernel.along), PICKED_AT_ONCE)
        for box in builder.cover(block, dict.fromkeys(kernel.along, 1) | along):
            frame = Frame(box, self.lanes, tuple(along))
            places, result = builder.panel("places", DType.S32, frame), builder.panel("picked", table.dtype, frame)
            evaluator.stage(index, frame, places)
            indices = places._replace(dtype=DType.U32).access(frame)
            builder.emit(ir.Pick(Engine.GPSIMD, result.access(frame), table.access(row), indices))
            close_store(builder, store, result)


def propose(kernel: Kernel, budget: Budget) -> Iterator[SelectionPlan]:
    (store,), over = kernel.stores, extents(_searched_axes(kernel))
    op, args, _ = kernel.values[store.value]
    rows = [axis for axis in reversed(kernel.axes) if axis not in kernel.along]
    seated = [lanes for lanes in seated_lanes(kernel) if lanes.keys() <= set(rows)]
    for lanes in pick_lanes(rows, extents(rows)), *seated:
        sizes = dict.fromkeys(rows, 1) | lanes | extents(kernel.along) | over
        wanted = volume(extents(kernel.along))
        passes = 2 * wanted // FOUND_AT_ONCE if isinstance(op, Largest) else 1 + isinstance(op, Scan)
        cost = Cost(vector_ns=passes * pass_ns(volume(over), budget.target))
        cost = cost.plus(store_cost(kernel, store, sizes, lanes, budget))
        for arg in args:
            cost = cost.plus(staging_cost(kernel, arg, sizes, lanes, budget))
        yield SelectionPlan(kernel, lanes, duration(cost) * tile_count(extents(rows), lanes))
