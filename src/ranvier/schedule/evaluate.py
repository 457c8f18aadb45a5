"""Computes a kernel's values tile by tile, choosing the instructions that do the most at once."""

from collections.abc import Hashable
from typing import NamedTuple

from ranvier.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.ir import (
    Apply,
    Axes,
    Contract,
    Halo,
    Index,
    Kernel,
    Literal,
    Load,
    Op,
    Reduction,
    Reinterpret,
    Store,
)
from ranvier.machine.ir import Memory
from ranvier.schedule.arithmetic import ARITHMETIC, BITWISE, COMMUTATIVE, COMPARISONS, EXACT, Arithmetic, Operand, Step
from ranvier.schedule.builder import Builder
from ranvier.schedule.halo import stage_halo
from ranvier.schedule.tiles import Box, Frame, Lanes, Panel, Sizes, fill, narrow, sizes_of, tile_count
from ranvier.schedule.transfer import load

STAGING_TILE = 2048
SMALL_LOAD = 1024

_COPY = Apply(Chip.COPY)


class _Peeled(NamedTuple):
    """A value as `fn(data, operand)`, where the operand is the same all along each partition."""

    data: int
    fn: Chip
    operand: int
    reversed: bool


def as_load(kernel: Kernel, number: int) -> Load | None:
    """The load that gives a value with no help from any engine. DMA narrows floats on the way."""
    op, args, dtype = kernel.values[number]
    if op == _COPY and dtype in (DType.BF16, DType.F16) and kernel.use_counts[args[0]] == 1:
        op, args, source = kernel.values[args[0]]
        return op if isinstance(op, Load) and not args and source is DType.F32 else None
    return op if isinstance(op, Load) and not args else None


def is_small(axes: Axes, sizes: Sizes, lanes: Lanes) -> bool:
    return tile_count({axis: sizes[axis] for axis in axes}, lanes) <= SMALL_LOAD


def _is_activation(op: Op, args: tuple[int, ...]) -> bool:
    if not isinstance(op, Apply) or op.fn in (Chip.COPY, Chip.ROUND, Chip.RECIPROCAL):
        return False
    return len(args) == 1 or (op.fn is Chip.MULTIPLY and args[0] == args[1])


def _widens(source: DType, result: DType) -> bool:
    if result.is_float:
        return source is result or (result is DType.F32 and (source.is_float or source.bits <= 16))
    return source is result


