"""The modelled time of one launch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from ranvier.base.gc import collector_paused
from ranvier.sim.trace import Call, Trace
from ranvier.timing.dependencies import CoreGraph
from ranvier.timing.engines import ENGINES, Span
from ranvier.timing.tasks import JOIN, Tasks, schedule
from ranvier.timing.timeline import Timeline, timeline_of


@dataclass(frozen=True, slots=True)
class Work:
    """What a kernel, a launch or a whole run costs. Counts are totals over the cores; busy times, the busier's."""

    time_ns: float
    engine_busy_ns: Mapping[str, float]
    instructions: int
    flops: int
    """Of the matmuls as issued, padding included."""
    hbm_bytes: int
    spilled_bytes: int

    @property
    def limiting_engine(self) -> str:
        """The busiest engine. `sync` is the issuing of transfers, so it limits when they are many and small."""
        return max(ENGINES, key=self.engine_busy_ns.__getitem__)

    def plus(self, other: Work, times: int = 1) -> Work:
        return Work(
            self.time_ns + times * other.time_ns,
            {engine: self.engine_busy_ns[engine] + times * other.engine_busy_ns[engine] for engine in ENGINES},
            self.instructions + times * other.instructions,
            self.flops + times * other.flops,
            self.hbm_bytes + times * other.hbm_bytes,
            self.spilled_bytes + times * other.spilled_bytes,
        )


NO_WORK = Work(0.0, dict.fromkeys(ENGINES, 0.0), 0, 0, 0, 0)


@dataclass(frozen=True, slots=True)
class LaunchTime:
    """A launch from its first instruction to its last, without the constant that starting it costs."""

    name: str
    work: Work
    calls: Mapping[Call, Work]
    """Calls overlap. Each is charged the time by which it moves the end of the launch, so they add up to it."""
    notes: tuple[str, ...]
    timeline: Timeline | None


@collector_paused()
def time_launch(trace: Trace, *, timeline: bool = False) -> LaunchTime:
    tasks = Tasks()
    sharers = len(trace.cores)
    cores = [CoreGraph(tasks, core, trace.target, number, sharers) for number, core in enumerate(trace.cores)]
    for one, other in permutations(cores, 2):
        for op, meetings in one.meetings.items():
            for (arrival, _), (_, departure) in zip(meetings, other.meetings[op], strict=False):
                tasks.order(arrival, departure)
    start, end = schedule(tasks)

    spans = [span for core in cores for span in core.spans]
    work, calls = _account(tasks, spans, end) if spans else (NO_WORK, {})
    notes = tuple({note: None for core in cores for note in core.notes})
    if work.spilled_bytes:
        notes += (f"The live tiles of {trace.name} do not fit on chip; the cost of spilling them is an estimate.",)
    detail = timeline_of(trace, tasks, cores, start, end) if timeline else None
    return LaunchTime(trace.name, work, calls, notes, detail)


def _account(tasks: Tasks, spans: list[Span], end: list[float]) -> tuple[Work, dict[Call, Work]]:
    calls = {call: number for number, call in enumerate(dict.fromkeys(span.call for span in spans))}
    firsts = [span.first_task for span in spans]
    span_of = np.maximum(np.searchsorted(firsts, np.arange(len(tasks)), side="right") - 1, 0)
    resource = np.array(tasks.resource)
    real = resource != JOIN
    times = np.array([span.times for span in spans])[span_of]
    call_of = np.array([calls[span.call] for span in spans])[span_of]
    busy = np.zeros((len(calls), len(tasks.resources)))
    np.add.at(busy, (call_of[real], resource[real]), (np.array(tasks.duration) * times)[real])

    # The core that finishes last sets the launch's time, so its progress is what is shared out.
    span_end = np.maximum.reduceat(end, firsts).tolist()
    last_core = spans[int(np.argmax(span_end))].core
    time, reached = [0.0] * len(calls), 0.0
    members: list[list[Span]] = [[] for _ in calls]
    for span, finish in zip(spans, span_end, strict=True):
        members[calls[span.call]].append(span)
        if span.core == last_core and finish > reached:
            time[calls[span.call]] += finish - reached
            reached = finish

    def total(time_ns: float, busy_ns: list[float], spans: list[Span]) -> Work:
        by_engine = dict.fromkeys(ENGINES, 0.0)
        for unit, number in tasks.resources.items():
            by_engine[unit.engine] = max(by_engine[unit.engine], busy_ns[number])
        return Work(
            time_ns,
            by_engine,
            sum(span.times * span.instructions for span in spans),
            sum(span.times * span.flops for span in spans),
            sum(span.times * span.hbm_bytes for span in spans),
            sum(span.times * span.spilled_bytes for span in spans),
        )

    by_call = {call: total(time[number], busy[number].tolist(), members[number]) for call, number in calls.items()}
    return total(reached, busy.sum(axis=0).tolist(), spans), by_call
