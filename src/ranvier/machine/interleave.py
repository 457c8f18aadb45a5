"""Moves statements up into the time for which their engines would otherwise wait."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from ranvier.machine.ir import Buffer
from ranvier.machine.timeline import Task, Unit

PATIENCE_NS = 200
"""A later statement goes first only if it can start this much sooner."""


def interleave(tasks: Sequence[Task], window: int, keeps_place: Callable[[Task], bool]) -> list[Task]:
    """A list scheduler. No task passes more than `window` others, and those that `keeps_place` pass none such."""
    needs = _predecessors(tasks, keeps_place)
    free_at: dict[Unit, float] = defaultdict(float)
    done_at: dict[int, float] = {}
    waiting, order = list(range(len(tasks))), []

    def start(place: int) -> float:
        held = [free_at[unit] - begin for unit, (begin, _) in tasks[place].holds.items()]
        return max((0.0, *held, *(done_at[other] for other in needs[place])))

    while waiting:
        chosen, soonest = waiting[0], start(waiting[0])
        for place in waiting[1:window]:
            if place < waiting[0] + window and needs[place] <= done_at.keys() and start(place) < soonest - PATIENCE_NS:
                chosen, soonest = place, start(place)
        waiting.remove(chosen)
        order.append(tasks[chosen])
        free_at |= {unit: soonest + end for unit, (_, end) in tasks[chosen].holds.items()}
        done_at[chosen] = soonest + tasks[chosen].done_ns
    return order


def _predecessors(tasks: Sequence[Task], keeps_place: Callable[[Task], bool]) -> list[set[int]]:
    writer: dict[Buffer | None, int] = {}
    readers: dict[Buffer | None, list[int]] = defaultdict(list)
    needs = []
    for place, task in enumerate(tasks):
        writes: set[Buffer | None] = {*task.writes, None} if keeps_place(task) else {*task.writes}
        earlier = {writer[buffer] for buffer in (*task.uses, *writes) if buffer in writer}
        for buffer in task.uses - task.writes:
            readers[buffer].append(place)
        for written in writes:
            earlier.update(readers.pop(written, ()))
            writer[written] = place
        needs.append(earlier)
    return needs
