"""A scheduled kernel, and the functions and launches that are made of it."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from ranvier.base.affine import Dim
from ranvier.base.dtypes import DType
from ranvier.base.lazy import lazy, remembered
from ranvier.base.location import Source
from ranvier.machine import ir
from ranvier.machine.cores import own_halves
from ranvier.machine.footprint import Footprint, footprint, room
from ranvier.machine.ir import Body, Buffer, Memory, Piece

P = ParamSpec("P")
T = TypeVar("T")

HOME_INSTRUCTIONS = 5
"""What it may take to clear, restore and save a home at the ends of a launch."""


class Packing(NamedTuple):
    """A strided walk through a flat weight."""

    offset: int
    dims: tuple[Dim, ...]
    tile: int = 0
    """If not 0, the first level is padded to whole tiles of this size, and the level that counts them moves inwards."""
    tiles_at: int = 0
    paired: int = 0
    """If not 0, each run of this many bytes is halved: its second half moves into the high bits of its first."""


class Binding(NamedTuple):
    """What a function's buffer holds of one of its kernel's operands."""

    operand: int
    packing: Packing | None = None
    fetched: bool = False
    """Whether it is a tile into which the weight is loaded ahead."""


@dataclass(frozen=True, eq=False)
class KernelCode:
    plan: str
    estimated_ns: float
    bindings: Mapping[Buffer, Binding]
    written: frozenset[Buffer]
    fetch: Body
    """Loads weights into their tiles. It may run at any time before the pieces."""
    share: Body
    """Then gives each core the halves that the other loaded."""
    pieces: tuple[Piece, ...]

    @lazy
    def fetched_bytes(self) -> int:
        return sum(room(buffer)[0] for buffer, binding in self.bindings.items() if binding.fetched)

    @property
    def body(self) -> Body:
        return tuple(statement for piece in self.pieces for statement in piece.statements())

    @property
    def writes_on_chip(self) -> bool:
        return any(buffer.memory is Memory.SBUF for buffer in self.written)

    @lazy
    def overhead(self) -> int:
        """The instructions that a launch may add to one of its functions."""
        homes = [each for each, binding in self.bindings.items() if each.memory is Memory.SBUF and not binding.fetched]
        return ir.unrolled_size((*self.fetch, *self.share)) + HOME_INSTRUCTIONS * len(homes)


@dataclass(frozen=True, eq=False)
class Function:
    """All of a kernel, as much of it as fits a launch, or a step that serves it."""

    name: str
    operands: tuple[Buffer, ...]
    body: Body
    sources: tuple[Source, ...] = ()
    """The ops that its first use computes."""
    summary: tuple[str, ...] = ()
    """The lines of its docstring."""
    instances: int = 1
    time_ns: float = 0
    """About how long it takes by itself, if that is known."""

    @property
    def members(self) -> tuple["Function", ...]:
        return (self,)

    @lazy
    def answers(self) -> dict[Hashable, Any]:
        return {}

    @lazy
    def instructions(self) -> int:
        return ir.unrolled_size(self.body)

    @lazy
    def written(self) -> frozenset[Buffer]:
        return frozenset(each.buffer for step, _ in ir.instructions(self.body) for each in ir.results(step))

    @lazy
    def footprint(self) -> Footprint:
        return footprint(self.body)

    @lazy
    def halves(self) -> dict[Buffer, int]:
        return own_halves(self.body)


def by_function(question: Callable[Concatenate[Function, P], T]) -> Callable[Concatenate[Function, P], T]:
    """Remembers the answers to a question for as long as the function lives."""
    return remembered(question, attrgetter("answers"))


@dataclass(frozen=True, eq=False, kw_only=True)
class Pair(Function):
    """Hosts, whose instructions alternate with those of their guests. Its `body` has them all one by one."""

    hosts: tuple[Function, ...]
    guests: tuple[Function, ...]
    paced: tuple[Body, ...]
    """The hosts' bodies, with the guests' turns in them."""

    @property
    def members(self) -> tuple[Function, ...]:
        return *self.hosts, *self.guests

    @lazy
    def footprint(self) -> Footprint:
        """Any host may be at its peak while any guest is."""
        hosts, guests = (
            Footprint(*map(max, zip(*(each.footprint for each in side), strict=True)))
            for side in (self.hosts, self.guests)
        )
        largest = max(hosts.largest_tile, guests.largest_tile)
        return Footprint(hosts.sbuf_bytes + guests.sbuf_bytes, hosts.psum_banks + guests.psum_banks, largest)

    @lazy
    def written(self) -> frozenset[Buffer]:
        return frozenset().union(*(member.written for member in self.members))

    @lazy
    def halves(self) -> dict[Buffer, int]:
        return {buffer: half for member in self.members for buffer, half in member.halves.items()}


class Invoke(NamedTuple):
    function: Function
    tensors: tuple[int, ...]
    instances: tuple[int, ...] = ()
    """One for each of the function's members that has several."""


class Meeting(NamedTuple):
    """A barrier between two kernels."""

    tensor: int


@dataclass(frozen=True)
class LaunchCode:
    """Tensors are numbered: first the arguments, then those that the launch allocates."""

    tensors: tuple[tuple[int, DType], ...]
    arguments: int
    steps: tuple[Invoke | Meeting, ...]
    results: tuple[int, ...]
    names: tuple[str, ...] = field(default=(), compare=False)
    """What its first use calls each tensor."""
    layers: tuple[str, ...] = field(default=(), compare=False)
    """For each step, the layer that it computes in that use."""

    @lazy
    def calls(self) -> list[Invoke]:
        return [step for step in self.steps if isinstance(step, Invoke)]

    @lazy
    def tiles(self) -> dict[int, Buffer]:
        """The tensors that stay in SBUF between kernels."""
        bound = (pair for call in self.calls for pair in zip(call.tensors, call.function.operands, strict=True))
        return {number: operand for number, operand in bound if operand.memory is Memory.SBUF}

    @property
    def instructions(self) -> int:
        return sum(step.function.instructions if isinstance(step, Invoke) else 1 for step in self.steps)
