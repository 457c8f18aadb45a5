"""Proposes tilings for the general lowering."""

import math
from collections.abc import Hashable, Iterator
from itertools import accumulate

from ranvier.base.affine import Affine, ceil_div
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Apply, Axis, Kernel, Load, by_skeleton
from ranvier.schedule.builder.evaluate import LONG_ROW
from ranvier.schedule.cost import Cost
from ranvier.schedule.estimate import block_cost, duration, fetch_cost, fetched, roughly, store_cost
from ranvier.schedule.general import ROW_MAX, GeneralPlan, Tiling, row_axes
from ranvier.schedule.general.work import work_of
from ranvier.schedule.plan import Budget
from ranvier.schedule.seats import seat_of, seated_lanes
from ranvier.schedule.tiles import (
    Lanes,
    Sizes,
    by_stride,
    doubled,
    extents,
    fill,
    pick_lanes,
    tile_count,
    volume,
)
from ranvier.target import PARTITIONS, PATTERN_FREE_DIMS

TILE_MAX = 2048
TILE_MIN = 512
LONG_ENOUGH = 192
"""A row this long fills an instruction by itself."""
GROUP_MAX = 12288
GROUP_ROWS_MAX = 32
LITTLE = 64
PIPELINE_DEPTH = 4
SHORT_ROW = 16
WELL_FILLED = 0.8
"""With fewer of the partitions in use, a long axis is cut up to fill them."""
NO_SECOND_BUFFER = 1.6
"""How much slower a plan is if the next block cannot load while this one is worked on."""
WORTH_GROWING = 0.97


def propose(kernel: Kernel, budget: Budget) -> Iterator[GeneralPlan]:
    for tilings in _arrangements(kernel, budget):
        parts = [_with_blocks(tiling, budget) for tiling in tilings]
        yield GeneralPlan(tuple(tiling for tiling, _ in parts), sum(time for _, time in parts))


def sketch(kernel: Kernel, budget: Budget, best: Cost) -> Cost:
    """The quickest arrangement as if one block held everything, or `best` if none is quicker."""
    seen: list[list[Hashable]] = []
    for tilings in _arrangements(kernel, budget):
        shape: list[Hashable] = [(each.kernel, each.form) for each in tilings]
        if shape in seen:
            continue
        seen.append(shape)
        transfers = [_whole_block(tiling, budget) for tiling in tilings]
        if max(map(roughly, transfers)) < roughly(best):
            cost = Cost()
            for tiling, moving in zip(tilings, transfers, strict=True):
                cost = cost.plus(work_of(tiling, budget).cost()).plus(moving)
            best = min(best, cost, key=roughly)
    return best


def _whole_block(tiling: Tiling, budget: Budget) -> Cost:
    rows, columns = row_axes(tiling.kernel)
    return block_cost(tiling.kernel, all_loads(tiling.kernel), extents(rows + columns), tiling.lanes, budget)


@by_skeleton
def all_loads(kernel: Kernel) -> list[int]:
    reduced = [arg for number in kernel.reductions for arg in kernel.values[number].args]
    return fetched(kernel, [*reduced, *(store.value for store in kernel.stores)])


def _arrangements(kernel: Kernel, budget: Budget) -> Iterator[list[Tiling]]:
    """One for each order in which the large operands lie, and each way to walk a row."""
    rows, columns = row_axes(kernel)
    loads = (kernel.values[number].op for number in kernel.skeleton.loads)
    indices = [op.index for op in loads if isinstance(op, Load) and not kernel.operands[op.operand].packable]
    positions = {inner: position for halo in kernel.halos for inner, position in halo.positions}
    indices = [index.substitute(positions) for index in indices]
    indices = sorted([kernel.stores[-1].index, *indices], key=lambda index: -volume(extents(index.terms)))
    large = [index for index in indices if 4 * volume(extents(index.terms)) >= volume(extents(rows))]
    column_order = by_stride(columns, indices[0])
    stored = by_stride(rows, kernel.stores[-1].index)
    orders = dict.fromkeys(tuple(by_stride(stored, index)) for index in large)
    walks = [column_order]
    if columns:
        contiguous = abs(indices[0].terms.get(column_order[0], 0)) == 1
        if kernel.halos or volume(extents(columns)) <= SHORT_ROW or not contiguous:
            walks.append([])
    for walk in walks:
        for lanes in seated_lanes(kernel):
            if all(axis in rows for axis in lanes):
                yield list(_in_slabs(kernel, stored, walk, budget, lanes))
        if walk and len(rows) == 1 and _lies_in_columns(kernel):
            yield list(_in_slabs(kernel, stored, walk, budget, {rows[0]: _even_lanes(rows[0].extent)}))
        for order in list(orders)[: budget.optlevel]:
            yield list(_tilings(kernel, list(order), walk, budget))


