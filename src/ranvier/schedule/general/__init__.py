"""The lowering that cannot decline: element-wise work and any reductions along the same rows.

A row that fits is read once, however many reductions and results use it. A longer one is streamed once for each.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ranvier.base.dtypes import DType
from ranvier.graph import build
from ranvier.graph.ops import Chip, Fn
from ranvier.kernel.ir import Axes, Contract, Fold, Kernel, Store
from ranvier.machine.ir import Memory, Piece
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.arithmetic import Arithmetic, Operand, Step
from ranvier.schedule.builder.evaluate import LONG_ROW, Evaluator
from ranvier.schedule.builder.steps import as_load
from ranvier.schedule.builder.transfer import close_store, open_store, store_order
from ranvier.schedule.general.late_steps import close_late, late_steps
from ranvier.schedule.general.moments import Share, bind_moments, moments_of, share_of
from ranvier.schedule.general.turned_sums import lies_in_pairs, sum_turned
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import (
    Box,
    Frame,
    Lanes,
    Pairs,
    Panel,
    Sizes,
    box_of,
    dense_strides,
    extents,
    sizes_of,
    sizes_text,
    tile_count,
    volume,
)

ROW_MAX = 8192
UNROLLED_CHUNKS = 4
SUMMED_ALONE = 512
"""A row this long is worth one for its sum too."""

_SUMS_IN_PSUM_MAX = 2048

_COMBINERS = {
    Fn.ADD: Chip.ADD,
    Fn.MULTIPLY: Chip.MULTIPLY,
    Fn.MAXIMUM: Chip.MAXIMUM,
    Fn.MINIMUM: Chip.MINIMUM,
    Fn.AND: Chip.BITWISE_AND,
    Fn.OR: Chip.BITWISE_OR,
    Fn.XOR: Chip.BITWISE_XOR,
}


def row_axes(kernel: Kernel) -> tuple[Axes, Axes]:
    """The axes that number a kernel's rows, and those that run along them."""
    if not kernel.reductions:
        return tuple(axis for axis in kernel.axes if axis not in kernel.along), kernel.along
    op = kernel.values[kernel.reductions[0]].op
    assert isinstance(op, (Fold, Contract))
    return tuple(axis for axis in kernel.axes if axis not in op.over), op.over


def wide_stores(kernel: Kernel) -> list[Store]:
    """The stores that write whole rows, and not one value for each."""
    _, columns = row_axes(kernel)
    return [store for store in kernel.stores if any(axis in store.index.terms for axis in columns)]


@dataclass(frozen=True)
class Tiling:
    kernel: Kernel
    lanes: Lanes
    across: Sizes
    """Further rows, side by side in each partition."""
    along: Sizes
    """The part of a row that one instruction takes."""
    block: Sizes
    """The rows that move at once, outermost first."""
    resident: bool
    """Whether whole rows move at once."""

    @property
    def form(self) -> tuple[Pairs, Pairs, Pairs]:
        """Its tile, as a key."""
        return tuple(self.lanes.items()), tuple(self.across.items()), tuple(self.along.items())


def sums_in_psum(tiling: Tiling, number: int) -> bool:
    """Vector adds a term to a sum in one cycle if the sum is in PSUM, and otherwise in two."""
    op, _, dtype = tiling.kernel.values[number]
    is_sum = isinstance(op, Contract) or (isinstance(op, Fold) and op.fn is Fn.ADD and dtype.is_float)
    fits = len(tiling.kernel.reductions) == 1 and LONG_ROW <= volume(tiling.across) <= _SUMS_IN_PSUM_MAX
    return is_sum and fits and not tiling.along


def shared_moments(tiling: Tiling, budget: Budget) -> Share | None:
    """How the engines share each mean and variance, if `bn_stats` or Tensor has a part in those."""
    found = moments_of(tiling.kernel)
    if not found or found[0].column not in tiling.along or found[0].column.extent > ROW_MAX:
        return None
    share = share_of(tiling.kernel, volume(tiling.across), budget.target)
    return share if share.length or share.is_turned else None


