"""Ops that never mix the positions along an axis whose size varies, or that do so only by a sum of products."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ranvier.frontends.torch.bounded.padded import (
    ELEMENTWISE,
    Padded,
    Size,
    Use,
    bounds,
    common,
    handles,
    plain,
    valid,
)
from ranvier.frontends.torch.registry import aten

_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)
_NOT_DEFINED_EVERYWHERE = (
    *_DIVISIONS,
    *(aten.reciprocal, aten.pow, aten.sqrt, aten.rsqrt),
    *(
        aten.log,
        aten.log2,
        aten.log10,
        aten.log1p,
        aten.logit,
        aten.xlogy,
        aten.asin,
        aten.acos,
        aten.acosh,
        aten.atanh,
    ),
)
"""They get 1 in the padding, so that it fails no check and makes no NaN, which the chip would report."""


@handles(ELEMENTWISE, aten._to_copy, aten.copy.default, aten.fill, aten.zero, aten.masked_fill, aten.floor_divide)
@handles(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like)
@handles(aten.native_dropout, aten.native_dropout_backward, aten.bernoulli.p, aten.hardswish, aten.leaky_relu)
def elementwise(use: Use, *args: Any, **kwargs: Any) -> Any:
    sizes = common([x for x in args if isinstance(x, Padded)])
    if use.op is aten.copy.default and list(bounds(sizes)) != list(bounds(use.sizes)):
        return NotImplemented  # It fits only if the size that varies is 1.

    def prepared(x: Padded) -> Padded:
        is_risky = x.varies() and use.op.overloadpacket in _NOT_DEFINED_EVERYWHERE
        return Padded.whole(x.spread(sizes).filled(1) if is_risky else x.aligned(sizes))

    operands = [prepared(x) if isinstance(x, Padded) else x for x in args]
    is_whole = not (use.dtype.is_floating_point or use.dtype.is_complex)
    if use.op.overloadpacket in _DIVISIONS and is_whole and any(size.varies for size in sizes):
        # An empty selection divides by nothing, so even a divisor of zero fails no check.
        dividend, divisor = plain(operands[:2])
        if isinstance(divisor, Tensor) or divisor == 0:
            return use.op.overloadpacket(dividend, torch.where(valid(sizes).any(), divisor, 1), **kwargs)
    return use(*operands, **kwargs)


@handles(aten.empty.memory_format, aten.zeros.default, aten.ones.default, aten.full.default)
@handles(aten.rand.default, aten.randn.default)
def factory(use: Use, _: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    return use(bounds(use.sizes), *args, **kwargs)


@handles(aten.new_empty, aten.new_zeros, aten.new_empty_strided, aten.empty_strided, aten.empty_permuted)
def zeros(use: Use, *_: Any, **__: Any) -> Tensor:
    return torch.zeros(bounds(use.sizes), dtype=use.dtype)


@handles(aten.new_ones, aten.new_full)
def new_full(use: Use, _: Padded, __: Sequence[Any], value: Any = 1, **___: Any) -> Tensor:
    return torch.full(bounds(use.sizes), plain(value), dtype=use.dtype)


@handles(aten.arange.default, aten.arange.start, aten.arange.start_step)
def arange(use: Use, *args: Any, **_: Any) -> Any:
    start, step = args[0] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
    if not all(isinstance(x, int | Size) for x in (start, step)):
        return NotImplemented
    return (Size.of(start).value + torch.arange(use.sizes[0].bound) * Size.of(step).value).to(use.dtype)


@handles(aten.permute, aten.transpose.int, aten.t, aten.tril, aten.triu, aten.view_as_real, aten.view_as_complex)
@handles(aten._conj_physical, aten.view.dtype, aten.diagonal.default)
def by_position(use: Use, *args: Any, **kwargs: Any) -> Any:
    return use(*args, **kwargs)


def _along_first(leading: int | None, use: Use, x: Padded, *args: Any, **kwargs: Any) -> Any:
    """Only the first operand may vary, and only along its `leading` axes, counted as a slice's end is."""
    others = [each for each in args if isinstance(each, Padded)]
    if x.varies(range(x.rank)[leading:] if leading else ()) or any(each.varies() for each in others):
        return NotImplemented
    return use(x, *args, **kwargs)


