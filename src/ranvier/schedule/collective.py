"""Collectives between ranks."""

from dataclasses import dataclass, replace

from ranvier.base.affine import Affine, Var
from ranvier.graph import ops
from ranvier.kernel.ir import Kernel
from ranvier.machine import ir
from ranvier.machine.ir import Engine, Piece, whole
from ranvier.schedule.cost import barrier_ns
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.target import Target, cycles, overheads


@dataclass(frozen=True)
class CollectivePlan:
    op: ops.Collective
    estimated_ns: float

    def describe(self) -> str:
        return "The whole tensor, in HBM."

    def build(self, operands: Operands, budget: Budget) -> list[Piece]:
        """The vendor's collectives cannot touch a launch's own inputs and outputs, so data passes through scratch."""
        source, result = operands.own
        if self.op.exchange is ops.Exchange.OWN_PART:
            rank = Affine.of(Var("rank", source.size // result.size), result.size)
            part = whole(source)._replace(dims=((1, result.size),), shift_value=rank)
            return [Piece((), (), (ir.OwnPart(Engine.DMA, whole(result), part),))]
        alone = budget.cores == 1
        sent, received = replace(source, name="sent", private=alone), replace(result, name="received", private=alone)
        exchange = ir.Exchange(Engine.DMA, whole(received), whole(sent), self.op.exchange, self.op.groups, self.op.fn)
        send, take = ir.Dma(Engine.DMA, whole(sent), whole(source)), ir.Dma(Engine.DMA, whole(result), whole(received))
        steps: ir.Body = send, exchange, take
        if not alone:
            first, second = (ir.Barrier(Engine.DMA, whole(buffer)) for buffer in (sent, received))
            steps = send, first, exchange, second, take
        return [Piece((), (), (ir.Allocate(sent), ir.Allocate(received), *steps))]


def plan(kernel: Kernel, op: ops.Collective, budget: Budget) -> CollectivePlan:
    target, (sent, received) = budget.target, (operand.size * operand.dtype.bytes for operand in kernel.operands)
    time = _copy_ns(received, target)
    if op.exchange is not ops.Exchange.OWN_PART:
        is_permute = op.exchange is ops.Exchange.COLLECTIVE_PERMUTE
        ranks = len(op.groups) if is_permute else len(op.groups[0])
        time += _copy_ns(sent, target) + overheads.collective_ns(op.exchange, max(sent, received), ranks, target)
        time += 2 * barrier_ns(target) if budget.cores > 1 else 0
    return CollectivePlan(op, time)


def _copy_ns(size: int, target: Target) -> float:
    return target.dma_latency_ns + cycles.transfer_occupancy(cycles.Transfer(0, 1, size, writes_hbm=True), target).ns()
