"""Keeps a kernel within an instruction budget. The vendor unrolls every `range`, so large loops go on the device."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ranvier.base.affine import Affine, Var
from ranvier.machine import ir
from ranvier.machine.device_loop import can_roll, device_loop
from ranvier.machine.footprint import live_in_psum
from ranvier.machine.ir import Body, Piece, nest, substitute, unrolled_size

LAUNCH_RESERVE = 64
"""Instructions left in each launch for barriers."""


def restrict(piece: Piece, var: Var, start: Affine, count: int) -> Piece:
    """The points of `piece` at which `var` is one of the `count` from `start`."""
    part = Var(var.name, count)
    grid = tuple(part if other == var else other for other in piece.grid if other != var or count > 1)
    return Piece(piece.prologue, grid, substitute(piece.body, {var: start + Affine.of(part)}))


def fits_a_launch(piece: Piece, budget: int) -> bool:
    """Whether `roll` can cut `piece` into bodies within `budget`."""
    point = unrolled_size(piece.prologue) + unrolled_size(piece.body)
    if 2 * point <= budget - LAUNCH_RESERVE:
        return True
    streamed = _stream((*piece.prologue, *piece.body), budget // 8)
    return unrolled_size(streamed) <= budget - LAUNCH_RESERVE


def roll(piece: Piece, wanted: int, budget: int) -> Iterator[Body]:
    """Bodies that together do the work of `piece`: each within `budget`, and near `wanted` where a loop allows."""
    room = budget - LAUNCH_RESERVE
    whole = piece.statements()
    size = unrolled_size(whole)
    if size <= min(wanted, room) or (size <= room and not piece.grid):
        yield whole
        return
    if rollable := tuple(var for var in piece.grid if can_roll(var, piece.body)):
        unrolled = nest([var for var in piece.grid if var not in rollable], piece.body)
        parts = list(_roll_grid(Piece(piece.prologue, rollable, unrolled), min(wanted, room // 2)))
        if all(unrolled_size(part) <= room for part in parts):
            yield from parts
            return
    yield from _cut(Piece(_stream(piece.prologue, budget // 8), piece.grid, _stream(piece.body, budget // 8)), room)


def _roll_grid(piece: Piece, wanted: int) -> Iterator[Body]:
    """Every trip of a device loop drains the engines, so each trip takes as many points as `wanted` allows."""
    outer, body = list(piece.grid), piece.body
    while outer and unrolled_size(body) * outer[-1].extent <= wanted:
        body = nest([outer.pop()], body)
    if not outer:
        yield (*piece.prologue, *body)
        return
    var = outer[-1]
    most = max(1, wanted // unrolled_size(body))
    together = next((count for count in range(most, most // 2, -1) if var.extent % count == 0), most)
    trips, rest = divmod(var.extent, together)
    if rest:
        yield from _roll_grid(
            restrict(Piece(piece.prologue, tuple(outer), body), var, Affine(trips * together), rest), wanted
        )
    high, low = Var(f"{var.name}_high", trips), Var(var.name, together)
    body = nest([low] if together > 1 else [], substitute(body, {var: Affine.of(high, together) + Affine.of(low)}))
    counters = [counter for counter in (*outer[:-1], high) if counter.extent > 1]
    yield (*piece.prologue, *(device_loop(counters, body) if counters else body))


def _stream(body: Body, wanted: int) -> Body:
    """Puts on the device the outermost loops along a row or a sum, where a single point of the grid is too long.

    Nothing in PSUM may outlive a trip, or the loop.
    """
    rolled: list[ir.Statement] = []
    for statement, psum in zip(body, live_in_psum(body), strict=True):
        if not isinstance(statement, ir.Loop) or psum or unrolled_size((statement,)) <= wanted // 4:
            rolled.append(statement)
        elif can_roll(statement.var, statement.body) and unrolled_size(statement.body) <= 4 * wanted:
            counters, inner = [statement.var], statement.body
            while len(inner) == 1 and isinstance(inner[0], ir.Loop) and can_roll(inner[0].var, inner[0].body):
                counters, inner = [*counters, inner[0].var], inner[0].body
            rolled += device_loop(counters, inner)
        else:
            rolled.append(replace(statement, body=_stream(statement.body, wanted)))
    return tuple(rolled)


def _cut(piece: Piece, room: int) -> Iterator[Body]:
    """Shares the points of a grid among bodies of at most `room` instructions."""
    if not piece.grid or unrolled_size(piece.statements()) <= room:
        yield piece.statements()
        return
    var = piece.grid[0]
    each = unrolled_size(piece.body) * math.prod(inner.extent for inner in piece.grid[1:])
    step = max(1, (room - unrolled_size(piece.prologue)) // each)
    for start in range(0, var.extent, step):
        yield from _cut(restrict(piece, var, Affine(start), min(step, var.extent - start)), room)