class Evaluator:
    def __init__(self, builder: Builder) -> None:
        self.builder, self.kernel = builder, builder.kernel
        self.block: Box = {}
        """Loads fetch all of this, not just the tile that asks."""
        self.item: Box = {}
        """Loads that are small fetch all of this, since each DMA takes a while to issue."""
        self._for_matmul = False
        self._floor = 0
        self._deferred: dict[int, tuple[Panel, Step]] = {}
        self._pinned: list[bool] = []
        for op, args, _ in self.kernel.values:
            self._pinned.append(isinstance(op, Reduction) or any(self._pinned[arg] for arg in args))

    def _key(self, number: int, frame: Frame) -> Hashable:
        return number, *frame.lanes.items(), *[frame.box[axis] for axis in self.kernel.axes_of[number]]

    def bind(self, number: int, frame: Frame, panel: Panel, then: Step | None = None) -> None:
        """Supplies a value that the schedule has computed, but for the step `then`."""
        if self._pinned[number]:
            self._floor = self.builder.level
        if then:
            self._deferred[number] = panel, then
        else:
            self.builder.remember(self._key(number, frame), panel)

    def _known(self, number: int, frame: Frame) -> bool:
        return self.builder.recall(self._key(number, frame)) is not None

    def _skip_copies(self, number: int) -> int:
        """Arithmetic reads any type, so a widening copy is left out, as is one that would only round a sum in PSUM."""
        values = self.kernel.values
        while values[number].op == _COPY and not as_load(self.kernel, number):
            (source,), dtype = values[number].args, values[number].dtype
            unrounded = isinstance(values[source].op, Reduction) and values[source].dtype.is_float and dtype.bits >= 16
            if not (_widens(values[source].dtype, dtype) or (unrounded and dtype.is_float)):
                break
            number = source
        return number

    def value(self, number: int, frame: Frame) -> Operand:
        """A panel that covers `frame`. Its type may be any that holds the value."""
        builder, number = self.builder, self._skip_copies(number)
        op, args, dtype = self.kernel.values[number]
        if isinstance(op, Literal):
            return op.number
        axes = self.kernel.axes_of[number]
        frame = frame.narrow(axes)
        if isinstance(op, Halo) or as_load(self.kernel, number):
            small = all(axis in self.item for axis in axes) and is_small(axes, sizes_of(self.item), frame.lanes)
            box = self.item if small else frame.box | self.block
            return self._fetch(number, frame._replace(box=narrow(box, axes, frame.lanes)))
        if isinstance(op, Reinterpret):
            source = self.kernel.values[args[0]].dtype
            return Arithmetic(builder, frame).typed(self.value(args[0], frame), source)._replace(dtype=dtype)

        def make() -> Panel:
            panel = builder.panel(op.fn if isinstance(op, Apply) else type(op).__name__.lower(), dtype, frame)
            self._compute(number, frame, panel)
            return panel

        return builder.once(self._key(number, frame), frame.box, make, self._floor if self._pinned[number] else 0)

    def _fetch(self, number: int, frame: Frame) -> Panel:
        op, _, dtype = self.kernel.values[number]

        def make() -> Panel:
            if isinstance(op, Halo):
                return stage_halo(self, number, frame)
            source = as_load(self.kernel, number)
            assert source is not None
            return load(self.builder, source, dtype, frame, for_matmul=self._for_matmul)

        return self.builder.once(self._key(number, frame), frame.box, make)

    def write(self, number: int, frame: Frame, dst: Panel, maximum: Panel | None = None) -> bool:
        """Puts a value in `dst`. Says whether the same instruction could also give its `maximum`."""
        kernel, number = self.kernel, self._skip_copies(number)
        op, _, dtype = kernel.values[number]
        direct = (isinstance(op, Apply) and not as_load(kernel, number)) or number in self._deferred
        direct = direct and all(axis in kernel.axes_of[number] or frame.box[axis].size == 1 for axis in frame.free)
        if direct and isinstance(op, Apply) and dst.dtype is not dtype:
            converts = op.fn not in (*BITWISE, *EXACT, Chip.SELECT, Chip.ROUND)
            direct = converts and (
                dtype is DType.F32 or op.fn in COMPARISONS or (dtype.is_float and dst.dtype.is_float)
            )
        if direct and not dst.buffer.tfloat and not self._known(number, frame):
            return self._compute(number, frame, dst, maximum)
        value = self.value(number, frame)
        if maximum:
            Arithmetic(self.builder, frame).with_scalars(dst, value, [Step(Chip.MULTIPLY, 1.0)], maximum)
            return True
        if not isinstance(value, Panel):
            exact = dst.dtype.is_float or dst.dtype is dtype
            value = value if exact else self.builder.constant(value, dtype, frame.lanes)
        self.builder.copy(dst, value, frame.box)
        return False

    def can_total(self, number: int, frame: Frame) -> bool:
        """Whether a value is still to be computed by an activation, which sums its results for free."""
        number = self._skip_copies(number)
        op, args, dtype = self.kernel.values[number]
        varies = all(axis in self.kernel.axes_of[number] for axis in (*frame.free, *frame.lanes))
        return varies and dtype.is_float and _is_activation(op, args) and not self._known(number, frame)

    def total(self, number: int, frame: Frame, total: Panel) -> None:
        number = self._skip_copies(number)
        op, args, dtype = self.kernel.values[number]
        panel = self.builder.panel("terms", dtype, frame)
        self._activate(op, args, frame, panel, total)
        self.builder.remember(self._key(number, frame), panel)

    def write_store(self, store: Store, frame: Frame, dst: Panel) -> None:
        self.write(store.value, frame, dst)
        varies = all(axis in self.kernel.axes_of[store.value] for axis in store.index.terms)
        if varies and self.kernel.use_counts[store.value] > 1 and not self._known(store.value, frame):
            self.builder.remember(self._key(store.value, frame), dst)

    def stage(self, number: int, frame: Frame, dst: Panel) -> None:
        """Puts a value in `dst` over all of a block."""
        outer, self.block, self.item = (self.block, self.item), frame.box, {}
        order = sorted((a for a in frame.box if a not in frame.lanes), key=lambda axis: dst.strides.get(axis, 0))
        if isinstance(self.kernel.values[self._skip_copies(number)].op, Halo | Load):
            self.builder.copy(dst, self.value(number, frame), frame.box)
        else:
            free = fill(order, sizes_of(frame.box), STAGING_TILE)
            tile = frame.lanes | {axis: free.get(axis, 1) for axis in reversed(order)}
            for box in self.builder.cover(frame.box, tile):
                self.write(number, Frame(box, frame.lanes, tuple(free)), dst)
        self.block, self.item = outer

    def operand(self, number: int, frame: Frame, *, stationary: bool) -> Panel:
        """A block of a matmul's operand. A stationary one has its free axes in one line."""
        op, _, dtype = self.kernel.values[number]
        tfloat = self.builder.machine.tfloat and dtype is DType.F32
        own = frame.narrow(self.kernel.axes_of[number])
        frame = frame.narrow((*self.kernel.axes_of[number], *frame.free)) if stationary else own

        def make() -> Panel:
            self._for_matmul = True
            panel = self._fetch(number, own) if isinstance(op, Halo) or as_load(self.kernel, number) else None
            if panel is None or tfloat or (stationary and not _in_line(panel, frame)):
                panel = self.builder.panel("operand", dtype, frame, tfloat=tfloat)
                self.stage(number, frame, panel)
            self._for_matmul = False
            return panel

        return self.builder.once(
            (stationary, number, frame.free, *frame.lanes.items(), *frame.box.values()), frame.box, make
        )

    def _peel(self, number: int, frame: Frame) -> _Peeled | None:
        op, args, _ = self.kernel.values[number]
        if not isinstance(op, Apply) or op.fn not in ARITHMETIC | BITWISE:
            return None
        left, right = map(self._skip_copies, args)
        for data, operand, flipped in (left, right, False), (right, left, True):
            if isinstance(self.kernel.values[operand].op, Literal):
                return _Peeled(data, op.fn, operand, flipped)
        for data, operand, flipped in (left, right, False), (right, left, True):
            column = all(axis not in frame.free or frame.box[axis].size == 1 for axis in self.kernel.axes_of[operand])
            if column and op.fn in ARITHMETIC:
                return _Peeled(data, op.fn, operand, flipped)
        return None

    def _absorb(self, number: int, frame: Frame, *, bitwise: bool = False) -> _Peeled | None:
        """A step that the instruction which uses its result can do on the way, at no cost and with no rounding."""
        peeled = self._peel(number, frame)
        if peeled is None or (peeled.fn in BITWISE) != bitwise or self._known(number, frame):
            return None
        return peeled if bitwise or peeled.fn in COMPARISONS or self.kernel.values[number].dtype.is_float else None

    def _step(self, peeled: _Peeled, frame: Frame) -> Step:
        return Step(peeled.fn, self.value(peeled.operand, frame), peeled.reversed)

    def _compute(self, number: int, frame: Frame, dst: Panel, maximum: Panel | None = None) -> bool:
        op, raw_args, _ = self.kernel.values[number]
        emit, args = Arithmetic(self.builder, frame), [self._skip_copies(arg) for arg in raw_args]
        if isinstance(op, Index):
            emit.count(dst, op.index)
        elif not isinstance(op, Apply):
            panel, step = self._deferred[number]
            emit.with_scalars(dst, panel, [step])
        elif op.fn is Chip.COPY and self.kernel.use_counts[args[0]] == 1:
            return self.write(args[0], frame, dst, maximum)
        elif op.fn in (Chip.COPY, Chip.ROUND):
            source = self.value(args[0], frame)
            if not isinstance(source, Panel):
                source = emit.typed(source, self.kernel.values[args[0]].dtype)
            self.builder.copy(dst, source, frame.box)
        elif op.fn is Chip.SELECT:
            predicate, chosen = self.value(args[0], frame), self.value(args[1], frame)
            if self.kernel.use_counts[args[2]] > 1:
                self.value(args[2], frame)
            self.write(args[2], frame, dst)
            emit.copy_where(dst, chosen, predicate)
        elif op.fn is Chip.RECIPROCAL:
            emit.reciprocal(dst, self.value(args[0], frame))
        elif _is_activation(op, raw_args):
            self._activate(op, raw_args, frame, dst)
        elif peeled := self._peel(number, frame):
            inner = self._absorb(peeled.data, frame, bitwise=op.fn in BITWISE)
            data = self.value(inner.data if inner else peeled.data, frame)
            steps = [self._step(step, frame) for step in (inner, peeled) if step]
            fused = maximum if inner is None and (op.fn in COMMUTATIVE or not peeled.reversed) else None
            emit.with_scalars(dst, data, steps, fused)
            return fused is not None
        else:
            self._combine(op.fn, args, frame, dst)
        return False

    def _activate(self, op: Op, args: tuple[int, ...], frame: Frame, dst: Panel, total: Panel | None = None) -> None:
        assert isinstance(op, Apply)
        fn, number = op.fn if len(args) == 1 else "square", self._skip_copies(args[0])
        scale = bias = None
        peeled = self._absorb(number, frame)
        if peeled and (peeled.fn is Chip.ADD or (peeled.fn is Chip.SUBTRACT and not peeled.reversed)):
            bias, number = self.value(peeled.operand, frame), peeled.data
            if peeled.fn is Chip.SUBTRACT:
                bias = self._negated(bias, frame)
            peeled = self._absorb(number, frame)
        if peeled and peeled.fn is Chip.MULTIPLY:
            scale, number = self.value(peeled.operand, frame), peeled.data
        Arithmetic(self.builder, frame).activate(dst, fn, self.value(number, frame), scale, bias, total)

    def _negated(self, column: Operand, frame: Frame) -> Operand:
        if not isinstance(column, Panel):
            return -column
        single = Frame(frame.box | {axis: frame.box[axis]._replace(size=1) for axis in frame.free}, frame.lanes, ())
        result = self.builder.panel("negated", DType.F32, single)
        Arithmetic(self.builder, single).binary(result, Chip.MULTIPLY, column, -1.0)
        return result

    def _read_once(self, number: int) -> bool:
        """Whether nothing else needs the sum in PSUM that a value is made from, so that it may be overwritten."""
        reached = self.kernel.reach(number, stop=Contract)
        return all(self.kernel.use_counts[source] == 1 for source in reached if self._pinned[source])

    def _combine(self, fn: Chip, args: list[int], frame: Frame, dst: Panel) -> None:
        """Two whole tiles. Vector can do a scalar step on the way, but then forgoes its 16-bit and PSUM speed-ups."""
        emit = Arithmetic(self.builder, frame)
        if fn in ARITHMETIC and dst.dtype.bytes == 4:
            for left, right in (args, args[::-1]) if fn in COMMUTATIVE else (args,):
                peeled = self._absorb(left, frame)
                if peeled and self.kernel.use_counts[left] == 1:
                    data, other = self.value(peeled.data, frame), self.value(right, frame)
                    if not any(isinstance(x, Panel) and x.buffer.memory is Memory.PSUM for x in (data, other)):
                        return emit.binary(dst, fn, data, other, self._step(peeled, frame))
                    if isinstance(data, Panel) and data.buffer.memory is Memory.PSUM and self._read_once(left):
                        emit.with_scalars(data, data, [self._step(peeled, frame)])
                        return emit.binary(dst, fn, data, other)
        return emit.binary(dst, fn, self.value(args[0], frame), self.value(args[1], frame))


def _in_line(panel: Panel, frame: Frame) -> bool:
    """Whether a tile of the free axes, whole on all but the first, is one strided run."""
    strides = [panel.strides.get(axis, 0) for axis in frame.free]
    sizes = [frame.box[axis].size for axis in frame.free]
    levels = zip(strides, strides[1:], sizes[1:], strict=False)
    return 0 not in strides[:-1] and all(outer == inner * size for outer, inner, size in levels)
