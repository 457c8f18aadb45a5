"""A write to part of a large tensor arrives as the part, joined to all that stays. It becomes a scatter."""

import math
from itertools import accumulate, pairwise

from ranvier.base.affine import Dim, coalesce
from ranvier.graph import build, ops
from ranvier.graph.ir import Node, beneath_reshapes
from ranvier.graph.library.common import ramp
from ranvier.graph.library.rows import write_rows
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.placement import Placement, as_plain_view, placement
from ranvier.graph.optimize.rewriter import Facts, rule

_LARGE_BYTES = 1 << 18
_SHORTEST_RUN_BYTES = 128


@rule(ops.Concatenate)
def write_only_the_change(node: Node, facts: Facts) -> Node | None:
    assert isinstance(node.op, ops.Concatenate)
    axis = node.op.axis
    if len(node.args) > 3 or not _LARGE_BYTES <= node.size * node.dtype.bytes < 2**31 * node.dtype.bytes:
        return None
    starts = accumulate((part.shape[axis] for part in node.args), initial=0)
    parts = list(zip(starts, node.args, strict=False))
    for start, new in parts:
        old = _tensor_of(node, axis, [(at, part) for at, part in parts if at != start])
        if old is None:
            continue
        inner = math.prod(node.shape[axis + 1 :])
        first, run, period = start * inner, new.shape[axis] * inner, node.shape[axis] * inner
        written = beneath_reshapes(new)
        replaced = build.slice_axis(old, axis, start, start + new.shape[axis])
        is_scattered = isinstance(written.op, ops.Scatter) and _same_elements(written.args[0], replaced)
        if is_scattered and (widened := _scatter_into(old, written, first, run, period)):
            return widened
        if 2 * new.size <= node.size and run * node.dtype.bytes >= _SHORTEST_RUN_BYTES:
            pitch, count = math.gcd(first, period), new.size // run
            index = build.add(build.multiply(ramp(1, 0, count), period // pitch), first // pitch)
            return write_rows(old, index, build.reshape(new, [count, run]), pitch)
    return None


def _tensor_of(node: Node, axis: int, kept: list[tuple[int, Node]]) -> Node | None:
    """A tensor of `node`'s shape that has each of `kept` in its place, if they are all parts of one that is stored."""
    start, longest = max(kept, key=lambda pair: pair[1].shape[axis])
    pattern = placement(longest)
    axes = pattern.by_axis(longest.shape)
    if not isinstance(pattern.base.op, ops.Parameter | ops.Scatter) or axes is None or len(axes[axis]) != 1:
        return None
    stride = axes[axis][0][0]
    axes[axis] = [(stride, node.shape[axis])]
    dims: list[Dim] = [dim for each in axes for dim in each]
    offset = pattern.offset - start * stride
    if offset < 0 or dims[-1][0] != 1 or any(outer < inner * count for (outer, _), (inner, count) in pairwise(dims)):
        return None
    whole = as_plain_view(Placement(pattern.base, offset, tuple(coalesce(dims))), node.shape)
    if whole is None:
        return None
    in_place = (_same_elements(part, build.slice_axis(whole, axis, at, at + part.shape[axis])) for at, part in kept)
    return whole if all(in_place) else None


def _same_elements(one: Node, other: Node) -> bool:
    first, second = placement(one), placement(other)
    return first.base is second.base and (first.offset, first.dims) == (second.offset, second.dims)


def _scatter_into(whole: Node, scatter: Node, first: int, run: int, period: int) -> Node | None:
    """The table of `scatter` is the `run` elements from `first` on, in each `period` of `whole`."""
    assert isinstance(scatter.op, ops.Scatter)
    (table, index, rows), pitch = scatter.args, scatter.op.pitch
    length, index = rows.shape[1], build.reshape(index, [index.size, 1])
    is_dropped = build.equal(index, table.size // pitch)
    if table.size > run and pitch % run == 0 and length % run == 0:
        index = build.add(build.multiply(index, pitch // run), ramp(2, 1, length // run))
        length = pitch = run
    elif table.size > run and (run % pitch or length > pitch):
        return None
    finer = math.gcd(pitch, period, first)
    runs, within = (build.apply(fn, index, run // pitch) for fn in (Fn.DIVIDE, Fn.REMAINDER))
    moved = build.add(build.multiply(runs, period // finer), build.multiply(within, pitch // finer))
    moved = build.select(is_dropped, whole.size // finer, build.add(moved, first // finer))
    return write_rows(whole, moved, build.reshape(rows, [moved.size, length]), finer)
