"""Complex tensors as pairs of real ones. The graph has no complex type."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ranvier.graph import build as b
from ranvier.graph.ir import Node
from ranvier.graph.library import functions
from ranvier.graph.library.common import element, widened
from ranvier.graph.ops import Fn


@dataclass(frozen=True, slots=True)
class Complex:
    real: Node
    imag: Node

    def each(self, change: Callable[[Node], Node]) -> "Complex":
        return Complex(change(self.real), change(self.imag))


def from_pairs(x: Node) -> Complex:
    """The last axis holds the real and the imaginary part."""
    return Complex(element(x, x.rank - 1, 0), element(x, x.rank - 1, 1))


def to_pairs(z: Complex) -> Node:
    return b.concatenate([b.reshape(part, (*part.shape, 1)) for part in (z.real, z.imag)], z.real.rank)


def conjugate(z: Complex) -> Complex:
    return Complex(z.real, b.apply(Fn.NEGATE, z.imag))


def bilinear(product: Callable[[Node, Node], Node], left: Complex, right: Complex) -> Complex:
    """The complex form of a product of real tensors, such as a matmul."""
    real = b.subtract(product(left.real, right.real), product(left.imag, right.imag))
    return Complex(real, b.add(product(left.real, right.imag), product(left.imag, right.real)))


def multiply(left: Complex, right: Complex) -> Complex:
    return bilinear(b.multiply, left, right)


def _scaled(z: Complex) -> tuple[Complex, Node]:
    """`z` times a power of two that keeps its square within float32, and that power."""
    z = z.each(widened)
    size = b.maximum(b.apply(Fn.ABS, z.real), b.apply(Fn.ABS, z.imag))
    unless_large = b.select(b.less(size, 2.0**-40), b.scalar(2.0**90, size.dtype), 1)
    scale = b.select(b.greater(size, 2.0**40), 2.0**-90, unless_large)
    return z.each(lambda part: b.multiply(part, scale)), scale


def _squared_magnitude(z: Complex) -> Node:
    return b.add(b.multiply(z.real, z.real), b.multiply(z.imag, z.imag))


def magnitude(z: Complex) -> Node:
    z, scale = _scaled(z)
    return b.divide(b.apply(Fn.SQRT, _squared_magnitude(z)), scale)


def divide(left: Complex, right: Complex) -> Complex:
    right, scale = _scaled(right)
    norm = _squared_magnitude(right)
    return multiply(left, conjugate(right).each(lambda part: b.multiply(b.divide(part, norm), scale)))


def angle(z: Complex) -> Node:
    return b.apply(Fn.ATAN2, z.imag, z.real)


def polar(size: Node, turn: Node) -> Complex:
    return Complex(b.multiply(size, b.apply(Fn.COS, turn)), b.multiply(size, b.apply(Fn.SIN, turn)))


def exp(z: Complex) -> Complex:
    return polar(b.apply(Fn.EXP, z.real), z.imag)


def log(z: Complex) -> Complex:
    return Complex(b.apply(Fn.LOG, magnitude(z)), angle(z))


def sqrt(z: Complex) -> Complex:
    """The larger part comes from a sum of magnitudes, and the smaller from that, so that nothing cancels."""
    larger = b.apply(Fn.SQRT, b.add(b.multiply(magnitude(z), 0.5), b.multiply(b.apply(Fn.ABS, z.real), 0.5)))
    smaller = b.divide(z.imag, b.select(b.equal(larger, 0), 1, b.multiply(larger, 2)))
    on_the_left, below = b.less(z.real, 0), b.less(b.divide(1, z.imag), 0)
    signed = b.select(below, b.apply(Fn.NEGATE, larger), larger)
    return Complex(b.select(on_the_left, b.apply(Fn.ABS, smaller), larger), b.select(on_the_left, signed, smaller))


def sign(z: Complex) -> Complex:
    size = magnitude(z)
    return z.each(lambda part: b.divide(part, b.select(b.equal(size, 0), 1, size)))


def power(base: Complex, exponent: Complex) -> Complex:
    is_zero = equal(base, base.each(lambda part: b.scalar(0, part.dtype)))
    result = exp(multiply(log(Complex(b.select(is_zero, 1, base.real), base.imag)), exponent))
    of_zero = b.select(b.greater(exponent.real, 0), 0, b.select(b.less(exponent.real, 0), math.inf, result.real))
    return Complex(b.select(is_zero, of_zero, result.real), result.imag)


def sin(z: Complex) -> Complex:
    real = b.multiply(b.apply(Fn.SIN, z.real), functions.cosh(z.imag))
    return Complex(real, b.multiply(b.apply(Fn.COS, z.real), functions.sinh(z.imag)))


def cos(z: Complex) -> Complex:
    real = b.multiply(b.apply(Fn.COS, z.real), functions.cosh(z.imag))
    return conjugate(Complex(real, b.multiply(b.apply(Fn.SIN, z.real), functions.sinh(z.imag))))


def equal(left: Complex, right: Complex) -> Node:
    return b.and_(b.equal(left.real, right.real), b.equal(left.imag, right.imag))
