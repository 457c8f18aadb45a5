"""The fused ops that PyTorch's transformer layers call in inference, which reach us through `torch.compile`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ranvier.frontends.torch.registry import at_least_float32, aten, decomposition

_KEY_PADDING = 1


@decomposition(aten._native_multi_head_attention)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor]:
    query, key, value = (
        functional.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    scores = (query @ key.mT).float() / math.sqrt(width // heads)
    if mask is not None:  # These ops read any mask as a boolean one.
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _KEY_PADDING else mask).bool(), -math.inf)
    weights = scores.softmax(-1).to(value.dtype)
    mixed = functional.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return mixed, (weights.mean(1) if average_weights else weights) if need_weights else torch.empty(0)


@decomposition(aten._transformer_encoder_layer_fwd)
def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    def attend(y: Tensor) -> Tensor:
        projections = in_weight, in_bias, out_weight, out_bias
        return attention(y, y, y, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(y: Tensor) -> Tensor:
        y = functional.linear(y, up_weight, up_bias)
        return functional.linear(functional.gelu(y) if use_gelu else y.relu(), down_weight, down_bias)

    for block, scale, shift in (attend, first_scale, first_shift), (feed_forward, second_scale, second_shift):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, epsilon)
    return x


@decomposition("torch_nn::_linear_cross_entropy_batch_chunked")
def linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, classes: Tensor | None, *settings: Any
) -> tuple[Tensor, ...]:
    """The op gives the gradients along with the loss. Its chunks only save memory."""
    reduction, ignored, *_, of_x, of_weight, of_bias = settings
    logits = at_least_float32(functional.linear(x, weight, bias))
    classes = logits.new_ones(len(weight)) if classes is None else classes.to(logits.dtype)
    loss = functional.cross_entropy(logits, target, classes, ignore_index=ignored, reduction=reduction)
    shares = torch.where(target == ignored, 0, classes[target.clamp(0, len(weight) - 1)])
    shares = shares / shares.sum() if reduction == "mean" else shares
    misses = logits.softmax(1) - (target[:, None] == torch.arange(len(weight))).float()
    slopes = (misses * shares[:, None]).to(x.dtype)
    gradients = (of_x, slopes @ weight), (of_weight, slopes.T @ x), (of_bias, slopes.sum(0))
    return loss, *(each if wanted else each.new_zeros([0] * each.ndim) for wanted, each in gradients)


@decomposition("torch_nn::_linear_cross_entropy_batch_chunked_no_reduction")
def linear_cross_entropies(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, classes: Tensor | None, ignored: int, *_: Any
) -> Tensor:
    logits = at_least_float32(functional.linear(x, weight, bias))
    classes = None if classes is None else classes.to(logits.dtype)
    return functional.cross_entropy(logits, target, classes, ignore_index=ignored, reduction="none")
