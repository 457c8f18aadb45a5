"""A graph of tasks that compete for engines, and the list scheduler that times it.

The vendor's back end reorders independent instructions. So does this: an engine that falls free takes, of the tasks
that are ready, the one that comes first in the program.
"""

from collections.abc import Hashable, Iterable
from heapq import heappop, heappush
from typing import NamedTuple

from ranvier.errors import InputError

JOIN = -1
"""The resource of a task that only waits for others."""
LONGEST_LIST = 3
"""A longer list of tasks to wait for is replaced by their join, so that edges stay linear in number."""


class Resource(NamedTuple):
    """Something that does one task at a time. An engine has several units if parts of it work independently."""

    core: int
    engine: str
    unit: int = 0


class Hold(NamedTuple):
    """Ports that a task needs besides its engine. It is finished when it lets them go, `ns` after its start."""

    ports: tuple[Hashable, ...]
    ns: float


class Repetition(NamedTuple):
    """Makes a join last as long as `more` further runs of all that happened since the join `begin`."""

    begin: int
    more: int


class Tasks:
    """Tasks are numbered in program order. Each list has one entry for each task."""

    def __init__(self) -> None:
        self.resource: list[int] = []
        self.duration: list[float] = []
        self.delay: list[float] = []
        """How long after its last dependency ends a task is ready. Its engine is free meanwhile."""
        self.label: list[str] = []
        self.dependencies: list[int] = []
        self.successors: list[list[int]] = []
        self.holds: dict[int, Hold] = {}
        self.repetitions: dict[int, Repetition] = {}
        self.resources: dict[Resource, int] = {}

    def __len__(self) -> int:
        return len(self.resource)

    def resource_number(self, resource: Resource) -> int:
        return self.resources.setdefault(resource, len(self.resources))

    def add(self, resource: int, duration: float, delay: float, label: str, after: list[int]) -> int:
        successors = self.successors
        task = len(successors)
        for before in after:
            successors[before].append(task)
        successors.append([])
        self.resource.append(resource)
        self.duration.append(duration)
        self.delay.append(delay)
        self.label.append(label)
        self.dependencies.append(len(after))
        return task

    def join(self, after: Iterable[int]) -> int:
        return self.add(JOIN, 0.0, 0.0, "", list(after))

    def shortened(self, tasks: list[int]) -> list[int]:
        return tasks if len(tasks) <= LONGEST_LIST else [self.join(tasks)]

    def order(self, before: int, after: int) -> None:
        self.successors[before].append(after)
        self.dependencies[after] += 1


def schedule(tasks: Tasks) -> tuple[list[float], list[float]]:
    """When each task starts and ends, in nanoseconds."""
    resource, duration, delay, successors = tasks.resource, tasks.duration, tasks.delay, tasks.successors
    holds, repetitions = tasks.holds, tasks.repetitions
    count = len(tasks)
    pending = list(tasks.dependencies)
    start, end = [0.0] * count, [0.0] * count
    ready: list[list[int]] = [[] for _ in tasks.resources]
    busy = [False] * len(ready)
    port_free: dict[Hashable, float] = {}

    # An event is (time, kind + task). Of simultaneous events, those that make tasks ready come before those that
    # free an engine, so that the engine chooses among them all.
    becomes_ready, ends, ends_and_frees, frees = 0, count, 2 * count, 3 * count
    events = [(0.0, task + (ends if resource[task] == JOIN else 0)) for task in range(count) if not pending[task]]
    events.sort()

    while events:
        now, event = heappop(events)
        if event < ends:
            woken = [resource[event]]
            heappush(ready[woken[0]], event)
        else:
            task = event % count
            woken = []
            if event >= ends_and_frees:
                busy[resource[task]] = False
                woken.append(resource[task])
            finished = [task] if event < frees else []
            for task in finished:
                end[task] = now
                for successor in successors[task]:
                    pending[successor] -= 1
                    if pending[successor]:
                        continue
                    unit = resource[successor]
                    if unit == JOIN:
                        start[successor] = now
                        if successor in repetitions:
                            begin, more = repetitions[successor]
                            heappush(events, (now + more * (now - end[begin]), ends + successor))
                        else:
                            finished.append(successor)
                    elif delay[successor]:
                        heappush(events, (now + delay[successor], becomes_ready + successor))
                    else:
                        heappush(ready[unit], successor)
                        woken.append(unit)

        for unit in woken:
            if busy[unit] or not ready[unit]:
                continue
            task = heappop(ready[unit])
            busy[unit] = True
            if task not in holds:
                start[task] = now
                heappush(events, (now + duration[task], ends_and_frees + task))
                continue
            ports, held = holds[task]
            start[task] = begun = max(now, *[port_free.get(port, 0.0) for port in ports])
            for port in ports:
                port_free[port] = begun + held
            if held == duration[task]:
                heappush(events, (begun + held, ends_and_frees + task))
            else:
                heappush(events, (begun + duration[task], frees + task))
                heappush(events, (begun + held, ends + task))
    if any(pending):
        message = "the two cores wait for each other; give both the same order of barriers and exchanges"
        raise InputError("nki-race", message)
    return start, end
