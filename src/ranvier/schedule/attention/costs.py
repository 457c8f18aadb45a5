"""Prices what one tile of queries does with its scores against a block of keys."""

from typing import NamedTuple

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.schedule.cost import Cost, Streams, activation_ns, pass_ns, product_ns
from ranvier.target import PARTITIONS, PSUM_BANK_BYTES, Target, cycles

STATISTIC_STEPS = 4
"""The steps of Vector on a tile of queries' maximum, total and scale."""
ONLINE_STEPS = 4
"""Those that bring the sums over earlier keys to a new maximum."""


class Row(NamedTuple):
    queries: int
    keys: int
    width: int
    """Of each result, or 0 if only the sums of the weights are wanted."""
    dtype: DType
    """Of the weights."""
    tiles: int
    """The parts in which the scores leave PSUM."""
    steps: int
    """The instructions that each such part takes."""
    turns: int
    turns_by_dma: bool
    online: bool
    grouped: int
    """The tiles of queries that share the instructions on their statistics."""


def row_cost(row: Row, target: Target) -> Cost:
    """All but its two products."""
    costs, small_ns = target.costs, pass_ns(1, target)
    streams = Streams(
        vector_ns=row.tiles * (row.steps * pass_ns(ceil_div(row.keys, row.tiles), target) + costs.vector_readout_ns),
        scalar_ns=activation_ns(row.keys, target, reads_column=True) + costs.scalar_readout_ns,
    )
    streams.vector_ns += STATISTIC_STEPS * small_ns / row.grouped
    if row.online:
        streams.add(Streams(ONLINE_STEPS * small_ns + pass_ns(row.width, target), activation_ns(1, target)))
    if not row.width:
        return Cost(vector_ns=streams.as_vector_ns())
    if not row.online:
        scaling_ns = activation_ns(row.width, target, reads_column=True)
        streams.add(Streams(either_ns=pass_ns(row.width, target), moved_ns=scaling_ns))
    if row.turns_by_dma:
        moving = cycles.turn_occupancy(cycles.Turn(PARTITIONS, row.turns * row.queries, row.dtype.bytes), target)
        return Cost(dma_ns=moving.ns(), vector_ns=streams.as_vector_ns())
    streams.add(_turning(row, target))
    fp32, height = row.dtype is DType.F32, ceil_div(row.keys, row.turns)
    tensor_ns = row.turns * product_ns(row.queries, height, row.queries, target, fp32=fp32, transpose=True)
    return Cost(tensor_ns=tensor_ns, vector_ns=streams.as_vector_ns())


def _turning(row: Row, target: Target) -> Streams:
    """The weights leave PSUM a bank at a time. A chip that transposes by a product first makes them finite."""
    landed = row.dtype if target.exact_tensor_transpose else DType.F32
    elements = row.turns * row.queries
    banks = ceil_div(elements * landed.bytes, PSUM_BANK_BYTES)
    tiles = cycles.Tile(row.dtype.value), cycles.Tile(landed.value, in_psum=True)
    here_ns, there_ns = (
        banks * cycles.stream_ns(cycles.Stream("tensor_copy", engine, elements // banks, tiles), target)
        for engine in ("vector", "scalar")
    )
    words = row.keys * row.dtype.bytes // DType.U32.bytes
    clearing_ns = 0 if target.exact_tensor_transpose else pass_ns(words, target)
    return Streams(vector_ns=clearing_ns, either_ns=here_ns, moved_ns=there_ns)
