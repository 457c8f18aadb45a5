"""`flex_attention`, as ordinary attention with the user's two functions applied to whole tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention.flex_attention import _identity, _vmap_for_bhqkv, noop_mask


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    change: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    options: Any,
    for_change: Sequence[Tensor] = (),
    for_mask: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """As in eager PyTorch, a block mask counts only by its function. The statistics are in base 2."""
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (x.to(torch.get_autocast_dtype("cpu")) for x in (query, key, value))
    groups, keeps = query.shape[1] // key.shape[1], block_mask[-1]
    key, value = (x.repeat_interleave(groups, 1).expand(len(query), -1, -1, -1) for x in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT * scale
    places = [torch.arange(extent) for extent in scores.shape]
    with TransformGetItemToIndex():
        if change is not _identity:
            scores = _vmap_for_bhqkv(change, (0,), (None,) * len(for_change))(scores, *places, *for_change)
        if keeps is not noop_mask:
            kept = _vmap_for_bhqkv(keeps, (), (None,) * len(for_mask))(*places, *for_mask)
            scores = torch.where(kept, scores, -math.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    return weights.to(query.dtype) @ value, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)
