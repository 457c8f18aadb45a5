"""Attention with dropout, in 16-bit floats. The CPU has no fused kernel for it, and would do all of it in float32."""

import math
from typing import Any

import torch
from torch import Tensor


class _Scores(torch.autograd.Function):
    """In float32. Their gradient is rounded, so that its products are of 16-bit floats too."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, scale: float) -> Tensor:
        context.scale = scale
        context.save_for_backward(query, key)
        return (query.float() @ key.float().mT) * scale

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        query, key = context.saved_tensors
        rounded = gradients[0].to(query.dtype).float()
        return (rounded @ key.float()) * context.scale, (rounded.mT @ query.float()) * context.scale, None


class _Mix(torch.autograd.Function):
    """Sums the values by the softmax of float32 scores. The weights are results too, for a second derivative."""

    @staticmethod
    def forward(context: Any, scores: Tensor, value: Tensor, dropout: float) -> tuple[Tensor, Tensor, Tensor]:
        weights = torch.ops.aten._safe_softmax(scores, -1).to(value.dtype)
        kept = torch.native_dropout(weights, dropout, True)[0]
        mixed = kept @ value
        context.set_materialize_grads(False)
        context.save_for_backward(value, mixed, weights, kept)
        return mixed, weights, kept

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor, Tensor, None]:
        value, mixed, weights, kept = context.saved_tensors
        of_mixed = torch.zeros_like(mixed) if gradients[0] is None else gradients[0]
        # The softmax's row sums come from the result, so that the rest is done as the product leaves PSUM.
        terms = (of_mixed.float() @ value.float().mT) * kept
        sums = (of_mixed.float() * mixed).sum(-1, keepdim=True)
        for gradient, result in zip(gradients[1:], (weights, kept), strict=True):
            if gradient is not None:
                more = gradient.float() * result
                terms, sums = terms + more, sums + more.sum(-1, keepdim=True)
        return terms - weights * sums, kept.mT @ of_mixed, None


def attention_with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """As `scaled_dot_product_attention`. It leaves any other call to PyTorch, with `NotImplemented`."""
    is_narrow = query.dtype is key.dtype is value.dtype and query.dtype in (torch.bfloat16, torch.float16)
    is_plain = all(x.ndim == 4 and all(type(size) is int and size for size in x.shape) for x in (query, key, value))
    has_fit_mask = attn_mask is None or (not is_causal and attn_mask.dtype in (torch.bool, torch.float32, query.dtype))
    if not (0 < dropout_p < 1 and is_narrow and is_plain and has_fit_mask):
        return NotImplemented
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if is_causal:
        attn_mask = torch.arange(query.shape[2])[:, None] >= torch.arange(key.shape[2])
    with torch.autocast("cpu", enabled=False):
        scale = 1 / math.sqrt(query.shape[3]) if scale is None else scale
        scores = _Scores.apply(query, key, scale)  # type: ignore[no-untyped-call]
        if attn_mask is not None:
            scores = scores + (torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype is torch.bool else attn_mask)
        return _Mix.apply(scores, value, dropout_p)[0]  # type: ignore[no-untyped-call]
