"""Stores each weight in the order in which its kernel reads it, so that every DMA of it is one run a partition."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ranvier.base.affine import Affine, coalesce, row_major
from ranvier.machine import ir
from ranvier.machine.code import KernelCode, Segment
from ranvier.machine.ir import Access, Buffer, Piece


def _segment(src: Access) -> tuple[Segment, Affine, list[tuple[int, int]]]:
    """All that a DMA reads as its loops run, and its offset and pattern within a gapless copy of that."""
    loops = sorted(src.offset.terms.items(), key=lambda term: (-abs(term[1]), term[0].extent))
    walk = [(stride, var.extent) for var, stride in loops] + list(src.dims)
    strides = row_major(count if stride else 1 for stride, count in walk)
    offset = Affine(0, {var: stride for (var, _), stride in zip(loops, strides, strict=False)})
    dims = [(new if old else 0, count) for (old, count), new in zip(src.dims, strides[len(loops) :], strict=True)]
    return Segment(src.offset.constant, tuple(coalesce(dim for dim in walk if dim[0]))), offset, dims


def _by_partition(dims: list[tuple[int, int]], partitions: int) -> tuple[tuple[int, int], ...]:
    split, covered = 0, 1
    while covered < partitions:
        covered *= dims[split][1]
        split += 1
    return (*(coalesce(dims[:split]) or [(1, 1)]), *(coalesce(dims[split:]) or [(1, 1)]))


def pack_weights(code: KernelCode, weights: Sequence[Buffer]) -> KernelCode:
    if not weights:
        return code
    starts: dict[Buffer, dict[Segment, int]] = {buffer: {} for buffer in weights}
    sizes = dict.fromkeys(weights, 0)
    moves = {}
    for piece in code.pieces:
        for dma, _ in ir.instructions(piece.statements()):
            if isinstance(dma, ir.Dma) and (buffer := dma.src.buffer) in starts:
                segment, offset, dims = _segment(dma.src)
                if segment not in starts[buffer]:
                    starts[buffer][segment] = sizes[buffer]
                    sizes[buffer] += math.prod(count for _, count in segment.dims)
                moves[id(dma)] = offset + starts[buffer][segment], _by_partition(dims, dma.dst.partitions)
    packed = {buffer: replace(buffer, size=sizes[buffer]) for buffer in weights}

    def redirect(dma: ir.Instruction) -> list[ir.Statement]:
        if not isinstance(dma, ir.Dma) or id(dma) not in moves:
            return [dma]
        return [ir.Dma(dma.engine, dma.dst, Access(packed[dma.src.buffer], dma.src.dtype, *moves[id(dma)]))]

    pieces = [
        Piece(ir.map_instructions(piece.prologue, redirect), piece.grid, ir.map_instructions(piece.body, redirect))
        for piece in code.pieces
    ]
    packings = {code.operands.index(buffer): tuple(starts[buffer]) for buffer in weights}
    operands = tuple(packed.get(buffer, buffer) for buffer in code.operands)
    return replace(code, operands=operands, pieces=tuple(pieces), packings=packings)