def _lies_in_columns(kernel: Kernel) -> bool:
    """Whether its homes have columns across the partitions, and no rows."""
    seats = (seat_of(kernel, each) for some in kernel.references for each in some)
    seated = {axis for seat in seats if seat for axis in seat.lanes}
    return bool(seated) and seated <= set(row_axes(kernel)[1])


def _even_lanes(rows: int) -> int:
    """For rows that are transposed anyway. Leaving a few partitions idle is quicker than a tile for a remainder."""
    sizes = range(PARTITIONS, int(WELL_FILLED * PARTITIONS), -1)
    return next((size for size in sizes if rows % size == 0), min(rows, PARTITIONS))


def _in_slabs(kernel: Kernel, order: list[Axis], walk: list[Axis], budget: Budget, lanes: Lanes) -> Iterator[Tiling]:
    """Where each tile of lanes has little in its partitions, one instruction takes several such tiles."""
    axis, tile = next(iter(lanes.items()), (None, 1))
    little = volume(extents(each for each in (*order, *walk) if each not in lanes)) < LITTLE
    if walk and not little and lanes.keys() >= set(order):
        little = _rows_together(kernel, extents(walk), GROUP_MAX) > 1
    if axis is None or not little or axis.extent < 2 * tile or kernel.halos:
        yield from _tilings(kernel, order, walk, budget, lanes)
        return
    (count, rest), others = divmod(axis.extent, tile), [each for each in order if each != axis]
    slabs, within, tail = Axis(axis.name + "b", count), Axis(axis.name + "a", tile), Axis(axis.name + "c", rest)

    def renamed(new: Axis) -> Lanes:
        sizes = {new if each is axis else each: new.extent if each is axis else size for each, size in lanes.items()}
        return {each: size for each, size in sizes.items() if size > 1}

    split = kernel.substitute({axis: Affine.of(slabs, tile) + Affine.of(within)})
    yield from _tilings(split, [*others, slabs, within], walk, budget, renamed(within))
    if rest:
        short = kernel.substitute({axis: Affine.of(tail) + count * tile})
        yield from _tilings(short, [*others, tail] if rest > 1 else others, walk, budget, renamed(tail))


