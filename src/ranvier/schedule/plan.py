"""What a plan is, and what it is made for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from ranvier.machine.ir import Piece
from ranvier.schedule.operands import Operands
from ranvier.target import Target


@dataclass(frozen=True, slots=True)
class Budget:
    """The resources that one kernel may use."""

    target: Target
    cores: int
    sbuf_bytes: int
    max_instructions: int
    optlevel: int
    tfloat: bool = False
    """Whether float32 matmuls may round their operands to TensorFloat-32."""
    fetches_ahead: bool = True
    """Whether small weights may be loaded whole, before the kernel starts."""
    unrolled: bool = True
    """Whether it may use instructions that can take no offset from a device loop, as a transposing load cannot."""
    in_a_relay: bool = False
    """Whether other kernels fill the engines' idle time, so that only the work counts, and not how long it takes."""

    @property
    def fetch_bytes(self) -> int:
        """The largest of those, in each partition."""
        return self.sbuf_bytes // 3 if self.fetches_ahead else 0

    @property
    def block_instructions(self) -> int:
        """What one point of a grid should stay within, so that any kernel can be cut to fit a launch."""
        return self.max_instructions // 4


class Plan(Protocol):
    """Tile sizes, block sizes and loop order, as plain data."""

    @property
    def estimated_ns(self) -> float: ...

    def describe(self) -> str:
        """The plan in a sentence, for the emitted function's docstring."""

    def build(self, operands: Operands, budget: Budget) -> list[Piece]: ...
