"""Finds when each task starts and ends.

An engine that keeps source order needs no clock: its task starts when all that it waits for is done. Only what competes
goes through a queue of events: transfers, and with reordering the engines, each of which takes the first ready task.
"""

from collections import defaultdict
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from ranvier.errors import InputError
from ranvier.target import Target
from ranvier.timing.flows import Flows
from ranvier.timing.tasks import NO_ENGINE, Tasks
from ranvier.timing.throttle import Throttle

_UNKNOWN = -1.0


class Schedule(NamedTuple):
    """Times in nanoseconds, for each task."""

    start: list[float]
    end: list[float]
    cause: list[int | None]
    """The entry of `after` that came last."""


def schedule(tasks: Tasks, target: Target) -> Schedule:
    """Empties the lists in `tasks.after`."""
    return _Scheduler(tasks, target).run()


class _Scheduler:
    def __init__(self, tasks: Tasks, target: Target) -> None:
        self._tasks = tasks
        count = len(tasks)
        self._start = [0.0] * count
        self._cause: list[int | None] = [None] * count
        self._times = [_UNKNOWN] * (2 * count)
        """A task's result is ready at `_times[task]`, and it ends at `_times[~task]`."""
        self._blocked: dict[int, list[int]] = {}
        self._awake = list(reversed(range(count)))
        self._events: list[tuple[float, bool, int]] = []
        """A time; whether an engine falls free then, or else a task is ready; and the number of that engine or task."""
        self._flows = Flows(self._start)
        self._ready: dict[int, list[int]] = defaultdict(list)
        self._running: set[int] = set()
        self._throttles = {engine: Throttle(target.costs) for engine in tasks.tensor_engines}

    def run(self) -> Schedule:
        events, flows, tasks = self._events, self._flows, self._tasks
        while True:
            if self._awake:
                self._settle()
            if events and events[0][0] < flows.next_end:
                now, falls_free, number = heappop(events)
                if falls_free:
                    self._take_next(number, now)
                elif number in tasks.flows:
                    flows.arrive(now, number, tasks.flows[number], tasks.duration[number])
                else:
                    self._offer(number, now)
            elif (now := flows.next_end) < inf:
                for task in flows.finish_next():
                    self._finish(task, now)
            else:
                break
        if self._blocked:
            message = "the two cores wait for each other; give both the same order of barriers and exchanges"
            raise InputError("nki-race", message)
        return Schedule(self._start, self._times[len(tasks) :][::-1], self._cause)

    def _settle(self) -> None:
        """Times every task that waits for nothing unknown. A blocked one keeps what it has learnt so far."""
        tasks, times, start, cause = self._tasks, self._times, self._start, self._cause
        awake, blocked, engines, flows, afters = self._awake, self._blocked, tasks.engine, tasks.flows, tasks.after
        while awake:
            task = awake.pop()
            after, ready = afters[task], start[task]
            while after:
                before = after[-1]
                time = times[before]
                if time < 0:
                    start[task] = ready
                    blocked.setdefault(before if before >= 0 else ~before, []).append(task)
                    break
                if time > ready:
                    ready, cause[task] = time, before
                after.pop()
            else:
                if task in flows or (tasks.reorder and engines[task] != NO_ENGINE):
                    heappush(self._events, (ready, False, task))
                else:
                    self._begin(task, ready)

    def _begin(self, task: int, now: float) -> float:
        tasks = self._tasks
        self._start[task] = now
        engine, duration = tasks.engine[task], tasks.duration[task]
        if duration and engine in self._throttles:
            duration = self._throttles[engine].duration(now, duration)
        elif task in tasks.repetitions:
            begin, more = tasks.repetitions[task]
            duration = more * (now - self._times[begin])
        self._finish(task, now + duration)
        return now + duration

    def _finish(self, task: int, end: float) -> None:
        self._times[~task] = end
        self._times[task] = end + self._tasks.latency[task]
        if task in self._blocked:
            self._awake += self._blocked.pop(task)

    def _offer(self, task: int, now: float) -> None:
        engine = self._tasks.engine[task]
        heappush(self._ready[engine], task)
        if engine not in self._running:
            # Tasks that are ready at the same moment come before this event, so the engine chooses among them all.
            self._running.add(engine)
            heappush(self._events, (now, True, engine))

    def _take_next(self, engine: int, now: float) -> None:
        if self._ready[engine]:
            heappush(self._events, (self._begin(heappop(self._ready[engine]), now), True, engine))
        else:
            self._running.remove(engine)
