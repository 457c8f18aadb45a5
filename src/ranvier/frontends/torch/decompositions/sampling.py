"""Grid sampling, patches and fractional pooling. Where PyTorch has a decomposition, it gathers single elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ranvier.frontends.torch.registry import at_least_float32, aten, decomposition

_LINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2


def _pixel_coordinate(position: Tensor, extent: int, padding: int, align_corners: bool, undefined: float) -> Tensor:
    """Within the image, unless it is padded with zeros. `undefined` stands for a coordinate that is not a number."""
    half = (extent - 1) / 2
    at = position * (half if align_corners else extent / 2) + half
    if padding == _ZEROS:
        return torch.where(at.isfinite(), at.clamp(-2, extent + 1), undefined)
    if padding == _REFLECTION and extent > 1:
        edge, span = (0.0, extent - 1) if align_corners else (-0.5, extent)
        folded = ((torch.where(at.isfinite(), at, 0) - edge).abs().fmod(2 * span) - span).abs()
        return torch.where(at.isfinite(), edge + span - folded, undefined).clamp(0, extent - 1)
    return torch.where(at.isnan(), undefined, at).clamp(0, extent - 1)


def _undefined_coordinate(axes: int, extent: int, mode: int, padding: int) -> float:
    """What PyTorch's kernels make of NaN. Those for images and for volumes differ."""
    if padding == _ZEROS:
        return math.nan if axes == 2 and mode == _LINEAR else -2
    return 0 if axes == 2 else extent - 1


@decomposition(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(image: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    if mode not in (_LINEAR, _NEAREST):
        return NotImplemented
    batch, channels, *space = image.shape
    pixels = at_least_float32(image.movedim(1, -1).reshape(-1, channels))
    neighbours = []
    for axis, extent in enumerate(space):
        undefined = _undefined_coordinate(len(space), extent, mode, padding)
        at = _pixel_coordinate(at_least_float32(grid[..., -1 - axis]), extent, padding, align_corners, undefined)
        below = at.floor()
        linear = [(below, 1 - (at - below)), (below + 1, at - below)]
        neighbours.append(linear if mode == _LINEAR else [(at.round(), torch.ones_like(at))])
    total = None
    for corner in itertools.product(*neighbours):
        row = torch.arange(batch).view(-1, *[1] * len(space))
        inside = torch.ones((), dtype=torch.bool)
        for (at, _), extent in zip(corner, space, strict=True):
            row = row * extent + at.clamp(0, extent - 1).long().clamp(0, extent - 1)  # The second spares a check.
            inside = inside & (at >= 0) & (at < extent)
        weight: Any = math.prod(weight for _, weight in corner)
        term = torch.where(inside[..., None], functional.embedding(row, pixels), 0) * weight[..., None]
        total = term if total is None else total + term
    assert total is not None
    return total.movedim(-1, 1)


@decomposition(aten.im2col)
def patches(
    image: Tensor, kernel: Sequence[int], dilation: Sequence[int], padding: Sequence[int], stride: Sequence[int]
) -> Tensor:
    windows = functional.pad(image, (padding[1], padding[1], padding[0], padding[0]))
    lead = image.ndim - 2
    for axis in range(2):
        windows = windows.unfold(lead + axis, (kernel[axis] - 1) * dilation[axis] + 1, stride[axis])
    windows = windows[..., :: dilation[0], :: dilation[1]].movedim((-2, -1), (lead, lead + 1))
    return windows.flatten(-2).flatten(lead - 1, lead + 1)


@decomposition(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_max_pool(x: Tensor, kernel: Sequence[int], sizes: Sequence[int], draws: Tensor) -> tuple[Tensor, Tensor]:
    """`draws` has a number for each plane and axis, which shifts where the windows start."""
    axes, space = len(kernel), x.shape[-len(kernel) :]
    planes = x.reshape(-1, math.prod(space))
    draws = draws.reshape(-1, axes)[: len(planes)]
    places = torch.zeros((), dtype=torch.int64)
    for axis, (extent, window, size) in enumerate(zip(space, kernel, sizes, strict=True)):
        draw = at_least_float32(draws[:, 1 - axis if axes == 2 else axis, None])
        pace, steps = (extent - window) / max(size - 1, 1), torch.arange(size)
        starts = torch.where(steps == size - 1, extent - window, ((steps + draw) * pace).int() - (draw * pace).int())
        shape = [len(planes), *[1] * 2 * axes]
        shape[1 + axis], shape[1 + axes + axis] = size, window
        places = places * extent + (starts[..., None] + torch.arange(window)).view(shape)
    places = places.flatten(-axes)
    values, chosen = planes.gather(1, places.flatten(1)).view(places.shape).max(-1, keepdim=True)
    return values.view(*x.shape[:-axes], *sizes), places.gather(-1, chosen).view(*x.shape[:-axes], *sizes)


@decomposition(aten.fractional_max_pool2d_backward.default, aten.fractional_max_pool3d_backward.default)
def fractional_max_pool_backward(gradient: Tensor, x: Tensor, kernel: Sequence[int], _: Any, places: Tensor) -> Tensor:
    blank, places, gradient = (each.flatten(-len(kernel)) for each in (torch.zeros_like(x), places, gradient))
    return blank.scatter_add(-1, places, gradient).view(x.shape)
