"""Inverse trigonometric and hyperbolic functions, in forms that neither cancel near zero nor overflow early."""

import math
from collections.abc import Callable
from functools import wraps

from ranvier.graph import build as b
from ranvier.graph.ir import Node
from ranvier.graph.library.common import widened
from ranvier.graph.ops import Fn

_LARGE = 2.0**20
"""Beyond this, adding 1 to a square changes nothing."""


def _in_f32(function: Callable[[Node], Node]) -> Callable[[Node], Node]:
    return wraps(function)(lambda x: b.convert(function(widened(x)), x.dtype))


def _other_side(x: Node) -> Node:
    return b.apply(Fn.SQRT, b.multiply(b.subtract(1, x), b.add(1, x)))


def _half_exp(size: Node) -> Node:
    root = b.apply(Fn.EXP, b.multiply(size, 0.5))
    return b.multiply(b.multiply(root, 0.5), root)


def _log_of_twice(x: Node) -> Node:
    return b.add(b.apply(Fn.LOG, b.maximum(x, _LARGE)), math.log(2))


@_in_f32
def asin(x: Node) -> Node:
    return b.apply(Fn.ATAN2, x, _other_side(x))


@_in_f32
def acos(x: Node) -> Node:
    return b.apply(Fn.ATAN2, _other_side(x), x)


@_in_f32
def cosh(x: Node) -> Node:
    half = _half_exp(b.apply(Fn.ABS, x))
    return b.add(half, b.divide(0.25, half))


@_in_f32
def sinh(x: Node) -> Node:
    return b.multiply(b.apply(Fn.TANH, x), cosh(x))


@_in_f32
def asinh(x: Node) -> Node:
    size = b.apply(Fn.ABS, x)
    small = b.minimum(size, _LARGE)
    square = b.multiply(small, small)
    excess = b.divide(square, b.add(1, b.apply(Fn.SQRT, b.add(square, 1))))
    result = b.select(b.greater(size, _LARGE), _log_of_twice(size), b.apply(Fn.LOG1P, b.add(small, excess)))
    return b.multiply(b.apply(Fn.SIGN, x), result)


@_in_f32
def acosh(x: Node) -> Node:
    above = b.subtract(b.minimum(x, _LARGE), 1)
    root = b.multiply(b.apply(Fn.SQRT, above), b.apply(Fn.SQRT, b.add(above, 2)))
    return b.select(b.greater(x, _LARGE), _log_of_twice(x), b.apply(Fn.LOG1P, b.add(above, root)))


@_in_f32
def atanh(x: Node) -> Node:
    return b.multiply(b.subtract(b.apply(Fn.LOG1P, x), b.apply(Fn.LOG1P, b.apply(Fn.NEGATE, x))), 0.5)
