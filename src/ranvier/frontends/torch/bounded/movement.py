"""Reshapes, slices and joins. Each must leave the padding at the end of its axis."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.frontends.torch.bounded.padded import (
    ONE,
    Padded,
    Size,
    Sizes,
    Use,
    bounds,
    check,
    common,
    fitted,
    handles,
    positions,
    product,
    valid,
    with_size,
)
from ranvier.frontends.torch.registry import aten

_MOST_COMPARISONS = 1 << 20
"""Up to here, comparing every place with every rank costs less than a scatter of single elements."""


def taken(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """An index that is out of range stands for padding."""
    return x.index_select(axis, index.clamp(0, x.shape[axis] - 1))


def true_positions(mask: Tensor, bound: int) -> Tensor:
    """Where the first `bound` true elements of a vector are. The rest of the result is in range too."""
    counts = mask.cumsum(0)
    if len(mask) * bound <= _MOST_COMPARISONS:
        return (counts <= torch.arange(bound)[:, None]).sum(1).clamp(max=len(mask) - 1)
    places = torch.where(mask, counts - 1, bound).clamp(0, bound)
    found = torch.zeros(bound + 1, dtype=torch.int32).index_put([places], torch.arange(len(mask), dtype=torch.int32))
    return found[:bound].clamp(0, len(mask) - 1).long()


def reshaped(x: Padded, sizes: Sizes) -> Padded:
    """The axes that change become one, and then the new ones. That is free if only the outermost of them varies."""
    old, new = ([size for size in each if not size.is_same(ONE)] for each in (x.sizes, sizes))
    before: list[Size] = []
    after: list[Size] = []
    values = x.values
    for end, kept in (0, before), (-1, after):
        while old and new and old[end].is_same(new[end]):
            kept.append(new.pop(end))
            old.pop(end)
    values = values.reshape(product(before).bound, product(old).bound, product(after).bound)
    if any(size.varies for size in old[1:]):
        values = taken(values, 1, true_positions(valid(old).expand(bounds(old)).flatten(), values.shape[1]))
    if any(size.varies for size in new[1:]):
        index = torch.zeros((), dtype=torch.int64)
        for axis, size in enumerate(new):
            index = index * size.value + positions(size.bound, axis, len(new))
        values = taken(values, 1, index.flatten())
    return Padded(fitted(values, [len(values), product(new).bound, values.shape[2]]).reshape(bounds(sizes)), sizes)


def flattened(x: Padded) -> Padded:
    return reshaped(x, [product(x.sizes)])


@handles(aten.view.default, aten.reshape_as, aten.unsqueeze, aten.view_copy.default)
def reshape(use: Use, x: Padded, *_: Any) -> Tensor:
    return reshaped(x, use.sizes).values


@handles(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(use: Use, x: Padded, dims: Any = None) -> Tensor:
    for axis in x.axes(dims):
        if x.sizes[axis].varies and any(x.sizes[axis].is_same(size) for size in use.sizes):
            problem = "squeeze would drop an axis whose size depends on data, and is 1 only by chance"
            check(x.sizes[axis].value != 1, f"{problem}. Name another axis to squeeze")
    return reshaped(x, use.sizes).values


@handles(aten.expand)
def expand(use: Use, x: Padded, *_: Any, **__: Any) -> Tensor:
    return x.spread(use.sizes).values


@handles(aten.repeat)
def repeat(use: Use, x: Padded, counts: Sequence[int | Size]) -> Tensor:
    sizes = [*[ONE] * (len(counts) - x.rank), *x.sizes]
    spaced = reshaped(x, [each for size in sizes for each in (ONE, size)])
    copies = spaced.spread([each for count, size in zip(counts, sizes, strict=True) for each in (Size.of(count), size)])
    return reshaped(copies, use.sizes).values


@handles(aten.stack.default)
def stack(use: Use, parts: Sequence[Padded], dim: int) -> Tensor:
    sizes = common(parts)
    return torch.stack([x.aligned(sizes) for x in parts], dim)


@handles(aten.cat.default)
def concatenate(use: Use, parts: Sequence[Padded], dim: int) -> Any:
    axis = dim % len(use.sizes)
    if any(x.rank != len(use.sizes) and x.values.numel() for x in parts):
        return NotImplemented
    parts = [x for x in parts if x.values.numel()]
    joined = torch.cat([x.aligned(with_size(use.sizes, axis, x.sizes[axis])) for x in parts], axis).to(use.dtype)
    if not any(x.sizes[axis].varies for x in parts[:-1]):
        return joined
    index = places = torch.arange(use.sizes[axis].bound)
    end = 0
    for size in (x.sizes[axis] for x in parts[:-1]):
        end = end + size.value
        if size.varies:
            index = index + (places >= end) * (size.bound - size.value)
    return taken(joined, axis, index)


@handles(aten.flip)
def flip(use: Use, x: Padded, dims: Sequence[int]) -> Tensor:
    values = x.values
    for axis in x.axes(dims) if dims else ():
        size = x.sizes[axis]
        values = taken(values, axis, size.value - 1 - torch.arange(size.bound)) if size.varies else values.flip(axis)
    return values


@handles(aten.roll)
def roll(use: Use, x: Padded, shifts: Sequence[int | Size], dims: Sequence[int]) -> Tensor:
    source = x if dims else flattened(x)
    values = source.values
    for shift, axis in zip(shifts, source.axes(dims), strict=True):
        size = source.sizes[axis]
        period = torch.as_tensor(size.value).clamp(min=1)
        values = taken(values, axis, (torch.arange(size.bound) - Size.of(shift).value) % period)
    return reshaped(Padded(values, source.sizes), x.sizes).values


def _span(size: Size, start: Any, end: Any, step: int) -> tuple[Any, Size]:
    """Where Python's slice starts, and its length."""
    if not (size.varies or isinstance(start, Size) or isinstance(end, Size)):
        kept = range(size.bound)[start:end:step]
        return kept.start, Size.of(len(kept))

    def place(index: int | Size) -> Tensor:
        if isinstance(index, int):
            index = Size.of(max(-size.bound, min(index, size.bound)))
        value = torch.as_tensor(index.value)
        return torch.where(value < 0, value + size.value, value).clamp(min=0).minimum(torch.as_tensor(size.value))

    first, last = place(start or 0), place(size if end is None else end)
    length = Size(((last - first).clamp(min=0) + step - 1) // step, -(-size.bound // step))
    return start or 0 if start is None or (isinstance(start, int) and start >= 0) else first, length


def _sliced(x: Padded, axis: int, start: Any, length: Size, step: int) -> Tensor:
    if isinstance(start, Tensor):
        return taken(x.values, axis, start + torch.arange(length.bound) * step)
    part = aten.slice(x.values, axis, start, None, step)
    return fitted(part, bounds(with_size(x.sizes, axis, length)))


@handles(aten.slice.Tensor)
def slice_(use: Use, x: Padded, dim: int, start: Any, end: Any, step: Any) -> Any:
    if not isinstance(step, int):
        return NotImplemented
    axis = dim % x.rank
    first, length = _span(x.sizes[axis], start, end, step)
    if length.varies:
        length = Size(length.value, use.sizes[axis].bound if use.sizes else use.limit(length.bound))
    return Padded(_sliced(x, axis, first, length, step), with_size(x.sizes, axis, length))


def _put(x: Padded, axis: int, start: Any, length: Size, step: int, part: Tensor) -> Tensor:
    if not (isinstance(start, Tensor) or length.varies):
        return x.values.slice_scatter(part, axis, start, start + length.bound * step, step)
    offsets = torch.arange(x.sizes[axis].bound) - start
    inside = (offsets >= 0) & (offsets % step == 0) & (offsets // step < length.value)
    inside = inside.view([-1 if each == axis else 1 for each in range(x.rank)])
    if isinstance(start, int) and (start, step) == (0, 1):
        return torch.where(inside, fitted(part, x.values.shape), x.values)
    return torch.where(inside, taken(part, axis, offsets // step), x.values)


@handles(aten.slice_scatter)
def slice_scatter(use: Use, x: Padded, part: Padded, dim: int, start: Any, end: Any, step: Any) -> Any:
    if not isinstance(step, int):
        return NotImplemented
    axis = dim % x.rank
    first, length = _span(x.sizes[axis], start, end, step)
    return _put(x, axis, first, length, step, part.spread(with_size(x.sizes, axis, length)).values)


def _position(size: Size, index: int | Size) -> Any:
    value = Size.of(index).value
    check((value >= -size.value) & (value < size.value), "an index is out of range")
    if isinstance(index, int):
        return min(index, size.bound - 1) if index >= 0 else index + size.value
    return torch.where(value < 0, value + size.value, value)


@handles(aten.select.int)
def select(use: Use, x: Padded, dim: int, index: int | Size) -> Tensor:
    axis = dim % x.rank
    return _sliced(x, axis, _position(x.sizes[axis], index), ONE, 1).squeeze(axis)


@handles(aten.select_scatter)
def select_scatter(use: Use, x: Padded, part: Padded, dim: int, index: int | Size) -> Tensor:
    axis = dim % x.rank
    row = part.spread(with_size(x.sizes, axis)).values.unsqueeze(axis)
    return _put(x, axis, _position(x.sizes[axis], index), ONE, 1, row)


@handles(aten.slice_backward.default, aten.select_backward.default)
def view_gradient(use: Use, gradient: Padded, _: Any, *place: Any) -> Any:
    scatter = slice_scatter if use.op is aten.slice_backward.default else select_scatter
    return scatter(use, Padded(torch.zeros(bounds(use.sizes), dtype=use.dtype), use.sizes), gradient, *place)


@handles(aten.split_with_sizes)
def split(use: Use, x: Padded, lengths: Sequence[int | Size], dim: int) -> list[Tensor]:
    axis, start, parts = dim % x.rank, 0, []
    for length in map(Size.of, lengths):
        parts.append(_sliced(x, axis, start, Size(length.value, min(length.bound, x.sizes[axis].bound)), 1))
        start = start + length.value
    check(start == x.sizes[axis].value, "the sizes of the parts do not add up to the whole")
    return parts
