"""Records what one core's Python issues, and keeps the facts that span instructions."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from ranvier.sim.capacity import measure_peaks
from ranvier.sim.dtypes import ITEM_BYTES, Array
from ranvier.sim.faults import KernelError, caller, here, is_ours
from ranvier.sim.geometry import Region, overlap
from ranvier.sim.objects import NKIObject
from ranvier.sim.trace import (
    Access,
    Call,
    CoreTrace,
    Doubt,
    Engine,
    Instruction,
    Loop,
    Register,
    Site,
    Spelling,
    Storage,
    walk,
)
from ranvier.target import Target

NO_OPTIONS: Mapping[str, Any] = {}


class NkiInstruction(NKIObject):
    """What an instruction returns. Replay is in program order, so it only has to know the enclosing loops."""

    def __init__(self, handle: tuple[Loop, ...]) -> None:
        self.handle = handle

    def depends_on(self, *producers: NkiInstruction) -> NkiInstruction:
        if any(producer.handle != self.handle[: len(producer.handle)] for producer in producers):
            raise KernelError("nki-loop", here("a dependency cannot leave the device loop that holds its producer"))
        return self


@dataclass
class Shared:
    """What the cores of one launch have in common."""

    target: Target
    lnc: int
    hbm: dict[object, Storage] = field(default_factory=dict)
    constants: dict[Storage, Array] = field(default_factory=dict)
    doubts: dict[tuple[str, Site], Doubt] = field(default_factory=dict)


class Tracer:
    def __init__(self, shared: Shared, core: int, entry: CodeType) -> None:
        self.shared = shared
        self.target = shared.target
        self.generation = shared.target.generation
        self.core = core
        self.allocated: Counter[object] = Counter()
        """How many shared tensors of each kind this core has made."""
        self.named: dict[str, Storage] = {}
        self.sums: dict[Storage, tuple[Region, NkiInstruction]] = {}
        """For each PSUM tile, where a matmul wrote last, and inside which loops."""
        self.accumulating: set[Engine] = set()
        """The engines whose reduction registers hold a defined value."""
        self.spellings: dict[Access, Spelling] = {}
        self.open_regions: list[Site] = []
        self.ordered = False
        """Whether the kernel is inside `no_reorder`."""
        self.scope = NkiInstruction(())
        self._entry = entry
        self._body: list[Instruction | Loop] = []
        self._outer: list[tuple[list[Instruction | Loop], NkiInstruction, int]] = []
        self._position = 0
        self._tiles: list[Storage] = []
        self._watched: dict[Storage, Region | None] = {}
        """Tiles that are not yet known to be wholly written, with the part that is; and tiles whose loop has ended."""
        self._placed: dict[str, bool] = {}
        self._expired: set[Storage] = set()
        self._unproven: set[Storage] = set()
        self._skippable = 0
        """Tiles with a lower serial number outlive an open loop that might not run, so writes to them prove nothing."""
        self._frame: FrameType | None = None
        self._callee: FrameType | None = None
        self._calls = 0
        self._entry_call = self._call = self._callee_call = Call(entry.co_name, -1)

    def run(self, kernel: Callable[[], Any]) -> Any:
        token = _current.set(self)
        try:
            return kernel()
        finally:
            _current.reset(token)
            self._frame = self._callee = None

    def finish(self) -> CoreTrace:
        if self._outer:
            raise KernelError(
                "nki-loop",
                f"{self.scope.handle[-1].site}: this device loop never ends its body; "
                "there is no `if` on a register, and no `break` or `return` in a device loop",
            )
        if self.open_regions:
            raise KernelError("nki-operand", f"{self.open_regions[-1]}: this profiler region is never closed")
        sbuf_bytes, doubts = measure_peaks(self._tiles, self.target)
        for doubt in doubts:
            self.shared.doubts.setdefault((doubt.code, doubt.site), doubt)
        unproven = frozenset(self._unproven)
        return CoreTrace(self._body, self._tiles, self._position, sbuf_bytes, unproven, self.spellings)

    def undocumented(self, what: str) -> None:
        site, _ = caller()
        doubt = Doubt("nki-undocumented", f"the vendor does not document {what}", site)
        self.shared.doubts.setdefault((doubt.code, site), doubt)

    def add_tile(self, tile: Storage) -> None:
        tile.serial = len(self._tiles)
        self._tiles.append(tile)
        self._watched[tile] = None
        placed = tile.address is not None
        if self._placed.setdefault(tile.memory, placed) != placed:
            self.undocumented(f"mixing tiles with and without an `address` in {tile.memory}")

    def outlives_loop(self, tile: Storage) -> bool:
        """Whether a device loop is open, and the tile was made before it."""
        return bool(self._outer) and tile.serial < self._outer[-1][2]

    def record(
        self,
        op: str,
        engine: Engine,
        outputs: tuple[Any, ...],
        inputs: tuple[Any, ...],
        options: Mapping[str, Any] = NO_OPTIONS,
        partial: bool = False,
    ) -> NkiInstruction:
        """Append an instruction. With `partial`, it may leave elements of its outputs as they were."""
        frame = sys._getframe(2)
        if frame is not self._frame:
            frame = self._enter(frame)
        position = self._position
        self._position = position + 1
        watched = self._watched
        written = outputs[0].storage if outputs and isinstance(outputs[0], Access) else None
        for access in inputs:
            if isinstance(access, Access):
                storage = access.storage
                if storage.row_bytes:
                    storage.last = position
                    if storage in watched:
                        self._read(access, position)
                    if storage is written:
                        self._check_in_place(op, outputs[0], access)
                if access.shift:
                    self._read_offset(access.shift.source, position)
        for access in outputs:
            if isinstance(access, Access):
                storage = access.storage
                if access.shift:
                    self._read_offset(access.shift.source, position)
                if storage.row_bytes:
                    storage.last = position
                    if storage in watched:
                        self._write(access, position, partial)
                    if engine != "tensor" and storage in self.sums:
                        self.sums[storage][0].remove(access)
        site = tuple.__new__(Site, (frame.f_code, frame.f_lasti))
        self._body.append(Instruction(op, engine, outputs, inputs, options, site, self._call, position))
        return self.scope

    def open_loop(self, counter: Register, lower: int | Register, upper: int | Register | None, step: int) -> None:
        if self.ordered:
            raise KernelError("nki-loop", here("a device loop cannot be inside `no_reorder`"))
        if self._outer:
            self.undocumented("which nested device loops compile; some are known not to")
        frame = self._enter(sys._getframe(1))
        loop = Loop(counter, lower, upper, step, Site(frame.f_code, frame.f_lasti), self._call, self._position)
        self._position += 1
        self._body.append(loop)
        self._outer.append((self._body, self.scope, len(self._tiles)))
        self._body = loop.body
        self.scope = NkiInstruction((*self.scope.handle, loop))
        self._note_optional_loop()

    def close_loop(self) -> None:
        loop = self.scope.handle[-1]
        loop.end = self._position
        self._position += 1
        self._body, self.scope, tile_count = self._outer.pop()
        self._expired.update(self._tiles[tile_count:])
        self._watched.update(dict.fromkeys(self._tiles[tile_count:]))
        for instruction, _ in walk(loop.body):
            for access in instruction.reads + instruction.writes:
                tile = access.storage
                if tile.row_bytes and tile not in self._expired:
                    tile.first, tile.last = min(tile.first, loop.position), loop.end
        self._note_optional_loop()

    def _note_optional_loop(self) -> None:
        counts = [count for loop, (_, _, count) in zip(self.scope.handle, self._outer, strict=True) if not loop.trips]
        self._skippable = max(counts, default=0)

    def _read_offset(self, source: Access | Register, position: int) -> None:
        if isinstance(source, Access):
            source.storage.last = position
            if source.storage in self._watched:
                self._read(source, position)

    def _touch(self, tile: Storage, position: int) -> None:
        if tile in self._expired:
            raise KernelError("nki-loop", here(f"the tile made at {tile.site} cannot be used after its device loop"))
        if tile.first < 0:
            tile.first = position

    def _read(self, access: Access, position: int) -> None:
        tile = access.storage
        self._touch(tile, position)
        region = self._watched[tile]
        if region is None or not region.covers(access):
            self._unproven.add(tile)
            del self._watched[tile]

    def _write(self, access: Access, position: int, partial: bool) -> None:
        tile = access.storage
        self._touch(tile, position)
        if partial or access.shift or tile.serial < self._skippable:
            return
        if access.size * ITEM_BYTES[access.dtype] == tile.nbytes and access.strides[1:] == (1,):
            del self._watched[tile]
            return
        region = self._watched[tile] = self._watched[tile] or Region(tile.shape[0])
        region.add(access)
        if region.is_whole(tile.row_bytes):
            del self._watched[tile]

    def _check_in_place(self, op: str, dst: Access, source: Access) -> None:
        if dst.shift or source.shift or dst.offset * dst.itemsize == source.offset * source.itemsize:
            return
        if overlap(dst, source):
            self.undocumented(f"{op} writing over a different part of the elements that it reads")

    def _enter(self, frame: FrameType) -> FrameType:
        """Find the kernel's own frame above `frame`, and the call from the entry point that it belongs to."""
        chain = []
        above: FrameType | None = frame
        while above is not None and above.f_code is not _RUN:
            if not is_ours(above):
                chain.append(above)
            above = above.f_back
        nested = self._entry.co_qualname + ".<locals>."
        callee = next((each for each in chain[-2::-1] if not each.f_code.co_qualname.startswith(nested)), None)
        if callee is not None and callee is not self._callee:
            # Holding the frame keeps the next call from being given the same object.
            self._callee, self._callee_call = callee, Call(callee.f_code.co_name, self._calls)
            self._calls += 1
        self._call = self._entry_call if callee is None else self._callee_call
        self._frame = chain[0]
        return chain[0]


_RUN = Tracer.run.__code__
_current: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def is_tracing() -> bool:
    return _current.get() is not None


def tracer() -> Tracer:
    state = _current.get()
    if state is None:
        raise KernelError("nki-launch", here("this can only be used in a kernel; call it from an `@nki.jit` function"))
    return state
