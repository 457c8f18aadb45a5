"""Loads and stores of blocks, wherever their tensors lie."""

import math
from typing import NamedTuple

from ranvier.base.affine import Affine, coalesce
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Axes, Axis, Load, Store
from ranvier.machine.ir import CORE, Access, Dma, Engine, Iota, Memory, Pick, Statement, Swap, TurningDma, whole
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.homes import load_from_home, store_to_home
from ranvier.schedule.builder.nibbles import unpair
from ranvier.schedule.builder.transpose import room_for_turned, transpose
from ranvier.schedule.packing import Image, image_of, is_paired
from ranvier.schedule.routes import DMA_DIMS, free_sizes, hull, is_fetched_ahead, route, shifts, turned_pitch
from ranvier.schedule.seats import seat_of
from ranvier.schedule.tiles import (
    Box,
    Frame,
    Lanes,
    Panel,
    Sizes,
    box_of,
    by_stride,
    coalesce_together,
    narrow,
    sizes_of,
    start_of,
    strides_in,
)

SHARED_BYTES_MIN = 384 << 10
"""For a smaller weight, meeting the other core takes longer than loading its half too."""


class RowNumbers(NamedTuple):
    column: Access
    """For each partition, how many times `pitch` its part lies further on."""
    pitch: int


def load(builder: Builder, op: Load, dtype: DType, frame: Frame) -> Panel:
    """All of `frame.box`, converted to `dtype` on the way. Its free axes are innermost if there is a choice."""
    operand = builder.kernel.operands[op.operand]
    if operand.packable:
        return _load_weight(builder, op, dtype, frame)
    if seat := seat_of(builder.kernel, op):
        return load_from_home(builder, seat, builder.operands.own[op.operand], dtype, frame)
    way = route(op.index, sizes_of(frame.box), frame.lanes, operand.dtype, builder.budget)
    if way.turns_on_the_way and dtype is operand.dtype:
        return _load_turned(builder, op, frame)
    if way.part:
        result = room_for_turned(builder, dtype, way.lanes, frame)
        for box in builder.cover(frame.box, way.part):
            transpose(builder, _load_hull(builder, op, dtype, box, way.lanes), frame._replace(box=box), into=result)
        return result
    panel = _load_hull(builder, op, dtype, frame.box, way.lanes)
    return transpose(builder, panel, frame) if way.turns else panel


def _load_weight(builder: Builder, op: Load, dtype: DType, frame: Frame) -> Panel:
    if not all(frame.box[axis].start.is_multiple_of(tile) for axis, tile in frame.lanes.items()):
        return _load_between_tiles(builder, op, dtype, frame)
    image = image_of(builder.kernel, op, frame.lanes, frame.free)
    if not is_paired(builder.kernel.operands[op.operand], image, sizes_of(frame.box), frame.lanes):
        return _load_image(builder, op, dtype, frame, image)
    pairs = image.in_pairs()
    box = {axis: span for axis, span in frame.box.items() if axis != image.order[-1]} | box_of(pairs.order[-1:])
    return unpair(builder, _load_image(builder, op, dtype, frame._replace(box=box), pairs), image.order, frame.box)


def _load_between_tiles(builder: Builder, op: Load, dtype: DType, frame: Frame) -> Panel:
    """A block that was given lanes of its own may start on no tile of theirs. It comes from an image with no tiles."""
    image = image_of(builder.kernel, op, {}, frame.free)
    buffer = builder.operands.packed(op.operand, image.packing, image.size)
    near = builder.panel("weights", dtype, frame._replace(free=image.order))
    tiled = {axis: stride * frame.lanes.get(axis, 1) for axis, stride in image.strides.items()}
    start = start_of(Affine(0, image.strides), frame.box) + Affine.of(CORE, image.core_step)
    transfer(
        builder, near, Panel(buffer, buffer.dtype, frame.box, frame.lanes, tiled, start), image.strides, storing=False
    )
    return near


def _load_image(builder: Builder, op: Load, dtype: DType, frame: Frame, image: Image) -> Panel:
    operands, lanes = builder.operands, frame.lanes
    buffer = operands.packed(op.operand, image.packing, image.size)
    axes = dict.fromkeys((*(axis for axis in op.index.terms if axis in frame.box), *image.order))
    everything = narrow(box_of(axes), axes, lanes)
    far = Panel(buffer, buffer.dtype, everything, lanes, image.strides, Affine.of(CORE, image.core_step))
    if not is_fetched_ahead(image, buffer.dtype, builder.budget):
        strides, size = strides_in(image.order, sizes_of(frame.box), lanes)
        near = Panel(builder.buffer("weights", dtype, size), dtype, frame.box, lanes, strides)
        transfer(builder, near, far, image.partition_strides, storing=False)
        return near
    key = op, dtype, image.packing, *lanes.items()
    if key not in operands.fetched:
        strides, size = strides_in(image.order, sizes_of(everything), lanes)
        operands.fetched[key] = Panel(operands.tile_for(op.operand, dtype, size), dtype, everything, lanes, strides)
        loads: list[Statement] = []
        with builder.writing(loads):
            transfer(builder, operands.fetched[key], far, image.partition_strides, storing=False)
        _fetch_ahead(builder, loads)
    return operands.fetched[key].over(frame.box)