def _rows_together(kernel: Kernel, along: Sizes, room: int) -> int:
    """Several long rows in each partition share the instructions that work on their statistics."""
    rows, columns = row_axes(kernel)
    steps = (number for number, value in enumerate(kernel.values) if isinstance(value.op, Apply))
    if along != extents(columns) or sum(set(columns).isdisjoint(kernel.axes_of[step]) for step in steps) < 2:
        return 1
    tiles = volume(extents(rows)) // PARTITIONS
    most = min(min(room, GROUP_MAX) // volume(along), tiles // PIPELINE_DEPTH, GROUP_ROWS_MAX)
    return 1 << max(1, most).bit_length() - 1


@by_skeleton
def _live_tiles(kernel: Kernel, *left_out: int) -> int:
    """About how many results of instructions are alive at once."""
    last_use = {arg: number for number, value in enumerate(kernel.values) for arg in value.args}
    changes = [0] * len(kernel.values)
    for number, last in last_use.items():
        if isinstance(kernel.values[number].op, Apply) and number not in left_out:
            changes[number] += 1
            changes[last] -= 1
    return 1 + max(accumulate(changes))


def _tilings(
    kernel: Kernel, order: list[Axis], walk: list[Axis], budget: Budget, lanes: Lanes | None = None
) -> Iterator[Tiling]:
    """Tilings that together cover the kernel. `order` has the row axes, innermost in memory first."""
    room = max(1, budget.sbuf_bytes // (DType.F32.bytes * (_live_tiles(kernel) + 2 * len(kernel.operands))))
    along = fill(walk, extents(walk), min(ROW_MAX, room))
    sliding = [axis for axis in order if axis in kernel.window_axes]
    order = sliding + [axis for axis in order if axis not in sliding]
    if volume(along) >= (LONG_ROW if len(kernel.axes) > len(order) else LONG_ENOUGH):
        size = volume(along) * _rows_together(kernel, along, room)
    elif lanes is not None:
        size = min(room, TILE_MAX)
    else:
        per_partition = ceil_div(volume(extents(order)) * volume(along), PARTITIONS)
        size = min(room, TILE_MAX, max(per_partition // PIPELINE_DEPTH, min(per_partition, TILE_MIN), LONG_ROW))
    if sliding:
        size = max(size, min(room, TILE_MIN))
    unspread = [axis for axis in order if axis not in (lanes or ())]
    across = fill(unspread, extents(order), size // volume(along), PATTERN_FREE_DIMS - len(along))
    if lanes is None:
        others = [axis for axis in order if axis not in across and axis not in sliding]
        lanes = pick_lanes(others, extents(others))
        edge = next(iter(across), None)
        filled = volume(extents(others)) / (PARTITIONS * tile_count(extents(others), lanes))
        if (
            edge
            and edge not in sliding
            and across[edge] < edge.extent
            and filled < WELL_FILLED
            and not seated_lanes(kernel)
        ):
            place = order.index(edge)
            for part, axes in _split(kernel, edge, across[edge]):
                yield from _tilings(part, [*order[:place], *axes, *order[place + 1 :]], walk, budget)
            return
    tile = lanes | across
    yield Tiling(kernel, lanes, across, along, {axis: tile.get(axis, 1) for axis in reversed(order)}, resident=False)


def _split(kernel: Kernel, axis: Axis, limit: int) -> Iterator[tuple[Kernel, list[Axis]]]:
    """Cuts `axis` into runs of at most `limit`, whose numbers can then lie across partitions."""
    sizes = [size for size in range(limit, limit // 2, -1) if axis.extent % size == 0] or [limit]
    inner = min(sizes, key=lambda size: ceil_div(axis.extent // size, PARTITIONS) * (size + limit / 4))
    count, rest = divmod(axis.extent, inner)
    low, high = Axis(axis.name + "a", inner), Axis(axis.name + "b", count)
    yield kernel.substitute({axis: Affine.of(high, inner) + Affine.of(low)}), [a for a in (low, high) if a.extent > 1]
    if rest:
        tail = Axis(axis.name + "c", rest)
        yield kernel.substitute({axis: Affine.of(tail) + count * inner}), [tail] if rest > 1 else []


def _with_blocks(tiling: Tiling, budget: Budget) -> tuple[Tiling, float]:
    """Grows the block, an axis at a time, for as long as longer DMAs pay."""
    kernel, lanes = tiling.kernel, tiling.lanes
    rows, columns = row_axes(kernel)
    tile = lanes | tiling.across | tiling.along
    everything, loads, work = extents((*rows, *columns)), all_loads(kernel), work_of(tiling, budget)
    along = tiling.along.keys()
    statistics = [number for number in range(len(kernel.values)) if along and along.isdisjoint(kernel.axes_of[number])]
    temporaries = DType.F32.bytes * _live_tiles(kernel, *statistics) * volume(tiling.across | tiling.along)

    def price(block: Sizes, resident: bool) -> float:
        sizes = block | (extents(columns) if resident else {axis: tile.get(axis, 1) for axis in columns})
        points, moves = tile_count(extents(rows), block), tile_count(everything, sizes)
        rounds = 1 if resident else max(1, len(kernel.reductions) + (len(kernel.axes) > len(rows)))
        total, first = Cost(vector_ns=work.cost(points).vector_ns), Cost()
        for number in loads:
            cost = fetch_cost(kernel, number, sizes, lanes, budget)
            hoisted = all(sizes[axis] == axis.extent for axis in kernel.axes_of[number])
            total, first = total.plus(cost, 1 if hoisted else moves * rounds), first.plus(cost)
        for store in kernel.stores:
            cost = store_cost(kernel, store, sizes, lanes, budget)
            total = total.plus(cost, moves if len(store.index.terms) > len(rows) else points)
            first = first.plus(cost)
        spare = budget.sbuf_bytes - total.room - temporaries
        if (
            spare < 0
            or total.instructions + (work.instructions / points if resident else 0) > budget.block_instructions
        ):
            return math.inf
        return (duration(total) + first.dma_ns) * (NO_SECOND_BUFFER if total.sbuf_bytes > spare else 1)

    block = tiling.block
    for seat in filter(None, (seat_of(kernel, store) for store in kernel.stores)):
        for axis in seat.lanes.keys() & block.keys():
            if not seat.covers_whole_tiles(axis, block[axis]):
                block = block | {axis: min(axis.extent, math.lcm(block[axis], seat.lanes[axis]))}
    time = price(block, resident=True)
    resident = bool(kernel.halos) or time < math.inf
    if not resident:
        time = price(block, resident=False)
    while resident:
        larger = [doubled(block, axis, tile) for axis, size in block.items() if size < axis.extent]
        best_time, best = min(((price(b, True), b) for b in larger), key=lambda pair: pair[0], default=(time, block))
        if not best_time < WORTH_GROWING * time:
            break
        time, block = best_time, best
    return Tiling(kernel, lanes, tiling.across, tiling.along, block, resident), time
