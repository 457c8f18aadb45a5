"""Bags of embeddings, and their gradients."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ranvier.frontends.torch.registry import aten, decomposition, require

_SUM, _MEAN, _MAX = range(3)


def _bags(indices: Tensor, offsets: Tensor, count: int, padding: int | None) -> Tensor:
    """The bag of each index. An extra one, the last, collects those that belong to none."""
    places = torch.arange(len(indices), dtype=offsets.dtype)
    bags = (torch.searchsorted(offsets, places, right=True) - 1).clamp(0, count).long()
    return bags if padding is None or padding < 0 else torch.where(indices == padding, count, bags)


def _with_extra_bag(x: Tensor) -> Tensor:
    return functional.pad(x, (0, 0, 0, 1))


def embedding_bag(
    op: Any,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    include_last_offset: bool,
    padding: int,
) -> tuple[Tensor, ...]:
    """Of the results for the backward pass, ours needs only the last: where among `indices` each maximum is."""
    count = len(offsets) - include_last_offset
    require((offsets[:1] == 0) & (offsets[-1:] <= len(indices)), "offsets must start at 0 and end within the input")
    rows = functional.embedding(indices, table)
    rows = rows if weights is None else rows * weights[:, None]
    bags = _bags(indices, offsets, count, padding)
    by_element = bags[:, None].expand(rows.shape)
    pooled = table.new_zeros(count + 1, table.shape[1])
    pooled = pooled.scatter_reduce(0, by_element, rows, ("sum", "mean", "amax")[mode], include_self=mode == _SUM)
    shapes = op(table, indices, offsets, by_frequency, mode, sparse, weights, include_last_offset, padding)[1:]
    unused = [torch.zeros(x.shape, dtype=x.dtype) for x in shapes]
    if mode != _MAX:
        return pooled[:count], *unused
    places = torch.arange(len(indices), dtype=torch.int32)[:, None]
    firsts = torch.full_like(pooled, len(indices), dtype=torch.int32)
    firsts = firsts.scatter_reduce(0, by_element, torch.where(rows == pooled[bags], places, len(indices)), "amin")
    return pooled[:count], *unused[:2], firsts[:count]


for _op in aten._embedding_bag.default, aten._embedding_bag_forward_only.default:
    decomposition(_op)(partial(embedding_bag, _op))


@decomposition(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _bag_of_index: Tensor,
    _sizes: Tensor,
    firsts: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int,
) -> Any:
    if sparse or by_frequency:
        return NotImplemented
    bags = _bags(indices, offsets, len(gradient), padding)
    shares = _with_extra_bag(gradient)[bags]
    if mode == _MAX:
        shares = torch.where(_with_extra_bag(firsts)[bags] == torch.arange(len(indices))[:, None], shares, 0)
    elif mode == _MEAN:
        sizes = torch.zeros(len(gradient) + 1).index_add(0, bags, torch.ones(len(bags)))
        shares = shares / sizes[bags, None]
    elif weights is not None:
        shares = shares * weights[:, None]
    return aten.embedding_dense_backward(shares.to(gradient.dtype), indices, rows, padding, False)


@decomposition(aten._embedding_bag_per_sample_weights_backward.default)
def sample_weights_backward(
    gradient: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, _bag_of_index: Tensor, mode: int, padding: int
) -> Tensor:
    bags = _bags(indices, offsets, len(gradient), padding)
    products = (_with_extra_bag(gradient)[bags] * functional.embedding(indices, table)).sum(1)
    return torch.where(bags < len(gradient), products, 0)
