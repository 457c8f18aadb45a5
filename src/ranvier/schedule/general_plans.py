"""Proposes tilings for the general lowering."""

from collections.abc import Iterator

from ranvier.base.affine import Affine, ceil_div
from ranvier.kernel.ir import Apply, Axis, Kernel, Load
from ranvier.schedule.estimate import (
    INSTRUCTION_CYCLES,
    duration,
    fetch_cost,
    fetched,
    share_of_busiest_core,
    store_cost,
)
from ranvier.schedule.general import GeneralPlan, Tiling, row_axes
from ranvier.schedule.plan import Machine
from ranvier.schedule.routes import Cost
from ranvier.schedule.tiles import Sizes, by_stride, doubled, extents, fill, pick_lanes, tile_count, volume
from ranvier.target import PARTITIONS, PATTERN_FREE_DIMS

TILE_MAX = 2048
TILE_MIN = 512
ROW_MAX = 8192
LONG_ENOUGH = 192
"""A row this long is worth an instruction to itself. Half as long will do if statistics are applied to it."""
PIPELINE_DEPTH = 4
STEPS_IN_AN_INSTRUCTION = 1.5


def propose(kernel: Kernel, machine: Machine) -> Iterator[GeneralPlan]:
    """One plan for each order in which the large operands lie in HBM, and each way to walk a row."""
    rows, columns = row_axes(kernel)
    indices = [
        op.index for op, _, _ in kernel.values if isinstance(op, Load) and not kernel.operands[op.operand].packable
    ]
    positions = {inner: position for halo in kernel.halos for inner, position in halo.positions}
    indices = [index.substitute(positions) for index in indices]
    indices = sorted([kernel.stores[-1].index, *indices], key=lambda index: -volume(extents(index.terms)))
    large = [index for index in indices if 4 * volume(extents(index.terms)) >= volume(extents(rows))]
    column_order = by_stride(columns, indices[0])
    stored = by_stride(rows, kernel.stores[-1].index)
    orders = dict.fromkeys(tuple(by_stride(stored, index)) for index in large)
    for order in list(orders)[: machine.optlevel]:
        walks = [column_order]
        strides = indices[0].terms
        if columns and (kernel.halos or volume(extents(columns)) <= 16 or abs(strides.get(column_order[0], 0)) != 1):
            walks.append([])
        for walk in walks:
            parts = [_with_blocks(tiling, machine) for tiling in _tilings(kernel, list(order), walk, machine)]
            yield GeneralPlan(tuple(tiling for tiling, _ in parts), sum(time for _, time in parts))


def _live_tiles(kernel: Kernel) -> int:
    """About how many results of instructions are alive at once."""
    last_use = {arg: number for number, value in enumerate(kernel.values) for arg in value.args}
    computed = [number for number, value in enumerate(kernel.values) if isinstance(value.op, Apply)]
    return 1 + max((sum(early <= now < last_use.get(early, 0) for early in computed) for now in computed), default=0)


