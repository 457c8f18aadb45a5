"""Windows of a tensor at computed positions, addressed as the rows that `Gather` and `Scatter` move."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ranvier.base.affine import row_major
from ranvier.base.dtypes import DType
from ranvier.errors import UnsupportedError
from ranvier.graph import build as b
from ranvier.graph import ops
from ranvier.graph.ir import Node, Shape
from ranvier.graph.library.common import element, other_axes, ramp, scaled, total

_SHORTEST_WORTHWHILE_ROW = 4096
"""Addressing a row takes about as long as moving this many bytes."""


@dataclass(frozen=True, slots=True)
class Rows:
    """The table's axes are put in `order`. A window is one row for each position along its first `outer` axes."""

    order: tuple[int, ...]
    shape: Shape
    sizes: Shape
    """The table's and the window's extents, in that order of axes."""
    outer: int
    pitch: int

    @property
    def length(self) -> int:
        return math.prod(self.sizes[self.outer :])

    def cost(self, windows: int, itemsize: int) -> int:
        return windows * math.prod(self.sizes[: self.outer]) * max(self.length * itemsize, _SHORTEST_WORTHWHILE_ROW)

    def index(self, starts: Mapping[int, Node], batch: Shape) -> Node:
        """Where each row starts, in pitches, as [*batch, *sizes[:outer]]. `starts` are in range, by table axis."""
        if math.prod(self.shape) // self.pitch >= 2**31:
            raise UnsupportedError(
                "limit-exceeded", f"an indexed tensor of shape {list(self.shape)} has 2**31 rows or more. Split it."
            )
        steps = [stride // self.pitch for stride in row_major(self.shape)]
        moved = [scaled(start, steps[self.order.index(axis)]) for axis, start in starts.items()]
        terms = [b.reshape(term, [*term.shape, *[1] * self.outer]) for term in moved]
        for axis, size in enumerate(self.sizes[: self.outer]):
            if size > 1:
                terms.append(scaled(ramp(self.outer, axis, size), steps[axis]))
        return b.broadcast_to(total(terms), [*batch, *self.sizes[: self.outer]])


def plan_rows(x: Node, indexed: Sequence[int], sizes: Sequence[int], windows: int, *, aligned: bool = False) -> Rows:
    """Leaves the table as it is, unless longer rows would repay transposing it.

    Any two `aligned` rows are either the same row or disjoint.
    """
    cut = [axis for axis in range(x.rank) if axis in indexed or sizes[axis] < x.shape[axis]]

    def rows(order: Sequence[int]) -> Rows:
        shape, extents = (tuple(values[axis] for axis in order) for values in (x.shape, sizes))
        whole_from = max([order.index(axis) + 1 for axis in cut], default=0)
        outer = whole_from if aligned else max(whole_from - 1, 0)
        return Rows(tuple(order), shape, extents, outer, math.prod(shape[whole_from:]))

    kept, moved = rows(range(x.rank)), rows([*cut, *other_axes(x.rank, cut)])
    copies = 1 if isinstance(x.op, ops.Transpose) else 2
    itemsize = x.dtype.bytes
    return moved if moved.cost(windows, itemsize) + copies * x.size * itemsize < kept.cost(windows, itemsize) else kept


def read_rows(table: Node, index: Node, pitch: int, length: int) -> Node:
    """`Gather`, for an `index` of any shape."""
    return b.gather(table, b.reshape(index, [index.size]), pitch, length)


def write_rows(table: Node, index: Node, rows: Node, pitch: int) -> Node:
    """`Scatter`, for an `index` of any shape."""
    return b.scatter(table, b.reshape(index, [index.size]), b.reshape(rows, [index.size, rows.shape[-1]]), pitch)


def clamped(index: Node, highest: int) -> Node:
    """`index`, of any integer type, as s32 within [0, highest]."""
    b.require(index.dtype.is_integer, "an index must be an integer", index)
    if index.dtype.is_signed:
        index = b.maximum(index, 0)
    if highest < b.identity(ops.Fn.MINIMUM, index.dtype):
        index = b.minimum(index, highest)
    return b.convert(index, DType.S32)


def index_vectors(
    indices: Node, vector_axis: int, mapped: Sequence[int], batching: Sequence[tuple[int, int]]
) -> tuple[Shape, dict[int, Node], dict[int, int]]:
    """Takes HLO's index tensor apart.

    Gives the shape of the batch of windows, their starts by table axis, and the batch axis that each batching axis
    of the table follows. `batching` pairs axes of the table with axes of `indices`.
    """
    if vector_axis == indices.rank:
        indices = b.reshape(indices, [*indices.shape, 1])
    others = other_axes(indices.rank, [vector_axis])
    b.require(indices.shape[vector_axis] == len(mapped), f"each index vector needs {len(mapped)} entries", indices)
    b.require(all(axis in others for _, axis in batching), "a batching axis is not there", indices)
    starts = {axis: _component(indices, vector_axis, entry) for entry, axis in enumerate(mapped)}
    return tuple(indices.shape[a] for a in others), starts, {axis: others.index(a) for axis, a in batching}


def _component(indices: Node, axis: int, entry: int) -> Node:
    """Front ends stack index tensors only for them to be taken apart again, so look through the stacking."""
    if indices.op == ops.Concatenate(axis) and len(indices.args) == indices.shape[axis]:
        return element(indices.args[entry], axis, 0)
    return element(indices, axis, entry)


def known_start(start: Node | int, highest: int) -> Node | int:
    """A scalar start, clamped, and as a Python number if it is known."""
    if isinstance(start, Node):
        b.require(start.size == 1 and start.dtype.is_integer, "a start must be one integer", start)
    value = b.splat_value(start) if isinstance(start, Node) else start
    if value is None and highest > 0:
        assert isinstance(start, Node)
        return clamped(b.reshape(start, ()), highest)
    return min(max(int(value or 0), 0), highest)
