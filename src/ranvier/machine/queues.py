"""Chooses the engine that issues each load, and so the queue in which it waits."""

from dataclasses import replace

from ranvier.machine import ir
from ranvier.machine.ir import Body, Engine, Memory
from ranvier.target import Target

FEW_LOADS = 4
LITTLE_BYTES = 4096


def with_queues(body: Body, target: Target) -> Body:
    turns = any(isinstance(step, ir.TurningDma) and not is_load(step) for step, _ in ir.instructions(body))
    issuer = Engine.SCALAR if turns or _loads_little(body) else Engine.SYNC  # Only Sync issues transpositions.
    return ir.map_instructions(body, lambda instruction: [_queued(instruction, issuer, target)])


def _loads_little(body: Body) -> bool:
    """A kernel's few small loads stay out of the queue in which later kernels' weights would be ahead of them."""
    steps = list(ir.instructions(body))
    loads = [(step.dst, times) for step, times in steps if is_load(step)]
    size = sum(times * tile.count * tile.dtype.bytes for tile, times in loads)
    return len(loads) < len(steps) and sum(times for _, times in loads) <= FEW_LOADS and size <= LITTLE_BYTES


def _queued(instruction: ir.Instruction, issuer: Engine, target: Target) -> ir.Instruction:
    """Loads get a queue of their own where the chip has one, so that none waits behind a store."""
    if not (isinstance(instruction, ir.Dma) and is_load(instruction) and target.hardware_dge):
        return instruction
    plain = not instruction.src.shift and instruction.src.dtype is instruction.dst.dtype
    return replace(instruction, issuer=issuer) if plain and not isinstance(instruction, ir.TurningDma) else instruction


def is_load(instruction: ir.Instruction) -> bool:
    into_sbuf = instruction.dst.buffer.memory is Memory.SBUF
    return isinstance(instruction, ir.Dma) and into_sbuf and instruction.src.buffer.memory is Memory.HBM


def is_store(instruction: ir.Instruction) -> bool:
    return isinstance(instruction, ir.Dma) and instruction.dst.buffer.memory is Memory.HBM
