"""Pooling."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ranvier.base.dtypes import Array, DType
from ranvier.frontends.torch.registry import Call, along, aten, per_axis, rule, widened
from ranvier.frontends.torch.rules.reductions import exact_mean
from ranvier.graph import build, library
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn, Window

Sizes = Sequence[int]


def pool_windows(
    shape: Sizes, pooled: Sizes, count: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)
) -> list[Window]:
    """One window for each axis, of which the last `count` pool. High padding gives `ceil_mode` its last window."""
    windows = [Window()] * (len(shape) - count)
    settings = (per_axis(values, count) for values in (kernel, stride or kernel, dilation, padding))
    for extent, positions, size, step, gap, low in zip(shape[-count:], pooled[-count:], *settings, strict=True):
        reach = (positions - 1) * step + (size - 1) * gap + 1
        windows.append(Window(size, step, gap, low, max(0, reach - low - extent)))
    return windows


def max_pool(count: int, call: Call, x: Node, *settings: Any) -> Node | tuple[Node, Node]:
    windows = pool_windows(x.shape, call.shape, count, *settings[:4])
    pooled = library.pool(Fn.MAXIMUM, x, windows)
    if not isinstance(call.node.meta["val"], tuple | list):
        return pooled
    return pooled, library.window_argmax(x, windows, range(x.rank - count, x.rank))


def average_pool(
    count: int,
    call: Call,
    x: Node,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Any:
    if not x.dtype.is_float:
        return NotImplemented
    windows = pool_windows(x.shape, call.shape, count, kernel, stride, padding)
    sums = library.pool(Fn.ADD, widened(x), windows)
    return build.divide(sums, window_sizes(x.shape[-count:], windows[-count:], count_padding, divisor, sums.dtype))


def window_sizes(
    extents: Sizes, windows: Sequence[Window], count_padding: bool, divisor: int | None, dtype: DType
) -> Node:
    """What each window's sum is divided by."""
    if divisor:
        return build.scalar(divisor, dtype)
    sizes = np.ones(())
    for extent, window in zip(extents, windows, strict=True):
        starts = np.arange(window.positions(extent)) * window.stride - window.low
        margin = window.low if count_padding else 0
        covered = np.minimum(starts + window.size, extent + margin) - np.maximum(starts, -margin)
        sizes = np.multiply.outer(sizes, covered[:1] if np.all(covered == covered[0]) else covered)
    return build.constant(sizes.astype(dtype.numpy))


for _count, _targets in {
    1: (aten.max_pool1d,),
    2: (aten.max_pool2d, aten.max_pool2d_with_indices),
    3: (aten.max_pool3d, aten.max_pool3d_with_indices),
}.items():
    rule(*_targets)(partial(max_pool, _count))
rule(aten.avg_pool2d)(partial(average_pool, 2))
rule(aten.avg_pool3d)(partial(average_pool, 3))


def _adaptive_windows(extent: int, positions: int) -> tuple[Array, Array]:
    """The elements of each window, with the last repeated to make them all one length; and their true lengths."""
    steps = np.arange(positions)
    starts, stops = steps * extent // positions, -(-(steps + 1) * extent // positions)
    lengths = stops - starts
    return np.minimum(starts[:, None] + np.arange(lengths.max()), stops[:, None] - 1).astype(np.int32), lengths


def _split_into_windows(x: Node, axis: int, positions: int) -> Node:
    """Replaces `axis` with two: which window, and where in it."""
    extent = x.shape[axis]
    if extent % positions == 0:
        return build.reshape(x, (*x.shape[:axis], positions, extent // positions, *x.shape[axis + 1 :]))
    return library.take(x, build.constant(_adaptive_windows(extent, positions)[0]), axis)


@rule(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_average_pool(call: Call, x: Node, sizes: Sizes) -> Node:
    x = widened(x)
    if 0 in call.shape:
        return x
    for axis in range(x.rank - len(sizes), x.rank):
        lengths = _adaptive_windows(x.shape[axis], call.shape[axis])[1].astype(np.int32)
        split = _split_into_windows(x, axis, call.shape[axis])
        if np.all(lengths == lengths[0]):
            means = exact_mean(split, [axis + 1])
        else:
            length = build.broadcast(build.constant(lengths), split.shape, [axis])
            inside = build.select(build.less(build.iota(split.shape, axis + 1), length), split, 0)
            sums = build.reduce(Fn.ADD, inside, [axis + 1])
            means = build.divide(sums, along(build.constant(lengths), sums, axis))
        x = build.reshape(means, (*call.shape[: axis + 1], *x.shape[axis + 1 :]))
    return x


@rule(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(call: Call, x: Node, sizes: Sizes) -> tuple[Node, Node]:
    if 0 in call.shape:
        return x, x
    lead = x.rank - len(sizes)

    def by_window(tensor: Node) -> Node:
        for axis in reversed(range(lead, x.rank)):
            tensor = _split_into_windows(tensor, axis, call.shape[axis])
        order = [*range(lead), *range(lead, tensor.rank, 2), *range(lead + 1, tensor.rank, 2)]
        return build.reshape(build.transpose(tensor, order), (*call.shape, math.prod(tensor.shape[lead + 1 :: 2])))

    space = x.shape[lead:]
    positions = build.broadcast_to(build.reshape(build.iota([math.prod(space)], 0, DType.S32), space), x.shape)
    values, chosen = library.arg_extreme(Fn.MAXIMUM, by_window(x), x.rank)
    return values, library.take_along(by_window(positions), build.reshape(chosen, (*call.shape, 1)), x.rank)
