"""Runs two independent functions as one, so that the products of the guest fill the time for which the host waits.

Engines keep the order of the source, so only instructions that alternate there can overlap. The guest is cut into
turns, one for each trip of its innermost loops of matmuls. The host gives it some after each stretch of its own work.
Both stay rolled, so this costs the same at any size.
"""

from collections.abc import Sequence
from dataclasses import replace

from ranvier.machine import ir
from ranvier.machine.code import Function, Pair
from ranvier.machine.cost import busy_ns, instruction_ns
from ranvier.machine.ir import Body, Engine, Memory, Piece
from ranvier.target import Target

TICKS = 256
"""In one turn. A host may give less than a turn at a time."""
TURNS_MIN = 4
STRETCH_NS = 300
"""The host works for at least this long between the guest's turns."""
SHORT_LOOP_NS = 900
"""What a loop leaves unmatched in all its trips is made up after it, if it is less than this."""
SPARE_LAST = 0.45
"""Of the guests' time that the hosts do not need, the share that comes last. The hosts' results may be wanted next."""
LEAD_MAX = 0.25
LEAD_NS = 1000
"""The guest starts this much before the host, and ends this much after it, while the kernels around them do too."""


def turns(body: Body) -> int:
    """What is not in a loop of matmuls goes with the turn next to it."""
    in_loops = sum(loop_turns(statement) for statement in body if isinstance(statement, ir.Loop))
    return in_loops or int(any(isinstance(statement, ir.Matmul) for statement in body))


def loop_turns(loop: ir.Loop) -> int:
    return loop.var.extent * max(map(turns, loop.stages))


def given_ticks(host: Body) -> int:
    own = sum(statement.ticks for statement in host if isinstance(statement, ir.GuestTurns))
    return own + sum(loop.var.extent * given_ticks(loop.body) for loop in host if isinstance(loop, ir.Loop))


def is_weavable(body: Body) -> bool:
    """A device loop, a barrier or a collective would stop the other function too."""
    for statement in body:
        if isinstance(statement, ir.Exchange | ir.Barrier):
            return False
        if isinstance(statement, ir.Allocate) and statement.buffer.memory is Memory.HBM:
            return False
        if isinstance(statement, ir.Loop) and (statement.on_device or not is_weavable(statement.body)):
            return False
    return True


def ticks_of(guests: Sequence[Function]) -> int:
    return TICKS * sum(turns(guest.body) for guest in guests)


def name_of(side: Sequence[Function]) -> str:
    return "_and_".join(function.name for function in side)


def weave(hosts: Sequence[Function], guests: Sequence[Function], target: Target) -> Pair:
    members = *hosts, *guests
    summaries = (line for host in hosts for line in (*host.summary, ""))
    return Pair(
        name=f"{name_of(hosts)}_with_{name_of(guests)}",
        operands=tuple(operand for member in members for operand in member.operands),
        body=tuple(statement for member in members for statement in member.body),
        sources=tuple(dict.fromkeys(source for member in members for source in member.sources)),
        summary=(*summaries, f"Meanwhile {', then '.join(guest.name for guest in guests)} takes its turns."),
        hosts=tuple(hosts),
        guests=tuple(guests),
        paced=_paced(hosts, guests, target),
    )


def _paced(hosts: Sequence[Function], guests: Sequence[Function], target: Target) -> tuple[Body, ...]:
    """The hosts, with the guests' turns spread evenly over all of their work but Tensor's.

    Engines that work side by side each count, since Tensor may be waiting for any of them.
    """
    name, total = name_of(guests), ticks_of(guests)
    guests_ns = busy_ns([Piece((), (), guest.body) for guest in guests], target)[Engine.TENSOR]
    hosts_ns = sum(times * _waited_ns(step, target) for host in hosts for step, times in ir.instructions(host.body))
    own_ns = busy_ns([Piece((), (), host.body) for host in hosts], target)[Engine.TENSOR]
    spare_ns = guests_ns + own_ns - sum(host.time_ns for host in hosts)
    lead = int(total * min(LEAD_NS / guests_ns, LEAD_MAX))
    tail = max(lead, int(total * SPARE_LAST * spare_ns / guests_ns))
    pacer = _Pacer(name, (total - lead - tail) / max(1, hosts_ns), target)
    bodies = [pacer.body(host.body)[0] for host in hosts]
    bodies[0] = ir.GuestTurns(name, lead), *bodies[0]
    bodies[-1] += (ir.GuestTurns(name, total - sum(map(given_ticks, bodies))),)
    return tuple(bodies)


def _waited_ns(instruction: ir.Instruction, target: Target) -> float:
    return 0 if instruction.engine is Engine.TENSOR else instruction_ns(instruction, target)


class _Pacer:
    def __init__(self, guest: str, ticks_per_ns: float, target: Target) -> None:
        self._guest, self._ticks_per_ns, self._target = guest, ticks_per_ns, target

    def body(self, body: Body) -> tuple[Body, float]:
        """Also gives the time at its end that no turns have matched."""
        statements: list[ir.Statement] = []
        owed_ns = 0.0
        for statement in body:
            if isinstance(statement, ir.Loop):
                statement, left_ns = self._loop(statement)
                owed_ns += left_ns
            elif isinstance(statement, ir.Instruction):
                owed_ns += _waited_ns(statement, self._target)
            statements.append(statement)
            if owed_ns >= STRETCH_NS:
                statements.append(self._turns(owed_ns))
                owed_ns = 0
        return tuple(statements), owed_ns

    def _loop(self, loop: ir.Loop) -> tuple[ir.Loop, float]:
        body: list[ir.Statement] = []
        starts, left_ns = [], 0.0
        for stage in loop.stages:
            starts.append(len(body))
            statements, owed_ns = self.body(stage)
            body += statements
            if owed_ns * loop.var.extent >= SHORT_LOOP_NS:
                body.append(self._turns(owed_ns))
            else:
                left_ns += owed_ns * loop.var.extent
        return replace(loop, body=tuple(body), cuts=tuple(starts[1:])), left_ns

    def _turns(self, ns: float) -> ir.GuestTurns:
        return ir.GuestTurns(self._guest, int(ns * self._ticks_per_ns))
