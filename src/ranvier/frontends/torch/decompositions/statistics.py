"""Order statistics, distances, and random draws from other distributions than the uniform and the normal."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.frontends.torch.registry import aten, decomposition, prims, require


def _at_rank(x: Tensor, dim: int, rank: Tensor) -> tuple[Tensor, Tensor]:
    values, indices = x.sort(dim=dim, stable=True)
    return values.gather(dim, rank), indices.gather(dim, rank)


@decomposition(aten.kthvalue)
def kth_value(x: Tensor, k: int, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    values, indices = torch.atleast_1d(x).sort(dim=dim, stable=True)
    return values.select(dim, k - 1), indices.select(dim, k - 1)


@decomposition(aten.median.dim)
def median_along(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    x = torch.atleast_1d(x)
    numbers = (~x.isnan()).sum(dim, keepdim=True)  # NaNs sort last, and the first of them is the answer.
    return _at_rank(x, dim, torch.where(numbers < x.shape[dim], numbers, (x.shape[dim] - 1) // 2))


@decomposition(aten.nanmedian.dim)
def median_of_numbers_along(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    x = torch.atleast_1d(x)
    return _at_rank(x, dim, ((~x.isnan()).sum(dim, keepdim=True) - 1).clamp(min=0) >> 1)


@decomposition(aten.median.default)
def median(x: Tensor) -> Tensor:
    return median_along(x.flatten(), 0, False)[0] if x.numel() else x.new_full((), torch.nan)


@decomposition(aten.nanmedian.default)
def median_of_numbers(x: Tensor) -> Tensor:
    return median_of_numbers_along(x.flatten(), 0, False)[0] if x.numel() else x.new_full((), torch.nan)


@decomposition(aten.mode.default)
def mode(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The smallest of the commonest values, at its last place."""
    values, indices = torch.atleast_1d(x).movedim(dim, -1).sort(stable=True)
    places = torch.arange(values.shape[-1])
    starts = torch.where(values != values.roll(1, -1), places, 0).cummax(-1).values
    last = (places - starts).argmax(-1, keepdim=True)
    return values.gather(-1, last), indices.gather(-1, last)


@decomposition(aten.histc)
def histogram(x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    x = x.flatten()
    if low == high and x.numel():
        low, high = x.min(), x.max()
        require(low.isfinite() & high.isfinite(), "the range of the histogram is not finite")
        low, high = torch.where(low == high, low - 1, low), torch.where(low == high, high + 1, high)
    inside = (x >= low) & (x <= high)
    chosen = torch.where(inside, (x - low) * bins / (high - low), -1).floor().clamp(max=bins - 1)
    return (chosen == torch.arange(bins)[:, None]).sum(1)


def _counted(points: Tensor, edges: Sequence[Tensor], weight: Tensor | None, density: bool) -> Tensor:
    """`points` has a column for each tensor of edges. The last bin of an axis holds both its ends."""
    shape = [len(each) - 1 for each in edges]
    cells, inside = torch.zeros(len(points), dtype=torch.int64), torch.ones(len(points), dtype=torch.bool)
    volumes = points.new_ones(())
    for x, bounds, extent in zip(points.unbind(1), edges, shape, strict=True):
        cells = cells * extent + (torch.searchsorted(bounds, x.contiguous(), right=True) - 1).clamp(0, extent - 1)
        inside = inside & (x >= bounds[0]) & (x <= bounds[-1])
        volumes = volumes[..., None] * bounds.diff()
    amounts = torch.where(inside, 1 if weight is None else weight.flatten(), 0).to(points.dtype)
    counts = points.new_zeros(volumes.numel()).index_add(0, cells, amounts).view(shape)
    return counts / counts.sum() / volumes if density else counts


def _even_edges(x: Tensor, bins: int, limits: Sequence[float] | None) -> Tensor:
    if limits is None and x.numel():
        low, high = x.min(), x.max()
        require(low.isfinite() & high.isfinite(), "the range of the histogram is not finite")
    else:
        low, high = (x.new_full((), limit) for limit in limits or (0, 1))
    low, high = torch.where(low == high, low - 0.5, low), torch.where(low == high, high + 0.5, high)
    places, step = torch.arange(bins + 1), (high - low) / bins
    return torch.where(places < (bins + 1) // 2, low + step * places, high - step * (bins - places))


@decomposition(aten.histogram.bins_tensor, aten.histogram.bin_ct)
def weighted_histogram(
    x: Tensor, bins: Tensor | int, *, weight: Tensor | None, density: bool, **limits: Sequence[float] | None
) -> tuple[Tensor, Tensor]:
    edges = bins if isinstance(bins, Tensor) else _even_edges(x, bins, limits["range"])
    return _counted(x.reshape(x.numel(), 1), [edges], weight, density), edges


@decomposition(aten._cdist_forward)
def distances(first: Tensor, second: Tensor, p: float, compute_mode: int | None) -> Tensor:
    distance: Tensor = torch.linalg.vector_norm(first.unsqueeze(-2) - second.unsqueeze(-3), p, dim=-1)
    return distance


@decomposition(aten._pdist_forward, aten.pdist)
def distances_between_rows(x: Tensor, p: float) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    distance: Tensor = torch.linalg.vector_norm(x[first] - x[second], p, dim=-1)
    return distance


@decomposition(aten.bernoulli)
def bernoulli(x: Tensor, p: Tensor | float | None = None) -> Tensor:
    p = x if p is None else p
    if isinstance(p, Tensor):
        require((p >= 0) & (p <= 1), "a probability is not from 0 to 1")
    return torch.rand(x.shape) < p


@decomposition(aten.rrelu_with_noise_functional)
def random_leaky_relu(
    x: Tensor, noise: Tensor, low: float, high: float, training: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    slopes = torch.where(x <= 0, uniform(x, low, high) if training else (low + high) / 2, 1)
    return x * slopes, slopes


@decomposition(aten.uniform)
def uniform(x: Tensor, low: float, high: float) -> Tensor:
    return torch.rand(x.shape) * (high - low) + low


@decomposition(prims.uniform)
def uniform_primitive(shape: Sequence[int], *, low: float, high: float, **_: Any) -> Tensor:
    return torch.rand(shape) * (high - low) + low


@decomposition(aten.normal_functional)
def normal(x: Tensor, mean: float, std: float) -> Tensor:
    return torch.randn(x.shape) * std + mean


@decomposition(prims.normal)
def normal_primitive(shape: Sequence[int], *, mean: float, std: float, **_: Any) -> Tensor:
    return torch.randn(shape) * std + mean


@decomposition(aten.randperm)
def permutation(length: int, **_: Any) -> Tensor:
    return torch.rand(length).argsort()


@decomposition(aten.multinomial)
def multinomial(weights: Tensor, count: int, replacement: bool) -> Tensor:
    """Each category races at the rate of its weight, and the first to arrive are drawn."""
    usable = ((weights >= 0) & (weights < torch.inf)).all(-1) & (weights > 0).any(-1)
    require(usable, "the probabilities hold an infinity, a NaN or a negative number, or are all zero")
    if replacement:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, weights.shape[-1])
    speeds = weights.float() / -torch.rand(weights.shape).clamp(min=torch.finfo(torch.float32).tiny).log()
    return speeds.argmax(-1) if replacement else speeds.topk(count).indices
