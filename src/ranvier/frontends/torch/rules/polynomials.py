"""Orthogonal polynomials, by their recurrences. The degree may be data, so each step is one turn of a loop."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ranvier.base.dtypes import DType
from ranvier.frontends.torch.registry import Call, as_node, aten, rule, wide
from ranvier.graph import build
from ranvier.graph.build import Operand, add, divide, multiply, subtract
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn

_HIGHEST_HERMITE = 128
"""Above this degree, PyTorch gives NaN in float32."""


class _Family(NamedTuple):
    first: tuple[int, int]
    """The polynomial of degree 1, as a slope and an intercept. That of degree 0 is 1."""
    step: Callable[[Node, Node, Node, Node], Node]
    """The one of degree `k + 1`, from `x`, `k` and those of the degrees `k` and `k - 1`."""
    highest: float = math.inf


def _chebyshev(x: Node, k: Node, current: Node, previous: Node) -> Node:
    return subtract(multiply(add(x, x), current), previous)


def _hermite(scale: int, x: Node, k: Node, current: Node, previous: Node) -> Node:
    return multiply(subtract(multiply(x, current), multiply(k, previous)), scale)


def _laguerre(x: Node, k: Node, current: Node, previous: Node) -> Node:
    return divide(subtract(multiply(add(add(k, k), subtract(1, x)), current), multiply(k, previous)), add(k, 1))


def _legendre(x: Node, k: Node, current: Node, previous: Node) -> Node:
    return divide(subtract(multiply(multiply(add(add(k, k), 1), x), current), multiply(k, previous)), add(k, 1))


_FAMILIES = {
    "chebyshev_polynomial_t": _Family((1, 0), _chebyshev),
    "chebyshev_polynomial_u": _Family((2, 0), _chebyshev),
    "chebyshev_polynomial_v": _Family((2, -1), _chebyshev),
    "chebyshev_polynomial_w": _Family((2, 1), _chebyshev),
    "hermite_polynomial_h": _Family((2, 0), partial(_hermite, 2), _HIGHEST_HERMITE),
    "hermite_polynomial_he": _Family((1, 0), partial(_hermite, 1), _HIGHEST_HERMITE),
    "laguerre_polynomial_l": _Family((-1, 1), _laguerre),
    "legendre_polynomial_p": _Family((1, 0), _legendre),
}


def polynomial(family: _Family, is_shifted: bool, call: Call, operand: Operand, order: Operand) -> Node:
    x, degree = (build.broadcast_to(as_node(each, wide(call.dtype)), call.shape) for each in (operand, order))
    x = subtract(add(x, x), 1) if is_shifted else x
    degree = build.convert(degree, DType.S32)
    too_high = build.greater(degree, min(family.highest, 2**31 - 1))

    def goes_on(k: Node, degree: Node, *_: Node) -> list[Node]:
        return [build.reduce(Fn.OR, build.less(k, degree), range(degree.rank))]

    def step(k: Node, degree: Node, x: Node, current: Node, previous: Node) -> list[Node]:
        rises = build.less(k, degree)
        live_x, live_current, live_previous = (build.select(rises, each, 0) for each in (x, current, previous))
        following = family.step(live_x, build.convert(k, x.dtype), live_current, live_previous)
        return [add(k, 1), degree, x, build.select(rises, following, current), current]

    first = add(multiply(x, family.first[0]), family.first[1])
    state = [build.scalar(1, DType.S32), build.select(too_high, 0, degree), x, first, build.full(x.shape, 1, x.dtype)]
    value = build.while_(build.function(state, goes_on), build.function(state, step), state)[3]
    lowest = build.convert(build.equal(degree, 0), x.dtype)
    return build.select(too_high, math.nan, build.select(build.greater(degree, 0), value, lowest))


for _name, _family in _FAMILIES.items():
    rule(getattr(aten, f"special_{_name}"))(partial(polynomial, _family, False))
    if _family.step is _chebyshev:
        rule(getattr(aten, f"special_shifted_{_name}"))(partial(polynomial, _family, True))
