"""Writing at computed positions. A window that does not lie wholly within the tensor is dropped."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph.ir import Node, Shape
from ranvier.graph.library.collisions import write_colliding_rows, write_distinct_rows
from ranvier.graph.library.combiners import Combiner, combined
from ranvier.graph.library.common import other_axes, ramp, untranspose
from ranvier.graph.library.gathers import without_repeats
from ranvier.graph.library.rows import clamped, index_vectors, known_start, plan_rows


@dataclass(frozen=True, slots=True)
class ScatterAxes:
    """HLO's `ScatterDimensionNumbers`."""

    update_window_dims: tuple[int, ...]
    inserted_window_dims: tuple[int, ...]
    scatter_dims_to_operand_dims: tuple[int, ...]
    index_vector_dim: int
    input_batching_dims: tuple[int, ...] = ()
    scatter_indices_batching_dims: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class _Windows:
    """A batch of windows of one size."""

    batch: Shape
    sizes: Shape
    starts: Mapping[int, Node]
    """By table axis: s32, in range, and broadcasting to `batch`."""
    followed: Mapping[int, int]
    """Table axes along which a window starts at its own position along a batch axis."""
    inside: Node | None
    """Which windows to keep, if not all."""


def scatter(
    operands: Sequence[Node],
    indices: Node,
    updates: Sequence[Node],
    axes: ScatterAxes,
    combine: Combiner | None,
    *,
    unique: bool = False,
) -> list[Node]:
    """As HLO's `scatter`. Without a combiner, the last update of an element wins."""
    x, update = operands[0], updates[0]
    pairs = zip(operands, updates, strict=True)
    alike = all((a.shape, u.shape, a.dtype) == (x.shape, update.shape, u.dtype) for a, u in pairs)
    b.require(alike, "operands and updates must match", *operands, *updates)
    other_axes(x.rank, [*axes.scatter_dims_to_operand_dims, *axes.input_batching_dims])
    batching = list(zip(axes.input_batching_dims, axes.scatter_indices_batching_dims, strict=True))
    batch, starts, followed = index_vectors(indices, axes.index_vector_dim, axes.scatter_dims_to_operand_dims, batching)
    batch_axes = other_axes(update.rank, axes.update_window_dims)
    spanned = other_axes(x.rank, [*axes.inserted_window_dims, *axes.input_batching_dims])
    extents = {axis: update.shape[a] for axis, a in zip(spanned, axes.update_window_dims, strict=True)}
    fits = tuple(update.shape[a] for a in batch_axes) == batch and all(n <= x.shape[a] for a, n in extents.items())
    fits = fits and all(x.shape[axis] == batch[a] for axis, a in followed.items())
    b.require(fits, "the updates do not fit the operand and the indices", x, indices, update)
    sizes = tuple(extents.get(axis, 1) for axis in range(x.rank))
    ordered = [b.reshape(b.transpose(u, [*batch_axes, *axes.update_window_dims]), [*batch, *sizes]) for u in updates]
    return _write(operands, ordered, _checked(x, batch, sizes, starts, followed), combine, unique)


def put_points(
    x: Node,
    indices: Sequence[Node],
    axes: Sequence[int],
    updates: Node,
    combine: Combiner | None = None,
    *,
    unique: bool = False,
) -> Node:
    """Writes the elements that `take_points` reads. `updates` broadcast to the shape that it gives."""
    batch = np.broadcast_shapes(*(index.shape for index in indices))
    sizes = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    updates = b.broadcast_to(updates, [*batch, *(x.shape[axis] for axis in other_axes(x.rank, axes))])
    windows = _checked(x, batch, sizes, dict(zip(axes, indices, strict=True)), {})
    return _write([x], [b.reshape(updates, [*batch, *sizes])], windows, combine, unique)[0]


def put_along(
    x: Node, index: Node, updates: Node, axis: int, combine: Combiner | None = None, *, unique: bool = False
) -> Node:
    """As `torch.scatter`: `updates` is a scalar, or at least as large as `index`."""
    updates = b.slice_(updates, [0] * x.rank, index.shape) if updates.rank else b.broadcast_to(updates, index.shape)
    index, whole = without_repeats(index, axis)
    varying = other_axes(x.rank, whole)
    sizes = tuple(updates.shape[a] if a in whole else 1 for a in range(x.rank))
    followed = {a: position for position, a in enumerate(varying) if a != axis}
    updates = b.reshape(b.transpose(updates, [*varying, *whole]), [*index.shape, *sizes])
    return _write([x], [updates], _checked(x, index.shape, sizes, {axis: index}, followed), combine, unique)[0]


def put_window(x: Node, update: Node, axis: int, start: Node) -> Node:
    """Writes `update` from the scalar `start` on, or nothing if it would not fit there."""
    return _write([x], [update], _checked(x, (), update.shape, {axis: start}, {}), None, unique=True)[0]


