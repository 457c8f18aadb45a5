"""Proposes which operand of a contraction is stationary, which stays resident, and how large their blocks are."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ranvier.base.affine import Affine, ceil_div
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Axis, Contract, Kernel, Load
from ranvier.schedule.contraction import ContractionPlan
from ranvier.schedule.estimate import (
    INSTRUCTION_CYCLES,
    applied,
    duration,
    fetch_cost,
    fetched,
    share_of_busiest_core,
    staging_cost,
    store_cost,
)
from ranvier.schedule.evaluate import is_small
from ranvier.schedule.plan import Machine
from ranvier.schedule.routes import Cost
from ranvier.schedule.tiles import (
    Lanes,
    Sizes,
    by_stride,
    extents,
    fill,
    ladder,
    pick_lanes,
    tile_count,
    volume,
)
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS

MATMUL_MIN_CYCLES = 64


def main_index(kernel: Kernel, number: int) -> Affine | None:
    """The index of the largest tensor beneath a value whose order in HBM is not ours to choose."""
    ops = [kernel.values[source].op for source in kernel.reach(number)]
    indices = [op.index for op in ops if isinstance(op, Load) and not kernel.operands[op.operand].packable]
    return max(indices, key=lambda index: volume(extents(index.terms)), default=None)


def matmul_cycles(sizes: Sizes, lanes: Lanes, free: Sizes, dtype: DType, machine: Machine) -> float:
    """For all of `sizes`, given the axes that lie across partitions on either side, and the moving tile."""
    columns = {axis: sizes[axis] for axis in free}
    tiles = tile_count(columns, free)
    cycles = max(MATMUL_MIN_CYCLES, volume(columns) / tiles) * tile_count(sizes, lanes | free)
    return cycles * (4 if dtype is DType.F32 and not machine.tfloat else 1)


def propose(kernel: Kernel, machine: Machine) -> Iterator[ContractionPlan]:
    (number,) = kernel.reductions
    op, args, _ = kernel.values[number]
    assert isinstance(op, Contract)
    indices = [main_index(kernel, arg) or Affine() for arg in args]
    deep = [axis for axis in op.over if axis not in kernel.window_axes]
    order = by_stride(deep, max(indices, key=lambda index: volume(extents(index.terms))))
    depths = [fill(order[first:], extents(order), PARTITIONS, balanced=False) for first in range(max(1, len(order)))]
    fewest = min(tile_count(extents(order), depth) for depth in depths)
    depths = [depth for depth in depths if tile_count(extents(order), depth) <= 4 * fewest][: 1 + machine.optlevel]
    searches = [
        _Search(kernel, machine, stationary, moving, depth, order, lanes)
        for stationary, moving in (args, args[::-1])
        if all(axis in op.over or axis not in kernel.window_axes for axis in kernel.axes_of[stationary])
        for lanes in _lane_choices(_own_axes(kernel, stationary, moving))
        for depth in depths
    ]
    best = math.inf
    for search in sorted(searches, key=lambda search: search.work.tensor_cycles):
        if duration(search.work, machine) < best * machine.cores:
            plans = sorted(search.plans(), key=lambda plan: plan.estimated_ns)[:4]
            best = min([best, *(plan.estimated_ns for plan in plans)])
            yield from plans


def _own_axes(kernel: Kernel, operand: int, other: int) -> list[Axis]:
    """The output's axes that only `operand` varies along, innermost in memory first."""
    mine, theirs = kernel.axes_of[operand], kernel.axes_of[other]
    return by_stride([axis for axis in kernel.axes if axis in mine and axis not in theirs], kernel.stores[-1].index)


def _lane_choices(own: list[Axis]) -> list[Lanes]:
    """Short inner axes may be better walked than spread, where the output interleaves them with the other side's."""
    inner, outer = pick_lanes(own, extents(own)), pick_lanes(own[::-1], extents(own))
    return [inner, outer] if outer.keys() != inner.keys() and own[0].extent < 16 else [inner]