def _tilings(kernel: Kernel, order: list[Axis], walk: list[Axis], machine: Machine) -> Iterator[Tiling]:
    """Tilings that together cover the kernel. `order` has the row axes, innermost in memory first."""
    operands = len(kernel.operands)
    room = max(1, machine.sbuf_bytes // (4 * (_live_tiles(kernel) + 2 * operands)))
    along = fill(walk, extents(walk), min(ROW_MAX, room))
    row_count = volume(extents(order))
    spread = ceil_div(row_count * volume(along), PARTITIONS * machine.cores)
    size = min(room, TILE_MAX, max(spread // PIPELINE_DEPTH, min(spread, TILE_MIN), LONG_ENOUGH // 2))
    long_enough = LONG_ENOUGH // 2 if len(kernel.axes) > len(order) else LONG_ENOUGH
    wanted = 1 if volume(along) >= long_enough else max(1, size // volume(along))
    sliding = [axis for axis in order if axis in kernel.window_axes]
    order = sliding + [axis for axis in order if axis not in sliding]
    if sliding:
        wanted = max(wanted, min(room, TILE_MIN) // volume(along))
    across = fill(order, extents(order), wanted, PATTERN_FREE_DIMS - len(along))
    others = [axis for axis in order if axis not in across and axis not in sliding]
    lanes = pick_lanes(others, extents(others))
    edge = next(iter(across), None)
    filled = volume(extents(others)) / (PARTITIONS * tile_count(extents(others), lanes))
    if edge and edge not in sliding and across[edge] < edge.extent and filled < 0.8:
        for part, parts in _split(kernel, edge, across[edge]):
            place = order.index(edge)
            yield from _tilings(part, [*order[:place], *parts, *order[place + 1 :]], walk, machine)
        return
    tile = lanes | across
    yield Tiling(kernel, lanes, across, along, {axis: tile.get(axis, 1) for axis in reversed(order)}, resident=False)


def _split(kernel: Kernel, axis: Axis, limit: int) -> Iterator[tuple[Kernel, list[Axis]]]:
    """Cuts `axis` into runs of at most `limit`, whose numbers can then lie across partitions."""
    inner = next((size for size in range(limit, limit // 2, -1) if axis.extent % size == 0), limit)
    count, rest = divmod(axis.extent, inner)
    low, high = Axis(axis.name + "a", inner), Axis(axis.name + "b", count)
    yield kernel.substitute({axis: Affine.of(high, inner) + Affine.of(low)}), [a for a in (low, high) if a.extent > 1]
    if rest:
        tail = Axis(axis.name + "c", rest)
        yield kernel.substitute({axis: Affine.of(tail) + count * inner}), [tail] * (rest > 1)


def _with_blocks(tiling: Tiling, machine: Machine) -> tuple[Tiling, float]:
    """Grows the block, an axis at a time, for as long as longer DMAs pay."""
    kernel, lanes = tiling.kernel, tiling.lanes
    rows, columns = row_axes(kernel)
    tile = lanes | tiling.across | tiling.along
    everything = extents((*rows, *columns))
    reduced = [arg for number in kernel.reductions for arg in kernel.values[number].args]
    loads = fetched(kernel, [*reduced, *(store.value for store in kernel.stores)])
    temporaries = 4 * _live_tiles(kernel) * volume(tiling.across | tiling.along)
    work = steps = 0.0
    for number, value in enumerate(kernel.values):
        if isinstance(value.op, Apply) or number in kernel.reductions:
            axes = everything if number in kernel.reductions else kernel.axes_of[number]
            count = tile_count(extents(rows) | extents(axes), tile) * max(1, len(value.args) - 1)
            steps += count
            elements = volume({axis: tile[axis] for axis in axes if axis in tile and axis not in lanes})
            if number in kernel.reductions and not tiling.along:
                work += count * (INSTRUCTION_CYCLES + 3 * elements)  # Only Vector combines whole tiles, at half speed.
            else:
                work += count * (INSTRUCTION_CYCLES + elements) / STEPS_IN_AN_INSTRUCTION

    def price(block: Sizes, resident: bool) -> float:
        sizes = block | (extents(columns) if resident else {axis: tile.get(axis, 1) for axis in columns})
        items, moves = tile_count(extents(rows), block), tile_count(everything, sizes)
        passes = 1 if resident else max(1, len(kernel.reductions) + (len(kernel.axes) > len(rows)))
        total, first = Cost(vector_cycles=work), Cost()
        for number in loads:
            cost = fetch_cost(kernel, number, sizes, lanes, machine)
            fixed = all(sizes[axis] == axis.extent for axis in kernel.axes_of[number])
            total, first = total.plus(cost, 1 if fixed else moves * passes), first.plus(cost)
        for store in kernel.stores:
            cost = store_cost(kernel, store, sizes, lanes, machine)
            total = total.plus(cost, moves if len(store.index.terms) > len(rows) else items)
            first = first.plus(cost)
        length = total.instructions + (steps / items if resident else 0)
        if total.sbuf_bytes + temporaries > machine.sbuf_bytes or length > machine.block_instructions:
            return float("inf")
        time = duration(total, machine) * share_of_busiest_core(items, machine) + first.dma_ns
        return time * (1.6 if 2 * total.sbuf_bytes + temporaries > machine.sbuf_bytes else 1)

    block = tiling.block
    time = price(block, resident=True)
    resident = bool(kernel.halos) or time < float("inf")
    if not resident:
        time = price(block, resident=False)
    while resident:
        larger = [doubled(block, axis, tile) for axis, size in block.items() if size < axis.extent]
        best_time, best = min(((price(b, True), b) for b in larger), key=lambda pair: pair[0], default=(time, block))
        if not best_time < 0.97 * time:
            break
        time, block = best_time, best
    return Tiling(kernel, lanes, tiling.across, tiling.along, block, resident), time
