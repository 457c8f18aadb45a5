"""Loads and stores of blocks."""

import math

from ranvier.base.affine import Affine, coalesce
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Axes, Axis, Load, Store
from ranvier.machine.cost import dma_ns
from ranvier.machine.ir import Access, Dma, Engine, Iota, Pick, whole
from ranvier.schedule.builder import Builder
from ranvier.schedule.routes import DMA_DIMS, free_sizes, hull, route
from ranvier.schedule.tiles import (
    Box,
    Frame,
    Lanes,
    Panel,
    box_of,
    by_stride,
    coalesce_together,
    even,
    narrow,
    sizes_of,
    start_of,
    volume,
)
from ranvier.schedule.transpose import transpose

LOAD_NS = 1500
LOAD_PARTS_MAX = 8


def load(builder: Builder, op: Load, dtype: DType, frame: Frame, *, for_matmul: bool = False) -> Panel:
    """All of `frame.box`, converted to `dtype` on the way. Its free axes are innermost if there is a choice."""
    operand = builder.kernel.operands[op.operand]
    if operand.packable:
        panel = builder.panel("weights", dtype, frame)
        _transfer(builder, op.operand, op.index, panel, frame.box, storing=False, most_dims=math.inf)
        return panel
    sizes = sizes_of(frame.box)
    lanes = route(op.index, sizes, frame.lanes, operand.dtype, builder.target, for_matmul=for_matmul).lanes
    panel = _load_hull(builder, op, dtype, frame.box, lanes)
    if lanes is frame.lanes:
        return panel
    return transpose(builder, panel, frame, for_matmul=for_matmul)


def _load_hull(builder: Builder, op: Load, dtype: DType, box: Box, lanes: Lanes) -> Panel:
    index = op.index
    free = free_sizes(index, sizes_of(box), lanes)
    dims, strides = hull(index, free, builder.kernel.operands[op.operand].dtype.bytes, builder.target)
    backwards = [axis for axis in free if index.terms[axis] < 0]
    first = start_of(index, box | box_of(lanes)) + sum(index.terms[axis] * (free[axis] - 1) for axis in backwards)
    walk = {Axis(f"run{number}", count): stride for number, (stride, count) in enumerate(dims) if count > 1}
    runs = {axis: box[axis] for axis in lanes} | box_of(walk)
    raw = builder.panel("tile", dtype, Frame(runs, lanes, tuple(walk)))
    walk |= {axis: index.terms[axis] for axis in lanes if axis in index.terms}
    _transfer(builder, op.operand, Affine(0, walk), raw, runs, storing=False, base=first)
    tiles = {axis: stride for axis, stride in raw.strides.items() if axis in lanes}
    signed = {axis: -stride if axis in backwards else stride for axis, stride in strides.items()}
    last = sum(strides[axis] * (free[axis] - 1) for axis in backwards)
    panel = Panel(raw.buffer, dtype, box, lanes, tiles | signed, Affine(last))
    return _forwards(builder, panel, math.prod(count for _, count in dims)) if backwards else panel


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
    """Room for a block of output, in the order in which it will leave."""
    frame = Frame(narrow(block, store.index.terms, lanes), lanes, store_order(store))
    return builder.panel("result", builder.kernel.operands[store.operand].dtype, frame)


def close_store(builder: Builder, store: Store, panel: Panel) -> None:
    box = panel.box
    lanes = route(store.index, sizes_of(box), panel.lanes, panel.dtype, builder.target, storing=True).lanes
    if lanes is not panel.lanes:
        panel = transpose(builder, panel, Frame(box, lanes, store_order(store)))
    _transfer(builder, store.operand, store.index, panel, box, storing=True)


def _transfer(
    builder: Builder,
    operand: int,
    index: Affine,
    panel: Panel,
    box: Box,
    *,
    storing: bool,
    base: Affine | None = None,
    most_dims: float = DMA_DIMS,
) -> None:
    """Moves a gapless panel in as few DMAs as the limit on dimensions and a ragged last tile allow."""
    buffer, lanes = builder.operands[operand], panel.lanes
    free = sorted(panel.strides, key=lambda axis: -panel.strides[axis])

    def walks(frame: Frame) -> list[list[tuple[int, int]]]:
        near = panel.dims(frame)
        far = [(index.terms.get(a, 0) * lanes.get(a, 1), count) for a, (_, count) in zip(frame.free, near, strict=True)]
        return coalesce_together([near, far])

    looped = {}
    while len(walks(Frame(box, lanes, tuple(free)))[0]) + max(1, len(lanes)) > most_dims:
        axis = free.pop(0)
        looped[axis] = lanes.get(axis, 1)
    whole_tiles = {axis: box[axis].size - box[axis].size % lanes[axis] for axis in free if axis in lanes}
    if free and free[0] in lanes and not storing:
        # Work on the first part of a long load can start while the rest arrives.
        walk = coalesce(walks(Frame(box, lanes, tuple(free)))[1]) or [(1, 1)]
        elements = math.prod(count for _, count in walk)
        run = elements if builder.kernel.operands[operand].packable else walk[-1][1] if walk[-1][0] == 1 else 1
        busy = dma_ns(volume(lanes), elements // run, run * buffer.dtype.bytes, builder.target)
        unit = lanes[free[0]]
        steps = box[free[0]].size // unit
        parts = int(min(busy / LOAD_NS, LOAD_PARTS_MAX))
        whole_tiles[free[0]] = unit * even(steps, max(1, steps // max(1, parts)))
    for part in builder.cover(box, looped | whole_tiles, units=lanes):
        frame = Frame(part, lanes, tuple(free))
        across = coalesce((index.terms.get(axis, 0), min(tile, part[axis].size)) for axis, tile in lanes.items())
        dims = (*(across or [(1, 1)]), *(walks(frame)[1] or [(1, 1)]))
        offset = start_of(index, part)
        far = Access(buffer, buffer.dtype, offset + base if base else offset, dims)
        near = panel.access(frame)
        builder.emit(Dma(Engine.DMA, far, near) if storing else Dma(Engine.DMA, near, far))
