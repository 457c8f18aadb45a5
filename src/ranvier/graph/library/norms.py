"""Batch and RMS normalisation. `axis` is the feature axis, and narrow floats are worked in f32."""

from ranvier.graph import build as b
from ranvier.graph.ir import Node
from ranvier.graph.library.common import other_axes, widened, with_extent
from ranvier.graph.ops import Fn


def batch_norm_inference(
    x: Node, scale: Node, offset: Node, mean: Node, variance: Node, epsilon: float, axis: int
) -> Node:
    wide = widened(x)
    scale, offset, mean, variance = (_along(each, wide, axis) for each in (scale, offset, mean, variance))
    gain = b.multiply(scale, _inverse_deviation(variance, epsilon))
    return b.convert(b.add(b.multiply(b.subtract(wide, mean), gain), offset), x.dtype)


def batch_norm_training(x: Node, scale: Node, offset: Node, epsilon: float, axis: int) -> tuple[Node, Node, Node]:
    """The normalised `x`, its mean and its variance."""
    wide = widened(x)
    mean = _mean(wide, axis)
    centred = b.subtract(wide, mean)
    variance = _mean(b.multiply(centred, centred), axis)
    gain = b.multiply(_along(scale, wide, axis), _inverse_deviation(variance, epsilon))
    result = b.add(b.multiply(centred, gain), _along(offset, wide, axis))
    return b.convert(result, x.dtype), _like(mean, scale), _like(variance, scale)


def batch_norm_gradient(
    x: Node, scale: Node, mean: Node, variance: Node, gradient: Node, epsilon: float, axis: int
) -> tuple[Node, Node, Node]:
    """The gradients of the operand, the scale and the offset."""
    b.require(gradient.type == x.type, "the gradient must have the operand's type", x, gradient)
    wide, gradient = widened(x), widened(gradient)
    inverse = _inverse_deviation(_along(variance, wide, axis), epsilon)
    normalised = b.multiply(b.subtract(wide, _along(mean, wide, axis)), inverse)
    others = other_axes(x.rank, [axis])
    of_offset = b.reduce(Fn.ADD, gradient, others, keep_axes=True)
    of_scale = b.reduce(Fn.ADD, b.multiply(gradient, normalised), others, keep_axes=True)
    explained = b.multiply(b.add(of_offset, b.multiply(normalised, of_scale)), _share(x, axis))
    of_x = b.multiply(b.subtract(gradient, explained), b.multiply(_along(scale, wide, axis), inverse))
    return b.convert(of_x, x.dtype), _like(of_scale, scale), _like(of_offset, scale)


def rms_norm(x: Node, scale: Node, epsilon: Node, axis: int) -> Node:
    wide = widened(x)
    squares = b.reduce(Fn.ADD, b.multiply(wide, wide), [axis], keep_axes=True)
    inverse = _inverse_deviation(b.multiply(squares, 1 / max(x.shape[axis], 1)), b.convert(epsilon, wide.dtype))
    scale = _along(b.reshape(scale, [scale.size]), wide, axis)
    return b.convert(b.multiply(b.multiply(wide, inverse), scale), x.dtype)


def _along(vector: Node, x: Node, axis: int) -> Node:
    fits = x.dtype.is_float and 0 <= axis < x.rank and vector.shape == (x.shape[axis],)
    b.require(fits, f"a norm needs floats, and one value for each feature of axis {axis}", x, vector)
    return b.reshape(b.convert(vector, x.dtype), with_extent([1] * x.rank, axis, vector.size))


def _like(statistic: Node, vector: Node) -> Node:
    return b.convert(b.reshape(statistic, vector.shape), vector.dtype)


def _share(x: Node, axis: int) -> float:
    return x.shape[axis] / max(x.size, 1)


def _mean(x: Node, axis: int) -> Node:
    return b.multiply(b.reduce(Fn.ADD, x, other_axes(x.rank, [axis]), keep_axes=True), _share(x, axis))


def _inverse_deviation(variance: Node, epsilon: b.Operand) -> Node:
    return b.apply(Fn.RSQRT, b.add(variance, epsilon))
