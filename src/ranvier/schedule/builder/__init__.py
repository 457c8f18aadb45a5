"""Writes the loops and instructions of one kernel, and hoists what a loop does not change."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ranvier.base.affine import Affine, Var, ceil_div
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Axis, Kernel
from ranvier.machine.ir import (
    CORE,
    Access,
    Allocate,
    Buffer,
    Copy,
    Dma,
    Engine,
    Loop,
    Memory,
    Memset,
    Piece,
    Statement,
    whole,
)
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.schedule.routes import can_start
from ranvier.schedule.tiles import (
    Box,
    Frame,
    Lanes,
    Panel,
    Sizes,
    Span,
    aligned,
    dense_strides,
    sizes_of,
    tile_count,
)
from ranvier.target import PARTITIONS, PATTERN_FREE_DIMS

FEW_PARTS = 3

_GAPS_MAX = 4


class Stretch(NamedTuple):
    """`count` tiles of `size` elements, one after another."""

    start: int
    count: int  # type: ignore[assignment]
    size: int


def runs(extent: int, tile: int, *, head: int = 0, tail: int = 0, unit: int = 1) -> list[Stretch]:
    """Covers [0, extent) with whole tiles and then shorter ones, of which all but the last are multiples of `unit`.

    A tile that touches the first `head` or the last `tail` elements is a run by itself.
    """
    whole, rest = divmod(extent, tile)
    first = min(whole, ceil_div(head, tile))
    last = max(first, min(whole, (extent - tail) // tile))
    found = [Stretch(number * tile, 1, tile) for number in range(first)]
    found.append(Stretch(first * tile, last - first, tile))
    found += [Stretch(number * tile, 1, tile) for number in range(last, whole)]
    found += [Stretch(whole * tile, 1, rest - rest % unit), Stretch(extent - rest % unit, 1, rest % unit)]
    return [run for run in found if run.count and run.size]


@dataclass
class _Scope:
    statements: list[Statement] = field(default_factory=list)
    known: dict[Hashable, Panel] = field(default_factory=dict)
    starts_stage: bool = False


class Builder:
    def __init__(self, kernel: Kernel, operands: Operands, budget: Budget, labels: dict[Axis, str]) -> None:
        """`labels` name the loops over each axis."""
        self.kernel, self.operands, self.budget, self.target = kernel, operands, budget, budget.target
        self.pieces: list[Piece] = []
        self.filler = Engine.VECTOR
        """The engine that fills tiles with a number."""
        self._labels = labels
        self._scopes: list[_Scope] = []
        self._levels: dict[Var, int] = {CORE: 0}
        self._edges = _edges(kernel)

    @property
    def level(self) -> int:
        return len(self._scopes) - 1

    def emit(self, statement: Statement) -> None:
        self._scopes[-1].statements.append(statement)

    def next_stage(self) -> None:
        """Asks that the innermost loop run the rest of its body an iteration later, from the next fresh tile on."""
        self._scopes[-1].starts_stage = True

    def _counter(self, axis: Axis, count: int) -> Var:
        var = Var(self.operands.fresh_name(self._labels.get(axis, "i")), count)
        self._levels[var] = len(self._scopes)
        return var

    def _runs(self, axis: Axis, span: Span, tile: int, *, blocks: bool, unit: int = 1) -> list[Stretch]:
        """Blocks at the edge of a halo differ from the others, so each is built by itself."""
        if not blocks or axis not in self._edges or span.start.terms:
            return runs(span.size, tile, unit=unit)
        head, tail = self._edges[axis]
        after = axis.extent - span.start.constant - span.size
        return runs(span.size, tile, head=max(0, head - span.start.constant), tail=max(0, tail - after))

    def grid(self, box: Box, sizes: Sizes) -> Iterator[Box]:
        """Independent parts of `box`. Each combination of runs becomes a piece.

        A few parts make a single piece instead, and so share what is hoisted from them.
        """
        if tile_count(sizes_of(box), sizes_of(box) | sizes) <= FEW_PARTS:
            self._scopes = [_Scope()]
            yield from self.cover(box, sizes, blocks=True)
            self.pieces.append(Piece((), (), tuple(self._scopes[0].statements)))
            return
        for combination in itertools.product(*(self._runs(a, box[a], size, blocks=True) for a, size in sizes.items())):
            self._scopes = [_Scope()]
            part, counters = dict(box), []
            for axis, run in zip(sizes, combination, strict=True):
                start = box[axis].start + run.start
                if run.count > 1:
                    counters.append(self._counter(axis, run.count))
                    start += Affine.of(counters[-1], run.size)
                part[axis] = Span(start, run.size)
            if counters:
                self._scopes.append(_Scope())
            yield part
            body = tuple(self._scopes.pop().statements)
            self.pieces.append(Piece(tuple(self._scopes[0].statements) if counters else (), tuple(counters), body))

    def cover(
        self, box: Box, sizes: Sizes, *, blocks: bool = False, units: Sizes | None = None, unroll: int = 1
    ) -> Iterator[Box]:
        """Parts of `box` under nested loops, the first axis of `sizes` outermost. Short runs may be unrolled."""
        axis = next((axis for axis, size in sizes.items() if box[axis].size > size), None)
        if axis is None:
            yield box
            return
        for run in self._runs(axis, box[axis], sizes[axis], blocks=blocks, unit=units.get(axis, 1) if units else 1):
            first = box[axis].start + run.start
            if run.count <= unroll:
                for number in range(run.count):
                    part = box | {axis: Span(first + number * run.size, run.size)}
                    yield from self.cover(part, sizes, blocks=blocks, units=units, unroll=unroll)
                continue
            var = self._counter(axis, run.count)
            self._scopes.append(_Scope())
            part = box | {axis: Span(first + Affine.of(var, run.size), run.size)}
            yield from self.cover(part, sizes, blocks=blocks, units=units, unroll=unroll)
            body = self._scopes.pop().statements
            if body:
                self.emit(Loop(var, tuple(body)))

    @contextmanager
    def writing(self, statements: list[Statement]) -> Iterator[None]:
        """Inside the block, code goes to `statements`, outside every loop."""
        scopes, self._scopes = self._scopes, [_Scope(statements)]
        yield
        self._scopes = scopes

    def recall(self, key: Hashable) -> Panel | None:
        for scope in self._scopes:
            if key in scope.known:
                return scope.known[key]
        return None

    def remember(self, key: Hashable, panel: Panel) -> None:
        self._scopes[-1].known[key] = panel

    def once(self, key: Hashable, box: Box, make: Callable[[], Panel], floor: int = 0) -> Panel:
        """What `make` gives, made outside every loop that `box` does not depend on, but no further out than `floor`."""
        panel = self.recall(key)
        if panel is None:
            level = max([floor, *(self._levels[var] for span in box.values() for var in span.start.terms)])
            inner, self._scopes = self._scopes, self._scopes[: level + 1]
            panel = make()
            self.remember(key, panel)
            self._scopes = inner
        return panel

    def buffer(
        self, name: str, dtype: DType, size: int, memory: Memory = Memory.SBUF, *, tfloat: bool = False
    ) -> Buffer:
        """A tile has all the partitions, since the vendor may start a shorter one on any, and operands must agree."""
        buffer = Buffer(self.operands.fresh_name(name), memory, dtype, PARTITIONS, size, tfloat)
        self.emit(Allocate(buffer, self._scopes[-1].starts_stage))
        self._scopes[-1].starts_stage = False
        return buffer

    def panel(
        self, name: str, dtype: DType, frame: Frame, memory: Memory = Memory.SBUF, *, tfloat: bool = False
    ) -> Panel:
        """Fresh, gapless room for all of `frame.box`, with `frame.free` innermost."""
        strides, size = dense_strides(sizes_of(frame.box), frame.lanes, frame.free)
        buffer = self.buffer(name, dtype, size, memory, tfloat=tfloat)
        return Panel(buffer, dtype, frame.box, frame.lanes, strides)

    def frames(self, box: Box, lanes: Lanes, dst: Panel, most: int = PATTERN_FREE_DIMS) -> Iterator[Frame]:
        """Frames that together cover `box` in `dst`'s order, each as large as one access pattern can be."""
        order = sorted(
            (axis for axis in box if box[axis].size > lanes.get(axis, 1)), key=lambda a: -dst.strides.get(a, 0)
        )
        free = tuple(order[-most:])
        sizes = {axis: lanes.get(axis, 1) for axis in order[:-most]}
        sizes |= {axis: box[axis].size - box[axis].size % lanes[axis] for axis in free if axis in lanes}
        for part in self.cover(box, sizes):
            yield Frame(part, lanes, free)

    def copy(self, dst: Panel, src: Panel | float, box: Box, *, any_zero: bool = False) -> None:
        for frame in self.frames(box, dst.lanes, dst):
            if isinstance(src, Panel):
                by_engine = all(can_start(panel.first_partition, frame.partitions) for panel in (dst, src))
                out, source = aligned(frame, dst, src)
                if not by_engine and can_start(dst.first_partition, frame.partitions) and _is_scattered(source):
                    source, by_engine = self._lowered(source), True
                self.emit(Copy(Engine.VECTOR, out, source, any_zero) if by_engine else Dma(Engine.DMA, out, source))
            else:
                self.emit(Memset(self.filler, dst.access(frame), src))

    def on_first_partition(self, panel: Panel, frame: Frame) -> Panel:
        """The inputs of one instruction must start on the same partition."""
        if not panel.first_partition:
            return panel
        lowered = self.panel("lowered", panel.dtype, frame)
        self.copy(lowered, panel, frame.box)
        return lowered

    def _lowered(self, source: Access) -> Access:
        """A DMA moves single elements slowly, so it takes the gaps too, and leaves the picking to an engine."""
        run = source._replace(dims=((1, _reach(source)),))
        tile = whole(self.buffer("shifted", source.dtype, run.count), source.partitions)
        self.emit(Dma(Engine.DMA, tile, run))
        return tile._replace(dims=source.dims)

    def constant(self, value: float, dtype: DType, lanes: Lanes) -> Panel:
        def make() -> Panel:
            frame = Frame({axis: Span(Affine(), tile) for axis, tile in lanes.items()}, lanes, ())
            panel = self.panel("constant", dtype, frame)
            self.copy(panel, value, frame.box)
            return panel

        return self.once((repr(value), dtype, *lanes.items()), {}, make)

    def ones(self, dtype: DType, partitions: int, count: int) -> Access:
        """A stationary operand that sums over the partitions."""

        def make() -> Panel:
            ones = self.buffer("ones", dtype, count)
            self.emit(Memset(Engine.VECTOR, whole(ones, partitions), 1.0))
            return Panel(ones, dtype, {}, {}, {})

        return whole(self.once(("ones", dtype, partitions, count), {}, make).buffer, partitions)


def _reach(access: Access) -> int:
    return 1 + sum(stride * (count - 1) for stride, count in access.dims)


def _is_scattered(access: Access) -> bool:
    """Whether it skips or repeats elements, within a stretch that is not much longer than they are."""
    return access.dims[-1][0] != 1 and access.count > 1 and _reach(access) <= _GAPS_MAX * access.count


def _edges(kernel: Kernel) -> dict[Axis, tuple[int, int]]:
    """For each axis that slides a halo, how many of its first and last places reach into the padding."""
    edges = {}
    for halo in kernel.halos:
        for (inner, position), core_step in zip(halo.positions, halo.core_steps, strict=True):
            low, high = (position + Affine.of(CORE, core_step)).bounds()
            for axis, step in position.terms.items():
                if axis in kernel.axes:
                    edges[axis] = ceil_div(max(0, -low), step), ceil_div(max(0, high - inner.extent + 1), step)
    return edges
