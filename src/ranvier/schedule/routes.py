"""How a block travels between HBM and SBUF, and what that costs. The planner and the builder both ask here."""

from __future__ import annotations

import math
from typing import NamedTuple

from ranvier.base.affine import Affine, Dim, coalesce
from ranvier.base.dtypes import DType
from ranvier.machine.cost import dma_ns
from ranvier.schedule.tiles import Lanes, Sizes, by_stride, pick_lanes, tile_count, volume
from ranvier.target import VECTOR_TRANSPOSE_MAX, Target

DMA_DIMS = 4
"""No limit is documented for a DMA, and the vendor's own kernels use no more than this."""
SMALL_GAP_BYTES = 32


class Cost(NamedTuple):
    dma_ns: float = 0
    tensor_cycles: float = 0
    vector_cycles: float = 0
    """Of Vector and Scalar together."""
    sbuf_bytes: int = 0
    instructions: int = 0

    def plus(self, other: Cost, times: float = 1) -> Cost:
        """The time of `other` is spent `times` over; its room and its instructions are counted once."""
        return Cost(
            self[0] + other[0] * times,
            self[1] + other[1] * times,
            self[2] + other[2] * times,
            self[3] + other[3],
            self[4] + other[4],
        )


class Hull(NamedTuple):
    """The runs of HBM that hold a strided or overlapping view, and that view over a gapless copy of them."""

    dims: list[Dim]
    strides: Sizes


def hull(index: Affine, sizes: Sizes, item_bytes: int, target: Target) -> Hull:
    """Small gaps are read too: a short run costs DMA as much as a long one, and a stride on chip is free."""
    dims: list[Dim] = [(1, 1)]
    strides, below = {}, 1
    for axis in by_stride(sizes, index):
        stride, (unit, count) = abs(index.terms[axis]), dims[-1]
        short = unit == 1 and stride * item_bytes < target.dma_min_run_bytes
        small_gap = short and (stride <= 3 * count or stride * item_bytes <= SMALL_GAP_BYTES)
        if stride % unit == 0 and (stride <= unit * count or small_gap):
            strides[axis] = below * stride // unit
            dims[-1] = unit, count + (sizes[axis] - 1) * stride // unit
        else:
            below *= count
            strides[axis] = below
            dims.append((stride, sizes[axis]))
    return Hull(dims[::-1], strides)


def free_sizes(index: Affine, sizes: Sizes, lanes: Lanes) -> Sizes:
    return {axis: sizes[axis] for axis in index.terms if axis not in lanes and sizes[axis] > 1}


class Route(NamedTuple):
    lanes: Lanes
    """The lanes of the DMA. If they are not those asked for, the block is transposed on chip."""
    cost: Cost


def transposes_on_tensor(dtype: DType, target: Target, *, for_matmul: bool) -> bool:
    """Before NeuronCore-v3 a Tensor-engine transpose spreads Inf and NaN, so only a matmul's operands take it."""
    return dtype in (DType.F32, DType.BF16, DType.F16) and (target.exact_tensor_transpose or for_matmul)


def route(
    index: Affine,
    sizes: Sizes,
    lanes: Lanes,
    dtype: DType,
    target: Target,
    *,
    storing: bool = False,
    for_matmul: bool = False,
) -> Route:
    sizes = {axis: sizes[axis] for axis in index.terms} | {a: t for a, t in lanes.items() if a not in index.terms}
    direct = Route(lanes, _direct(index, sizes, lanes, dtype, target, storing))
    backwards = any(index.terms.get(axis, 0) < 0 for axis in lanes)
    order = by_stride([axis for axis in index.terms if sizes[axis] > 1], index)
    if not backwards and (not order or order[0] not in lanes):
        return direct
    other = pick_lanes([axis for axis in order if axis not in lanes and index.terms[axis] > 0], sizes)
    turns = tile_count(sizes, lanes | other)
    source, result = (lanes, other) if storing else (other, lanes)
    room = volume(sizes) // volume(result) * dtype.bytes
    if transposes_on_tensor(dtype, target, for_matmul=for_matmul):
        passes = 1 if dtype.bytes == 2 else target.fp32_transpose_passes
        turning = Cost(0, turns * max(64, volume(source)) * passes, turns * (volume(source) + 32), room, 2 * turns)
    else:
        turns *= math.prod(-(-volume(group) // VECTOR_TRANSPOSE_MAX) for group in (lanes, other))
        turning = Cost(0, 0, 150 * turns, room, 2 * turns)
    turned = Route(other, _direct(index, sizes, other, dtype, target, storing).plus(turning))
    busy = turned.cost.dma_ns + (turning.tensor_cycles / target.tensor_ghz + turning.vector_cycles) / 2
    return turned if backwards or busy < direct.cost.dma_ns else direct


def _direct(index: Affine, sizes: Sizes, lanes: Lanes, dtype: DType, target: Target, storing: bool) -> Cost:
    free = free_sizes(index, sizes, lanes)
    if storing:
        dims = coalesce((index.terms[axis], free[axis]) for axis in reversed(by_stride(free, index)))
    else:
        dims = hull(index, free, dtype.bytes, target).dims
    run = dims[-1][1] if dims and dims[-1][0] == 1 else 1
    tiles = tile_count({axis: sizes[axis] for axis in lanes}, lanes)
    counts = [tiles, *(count for _, count in dims if count > 1)]
    elements = math.prod(counts)
    transfers = math.prod(counts[: -(DMA_DIMS - max(1, len(lanes)))])
    busy = dma_ns(volume(lanes), elements // run, run * dtype.bytes, target)
    return Cost(max(busy, transfers * target.dma_issue_ns), 0, 0, elements * dtype.bytes, transfers)


def packed(index: Affine, sizes: Sizes, lanes: Lanes, dtype: DType, target: Target) -> Cost:
    """A block of a weight, which is stored as one run for each partition."""
    room = tile_count({axis: sizes[axis] for axis in index.terms}, lanes) * dtype.bytes
    return Cost(max(dma_ns(volume(lanes), 1, room, target), target.dma_issue_ns), 0, 0, room, 1)
