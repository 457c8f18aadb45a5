"""What each instruction demands of its operands: their memories, shapes and types."""

import math
from collections.abc import Iterator

from ranvier import target as chip
from ranvier.base.dtypes import DType
from ranvier.machine import ir
from ranvier.machine.ir import Access, Engine, Memory
from ranvier.target import Target

Faults = Iterator[tuple[str, str]]

_SEARCHED_MAX = 16_384
_ON_CHIP = (Memory.SBUF, Memory.PSUM)
_REACH = {
    Engine.TENSOR: ((Memory.PSUM,), (Memory.SBUF,)),
    Engine.VECTOR: (_ON_CHIP, _ON_CHIP),
    Engine.SCALAR: (_ON_CHIP, _ON_CHIP),
    Engine.GPSIMD: ((Memory.SBUF,), (Memory.SBUF,)),
    Engine.SYNC: ((Memory.REGISTER,), (Memory.SBUF,)),
    Engine.DMA: ((Memory.HBM, Memory.SBUF), (Memory.HBM, Memory.SBUF, Memory.REGISTER)),
}
"""The memories that each engine writes, and those that it reads."""


def _is_bitwise(fn: str) -> bool:
    return fn.startswith("bitwise") or fn.endswith("shift")


def _shape(access: Access) -> tuple[int, int]:
    return access.partitions, access.count


def operand_faults(instruction: ir.Instruction, target: Target) -> Faults:
    dst, *sources = ir.accesses(instruction)
    writes, reads = _REACH[instruction.engine]
    for access, allowed in (dst, writes), *((source, reads) for source in sources):
        if access.buffer.memory not in allowed:
            yield "memory", f"{instruction.engine} cannot use {access.buffer.name}, which is in {access.buffer.memory}"
    if isinstance(instruction, ir.Dma):
        moved = {max(1, access.partitions) * access.count for access in (dst, instruction.src)}
        if len(moved) > 1:
            yield "shape", f"the two sides of a DMA have {min(moved)} and {max(moved)} elements"
        if instruction.issuer is not Engine.GPSIMD:
            plain = dst.dtype is instruction.src.dtype and not (dst.pitch or instruction.src.pitch)
            if not (plain and target.hardware_dge):
                yield "type", f"on {target.name}, {instruction.issuer} cannot issue this DMA"
        if isinstance(instruction, ir.TurningDma):
            yield from _turning_dma(instruction, target)
    elif isinstance(instruction, ir.Swap):
        if not target.sendrecv or {dst.buffer.memory, instruction.src.buffer.memory} != {Memory.SBUF}:
            yield "memory", f"the cores of {target.name} cannot swap {instruction.src.buffer.name}"
        if (_shape(dst), dst.dtype) != (_shape(instruction.src), instruction.src.dtype):
            yield "shape", "the cores swap tiles of different shapes or types"
    elif isinstance(instruction, ir.Matmul):
        yield from _matmul(instruction, target)
    elif isinstance(instruction, ir.Transpose):
        yield from _transpose(instruction, target)
    elif isinstance(instruction, (ir.LargestEight, ir.StrikeOut)):
        yield from _search(instruction)
    elif isinstance(instruction, (ir.PartialMoments, ir.MeanAndVariance)):
        yield from _moments(instruction)
    elif instruction.engine is not Engine.DMA:
        yield from _along_partitions(instruction, target)


def _in_one_bank(dst: Access) -> Faults:
    bank = chip.PSUM_BANK_BYTES // dst.dtype.bytes
    start = dst.offset.constant % bank + sum(step % bank * (var.extent - 1) for var, step in dst.offset.terms.items())
    end = start + sum(stride * (count - 1) for stride, count in dst.dims) + 1
    if end * dst.dtype.bytes > chip.PSUM_BANK_BYTES:
        yield "matmul", f"the result ends {end * dst.dtype.bytes} bytes into a bank of {chip.PSUM_BANK_BYTES}"


def _turning_dma(dma: ir.TurningDma, target: Target) -> Faults:
    dst, src = ([count for _, count in access.dims] for access in (dma.dst, dma.src))
    dst, src = [dma.dst.partitions, *dst], [dma.src.partitions, *src] if dma.src.partitions else src
    if dst != [src[-1], *src[1:-1], src[0]]:
        yield "shape", f"a DMA cannot transpose {src} to {dst}"
    if not target.dma_transpose or dma.dst.dtype.bytes != 2:
        yield "type", f"on {target.name}, a DMA cannot transpose {dma.dst.dtype}"


