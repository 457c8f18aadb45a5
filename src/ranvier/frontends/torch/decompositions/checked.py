"""Ops whose eager kernels test their operands' values, where PyTorch's own decompositions do not."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from ranvier.frontends.torch.registry import aten, decomposition, require


@decomposition(aten.binary_cross_entropy.default)
def binary_cross_entropy(x: Tensor, target: Tensor, *settings: Any) -> Any:
    require((x >= 0) & (x <= 1), "all elements of input should be between 0 and 1")
    require((target >= 0) & (target <= 1), "all elements of target should be between 0 and 1")
    return decomposition_table[aten.binary_cross_entropy.default](x, target, *settings)


@decomposition(aten.normal.Tensor_Tensor, aten.normal.float_Tensor)
def normal(mean: Tensor | float, deviation: Tensor) -> Tensor:
    require(deviation >= 0, "normal expects all elements of std >= 0.0")
    shape = torch.broadcast_shapes(deviation.shape, mean.shape if isinstance(mean, Tensor) else ())
    return torch.randn(shape) * deviation + mean


def max_unpool(op: Any, x: Tensor, indices: Tensor, sizes: Sequence[int], *settings: Any) -> Any:
    require((indices >= 0) & (indices < math.prod(sizes)), "an index of a maximum lies outside the output")
    return decomposition_table[op](x, indices, sizes, *settings)


for _op in aten.max_unpool2d.default, aten.max_unpool3d.default:
    decomposition(_op)(partial(max_unpool, _op))
