"""Computes a kernel's values tile by tile, each once and outside the loops that it does not depend on."""

from collections.abc import Hashable

from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.ir import (
    Apply,
    Axes,
    Halo,
    Index,
    Kind,
    Literal,
    Load,
    Reduction,
    Reinterpret,
    Store,
)
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.arithmetic import BITWISE, COMPARISONS, EXACT, Arithmetic, Operand, Step
from ranvier.schedule.builder.halo import stage_halo
from ranvier.schedule.builder.rows import load_rows
from ranvier.schedule.builder.selection import Selection
from ranvier.schedule.builder.steps import as_load, is_activation, skip_copies
from ranvier.schedule.builder.transfer import load
from ranvier.schedule.tiles import (
    Box,
    Frame,
    Lanes,
    Panel,
    Sizes,
    box_of,
    extents,
    fill,
    narrow,
    sizes_of,
    tile_count,
    volume,
)
from ranvier.target import PATTERN_FREE_DIMS

STAGING_TILE = 2048
SMALL_LOAD = 1024
KEY_BIAS_MAX = 4096
LONG_ROW = 96
"""A row this long is worth an instruction to itself, where a statistic is applied to it."""


def is_small(axes: Axes, sizes: Sizes, lanes: Lanes, most: int = SMALL_LOAD) -> bool:
    return tile_count({axis: sizes[axis] for axis in axes}, lanes) <= most