def _fetch_ahead(builder: Builder, loads: list[Statement]) -> None:
    """Where both cores need all of a large weight, each loads half of it and sends that to the other."""
    load, *others = loads
    if builder.budget.cores > 1 and not others and isinstance(load, Dma) and _is_worth_sharing(load):
        near, far, half = load.dst, load.src, load.dst.count // 2
        mine = near._replace(offset=Affine.of(CORE, half), dims=((1, half),))
        source = far._replace(offset=far.offset + mine.offset, dims=(*far.dims[:-1], (1, half)))
        loads = [Dma(Engine.DMA, mine, source)]
        builder.operands.share.append(Swap(Engine.DMA, mine._replace(offset=Affine.of(CORE, -half) + half), mine))
    builder.operands.fetch += loads


def _is_worth_sharing(load: Dma) -> bool:
    near, far = load.dst, load.src
    in_one_run = near.dims == far.dims[-1:] == ((1, near.buffer.size),) and near.count % 2 == 0
    large = near.partitions * near.count * near.dtype.bytes >= SHARED_BYTES_MIN
    return in_one_run and large and CORE not in far.offset.terms and all(stride for stride, _ in far.dims)


def in_hbm(builder: Builder, reference: Load | Store, strides: Sizes, start: Affine, near: Panel) -> Panel:
    """A block of a tensor in HBM, tiled as `near` is."""
    buffer = builder.operands.own[reference.operand]
    tiled = {axis: stride * near.lanes.get(axis, 1) for axis, stride in strides.items()}
    return Panel(buffer, buffer.dtype, near.box, near.lanes, tiled, start + Affine.of(CORE, reference.core_step))


def _load_hull(builder: Builder, op: Load, dtype: DType, box: Box, lanes: Lanes) -> Panel:
    index = op.index
    free = free_sizes(index, sizes_of(box), lanes)
    # The other core may be writing the gaps of an operand that is updated in place.
    with_gaps = op.operand not in builder.kernel.written
    dims, strides = hull(index, free, builder.kernel.operands[op.operand].dtype.bytes, with_gaps=with_gaps)
    backwards = [axis for axis in free if index.terms[axis] < 0]
    first = start_of(index, box) + sum(index.terms[axis] * (free[axis] - 1) for axis in backwards)
    walk = {Axis(f"run{number}", count): stride for number, (stride, count) in enumerate(dims) if count > 1}
    raw = builder.panel("tile", dtype, Frame({axis: box[axis] for axis in lanes} | box_of(walk), lanes, tuple(walk)))
    walk |= {axis: index.terms[axis] for axis in lanes if axis in index.terms}
    transfer(builder, raw, in_hbm(builder, op, walk, first, raw), walk, storing=False)
    tiles = {axis: stride for axis, stride in raw.strides.items() if axis in lanes}
    signed = {axis: -stride if axis in backwards else stride for axis, stride in strides.items()}
    last = sum(strides[axis] * (free[axis] - 1) for axis in backwards)
    panel = Panel(raw.buffer, dtype, box, lanes, tiles | signed, Affine(last))
    return _forwards(builder, panel, math.prod(count for _, count in dims)) if backwards else panel


