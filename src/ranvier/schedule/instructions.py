"""Foretells the instructions that `builder.selection` will cover a kernel's steps with, and prices them."""

from collections import Counter
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip, Fn
from ranvier.kernel.ir import Apply, Axes, Axis, Fold, Index, Kernel, Reduction, Reinterpret, by_skeleton
from ranvier.schedule.builder.arithmetic import ARITHMETIC, BITWISE, EXACT
from ranvier.schedule.builder.steps import Peeled, as_load, is_activation, peel, skip_copies
from ranvier.schedule.cost import Streams
from ranvier.schedule.general import row_axes
from ranvier.schedule.general.moments import Moments
from ranvier.target import Target, cycles
from ranvier.target.ranges import Tables

_BY_SCALAR_TOO = ((), (Chip.MULTIPLY,), (Chip.ADD,), (Chip.MULTIPLY, Chip.ADD))


class Sums(Enum):
    """How rows are reduced."""

    ALONE = auto()
    """An instruction for each row, which for a sum may be Scalar's."""
    TOGETHER = auto()
    BY_TERMS = auto()
    """An instruction adds one term to each of many rows."""
    BY_TERMS_IN_PSUM = auto()
    BY_TENSOR = auto()


class Shape(NamedTuple):
    """What of a plan decides which instructions are chosen."""

    along: frozenset[Axis]
    """A value that varies along none of these is one number for each instruction and partition."""
    sums: Sums
    moments: tuple[Moments, ...] = ()
    """These are priced elsewhere, as are the steps that are `free`."""
    free: tuple[int, ...] = ()
    normalises: bool = False
    """As in `Evaluator`."""


class Instruction(NamedTuple):
    op: str
    axes: Axes
    tiles: tuple[cycles.Tile, ...]
    fns: tuple[str, ...] = ()
    column_axes: frozenset[Axis] = frozenset()
    """Those of its scales, biases and other operands that are one number for each partition."""
    reads_out: bool = False


def instructions_of(kernel: Kernel, shape: Shape) -> Counter[Instruction]:
    return kernel.skeleton.recall((_Cover, kernel.geometry, shape), lambda: _Cover(kernel, shape).instructions)


@by_skeleton
def table_loads(kernel: Kernel) -> int:
    """For each tile but the first."""
    applying = (value for value in kernel.values if len(value.args) == 1 and is_activation(value.op, value.args))
    functions, tables = [value.op.fn for value in applying if isinstance(value.op, Apply)], Tables()
    return sum([tables.must_load(function) for function in 2 * functions][len(functions) :])


@lru_cache(maxsize=4096)
def price(instruction: Instruction, elements: int, target: Target) -> Streams:
    op, _, tiles, fns, column_axes, reads_out = instruction

    def on(engine: str, op: str = op, *, reads_out: bool = reads_out) -> float:
        stream = cycles.Stream(op, engine, elements, tiles, fns, reads_out, reads_column=bool(column_axes))
        return cycles.stream_ns(stream, target)

    if op == "activation":
        return Streams(scalar_ns=on("scalar"))
    if op == "iota" or any(fn in EXACT for fn in fns):
        return Streams(gpsimd_ns=on("gpsimd"))
    if op == "tensor_reduce" and reads_out:
        return Streams(either_ns=on("vector", reads_out=False), moved_ns=on("scalar", "activation"))
    in_floats = all(DType(tile.dtype).is_float for tile in tiles)
    if op in ("tensor_copy", "tensor_scalar") and fns in _BY_SCALAR_TOO and in_floats and target.scalar_copies:
        return Streams(either_ns=on("vector"), moved_ns=on("scalar"))
    return Streams(vector_ns=on("vector"))


