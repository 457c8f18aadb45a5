"""The grouped matmul of a mixture of experts, whose groups have sizes that only the data knows."""

from typing import Any

import torch
from torch import Tensor

from ranvier.frontends.torch.registry import decomposition

_FULL_BLOCK = 128
"""Each block loads its group's weights, and up to this many rows take no longer to multiply than that does."""


def _group_of(places: Tensor, limits: Tensor) -> Tensor:
    return (places[:, None] >= limits[:-1]).sum(1)


@decomposition("transformers::grouped_mm_fallback")
def grouped_matmul_with_zeros(x: Tensor, weights: Tensor, ends: Tensor) -> Any:
    products = grouped_matmul(x, weights, ends)
    if products is NotImplemented:
        return products
    return torch.where((torch.arange(len(x)) < ends[-1])[:, None], products, 0)


@decomposition("aten::_grouped_mm")
def grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor | None, bias: Tensor | None = None, *_: Any) -> Any:
    """Each group is padded to whole blocks of about the mean group's size.

    As in PyTorch, the rows after the last group may hold anything.
    """
    if bias is not None or weights.ndim != 3 or (x.ndim == 2) == (ends is None):
        return NotImplemented
    if ends is None:
        return torch.bmm(x, weights)
    rows, groups = len(x), len(weights)
    if not rows:
        return x.new_zeros(0, weights.shape[2])
    size = -(-rows // groups)
    if _FULL_BLOCK // 4 <= size < _FULL_BLOCK:
        size = _FULL_BLOCK
    ends, row = ends.int().clamp(0, rows), torch.arange(rows)
    if size == 1:
        return torch.bmm(x[:, None], weights[_group_of(row, ends)])[:, 0]
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    counts = (ends - starts + size - 1).clamp(0, rows + size) // size
    block_ends = counts.cumsum(0, dtype=torch.int32)
    padding = (block_ends - counts) * size - starts
    block = torch.arange(min(rows, (rows + groups * (size - 1)) // size))
    group = _group_of(block, block_ends)
    taken = (block * size - padding[group])[:, None] + torch.arange(size)
    products = torch.bmm(x[taken.clamp(0, rows - 1)], weights[group]).flatten(0, 1)
    place = (row + padding[_group_of(row, ends)]).clamp(0, len(products) - 1)
    return products[place]
