"""A scheduled kernel, and the functions and launches that are made of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ranvier.base.affine import Dim
from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.machine.ir import Body, Buffer, Memory, Piece


class Segment(NamedTuple):
    """A strided walk through a flat weight."""

    offset: int
    dims: tuple[Dim, ...]


@dataclass(frozen=True, eq=False)
class KernelCode:
    family: str
    operands: tuple[Buffer, ...]
    written: frozenset[int]
    pieces: tuple[Piece, ...]
    packings: Mapping[int, tuple[Segment, ...]] = field(default_factory=dict)
    """The operands that are stored as these segments of a weight, end to end."""


@dataclass(frozen=True, eq=False)
class Function:
    """All of a kernel, or as much of it as fits a launch."""

    name: str
    operands: tuple[Buffer, ...]
    written: frozenset[int]
    body: Body
    instructions: int
    sources: tuple[Source, ...]
    """The ops that its first use computes."""


class Invoke(NamedTuple):
    function: Function
    tensors: tuple[int, ...]


class Barrier(NamedTuple):
    tensor: int


@dataclass(frozen=True)
class LaunchCode:
    """Tensors are numbered: first the arguments, then those that the launch allocates."""

    tensors: tuple[tuple[int, DType], ...]
    arguments: int
    steps: tuple[Invoke | Barrier, ...]
    results: tuple[int, ...]

    @cached_property
    def tiles(self) -> dict[int, Buffer]:
        """The tensors that stay in SBUF between kernels."""
        calls = [step for step in self.steps if isinstance(step, Invoke)]
        bound = (pair for call in calls for pair in zip(call.tensors, call.function.operands, strict=True))
        return {number: operand for number, operand in bound if operand.memory is Memory.SBUF}

    @property
    def instructions(self) -> int:
        return sum(step.function.instructions if isinstance(step, Invoke) else 1 for step in self.steps)