def _matmul(matmul: ir.Matmul, target: Target) -> Faults:
    dst, stationary, moving = matmul.dst, matmul.stationary, matmul.moving
    if matmul.in_pairs:
        if not (target.double_row and all(map(ir.is_pair, (stationary, moving)))) or matmul.columns:
            yield "matmul", f"{target.name} cannot sum {stationary.dims} and {moving.dims} in pairs"
        stationary, moving = (each._replace(dims=each.dims[1:]) for each in (stationary, moving))
    if stationary.partitions != moving.partitions or _shape(dst) != (stationary.count, moving.count):
        yield "shape", f"{_shape(stationary)} and {_shape(moving)} do not multiply to {_shape(dst)}"
    if stationary.count > chip.PARTITIONS or len(stationary.dims) > 1 or moving.count > target.matmul_moving_max:
        yield "matmul", f"a stationary {stationary.dims} or a moving {moving.dims} is beyond the array"
    columns, start = matmul.columns or chip.PARTITIONS, dst.first_partition
    if columns < max(stationary.count, target.array_columns_min) or start.terms or start.constant % columns:
        yield "matmul", f"{stationary.count} columns from {start} on are not in one part of {columns} of the array"
    rows, start = matmul.rows or chip.PARTITIONS, stationary.first_partition
    steps = start.constant, *start.terms.values()
    if rows < max(stationary.partitions, target.array_columns_min) or any(step % rows for step in steps):
        yield "matmul", f"{stationary.partitions} rows from {start} on are not in one part of {rows} of the array"
    if matmul.step.bounds()[0] < 0:
        yield "matmul", f"the step {matmul.step} can be negative, so a sum may not start by overwriting"
    floats = stationary.dtype.is_float and moving.dtype.is_float
    if isinstance(matmul, ir.ScaledMatmul):
        yield from _scaled_matmul(matmul, target)
    elif not floats or dst.dtype is not DType.F32 or (stationary.dtype is DType.F32) != (moving.dtype is DType.F32):
        yield "type", f"{stationary.dtype} and {moving.dtype} do not multiply to {dst.dtype}"
    if target.matmul_moving_max * dst.dtype.bytes <= chip.PSUM_BANK_BYTES:
        yield from _in_one_bank(dst)


def _scaled_matmul(matmul: ir.ScaledMatmul, target: Target) -> Faults:
    if not target.microscaling or matmul.columns or matmul.in_pairs or matmul.dst.dtype is not DType.F32:
        yield "matmul", f"{target.name} cannot multiply MX data so"
    if matmul.stationary.partitions % chip.QUADRANT or matmul.stationary.count % 2:
        yield "shape", f"MX data of {_shape(matmul.stationary)} is not whole quadrants by pairs of columns"
    for data, scale in (matmul.stationary, matmul.stationary_scale), (matmul.moving, matmul.moving_scale):
        if scale is None or (data.dtype, scale.dtype) != (DType.U32, DType.U8) or _shape(scale) != _shape(data):
            yield "type", f"{data.buffer.name} is not MX data with its scales"


def _transpose(transpose: ir.Transpose, target: Target) -> Faults:
    dst, src, on_tensor = transpose.dst, transpose.src, transpose.engine is Engine.TENSOR
    limit = chip.PARTITIONS if on_tensor else chip.VECTOR_TRANSPOSE_MAX
    if _shape(dst) != _shape(src)[::-1] or max(_shape(src)) > limit:
        yield "shape", f"{transpose.engine} cannot transpose {_shape(src)} to {_shape(dst)}"
    landing = DType.F32 if on_tensor and not target.exact_tensor_transpose else src.dtype
    if dst.dtype is not landing or (on_tensor and not src.dtype.is_float):
        yield "type", f"{transpose.engine} cannot transpose {src.dtype} to {dst.dtype}"
    if on_tensor:
        yield from _in_one_bank(dst)


def _search(search: ir.LargestEight | ir.StrikeOut) -> Faults:
    src, eight = search.src, search.found if isinstance(search, ir.StrikeOut) else search.dst
    if _shape(eight) != (src.partitions, 8) or not 8 <= src.count <= _SEARCHED_MAX or len(src.dims) > 2:
        yield "shape", f"{src.dims} in {src.partitions} partitions cannot be searched for {_shape(eight)}"
    if isinstance(search, ir.StrikeOut) and _shape(search.dst) != _shape(src):
        yield "shape", f"{src.buffer.name} gives {_shape(src)} for a result of {_shape(search.dst)}"


