"""Proposes tiles and blocks for a norm whose statistics are compact."""

from collections.abc import Iterator
from typing import NamedTuple

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Apply
from ranvier.schedule.builder.steps import as_load, is_activation, skip_copies
from ranvier.schedule.columns.centring import CENTRED_SLABS_MAX, Centred, centred_norms
from ranvier.schedule.columns.compact import TILES_MAX, CompactPlan
from ranvier.schedule.columns.roles import Roles, roles_of
from ranvier.schedule.columns.slabs import Slabs
from ranvier.schedule.cost import VECTOR_SHARE, Cost, Streams, activation_ns, combining_ns, pass_ns, product_ns
from ranvier.schedule.estimate import EXPOSED, STEPS_IN_A_PASS, combines_tiles, duration
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import Sizes, even, extents, fill, tile_count, volume
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, PSUM_ELEMENTS_MAX, Target, cycles

SLABS_MAX = 6
"""Beside longer rows, broad statistics cost little too."""
BLOCK_MAX = 4096
"""In elements of a partition."""
IN_FLIGHT = 4
"""About so many blocks are in the pipeline at once."""
NEARLY_FULL = 0.75


class _Option(NamedTuple):
    tile: Sizes
    block: Sizes
    centred: tuple[Centred, ...]


def sketch(slabs: Slabs, budget: Budget) -> Cost | None:
    """As if one block moved everything."""
    roles = _roles(slabs, budget.target)
    if not roles:
        return None
    key = _whole_work, slabs.kernel.geometry, tuple(slabs.lanes.items()), tuple(slabs.order), budget.target
    work = slabs.kernel.skeleton.recall(key, lambda: _whole_work(slabs, roles, budget.target))
    return work.plus(slabs.moving_cost(extents(slabs.order), budget))


def _whole_work(slabs: Slabs, roles: Roles, target: Target) -> Cost:
    options = ((_work(slabs, roles, each, target), _block_count(slabs, each)) for each in _options(slabs))
    work, count = min(options, key=lambda pair: duration(pair[0]) * (pair[1] + EXPOSED))
    return Cost().plus(work, count)


def propose(slabs: Slabs, budget: Budget) -> Iterator[CompactPlan]:
    roles = _roles(slabs, budget.target)
    if not roles:
        return
    for option in _options(slabs):
        cost = _work(slabs, roles, option, budget.target).plus(slabs.moving_cost(option.block, budget))
        if IN_FLIGHT * cost.sbuf_bytes + cost.fetched_bytes <= budget.sbuf_bytes:
            blocks = _block_count(slabs, option) + (0 if budget.in_a_relay else EXPOSED)
            yield CompactPlan(slabs, roles, *option, blocks * duration(cost) + cost.dma_ns)


def _roles(slabs: Slabs, target: Target) -> Roles | None:
    suits = target.exact_tensor_transpose and target.psum_holds_several_sums and slabs.count <= SLABS_MAX
    return roles_of(slabs.kernel) if suits and _tile(slabs, MATMUL_MOVING_MAX) else None


def _block_count(slabs: Slabs, option: _Option) -> float:
    """A short one costs less than a whole one, but more than its share."""
    rows, (tile, block, _) = extents(slabs.order), option
    is_ragged = any(axis.extent % size for axis, size in tile.items())
    return (tile_count(rows, block) + volume(rows) / volume(block)) / 2 + is_ragged


def _options(slabs: Slabs) -> Iterator[_Option]:
    norms = centred_norms(slabs.kernel) if slabs.count <= CENTRED_SLABS_MAX else ()
    wide, narrow = (_tile(slabs, most) for most in (MATMUL_MOVING_MAX, MATMUL_MOVING_MAX // 2))
    pairs = [(wide, block) for block in _blocks(slabs, wide)]
    pairs += [(narrow, narrow)] if narrow and narrow != wide else []
    for tile, block in pairs:
        for centred in dict.fromkeys([(), norms]):
            yield _Option(tile, block, centred)


def _tile(slabs: Slabs, most: int) -> Sizes:
    """One that leaves no remainder, if that is nearly as large as any."""
    most = min(most, PSUM_ELEMENTS_MAX // slabs.count)
    tile = fill(slabs.order, extents(slabs.order), most, slabs.dims, balanced=False)
    for axis, size in list(tile.items())[:1]:
        dividing = (each for each in range(size, int(NEARLY_FULL * size), -1) if axis.extent % each == 0)
        tile[axis] = next(dividing, even(axis.extent, size))
    return tile


def _blocks(slabs: Slabs, tile: Sizes) -> Iterator[Sizes]:
    """Of tiles that follow one another in a dense panel."""
    yield tile
    axis, size = next(iter(tile.items()))
    if size == axis.extent:
        outer = [each for each in slabs.order if each not in tile and each.extent > 1]
        if not outer or len(tile) == slabs.dims:
            return
        axis, size = outer[0], 1
    for count in range(2, min(TILES_MAX, BLOCK_MAX // (slabs.count * volume(tile)), axis.extent // size) + 1):
        yield {axis: 0} | tile | {axis: count * size}


def _work(slabs: Slabs, roles: Roles, option: _Option, target: Target) -> Cost:
    """The arithmetic of one block."""
    tile, block, centred = option
    kernel, width, count = slabs.kernel, volume(tile), slabs.count
    tiles, height, elements = volume(block) // width, even(width, PARTITIONS), volume(block) * count
    turns, depth = tiles * ceil_div(width, height), volume(slabs.lanes)
    tensor_ns = vector_ns = scalar_ns = either_ns = 0.0
    room, by_feature = 0, []
    for number, (op, args, dtype) in enumerate(kernel.values):
        brought = roles.held.get(number, ())
        room += elements * dtype.bytes if number in roles.held else 0
        if number in kernel.reductions and number in roles.compact:
            tensor_ns += turns * count * product_ns(depth, height, 1, target, fp32=False)
        elif not isinstance(op, Apply) or as_load(kernel, number) or skip_copies(kernel, number) != number:
            continue
        elif any(number == norm.deviations for norm in centred):
            tensor_ns += tiles * count**2 * product_ns(depth, depth, width, target, fp32=False)
            either_ns += tiles * count * pass_ns(width, target)
        elif brought:
            vector_ns += tiles * pass_ns(count * width, target)
            for each in brought:
                if each in roles.compact:
                    tensor_ns += turns * product_ns(height, depth, height, target, fp32=True, transpose=True)
                else:
                    tensor_ns += tiles * slabs.summing_ns(kernel.values[each].args[0], width, target)
        elif number in roles.compact:
            vector_ns += pass_ns(turns, target) / STEPS_IN_A_PASS / 2
        elif number not in roles.wide:
            vector_ns += tiles * pass_ns(width, target) if kernel.use_counts[args[0]] > 1 else 0
        elif is_activation(op, args):
            scalar_ns += activation_ns(elements, target)
        elif combines_tiles(kernel, number, block):
            vector_ns += VECTOR_SHARE * combining_ns(elements, dtype, target)
        else:
            by_feature.append(dtype)
    for dtype in by_feature[::STEPS_IN_A_PASS]:
        tiles_of_one = (cycles.Tile(dtype.value),) * 2
        step = cycles.Stream("tensor_scalar", "vector", volume(block), tiles_of_one, reads_column=True)
        vector_ns += count * cycles.stream_ns(step, target)
    streams = Streams(vector_ns, scalar_ns, either_ns=either_ns, moved_ns=either_ns)
    return Cost(0, tensor_ns, streams.as_vector_ns(), room + elements * DType.BF16.bytes)
