"""One core's view of memory at run time: run-time offsets, registers, and the instructions that reach HBM."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ranvier.sim.dtypes import FLOAT32, NUMPY, Array
from ranvier.sim.faults import describe
from ranvier.sim.geometry import Shape, reach
from ranvier.sim.replay.alerts import Fault
from ranvier.sim.replay.convert import copy, store, widen
from ranvier.sim.replay.ledger import Ledger, Place
from ranvier.sim.replay.memory import Hbm, Tiles, hbm_view
from ranvier.sim.replay.poison import Origin, Poison
from ranvier.sim.tensor import make_view
from ranvier.sim.trace import Access, Doubt, Instruction, Register

_SCALAR_OPERATORS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}


class Transfers:
    def __init__(self, core: int, tiles: Tiles, hbm: Hbm, ledger: Ledger, doubt: Callable[[Doubt], None]) -> None:
        self.core, self.tiles, self.hbm, self.ledger, self.doubt = core, tiles, hbm, ledger, doubt
        self.poison = Poison(tiles, doubt)
        self.registers: dict[Register, int] = {}

    def number(self, source: int | Register) -> int:
        if isinstance(source, int):
            return source
        if source not in self.registers:
            raise Fault("nki-poison", "a register is read before it is given a value")
        return self.registers[source]

    def array(self, access: Access) -> Array:
        """A static access in its own shape."""
        if access.storage.row_bytes:
            view = self.tiles.view(access)
            assert view is not None
            return view
        return hbm_view(self.hbm[access.storage], access, NUMPY[access.dtype])

    def resolve(self, instruction: Instruction, access: Access, skip: bool = False) -> Place | None:
        """Apply an access's run-time offset. None if it is out of bounds and `skip` allows that."""
        if access.shift is None:
            return Place(access)
        source, stride, per_row = access.shift
        if isinstance(source, Access) and self.poison.shadows:
            marks = self.poison.marks(source)
            used = None if marks is None else marks.T.ravel()[: access.shape[0]]
            self.poison.escape(used, instruction.site, "used as an offset")
        start, limit = _legal_indices(access)
        storage, dtype = access.storage, access.dtype
        if not per_row:
            index = int(self.array(source).item()) if isinstance(source, Access) else self.number(source)
            if start <= index < limit:
                return Place(make_view(storage, dtype, access.shape, access.strides, access.offset + index * stride))
        else:
            assert isinstance(source, Access)
            rows = self.array(source).T.ravel()[: access.shape[0]].astype(np.intp)
            kept = (rows >= start) & (rows < limit)
            if kept.all() or (skip and kept.any()):
                shape, strides = (limit - start, *access.shape[1:]), (stride, *access.strides[1:])
                table = make_view(storage, dtype, shape, strides, access.offset + start * stride)
                return Place(table, rows - start) if kept.all() else Place(table, rows[kept] - start, kept)
            index = int(rows[~kept][0])
        if skip:
            return None
        legal = f"{start} to {limit - 1}" if start < limit else "none"
        raise Fault("nki-bounds", f"the run-time index {index} leaves {describe(storage)}; legal here are {legal}")

    def static(self, instruction: Instruction, access: Access) -> Access:
        place = self.resolve(instruction, access)
        assert place is not None
        return place.access

    def fetch(self, instruction: Instruction, place: Place) -> tuple[Array, Array | None]:
        """The values at a place, and their marks if any is poison."""
        access = place.access
        values = self.array(access)
        if access.storage.row_bytes:
            return values, self.poison.marks(access) if self.poison.shadows else None
        if place.rows is not None:
            values = values[place.rows]
        missing = self.ledger.read(self.core, instruction, place)
        return values, None if missing is None else missing * np.uint8(self._unwritten_mark(instruction, access))

    def _unwritten_mark(self, instruction: Instruction, access: Access) -> int:
        text = f"elements of {describe(access.storage)} that are read at {instruction.site} before they are written"
        if 1 - self.core in self.ledger.writers.get(access.storage, ()):
            origin = Origin("nki-race", f"{text}; if the other core writes them, put a `core_barrier` between the two")
        else:
            origin = Origin("nki-poison", text)
        return self.poison.mark_for(origin, invalid=True)

    def deliver(
        self,
        instruction: Instruction,
        place: Place,
        values: Array,
        marks: Array | None,
        kept: Array | None = None,
        axes: Shape | None = None,
    ) -> None:
        """Write `values`: to the `kept` rows only of a gather that skipped some, and through a transpose by `axes`."""
        access = place.access
        if not access.storage.row_bytes:
            self._write_hbm(instruction, place, values, marks, kept)
            return
        if marks is not None or self.poison.shadows:
            self._deliver_marks(access, values.shape, marks, kept, axes)
        view = self.tiles.view(access, values.shape) if kept is None and axes is None else None
        if view is None:
            _put(self.array(access), values, kept, axes)
        else:
            copy(view, values)

    def _write_hbm(
        self, instruction: Instruction, place: Place, values: Array, marks: Array | None, kept: Array | None
    ) -> None:
        if place.kept is not None:
            values, marks = _by_row(values, place.kept), marks if marks is None else _by_row(marks, place.kept)
        if marks is not None:
            self.poison.escape(marks, instruction.site, "written to HBM")
        target = self.array(place.access)
        before = target.tobytes() if self.ledger.repeats_other_core(self.core, place) else None
        if place.rows is None:
            _put(target, values, kept, None)
        else:
            self._scatter(instruction, place.rows, target, values)
        if before is not None and before == target.tobytes():
            self._undocumented(instruction, "both cores writing the same values to the same elements")
        else:
            self.ledger.write(self.core, instruction, place)

    def _undocumented(self, instruction: Instruction, what: str) -> None:
        self.doubt(Doubt("nki-undocumented", f"the vendor does not document {what}", instruction.site))

    def _deliver_marks(
        self, access: Access, shape: Shape, marks: Array | None, kept: Array | None, axes: Shape | None
    ) -> None:
        if kept is None and (marks is None or axes is None):
            self.poison.set(access, marks)
            return
        old = self.poison.marks(access)
        merged = np.zeros(access.shape, np.uint8) if old is None else old
        _put(merged, np.zeros(shape, np.uint8) if marks is None else marks, kept, axes)
        self.poison.set(access, merged)

    def _scatter(self, instruction: Instruction, rows: Array, table: Array, values: Array) -> None:
        converted = np.empty((len(rows), *table.shape[1:]), table.dtype)
        copy(converted, values.reshape(converted.shape))
        table[rows] = converted
        if len(np.unique(rows)) < len(rows):
            if instruction.op == "dma_compute":
                raise Fault("nki-operand", "the indices of a `dma_compute` must be unique, and these are not")
            if table[rows].tobytes() != converted.tobytes():
                self._undocumented(instruction, "which row wins when a scatter has the same index twice")

    def dma_copy(self, instruction: Instruction) -> None:
        skip = instruction.options["skip"]
        source = self.resolve(instruction, instruction.inputs[0], skip)
        target = self.resolve(instruction, instruction.dst, skip)
        if source and target:
            values, marks = self.fetch(instruction, source)
            self.deliver(instruction, target, values, marks, source.kept, instruction.options.get("axes"))

    dma_transpose = dma_copy

    def dma_compute(self, instruction: Instruction) -> None:
        dst = instruction.dst
        places = [self.resolve(instruction, each, instruction.options["skip"]) for each in (dst, *instruction.inputs)]
        target, *sources = places
        if target is None or None in sources:
            return
        total, marks = np.full(dst.size, -0.0, FLOAT32), np.zeros(dst.size, np.uint8)
        for source in filter(None, sources):
            rows: Any = ... if source.kept is None else source.kept
            height = 1 if source.kept is None else len(source.kept)
            values, more = self.fetch(instruction, source)
            total.reshape(height, -1)[rows] += widen(values).reshape(-1, dst.size // height)
            if more is not None:
                old = marks.reshape(height, -1)
                old[rows] = np.maximum(old[rows], more.reshape(-1, dst.size // height))
        self.deliver(instruction, target, total.reshape(dst.shape), marks.reshape(dst.shape))

    def register_move(self, instruction: Instruction) -> None:
        self._set_register(instruction, self.number(instruction.inputs[0]))

    def scalar_alu(self, instruction: Instruction) -> None:
        left, right = map(self.number, instruction.inputs)
        self._set_register(instruction, _SCALAR_OPERATORS[instruction.options["op"]](left, right))

    def register_load(self, instruction: Instruction) -> None:
        values, marks = self.fetch(instruction, Place(self.static(instruction, instruction.inputs[0])))
        self.poison.escape(marks, instruction.site, "loaded into a register")
        number = np.empty(values.shape, np.int32)
        if values.dtype.kind in "iub":
            number[...] = values
        else:
            store(number, widen(values))
        self._set_register(instruction, number.item())

    def _set_register(self, instruction: Instruction, value: int) -> None:
        register = instruction.outputs[0]
        assert isinstance(register, Register)
        self.registers[register] = (value + 2**31) % 2**32 - 2**31

    def register_store(self, instruction: Instruction) -> None:
        dst = self.static(instruction, instruction.dst)
        value = np.full(dst.shape, self.number(instruction.inputs[0])).astype(NUMPY[dst.dtype])
        self.deliver(instruction, Place(dst), value, None)

    def device_print(self, instruction: Instruction) -> None:
        values, _ = self.fetch(instruction, Place(self.static(instruction, instruction.inputs[0])))
        print(instruction.options["prefix"], values)


def _legal_indices(access: Access) -> tuple[int, int]:
    """The run-time indices `[start, limit)` that keep the whole pattern inside its tensor, or its partition."""
    assert access.shift is not None
    storage, stride = access.storage, max(access.shift.stride, 1)
    size = (storage.row_bytes or storage.nbytes) // access.itemsize
    first = 1 if storage.row_bytes or access.shift.per_row else 0
    base = access.offset % size if storage.row_bytes else access.offset
    low, high = reach(access.shape[first:], access.strides[first:], base)
    return max(0, -(low // stride)), (size - 1 - high) // stride + 1


def _by_row(values: Array, kept: Array) -> Array:
    rows: Array = values.reshape(len(kept), -1)[kept]
    return rows


def _put(dst: Array, values: Array, kept: Array | None, axes: Shape | None) -> None:
    if axes is not None:
        dst = dst.transpose(axes)  # Each legal order of axes is its own inverse.
    if kept is not None:
        fresh = np.empty(values.shape, dst.dtype)
        copy(fresh, values)
        values = dst.reshape(len(kept), -1).copy()
        values[kept] = fresh.reshape(len(fresh), -1)
    copy(dst, values.reshape(dst.shape))
