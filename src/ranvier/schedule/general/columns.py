"""Norms whose rows run down the partitions, as a matmul leaves them and as the next one wants them.

A product with ones sums each row, and gives that sum to every partition. Nothing is transposed, and a scale or an
offset for each feature is one number to a partition.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ranvier.base.affine import Affine, ceil_div
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip, Fn
from ranvier.kernel.ir import Apply, Axes, Fold, Index, Kernel, Kind, Literal, Store
from ranvier.machine.ir import Engine, Matmul, Memory, Piece
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.arithmetic import Arithmetic
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.transfer import close_store, open_store
from ranvier.schedule.contraction.tiles import main_index
from ranvier.schedule.cost import Cost, combining_ns, pass_ns
from ranvier.schedule.estimate import combines_tiles, duration, fetch_cost, store_cost
from ranvier.schedule.general import row_axes, wide_stores
from ranvier.schedule.general.plans import PIPELINE_DEPTH, STEPS_IN_AN_INSTRUCTION, all_loads
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.schedule.seats import seated_lanes
from ranvier.schedule.tiles import (
    Box,
    Frame,
    Lanes,
    Panel,
    Sizes,
    box_of,
    by_stride,
    extents,
    fill,
    sizes_text,
    tile_count,
    volume,
)
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, PATTERN_FREE_DIMS, PSUM_ELEMENTS_MAX, cycles

_SUMMED_AS_THEY_ARE = (DType.F32, DType.BF16, DType.F16)
STATISTICS_IN_PSUM_MAX = 4
PARTS_MAX = 4
STEPS_OF_A_STATISTIC = 4
"""For each instruction: an activation takes in a scale and an offset, and the rows take in the last scale."""


@dataclass(frozen=True)
class ColumnsPlan:
    kernel: Kernel
    lanes: Lanes
    across: Sizes
    """The rows that lie side by side in each partition."""
    estimated_ns: float

    def describe(self) -> str:
        return f"Rows run down the partitions, {sizes_text(self.across)} side by side, and Tensor sums them."

    def build(self, operands: Operands, budget: Budget) -> list[Piece]:
        rows, columns = row_axes(self.kernel)
        builder = Builder(self.kernel, operands, budget, dict.fromkeys(columns, "col") | dict.fromkeys(rows, "row"))
        evaluator = Evaluator(builder)
        for block in builder.grid(box_of(rows), {axis: self.across.get(axis, 1) for axis in rows}):
            _Columns(self, evaluator, block).build()
        return builder.pieces


class _Columns:
    def __init__(self, plan: ColumnsPlan, evaluator: Evaluator, block: Box) -> None:
        self.plan, self.kernel, self.evaluator, self.builder = plan, plan.kernel, evaluator, evaluator.builder
        self.rows, self.columns = row_axes(self.kernel)
        self.slab = {axis: plan.lanes.get(axis, 1) for axis in self.columns}
        slabs = tuple(axis for axis in self.columns if self.slab[axis] < axis.extent)
        free = (*slabs, *plan.across)[-PATTERN_FREE_DIMS:]
        self.whole = Frame(block | box_of(self.columns), plan.lanes, free)
        sizes = {axis: axis.extent - axis.extent % size if axis in free else size for axis, size in self.slab.items()}
        self.parts = [
            self.whole._replace(box=box) for box in self.builder.cover(self.whole.box, sizes, unroll=PARTS_MAX)
        ]
        """As many slabs as one instruction can walk. One that fills fewer partitions goes by itself."""
        self.statistics = self.whole.narrow(self.rows)
        evaluator.block = self.whole.box
        if tile_count(extents(self.columns), self.slab) <= volume(plan.across):
            evaluator.long_rows = slabs

    def build(self) -> None:
        builder, evaluator, kernel = self.builder, self.evaluator, self.kernel
        wide = wide_stores(kernel)
        results = [open_store(builder, store, self.whole.box, self.plan.lanes) for store in wide]
        spread = [] if builder.target.two_vector_inputs else self._spread()[:STATISTICS_IN_PSUM_MAX]
        for number in sorted({*kernel.reductions, *spread}):
            if number in kernel.reductions:
                evaluator.bind(number, self.statistics, self._sum(kernel.values[number].args[0]))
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
        op, args, _ = self.kernel.values[number]
        if op != Apply(Chip.MULTIPLY) or not isinstance(self.kernel.values[args[1]].op, Literal):
            return number
        is_held = args[0] in self.kernel.reductions or self._is_statistic(args[0])
        return args[0] if is_held and self.kernel.use_counts[number] == 1 else number

    def _is_statistic(self, number: int) -> bool:
        op, args, dtype = self.kernel.values[number]
        if self.evaluator.pinned[number]:
            plain = isinstance(op, Apply) and len(args) <= 2 and dtype is DType.F32
        else:
            plain = dtype.is_float
        return plain and self._varies(number, self.rows) and not self._varies(number, self.columns)

    def _sum(self, number: int) -> Panel:
        builder, lanes = self.builder, self.plan.lanes
        terms = [self._terms(number, part) for part in self.parts]
        total = builder.panel("sum", DType.F32, self.statistics, Memory.PSUM)
        dst = total.access(self.statistics)
        for part, panel in zip(self.parts, terms, strict=True):
            ones = builder.ones(panel.dtype, part.partitions, volume(lanes))
            for box in builder.cover(part.box, self.slab):
                step = Affine.combine((box[axis].start.exactly_over(tile), 1) for axis, tile in self.slab.items())
                moving = panel.access(Frame(box, lanes, tuple(self.plan.across)))
                builder.emit(Matmul(Engine.TENSOR, dst, ones, moving, step, by_ones=panel.dtype is DType.F32))
        return total

    def _terms(self, number: int, part: Frame) -> Panel:
        """In a form that a matmul takes."""
        if _may_round(self.kernel, number):
            squares = self.builder.panel("squares", DType.BF16, part)
            self.evaluator.write(number, part, squares)
            return squares
        terms = self.evaluator.value(number, part)
        if isinstance(terms, Panel) and terms.dtype in _SUMMED_AS_THEY_ARE and terms.buffer.memory is Memory.SBUF:
            return terms
        return Arithmetic(self.builder, part).typed(terms, DType.F32)


def _may_round(kernel: Kernel, number: int) -> bool:
    """Squares cannot cancel, so rounding each to bfloat16 costs less than rounding a result to it does."""
    op, args, dtype = kernel.values[number]
    is_square = op == Apply(Chip.MULTIPLY) and args[0] == args[1] and dtype is DType.F32
    results = wide_stores(kernel) or kernel.stores
    narrow = all(kernel.operands[store.operand].dtype is DType.BF16 for store in results)
    return is_square and narrow and kernel.use_counts[number] == 1


def _arrangements(kernel: Kernel, budget: Budget) -> Iterator[tuple[Lanes, Sizes, Cost]]:
    """Lanes, the rows side by side, and the cost of one block of those."""
    if kernel.kind is not Kind.ROWS:
        return
    rows, columns = row_axes(kernel)
    sums = all(op.fn is Fn.ADD and dtype.is_float for op, _, dtype in kernel.values if isinstance(op, Fold))
    wide = wide_stores(kernel)
    if not (columns and sums) or any(isinstance(value.op, Index) for value in kernel.values):
        return
    index = wide[-1].index if wide else main_index(kernel, kernel.stores[-1].value) or Affine()
    order, along, target = by_stride(rows, index), by_stride(columns, index), budget.target
    natural = fill(along, extents(along), PARTITIONS, balanced=False)
    for items in dict.fromkeys(tuple(lanes.items()) for lanes in (*seated_lanes(kernel), natural)):
        lanes = dict(items)
        if not lanes or any(axis not in columns for axis in lanes):
            continue
        walked = [axis for axis in columns if lanes.get(axis, 1) < axis.extent]
        slabs, dims = tile_count(extents(columns), lanes), len(walked)
        if slabs > PSUM_ELEMENTS_MAX or dims >= PATTERN_FREE_DIMS:
            continue
        wanted = max(PARTITIONS, ceil_div(volume(extents(rows)), PIPELINE_DEPTH))
        most = min(MATMUL_MOVING_MAX, PSUM_ELEMENTS_MAX // slabs)
        if dims > 1 and tile_count(extents(walked[:1]), lanes) <= PARTS_MAX:
            dims -= 1  # Each part of that axis has instructions of its own.
        across = fill(
            order,
            extents(order),
            most if 2 * wanted > volume(extents(rows)) else min(most, wanted),
            PATTERN_FREE_DIMS - dims,
        )
        width, height = volume(across), volume(lanes)
        sizes = dict.fromkeys(rows, 1) | across | extents(columns)
        cost = Cost()
        for number in all_loads(kernel):
            cost = cost.plus(fetch_cost(kernel, number, sizes, lanes, budget))
        for store in kernel.stores:
            cost = cost.plus(store_cost(kernel, store, sizes, lanes if store in wide else {}, budget))
        for number, (op, args, _) in enumerate(kernel.values):
            if isinstance(op, Fold):
                fp32 = kernel.values[args[0]].dtype.bytes != 2 and not _may_round(kernel, args[0])
                each = cycles.product_ns(cycles.Product(height, height, width, fp32, onezero=True), target)
                cost = cost.plus(Cost(tensor_ns=slabs * each, instructions=slabs))
            elif isinstance(op, Apply):
                is_wide = any(axis in columns for axis in kernel.axes_of[number])
                elements = width * (slabs if is_wide else 1)
                each = pass_ns(elements, target) / (STEPS_IN_AN_INSTRUCTION if is_wide else STEPS_OF_A_STATISTIC)
                if combines_tiles(kernel, number, across):
                    each = combining_ns(elements, DType.F32, target, in_psum=True)
                elif any(kernel.axes_of[arg] and set(kernel.axes_of[arg]) <= set(columns) for arg in args):
                    each = slabs * pass_ns(width, target) / STEPS_IN_AN_INSTRUCTION
                cost = cost.plus(Cost(vector_ns=each, instructions=1))
        yield lanes, across, cost


def sketches(kernel: Kernel, budget: Budget) -> Iterator[Cost]:
    for _, across, cost in _arrangements(kernel, budget):
        yield Cost().plus(cost, tile_count(extents(row_axes(kernel)[0]), across))


def propose(kernel: Kernel, budget: Budget) -> Iterator[ColumnsPlan]:
    for lanes, across, cost in _arrangements(kernel, budget):
        blocks = tile_count(extents(row_axes(kernel)[0]), across)
        yield ColumnsPlan(kernel, lanes, across, duration(Cost().plus(cost, blocks)) + cost.dma_ns)
