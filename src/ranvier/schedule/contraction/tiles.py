"""The tiles of a contraction, and what its matmuls and their leaving PSUM cost, whatever its blocks are."""

import math
from collections.abc import Hashable

from ranvier.base.affine import Affine, ceil_div
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Axis, Contract, Kernel, Load, Reference, by_kernel
from ranvier.schedule.contraction import ABREAST, Sharing, activation_argument, in_one_matmul
from ranvier.schedule.contraction.shallow import Tiling, hastened
from ranvier.schedule.cost import Cost, pass_ns, product_ns
from ranvier.schedule.estimate import STEPS_IN_A_PASS, applied, combines_tiles, fetched
from ranvier.schedule.plan import Budget
from ranvier.schedule.seats import seat_of
from ranvier.schedule.tiles import Lanes, Sizes, by_stride, extents, fill, tile_count, volume
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, PATTERN_FREE_DIMS, PSUM_BANK_BYTES, Target

COLUMNS_MAX = 2 * MATMUL_MOVING_MAX
"""Where a chip takes more than a bank of columns, wider tiles would leave too few banks to overlap with."""
SCATTERED_STRIDE = 4
ACTIVATED_TILES_MAX = 6
STEPS_ABREAST_MIN = 2
"""With fewer, leaving PSUM takes longer than the matmuls."""


@by_kernel
def main_index(kernel: Kernel, number: int) -> Affine | None:
    """The index of the largest tensor beneath a value whose order in HBM is not ours to choose."""
    ops = [kernel.values[source].op for source in kernel.reach(number)]
    indices = [op.index for op in ops if isinstance(op, Load) and not kernel.operands[op.operand].packable]
    return max(indices, key=lambda index: volume(extents(index.terms)), default=None)


def matmuls_ns(sizes: Sizes, depth: Lanes, lanes: Lanes, free: Sizes, dtype: DType, budget: Budget) -> float:
    """For all of `sizes`, given the axes that lie across partitions on either side, and the moving tile."""
    columns = {axis: sizes[axis] for axis in free}
    width = volume(columns) // tile_count(columns, free)
    each = product_ns(volume(depth), volume(lanes), width, budget.target, fp32=dtype is DType.F32 and not budget.tfloat)
    return each * tile_count(sizes, depth | lanes | free)


@by_kernel
def own_axes(kernel: Kernel, operand: int, other: int) -> list[Axis]:
    """The output's axes that only `operand` varies along, innermost in memory first."""
    mine, theirs = kernel.axes_of[operand], kernel.axes_of[other]
    return by_stride([axis for axis in kernel.axes if axis in mine and axis not in theirs], kernel.stores[-1].index)


def _streamed(order: list[Axis], limit: int) -> Sizes:
    """The innermost axes. Where an instruction can walk too few of them to fill a tile, it skips the shortest."""
    sizes = extents(order)
    tile = fill(order, sizes, limit)
    if len(order) > len(tile) == PATTERN_FREE_DIMS and 2 * volume(tile) <= limit:
        shorter = list(order)
        shorter.remove(min(order[1 : len(tile)], key=sizes.__getitem__))
        return max(tile, _streamed(shorter, limit), key=volume)
    return tile


def _passes(kernel: Kernel, steps: list[int], free: Sizes) -> int:
    """Instructions to take a tile out of PSUM. A step whose operands both vary along it needs one to itself."""
    tiles = sum(combines_tiles(kernel, step, free) for step in steps)
    return max(1, tiles + ceil_div(len(steps) - tiles, STEPS_IN_A_PASS))


def tiles_of(kernel: Kernel, budget: Budget, operands: tuple[int, int], depth: Lanes, lanes: Lanes) -> "Tiles":
    """Placement tries many layouts of the two factors, and those have no bearing on the tiles."""
    key = Tiles, _but_for_factors(kernel), operands, tuple(depth.items()), tuple(lanes.items())
    return kernel.skeleton.recall(
        (*key, budget.target, budget.tfloat, budget.in_a_relay), lambda: Tiles(kernel, budget, operands, depth, lanes)
    )


@by_kernel
def _but_for_factors(kernel: Kernel) -> Hashable:
    """All of a kernel but for its skeleton, and for where the loads that only the product reads lie."""
    after = kernel.reach(*[store.value for store in kernel.stores], stop=Contract)
    references: list[Reference] = [op for number in after if isinstance(op := kernel.values[number].op, Load)]
    references += kernel.stores
    return kernel.geometry, *kernel.halos, *references, *[kernel.operands[each.operand] for each in references]