def _load_turned(builder: Builder, op: Load, frame: Frame) -> Panel:
    """The rows that are nearest in HBM end up innermost, as in the hull of the other axes."""
    index, box, buffer = op.index, frame.box, builder.operands.own[op.operand]
    ((axis, tile),) = frame.lanes.items()
    dims, strides = hull(index, free_sizes(index, sizes_of(box), frame.lanes), buffer.dtype.bytes, with_gaps=False)
    *layered, (row_step, length), _ = dims
    pitch = turned_pitch(length)
    strides = {each: stride if stride < length else stride // length * pitch for each, stride in strides.items()}
    walk = {Axis(f"run{number}", count): stride for number, (stride, count) in enumerate([*layered, (row_step, pitch)])}
    raw = builder.panel("tile", buffer.dtype, Frame({axis: box[axis]} | box_of(walk), frame.lanes, tuple(walk)))
    far = in_hbm(builder, op, walk | {axis: 1}, start_of(index, box), raw)
    *outer, _ = walk
    tiles = box[axis].size // tile
    layers = outer[-1].extent if outer else 1
    far_step, near_step = (panel.strides.get(outer[-1], 1) if outer else 1 for panel in (far, raw))
    for part in builder.cover(raw.box, dict.fromkeys(outer[:-1], 1)):
        source = (row_step, length), (far_step, layers), (tile, tiles), (1, tile)
        near = (near_step, layers), (raw.strides.get(axis, 1), tiles), (1, length)
        dst = raw.access(Frame(part, frame.lanes, ()), near)
        builder.emit(
            TurningDma(Engine.DMA, dst, Access(buffer, buffer.dtype, far.start(part), source), None, Engine.SYNC)
        )
    tiled = {each: stride for each, stride in raw.strides.items() if each == axis}
    return Panel(raw.buffer, buffer.dtype, box, frame.lanes, tiled | strides)


def _forwards(builder: Builder, panel: Panel, tile_size: int) -> Panel:
    """A copy of `panel` with no negative stride, since the vendor does not document those."""
    result = builder.panel("reversed", panel.dtype, Frame(panel.box, panel.lanes, ()))
    for box in builder.cover(panel.box, panel.lanes):
        origin = panel.start(panel.box | {axis: box[axis] for axis in panel.lanes}) - panel.offset
        for frame in builder.frames(box, panel.lanes, result):
            dst = result.access(frame)
            picks = whole(builder.buffer("picks", DType.U32, dst.count), frame.partitions)
            steps = tuple(coalesce(panel.dims(frame))) or ((1, 1),)
            builder.emit(Iota(Engine.GPSIMD, picks, panel.start(frame.box) - origin, steps, 0))
            src = Access(panel.buffer, panel.dtype, origin, ((1, tile_size),), frame.partitions)
            builder.emit(Pick(Engine.GPSIMD, dst, src, picks))
    return result


def store_order(store: Store) -> Axes:
    return tuple(reversed(by_stride(store.index.terms, store.index)))


def open_store(builder: Builder, store: Store, block: Box, lanes: Lanes) -> Panel:
    """Room for a block of output: its home if that will do, or else a tile in the order in which it will leave."""
    box, seat = narrow(block, store.index.terms, lanes), seat_of(builder.kernel, store)
    if seat and seat.is_direct(lanes):
        return seat.panel(builder.operands.own[store.operand], box)
    order = store_order(store)
    if seat and not shifts(seat, lanes):  # A transposition reads along the home's lanes.
        order = (*(axis for axis in order if axis not in seat.lanes), *seat.lanes)
    return builder.panel("result", builder.kernel.operands[store.operand].dtype, Frame(box, lanes, order))


def close_store(builder: Builder, store: Store, panel: Panel) -> None:
    buffer, box = builder.operands.own[store.operand], panel.box
    if buffer.memory is Memory.SBUF:
        seat = seat_of(builder.kernel, store)
        assert seat is not None
        if panel.buffer is not buffer:
            store_to_home(builder, seat, buffer, panel)
        return
    way = route(store.index, sizes_of(box), panel.lanes, panel.dtype, builder.budget, storing=True)
    if way.turns:
        panel = transpose(builder, panel, Frame(box, way.lanes, store_order(store)))
    far = in_hbm(builder, store, store.index.terms, start_of(store.index, box), panel)
    transfer(builder, panel, far, store.index.terms, storing=True)


def transfer(builder: Builder, near: Panel, far: Panel, spacing: Sizes | RowNumbers, *, storing: bool) -> None:
    """Moves a gapless panel in as few DMAs as the limit on dimensions and a ragged last tile allow.

    `spacing` says where in `far` each partition's part lies: by a stride for each lane axis, or by a number.
    """
    box, lanes = near.box, near.lanes
    free = sorted(near.strides, key=lambda axis: -near.strides[axis])

    def far_walk(frame: Frame) -> list[tuple[int, int]]:
        return coalesce_together([near.dims(frame), far.dims(frame)])[1]

    looped = {}
    lane_dims = 1 if isinstance(spacing, RowNumbers) else max(1, len(lanes))
    while len(far_walk(Frame(box, lanes, tuple(free)))) + lane_dims > DMA_DIMS:
        axis = free.pop(0)
        looped[axis] = lanes.get(axis, 1)
    whole_tiles = {axis: box[axis].size - box[axis].size % lanes[axis] for axis in free if axis in lanes}
    for part in builder.cover(box, looped | whole_tiles, units=lanes):
        frame = Frame(part, lanes, tuple(free))
        inside = near.access(frame)
        outside = Access(far.buffer, far.dtype, far.start(part), tuple(far_walk(frame)) or ((1, 1),))
        if isinstance(spacing, RowNumbers):
            across = [(spacing.pitch, frame.partitions)]
            outside = outside._replace(shift=spacing.column._replace(partitions=frame.partitions), pitch=spacing.pitch)
        else:
            across = coalesce((spacing.get(axis, 0), min(tile, part[axis].size)) for axis, tile in lanes.items())
        outside = outside._replace(dims=(*(across or [(1, 1)]), *outside.dims))
        builder.emit(Dma(Engine.DMA, outside, inside) if storing else Dma(Engine.DMA, inside, outside))
