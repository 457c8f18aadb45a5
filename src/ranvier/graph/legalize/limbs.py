"""Integer reductions and contractions that float32 cannot do exactly, rewritten as ones that it can.

Each function returns ordinary graph nodes, which are legalised in their turn.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn, Window
from ranvier.graph.ranges import EXACT, Range

_LONGEST_SUM = 1 << 20
"""Longer sums are cut up, where limbs would have under four bits."""
_LONGEST_CONTRACTION = 1 << 14
_WIDEST_FACTOR = 11
"""The bits of float16, the widest type that the Tensor engine multiplies in one pass."""


def terms(node: Node) -> int:
    """How many elements, or products, each element of the result combines."""
    if isinstance(node.op, ops.Reduce):
        return node.args[0].size // node.size
    if isinstance(node.op, ops.ReduceWindow):
        return math.prod(window.size for window in node.op.windows)
    return node.args[0].shape[2] if isinstance(node.op, ops.Dot) else math.prod(node.args[1].shape[1:])


def _above(x: Node, bits: int) -> Node:
    return build.apply(Fn.SHIFT_RIGHT_ARITHMETIC if x.dtype.is_signed else Fn.SHIFT_RIGHT_LOGICAL, x, bits)


def _limb_count(known: Range, width: int) -> int:
    return max(1, -(-known.bits // width))


def _split(x: Node, known: Range, width: int) -> list[Node]:
    """Digits in base 2^width, lowest first. Only the last may be negative."""
    last = _limb_count(known, width) - 1
    lower = [build.apply(Fn.SHIFT_RIGHT_LOGICAL, x, place * width) for place in range(last)]
    return [*(build.and_(limb, (1 << width) - 1) for limb in lower), _above(x, last * width)]


def _combined(parts: Sequence[tuple[Node, int]]) -> Node:
    return reduce(build.add, [build.apply(Fn.SHIFT_LEFT, part, shift) for part, shift in parts])


def _again(node: Node, x: Node) -> Node:
    return Node(node.op, (x,), node.shape, x.dtype)


def expand_reduction(node: Node, known: Range) -> Node:
    """A sum, product, maximum or minimum of integers in `known`."""
    op, x, count = node.op, node.args[0], terms(node)
    assert isinstance(op, ops.Reduce | ops.ReduceWindow)
    if op.fn is Fn.ADD and count <= _LONGEST_SUM:
        width = (EXACT // count).bit_length() - 1
        return _combined([(_again(node, limb), i * width) for i, limb in enumerate(_split(x, known, width))])
    if isinstance(op, ops.ReduceWindow):
        return _window_by_doubling(op.fn, x, op.windows)
    if op.fn in (Fn.MAXIMUM, Fn.MINIMUM):
        return _extreme_by_digits(node, op)
    kept = [axis for axis in range(x.rank) if axis not in op.axes]
    rows = build.reshape(build.transpose(x, [*kept, *op.axes]), (node.size, count))
    half = -(-count // 2) if op.fn is Fn.ADD else 1 << (count - 1).bit_length() - 1
    rows = build.pad(rows, build.identity(op.fn, x.dtype), (0, 0), (0, 2 * half - count))
    halved = build.apply(op.fn, build.slice_axis(rows, 1, 0, half), build.slice_axis(rows, 1, half, 2 * half))
    return build.reshape(build.reduce(op.fn, halved, (1,)), node.shape)


def _extreme_by_digits(node: Node, op: ops.Reduce) -> Node:
    """Finds the best leading bits, and then the best trailing bits among the elements that have them."""
    x, width = node.args[0], 23
    mask, leading = (1 << width) - 1, _above(x, width)
    best = _again(node, leading)
    kept = [axis for axis in range(x.rank) if axis not in op.axes]
    tied = build.equal(leading, build.broadcast(best, x.shape, kept))
    trailing = _again(node, build.select(tied, build.and_(x, mask), 0 if op.fn is Fn.MAXIMUM else mask))
    return build.or_(build.apply(Fn.SHIFT_LEFT, best, width), trailing)


def padded(fn: Fn, x: Node, windows: Sequence[Window]) -> tuple[Node, list[Window]]:
    """Makes the padding of windows over the trailing axes explicit."""
    lead = [0] * (x.rank - len(windows))
    x = build.pad(x, build.identity(fn, x.dtype), lead + [w.low for w in windows], lead + [w.high for w in windows])
    return x, [replace(window, low=0, high=0) for window in windows]


def _window_by_doubling(fn: Fn, x: Node, windows: Sequence[Window]) -> Node:
    """Combines runs of 1, 2, 4... taps, one for each set bit of the window's size."""
    x, windows = padded(fn, x, windows)
    for axis, window in enumerate(windows):
        reach, start, runs = x.shape[axis] - window.span + 1, 0, []
        for place in range(window.size.bit_length()):
            if place:
                gap, extent = window.dilation << place - 1, x.shape[axis]
                x = build.apply(fn, build.slice_axis(x, axis, 0, extent - gap), build.slice_axis(x, axis, gap, extent))
            if window.size >> place & 1:
                runs.append(build.slice_axis(x, axis, start, start + reach, window.stride))
                start += window.dilation << place
        x = reduce(lambda a, b: build.apply(fn, a, b), runs)
    return x


