"""Arithmetic identities. All keep infinities and NaNs; as in XLA, `x + 0` is `x` even for -0, but `x - -0` is kept."""

import math

import ml_dtypes
import numpy as np

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.ir import Node
from ranvier.graph.library.common import widened
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.rewriter import Facts, fn_of, rule

_SHIFTS = (Fn.SHIFT_LEFT, Fn.SHIFT_RIGHT_LOGICAL, Fn.SHIFT_RIGHT_ARITHMETIC)
_RIGHT_IDENTITY = {Fn.SUBTRACT: 0, Fn.DIVIDE: 1, Fn.POWER: 1} | dict.fromkeys(_SHIFTS, 0)


@rule(*ops.REDUCERS, Fn.EQUAL, Fn.NOT_EQUAL)
def put_constant_last(node: Node, facts: Facts) -> Node | None:
    left, right = node.args
    if left in facts.static and build.splat_value(left) is not None and build.splat_value(right) is None:
        return Node(node.op, (right, left), node.shape, node.dtype)
    return None


@rule(*ops.REDUCERS, *_RIGHT_IDENTITY)
def drop_identity(node: Node, facts: Facts) -> Node | None:
    fn, (left, right) = fn_of(node), node.args
    assert fn is not None
    if left is right and fn in (Fn.MAXIMUM, Fn.MINIMUM, Fn.AND, Fn.OR):
        return left
    value = build.splat_value(right) if right in facts.static else None
    if value is None or (fn is Fn.SUBTRACT and not build.is_positive_zero(right)):
        return None
    if value == (_RIGHT_IDENTITY[fn] if fn in _RIGHT_IDENTITY else build.identity(fn, node.dtype)):
        return left
    absorbs = value == 0 if fn in (Fn.MULTIPLY, Fn.AND) else fn is Fn.OR and value == build.identity(Fn.AND, node.dtype)
    return right if absorbs and not node.dtype.is_float else None


def _is_power_of_two(value: float) -> bool:
    return abs(math.frexp(value)[0]) == 0.5


def is_moderate(scale: float) -> bool:
    """A scale that is not may be there to overflow or underflow, so it is applied just where it stands."""
    return 2.0**-10 < abs(scale) < 2.0**10


def _holds_exactly(value: float, dtype: DType) -> bool:
    normal = abs(value) >= float(ml_dtypes.finfo(dtype.numpy).smallest_normal)
    return normal and math.isfinite(value) and build.splat_value(build.scalar(value, dtype)) == value


@rule(Fn.MULTIPLY, Fn.DIVIDE)
def scale_by_powers_of_two(node: Node, facts: Facts) -> Node | None:
    """Such a scale rounds nothing, so a division by it is a product, and it merges with another scale."""
    x, factor = node.args[0], build.splat_value(node.args[1]) if node.args[1] in facts.static else None
    if not factor or not node.dtype.is_float:
        return None
    if fn_of(node) is Fn.DIVIDE:
        exact = _is_power_of_two(factor) and _holds_exactly(1 / factor, node.dtype)
        return build.multiply(x, 1 / factor) if exact else None
    inner = build.splat_value(x.args[1]) if fn_of(x) is Fn.MULTIPLY else None
    if not inner or not is_moderate(inner):
        return None
    exact = (_is_power_of_two(inner) or _is_power_of_two(factor)) and _holds_exactly(inner * factor, node.dtype)
    return build.multiply(x.args[0], inner * factor) if exact else None


@rule(Fn.POWER)
def expand_small_power(node: Node, facts: Facts) -> Node | None:
    x, exponent = node.args[0], build.splat_value(node.args[1])
    if exponent == 0:
        return build.full(node.shape, 1, node.dtype)
    if exponent in (2, 3):
        square = build.multiply(x, x)
        return square if exponent == 2 else build.multiply(square, x)
    return build.divide(1, x) if exponent == -1 and node.dtype.is_float else None


@rule(Fn.NOT, Fn.NEGATE)
def cancel_double_negation(node: Node, facts: Facts) -> Node | None:
    return node.args[0].args[0] if node.args[0].op == node.op else None


@rule(Fn.EQUAL, Fn.NOT_EQUAL)
def compare_predicate(node: Node, facts: Facts) -> Node | None:
    x = node.args[0]
    if isinstance(x.op, ops.Convert) and x.args[0].dtype is DType.PRED:
        x = x.args[0]
    value = build.splat_value(node.args[1]) if x.dtype is DType.PRED else None
    if value not in (0, 1):
        return None
    return x if (value == 1) == (fn_of(node) is Fn.EQUAL) else build.apply(Fn.NOT, x)


@rule(Fn.SELECT)
def simplify_select(node: Node, facts: Facts) -> Node | None:
    predicate, on_true, on_false = node.args
    known = build.splat_value(predicate)
    if on_true is on_false or known is not None:
        return on_true if known else on_false
    if fn_of(predicate) is Fn.NOT:
        return build.select(predicate.args[0], on_false, on_true)
    if node.dtype is DType.PRED and (build.splat_value(on_true), build.splat_value(on_false)) == (1, 0):
        return predicate
    return None


