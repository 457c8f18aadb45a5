"""How long a DMA transfer occupies which DMA engines."""

from collections.abc import Hashable
from math import ceil
from typing import Any, NamedTuple

from ranvier.sim.dtypes import ITEM_BYTES
from ranvier.sim.trace import Access, Instruction
from ranvier.target import (
    DMA_ENGINES,
    DMA_TRANSPOSE_COLUMNS,
    DMA_TRANSPOSE_SHARE_HBM,
    DMA_TRANSPOSE_SHARE_SBUF,
    PARTITIONS_PER_DMA_ENGINE,
    Target,
)

TRANSFERS = frozenset({"dma_copy", "dma_transpose", "dma_compute", "sendrecv"})


class Transfer(NamedTuple):
    engines: range
    busy_bytes: float
    """The work of the busiest engine, as the bytes that it could have moved at full speed in the same time."""
    hbm_bytes: int
    indexed: bool = False
    """Whether it gathers or scatters."""


def transfers(instructions: list[Instruction], target: Target) -> dict[Instruction, Transfer]:
    """The work of each transfer among `instructions`, worked out once for each geometry."""
    known: dict[tuple[Hashable, ...], Transfer] = {}
    found = {}
    for instruction in instructions:
        if instruction.op in TRANSFERS:
            tensors: list[Any] = [*instruction.outputs, *instruction.inputs]
            key = instruction.op, *map(_geometry, tensors)
            work = known.get(key)
            if work is None:
                work = known[key] = _transfer(instruction.op, tensors, target)
            found[instruction] = work
    return found


def _geometry(tensor: Access) -> Hashable:
    partition = _first_partition(tensor) if tensor.storage.row_bytes else None
    return tensor.shape, tensor.strides, tensor.dtype, partition, tensor.shift and tensor.shift.per_row


def _transfer(op: str, tensors: list[Access], target: Target) -> Transfer:
    result, *sources = tensors
    hbm_bytes = sum(tensor.nbytes for tensor in tensors if not tensor.storage.row_bytes)
    indexed = any(tensor.shift and tensor.shift.per_row for tensor in tensors)

    if op == "dma_transpose":
        (source,) = sources
        rows = min(result.shape[0], PARTITIONS_PER_DMA_ENGINE)
        columns = ceil(result.free_size / DMA_TRANSPOSE_COLUMNS) * DMA_TRANSPOSE_COLUMNS
        if source.storage.row_bytes:
            share = DMA_TRANSPOSE_SHARE_SBUF
        else:
            share = min(DMA_TRANSPOSE_SHARE_HBM, _transposed_run_bytes(source) / target.dma_min_run_bytes)
        return Transfer(_engines(result), rows * columns * result.itemsize / share, hbm_bytes, indexed)

    run_elements = min(tensor.run_bytes // tensor.itemsize for tensor in tensors)
    run_bytes = run_elements * max(tensor.itemsize for tensor in tensors)
    runs = result.size / run_elements
    if tiles := [tensor for tensor in tensors if tensor.storage.on_chip]:
        tile = min(tiles, key=lambda each: each.shape[0])
        engines, partitions = _engines(tile), tile.shape[0]
        busiest_runs = runs * min(partitions, PARTITIONS_PER_DMA_ENGINE) / partitions
    else:
        engines, busiest_runs = range(DMA_ENGINES), runs / DMA_ENGINES  # Assumed: a copy within HBM is spread evenly.
    busy_bytes = busiest_runs * max(run_bytes, target.dma_min_run_bytes)
    # Adding two sources runs at half speed, which is the cost of one copy for each.
    return Transfer(engines, busy_bytes * len(sources), hbm_bytes, indexed)


def _engines(tile: Access) -> range:
    first = _first_partition(tile)
    return range(first // PARTITIONS_PER_DMA_ENGINE, ceil((first + tile.shape[0]) / PARTITIONS_PER_DMA_ENGINE))


def _first_partition(tile: Access) -> int:
    storage = tile.storage
    return tile.offset * ITEM_BYTES[tile.dtype] // storage.row_bytes + (storage.address[0] if storage.address else 0)


def _transposed_run_bytes(source: Access) -> int:
    """The source's contiguous run in whichever order its axes are read."""
    run = 1
    for stride, count in sorted(zip(source.strides, source.shape, strict=True)):
        if stride == run:
            run *= count
    return (source.shape[-1] if source.shift and source.shift.per_row else run) * source.itemsize
