"""The figures of the HTML report, as SVG."""

from collections.abc import Iterable
from html import escape
from math import ceil, floor, log10

import numpy as np
from numpy.typing import NDArray

from ranvier.base.units import duration, share
from ranvier.target import DMA_ENGINES, PARTITIONS
from ranvier.target.cycles import FP32_MATMUL_PASSES
from ranvier.timing.launch import LaunchTime
from ranvier.timing.summary import Profile
from ranvier.timing.timeline import Repeated, Timeline, Track

_WIDTH = 960
_LEFT = 110
_RIGHT = 42
_PLOT_WIDTH = _WIDTH - _LEFT - _RIGHT
_BINS = 404
_ROW = 26


def roofline(profile: Profile) -> str:
    """Each kernel's matmul throughput against its operations per HBM byte, under the chip's two limits."""
    target, cores = profile.target, profile.lnc
    peak = cores * 2 * PARTITIONS**2 * target.tensor_ghz / 1e3
    bandwidth = min(cores * DMA_ENGINES * target.dma_engine_bytes_per_ns, target.hbm_bytes_per_ns) / 1e3
    points = []
    for kernel in profile.kernels:
        work = kernel.work
        if work.flops and work.hbm_bytes:
            # A kernel that overlaps its neighbours is charged less time than its engines work.
            time_ns = max(work.time_ns, *work.engine_busy_ns.values())
            points.append((kernel, work.flops / work.hbm_bytes, work.flops / time_ns / 1e3))
    left = floor(log10(min([1.0, *(intensity for _, intensity, _ in points)])))
    right = ceil(log10(max([5 * peak / bandwidth, *(intensity for _, intensity, _ in points)])))
    bottom = floor(log10(min([bandwidth * 10**left, *(rate for _, _, rate in points)])))
    top, height = log10(peak) + 0.4, 300

    def x(intensity: float) -> float:
        return _LEFT + _PLOT_WIDTH * (log10(intensity) - left) / (right - left)

    def y(rate: float) -> float:
        return height * (top - log10(rate)) / (top - bottom)

    parts = []
    for tick in (10.0**power for power in range(left, right + 1)):
        parts += [_line(x(tick), 0, x(tick), height), _text(x(tick), height + 16, f"{tick:g}", "middle")]
    for tick in (10.0**power for power in range(bottom, floor(top) + 1)):
        parts += [_line(_LEFT, y(tick), _WIDTH - _RIGHT, y(tick)), _text(_LEFT - 8, y(tick) + 4, f"{tick:g}", "end")]
    corners = (_LEFT, y(bandwidth * 10**left)), (x(peak / bandwidth), y(peak)), (_WIDTH - _RIGHT, y(peak))
    wide_peak = peak / FP32_MATMUL_PASSES
    wide = (x(wide_peak / bandwidth), y(wide_peak)), (_WIDTH - _RIGHT, y(wide_peak))
    parts += [
        f'<polyline class="roof" stroke-dasharray="4" points="{_points(wide)}"/>',
        _text(_WIDTH - _RIGHT - 4, y(wide_peak) + 16, f"{wide_peak:.0f} TFLOPS in float32", "end"),
        f'<polyline class="roof" points="{_points(corners)}"/>',
        _text(_WIDTH - _RIGHT - 4, y(peak) - 14, f"{peak:.0f} TFLOPS in bfloat16; {bandwidth * 1e3:.0f} GB/s", "end"),
        _text(_LEFT + _PLOT_WIDTH / 2, height + 36, "matmul operations per HBM byte", "middle"),
        _text(0, 12, "modelled TFLOPS", "start"),
    ]
    for kernel, intensity, rate in points:
        radius = 3 + 12 * (kernel.work.time_ns / profile.latency_ns) ** 0.5
        tip = escape(f"{kernel.name}: {rate:.1f} TFLOPS, {duration(kernel.work.time_ns)} (modelled)")
        place = f'cx="{x(intensity):.1f}" cy="{y(rate):.1f}" r="{radius:.1f}"'
        parts.append(f'<circle class="{kernel.work.limiting_engine}" {place}><title>{tip}</title></circle>')
    return _svg("Roofline", height + 44, parts)


