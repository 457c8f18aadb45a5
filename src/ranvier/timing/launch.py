"""The modelled time of one launch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations

from ranvier.base.gc import collector_paused
from ranvier.sim.trace import Call, Trace
from ranvier.target import overheads
from ranvier.timing.accounts import account
from ranvier.timing.dependencies import CoreGraph
from ranvier.timing.scheduler import schedule
from ranvier.timing.tasks import Tasks
from ranvier.timing.timeline import Timeline, timeline_of
from ranvier.timing.work import Work

_REORDERED = (
    "{} places its own tiles, so its instructions are taken to be reordered: "
    "such kernels were measured running faster than source order allows."
)


@dataclass(frozen=True, slots=True)
class LaunchTime:
    name: str
    overhead_ns: float
    """What starting it costs, with the runtime's barrier between ranks if it holds a collective."""
    work: Work
    """From its first instruction to its last."""
    calls: Mapping[Call, Work]
    """Each is numbered among the calls of its own function. Their times add up to the launch's."""
    notes: tuple[str, ...]
    timeline: Timeline | None

    @property
    def time_ns(self) -> float:
        return self.overhead_ns + self.work.time_ns


@collector_paused()
def time_launch(trace: Trace, *, timeline: bool = False, reorder: bool | None = None) -> LaunchTime:
    """By default engines keep source order, unless the kernel places tiles itself: see `_REORDERED`."""
    notes: tuple[str, ...] = ()
    if reorder is None:
        reorder = any(tile.address for core in trace.cores for tile in core.tiles)
        notes = (_REORDERED.format(trace.name),) if reorder else ()
    target, tasks = trace.target, Tasks(reorder=reorder)
    cores = [CoreGraph(tasks, core, target, number) for number, core in enumerate(trace.cores)]
    for one, other in permutations(cores, 2):
        for op, meetings in one.meetings.items():
            for (arrival, _), (_, met) in zip(meetings, other.meetings[op], strict=False):
                tasks.after[met].append(arrival)
    times = schedule(tasks, target)

    spans = [span for core in cores for span in core.spans]
    work, calls = account(tasks, spans, times, len(cores)) if spans else (Work(), {})
    notes += tuple({note: None for core in cores for note in core.notes})
    if work.spilled_bytes:
        notes += (f"The live tiles of {trace.name} do not fit on chip; the cost of spilling them is an estimate.",)
    ranks = max(core.ranks for core in cores)
    overhead_ns = overheads.launch_ns(len(cores), target) + overheads.ranks_barrier_ns(ranks, target)
    detail = timeline_of(trace, tasks, cores, times) if timeline else None
    return LaunchTime(trace.name, overhead_ns, work, calls, notes, detail)
