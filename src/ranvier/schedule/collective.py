"""Collectives between ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ranvier.graph import ops
from ranvier.machine import ir
from ranvier.machine.ir import Buffer, Engine, Piece, Statement, whole
from ranvier.schedule.plan import Machine


@dataclass(frozen=True)
class CollectivePlan:
    family: ClassVar[str] = "collective"
    op: ops.Collective
    estimated_ns: float = 0

    def build(self, operands: Sequence[Buffer], machine: Machine) -> list[Piece]:
        """The vendor's collectives cannot touch a launch's own inputs and outputs, so data passes through scratch."""
        source, result = operands
        if self.op.exchange is ops.Exchange.OWN_PART:
            part = whole(source)._replace(dims=((1, result.size),), shift_max=source.size - result.size)
            return [Piece((), (), (ir.OwnPart(Engine.DMA, whole(result), part),))]
        sent, received = replace(source, name="sent"), replace(result, name="received")
        exchange = ir.Exchange(Engine.DMA, whole(received), whole(sent), self.op.exchange, self.op.groups, self.op.fn)

        def copy(dst: Buffer, src: Buffer) -> Statement:
            dma = ir.Dma(Engine.DMA, whole(dst), whole(src))
            return ir.OnCore(0, (dma,)) if machine.cores > 1 else dma

        def barrier(buffer: Buffer) -> list[Statement]:
            return [ir.Barrier(Engine.DMA, whole(buffer))] if machine.cores > 1 else []

        body = ir.Allocate(sent), ir.Allocate(received), copy(sent, source), *barrier(sent), exchange
        return [Piece((), (), (*body, *barrier(received), copy(result, received)), on_both_cores=True)]
