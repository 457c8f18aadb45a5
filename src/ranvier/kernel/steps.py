"""A graph after fusion: kernels in order, the tensors between them, and the control flow around them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.graph import ops
from ranvier.graph.ir import Node
from ranvier.kernel.ir import Kernel


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    """A flat array in HBM."""

    size: int
    dtype: DType
    source: Source
    recipe: Node | None = None
    """How to compute it at compile time, if that is when it is computed."""

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes


@dataclass(frozen=True, slots=True)
class Run:
    kernel: Kernel
    tensors: tuple[Tensor, ...]
    sources: tuple[Source, ...]


@dataclass(frozen=True, slots=True)
class Control:
    op: ops.Repeat | ops.While | ops.If
    blocks: tuple[Block, ...]
    """The op's nested graphs, in the order of its fields."""
    arguments: tuple[Tensor, ...]
    results: tuple[Tensor, ...]


@dataclass(frozen=True, slots=True)
class Block:
    parameters: tuple[Tensor, ...]
    steps: tuple[Run | Control, ...]
    outputs: tuple[Tensor, ...]

    def runs(self) -> Iterator[Run]:
        for step in self.steps:
            if isinstance(step, Run):
                yield step
            else:
                for block in step.blocks:
                    yield from block.runs()

    def __str__(self) -> str:
        numbers: dict[Tensor, int] = {}
        texts = []
        for run in self.runs():
            tensors = ", ".join(f"t{i} = %{numbers.setdefault(t, len(numbers))}" for i, t in enumerate(run.tensors))
            texts.append(f"# {', '.join(source.name for source in run.sources)!a}\n# {tensors}\n{run.kernel}\n")
        return "\n".join(texts)
