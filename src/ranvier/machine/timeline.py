"""When a body's statements would run, given that each engine keeps their order. `order` steers by this."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from ranvier.machine import cost, ir
from ranvier.machine.footprint import Footprint
from ranvier.machine.ir import Buffer, Engine, Memory
from ranvier.target import Target, cycles

SETTLING_STEPS = 3

Unit = Engine | Memory
"""What a task may hold: an engine, or the port to a memory at which two engines take turns."""
_Write = tuple[float, Mapping[Unit, object], int]
"""When a buffer's last write is done, what made it, and in which step."""


class Task(NamedTuple):
    """A statement, as its neighbours see it. Times are from its own start."""

    statement: ir.Statement
    uses: frozenset[Buffer]
    writes: frozenset[Buffer]
    holds: dict[Unit, tuple[float, float]]
    """From the first to the last moment at which it needs each engine."""
    done_ns: float
    """When its results can be used."""
    busy_ns: dict[Unit, float]
    inner: Footprint = Footprint(0, 0, 0)

    def conflicts(self, other: "Task") -> bool:
        return not (self.writes.isdisjoint(other.uses) and other.writes.isdisjoint(self.uses))


def task_of(instruction: ir.Instruction, target: Target) -> Task:
    uses = frozenset(access.buffer for access in ir.accesses(instruction))
    writes = frozenset(access.buffer for access in ir.results(instruction))
    busy = cost.instruction_ns(instruction, target)
    if isinstance(instruction, ir.Dma | ir.Swap):
        issuer, issuing = cost.issue(instruction, target)
        return Task(
            instruction,
            uses,
            writes,
            {issuer: (0, issuing)},
            target.dma_latency_ns + busy,
            {issuer: issuing, Engine.DMA: 0 if cost.quadrants(instruction).start else busy},
        )
    done = busy + cycles.latency_ns(instruction.engine, target)
    units: list[Unit] = [instruction.engine]
    shares_port = instruction.engine is not Engine.TENSOR and not target.separate_ports
    if shares_port and any(buffer.memory is Memory.PSUM for buffer in uses):
        units.append(Memory.PSUM)
    return Task(instruction, uses, writes, dict.fromkeys(units, (0, busy)), done, dict.fromkeys(units, busy))


class Timeline(NamedTuple):
    holds: dict[Unit, tuple[float, float]]
    done_ns: float
    stalls: list[tuple[float, int]]
    """How long some engine idles before the task at each place, in the last step."""
    tight: set[int]
    """The places at which that is for a result of the same step."""


def timeline(tasks: Sequence[Task], cuts: Sequence[int], trips: int, fresh: Collection[Buffer]) -> Timeline:
    """Plays a few iterations, each task as soon as it can be, and extends that to `trips`.

    Each iteration has its own of the `fresh` tiles.
    """
    stages = list(pairwise((0, *cuts, len(tasks))))
    played = min(trips, len(stages) + SETTLING_STEPS)
    began: dict[Unit, float] = {}
    ends: dict[Unit, float] = {}
    shared: dict[Buffer, _Write] = {}
    own: list[dict[Buffer, _Write]] = [{} for _ in range(played)]
    clocks: list[dict[Unit, float]] = []
    stalls: dict[int, float] = {}
    tight: set[int] = set()
    done = 0.0
    for step in range(played + len(cuts)):
        for lag, (first, end) in enumerate(stages):
            if not 0 <= step - lag < played:
                continue
            mine = own[step - lag]
            for place in range(first, end):
                _, uses, writes, holds, done_ns, _, _ = task = tasks[place]
                start, soonest, awaited_step = -math.inf, math.inf, -1
                for engine, (begin, _) in holds.items():
                    if engine in ends:
                        free = ends[engine] - begin
                        start, soonest = free if free > start else start, free if free < soonest else soonest
                if start == -math.inf:
                    start = 0.0
                for buffer in uses:
                    last = mine.get(buffer) or shared.get(buffer)
                    if last and last[0] > start and not _follows(task, buffer, last[1]):
                        start, awaited_step = last[0], last[2]
                if step == played - 1 or place not in stalls:
                    stalls[place] = start - soonest if soonest < start else 0.0
                    (tight.add if awaited_step == step else tight.discard)(place)
                for engine, (begin, finish) in holds.items():
                    if engine not in ends:
                        began[engine] = start + begin
                    ends[engine] = start + finish
                write = start + done_ns, holds, step
                for buffer in writes:
                    (mine if buffer in fresh else shared)[buffer] = write
                if write[0] > done:
                    done = write[0]
        clocks.append(dict(ends))
    period = 0.0
    if played > len(stages) + 1:
        early, late = clocks[played - 3], clocks[played - 1]
        period = max(((late[engine] - finish) / 2 for engine, finish in early.items()), default=0)
    more = (trips - played) * period
    extended = {engine: (began[engine], finish + more) for engine, finish in ends.items()}
    return Timeline(extended, done + more, [(ns, place) for place, ns in stalls.items()], tight)


def _follows(task: Task, buffer: Buffer, writers: Mapping[Unit, object]) -> bool:
    """Whether a task need not wait for an earlier write: both store to HBM, or both write from the same engines."""
    return buffer in task.writes and (buffer.memory is Memory.HBM or task.holds.keys() == writers.keys())
