"""Proposes how a narrow convolution shares the array, and how many rows its strips have."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ranvier.base.affine import Affine, ceil_div
from ranvier.kernel.ir import Kernel, Kind
from ranvier.schedule.builder.halo import halo_sizes
from ranvier.schedule.cost import IMPOSSIBLE, VECTOR_SHARE, Cost, pass_ns, product_ns, transfers_ns
from ranvier.schedule.estimate import (
    STEPS_IN_A_PASS,
    applied,
    block_cost,
    duration,
    fetched,
    staging_cost,
)
from ranvier.schedule.narrow import NarrowPlan
from ranvier.schedule.narrow.image import reaches, row_pitch
from ranvier.schedule.narrow.layer import Layer, layer_of, pooling_of
from ranvier.schedule.narrow.strips import Sharing, moving_tile, own_columns, strips_of
from ranvier.schedule.plan import Budget
from ranvier.schedule.routes import can_start
from ranvier.schedule.tiles import Sizes, Span, extents, fill, tile_count, volume
from ranvier.target import PARTITIONS, PATTERN_STRIDE_MAX, QUADRANT, cycles

ROUNDS_AT_ONCE = 3
"""The strips of one round are multiplied while those of the next arrive, and a third waits its turn."""
STRIP_COUNTS = (1, 2, 3, 4, 6, 7, 8, 12, 14, 16)
PLANS_KEPT = 4
LEAST_STRIP = 0.3
"""The share of a strip's time that does not shrink with its rows."""
LAUNCHES_MAX = 3
"""A kernel that would fill more is put on the device as a loop."""


class _Choice(NamedTuple):
    total: Cost
    plan: NarrowPlan


def is_pooled(kernel: Kernel) -> bool:
    """Whether it is a convolution and a pooling, which no other family takes."""
    return kernel.kind is Kind.CONVOLUTION and pooling_of(kernel) is not None


def propose(kernel: Kernel, budget: Budget) -> list[NarrowPlan]:
    return [choice.plan for choice in _choices(kernel, budget)]


def sketch(kernel: Kernel, budget: Budget) -> Cost:
    """Its first and last strips overlap nothing, which counts for much in a small kernel."""
    for total, plan in _choices(kernel, budget):
        return Cost().plus(total, plan.estimated_ns / duration(total))
    return IMPOSSIBLE


def _choices(kernel: Kernel, budget: Budget) -> list[_Choice]:
    layer = layer_of(kernel)
    if layer is None or 2 * min(volume(layer.depth(0)), volume(layer.lanes)) > PARTITIONS:
        return []
    found = (
        _price(layer, sharing, rows, budget) for sharing in _sharings(layer, budget) for rows in _rows(layer, sharing)
    )
    choices = sorted(filter(None, found), key=lambda choice: choice.plan.estimated_ns)[:PLANS_KEPT]
    if not choices:  # With little room, or few instructions, a strip is a single row.
        alone = Sharing(0, PARTITIONS, PARTITIONS, volume(layer.lanes), 1)
        choices = list(filter(None, [_price(layer, alone, 1, budget, rounds_at_once=1)]))
    return choices


def _part(size: int, budget: Budget) -> int:
    """The smallest side of a part of the array that holds so many."""
    least = max(size, budget.target.array_columns_min)
    return next(side for side in (QUADRANT, 2 * QUADRANT, PARTITIONS) if side >= least)


def _sharings(layer: Layer, budget: Budget) -> Iterator[Sharing]:
    features = volume(layer.lanes)
    in_one_tile = features == volume(extents(layer.features))
    for stacked in range(len(layer.sides) + 1 if layer.plain_load else 1):
        depth = volume(layer.depth(stacked))
        if depth > PARTITIONS:
            return
        is_single = stacked == len(layer.sides)
        shares_banks = in_one_tile and (is_single or budget.target.psum_holds_several_sums)
        width = _part(features, budget) if shares_banks else PARTITIONS
        most = width // features if is_single and in_one_tile else 1
        for overlaid in sorted({1, min(most, 2), min(most, 4)}):
            yield Sharing(stacked, _part(depth, budget), width, features, overlaid)


def _rows(layer: Layer, sharing: Sharing) -> set[int]:
    """For a group. Few strips of equal size are tried, and the shortest ones."""
    most = ceil_div(layer.rows.place.extent, sharing.groups)
    return {ceil_div(most, count) for count in STRIP_COUNTS} | {rows for rows in (1, 2, 4, 8) if rows < most}


