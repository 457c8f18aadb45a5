"""Each row's sum of squares lands in one partition, so that the steps on it take next to no time.

For that the squares are the stationary operand, and ones the moving one. A transposition that reads one column again
and again then brings the result to every partition, as `tp_broadcast` of the vendor's nki-library does.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ranvier.base.affine import ZERO, Affine, ceil_div
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Axis
from ranvier.machine.ir import Access, Engine, Matmul, Memory, Piece, Transpose
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.arithmetic import Arithmetic, Step
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.shared_bank import open_bank
from ranvier.schedule.builder.transfer import close_store, open_store
from ranvier.schedule.columns.centring import Centred, centre
from ranvier.schedule.columns.roles import Roles
from ranvier.schedule.columns.slabs import Slabs, broad_sum, terms_of
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import Box, Frame, Panel, Sizes, Span, box_of, even, sizes_of, sizes_text, volume
from ranvier.target import PARTITIONS

TILES_MAX = 4


@dataclass(frozen=True)
class CompactPlan:
    slabs: Slabs
    roles: Roles
    tile: Sizes
    """The rows that lie side by side in a bank of PSUM."""
    block: Sizes
    """Up to `TILES_MAX` tiles, one after another, which share all the instructions that keep to SBUF."""
    centred: tuple[Centred, ...]
    """The norms whose means Tensor subtracts."""
    estimated_ns: float

    def describe(self) -> str:
        work = "centres and sums" if self.centred else "sums"
        return f"Rows run down the partitions, {sizes_text(self.block)} side by side, and Tensor {work} them."

    def build(self, operands: Operands, budget: Budget) -> list[Piece]:
        builder = Builder(self.slabs.kernel, operands, budget, self.slabs.builder_labels())
        evaluator = Evaluator(builder)
        sizes = {axis: self.block.get(axis, 1) for axis in reversed(self.slabs.order)}
        for box in self._in_like_tiles(box_of(sizes)):
            for block in builder.grid(box, sizes):
                _Block(self, evaluator, block).build()
        return builder.pieces

    def _in_like_tiles(self, box: Box) -> Iterator[Box]:
        """The whole tiles, and then the short ones."""
        axis, size = next(iter(self.tile.items()))
        rest = axis.extent % size
        yield box | {axis: Span(ZERO, axis.extent - rest)}
        if rest:
            yield box | {axis: Span(Affine(axis.extent - rest), rest)}


class _Block:
    def __init__(self, plan: CompactPlan, evaluator: Evaluator, block: Box) -> None:
        self.plan, self.slabs, self.evaluator, self.builder = plan, plan.slabs, evaluator, evaluator.builder
        self.kernel, self.across = evaluator.kernel, tuple(plan.block)
        self.whole = block | box_of(self.slabs.columns)
        self.parts = self.slabs.parts(self.builder, block, self.across)
        sizes = {axis: plan.tile.get(axis, 1) for axis in plan.block}
        self.tiles = list(self.builder.cover(block, sizes, unroll=TILES_MAX))
        self.width = volume(sizes_of(self.tiles[0]))
        self.height = even(self.width, PARTITIONS)
        self.turns = ceil_div(self.width, self.height)
        """How many columns a tile's compact statistics take."""
        # No step on a compact statistic asks which row it is of, so one axis stands for them all.
        axis, count = self.across[-1], len(self.tiles) * self.turns * self.height
        box = {each: Span(span.start, count if each == axis else 1) for each, span in block.items()}
        self.statistics = Frame(box, {axis: self.height}, (axis,))
        evaluator.block, evaluator.long_rows = self.whole, self.slabs.walked

    def build(self) -> None:
        builder, evaluator, kernel, roles = self.builder, self.evaluator, self.kernel, self.plan.roles
        results = {store: open_store(builder, store, self.whole, self.slabs.lanes) for store in kernel.stores}
        last = {store.value: panel for store, panel in results.items() if kernel.use_counts[store.value] == 1}
        for number in sorted({*roles.held, *roles.compact.intersection(kernel.reductions)}):
            if number in roles.held:
                self._hold(number, last.get(number))
            else:
                evaluator.bind(number, self.statistics, self._sum(kernel.values[number].args[0]))
        for store, result in results.items():
            for part in () if store.value in roles.held and store.value in last else self.parts:
                evaluator.write_store(store, part, result)
            close_store(builder, store, result)

    def _hold(self, number: int, result: Panel | None) -> None:
        evaluator, brought, dtype = self.evaluator, self.plan.roles.held[number], self.kernel.values[number].dtype
        panels = [result or self.builder.panel("rows", dtype, part) for part in self.parts]
        for part, panel in zip(self.parts, panels, strict=True) if not brought else ():
            evaluator.write(number, part, panel)
        for place, tile in enumerate(self.tiles):
            parts = [part._replace(box=part.box | tile) for part in self.parts]
            if brought:
                self._meet(number, place, list(zip(parts, panels, strict=True)))
            for part, panel in zip(parts, panels, strict=True):
                evaluator.bind(number, part, panel)
        for part, panel in zip(self.parts, panels, strict=True):
            evaluator.bind(number, part, panel)

    def _meet(self, number: int, place: int, results: list[tuple[Frame, Panel]]) -> None:
        """One tile of a step that takes a statistic."""
        evaluator, parts = self.evaluator, [part for part, _ in results]
        rows = parts[0].narrow(tuple(self.slabs.order))
        for norm in self.plan.centred:
            if number == norm.deviations:
                return self._centre(norm, results)
            if number == norm.normalised:
                return self._normalise(norm, self._spread(norm.statistic, place, rows), results)
        for each in self.plan.roles.held[number]:
            if each in self.plan.roles.compact:
                evaluator.bind(each, rows, self._spread(each, place, rows))
            else:
                (terms,) = self.kernel.values[each].args
                evaluator.bind(each, rows, broad_sum(evaluator, self.slabs, terms, parts, self.across))
        for part, result in results:
            evaluator.write(number, part, result)
        return None

    def _centre(self, norm: Centred, results: list[tuple[Frame, Panel]]) -> None:
        rows, panels = [], []
        for part, result in results:
            terms = terms_of(self.evaluator, norm.terms, part)
            for box in self.builder.cover(part.box, self.slabs.slab, unroll=self.slabs.count):
                rows.append((Frame(box, part.lanes, self.across), terms))
                panels.append(result)
        centre(self.builder, norm, rows, panels)

    def _normalise(self, norm: Centred, scale: Panel, results: list[tuple[Frame, Panel]]) -> None:
        for part, result in results:
            deviations = Step(Chip.MULTIPLY, self.evaluator.value(norm.deviations, part))
            correcting = Step(Chip.MULTIPLY, norm.factor * norm.correction)
            Arithmetic(self.builder, part).combine(result, scale, correcting, deviations)

    def _squares(self, number: int, part: Frame) -> Panel:
        for norm in self.plan.centred:
            if number == norm.squares:
                squares = self.builder.panel("squares", DType.BF16, part)
                deviations = self.evaluator.value(norm.deviations, part)
                Arithmetic(self.builder, part).activate(squares, "square", deviations, norm.correction)
                return squares
        return terms_of(self.evaluator, number, part)

    def _spread(self, number: int, place: int, rows: Frame) -> Panel:
        """Gives every partition a compact statistic of the tile at `place`."""
        builder = self.builder
        compact = Arithmetic(builder, self.statistics).typed(self.evaluator.value(number, self.statistics), DType.F32)
        spread, copies = builder.panel("spread", DType.F32, rows, Memory.PSUM), rows.partitions
        for column, first in self._turns(place):
            src = Access(compact.buffer, DType.F32, column, ((0, copies),), self.height)
            dst = Access(spread.buffer, DType.F32, first, ((1, self.height),), copies)
            builder.emit(Transpose(Engine.TENSOR, dst, src))
        return spread

    def _turns(self, place: int) -> Iterator[tuple[Affine, Affine]]:
        """Each column of a tile's statistics, and its first row. The last may repeat some, so that all are full."""
        turn = Axis("turn", self.width // self.height)
        for box in self.builder.cover(box_of([turn]), {turn: 1}):
            yield box[turn].start + place * self.turns, box[turn].start * self.height
        if turn.extent < self.turns:
            yield Affine(place * self.turns + turn.extent), Affine(self.width - self.height)

    def _sum(self, number: int) -> Panel:
        builder, slabs = self.builder, self.slabs
        squares = [self._squares(number, part) for part in self.parts]
        total = builder.panel("sum", DType.F32, self.statistics, Memory.PSUM)
        is_opened = slabs.count > 1 and total.buffer.size > 1
        if is_opened:
            open_bank(builder, total.access(self.statistics))
        for place, tile in enumerate(self.tiles):
            for column, first in self._turns(place):
                dst = Access(total.buffer, DType.F32, column, ((1, 1),), self.height)
                for part, panel in zip(self.parts, squares, strict=True):
                    ones = builder.ones(DType.BF16, part.partitions, 1)
                    for box in builder.cover(part.box | tile, slabs.slab):
                        start = panel.start(box) + first
                        stationary = Access(panel.buffer, panel.dtype, start, ((1, self.height),), part.partitions)
                        builder.emit(Matmul(Engine.TENSOR, dst, stationary, ones, slabs.number_of(box) + is_opened))
        # The steps on it wait for one another, and would hold a whole bank meanwhile.
        return Arithmetic(builder, self.statistics).typed(total, DType.F32)
