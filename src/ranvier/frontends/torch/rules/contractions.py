"""Matmuls, convolutions and attention. Each accumulates in float32, adds its bias there, and rounds once."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ranvier.base.dtypes import DType
from ranvier.frontends.torch.registry import Call, along, aten, per_axis, rule, wide
from ranvier.graph import build, library
from ranvier.graph.ir import Node
from ranvier.graph.ops import Window


def product(left: Node, right: Node, dtype: DType | None = None) -> Node:
    """The matmul of two tensors of rank 2 or more, whose leading axes broadcast."""
    dtype = dtype or wide(left.dtype)
    if right.rank == 2:
        return build.dot_general(left, right, ([left.rank - 1], [0]), dtype=dtype)
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (build.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (left, right))
    axes = range(len(batch))
    return build.dot_general(left, right, ([len(batch) + 1], [len(batch)]), (axes, axes), dtype)


def flipped(x: Node) -> Node:
    return build.move_axis(x, x.rank - 1, x.rank - 2)


@rule(aten.matmul, aten.mm, aten.bmm, aten.mv, aten.dot, aten.vdot, aten._int_mm)
def matmul(call: Call, left: Node, right: Node, *_: Any) -> Node:
    left = build.reshape(left, (1, left.size)) if left.rank == 1 else left
    right = build.reshape(right, (right.size, 1)) if right.rank == 1 else right
    return product(left, right, wide(call.dtype))


@rule(aten.linear)
def linear(call: Call, x: Node, weight: Node, bias: Node | None) -> Node:
    y = build.dot_general(x, weight, ([x.rank - 1], [weight.rank - 1]), dtype=wide(call.dtype))
    return y if bias is None else build.add(y, build.convert(bias, y.dtype))


@rule(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def add_matmul(call: Call, bias: Node, left: Node, right: Node, *, beta: float, alpha: float) -> Node:
    y = build.reshape(matmul(call, left, right), call.shape)
    if alpha == 0:  # As in BLAS, the product is skipped, and any NaN in it.
        y = build.full(y.shape, 0, y.dtype)
    elif alpha != 1:
        y = build.multiply(y, alpha)
    if beta == 0:
        return y
    bias = build.convert(bias, y.dtype)
    return build.add(y, bias if beta == 1 else build.multiply(bias, beta))


@rule(aten.convolution, aten._convolution.default)
def convolution(
    call: Call,
    image: Node,
    filters: Node,
    bias: Node | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *_: bool,
) -> Node:
    strides, padding, dilations, output_padding = (
        per_axis(values, image.rank - 2) for values in (strides, padding, dilations, output_padding)
    )
    if transposed:
        y = library.conv_transpose(
            image,
            filters,
            strides=strides,
            padding=padding,
            output_padding=output_padding,
            dilations=dilations,
            groups=groups,
            dtype=wide(call.dtype),
        )
    else:
        windows = list(map(Window, filters.shape[2:], strides, dilations, padding, padding))
        y = build.conv(image, filters, windows, groups, wide(call.dtype))
    return y if bias is None else build.add(y, along(bias, y, 1))


def share_heads(x: Node, heads: int) -> Node:
    """Each head of `x` repeated for its group of query heads."""
    *batch, own, length, width = x.shape
    spread = build.broadcast_to(
        build.reshape(x, (*batch, own, 1, length, width)), (*batch, own, heads // own, length, width)
    )
    return build.reshape(spread, (*batch, heads, length, width))


def _masked(scores: Node, mask: Node) -> Node:
    """As in PyTorch, a boolean mask is added as 0 or -inf. That is one pass over the scores, and a select is three."""
    if mask.dtype is DType.PRED:
        mask = build.select(mask, build.scalar(0, scores.dtype), -math.inf)
    return build.add(scores, build.convert(mask, scores.dtype))


def attention_scores(query: Node, key: Node, mask: Node | None, is_causal: bool, scale: float | None) -> Node:
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = product(query, flipped(key))
    scores = scores if scale == 1 else build.multiply(scores, scale)
    if is_causal:
        square = scores.shape[-2:]
        # Adding -inf would let a NaN in a later key through.
        scores = build.select(build.greater_equal(build.iota(square, 0), build.iota(square, 1)), scores, -math.inf)
    return scores if mask is None else _masked(scores, mask)


def _attend(call: Call, scores: Node, value: Node, dropout: float) -> Node:
    weights = build.softmax(scores, scores.rank - 1, zero_masked_rows=True)
    if dropout:
        kept = build.greater_equal(library.uniform(call.lowering.random.bits(weights.shape), DType.F32), dropout)
        weights = build.select(kept, build.multiply(weights, 1 / (1 - dropout) if dropout < 1 else 0), 0)
    return product(build.convert(weights, value.dtype), value)


@rule(aten.scaled_dot_product_attention)
def attention(
    call: Call,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Node:
    if enable_gqa:
        key, value = (share_heads(x, query.shape[-3]) for x in (key, value))
    return _attend(call, attention_scores(query, key, mask, is_causal, scale), value, dropout)


@rule(aten._scaled_dot_product_flash_attention_for_cpu)
def attention_and_log_sums(
    call: Call,
    query: Node,
    key: Node,
    value: Node,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Node | None,
    scale: float | None,
) -> tuple[Node, Node]:
    key, value = (share_heads(x, query.shape[-3]) for x in (key, value))
    result = _attend(call, attention_scores(query, key, attn_mask, is_causal, scale), value, dropout)
    # Scores that anything but the softmax reads would have to be stored, so the sums get scores of their own.
    scores = attention_scores(build.afresh(query), key, attn_mask, is_causal, scale)
    if scores.size == 0:
        return result, build.full((*scores.shape[:3], 1), 0, scores.dtype)
    return result, build.log_sums(scores)
