"""What instructions cost by the vendor's published formulas, summed over rolled loops. Overlap is not modelled."""

from collections import Counter
from collections.abc import Iterable

from ranvier.base.affine import coalesce
from ranvier.base.dtypes import DType
from ranvier.machine import ir
from ranvier.machine.ir import Access, Engine, Memory, Piece
from ranvier.target import DMA_ENGINES, PARTITIONS, Target

ISSUE_CYCLES = 64
SHORT_PENALTY_CYCLES = 100
GPSIMD_START_CYCLES = 150


def dma_ns(partitions: int, runs: int, run_bytes: int, target: Target) -> float:
    """`runs` are those of one partition. Each engine serves its own few partitions in turn."""
    served = min(partitions, PARTITIONS // DMA_ENGINES)
    return served * runs * max(run_bytes, target.dma_min_run_bytes) / target.dma_engine_bytes_per_ns


def _narrow(*accesses: Access) -> bool:
    return all(access.dtype in (DType.BF16, DType.F16) for access in accesses)


def _vector_passes(instruction: ir.Instruction, target: Target) -> float:
    """Cycles for each element."""
    dst, fast = instruction.dst, target.generation >= 3
    if isinstance(instruction, ir.Copy | ir.TensorScalar) and fast and _narrow(dst, instruction.src):
        in_sbuf = instruction.src.buffer.memory is Memory.SBUF
        return 0.25 if in_sbuf and dst.dims[-1][0] == instruction.src.dims[-1][0] == 1 else 0.5
    if isinstance(instruction, ir.TensorTensor):
        if Memory.PSUM in (instruction.left.buffer.memory, instruction.right.buffer.memory):
            return 1
        return (0.5 if fast else 1) if _narrow(dst, instruction.left, instruction.right) else 2
    if isinstance(instruction, ir.ScalarTensorTensor | ir.CopyWhere):
        return 2
    return 8 if isinstance(instruction, ir.Reciprocal) else 1


def instruction_ns(instruction: ir.Instruction, target: Target) -> float:
    engine = instruction.engine
    if engine is Engine.DMA and not any(access.partitions for access in ir.accesses(instruction)):
        return instruction.dst.count * instruction.dst.dtype.bytes / (DMA_ENGINES * target.dma_engine_bytes_per_ns)
    if isinstance(instruction, ir.Dma):
        far, near = sorted(
            (instruction.dst, instruction.src), key=lambda access: access.buffer.memory is not Memory.HBM
        )
        stride, count = (coalesce(far.dims) or [(1, 1)])[-1]
        run = min(count, near.count) if stride == 1 else 1
        return max(target.dma_issue_ns, dma_ns(near.partitions, near.count // run, run * far.dtype.bytes, target))
    elements = instruction.src.count if isinstance(instruction, ir.Reduce) else instruction.dst.count
    if engine is Engine.TENSOR:
        data = ir.accesses(instruction)[1]
        passes = 4 if data.dtype is DType.F32 and not data.buffer.tfloat else 1
        if isinstance(instruction, ir.Transpose) and target.generation >= 3:
            passes = min(passes, 2)
        return max(ISSUE_CYCLES, elements) * passes / target.tensor_ghz
    if engine is Engine.GPSIMD:
        return (GPSIMD_START_CYCLES + elements) / target.gpsimd_ghz
    penalty = SHORT_PENALTY_CYCLES * max(0, 1 - elements / PARTITIONS)
    if engine is Engine.SCALAR:
        return (max(ISSUE_CYCLES, elements) + penalty) / target.scalar_ghz
    return (max(ISSUE_CYCLES, elements * _vector_passes(instruction, target)) + penalty) / target.vector_ghz


def busy_ns(pieces: Iterable[Piece], target: Target) -> Counter[Engine]:
    busy: Counter[Engine] = Counter()
    for piece in pieces:
        for instruction, times in ir.instructions(piece.statements()):
            busy[instruction.engine] += round(times * instruction_ns(instruction, target))
    return busy


def busiest_ns(pieces: Iterable[Piece], target: Target) -> float:
    return max(busy_ns(pieces, target).values(), default=0)
