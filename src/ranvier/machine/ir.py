"""Buffers, access patterns, instructions and loops."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import pairwise
from typing import Any, NamedTuple

from ranvier.base.affine import ZERO, Affine, Dim, Var
from ranvier.base.dtypes import DType
from ranvier.base.lazy import lazy
from ranvier.target import GPSIMD_CORE_PARTITIONS

SMALL_SWAP_BYTES = 512
"""In each partition. More is documented to be allowed, and reported to hang."""
PAIR_ALIGNMENT = 16
CORE = Var("core", 2)
"""Which core of a logical core runs the code. It is a constant when the kernel is specialised."""


def instance_of(count: int) -> Var:
    """Which of a function's instances is called. It too is a constant by then."""
    return Var("instance", count)


class Memory(StrEnum):
    HBM = auto()
    SBUF = auto()
    PSUM = auto()
    REGISTER = auto()


class Engine(StrEnum):
    TENSOR = auto()
    VECTOR = auto()
    SCALAR = auto()
    GPSIMD = auto()
    SYNC = auto()
    DMA = auto()


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """`size` elements in each of `partitions`. A buffer in HBM is flat, and has no partitions."""

    name: str
    memory: Memory
    dtype: DType
    partitions: int
    size: int
    tfloat: bool = False
    """Whether its float32 elements are rounded to TensorFloat-32."""
    private: bool = False
    """In HBM, whether each core has its own."""


class Access(NamedTuple):
    """The elements `offset + sum(i * stride)` of a buffer, in each of some consecutive partitions."""

    buffer: Buffer
    dtype: DType
    offset: Affine
    dims: tuple[Dim, ...]
    partitions: int = 0
    first_partition: Affine = ZERO
    shift: Access | None = None
    """In HBM, a register that adds to the offset, or with `pitch` a column of row numbers."""
    pitch: int = 0
    shift_value: Affine = ZERO
    """What the register holds."""

    @property
    def count(self) -> int:  # type: ignore[override]
        total = 1
        for _, count in self.dims:
            total *= count
        return total


def whole(buffer: Buffer, partitions: int = 0) -> Access:
    return Access(buffer, buffer.dtype, ZERO, ((1, buffer.size),), partitions or buffer.partitions)


Scalar = Access | float
"""One number for each partition, or one for all."""


class Stage(NamedTuple):
    """`fn(x, operand)`, or `fn(operand, x)` if reversed. Functions carry their `nki.language` names."""

    fn: str
    operand: Scalar
    reversed: bool = False


@dataclass(frozen=True)
class Instruction:
    engine: Engine
    dst: Access

    @lazy
    def _accesses(self) -> tuple[Access, ...]:
        found = []
        for name in self.__match_args__:
            value = getattr(self, name)
            if type(value) is Access:
                found += [value, value.shift] if value.shift else [value]
            elif type(value) is tuple and type(value[0]) is Stage:
                found += [stage.operand for stage in value if type(stage.operand) is Access]
        return tuple(found)

    @lazy
    def _buffers(self) -> frozenset[Buffer]:
        return frozenset([access.buffer for access in self._accesses])

    @lazy
    def prices(self) -> dict[Hashable, Any]:
        """What `machine.cost` has worked out for it. Most passes ask, and few change an instruction."""
        return {}


@dataclass(frozen=True, slots=True)
class Dma(Instruction):
    """A row number past the end of the destination drops that row."""

    src: Access
    discard: Access | None = None
    """Where the second core writes instead, so that both cores run the same instructions and only one stores."""
    issuer: Engine = Engine.GPSIMD
    """The engine that issues it. Each has a queue of its own."""


@dataclass(frozen=True, slots=True)
class TurningDma(Dma):
    """Swaps the first dimension, which in SBUF is the partitions, with the last."""


