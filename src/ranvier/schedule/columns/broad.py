"""Every partition works out each row's statistics for itself. That suits any chip, and any use of them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Apply, Axes, Fold, Store
from ranvier.machine.ir import Memory, Piece
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.transfer import close_store, open_store
from ranvier.schedule.columns.slabs import Slabs, before_scaling, broad_sum
from ranvier.schedule.cost import Cost, Streams
from ranvier.schedule.estimate import EXPOSED, duration
from ranvier.schedule.general import row_axes, wide_stores
from ranvier.schedule.general.plans import PIPELINE_DEPTH
from ranvier.schedule.instructions import Shape, Sums, instructions_of, price
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import Box, Panel, Sizes, box_of, extents, fill, sizes_text, tile_count, volume
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, PSUM_ELEMENTS_MAX

STATISTICS_IN_PSUM_MAX = 4


@dataclass(frozen=True)
class BroadPlan:
    slabs: Slabs
    across: Sizes
    """The rows that lie side by side in each partition."""
    estimated_ns: float

    def describe(self) -> str:
        return f"Rows run down the partitions, {sizes_text(self.across)} side by side, and Tensor sums them."

    def build(self, operands: Operands, budget: Budget) -> list[Piece]:
        rows, _ = row_axes(self.slabs.kernel)
        builder = Builder(self.slabs.kernel, operands, budget, self.slabs.builder_labels())
        evaluator = Evaluator(builder)
        for block in builder.grid(box_of(rows), {axis: self.across.get(axis, 1) for axis in rows}):
            _Block(self, evaluator, block).build()
        return builder.pieces


class _Block:
    def __init__(self, plan: BroadPlan, evaluator: Evaluator, block: Box) -> None:
        self.plan, self.slabs, self.evaluator, self.builder = plan, plan.slabs, evaluator, evaluator.builder
        self.kernel = evaluator.kernel
        self.rows, self.columns = row_axes(self.kernel)
        self.parts = self.slabs.parts(self.builder, block, tuple(plan.across))
        self.whole = self.parts[0]._replace(box=block | box_of(self.columns))
        self.statistics = self.whole.narrow(self.rows)
        evaluator.block = self.whole.box
        if self.slabs.count <= volume(plan.across):
            evaluator.long_rows = self.slabs.walked

    def build(self) -> None:
        builder, evaluator, kernel = self.builder, self.evaluator, self.kernel
        wide = wide_stores(kernel)
        results = [open_store(builder, store, self.whole.box, self.slabs.lanes) for store in wide]
        spread = [] if builder.target.two_vector_inputs else self._spread()[:STATISTICS_IN_PSUM_MAX]
        for number in sorted({*kernel.reductions, *spread}):
            if number in kernel.reductions:
                (terms,), across = kernel.values[number].args, tuple(self.plan.across)
                total = broad_sum(evaluator, self.slabs, terms, self.parts, across)
                evaluator.bind(number, self.statistics, total)
            else:  # On older chips Vector takes two operands in one cycle if one of them is in PSUM.
                frame = self.statistics.narrow(kernel.axes_of[number])
                panel = builder.panel("statistic", DType.F32, frame, Memory.PSUM)
                evaluator.write(number, frame, panel)
                evaluator.supply(number, frame, panel)
        for store in kernel.stores:
            if store not in wide:
                self._store_statistic(store)
        for store, result in zip(wide, results, strict=True):
            for part in self.parts:
                evaluator.write_store(store, part, result)
            close_store(builder, store, result)

    def _store_statistic(self, store: Store) -> None:
        """Every partition has it, so the first one's is stored."""
        box = {axis: self.whole.box[axis] for axis in self.rows}
        value, result = self.evaluator.value(store.value, self.statistics), open_store(self.builder, store, box, {})
        self.builder.copy(result, value._replace(lanes={}) if isinstance(value, Panel) else value, box)
        close_store(self.builder, store, result)

    def _varies(self, number: int, axes: Axes) -> bool:
        return any(axis in axes for axis in self.kernel.axes_of[number])

    def _spread(self) -> list[int]:
        """The statistics that meet whole rows."""
        found = []
        for number, (op, args, _) in enumerate(self.kernel.values):
            if isinstance(op, Apply) and len(args) == 2 and self._varies(number, self.columns):
                found += [
                    self._unscaled(arg) for arg in map(self.evaluator.skip_copies, args) if self._is_statistic(arg)
                ]
        return [number for number in dict.fromkeys(found) if number not in self.kernel.reductions]

    def _unscaled(self, number: int) -> int:
        """The instruction that takes a statistic to the rows can scale it on the way."""
        source = before_scaling(self.kernel, number)
        is_held = source is not None and (source in self.kernel.reductions or self._is_statistic(source))
        return source if source is not None and is_held else number

    def _is_statistic(self, number: int) -> bool:
        op, args, dtype = self.kernel.values[number]
        if self.evaluator.pinned[number]:
            plain = isinstance(op, Apply) and len(args) <= 2 and dtype is DType.F32
        else:
            plain = dtype.is_float
        return plain and self._varies(number, self.rows) and not self._varies(number, self.columns)


def _across(slabs: Slabs) -> Sizes:
    rows = extents(slabs.order)
    wanted = max(PARTITIONS, ceil_div(volume(rows), PIPELINE_DEPTH))
    most = min(MATMUL_MOVING_MAX, PSUM_ELEMENTS_MAX // slabs.count)
    return fill(slabs.order, rows, most if 2 * wanted > volume(rows) else min(most, wanted), slabs.dims)


def _block_cost(slabs: Slabs, across: Sizes, budget: Budget) -> Cost:
    kernel, target, width = slabs.kernel, budget.target, volume(across)
    cost, streams = slabs.moving_cost(across, budget), Streams()
    for op, args, _ in kernel.values:
        if isinstance(op, Fold):
            cost = cost.plus(Cost(tensor_ns=slabs.summing_ns(args[0], width, target), instructions=slabs.count))
    along = frozenset(across if slabs.count <= width else (*across, *slabs.walked))
    for instruction, times in instructions_of(kernel, Shape(along, Sums.BY_TENSOR)).items():
        count = slabs.count if any(axis in slabs.columns for axis in instruction.axes) else 1
        apart = count if any(axis in slabs.walked for axis in instruction.column_axes) else 1
        elements = count * (width if any(axis in across for axis in instruction.axes) else 1)
        streams.add(price(instruction, elements // apart, target), times * apart)
        cost.instructions += times
    is_alone = tile_count(extents(slabs.order), across) == 1
    return cost.plus(Cost(vector_ns=streams.as_vector_ns(1 if is_alone else math.inf)))


def sketch(slabs: Slabs, budget: Budget) -> Cost:
    across = _across(slabs)
    return Cost().plus(_block_cost(slabs, across, budget), tile_count(extents(slabs.order), across))


def plan(slabs: Slabs, budget: Budget) -> BroadPlan:
    across = _across(slabs)
    cost, blocks = _block_cost(slabs, across, budget), tile_count(extents(slabs.order), across)
    exposed = min(EXPOSED, blocks - 1)  # The price of a single block already has its engines in turn.
    return BroadPlan(slabs, across, (blocks + exposed) * duration(cost) + cost.dma_ns)
