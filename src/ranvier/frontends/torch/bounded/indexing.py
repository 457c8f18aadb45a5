"""Gathers and scatters. An index in the padding reads element 0, and writes to an extra element that is cut off."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.frontends.torch.bounded.movement import flattened, taken
from ranvier.frontends.torch.bounded.padded import (
    Padded,
    Size,
    Sizes,
    Use,
    bounds,
    check,
    common,
    fitted,
    handles,
    valid,
    with_size,
)
from ranvier.frontends.torch.registry import aten

Indices = Sequence[Padded | None]


def _checked(index: Padded, size: Size, *, wraps: bool = False) -> Tensor:
    """Counted from the start, and 0 in the padding."""
    values = index.values.long()
    values = torch.where(values < 0, values + size.value, values) if wraps else values
    check(((values >= 0) & (values < size.value)) | ~valid(index.sizes), "an index is out of range")
    return Padded(values.clamp(0, size.bound - 1), index.sizes).filled(0)


def _for_reading(index: Padded, size: Size, *, wraps: bool = False) -> Tensor:
    return _checked(index, size, wraps=wraps) if size.varies else index.filled(0)


def _for_writing(index: Padded, size: Size, *, wraps: bool = False) -> Tensor:
    return Padded(_checked(index, size, wraps=wraps), index.sizes).filled(size.bound)


def _cleared(use: Use, gathered: Tensor) -> Tensor:
    """What the model has left out may be Inf, of which later ops would make NaN."""
    return Padded(fitted(gathered, bounds(use.sizes)), use.sizes).filled(0)


def _with_extra(x: Padded, axis: int) -> Tensor:
    return fitted(x.values, bounds(with_size(x.sizes, axis, Size.of(x.sizes[axis].bound + 1))))


def _given(indices: Indices) -> dict[int, Padded] | None:
    """By axis. The recorder has turned masks into positions."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    return None if any(index.values.dtype in (torch.bool, torch.uint8) for index in given.values()) else given


@handles(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(use: Use, x: Padded, indices: Indices) -> Any:
    if (given := _given(indices)) is None:
        return NotImplemented
    sizes = common(list(given.values()))
    points = {axis: _for_reading(each.spread(sizes), x.sizes[axis], wraps=True) for axis, each in given.items()}
    return _cleared(use, aten.index(x.values, list(map(points.get, range(len(indices))))))


@handles(aten.index_put.default, aten._unsafe_index_put)
def index_put(use: Use, x: Padded, indices: Indices, values: Padded, accumulate: bool) -> Any:
    if (given := _given(indices)) is None:
        return NotImplemented
    sizes, first = common(list(given.values())), min(given)
    points = {
        axis: (_for_writing if axis == first else _for_reading)(each.spread(sizes), x.sizes[axis], wraps=True)
        for axis, each in given.items()
    }
    others = [size for axis, size in enumerate(x.sizes) if axis not in given]
    before = first if max(given) - first == len(given) - 1 else 0
    updates = values.aligned([*others[:before], *sizes, *others[before:]])
    return aten.index_put(_with_extra(x, first), list(map(points.get, range(len(indices)))), updates, accumulate)


@handles(aten.index_select.default)
def index_select(use: Use, x: Padded, dim: int, index: Padded) -> Tensor:
    return _cleared(use, x.values.index_select(dim, _for_reading(index, x.sizes[dim])))


@handles(aten.embedding.default)
def embedding(use: Use, table: Padded, index: Padded, *_: Any) -> Tensor:
    return torch.embedding(table.values, _for_reading(index, table.sizes[0]))


@handles(aten.index_add.default)
def index_add(use: Use, x: Padded, dim: int, index: Padded, source: Padded, **alpha: Any) -> Any:
    axis, index = dim % x.rank, flattened(index)
    rows = source.spread(with_size(x.sizes, axis, index.sizes[0])).filled(0, [axis])
    return use(x, axis, Padded.whole(_for_reading(index, x.sizes[axis])), Padded.whole(rows), **alpha)


@handles(aten.index_copy.default, aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def write_slices(use: Use, x: Padded, dim: int, index: Padded, source: Any) -> Any:
    axis, index, is_fill = dim % x.rank, flattened(index), use.op.overloadpacket is aten.index_fill
    places = _for_writing(index, x.sizes[axis], wraps=is_fill)
    source = source if is_fill else source.spread(with_size(x.sizes, axis, index.sizes[0]))
    return use(Padded.whole(_with_extra(x, axis)), axis, Padded.whole(places), source)


@handles(aten.masked_scatter.default)
def masked_scatter(use: Use, x: Padded, mask: Padded, source: Padded) -> Tensor:
    chosen, source = mask.spread(use.sizes).filled(False), flattened(source)
    check(chosen.sum() <= source.sizes[0].value, "the source has fewer elements than the mask selects")
    spread = taken(source.values, 0, chosen.flatten().cumsum(0) - 1).view(chosen.shape)
    return torch.where(chosen, spread, x.aligned(use.sizes))


def _within(index: Padded, sizes: Sizes, axis: int | None) -> Padded:
    """Along each axis but one, an index may be shorter than the tensor, and so its padding must be too."""
    kept = list(index.sizes)
    for each, (own, size) in enumerate(zip(index.sizes, sizes, strict=True)):
        if each != axis and not own.is_same(size):
            check(own.value <= size.value, "the index is larger than the tensor")
            kept[each] = Size(own.value, min(own.bound, size.bound))
    return Padded(fitted(index.values, bounds(kept)), kept)


@handles(aten.gather.default)
def gather(use: Use, x: Padded, dim: int, index: Padded, **_: Any) -> Tensor:
    axis = dim % x.rank
    return x.values.gather(axis, _for_reading(_within(index, x.sizes, axis), x.sizes[axis]))


@handles(aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.scatter_reduce.two)
def scatter(use: Use, x: Padded, dim: int, index: Padded, source: Any, *args: Any, **kwargs: Any) -> Any:
    axis = dim % x.rank
    index = _within(index, x.sizes, axis)
    index = _within(index, source.sizes, None) if isinstance(source, Padded) else index
    places = Padded.whole(_for_writing(index, x.sizes[axis]))
    return use(Padded.whole(_with_extra(x, axis)), axis, places, source, *args, **kwargs)
