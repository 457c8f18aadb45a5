"""Prices the arithmetic of a tiling, by the instructions that `builder.selection` will cover its steps with."""

from collections import Counter
from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip, Fn
from ranvier.kernel.ir import Apply, Axes, Axis, Fold, Index, Kernel, Literal, Reduction, Reinterpret, by_skeleton
from ranvier.schedule.builder.arithmetic import ARITHMETIC, BITWISE, EXACT
from ranvier.schedule.builder.evaluate import LONG_ROW, as_load, skip_copies
from ranvier.schedule.builder.selection import is_activation
from ranvier.schedule.cost import VECTOR_SHARE, Cost, Streams, combining_ns
from ranvier.schedule.general import SUMMED_ALONE, Tiling, row_axes, shared_moments, sums_in_psum
from ranvier.schedule.general.late_steps import late_steps
from ranvier.schedule.general.moments import Moments, Share, moments_of
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import by_stride, extents, tile_count, volume
from ranvier.target import Target, cycles
from ranvier.target.ranges import Tables

_BY_SCALAR_TOO = ((), (Chip.MULTIPLY,), (Chip.ADD,), (Chip.MULTIPLY, Chip.ADD))


class _Instruction(NamedTuple):
    op: str
    axes: Axes
    dtypes: tuple[DType, ...]
    """Of the result, and then of the inputs."""
    fns: tuple[str, ...] = ()
    column_axes: frozenset[Axis] = frozenset()
    """Those of its scales, biases and other operands that are one number for each row."""
    reads_out: bool = False


class _Shape(NamedTuple):
    """What of a tiling decides which instructions are chosen."""

    along: frozenset[Axis]
    """A value that varies along none of these is one number for each row."""
    walks_rows: bool
    sums_rows_alone: bool


class Work(NamedTuple):
    cost: Cost
    hidden_ns: float
    """What the idler of Vector and Scalar does while the other works, in the measure of `Cost.vector_ns`."""


def work_of(tiling: Tiling, budget: Budget) -> Work:
    """The arithmetic of the whole kernel."""
    kernel, share = tiling.kernel, shared_moments(tiling, budget)
    moments = moments_of(kernel) if share else ()
    free = tuple(step for late in late_steps(kernel, budget.target).values() for step in late.steps)
    key = _arithmetic, kernel.geometry, tiling.form, share, moments, free, budget.target
    work = kernel.skeleton.recall(key, lambda: _arithmetic(tiling, share, moments, free, budget.target))
    return work._replace(cost=work.cost.plus(_striding(tiling, budget)))


