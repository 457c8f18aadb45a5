"""Tracks the elements of tiles that hold no trustworthy value, and where each came from.

A tile has a shadow, one byte for each of its own, only while it holds poison. The tracer proves of most tiles that
they are written before they are read, so most launches never make a shadow and pay nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ranvier.sim.dtypes import BITS, Array
from ranvier.sim.faults import KernelError
from ranvier.sim.replay.memory import Tiles
from ranvier.sim.trace import Access, Doubt, Instruction, Site, Storage

INVALID = 128
"""A mark numbers an origin. From here up it is an error; below, the value is only undocumented."""
_UNKNOWN_BYTES = 0xFF


class Origin(NamedTuple):
    code: str
    text: str


class Poison:
    def __init__(self, tiles: Tiles, doubt: Callable[[Doubt], None]) -> None:
        self.shadows: dict[object, Array] = {}
        """By tile; by memory for tiles with an address; by engine for reduction registers."""
        self._tiles = tiles
        self._doubt = doubt
        self._marks: dict[Origin, int] = {}
        self._origins: dict[int, Origin] = {}

    def mark_for(self, origin: Origin, invalid: bool) -> int:
        if origin not in self._marks:
            first, last = (INVALID, 255) if invalid else (1, INVALID - 1)
            mark = next((each for each in range(first, last) if each not in self._origins), last)
            self._marks[origin] = mark
            self._origins[mark] = origin if mark < last else origin._replace(text="one of many sources of poison")
        return self._marks[origin]

    def unwritten(self, tile: Storage) -> None:
        """Start the life of a tile that might be read before it is written."""
        place = f"{tile.memory} with an address" if tile.address else f"the tile made at {tile.site}"
        block = self._tiles.bytes_of(tile)
        block.fill(_UNKNOWN_BYTES)
        mark = self.mark_for(Origin("nki-poison", f"unwritten elements of {place}"), invalid=True)
        self.shadows[_owner(tile)] = np.full(len(block), mark, np.uint8)

    def concerns(self, instruction: Instruction) -> bool:
        operands = instruction.inputs + instruction.outputs
        tiles = (each.storage for each in operands if isinstance(each, Access))
        return instruction.engine in self.shadows or any(_owner(tile) in self.shadows for tile in tiles)

    def marks(self, access: Access) -> Array | None:
        """The mark of each element of a static access, or None if they are all clean."""
        shadow = self.shadows.get(_owner(access.storage))
        if shadow is None:
            return None
        words = self._tiles.lay_over(shadow, access, BITS[access.itemsize])
        if not words.any():
            return None
        marks = words.astype(np.uint8)
        for shift in range(8, 8 * access.itemsize, 8):
            np.maximum(marks, (words >> shift).astype(np.uint8), out=marks)
        return marks

    def set(self, access: Access, marks: Array | None) -> None:
        tile = access.storage
        owner = _owner(tile)
        clean = marks is None or not marks.any()
        if owner not in self.shadows:
            if clean:
                return
            self.shadows[owner] = np.zeros(len(self._tiles.bytes_of(tile)), np.uint8)
        unsigned = BITS[access.itemsize]
        words = self._tiles.lay_over(self.shadows[owner], access, unsigned)
        every_byte = unsigned.type((256**access.itemsize - 1) // 255)
        words[...] = 0 if marks is None else marks.reshape(access.shape) * every_byte
        if clean and not tile.address and not self.shadows[owner].any():
            del self.shadows[owner]

    def add(self, access: Access, where: Array, mark: int) -> None:
        """Mark more elements. One that is already invalid keeps its first origin."""
        fresh = where.reshape(access.shape) * np.uint8(mark)
        old = self.marks(access)
        self.set(access, fresh if old is None else np.where(old >= INVALID, old, np.maximum(old, fresh)))

    def forget_dead(self, position: int) -> None:
        for owner in [each for each in self.shadows if isinstance(each, Storage) and each.last <= position]:
            del self.shadows[owner]

    def escape(self, marks: Array | None, site: Site, how: str) -> None:
        """Report poison that is about to have an effect outside the core."""
        if marks is None or not marks.any():
            return
        mark = int(marks.max())
        origin = self._origins[mark]
        amount = f"{np.count_nonzero(marks):,} of {marks.size:,} values {how}"
        if mark >= INVALID:
            raise KernelError(origin.code, f"{site}: {amount} are undefined: they come from {origin.text}")
        self._doubt(Doubt(origin.code, f"{amount} rely on what the vendor does not document: {origin.text}", site))

    def adopt(self, marks: Array, other: "Poison") -> Array:
        """The other core's marks, renumbered as this core's."""
        table = np.zeros(256, np.uint8)
        for mark, origin in other._origins.items():
            table[mark] = self.mark_for(origin, mark >= INVALID)
        renumbered: Array = table[marks]
        return renumbered


def _owner(tile: Storage) -> Any:
    return tile.memory if tile.address else tile
