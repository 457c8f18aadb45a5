"""Backward ops that PyTorch's tables do not decompose."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ranvier.frontends.torch.registry import aten, decomposition


@decomposition(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def shrink_backward(gradient: Tensor, x: Tensor, bound: float) -> Tensor:
    return torch.where(x.abs() <= bound, 0, gradient)


@decomposition(
    aten.replication_pad1d_backward.default,
    aten.replication_pad2d_backward.default,
    aten.replication_pad3d_backward.default,
)
def replication_pad_backward(gradient: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    for axis, low, high in zip(reversed(range(x.ndim)), padding[::2], padding[1::2], strict=False):
        row = gradient.movedim(axis, -1)
        first, last = max(low, 0), row.shape[-1] - max(high, 0)
        place = torch.arange(last - first)
        inside = row[..., first:last] + torch.where(place == 0, row[..., :first].sum(-1, keepdim=True), 0)
        inside = inside + torch.where(place == last - first - 1, row[..., last:].sum(-1, keepdim=True), 0)
        gradient = torch.nn.functional.pad(inside, (max(-low, 0), max(-high, 0))).movedim(-1, axis)
    return gradient


@decomposition(aten.masked_scatter_backward.default)
def masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    gradient, mask = (x.flatten() for x in torch.broadcast_tensors(gradient, mask))
    size = torch.Size(shape).numel()
    places = torch.where(mask, mask.cumsum(0) - 1, size)
    return gradient.new_zeros(size + 1).index_put([places], gradient)[:size].view(shape)


@decomposition(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    gradient: Tensor, direction: Tensor, gain: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    unit = direction / norms
    of_gain = (gradient * unit).sum_to_size(gain.shape)
    return (gradient - unit * of_gain) * (gain / norms), of_gain


@decomposition(aten._cdist_backward.default)
def distance_backward(gradient: Tensor, left: Tensor, right: Tensor, p: float, distances: Tensor) -> Tensor:
    differences, distances = left.unsqueeze(-2) - right.unsqueeze(-3), distances.unsqueeze(-1)
    if p == 0:
        slopes = torch.zeros_like(differences)
    elif p == torch.inf:
        slopes = differences.sign() * (differences.abs() == distances)
    else:
        shares = differences.abs() / torch.where(distances == 0, 1, distances)
        slopes = differences.sign() * torch.where(differences == 0, 1, shares) ** (p - 1)
    return (gradient.unsqueeze(-1) * slopes).sum(-2)
