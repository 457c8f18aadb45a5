"""Builds on chip the padded block that a window slides over."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ranvier.base.affine import Affine
from ranvier.kernel.ir import Halo, Load
from ranvier.schedule.tiles import Frame, Panel, Sizes, Span, narrow, sizes_of, start_of
from ranvier.schedule.transfer import load

if TYPE_CHECKING:
    from ranvier.schedule.evaluate import Evaluator


def halo_sizes(halo: Halo, sizes: Sizes) -> Sizes:
    """How far a block's windows reach along each inner axis, padding included."""
    return {
        inner: 1 + sum(step * (sizes[axis] - 1) for axis, step in position.terms.items())
        for inner, position in halo.positions
    }


def stage_halo(evaluator: Evaluator, number: int, frame: Frame) -> Panel:
    builder, kernel = evaluator.builder, evaluator.kernel
    halo, (source,), dtype = kernel.values[number]
    assert isinstance(halo, Halo)
    reach = halo_sizes(halo, sizes_of(frame.box))
    padded = narrow(frame.box, [axis for axis in kernel.axes_of[source] if axis not in reach], frame.lanes)
    padded |= {inner: Span(start_of(position, frame.box), reach[inner]) for inner, position in halo.positions}
    inside, borders = dict(padded), []
    for inner in reach:
        start, size = padded[inner]
        least, greatest = start.bounds()
        before, after = max(0, -least), max(0, greatest + size - inner.extent)
        assert not start.terms or before == after == 0, "a block at the edge of a halo is a run by itself"
        borders += [
            inside | {inner: span} for span in (Span(start, before), Span(start + size + -after, after)) if span.size
        ]
        inside[inner] = Span(start + before, size - before - after)

    op = kernel.values[source].op
    if isinstance(op, Load) and not borders:
        panel = load(builder, op, dtype, Frame(inside, frame.lanes, tuple(reach)))
    else:
        panel = builder.panel("halo", dtype, Frame(padded, frame.lanes, tuple(reach)))
        for border in borders:
            builder.copy(panel, halo.fill, border)
        evaluator.stage(source, Frame(inside, frame.lanes, tuple(reach)), panel)

    slid = Affine.combine([(position, panel.strides.get(inner, 0)) for inner, position in halo.positions])
    strides = {axis: stride for axis, stride in panel.strides.items() if axis not in reach} | slid.terms
    return panel._replace(box=frame.box, strides=strides)
