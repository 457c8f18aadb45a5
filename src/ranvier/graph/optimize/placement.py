"""Chains of views as one strided pattern over a flat tensor, and back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ranvier.base.affine import Dim, coalesce
from ranvier.base.dtypes import Array
from ranvier.graph import build, ops
from ranvier.graph.ir import Node, Shape

LONGEST_CHAIN = 12


@dataclass(frozen=True, slots=True)
class Placement:
    """Counting through `dims`, the last fastest, visits the elements of a view in row-major order."""

    base: Node
    offset: int
    dims: tuple[Dim, ...]
    views: int = 0
    """How many view nodes this stands for."""

    def by_axis(self, shape: Shape) -> list[list[Dim]] | None:
        """The dims of each axis of the view, or `None` if a dim cannot be cut where two axes meet."""
        remaining = list(self.dims)
        axes = []
        for wanted in reversed(shape):
            axis: list[Dim] = []
            while wanted > 1:
                stride, extent = remaining.pop()
                if extent > wanted and extent % wanted == 0:
                    remaining.append((stride * wanted, extent // wanted))
                    extent = wanted
                elif wanted % extent:
                    return None
                axis.insert(0, (stride, extent))
                wanted //= extent
            axes.append(axis)
        return axes[::-1]


def placement(node: Node) -> Placement:
    """`node`, which is not empty, as a pattern over the farthest operand that allows one."""
    chain: list[Node] = []
    while isinstance(node.op, ops.View) and len(chain) < LONGEST_CHAIN:
        chain.append(node)
        node = node.args[0]
    result = _whole(node)
    for view in reversed(chain):
        composed = _through(result, view) or _through(_whole(view.args[0]), view)
        assert composed, "any one view of a whole tensor has a placement"
        result = composed
    return result


def _whole(node: Node) -> Placement:
    return Placement(node, 0, ((1, node.size),) if node.size > 1 else ())


def _through(inner: Placement, view: Node) -> Placement | None:
    op, offset = view.op, inner.offset
    if isinstance(op, ops.Reshape):
        return Placement(inner.base, offset, inner.dims, inner.views + 1)
    axes = inner.by_axis(view.args[0].shape)
    if axes is None:
        return None
    match op:
        case ops.Transpose(permutation):
            axes = [axes[axis] for axis in permutation]
        case ops.Broadcast(kept):
            axes = [axes[kept.index(axis)] if axis in kept else [(0, n)] for axis, n in enumerate(view.shape)]
        case ops.Reverse(flipped):
            for axis in flipped:
                offset += sum((extent - 1) * stride for stride, extent in axes[axis])
                axes[axis] = [(-stride, extent) for stride, extent in axes[axis]]
        case ops.Slice(starts, steps):
            for axis, extent in enumerate(view.shape):
                if extent != view.args[0].shape[axis]:
                    if len(axes[axis]) > 1:
                        return None
                    stride = axes[axis][0][0]
                    offset += starts[axis] * stride
                    axes[axis] = [(stride * steps[axis], extent)]
        case ops.Strided(start, strides):
            if len(inner.dims) > 1:
                return None
            unit = inner.dims[0][0] if inner.dims else 0
            offset += start * unit
            axes = [[(stride * unit, extent)] for extent, stride in zip(view.shape, strides, strict=True)]
    return Placement(inner.base, offset, tuple(coalesce(dim for axis in axes for dim in axis)), inner.views + 1)


def progression(positions: Array) -> list[Dim] | None:
    """The dims that count through `positions`, starting from the first, if there are any."""
    dims: list[Dim] = []
    while positions.size > 1:
        steps = np.diff(positions)
        extent = int(np.argmax(steps != steps[0])) + 1 if (steps != steps[0]).any() else positions.size
        if positions.size % extent or (np.diff(positions.reshape(-1, extent)) != steps[0]).any():
            return None
        dims.insert(0, (int(steps[0]), extent))
        positions = positions[::extent]
    return dims


def as_view(pattern: Placement, shape: Sequence[int]) -> Node:
    """A view of that shape that reads `pattern`."""
    if plain := as_plain_view(pattern, shape):
        return plain
    strides, extents = zip(*pattern.dims, strict=True)
    return build.reshape(build.strided(pattern.base, extents, strides, pattern.offset), shape)


def as_plain_view(pattern: Placement, shape: Sequence[int]) -> Node | None:
    """The same without `Strided`, if the dims nest. Repetition comes last, where other rules can see it."""
    axes = pattern.by_axis(tuple(shape))
    kept = [index for index, axis in enumerate(axes or ()) if any(stride for stride, _ in axis)]
    dims = list(pattern.dims) if axes is None else [dim for index in kept for dim in axes[index]]
    moving = [index for index, (stride, _) in enumerate(dims) if stride]
    distinct = _without_repeats(pattern.base, pattern.offset, [dims[index] for index in moving])
    if distinct is None:
        return None
    repeated = build.broadcast(distinct, [extent for _, extent in dims], moving)
    if axes is None:
        return build.reshape(repeated, shape)
    return build.broadcast(build.reshape(repeated, [shape[index] for index in kept]), shape, kept)


def _without_repeats(base: Node, offset: int, dims: list[Dim]) -> Node | None:
    """A view with one axis for each dim."""
    order = sorted(range(len(dims)), key=lambda index: -abs(dims[index][0]))
    extents = [dims[index][1] for index in order] + [1]
    pitches = [base.size] + [abs(dims[index][0]) for index in order] + [1]
    if any(outer % inner for outer, inner in pairwise(pitches)):
        return None
    first = offset + sum((extent - 1) * stride for stride, extent in dims if stride < 0)
    whole = [outer // inner for outer, inner in pairwise(pitches)]
    starts = [first % outer // inner for outer, inner in pairwise(pitches)]
    stops = [start + extent for start, extent in zip(starts, extents, strict=True)]
    if any(stop > limit for stop, limit in zip(stops, whole, strict=True)):
        return None
    axes = len(dims) if whole[-1] == 1 else len(dims) + 1
    box = build.reshape(build.slice_(build.reshape(base, whole[:axes]), starts[:axes], stops[:axes]), extents[:-1])
    turned = build.transpose(box, [order.index(index) for index in range(len(dims))])
    return build.reverse(turned, [index for index, (stride, _) in enumerate(dims) if stride < 0])
