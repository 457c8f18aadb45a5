"""Instruction selection: covers a value, and the steps just before it, with the instruction that does the most."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ranvier.base.affine import Affine
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.conditions import condition
from ranvier.kernel.ir import Apply, Contract, Index, Kind, Literal, Op, Reduction
from ranvier.machine.ir import Memory
from ranvier.schedule.builder.arithmetic import ARITHMETIC, BITWISE, COMMUTATIVE, COMPARISONS, Arithmetic, Operand, Step
from ranvier.schedule.builder.steps import Peeled, is_activation, peel
from ranvier.schedule.tiles import Frame, Panel, extents, volume

if TYPE_CHECKING:
    from ranvier.schedule.builder.evaluate import Evaluator

_REUSED = 8
"""A sum that more heads than this share is better made once."""


class Selection:
    def __init__(self, evaluator: Evaluator, frame: Frame) -> None:
        self.evaluator, self.frame, self.builder, self.kernel = evaluator, frame, evaluator.builder, evaluator.kernel
        self.emit = Arithmetic(self.builder, frame)

    def _value(self, number: int) -> Operand:
        return self.evaluator.value(number, self.frame)

    def _peel(self, number: int) -> Peeled | None:
        return peel(self.kernel, number, self._is_column)

    def _is_column(self, number: int) -> bool:
        """Whether a value is one number for each partition, in the frame or in each of its long rows."""
        along = [axis for axis in self.frame.free if axis not in self.evaluator.long_rows] or self.frame.free
        return all(axis not in along or self.frame.box[axis].size == 1 for axis in self.kernel.axes_of[number])

    def _absorb(self, number: int, *, bitwise: bool = False) -> Peeled | None:
        """A step that the instruction which uses its result can do on the way, at no cost and with no rounding."""
        peeled = self._peel(number)
        if peeled is None or (peeled.fn in BITWISE) != bitwise or self.evaluator.known(number, self.frame):
            return None
        return peeled if bitwise or peeled.fn in COMPARISONS or self.kernel.values[number].dtype.is_float else None

    def _rectified(self, number: int) -> int | None:
        """`x` in `maximum(x, 0)`, if `x` is a scale and an offset. That is one activation, and two steps of Vector."""
        peeled = self._peel(number)
        if not peeled or peeled.fn is not Chip.MAXIMUM or self.kernel.values[peeled.operand].op != Literal("0.0"):
            return None
        offset = self._absorb(peeled.data)
        scale = offset and offset.fn is Chip.ADD and self._absorb(offset.data)
        return peeled.data if scale and scale.fn is Chip.MULTIPLY else None

    def _rounds_for_both(self, peeled: Peeled) -> bool:
        """Whether the data is a narrow value from which the operand is computed too."""
        kernel = self.kernel
        if kernel.values[peeled.data].dtype.bytes == 4:
            return False
        return peeled.data in kernel.reach(peeled.operand, stop=Reduction.__args__)

    def _step(self, peeled: Peeled) -> Step:
        return Step(peeled.fn, self._value(peeled.operand), peeled.reversed)

    def compute(self, number: int, dst: Panel, maximum: Panel | None = None) -> bool:
        op, raw_args, _ = self.kernel.values[number]
        args = [self.evaluator.skip_copies(arg) for arg in raw_args]
        if isinstance(op, Index):
            self.emit.count(dst, op.index, op.core_step)
        elif not isinstance(op, Apply):
            panel, step = self.evaluator.deferred[number]
            self.emit.binary(dst, step.fn, panel, step.operand)
        elif op.fn is Chip.COPY and self.kernel.use_counts[args[0]] == 1:
            return self.evaluator.write(args[0], self.frame, dst, maximum)
        elif op.fn in (Chip.COPY, Chip.ROUND):
            source = self._value(args[0])
            if not isinstance(source, Panel):
                source = self.emit.typed(source, self.kernel.values[args[0]].dtype)
            self.builder.copy(dst, source, self.frame.box, any_zero=op.any_zero)
        elif op.fn is Chip.SELECT and (diagonal := self._diagonal(args, dst)):
            self.evaluator.write(args[1], self.frame, dst)
            fill = self._value(args[2])
            assert not isinstance(fill, Panel)
            self.emit.keep_where(dst, diagonal, fill)
        elif op.fn is Chip.SELECT:
            predicate, chosen = self._value(args[0]), self._value(args[1])
            if self.kernel.use_counts[args[2]] > 1:
                self._value(args[2])
            self.evaluator.write(args[2], self.frame, dst)
            self.emit.copy_where(dst, chosen, predicate)
        elif op.fn is Chip.RECIPROCAL:
            self.emit.reciprocal(dst, self._value(args[0]))
        elif is_activation(op, raw_args):
            self.activate(op, raw_args, dst)
        elif (rectified := self._rectified(number)) is not None:
            self._apply_table("relu", rectified, dst)
        elif peeled := self._peel(number):
            if self._rounds_for_both(peeled):
                self._value(peeled.operand)  # Both uses must see the same rounding, or x - x would not be 0.
            inner = self._absorb(peeled.data, bitwise=op.fn in BITWISE)
            data: Operand
            lacking = None if op.fn in BITWISE else self.evaluator.deferred.get(peeled.data)
            if lacking and not isinstance(lacking[1].operand, Panel):
                data, steps = lacking[0], [lacking[1], self._step(peeled)]
            else:
                data = self._value(inner.data if inner else peeled.data)
                steps = [self._step(step) for step in (inner, peeled) if step]
            if [step.fn for step in steps] == [Chip.SUBTRACT, Chip.MULTIPLY] and dst.dtype is DType.BF16:
                steps = self._as_scale_and_shift(*steps)
            fused = maximum if len(steps) == 1 and (op.fn in COMMUTATIVE or not peeled.reversed) else None
            self.emit.with_scalars(dst, data, steps, fused)
            return fused is not None
        elif op.fn is not Chip.ADD or not self._add_biases(args, dst):
            self._combine(op.fn, args, dst)
        return False

    def _diagonal(self, args: list[int], dst: Panel) -> Affine | None:
        """A condition on rows and columns, which GpSimd applies by itself if the other choice is a number."""
        if not (self.builder.budget.unrolled and isinstance(self.kernel.values[args[2]].op, Literal)):
            return None
        if not dst.dtype.is_float or dst.dtype.bytes == 1 or dst.buffer.memory is not Memory.SBUF:
            return None
        if len(self.frame.lanes) != 1 or len(self.frame.free) != 1 or self.frame.lanes.keys() & self.frame.free:
            return None
        found = condition(self.kernel, args[0])
        steps = [found.terms.get(axis, 0) for axis in (*self.frame.lanes, *self.frame.free)] if found else []
        return found if steps and all(abs(step) == 1 for step in steps) else None

    def activate(self, op: Op, args: tuple[int, ...], dst: Panel, total: Panel | None = None) -> None:
        assert isinstance(op, Apply)
        self._apply_table(op.fn if len(args) == 1 else "square", self.evaluator.skip_copies(args[0]), dst, total)

    def _apply_table(self, fn: str, number: int, dst: Panel, total: Panel | None = None) -> None:
        scale = bias = None
        peeled = self._absorb(number)
        if peeled and (peeled.fn is Chip.ADD or (peeled.fn is Chip.SUBTRACT and not peeled.reversed)):
            bias, number = self._value(peeled.operand), peeled.data
            if peeled.fn is Chip.SUBTRACT and fn == "square":
                return self.emit.activate(dst, fn, self._value(number), -1.0, bias, total)
            if peeled.fn is Chip.SUBTRACT:
                bias = self._negated(bias)
            peeled = self._absorb(number)
        if peeled and peeled.fn is Chip.MULTIPLY:
            scale, number = self._value(peeled.operand), peeled.data
        return self.emit.activate(dst, fn, self._value(number), scale, bias, total)

    def _statistics(self, *columns: Panel) -> Frame:
        """One element of each long row along which some of `columns` vary."""
        box, lanes = self.frame.box, self.frame.lanes
        varying = {axis for column in columns for axis in column.strides}
        rows = tuple(axis for axis in self.frame.free if axis in self.evaluator.long_rows and axis in varying)
        along = (axis for axis in self.frame.free if axis not in rows)
        tile = {axis: box[axis]._replace(size=min(box[axis].size, lanes.get(axis, 1))) for axis in along}
        return Frame(box | tile, lanes, rows)

    def _as_scale_and_shift(self, centre: Step, scale: Step) -> list[Step]:
        """Scalar can take over that form, for the price of one instruction on the statistics of several rows."""
        if centre.reversed or not (isinstance(centre.operand, Panel) and isinstance(scale.operand, Panel)):
            return [centre, scale]
        rows = self._statistics(centre.operand, scale.operand)
        if not (rows.free and self.evaluator.normalises and self.builder.target.scalar_copies):
            return [centre, scale]
        shift = self.builder.panel("shift", DType.F32, rows)
        Arithmetic(self.builder, rows).binary(
            shift, Chip.MULTIPLY, centre.operand, scale.operand, Step(Chip.MULTIPLY, -1.0)
        )
        return [scale, Step(Chip.ADD, shift)]

    def _negated(self, column: Operand) -> Operand:
        if not isinstance(column, Panel):
            return -column
        single = self._statistics(column)
        result = self.builder.panel("negated", DType.F32, single)
        Arithmetic(self.builder, single).binary(result, Chip.MULTIPLY, column, -1.0)
        return result

    def _add_biases(self, args: list[int], dst: Panel) -> bool:
        """Attention's product takes each of two biases in PSUM, since Vector reads two tiles of SBUF at half speed."""
        kernel, (scores, bias) = self.kernel, args
        is_wide_sum = kernel.values[bias].op == Apply(Chip.ADD) and kernel.values[bias].dtype is DType.F32
        if kernel.kind is not Kind.ATTENTION or not is_wide_sum or self._peel(bias):
            return False
        scaled = self._absorb(scores)
        product = scaled.data if scaled else scores
        spans = [volume(extents(kernel.axes_of[each])) for each in (bias, product)]
        is_private = all(kernel.use_counts[each] == 1 for each in (scores, bias, product))
        if not isinstance(kernel.values[product].op, Contract) or not is_private or spans[1] > _REUSED * spans[0]:
            return False
        sums, (first, second) = self._value(product), map(self._value, kernel.values[bias].args)
        assert isinstance(sums, Panel)
        self.emit.binary(sums, Chip.ADD, sums, first, self._step(scaled) if scaled else None)
        self.emit.binary(dst, Chip.ADD, sums, second)
        return True

    def _combine(self, fn: Chip, args: list[int], dst: Panel) -> None:
        """Two whole tiles. Vector can do a scalar step on the way, but then forgoes its 16-bit speed-up."""
        for left, right in (args, args[::-1]) if fn in ARITHMETIC else ():
            peeled = self._absorb(left)
            if peeled and self.kernel.use_counts[left] == 1:
                from_psum = any(isinstance(self.kernel.values[each].op, Contract) for each in (peeled.data, right))
                is_narrow = all(self.kernel.values[each].dtype in (DType.BF16, DType.F16) for each in args)
                if dst.dtype.bytes == 4 or (dst.dtype.is_float and (from_psum or not is_narrow)):
                    data, other, is_reversed = self._value(peeled.data), self._value(right), left != args[0]
                    return self.emit.combine(dst, data, self._step(peeled), Step(fn, other, is_reversed))
        return self.emit.binary(dst, fn, self._value(args[0]), self._value(args[1]))