def dynamic_update_slice(x: Node, update: Node, starts: Sequence[Node | int]) -> Node:
    """As HLO's `dynamic-update-slice`: the starts are clamped, so nothing is dropped."""
    b.require(update.rank == x.rank == len(starts) and update.dtype is x.dtype, "the update does not fit", x, update)
    room = [n - size for n, size in zip(x.shape, update.shape, strict=True)]
    b.require(min(room, default=0) >= 0, "the update is larger than the operand", x, update)
    known = [known_start(start, spare) for start, spare in zip(starts, room, strict=True)]
    fixed = [start for start in known if isinstance(start, int)]
    if len(fixed) == x.rank:
        return _spliced(x, update, fixed) if update.size else x
    moving = {axis: s if isinstance(s, Node) else b.scalar(s, DType.S32) for axis, s in enumerate(known)}
    return _write([x], [update], _Windows((), update.shape, moving, {}, None), None, unique=True)[0]


def _spliced(x: Node, update: Node, starts: Sequence[int]) -> Node:
    stops = [start + size for start, size in zip(starts, update.shape, strict=True)]
    partial = [axis for axis in range(x.rank) if update.shape[axis] < x.shape[axis]]
    if not partial:
        return update
    if len(partial) == 1:
        (axis,) = partial
        before, after = b.slice_axis(x, axis, 0, starts[axis]), b.slice_axis(x, axis, stops[axis], x.shape[axis])
        return b.concatenate([before, update, after], axis)
    places = [(ramp(x.rank, axis, x.shape[axis]), starts[axis], stops[axis]) for axis in partial]
    inside = reduce(b.and_, [b.and_(b.greater_equal(at, start), b.less(at, stop)) for at, start, stop in places])
    return b.select(inside, b.pad(update, 0, starts, [n - stop for n, stop in zip(x.shape, stops, strict=True)]), x)


def _checked(x: Node, batch: Shape, sizes: Shape, starts: Mapping[int, Node], followed: Mapping[int, int]) -> _Windows:
    """The windows at `starts`, which have any integer type and any value."""
    safe = {axis: clamped(start, max(x.shape[axis] - sizes[axis], 0)) for axis, start in starts.items()}
    unmoved = [b.equal(b.convert(safe[axis], start.dtype), start) for axis, start in starts.items()]
    return _Windows(batch, sizes, safe, followed, reduce(b.and_, unmoved) if unmoved else None)


def _write(
    tables: Sequence[Node], updates: Sequence[Node], windows: _Windows, combine: Combiner | None, unique: bool
) -> list[Node]:
    """`updates` are [*batch, *sizes]."""
    x, batch, sizes = tables[0], windows.batch, windows.sizes
    if x.size == 0 or updates[0].size == 0:
        return list(tables)
    separate = list(windows.followed.values())
    unique = unique or all(extent == 1 for axis, extent in enumerate(batch) if axis not in separate)
    if math.prod(batch) == 1 and sizes == x.shape:
        news = [b.reshape(update, x.shape) for update in updates]
        news = combined(combine, tables, news) if combine else news
        keep = b.reshape(windows.inside, ()) if windows.inside else b.scalar(1, DType.PRED)
        return [b.select(keep, new, old) for new, old in zip(news, tables, strict=True)]

    starts = {**windows.starts, **{axis: ramp(len(batch), a, batch[a]) for axis, a in windows.followed.items()}}
    starts = {axis: start for axis, start in starts.items() if sizes[axis] < x.shape[axis]}
    rows = plan_rows(x, list(starts), sizes, math.prod(batch), aligned=not unique)
    index = rows.index(starts, batch)
    if windows.inside:
        inside = b.reshape(windows.inside, [*windows.inside.shape, *[1] * rows.outer])
        index = b.select(inside, index, x.size // rows.pitch)

    # Rows at different positions along these axes of `index` cannot be the same row.
    separate += [len(batch) + i for i, axis in enumerate(rows.order[: rows.outer]) if axis not in starts]
    grouping = list(range(index.rank)) if unique else [*sorted(separate), *other_axes(index.rank, separate)]
    groups = 1 if unique else math.prod(index.shape[axis] for axis in separate)
    index = b.reshape(b.transpose(index, grouping), [groups, index.size // groups])
    order = [*range(len(batch)), *(len(batch) + axis for axis in rows.order)]
    order = [order[axis] for axis in grouping] + order[len(grouping) :]
    updates = [b.reshape(b.transpose(update, order), [*index.shape, rows.length]) for update in updates]
    write = write_distinct_rows if unique else write_colliding_rows
    written = write([b.transpose(table, rows.order) for table in tables], index, updates, rows.pitch, combine)
    return [untranspose(table, rows.order) for table in written]