@dataclass(frozen=True, slots=True)
class Swap(Instruction):
    """Sends `src` to the other core, and receives what that one sends."""

    src: Access

    @property
    def is_small(self) -> bool:
        """Whether GpSimd's own DMA moves it, which starts sooner and has no queue to wait in."""
        (stride, count), *others = self.src.dims
        in_one_run = stride == 1 and not others and self.dst.dims == self.src.dims
        whole_cores = self.src.partitions % GPSIMD_CORE_PARTITIONS == 0
        return (
            in_one_run and whole_cores and self.src.dtype.bytes > 1 and count * self.src.dtype.bytes <= SMALL_SWAP_BYTES
        )


@dataclass(frozen=True, slots=True)
class LoadRegister(Instruction):
    src: Access


@dataclass(frozen=True, slots=True)
class Matmul(Instruction):
    stationary: Access
    moving: Access
    step: Affine
    """Overwrites where this is 0, and accumulates where it is positive."""
    by_ones: bool = False
    """Whether the stationary operand holds only ones and zeros, which halves the time in float32."""
    columns: int = 0
    """If not 0, it takes only this many of the array's columns, those above `dst`, and others run beside it."""
    in_pairs: bool = False
    """Whether each operand's first dimension, of two, is summed over too. That takes no longer."""
    rows: int = 0
    """If not 0, it takes only this many of the array's rows, those on which its operands lie."""


@dataclass(frozen=True, slots=True)
class ScaledMatmul(Matmul):
    """Of words that each hold four 8-bit floats. The first four partitions of each quadrant hold its scales."""

    stationary_scale: Access | None = None
    moving_scale: Access | None = None
    formats: tuple[DType, DType] = (DType.F8E4M3FN, DType.F8E4M3FN)


def is_pair(operand: Access) -> bool:
    """Whether a matmul can sum it in pairs. The vendor's kernels keep the two rows gapless and aligned."""
    (stride, count), *others = operand.dims
    is_narrow = operand.dtype.is_float and operand.dtype.bytes == 1
    steps = (stride, operand.offset.constant, *operand.offset.terms.values())
    aligned = not any(step % PAIR_ALIGNMENT for step in steps)
    return is_narrow and count == 2 and aligned and [stride for stride, _ in others] == [1]


@dataclass(frozen=True, slots=True)
class Transpose(Instruction):
    src: Access


@dataclass(frozen=True, slots=True)
class Copy(Instruction):
    src: Access
    any_zero: bool = False
    """Whether a zero may lose its sign."""


@dataclass(frozen=True, slots=True)
class CopyWhere(Instruction):
    src: Access
    predicate: Access


@dataclass(frozen=True, slots=True)
class Pick(Instruction):
    """Within each partition, `dst[i] = src[indices[i]]`."""

    src: Access
    indices: Access


@dataclass(frozen=True, slots=True)
class Scan(Instruction):
    """The running results of `fn`, from `first` on. The instruction has another step, which multiplies by `ones`."""

    fn: str
    src: Access
    ones: Access
    first: float


@dataclass(frozen=True, slots=True)
class PartialMoments(Instruction):
    """Six numbers that `MeanAndVariance` can join with others."""

    src: Access


@dataclass(frozen=True, slots=True)
class MeanAndVariance(Instruction):
    src: Access


@dataclass(frozen=True, slots=True)
class LargestEight(Instruction):
    """Within each partition, in falling order."""

    src: Access


@dataclass(frozen=True, slots=True)
class StrikeOut(Instruction):
    """`src`, with zero in the place of the eight values `found`."""

    src: Access
    found: Access


@dataclass(frozen=True, slots=True)
class Memset(Instruction):
    value: float


@dataclass(frozen=True, slots=True)
class Iota(Instruction):
    start: Affine
    steps: tuple[Dim, ...]
    partition_step: int


@dataclass(frozen=True, slots=True)
class AffineSelect(Iota):
    """`src` where the count is not negative, and `fill` elsewhere."""

    src: Access
    fill: float


@dataclass(frozen=True, slots=True)
class RangeSelect(Instruction):
    """`src` where the count from `start` is within each partition's bounds, and the lowest float32 elsewhere."""

    src: Access
    start: int
    low: Access
    high: Access
    maximum: Access


