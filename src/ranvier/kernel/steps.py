"""A graph after fusion: kernels in order, the tensors between them, and the control flow around them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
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
    instance: int = 0

    def with_kernel(self, kernel: Kernel) -> Run:
        return Run(kernel, self.tensors, self.sources, self.strand, self.instance)

    @property
    def written(self) -> list[Tensor]:
        return [self.tensors[operand] for operand in self.kernel.written]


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

    def nest(self) -> Iterator[Block]:
        """It, and all the blocks within it."""
        yield self
        for step in self.steps:
            for block in step.blocks if isinstance(step, Control) else ():
                yield from block.nest()

    def runs(self) -> Iterator[Run]:
        for step in self.steps:
            if isinstance(step, Run):
                yield step
            else:
                for block in step.blocks:
                    yield from block.runs()


def are_independent(one: Run, other: Run) -> bool:
    return set(one.written).isdisjoint(other.tensors) and set(other.written).isdisjoint(one.tensors)


def sources_of(runs: Iterable[Run]) -> tuple[Source, ...]:
    return tuple(dict.fromkeys(source for run in runs for source in run.sources))


def marked(runs: Iterable[Run], tensors: Iterable[Tensor]) -> Iterator[tuple[int, int]]:
    """For each run, a bit for each of `tensors` that it uses, and one for each that it writes."""
    bits = {tensor: 1 << number for number, tensor in enumerate(dict.fromkeys(tensors))}
    for run in runs:
        yield sum(bits.get(each, 0) for each in run.tensors), sum(bits.get(each, 0) for each in run.written)
