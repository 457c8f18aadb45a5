"""What one strip of a narrow convolution costs."""

from typing import NamedTuple

from ranvier.base.affine import ZERO, ceil_div
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Kernel
from ranvier.schedule.builder.halo import halo_sizes
from ranvier.schedule.cost import VECTOR_SHARE, Cost, pass_ns, product_ns, transfers_ns
from ranvier.schedule.estimate import STEPS_IN_A_PASS, applied, block_cost, fetched, staging_cost
from ranvier.schedule.narrow.image import reaches, row_pitch
from ranvier.schedule.narrow.layer import Layer
from ranvier.schedule.narrow.strips import Sharing, moving_tile, pools_at_once
from ranvier.schedule.plan import Budget
from ranvier.schedule.routes import can_start
from ranvier.schedule.tiles import Sizes, Span, extents, tile_count, volume
from ranvier.target import PATTERN_STRIDE_MAX, cycles

STAGING_INSTRUCTIONS = 5


class StripCost(NamedTuple):
    total: Cost
    matmuls_ns: float
    """Those of the other strips of its round run meanwhile."""
    waiting_ns: float
    """To arrive and to leave, which for the first and the last round nothing hides."""
    transfers: tuple[int, int]
    """Loads, and stores."""


def strip_cost(layer: Layer, sharing: Sharing, group: Sizes, groups: int, at_once: int, budget: Budget) -> StripCost:
    kernel, target, lines = layer.kernel, budget.target, layer.lines(group)
    tile, dtype = moving_tile(lines), kernel.values[layer.weights].dtype
    slabs, steps = tile_count(extents(layer.features), layer.lanes), volume(sharing.steps(layer))
    tiles, places = slabs * tile_count(lines, tile), layer.rows.place
    arriving = _arriving(layer, sharing, layer.lines(group | {places: groups * group[places]}), at_once, budget)
    leaving, stores = _leaving(layer, sharing, group, groups, budget)
    total = arriving.plus(leaving, slabs)

    # An activation does up to three steps. Scalar shares those, but only Vector pools and moves between partitions.
    passes = max(1, ceil_div(len(applied(kernel, [layer.evicted])) - 1, STEPS_IN_A_PASS))
    evicting_ns = passes * tiles * pass_ns(volume(tile), target)
    total.vector_ns = max(total.vector_ns, (total.vector_ns + evicting_ns) / 2) / VECTOR_SHARE
    total.instructions = (
        arriving.instructions + slabs * leaving.instructions + tiles * (steps * groups + 2 * passes + 1)
    )
    total.fetched_bytes = 2 * steps * sharing.repeats * volume(extents(layer.features)) * dtype.bytes

    size = volume(layer.depth(sharing.stacked)), sharing.repeats * sharing.features, volume(tile)
    each_ns = product_ns(*size, target, fp32=dtype is DType.F32 and not budget.tfloat)
    opening_ns = sharing.is_opened(layer) * product_ns(*size, target, fp32=False)
    matmuls_ns = tiles * (steps * min(groups, sharing.overlaid) * each_ns + opening_ns)
    return StripCost(total, matmuls_ns, arriving.serial_ns + leaving.serial_ns, (bool(arriving.dma_ns), slabs * stores))


