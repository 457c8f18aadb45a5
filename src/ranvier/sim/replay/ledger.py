"""Which elements of HBM have been written, and whether the two cores race for any."""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ranvier.sim.dtypes import BITS, Array
from ranvier.sim.faults import KernelError, describe
from ranvier.sim.replay.memory import hbm_view
from ranvier.sim.trace import Access, Instruction, Register, Storage, Trace, walk


class Place(NamedTuple):
    """An access with its run-time offset resolved.

    A gather or scatter is `rows` of `access`, whose first axis then spans every legal index.
    """

    access: Access
    rows: Array | None = None
    kept: Array | None = None
    """Which of the transfer's rows those are, where some are out of bounds and skipped."""


class _Visit(NamedTuple):
    instruction: Instruction
    place: Place
    writes: bool


@dataclass(slots=True)
class _Coverage:
    written: Array
    due: int
    """Elements to be written before it is worth checking whether all are."""


_unfinished: dict[object, Array] = {}
"""The written elements of each array that a launch returned partly written, so that a later launch can finish it.

Its gaps have every bit set, which is NaN in a float.
"""


class Ledger:
    def __init__(self, trace: Trace) -> None:
        self._grains: dict[Storage, int] = {}
        """The smallest element size with which each tensor is accessed."""
        users: defaultdict[Storage, set[int]] = defaultdict(set)
        self.writers: defaultdict[Storage, set[int]] = defaultdict(set)
        self.last_uses: list[dict[Storage, int]] = [{} for _ in trace.cores]
        self._follows_data = False
        for core, program in enumerate(trace.cores):
            for instruction, _ in walk(program.body):
                if instruction.engine in ("dma", "sync") and instruction.op != "core_barrier":
                    self._survey(core, instruction, users)
        for result in trace.results:
            self._grains[result.storage] = min(result.itemsize, self._grains.get(result.storage, 4))
        self._blank = [each for each in self._grains if each.site and each not in trace.constants]
        self._contested = [each for each in self.writers if len(users[each]) > 1]
        self._pending: dict[Storage, _Coverage | None] = {}
        self._visits: dict[Storage, tuple[list[_Visit], list[_Visit]]] = {}
        self._patterns: defaultdict[Storage, set[tuple[object, ...]]] = defaultdict(set)
        self._surprised = False

    def _survey(self, core: int, instruction: Instruction, users: defaultdict[Storage, set[int]]) -> None:
        for access in instruction.inputs + instruction.outputs:
            if isinstance(access, Access) and not access.storage.row_bytes:
                storage = access.storage
                self._grains[storage] = min(access.itemsize, self._grains.get(storage, 4))
                self.last_uses[core][storage] = instruction.position
                users[storage].add(core)
                if access in instruction.outputs:
                    self.writers[storage].add(core)
                if access.shift and not (isinstance(access.shift.source, Register) and access.shift.source.frozen):
                    self._follows_data = True

    def begin(self, arguments: dict[Storage, Array]) -> None:
        self._pending = dict.fromkeys(self._blank)
        self._visits = {storage: ([], []) for storage in self._contested}
        self._patterns.clear()
        for storage, buffer in arguments.items() if _unfinished else ():
            written = _unfinished.get(_identity(buffer))
            if written is not None and storage in self._grains:
                # The host may have filled some of the gaps since.
                written |= ~_blank_elements(buffer, len(buffer) // len(written))
                self._pending[storage] = _Coverage(_regrain(written, storage.nbytes // self._grains[storage]), 0)

    def end(self, results: dict[Storage, Array], loops_follow_data: bool) -> None:
        """Check the last accesses for races, and remember the gaps in tensors that are returned partly written."""
        for storage in self._visits:
            self.settle(storage)
        for storage, buffer in results.items():
            identity = _identity(buffer) if _unfinished or storage in self._pending else None
            if storage in self._pending and not (written := self._coverage(storage).written).all():
                self._surprised = True
                if storage.site:
                    words = buffer.view(BITS[self._grains[storage]])
                    np.putmask(words, written == 0, np.iinfo(words.dtype).max)
                    weakref.finalize(buffer, _unfinished.pop, identity, None)
                _unfinished[identity] = written
            else:
                _unfinished.pop(identity, None)
        if not (self._follows_data or loops_follow_data or self._surprised):
            # Every later run makes the same accesses, so it would pass the same checks.
            self._blank, self._contested = [], []
        self._pending, self._visits = {}, {}

    def write(self, core: int, instruction: Instruction, place: Place) -> None:
        storage = place.access.storage
        if storage in self._visits:
            self._visits[storage][core].append(_Visit(instruction, place, True))
            self._patterns[storage].add((core, *_pattern(place)))
        if storage in self._pending:
            coverage = self._coverage(storage)
            coverage.due -= self._paint(coverage.written, place)

    def repeats_other_core(self, core: int, place: Place) -> bool:
        """Whether the other core has made this very write since the last barrier. The vendor's own kernels do so."""
        patterns = self._patterns.get(place.access.storage)
        repeats = bool(patterns and place.rows is None and (1 - core, *_pattern(place)) in patterns)
        self._surprised |= repeats
        return repeats

    def read(self, core: int, instruction: Instruction, place: Place) -> Array | None:
        """Which of the elements read were never written, or None if they all were."""
        storage = place.access.storage
        if storage in self._visits:
            self._visits[storage][core].append(_Visit(instruction, place, False))
        return self._unwritten(place) if storage in self._pending else None

    def release(self, storage: Storage) -> None:
        self.settle(storage)
        self._pending.pop(storage, None)

    def settle(self, storage: Storage) -> None:
        """Check what the two cores did to a tensor since its last barrier, and start afresh."""
        visits = self._visits.get(storage)
        if visits is None:
            return
        for core in (0, 1):
            writes = [visit for visit in visits[core] if visit.writes]
            # Two writes are compared only once, from core 0's side.
            others = [visit for visit in visits[1 - core] if not (core and visit.writes)]
            if writes and others and _hulls_meet(writes, others):
                self._compare(core, writes, others)
        self._visits[storage] = ([], [])
        self._patterns.pop(storage, None)

    def _compare(self, core: int, writes: list[_Visit], others: list[_Visit]) -> None:
        storage = writes[0].place.access.storage
        mask = self._mask(storage)
        for visit in writes:
            self._paint(mask, visit.place)
        clash = next((visit for visit in others if self._look(mask, visit.place).any()), None)
        if clash is None:
            return
        mask = self._mask(storage)
        self._paint(mask, clash.place)
        write = next(visit for visit in writes if self._look(mask, visit.place).any())
        raise KernelError(
            "nki-race",
            f"{clash.instruction.site}: core {1 - core} {'writes' if clash.writes else 'reads'} elements of "
            f"{describe(storage)} that core {core} writes at {write.instruction.site}, "
            "with no `core_barrier` on that tensor between the two",
        )

    def _unwritten(self, place: Place) -> Array | None:
        storage = place.access.storage
        if storage not in self._pending:
            return None
        coverage = self._coverage(storage)
        if coverage.due <= 0:
            if coverage.written.all():
                del self._pending[storage]
                return None
            coverage.due = len(coverage.written)
        seen = self._look(coverage.written, place)
        missing: Array = seen != _all_set(seen.itemsize)
        if not missing.any():
            return None
        self._surprised = True
        return missing

    def _coverage(self, storage: Storage) -> _Coverage:
        coverage = self._pending[storage]
        if coverage is None:
            mask = self._mask(storage)
            coverage = self._pending[storage] = _Coverage(mask, len(mask))
        return coverage

    def _mask(self, storage: Storage) -> Array:
        return np.zeros(storage.nbytes // self._grains.get(storage, 1), np.uint8)

    def _window(self, mask: Array, access: Access) -> Array:
        return hbm_view(mask, access, BITS[access.itemsize // self._grains.get(access.storage, 1)])

    def _look(self, mask: Array, place: Place) -> Array:
        window = self._window(mask, place.access)
        return window if place.rows is None else window[place.rows]

    def _paint(self, mask: Array, place: Place) -> int:
        window = self._window(mask, place.access)
        window[... if place.rows is None else place.rows] = _all_set(window.itemsize)
        return window.nbytes if place.rows is None else window[0].nbytes * len(place.rows)


def _pattern(place: Place) -> tuple[object, ...]:
    access = place.access
    return access.dtype, access.offset, access.shape, access.strides, place.rows is None


def _identity(buffer: Array) -> tuple[int, int]:
    return buffer.ctypes.data, len(buffer)


def _blank_elements(buffer: Array, itemsize: int) -> Array:
    blank: Array = buffer.view(BITS[itemsize]) == 256**itemsize - 1
    return blank


def _regrain(written: Array, length: int) -> Array:
    if length >= len(written):
        return written if length == len(written) else written.repeat(length // len(written))
    return np.asarray(written.reshape(length, -1).min(1))


def _all_set(itemsize: int) -> int:
    return 0x01010101 >> 8 * (4 - itemsize)


def _hulls_meet(one: list[_Visit], other: list[_Visit]) -> bool:
    spans = [[visit.place.access.bounds()[2:] for visit in visits] for visits in (one, other)]
    starts, ends = [min(start for start, _ in each) for each in spans], [max(end for _, end in each) for each in spans]
    return max(starts) < min(ends)
