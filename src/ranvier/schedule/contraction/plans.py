"""Proposes which operand of a contraction is stationary, which stays resident, and how large their blocks are."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ranvier.base.affine import Affine, ceil_div
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Axis, Contract, Kernel, Kind, by_kernel
from ranvier.schedule.builder.evaluate import is_small
from ranvier.schedule.contraction import ContractionPlan
from ranvier.schedule.contraction.tiles import main_index, own_axes, tiles_of
from ranvier.schedule.cost import VECTOR_SHARE, Cost, pass_ns
from ranvier.schedule.estimate import (
    block_cost,
    duration,
    fetch_cost,
    staging_cost,
)
from ranvier.schedule.plan import Budget
from ranvier.schedule.seats import seated_lanes
from ranvier.schedule.tiles import Lanes, Sizes, by_stride, extents, fill, ladder, pick_lanes, tile_count, volume
from ranvier.target import PARTITIONS

NEAR_THE_FLOOR = 1.15
"""The search for a depth ends at a plan that takes no more than this many times its matmuls' own time."""
SHALLOW_SUM = 8 * PARTITIONS
OPERAND_ROOM = 0.6
"""The most of SBUF that a block of one operand may take."""
SMALL_LOAD_SHARE = 0.1
"""A small load of the epilogue is hoisted, so about one block in ten pays for it."""
INTERLEAVED_EXTENT = 16
THIN_PRODUCT = 2048


@by_kernel
def gathers(kernel: Kernel) -> bool:
    return any(reference.pitch for some in kernel.references for reference in some)


def searches(kernel: Kernel, budget: Budget) -> list["Search"]:
    """One for each choice of what lies on the partitions."""
    (number,) = kernel.reductions
    op, args, _ = kernel.values[number]
    assert isinstance(op, Contract)
    indices = [main_index(kernel, arg) or Affine() for arg in args]
    deep = [axis for axis in op.over if axis not in kernel.window_axes]
    order = by_stride(deep, max(indices, key=lambda index: volume(extents(index.terms))))
    depths = [fill(order[first:], extents(order), PARTITIONS, balanced=False) for first in range(max(1, len(order)))]
    fewest = min(tile_count(extents(order), depth) for depth in depths)
    depths = [depth for depth in depths if tile_count(extents(order), depth) <= 4 * fewest][: 1 + budget.optlevel]
    if gathers(kernel):  # One transfer takes a row to each partition, and several partitions may share a row.
        depths.append(fill(order[::-1], extents(order), PARTITIONS, balanced=False))
    depths = with_seated(kernel, depths, deep)
    return [
        Search(kernel, budget, (stationary, moving), depth, order, lanes)
        for stationary, moving in (args, args[::-1])
        if all(axis in op.over or axis not in kernel.window_axes for axis in kernel.axes_of[stationary])
        for lanes in _lane_choices(kernel, own_axes(kernel, stationary, moving), main_index(kernel, stationary))
        for depth in depths
    ]


def propose(kernel: Kernel, budget: Budget) -> Iterator[ContractionPlan]:
    best = math.inf
    for search in sorted(searches(kernel, budget), key=lambda search: search.work.tensor_ns):
        if duration(search.work) < best:
            plans = sorted(search.plans(), key=lambda plan: plan.estimated_ns)[:4]
            best = min([best, *(plan.estimated_ns for plan in plans)])
            yield from plans


def with_seated(kernel: Kernel, choices: list[Lanes], axes: list[Axis]) -> list[Lanes]:
    """`choices`, and the lanes among `axes` that some operand in SBUF already has."""
    seated = [lanes for lanes in seated_lanes(kernel) if lanes and all(axis in axes for axis in lanes)]
    return [dict(items) for items in dict.fromkeys(tuple(lanes.items()) for lanes in (*seated, *choices))]


def _lane_choices(kernel: Kernel, own: list[Axis], loaded: Affine | None) -> list[Lanes]:
    """Short inner axes may be better walked than spread, where the output interleaves them with the other side's."""
    inner, outer = pick_lanes(own, extents(own)), pick_lanes(own[::-1], extents(own))
    interleaved = outer.keys() != inner.keys() and own[0].extent < INTERLEAVED_EXTENT
    by_rows = loaded is not None and any(axis not in loaded.terms for axis in outer)
    choices = [inner, outer] if interleaved or by_rows else [inner]
    if own[1:] and own[0].extent < INTERLEAVED_EXTENT and own[0] in outer and _is_between(kernel, *own[:2]):
        choices.append(pick_lanes(own[1:], extents(own)))
    if loaded and own[2:]:
        choices.append(pick_lanes(by_stride(own, loaded), extents(own)))
    return with_seated(kernel, choices, own)


def _is_between(kernel: Kernel, inner: Axis, outer: Axis) -> bool:
    """Whether the result is contiguous along `inner`, and has some other axis between the two."""
    strides = kernel.stores[-1].index.terms
    return strides.get(inner) == 1 and strides.get(outer, 0) > inner.extent


