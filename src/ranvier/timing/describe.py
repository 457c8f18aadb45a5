"""Describes a traced instruction for the formulas of `target.cycles`."""

from math import ceil
from typing import Any, NamedTuple

from ranvier.sim.trace import Access, Instruction
from ranvier.target import DMA_ENGINES, PARTITIONS, PARTITIONS_PER_DMA_ENGINE, Target, cycles

_STREAMED_INPUTS = {
    "tensor_tensor": (0, 1),
    "tensor_copy_predicated": (0, 1),
    "select_reduce": (0, 1),
    "scalar_tensor_tensor": (0, -1),
    "iota": (),
    "memset": (),
    "nc_n_gather": (),
    "local_gather": (),
}
"""Which inputs are streamed through, where that is not just the first."""
_COLUMN_INPUTS = {
    "activation": slice(1, 3),
    "tensor_scalar": slice(1, 3),
    "tensor_scalar_reduce": slice(1, 2),
    "scalar_tensor_tensor": slice(1, 2),
    "tensor_tensor_scan": slice(2, 3),
}
"""Which inputs are either constants or tiles of one number for each partition."""
NARROW_RUN_BYTES = 8


class Move(NamedTuple):
    """A transfer: who issues it, and what it then occupies."""

    issuer: str
    issue_ns: float
    engines: int
    """A bit for each DMA engine that it uses."""
    occupancy: cycles.Occupancy
    hbm_bytes: int
    is_narrow_store: bool = False
    """Such a store was measured to complete far later than its occupancy explains."""


def product(instruction: Instruction) -> cycles.Product:
    stationary, options = instruction.inputs[0], instruction.options
    depth, rows = stationary.shape[0], stationary.free_size
    if instruction.op == "nc_transpose" or options.get("is_transpose"):
        return cycles.Product(depth, rows, depth, stationary.dtype == "float32", transpose=True)
    moving = instruction.inputs[1]
    pairs = 2 if options.get("double_row") else 1
    fp32 = "float32" in (stationary.dtype, moving.dtype)
    return cycles.Product(depth, rows // pairs, moving.free_size // pairs, fp32, onezero=bool(options.get("onezero")))


def stream(instruction: Instruction) -> cycles.Stream:
    op, options, inputs = instruction.op, instruction.options, instruction.inputs
    streamed = [*instruction.outputs[:1], *(inputs[i] for i in _STREAMED_INPUTS.get(op, (0,)) if inputs)]
    tensors = [operand for operand in streamed if isinstance(operand, Access)]
    operators = tuple(options[name] for name in ("op", "op0", "op1") if options.get(name))
    return cycles.Stream(
        op,
        instruction.engine,
        max((tensor.free_size for tensor in tensors), default=1),
        tuple(map(_tile, tensors)),
        ("zero",) if op == "memset" and inputs[0] == 0 else operators,
        reads_out="reduce_cmd" in options and len(instruction.writes) > 1,
        partitions=max((tensor.shape[0] for tensor in tensors), default=1),
        dynamic=any(tensor.shift for tensor in tensors),
        reads_column=any(isinstance(operand, Access) for operand in inputs[_COLUMN_INPUTS.get(op, slice(0))]),
    )


def _tile(tensor: Access) -> cycles.Tile:
    strides = [stride for stride, count in zip(tensor.strides[1:], tensor.shape[1:], strict=True) if count > 1]
    stride_bytes = cycles.stride_bytes(strides[-1] if strides else 1, tensor.itemsize)
    return cycles.Tile(tensor.dtype, tensor.storage.memory == "psum", stride_bytes)


def move(instruction: Instruction, target: Target) -> Move:
    tensors: list[Any] = [*instruction.outputs, *instruction.inputs]
    result, *sources = tensors
    shifted = [tensor for tensor in tensors if tensor.shift]
    rows = max((tensor.shape[0] for tensor in shifted if tensor.shift.per_row), default=0)
    mode = "swdge" if rows else instruction.options.get("dge_mode", "unknown")
    transposing = instruction.op == "dma_transpose"
    issuer = cycles.issuer(mode, instruction.options.get("engine", "unknown"), transposing=transposing)
    run = min(tensor.run_bytes // tensor.itemsize for tensor in tensors)
    issue_ns = cycles.issue_ns(issuer, target, dynamic=bool(shifted), indexed_rows=rows, runs=result.size / run)
    if mode == "none":
        issue_ns = target.costs.trigger_ns
    hbm_bytes = sum(tensor.nbytes for tensor in tensors if not tensor.storage.on_chip)

    if transposing:
        run_bytes = 0 if sources[0].storage.on_chip else _transposed_run_bytes(sources[0])
        turn = cycles.Turn(result.shape[0], result.free_size, result.itemsize, run_bytes)
        return Move(issuer, issue_ns, _engines(result), cycles.turn_occupancy(turn, target), hbm_bytes)

    tile = min((tensor for tensor in tensors if tensor.storage.on_chip), key=lambda each: each.shape[0], default=None)
    partitions = 0 if tile is None else tile.shape[0]
    runs, run_bytes = result.size / run / (partitions or 1), run * max(tensor.itemsize for tensor in tensors)
    # Adding sources takes as long as a copy of each.
    copies = [
        cycles.Transfer(partitions, runs, run_bytes, not source.storage.on_chip, not result.storage.on_chip)
        for source in sources
    ]
    occupancies = [cycles.transfer_occupancy(copy, target) for copy in copies]
    total = cycles.Occupancy(*map(sum, zip(*occupancies, strict=True)))
    engines = engine_bits(0, DMA_ENGINES) if tile is None else _engines(tile)
    is_narrow = run * result.itemsize <= NARROW_RUN_BYTES and result.size >= run * PARTITIONS
    return Move(issuer, issue_ns, engines, total, hbm_bytes, is_narrow and not result.storage.on_chip)


def engine_bits(first: int, end: int) -> int:
    return (1 << end) - (1 << first)


def _engines(tile: Access) -> int:
    first = tile.first_partition
    return engine_bits(first // PARTITIONS_PER_DMA_ENGINE, ceil((first + tile.shape[0]) / PARTITIONS_PER_DMA_ENGINE))


def _transposed_run_bytes(source: Access) -> int:
    """The source's contiguous run in whichever order its axes are read."""
    run = 1
    for stride, count in sorted(zip(source.strides, source.shape, strict=True)):
        if stride == run:
            run *= count
    return (source.shape[-1] if source.shift and source.shift.per_row else run) * source.itemsize
