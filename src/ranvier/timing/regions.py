"""Which accesses depend on each other: those to one tensor, or with reordering those to the same bytes.

Tiles with explicit addresses also depend on whatever shares their bytes.

Two strided accesses are apart if their partitions are, if their byte ranges are, or if their byte ranges are when
taken modulo some stride. That tells apart the column blocks of a matrix, whose plain ranges interleave. Whatever it
cannot tell apart is taken to overlap.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ranvier.sim.dtypes import ITEM_BYTES
from ranvier.sim.trace import Access, Storage

_MODULI = 4
_ROWS_AT_ONCE = 256
_CACHED_REGIONS = 256


class Region(NamedTuple):
    """An access as plain data, without its storage."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    row_bytes: int
    address: tuple[int, int] | None


RegionKey = tuple[int, tuple[int, ...], tuple[int, ...], str, int, tuple[int, int] | None]


class Cell:
    """One distinct region of a space, with the tasks that a new access to it must wait for."""

    __slots__ = ("overlaps", "readers", "space", "writers", "written")

    def __init__(self, space: Space) -> None:
        self.space = space
        self.written = False
        self.overlaps: Sequence[Cell] = ()
        """For a cell that is written, the others that share a byte with it."""
        self.writers: dict[int, int] = {}
        self.readers: dict[int, int] = {}
        """Tasks, under keys that let a later one replace an earlier one which must end before it."""


class Space:
    """Bytes that only its own cells touch: a tensor, or all the tiles of one memory that have explicit addresses."""

    __slots__ = ("cells", "present", "storage", "sums")

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.cells: dict[RegionKey, Cell] = {}
        self.sums = 0
        """The matmuls into it since it was last read."""
        self.present = not storage.row_bytes or storage.address is not None
        """False for a tile that has yet to be given room."""

    def link(self) -> None:
        """Fills in `overlaps`, once all cells are known."""
        cells = list(self.cells.values())
        written = tuple([index for index, cell in enumerate(cells) if cell.written])
        if written:
            find = _cached_overlaps if len(cells) <= _CACHED_REGIONS else overlaps
            for index, others in zip(written, find(tuple(self.cells), written), strict=True):
                cells[index].overlaps = [cells[other] for other in others]


class Spaces:
    """The spaces of one core."""

    def __init__(self, *, by_bytes: bool) -> None:
        self.cell = self._cell_of_bytes if by_bytes else self._cell_of_tensor
        self._of: dict[Storage, Space] = {}
        self._wholes: dict[Storage, Cell] = {}
        self._addressed: dict[str, Space] = {}
        self._all: list[Space] = []

    def whole(self, storage: Storage) -> Cell:
        rows, width = (storage.shape[0], storage.row_bytes) if storage.row_bytes else (1, storage.nbytes)
        cell = self._cell(storage, (0, (rows, width), (width, 1), "uint8", storage.row_bytes, storage.address))
        self._wholes[storage] = cell
        return cell

    def _cell_of_tensor(self, access: Access) -> Cell:
        return self._wholes.get(access.storage) or self.whole(access.storage)

    def _cell_of_bytes(self, access: Access) -> Cell:
        storage = access.storage
        if access.shift:
            return self.whole(storage)
        key = access.offset, access.shape, access.strides, access.dtype, storage.row_bytes, storage.address
        return self._cell(storage, key)

    def _cell(self, storage: Storage, key: RegionKey) -> Cell:
        space = self._of.get(storage) if storage.address is None else self._addressed.get(storage.memory)
        if space is None:
            space = Space(storage)
            self._all.append(space)
            if storage.address is None:
                self._of[storage] = space
            else:
                self._addressed[storage.memory] = space
        cell = space.cells.get(key)
        if cell is None:
            cell = space.cells[key] = Cell(space)
        return cell

    def link(self) -> None:
        for space in self._all:
            if len(space.cells) > 1:
                space.link()

    def unlink(self) -> None:
        """Breaks the cycles among cells, so that they are freed at once and not by the cycle collector."""
        for space in self._all:
            for cell in space.cells.values():
                cell.overlaps = ()
            space.cells.clear()
        del self.cell


def overlaps(keys: tuple[RegionKey, ...], written: tuple[int, ...]) -> list[list[int]]:
    """For each of the `written` regions, the numbers of the other regions that may share a byte with it."""
    extents = [_Extent.of(Region(*key)) for key in keys]
    common = Counter(stride for extent in extents for stride, _ in extent.steps if stride > extent.itemsize)
    moduli = sorted((stride for stride, _ in common.most_common(_MODULI)), reverse=True)
    widths = [np.array([extent.width(modulus) for extent in extents]) for modulus in moduli]
    low = np.array([extent.low for extent in extents])
    high = low + np.array([extent.width(0) for extent in extents])
    top = np.array([extent.partition for extent in extents])
    bottom = top + np.array([extent.partitions for extent in extents])

    found: dict[int, list[int]] = {number: [] for number in written}
    by_address = np.array(sorted(written, key=lambda number: extents[number].low))
    for first in range(0, len(written), _ROWS_AT_ONCE):
        these = by_address[first : first + _ROWS_AT_ONCE]
        near = np.flatnonzero((low < high[these].max()) & (high > low[these[0]]))
        rows, columns = np.nonzero((low[these, None] < high[near]) & (low[near] < high[these, None]))
        ours, others = these[rows], near[columns]
        for modulus, width in zip(moduli, widths, strict=True):
            ahead = (low[others] - low[ours]) % modulus
            keep = (ahead < width[ours]) | (modulus - ahead < width[others])
            ours, others = ours[keep], others[keep]
        keep = (top[ours] < bottom[others]) & (top[others] < bottom[ours]) & (ours != others)
        for number, other in zip(ours[keep].tolist(), others[keep].tolist(), strict=True):
            found[number].append(other)
    return list(found.values())


_cached_overlaps = lru_cache(maxsize=1024)(overlaps)


class _Extent(NamedTuple):
    """A region in bytes, with every stride made positive."""

    partition: int
    partitions: int
    low: int
    itemsize: int
    steps: list[tuple[int, int]]

    @staticmethod
    def of(region: Region) -> _Extent:
        itemsize = ITEM_BYTES[region.dtype]
        partition, partitions, low, first_axis = 0, 1, region.offset * itemsize, 0
        if region.row_bytes:
            partition, low = divmod(low, region.row_bytes)
            partitions, first_axis = region.shape[0], 1
        if region.address:
            partition += region.address[0]
            low += region.address[1]
        steps = []
        for stride, count in zip(region.strides[first_axis:], region.shape[first_axis:], strict=True):
            if count > 1:
                low += min(0, stride) * (count - 1) * itemsize
                steps.append((abs(stride) * itemsize, count))
        return _Extent(partition, partitions, low, itemsize, steps)

    def width(self, modulus: int) -> int:
        """The bytes from the first to the last, leaving out steps that are multiples of `modulus` unless it is 0."""
        steps = (stride * (count - 1) for stride, count in self.steps if not modulus or stride % modulus)
        return self.itemsize + sum(steps)