def expand_contraction(node: Node, left_range: Range, right_range: Range) -> Node:
    """An integer `Dot` or `Conv`, as float ones on limbs short enough that no partial sum passes 2^24."""
    count = terms(node)
    if count > _LONGEST_CONTRACTION and count * left_range.magnitude * right_range.magnitude > EXACT:
        return _cut_dot(node) if isinstance(node.op, ops.Dot) else _cut_conv(node)
    budget = (EXACT // count).bit_length() - 1
    choices = [(first, min(budget - first, _WIDEST_FACTOR)) for first in range(1, min(budget, _WIDEST_FACTOR + 1))]
    widths = min(
        choices if count <= _LONGEST_CONTRACTION else [(_WIDEST_FACTOR, _WIDEST_FACTOR)],
        key=lambda pair: (_limb_count(left_range, pair[0]) * _limb_count(right_range, pair[1]), max(pair)),
    )
    left, right = (
        [build.convert(limb, DType.F16) for limb in _split(x, known, width)]
        for x, known, width in zip(node.args, (left_range, right_range), widths, strict=True)
    )
    products = [
        (build.convert(build.convert(Node(node.op, (a, b), node.shape, DType.F32), DType.S32), node.dtype), shift)
        for i, a in enumerate(left)
        for j, b in enumerate(right)
        if (shift := i * widths[0] + j * widths[1]) < node.dtype.bits
    ]
    return _combined(products)


def _cut_dot(node: Node) -> Node:
    """Turns stretches of the summed axis into batches."""
    left, right = node.args
    (batch, m, k), n = left.shape, right.shape[2]
    pieces = -(-k // _LONGEST_CONTRACTION)
    length = -(-k // pieces)
    left = build.reshape(build.pad(left, 0, (0, 0, 0), (0, 0, pieces * length - k)), (batch, m, pieces, length))
    right = build.reshape(build.pad(right, 0, (0, 0, 0), (0, pieces * length - k, 0)), (batch, pieces, length, n))
    return build.reduce(Fn.ADD, build.dot_general(left, right, ((3,), (2,)), ((0, 2), (0, 1)), node.dtype), (1,))


def _cut_conv(node: Node) -> Node:
    """Adds two convolutions, each over half of the channels or of the taps."""
    op, (image, filters) = node.op, node.args
    assert isinstance(op, ops.Conv)
    axis = max(range(1, filters.rank), key=filters.shape.__getitem__)
    extent = filters.shape[axis]
    image, windows = padded(Fn.ADD, image, op.windows)
    batch, _, *space = image.shape
    halves = []
    for start, stop in ((0, extent // 2), (extent // 2, extent)):
        if axis == 1:
            grouped = build.reshape(image, (batch, op.groups, extent, *space))
            part = build.reshape(build.slice_axis(grouped, 2, start, stop), (batch, op.groups * (stop - start), *space))
        else:
            gap = windows[axis - 2].dilation
            part = build.slice_axis(image, axis, start * gap, image.shape[axis] - (extent - stop) * gap)
            windows[axis - 2] = replace(windows[axis - 2], size=stop - start)
        halves.append(build.conv(part, build.slice_axis(filters, axis, start, stop), windows, op.groups, node.dtype))
    return build.add(*halves)
