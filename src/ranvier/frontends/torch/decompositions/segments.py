"""Reductions of runs of neighbouring elements, whose lengths are data."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ranvier.frontends.torch.registry import aten, decomposition, require

_IDENTITIES = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}
_SCATTERED_BY = {"mean": "sum", "max": "amax", "min": "amin"}


@decomposition(aten.segment_reduce.default)
def segment_reduce(
    x: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None,
    indices: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    unsafe: bool,
    initial: float | None,
) -> Tensor:
    axis, reduce = axis % x.ndim, {"amax": "max", "amin": "min"}.get(reduce, reduce)
    if offsets is None:
        assert lengths is not None
        if not unsafe:
            require((lengths >= 0) & (lengths.sum(-1, keepdim=True) == x.shape[axis]), "the lengths do not add up")
        offsets = functional.pad(lengths.cumsum(-1), (1, 0))
    count, later = offsets.shape[-1] - 1, (1,) * (x.ndim - axis - 1)
    # The first and the last segment collect what lies outside the offsets.
    segments = torch.searchsorted(offsets, torch.arange(x.shape[axis]).expand(x.shape[: axis + 1]), right=True)
    shape = *x.shape[:axis], count + 2, *x.shape[axis + 1 :]
    blank = x.new_full(shape, _IDENTITIES[reduce] if initial is None else initial)
    index = segments.view(segments.shape + later).expand(x.shape)
    totals = blank.scatter_reduce(axis, index, x, _SCATTERED_BY.get(reduce, reduce)).narrow(axis, 1, count)
    if reduce != "mean":
        return totals
    sizes = offsets.diff().view(*offsets.shape[:-1], count, *later)
    return torch.where((sizes == 0) & (initial is None), math.nan, totals / sizes.clamp(min=1))
