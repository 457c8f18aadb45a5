"""Reading at computed positions. An index that is out of range is clamped."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph.ir import Node, Shape
from ranvier.graph.library.common import as_rows, broadcast_axes, from_rows, other_axes, ramp, untranspose
from ranvier.graph.library.rows import clamped, index_vectors, known_start, plan_rows, read_rows

_PICKED_ROW_MAX = 8192
_LOADED_FOR_EACH = 128


@dataclass(frozen=True, slots=True)
class GatherAxes:
    """HLO's `GatherDimensionNumbers`."""

    offset_dims: tuple[int, ...]
    collapsed_slice_dims: tuple[int, ...]
    start_index_map: tuple[int, ...]
    index_vector_dim: int
    operand_batching_dims: tuple[int, ...] = ()
    start_indices_batching_dims: tuple[int, ...] = ()


def gather(x: Node, indices: Node, axes: GatherAxes, sizes: Sequence[int]) -> Node:
    """As HLO's `gather`."""
    _require_window(x, sizes)
    other_axes(x.rank, [*axes.start_index_map, *axes.operand_batching_dims])
    dropped = [*axes.collapsed_slice_dims, *axes.operand_batching_dims]
    offsets = [sizes[axis] for axis in other_axes(x.rank, dropped)]
    batching = list(zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True))
    batch, starts, followed = index_vectors(indices, axes.index_vector_dim, axes.start_index_map, batching)
    b.require(all(x.shape[axis] == batch[a] for axis, a in followed.items()), "batching axes differ", x, indices)
    starts = {axis: clamped(start, x.shape[axis] - sizes[axis]) for axis, start in starts.items()}
    starts |= {axis: ramp(len(batch), a, batch[a]) for axis, a in followed.items()}
    windows = b.reshape(_read(x, starts, batch, sizes), [*batch, *offsets])
    return untranspose(windows, [*other_axes(windows.rank, axes.offset_dims), *axes.offset_dims])


def take_points(x: Node, indices: Sequence[Node], axes: Sequence[int]) -> Node:
    """Indexes `axes` with `indices`, which broadcast together. Gives [*their shape, *the other axes of `x`]."""
    batch = np.broadcast_shapes(*(index.shape for index in indices))
    starts = {axis: clamped(index, x.shape[axis] - 1) for axis, index in zip(axes, indices, strict=True)}
    sizes = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    return b.reshape(_read(x, starts, batch, sizes), [*batch, *(x.shape[axis] for axis in other_axes(x.rank, axes))])


def take(x: Node, index: Node, axis: int) -> Node:
    """As `numpy.take`."""
    points = take_points(x, [index], [axis])
    placed = range(axis, axis + index.rank)
    return untranspose(points, [*placed, *other_axes(points.rank, placed)])


def take_along(x: Node, index: Node, axis: int) -> Node:
    """As `torch.gather`. Axes along which `index` is a broadcast are read as rows."""
    x = b.slice_(x, [0] * x.rank, [x.shape[a] if a == axis else n for a, n in enumerate(index.shape)])
    if _is_picked_on_chip(x, index, axis):
        rows, places = (as_rows(each, axis) for each in (x, clamped(index, x.shape[axis] - 1)))
        return from_rows(b.pick(rows, places), index, axis)
    index, whole = without_repeats(index, axis)
    varying = other_axes(x.rank, whole)
    indices = [index if a == axis else ramp(index.rank, i, x.shape[a]) for i, a in enumerate(varying)]
    return untranspose(take_points(x, indices, varying), [*varying, *whole])


def _is_picked_on_chip(x: Node, index: Node, axis: int) -> bool:
    """Single elements are slow to fetch from HBM, so it pays to load their whole rows unless few are wanted."""
    is_worthwhile = 1 < x.shape[axis] <= min(_PICKED_ROW_MAX, _LOADED_FOR_EACH * index.shape[axis])
    return is_worthwhile and index.size > 0 and without_repeats(index, axis)[0].size == index.size


def without_repeats(index: Node, axis: int) -> tuple[Node, list[int]]:
    """`index` without the axes, other than `axis`, that it is merely broadcast along; and those axes."""
    repeated = [a for a in broadcast_axes(index) if a != axis and index.shape[a] > 0]
    once = b.slice_(index, [0] * index.rank, [1 if a in repeated else n for a, n in enumerate(index.shape)])
    return b.reshape(once, [n for a, n in enumerate(index.shape) if a not in repeated]), repeated


def dynamic_slice(x: Node, starts: Sequence[Node | int], sizes: Sequence[int]) -> Node:
    """As HLO's `dynamic-slice`."""
    _require_window(x, sizes)
    known = [known_start(start, n - size) for start, n, size in zip(starts, x.shape, sizes, strict=True)]
    moving = {
        axis: start if isinstance(start, Node) else b.scalar(start, DType.S32)
        for axis, start in enumerate(known)
        if isinstance(start, Node) or start > 0
    }
    fixed = [start for start in known if isinstance(start, int)]
    if len(fixed) == x.rank:
        return b.slice_(x, fixed, [start + size for start, size in zip(fixed, sizes, strict=True)])
    return _read(x, moving, (), sizes)


def _require_window(x: Node, sizes: Sequence[int]) -> None:
    fits = len(sizes) == x.rank and all(0 <= size <= n for size, n in zip(sizes, x.shape, strict=True))
    b.require(fits, f"a slice of {list(sizes)} does not fit", x)


def _read(x: Node, starts: Mapping[int, Node], batch: Shape, sizes: Sequence[int]) -> Node:
    """[*batch, *sizes]: a window of `x` for each start. `starts` are s32, in range, and broadcast to `batch`."""
    shape = [*batch, *sizes]
    if 0 in shape or x.size == 0:
        return b.full(shape, 0, x.dtype)
    starts = {axis: start for axis, start in starts.items() if sizes[axis] < x.shape[axis]}
    if not starts:
        return b.broadcast_to(b.slice_(x, [0] * x.rank, sizes), shape)
    rows = plan_rows(x, list(starts), sizes, math.prod(batch))
    read = read_rows(b.transpose(x, rows.order), rows.index(starts, batch), rows.pitch, rows.length)
    order = [*range(len(batch)), *(len(batch) + axis for axis in rows.order)]
    return untranspose(b.reshape(read, [*batch, *rows.sizes]), order)