@dataclass(frozen=True)
class GeneralPlan:
    parts: tuple[Tiling, ...]
    estimated_ns: float

    def describe(self) -> str:
        tiling = self.parts[0]
        along = sizes_text(tiling.across | tiling.along)
        return f"A tile is {sizes_text(tiling.lanes)} across the partitions, by {along} along them."

    def build(self, operands: Operands, budget: Budget) -> list[Piece]:
        return [piece for tiling in self.parts for piece in _Rows(tiling, operands, budget).build()]


class _Rows:
    def __init__(self, tiling: Tiling, operands: Operands, budget: Budget) -> None:
        self.tiling, self.kernel = tiling, tiling.kernel
        self.rows, self.columns = row_axes(self.kernel)
        labels = dict.fromkeys(self.columns, "col") | dict.fromkeys(self.rows, "row")
        self.builder = Builder(self.kernel, operands, budget, labels)
        self.evaluator = Evaluator(self.builder)
        if volume(tiling.along) >= LONG_ROW:
            self.evaluator.long_rows = tuple(tiling.across)
        self.row_tile = {axis: (tiling.lanes | tiling.across).get(axis, 1) for axis in tiling.block}
        self.column_tile = {axis: 1 for axis in self.columns if axis not in tiling.along} | tiling.along
        self.share = shared_moments(tiling, budget) if tiling.resident else None
        self.evaluator.normalises = self.share is not None and self.share.length == volume(tiling.along)

    def build(self) -> list[Piece]:
        for block in self.builder.grid(box_of(self.rows), self.tiling.block):
            self.evaluator.block = block | box_of(self.columns) if self.tiling.resident else block
            if not self._only_moves(block):
                self._block(block)
        return self.builder.pieces

    def _only_moves(self, block: Box) -> bool:
        """Stores a block straight from where it was loaded, if it lies there in the right order."""
        store, *others = self.kernel.stores
        if others or not as_load(self.kernel, store.value):
            return False
        frame = Frame(block, self.tiling.lanes, store_order(store))
        panel = self.evaluator.value(store.value, frame)
        assert isinstance(panel, Panel)
        if panel.strides != dense_strides(sizes_of(block), frame.lanes, frame.free)[0] or panel.box != block:
            return False
        close_store(self.builder, store, panel)
        return True

    def _block(self, block: Box) -> None:
        builder, tiling, stores = self.builder, self.tiling, self.kernel.stores
        wide = wide_stores(self.kernel)
        streamed = [] if tiling.resident else wide
        late = late_steps(self.kernel, builder.target) if tiling.resident else {}
        whole = block | box_of(self.columns)
        panels = {store: open_store(builder, store, whole, tiling.lanes) for store in stores if store not in streamed}
        for rows in builder.cover(block, self.row_tile):
            frame = Frame(rows, tiling.lanes, tuple(tiling.across))
            self._statistics(frame, {store: panels[store] for store in stores if store not in wide})
            for chunk in self._chunks(frame) if wide else ():
                for store in wide:
                    panel = panels.get(store) or open_store(builder, store, chunk.box, tiling.lanes)
                    if store in late:
                        self.evaluator.write(late[store].turned, chunk, panel)
                    else:
                        self.evaluator.write_store(store, chunk, panel)
                    if store in streamed:
                        close_store(builder, store, panel)
        for store, panel in panels.items():
            if store in late:
                close_late(builder, store, late[store], panel)
            else:
                close_store(builder, store, panel)

    def _statistics(self, rows: Frame, pending: dict[Store, Panel]) -> None:
        """Each is computed in the panel from which it is stored, and so is not copied there."""
        moments = {n: each for each in moments_of(self.kernel) for n in (each.total, each.spread)}
        for number in self.kernel.reductions:
            if self.share and self.share.length and number in moments:
                if number == moments[number].total:
                    bind_moments(self.evaluator, rows, moments[number], self.share.length)
                continue
            for store in [store for store in pending if store.value < number]:
                self.evaluator.write_store(store, rows, pending.pop(store))
            direct = [store for store in pending if store.value == number and self._can_reduce_into(store)]
            self.evaluator.bind(number, rows, self._reduce(number, rows, pending.pop(direct[0]) if direct else None))
        for store, panel in pending.items():
            self.evaluator.write_store(store, rows, panel)

    def _can_reduce_into(self, store: Store) -> bool:
        """Whether it stores a reduction as it is, in a type that is wide enough on the way."""
        op, _, dtype = self.kernel.values[store.value]
        is_exact = isinstance(op, Fold) and (op.fn in (Fn.MAXIMUM, Fn.MINIMUM) or dtype is DType.F32)
        is_whole = self.tiling.along == extents(self.columns) and set(store.index.terms) == set(self.rows)
        return is_exact and is_whole and dtype is self.kernel.operands[store.operand].dtype

    def _chunks(self, rows: Frame, unroll: int = 1) -> Iterator[Frame]:
        for box in self.builder.cover(rows.box | box_of(self.columns), self.column_tile, unroll=unroll):
            yield Frame(box, rows.lanes, (*rows.free, *self.tiling.along))

    def _reduce(self, number: int, rows: Frame, into: Panel | None) -> Panel:
        op, _, dtype = self.kernel.values[number]
        fn = op.fn if isinstance(op, Fold) else Fn.ADD
        dtype = DType.F32 if fn in (Fn.ADD, Fn.MULTIPLY) else dtype
        memory = Memory.PSUM if sums_in_psum(self.tiling, number) else Memory.SBUF
        result = into or self.builder.panel(fn, dtype, rows, memory)
        chunks = tile_count(extents(self.columns), self.column_tile)
        started = chunks > (UNROLLED_CHUNKS if self.tiling.resident else 1)
        if started:
            self.builder.copy(result, build.identity(fn, dtype), rows.box)
        first: Operand | None = result if started else None
        for chunk in self._chunks(rows, 1 if started else UNROLLED_CHUNKS):
            partial, step = self._partial(number, _COMBINERS[fn], rows, chunk, result if first is None else None, dtype)
            if first is not None:
                Arithmetic(self.builder, rows).binary(result, _COMBINERS[fn], partial, first, step)
                first = result
            elif step:
                Arithmetic(self.builder, rows).with_scalars(result, partial, [step])
                first = result
            else:
                first = partial
        if first is not result and first is not None:
            self.builder.copy(result, first, rows.box)
        return result

    def _partial(
        self, number: int, fn: Chip, rows: Frame, chunk: Frame, into: Panel | None, dtype: DType
    ) -> tuple[Operand, Step | None]:
        """The reduction of one chunk, but for a last step that the next instruction can do."""
        builder, evaluator, emit = self.builder, self.evaluator, Arithmetic(self.builder, chunk)
        args = self.kernel.values[number].args
        single = math.prod(chunk.box[axis].size for axis in self.columns) == 1
        alone = fn is Chip.ADD and not single and (not rows.free or volume(self.tiling.along) >= SUMMED_ALONE)
        if len(args) == 2:
            left, right = sorted((evaluator.value(arg, chunk) for arg in args), key=emit.is_column)
            if single and emit.is_column(right):
                return _frozen(left, chunk, self.columns), Step(Chip.MULTIPLY, _frozen(right, chunk, self.columns))
            terms: Operand = builder.panel("product", DType.F32, chunk)
            assert isinstance(terms, Panel)
            emit.binary(terms, Chip.MULTIPLY, left, right)
        elif alone and evaluator.can_total(args[0], chunk):
            into = into or builder.panel("partial", dtype, rows)
            evaluator.total(args[0], chunk, into)
            return into, None
        else:
            terms = evaluator.value(args[0], chunk)
        if single:
            return _frozen(terms, chunk, self.columns), None
        into = into or builder.panel("partial", dtype, rows)
        if self._is_turned(number) and lies_in_pairs(terms, chunk):
            assert isinstance(terms, Panel)
            sum_turned(builder, terms, chunk, into)
        elif alone:
            emit.sum_each_row(into, terms, len(self.tiling.along))
        else:
            emit.reduce(into, fn, terms, len(self.tiling.along))
        return into, None

    def _is_turned(self, number: int) -> bool:
        is_total = any(number == each.total for each in moments_of(self.kernel))
        return is_total and self.share is not None and self.share.is_turned


def _frozen(x: Operand, chunk: Frame, columns: Axes) -> Operand:
    """`x` at one place along its rows, as a panel over the rows alone."""
    if not isinstance(x, Panel):
        return x
    here = x.start(x.box | {axis: chunk.box[axis] for axis in columns})
    return x._replace(strides={axis: stride for axis, stride in x.strides.items() if axis not in columns}, offset=here)
