"""How much of SBUF and PSUM a program holds at once."""

from typing import NamedTuple

from ranvier.base.affine import ceil_div
from ranvier.machine import ir
from ranvier.machine.ir import Body, Buffer, Memory, Piece
from ranvier.target import PATTERN_COUNT_MAX, PSUM_BANK_BYTES, PSUM_BANKS, Target

SBUF_RESERVE_BYTES = 2048
"""Left for the vendor's own tiles, and for the counters of a device loop."""


class Footprint(NamedTuple):
    sbuf_bytes: int
    psum_banks: int
    largest_tile: int


def room(buffer: Buffer) -> tuple[int, int]:
    """The bytes of SBUF and the banks of PSUM that a tile takes in each partition."""
    size = buffer.size * buffer.dtype.bytes
    return (4 * ceil_div(size, 4), 0) if buffer.memory is Memory.SBUF else (0, ceil_div(size, PSUM_BANK_BYTES))


def footprint(body: Body) -> Footprint:
    return _scan(body)[0]


def _scan(body: Body) -> tuple[Footprint, set[Buffer]]:
    """The peak of the tiles that `body` allocates, and the outer buffers that it uses.

    A tile lives from the first statement that uses it to the last, and all through a loop that uses it.
    """
    allocated_at: dict[Buffer, int] = {}
    lives: dict[tuple[Buffer, int], list[int]] = {}
    outer: set[Buffer] = set()
    sbuf, psum, largest = [0] * len(body), [0] * len(body), 0
    for place, statement in enumerate(body):
        if isinstance(statement, ir.Allocate):
            if statement.buffer.memory in (Memory.SBUF, Memory.PSUM):
                allocated_at[statement.buffer] = place
                largest = max(largest, statement.buffer.size)
            continue
        if isinstance(statement, ir.Loop):
            inner, used = _scan(statement.body)
            sbuf[place], psum[place], largest = inner.sbuf_bytes, inner.psum_banks, max(largest, inner.largest_tile)
        else:
            used = {access.buffer for access in ir.accesses(statement)}
        for buffer in used:
            if buffer in allocated_at:
                lives.setdefault((buffer, allocated_at[buffer]), [place, place])[1] = place
            else:
                outer.add(buffer)
    for (buffer, _), (first, last) in lives.items():
        size, banks = room(buffer)
        for place in range(first, last + 1):
            sbuf[place] += size
            psum[place] += banks
    return Footprint(max(sbuf, default=0), max(psum, default=0), largest), outer


def live_in_psum(body: Body) -> list[set[Buffer]]:
    """For each statement, the tiles of PSUM that `body` allocates and that are live while it runs."""
    live: list[set[Buffer]] = [set() for _ in body]
    first: dict[Buffer, int | None] = {}
    for place, statement in enumerate(body):
        if isinstance(statement, ir.Allocate):
            if statement.buffer.memory is Memory.PSUM:
                first[statement.buffer] = None
        elif first:
            for tile in ir.buffers(statement) & first.keys():
                start = first[tile]
                for during in range(place if start is None else start, place + 1):
                    live[during].add(tile)
                first[tile] = place
    return live


def fits_on_chip(piece: Piece, target: Target) -> bool:
    """In a tile no larger than a pattern's count can be, every stride fits its field too."""
    sbuf_bytes, psum_banks, largest = footprint(piece.statements())
    return (
        sbuf_bytes <= target.sbuf_bytes - SBUF_RESERVE_BYTES
        and psum_banks <= PSUM_BANKS
        and largest <= PATTERN_COUNT_MAX
    )
