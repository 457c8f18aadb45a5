"""How much of SBUF and PSUM a program holds at once."""

from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from ranvier.base.affine import ceil_div
from ranvier.machine import ir
from ranvier.machine.ir import Body, Buffer, Memory, Piece
from ranvier.target import PATTERN_COUNT_MAX, PSUM_BANK_BYTES, PSUM_BANKS

SBUF_RESERVE_BYTES = 2048
"""Left for the vendor's own tiles, and for the counters of a device loop."""


class Footprint(NamedTuple):
    sbuf_bytes: int
    psum_banks: int
    largest_tile: int


_NOTHING = Footprint(0, 0, 0)


def room(buffer: Buffer) -> tuple[int, int]:
    """The bytes of SBUF and the banks of PSUM that a tile takes in each partition."""
    size = buffer.size * buffer.dtype.bytes
    if buffer.memory is Memory.PSUM:
        return 0, ceil_div(size, PSUM_BANK_BYTES)
    return 4 * ceil_div(size, 4) if buffer.memory is Memory.SBUF else 0, 0


class Life(NamedTuple):
    """A tile, and the first and last statements of its body that use it."""

    buffer: Buffer
    first: int
    last: int


def footprint(body: Body) -> Footprint:
    return _scan(body, ())[0]


def lives(body: Body, used: Sequence[Collection[Buffer]]) -> list[Life]:
    """Those of the tiles that `body` allocates. `used` has the buffers of each statement."""
    allocated_at: dict[Buffer, int] = {}
    first: dict[tuple[Buffer, int], int] = {}
    last: dict[tuple[Buffer, int], int] = {}
    for place, statement in enumerate(body):
        if isinstance(statement, ir.Allocate):
            allocated_at[statement.buffer] = place
        for buffer in used[place]:
            if buffer in allocated_at:
                key = buffer, allocated_at[buffer]
                first.setdefault(key, place)
                last[key] = place
    return [Life(key[0], place, last[key]) for key, place in first.items()]


def occupancy(
    tiles: Iterable[tuple[Buffer, int, int]], length: int, cuts: Sequence[int]
) -> tuple[list[int], list[int]]:
    """The bytes of SBUF and banks of PSUM that are live at each statement. A cut holds another of what crosses it."""
    sbuf, psum = [0] * (length + 1), [0] * (length + 1)
    for buffer, first, last in tiles:
        size, banks = room(buffer)
        changes, size = (psum, banks) if banks else (sbuf, size)
        changes[first] += size
        changes[last + 1] -= size
        for cut in cuts:
            if first < cut <= last:
                changes[0] += size
    return list(accumulate(sbuf))[:length], list(accumulate(psum))[:length]


def _scan(body: Body, cuts: Sequence[int]) -> tuple[Footprint, frozenset[Buffer]]:
    """The peak of the tiles that `body` allocates, and the outer buffers that it uses."""
    if len(body) == 1 and isinstance(body[0], ir.Loop):
        return _scan(body[0].body, body[0].cuts)
    if all(isinstance(statement, ir.Instruction) for statement in body):
        return _NOTHING, frozenset().union(*map(ir.buffers, body))
    used: list[Collection[Buffer]] = []
    inner: dict[int, Footprint] = {}
    for place, statement in enumerate(body):
        if isinstance(statement, ir.Loop):
            inner[place], buffers = _scan(statement.body, statement.cuts)
        else:
            buffers = ir.buffers(statement)
        used.append(buffers)
    tiles = lives(body, used)
    sbuf, psum = occupancy(tiles, len(body), cuts)
    sizes = [buffer.size for buffer, _, _ in tiles if buffer.memory is not Memory.HBM]
    for place, nested in inner.items():
        sbuf[place] += nested.sbuf_bytes
        psum[place] += nested.psum_banks
        sizes.append(nested.largest_tile)
    peak = Footprint(max(sbuf), max(psum), max(sizes, default=0))
    return peak, frozenset().union(*used) - {life.buffer for life in tiles}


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


def fits_on_chip(piece: Piece, sbuf_bytes: int) -> bool:
    """In a tile no larger than a pattern's count can be, every stride fits its field too."""
    taken = footprint(piece.statements())
    return taken.sbuf_bytes <= sbuf_bytes and taken.psum_banks <= PSUM_BANKS and taken.largest_tile <= PATTERN_COUNT_MAX
