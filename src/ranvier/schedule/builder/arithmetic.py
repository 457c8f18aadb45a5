"""Element-wise and reducing instructions over panels, with each operand in a form that the chip accepts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ranvier.base.affine import ZERO, Affine, ceil_div, coalesce
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.machine import ir
from ranvier.machine.ir import Access, Engine, Memory, Stage
from ranvier.schedule.builder import Builder
from ranvier.schedule.tiles import Frame, Panel, Span, aligned, coalesce_together, start_of

Operand = Panel | float

BITWISE = frozenset({Chip.BITWISE_AND, Chip.BITWISE_OR, Chip.BITWISE_XOR, Chip.LEFT_SHIFT, Chip.RIGHT_SHIFT})
COMPARISONS = frozenset({Chip.EQUAL, Chip.NOT_EQUAL, Chip.LESS, Chip.LESS_EQUAL, Chip.GREATER, Chip.GREATER_EQUAL})
COMMUTATIVE = frozenset({Chip.ADD, Chip.MULTIPLY, Chip.MAXIMUM, Chip.MINIMUM, Chip.EQUAL, Chip.NOT_EQUAL})
ARITHMETIC = COMMUTATIVE | COMPARISONS | {Chip.SUBTRACT}
EXACT = {Chip.EXACT_ADD: "add", Chip.EXACT_MULTIPLY: "multiply"}


class Step(NamedTuple):
    """A `Stage` whose operand is still a panel."""

    fn: Chip
    operand: Operand
    reversed: bool = False


class Arithmetic:
    """Emits instructions over one frame."""

    def __init__(self, builder: Builder, frame: Frame) -> None:
        self.builder, self.frame = builder, frame

    def is_column(self, x: Operand) -> bool:
        return not isinstance(x, Panel) or all(count == 1 or not stride for stride, count in x.dims(self.frame))

    def column(self, x: Panel) -> Access:
        return x.access(self.frame._replace(free=()))

    def typed(self, x: Operand, dtype: DType) -> Panel:
        """`x` in SBUF with exactly this type."""
        if not isinstance(x, Panel):
            return self.builder.constant(x, dtype, self.frame.lanes)
        if x.dtype is dtype and x.buffer.memory is Memory.SBUF:
            return x
        box = {axis: span for axis, span in self.frame.box.items() if axis in x.strides or axis in x.lanes}
        result = self.builder.panel("cast", dtype, self.frame._replace(box=box))
        self.builder.copy(result, x, box)
        return result

    def _tensor(self, x: Operand) -> Panel:
        return x if isinstance(x, Panel) else self.typed(float(x), DType.F32)

    def _multiplicand(self, x: Operand, steps: Sequence[Step]) -> Panel:
        """Some chips refuse to scale 32-bit integers. Vector would convert them to float32 in any case."""
        x = self._tensor(x)
        scaled = x.dtype in (DType.S32, DType.U32) and any(step.fn is Chip.MULTIPLY for step in steps)
        return self.typed(x, DType.F32) if scaled and not self.builder.target.integer_tensor_scalar_multiply else x

    def _scalar(self, x: Operand) -> ir.Scalar:
        return self.column(self.typed(x, DType.F32)) if isinstance(x, Panel) else float(x)

    def _rows(self, *scalars: Operand | None) -> Iterator[Arithmetic]:
        """An instruction takes one number for each partition. Where those differ along the frame, it takes several."""
        frame, panels = self.frame, [each for each in scalars if isinstance(each, Panel)]
        walks = [dict(zip(frame.free, panel.dims(frame), strict=True)) for panel in panels]
        apart = [axis for axis in frame.free if any(walk[axis][0] and walk[axis][1] > 1 for walk in walks)]
        free = tuple(axis for axis in frame.free if axis not in apart)
        for box in self.builder.cover(frame.box, {axis: frame.lanes.get(axis, 1) for axis in apart}):
            yield Arithmetic(self.builder, Frame(box, frame.lanes, free)) if apart else self

    def _widened(self, step: Step) -> Step:
        return step._replace(operand=self.typed(step.operand, DType.F32)) if isinstance(step.operand, Panel) else step

    def _stage(self, step: Step) -> Stage:
        if step.fn in BITWISE:
            assert not isinstance(step.operand, Panel)
            return Stage(step.fn, int(step.operand), step.reversed)
        return Stage(step.fn, self._scalar(step.operand), step.reversed and step.fn not in COMMUTATIVE)

    def with_scalars(self, dst: Panel, x: Operand, steps: Sequence[Step], maximum: Panel | None = None) -> None:
        x = self.typed(x, dst.dtype) if steps[0].fn in BITWISE else self._multiplicand(x, steps)
        steps = [self._widened(step) for step in steps]
        for row in self._rows(*(step.operand for step in steps)):
            stages, (out, src) = tuple(map(row._stage, steps)), aligned(row.frame, dst, x)
            self.builder.emit(ir.TensorScalar(Engine.VECTOR, out, src, stages, maximum and row.column(maximum)))

    def binary(self, dst: Panel, fn: Chip, left: Operand, right: Operand, before: Step | None = None) -> None:
        """`dst = fn(before(left), right)`."""
        if before:
            return self.combine(dst, left, before, Step(fn, right))
        if fn not in ARITHMETIC:
            left, right = self.typed(left, dst.dtype), self.typed(right, dst.dtype)
        elif self.is_column(right) and isinstance(left, Panel):
            return self.with_scalars(dst, left, [Step(fn, right)])
        elif self.is_column(left):
            return self.with_scalars(dst, right, [Step(fn, left, reversed=True)])
        out, first, second = aligned(self.frame, dst, *self._pair(left, right))
        engine = Engine.GPSIMD if fn in EXACT else Engine.VECTOR
        return self.builder.emit(ir.TensorTensor(engine, out, EXACT.get(fn, fn), first, second))

    def combine(self, dst: Panel, x: Operand, scalar: Step, whole: Step) -> None:
        """Two steps on `x`, of which the second has a whole tile as its operand."""
        tiles, scalar = self._pair(self._multiplicand(x, [scalar]), whole.operand), self._widened(scalar)
        for row in self._rows(scalar.operand):
            out, first, second = aligned(row.frame, dst, *tiles)
            stages = row._stage(scalar), Stage(whole.fn, second, whole.reversed and whole.fn not in COMMUTATIVE)
            self.builder.emit(ir.ScalarTensorTensor(Engine.VECTOR, out, first, stages))

    def _pair(self, left: Operand, right: Operand) -> tuple[Panel, Panel]:
        """At most one input of an instruction is in PSUM."""
        left, right = self._tensor(left), self._tensor(right)
        return left, self.typed(right, right.dtype) if left.buffer.memory is Memory.PSUM else right

    def activate(
        self,
        dst: Panel,
        fn: str,
        x: Operand,
        scale: Operand | None = None,
        bias: Operand | None = None,
        total: Panel | None = None,
    ) -> None:
        if bias is not None and not self.builder.target.constant_activation_bias:
            bias = self._tensor(bias)
        terms = [self.typed(term, DType.F32) if isinstance(term, Panel) else term for term in (scale, bias)]
        x = self._tensor(x)
        for row in self._rows(*terms, total):
            scaling, offset = (None if term is None else row._scalar(term) for term in terms)
            out, src = aligned(row.frame, dst, x)
            self.builder.emit(ir.Activation(Engine.SCALAR, out, fn, src, scaling, offset, total and row.column(total)))

    def reciprocal(self, dst: Panel, x: Operand) -> None:
        self.builder.emit(ir.Reciprocal(Engine.VECTOR, *aligned(self.frame, dst, self._tensor(x))))

    def copy_where(self, dst: Panel, x: Operand, predicate: Operand) -> None:
        mask = self.typed(predicate, DType.U8)
        self.builder.emit(ir.CopyWhere(Engine.VECTOR, *aligned(self.frame, dst, self.typed(x, dst.dtype), mask)))

    def keep_where(self, dst: Panel, condition: Affine, fill: float) -> None:
        """Fills `dst` where `condition` is negative. The frame has one lane axis and one free one."""
        (lane,), (free,), tile = self.frame.lanes, self.frame.free, dst.access(self.frame)
        start, steps = start_of(condition, self.frame.box), ((condition.terms[free], self.frame.box[free].size),)
        self.builder.emit(ir.AffineSelect(Engine.GPSIMD, tile, start, steps, condition.terms[lane], tile, float(fill)))

    def reduce(self, dst: Panel, fn: Chip, x: Operand, trailing: int, *, negated: bool = False) -> None:
        """Reduces the last `trailing` free axes."""
        x = self.typed(x, dst.dtype) if fn in BITWISE else self._tensor(x)
        rows = self.frame._replace(free=self.frame.free[: len(self.frame.free) - trailing])
        outer, inner = coalesce_together([dst.dims(rows), x.dims(rows)])
        along = coalesce(x.dims(self.frame)[len(rows.free) :]) or [(1, 1)]
        src = x.access(self.frame, [*inner, *along])
        self.builder.emit(ir.Reduce(Engine.VECTOR, dst.access(rows, outer), fn, src, len(along), negated))

    def sum_each_row(self, dst: Panel, x: Operand, trailing: int) -> None:
        """As `reduce`, in a form that Scalar can take over."""
        for row in self._rows(dst):
            row.reduce(dst, Chip.ADD, x, trailing)

    def count(self, dst: Panel, index: Affine, core_step: int) -> None:
        """`dst = index`. An iota is linear in the partition, so each further lane axis needs its own quotient."""
        builder, frame = self.builder, self.frame
        lanes = [(index.terms.get(axis, 0), tile) for axis, tile in reversed(frame.lanes.items())]
        tiles = [(axis, frame.lanes.get(axis, 1)) for axis in frame.free]
        walk = ((index.terms.get(axis, 0) * tile, ceil_div(frame.box[axis].size, tile)) for axis, tile in tiles)
        steps = tuple(coalesce(walk)) or ((1, 1),)
        partition_step = lanes[0][0] if lanes else 0
        start = start_of(index, frame.box) + Affine.of(ir.CORE, core_step)
        builder.emit(ir.Iota(Engine.GPSIMD, dst.access(frame), start, steps, partition_step))
        first_tile = {axis: Span(ZERO, min(tile, frame.box[axis].size)) for axis, tile in frame.lanes.items()}
        single = Frame(first_tile, frame.lanes, ())
        below = 1
        for (inner_step, tile), (step, _) in pairwise(lanes):
            below *= tile
            if step != inner_step * tile:
                number, quotient = builder.panel("lane", DType.F32, single), builder.panel("carry", DType.S32, single)
                builder.emit(ir.Iota(Engine.GPSIMD, number.access(single), Affine(1 - below), ((1, 1),), 2))
                columns = Arithmetic(builder, single)
                columns.binary(quotient, Chip.MULTIPLY, number, 0.5 / below)  # rounds to partition // below
                columns.binary(quotient, Chip.EXACT_MULTIPLY, quotient, step - inner_step * tile)
                self.binary(dst, Chip.EXACT_ADD, dst, quotient)