handles(
    *(aten.max_pool2d_with_indices, aten.avg_pool2d, aten._adaptive_avg_pool2d, aten.adaptive_max_pool2d),
    *(aten.max_pool3d_with_indices, aten.avg_pool3d, aten._adaptive_avg_pool3d, aten.pixel_shuffle, aten.im2col),
    *(aten.upsample_nearest1d.default, aten.upsample_nearest2d.default, aten.upsample_linear1d.default),
    *(aten.upsample_bilinear2d.default, aten.upsample_bicubic2d.default),
    *(aten.reflection_pad1d, aten.reflection_pad2d, aten.replication_pad1d, aten.replication_pad2d),
)(partial(_along_first, 1))
handles(aten.linear.default)(partial(_along_first, -1))
handles(aten._native_batch_norm_legit_no_training, aten.bucketize.Tensor)(partial(_along_first, None))


@handles(aten.native_layer_norm.default)
def layer_norm(use: Use, x: Padded, shape: Sequence[Any], *args: Any) -> Any:
    return _along_first(-len(shape), use, x, shape, *args)


@handles(aten.native_group_norm.default)
def group_norm(use: Use, x: Padded, weight: Any, bias: Any, _: Any, *args: Any) -> Any:
    return _along_first(1, use, x, weight, bias, x.sizes[0].bound, *args)


@handles(aten._cdist_forward.default)
def distances(use: Use, left: Padded, right: Padded, *args: Any) -> Any:
    is_by_rows = not any(x.varies(set(range(x.rank)) - {x.rank - 2}) for x in (left, right))
    return use(left, right, *args) if is_by_rows else NotImplemented


@handles(aten.searchsorted.Tensor)
def search(use: Use, boundaries: Padded, values: Padded, **options: Any) -> Any:
    return NotImplemented if boundaries.varies() or boundaries.rank != 1 else use(boundaries, values, **options)


@handles(aten.eye.default, aten.eye.m)
def identity(use: Use, *_: Any, **__: Any) -> Tensor:
    rows, columns = bounds(use.sizes)
    return torch.eye(rows, columns, dtype=use.dtype)


@handles(aten.one_hot)
def one_hot(use: Use, index: Padded, classes: Any) -> Any:
    return use.op(index.filled(0), classes) if isinstance(classes, int) and classes > 0 else NotImplemented


@handles(aten.constant_pad_nd)
def pad(use: Use, x: Padded, widths: Sequence[Any], value: Any) -> Any:
    if not all(isinstance(width, int) for width in widths[::2]) or isinstance(value, Size | Tensor):
        return NotImplemented
    ends = []
    for axis, before in zip(reversed(range(x.rank)), widths[::2], strict=False):
        ends += [before, use.sizes[axis].bound - x.sizes[axis].bound - before]
    return torch.constant_pad_nd(x.filled(value), ends, value)


@handles(aten.convolution.default)
def convolution(use: Use, x: Padded, weight: Padded, *args: Any) -> Any:
    if weight.varies() or x.varies([1]):
        return NotImplemented
    return use(Padded.whole(x.filled(0, range(2, x.rank))), weight, *args)


@handles(aten.convolution_backward.default)
def convolution_gradients(use: Use, gradient: Padded, x: Padded, weight: Padded, *args: Any) -> Any:
    if weight.varies() or x.varies(range(1, x.rank)):
        return NotImplemented
    gradient = gradient.spread([x.sizes[0], *gradient.sizes[1:]])
    return use(Padded.whole(gradient.filled(0)), Padded.whole(x.filled(0)), weight, *args)


def _factors(left: Padded, right: Padded) -> list[Padded]:
    summed = max(right.rank - 2, 0)
    right = right.spread([*left.sizes[:summed], left.sizes[-1], *right.sizes[summed + 1 :]])
    return [Padded.whole(left.filled(0, [left.rank - 1])), Padded.whole(right.filled(0, [summed]))]


@handles(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def matmul(use: Use, left: Padded, right: Padded) -> Any:
    return use(*_factors(left, right))


@handles(aten.addmm.default, aten.baddbmm.default)
def matmul_and_add(use: Use, bias: Padded, left: Padded, right: Padded, **scales: Any) -> Any:
    return use(Padded.whole(bias.aligned([*left.sizes[:-1], right.sizes[-1]])), *_factors(left, right), **scales)


@handles(aten._assert_async)
def assertion(use: Use, condition: Padded, *message: str) -> None:
    use.op(condition.filled(1).all(), *message)
