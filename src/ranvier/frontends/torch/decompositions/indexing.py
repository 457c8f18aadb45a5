"""Masked writes, searches and other ops that come down to gathers and scatters."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.frontends.torch.registry import aten, decomposition, require


def _ranks(mask: Tensor) -> Tensor:
    """For each true element, how many come before it."""
    return (mask.flatten().cumsum(0) - 1).clamp(min=0).view(mask.shape)


@decomposition(aten.masked_scatter)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    require(mask.sum() <= source.numel(), "the source has fewer elements than the mask selects")
    if not source.numel():
        return x.clone()
    return torch.where(mask, source.flatten()[_ranks(mask).clamp(max=source.numel() - 1)], x)


def _assign_under_mask_and_indices(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Any:
    """One number, written where a mask holds and at one position of other axes. Those are masks as well."""
    given = [index for index in indices if index is not None]
    masks = [index for index in given if index.dtype in (torch.bool, torch.uint8)]
    if values.numel() != 1 or len(masks) != 1 or any(index.numel() != 1 for index in given if index is not masks[0]):
        return NotImplemented
    chosen, axis = torch.ones((), dtype=torch.bool), 0
    for index in indices:
        if index is None:
            axis += 1
            continue
        if index is not masks[0]:
            index = torch.zeros(x.shape[axis], dtype=torch.bool).index_put([index.flatten()], torch.tensor(True))
        axis += index.ndim
        chosen = chosen & index.bool().view(index.shape + (1,) * (x.ndim - axis))
    return torch.where(chosen, x + values.view(()) if accumulate else values.view(()), x)


@decomposition(aten.index_put.default, aten._unsafe_index_put)
def assign_under_mask(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Any:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1:
        return _assign_under_mask_and_indices(x, indices, values, accumulate)
    axis, mask = given[0][0], given[0][1].bool()
    after = x.ndim - axis - mask.ndim
    # `values` broadcasts to [*axes before the mask, number of true elements, *axes after it].
    rank = axis + 1 + after
    values = values.reshape((1,) * (rank - values.ndim) + values.shape[max(values.ndim - rank, 0) :])
    if values.shape[axis] != 1:
        require(mask.sum() == values.shape[axis], f"the mask does not select {values.shape[axis]} elements")
    if values.shape[axis] == 0:
        return x.clone()
    if values.shape[axis] == 1:
        spread = values.unflatten(axis, (1,) * mask.ndim) if mask.ndim else values.squeeze(axis)
    else:
        spread = values.index_select(axis, _ranks(mask).flatten().clamp(max=values.shape[axis] - 1))
        spread = spread.unflatten(axis, mask.shape)
    return torch.where(mask.view(mask.shape + (1,) * after), x + spread if accumulate else spread, x)


@decomposition(aten.diagonal_scatter)
def diagonal_scatter(x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    matrices = x.movedim((first, second), (-2, -1))
    rows, columns = matrices.shape[-2:]
    if source.numel() == 0:
        return x.clone()
    skipped = max(offset, 0)
    by_column = torch.nn.functional.pad(source, (skipped, columns - skipped - source.shape[-1])).unsqueeze(-2)
    on_diagonal = torch.arange(columns) - torch.arange(rows)[:, None] == offset
    return torch.where(on_diagonal, by_column, matrices).movedim((-2, -1), (first, second))


@decomposition(aten.take)
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten()[index.flatten()].view(index.shape)


@decomposition(aten.embedding_renorm)
def renormalise_rows(table: Tensor, indices: Tensor, limit: float, order: float) -> Tensor:
    used = torch.zeros(len(table), 1, dtype=torch.bool).index_put([indices.flatten()], torch.tensor(True))
    norms = torch.linalg.vector_norm(table, order, dim=1, keepdim=True)
    return torch.where(used & (norms > limit), table * (limit / (norms + 1e-7)), table)


@decomposition(aten.put)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(x.shape)


@decomposition(aten.scatter_reduce)
def scatter_mean(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool) -> Tensor:
    sums = x.scatter_reduce(dim, index, source, "sum", include_self=include_self)
    counts = torch.full_like(x, int(include_self)).scatter_add(dim, index, torch.ones_like(source)).clamp(min=1)
    return sums / counts if x.is_floating_point() else sums // counts


@decomposition(aten.index_reduce)
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool) -> Tensor:
    shape = [index.numel() if axis == dim % source.ndim else 1 for axis in range(source.ndim)]
    return x.scatter_reduce(
        dim, index.view(shape).expand(source.shape).long(), source, reduce, include_self=include_self
    )


@decomposition(aten.repeat_interleave.Tensor)
def repeat_positions(counts: Tensor, *, output_size: int | None) -> Any:
    if output_size is None:
        return NotImplemented
    require(
        (counts >= 0) & (counts.sum() == output_size), "the repeats must not be negative, and add up to output_size"
    )
    return torch.searchsorted(counts.cumsum(0), torch.arange(output_size), right=True)


_LONGEST_COUNTED_SEARCH = 256
"""Up to this length, comparing with every boundary costs less than the gathers of a binary search."""


@decomposition(aten.searchsorted)
def search_sorted(
    boundaries: Tensor, values: Tensor | float, *, out_int32: bool, right: bool, side: str | None, sorter: Tensor | None
) -> Tensor:
    values = (
        values
        if isinstance(values, Tensor)
        else torch.scalar_tensor(values, dtype=torch.result_type(boundaries, values))
    )
    boundaries = boundaries if sorter is None else boundaries.gather(-1, sorter)
    length = boundaries.shape[-1]
    rows = values.flatten() if boundaries.ndim == 1 else values

    def is_before(boundary: Tensor, value: Tensor) -> Tensor:
        return ~(boundary > value) if right or side == "right" else ~(boundary >= value)

    if length <= _LONGEST_COUNTED_SEARCH:
        return is_before(boundaries.unsqueeze(-2), rows.unsqueeze(-1)).sum(-1).view(values.shape)
    count = torch.zeros_like(rows, dtype=torch.int64)
    for bit in reversed(range(length.bit_length())):
        trial = count + (1 << bit)
        holds = (trial <= length) & is_before(boundaries.gather(-1, trial.clamp(max=length) - 1), rows)
        count = torch.where(holds, trial, count)
    return count.view(values.shape)


@decomposition(aten.bucketize)
def bucketize(values: Tensor | float, boundaries: Tensor, *, out_int32: bool, right: bool) -> Tensor:
    return search_sorted(boundaries, values, out_int32=out_int32, right=right, side=None, sorter=None)


@decomposition(aten.nonzero_static)
def nonzero_static(x: Tensor, *, size: int, fill_value: int) -> Any:
    if x.ndim == 0 or x.numel() == 0:
        return torch.full((size, x.ndim), fill_value)
    flat = torch.searchsorted((x != 0).flatten().cumsum(0), torch.arange(size), right=True)
    coordinates = [flat // math.prod(x.shape[axis + 1 :]) % extent for axis, extent in enumerate(x.shape)]
    return torch.where(flat[:, None] < x.numel(), torch.stack(coordinates, 1), fill_value)
