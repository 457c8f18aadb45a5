"""The ops that decide a size from values."""

import math
from typing import Any

import torch
from torch import Tensor

from ranvier.frontends.torch.bounded.movement import flattened, reshaped, taken, true_positions
from ranvier.frontends.torch.bounded.padded import Padded, Size, Use, check, fitted, handles, valid, with_size
from ranvier.frontends.torch.bounded.reductions import ordered
from ranvier.frontends.torch.registry import at_least_float32, aten

_UNLIMITED = 1 << 24
"""A bound on values that is this high comes from their type, and not from the model."""


def _chosen(use: Use, mask: Tensor) -> tuple[Tensor, Size]:
    bound = use.limit(len(mask))
    return true_positions(mask, bound), Size(mask.sum(), bound)


@handles(aten.nonzero.default)
def nonzero(use: Use, x: Padded) -> Padded:
    flat, count = _chosen(use, (x.filled(0) != 0).flatten())
    shape = [max(1, extent) for extent in x.values.shape]
    columns = [flat // math.prod(shape[axis + 1 :]) for axis in range(x.rank)]
    columns[1:] = [column % extent for column, extent in zip(columns[1:], shape[1:], strict=True)]
    return Padded(torch.stack(columns, 1) if columns else flat.new_zeros(count.bound, 0), [count, Size.of(x.rank)])


def _runs(use: Use, rows: Tensor, size: Size) -> tuple[Padded, Tensor, Padded]:
    """Where each run of equal rows starts, the run of each row, and each run's length."""
    flat = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    starts = torch.cat([torch.ones(1, dtype=torch.bool), (flat[1:] != flat[:-1]).any(1)]) & valid([size])
    first, count = _chosen(use, starts)
    is_last = torch.arange(1, count.bound + 1) >= count.value
    lengths = torch.where(is_last, size.value, fitted(first[1:], [count.bound])) - first
    return Padded(first, [count]), (starts.cumsum(0) - 1).clamp(min=0), Padded(lengths, [count])


def _distinct(use: Use, x: Padded, dim: int | None, *, sorts: bool) -> tuple[Padded, Tensor, Padded]:
    source, axis = (flattened(x), 0) if dim is None or not x.rank else (x, dim % x.rank)
    size, rows = source.sizes[axis], source.values.movedim(axis, 0)
    order = torch.arange(size.bound)
    for column in reversed(rows.reshape(size.bound, math.prod(rows.shape[1:])).unbind(1) if sorts else ()):
        order = taken(order, 0, ordered(Padded(taken(column, 0, order), [size]), 0)[1])
    rows = taken(rows, 0, order) if sorts else rows
    first, runs, lengths = _runs(use, rows, size)
    runs = torch.zeros_like(runs).index_put([order], runs) if sorts else runs
    values = Padded(taken(rows, 0, first.values).movedim(0, axis), with_size(source.sizes, axis, *first.sizes))
    return values, reshaped(Padded(runs, [size]), x.sizes).values if dim is None else runs, lengths


@handles(aten._unique2.default, aten._unique.default)
def unique(use: Use, x: Padded, *_: Any) -> Any:
    return _distinct(use, x, None, sorts=True)[: len(use.op._schema.returns)]


@handles(aten.unique_dim.default)
def unique_slices(use: Use, x: Padded, dim: int, *_: Any) -> Any:
    if x.varies(set(range(x.rank)) - set(x.axes(dim))):
        return NotImplemented
    return _distinct(use, x, dim, sorts=True)


@handles(aten.unique_consecutive.default)
def unique_consecutive(use: Use, x: Padded, _: bool, __: bool, dim: int | None) -> Any:
    if dim is not None and x.varies(set(range(x.rank)) - set(x.axes(dim))):
        return NotImplemented
    return _distinct(use, x, dim, sorts=False)


def _highest(x: Padded) -> int | None:
    highest = x.highest()
    return None if highest is None or highest >= _UNLIMITED else max(highest, 0)


@handles(aten.repeat_interleave.Tensor)
def repeat_positions(use: Use, counts: Padded, *, output_size: Any) -> Padded:
    most, values = _highest(counts), counts.filled(0)
    check(values >= 0, "repeats can not be negative")
    bound = use.sizes[0].bound if use.sizes else use.limit(most and most * len(values))
    # Clamped, the counts are small enough for the chip's own arithmetic, and a total that is too large stays so.
    values = values.clamp(0, bound + 1)
    owners = torch.searchsorted(values.cumsum(0), torch.arange(bound), right=True).clamp(max=len(values) - 1)
    return Padded(owners, [Size(values.sum(), bound)])


@handles(aten.bincount.default)
def bincount(use: Use, x: Padded, weights: Padded | None, least: Any) -> Any:
    if not isinstance(least, int):
        return NotImplemented
    most, values = _highest(x), x.filled(0).long()
    check(values >= 0, "bincount takes no negative values")
    bound = use.limit(None if most is None else max(most + 1, least))
    ones = Padded(torch.ones_like(values), x.sizes) if weights is None else weights.spread(x.sizes)
    totals = torch.zeros(bound, dtype=use.dtype).index_add(0, values.clamp(0, bound - 1), ones.filled(0).to(use.dtype))
    return Padded(totals, [Size((Padded(values, x.sizes).filled(-1).max() + 1).clamp(min=least), bound)])


@handles("torchvision::nms")
def suppress_overlaps(use: Use, boxes: Padded, scores: Padded, threshold: float) -> Padded:
    """A box stays unless a better one that stays overlaps it. Each pass settles at least one more box."""
    size = scores.sizes[0]
    order = ordered(scores, 0, descending=True)[1]
    corners = at_least_float32(taken(boxes.spread([size, Size.of(4)]).filled(0), 0, order))
    left, top, right, bottom = corners.unbind(1)
    width = (torch.minimum(right[:, None], right) - torch.maximum(left[:, None], left)).clamp(min=0)
    height = (torch.minimum(bottom[:, None], bottom) - torch.maximum(top[:, None], top)).clamp(min=0)
    areas, shared = (right - left) * (bottom - top), width * height
    union = areas[:, None] + areas - shared
    beaten_by = ((union != 0) & (shared / torch.where(union == 0, 1, union) > threshold)).tril(-1)
    real = valid([size]).expand(size.bound)

    def settle(kept: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        staying = real & ~(beaten_by & kept).any(1)
        return staying, (staying != kept).any()

    kept, _ = torch.while_loop(lambda _, changed: changed.clone(), settle, (real.clone(), torch.tensor(True)))
    places, count = _chosen(use, kept)
    return Padded(taken(order, 0, places), [count])
