"""Which accesses touch the same bytes.

Two strided accesses are apart if their partitions are, if their byte ranges are, or if their byte ranges are when
taken modulo some stride. That tells apart the column blocks of a matrix, whose plain ranges interleave. Whatever it
cannot tell apart is taken to overlap.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ranvier.sim.dtypes import ITEM_BYTES
from ranvier.sim.trace import Access, Storage

_MODULI = 4
_PAIRS_AT_ONCE = 1 << 20
_CACHED_REGIONS = 256


class Region(NamedTuple):
    """An access as plain data, without its storage."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    row_bytes: int
    address: tuple[int, int] | None
    shift: Hashable
    """Equal for accesses that move by the same run-time amount."""


RegionKey = tuple[int, tuple[int, ...], tuple[int, ...], str, int, tuple[int, int] | None, Hashable]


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


class Space:
    """Bytes that only its own cells touch: a tensor, or all the tiles of one memory that have explicit addresses."""

    __slots__ = ("cells", "present", "storage", "sums")

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.cells: dict[RegionKey, Cell] = {}
        self.sums = 0
        self.present = not storage.row_bytes or storage.address is not None
        """False for a tile that has yet to be given room."""

    def link(self) -> None:
        """Fills in `overlaps`, once all cells are known."""
        if len(self.cells) == 1:
            return
        cells = list(self.cells.values())
        written = tuple([index for index, cell in enumerate(cells) if cell.written])
        if written:
            find = _cached_overlaps if len(cells) <= _CACHED_REGIONS else overlaps
            for index, others in zip(written, find(tuple(self.cells), written), strict=True):
                cells[index].overlaps = [cells[other] for other in others]


class Spaces:
    """The spaces of one core."""

    def __init__(self, *, by_bytes: bool) -> None:
        self._by_bytes = by_bytes
        self._of: dict[Storage, Space] = {}
        self._in_hbm: list[Storage] = []
        self._addressed: dict[str, Space] = {}
        self._all: list[Space] = []

    def cell(self, access: Access) -> Cell:
        storage = access.storage
        space = self._of.get(storage)
        if space is None:
            space = self._of[storage] = self._space_for(storage)
        if self._by_bytes:
            shift = access.shift and _shift_key(access)
            key = access.offset, access.shape, access.strides, access.dtype, storage.row_bytes, storage.address, shift
        else:
            key = (
                0,
                (storage.shape[0], storage.row_bytes),
                (storage.row_bytes, 1),
                "uint8",
                storage.row_bytes,
                storage.address,
                None,
            )
        cell = space.cells.get(key)
        if cell is None:
            cell = space.cells[key] = Cell(space)
        return cell

    def _space_for(self, storage: Storage) -> Space:
        if storage.address is not None and storage.memory in self._addressed:
            return self._addressed[storage.memory]
        space = Space(storage)
        self._all.append(space)
        if storage.address is not None:
            self._addressed[storage.memory] = space
        elif not storage.row_bytes:
            self._in_hbm.append(storage)
        return space

    def drain(self) -> None:
        """Nothing after this can overtake anything before it, so accesses to HBM need not be compared across it."""
        while self._in_hbm:
            del self._of[self._in_hbm.pop()]

    def link(self) -> None:
        for space in self._all:
            space.link()

    def unlink(self) -> None:
        """Breaks the cycles among cells, so that they are freed at once and not by the cycle collector."""
        for space in self._all:
            for cell in space.cells.values():
                cell.overlaps = ()
            space.cells.clear()


def _shift_key(access: Access) -> Hashable:
    assert access.shift is not None
    source, stride, _ = access.shift
    return ((source.storage, source.offset) if isinstance(source, Access) else source), stride


def overlaps(keys: tuple[RegionKey, ...], written: tuple[int, ...]) -> list[list[int]]:
    """For each of the `written` regions, the numbers of the other regions that may share a byte with it."""
    regions = [Region(*key) for key in keys]
    extents = [_Extent.of(region) for region in regions]
    common = Counter(stride for extent in extents for stride, _ in extent.steps if stride > extent.itemsize)
    moduli = sorted((stride for stride, _ in common.most_common(_MODULI)), reverse=True)
    widths = [np.array([extent.width(modulus) for extent in extents]) for modulus in moduli]
    low = np.array([extent.low for extent in extents])
    high = low + np.array([extent.width(0) for extent in extents])
    top = np.array([extent.partition for extent in extents])
    bottom = top + np.array([extent.partitions for extent in extents])
    shifts: dict[Hashable, int] = {}
    shift = np.array([shifts.setdefault(region.shift, len(shifts)) for region in regions])

    found: list[list[int]] = [[] for _ in written]
    rows_at_once = max(1, _PAIRS_AT_ONCE // len(keys))
    for first in range(0, len(written), rows_at_once):
        these = np.array(written[first : first + rows_at_once])
        near = (low[these, None] < high) & (low < high[these, None])
        if len(shifts) > 1:
            near |= shift[these, None] != shift
        rows, others = np.nonzero(near)
        for modulus, width in zip(moduli, widths, strict=True):
            ours = these[rows]
            ahead = (low[others] - low[ours]) % modulus
            keep = (ahead < width[ours]) | (modulus - ahead < width[others]) | (shift[ours] != shift[others])
            rows, others = rows[keep], others[keep]
        ours = these[rows]
        keep = (top[ours] < bottom[others]) & (top[others] < bottom[ours]) & (ours != others)
        for row, other in zip(rows[keep].tolist(), others[keep].tolist(), strict=True):
            found[first + row].append(other)
    return found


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
