"""Rules that shorten views, turn data movement into views, and do work before a broadcast instead of after."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ranvier.base.affine import coalesce
from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.ir import Node, Shape, beneath_reshapes, ordered
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.constants import known_index
from ranvier.graph.optimize.placement import LONGEST_CHAIN, Placement, as_plain_view, as_view, placement, progression
from ranvier.graph.optimize.rewriter import Facts, rule

_TABLE_MAX = 1 << 21
"""A table this small is joined once. As a view that repeats, it would cut the rows of each kernel that reads it."""
_MOST_DIMS = 6
_LONG_ROW = 256

_Chain = tuple[tuple[ops.Op, Shape], ...]
"""Views, the innermost first."""


def _chain_length(view: Node, base: Node) -> int:
    length = 0
    while view is not base and view.args:
        view, length = view.args[0], length + 1
    return length


@rule(ops.View)
def merge_views(node: Node, facts: Facts) -> Node | None:
    inner = node.args[0]
    if not isinstance(inner.op, ops.View):
        return None
    if isinstance(node.op, ops.Reshape) and isinstance(inner.op, ops.Reshape):
        return build.reshape(inner, node.shape)
    chain: list[tuple[ops.Op, Shape]] = []
    base = node
    while isinstance(base.op, ops.View) and len(chain) < LONGEST_CHAIN:
        chain.append((base.op, base.shape))
        base = base.args[0]
    shorter = _shortened(base.shape, tuple(reversed(chain)))
    return None if shorter is None else _through(base, shorter)


def _through(base: Node, chain: _Chain) -> Node:
    for op, shape in chain:
        base = Node(op, (base,), shape, base.dtype)
    return base


@lru_cache(maxsize=4096)
def _shortened(shape: Shape, chain: _Chain) -> _Chain | None:
    """Each layer of a model has the same chains, so they are worked out on a stand-in."""
    view = _merged(_through(build.parameter(0, shape, DType.F32), chain))
    if view is None:
        return None
    return tuple((node.op, node.shape) for node in ordered([view])[1:])


def _merged(node: Node) -> Node | None:
    inner, pattern = node.args[0], placement(node)
    repeats = any(stride == 0 for stride, _ in pattern.dims)
    if pattern.views < 2 or (pattern.views == 2 and not repeats and _differ(node, inner, pattern)):
        return None
    view = as_plain_view(pattern, node.shape)
    if view is None:
        return None
    shows_broadcast = isinstance(view.op, ops.Broadcast) and not isinstance(node.op, ops.Broadcast)
    return view if shows_broadcast or _chain_length(view, pattern.base) < pattern.views else None


def _differ(outer: Node, inner: Node, pattern: Placement) -> bool:
    """Whether two views plainly do two jobs, which saves the time of trying to make them one."""
    return type(outer.op) is not type(inner.op) and pattern.dims != ((1, pattern.base.size),)


@rule(ops.Elementwise, ops.Convert, ops.Bitcast)
def compute_before_broadcast(node: Node, facts: Facts) -> Node | None:
    spans = []
    for arg in node.args:
        if not isinstance(arg.op, ops.Broadcast):
            return None
        spans.append(arg.op.axes)
    kept = sorted({axis for span in spans for axis in span})
    shape = [node.shape[axis] for axis in kept]
    if math.prod(shape) == node.size:
        return None
    args = [
        build.broadcast(arg.args[0], shape, [kept.index(axis) for axis in span])
        for arg, span in zip(node.args, spans, strict=True)
    ]
    return build.broadcast(Node(node.op, args, shape, node.dtype), node.shape, kept)


@rule(ops.Reduce)
def reduce_before_broadcast(node: Node, facts: Facts) -> Node | None:
    op, wide = node.op, node.args[0]
    assert isinstance(op, ops.Reduce)
    if not isinstance(wide.op, ops.Broadcast):
        return None
    copies = math.prod(wide.shape[axis] for axis in op.axes if axis not in wide.op.axes)
    if copies > 1 and op.fn in (Fn.MULTIPLY, Fn.XOR):
        return None
    result = build.reduce(op.fn, wide.args[0], [index for index, axis in enumerate(wide.op.axes) if axis in op.axes])
    if op.fn is Fn.ADD and copies > 1:
        if node.dtype.is_float and node.dtype.bits < 32:
            return None  # The count itself might not fit the type.
        result = build.multiply(result, copies)
    remaining = [axis for axis in range(wide.rank) if axis not in op.axes]
    return build.broadcast(result, node.shape, [remaining.index(axis) for axis in wide.op.axes if axis in remaining])


@rule(ops.Gather)
def view_regular_gather(node: Node, facts: Facts) -> Node | None:
    """Nearest upsampling, slices and relative-position tables arrive as gathers by constant indices."""
    assert isinstance(node.op, ops.Gather)
    table, index = node.args
    rows = known_index(index, facts)
    if rows is None:
        return None
    starts, length = rows.astype(np.int64) * node.op.pitch, node.shape[1]
    dims = progression(starts)
    if dims is None or len(dims) > _MOST_DIMS or starts.min() < 0 or starts.max() + length > table.size:
        return None
    return as_view(Placement(table, int(starts[0]), tuple(coalesce([*dims, (1, length)]))), node.shape)


@rule(ops.Concatenate)
def view_regular_concatenation(node: Node, facts: Facts) -> Node | None:
    """Copies of one tensor, or evenly spaced pieces of it."""
    assert isinstance(node.op, ops.Concatenate)
    axis, first = node.op.axis, placement(node.args[0])
    offsets = []
    for part in node.args:
        pattern = placement(part)
        if pattern.base is not first.base or pattern.dims != first.dims:
            return None
        offsets.append(pattern.offset)
    axes, steps = first.by_axis(node.args[0].shape), progression(np.array(offsets))
    if axes is None or steps is None or len(steps) > _MOST_DIMS:
        return None
    repeats_rows = axis == node.rank - 1 > 0 and len(set(offsets)) == 1 and node.args[0].shape[axis] > 1
    if repeats_rows and node.size <= _TABLE_MAX:
        return None
    axes[axis] = steps + axes[axis]
    return as_view(replace(first, dims=tuple(coalesce(dim for dims in axes for dim in dims))), node.shape)


@rule(ops.Concatenate)
def join_adjacent_slices(node: Node, facts: Facts) -> Node | None:
    assert isinstance(node.op, ops.Concatenate)
    axis, parts = node.op.axis, [node.args[0]]
    for part in node.args[1:]:
        last = parts[-1]
        if isinstance(last.op, ops.Slice) and isinstance(part.op, ops.Slice) and last.args == part.args:
            following = list(last.op.starts)
            following[axis] += last.shape[axis] * last.op.steps[axis]
            if part.op == ops.Slice(tuple(following), last.op.steps):
                shape = [n + part.shape[axis] * (index == axis) for index, n in enumerate(last.shape)]
                parts[-1] = _sliced(last.args[0], last.op.starts, last.op.steps, shape)
                continue
        parts.append(part)
    return build.concatenate(parts, axis) if len(parts) < len(node.args) else None


def _sliced(x: Node, starts: tuple[int, ...], steps: tuple[int, ...], shape: list[int]) -> Node:
    stops = [start + (extent - 1) * step + 1 for start, step, extent in zip(starts, steps, shape, strict=True)]
    return build.slice_(x, starts, stops, steps)


@rule(ops.Slice)
def slice_the_part(node: Node, facts: Facts) -> Node | None:
    """A slice that lies within one part of a concatenation, or clear of the padding, needs only that."""
    op, whole = node.op, node.args[0]
    assert isinstance(op, ops.Slice)
    corners: list[tuple[Node, tuple[int, ...]]] = []
    if isinstance(whole.op, ops.Pad) and not any(whole.op.interior):
        corners = [(whole.args[0], whole.op.low)]
    elif isinstance(whole.op, ops.Concatenate):
        axis, start = whole.op.axis, 0
        for part in whole.args:
            if start + part.shape[axis] > op.starts[axis]:
                corners = [(part, tuple(start * (index == axis) for index in range(whole.rank)))]
                break
            start += part.shape[axis]
    for part, corner in corners:
        starts = tuple(start - low for start, low in zip(op.starts, corner, strict=True))
        ranges = zip(starts, op.steps, node.shape, part.shape, strict=True)
        if all(start >= 0 and start + (extent - 1) * step < limit for start, step, extent, limit in ranges):
            return _sliced(part, starts, op.steps, list(node.shape))
    return None


def _margins(padded: Node) -> tuple[Node, list[int], list[int]] | None:
    """The operand of an edge padding, and its low and high amounts, seen through a transpose."""
    order = padded.op.permutation if isinstance(padded.op, ops.Transpose) else range(padded.rank)
    pad = padded.args[0] if isinstance(padded.op, ops.Transpose) else padded
    if not isinstance(pad.op, ops.Pad) or any(pad.op.interior):
        return None
    inner, low = build.transpose(pad.args[0], order), [pad.op.low[axis] for axis in order]
    return inner, low, [whole - n - before for whole, n, before in zip(padded.shape, inner.shape, low, strict=True)]


def _fill(padded: Node) -> Node:
    return (padded.args[0] if isinstance(padded.op, ops.Transpose) else padded).args[1]


@rule(ops.Pad)
def merge_pads(node: Node, facts: Facts) -> Node | None:
    outer, inner = _margins(node), _margins(node.args[0])
    if outer is None or inner is None or _fill(node) is not _fill(node.args[0]):
        return None
    low, high = np.add(outer[1:], inner[1:]).tolist()
    return build.pad(inner[0], _fill(node), low, high)


@rule(ops.Conv, ops.ReduceWindow)
def pad_within_the_window(node: Node, facts: Facts) -> Node | None:
    op, margins = node.op, _margins(node.args[0])
    assert isinstance(op, ops.Conv | ops.ReduceWindow)
    neutral = build.identity(op.fn, node.dtype) if isinstance(op, ops.ReduceWindow) else 0
    if margins is None or build.splat_value(_fill(node.args[0])) != neutral:
        return None
    inner, low, high = margins
    lead = inner.rank - len(op.windows)
    if any(low[:lead] + high[:lead]):
        return None
    sides = zip(op.windows, low[lead:], high[lead:], strict=True)
    windows = tuple(replace(window, low=window.low + a, high=window.high + b) for window, a, b in sides)
    return Node(replace(op, windows=windows), (inner, *node.args[1:]), node.shape, node.dtype)


@rule(ops.Gather)
def gather_once(node: Node, facts: Facts) -> Node | None:
    """Long rows of rows that were themselves gathered come straight from the first table."""
    (table, index), length = node.args, node.shape[1]
    inner = beneath_reshapes(table)
    if not isinstance(inner.op, ops.Gather) or not facts.private(table, inner) or length < _LONG_ROW:
        return None
    if node.op != ops.Gather(length) or inner.shape[1] != length:
        return None
    rows = build.reshape(build.gather(inner.args[1], index, 1, 1), index.shape)
    return build.gather(inner.args[0], rows, inner.op.pitch, length)
