"""Collectives between ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ranvier.base.affine import Affine, Var
from ranvier.graph import ops
from ranvier.machine import ir
from ranvier.machine.ir import Buffer, Engine, Piece, whole
from ranvier.machine.shard import stored_by_first_core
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
            rank = Affine.of(Var("rank", source.size // result.size), result.size)
            part = whole(source)._replace(dims=((1, result.size),), shift_value=rank)
            return [Piece((), (), (ir.OwnPart(Engine.DMA, whole(result), part),))]
        alone = machine.cores == 1
        sent, received = replace(source, name="sent", private=alone), replace(result, name="received", private=alone)
        exchange = ir.Exchange(Engine.DMA, whole(received), whole(sent), self.op.exchange, self.op.groups, self.op.fn)
        send, take = ir.Dma(Engine.DMA, whole(sent), whole(source)), ir.Dma(Engine.DMA, whole(result), whole(received))
        steps: ir.Body = send, exchange, take
        if not alone:
            first, second = (ir.Barrier(Engine.DMA, whole(buffer)) for buffer in (sent, received))
            steps = stored_by_first_core((send, first, exchange, second, take))
        return [Piece((), (), (ir.Allocate(sent), ir.Allocate(received), *steps), on_both_cores=True)]
