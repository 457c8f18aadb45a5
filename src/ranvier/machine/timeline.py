"""When a body's statements would run, given that each engine keeps their order. `order` steers by this."""

import math
from collections.abc import Sequence, Set
from itertools import chain, pairwise
from operator import attrgetter
from typing import NamedTuple

from ranvier.machine import cost, ir
from ranvier.machine.footprint import Footprint
from ranvier.machine.ir import Buffer, Engine, Memory
from ranvier.target import Target, cycles

SETTLING_STEPS = 3

Unit = Engine | Memory
"""What a task may hold: an engine, or the port to a memory at which two engines take turns."""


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
    uses = ir.buffers(instruction)
    writes = frozenset(access.buffer for access in ir.results(instruction))
    busy = cost.instruction_ns(instruction, target)
    if isinstance(instruction, (ir.Dma, ir.Swap)):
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


class _Cue(NamedTuple):
    """What a task needs in order to start, and what it leaves."""

    holds: list[tuple[Unit, float, float]]
    done_ns: float
    awaited: list[int]
    """The places of the tasks of its own iteration whose results it waits for."""
    watched: list[Buffer]
    """Those of its buffers that outlive an iteration, and that some task writes."""
    lasting: list[Buffer]
    """Those of them that it writes itself."""


class Script:
    """Tasks in one order, to be played with various cuts. Each iteration has its own of the `fresh` tiles."""

    def __init__(self, tasks: Sequence[Task], fresh: Set[Buffer]) -> None:
        self._tasks = tasks
        self._cues: list[_Cue] = []
        self._played: dict[tuple[int, ...], Timeline] = {}
        lasting = frozenset().union(*[task.writes for task in tasks]) - fresh
        writers: dict[Buffer, int] = {}
        for place, task in enumerate(tasks):
            awaited = [
                writers[buffer]
                for buffer in task.uses
                if buffer in writers and not _follows(task, buffer, tasks[writers[buffer]])
            ]
            # Of two results that are done at once the first one counts, so their order must not be that of a set.
            awaited.sort(reverse=True)
            watched = sorted(task.uses & lasting, key=attrgetter("name"))
            holds = [(unit, *span) for unit, span in task.holds.items()]
            self._cues.append(_Cue(holds, task.done_ns, awaited, watched, [*task.writes & lasting]))
            for buffer in task.writes - lasting:
                writers[buffer] = place

    def play(self, cuts: Sequence[int], trips: int) -> Timeline:
        """Plays a few iterations, each task as soon as it can be, and extends that to `trips`."""
        key = trips, *cuts
        if key not in self._played:
            self._played[key] = self._play(cuts, trips)
        return self._played[key]

    def _play(self, cuts: Sequence[int], trips: int) -> Timeline:
        tasks, cues, inf = self._tasks, self._cues, math.inf
        stages = list(pairwise((0, *cuts, len(tasks))))
        played = min(trips, len(stages) + SETTLING_STEPS)
        began: dict[Unit, float] = {}
        ends: dict[Unit, float] = {}
        # For a lasting buffer: when its last write is done, the place of the task that made it, and in which step.
        writes: dict[Buffer, tuple[float, int, int]] = {}
        finishes = [[0.0] * len(tasks) for _ in range(played)]
        clocks: list[dict[Unit, float]] = []
        stalls: list[tuple[float, int]] = []
        tight: set[int] = set()
        for step in range(played + len(cuts)):
            for lag, (first, end) in enumerate(stages):
                if not 0 <= step - lag < played:
                    continue
                finished, is_watched = finishes[step - lag], step == max(lag, played - 1)
                for place in range(first, end):
                    holds, done_ns, awaited, watched, lasting = cues[place]
                    start, soonest, is_tight = -inf, inf, False
                    for engine, begin, _ in holds:
                        if engine in ends:
                            free = ends[engine] - begin
                            start, soonest = free if free > start else start, free if free < soonest else soonest
                    if start == -inf:
                        start = 0.0
                    for earlier in awaited:
                        if finished[earlier] > start:
                            start, is_tight = finished[earlier], earlier >= first
                    for buffer in watched:
                        last = writes.get(buffer)
                        if last and last[0] > start and not _follows(tasks[place], buffer, tasks[last[1]]):
                            start, is_tight = last[0], last[2] == step
                    if is_watched:
                        stalls.append((start - soonest if soonest < start else 0.0, place))
                        if is_tight:
                            tight.add(place)
                    for engine, begin, finish in holds:
                        if engine not in ends:
                            began[engine] = start + begin
                        ends[engine] = start + finish
                    finished[place] = start + done_ns
                    for buffer in lasting:
                        writes[buffer] = finished[place], place, step
            clocks.append(dict(ends))
        period = 0.0
        if played > len(stages) + 1:
            early, late = clocks[played - 3], clocks[played - 1]
            period = max(((late[engine] - finish) / 2 for engine, finish in early.items()), default=0)
        more = (trips - played) * period
        extended = {engine: (began[engine], finish + more) for engine, finish in ends.items()}
        return Timeline(extended, max(chain([0.0], *finishes)) + more, stalls, tight)


def _follows(task: Task, buffer: Buffer, writer: Task) -> bool:
    """Whether a task need not wait for an earlier write: both store to HBM, or both write from the same engines."""
    return buffer in task.writes and (buffer.memory is Memory.HBM or task.holds.keys() == writer.holds.keys())
