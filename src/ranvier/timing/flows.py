"""Transfers in flight, which share the DMA engines of their core and the HBM of both cores.

A queue is served in order on each engine, and queues take turns. Turns are short, so each queue gets an equal share.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from math import inf

from ranvier.timing.tasks import Flow


@dataclass(slots=True)
class _Moving:
    task: int
    flow: Flow
    alone_ns: float
    left_ns: float
    """At the speed that it has alone."""
    speed: float = 0.0


class Flows:
    def __init__(self, start: list[float]) -> None:
        self.next_end = inf
        self._start = start
        self._now = 0.0
        self._waiting: dict[int, deque[_Moving]] = defaultdict(deque)
        self._begun: dict[int, deque[_Moving]] = defaultdict(deque)
        self._active: list[_Moving] = []

    def arrive(self, now: float, task: int, flow: Flow, alone_ns: float) -> None:
        waiting = self._waiting[flow.queue]
        waiting.append(_Moving(task, flow, alone_ns, alone_ns))
        if len(waiting) == 1:
            self._advance(now)
            self._begin(flow.queue)
            self._share()

    def finish_next(self) -> list[int]:
        """Goes on to `next_end`, and returns the tasks that end then. Those of one queue end in order."""
        first = min(self._active, key=lambda moving: moving.left_ns / moving.speed)
        self._advance(self.next_end)
        self._active.remove(first)
        first.speed = 0.0
        begun, ended = self._begun[first.flow.queue], []
        while begun and not begun[0].speed:
            ended.append(begun.popleft().task)
        self._begin(first.flow.queue)
        self._share()
        return ended

    def _advance(self, now: float) -> None:
        for moving in self._active:
            moving.left_ns = max(0.0, moving.left_ns - (now - self._now) * moving.speed)
        self._now = now

    def _begin(self, queue: int) -> None:
        waiting, taken = self._waiting[queue], 0
        for moving in self._active:
            if moving.flow.queue == queue:
                taken |= moving.flow.engines
        while waiting and not waiting[0].flow.engines & taken:
            moving = waiting.popleft()
            taken |= moving.flow.engines
            self._start[moving.task] = self._now
            self._begun[queue].append(moving)
            self._active.append(moving)

    def _share(self) -> None:
        active, demand = self._active, 0.0
        for moving in active:
            engines = moving.flow.engines
            queues = len({other.flow.queue for other in active if other.flow.engines & engines})
            moving.speed = moving.alone_ns / max(moving.alone_ns, queues * moving.flow.engine_ns)
            demand += moving.speed * moving.flow.hbm_ns / moving.alone_ns
        self.next_end = inf
        for moving in active:
            if demand > 1 and moving.flow.hbm_ns:
                moving.speed /= demand
            self.next_end = min(self.next_end, self._now + moving.left_ns / moving.speed)
