"""Chains of views as one strided pattern over a flat tensor, and back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ranvier.base.dtypes import Array
from ranvier.graph import build, ops
from ranvier.graph.ir import Node, Shape

Digit = tuple[int, int]
"""An extent and a stride."""

_LONGEST_CHAIN = 12


@dataclass(frozen=True, slots=True)
class Placement:
    """Counting through `digits`, the last fastest, visits the elements of a view in row-major order."""

    base: Node
    offset: int
    digits: tuple[Digit, ...]
    views: int = 0
    """How many view nodes this stands for."""

    def by_axis(self, shape: Shape) -> list[list[Digit]] | None:
        """The digits of each axis of the view, or `None` if a digit cannot be cut where two axes meet."""
        remaining = list(self.digits)
        axes = []
        for wanted in reversed(shape):
            axis: list[Digit] = []
            while wanted > 1:
                extent, stride = remaining.pop()
                if extent > wanted and extent % wanted == 0:
                    remaining.append((extent // wanted, stride * wanted))
                    extent = wanted
                elif wanted % extent:
                    return None
                axis.insert(0, (extent, stride))
                wanted //= extent
            axes.append(axis)
        return axes[::-1]


def merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    result: list[Digit] = []
    for extent, stride in digits:
        if result and result[-1][1] == extent * stride:
            result[-1] = (result[-1][0] * extent, stride)
        elif extent > 1:
            result.append((extent, stride))
    return tuple(result)


def placement(node: Node) -> Placement:
    """`node`, which is not empty, as a pattern over the farthest operand that allows one."""
    chain: list[Node] = []
    while isinstance(node.op, ops.View) and len(chain) < _LONGEST_CHAIN:
        chain.append(node)
        node = node.args[0]
    result = _whole(node)
    for view in reversed(chain):
        composed = _through(result, view) or _through(_whole(view.args[0]), view)
        assert composed, "any one view of a whole tensor has a placement"
        result = composed
    return result


def _whole(node: Node) -> Placement:
    return Placement(node, 0, ((node.size, 1),) if node.size > 1 else ())


def _through(inner: Placement, view: Node) -> Placement | None:
    op, offset = view.op, inner.offset
    if isinstance(op, ops.Reshape):
        return Placement(inner.base, offset, inner.digits, inner.views + 1)
    axes = inner.by_axis(view.args[0].shape)
    if axes is None:
        return None
    match op:
        case ops.Transpose(permutation):
            axes = [axes[axis] for axis in permutation]
        case ops.Broadcast(kept):
            axes = [axes[kept.index(axis)] if axis in kept else [(n, 0)] for axis, n in enumerate(view.shape)]
        case ops.Reverse(flipped):
            for axis in flipped:
                offset += sum((extent - 1) * stride for extent, stride in axes[axis])
                axes[axis] = [(extent, -stride) for extent, stride in axes[axis]]
        case ops.Slice(starts, steps):
            for axis, extent in enumerate(view.shape):
                if extent != view.args[0].shape[axis]:
                    if len(axes[axis]) > 1:
                        return None
                    stride = axes[axis][0][1]
                    offset += starts[axis] * stride
                    axes[axis] = [(extent, stride * steps[axis])]
        case ops.Strided(start, strides):
            if len(inner.digits) > 1:
                return None
            unit = inner.digits[0][1] if inner.digits else 0
            offset += start * unit
            axes = [[(extent, stride * unit)] for extent, stride in zip(view.shape, strides, strict=True)]
    return Placement(inner.base, offset, merged([digit for axis in axes for digit in axis]), inner.views + 1)


def progression(positions: Array) -> list[Digit] | None:
    """The digits that count through `positions`, starting from the first, if there are any."""
    digits: list[Digit] = []
    while positions.size > 1:
        steps = np.diff(positions)
        extent = int(np.argmax(steps != steps[0])) + 1 if (steps != steps[0]).any() else positions.size
        if positions.size % extent or (np.diff(positions.reshape(-1, extent)) != steps[0]).any():
            return None
        digits.insert(0, (extent, int(steps[0])))
        positions = positions[::extent]
    return digits


def as_view(pattern: Placement, shape: Sequence[int]) -> Node:
    """A view of that shape that reads `pattern`."""
    if plain := as_plain_view(pattern, shape):
        return plain
    extents, strides = zip(*pattern.digits, strict=True)
    return build.reshape(build.strided(pattern.base, extents, strides, pattern.offset), shape)


def as_plain_view(pattern: Placement, shape: Sequence[int]) -> Node | None:
    """The same without `Strided`, if the digits nest. Repetition comes last, where other rules can see it."""
    axes = pattern.by_axis(tuple(shape))
    kept = [index for index, axis in enumerate(axes or ()) if any(stride for _, stride in axis)]
    digits = list(pattern.digits) if axes is None else [digit for index in kept for digit in axes[index]]
    moving = [index for index, (_, stride) in enumerate(digits) if stride]
    distinct = _without_repeats(pattern.base, pattern.offset, [digits[index] for index in moving])
    if distinct is None:
        return None
    repeated = build.broadcast(distinct, [extent for extent, _ in digits], moving)
    if axes is None:
        return build.reshape(repeated, shape)
    return build.broadcast(build.reshape(repeated, [shape[index] for index in kept]), shape, kept)


def _without_repeats(base: Node, offset: int, digits: list[Digit]) -> Node | None:
    """A view with one axis for each digit."""
    order = sorted(range(len(digits)), key=lambda index: -abs(digits[index][1]))
    extents = [digits[index][0] for index in order] + [1]
    pitches = [base.size] + [abs(digits[index][1]) for index in order] + [1]
    if any(outer % inner for outer, inner in pairwise(pitches)):
        return None
    first = offset + sum((extent - 1) * stride for extent, stride in digits if stride < 0)
    whole = [outer // inner for outer, inner in pairwise(pitches)]
    starts = [first % outer // inner for outer, inner in pairwise(pitches)]
    stops = [start + extent for start, extent in zip(starts, extents, strict=True)]
    if any(stop > limit for stop, limit in zip(stops, whole, strict=True)):
        return None
    axes = len(digits) if whole[-1] == 1 else len(digits) + 1
    box = build.reshape(build.slice_(build.reshape(base, whole[:axes]), starts[:axes], stops[:axes]), extents[:-1])
    turned = build.transpose(box, [order.index(index) for index in range(len(digits))])
    return build.reverse(turned, [index for index, (_, stride) in enumerate(digits) if stride < 0])
