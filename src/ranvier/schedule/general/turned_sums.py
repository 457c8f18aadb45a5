"""Sums rows of bfloat16 on the Tensor engine, which a norm would leave idle.

It sums only down the partitions, so each row is first transposed. Pairs of elements travel as one float32, and so
leave PSUM in half the time that summing them would take Scalar.
"""

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Axis
from ranvier.machine.ir import Memory
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.arithmetic import Operand
from ranvier.schedule.builder.transpose import transpose
from ranvier.schedule.contraction import multiply
from ranvier.schedule.tiles import Frame, Panel, box_of
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, Target, cycles

_HALF = Axis("half", 2)


def has_exact_turns(target: Target) -> bool:
    """A pair may look like a subnormal number or a NaN, and must keep every bit."""
    return target.exact_tensor_transpose and target.scalar_copies


def turning_ns(length: int, target: Target) -> float:
    """What one row takes of Scalar."""
    tiles, copies = (
        (cycles.Tile("float32"), cycles.Tile("float32", in_psum=True)),
        ceil_div(length // 2, MATMUL_MOVING_MAX),
    )
    elements = ceil_div(length // 2, PARTITIONS) * PARTITIONS // copies
    return copies * cycles.stream_ns(cycles.Stream("tensor_copy", "scalar", elements, tiles), target)


def lies_in_pairs(terms: Operand, frame: Frame) -> bool:
    """Whether the rows along the last free axis start and end on words."""
    if not isinstance(terms, Panel) or terms.dtype is not DType.BF16 or terms.buffer.memory is not Memory.SBUF:
        return False
    column, start = frame.free[-1], terms.start(frame.box)
    others = (stride for axis, stride in terms.strides.items() if axis != column)
    steps = frame.box[column].size, terms.buffer.size, *others
    return terms.strides.get(column) == 1 and start.is_multiple_of(2) and not any(step % 2 for step in steps)


def sum_turned(builder: Builder, terms: Panel, frame: Frame, totals: Panel) -> None:
    *across, column = frame.free
    pairs = Axis("pairs", frame.box[column].size // 2)
    depth, summed = {pairs: min(pairs.extent, PARTITIONS)}, box_of([pairs, _HALF])
    ones = Panel(builder.ones(DType.BF16, PARTITIONS, 1).buffer, DType.BF16, {}, depth, {})
    for box in builder.cover(frame.box, {axis: frame.lanes.get(axis, 1) for axis in across}):
        rows = {axis: span for axis, span in box.items() if axis != column}
        start = terms.start(box).exactly_over(2)
        words = terms._replace(dtype=DType.F32, box=rows | box_of([pairs]), strides={pairs: 1}, offset=start)
        turned = transpose(builder, words, Frame(words.box, depth, tuple(frame.lanes)))
        strides = {axis: 2 * stride for axis, stride in turned.strides.items()} | {_HALF: 1}
        halves = turned._replace(dtype=DType.BF16, box=rows | summed, strides=strides)
        row = Frame(rows, frame.lanes, ())
        total = builder.panel("sum", DType.F32, row, Memory.PSUM)
        multiply(builder, halves, ones, row, summed, total)
        builder.copy(totals, total, rows)
