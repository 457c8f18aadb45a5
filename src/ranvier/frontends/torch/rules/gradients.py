"""The backward ops of convolutions, attention, normalisation and embeddings."""

import math
from collections.abc import Sequence
from typing import Any

from ranvier.base.dtypes import DType
from ranvier.frontends.torch.registry import Call, along, aten, per_axis, rule, wide, widened, with_axis
from ranvier.frontends.torch.rules.contractions import attention_scores, flipped, product, share_heads
from ranvier.frontends.torch.rules.reductions import mean_over
from ranvier.graph import build, library, ops
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn, Window

Sizes = Sequence[int]
Gradients = list[Node | None]

_STORED_KEYS_PER_FEATURE = 4
"""Attention keeps its probabilities for the backward pass only if they take no more than its other tensors do."""


def _filters_gradient(image: Node, features: Node, windows: Sequence[Window], groups: int) -> Node:
    """[features, channels / groups, *taps]: a convolution that sums over the batch, with `features` as its filter."""
    sliding = []
    for window, extent, positions in zip(windows, image.shape[2:], features.shape[2:], strict=True):
        reach = (positions - 1) * window.stride + window.span
        sliding.append(Window(positions, window.dilation, window.stride, window.low, reach - window.low - extent))
    image, features = build.move_axis(image, 0, 1), build.move_axis(features, 0, 1)
    sums = library.convolution(image, features, sliding, batch_groups=groups, dtype=wide(image.dtype))
    return build.move_axis(sums, 0, 1)


