"""When each instruction of a launch runs, and how full SBUF is, kept for the reports."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranvier.sim.trace import Trace
from ranvier.timing.dependencies import CoreGraph
from ranvier.timing.tasks import JOIN, Resource, Tasks


class Track(NamedTuple):
    """The tasks of one engine, in the order of their starts."""

    resource: Resource
    start_ns: NDArray[np.float64]
    duration_ns: NDArray[np.float64]
    labels: list[str]

    @property
    def name(self) -> str:
        _, engine, unit = self.resource
        return f"{engine} {unit}" if unit else engine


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


def timeline_of(trace: Trace, tasks: Tasks, cores: list[CoreGraph], start: list[float], end: list[float]) -> Timeline:
    resource, starts, durations = np.array(tasks.resource), np.array(start), np.array(tasks.duration)
    tracks = []
    for unit, number in tasks.resources.items():
        members = np.flatnonzero(resource == number)
        members = members[np.argsort(starts[members], kind="stable")]
        tracks.append(Track(unit, starts[members], durations[members], [tasks.label[task] for task in members]))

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
        freed = max(end[task] for task in last_users)
        used = next((start[task] for task in range(first, len(tasks)) if tasks.resource[task] != JOIN), freed)
        changes += [(min(used, freed), size), (freed, -size)]
    changes.sort()
    moments, steps = zip(*changes, strict=True)
    return Timeline(tuple(tracks), loops, np.array(moments), np.cumsum(steps))
