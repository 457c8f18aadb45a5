"""A graph after fusion: kernels in order, the tensors between them, and the control flow around them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.graph import ops
from ranvier.graph.ir import Node
from ranvier.kernel.ir import Kernel


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    """A flat array. Each kernel that uses it says whether it is in HBM or in SBUF."""

    size: int
    dtype: DType
    source: Source
    recipe: Node | None = None
    """How to compute it at compile time, if that is when it is computed."""
    name: str = ""
    """The model's own, if it has one."""
    nibbles: bool = False
    """As for `ops.Prepared`."""

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes


class Role(Enum):
    """A pair is some hosts, one after another, and some guests that run meanwhile, also one after another."""

    FIRST = auto()
    """Alone, or the first host of a pair."""
    HOST = auto()
    GUEST = auto()


class Strand(NamedTuple):
    """The even or the odd slices of a chain. Neither strand needs anything of the other."""

    chain: int
    follows: bool


@dataclass(frozen=True, slots=True)
class Run:
    kernel: Kernel
    tensors: tuple[Tensor, ...]
    sources: tuple[Source, ...]
    strand: Strand | None = None
    role: Role = Role.FIRST
    instance: int = 0


@dataclass(frozen=True, slots=True)
class Control:
    """What ends a launch: a loop, a branch, or the user's own kernel."""

    op: ops.Repeat | ops.While | ops.If | ops.Custom
    blocks: tuple[Block, ...]
    """The op's nested graphs, in the order of its fields."""
    arguments: tuple[Tensor, ...]
    results: tuple[Tensor, ...]


@dataclass(frozen=True, slots=True)
class Block:
    parameters: tuple[Tensor, ...]
    steps: tuple[Run | Control, ...]
    outputs: tuple[Tensor, ...]
    row_major: frozenset[Tensor]
    """The tensors that the host or an indirect DMA addresses, which therefore stay as they are, in HBM."""

    def runs(self) -> Iterator[Run]:
        for step in self.steps:
            if isinstance(step, Run):
                yield step
            else:
                for block in step.blocks:
                    yield from block.runs()


class Company(NamedTuple):
    """The kernels of a pair, or one that runs alone."""

    hosts: tuple[Kernel, ...]
    guests: tuple[Kernel, ...] = ()

    @staticmethod
    def of(runs: Sequence[Run]) -> Company:
        hosts = tuple(run.kernel for run in runs if run.role is not Role.GUEST)
        return Company(hosts, tuple(run.kernel for run in runs[len(hosts) :]))


def together(runs: Iterable[Run]) -> list[list[Run]]:
    """The runs, with those of each pair in one group."""
    groups: list[list[Run]] = []
    for run in runs:
        if run.role is Role.FIRST:
            groups.append([])
        groups[-1].append(run)
    return groups