class Evaluator:
    def __init__(self, builder: Builder) -> None:
        self.builder, self.kernel = builder, builder.kernel
        self.block: Box = {}
        """Loads fetch all of this, not just the tile that asks."""
        self.item: Box = {}
        """Loads that are small fetch all of this, since each DMA takes a while to issue."""
        self.long_rows: Axes = ()
        """The free axes that number rows which are each worth an instruction, if that lets it take a statistic."""
        self.normalises = False
        """Whether Vector finds all of each row's mean and variance, so that Scalar is better placed to apply them."""
        self._floor = 0
        self._gathers = any(isinstance(op, Load) and op.pitch for op, _, _ in self.kernel.values)
        self.deferred: dict[int, tuple[Panel, Step]] = {}
        """Values that lack their last step."""
        self.pinned: list[bool] = []
        """Whether each value depends on a reduction, and so cannot be hoisted above where that was bound."""
        for op, args, _ in self.kernel.values:
            self.pinned.append(isinstance(op, Reduction) or any(self.pinned[arg] for arg in args))

    def _key(self, number: int, frame: Frame) -> Hashable:
        return number, *frame.lanes.items(), *[frame.box[axis] for axis in self.kernel.axes_of[number]]

    def bind(self, number: int, frame: Frame, panel: Panel, then: Step | None = None) -> None:
        """Supplies a value that the schedule has computed, but for the step `then`."""
        if self.pinned[number]:
            self._floor = self.builder.level
        if then:
            self.deferred[number] = panel, then
        else:
            self.builder.remember(self._key(number, frame), panel)

    def supply(self, number: int, frame: Frame, panel: Panel) -> None:
        """Says that `panel` already holds a value over `frame`."""
        self.builder.remember(self._key(number, frame), panel)

    def set_aside(self, number: int, frame: Frame) -> Panel:
        """Computes a value into a tile of its own, from which later steps take it."""
        panel = self.builder.panel("aside", self.kernel.values[number].dtype, frame)
        self.write(number, frame, panel)
        self.supply(self.skip_copies(number), frame, panel)
        return panel

    def known(self, number: int, frame: Frame) -> bool:
        return self.builder.recall(self._key(number, frame)) is not None

    def skip_copies(self, number: int) -> int:
        return skip_copies(self.kernel, number)

    def value(self, number: int, frame: Frame) -> Operand:
        """A panel that covers `frame`. Its type may be any that holds the value."""
        builder, number = self.builder, self.skip_copies(number)
        op, args, dtype = self.kernel.values[number]
        if isinstance(op, Literal):
            return op.number
        axes = self.kernel.axes_of[number]
        frame = frame.narrow(axes)
        if isinstance(op, Halo) or as_load(self.kernel, number):
            box = self.item if self._is_small(axes, frame) else frame.box | self.block
            fetch = self._column if self._is_narrow_column(number, frame) else self._fetch
            return fetch(number, frame._replace(box=narrow(box, axes, frame.lanes)))
        if isinstance(op, Index) and self._gathers and self._is_small(axes, frame):
            return self._count(number, frame._replace(box=narrow(self.item, axes, frame.lanes)))
        if isinstance(op, Reinterpret):
            source = self.kernel.values[args[0]].dtype
            return Arithmetic(builder, frame).typed(self.value(args[0], frame), source)._replace(dtype=dtype)

        def make() -> Panel:
            panel = builder.panel(op.fn if isinstance(op, Apply) else type(op).__name__.lower(), dtype, frame)
            Selection(self, frame).compute(number, panel)
            return panel

        return builder.once(self._key(number, frame), frame.box, make, self._floor if self.pinned[number] else 0)

    def _is_small(self, axes: Axes, frame: Frame) -> bool:
        if not all(axis in self.item for axis in axes):
            return False
        # Each tile of queries would load a bias of the keys again, into every partition.
        is_for_keys = self.kernel.kind is Kind.ATTENTION and frame.lanes.keys().isdisjoint(axes)
        return is_small(axes, sizes_of(self.item), frame.lanes, KEY_BIAS_MAX if is_for_keys else SMALL_LOAD)

    def _count(self, number: int, frame: Frame) -> Panel:
        """All of an item's at once, since GpSimd would otherwise do it only after issuing the next rows."""
        op, _, dtype = self.kernel.values[number]
        assert isinstance(op, Index)

        def make() -> Panel:
            panel = self.builder.panel("index", dtype, frame)
            for part in self.builder.frames(frame.box, frame.lanes, panel):
                Arithmetic(self.builder, part).count(panel, op.index, op.core_step)
            return panel

        return self.builder.once(("count", self._key(number, frame)), frame.box, make)

    def _is_narrow_column(self, number: int, frame: Frame) -> bool:
        op, _, dtype = self.kernel.values[number]
        axes = self.kernel.axes_of[number]
        if not isinstance(op, Load) or op.pitch or op.operand in self.kernel.written:
            return False
        is_weight = self.kernel.operands[op.operand].packable or (len(axes) == 1 and axes[0] in frame.lanes)
        small = is_small(axes, extents(axes), frame.lanes)
        is_column = all(axis in self.long_rows for axis in frame.free) and not frame.lanes.keys().isdisjoint(axes)
        return is_weight and small and dtype in (DType.BF16, DType.F16) and (is_column or not frame.free)

    def _column(self, number: int, frame: Frame) -> Panel:
        """An instruction takes a column only in float32, so all those of a weight are widened at once."""
        axes = self.kernel.axes_of[number]
        whole = frame._replace(box=narrow(box_of(axes), axes, frame.lanes))

        def make() -> Panel:
            panel = self.builder.panel("columns", DType.F32, whole)
            self.builder.copy(panel, self._fetch(number, whole), whole.box)
            return panel

        return self.builder.once(("columns", self._key(number, whole)), whole.box, make).over(frame.box)

    def _fetch(self, number: int, frame: Frame) -> Panel:
        op, args, dtype = self.kernel.values[number]

        def make() -> Panel:
            if isinstance(op, Halo):
                return stage_halo(self, op, args[0], frame)
            source = as_load(self.kernel, number)
            assert source is not None
            return load_rows(self, number, frame) if source.pitch else load(self.builder, source, dtype, frame)

        return self.builder.once(self._key(number, frame), frame.box, make)

    def write(self, number: int, frame: Frame, dst: Panel, maximum: Panel | None = None) -> bool:
        """Puts a value in `dst`. Says whether the same instruction could also give its `maximum`."""
        kernel, number = self.kernel, self.skip_copies(number)
        op, _, dtype = kernel.values[number]
        direct = (isinstance(op, Apply) and not as_load(kernel, number)) or number in self.deferred
        direct = direct and all(axis in kernel.axes_of[number] or frame.box[axis].size == 1 for axis in frame.free)
        if direct and isinstance(op, Apply) and dst.dtype is not dtype:
            converts = op.fn not in (*BITWISE, *EXACT, Chip.SELECT, Chip.ROUND)
            direct = converts and (
                dtype is DType.F32 or op.fn in COMPARISONS or (dtype.is_float and dst.dtype.is_float)
            )
        if direct and not dst.buffer.tfloat and not self.known(number, frame):
            return Selection(self, frame).compute(number, dst, maximum)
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
        number = self.skip_copies(number)
        op, args, dtype = self.kernel.values[number]
        varies = all(axis in self.kernel.axes_of[number] for axis in (*frame.free, *frame.lanes))
        return varies and dtype.is_float and is_activation(op, args) and not self.known(number, frame)

    def total(self, number: int, frame: Frame, total: Panel) -> None:
        number = self.skip_copies(number)
        op, args, dtype = self.kernel.values[number]
        panel = self.builder.panel("terms", dtype, frame)
        Selection(self, frame).activate(op, args, panel, total)
        self.builder.remember(self._key(number, frame), panel)

    def write_store(self, store: Store, frame: Frame, dst: Panel) -> None:
        self.write(store.value, frame, dst)
        varies = all(axis in self.kernel.axes_of[store.value] for axis in store.index.terms)
        if varies and self.kernel.use_counts[store.value] > 1 and not self.known(store.value, frame):
            self.builder.remember(self._key(store.value, frame), dst)

    def stage(self, number: int, frame: Frame, dst: Panel) -> None:
        """Puts a value in `dst` over all of a block."""
        outer, self.block, self.item = (self.block, self.item), frame.box, {}
        order = sorted((a for a in frame.box if a not in frame.lanes), key=lambda axis: dst.strides.get(axis, 0))
        if isinstance(self.kernel.values[self.skip_copies(number)].op, Halo | Load):
            self.builder.copy(dst, self.value(number, frame), frame.box, any_zero=self.kernel.kind is not Kind.POOL)
        else:
            free = fill(order, sizes_of(frame.box), STAGING_TILE)
            tile = frame.lanes | {axis: free.get(axis, 1) for axis in reversed(order)}
            slabs = self._slabs_at_once(number, frame, free)
            for box in self.builder.cover(frame.box, tile | slabs, units=frame.lanes):
                self.write(number, Frame(box, frame.lanes, (*slabs, *free)), dst)
        self.block, self.item = outer

    def _slabs_at_once(self, number: int, frame: Frame, free: Sizes) -> Sizes:
        """Short rows of several tiles of lanes share an instruction, unless it takes a column for each tile."""
        axis, count = next(iter(frame.lanes), None), STAGING_TILE // volume(free)
        if axis is None or count < 2 or len(free) == PATTERN_FREE_DIMS or frame.box[axis].size < 2 * frame.lanes[axis]:
            return {}
        spans = (set(self.kernel.axes_of[each]) for each in self.kernel.reach(number))
        if any(axis in span and not span >= free.keys() for span in spans):
            return {}
        return {axis: frame.lanes[axis] * min(count, frame.box[axis].size // frame.lanes[axis])}

    def operand(self, number: int, frame: Frame, *, stationary: bool) -> Panel:
        """A block of a matmul's operand. A stationary one has its free axes in one line."""
        op, _, dtype = self.kernel.values[number]
        tfloat = self.builder.budget.tfloat and dtype is DType.F32
        own = frame.narrow(self.kernel.axes_of[number])
        frame = frame.narrow((*self.kernel.axes_of[number], *frame.free)) if stationary else own

        def make() -> Panel:
            panel = self._fetch(number, own) if isinstance(op, Halo) or as_load(self.kernel, number) else None
            if panel is None or tfloat or (stationary and not _in_line(panel, frame)):
                panel = self.builder.panel("operand", dtype, frame, tfloat=tfloat)
                self.stage(number, frame, panel)
            return panel

        return self.builder.once(
            (stationary, number, frame.free, *frame.lanes.items(), *frame.box.values()), frame.box, make
        )


def _in_line(panel: Panel, frame: Frame) -> bool:
    """Whether a tile of the free axes, whole on all but the first, is one strided run."""
    strides = [panel.strides.get(axis, 0) for axis in frame.free]
    sizes = [frame.box[axis].size for axis in frame.free]
    levels = zip(strides, strides[1:], sizes[1:], strict=False)
    return 0 not in strides[:-1] and all(outer == inner * size for outer, inner, size in levels)