@dataclass(frozen=True, slots=True)
class TensorTensor(Instruction):
    fn: str
    left: Access
    right: Access


@dataclass(frozen=True, slots=True)
class TensorScalar(Instruction):
    src: Access
    stages: tuple[Stage, ...]
    maximum: Access | None = None
    """Receives the largest result in each partition."""


@dataclass(frozen=True, slots=True)
class ScalarTensorTensor(Instruction):
    src: Access
    stages: tuple[Stage, Stage]
    """The second stage's operand is a whole tile."""


@dataclass(frozen=True, slots=True)
class Activation(Instruction):
    fn: str
    src: Access
    scale: Scalar | None = None
    bias: Scalar | None = None
    total: Access | None = None
    """Receives the sum of the results in each partition."""


@dataclass(frozen=True, slots=True)
class Reciprocal(Instruction):
    src: Access


@dataclass(frozen=True, slots=True)
class Reduce(Instruction):
    fn: str
    src: Access
    trailing: int
    """How many of the source's last dimensions are reduced."""
    negated: bool = False


@dataclass(frozen=True, slots=True)
class Exchange(Instruction):
    """A collective between ranks, on whole buffers in HBM. `kind` is its name in `nki.collectives`."""

    src: Access
    kind: str
    groups: tuple[tuple[int, ...], ...]
    fn: str


@dataclass(frozen=True, slots=True)
class OwnPart(Dma):
    """The source moves on by its own length for each rank before this one."""


@dataclass(frozen=True, slots=True)
class Barrier(Instruction):
    """Orders the two cores' accesses to `dst`, within one kernel."""


@dataclass(frozen=True, slots=True)
class Allocate:
    """A fresh tile, which lives until its last use in the enclosing body."""

    buffer: Buffer
    starts_stage: bool = False
    """Whether the schedule asks `order` to begin a stage of the enclosing loop here."""


@dataclass(frozen=True)
class Loop:
    var: Var
    body: Body
    on_device: bool = False
    """If so the body is not unrolled, and may not use `var`."""
    cuts: tuple[int, ...] = ()
    """The places in the body at which a new stage starts. Each stage runs one iteration behind the one before."""

    @property
    def stages(self) -> list[Body]:
        return [self.body[first:end] for first, end in pairwise((0, *self.cuts, len(self.body)))]

    @lazy
    def _instructions(self) -> list[tuple[Instruction, int]]:
        return [(instruction, times * self.var.extent) for instruction, times in instructions(self.body)]

    @lazy
    def _unrolled_size(self) -> int:
        return unrolled_size(self.body) * (1 if self.on_device else self.var.extent)

    @lazy
    def _buffers(self) -> frozenset[Buffer]:
        return frozenset().union(*map(buffers, self.body))


@dataclass(frozen=True, slots=True)
class GuestTurns:
    """In a host, lets its guest go on for this many ticks. Only the emitted text has these."""

    guest: str
    ticks: int


Statement = Instruction | Allocate | Loop | GuestTurns
Body = tuple[Statement, ...]


@dataclass(frozen=True)
class Piece:
    """`prologue`, then `body` at each point of `grid`. Points and pieces are independent of one another."""

    prologue: Body
    grid: tuple[Var, ...]
    body: Body

    def statements(self) -> Body:
        return self._statements

    @lazy
    def _statements(self) -> Body:
        return (*self.prologue, *nest(self.grid, self.body))


def nest(counters: Sequence[Var], body: Body) -> Body:
    for var in reversed(counters):
        body = (Loop(var, body),)
    return body


def instructions(body: Body) -> list[tuple[Instruction, int]]:
    """Each instruction, with how often it runs."""
    found = []
    for statement in body:
        if isinstance(statement, Instruction):
            found.append((statement, 1))
        elif isinstance(statement, Loop):
            found += statement._instructions
    return found


def activation_functions(body: Body) -> set[str]:
    return {step.fn for step, _ in instructions(body) if isinstance(step, Activation)}


