"""Moves each kernel's loads of weights ahead of the kernels before it, so that the stream of weights never stops."""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from ranvier.base.dtypes import DType
from ranvier.kernel.steps import Tensor
from ranvier.link.launch import Use
from ranvier.machine.code import Function, by_function
from ranvier.machine.cost import busy_ns
from ranvier.machine.footprint import room
from ranvier.machine.ir import Buffer, Dma, Engine, Memory, Piece, Swap, instructions, rebound
from ranvier.target import Target

FULL = 0.85
"""The share of SBUF up to which weights are fetched ahead. The rest lets the kernels' own tiles rotate."""
KEPT = 0.75
"""The same, for keeping them until they are next used."""
SOON = 256


class _Life(NamedTuple):
    first: int
    last: int
    size: int


def _occupancy(uses: Sequence[Use]) -> tuple[list[int], dict[Tensor, _Life]]:
    """The bytes of each partition that are taken during each use, and the tensors in SBUF."""
    lives: dict[Tensor, _Life] = {}
    for place, use in enumerate(uses):
        for tensor, operand in zip(use.tensors, use.function.operands, strict=True):
            if operand.memory is Memory.SBUF:
                lives[tensor] = _Life(lives[tensor].first if tensor in lives else place, place, room(operand)[0])
    taken = [use.function.footprint.sbuf_bytes for use in uses]
    for first, last, size in lives.values():
        for place in range(first, last + 1):
            taken[place] += size
    return taken, lives


def keep_weights(uses: Sequence[Use], target: Target) -> list[Use]:
    """Weights that are soon wanted again, by the next slice or the next step, stay in SBUF if there is room."""
    taken, lives = _occupancy(uses)
    latest: dict[Hashable, list[Tensor]] = {}
    kept: dict[Tensor, Tensor] = {}
    """For each tile that need not be loaded, the earlier one that serves."""
    for place, use in enumerate(uses):
        if not (use.is_fetch and _queues(use.function)):
            continue
        tiles = use.written
        key = _loading(use.function), *(tensor for tensor in use.tensors if tensor not in tiles)
        if earlier := latest.get(key):
            size, between = sum(lives[tile].size for tile in tiles), range(lives[earlier[0]].last + 1, place)
            if len(between) < SOON and all(taken[at] + size <= KEPT * target.sbuf_bytes for at in between):
                for at in between:
                    taken[at] += size
                kept |= {tile: kept.get(old, old) for tile, old in zip(tiles, earlier, strict=True)}
        latest[key] = tiles
    needed = (use for use in uses if not (use.is_fetch and use.written[0] in kept))
    return [use._replace(tensors=tuple(kept.get(tensor, tensor) for tensor in use.tensors)) for use in needed]


@by_function
def _loading(function: Function) -> Hashable:
    """Equal for two kernels' loaders that make the same transfers."""
    stand_ins = {
        operand: _stand_in(number, operand.memory, operand.dtype, operand.size)
        for number, operand in enumerate(function.operands)
    }
    return rebound(function.body, stand_ins)


@lru_cache(maxsize=4096)
def _stand_in(number: int, memory: Memory, dtype: DType, size: int) -> Buffer:
    return Buffer(str(number), memory, dtype, 0, size)


def fetch_ahead(uses: Sequence[Use], target: Target) -> list[Use]:
    """A queue is served in order, so no fetch passes another, or a kernel that has loads of its own.

    Where transfers bound the launch, it is better to delay such a kernel than ever to leave the queue empty, once the
    Tensor engine has begun.
    """
    taken, lives = _occupancy(uses)
    stream = Engine.SYNC if target.hardware_dge else Engine.GPSIMD
    fetching_ns = sum(_busy_ns(use.function, target) for use in uses if use.is_fetch)
    computing_ns = sum(_working_ns(use.function, target) for use in uses if not use.is_fetch)
    is_streaming = target.hardware_dge and fetching_ns > computing_ns  # GpSimd would also hold up its own work.
    spare_ns: dict[int, float] = {}
    positions, earliest, has_begun = [], 0, False
    for place, use in enumerate(uses):
        position = place
        if use.is_fetch and not _queues(use.function):
            position = _place_exchange(uses, place, earliest, spare_ns, target)
        elif use.is_fetch:
            size = sum(lives[tensor].size for tensor in use.written)
            while position > earliest and taken[position - 1] + size <= FULL * target.sbuf_bytes:
                position -= 1
                taken[position] += size
            earliest = position
        elif stream in _queues(use.function) and not (is_streaming and has_begun):
            earliest = place + 1
        has_begun = has_begun or _engines_ns(use.function, target)[Engine.TENSOR] > 0
        positions.append((position, not use.is_fetch))
    return [uses[place] for place in sorted(range(len(uses)), key=positions.__getitem__)]


def _place_exchange(uses: Sequence[Use], place: int, earliest: int, spare_ns: dict[int, float], target: Target) -> int:
    """The cores' exchanges share one queue. One of weights passes a kernel's own only if it would not delay that.

    `spare_ns` has, for each kernel that ends with an exchange, how long the queue is still idle before it.
    """
    queued = (at for at in range(place - 1, -1, -1) if not uses[at].is_fetch and _shares_the_queue(uses[at].function))
    passed, start = next(queued, -1), next(queued, -1) + 1
    if passed < earliest or Engine.GPSIMD in _queues(uses[passed].function):
        return place
    if passed not in spare_ns:
        spare_ns[passed] = sum(_busy_ns(use.function, target) for use in uses[start : passed + 1] if not use.is_fetch)
    needed_ns = _busy_ns(uses[place].function, target)
    if needed_ns > spare_ns[passed]:
        spare_ns[passed] = 0
        return place
    spare_ns[passed] -= needed_ns
    return max(start, earliest)


@by_function
def _engines_ns(function: Function, target: Target) -> Mapping[Engine, float]:
    return busy_ns([Piece((), (), function.body)], target)


def _busy_ns(function: Function, target: Target) -> float:
    return max(_engines_ns(function, target).values(), default=0)


def _working_ns(function: Function, target: Target) -> float:
    return max(_engines_ns(function, target)[engine] for engine in (Engine.TENSOR, Engine.VECTOR, Engine.SCALAR))


@by_function
def _shares_the_queue(function: Function) -> bool:
    steps = (step for step, _ in instructions(function.body))
    return any(isinstance(step, Swap) or (isinstance(step, Dma) and step.issuer is Engine.GPSIMD) for step in steps)


@by_function
def _queues(function: Function) -> set[Engine]:
    """Those through which it loads."""
    transfers = (step for step, _ in instructions(function.body) if isinstance(step, Dma))
    return {step.issuer for step in transfers if step.src.buffer.memory is Memory.HBM}
