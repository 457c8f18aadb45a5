"""Moves copies and simple arithmetic from the Vector engine to the Scalar engine, until neither waits for the other."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from ranvier.base.dtypes import DType
from ranvier.machine import ir
from ranvier.machine.cost import instruction_ns
from ranvier.machine.ir import Access, Body, Buffer, Engine, Memory
from ranvier.target import PARTITIONS, Target

SCRATCH_BYTES_MAX = 16384
COSTLY = 1.5
LONG_LOOP_NS = 50_000
WORTH_MOVING = 32
"""An instruction of fewer elements is a link in some chain, which would only wait for two engines instead of one."""


class _Move(NamedTuple):
    vector_ns: float
    scalar_ns: float
    replacements: dict[int, ir.Instruction]


def _as_activation(reduce: ir.Reduce) -> ir.Activation | None:
    """An activation sums what it writes, so it needs somewhere to write."""
    src = reduce.src
    dtype = DType.BF16 if src.dtype is DType.U8 else src.dtype
    if (
        reduce.fn != "add"
        or reduce.negated
        or reduce.dst.count > 1
        or reduce.dst.dtype is not DType.F32
        or not dtype.is_float
    ):
        return None
    if len(src.dims) > 1 or src.count * dtype.bytes > SCRATCH_BYTES_MAX:
        return None
    scratch = Buffer(f"{reduce.dst.buffer.name}_terms", Memory.SBUF, dtype, PARTITIONS, src.count)
    return ir.Activation(Engine.SCALAR, ir.whole(scratch, src.partitions), "copy", src, total=reduce.dst)


def _on_scalar(instruction: ir.Instruction, target: Target) -> ir.Instruction | None:
    if isinstance(instruction, ir.Reduce):
        return _as_activation(instruction)
    if not isinstance(instruction, (ir.Copy, ir.TensorScalar)):
        return None
    dst, src = instruction.dst, instruction.src
    is_rounded_sum = dst.dtype is DType.S32 and src.dtype is DType.F32 and src.buffer.memory is Memory.PSUM
    if is_rounded_sum and isinstance(instruction, ir.Copy) and dst.first_partition == src.first_partition:
        return ir.Activation(Engine.SCALAR, dst, "copy", src)
    is_small_integer = src.dtype.is_integer and src.dtype.bits <= 16
    if not (dst.dtype.is_float and (src.dtype.is_float or is_small_integer)) or dst.dtype.bytes == 1:
        return None
    if dst.first_partition != src.first_partition:  # Only Vector is documented to move data between partitions.
        return None
    # An activation is not documented to keep the sign of a zero, which a sum in PSUM has lost anyway.
    summed = src.buffer.memory is Memory.PSUM
    if isinstance(instruction, ir.Copy):
        if target.scalar_copies:
            return replace(instruction, engine=Engine.SCALAR)
        keeps_its_value = summed or is_small_integer or instruction.any_zero
        return ir.Activation(Engine.SCALAR, dst, "copy", src) if keeps_its_value else None
    if instruction.maximum:
        return None
    stages = list(instruction.stages)
    relu = stages[-1].fn == "maximum" and repr(stages[-1].operand) == "0.0"
    if relu:
        stages.pop()
    if [stage.fn for stage in stages] not in ([], ["multiply"], ["add"], ["multiply", "add"]):
        return None
    if target.scalar_copies and not relu:
        return replace(instruction, engine=Engine.SCALAR)
    terms = {stage.fn: stage.operand for stage in stages}
    bias = terms.get("add")
    scale = terms.get("multiply")
    is_positive = src.dtype is DType.U8 and isinstance(scale, float) and scale > 0 and bias is None
    if not (summed or relu or is_positive) or (isinstance(bias, float) and not target.constant_activation_bias):
        return None
    if isinstance(bias, Access) and not relu and not target.copy_takes_tile_bias:
        return None
    return ir.Activation(Engine.SCALAR, dst, "relu" if relu else "copy", src, scale, bias)


def _elements(instruction: ir.Instruction) -> int:
    return max(access.count for access in ir.accesses(instruction))


def in_words(copy: ir.Instruction) -> ir.Instruction:
    """A copy of narrow elements that Vector keeps is quicker as one of 32-bit words, where they pair up."""
    if not isinstance(copy, ir.Copy) or copy.engine is not Engine.VECTOR or copy.dst.dtype is not copy.src.dtype:
        return copy
    dst, src = _as_words(copy.dst), _as_words(copy.src)
    return replace(copy, dst=dst, src=src) if dst and src else copy


def _as_words(access: Access) -> Access | None:
    *outer, (stride, count) = access.dims
    offset, buffer = access.offset, access.buffer
    steps = (count, buffer.size, *(stride for stride, _ in outer))
    narrow = access.dtype.bytes == buffer.dtype.bytes == 2 and buffer.memory is Memory.SBUF
    if (
        not narrow
        or stride != 1
        or count < WORTH_MOVING
        or not offset.is_multiple_of(2)
        or any(step % 2 for step in steps)
    ):
        return None
    dims = (*((stride // 2, count) for stride, count in outer), (1, count // 2))
    return access._replace(dtype=DType.U32, offset=offset.exactly_over(2), dims=dims)


def balance(body: Body, target: Target) -> Body:
    """Long loops overlap nothing beside them, so each is balanced by itself. Gives `body` back if nothing moves."""
    ends = [place + 1 for place, each in enumerate(body) if isinstance(each, ir.Loop) and _is_long(each, target)]
    parts = [body[first:end] for first, end in pairwise((0, *ends[:-1], len(body)))]
    balanced = [_balanced(part, target) for part in parts]
    if all(new is old for new, old in zip(balanced, parts, strict=True)):
        return body
    return tuple(statement for part in balanced for statement in part)


def _is_long(loop: ir.Loop, target: Target) -> bool:
    steps = ((step, times) for step, times in ir.instructions((loop,)) if step.engine is Engine.VECTOR)
    return sum(times * instruction_ns(step, target) for step, times in steps) > LONG_LOOP_NS


def _balanced(body: Body, target: Target) -> Body:
    """Engines take turns at writing one tile, so its writers move together."""
    busy = {Engine.VECTOR: 0.0, Engine.SCALAR: 0.0}
    writers: dict[Buffer, list[tuple[ir.Instruction, int]]] = defaultdict(list)
    for instruction, times in ir.instructions(body):
        if instruction.engine in busy:
            busy[instruction.engine] += times * instruction_ns(instruction, target)
        if instruction.engine is Engine.VECTOR and _elements(instruction) >= WORTH_MOVING:
            writers[instruction.dst.buffer].append((instruction, times))
    moves = []
    for group in writers.values():
        pairs = [(old, new, times) for old, times in group if (new := _on_scalar(old, target))]
        if pairs:
            here = sum(times * instruction_ns(old, target) for old, _, times in pairs)
            there = sum(times * instruction_ns(new, target) for _, new, times in pairs)
            moves.append(_Move(here, there, {id(old): new for old, new, _ in pairs}))
    moved: dict[int, ir.Instruction] = {}
    for move in sorted(moves, key=lambda move: (round(move.scalar_ns / move.vector_ns, 1), -move.vector_ns)):
        # The engines never overlap wholly, so a move that adds much work must do more than break even.
        margin = move.vector_ns if move.scalar_ns > COSTLY * move.vector_ns else 0
        if busy[Engine.SCALAR] + move.scalar_ns + margin < busy[Engine.VECTOR]:
            busy[Engine.VECTOR] -= move.vector_ns
            busy[Engine.SCALAR] += move.scalar_ns
            moved |= move.replacements

    def change(old: ir.Instruction) -> list[ir.Statement]:
        new = moved.get(id(old), old)
        return [new] if new.dst.buffer is old.dst.buffer else [ir.Allocate(new.dst.buffer), new]

    return ir.map_instructions(body, change) if moved else body
