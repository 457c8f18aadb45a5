"""A profile in the Trace Event format, which Perfetto opens: a process for each core and a track for each engine.

The repeats of a launch are drawn side by side, and only the first run of each distinct launch shows its instructions.
"""

from collections.abc import Iterator
from typing import Any

from ranvier.timing.launch import LaunchTime
from ranvier.timing.summary import Profile
from ranvier.timing.timeline import Track

Event = dict[str, Any]

_OVERVIEW = ("launches", "kernels", "device loops")


def trace_events(profile: Profile) -> dict[str, Any]:
    """The profile must have been made with `timeline=True`."""
    tracks = _Tracks(profile.lnc)
    events: list[Event] = []
    drawn: set[int] = set()
    now = 0.0
    for launch, times, _ in profile.runs:
        each = launch.time_ns
        events.append(tracks.slice(0, "launches", launch.name, now, each))
        if times > 1:
            events.append(
                tracks.slice(0, "launches", f"{launch.name}, {times - 1} more", now + each, (times - 1) * each)
            )
        if id(launch) not in drawn:
            drawn.add(id(launch))
            events += _launch_events(launch, tracks, now + launch.overhead_ns)
        now += times * each
    note = f"Modelled times for {profile.target.name}. Nothing here was measured on a device."
    return {"traceEvents": tracks.metadata() + events, "displayTimeUnit": "ns", "otherData": {"note": note}}


class _Tracks:
    def __init__(self, cores: int) -> None:
        self._cores = cores
        names = [(0, name) for name in _OVERVIEW]
        self._numbers = {name: number for number, name in enumerate(names, 1)}

    def slice(self, core: int, track: str, name: str, start_ns: float, duration_ns: float) -> Event:
        number = self._numbers.setdefault((core, track), len(self._numbers) + 1)
        # Both ends are rounded to Perfetto's nanosecond, or neighbours would seem to overlap.
        start, end = round(start_ns), round(start_ns + duration_ns)
        return {"ph": "X", "pid": core + 1, "tid": number, "name": name, "ts": start / 1e3, "dur": (end - start) / 1e3}

    def metadata(self) -> list[Event]:
        events: list[Event] = [
            {"ph": "M", "name": "process_name", "pid": core + 1, "args": {"name": f"core {core} (modelled)"}}
            for core in range(self._cores)
        ]
        for (core, name), number in self._numbers.items():
            events.append({"ph": "M", "name": "thread_name", "pid": core + 1, "tid": number, "args": {"name": name}})
        return events


def _launch_events(launch: LaunchTime, tracks: _Tracks, begin: float) -> Iterator[Event]:
    now = begin
    for call, work in launch.calls.items():
        if work.time_ns:
            yield tracks.slice(0, "kernels", call.function, now, work.time_ns)
            now += work.time_ns
    timeline = launch.timeline
    assert timeline is not None
    for core, loops in enumerate(timeline.loops):
        for start, trip, trips in loops:
            yield tracks.slice(
                core, "device loops", f"{trips - 1} more trips", begin + start + trip, (trips - 1) * trip
            )
    for track in timeline.tracks:
        for label, start, end, count in _back_to_back(track):
            event = tracks.slice(track.core, track.name, label, begin + start, end - start)
            yield event | {"args": {"instructions": count}}


def _back_to_back(track: Track) -> Iterator[tuple[str, float, float, int]]:
    """Runs of one instruction without a pause, so that a large model's file stays small enough to open."""
    label, first, end, count = "", 0.0, 0.0, 0
    for this, start, length in zip(track.labels, track.start_ns.tolist(), track.duration_ns.tolist(), strict=True):
        if this != label or start > end:
            if count:
                yield label, first, end, count
            label, first, count = this, start, 0
        end, count = start + length, count + 1
    if count:
        yield label, first, end, count
