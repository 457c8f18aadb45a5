"""Builds on chip the padded block that a window slides over."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ranvier.base.affine import Affine
from ranvier.kernel.ir import Axis, Halo, Load
from ranvier.machine.ir import CORE
from ranvier.schedule.builder.transfer import load
from ranvier.schedule.tiles import Frame, Panel, Sizes, Span, narrow, sizes_of, start_of

if TYPE_CHECKING:
    from ranvier.schedule.builder.evaluate import Evaluator


def halo_sizes(halo: Halo, sizes: Sizes) -> Sizes:
    """How far a block's windows reach along each inner axis, padding included."""
    return {
        inner: 1 + sum(step * (sizes[axis] - 1) for axis, step in position.terms.items())
        for inner, position in halo.positions
    }


class _Reach(NamedTuple):
    """What a block's windows cover of one inner axis."""

    room: Span
    inside: Span
    """What is loaded. Both cores load as much, so one may take a little that it does not need."""
    borders: list[Span]
    lead: int
    """How far `room` starts before the first window."""


def _reach(inner: Axis, start: Affine, core_step: int, size: int) -> _Reach:
    mine = start + Affine.of(CORE, core_step)
    if start.terms:
        least, greatest = mine.bounds()
        assert least >= 0 and greatest + size <= inner.extent, "a block at the edge of a halo is a run by itself"
        return _Reach(Span(mine, size), Span(mine, size), [], 0)
    starts = start.constant, start.constant + core_step
    length = max(min(inner.extent, each + size) - max(0, each) for each in starts)
    first, second = (min(max(0, each), inner.extent - length) for each in starts)
    shifts = first - starts[0], second - starts[1]
    lead, end = max(0, -min(shifts)), max(size, max(shifts) + length)
    before, after = max(0, -starts[0]), max(0, starts[1] + size - inner.extent)
    borders = [span for span in (Span(mine, before), Span(mine + (size - after), after)) if span.size]
    inside = Span(Affine.of(CORE, second - first) + first, length)
    return _Reach(Span(mine + -lead, lead + end), inside, borders, lead)


def stage_halo(evaluator: Evaluator, halo: Halo, source: int, frame: Frame, first_partition: int = 0) -> Panel:
    builder, kernel = evaluator.builder, evaluator.kernel
    op, _, dtype = kernel.values[source]
    sizes = halo_sizes(halo, sizes_of(frame.box))
    reaches = {
        inner: _reach(inner, start_of(position, frame.box), core_step, sizes[inner])
        for (inner, position), core_step in zip(halo.positions, halo.core_steps, strict=True)
    }
    others = narrow(frame.box, [axis for axis in kernel.axes_of[source] if axis not in reaches], frame.lanes)
    padded = others | {inner: reach.room for inner, reach in reaches.items()}
    inside = Frame(others | {inner: reach.inside for inner, reach in reaches.items()}, frame.lanes, tuple(reaches))

    if isinstance(op, Load) and inside.box == padded and not first_partition:
        panel = load(builder, op, dtype, inside)
    else:
        panel = builder.panel("halo", dtype, inside._replace(box=padded))._replace(first_partition=first_partition)
        for inner, reach in reaches.items():
            for border in reach.borders:
                builder.copy(panel, halo.fill, padded | {inner: border})
        if first_partition and not isinstance(op, Load):  # Only a copy can move from one partition to another.
            computed = builder.panel("computed", dtype, inside)
            evaluator.stage(source, inside, computed)
            builder.copy(panel, computed, inside.box)
        else:
            evaluator.stage(source, inside, panel)

    slid = Affine.combine([(position, panel.strides.get(inner, 0)) for inner, position in halo.positions])
    strides = {axis: stride for axis, stride in panel.strides.items() if axis not in reaches} | slid.terms
    lead = sum(reach.lead * panel.strides.get(inner, 0) for inner, reach in reaches.items())
    return panel._replace(box=frame.box, strides=strides, offset=panel.offset + lead)
