"""Softmax and the normalisation layers. Statistics are float32, and the large tensor sees as little work as can be."""

import math
from collections.abc import Sequence
from typing import Any

from ranvier.frontends.torch.registry import Call, aten, rule, wide, widened, with_axis
from ranvier.frontends.torch.rules.reductions import mean_over, moments
from ranvier.graph import build
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn


@rule(aten._softmax, aten.softmax.int)
def softmax(call: Call, x: Node, dim: int, _: Any) -> Node:
    return build.softmax(*with_axis(build.convert(x, call.dtype), dim))


@rule(aten._safe_softmax)
def safe_softmax(call: Call, x: Node, dim: int, _: Any) -> Node:
    return build.softmax(*with_axis(build.convert(x, call.dtype), dim), zero_masked_rows=True)


def _inverse_deviation(variance: Node, epsilon: float) -> Node:
    return build.apply(Fn.RSQRT, build.add(variance, epsilon))


def _affine(normalised: Node, call: Call, weight: Node | None, bias: Node | None) -> Node:
    """In the result's own type: the Vector engine is several times faster on 16-bit operands."""
    y = build.convert(normalised, call.dtype)
    y = y if weight is None else build.multiply(y, build.convert(weight, call.dtype))
    return y if bias is None else build.add(y, build.convert(bias, call.dtype))


@rule(aten.native_layer_norm)
def layer_norm(
    call: Call, x: Node, shape: Sequence[int], weight: Node | None, bias: Node | None, epsilon: float
) -> tuple[Node, Node, Node]:
    mean, deviations, variance = moments(widened(x), range(x.rank - len(shape), x.rank))
    scale = _inverse_deviation(variance, epsilon)
    return _affine(build.multiply(deviations, scale), call, weight, bias), mean, scale


@rule(aten.rms_norm)
def rms_norm(call: Call, x: Node, shape: Sequence[int], weight: Node | None, epsilon: float | None) -> Any:
    if epsilon is None:
        return NotImplemented
    x = widened(x)
    mean_square = mean_over(build.multiply(x, x), range(x.rank - len(shape), x.rank))
    return _affine(build.multiply(x, _inverse_deviation(mean_square, epsilon)), call, weight, None)


def _scale_and_shift(x: Node, mean: Node, scale: Node, weight: Node | None, bias: Node | None) -> Node:
    """One multiply-add over `x`. `mean` and `scale` are [channels] or [batch, channels]."""
    scale = scale if weight is None else build.multiply(scale, build.convert(weight, scale.dtype))
    shift = build.subtract(0 if bias is None else build.convert(bias, scale.dtype), build.multiply(mean, scale))
    scale, shift = (build.broadcast(vector, x.shape, range(2 - vector.rank, 2)) for vector in (scale, shift))
    return build.add(build.multiply(x, scale), shift)


@rule(aten.native_group_norm)
def group_norm(
    call: Call,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    batch: int,
    channels: int,
    positions: int,
    groups: int,
    epsilon: float,
) -> tuple[Node, Node, Node]:
    x = widened(x)
    grouped = (batch, groups, channels // groups)
    mean, _, variance = moments(build.reshape(x, (*grouped, positions)), (2, 3))
    scale = _inverse_deviation(variance, epsilon)
    per_channel = [
        build.reshape(build.broadcast_to(statistic, (*grouped, 1)), (batch, channels)) for statistic in (mean, scale)
    ]
    return _scale_and_shift(x, per_channel[0], per_channel[1], weight, bias), mean, scale


@rule(aten._native_batch_norm_legit_no_training)
def batch_norm_inference(
    call: Call, x: Node, weight: Node | None, bias: Node | None, mean: Node, variance: Node, _: float, epsilon: float
) -> tuple[Node, Node, Node]:
    mean, variance = (build.convert(statistic, wide(x.dtype)) for statistic in (mean, variance))
    scale = _inverse_deviation(variance, epsilon)
    return _scale_and_shift(widened(x), mean, scale, weight, bias), mean, scale


def _batch_norm_training(
    x: Node, weight: Node | None, bias: Node | None, epsilon: float
) -> tuple[Node, Node, Node, Node]:
    x = widened(x)
    mean, _, variance = moments(x, [0, *range(2, x.rank)])
    mean, variance = (build.reshape(statistic, x.shape[1:2]) for statistic in (mean, variance))
    scale = _inverse_deviation(variance, epsilon)
    return _scale_and_shift(x, mean, scale, weight, bias), mean, scale, variance


@rule(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    call: Call, x: Node, weight: Node | None, bias: Node | None, training: bool, momentum: float, epsilon: float
) -> tuple[Node, ...]:
    return _batch_norm_training(x, weight, bias, epsilon)[:3]


@rule(aten._native_batch_norm_legit_functional)
def batch_norm(
    call: Call,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node,
    running_variance: Node,
    training: bool,
    momentum: float,
    epsilon: float,
) -> tuple[Node, ...]:
    if not training:
        results = batch_norm_inference(call, x, weight, bias, running_mean, running_variance, momentum, epsilon)
        return *results, running_mean, running_variance
    y, mean, scale, variance = _batch_norm_training(x, weight, bias, epsilon)
    count = math.prod(x.shape[:1] + x.shape[2:])

    def blend(old: Node, new: Node, share: float) -> Node:
        return build.add(build.multiply(build.convert(old, new.dtype), 1 - momentum), build.multiply(new, share))

    unbiased_share = momentum * count / (count - 1) if count > 1 else math.nan
    return y, mean, scale, blend(running_mean, mean, momentum), blend(running_variance, variance, unbiased_share)
