"""Room in SBUF and PSUM for the tiles that the vendor's back end places.

Tiles get room in program order and take the bytes that have been free the longest, as the back end's rotation of
addresses does. A tile waits for the last users of its bytes. When live tiles do not fit, the one that is needed last is
spilled. Fragmentation is ignored.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from typing import NamedTuple

from ranvier.sim.trace import Storage
from ranvier.timing.regions import Space
from ranvier.timing.tasks import Tasks

_LONGEST_LIST = 4

Move = Callable[[Storage, str, list[int]], int]
"""Adds the tasks that copy a tile out or back in after the given tasks, and returns the last."""
Uses = Callable[[], dict[Space, list[int]]]
"""Gives the positions of the instructions that use each tile."""


class Stay(NamedTuple):
    """A tile's time in a memory: from the first real task numbered `first` or more, to the end of `last_users`."""

    size: int
    first: int
    last_users: list[int]


class Pool:
    """One memory of one core. Sizes are bytes in a partition, rounded up to whole `granule`s.

    Spilling starts `headroom` bytes early, so that one tile can be on its way out while another comes in.
    """

    def __init__(
        self, tasks: Tasks, capacity: int, move: Move, uses: Uses, granule: int = 1, headroom: int = 0
    ) -> None:
        self.stays: list[Stay] = []
        self._tasks, self._granule, self._move, self._uses = tasks, granule, move, uses
        self._free: deque[tuple[int, list[int]]] = deque([(capacity, [])])
        """Sizes, each with the tasks after which it is free."""
        self._free_bytes = capacity - headroom
        self._present: dict[Space, tuple[int, int]] = {}
        """Each tile's size, and the number of the first task made for it."""
        self._deaths: list[tuple[int, int, Space]] = []
        self._saved: dict[Space, int] = {}
        """For a tile that was spilled, the last task that copied it out or back."""

    def admit(self, tile: Space, position: int) -> None:
        """Gives room to a tile that the instruction at `position` uses."""
        self.release(position)
        storage = tile.storage
        size = -(-storage.row_bytes // self._granule) * self._granule
        while self._free_bytes < size and self._spill(position):
            pass
        after = self._shortened(self._take(size))
        self._present[tile] = size, len(self._tasks)
        writers = {}
        if tile in self._saved:
            self._saved[tile] = self._move(storage, "reload", [*after, self._saved[tile]])
            writers, after = {~self._saved[tile]: self._saved[tile]}, []
        else:
            heappush(self._deaths, (storage.last, storage.serial, tile))
        for cell in tile.cells.values():
            cell.writers, cell.readers = writers.copy(), {~task: task for task in after}
        tile.present = True

    def release(self, position: int) -> None:
        """Frees the tiles whose last use comes before `position`."""
        deaths = self._deaths
        while deaths and deaths[0][0] < position:
            tile = heappop(deaths)[2]
            if tile.present:
                self._vacate(tile, self._last_users(tile))

    def _take(self, size: int) -> list[int]:
        self._free_bytes -= size
        after, free = [], self._free
        while size > 0 and free:
            piece, users = free.popleft()
            after += users
            if piece > size:
                free.appendleft((piece - size, users))
            size -= piece
        return after

    def _vacate(self, tile: Space, users: list[int]) -> None:
        size, first = self._present.pop(tile)
        tile.present = False
        self._free.append((size, users))
        self._free_bytes += size
        self.stays.append(Stay(size, first, users))

    def _last_users(self, tile: Space) -> list[int]:
        users: set[int] = set()
        for cell in tile.cells.values():
            users.update(cell.readers.values(), cell.writers.values())
        return self._shortened(list(users))

    def _shortened(self, tasks: list[int]) -> list[int]:
        return tasks if len(tasks) <= _LONGEST_LIST else [self._tasks.join(tasks)]

    def _spill(self, position: int) -> bool:
        uses = self._uses()

        def next_use(tile: Space) -> int:
            positions = uses[tile]
            index = bisect_left(positions, position)
            return positions[index] if index < len(positions) else tile.storage.last + 1

        victim = max(self._present, key=next_use, default=None)
        if victim is None or next_use(victim) == position:
            return False
        users = self._last_users(victim)
        writers = {writer for cell in victim.cells.values() for writer in cell.writers.values()}
        if writers != {self._saved.get(victim)}:
            self._saved[victim] = self._move(victim.storage, "spill", list(writers))
            users = [*users, self._saved[victim]]
        self._vacate(victim, users)
        return True
