"""Shares a kernel's pieces between the two cores of a logical core."""

from collections.abc import Sequence
from dataclasses import replace

from ranvier.base.affine import ZERO, Affine, Var
from ranvier.machine import ir
from ranvier.machine.ir import CORE, Access, Body, Buffer, Memory, Piece, substitute_outer


def restrict(piece: Piece, var: Var, start: Affine, count: int) -> Piece:
    """The points of `piece` at which `var` is one of the `count` from `start`."""
    part = Var(var.name, count)
    grid = tuple(part if other == var else other for other in piece.grid if other != var or count > 1)
    return Piece(piece.prologue, grid, substitute_outer(piece.body, {var: start + Affine.of(part)}))


def shard(pieces: Sequence[Piece], cores: int) -> list[Piece]:
    """Both cores run the same loops, each over its half. Both compute a last single point."""
    if cores == 1:
        return list(pieces)
    shared = [piece for piece in pieces if piece.on_both_cores]
    single: list[Piece] = []
    for piece in (piece for piece in pieces if not piece.on_both_cores):
        while piece.grid:
            var = min(piece.grid, key=lambda var: var.extent % 2 / var.extent)
            half = var.extent // 2
            shared.append(restrict(piece, var, Affine.of(CORE, half), half))
            if var.extent % 2 == 0:
                break
            piece = restrict(piece, var, Affine(2 * half), 1)
        else:
            single.append(piece)
    return shared + [Piece((), (), stored_by_first_core(piece.statements())) for piece in single]


def stored_by_first_core(body: Body) -> Body:
    """Real chips need both cores to run the same instructions, so the second core stores to scratch of its own."""
    scratch: list[Buffer] = []

    def change(instruction: ir.Instruction) -> list[ir.Statement]:
        if not isinstance(instruction, ir.Dma) or instruction.dst.buffer.memory is not Memory.HBM:
            return [instruction]
        dst, rows = instruction.dst, max(1, instruction.src.partitions)
        scratch.append(Buffer(f"discard{len(scratch)}", Memory.HBM, dst.dtype, 0, dst.count, private=True))
        dims = (dst.count // rows, rows), (1, dst.count // rows)
        return [replace(instruction, discard=Access(scratch[-1], dst.dtype, ZERO, dims if rows > 1 else dims[1:]))]

    body = ir.map_instructions(body, change)
    return (*map(ir.Allocate, scratch), *body)
