"""Transfers whose rows the data chooses. Each partition has an address of its own."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ranvier.base.affine import ZERO, Affine
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Load, Reference
from ranvier.schedule.builder.arithmetic import Arithmetic
from ranvier.schedule.builder.transfer import RowNumbers, in_hbm, transfer
from ranvier.schedule.builder.transpose import room_for_turned, transpose
from ranvier.schedule.routes import APART_MAX, route_by_rows
from ranvier.schedule.tiles import Box, Frame, Lanes, Panel, Span, by_stride, narrow, sizes_of, start_of

if TYPE_CHECKING:
    from ranvier.schedule.builder.evaluate import Evaluator


def load_rows(evaluator: Evaluator, number: int, frame: Frame) -> Panel:
    builder, kernel = evaluator.builder, evaluator.kernel
    op, (row,), dtype = kernel.values[number]
    assert isinstance(op, Load)
    sizes = sizes_of(frame.box)
    way = route_by_rows(op.index, kernel.axes_of[row], sizes, frame.lanes, frame.free, dtype, builder.budget)
    columns = tuple(reversed(by_stride(op.index.terms, op.index)))
    each = {axis: way.lanes.get(axis, 1) for axis in kernel.axes_of[row]}
    if way.part:
        result = room_for_turned(builder, dtype, way.lanes, frame)
        for part in builder.cover(frame.box, each, unroll=APART_MAX):
            arriving = builder.panel("rows", dtype, Frame(part, way.lanes, columns))
            move_rows(evaluator, op, row, arriving)
            transpose(builder, arriving, frame._replace(box=part), into=result)
        return result
    panel = builder.panel("rows", dtype, Frame(frame.box, way.lanes, columns))
    for part in builder.cover(frame.box, each):
        move_rows(evaluator, op, row, panel.over(part))
    return transpose(builder, panel, frame) if way.turns else panel


def move_rows(evaluator: Evaluator, reference: Reference, row: int, near: Panel) -> None:
    """Loads or stores a panel that has at most one row in each partition."""
    builder, rows = evaluator.builder, evaluator.kernel.axes_of[row]
    near = near._replace(strides={axis: stride for axis, stride in near.strides.items() if axis not in rows})
    far = in_hbm(builder, reference, reference.index.terms, start_of(reference.index, near.box), near)
    numbers = _row_numbers(evaluator, reference, row, near.box, near.lanes)
    transfer(builder, near, far, numbers, storing=not isinstance(reference, Load))


def _row_numbers(evaluator: Evaluator, reference: Reference, row: int, box: Box, lanes: Lanes) -> RowNumbers:
    """Where a row is spread over several partitions, the table counts as having shorter rows."""
    builder = evaluator.builder
    spread = {axis: stride for axis, stride in reference.index.terms.items() if axis in lanes}
    pitch = math.gcd(reference.pitch, *spread.values())
    frame = Frame(narrow(box, evaluator.kernel.axes_of[row], lanes), lanes, ())

    def within_the_row() -> Panel:
        first = Frame({axis: Span(ZERO, tile) for axis, tile in lanes.items()}, lanes, ())
        parts = builder.panel("parts", DType.S32, first)
        Arithmetic(builder, first).count(parts, Affine(0, spread).exactly_over(pitch), 0)
        return parts

    def loaded() -> Panel | None:
        given = evaluator.value(row, frame) if isinstance(evaluator.kernel.values[row].op, Load) else None
        return given if isinstance(given, Panel) and given.dtype is DType.S32 and not given.first_partition else None

    def make() -> Panel:
        numbers, emit = builder.panel("numbers", DType.S32, frame), Arithmetic(builder, frame)
        if (source := loaded()) is None:
            evaluator.write(row, frame, numbers)
        if spread:  # On GpSimd alone, so that the transfer can be issued ahead of the other engines' work.
            emit.binary(numbers, Chip.EXACT_MULTIPLY, source or numbers, reference.pitch // pitch)
            emit.binary(numbers, Chip.EXACT_ADD, numbers, builder.once((reference, *lanes.items()), {}, within_the_row))
        return numbers

    if not spread and (given := loaded()):
        return RowNumbers(Arithmetic(builder, frame).column(given), pitch)
    numbers = builder.once((reference, *lanes.items(), *frame.box.values()), frame.box, make)
    return RowNumbers(Arithmetic(builder, frame).column(numbers), pitch)
