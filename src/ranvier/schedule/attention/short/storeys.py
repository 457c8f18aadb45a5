"""Lays the keys of two small windows one above the other, in two *storeys* of the partitions."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass

from ranvier.base.affine import Affine
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Axis
from ranvier.machine import ir
from ranvier.machine.ir import Engine, Memory
from ranvier.schedule.attention.short.packing import STOREY, Packing, banks_of
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.tiles import Box, Frame, Panel, Span, aligned, box_of, volume


@dataclass(frozen=True)
class Storeys:
    packing: Packing
    group: Box
    boxes: list[Box]
    """The halves of the group, the lower first, or all of it."""

    @property
    def count(self) -> int:
        return len(self.boxes)

    @property
    def lowest(self) -> Box:
        return self.boxes[0]

    @property
    def height(self) -> int:
        """From the first key of the lowest to the last key of the highest."""
        return (self.count - 1) * STOREY + self.packing.length

    def above(self, window: Box, storey: int) -> Box:
        """The window of a storey that shares its columns with one of the lowest."""
        box, lowest = self.boxes[storey], self.lowest
        starts = {axis: window[axis].start + box[axis].start - lowest[axis].start for axis in self.packing.windows}
        return box | {axis: Span(start, 1) for axis, start in starts.items()}

    def each(self, panel: Panel) -> list[Panel]:
        """For a panel of the lowest, the part of its tile that each storey has."""
        windows = [{axis: box[axis] for axis in self.packing.windows} for box in self.boxes]
        return [panel._replace(box=panel.box | box, first_partition=n * STOREY) for n, box in enumerate(windows)]


def in_storeys(builder: Builder, packing: Packing, group: Box) -> Iterator[Storeys]:
    """Parts of a group. Each has two halves alike, or too few windows for that."""
    axis = next((axis for axis, size in packing.windows.items() if group[axis].size >= 2 * size), None)
    if axis is None or packing.storeys == 1:
        yield Storeys(packing, group, [group])
    elif rest := group[axis].size % (2 * packing.windows[axis]):
        for part in builder.cover(group, {axis: group[axis].size - rest}):
            yield from in_storeys(builder, packing, part)
    else:
        yield Storeys(packing, group, list(builder.cover(group, {axis: group[axis].size // 2}, unroll=sys.maxsize)))


def stacked_values(evaluator: Evaluator, block: Box, storeys: Storeys) -> list[Panel]:
    """The values of each storey, on its partitions."""
    builder, packing, roles = evaluator.builder, storeys.packing, storeys.packing.roles
    inner, width = box_of((*reversed(roles.keys), *roles.width)), tuple(roles.width)
    held = (storeys.group if packing.turns_values else block) | inner
    if packing.turns_values:
        home = evaluator.operand(roles.values, Frame(held, packing.result_lanes, ()), stationary=False)
        distance = home.start(storeys.boxes[-1] | inner) - home.start(storeys.lowest | inner)
        if storeys.count == 1 or distance.constant >= STOREY:
            return storeys.each(_turned(builder, home, storeys))
    panels = [evaluator.operand(roles.values, Frame(held, roles.key_lanes, width), stationary=True)]
    for box in storeys.boxes[1:]:
        frame = Frame(box | inner, roles.key_lanes, width).narrow(roles.kernel.axes_of[roles.values])
        panels.append(builder.panel("values", DType.BF16, frame)._replace(first_partition=STOREY))
        builder.copy(panels[-1], panels[0], frame.box)
    return panels


def _turned(builder: Builder, home: Panel, storeys: Storeys) -> Panel:
    """A transposition lands from the first partition on.

    So an upper window's values are taken with whatever lies before them, and the lower window's then replace that.
    """
    packing, roles, line = storeys.packing, storeys.packing.roles, Axis("line", storeys.height)
    one_window, inner = dict.fromkeys(packing.windows, 1), box_of((*roles.keys, *roles.width))
    windows, square = {axis: storeys.lowest[axis] for axis in one_window}, box_of([line, *home.lanes])
    frame = Frame(windows | square, {line: line.extent}, (*windows, *home.lanes))
    values = builder.panel("values", DType.BF16, frame)
    for box in banks_of(builder, windows, one_window, volume(home.lanes) * DType.BF16.bytes // DType.F32.bytes):
        part = frame._replace(box=box | square)
        landing = builder.panel("landing", DType.BF16, part, Memory.PSUM)
        for window in builder.cover(box, one_window):
            dst = landing.access(Frame(window | square, frame.lanes, tuple(home.lanes)))
            for storey in reversed(range(storeys.count)):
                first = home.access(Frame(storeys.above(window, storey) | inner, home.lanes, ()))
                before = storey * STOREY
                src = first._replace(offset=first.offset - Affine(before), dims=((1, before + packing.length),))
                builder.emit(ir.Transpose(Engine.TENSOR, dst._replace(partitions=src.count), src))
        kept, landed = aligned(part, values, landing)
        builder.emit(ir.Copy(Engine.SCALAR, kept, landed))
    return values._replace(box=storeys.lowest | inner, lanes=roles.key_lanes)
