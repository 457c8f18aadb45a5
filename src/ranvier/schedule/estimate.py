"""Prices a plan before it is built, closely enough to rank it against others."""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import lru_cache

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Apply, Axes, Axis, Halo, Kernel, Operand, Reduction, Reference, Store, by_skeleton
from ranvier.schedule.builder.evaluate import STAGING_TILE
from ranvier.schedule.builder.halo import halo_sizes
from ranvier.schedule.builder.steps import as_load
from ranvier.schedule.cost import IMPOSSIBLE, VECTOR_SHARE, Cost, pass_ns
from ranvier.schedule.packing import image_at, is_paired
from ranvier.schedule.plan import Budget
from ranvier.schedule.routes import at_home, packed, route, route_by_rows
from ranvier.schedule.seats import seat_of
from ranvier.schedule.tiles import Lanes, Pairs, Sizes, extents, tile_count

OVERLAP = 6
"""The power of the norm by which the engines' times combine. Two that are equally busy cost 12% more than one."""
TIE_BREAK = 0.002
"""Of two plans with one busiest engine, the one that leaves the others more idle wins."""
UNHIDDEN = 0.3
"""In a sketch, the share of the idler engines' time that is taken to show."""
EXPOSED = 1.5
"""Filling and draining the pipeline of a norm takes about as long as this many blocks."""
STEPS_IN_A_PASS = 2
PANEL_ELEMENTS_MAX = 65535
"""With no more than this in a panel, every count and stride fits its field of an access pattern."""


def fetched(kernel: Kernel, roots: Iterable[int]) -> list[int]:
    """The loads and halos that `roots` read, not looking into a reduction."""
    return _fetched(kernel, *roots)


@by_skeleton
def _fetched(kernel: Kernel, *roots: int) -> list[int]:
    pending, found = list(roots), {}
    while pending:
        number = pending.pop()
        if number not in found:
            op, args, _ = kernel.values[number]
            found[number] = isinstance(op, Halo) or as_load(kernel, number) is not None
            if not found[number] and not isinstance(op, Reduction):
                pending += args
    return sorted(number for number, is_fetch in found.items() if is_fetch)


def applied(kernel: Kernel, roots: Iterable[int]) -> list[int]:
    return _applied(kernel, *roots)


@by_skeleton
def _applied(kernel: Kernel, *roots: int) -> list[int]:
    reached = kernel.reach(*roots, stop=(Halo, *Reduction.__args__))
    return [number for number in reached if isinstance(kernel.values[number].op, Apply) and not as_load(kernel, number)]


def combines_tiles(kernel: Kernel, number: int, free: Collection[Axis]) -> bool:
    """Whether two of a step's arguments vary along the partitions' own length."""
    args, along = set(kernel.values[number].args), set(free)
    return len(args) > 1 and sum([not along.isdisjoint(kernel.axes_of[arg]) for arg in args]) > 1


