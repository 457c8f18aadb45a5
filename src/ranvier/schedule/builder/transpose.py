"""Moves a panel's values from one set of lanes to another."""

import math
from collections.abc import Callable
from functools import partial

from ranvier.base.affine import ZERO, coalesce
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Axis
from ranvier.machine.ir import Access, Engine, Memory, Transpose, TurningDma
from ranvier.schedule.builder import Builder
from ranvier.schedule.routes import Turn, turn_for
from ranvier.schedule.tiles import Box, Frame, Lanes, Panel, Span, box_of, dense_strides, sizes_of, volume
from ranvier.target import PARTITIONS, PATTERN_STRIDE_MAX, PSUM_BANK_BYTES, VECTOR_TRANSPOSE_MAX, Target, cycles

_WORD = Axis("word", 2)

Leave = Callable[[Panel, Box], None]


def transpose(
    builder: Builder,
    source: Panel,
    frame: Frame,
    *,
    into: Panel | None = None,
    finite: bool = False,
    unroll: int = 1,
    leave: Leave | None = None,
) -> Panel:
    """The values of `source` over `frame.box`, across `frame.lanes`, which share no axis with its own.

    Some chips transpose by a product with the identity, which spreads Inf and NaN. `finite` promises there are none.
    `leave` stands in for the copy of each part to the result.
    """
    old, new, dtype = source.lanes, frame.lanes, source.dtype
    result = into or room_for_turned(builder, dtype, old, frame)
    turn = Turn.TENSOR if finite and dtype.bytes > 1 else turn_for(dtype, old, new, builder.target)
    widest = max((*source.strides.values(), *result.strides.values()), default=0)
    if turn is Turn.WORDS and dtype.bytes == 4 and 2 * widest > PATTERN_STRIDE_MAX:
        turn = Turn.SQUARES
    if turn is Turn.WORDS:
        words = _as_words(result)
        _by_tiles(builder, words, _as_words(source), frame.box | box_of({_WORD} & words.box.keys()), turn, unroll)
    else:
        _by_tiles(builder, result, source, frame.box, turn, unroll, leave)
    return result


def room_for_turned(builder: Builder, dtype: DType, old: Lanes, frame: Frame) -> Panel:
    free = (*(axis for axis in old if axis not in frame.free), *frame.free)
    return builder.panel("turned", dtype, frame._replace(free=free))


def can_turn_by_dma(old: Lanes, new: Lanes, dtype: DType, target: Target) -> bool:
    """Whole tiles only, as the vendor's attention has them."""
    squares = volume(old) == volume(new) == PARTITIONS
    return squares and target.dma_transpose and dtype.bytes == 2


def transpose_by_dma(builder: Builder, source: Panel, frame: Frame) -> Panel:
    """As `transpose`, for a panel that is contiguous along the new lanes. Each row of tiles takes one transfer."""
    (rows, height), (columns, length) = (next(iter(lanes.items())) for lanes in (source.lanes, frame.lanes))
    result = builder.panel("turned", source.dtype, frame._replace(free=tuple(source.lanes)))
    whole = frame.box[columns].size - frame.box[columns].size % length
    sizes = dict.fromkeys(frame.box, 1) | source.lanes | frame.lanes | {columns: whole or length}
    for box in builder.cover(frame.box, sizes):
        pitch = result.strides.get(columns, 0)
        if box[rows].size < height or box[columns].size < length or pitch % cycles.DMA_TRANSPOSE_COLUMNS:
            _by_tiles(builder, result, source, box, Turn.TENSOR, unroll=1)
            continue
        tiles = box[columns].size // length
        src = source.access(Frame(box, source.lanes, ()), [(1, 1), (PARTITIONS, tiles), (1, PARTITIONS)])
        dst = result.access(Frame(box, frame.lanes, ()), [(1, 1), (pitch or 1, tiles), (1, PARTITIONS)])
        builder.emit(TurningDma(Engine.DMA, dst, src, issuer=Engine.SYNC))
    return result


def _as_words(panel: Panel) -> Panel:
    """The same bits as small unsigned integers, which float32 holds exactly."""
    if panel.dtype.bytes < 4:
        return panel._replace(dtype=DType.U8 if panel.dtype.bytes == 1 else DType.U16)
    strides = {axis: 2 * stride for axis, stride in panel.strides.items()} | {_WORD: 1}
    return panel._replace(dtype=DType.U16, box=panel.box | box_of([_WORD]), strides=strides, offset=panel.offset * 2)