class Tiles:
    """For one choice of what lies on the partitions. Kernels share these, so nobody may change one."""

    def __init__(self, kernel: Kernel, budget: Budget, operands: tuple[int, int], depth: Lanes, lanes: Lanes) -> None:
        self.operands, self.depth, self.lanes = operands, depth, lanes
        op = kernel.values[kernel.reductions[0]].op
        assert isinstance(op, Contract)
        self.summed = extents(op.over)
        stationary, moving = operands
        mine, theirs = kernel.axes_of[stationary], kernel.axes_of[moving]
        self.own = own_axes(kernel, stationary, moving), own_axes(kernel, moving, stationary)
        shared = [axis for axis in kernel.axes if (axis in mine) == (axis in theirs)]
        self.batch = by_stride(shared, kernel.stores[-1].index)
        free = _streamed(self.own[1], min(budget.target.matmul_moving_max, COLUMNS_MAX))
        steps = tile_count(self.summed, depth)
        self.free, hastening = hastened(
            Tiling(kernel, budget.target, steps, lanes, free, tuple(self.own[0]), tuple(self.own[1]), budget.in_a_relay)
        )
        self.tile = self.lanes | self.free
        self.least = dict(self.tile)
        """The smallest block that stores whole tiles of each home."""
        seats = [seat for store in kernel.stores if (seat := seat_of(kernel, store))]
        for axis, size in (pair for seat in seats for pair in seat.lanes.items()):
            self.least[axis] = math.lcm(size, self.least.get(axis, 1))
        results = [store.value for store in kernel.stores]
        self.loads = fetched(kernel, results)
        self.sharing = self._sharing(kernel, budget.target)
        if hastening and (hastening.stacked or self.sharing == Sharing()):
            self.sharing = hastening
        self.least |= {axis: math.lcm(size, self.least.get(axis, 1)) for axis, size in self.sharing.gathered.items()}
        if (several := max(self.sharing.turns, self.sharing.abreast * self.sharing.stacked)) > 1:
            axis = next((axis for axis in self.own[1] if self.free.get(axis, 1) < axis.extent), next(iter(self.free)))
            self.least[axis] = math.lcm(several * self.free.get(axis, 1), self.least.get(axis, 1))
        self.least = {axis: min(axis.extent, size) for axis, size in self.least.items()}
        leaving = self.tile | self.sharing.in_a_bank
        self.passes = _passes(kernel, applied(kernel, results), self.sharing.in_a_bank | self.free)
        everything = extents(kernel.axes)
        each_ns = pass_ns(tile_count(leaving, lanes), budget.target)
        innermost = next(reversed(self.free), None)
        if innermost and any(seat.strides.get(innermost, 0) > SCATTERED_STRIDE for seat in seats):
            each_ns *= 2
        if self.sharing.stacked:
            each_ns = each_ns / self.sharing.abreast + pass_ns(volume(self.free), budget.target, narrow=True)
        elif self.sharing.abreast > 1:
            each_ns *= 2 - 1 / self.sharing.abreast  # What lands on upper partitions is first copied down.
        self.eviction = Cost(vector_ns=tile_count(everything, leaving) * each_ns)
        streamed = in_one_matmul(self.free, budget.target)
        self.matmuls = tile_count(self.free, streamed)
        """For one step of one tile."""
        tensor_ns = matmuls_ns(everything | self.summed, depth, lanes, streamed, kernel.values[moving].dtype, budget)
        in_pairs = budget.target.double_row and all(kernel.values[each].dtype.bytes == 1 for each in operands)
        if in_pairs and steps > 1:
            tensor_ns /= 2
        if self.sharing.stacked and steps > 1:
            tensor_ns *= 1 + 1 / steps  # For the product that opens the bank.
        self.work = Cost(tensor_ns=tensor_ns / self.sharing.abreast).plus(self.eviction, self.passes)

    def _sharing(self, kernel: Kernel, target: Target) -> Sharing:
        steps, room = tile_count(self.summed, self.depth), PSUM_BANK_BYTES // DType.F32.bytes // volume(self.free)
        if steps == 1 and (together := self._several(room, extents(kernel.axes))):
            return Sharing(in_a_bank=together)
        narrow = all(kernel.values[operand].dtype.bytes == 2 for operand in self.operands)
        tiles = tile_count(extents(kernel.axes), self.tile)
        for abreast in ABREAST if narrow and steps >= STEPS_ABREAST_MIN else ():
            if max(volume(self.lanes), target.array_columns_min) * abreast <= PARTITIONS and tiles >= 2 * abreast:
                return Sharing(abreast)
        slow_to_start = target.costs.scalar_start_cycles > 2 * volume(self.free)
        if slow_to_start and (argument := activation_argument(kernel)) is not None:
            together = self._several(min(room, ACTIVATED_TILES_MAX), extents(kernel.axes))
            return Sharing(gathered=together, value=argument)
        # A single column from another kernel would have to be widened for each tile.
        if volume(self.free) == 1 and any(main_index(kernel, number) for number in self.loads):
            together = self._several(ACTIVATED_TILES_MAX, extents(kernel.axes))
            return Sharing(gathered=together, value=kernel.reductions[0])
        return Sharing()

    def _several(self, tiles: int, block: Sizes) -> Sizes:
        """Up to this many tiles of a block, along an axis that a single tile does not stream along."""
        counts = {axis: block[axis] // self.tile.get(axis, 1) for axis in (*self.own[0], *self.batch)}
        order = sorted(counts, key=lambda axis: -min(tiles, counts[axis]))
        together = fill(order, counts, tiles, most=min(2, PATTERN_FREE_DIMS - len(self.free)))
        return {axis: count * self.tile.get(axis, 1) for axis, count in together.items()}

    def sharing_in(self, block: Sizes) -> Sharing:
        if not self.sharing.in_a_bank:
            return self.sharing
        return Sharing(in_a_bank=self._several(tile_count(self.sharing.in_a_bank, self.tile), block))

    @property
    def fill(self) -> int:
        """How much of the array one matmul uses."""
        return volume(self.depth) * max(volume(self.lanes), volume(self.free))
