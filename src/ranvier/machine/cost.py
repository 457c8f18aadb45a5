"""What instructions cost by the formulas of `target.cycles`, summed over rolled loops. Waiting is not modelled."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache, wraps
from typing import TypeVar

from ranvier.base.affine import Dim, ceil_div, coalesce
from ranvier.base.dtypes import DType
from ranvier.machine import ir
from ranvier.machine.ir import Access, Engine, Memory, Piece
from ranvier.target import PARTITIONS, QUADRANT, Target, cycles

T = TypeVar("T")
Priced = TypeVar("Priced", bound=ir.Instruction)

_OPS = {
    ir.Copy: "tensor_copy",
    ir.Transpose: "nc_transpose",
    ir.CopyWhere: "tensor_copy_predicated",
    ir.Pick: "nc_n_gather",
    ir.Scan: "tensor_tensor_scan",
    ir.PartialMoments: "bn_stats",
    ir.MeanAndVariance: "bn_aggr",
    ir.LargestEight: "max8",
    ir.StrikeOut: "nc_match_replace8",
    ir.Memset: "memset",
    ir.Iota: "iota",
    ir.AffineSelect: "affine_select",
    ir.RangeSelect: "range_select",
    ir.TensorTensor: "tensor_tensor",
    ir.TensorScalar: "tensor_scalar",
    ir.ScalarTensorTensor: "scalar_tensor_tensor",
    ir.Activation: "activation",
    ir.Reciprocal: "reciprocal",
    ir.Reduce: "tensor_reduce",
}
_stream_ns = lru_cache(maxsize=4096)(cycles.stream_ns)


def _remembered(price: Callable[[Priced, Target], T]) -> Callable[[Priced, Target], T]:
    @wraps(price)
    def remembered(instruction: Priced, target: Target) -> T:
        prices, key = instruction.prices, (price, target)
        if key not in prices:
            prices[key] = price(instruction, target)
        answer: T = prices[key]
        return answer

    return remembered


@_remembered
def instruction_ns(instruction: ir.Instruction, target: Target) -> float:
    """The time for which it holds its engine. For a transfer that is the DMA engines, and `issue` gives the rest."""
    if isinstance(instruction, (ir.Dma, ir.Swap)):
        return occupancy(instruction, target).ns()
    if isinstance(instruction, ir.LoadRegister):
        return cycles.sequencer_ns(target)
    if isinstance(instruction, (ir.Exchange, ir.Barrier)):
        return 0.0
    if instruction.engine is Engine.TENSOR:
        parts = (instruction.rows, instruction.columns) if isinstance(instruction, ir.Matmul) else ()
        share = math.prod(part / PARTITIONS for part in parts if part)
        return cycles.product_ns(_product(instruction), target) * share
    return _stream_ns(_stream(instruction), target)


@_remembered
def occupancy(dma: ir.Dma | ir.Swap, target: Target) -> cycles.Occupancy:
    if isinstance(dma, ir.TurningDma):
        item_bytes, in_hbm = dma.dst.dtype.bytes, dma.src.buffer.memory is Memory.HBM
        run = _run(dma.src._replace(dims=tuple(sorted(dma.src.dims, reverse=True)))) if in_hbm else 0
        return cycles.turn_occupancy(
            cycles.Turn(dma.dst.partitions, dma.dst.count, item_bytes, run * item_bytes), target
        )
    sides = dma.dst, dma.src
    partitions = max(side.partitions for side in sides)
    elements = min(side.count for side in sides)
    run = min(_run(side) for side in sides)
    run_bytes = run * max(side.dtype.bytes for side in sides)
    writes_hbm, reads_hbm = (side.buffer.memory is Memory.HBM for side in sides)
    return cycles.transfer_occupancy(
        cycles.Transfer(partitions, elements / run, run_bytes, reads_hbm, writes_hbm), target
    )


def quadrants(dma: ir.Dma | ir.Swap) -> range:
    """Those whose DMA engines it holds. Transfers to different ones run at once."""
    tile = dma.dst if dma.dst.partitions else dma.src
    first = tile.first_partition.constant
    return range(first // QUADRANT, ceil_div(first + (tile.partitions or PARTITIONS), QUADRANT))


@_remembered
def issue(dma: ir.Dma | ir.Swap, target: Target) -> tuple[Engine, float]:
    """The engine that issues a transfer, and its time for that."""
    shifted = [side for side in (dma.dst, dma.src) if side.shift]
    rows = max(dma.dst.partitions, dma.src.partitions) if any(side.pitch for side in shifted) else 0
    engine = dma.issuer if isinstance(dma, ir.Dma) else Engine.GPSIMD
    runs = max(_runs(dma.dst), _runs(dma.src))
    return engine, cycles.issue_ns(engine, target, dynamic=bool(shifted), indexed_rows=rows, runs=runs)


def busy_ns(pieces: Iterable[Piece], target: Target, cores: int = 1) -> Counter[Engine]:
    """For one of `cores` that each run these pieces. Loads of activation tables are left out."""
    busy: dict[Engine, float] = defaultdict(float)
    hbm_ns, quadrants_ns = 0.0, [0.0] * (PARTITIONS // QUADRANT)
    for piece in pieces:
        for instruction, times in ir.instructions(piece.statements()):
            if isinstance(instruction, (ir.Dma, ir.Swap)):
                held, (engine, issue_ns) = occupancy(instruction, target), issue(instruction, target)
                # Scalar only triggers its descriptor generator, and goes on.
                busy[engine] += times * (cycles.sequencer_ns(target) if engine is Engine.SCALAR else issue_ns)
                for quadrant in quadrants(instruction):
                    quadrants_ns[quadrant] += times * held.engine_ns
                hbm_ns += times * held.hbm_ns
            else:
                busy[instruction.engine] += times * instruction_ns(instruction, target)
    busy[Engine.DMA] = max(*quadrants_ns, cores * hbm_ns)
    return Counter({engine: round(ns) for engine, ns in busy.items()})


def descriptors(body: ir.Body) -> int:
    """The contiguous runs of all the transfers with static addresses."""
    total = 0
    for statement in body:
        if isinstance(statement, ir.Loop):
            total += descriptors(statement.body) * (1 if statement.on_device else statement.var.extent)
        elif isinstance(statement, ir.Dma) and not (statement.dst.shift or statement.src.shift):
            total += max(_runs(statement.dst), _runs(statement.src))
    return total


def busiest_ns(pieces: Iterable[Piece], target: Target) -> float:
    return max(busy_ns(pieces, target).values(), default=0)


def _runs(access: Access) -> int:
    return max(1, access.partitions) * access.count // _run(access)


def _run(access: Access) -> int:
    stride, count = (coalesce(access.dims) or [(1, 1)])[-1]
    return count if stride == 1 else 1


def _product(instruction: ir.Instruction) -> cycles.Product:
    data = ir.accesses(instruction)[1]
    fp32 = data.dtype is DType.F32 and not data.buffer.tfloat
    transpose = isinstance(instruction, ir.Transpose)
    by_ones = isinstance(instruction, ir.Matmul) and instruction.by_ones
    rows = data.count // 2 if isinstance(instruction, ir.Matmul) and instruction.in_pairs else data.count
    return cycles.Product(data.partitions, rows, instruction.dst.count, fp32, transpose, by_ones)


def _stream(instruction: ir.Instruction) -> cycles.Stream:
    op, reads_out = _OPS[type(instruction)], False
    inputs: list[ir.Scalar] = []
    columns: list[ir.Scalar | None] = []
    operators: tuple[str, ...] = ()
    match instruction:
        case ir.Copy(src=src) | ir.Transpose(src=src) | ir.Reciprocal(src=src):
            inputs = [src]
        case ir.LargestEight(src=src) | ir.StrikeOut(src=src):
            inputs = [src]
        case ir.PartialMoments(src=src) | ir.MeanAndVariance(src=src):
            inputs = [src]
        case ir.Scan(src=src, ones=ones):
            inputs = [ones, src]
        case ir.RangeSelect(src=src):
            inputs, reads_out = [src], True
        case ir.CopyWhere(src=src, predicate=predicate):
            inputs = [src, predicate]
        case ir.Memset(value=0):
            operators = ("zero",)
        case ir.TensorTensor(fn=fn, left=left, right=right):
            inputs, operators = [left, right], (fn,)
        case ir.TensorScalar(src=src, stages=stages, maximum=maximum):
            inputs, operators = [src], tuple(stage.fn for stage in stages)
            columns = [stage.operand for stage in stages]
            if maximum:
                op, reads_out = "tensor_scalar_reduce", True
        case ir.ScalarTensorTensor(src=src, stages=(first, second)):
            inputs, operators = [src, second.operand], (first.fn, second.fn)
            columns = [first.operand]
        case ir.Activation(src=src, scale=scale, bias=bias, total=total):
            inputs, columns, reads_out = [src], [scale, bias], total is not None
        case ir.Reduce(fn=fn, src=src):
            inputs, operators = [src], (fn,)
    accesses = [instruction.dst, *(each for each in inputs if isinstance(each, Access))]
    elements, tiles = max(access.count for access in accesses), tuple(map(_tile, accesses))
    partitions, reads_column = instruction.dst.partitions, any(isinstance(each, Access) for each in columns)
    return cycles.Stream(
        op, instruction.engine, elements, tiles, operators, reads_out, partitions, reads_column=reads_column
    )


def _tile(access: Access) -> cycles.Tile:
    return _tile_of(access.dims, access.dtype, access.buffer.memory)


@lru_cache(maxsize=4096)
def _tile_of(dims: tuple[Dim, ...], dtype: DType, memory: Memory) -> cycles.Tile:
    stride = next((stride for stride, count in reversed(dims) if count > 1), 1)
    return cycles.Tile(dtype.value, memory is Memory.PSUM, cycles.stride_bytes(stride, dtype.bytes))
