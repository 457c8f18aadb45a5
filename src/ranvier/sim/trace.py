"""What a launch does, recorded without data. Replay computes values from it, and the timing model times it.

Records are built once, by the tracer, and are read-only afterwards. They are plain slotted classes because a
model makes millions of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from types import CodeType
from typing import Any, Literal, NamedTuple

from ranvier.sim.dtypes import ITEM_BYTES, Array
from ranvier.target import Target

Memory = Literal["sbuf", "psum", "shared_hbm", "private_hbm"]
Engine = Literal["tensor", "vector", "scalar", "gpsimd", "dma", "sync"]
Spelling = Literal["slice", "pattern"]


class Site(NamedTuple):
    """A place in a kernel's source. The line is worked out only when asked for."""

    code: CodeType
    bytecode_offset: int

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def line(self) -> int:
        lines = (line for start, end, line in self.code.co_lines() if start <= self.bytecode_offset < end)
        return next(lines, None) or self.code.co_firstlineno

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Call(NamedTuple):
    """One call of a function made directly by the entry point, numbered from 0 on each core.

    What the entry point issues itself has its own name and the serial number -1.
    """

    function: str
    serial: int


@dataclass(slots=True, eq=False)
class Storage:
    """One allocation, or one tensor argument. Both cores of a launch refer to the same shared HBM storages."""

    memory: Memory
    shape: tuple[int, ...]
    dtype: str
    name: str
    site: Site | None
    nbytes: int
    row_bytes: int
    """Bytes in each partition; 0 in HBM."""
    address: tuple[int, int] | None = None
    """(first partition, byte offset), where the kernel placed the tile itself."""
    serial: int = -1
    """A tile's index in its core's `tiles`."""
    first: int = -1
    last: int = -1
    """The positions of the instructions between which a tile is live; -1 if none uses it.

    A tile made outside a device loop and used inside it is live throughout the loop.
    """

    @property
    def on_chip(self) -> bool:
        return self.row_bytes > 0


@dataclass(slots=True, eq=False)
class Register:
    """A 32-bit scalar, known only at run time."""

    frozen: bool = False
    """A loop's counter, which the kernel may only read."""


class Shift(NamedTuple):
    """The run-time part of an address: `source` times `stride` elements.

    With `per_row`, `source` is a tile with one index for each step of the access's first axis: a gather or scatter.
    """

    source: Register | Access
    stride: int
    per_row: bool


class Access:
    """Element `(i0, i1, ...)` is element `offset + sum(strides[k] * ik)` of the storage, read as `dtype`.

    On chip, axis 0 is the partition axis and the storage is counted partition by partition.
    """

    __slots__ = ("dtype", "offset", "shape", "shift", "size", "storage", "strides")

    storage: Storage
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    size: int
    shift: Shift | None

    @property
    def itemsize(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]

    @property
    def free_size(self) -> int:
        """Elements for each step of axis 0."""
        return self.size // self.shape[0]

    @property
    def first_partition(self) -> int:
        """Of an access on chip. A tile without an address is taken to start at partition 0."""
        storage = self.storage
        within = self.offset * ITEM_BYTES[self.dtype] // storage.row_bytes
        return within + storage.address[0] if storage.address else within

    @property
    def run_bytes(self) -> int:
        """The length of each contiguous run. On chip, a run ends with its partition."""
        first_axis = 1 if self.storage.row_bytes or (self.shift and self.shift.per_row) else 0
        run = 1
        for count, stride in zip(self.shape[first_axis:][::-1], self.strides[first_axis:][::-1], strict=True):
            if count > 1 and stride != run:
                break
            run *= count
        return run * self.itemsize

    def bounds(self) -> tuple[int, int, int, int]:
        """The partitions `[p0, p1)` and bytes `[b0, b1)` of the storage that enclose this access.

        HBM counts as one partition. With a run-time shift, the bytes are all that the storage has.
        """
        itemsize, row_bytes = self.itemsize, self.storage.row_bytes
        first_axis = 1 if row_bytes else 0
        partition, start = divmod(self.offset * itemsize, row_bytes) if row_bytes else (0, self.offset * itemsize)
        end_partition = partition + (self.shape[0] if row_bytes else 1)
        if self.shift:
            return partition, end_partition, 0, row_bytes or self.storage.nbytes
        end = start + itemsize
        for count, stride in zip(self.shape[first_axis:], self.strides[first_axis:], strict=True):
            if stride < 0:
                start += (count - 1) * stride * itemsize
            else:
                end += (count - 1) * stride * itemsize
        return partition, end_partition, start, end