def _interleaves(index: Affine, batch: list[Axis], others: list[Axis]) -> bool:
    """Whether a batch axis lies inside the matrices in memory, so that small blocks of them gain by spanning it."""
    return bool(batch and others) and index.terms[batch[0]] < max(index.terms[axis] for axis in others)


class _Side(NamedTuple):
    """A block of one operand."""

    sizes: Sizes
    count: int  # type: ignore[assignment]
    cost: Cost


class _Search:
    """Block sizes, for one choice of what lies on the partitions."""

    def __init__(
        self,
        kernel: Kernel,
        machine: Machine,
        stationary: int,
        moving: int,
        depth: Lanes,
        deep: list[Axis],
        lanes: Lanes,
    ) -> None:
        self.kernel, self.machine, self.operands, self.depth, self.deep = (
            kernel,
            machine,
            (stationary, moving),
            depth,
            deep,
        )
        op = kernel.values[kernel.reductions[0]].op
        assert isinstance(op, Contract)
        self.summed = extents(op.over)
        output = kernel.stores[-1].index
        mine, theirs = kernel.axes_of[stationary], kernel.axes_of[moving]
        self.own = _own_axes(kernel, stationary, moving), _own_axes(kernel, moving, stationary)
        self.batch = by_stride([axis for axis in kernel.axes if (axis in mine) == (axis in theirs)], output)
        self.lanes = lanes
        self.free = fill(self.own[1], extents(self.own[1]), MATMUL_MOVING_MAX)
        self.tile = self.lanes | self.free
        results = [store.value for store in kernel.stores]
        self.loads = fetched(kernel, results)
        self.steps = max(1, ceil_div(len(applied(kernel, results)), 2))
        everything = extents(kernel.axes)
        dtype = kernel.values[moving].dtype
        self.eviction = tile_count(everything, self.tile) * (volume(self.free) + INSTRUCTION_CYCLES)
        tensor = matmul_cycles(everything | self.summed, self.lanes | depth, self.free, dtype, machine)
        self.work = Cost(0, tensor, self.steps * self.eviction)
        self._outputs: dict[tuple[int, ...], Cost] = {}

    def plans(self) -> Iterator[ContractionPlan]:
        """Whole sums where they fit, since a partial sum costs Vector a pass. Otherwise the deepest blocks that do."""
        found = 0
        for summed in reversed(ladder(self.deep, self.depth)):
            plans = list(self._with_depth(self.summed | summed))
            yield from plans
            if plans:
                found += 1
                quickest = min(plan.estimated_ns for plan in plans) * self.machine.cores
                if quickest < 1.15 * duration(self.work, self.machine) or found > self.machine.optlevel:
                    return
                if volume(summed) <= 8 * PARTITIONS:
                    return

    def _sides(self, side: int, shared: Sizes, blocks: list[Sizes]) -> list[_Side]:
        sides = []
        for sizes in blocks:
            cost = staging_cost(self.kernel, self.operands[side], shared | sizes, self.depth, self.machine)
            if cost.sbuf_bytes > self.machine.sbuf_bytes * 0.6:
                break
            sides.append(_Side(sizes, tile_count(extents(sizes), sizes), cost))
        return sides

    def _with_depth(self, summed: Sizes) -> Iterator[ContractionPlan]:
        ladders = [ladder(own, self.tile) for own in self.own]
        scattered = _interleaves(self.kernel.stores[-1].index, self.batch, [*self.own[0], *self.own[1]])
        for rung, batch in enumerate(ladder(self.batch, {})):
            options = [
                self._sides(side, summed | batch, blocks[-1:] if rung and not scattered else blocks)
                for side, blocks in enumerate(ladders)
            ]
            candidates = []
            for pair in itertools.product(*options):
                if pair[0].cost.sbuf_bytes + pair[1].cost.sbuf_bytes < self.machine.sbuf_bytes:
                    candidates += [self._price(batch, summed, a, b, Cost())[:2] for a, b in (pair, pair[::-1])]
            if not candidates:
                return
            # The output's cost only adds, so a pair that is already slower without it need not be priced.
            best = math.inf
            for bound, (resident, sweeping) in sorted(candidates, key=lambda candidate: candidate[0]):
                if bound >= best:
                    break
                output = self._output(batch | resident.sizes | sweeping.sizes)
                time, _, item = self._price(batch, summed, resident, sweeping, output)
                if time < best:
                    best = time
                    block = dict(reversed((sweeping.sizes | resident.sizes | batch).items()))
                    yield ContractionPlan(
                        self.kernel,
                        *self.operands,
                        self.depth,
                        self.lanes,
                        self.free,
                        block | item,
                        block,
                        summed,
                        time,
                    )

    def _output(self, block: Sizes) -> Cost:
        key = tuple(block[axis] for axis in self.kernel.axes)
        if key not in self._outputs:
            cost = Cost(sbuf_bytes=4 * volume(self.free) * self.steps)
            for number in self.loads:
                small = is_small(self.kernel.axes_of[number], extents(self.kernel.axes), self.lanes)
                cost = cost.plus(fetch_cost(self.kernel, number, block, self.lanes, self.machine), 0.1 if small else 1)
            for store in self.kernel.stores:
                cost = cost.plus(store_cost(self.kernel, store, block, self.lanes, self.machine))
            self._outputs[key] = cost
        return self._outputs[key]

    def _price(
        self, batch: Sizes, summed: Sizes, resident: _Side, sweeping: _Side, output: Cost
    ) -> tuple[float, tuple[_Side, _Side], Sizes]:
        """The time of a plan, and how much of the sweep one point of its grid takes."""
        machine = self.machine
        block = batch | resident.sizes | sweeping.sizes
        passes = tile_count(self.summed, summed)
        tiles = tile_count(block, self.tile)
        length = tiles * (tile_count(summed, self.depth) + 2 * self.steps) + output.instructions
        length += sweeping.cost.instructions
        sums = 4 * tiles * volume(self.free) * (passes > 1)
        room = resident.cost.sbuf_bytes + sweeping.cost.sbuf_bytes + output.sbuf_bytes + sums
        allowance = machine.block_instructions - resident.cost.instructions
        if room > machine.sbuf_bytes or length > allowance:
            return math.inf, (resident, sweeping), {}

        outer = tile_count(extents(batch), batch) * resident.count
        at_once = 1 if passes > 1 else allowance // length
        if outer % machine.cores and outer < 8:
            at_once = min(at_once, ceil_div(sweeping.count, machine.cores))
        counts = {axis: ceil_div(axis.extent, size) for axis, size in sweeping.sizes.items()}
        group = fill(list(counts), counts, at_once, len(counts))
        groups = tile_count(counts, group)
        items, blocks = outer * groups, outer * sweeping.count
        busiest = share_of_busiest_core(items, machine)
        constant = passes == 1 and outer == resident.count

        total = self.work.plus(output, blocks).plus(Cost(vector_cycles=self.eviction), passes * (passes > 1))
        resident_loads = 1 / busiest if constant and resident.count == 1 else items * passes
        sweeping_loads = 1 / busiest if constant and sweeping.count == 1 else blocks * passes
        total = total.plus(resident.cost, resident_loads).plus(sweeping.cost, sweeping_loads)
        waiting = 2 * machine.target.dma_latency_ns + resident.cost.dma_ns + sweeping.cost.dma_ns + output.dma_ns
        spare = machine.sbuf_bytes - room
        for cost, loads in (output, blocks), (sweeping.cost, sweeping_loads), (resident.cost, resident_loads):
            later = max(0, loads * busiest - 1)
            if later and cost.sbuf_bytes > spare:
                waiting += later * (cost.dma_ns + machine.target.dma_latency_ns) * (1 - spare / cost.sbuf_bytes / 2)
            spare = max(0, spare - cost.sbuf_bytes * bool(later))
        item = {axis: min(axis.extent, size * group.get(axis, 1)) for axis, size in sweeping.sizes.items()}
        return duration(total, machine) * busiest + waiting, (resident, sweeping), item