def unrolled_size(body: Body) -> int:
    """How many instructions the vendor's compiler sees, at most, on one core."""
    size = 0
    for statement in body:
        if isinstance(statement, Instruction):
            size += 1
        elif isinstance(statement, Loop):
            size += statement._unrolled_size
    return size


def accesses(instruction: Instruction) -> tuple[Access, ...]:
    """Every access of an instruction, the destination first."""
    return instruction._accesses


def scope_of(body: Body, place: int) -> Body:
    """The statements that can use the tile allocated at `place`: those up to its next allocation."""
    rest = body[place + 1 :]
    again = (number for number, statement in enumerate(rest) if statement == body[place])
    return rest[: next(again, None)]


def results(instruction: Instruction) -> list[Access]:
    """What an instruction writes."""
    other = None
    if isinstance(instruction, (TensorScalar, RangeSelect)):
        other = instruction.maximum
    elif isinstance(instruction, Activation):
        other = instruction.total
    elif isinstance(instruction, Dma):
        other = instruction.discard
    return [instruction.dst, other] if other else [instruction.dst]


def buffers(statement: Statement) -> frozenset[Buffer]:
    """Those that a statement reads or writes."""
    return statement._buffers if isinstance(statement, (Instruction, Loop)) else frozenset()


def map_instructions(body: Body, change: Callable[[Instruction], Sequence[Statement]]) -> Body:
    changed: list[Statement] = []
    for statement in body:
        if isinstance(statement, Instruction):
            changed += change(statement)
        elif isinstance(statement, Loop):
            inner = map_instructions(statement.body, change)
            changed.append(Loop(statement.var, inner, statement.on_device, statement.cuts))
        else:
            changed.append(statement)
    return tuple(changed)


def substitute(body: Body, values: Mapping[Var, Affine]) -> Body:
    """Replaces counters that move offsets and start iotas, as those of a grid do."""

    def change(value: Access | Affine) -> Access | Affine:
        if isinstance(value, Affine):
            return value.substitute(values)
        return value._replace(offset=value.offset.substitute(values))

    return _map_fields(body, change)


def rebound(body: Body, others: Mapping[Buffer, Buffer]) -> Body:
    """With some buffers that it does not allocate replaced by others."""

    def change(value: Access | Affine) -> Access | Affine:
        return value if isinstance(value, Affine) else value._replace(buffer=others.get(value.buffer, value.buffer))

    return _map_fields(body, change, others)


def moved(body: Body, distances: Mapping[Buffer, Affine]) -> Body:
    """With each access to some buffers further on, by so many of the buffer's own elements."""

    def change(value: Access | Affine) -> Access | Affine:
        if isinstance(value, Affine) or value.buffer not in distances:
            return value
        distance = (distances[value.buffer] * value.buffer.dtype.bytes).exactly_over(value.dtype.bytes)
        return value._replace(offset=value.offset + distance)

    return _map_fields(body, change, distances)


def _map_fields(body: Body, change: Callable[[Access | Affine], Any], only: Collection[Buffer] | None = None) -> Body:
    """With `only`, an instruction that uses none of those buffers is kept."""

    def changed(value: Any) -> Any:
        if type(value) is Access:
            return change(value._replace(shift=changed(value.shift)) if value.shift else value)
        if type(value) is tuple and type(value[0]) is Stage:
            return tuple(stage._replace(operand=changed(stage.operand)) for stage in value)
        return change(value) if type(value) is Affine else value

    def rebuilt(instruction: Instruction) -> list[Statement]:
        if only is not None and buffers(instruction).isdisjoint(only):
            return [instruction]
        return [type(instruction)(*(changed(getattr(instruction, name)) for name in instruction.__match_args__))]

    return map_instructions(body, rebuilt)


def must_unroll(body: Body) -> bool:
    """Whether it has an instruction that can take no offset from a device loop."""
    for step, _ in instructions(body):
        if isinstance(step, TurningDma) and step.src.buffer.memory is Memory.HBM:
            return True
        if isinstance(step, AffineSelect) and step.start.terms:
            return True
    return False