def _arithmetic(
    tiling: Tiling, share: Share | None, moments: tuple[Moments, ...], free: tuple[int, ...], target: Target
) -> Work:
    """Where the operands lie has no bearing on this part, but for the steps that are `free`."""
    kernel, tile, rows = tiling.kernel, tiling.lanes | tiling.across | tiling.along, row_axes(tiling.kernel)[0]
    is_long = volume(tiling.along) >= LONG_ROW
    along = frozenset(tiling.along if is_long else tiling.across | tiling.along)
    shape = _Shape(along, bool(tiling.along), not tiling.across or volume(tiling.along) >= SUMMED_ALONE)
    key: Hashable = _Cover, kernel.geometry, shape, moments, free
    instructions = kernel.skeleton.recall(key, lambda: _Cover(kernel, shape, moments, free).instructions)
    streams, total = Streams(), 0
    if share:
        tiles = len(moments) * tile_count(extents(rows), tiling.lanes)
        streams, total = Streams(tiles * share.vector_ns, tiles * share.scalar_ns), 4 * tiles
    streams.scalar_ns += tile_count(extents(rows), tile) * _table_loads(kernel) * target.costs.table_load_ns
    normalises = share is not None and share.length == volume(tiling.along)
    in_psum = any(sums_in_psum(tiling, number) for number in kernel.reductions)
    for instruction, times in instructions.items():
        sizes = {axis: size for axis, size in tile.items() if axis in instruction.axes and axis not in tiling.lanes}
        by_row = tiling.across if instruction.reads_out else instruction.column_axes
        apart = volume({axis: size for axis, size in sizes.items() if axis in by_row})
        count = times * tile_count(extents((*rows, *instruction.axes)), tile)
        streams.add(_price(instruction, volume(sizes) // apart, in_psum, normalises, target), count * apart)
        total += count
    hidden_ns = min(streams.vector_ns + streams.either_ns, streams.scalar_ns) / VECTOR_SHARE
    return Work(Cost(vector_ns=streams.as_vector_ns(), instructions=total), hidden_ns)


@by_skeleton
def _table_loads(kernel: Kernel) -> int:
    """For each tile but the first."""
    applying = (value for value in kernel.values if len(value.args) == 1 and is_activation(value.op, value.args))
    functions, tables = [value.op.fn for value in applying if isinstance(value.op, Apply)], Tables()
    return sum([tables.must_load(function) for function in 2 * functions][len(functions) :])


@lru_cache(maxsize=4096)
def _price(instruction: _Instruction, elements: int, in_psum: bool, normalises: bool, target: Target) -> Streams:
    op, _, dtypes, fns, column_axes, reads_out = instruction
    tiles = [cycles.Tile(dtype.value) for dtype in dtypes]
    if op == "accumulate":
        op, tiles[-1] = "tensor_tensor", tiles[-1]._replace(in_psum=in_psum)

    def on(engine: str, op: str = op, *, reads_out: bool = reads_out) -> float:
        stream = cycles.Stream(op, engine, elements, tuple(tiles), fns, reads_out, reads_column=bool(column_axes))
        return cycles.stream_ns(stream, target)

    if op == "activation":
        return Streams(scalar_ns=on("scalar"))
    if op == "iota" or fns[:1] in [(fn,) for fn in EXACT]:
        return Streams(gpsimd_ns=on("gpsimd"))
    if op == "tensor_reduce" and reads_out:
        return Streams(either_ns=on("vector", reads_out=False), moved_ns=on("scalar", "activation"))
    is_simple = fns in _BY_SCALAR_TOO or (normalises and fns == (Chip.SUBTRACT, Chip.MULTIPLY))
    in_floats = all(dtype.is_float for dtype in dtypes)
    if op in ("tensor_copy", "tensor_scalar") and is_simple and in_floats and target.scalar_copies:
        return Streams(either_ns=on("vector"), moved_ns=on("scalar"))
    return Streams(vector_ns=on("vector"))


class _Cover:
    """Goes from the results to the loads. A step that an instruction does on the way gets none of its own."""

    def __init__(self, kernel: Kernel, shape: _Shape, moments: tuple[Moments, ...], free: tuple[int, ...]) -> None:
        self.kernel, self.shape = kernel, shape
        self.instructions: Counter[_Instruction] = Counter()
        self._needed: set[int] = set()
        self._totalled: set[int] = set()
        given = {number: each.terms for each in moments for number in (each.total, each.centre, each.spread)}
        for store in kernel.stores:
            self._need(store.value)
        for number in reversed(range(len(kernel.values))):
            op, args, _ = kernel.values[number]
            if number not in self._needed or as_load(kernel, number):
                continue
            if number in given:
                self._need(given[number])
            elif number in free or isinstance(op, Reinterpret):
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

    def _emit(self, op: str, number: int, inputs: tuple[int, ...], steps: tuple["_Step", ...] = ()) -> None:
        kernel = self.kernel
        dtypes = tuple(kernel.values[each].dtype for each in (number, *self._need(*inputs)))
        columns = frozenset(axis for step in steps for axis in kernel.axes_of[self._need(step.operand)[0]])
        fns, fn = tuple(step.fn for step in steps), kernel.values[number].op
        if len(inputs) == 2 and isinstance(fn, Apply):
            fns = *fns, fn.fn
        self.instructions[_Instruction(op, kernel.axes_of[number], dtypes, fns, columns, number in self._totalled)] += 1

    def _step(self, number: int, *fns: Chip) -> "_Step | None":
        """The value as a step with one number for each row, if it is one, and one of `fns` if any are given."""
        kernel, (op, args, _) = self.kernel, self.kernel.values[number]
        if not isinstance(op, Apply) or op.fn not in (fns or ARITHMETIC | BITWISE):
            return None
        left, right = (skip_copies(kernel, arg) for arg in args)
        for data, operand in (left, right), (right, left):
            is_column = op.fn in ARITHMETIC and self.shape.along.isdisjoint(kernel.axes_of[operand])
            if is_column or isinstance(kernel.values[operand].op, Literal):
                return _Step(data, op.fn, operand)
        return None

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
        kernel, (op, args, dtype) = self.kernel, self.kernel.values[number]
        fn = op.fn if isinstance(op, Fold) else Fn.ADD
        rows, columns = row_axes(kernel)
        inputs, axes = self._need(*args), (*rows, *columns)
        dtypes = tuple(kernel.values[each].dtype for each in inputs)
        dtype = DType.F32 if fn in (Fn.ADD, Fn.MULTIPLY) else dtype
        is_scaled = len(inputs) == 2 and any(self.shape.along.isdisjoint(kernel.axes_of[each]) for each in inputs)
        if len(inputs) == 2 and (self.shape.walks_rows or not is_scaled):
            self.instructions[_Instruction("tensor_tensor", axes, (DType.F32, *dtypes), (Chip.MULTIPLY,))] += 1
            dtypes = (DType.F32,)
        is_alone = fn is Fn.ADD and self.shape.sums_rows_alone
        if not self.shape.walks_rows:
            self.instructions[_Instruction("accumulate", axes, (dtype, dtypes[0], dtype), (fn,))] += 1
        elif is_alone and len(inputs) == 1 and is_activation(*kernel.values[inputs[0]][:2]):
            self._totalled.add(inputs[0])
        else:
            self.instructions[_Instruction("tensor_reduce", axes, (dtype, dtypes[0]), (fn,), reads_out=is_alone)] += 1


class _Step(NamedTuple):
    data: int
    fn: Chip
    operand: int


def _striding(tiling: Tiling, budget: Budget) -> Cost:
    """An instruction takes twice as long if it walks across the order in which an operand's block lies."""
    kernel, free = tiling.kernel, tiling.across | tiling.along
    innermost, cost = next(reversed(free), None), Cost()
    for operand, references in zip(kernel.operands, kernel.references, strict=True):
        for index in (each.index for each in references if innermost in each.index.terms and not operand.packable):
            assert innermost is not None
            nearest = by_stride(index.terms, index)[0]
            if (
                nearest != innermost
                and nearest not in tiling.lanes
                and nearest.extent * operand.dtype.bytes >= cycles.WIDE_STRIDE_BYTES
            ):
                tiles = tile_count(extents(index.terms), tiling.lanes | free)
                cost = cost.plus(Cost(vector_ns=tiles * combining_ns(volume(free), DType.F32, budget.target)))
    return cost