@rule(Fn.SELECT)
def guard_masked_division(node: Node, facts: Facts) -> Node | None:
    """`where(d == 0, c, x / d)`, as in a norm's gradient, drops the NaN of 0 / 0. The runtime would still report it."""
    predicate, *choices = node.args
    flags = predicate.args[0] if isinstance(predicate.op, ops.Broadcast) else predicate
    test = _before_reshape(flags)
    if fn_of(test) not in (Fn.EQUAL, Fn.NOT_EQUAL, Fn.GREATER) or build.splat_value(test.args[1]) != 0:
        return None
    side = int(fn_of(test) is Fn.EQUAL)
    if fn_of(choices[side]) is not Fn.DIVIDE or not node.dtype.is_float:
        return None
    x, divisor = choices[side].args
    distinct = divisor.args[0] if flags is not predicate and divisor.op == predicate.op else divisor
    if distinct.shape != flags.shape or _before_reshape(distinct) is not _before_reshape(test.args[0]):
        return None
    safe = build.select(flags, 1, distinct) if side else build.select(flags, distinct, 1)
    choices[side] = build.divide(x, safe if distinct is divisor else Node(divisor.op, (safe,), node.shape, node.dtype))
    return build.select(predicate, *choices)


def _before_reshape(x: Node) -> Node:
    return x.args[0] if isinstance(x.op, ops.Reshape) else x


def holds_every_value(source: DType, target: DType) -> bool:
    if source is DType.PRED or source is target:
        return True
    if source.is_float and target.is_float:
        wide, narrow = ml_dtypes.finfo(target.numpy), ml_dtypes.finfo(source.numpy)
        return bool(wide.nmant >= narrow.nmant and wide.nexp >= narrow.nexp)
    if source.is_integer and target.is_float:
        return bool(source.bits <= ml_dtypes.finfo(target.numpy).nmant + 1)
    return source.is_integer and target.is_integer and np.can_cast(source.numpy, target.numpy)


@rule(ops.Convert, ops.Bitcast)
def skip_lossless_step(node: Node, facts: Facts) -> Node | None:
    middle = node.args[0]
    if middle.op != node.op:
        return None
    x = middle.args[0]
    if isinstance(node.op, ops.Bitcast):
        return build.bitcast(x, node.dtype)
    # From a float an integer saturates, where from another integer it wraps.
    saturates = x.dtype.is_integer and middle.dtype.is_float and node.dtype.is_integer
    if holds_every_value(x.dtype, middle.dtype) and (not saturates or holds_every_value(x.dtype, node.dtype)):
        return build.convert(x, node.dtype)
    return None


@rule(Fn.DIVIDE)
def multiply_by_reciprocal(node: Node, facts: Facts) -> Node | None:
    """The chip cannot divide, and a reciprocal is slow: take it once for each distinct divisor."""
    x, divisor = node.args
    if not node.dtype.is_float or node in facts.exact:
        return None
    distinct = divisor.args[0] if isinstance(divisor.op, ops.Broadcast) else divisor
    if fn_of(distinct) is Fn.SQRT:
        inverse = build.apply(Fn.RSQRT, widened(distinct.args[0]))
    elif distinct is not divisor:
        inverse = build.divide(1, widened(distinct))
    else:
        return None
    if isinstance(divisor.op, ops.Broadcast):
        inverse = build.broadcast(inverse, node.shape, divisor.op.axes)
    return build.convert(build.multiply(widened(x), inverse), node.dtype)


@rule(ops.Dot)
def multiply_instead_of_summing_one_term(node: Node, facts: Facts) -> Node | None:
    left, right = node.args
    if left.shape[2] != 1:
        return None
    dtype = node.dtype if holds_every_value(left.dtype, node.dtype) else left.dtype
    if dtype is not node.dtype and not (dtype.is_float and node.dtype.is_float and dtype.bits >= 32):
        return None
    return build.convert(build.multiply(build.convert(left, dtype), build.convert(right, dtype)), node.dtype)


@rule(ops.Dot)
def multiply_before_widening(node: Node, facts: Facts) -> Node | None:
    """The product of two 16-bit floats is exact in float32, and the Tensor engine is four times as quick at it."""
    left, right = map(_before_widening, node.args)
    if left is None or right is None or left.dtype is not right.dtype or node.dtype is not DType.F32:
        return None
    return Node(node.op, (left, right), node.shape, node.dtype)


def _before_widening(x: Node) -> Node | None:
    """The same view of the 16-bit floats from which a float32 tensor was converted."""
    if isinstance(x.op, ops.View):
        source = _before_widening(x.args[0])
        return source and Node(x.op, (source,), x.shape, source.dtype)
    widens = isinstance(x.op, ops.Convert) and x.dtype is DType.F32 and x.args[0].dtype in (DType.BF16, DType.F16)
    return x.args[0] if widens else None


@rule(ops.Dot)
def stack_batches_that_share_an_operand(node: Node, facts: Facts) -> Node | None:
    left, right = node.args
    if node.shape[0] == 1 or not isinstance(right.op, ops.Broadcast) or 0 in right.op.axes:
        return None
    stacked = build.reshape(left, (1, left.size // left.shape[2], left.shape[2]))
    product = Node(
        node.op, (stacked, build.slice_axis(right, 0, 0, 1)), (*stacked.shape[:2], node.shape[2]), node.dtype
    )
    return build.reshape(product, node.shape)
