"""How a block travels between its tensor and the lanes that work on it, and what that costs.

The planner and the builder both ask here.
"""

from __future__ import annotations

import math
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from ranvier.base.affine import Affine, Dim, ceil_div, coalesce
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Axes
from ranvier.schedule.cost import IMPOSSIBLE, Cost, pass_ns, product_ns, transfers_ns
from ranvier.schedule.packing import Image
from ranvier.schedule.plan import Budget
from ranvier.schedule.seats import Seat
from ranvier.schedule.tiles import (
    Lanes,
    Pairs,
    Sizes,
    by_stride,
    even,
    extents,
    fill,
    pick_lanes,
    same_lanes,
    tile_count,
    volume,
)
from ranvier.target import (
    PARTITIONS,
    PATTERN_STRIDE_MAX,
    PSUM_BANK_BYTES,
    QUADRANT,
    VECTOR_TRANSPOSE_MAX,
    Target,
    cycles,
)

DMA_DIMS = 4
"""No limit is documented for a DMA, and the vendor's own kernels use no more than this."""
SMALL_GAP_BYTES = 32
SHORT_RUN_BYTES = 512
ROW_INSTRUCTIONS = 5
"""To move rows by number, and to work out their addresses."""
APART_MAX = 8
"""So many transfers of rows may each have a tile of their own, so that none waits for another."""
REPEATING = 3
"""The weight given to loading one vector into every partition, for which the stream of weights must wait."""
ARRIVING_BYTES = 8 << 10
TURNED_LANES_MIN = 64
TURNING_OVERLAP = 0.5
"""The share of a transposition's time that delays its kernel, whose other engines run meanwhile."""


class Hull(NamedTuple):
    """The runs of HBM that hold a strided or overlapping view, and that view over a gapless copy of them."""

    dims: list[Dim]
    strides: Sizes


def hull(index: Affine, sizes: Sizes, item_bytes: int, *, with_gaps: bool = True) -> Hull:
    """Small gaps are read too: a short run costs DMA as much as a long one, and a stride on chip is free."""
    dims: list[Dim] = [(1, 1)]
    strides, below = {}, 1
    for axis in by_stride(sizes, index):
        stride, (unit, count) = abs(index.terms[axis]), dims[-1]
        short = with_gaps and unit == 1 and stride * item_bytes < SHORT_RUN_BYTES
        small_gap = short and (stride <= 3 * count or stride * item_bytes <= SMALL_GAP_BYTES)
        if stride % unit == 0 and (stride <= unit * count or small_gap):
            strides[axis] = below * stride // unit
            dims[-1] = unit, count + (sizes[axis] - 1) * stride // unit
        else:
            below *= count
            strides[axis] = below
            dims.append((stride, sizes[axis]))
    return Hull(dims[::-1], strides)


def free_sizes(index: Affine, sizes: Sizes, lanes: Lanes) -> Sizes:
    return {axis: sizes[axis] for axis in index.terms if axis not in lanes and sizes[axis] > 1}


class Turn(Enum):
    """A way to transpose. Each keeps every bit."""

    TENSOR = auto()
    WORDS = auto()
    """On the Tensor engine, with each 16 bits as a float of their own. No Inf or NaN is there to spread."""
    SQUARES = auto()
    """On the Vector engine, 32 x 32 at a time."""


def turn_for(dtype: DType, old: Lanes, new: Lanes, target: Target) -> Turn:
    if dtype in (DType.F32, DType.BF16, DType.F16) and target.exact_tensor_transpose:
        return Turn.TENSOR
    return Turn.WORDS if _squares(old, new) > dtype.bytes else Turn.SQUARES


def _squares(old: Lanes, new: Lanes) -> int:
    return ceil_div(volume(old), VECTOR_TRANSPOSE_MAX) * ceil_div(volume(new), VECTOR_TRANSPOSE_MAX)