def timeline(launch: LaunchTime, sbuf_bytes: int) -> str:
    """A row of kernels, a row for how busy each engine is, and the SBUF in use."""
    detail, length = launch.timeline, launch.work.time_ns
    assert detail is not None
    edges = np.linspace(0, length, _BINS + 1)
    parts = [_text(_LEFT - 8, 16, "kernels", "end"), *_kernel_row(launch)]
    top = _ROW
    for track in detail.tracks:
        core, engine = track.core, track.engine
        busy = np.diff(_busy_until(track, detail.loops[core], edges))
        name = track.name if len(detail.loops) == 1 else f"core {core} {track.name}"
        parts += [_text(_LEFT - 8, top + 16, name, "end"), _area(engine, busy / edges[1], top, _ROW - 4)]
        parts.append(_text(_WIDTH, top + 16, share(busy.sum(), length), "end"))
        top += _ROW

    used = _sbuf_peaks(detail, edges) / sbuf_bytes
    parts += [_text(_LEFT - 8, top + 30, "SBUF in use", "end"), _area("sbuf", used, top, 2 * _ROW)]
    parts.append(_text(_WIDTH, top + 30, share(used.max(), 1), "end"))
    top += 2 * _ROW
    for step in range(5):
        anchor = {0: "start", 4: "end"}.get(step, "middle")
        parts.append(_text(_LEFT + _PLOT_WIDTH * step / 4, top + 16, duration(length * step / 4), anchor))
    return _svg("Modelled timeline", top + 24, parts)


def _kernel_row(launch: LaunchTime) -> Iterable[str]:
    left = float(_LEFT)
    for call, work in launch.calls.items():
        width = _PLOT_WIDTH * work.time_ns / launch.work.time_ns
        if width >= 0.5:
            tip = escape(f"{call.function}: {duration(work.time_ns)} (modelled), bound by {work.bound}")
            place = f'x="{left:.1f}" y="0" width="{width:.1f}" height="{_ROW - 4}"'
            yield f'<rect class="call {work.limiting_engine}" {place}><title>{tip}</title></rect>'
        left += width


def _busy_until(track: Track, loops: tuple[Repeated, ...], moments: NDArray[np.float64]) -> NDArray[np.float64]:
    """The busy time before each moment. The later trips of a device loop are spread evenly."""
    corners = np.column_stack([track.start_ns, track.start_ns + track.duration_ns]).ravel()
    after = np.cumsum(track.duration_ns)
    totals = np.column_stack([after - track.duration_ns, after]).ravel()
    bounds = [moment for start, trip, _ in loops for moment in (start, start + trip)]
    queries = np.concatenate([bounds, moments])
    busy = np.interp(queries, corners, totals)
    for number, (start, trip, trips) in enumerate(loops):
        if trip:
            in_trip = busy[2 * number + 1] - busy[2 * number]
            busy += in_trip * np.clip((queries - start) / trip - 1, 0, trips - 1)
    return np.asarray(busy[len(bounds) :])


def _sbuf_peaks(detail: Timeline, edges: NDArray[np.float64]) -> NDArray[np.float64]:
    peaks = detail.sbuf_bytes[np.searchsorted(detail.sbuf_ns, edges[:-1], side="right") - 1].astype(np.float64)
    bins = np.minimum((detail.sbuf_ns / edges[1]).astype(int), _BINS - 1)
    np.maximum.at(peaks, bins, detail.sbuf_bytes)
    for start, trip, trips in detail.loops[0]:
        first, second, last = (int((start + trip * done) / edges[1]) for done in (0, 1, trips))
        peaks[second:last] = peaks[first : second + 1].max(initial=0)
    return peaks


def _area(style: str, shares: NDArray[np.float64], top: float, height: float) -> str:
    levels = (top + height * (1 - np.clip(shares, 0, 1))).round().astype(int)
    steps = "".join(f"V{level}h{_PLOT_WIDTH / _BINS:g}" for level in levels)
    frame = f'<rect class="row" x="{_LEFT}" y="{top}" width="{_PLOT_WIDTH}" height="{height}"/>'
    return f'{frame}<path class="{style}" d="M{_LEFT} {top + height}{steps}V{top + height}Z"/>'


def _points(points: Iterable[tuple[float, float]]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def _line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(label: str, height: float, parts: list[str]) -> str:
    return f'<svg role="img" aria-label="{label}" viewBox="0 0 {_WIDTH} {height}">{"".join(parts)}</svg>'
