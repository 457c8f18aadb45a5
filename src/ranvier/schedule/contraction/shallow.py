"""Products whose sums are so shallow that leaving PSUM takes longer than the matmuls, and the ways to hasten that."""

import math
from typing import NamedTuple

from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Apply, Axes, Contract, Kernel
from ranvier.schedule.builder.shared_bank import can_repeat, last_by_channel
from ranvier.schedule.contraction import ABREAST, Sharing
from ranvier.schedule.cost import pass_ns, product_ns
from ranvier.schedule.estimate import STEPS_IN_A_PASS
from ranvier.schedule.tiles import Lanes, Sizes, even, extents, tile_count, volume
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, PSUM_BANKS, Target

TURNS = 3
"""Scalar takes two of these tiles, and Vector one."""
BANKS_IN_A_RELAY = 2
LAST_TILE_PASSES = 2
SLOW_START_CYCLES = 64

_CLAMPS = (Chip.MAXIMUM, Chip.MINIMUM)
_AFFINE: tuple[list[Chip], ...] = ([], [Chip.MULTIPLY], [Chip.ADD], [Chip.MULTIPLY, Chip.ADD])
_TOTAL = {Chip.COPY, Chip.ADD, Chip.SUBTRACT, Chip.MULTIPLY, *_CLAMPS}


class Tiling(NamedTuple):
    kernel: Kernel
    target: Target
    steps: int
    """The matmuls of one sum."""
    lanes: Lanes
    free: Sizes
    features: Axes
    places: Axes
    """The axes of the stationary operand alone, and those of the moving one."""
    in_a_relay: bool


def hastened(tiling: Tiling) -> tuple[Sizes, Sharing | None]:
    """The free axes of a tile, and how tiles leave, if not each by itself."""
    if volume(tiling.free) <= MATMUL_MOVING_MAX // 2 or not _leaves_slowly(tiling, tiling.steps / max(ABREAST)):
        return tiling.free, None
    if stacked := _stacked(tiling):
        return tiling.free, stacked
    if tiling.in_a_relay:  # Other kernels have work for the other engine, and take the other banks.
        return _over_banks(tiling, BANKS_IN_A_RELAY), None
    in_turns = _in_turns(tiling)
    # Tensor fills one tile while each engine empties another.
    return _over_banks(tiling, PSUM_BANKS // (2 * (2 if in_turns else 1))), in_turns


def _leaves_slowly(tiling: Tiling, matmuls: float) -> bool:
    """Whether a tile takes longer to leave than this many matmuls of its size take."""
    columns, target = volume(tiling.free), tiling.target
    return pass_ns(columns, target) > matmuls * product_ns(PARTITIONS, PARTITIONS, columns, target, fp32=False)


def _over_banks(tiling: Tiling, most: int) -> Sizes:
    """Single products that follow one another leave several banks at once, where Scalar is slow to start.

    Nothing overlaps the last tile's leaving, so a short kernel takes fewer.
    """
    target, free = tiling.target, tiling.free
    start = target.costs.scalar_start_cycles + target.costs.scalar_column_cycles
    if tiling.steps > 1 or len(free) > 1 or start < SLOW_START_CYCLES or target.matmul_moving_max > MATMUL_MOVING_MAX:
        return free
    best = math.sqrt(tile_count(extents(tiling.kernel.axes), tiling.lanes) * start / LAST_TILE_PASSES)
    banks = most if tiling.in_a_relay else min(most, max(1, round(best / MATMUL_MOVING_MAX)))
    return {axis: even(axis.extent, banks * MATMUL_MOVING_MAX) for axis in free}


def _stacked(tiling: Tiling) -> Sharing | None:
    kernel, target, steps, lanes, free, features, places, _ = tiling
    is_narrow = all(kernel.values[operand].dtype.bytes == 2 for operand in kernel.values[kernel.reductions[0]].args)
    abreast = next((count for count in ABREAST if count * volume(lanes) <= PARTITIONS), 0)
    if not (is_narrow and abreast and target.psum_holds_several_sums and lanes == extents(features)):
        return None
    if volume(extents(places)) < abreast * volume(free) or volume(free) > MATMUL_MOVING_MAX:
        return None
    if not _leaves_slowly(tiling, (steps + 1) / abreast):
        return None
    value = last_by_channel(kernel, features)
    # Spare partitions go through the same steps, and must not make a NaN.
    is_safe = abreast * volume(lanes) == PARTITIONS or set(_steps(kernel, value).values()) <= _TOTAL
    return Sharing(abreast, value=value, stacked=True) if is_safe and can_repeat(kernel, value) else None


def _in_turns(tiling: Tiling) -> Sharing | None:
    """Only one engine at a time writes a tensor. So Vector does, at its quick rate, from tiles that both fill."""
    kernel, (store, *others) = tiling.kernel, tiling.kernel.stores
    if others or not tiling.target.fast_vector_modes or not _leaves_slowly(tiling, tiling.steps):
        return None
    steps = _steps(kernel, store.value)
    affine = [number for number, fn in steps.items() if fn not in _CLAMPS]
    value = max(affine, default=kernel.reductions[0])
    clamps = [number for number in steps if number > value]
    is_simple = [steps[number] for number in affine] in _AFFINE and len(affine) + len(clamps) == len(steps)
    is_narrow = all(kernel.values[number].dtype.bytes == 2 for number in (value, store.value))
    if not (is_simple and is_narrow) or len(clamps) > STEPS_IN_A_PASS:
        return None
    if last_by_channel(kernel, tiling.features) != store.value:
        return None
    is_one_step = len(steps) <= STEPS_IN_A_PASS
    return Sharing(value=value, turns=2 if is_one_step else TURNS, ends_directly=is_one_step)


def _steps(kernel: Kernel, last: int) -> dict[int, Chip | None]:
    """Those between the product and a value, with their functions."""
    steps: dict[int, Chip | None] = {}
    for number in kernel.reach(last, stop=Contract):
        op, args, _ = kernel.values[number]
        if any(arg in steps or arg in kernel.reductions for arg in args):
            steps[number] = op.fn if isinstance(op, Apply) else None
    return steps
