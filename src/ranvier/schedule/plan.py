"""What a plan is, and what it is made for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from ranvier.machine.ir import Buffer, Piece
from ranvier.target import Target


@dataclass(frozen=True, slots=True)
class Machine:
    """The resources that one kernel may use."""

    target: Target
    cores: int
    sbuf_bytes: int
    max_instructions: int
    optlevel: int
    tfloat: bool = False
    """Whether float32 matmuls may round their operands to TensorFloat-32."""

    @property
    def block_instructions(self) -> int:
        """What one point of a grid should stay within, so that any kernel can be cut to fit a launch."""
        return self.max_instructions // 4


class Plan(Protocol):
    """Tile sizes, block sizes and loop order, as plain data."""

    family: ClassVar[str]

    @property
    def estimated_ns(self) -> float: ...

    def build(self, operands: Sequence[Buffer], machine: Machine) -> list[Piece]: ...
