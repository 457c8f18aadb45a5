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


def _size(buffer: Buffer) -> tuple[int, int]:
    size = buffer.size * buffer.dtype.bytes
    return (4 * ceil_div(size, 4), 0) if buffer.memory is Memory.SBUF else (0, ceil_div(size, PSUM_BANK_BYTES))


def footprint(body: Body) -> Footprint:
    return _scan(body)[0]


def _scan(body: Body) -> tuple[Footprint, set[Buffer]]:
    """The peak of the tiles that `body` allocates, and the outer buffers that it uses.

    A tile lives from the first statement that uses it to the last, and all through a loop that uses it.
    """
    inner: list[tuple[Footprint | None, set[Buffer]]] = []
    local: set[Buffer] = set()
    for statement in body:
        if isinstance(statement, ir.Allocate):
            local.update([statement.buffer] * (statement.buffer.memory is not Memory.HBM))
        elif isinstance(statement, ir.Instruction):
            inner.append((None, {access.buffer for access in ir.accesses(statement)}))
        else:
            inner.append(_scan(statement.body))
    last = {buffer: place for place, (_, used) in enumerate(inner) for buffer in used}
    live: set[Buffer] = set()
    sbuf = psum = peak_sbuf = peak_psum = 0
    largest = max((buffer.size for buffer in local), default=0)
    for place, (nested, used) in enumerate(inner):
        mine = [(buffer, *_size(buffer)) for buffer in used if buffer in local]
        for buffer, size, banks in mine:
            if buffer not in live:
                live.add(buffer)
                sbuf, psum = sbuf + size, psum + banks
        below = nested or (0, 0, 0)
        peak_sbuf, peak_psum, largest = (
            max(peak_sbuf, sbuf + below[0]),
            max(peak_psum, psum + below[1]),
            max(largest, below[2]),
        )
        for buffer, size, banks in mine:
            if last[buffer] == place:
                sbuf, psum = sbuf - size, psum - banks
    return Footprint(peak_sbuf, peak_psum, largest), last.keys() - local


def fits_on_chip(piece: Piece, target: Target) -> bool:
    """In a tile no larger than a pattern's count can be, every stride fits its field too."""
    sbuf_bytes, psum_banks, largest = footprint(piece.statements())
    return (
        sbuf_bytes <= target.sbuf_bytes - SBUF_RESERVE_BYTES
        and psum_banks <= PSUM_BANKS
        and largest <= PATTERN_COUNT_MAX
    )
