"""A scale and an offset for each column, left until a result has been transposed into its home.

The columns then lie across the partitions, so the instruction that empties PSUM does both steps at no cost.
"""

from typing import NamedTuple

from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Apply, Kernel, Store, by_kernel
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.transpose import transpose
from ranvier.schedule.routes import Turn, turn_for
from ranvier.schedule.seats import Seat, seat_of
from ranvier.schedule.tiles import Box, Frame, Panel, by_stride
from ranvier.target import Target


class Late(NamedTuple):
    turned: int
    """The value that is transposed."""
    steps: tuple[int, ...]


@by_kernel
def late_steps(kernel: Kernel, target: Target) -> dict[Store, Late]:
    found = {store: _late(kernel, store, target) for store in kernel.stores if kernel.along}
    return {store: late for store, late in found.items() if late.steps}


def _late(kernel: Kernel, store: Store, target: Target) -> Late:
    late, seat, dtype = Late(store.value, ()), seat_of(kernel, store), kernel.operands[store.operand].dtype
    if not seat or seat.first_partition or not seat.lanes or not seat.lanes.keys() <= set(kernel.along):
        return late
    if turn_for(dtype, {}, seat.lanes, target) is not Turn.TENSOR:
        return late
    for fn in Chip.ADD, Chip.MULTIPLY:
        op, args, _ = kernel.values[late.turned]
        if op == Apply(fn) and kernel.use_counts[late.turned] == 1:
            column, data = sorted(args, key=lambda arg: len(kernel.axes_of[arg]))
            is_whole = set(kernel.axes_of[data]) == set(kernel.axes) and kernel.values[data].dtype is dtype
            if is_whole and _is_by_column(kernel, column, seat):
                late = Late(data, (late.turned, *late.steps))
    return late


def _is_by_column(kernel: Kernel, number: int, seat: Seat) -> bool:
    axes = set(kernel.axes_of[number])
    is_statistic = not set(kernel.reductions).isdisjoint(kernel.reach(number))
    return bool(axes) and axes <= seat.lanes.keys() and len(axes) < len(kernel.axes) and not is_statistic


def close_late(builder: Builder, store: Store, late: Late, turned: Panel) -> None:
    seat, evaluator = seat_of(builder.kernel, store), Evaluator(builder)
    assert seat is not None
    home, evaluator.long_rows = seat.panel(builder.operands.own[store.operand], turned.box), tuple(seat.lanes)

    def leave(landing: Panel, box: Box) -> None:
        for frame in builder.frames(box, seat.lanes, home):
            evaluator.bind(late.turned, frame, landing)
            evaluator.write(store.value, frame, home)

    along = by_stride([axis for axis in home.strides if axis not in seat.lanes], store.index)
    transpose(builder, turned, Frame(turned.box, seat.lanes, tuple(reversed(along))), into=home, leave=leave)
