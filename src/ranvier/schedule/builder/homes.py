"""Loads and stores of tensors that are at home in SBUF. Most move nothing."""

from collections.abc import Iterator

from ranvier.base.affine import Affine, ceil_div, coalesce
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Axis, Store
from ranvier.machine.ir import CORE, Access, Buffer, Engine, Statement, Swap
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.transpose import transpose
from ranvier.schedule.routes import shifts
from ranvier.schedule.seats import Seat, seat_of, sent_part
from ranvier.schedule.tiles import Box, Frame, Panel, Span, aligned, box_of, volume
from ranvier.target import PARTITIONS


def load_from_home(builder: Builder, seat: Seat, home: Buffer, dtype: DType, frame: Frame) -> Panel:
    box = frame.box
    if seat.is_direct(frame.lanes):
        panel = seat.panel(home, box)
    else:
        wider = box | box_of(axis for axis in seat.lanes if not _on_whole_tiles(seat, axis, box[axis]))
        panel = seat.panel(home, wider)
        if shifts(seat, frame.lanes):
            panel = _lowered(builder, panel, frame._replace(box=wider), dtype)
        else:
            if seat.first_partition:
                panel = _lowered(builder, panel, Frame(wider, seat.lanes, tuple(frame.lanes)), home.dtype)
            panel = transpose(builder, panel, frame._replace(box=wider))
        panel = panel.over(box)
    if dtype is panel.dtype:
        return panel
    narrowed = builder.panel("narrowed", dtype, frame)
    builder.copy(narrowed, panel, box)
    return narrowed


def _on_whole_tiles(seat: Seat, axis: Axis, span: Span) -> bool:
    tile = seat.lanes[axis]
    return span.start.is_multiple_of(tile) and (span.size % tile == 0 or span.start == Affine(axis.extent - span.size))


def _lowered(builder: Builder, home: Panel, frame: Frame, dtype: DType) -> Panel:
    """A copy that starts on the first partition."""
    result = builder.panel("lowered", dtype, frame)
    for there, here, box in _layers(home, result):
        builder.copy(here, there, box)
    return result


def store_to_home(builder: Builder, seat: Seat, home: Buffer, panel: Panel) -> None:
    dst = seat.panel(home, panel.box)
    if not shifts(seat, panel.lanes):
        inner = sorted((axis for axis in dst.strides if axis not in seat.lanes), key=lambda axis: -dst.strides[axis])
        frame = Frame(panel.box, seat.lanes, tuple(inner))  # A DMA may have to shift it, and wants long runs.
        panel = transpose(builder, panel, frame, into=None if seat.first_partition else dst)
    if panel is not dst:
        for there, here, box in _layers(dst, panel):
            builder.copy(there, here, box)


def _layers(home: Panel, tile: Panel) -> Iterator[tuple[Panel, Panel, Box]]:
    """Pairs each run of partitions in `home` with its part of `tile`, whose lanes may lack the outermost axis."""
    if len(home.lanes) == len(tile.lanes):
        yield home, tile, tile.box
        return
    outer, together = next(iter(home.lanes.items()))
    size, step = tile.box[outer].size, tile.strides.get(outer, 0)
    for layer in range(min(together, size)):
        slabs = Axis("slabs", ceil_div(size - layer, together))
        box = {axis: span for axis, span in tile.box.items() if axis != outer} | box_of([slabs])
        there, here = (
            {axis: stride for axis, stride in each.strides.items() if axis != outer} for each in (home, tile)
        )
        first = home.first_partition + layer * volume(tile.lanes)
        yield (
            Panel(
                home.buffer,
                home.dtype,
                box,
                tile.lanes,
                there | {slabs: home.strides.get(outer, 0)},
                home.offset,
                first,
            ),
            Panel(
                tile.buffer, tile.dtype, box, tile.lanes, here | {slabs: together * step}, tile.offset + layer * step
            ),
            box,
        )


def swap_halves(builder: Builder, store: Store) -> list[Statement]:
    """Where both cores hold all of a tensor and each has written half, they send each other what they wrote."""
    if not builder.kernel.operands[store.operand].home:
        return []
    part = sent_part(builder.kernel, store)
    assert part is not None, "such a kernel has no plan"
    store = part
    seat, statements = seat_of(builder.kernel, store), list[Statement]()
    if seat and store.border:
        home, step, width = builder.operands.own[store.operand], store.core_step, store.border
        operand = builder.kernel.operands[store.operand]
        dims = tuple(coalesce([(2 * step, home.size // (2 * step)), (1, width)])) or ((1, 1),)
        sent = Access(
            home,
            home.dtype,
            Affine.of(CORE, width) + (step - width),
            dims,
            min(PARTITIONS, operand.size // operand.home),
        )
        statements.append(Swap(Engine.DMA, sent._replace(offset=Affine.of(CORE, -width) + step), sent))
    elif seat and store.core_step:
        mine = seat.panel(builder.operands.own[store.operand], box_of(store.index.terms))
        theirs = mine._replace(offset=mine.offset.substitute({CORE: Affine.of(CORE, -1) + 1}))
        with builder.writing(statements):
            for frame in builder.frames(mine.box, mine.lanes, mine):
                builder.emit(Swap(Engine.DMA, *aligned(frame, theirs, mine)))
    return statements
