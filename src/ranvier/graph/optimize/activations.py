"""Rules that recognise a spelled-out activation, which the Scalar engine computes in one instruction."""

import math

import ml_dtypes

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.rewriter import Facts, fn_of, rule

_DEEPEST = 6
_CUBIC_SHARE = 0.044715

Polynomial = dict[int, float]
"""The coefficient of each power."""


def _unrounded(node: Node, dtype: DType) -> Node:
    """PyTorch computes some steps on 16-bit floats in float32, and rounds after each."""
    while (
        isinstance(node.op, ops.Convert) and dtype.bits == 16 and {node.dtype, node.args[0].dtype} == {dtype, DType.F32}
    ):
        node = node.args[0]
    return node


def _affine(node: Node, dtype: DType = DType.F32) -> tuple[Node, float, float]:
    """`node` as `scale * x + shift` with constant `scale` and `shift`: (x, scale, shift)."""
    scale, shift = 1.0, 0.0
    for _ in range(_DEEPEST):
        node = _unrounded(node, dtype)
        fn = fn_of(node)
        value = build.splat_value(node.args[1]) if fn in (Fn.ADD, Fn.MULTIPLY, Fn.DIVIDE) else None
        if fn is Fn.NEGATE:
            scale = -scale
        elif not value:
            break
        elif fn is Fn.ADD:
            shift += scale * value
        else:
            scale *= value if fn is Fn.MULTIPLY else 1 / value
        node = node.args[0]
    return node, scale, shift


def _polynomial(node: Node, x: Node, dtype: DType, depth: int = _DEEPEST) -> Polynomial | None:
    node = _unrounded(node, dtype)
    if node is _unrounded(x, dtype):
        return {1: 1.0}
    if (value := build.splat_value(node)) is not None:
        return {0: value}
    fn = fn_of(node)
    if depth == 0 or fn not in (Fn.ADD, Fn.MULTIPLY, Fn.DIVIDE):
        return None
    left, right = (_polynomial(arg, x, dtype, depth - 1) for arg in node.args)
    if left is None or right is None:
        return None
    if fn is Fn.ADD:
        return {power: left.get(power, 0) + right.get(power, 0) for power in left.keys() | right.keys()}
    if fn is Fn.DIVIDE:
        return {power: a / right[0] for power, a in left.items()} if right.keys() == {0} and right[0] else None
    product: Polynomial = {}
    for i, a in left.items():
        for j, b in right.items():
            product[i + j] = product.get(i + j, 0) + a * b
    return product


def _close(value: float, wanted: float, dtype: DType) -> bool:
    """Whether `value` is `wanted` as someone would write it for that type."""
    return math.isclose(value, wanted, rel_tol=max(2e-6, 2 * float(ml_dtypes.finfo(dtype.numpy).eps)))


def _gelu_of(gate: Node, x: Node) -> tuple[Fn, float] | None:
    """The form of GELU, and the scale `s`, for which `gate` is the erf or tanh in GELU(s * x)."""
    inner = _polynomial(gate.args[0], x, gate.dtype) or {}
    if fn_of(gate) is Fn.ERF:
        return (Fn.GELU, inner[1] * math.sqrt(2)) if inner.keys() == {1} else None
    scale = inner.get(1, 0) / math.sqrt(2 / math.pi)
    fits = inner.keys() == {1, 3} and _close(inner[3], inner[1] * scale * scale * _CUBIC_SHARE, gate.dtype)
    return (Fn.GELU_TANH, scale) if fits else None


@rule(Fn.MULTIPLY)
def recognise_gelu(node: Node, facts: Facts) -> Node | None:
    """Only with constant coefficients: one that is a run-time value could be anything."""
    if not node.dtype.is_float or node.dtype.bits < 16 or node.args[1] in facts.static:
        return None
    for gated, other in node.args, node.args[::-1]:
        gate, gate_scale, gate_shift = _affine(gated, node.dtype)
        if fn_of(gate) not in (Fn.ERF, Fn.TANH) or gate_scale != gate_shift:
            continue
        for x, x_scale, x_shift in _readings(other):
            form = _gelu_of(gate, x)
            if form and not x_shift and 2**-8 < abs(form[1]) < 2**8:
                scale = 1.0 if _close(form[1], 1, node.dtype) else form[1]
                gelu = build.apply(form[0], build.multiply(x, scale))
                return build.convert(build.multiply(gelu, 2 * gate_scale * x_scale / scale), node.dtype)
    return None


def _readings(node: Node) -> list[tuple[Node, float, float]]:
    """Ways to see `node` as a multiple of something."""
    factor = build.splat_value(node.args[1]) if fn_of(node) is Fn.MULTIPLY else None
    return [(node, 1.0, 0.0), *([(node.args[0], factor, 0.0)] if factor else []), _affine(node, node.dtype)]


@rule(Fn.DIVIDE)
def recognise_sigmoid(node: Node, facts: Facts) -> Node | None:
    """`y / (1 + exp(-x))`, where `y` is 1 or `x`."""
    numerator, (decay, scale, shift) = node.args[0], _affine(node.args[1])
    if fn_of(decay) is not Fn.EXP or (scale, shift) != (1, 1):
        return None
    x = build.apply(Fn.NEGATE, decay.args[0])
    if build.splat_value(numerator) == 1:
        return build.apply(Fn.SIGMOID, x)
    negated = decay.args[0]
    return build.apply(Fn.SILU, numerator) if fn_of(negated) is Fn.NEGATE and negated.args[0] is numerator else None


@rule(Fn.MULTIPLY)
def recognise_silu(node: Node, facts: Facts) -> Node | None:
    for x, gate in node.args, node.args[::-1]:
        if fn_of(gate) is Fn.SIGMOID and gate.args[0] is x:
            return build.apply(Fn.SILU, x)
    return None