@rule(aten.convolution_backward.default)
def convolution_backward(
    call: Call,
    gradient: Node,
    image: Node,
    filters: Node,
    bias_sizes: Sizes | None,
    strides: Sizes,
    padding: Sizes,
    dilations: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> Gradients:
    """A convolution and its transpose are each other's gradient."""
    strides, padding, dilations = (per_axis(values, image.rank - 2) for values in (strides, padding, dilations))
    windows = list(map(Window, filters.shape[2:], strides, dilations, padding, padding))
    if 0 in (gradient.size, image.size):
        of_image, of_filters = (build.full(x.shape, 0, x.dtype) for x in (image, filters))
    elif transposed:
        of_image = build.conv(gradient, filters, windows, groups, wide(image.dtype))
        of_image = build.slice_(of_image, [0] * image.rank, image.shape)
        of_filters = _filters_gradient(gradient, image, windows, groups)
    else:
        unread = [(n + 2 * w.low - w.span) % w.stride for n, w in zip(image.shape[2:], windows, strict=True)]
        of_image = library.conv_transpose(
            gradient,
            filters,
            strides=strides,
            padding=padding,
            output_padding=unread,
            dilations=dilations,
            groups=groups,
            dtype=wide(image.dtype),
        )
        of_filters = _filters_gradient(image, gradient, windows, groups)
    return [of_image, of_filters, build.reduce(Fn.ADD, widened(gradient), [0, *range(2, gradient.rank)])]


def _inner_product(left: Node, right: Node, axis: int) -> Node:
    return build.reduce(Fn.ADD, build.multiply(widened(left), widened(right)), [axis], keep_axes=True)


@rule(aten._softmax_backward_data.default)
def softmax_backward(call: Call, gradient: Node, probabilities: Node, dim: int, _: Any) -> Node:
    (gradient, axis), (probabilities, _) = (with_axis(widened(x), dim) for x in (gradient, probabilities))
    return build.multiply(build.subtract(gradient, _inner_product(gradient, probabilities, axis)), probabilities)


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    call: Call,
    gradient: Node,
    query: Node,
    key: Node,
    value: Node,
    output: Node,
    log_sums: Node,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Node | None,
    scale: float | None,
) -> Gradients:
    batch, heads, _, width = query.shape
    own_heads, scale = key.shape[1], 1 / math.sqrt(width) if scale is None else scale
    key, value = share_heads(key, heads), share_heads(value, heads)
    if key.shape[2] > _STORED_KEYS_PER_FEATURE * width:
        scores = attention_scores(query, build.afresh(key), attn_mask, is_causal, scale)
        offsets = build.convert(build.reshape(log_sums, (*log_sums.shape, 1)), scores.dtype)
        probabilities = build.apply(Fn.EXP, build.subtract(scores, offsets))
    else:
        scores = attention_scores(query, key, attn_mask, is_causal, scale)
        probabilities = build.softmax(scores, 3, zero_masked_rows=True)
    probabilities = build.convert(probabilities, value.dtype)
    # The softmax's row sums come from the output, so that the rest is done as the matmul's result leaves PSUM.
    excess = build.subtract(product(gradient, flipped(value)), _inner_product(gradient, output, 3))
    of_scores = build.convert(build.multiply(excess, widened(probabilities)), query.dtype)

    def by_own_head(x: Node) -> Node:
        return build.reduce(Fn.ADD, build.reshape(x, (batch, own_heads, heads // own_heads, *x.shape[2:])), [2])

    return [
        build.multiply(product(of_scores, key), scale),
        by_own_head(build.multiply(product(flipped(of_scores), query), scale)),
        by_own_head(product(flipped(probabilities), gradient)),
    ]


def _through_normalisation(gradient: Node, normalised: Node, axes: Sequence[int]) -> Node:
    """Without the parts of `gradient` that would only move the mean or the deviation."""
    slope = mean_over(widened(build.multiply(gradient, normalised)), axes)
    gradient, explained = widened(gradient), build.multiply(widened(normalised), slope)
    return build.subtract(build.subtract(gradient, mean_over(gradient, axes)), explained)


def _unrounded(statistic: Node) -> Node:
    """As the forward pass computed it, so that what that pass made of it serves again."""
    is_rounded = isinstance(statistic.op, ops.Convert) and statistic.args[0].dtype is wide(statistic.dtype)
    return statistic.args[0] if is_rounded else widened(statistic)


@rule(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    call: Call, gradient: Node, x: Node, shape: Sizes, mean: Node, scale: Node, weight: Node | None, *_: Any
) -> Gradients:
    rows, row = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    mean, scale = _unrounded(mean), _unrounded(scale)
    # The terms of the sums may be bfloat16, whose roundings cancel. float16 would lose small gradients.
    dtype = x.dtype if x.dtype is DType.BF16 else wide(x.dtype)
    normalised = build.convert(build.multiply(build.subtract(widened(x), mean), scale), dtype)
    gradient = build.convert(gradient, dtype)
    weighted = gradient if weight is None else build.multiply(gradient, build.convert(weight, dtype))
    return [
        build.multiply(_through_normalisation(weighted, normalised, row), scale),
        build.reduce(Fn.ADD, widened(build.multiply(gradient, normalised)), rows),
        build.reduce(Fn.ADD, widened(gradient), rows),
    ]


@rule(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    call: Call,
    gradient: Node,
    x: Node,
    weight: Node | None,
    running_mean: Node,
    running_variance: Node,
    mean: Node,
    scale: Node,
    training: bool,
    epsilon: float,
    _: Any,
) -> Gradients:
    gradient, x, others = widened(gradient), widened(x), [0, *range(2, x.rank)]
    if not training:
        mean, scale = running_mean, build.apply(Fn.RSQRT, build.add(widened(running_variance), epsilon))
    scale = build.convert(scale, x.dtype)
    normalised = build.multiply(build.subtract(x, along(mean, x, 1)), along(scale, x, 1))
    gain = scale if weight is None else build.multiply(scale, build.convert(weight, x.dtype))
    return [
        build.multiply(
            _through_normalisation(gradient, normalised, others) if training else gradient, along(gain, x, 1)
        ),
        build.reduce(Fn.ADD, build.multiply(gradient, normalised), others),
        build.reduce(Fn.ADD, gradient, others),
    ]


@rule(aten.embedding_dense_backward.default)
def embedding_backward(call: Call, gradient: Node, index: Node, rows: int, padding: int, by_frequency: bool) -> Any:
    if by_frequency:
        return NotImplemented
    index = build.select(build.equal(index, padding), rows, index) if padding >= 0 else index
    return library.put_points(build.full(call.shape, 0, gradient.dtype), [index], [0], gradient, Fn.ADD)
