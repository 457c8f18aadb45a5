"""Moves copies and simple arithmetic from the Vector engine to the Scalar engine, until neither waits for the other."""

from dataclasses import replace

from ranvier.base.dtypes import DType
from ranvier.machine import ir
from ranvier.machine.cost import instruction_ns
from ranvier.machine.ir import Access, Buffer, Engine, Memory, Piece
from ranvier.target import PARTITIONS, Target

SCRATCH_BYTES_MAX = 16384


def _as_activation(reduce: ir.Reduce) -> ir.Activation | None:
    """An activation sums what it writes, so it needs somewhere to write."""
    src = reduce.src
    if reduce.fn != "add" or reduce.dst.count > 1 or reduce.dst.dtype is not DType.F32 or not src.dtype.is_float:
        return None
    if len(src.dims) > 1 or src.count * src.dtype.bytes > SCRATCH_BYTES_MAX:
        return None
    scratch = Buffer(f"{reduce.dst.buffer.name}_terms", Memory.SBUF, src.dtype, PARTITIONS, src.count)
    return ir.Activation(Engine.SCALAR, ir.whole(scratch, src.partitions), "copy", src, total=reduce.dst)


def _on_scalar(instruction: ir.Instruction, target: Target) -> ir.Instruction | None:
    if isinstance(instruction, ir.Reduce):
        return _as_activation(instruction)
    if not isinstance(instruction, ir.Copy | ir.TensorScalar):
        return None
    dst, src = instruction.dst, instruction.src
    if not (dst.dtype.is_float and src.dtype.is_float) or dst.dtype.bytes == 1:
        return None
    # An activation is not documented to keep the sign of a zero, which a sum in PSUM has lost anyway.
    summed = src.buffer.memory is Memory.PSUM
    if isinstance(instruction, ir.Copy):
        if target.scalar_copies:
            return replace(instruction, engine=Engine.SCALAR)
        return ir.Activation(Engine.SCALAR, dst, "copy", src) if summed else None
    if instruction.maximum:
        return None
    stages = list(instruction.stages)
    relu = stages[-1].fn == "maximum" and repr(stages[-1].operand) == "0.0" and stages.pop()
    if [stage.fn for stage in stages] not in ([], ["multiply"], ["add"], ["multiply", "add"]):
        return None
    if target.scalar_copies and not relu:
        return replace(instruction, engine=Engine.SCALAR)
    terms = {stage.fn: stage.operand for stage in stages}
    bias = terms.get("add")
    if not summed or (isinstance(bias, float) and not target.constant_activation_bias):
        return None
    if isinstance(bias, Access) and not relu and not target.copy_takes_tile_bias:
        return None
    return ir.Activation(Engine.SCALAR, dst, "relu" if relu else "copy", src, terms.get("multiply"), bias)


def balance(piece: Piece, target: Target) -> Piece:
    busy = {Engine.VECTOR: 0.0, Engine.SCALAR: 0.0}
    movable = []
    for instruction, times in ir.instructions(piece.statements()):
        if instruction.engine in busy:
            here = times * instruction_ns(instruction, target)
            busy[instruction.engine] += here
            if other := _on_scalar(instruction, target):
                movable.append((instruction, other, here, times * instruction_ns(other, target)))
    moved: dict[int, list[ir.Statement]] = {}
    for instruction, other, here, there in sorted(movable, key=lambda move: (round(move[3] / move[2], 1), -move[2])):
        if busy[Engine.SCALAR] + there < busy[Engine.VECTOR]:
            busy[Engine.VECTOR] -= here
            busy[Engine.SCALAR] += there
            moved[id(instruction)] = [ir.Allocate(other.dst.buffer)] * isinstance(instruction, ir.Reduce) + [other]
    if not moved:
        return piece
    prologue, body = (
        ir.map_instructions(part, lambda i: moved.get(id(i), [i])) for part in (piece.prologue, piece.body)
    )
    return replace(piece, prologue=prologue, body=body)