def _price(
    layer: Layer, sharing: Sharing, in_a_group: int, budget: Budget, rounds_at_once: int = ROUNDS_AT_ONCE
) -> _Choice | None:
    kernel, side, target = layer.kernel, layer.rows, budget.target
    parts = [(size, rows) for size, rows in strips_of(side, in_a_group, sharing.groups) if size]
    (size, rows), *others = parts
    groups = min(sharing.groups, size // rows)
    whole, short = size // (groups * rows), sum(LEAST_STRIP + (1 - LEAST_STRIP) * few / rows for _, few in others)
    together = _together(layer, whole, sharing.strips)
    in_an_image = together.pop(side.place, 1)
    at_once = in_an_image * volume(together)

    tile = moving_tile(layer, rows)
    lines = {side.line: side.line_count(rows), layer.columns.line: own_columns(layer.columns).size}
    slabs, tiles = tile_count(extents(layer.features), layer.lanes), tile_count(lines, tile)
    steps, depth = volume(sharing.steps(layer)), volume(layer.depth(sharing.stacked))
    arriving = _arriving(layer, sharing, groups * rows, at_once, budget)
    leaving = _leaving(layer, sharing, rows, groups, tiles, budget)
    strip = arriving.plus(leaving, slabs)
    weights = steps * sharing.repeats * volume(extents(layer.features)) * kernel.values[layer.weights].dtype.bytes
    length = at_once * (arriving.instructions + slabs * (leaving.instructions + tiles * (steps * groups + 1)))
    if rounds_at_once * at_once * strip.room + 2 * weights > budget.sbuf_bytes or strip.dma_ns == math.inf:
        return None
    if rounds_at_once > 1 and length > budget.block_instructions:
        return None

    # Only Vector pools, clears and moves between partitions. Scalar shares the rest.
    first = layer.by_channel if layer.before_pooling is None else layer.before_pooling
    passes = max(1, ceil_div(len(applied(kernel, [first])) - 1, STEPS_IN_A_PASS))  # An activation does three steps.
    evicting_ns = slabs * passes * tiles * pass_ns(volume(tile), target)
    strip.vector_ns = max(strip.vector_ns, (strip.vector_ns + evicting_ns) / 2) / VECTOR_SHARE
    rounds = tile_count(extents(layer.batch), together) * (ceil_div(whole, in_an_image) + short)
    in_a_piece = max(1, budget.max_instructions // length)
    loads, stores = bool(arriving.dma_ns), slabs * bool(leaving.dma_ns)
    issuing_ns = target.dma_issue_ns * (max(loads, stores) if target.hardware_dge else loads + stores)
    if rounds > LAUNCHES_MAX * in_a_piece:
        in_a_piece, issuing_ns = math.ceil(rounds), (loads + stores) * cycles.issue_ns("gpsimd", target, dynamic=True)
    strip.dma_ns = max(strip.dma_ns, issuing_ns)
    each_ns = product_ns(depth, sharing.repeats * sharing.features, volume(tile), target, fp32=False)
    round_ns = slabs * tiles * (steps * min(groups, sharing.overlaid) + sharing.is_opened(layer)) * each_ns
    total = Cost(tensor_ns=rounds * round_ns).plus(strip, volume(extents(layer.batch)) * (whole + short))
    time = duration(total) + at_once * (arriving.serial_ns + leaving.serial_ns)
    in_one_piece = rounds * length <= budget.block_instructions / 2
    return _Choice(total, NarrowPlan(layer, sharing, in_a_group, together, in_an_image, in_one_piece, in_a_piece, time))


def _together(layer: Layer, in_an_image: int, strips: int) -> Sizes:
    """The strips of one round. Those of different images have the same edges."""
    counts = extents(layer.batch[:1]) | {layer.rows.place: in_an_image}
    options = (fill(order, counts, strips, balanced=False) for order in (list(counts), list(counts)[::-1]))
    return min(options, key=lambda together: tile_count(counts, together))


def _arriving(layer: Layer, sharing: Sharing, places: int, at_once: int, budget: Budget) -> Cost:
    """One strip of the image."""
    kernel, target, load = layer.kernel, budget.target, layer.plain_load
    lines, width = layer.rows.line_count(places), own_columns(layer.columns)
    item_bytes = kernel.values[layer.image].dtype.bytes
    if load is None:
        sizes = (
            dict.fromkeys(layer.batch, 1) | layer.depth(2) | {layer.rows.line: lines, layer.columns.line: width.size}
        )
        padded = halo_sizes(layer.halo, sizes)
        inside = sizes | {inner: min(inner.extent, size) for inner, size in padded.items()}
        copying = pass_ns(volume(padded), target, narrow=True) + 3 * pass_ns(lines, target, narrow=True)
        cost = Cost(vector_ns=copying, sbuf_bytes=_room(volume(padded), item_bytes, budget), instructions=5)
        return staging_cost(kernel, layer.image, inside, layer.depth(0), budget).plus(cost)
    rows, columns = reaches(layer, sharing.stacked, Span(Affine(), lines), width)
    pitch, run = row_pitch(load, rows, columns)
    joined = run == pitch == load.index.terms[layer.rows.inner] * rows.step
    count, run = (1, rows.size * run) if joined else (rows.size, run)
    moving = cycles.Transfer(volume(layer.depth(sharing.stacked)), count, run * item_bytes)
    engine_ns, hbm_ns = cycles.transfer_occupancy(moving, target)
    dma_ns = max(engine_ns / at_once, budget.cores * hbm_ns)
    edges = 2 * pass_ns(rows.size, target, narrow=True) if layer.columns.window.low else 0
    return Cost(dma_ns, vector_ns=edges, sbuf_bytes=_room(rows.size * pitch, item_bytes, budget), instructions=5)


def _room(elements: int, item_bytes: int, budget: Budget) -> int:
    return elements * item_bytes if elements <= PATTERN_STRIDE_MAX else budget.target.sbuf_bytes


def _passes(kernel: Kernel, last: int, done: int | None = None) -> int:
    steps = set(applied(kernel, [last])) - set(applied(kernel, [] if done is None else [done]))
    return ceil_div(len(steps), STEPS_IN_A_PASS)


def _leaving(layer: Layer, sharing: Sharing, rows: int, groups: int, tiles: int, budget: Budget) -> Cost:
    """One strip, once it has left PSUM."""
    kernel, target, columns = layer.kernel, budget.target, layer.columns.place.extent
    first = layer.by_channel if layer.before_pooling is None else layer.before_pooling
    first_bytes, item_bytes = (kernel.values[number].dtype.bytes for number in (first, layer.by_channel))
    room = _room(layer.rows.line_count(rows) * layer.columns.line_count(columns), first_bytes, budget)
    cost = Cost(sbuf_bytes=room, instructions=tiles * (1 + len(applied(kernel, [first]))))
    is_narrow = item_bytes == 2
    if layer.before_pooling is not None:
        read = columns * layer.rows.pool.size * layer.columns.pool.size * first_bytes
        vector_ns = rows * pass_ns(read, target, narrow=True)
        vector_ns += _passes(kernel, layer.by_channel) * pass_ns(rows * columns, target)
        cost = cost.plus(Cost(vector_ns=vector_ns, sbuf_bytes=2 * rows * columns * item_bytes, instructions=rows + 4))
    if layer.leaves_at_once:
        transfers = 1 if sharing.is_dense else ceil_div(groups, sharing.overlaid)
        in_one_run = kernel.stores[0].index.terms[layer.rows.place] == columns
        count, run = (1, rows * columns) if in_one_run else (rows, columns)
        dma_ns = transfers_ns(groups * sharing.features, count, run * item_bytes, transfers - 1, budget, storing=True)
        return cost.plus(Cost(dma_ns, instructions=transfers))
    sizes = dict.fromkeys(kernel.axes, 1) | layer.lanes | {layer.rows.place: rows, layer.columns.place: columns}
    results = [store.value for store in kernel.stores]
    loads = set(fetched(kernel, results)) - set(fetched(kernel, [layer.by_channel]))
    passes = sum(_passes(kernel, result, layer.by_channel) for result in results)
    each_ns = pass_ns(rows * columns, target, narrow=is_narrow) + passes * pass_ns(rows * columns, target)
    group = Cost(vector_ns=each_ns, sbuf_bytes=passes * rows * columns * 4, instructions=2 + 2 * passes)
    group = group.plus(block_cost(kernel, loads, sizes, layer.lanes, budget))
    moved = sum(not can_start(sharing.first_partition(number), sharing.features) for number in range(groups))
    cost = cost.plus(Cost(moved * target.dma_latency_ns, instructions=(groups - 1) * group.instructions))
    return cost.plus(group, groups)