def _moments(moments: ir.PartialMoments | ir.MeanAndVariance) -> Faults:
    dst, src = moments.dst, moments.src
    count, fits = (
        (6, src.count <= chip.BN_STATS_MAX) if isinstance(moments, ir.PartialMoments) else (2, src.count % 6 == 0)
    )
    if not fits or _shape(dst) != (src.partitions, count):
        yield "shape", f"the moments of {_shape(src)} cannot be {_shape(dst)}"
    if dst.dtype is not DType.F32 or not src.dtype.is_float:
        yield "type", f"the moments of {src.dtype} cannot be {dst.dtype}"


def _along_partitions(instruction: ir.Instruction, target: Target) -> Faults:
    dst = instruction.dst
    tiles: list[ir.Scalar | None] = []
    columns: list[ir.Scalar | None] = []
    functions: list[str] = []
    match instruction:
        case ir.Copy(src=src) | ir.Reciprocal(src=src) | ir.LoadRegister(src=src) | ir.AffineSelect(src=src):
            tiles = [src]
        case ir.Scan(fn=fn, src=src, ones=ones):
            tiles, functions = [ones, src], ["multiply", fn]
        case ir.RangeSelect(src=src, low=low, high=high, maximum=maximum):
            tiles, columns = [src], [low, high, maximum]
            if not (target.range_select and src.dtype.is_float and dst.dtype is DType.F32):
                yield "type", f"{target.name} cannot select a range of {src.dtype} into {dst.dtype}"
        case ir.CopyWhere(src=chosen, predicate=predicate):
            tiles = [chosen, predicate]
            if predicate.dtype is not DType.U8 or (isinstance(chosen, Access) and chosen.dtype is not dst.dtype):
                yield "type", "a predicated copy takes a uint8 predicate, and does not convert"
        case ir.Pick(src=src, indices=indices):
            tiles = [indices]
            if indices.dtype is not DType.U32 or src.dtype is not dst.dtype:
                yield "type", "a gather within partitions takes uint32 indices, and does not convert"
        case ir.TensorTensor(fn=fn, left=left, right=right):
            tiles, functions = [left, right], [fn]
            if instruction.engine is Engine.GPSIMD and {dst.dtype, left.dtype, right.dtype} - {DType.S32, DType.U32}:
                yield "type", "GpSimd's exact arithmetic takes 32-bit integers"
        case ir.TensorScalar(src=src, stages=stages, maximum=maximum):
            tiles, functions = [src], [stage.fn for stage in stages]
            columns = [maximum, *(stage.operand for stage in stages)]
        case ir.ScalarTensorTensor(src=src, stages=(first, second)):
            tiles, columns = [src, second.operand], [first.operand]
        case ir.Activation(src=src, scale=scale, bias=bias, total=total):
            tiles, columns = [src], [scale, bias, total]
            if not target.constant_activation_bias and not isinstance(bias, Access | None):
                yield "type", "before NeuronCore-v3 an activation's bias is a tile"
        case ir.Reduce(fn=fn, src=src, trailing=trailing):
            kept = src._replace(dims=src.dims[:-trailing])
            tiles, functions = [kept], [fn]
    if isinstance(instruction, ir.Iota) and math.prod(count for _, count in instruction.steps) != dst.count:
        yield "shape", f"the steps {instruction.steps} do not fill {dst.count} elements"
    operands = [tile for tile in tiles if isinstance(tile, Access)]
    for tile in operands:
        if _shape(tile) != _shape(dst):
            yield "shape", f"{tile.buffer.name} gives {_shape(tile)} for a result of {_shape(dst)}"
    if sum(tile.buffer.memory is Memory.PSUM for tile in operands) > 1:
        yield "memory", "two inputs are in PSUM"
    for column in columns:
        if isinstance(column, Access) and _shape(column) != (dst.partitions, 1):
            yield "shape", f"{column.buffer.name} is not a column of {dst.partitions}"
        if isinstance(column, Access) and column.dtype is not DType.F32:
            yield "type", f"the column {column.buffer.name} is {column.dtype}, and not f32"
    if any(map(_is_bitwise, functions)):
        integers = all(tile.dtype is dst.dtype and tile.dtype.is_integer for tile in operands)
        if not (integers and all(map(_is_bitwise, functions))):
            yield "type", "bitwise functions take integers of one type, and do not mix with arithmetic"
    if instruction.engine is Engine.SCALAR and not isinstance(instruction, ir.Activation) and not target.scalar_copies:
        yield "type", "before NeuronCore-v3 the Scalar engine runs only activations"