def fetch_cost(kernel: Kernel, number: int, sizes: Sizes, lanes: Lanes, budget: Budget, streamed: Axes = ()) -> Cost:
    """One block of a load or a halo."""
    op, args, dtype = kernel.values[number]
    if isinstance(op, Halo):
        reach = halo_sizes(op, sizes)
        inside = sizes | {inner: min(inner.extent, size) for inner, size in reach.items()}
        padded = tile_count({axis: sizes[axis] for axis in kernel.axes_of[args[0]] if axis not in reach}, lanes)
        copying = _passes(padded * math.prod(reach.values()), dtype, 1, budget, narrow=dtype.bytes == 2)
        return staging_cost(kernel, args[0], inside, lanes, budget).plus(copying)
    load = as_load(kernel, number)
    assert load is not None
    if load.pitch:
        return route_by_rows(load.index, kernel.axes_of[args[0]], sizes, lanes, streamed, dtype, budget).cost
    cost = _moving(kernel, load, sizes, lanes, budget, streamed)
    if dtype is kernel.operands[load.operand].dtype:
        return cost
    return replace(cost, sbuf_bytes=cost.sbuf_bytes // 2)


def store_cost(kernel: Kernel, store: Store, sizes: Sizes, lanes: Lanes, budget: Budget) -> Cost:
    return _moving(kernel, store, sizes, lanes, budget)


def _moving(
    kernel: Kernel, reference: Reference, sizes: Sizes, lanes: Lanes, budget: Budget, streamed: Axes = ()
) -> Cost:
    operand, storing = kernel.operands[reference.operand], isinstance(reference, Store)
    if operand.packable:
        terms, across = reference.index.terms, tuple(lanes.items())
        form = tuple(terms.items()), reference.core_step, kernel.axes, across, streamed
        return _weight_cost(form, tuple(map(sizes.__getitem__, terms)), operand, budget)
    if seat := seat_of(kernel, reference):
        return at_home(seat, reference.index.terms, sizes, lanes, operand.dtype, budget, storing=storing)
    if operand.home:  # A plan has split an axis in a way that suits only some other home.
        return IMPOSSIBLE
    return route(reference.index, sizes, lanes, operand.dtype, budget, storing=storing).cost


@lru_cache(maxsize=8192)
def _weight_cost(
    form: tuple[Pairs, int, Axes, Pairs, Axes], block: tuple[int, ...], operand: Operand, budget: Budget
) -> Cost:
    """Placement asks again for each layout of the other operands. `block` has a size for each axis of the index."""
    terms, _, _, across, _ = form
    image, sizes, lanes = image_at(0, *form), dict(zip(dict(terms), block, strict=True)), dict(across)
    if not is_paired(operand, image, sizes, lanes):
        return packed(image, sizes, lanes, operand.dtype, budget)
    words = tile_count({axis: sizes[axis] for axis in image.order}, lanes) // DType.U32.bytes
    pairs = image.in_pairs()
    cost = packed(pairs, sizes | extents(pairs.order[-1:]), lanes, operand.dtype, budget)
    return cost.plus(_passes(words, DType.U32, 1, budget, narrow=True))


def staging_cost(kernel: Kernel, number: int, sizes: Sizes, lanes: Lanes, budget: Budget, streamed: Axes = ()) -> Cost:
    """One block of a matmul's operand, laid out in SBUF."""
    cost, dtype = Cost(), kernel.values[number].dtype
    for source in fetched(kernel, [number]):
        cost = cost.plus(fetch_cost(kernel, source, sizes, lanes, budget, streamed))
    steps = len(applied(kernel, [number]))
    if steps > STEPS_IN_A_PASS:
        cost = cost.plus(Cost(sbuf_bytes=DType.F32.bytes * STAGING_TILE))
    if steps or (budget.tfloat and dtype is DType.F32):
        elements = tile_count({axis: sizes[axis] for axis in kernel.axes_of[number]}, lanes)
        cost = cost.plus(_passes(elements, dtype, max(1, ceil_div(steps, STEPS_IN_A_PASS)), budget))
    return cost


def _passes(elements: int, dtype: DType, passes: int, budget: Budget, *, narrow: bool = False) -> Cost:
    """Fills a new panel."""
    room = elements * dtype.bytes if elements <= PANEL_ELEMENTS_MAX else budget.target.sbuf_bytes
    tiles = ceil_div(elements, STAGING_TILE)
    time = passes * tiles * pass_ns(elements // tiles, budget.target, narrow=narrow)
    return Cost(vector_ns=time, sbuf_bytes=room, instructions=passes * (4 + 2 * tiles))


def duration(total: Cost) -> float:
    """A soft maximum: an engine with time to spare costs nearly nothing, and two that are both busy get in the way."""
    dma, tensor, vector = total.dma_ns, total.tensor_ns, VECTOR_SHARE * total.vector_ns
    norm: float = (dma**OVERLAP + tensor**OVERLAP + vector**OVERLAP) ** (1 / OVERLAP)
    return norm + TIE_BREAK * (dma + tensor + vector)


def roughly(cost: Cost) -> float:
    """The time of a sketch. It never falls as a cost is added to."""
    return (1 - UNHIDDEN) * duration(cost) + UNHIDDEN * cost.serial_ns


def block_cost(kernel: Kernel, loads: Iterable[int], sizes: Sizes, lanes: Lanes, budget: Budget) -> Cost:
    """One block of these loads, and of every store."""
    cost = Cost()
    for number in loads:
        cost = cost.plus(fetch_cost(kernel, number, sizes, lanes, budget))
    for store in kernel.stores:
        cost = cost.plus(store_cost(kernel, store, sizes, lanes, budget))
    return cost
