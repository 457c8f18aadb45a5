"""When each instruction of a launch runs, and how full SBUF is, kept for the reports."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranvier.sim.trace import Trace
from ranvier.timing.dependencies import CoreGraph
from ranvier.timing.engines import COLLECTIVE
from ranvier.timing.scheduler import Schedule
from ranvier.timing.tasks import NO_ACCOUNT, Tasks


class Track(NamedTuple):
    """The tasks of one engine or one queue of transfers, in the order of their starts."""

    core: int
    engine: str
    name: str
    start_ns: NDArray[np.float64]
    duration_ns: NDArray[np.float64]
    labels: list[str]


class Repeated(NamedTuple):
    """A device loop. Tracks hold its first trip only."""

    start_ns: float
    trip_ns: float
    trips: int


@dataclass(frozen=True, slots=True)
class Timeline:
    tracks: tuple[Track, ...]
    loops: tuple[tuple[Repeated, ...], ...]
    """For each core, inner loops first."""
    sbuf_ns: NDArray[np.float64]
    sbuf_bytes: NDArray[np.int64]
    """The bytes in use in each partition of the first core, from each of `sbuf_ns` on."""


def timeline_of(trace: Trace, tasks: Tasks, cores: list[CoreGraph], schedule: Schedule) -> Timeline:
    start, end, _ = schedule
    booked, starts, ends = np.array(tasks.account), np.array(start), np.array(end)
    rows: dict[tuple[int, str, str], list[int]] = defaultdict(list)
    for (core, engine, activity), number in tasks.accounts.items():
        if engine:
            rows[core, engine, f"dma {activity}" if engine == "dma" else engine].append(number)
        elif activity == COLLECTIVE:
            rows[core, "dma", "collectives"].append(number)
    tracks = []
    for row, numbers in rows.items():
        members = np.flatnonzero(np.isin(booked, numbers) & (ends > starts))
        members = members[np.argsort(starts[members], kind="stable")]
        # Transfers of one queue overlap if they use different DMA engines. Each is drawn from where the last ends.
        begins = np.maximum(starts[members], np.concatenate([[0.0], ends[members]])[:-1])
        if len(members):
            tracks.append(Track(*row, begins, ends[members] - begins, [tasks.label[task] for task in members]))

    loops = tuple(
        tuple(
            Repeated(end[begin], start[task] - end[begin], more + 1)
            for task, (begin, more) in tasks.repetitions.items()
            if more and task in core.task_numbers
        )
        for core in cores
    )

    placed = [tile for tile in trace.cores[0].tiles if tile.memory == "sbuf"]
    changes = [(0.0, max((tile.address[1] + tile.row_bytes for tile in placed if tile.address), default=0))]
    for size, first, last_users in cores[0].pools["sbuf"].stays:
        freed = max((end[task] for task in last_users), default=0.0)
        used = next((start[task] for task in range(first, len(tasks)) if tasks.account[task] != NO_ACCOUNT), freed)
        changes += [(min(used, freed), size), (freed, -size)]
    changes.sort()
    moments, steps = zip(*changes, strict=True)
    return Timeline(tuple(tracks), loops, np.array(moments), np.cumsum(steps))
