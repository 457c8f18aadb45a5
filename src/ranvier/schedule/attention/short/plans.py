"""Proposes how attention over short rows fills the partitions and the banks of PSUM."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ranvier.base.affine import Affine, ceil_div
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Axis, Kernel, Load, by_kernel
from ranvier.schedule.attention.biases import linear_form
from ranvier.schedule.attention.roles import Roles
from ranvier.schedule.attention.short import Part, ShortPlan
from ranvier.schedule.attention.short.costs import group_cost, group_count, keys_cost, queries_cost
from ranvier.schedule.attention.short.groups import BANKS, group_of
from ranvier.schedule.attention.short.packing import Packing
from ranvier.schedule.cost import Cost
from ranvier.schedule.estimate import duration
from ranvier.schedule.plan import Budget
from ranvier.schedule.seats import seat_of
from ranvier.schedule.tiles import Lanes, extents, fill, tile_count, volume
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, QUADRANT, Target

CENTRED_MAX = 96
"""Over a longer row, starting Scalar once for each takes less than a pass of Vector."""
DRAINED = 0.5
"""The share of a group for which the engines wait, at the ends of each block."""
CROWDING = 0.25
"""What a plan loses by needing twice the SBUF that there is, were each block to have a second buffer."""


def propose(kernel: Kernel, budget: Budget) -> Iterator[ShortPlan]:
    for choices in _arrangements(kernel, budget):
        priced = [[each for packing in some for each in _parts(packing, budget)] for some in choices]
        if all(priced):
            best = [min(some, key=lambda pair: pair[0]) for some in priced]
            yield ShortPlan(tuple(part for _, part in best), sum(time for time, _ in best))


def sketches(kernel: Kernel, budget: Budget) -> Iterator[Cost]:
    """As if one block held everything."""
    for choices in _arrangements(kernel, budget):
        for upright in {packing.upright for packing in choices[0]}:
            cost = Cost()
            for some in choices:
                packing = next(each for each in reversed(some) if upright or not each.upright)
                block = extents(packing.roles.kernel.axes)
                group = group_of(packing, block)
                cost = cost.plus(keys_cost(packing, block, budget)).plus(queries_cost(packing, block, budget))
                cost = cost.plus(group_cost(packing, group, budget), group_count(block, group))
            yield cost


def _arrangements(kernel: Kernel, budget: Budget) -> Iterator[list[list[Packing]]]:
    """Each covers the kernel with parts, and has some packings for each part."""
    target = budget.target
    if not (target.psum_holds_several_sums and target.exact_tensor_transpose):
        return
    roles = Roles(kernel)
    if not _is_short(roles, budget) or not (plain := _packings(roles, {}, target)):
        return
    if layers := _seated_layers(roles):
        layered = _layered(kernel, layers, target)
        yield layered if all(layered) else [plain]
        return
    yield [plain]
    if plain[-1].centres and (layers := _free_layers(roles)):
        layered = _layered(kernel, layers, target)
        if all(layered) and layered[0][-1].upright:
            yield [some[-1:] for some in layered]


def _layered(kernel: Kernel, layers: tuple[Axis, int], target: Target) -> list[list[Packing]]:
    return [_packings(Roles(part), extents(within), target) for part, within in _in_slabs(kernel, *layers)]


def _is_short(roles: Roles, budget: Budget) -> bool:
    kernel, scoring = roles.kernel, roles.scoring
    if scoring is None or roles.op.log_sums or len(roles.width) != 1 or not roles.lanes:
        return False
    (width,) = roles.width
    dtypes = {kernel.values[number].dtype for number in (scoring.queries, scoring.keys, roles.values)}
    if not dtypes <= {DType.BF16, DType.F16, *(() if budget.tfloat else (DType.F32,))}:
        return False
    is_in_place = any(isinstance(op, Load) and op.pitch for op, _, _ in kernel.values)
    one_step = tile_count(extents(scoring.summed), scoring.depth) == 1
    fits = 1 < volume(extents(roles.keys)) <= MATMUL_MOVING_MAX and width.extent < MATMUL_MOVING_MAX
    return one_step and fits and not is_in_place and {width, *roles.keys} <= set(kernel.axes_of[roles.values])


def _seated_layers(roles: Roles) -> tuple[Axis, int] | None:
    """An axis of heads, and how many of them lie one above another where the queries and the keys are at home."""
    kernel, scoring = roles.kernel, roles.scoring
    assert scoring is not None
    loads = [kernel.values[each].op for each in kernel.reach(scoring.queries, scoring.keys)]
    seats = [seat_of(kernel, load) for load in loads if isinstance(load, Load)]
    lanes = {tuple(seat.lanes.items()) for seat in seats if seat}
    if len(lanes) != 1 or volume(scoring.depth) not in (QUADRANT, 2 * QUADRANT):
        return None
    (items,) = lanes
    has_heads = all(items and items[0][0] in kernel.axes_of[each] for each in (scoring.queries, scoring.keys))
    return items[0] if has_heads and items[1:] == tuple(scoring.depth.items()) else None


def _free_layers(roles: Roles) -> tuple[Axis, int] | None:
    """As `_seated_layers`, where their homes do not say: as many heads as fill the partitions, if no home disagrees."""
    kernel, scoring = roles.kernel, roles.scoring
    assert scoring is not None
    if volume(scoring.depth) not in (QUADRANT, 2 * QUADRANT):
        return None
    heads = [a for a in roles.heads if all(a in kernel.axes_of[each] for each in (scoring.queries, scoring.keys))]
    seated = roles.seated_heads()
    options = ({axis: min(axis.extent, PARTITIONS // volume(scoring.depth))} for axis in heads)
    return next((layers.popitem() for layers in options if not seated or seated == layers), None)


@by_kernel
def _in_slabs(kernel: Kernel, axis: Axis, size: int) -> list[tuple[Kernel, list[Axis]]]:
    """The kernel for whole slabs of `size` heads and for the rest, each with the axis that runs within a slab."""
    count, rest = divmod(axis.extent, size)
    within, slabs, tail = Axis(axis.name + "a", size), Axis(axis.name + "b", count), Axis(axis.name + "c", rest)
    parts = [(kernel.substitute({axis: Affine.of(slabs, size) + Affine.of(within)}), [within])]
    if rest:
        parts.append((kernel.substitute({axis: Affine.of(tail) + count * size}), [tail] if rest > 1 else []))
    return parts


def _packings(roles: Roles, layers: Lanes, target: Target) -> list[Packing]:
    """The last is as a rule the quickest, and stands for them all in a sketch."""
    form = linear_form(roles, target)
    if form is None:
        return []
    lanes, count = roles.lanes, volume(extents(roles.lanes))
    found = [Packing(roles, form, layers, {}, lanes)] if volume(lanes) % 2 == 0 or count == volume(lanes) else []
    height = QUADRANT if count <= QUADRANT else 2 * QUADRANT
    others = [axis for axis in (*roles.queries, *roles.heads) if axis not in lanes and axis not in layers]
    if others and 0 < count % PARTITIONS <= height and (count <= height or len(lanes) == 1):
        slots = PARTITIONS // height
        axis = min(others, key=lambda axis: (-axis.extent % slots / axis.extent, -axis.extent))
        queries = lanes if count <= height else dict.fromkeys(lanes, height)
        found.append(Packing(roles, form, layers, {axis: slots}, queries))
    is_tiny = volume(extents(roles.keys)) <= CENTRED_MAX and roles.kernel.values[roles.values].dtype is DType.BF16
    if not (found and is_tiny):
        return found
    found = [found[-1], replace(found[-1], centres=True)]
    width = volume(roles.width)
    if layers and count == volume(lanes) and width in (QUADRANT, 2 * QUADRANT) and volume(layers) * width <= PARTITIONS:
        found.append(replace(found[-1], upright=True))
    return found


def _parts(packing: Packing, budget: Budget) -> Iterator[tuple[float, Part]]:
    roles, least = packing.roles, packing.layers | packing.slots
    least = {axis: min(size, axis.extent) for axis, size in least.items()}
    seated = roles.seated_heads()
    least |= {axis: min(axis.extent, math.lcm(size, least.get(axis, 1))) for axis, size in seated.items()}
    for block in roles.blocks(least):
        per_keys, per_block = keys_cost(packing, block, budget), queries_cost(packing, block, budget)
        blocks = tile_count(extents(block), block)
        for items in dict.fromkeys(tuple(group_of(packing, block, banks + 1).items()) for banks in range(BANKS)):
            group = dict(items)
            per_group, groups = group_cost(packing, group, budget), tile_count({a: block[a] for a in group}, group)
            first = per_keys.plus(per_block).plus(per_group)
            instructions = first.instructions + groups * per_group.instructions
            if first.room > budget.sbuf_bytes or instructions > budget.block_instructions:
                return
            counts = {axis: ceil_div(axis.extent, block[axis]) for axis in roles.queries}
            together = fill(roles.queries, counts, budget.block_instructions // instructions, len(counts))
            item = {axis: min(axis.extent, size * together.get(axis, 1)) for axis, size in block.items()}
            total = Cost().plus(per_keys, tile_count(extents(item), item)).plus(per_block, blocks)
            total = total.plus(per_group, group_count(extents(block), group))
            crowding = max(0.0, (first.room + first.sbuf_bytes) / budget.sbuf_bytes - 1)
            waiting_ns = DRAINED * blocks * per_group.working_ns + first.dma_ns
            yield duration(total) * (1 + CROWDING * crowding) + waiting_ns, Part(packing, item, block, group)