def _by_tiles(
    builder: Builder, result: Panel, source: Panel, box: Box, turn: Turn, unroll: int, leave: Leave | None = None
) -> None:
    old, new = source.lanes, result.lanes
    keeps_type = turn is Turn.SQUARES or (turn is Turn.TENSOR and builder.target.exact_tensor_transpose)
    landing_type = source.dtype if keeps_type else DType.F32
    memory = Memory.SBUF if turn is Turn.SQUARES else Memory.PSUM

    # Several tiles land side by side, since leaving PSUM has a cost for each instruction.
    tile = {axis: (old | new).get(axis, 1) for axis in sorted(box, key=lambda axis: -result.strides.get(axis, 0))}
    pitch = _in_whole_words(volume(old), landing_type)
    room = PSUM_BANK_BYTES // (landing_type.bytes * pitch)
    if turn is Turn.WORDS:
        room = min(room, PSUM_BANK_BYTES // (landing_type.bytes * volume(new)))
    group = dict(tile)
    several = [axis for axis in reversed(tile) if box[axis].size >= 2 * tile[axis]]
    for axis in [axis for axis in several if pitch == volume(old) or axis not in old][:2]:
        count = min(room, box[axis].size // tile[axis])
        group[axis] *= count
        room //= count
    for part in builder.cover(box, group, units=tile, unroll=unroll):
        departing = source
        first = {axis: Span(span.start, min(span.size, tile[axis])) for axis, span in part.items()}
        is_scattered = not _is_one_line(source, Frame(first, old, tuple(new)))
        # A copy of several tiles is in one line for each of them, unless they lie along the inner of the new lanes.
        if turn is Turn.WORDS or (is_scattered and all(part[axis].size <= tile[axis] for axis in list(new)[1:])):
            dtype = DType.F32 if turn is Turn.WORDS else source.dtype
            departing = builder.panel("lines", dtype, Frame(part, old, tuple(new)))
            builder.copy(departing, source, part)
        landing = _landing(builder, landing_type, Frame(part, new, tuple(old)), memory)
        for one in builder.cover(part, tile):
            src = _in_one_line(builder, departing, Frame(one, old, tuple(new)))
            dst = landing.access(Frame(one, new, tuple(old)))
            if turn is Turn.SQUARES:
                _by_squares(builder, dst, src)
            else:
                builder.emit(Transpose(Engine.TENSOR, dst, src))
        (leave or partial(builder.copy, result))(landing, part)


def _in_whole_words(count: int, dtype: DType) -> int:
    return count + -count % (4 // dtype.bytes)


def _landing(builder: Builder, dtype: DType, frame: Frame, memory: Memory) -> Panel:
    """Room for several transposed tiles, of which each starts on a word."""
    length = math.prod(frame.box[axis].size for axis in frame.free)
    pitch, (strides, size) = _in_whole_words(length, dtype), dense_strides(sizes_of(frame.box), frame.lanes, frame.free)
    strides = {axis: stride if axis in frame.free else stride // length * pitch for axis, stride in strides.items()}
    buffer = builder.buffer("landing", dtype, size // length * pitch, memory)
    return Panel(buffer, dtype, frame.box, frame.lanes, strides)


def _is_one_line(source: Panel, frame: Frame) -> bool:
    """The Tensor engine's stationary operand has a single free dimension."""
    dims = coalesce(source.dims(frame))
    return len(dims) <= 1 and all(stride for stride, _ in dims)


def _in_one_line(builder: Builder, source: Panel, frame: Frame) -> Access:
    if not _is_one_line(source, frame):
        line = builder.panel("line", source.dtype, frame)
        builder.copy(line, source, frame.box)
        source = line
    return source.access(frame)


def _by_squares(builder: Builder, dst: Access, src: Access) -> None:
    rows, columns = Axis("rows", src.partitions), Axis("columns", dst.partitions)

    def square(access: Access, across: Span, along: Span) -> Access:
        ((stride, _),) = access.dims
        return access._replace(
            offset=access.offset + along.start * stride,
            dims=((stride, along.size),),
            partitions=across.size,
            first_partition=across.start,
        )

    box = {axis: Span(ZERO, axis.extent) for axis in (rows, columns)}
    for part in builder.cover(box, dict.fromkeys(box, VECTOR_TRANSPOSE_MAX)):
        row, column = part[rows], part[columns]
        builder.emit(Transpose(Engine.VECTOR, square(dst, column, row), square(src, row, column)))
