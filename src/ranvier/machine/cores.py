"""What the two cores of a logical core each touch. They always run the same instructions."""

from collections.abc import Iterable
from dataclasses import replace

from ranvier.base.affine import ZERO, Affine, Dim
from ranvier.machine import ir
from ranvier.machine.ir import CORE, Access, Body, Buffer, Memory


def stays_below(offset: Affine, dims: Iterable[Dim], length: int, period: int) -> bool:
    """Whether every element of a walk lies among the first `length` of some stretch of `period`."""
    steps = [*((stride, var.extent) for var, stride in offset.terms.items()), *dims]
    reaches = [stride * (count - 1) for stride, count in steps if stride % period]
    lowest = offset.constant % period + sum(min(0, reach) for reach in reaches)
    return lowest >= 0 and lowest + sum(map(abs, reaches)) < length


def own_halves(body: Body) -> dict[Buffer, int]:
    """For each buffer in HBM, the stride of a digit that is always the core's number, or 0 if there is none.

    Two kernels that agree on that digit need no barrier between them.
    """
    halves: dict[Buffer, int] = {}
    for instruction, _ in ir.instructions(body):
        for access in ir.accesses(instruction) if instruction.engine is ir.Engine.DMA else ():
            if access.buffer.memory is Memory.HBM:
                half = _own_half(access)
                halves[access.buffer] = half if halves.get(access.buffer, half) == half else 0
    return halves


def _own_half(access: Access) -> int:
    offset = access.offset + access.shift_value
    low = offset.terms.get(CORE, 0)
    if low <= 0 or access.pitch:
        return 0
    return low if stays_below(offset - Affine.of(CORE, low), access.dims, low, 2 * low) else 0


def stored_by_first_core(body: Body) -> Body:
    """For work that both cores do in full. The second stores to scratch of its own."""

    def change(instruction: ir.Instruction) -> list[ir.Statement]:
        if not isinstance(instruction, ir.Dma) or instruction.dst.buffer.memory is not Memory.HBM:
            return [instruction]
        if instruction.dst.buffer.private:
            return [instruction]
        dst, rows = instruction.dst, max(1, instruction.src.partitions)
        scratch = Buffer("discard", Memory.HBM, dst.dtype, 0, dst.count, private=True)
        dims = (dst.count // rows, rows), (1, dst.count // rows)
        discard = Access(scratch, dst.dtype, ZERO, dims if rows > 1 else dims[1:])
        return [ir.Allocate(scratch), replace(instruction, discard=discard)]

    return ir.map_instructions(body, change)