def turning(sizes: Sizes, old: Lanes, new: Lanes, dtype: DType, target: Target) -> Cost:
    tiles, rows, columns = tile_count(sizes, old | new), volume(old), volume(new)
    room = tiles * rows * dtype.bytes
    turn = turn_for(dtype, old, new, target)
    if turn is Turn.SQUARES:
        squares = tiles * _squares(old, new)
        return Cost(0, 0, squares * pass_ns(VECTOR_TRANSPOSE_MAX, target), room, 0, squares + tiles)
    landing = dtype if turn is Turn.TENSOR else DType.F32
    if turn is Turn.WORDS:
        tiles *= ceil_div(dtype.bytes, 2)
    together = max(1, min(tiles, PSUM_BANK_BYTES // (rows * landing.bytes)))
    vector_ns = tiles / together * pass_ns(together * rows, target)
    if turn is Turn.WORDS:
        vector_ns += tiles / together * pass_ns(together * columns, target)
    tensor_ns = tiles * product_ns(rows, columns, rows, target, fp32=landing is DType.F32, transpose=True)
    return Cost(0, tensor_ns, vector_ns, room, 0, 2 * tiles)


class Route(NamedTuple):
    lanes: Lanes
    """The lanes of the DMA."""
    turns: bool
    """Whether those differ from the ones asked for, so that the block is transposed on chip."""
    cost: Cost
    turns_on_the_way: bool = False
    """Whether the DMA itself transposes."""
    part: Sizes = {}  # noqa: RUF012
    """For a large load that is transposed on chip, how much of it arrives at a time."""


def _block_sizes(axes: Sizes, sizes: Sizes, lanes: Lanes) -> Sizes:
    """A block fills whole lanes, even those along which it repeats."""
    return {axis: sizes[axis] for axis in axes} | {axis: tile for axis, tile in lanes.items() if axis not in axes}


def route(index: Affine, sizes: Sizes, lanes: Lanes, dtype: DType, budget: Budget, *, storing: bool = False) -> Route:
    """To or from HBM."""
    may_turn = budget.unrolled and budget.target.dma_transpose and dtype.bytes == 2 and not storing
    terms, block = tuple(index.terms.items()), tuple(map(sizes.__getitem__, index.terms))
    return _route(terms, block, tuple(lanes.items()), dtype, budget.target, budget.cores, storing, may_turn)


@lru_cache(maxsize=8192)
def _route(
    terms: Pairs,
    block: tuple[int, ...],
    across: Pairs,
    dtype: DType,
    target: Target,
    cores: int,
    storing: bool,
    may_turn: bool,
) -> Route:
    index, lanes = Affine(0, dict(terms)), dict(across)
    sizes = _block_sizes(index.terms, dict(zip(index.terms, block, strict=True)), lanes)
    budget = Budget(target, cores, sbuf_bytes=0, max_instructions=0, optlevel=0)
    direct = Route(lanes, False, _direct(index, sizes, lanes, dtype, budget, storing))
    backwards = any(index.terms.get(axis, 0) < 0 for axis in lanes)
    order = by_stride([axis for axis in index.terms if sizes[axis] > 1], index)
    if not backwards and (not order or order[0] not in lanes):
        return direct
    spreadable = [axis for axis in order if axis not in lanes and index.terms[axis] > 0]
    # An outer axis that fills the partitions leaves each of them longer runs.
    outer = [{axis: PARTITIONS} for axis in spreadable[1:] if sizes[axis] % PARTITIONS == 0]
    best, best_ns = direct, math.inf if backwards else direct.cost.dma_ns
    for other in pick_lanes(spreadable, sizes), *outer[:1]:
        moving, part = _direct(index, sizes, other, dtype, budget, storing), Sizes()
        if not storing and moving.sbuf_bytes > 2 * ARRIVING_BYTES:
            moving, part = _in_parts(index, sizes, other, dtype, budget, moving)
        turn = turning(sizes, *((lanes, other) if storing else (other, lanes)), dtype, budget.target)
        if (ns := moving.dma_ns + TURNING_OVERLAP * turn.serial_ns) < best_ns:
            best, best_ns = Route(other, True, moving.plus(turn), part=part), ns
    cost = _turning_load(index, sizes, lanes, dtype, budget) if may_turn else None
    return Route(lanes, False, cost, turns_on_the_way=True) if cost and cost.dma_ns < best_ns else best


def _in_parts(
    index: Affine, sizes: Sizes, lanes: Lanes, dtype: DType, budget: Budget, whole: Cost
) -> tuple[Cost, Sizes]:
    """A few tiles of lanes at a time, so that the block is not on chip twice."""
    axis, tile = next(iter(lanes.items()), (None, 1))
    tiles = ceil_div(sizes[axis], tile) if axis else 1
    count = even(tiles, max(1, tiles * ARRIVING_BYTES // whole.sbuf_bytes))
    if axis is None or tiles <= 2 * count:
        return whole, {}
    each, parts = _direct(index, sizes | {axis: count * tile}, lanes, dtype, budget, False), ceil_div(tiles, count)
    cost = Cost(tiles / count * each.dma_ns, sbuf_bytes=2 * each.sbuf_bytes, instructions=parts * each.instructions)
    return cost, {axis: count * tile}


def turned_pitch(rows: int) -> int:
    """Each tile that a DMA transposes starts on a boundary, as in the vendor's attention."""
    return rows + -rows % cycles.DMA_TRANSPOSE_COLUMNS


def _turning_load(index: Affine, sizes: Sizes, lanes: Lanes, dtype: DType, budget: Budget) -> Cost | None:
    """Whole tiles of one contiguous axis go to the partitions, for many rows at once."""
    (axis, tile), *others = lanes.items()
    if others or index.terms.get(axis) != 1 or sizes[axis] % tile or min(index.terms.values()) < 0:
        return None
    *outer, _ = hull(index, free_sizes(index, sizes, lanes), dtype.bytes, with_gaps=False).dims
    pitch, rows = outer[-1] if outer else (0, 1)
    is_ragged = rows % cycles.DMA_TRANSPOSE_COLUMNS and rows < PARTITIONS
    if pitch < sizes[axis] or is_ragged or tile < TURNED_LANES_MIN:
        return None
    transfers = math.prod(count for _, count in outer[:-2])
    elements = math.prod(count for _, count in outer[:-1]) * turned_pitch(rows) * sizes[axis] // tile
    run = sizes[axis] * (rows if pitch == sizes[axis] else 1)
    moving = cycles.turn_occupancy(cycles.Turn(tile, elements, dtype.bytes, run * dtype.bytes), budget.target)
    time = max(moving.ns(budget.cores), transfers * budget.target.dma_issue_ns)
    return Cost(time, sbuf_bytes=elements * dtype.bytes, instructions=transfers)


def _direct(index: Affine, sizes: Sizes, lanes: Lanes, dtype: DType, budget: Budget, storing: bool) -> Cost:
    free = free_sizes(index, sizes, lanes)
    if storing:
        dims = coalesce((index.terms[axis], free[axis]) for axis in reversed(by_stride(free, index)))
    else:
        dims = hull(index, free, dtype.bytes).dims
    run = dims[-1][1] if dims and dims[-1][0] == 1 else 1
    tiles = tile_count({axis: sizes[axis] for axis in lanes}, lanes)
    counts = [tiles, *(count for _, count in dims if count > 1)]
    elements = math.prod(counts)
    transfers = math.prod(counts[: -(DMA_DIMS - max(1, len(lanes)))])
    time = transfers_ns(volume(lanes), elements // run, run * dtype.bytes, transfers, budget, storing=storing)
    return Cost(time, sbuf_bytes=elements * dtype.bytes, instructions=transfers)


def route_by_rows(
    index: Affine, rows: Axes, sizes: Sizes, lanes: Lanes, streamed: Axes, dtype: DType, budget: Budget
) -> Route:
    """From a table whose row is chosen anew along `rows`. `index` walks within a row.

    A block that must be transposed arrives across the axes that instructions will run along, if it has any.
    """
    sizes = _block_sizes(index.terms | extents(rows), sizes, lanes)
    best = Route(lanes, False, moving_rows(index, rows, sizes, lanes, dtype, budget))
    innermost, *columns = by_stride(index.terms, index)
    if innermost not in lanes:
        return best
    order = [axis for axis in (*by_stride(rows, index), *reversed(columns)) if axis not in lanes]
    order = [axis for axis in reversed(streamed) if axis in order] or order
    for other in fill(order, sizes, PARTITIONS, balanced=False), pick_lanes(order, sizes):
        part = {axis: other.get(axis, 1) for axis in rows}
        apart = 1 < tile_count({axis: sizes[axis] for axis in rows}, other) <= APART_MAX
        cost = moving_rows(index, rows, sizes, other, dtype, budget, apart=apart)
        cost = cost.plus(turning(sizes, other, lanes, dtype, budget.target))
        if cost.serial_ns < best.cost.serial_ns:
            best = Route(other, True, cost, part=part if apart else {})
    return best


def moving_rows(
    index: Affine, rows: Axes, sizes: Sizes, lanes: Lanes, dtype: DType, budget: Budget, *, apart: bool = False
) -> Cost:
    """One transfer takes at most one row to each partition."""
    free = free_sizes(index, sizes, lanes)
    dims = coalesce((index.terms[axis], free[axis]) for axis in reversed(by_stride(free, index)))
    run = dims[-1][1] if dims and dims[-1][0] == 1 else 1
    elements = tile_count({axis: sizes[axis] for axis in (*index.terms, *rows)}, lanes)
    transfers = tile_count({axis: sizes[axis] for axis in rows}, lanes)
    transfers *= math.prod(count for _, count in dims[: 1 - DMA_DIMS])
    issuing = transfers * cycles.issue_ns("gpsimd", budget.target, indexed_rows=volume(lanes))
    moving = transfers_ns(volume(lanes), elements // run, run * dtype.bytes, 1, budget)
    # Transfers into one tile wait for each other.
    waiting = (transfers - 1) * (issuing / transfers + budget.target.dma_latency_ns - budget.target.dma_issue_ns)
    return Cost(
        max(issuing, moving if apart else moving + waiting),
        sbuf_bytes=elements * dtype.bytes,
        instructions=ROW_INSTRUCTIONS * transfers,
    )


def is_fetched_ahead(image: Image, dtype: DType, budget: Budget) -> bool:
    return image.columns * dtype.bytes <= budget.fetch_bytes and image.columns <= PATTERN_STRIDE_MAX


def packed(image: Image, sizes: Sizes, lanes: Lanes, dtype: DType, budget: Budget) -> Cost:
    """A block of a weight."""
    if is_fetched_ahead(image, dtype, budget):
        return Cost(fetched_bytes=image.columns * dtype.bytes)
    elements, run = tile_count({axis: sizes[axis] for axis in image.order}, lanes), image.run(sizes, lanes)
    time = transfers_ns(volume(lanes), elements // run, run * dtype.bytes, 1, budget)
    return Cost(
        time if image.partition_strides else REPEATING * time, sbuf_bytes=elements * dtype.bytes, instructions=1
    )


def shifts(seat: Seat, lanes: Lanes) -> bool:
    """Whether `lanes` are the seat's own or their inner part, so that a block moves up or down the partitions whole."""
    inner = dict(list(seat.lanes.items())[1:])
    return same_lanes(lanes, seat.lanes) or (bool(inner) and same_lanes(lanes, inner))


def can_start(first_partition: int, partitions: int) -> bool:
    """Whether an engine's operand of this height may start there. A DMA's may start anywhere."""
    return first_partition % next(size for size in (QUADRANT, 2 * QUADRANT, 4 * QUADRANT) if partitions <= size) == 0


def at_home(
    seat: Seat, axes: Sizes, sizes: Sizes, lanes: Lanes, dtype: DType, budget: Budget, *, storing: bool
) -> Cost:
    """To or from a home in SBUF. A load takes whole tiles of the home, and a store must give them."""
    if seat.is_direct(lanes):
        return Cost()
    sizes, target = _block_sizes(axes, sizes, lanes), budget.target
    for axis in seat.lanes:
        if not seat.covers_whole_tiles(axis, sizes[axis]):
            if storing:
                return IMPOSSIBLE
            sizes[axis] = axis.extent
    if shifts(seat, lanes):
        return _shifting(seat, sizes, lanes, dtype, budget)
    if not seat.lanes.keys().isdisjoint(lanes):
        return IMPOSSIBLE
    cost = turning(sizes, *((lanes, seat.lanes) if storing else (seat.lanes, lanes)), dtype, target)
    walk = coalesce((seat.strides.get(axis, 0), size) for axis, size in lanes.items())
    if len(walk) > 1 and not storing:  # A transposition reads one line, so each tile is first copied into one.
        cost = cost.plus(Cost(vector_ns=pass_ns(tile_count(sizes, seat.lanes), target)))
    return cost.plus(_shifting(seat, sizes, seat.lanes, dtype, budget)) if seat.first_partition else cost


def _shifting(seat: Seat, sizes: Sizes, lanes: Lanes, dtype: DType, budget: Budget) -> Cost:
    height, elements = volume(lanes), tile_count(sizes, lanes)
    starts = range(seat.first_partition, seat.first_partition + volume(seat.lanes), height)
    cost = Cost(sbuf_bytes=elements * dtype.bytes)
    for start in starts:
        if can_start(start, height):
            time = pass_ns(elements // len(starts), budget.target, narrow=dtype.bytes == 2)
            cost = cost.plus(Cost(vector_ns=time, instructions=1))
        else:
            time = transfers_ns(height, 1, elements // len(starts) * dtype.bytes, 1, budget)
            cost = cost.plus(Cost(time, instructions=1))
    return cost