class _Cover:
    """Goes from the results to the loads. A step that an instruction does on the way gets none of its own."""

    def __init__(self, kernel: Kernel, shape: Shape) -> None:
        self.kernel, self.shape = kernel, shape
        self.instructions: Counter[Instruction] = Counter()
        self._needed: set[int] = set()
        self._totalled: set[int] = set()
        given = {number: each.terms for each in shape.moments for number in (each.total, each.centre, each.spread)}
        for store in kernel.stores:
            self._need(store.value)
        for number in reversed(range(len(kernel.values))):
            op, args, _ = kernel.values[number]
            if number not in self._needed or as_load(kernel, number):
                continue
            if number in given:
                self._need(given[number])
            elif number in shape.free or isinstance(op, Reinterpret):
                self._need(*args)
            elif isinstance(op, Reduction):
                self._reduce(number)
            elif isinstance(op, Index):
                self._emit("iota", number, ())
            elif isinstance(op, Apply):
                self._apply(number, op.fn, [skip_copies(kernel, arg) for arg in args])

    def _need(self, *numbers: int) -> list[int]:
        sources = [skip_copies(self.kernel, number) for number in numbers]
        self._needed.update(sources)
        return sources

    def _tiles(self, *numbers: int) -> tuple[cycles.Tile, ...]:
        return tuple(cycles.Tile(self.kernel.values[number].dtype.value) for number in numbers)

    def _emit(self, op: str, number: int, inputs: tuple[int, ...], steps: tuple[Peeled, ...] = ()) -> None:
        kernel, tiles = self.kernel, self._tiles(number, *self._need(*inputs))
        if len(inputs) == 2 and self.shape.sums is Sums.BY_TENSOR:  # There a row's statistics lie in PSUM.
            narrower = (len(kernel.axes_of[each]) < len(kernel.axes_of[number]) for each in (number, *inputs))
            tiles = tuple(tile._replace(in_psum=is_there) for tile, is_there in zip(tiles, narrower, strict=True))
        columns = frozenset(axis for step in steps for axis in kernel.axes_of[self._need(step.operand)[0]])
        fns, fn = tuple(step.fn for step in steps), kernel.values[number].op
        if len(inputs) == 2 and isinstance(fn, Apply):
            fns = *fns, fn.fn
        elif self.shape.normalises and fns == (Chip.SUBTRACT, Chip.MULTIPLY):
            fns = Chip.MULTIPLY, Chip.ADD
        self.instructions[Instruction(op, kernel.axes_of[number], tiles, fns, columns, number in self._totalled)] += 1

    def _step(self, number: int, *fns: Chip) -> Peeled | None:
        """The value as a step with one number for each row, if it is one, and one of `fns` if any are given."""
        step = peel(self.kernel, number, lambda operand: self.shape.along.isdisjoint(self.kernel.axes_of[operand]))
        return step if step and (not fns or step.fn in fns) else None

    def _apply(self, number: int, fn: Chip, args: list[int]) -> None:
        kernel, (op, raw_args, dtype) = self.kernel, self.kernel.values[number]
        is_private = [isinstance(kernel.values[arg].op, Apply) and kernel.use_counts[arg] == 1 for arg in args]
        if fn is Chip.COPY and is_private[0] and dtype.is_float:
            self._need(args[0])
        elif fn in (Chip.COPY, Chip.ROUND):
            self._emit("tensor_copy", number, (args[0],))
        elif fn is Chip.RECIPROCAL:
            self._emit("reciprocal", number, (args[0],))
        elif fn is Chip.SELECT:
            self._emit("tensor_copy_predicated", number, (args[1], args[0]))
            if is_private[2]:
                self._need(args[2])
            else:
                self._emit("tensor_copy", number, (args[2],))
        elif is_activation(op, raw_args):
            bias = self._step(args[0], Chip.ADD, Chip.SUBTRACT)
            scale = self._step(bias.data if bias else args[0], Chip.MULTIPLY)
            steps = tuple(step for step in (scale, bias) if step)
            self._emit("activation", number, (steps[0].data if steps else args[0],), steps)
        elif last := self._step(number):
            first = self._step(last.data, *(BITWISE if fn in BITWISE else ARITHMETIC))
            self._emit("tensor_scalar", number, ((first or last).data,), (first, last) if first else (last,))
        else:
            self._combine(number, args, is_private)

    def _combine(self, number: int, args: list[int], is_private: list[bool]) -> None:
        is_narrow = all(self.kernel.values[each].dtype.bytes == 2 for each in (number, *args))
        for place in (0, 1) if not is_narrow else ():
            if is_private[place] and (step := self._step(args[place], *ARITHMETIC)):
                return self._emit("scalar_tensor_tensor", number, (step.data, args[1 - place]), (step,))
        return self._emit("tensor_tensor", number, tuple(args))

    def _reduce(self, number: int) -> None:
        kernel, sums, (op, args, dtype) = self.kernel, self.shape.sums, self.kernel.values[number]
        inputs, fn = self._need(*args), op.fn if isinstance(op, Fold) else Fn.ADD
        if sums is Sums.BY_TENSOR:
            return
        rows, columns = row_axes(kernel)
        axes, terms, wide = (*rows, *columns), self._tiles(*inputs), cycles.Tile(DType.F32.value)
        result = wide if fn in (Fn.ADD, Fn.MULTIPLY) else cycles.Tile(dtype.value)
        by_terms = sums in (Sums.BY_TERMS, Sums.BY_TERMS_IN_PSUM)
        is_scaled = any(self.shape.along.isdisjoint(kernel.axes_of[each]) for each in inputs)
        if len(inputs) == 2 and not (by_terms and is_scaled):
            self.instructions[Instruction("tensor_tensor", axes, (wide, *terms), (Chip.MULTIPLY,))] += 1
            terms = (wide,)
        is_alone = fn is Fn.ADD and sums is Sums.ALONE
        if by_terms:
            result = result._replace(in_psum=sums is Sums.BY_TERMS_IN_PSUM)
            self.instructions[Instruction("tensor_tensor", axes, (result, terms[0], result), (fn,))] += 1
        elif is_alone and len(inputs) == 1 and is_activation(*kernel.values[inputs[0]][:2]):
            self._totalled.add(inputs[0])
        else:
            self.instructions[Instruction("tensor_reduce", axes, (result, terms[0]), (fn,), reads_out=is_alone)] += 1