@dataclass(slots=True, eq=False)
class Instruction:
    op: str
    """The function's name in `nki.isa` or `nki.collectives`."""
    engine: Engine
    """Where it runs, with `engine.unknown` resolved."""
    outputs: tuple[Access | Register | None, ...]
    inputs: tuple[Any, ...]
    """Accesses, registers, constants and `None`, in the order of the function's signature."""
    options: Mapping[str, Any]
    """Its other arguments by name, with operators and enums as strings, such as `op0="add"` or `accumulate=True`."""
    site: Site
    call: Call
    position: int
    """Its place in its core's program. Each loop body counts once, and a loop's start and end take a place each."""

    @property
    def dst(self) -> Access:
        """The first output of an instruction that writes a tensor."""
        dst = self.outputs[0]
        assert isinstance(dst, Access)
        return dst

    @property
    def writes(self) -> list[Access]:
        return [output for output in self.outputs if isinstance(output, Access)]

    @property
    def reads(self) -> list[Access]:
        """The input tensors, then the tiles that hold run-time offsets."""
        reads = [operand for operand in self.inputs if isinstance(operand, Access)]
        shifts = [access.shift.source for access in reads + self.writes if access.shift]
        return reads + [source for source in shifts if isinstance(source, Access)]


@dataclass(slots=True, eq=False)
class Loop:
    """A device loop, with its body recorded once.

    A counted loop runs `counter` over `range(lower, upper, step)`. With `upper` None, it runs while `counter` is not 0.
    """

    counter: Register
    lower: int | Register
    upper: int | Register | None
    step: int
    site: Site
    call: Call
    position: int
    end: int = -1
    body: list[Instruction | Loop] = field(default_factory=list)

    @property
    def trips(self) -> int | None:
        """How often the body runs, unless that depends on data."""
        if isinstance(self.lower, int) and isinstance(self.upper, int):
            return len(range(self.lower, self.upper, self.step))
        return None


@dataclass(slots=True, eq=False)
class CoreTrace:
    body: list[Instruction | Loop]
    tiles: list[Storage]
    """The SBUF and PSUM allocations, in order."""
    length: int
    """One more than the last position."""
    peak_sbuf_bytes: int
    """The most that is live at once in a partition."""
    unproven: frozenset[Storage]
    """The tiles that may be read where they were not written."""
    spellings: Mapping[Access, Spelling] = field(default_factory=dict)
    """The views of one element that were made by `[]` or by `.ap`."""


class Counts(NamedTuple):
    """Totals over a launch's cores. A loop whose trip count depends on data counts once."""

    instructions: int
    hbm_bytes_read: int
    hbm_bytes_written: int


class Doubt(NamedTuple):
    """A warning, which is an error in strict mode."""

    code: str
    message: str
    site: Site


@dataclass(eq=False)
class Trace:
    """One launch. Launches of a kernel with equal argument types share one `Trace` object."""

    name: str
    target: Target
    cores: tuple[CoreTrace, ...]
    arguments: tuple[Storage, ...]
    """The tensor arguments, in order."""
    results: tuple[Access, ...]
    constants: Mapping[Storage, Array]
    doubts: tuple[Doubt, ...]

    def counts(self) -> Counts:
        return self._counts

    @cached_property
    def _counts(self) -> Counts:
        instructions = read = written = 0
        for core in self.cores:
            for instruction, times in walk(core.body):
                instructions += times
                read += 0 if instruction.op == "core_barrier" else times * _hbm_bytes(instruction.inputs)
                written += times * _hbm_bytes(instruction.outputs)
        return Counts(instructions, read, written)


def walk(body: list[Instruction | Loop], trips: tuple[int, ...] = ()) -> Iterator[tuple[Instruction, int]]:
    """Each instruction, with how often it runs. A loop whose trip count depends on data counts once."""
    times = prod(trips)
    for item in body:
        if isinstance(item, Loop):
            yield from walk(item.body, (*trips, 1 if item.trips is None else item.trips))
        else:
            yield item, times


def _hbm_bytes(operands: tuple[Any, ...]) -> int:
    return sum(each.nbytes for each in operands if isinstance(each, Access) and not each.storage.on_chip)
