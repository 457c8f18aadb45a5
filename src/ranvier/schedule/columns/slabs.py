"""How a row lies down the partitions, in slabs of up to 128 features, and how the Tensor engine sums it."""

from collections.abc import Iterator
from typing import NamedTuple

from ranvier.base.affine import Affine
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip, Fn
from ranvier.kernel.ir import Apply, Axes, Axis, Fold, Index, Kernel, Kind, Literal
from ranvier.machine.ir import Engine, Matmul, Memory
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.arithmetic import Arithmetic
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.contraction.tiles import main_index
from ranvier.schedule.cost import Cost
from ranvier.schedule.estimate import fetch_cost, store_cost
from ranvier.schedule.general import row_axes, wide_stores
from ranvier.schedule.general.plans import all_loads
from ranvier.schedule.plan import Budget
from ranvier.schedule.seats import seated_lanes
from ranvier.schedule.tiles import Box, Frame, Lanes, Panel, Sizes, box_of, by_stride, extents, fill, tile_count, volume
from ranvier.target import PARTITIONS, PATTERN_FREE_DIMS, PSUM_ELEMENTS_MAX, Target, cycles

PARTS_MAX = 4
_SUMMED_AS_THEY_ARE = (DType.F32, DType.BF16, DType.F16)


class Slabs(NamedTuple):
    kernel: Kernel
    lanes: Lanes
    order: list[Axis]
    """The axes that number the rows, innermost in memory first."""
    dims: int
    """How many of those one instruction can walk."""

    @property
    def columns(self) -> Axes:
        return row_axes(self.kernel)[1]

    @property
    def slab(self) -> Sizes:
        return {axis: self.lanes.get(axis, 1) for axis in self.columns}

    @property
    def walked(self) -> Axes:
        """The axes along which one slab follows another."""
        return tuple(axis for axis, size in self.slab.items() if size < axis.extent)

    @property
    def count(self) -> int:  # type: ignore[override]
        return tile_count(extents(self.columns), self.lanes)

    def builder_labels(self) -> dict[Axis, str]:
        return dict.fromkeys(self.columns, "col") | dict.fromkeys(self.order, "row")

    def parts(self, builder: Builder, rows: Box, across: Axes) -> list[Frame]:
        """As many slabs as one instruction can walk. One that fills fewer partitions goes by itself."""
        free = (*self.walked, *across)[-PATTERN_FREE_DIMS:]
        sizes = {axis: axis.extent - axis.extent % size if axis in free else size for axis, size in self.slab.items()}
        boxes = builder.cover(rows | box_of(self.columns), sizes, unroll=PARTS_MAX)
        return [Frame(box, self.lanes, free) for box in boxes]

    def number_of(self, box: Box) -> Affine:
        """It is 0 for the first slab alone."""
        return Affine.combine((box[axis].start.exactly_over(size), 1) for axis, size in self.slab.items())

    def moving_cost(self, rows: Sizes, budget: Budget) -> Cost:
        """To load and store this many rows."""
        kernel, cost = self.kernel, Cost()
        sizes, wide = dict.fromkeys(self.order, 1) | rows | extents(self.columns), wide_stores(kernel)
        for number in all_loads(kernel):
            cost = cost.plus(fetch_cost(kernel, number, sizes, self.lanes, budget))
        for store in kernel.stores:
            cost = cost.plus(store_cost(kernel, store, sizes, self.lanes if store in wide else {}, budget))
        return cost

    def summing_ns(self, number: int, width: int, target: Target) -> float:
        """For `broad_sum`."""
        fp32 = self.kernel.values[number].dtype.bytes != 2 and not may_round(self.kernel, number)
        height = volume(self.lanes)
        return self.count * cycles.product_ns(cycles.Product(height, height, width, fp32, onezero=True), target)


def arrangements(kernel: Kernel) -> Iterator[Slabs]:
    if kernel.kind is not Kind.ROWS:
        return
    rows, columns = row_axes(kernel)
    sums = all(op.fn is Fn.ADD and dtype.is_float for op, _, dtype in kernel.values if isinstance(op, Fold))
    wide = wide_stores(kernel)
    if not (columns and sums) or any(isinstance(value.op, Index) for value in kernel.values):
        return
    index = wide[-1].index if wide else main_index(kernel, kernel.stores[-1].value) or Affine()
    order, along = by_stride(rows, index), by_stride(columns, index)
    natural = fill(along, extents(along), PARTITIONS, balanced=False)
    for items in dict.fromkeys(tuple(lanes.items()) for lanes in (*seated_lanes(kernel), natural)):
        lanes = dict(items)
        if not lanes or any(axis not in columns for axis in lanes):
            continue
        walked = [axis for axis in columns if lanes.get(axis, 1) < axis.extent]
        dims = len(walked)
        if tile_count(extents(columns), lanes) > PSUM_ELEMENTS_MAX or dims >= PATTERN_FREE_DIMS:
            continue
        if dims > 1 and tile_count(extents(walked[:1]), lanes) <= PARTS_MAX:
            dims -= 1  # Each part of that axis has instructions of its own.
        yield Slabs(kernel, lanes, order, PATTERN_FREE_DIMS - dims)


def broad_sum(evaluator: Evaluator, slabs: Slabs, number: int, parts: list[Frame], across: Axes) -> Panel:
    """A product with ones gives every partition the sum of a value along each row."""
    builder, lanes = evaluator.builder, slabs.lanes
    terms = [terms_of(evaluator, number, part) for part in parts]
    rows = parts[0].narrow(tuple(slabs.order))
    total = builder.panel("sum", DType.F32, rows, Memory.PSUM)
    for part, panel in zip(parts, terms, strict=True):
        ones = builder.ones(panel.dtype, part.partitions, volume(lanes))
        for box in builder.cover(part.box, slabs.slab):
            moving, step = panel.access(Frame(box, lanes, across)), slabs.number_of(box)
            builder.emit(Matmul(Engine.TENSOR, total.access(rows), ones, moving, step, panel.dtype is DType.F32))
    return total


def terms_of(evaluator: Evaluator, number: int, part: Frame) -> Panel:
    """In a form that a matmul takes."""
    if may_round(evaluator.kernel, number):
        squares = evaluator.builder.panel("squares", DType.BF16, part)
        evaluator.write(number, part, squares)
        return squares
    terms = evaluator.value(number, part)
    if isinstance(terms, Panel) and terms.dtype in _SUMMED_AS_THEY_ARE and terms.buffer.memory is Memory.SBUF:
        return terms
    return Arithmetic(evaluator.builder, part).typed(terms, DType.F32)


def may_round(kernel: Kernel, number: int) -> bool:
    """Squares cannot cancel, so rounding each to bfloat16 costs less than rounding a result to it does."""
    op, args, dtype = kernel.values[number]
    is_square = op == Apply(Chip.MULTIPLY) and args[0] == args[1] and dtype is DType.F32
    results = wide_stores(kernel) or kernel.stores
    narrow = all(kernel.operands[store.operand].dtype is DType.BF16 for store in results)
    return is_square and narrow and kernel.use_counts[number] == 1


def before_scaling(kernel: Kernel, number: int) -> int | None:
    """What a number multiplies, if a value is no more than that and has one use. That use can do the step too."""
    op, args, _ = kernel.values[number]
    is_scaled = op == Apply(Chip.MULTIPLY) and isinstance(kernel.values[args[1]].op, Literal)
    return args[0] if is_scaled and kernel.use_counts[number] == 1 else None
