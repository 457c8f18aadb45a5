"""Proposes how a narrow convolution shares the array, and how large its strips are."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ranvier.base.affine import ceil_div
from ranvier.graph.fit.windows import COLUMN_PARTS_MAX
from ranvier.kernel.ir import Kernel, Kind
from ranvier.schedule.cost import IMPOSSIBLE, Cost
from ranvier.schedule.estimate import duration
from ranvier.schedule.narrow import NarrowPlan
from ranvier.schedule.narrow.costs import strip_cost
from ranvier.schedule.narrow.layer import Layer, layer_of, pooling_of
from ranvier.schedule.narrow.strips import Sharing, strips_of
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import Sizes, extents, fill, tile_count, volume
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, QUADRANT, cycles

ROUNDS_AT_ONCE = 3
"""The strips of one round are multiplied while those of the next arrive, and a third waits its turn."""
STRIP_COUNTS = (1, 2, 3, 4, 7, 8, 14)
COLUMN_COUNTS = (2, 4, COLUMN_PARTS_MAX)
OVERLAID_MAX = 10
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
    choices = []
    for sharing in _sharings(layer, budget):
        for columns in _columns(layer):
            for rows in _rows(layer, sharing):
                if not (choice := _price(layer, sharing, rows, columns, budget)):
                    break
                choices.append(choice)
    if not choices:  # With little room, or few instructions, a strip is a single row.
        alone = Sharing(0, PARTITIONS, PARTITIONS, volume(layer.lanes), 1)
        choices = list(filter(None, [_price(layer, alone, 1, _columns(layer)[-1], budget, rounds_at_once=1)]))
    return sorted(choices, key=lambda choice: choice.plan.estimated_ns)[:PLANS_KEPT]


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
        for overlaid in sorted({min(most, 2), min(most, OVERLAID_MAX)}):
            yield Sharing(stacked, _part(depth, budget), width, features, overlaid)
        # Parts of the array would leave gaps between the groups, and each would need a transfer of its own.
        if is_single and in_one_tile and width % features and width < PARTITIONS:
            yield Sharing(
                stacked, _part(depth, budget), PARTITIONS, features, min(PARTITIONS // features, OVERLAID_MAX)
            )


def _rows(layer: Layer, sharing: Sharing) -> list[int]:
    """For a group, the fewest first. A few strips of equal size are tried, and the shortest ones."""
    most = ceil_div(layer.rows.place.extent, sharing.groups)
    return sorted({ceil_div(most, count) for count in STRIP_COUNTS} | {rows for rows in (1, 2, 4, 8) if rows < most})


def _columns(layer: Layer) -> list[int]:
    """Rows that are longer than a matmul may be cut."""
    side = layer.columns
    counts = (count for count in COLUMN_COUNTS if side.line_count(side.place.extent) > count // 2 * MATMUL_MOVING_MAX)
    return [ceil_div(side.place.extent, count) for count in (1, *counts)]


def _price(
    layer: Layer, sharing: Sharing, in_a_group: int, columns: int, budget: Budget, rounds_at_once: int = ROUNDS_AT_ONCE
) -> _Choice | None:
    target, places = budget.target, tuple(side.place for side in layer.sides)
    (size, rows), *others = (part for part in strips_of(layer.rows, in_a_group, sharing.groups) if part[0])
    groups = min(sharing.groups, size // rows)
    across = ceil_div(layer.columns.place.extent, columns)
    counts = extents(layer.batch) | dict(zip(places, (size // (groups * rows), across), strict=True))
    together = _together(layer, counts, sharing.strips)
    at_once = volume(together)
    strip = strip_cost(layer, sharing, dict(zip(places, (rows, columns), strict=True)), groups, at_once, budget)
    length = at_once * strip.total.instructions
    room = rounds_at_once * at_once * strip.total.sbuf_bytes + strip.total.fetched_bytes
    if room > budget.sbuf_bytes or (rounds_at_once > 1 and length > budget.block_instructions):
        return None

    short = sum(LEAST_STRIP + (1 - LEAST_STRIP) * few / rows for _, few in others)
    without_rows = counts | {layer.rows.place: 1}
    rounds = tile_count(counts, together) + short * tile_count(without_rows, together)
    strips = volume(counts) + short * volume(without_rows)
    in_a_piece = max(1, budget.max_instructions // length)
    issuing_ns = target.dma_issue_ns * (max(strip.transfers) if target.hardware_dge else sum(strip.transfers))
    if rounds > LAUNCHES_MAX * in_a_piece:
        in_a_piece = math.ceil(rounds)
        issuing_ns = sum(strip.transfers) * cycles.issue_ns("gpsimd", target, dynamic=True)
    dma_ns, vector_ns = strips * max(strip.total.dma_ns, issuing_ns), strips * strip.total.vector_ns
    total = Cost(dma_ns, strips * strip.total.tensor_ns + rounds * strip.matmuls_ns, vector_ns)
    time = duration(total) + at_once * strip.waiting_ns
    if time == math.inf:
        return None
    in_one_piece = rounds * length <= budget.block_instructions / 2
    group = dict(zip(places, (in_a_group, columns), strict=True))
    return _Choice(total, NarrowPlan(layer, sharing, group, together, in_one_piece, in_a_piece, time))


def _together(layer: Layer, counts: Sizes, strips: int) -> Sizes:
    """The strips of one round. Those of different images have the same edges."""
    order = [*layer.batch[:1], layer.rows.place]
    options = (fill([layer.columns.place, *rest], counts, strips, balanced=False) for rest in (order, order[::-1]))
    return min(options, key=lambda together: tile_count(counts, together))