def _arriving(layer: Layer, sharing: Sharing, lines: Sizes, at_once: int, budget: Budget) -> Cost:
    kernel, target, load = layer.kernel, budget.target, layer.plain_load
    dtype, edge_ns = kernel.values[layer.image].dtype, pass_ns(lines[layer.rows.line], target, narrow=True)
    if load is None:
        sizes = dict.fromkeys(layer.batch, 1) | layer.depth(len(layer.sides)) | lines
        padded = halo_sizes(layer.halo, sizes)
        inside = sizes | {inner: min(inner.extent, size) for inner, size in padded.items()}
        elements = volume(padded)
        cost = staging_cost(kernel, layer.image, inside, layer.depth(0), budget)
        cost = cost.plus(Cost(vector_ns=_copy_ns(elements, dtype, budget) + 3 * edge_ns))
    else:
        rows, columns = reaches(layer, sharing.stacked, *(Span(ZERO, size) for size in lines.values()))
        pitch, run = row_pitch(load, rows, columns)
        elements = rows.size * pitch
        count, run = (
            (1, elements) if run == pitch == load.index.terms[layer.rows.inner] * rows.step else (rows.size, run)
        )
        moving = cycles.Transfer(volume(layer.depth(sharing.stacked)), count, run * dtype.bytes)
        engine_ns, hbm_ns = cycles.transfer_occupancy(moving, target)
        cost = Cost(
            max(engine_ns / at_once, budget.cores * hbm_ns), vector_ns=2 * edge_ns * bool(layer.columns.window.low)
        )
    room = _room(elements, dtype, budget)
    if layer.rounds_to_tfloat(budget):
        cost = cost.plus(Cost(vector_ns=_copy_ns(elements, dtype, budget), sbuf_bytes=room))
    return cost.plus(Cost(sbuf_bytes=room, instructions=STAGING_INSTRUCTIONS))


def _leaving(layer: Layer, sharing: Sharing, group: Sizes, groups: int, budget: Budget) -> tuple[Cost, int]:
    """Once it has left PSUM. Also gives the number of transfers."""
    kernel, target, (rows, columns) = layer.kernel, budget.target, group.values()
    evicted, dtype = (kernel.values[number].dtype for number in (layer.evicted, layer.by_channel))
    cost, step_ns = Cost(sbuf_bytes=_room(volume(layer.lines(group)), evicted, budget)), pass_ns(rows * columns, target)
    if layer.is_pooled:
        parts = 1 if pools_at_once(layer, layer.lines(group)) else rows
        read = rows // parts * columns * layer.rows.pool.size * layer.columns.pool.size
        vector_ns = parts * _copy_ns(2 * read, evicted, budget) + _passes(kernel, layer.by_channel) * step_ns
        cost = cost.plus(Cost(vector_ns=vector_ns, sbuf_bytes=2 * rows * columns * dtype.bytes, instructions=parts + 4))
    if layer.leaves_at_once:
        transfers = 1 if sharing.is_dense else ceil_div(groups, sharing.overlaid)
        count, run = (
            (1, rows * columns) if kernel.stores[0].index.terms[layer.rows.place] == columns else (rows, columns)
        )
        dma_ns = transfers_ns(groups * sharing.features, count, run * dtype.bytes, 0, budget, storing=True)
        return cost.plus(Cost(dma_ns, instructions=transfers)), transfers
    results = [store.value for store in kernel.stores]
    loads = set(fetched(kernel, results)) - set(fetched(kernel, [layer.by_channel]))
    passes = sum(_passes(kernel, result, layer.by_channel) for result in results)
    each = block_cost(kernel, loads, dict.fromkeys(kernel.axes, 1) | layer.lanes | group, layer.lanes, budget)
    vector_ns, room = (
        _copy_ns(rows * columns, dtype, budget) + passes * step_ns,
        passes * rows * columns * DType.F32.bytes,
    )
    each = each.plus(Cost(vector_ns=vector_ns, sbuf_bytes=room, instructions=2 + 2 * passes))
    moved = sum(not can_start(sharing.first_partition(number), sharing.features) for number in range(groups))
    cost = cost.plus(Cost(moved * target.dma_latency_ns, instructions=(groups - 1) * each.instructions))
    return cost.plus(each, groups), groups * bool(each.dma_ns) + moved


def _copy_ns(elements: int, dtype: DType, budget: Budget) -> float:
    return pass_ns(elements * dtype.bytes // DType.BF16.bytes, budget.target, narrow=True)


def _room(elements: int, dtype: DType, budget: Budget) -> int:
    return elements * dtype.bytes if elements <= PATTERN_STRIDE_MAX else budget.target.sbuf_bytes


def _passes(kernel: Kernel, last: int, done: int | None = None) -> int:
    steps = set(applied(kernel, [last])) - set(applied(kernel, [] if done is None else [done]))
    return ceil_div(len(steps), STEPS_IN_A_PASS)
