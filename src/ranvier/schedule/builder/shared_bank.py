"""A bank of PSUM that several narrow products share, each on partitions of its own, and that they leave together."""

from ranvier.base.affine import ZERO, Affine, ceil_div
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Apply, Axes, Axis, Contract, Kernel, Literal, Load
from ranvier.machine.ir import Access, Copy, Engine, Matmul, whole
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.arithmetic import Operand
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.tiles import Box, Frame, Lanes, Panel, Span, box_of, volume
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS

LANE = Axis("lane", PARTITIONS)
"""Stands for the features of all the products."""


def last_by_channel(kernel: Kernel, features: Axes) -> int:
    """The last value that takes only one number for each feature, and through which all later ones go."""
    last = kernel.reductions[-1]
    stored = {store.value for store in kernel.stores}
    steps = {last}
    for number in range(last + 1, len(kernel.values)):
        op, args, _ = kernel.values[number]
        if steps.isdisjoint(args):
            continue
        if not all(arg in steps or set(kernel.axes_of[arg]) <= set(features) for arg in args):
            break
        needed_later = stored.union(*(value.args for value in kernel.values[number + 1 :]))
        # Later arithmetic would look through a copy, for its source.
        is_copy = isinstance(op, Apply) and op.fn is Chip.COPY and stored != {number}
        if steps.isdisjoint(needed_later) and not is_copy:
            last = number
        steps.add(number)
    return last


def can_repeat(kernel: Kernel, *roots: int) -> bool:
    """Whether what these values load can be repeated over the partitions. A transfer does that, and a home does not."""
    ops = (kernel.values[number].op for number in kernel.reach(*roots, stop=Contract))
    return not any(isinstance(op, Load) and kernel.operands[op.operand].home for op in ops)


def repeated(features: Lanes, times: int) -> Lanes:
    return ({Axis("repeat", times): times} if times > 1 else {}) | features


def across(box: Box, features: Axes, partitions: int, free: Axes) -> Frame:
    """The frame of all the products, given the box of the first."""
    box = box | {axis: Span(box[axis].start, 1) for axis in features} | {LANE: Span(ZERO, partitions)}
    return Frame(box, {LANE: partitions}, free)


def zeros(builder: Builder, dtype: DType, size: int) -> Panel:
    """On all the partitions."""
    along = Axis("zeros", size)
    frame = Frame(box_of((LANE, along)), {LANE: PARTITIONS}, (along,))

    def make() -> Panel:
        panel = builder.panel("zeros", dtype, frame)
        builder.copy(panel, 0.0, frame.box)
        return panel

    return builder.once(("zeros", dtype, size), {}, make)


def open_bank(builder: Builder, bank: Access, first_row: int = 0, rows: int = 0) -> None:
    """A bank may hold only one sum. A product of zeros starts it, and each product then adds to its own part."""
    zero = zeros(builder, DType.BF16, MATMUL_MOVING_MAX).buffer
    left, right = (
        Access(zero, zero.dtype, ZERO, ((1, count),), 1, Affine(first_row)) for count in (bank.partitions, bank.count)
    )
    builder.emit(Matmul(Engine.TENSOR, bank, left, right, ZERO, rows=rows))


class ByChannel(Evaluator):
    """Works on all the products at once. What does not come from them is a column, laid out as they are."""

    def __init__(self, builder: Builder, features: Box, lanes: Lanes, width: int) -> None:
        """The features, which are `lanes`, repeat all through each `width` partitions."""
        super().__init__(builder)
        times = ceil_div(width, volume(lanes)) if width < PARTITIONS else PARTITIONS // volume(lanes)
        if width % volume(lanes) == 0:
            times, width = PARTITIONS // volume(lanes), PARTITIONS
        lanes = repeated(lanes, times)
        self._part, self._width = Frame(box_of(lanes) | features, lanes, ()), width

    def value(self, number: int, frame: Frame) -> Operand:
        source = self.skip_copies(number)
        if self.pinned[source] or isinstance(self.kernel.values[source].op, Literal):
            return super().value(number, frame)
        builder, part = self.builder, self._part

        def make() -> Panel:
            given = Evaluator(builder).value(source, part)
            assert isinstance(given, Panel)
            if given.dtype is DType.F32 and self._width == PARTITIONS:
                return Panel(given.buffer, given.dtype, {}, {}, {}, given.start(part.box))
            column = builder.buffer("column", DType.F32 if given.dtype.is_float else given.dtype, 1)
            height = min(self._width, part.partitions)
            for first in range(0, PARTITIONS, self._width):
                dst = whole(column, height)._replace(first_partition=Affine(first))
                builder.emit(Copy(Engine.VECTOR, dst, given.access(part)._replace(partitions=height)))
            return Panel(column, column.dtype, {}, {}, {})

        return builder.once(("column", source, *part.box.values()), part.box, make)._replace(lanes=frame.lanes)
