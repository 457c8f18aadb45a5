"""Backward ops that PyTorch's tables do not decompose."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn import functional

from ranvier.frontends.torch.decompositions.sampling import grid_sample
from ranvier.frontends.torch.decompositions.segments import segment_reduce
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
        row, extent = gradient.movedim(axis, -1), x.shape[axis]
        inside = functional.pad(row, (max(-low, 0), max(-high, 0))).narrow(-1, max(low, 0), extent)
        for place, copies in (0, row[..., : max(low, 0)]), (extent - 1, row[..., max(low + extent, 0) :]):
            inside = inside + torch.where(torch.arange(extent) == place, copies.sum(-1, keepdim=True), 0)
        gradient = inside.movedim(-1, axis)
    return gradient


@decomposition(
    aten.reflection_pad1d_backward.default,
    aten.reflection_pad2d_backward.default,
    aten.reflection_pad3d_backward.default,
)
def reflection_pad_backward(gradient: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    for axis, low, high in zip(reversed(range(x.ndim)), padding[::2], padding[1::2], strict=False):
        extent = x.shape[axis]
        uncropped = _padded(gradient, axis, max(-low, 0), max(-high, 0))
        before, gradient, after = uncropped.split([max(low, 0), extent, max(high, 0)], axis)
        if low > 0:
            gradient = gradient + _padded(before.flip(axis), axis, 1, extent - 1 - low)
        if high > 0:
            gradient = gradient + _padded(after.flip(axis), axis, extent - 1 - high, 1)
    return gradient


def _padded(x: Tensor, axis: int, low: int, high: int) -> Tensor:
    return functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [low, high])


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


@decomposition(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def grid_sample_backward(
    gradient: Tensor, image: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool, _: Any
) -> Any:
    image, grid = (x.detach().requires_grad_() for x in (image, grid))
    with torch.enable_grad():
        sampled = grid_sample(image, grid, mode, padding, align_corners)
        if sampled is NotImplemented:
            sampled = decomposition_table[aten.grid_sampler_2d.default](image, grid, mode, padding, align_corners)
        return torch.autograd.grad(sampled, (image, grid), gradient, materialize_grads=True)


@decomposition(aten._segment_reduce_backward.default)
def segment_reduce_backward(gradient: Tensor, _: Tensor, x: Tensor, reduce: str, **segments: Any) -> Tensor:
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(segment_reduce(x, reduce, indices=None, unsafe=True, **segments), x, gradient)[0]


@decomposition(aten._trilinear.default)
def trilinear(first: Tensor, second: Tensor, third: Tensor, *settings: Any) -> Tensor:
    """`nn.Bilinear` and its gradients. Each operand lacks some axes, and the product is summed over others."""
    *lacking, summed, _ = settings
    axes = range(first.ndim + len(lacking[0]))
    present = [[axis for axis in axes if axis not in absent] for absent in (*lacking, summed)]
    return torch.einsum(first, present[0], second, present[1], third, present[2], present[3])


@decomposition(aten._pdist_backward.default)
def pair_distance_backward(gradient: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    if not distances.numel():
        return torch.zeros_like(x)
    rows = torch.arange(len(x))
    low, high = torch.minimum(rows[:, None], rows), torch.maximum(rows[:, None], rows)
    pairs = (low * (2 * len(x) - low - 1) // 2 + high - low - 1).clamp(0, len(distances) - 1)
    return distance_backward(torch.where(low == high, 0, gradient[pairs]), x, x, p, distances[pairs])
