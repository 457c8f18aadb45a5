"""Ops that look along an axis. Its padding is given a value that cannot change the result."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ranvier.frontends.torch.bounded.movement import flattened, taken
from ranvier.frontends.torch.bounded.padded import Padded, Size, Use, check, handles, product
from ranvier.frontends.torch.registry import at_least_float32, aten


def _lowest(dtype: torch.dtype) -> Any:
    return -math.inf if dtype.is_floating_point else False if dtype is torch.bool else torch.iinfo(dtype).min


def _highest(dtype: torch.dtype) -> Any:
    return math.inf if dtype.is_floating_point else True if dtype is torch.bool else torch.iinfo(dtype).max


def _axes(use: Use, x: Padded, args: Sequence[Any], kwargs: dict[str, Any]) -> list[int]:
    names = [argument.name for argument in use.op._schema.arguments[1:]]
    return x.axes((dict(zip(names, args, strict=False)) | kwargs).get("dim"))


def _count(x: Padded, axes: Sequence[int]) -> Any:
    return product([x.sizes[axis] for axis in axes]).value


def _masked(fill: Callable[[torch.dtype], Any], use: Use, x: Padded, *args: Any, **kwargs: Any) -> Any:
    return use(Padded.whole(x.filled(fill(x.values.dtype), _axes(use, x, args, kwargs))), *args, **kwargs)


def _extreme(fill: Callable[[torch.dtype], Any], use: Use, x: Padded, *args: Any, **kwargs: Any) -> Any:
    """Of equal values the earliest is taken, which is never padding."""
    axes = _axes(use, x, args, kwargs)
    check(_count(x, axes) > 0, "it needs at least one element, and has none")
    if len(axes) > 1 and use.op.overloadpacket in (aten.argmax, aten.argmin):
        return _masked(fill, use, flattened(x), None, False).reshape([1] * len(use.sizes))
    return _masked(fill, use, x, *args, **kwargs)


handles(aten.sum, aten.nansum, aten.any, aten.count_nonzero)(partial(_masked, lambda _: 0))
handles(aten.prod, aten.all)(partial(_masked, lambda _: 1))
handles(aten.amax, aten.max.default, aten.max.dim, aten.argmax)(partial(_extreme, _lowest))
handles(aten.amin, aten.min.default, aten.min.dim, aten.argmin)(partial(_extreme, _highest))


@handles(aten.cumsum, aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp, aten._logcumsumexp)
def cumulative(use: Use, *args: Any, **kwargs: Any) -> Any:
    """The padding comes last, so it reaches only padding."""
    return use(*args, **kwargs)


@handles(aten._softmax, aten._log_softmax, aten._safe_softmax)
def softmax(use: Use, x: Padded, dim: int, *args: Any) -> Any:
    """An empty row keeps one element of its padding, so that no NaN is made."""
    return _masked(_lowest, use, x.never_empty(), dim, *args)


@handles(aten.logsumexp.default)
def logsumexp(use: Use, x: Padded, *args: Any) -> Any:
    return _masked(_lowest, use, Padded(x.values.to(use.dtype), x.sizes), *args)


@handles(aten.linalg_vector_norm.default)
def norm(use: Use, x: Padded, order: float, *args: Any, **kwargs: Any) -> Any:
    return _masked(lambda _: math.inf if order < 0 else 0, use, x, order, *args, **kwargs)


@handles(aten.mean.default, aten.mean.dim)
def mean(use: Use, x: Padded, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    axes, values = x.axes(dim), x.values.to(use.dtype)
    wide = Padded(values if values.is_complex() else at_least_float32(values), x.sizes)
    total: Tensor = wide.filled(0, axes).sum(axes, keepdim) / _count(x, axes)
    return total.to(use.dtype)


@handles(aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction)
def spread(use: Use, x: Padded, dim: Any, *, correction: float | None, keepdim: bool) -> Any:
    if x.values.is_complex():
        return NotImplemented
    axes, values = x.axes(dim), at_least_float32(x.values)
    count = torch.as_tensor(_count(x, axes))
    centre = Padded(values, x.sizes).filled(0, axes).sum(axes, True) / count
    squares = Padded(values - centre, x.sizes).filled(0, axes).square().sum(axes, keepdim)
    result = squares / (count - (1 if correction is None else correction)).clamp(min=0)
    result = (result.sqrt() if use.op.overloadpacket in (aten.std, aten.std_mean) else result).to(use.dtype)
    return result if len(use.op._schema.returns) == 1 else (result, centre.reshape(result.shape).to(use.dtype))


def ordered(x: Padded, axis: int, *, descending: bool = False) -> tuple[Tensor, Tensor]:
    """A stable sort. NaN counts as the largest value."""
    dtype = x.values.dtype
    last = _lowest(dtype) if descending else math.nan if dtype.is_floating_point else _highest(dtype)
    values, order = x.filled(last, [axis]).sort(dim=axis, descending=descending, stable=True)
    return values, order


@handles(aten.sort.default, aten.sort.stable)
def sort(use: Use, x: Padded, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return ordered(x, dim % x.rank, descending=descending)


@handles(aten.topk.default)
def top_k(use: Use, x: Padded, k: int | Size, dim: int, largest: bool, _: bool) -> Any:
    axis, dtype = dim % x.rank, x.values.dtype
    check(Size.of(k).value <= x.sizes[axis].value, "k is larger than the number of elements")
    last = _lowest(dtype) if largest else math.nan if dtype.is_floating_point else _highest(dtype)
    return x.filled(last, [axis]).topk(min(use.sizes[axis].bound, x.sizes[axis].bound), axis, largest)


@handles(aten.median.default, aten.median.dim)
def median(use: Use, x: Padded, dim: int | None = None, keepdim: bool = False) -> Any:
    source, axis = (flattened(x), 0) if dim is None else (x, dim % x.rank)
    if not source.varies([axis]):
        return use(x, dim, keepdim)
    count = source.sizes[axis].value
    values, order = (taken(each, axis, ((count - 1) // 2)[None]) for each in ordered(source, axis))
    has_nan, first_nan = source.filled(0, [axis]).isnan().max(axis, keepdim=True)
    if use.dtype.is_floating_point:
        values, order = values.masked_fill(has_nan | (count == 0), math.nan), torch.where(has_nan, first_nan, order)
    if dim is not None or not use.dtype.is_floating_point:
        check(count > 0, "it needs at least one element, and has none")
    return values.reshape(()) if dim is None else [x if keepdim else x.squeeze(axis) for x in (values, order)]


@handles(aten.kthvalue.default)
def kth_smallest(use: Use, x: Padded, k: Any, dim: int, keepdim: bool) -> Any:
    axis, place = dim % x.rank, torch.as_tensor(Size.of(k).value - 1)
    check((place >= 0) & (place < x.sizes[axis].value), "k is larger than the number of elements")
    found = [taken(each, axis, place[None]) for each in ordered(x, axis)]
    return found if keepdim else [each.squeeze(axis) for each in found]


@handles(aten.histc.default)
def histogram(use: Use, x: Padded, bins: int, low: float, high: float) -> Any:
    """What lies outside the range is not counted."""
    return use(Padded.whole(x.filled(high + abs(high) + 1)), bins, low, high) if low < high else NotImplemented


@handles(aten.isin.Tensor_Tensor)
def is_in(use: Use, x: Padded, others: Padded, *, assume_unique: bool, invert: bool) -> Tensor:
    others = flattened(others)
    matches = Padded(x.values[..., None] == others.values, [*x.sizes, *others.sizes])
    return matches.filled(False, [x.rank]).any(-1) ^ invert