def _layers(kernel: Kernel, tile: Sizes) -> Sizes:
    """Images that lie one above another in a home. A block with fewer would still have to fetch them all."""
    return {axis: size for lanes in seated_lanes(kernel) for axis, size in lanes.items() if axis not in tile}


def _interleaves(index: Affine, batch: list[Axis], others: list[Axis]) -> bool:
    """Whether a batch axis lies inside the matrices in memory, so that small blocks of them gain by spanning it."""
    widest = max((index.terms.get(axis, 0) for axis in others), default=0)
    return any(0 < index.terms.get(axis, 0) < widest for axis in batch)


class _Side(NamedTuple):
    """A block of one operand."""

    sizes: Sizes
    count: int  # type: ignore[assignment]
    cost: Cost


class Search:
    """Block sizes, for one choice of what lies on the partitions."""

    def __init__(
        self, kernel: Kernel, budget: Budget, operands: tuple[int, int], depth: Lanes, deep: list[Axis], lanes: Lanes
    ) -> None:
        self.kernel, self.budget, self.operands = kernel, budget, operands
        self.depth, self.deep, self.lanes = depth, deep, lanes
        self.tiles = tiles_of(kernel, budget, operands, depth, lanes)
        self.work = self.tiles.work
        is_depthwise = kernel.kind is Kind.CONVOLUTION and not all(self.tiles.own) and bool(self.tiles.batch)
        self.is_thin = self.tiles.fill < THIN_PRODUCT or is_depthwise
        """Whether it fills so little of the array that the Vector engine may be quicker."""
        stores = not all(kernel.operands[operand].home for operand in kernel.written)
        self.loads_wait = stores and (gathers(kernel) or not budget.target.hardware_dge)
        """Whether loads queue behind stores, so that an inner loop's first cannot start until the last has ended."""
        self._outputs: dict[tuple[int, ...], Cost] = {}

    def sketch(self) -> Cost:
        """As if one block held everything."""
        everything = extents(self.kernel.axes)
        cost = self.work.plus(block_cost(self.kernel, self.tiles.loads, everything, self.lanes, self.budget))
        return cost.plus(self._staging(0, everything | self.tiles.summed)).plus(
            self._staging(1, everything | self.tiles.summed)
        )

    def _staging(self, side: int, sizes: Sizes) -> Cost:
        streamed = tuple(self.tiles.free if side else self.lanes)
        return staging_cost(self.kernel, self.operands[side], sizes, self.depth, self.budget, streamed)

    def plans(self) -> Iterator[ContractionPlan]:
        """Whole sums where they fit, since a partial sum costs Vector a pass. Otherwise the deepest blocks that do."""
        found = 0
        for summed in reversed(ladder(self.deep, self.depth)):
            plans = list(self._with_depth(self.tiles.summed | summed))
            yield from plans
            if plans:
                found += 1
                good_enough = min(plan.estimated_ns for plan in plans) < NEAR_THE_FLOOR * duration(self.work)
                if good_enough or found > self.budget.optlevel or volume(summed) <= SHALLOW_SUM:
                    return

    def _sides(self, side: int, shared: Sizes, blocks: list[Sizes]) -> list[_Side]:
        sides = []
        for sizes in blocks:
            cost = self._staging(side, shared | sizes)
            if cost.room > self.budget.sbuf_bytes * OPERAND_ROOM:
                break
            sides.append(_Side(sizes, tile_count(extents(sizes), sizes), cost))
        return sides

    def _with_depth(self, summed: Sizes) -> Iterator[ContractionPlan]:
        least = _layers(self.kernel, self.tiles.tile) | self.tiles.least
        ladders = [ladder(sorted(own, key=lambda axis: axis not in self.tiles.tile), least) for own in self.tiles.own]
        indices = [self.kernel.stores[-1].index, *(main_index(self.kernel, operand) for operand in self.operands)]
        scattered = any(
            index and _interleaves(index, self.tiles.batch, [*self.tiles.own[0], *self.tiles.own[1]])
            for index in indices
        )
        for rung, batch in enumerate(ladder(self.tiles.batch, self.tiles.least)):
            options = [
                self._sides(side, summed | batch, blocks[-1:] if rung and not scattered else blocks)
                for side, blocks in enumerate(ladders)
            ]
            pairs = [
                pair
                for one, other in itertools.product(*options)
                if one.cost.room + other.cost.room < self.budget.sbuf_bytes
                for pair in ((one, other), (other, one))
            ]
            if not pairs:
                return
            # The output's cost only adds, so a pair that is already slower without it need not be priced.
            bounds = [self._price(batch, summed, *pair, Cost())[0] for pair in pairs]
            best = math.inf
            for bound, (resident, sweeping) in sorted(zip(bounds, pairs, strict=True), key=lambda each: each[0]):
                if bound >= best:
                    break
                block = dict(reversed((sweeping.sizes | resident.sizes | batch).items()))
                time, sweep = self._price(batch, summed, resident, sweeping, self._output(block))
                if time < best:
                    best = time
                    yield ContractionPlan(
                        kernel=self.kernel,
                        stationary=self.operands[0],
                        moving=self.operands[1],
                        depth=self.depth,
                        lanes=self.lanes,
                        free=self.tiles.free,
                        sharing=self.tiles.sharing_in(block),
                        item=block | sweep,
                        block=block,
                        summed_block=summed,
                        estimated_ns=time,
                    )

    def _output(self, block: Sizes) -> Cost:
        kernel, key = self.kernel, tuple(block[axis] for axis in self.kernel.axes)
        if key not in self._outputs:
            cost = block_cost(kernel, (), block, self.lanes, self.budget)
            cost = cost.plus(Cost(sbuf_bytes=DType.F32.bytes * volume(self.tiles.free) * self.tiles.passes))
            for number in self.tiles.loads:
                share = SMALL_LOAD_SHARE if is_small(kernel.axes_of[number], extents(kernel.axes), self.lanes) else 1
                cost = cost.plus(fetch_cost(kernel, number, block, self.lanes, self.budget), share)
            self._outputs[key] = cost
        return self._outputs[key]

    def _unshared_ns(self, block: Sizes, tiles: int) -> float:
        """What is lost if a block cannot always find enough of its tiles to share."""
        abreast, in_a_bank, *_ = self.tiles.sharing
        if not in_a_bank:
            return self.work.tensor_ns * (-tiles % abreast) / tiles
        wanted, found = (
            tile_count(each, self.tiles.tile) for each in (in_a_bank, self.tiles.sharing_in(block).in_a_bank)
        )
        more = tile_count(extents(self.kernel.axes), self.tiles.tile) * (1 / found - 1 / wanted)
        return more * self.tiles.passes * pass_ns(1, self.budget.target)

    def _price(
        self, batch: Sizes, summed: Sizes, resident: _Side, sweeping: _Side, output: Cost
    ) -> tuple[float, Sizes]:
        """The time of a plan, and how much of the sweep one point of its grid takes."""
        budget = self.budget
        rounds = tile_count(self.tiles.summed, summed)
        tiles = tile_count(batch | resident.sizes | sweeping.sizes, self.tiles.tile)
        length = tiles * (self.tiles.matmuls * tile_count(summed, self.depth) + 2 * self.tiles.passes)
        length += output.instructions + sweeping.cost.instructions
        partial_sums = DType.F32.bytes * tiles * volume(self.tiles.free) if rounds > 1 else 0
        spare = budget.sbuf_bytes - resident.cost.room - sweeping.cost.room - output.room - partial_sums
        allowance = budget.block_instructions - resident.cost.instructions
        if spare < 0 or length > allowance:
            return math.inf, {}

        counts = {axis: ceil_div(axis.extent, size) for axis, size in sweeping.sizes.items()}
        together = fill(list(counts), counts, allowance // length if rounds == 1 else 1, len(counts))
        outer = tile_count(extents(batch), batch) * resident.count
        points, blocks = outer * tile_count(counts, together), outer * sweeping.count
        hoisted = rounds == 1 and outer == resident.count
        streams = (
            (output, blocks),
            (sweeping.cost, 1 if hoisted and sweeping.count == 1 else blocks * rounds),
            (resident.cost, 1 if hoisted and resident.count == 1 else points * rounds),
        )
        total = self.work.plus(self.tiles.eviction, rounds) if rounds > 1 else self.work
        waiting = self._unshared_ns(batch | resident.sizes | sweeping.sizes, tiles)
        if self.loads_wait and (rounds > 1 or sweeping.count > 1):
            inner_loops = points if rounds == 1 else blocks
            first_ns = sweeping.cost.dma_ns + (resident.cost.dma_ns if rounds > 1 else 0)
            waiting += (inner_loops - 1) * (first_ns and first_ns + budget.target.dma_latency_ns)
        for cost, times in streams:
            total = total.plus(cost, times)
            waiting += _lead_ns(cost)
            if times > 1 and cost.sbuf_bytes:
                waiting += (times - 1) * _stall_ns(cost, spare, budget)
                spare = max(0, spare - cost.sbuf_bytes)
        sweep = {axis: min(axis.extent, size * together.get(axis, 1)) for axis, size in sweeping.sizes.items()}
        return duration(total) + waiting, sweep


def _lead_ns(block: Cost) -> float:
    """How long the Tensor engine idles for the first block. It works on a transposition meanwhile."""
    if not block.tensor_ns:
        return block.serial_ns
    return block.dma_ns + max(0.0, VECTOR_SHARE * block.vector_ns - block.tensor_ns)


def _stall_ns(block: Cost, spare: int, budget: Budget) -> float:
    """What the matmuls wait for the next block, which can only move meanwhile if it has room of its own."""
    if block.sbuf_bytes <= spare:
        return 0
    return block.dma_ns + budget.target.dma_latency_ns if block.dma_ns else block.serial_ns
