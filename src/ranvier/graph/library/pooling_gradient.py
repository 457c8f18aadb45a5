"""The gradient of a maximum over small overlapping windows, tap by tap, so that each step runs along whole rows."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from ranvier.base.affine import ceil_div, row_major
from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph.ir import Node
from ranvier.graph.library.common import is_nan, ramp, scaled, total
from ranvier.graph.library.pooling import pool
from ranvier.graph.ops import Fn, Window

_TAPS_MAX = 27


def is_small_and_overlapping(x: Node, windows: Sequence[Window]) -> bool:
    is_plain = all(w.dilation == 1 and w.stride <= w.size and 0 <= w.low < w.size for w in windows)
    overlaps = any(w.stride < w.size for w in windows)
    return is_plain and overlaps and x.size > 0 and x.dtype.is_float and math.prod(w.size for w in windows) <= _TAPS_MAX


def max_pool_gradient(x: Node, gradient: Node, windows: Sequence[Window]) -> Node:
    """As PyTorch's: each window's goes to its last NaN, or else to the first of its largest elements."""
    places = row_major([w.size for w in windows])
    # Along each axis, padded element `cell * stride + phase` is a tap of window `cell` and of a few before it.
    cells = [ceil_div(w.low + extent, w.stride) for w, extent in zip(windows, x.shape, strict=True)]
    lows, highs = [(w.size - 1) // w.stride for w in windows], list(map(operator.sub, cells, gradient.shape))
    labels, offered = b.pad(_chosen_taps(x, windows), -1, lows, highs), b.pad(gradient, 0, lows, highs)

    def term(tap: Sequence[int]) -> Node:
        starts = [low - place // w.stride for low, place, w in zip(lows, tap, windows, strict=True)]
        label, share = (b.slice_(each, starts, list(map(operator.add, starts, cells))) for each in (labels, offered))
        return b.select(b.equal(label, sum(map(operator.mul, tap, places))), share, 0)

    def part(phases: Sequence[int]) -> Node:
        """[*phases, *cells], for these phases of the first axes and all those of the others."""
        axis = len(phases)
        if axis < len(windows):
            return b.concatenate([part([*phases, phase]) for phase in range(windows[axis].stride)], axis)
        taps = itertools.product(*(range(phase, w.size, w.stride) for phase, w in zip(phases, windows, strict=True)))
        summed = functools.reduce(b.add, (b.convert(term(tap), DType.F32) for tap in taps))
        return b.reshape(b.convert(summed, gradient.dtype), [*[1] * x.rank, *cells])

    interleaved = b.transpose(part([]), [each for axis in range(x.rank) for each in (x.rank + axis, axis)])
    padded = b.reshape(interleaved, [count * w.stride for count, w in zip(cells, windows, strict=True)])
    return b.slice_(padded, [w.low for w in windows], [w.low + n for w, n in zip(windows, x.shape, strict=True)])


def _chosen_taps(x: Node, windows: Sequence[Window]) -> Node:
    """Each tap bids a number if it holds the maximum or a NaN, and the highest bid names the tap."""
    largest, sizes = pool(Fn.MAXIMUM, x, windows), [w.size for w in windows]
    padded = b.pad(x, -math.inf, [w.low for w in windows], [max(0, w.high) for w in windows])
    count, bids = math.prod(sizes), []
    for number, tap in enumerate(itertools.product(*map(range, sizes))):
        stops = [start + (n - 1) * w.stride + 1 for start, n, w in zip(tap, largest.shape, windows, strict=True)]
        element = b.slice_(padded, tap, stops, [w.stride for w in windows])
        bids.append(b.multiply(b.convert(b.equal(element, largest), DType.F32), count - number))
        bids.append(b.multiply(b.convert(is_nan(element), DType.F32), count + number))
    chosen = b.apply(Fn.ABS, b.subtract(functools.reduce(b.maximum, bids), count))
    if not any(w.low for w in windows):
        return chosen
    # Padding ties with an element of -inf. The first real tap then wins.
    axes = zip(range(x.rank), windows, largest.shape, row_major(sizes), strict=True)
    skipped = [
        scaled(b.maximum(b.subtract(w.low, scaled(ramp(x.rank, a, n), w.stride)), 0), step)
        for a, w, n, step in axes
        if w.low
    ]
    return b.select(b.equal(largest, -math.inf), b.convert(total(skipped), DType.F32), chosen)
