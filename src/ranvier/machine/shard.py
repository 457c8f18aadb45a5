"""Shares a kernel's pieces between the two cores of a logical core."""

from collections.abc import Sequence

from ranvier.base.affine import Affine, Var
from ranvier.machine.ir import CORE, OnCore, Piece, substitute_outer, unrolled_size


def restrict(piece: Piece, var: Var, start: Affine, count: int) -> Piece:
    """The points of `piece` at which `var` is one of the `count` from `start`."""
    part = Var(var.name, count)
    grid = tuple(part if other == var else other for other in piece.grid if other != var or count > 1)
    return Piece(piece.prologue, grid, substitute_outer(piece.body, {var: start + Affine.of(part)}))


def shard(pieces: Sequence[Piece], cores: int) -> list[Piece]:
    """Both cores run the same loops, each over its half. A last single point goes to the core that has less to do."""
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
    load = [0, 0]
    for body in sorted((piece.statements() for piece in single), key=unrolled_size, reverse=True):
        core = load.index(min(load))
        load[core] += unrolled_size(body)
        shared.append(Piece((), (), (OnCore(core, body),)))
    return shared
