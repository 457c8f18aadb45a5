"""How much of SBUF and PSUM a core's tiles need at once."""

import numpy as np

from ranvier.sim.trace import Doubt, Storage
from ranvier.target import PSUM_BANK_BYTES, PSUM_BANKS, Target

SBUF_ALIGNMENT = 4


def measure_peaks(tiles: list[Storage], target: Target) -> tuple[int, list[Doubt]]:
    """The peak of SBUF bytes in a partition, and a doubt for each memory whose peak is too high."""
    used = [tile for tile in tiles if tile.first >= 0]
    sbuf_units, sbuf_tile = _peak([tile for tile in used if tile.memory == "sbuf"], SBUF_ALIGNMENT)
    psum_banks, psum_tile = _peak([tile for tile in used if tile.memory == "psum"], PSUM_BANK_BYTES)
    sbuf_bytes = sbuf_units * SBUF_ALIGNMENT
    excesses = [
        (sbuf_tile, sbuf_bytes, target.sbuf_bytes, "bytes of each SBUF partition"),
        (psum_tile, psum_banks, PSUM_BANKS, "PSUM banks"),
    ]
    doubts = [
        Doubt(
            "nki-capacity",
            f"with this tile, {needed:,} {unit} are live and {target.name} has {limit:,}, so the vendor would spill",
            tile.site,
        )
        for tile, needed, limit, unit in excesses
        if needed > limit and tile and tile.site
    ]
    return sbuf_bytes, doubts


def _peak(tiles: list[Storage], unit: int) -> tuple[int, Storage | None]:
    """The most units in use, and the tile whose first use brings that about. Placed tiles hold their span for good."""
    placed = max((-(-(tile.address[1] + tile.row_bytes) // unit) for tile in tiles if tile.address), default=0)
    automatic = [tile for tile in tiles if not tile.address]
    if not automatic:
        return placed, None
    sizes = -(-np.array([tile.row_bytes for tile in automatic]) // unit)
    firsts = np.array([tile.first for tile in automatic])
    ends = np.array([tile.last for tile in automatic]) + 1
    length = int(ends.max()) + 1
    live = np.cumsum(np.bincount(firsts, sizes, length) - np.bincount(ends, sizes, length))
    position = int(live.argmax())
    return placed + int(live[position]), automatic[int(np.flatnonzero(firsts == position)[-1])]
