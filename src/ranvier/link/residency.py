"""Keeps small intermediates in SBUF between the kernels of one launch, in place of a round trip through HBM.

A tensor qualifies if every transfer of it puts the same elements on the same partitions: rows of one `pitch`, row `r`
on partition `r % 128`. Those transfers then become copies. Two cores share only HBM, so this is for one.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from ranvier.base.affine import ZERO, Affine, Dim, ceil_div, row_major
from ranvier.kernel.steps import Tensor
from ranvier.link.launch import Use
from ranvier.machine import ir
from ranvier.machine.code import Function
from ranvier.machine.footprint import SBUF_RESERVE_BYTES, footprint
from ranvier.machine.ir import Access, Buffer, Engine, Memory
from ranvier.target import PARTITIONS, Target

TILE_BYTES_MAX = 32768
"""In each partition. A larger tensor's transfers overlap with enough work to be hidden."""
ROOM_FOR_OVERLAP = 2
"""A kernel keeps this many times its own tiles, so that its loads can still run ahead."""


def _alike(one: Sequence[Dim], other: Sequence[Dim]) -> tuple[Dim, ...] | None:
    """The walk `one` in the levels of `other`."""
    counts = [count for _, count in other]
    if len(one) == 1:
        return tuple((one[0][0] * stride, count) for stride, count in zip(row_major(counts), counts, strict=True))
    return tuple(one) if [count for _, count in one] == counts else None


def _home(buffer: Buffer, pitch: int) -> Buffer:
    return Buffer(buffer.name, Memory.SBUF, buffer.dtype, PARTITIONS, ceil_div(buffer.size, PARTITIONS * pitch) * pitch)


def _sides(dma: ir.Dma, buffer: Buffer) -> tuple[Access, Access]:
    return (dma.src, dma.dst) if dma.src.buffer is buffer else (dma.dst, dma.src)


def _as_copy(dma: ir.Dma, buffer: Buffer, home: Buffer, pitch: int) -> ir.Copy | None:
    far, near = _sides(dma, buffer)
    (stride, rows), *walk = far.dims
    aligned = rows == near.partitions and near.first_partition == ZERO and (rows == 1 or stride == pitch)
    if not (aligned and walk) or far.shift or far.dtype is not near.dtype or near.buffer.tfloat:
        return None
    slab = PARTITIONS * pitch
    steps = [(step, var.extent) for var, step in far.offset.terms.items()] + walk
    slabs, column = divmod(far.offset.constant, slab)
    within = [step * (count - 1) for step, count in steps if step % slab]
    if min(within, default=0) < 0 or column + sum(within) >= pitch:
        return None

    def moved(step: int) -> int:
        return step if step % slab else step // PARTITIONS

    dims = _alike([(moved(step), count) for step, count in walk], max(walk, near.dims, key=len))
    near_dims = dims and _alike(near.dims, dims)
    if not dims or not near_dims:
        return None
    offset = Affine(slabs * pitch + column, {var: moved(step) for var, step in far.offset.terms.items()})
    kept, near = Access(home, far.dtype, offset, dims, rows), near._replace(dims=near_dims)
    return ir.Copy(Engine.VECTOR, *((near, kept) if far is dma.src else (kept, near)))


def _has_device_loop(body: ir.Body) -> bool:
    return any(isinstance(each, ir.Loop) and (each.on_device or _has_device_loop(each.body)) for each in body)


class Residency:
    def __init__(self, target: Target) -> None:
        self._room = target.sbuf_bytes - SBUF_RESERVE_BYTES
        self._pitches: dict[Function, list[int]] = {}
        self._footprints: dict[Function, int] = {}
        self._variants: dict[Function, dict[tuple[int, ...], Function]] = defaultdict(dict)

    def apply(self, uses: Sequence[Use], fleeting: Collection[Tensor]) -> list[Use]:
        """The same calls, with some of the `fleeting` tensors, which no other launch sees, as operands in SBUF."""
        found: dict[Tensor, list[tuple[int, int]]] = defaultdict(list)
        for place, use in enumerate(uses):
            for operand, tensor in enumerate(use.tensors):
                if tensor in fleeting and tensor.bytes <= PARTITIONS * TILE_BYTES_MAX:
                    found[tensor].append((place, operand))
        kept: dict[Tensor, int] = {}
        taken = [0] * len(uses)
        for tensor, places in found.items():
            pitch, *others = {self._pitches_of(uses[place].function)[operand] for place, operand in places}
            if not pitch or others:
                continue
            size = 4 * ceil_div(ceil_div(tensor.size, PARTITIONS * pitch) * pitch * tensor.dtype.bytes, 4)
            live = range(places[0][0], places[-1][0] + 1)
            if size <= TILE_BYTES_MAX and all(taken[at] + size <= self._spare(uses[at].function) for at in live):
                kept[tensor] = pitch
                for at in live:
                    taken[at] += size
        return [
            use._replace(function=self._variant(use.function, tuple(kept.get(tensor, 0) for tensor in use.tensors)))
            for use in uses
        ]

    def _spare(self, function: Function) -> int:
        if function not in self._footprints:
            self._footprints[function] = footprint(function.body).sbuf_bytes
        return self._room - ROOM_FOR_OVERLAP * self._footprints[function]

    def _pitches_of(self, function: Function) -> list[int]:
        """For each operand, the pitch at which all its transfers could be copies, or 0."""
        if function not in self._pitches:
            touching: dict[Buffer, list[ir.Instruction]] = defaultdict(list)
            for instruction, _ in () if _has_device_loop(function.body) else ir.instructions(function.body):
                for access in ir.accesses(instruction):
                    touching[access.buffer].append(instruction)
            self._pitches[function] = [_pitch(buffer, touching[buffer]) for buffer in function.operands]
        return self._pitches[function]

    def _variant(self, function: Function, pitches: tuple[int, ...]) -> Function:
        if not any(pitches):
            return function
        variants = self._variants[function]
        if pitches not in variants:
            variants[pitches] = _with_homes(function, pitches, f"{function.name}_on_chip{len(variants) or ''}")
        return variants[pitches]


def _pitch(buffer: Buffer, instructions: Sequence[ir.Instruction]) -> int:
    transfers = [each for each in instructions if isinstance(each, ir.Dma)]
    if not transfers or len(transfers) < len(instructions):
        return 0
    stride, rows = max((_sides(dma, buffer)[0].dims[0] for dma in transfers), key=lambda dim: dim[1])
    pitch = stride if rows > 1 else buffer.size
    return pitch if pitch and all(_as_copy(dma, buffer, _home(buffer, pitch), pitch) for dma in transfers) else 0


def _with_homes(function: Function, pitches: Sequence[int], name: str) -> Function:
    homes = {old: (_home(old, pitch), pitch) for old, pitch in zip(function.operands, pitches, strict=True) if pitch}

    def change(instruction: ir.Instruction) -> list[ir.Statement]:
        if isinstance(instruction, ir.Dma):
            for buffer in homes.keys() & {instruction.src.buffer, instruction.dst.buffer}:
                return [_as_copy(instruction, buffer, *homes[buffer]) or instruction]
        return [instruction]

    operands = tuple(homes[buffer][0] if buffer in homes else buffer for buffer in function.operands)
    return replace(function, name=name, operands=operands, body=ir.map_instructions(function.body, change))
