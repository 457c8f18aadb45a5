"""Picks a plan for a kernel by cost, and builds it."""

from collections.abc import Iterator
from dataclasses import replace

from ranvier.errors import InputError
from ranvier.graph.ops import Collective
from ranvier.kernel.ir import Attend, Contract, Kernel
from ranvier.machine.balance import balance
from ranvier.machine.code import KernelCode
from ranvier.machine.cost import busiest_ns
from ranvier.machine.footprint import fits_on_chip
from ranvier.machine.ir import Buffer, Memory, Piece
from ranvier.machine.packing import pack_weights
from ranvier.machine.roll import fits_a_launch
from ranvier.machine.shard import shard
from ranvier.schedule import attention_plans, contraction_plans, general_plans, indirect
from ranvier.schedule.collective import CollectivePlan
from ranvier.schedule.plan import Machine, Plan
from ranvier.schedule.tiles import volume

THIN_PRODUCT = 2048
"""A contraction that fills less of the array than this may be quicker on the Vector engine."""
RETREATS = (1, 0.8, 0.6, 0.4, 0.2, 0.1, 0.03, 0.01)
TOLERATED = 1.2
"""Rather than a plan that is slower than the best by more than this, a smaller version of the best is tried."""


def _proposals(kernel: Kernel, machine: Machine) -> Iterator[Plan]:
    centre = kernel.values[kernel.reductions[-1]].op if kernel.reductions else None
    if isinstance(last := kernel.values[-1].op, Collective):
        yield CollectivePlan(last)
    elif indirect.addressing(kernel):
        yield from indirect.propose(kernel, machine)
    elif isinstance(centre, Attend):
        yield from attention_plans.propose(kernel, machine)
    else:
        tuned = list(contraction_plans.propose(kernel, machine)) if isinstance(centre, Contract) else []
        yield from tuned
        if not any(volume(plan.depth) * max(volume(plan.lanes), volume(plan.free)) >= THIN_PRODUCT for plan in tuned):
            yield from general_plans.propose(kernel, machine)


def schedule(kernel: Kernel, machine: Machine) -> KernelCode:
    """Estimates rank the plans. What a plan really takes of the chip is measured once it is built.

    If none fits, the estimates were low, and the search is repeated as if the chip were smaller.
    """
    written = {store.operand for store in kernel.stores}
    operands = [
        Buffer(f"{'out' if number in written else 'in'}{number}", Memory.HBM, operand.dtype, 0, operand.size)
        for number, operand in enumerate(kernel.operands)
    ]
    for retreat in RETREATS:
        allowed = replace(
            machine,
            sbuf_bytes=int(machine.sbuf_bytes * retreat),
            max_instructions=int(machine.max_instructions * max(retreat, 0.25)),
        )
        plans = sorted(_proposals(kernel, allowed), key=lambda plan: plan.estimated_ns)
        built: list[tuple[Plan, list[Piece]]] = []
        for plan in [plan for plan in plans[:4] if plan.estimated_ns <= TOLERATED * plans[0].estimated_ns]:
            pieces = [balance(piece, machine.target) for piece in plan.build(operands, machine)]
            if all(
                fits_on_chip(piece, machine.target) and fits_a_launch(piece, machine.max_instructions)
                for piece in pieces
            ):
                built.append((plan, shard(pieces, machine.cores)))
                if machine.optlevel < 3:
                    break
        if built:
            if len(built) > 1:
                built.sort(key=lambda pair: pair[0].estimated_ns + busiest_ns(pair[1], machine.target))
            plan, pieces = built[0]
            packable = [buffer for buffer, operand in zip(operands, kernel.operands, strict=True) if operand.packable]
            return pack_weights(KernelCode(plan.family, tuple(operands), frozenset(written), tuple(pieces)), packable)
    raise InputError(
        "instruction-limit", f"no plan for this kernel fits {machine.max_instructions} instructions:\n{kernel}"
    )
