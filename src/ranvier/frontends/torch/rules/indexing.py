"""Reading and writing at computed positions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ranvier.base.dtypes import DType
from ranvier.frontends.torch.registry import Call, as_node, aten, rule, widened, with_axis
from ranvier.graph import build, library, ops
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn

Indices = Sequence[Node | None]

_REDUCTIONS = {"add": Fn.ADD, "sum": Fn.ADD, "multiply": Fn.MULTIPLY, "prod": Fn.MULTIPLY}
_REDUCTIONS |= {"amax": Fn.MAXIMUM, "amin": Fn.MINIMUM}


def _check(call: Call, index: Node, x: Node, dim: int) -> None:
    """For the ops that do not count a negative index from the end."""
    call.checks.index(index, 0, (x.shape[dim] if x.rank else 1) - 1)


@rule(aten.one_hot)
def one_hot(call: Call, index: Node, classes: int) -> Node:
    call.checks.index(index, 0, classes - 1, what="a class")
    return build.equal(build.reshape(index, (*index.shape, 1)), build.iota([classes], 0, index.dtype))


@rule(aten.embedding)
def embedding(call: Call, table: Node, index: Node, *_: Any) -> Node:
    _check(call, index, table, 0)
    return library.take(table, index, 0)


@rule(aten.index_select)
def index_select(call: Call, x: Node, dim: int, index: Node) -> Node:
    _check(call, index, x, dim)
    x, axis = with_axis(x, dim)
    return library.take(x, index, axis)


@rule(aten.gather.default)
def gather(call: Call, x: Node, dim: int, index: Node, *, sparse_grad: bool) -> Node:
    if index.size == 0:
        return index
    _check(call, index, x, dim)
    x, axis = with_axis(x, dim)
    return library.take_along(x, with_axis(index, 0)[0], axis)


def _points(call: Call, x: Node, indices: Indices) -> tuple[list[Node], list[int], list[int]]:
    """The index tensors, counted from the start; the axes they index; and the library's result axes in NumPy's order.

    The library puts the axes of the indices first. NumPy leaves them in place if the indexed axes are neighbours.
    """
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes = list(given)
    is_checked = call.node.target in (aten.index.Tensor, aten.index_put.default)
    if is_checked and x.size and all(index.size for index in given.values()):
        for axis, index in given.items():
            call.checks.index(index, -x.shape[axis], x.shape[axis] - 1)
    points = [
        build.select(build.less(index, 0), build.add(index, x.shape[axis]), index) for axis, index in given.items()
    ]
    rank = max(index.rank for index in points)
    before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    others = list(range(rank, rank + x.rank - len(axes)))
    return points, axes, [*others[:before], *range(rank), *others[before:]]


def _has_mask(indices: Indices) -> bool:
    return any(index is not None and index.dtype in (DType.PRED, DType.U8) for index in indices)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(call: Call, x: Node, indices: Indices) -> Node:
    points, axes, order = _points(call, x, indices)
    return build.transpose(library.take_points(x, points, axes), order)


def _combiner(fn: Fn | None, x: Node) -> Fn | None:
    if fn is None or x.dtype is not DType.PRED:
        return fn
    return Fn.OR if fn in (Fn.ADD, Fn.MAXIMUM) else Fn.AND


@rule(aten.index_put.default, aten._unsafe_index_put)
def index_put(call: Call, x: Node, indices: Indices, values: Node, accumulate: bool) -> Any:
    if _has_mask(indices):
        return NotImplemented
    points, axes, order = _points(call, x, indices)
    others = [extent for axis, extent in enumerate(x.shape) if axis not in axes]
    shape = [*np.broadcast_shapes(*(point.shape for point in points)), *others]
    x = widened(x) if accumulate else x
    values = build.reshape(build.convert(values, x.dtype), values.shape[max(values.rank - len(shape), 0) :])
    updates = build.broadcast(values, shape, order[len(shape) - values.rank :])
    given = [index for index in indices if index is not None]
    unique = len(given) == 1 and call.checks.bounds.is_distinct(given[0])
    return library.put_points(x, points, axes, updates, _combiner(Fn.ADD if accumulate else None, x), unique=unique)


def _start_of_run(index: Node) -> Node | None:
    """`start`, if `index` is `arange(count) + start`, as the slots of a cache are."""
    if index.op != ops.Elementwise(Fn.ADD) or index.dtype is not DType.S64 or index.rank != 1:
        return None
    for steps, start in index.args, index.args[::-1]:
        if isinstance(steps.op, ops.Iota) and isinstance(start.op, ops.Broadcast) and start.args[0].size == 1:
            return build.reshape(start.args[0], ())
    return None


def _put_slices(call: Call, x: Node, dim: int, index: Node, source: Node, fn: Fn | None) -> Node:
    _check(call, index, x, dim)
    x, axis = with_axis(x, dim)
    rows = build.reshape(source, (*x.shape[:axis], index.size, *x.shape[axis + 1 :]))
    if fn is None and 1 < index.size < x.shape[axis] and (start := _start_of_run(index)):
        return library.put_window(x, rows, axis, start)
    points, unique = [with_axis(index, None)[0]], call.checks.bounds.is_distinct(index)
    return library.put_points(x, points, [axis], build.move_axis(rows, axis, 0), _combiner(fn, x), unique=unique)


@rule(aten.index_copy.default)
def index_copy(call: Call, x: Node, dim: int, index: Node, source: Node) -> Node:
    return _put_slices(call, x, dim, index, source, None)


@rule(aten.index_add.default)
def index_add(call: Call, x: Node, dim: int, index: Node, source: Node, *, alpha: float) -> Node:
    source = widened(source)
    scaled = source if alpha == 1 else build.apply(_combiner(Fn.MULTIPLY, source) or Fn.MULTIPLY, source, alpha)
    return _put_slices(call, widened(x), dim, index, scaled, Fn.ADD)


def _scatter(call: Call, x: Node, dim: int, index: Node, source: Node | float, fn: Fn | None) -> Node:
    if index.size == 0:
        return x
    _check(call, index, x, dim)
    x, axis = with_axis(x, dim)
    index, updates = with_axis(index, 0)[0], as_node(source, x.dtype)
    if updates.rank:
        updates = build.slice_(updates, [0] * index.rank, index.shape)
    return library.put_along(x, index, build.broadcast_to(updates, index.shape), axis, _combiner(fn, x))


@rule(aten.scatter)
def scatter(call: Call, x: Node, dim: int, index: Node, source: Node | float, *, reduce: str | None = None) -> Node:
    return _scatter(call, x, dim, index, source, _REDUCTIONS[reduce] if reduce else None)


@rule(aten.scatter_add)
def scatter_add(call: Call, x: Node, dim: int, index: Node, source: Node) -> Node:
    return _scatter(call, widened(x), dim, index, source, Fn.ADD)


@rule(aten.scatter_reduce)
def scatter_reduce(call: Call, x: Node, dim: int, index: Node, source: Node, reduce: str, *, include_self: bool) -> Any:
    if reduce == "mean":
        return NotImplemented
    fn, x = _REDUCTIONS[reduce], widened(x)
    start = x if include_self else _scatter(call, x, dim, index, build.identity(fn, x.dtype), None)
    return _scatter(call, start, dim, index, source, fn)
