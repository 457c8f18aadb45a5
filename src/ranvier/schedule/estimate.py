"""Prices a plan before it is built, closely enough to rank it against others."""

import math
from collections.abc import Iterable

from ranvier.base.affine import ceil_div
from ranvier.kernel.ir import Apply, Halo, Kernel, Reduction, Store
from ranvier.schedule.evaluate import STAGING_TILE, as_load
from ranvier.schedule.halo import halo_sizes
from ranvier.schedule.plan import Machine
from ranvier.schedule.routes import Cost, packed, route
from ranvier.schedule.tiles import Lanes, Sizes, tile_count
from ranvier.target import cycles

INSTRUCTION_CYCLES = cycles.SHORT_CYCLES
OVERLAP = 6
PANEL_ELEMENTS_MAX = 65535
"""With no more than this in a panel, every count and stride fits its field of an access pattern."""


def fetched(kernel: Kernel, roots: Iterable[int]) -> list[int]:
    """The loads and halos that `roots` read, not looking into a reduction."""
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
    reached = kernel.reach(*roots, stop=(Halo, *Reduction.__args__))
    return [number for number in reached if isinstance(kernel.values[number].op, Apply) and not as_load(kernel, number)]


def fetch_cost(kernel: Kernel, number: int, sizes: Sizes, lanes: Lanes, machine: Machine, matmul: bool = False) -> Cost:
    """One block of a load or a halo."""
    op, args, dtype = kernel.values[number]
    if isinstance(op, Halo):
        reach = halo_sizes(op, sizes)
        inside = sizes | {inner: min(inner.extent, size) for inner, size in reach.items()}
        padded = tile_count({axis: sizes[axis] for axis in kernel.axes_of[args[0]] if axis not in reach}, lanes)
        cost = staging_cost(kernel, args[0], inside, lanes, machine, matmul)
        return cost.plus(_room(padded * math.prod(reach.values()), dtype.bytes, passes=0.5))
    load = as_load(kernel, number)
    assert load is not None
    operand = kernel.operands[load.operand]
    if operand.packable:
        cost = packed(load.index, sizes, lanes, operand.dtype, machine.target)
    else:
        cost = route(load.index, sizes, lanes, operand.dtype, machine.target, for_matmul=matmul).cost
    return cost if dtype is operand.dtype else cost._replace(sbuf_bytes=cost.sbuf_bytes // 2)


def staging_cost(
    kernel: Kernel, number: int, sizes: Sizes, lanes: Lanes, machine: Machine, matmul: bool = True
) -> Cost:
    """One block of a value, laid out in SBUF."""
    cost = Cost()
    for source in fetched(kernel, [number]):
        cost = cost.plus(fetch_cost(kernel, source, sizes, lanes, machine, matmul))
    steps = len(applied(kernel, [number]))
    cost = cost.plus(Cost(sbuf_bytes=4 * STAGING_TILE * (steps > 2)))
    if steps or (machine.tfloat and matmul):
        elements = tile_count({axis: sizes[axis] for axis in kernel.axes_of[number]}, lanes)
        cost = cost.plus(_room(elements, kernel.values[number].dtype.bytes, passes=ceil_div(steps + 1, 3)))
    return cost


def _room(elements: int, item_bytes: int, passes: float) -> Cost:
    room = elements * item_bytes if elements <= PANEL_ELEMENTS_MAX else 1 << 30
    return Cost(0, 0, passes * elements, room, math.ceil(passes * (4 + elements / 1024)))


def store_cost(kernel: Kernel, store: Store, sizes: Sizes, lanes: Lanes, machine: Machine) -> Cost:
    return route(store.index, sizes, lanes, kernel.operands[store.operand].dtype, machine.target, storing=True).cost


def duration(total: Cost, machine: Machine) -> float:
    """A soft maximum: an engine with time to spare costs nearly nothing, and two that are both busy get in the way."""
    target = machine.target
    vector_ns = total.vector_cycles / (target.vector_ghz + target.scalar_ghz / 2)
    times = total.dma_ns, total.tensor_cycles / target.tensor_ghz, vector_ns
    return float(sum(time**OVERLAP for time in times) ** (1 / OVERLAP)) + 0.002 * sum(times)


def share_of_busiest_core(items: int, machine: Machine) -> float:
    return ceil_div(items, machine.cores) / items
