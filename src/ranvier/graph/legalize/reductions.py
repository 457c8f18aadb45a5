"""Reductions, contractions and softmax. Those that the chip cannot do exactly come back as graphs to lower."""

from collections.abc import Sequence
from dataclasses import replace

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops, ranges
from ranvier.graph.ir import Node
from ranvier.graph.legalize import floats, integers, limbs, storage
from ranvier.graph.legalize.integers import STORAGE, Lowered
from ranvier.graph.legalize.quotients import reciprocal
from ranvier.graph.legalize.values import F32, S32, U8, Value, cast, maximum, native, view
from ranvier.graph.ops import Chip, Fn, Window
from ranvier.graph.ranges import ANYTHING, INF, Range


def _sum_range(known: Range, count: int) -> Range:
    total = ranges.total(known, count)
    return total if total.small else ranges.loosened(total, min(count * 2.0**-23, 0.99)).join(total)


def _may_be_empty(window: Window) -> bool:
    """Whether some position of the window could lie wholly in the padding."""
    return max(window.low, window.high) >= (window.size if window.dilation == 1 else 1)


def reduced_range(node: Node, known: Range) -> Range:
    """The range of an integer reduction before it wraps around."""
    assert isinstance(node.op, ops.Reduce | ops.ReduceWindow)
    if node.op.fn is Fn.ADD:
        return ranges.total(known, limbs.terms(node))
    if node.op.fn is Fn.MULTIPLY:
        return ranges.of_integer(Fn.POWER, node.dtype, (known, ranges.integers(0, limbs.terms(node))))
    return known if node.op.fn in (Fn.MAXIMUM, Fn.MINIMUM) else ranges.same_width(known)


def _float_reduction(node: Node, op: ops.Reduce | ops.ReduceWindow, x: Value) -> Value:
    known, dtype = x.range, STORAGE[node.dtype]
    if op.fn is Fn.ADD:
        known = _sum_range(known, limbs.terms(node))
        known = known._replace(low=x.low) if x.low > 0 and isinstance(op, ops.Reduce) else known
    elif op.fn is Fn.MULTIPLY:
        known = ANYTHING._replace(low=0) if x.low >= 0 else ANYTHING
    elif isinstance(op, ops.ReduceWindow) and any(map(_may_be_empty, op.windows)):
        known = known._replace(low=-INF) if op.fn is Fn.MAXIMUM else known._replace(high=INF)
        x = x if x.dtype.is_float else cast(x, dtype)  # The padding takes the operand's type.
    return Value(Node(op, (x.at(node.args[0].shape),), node.shape, dtype), ranges.rounded(known, dtype))


def reduction(node: Node, x: Lowered) -> Lowered | Node:
    op, shape = node.op, node.args[0].shape
    assert isinstance(op, ops.Reduce | ops.ReduceWindow)
    if node.dtype.is_float:
        assert isinstance(x, Value)
        return _float_reduction(node, op, x)
    if isinstance(op, ops.ReduceWindow) and op.fn is not Fn.ADD and any(map(_may_be_empty, op.windows)):
        # The identity may lie outside the operand's range, and even outside the type that holds it.
        return build.reduce_window(op.fn, *limbs.padded(op.fn, node.args[0], op.windows))
    if node.dtype is DType.PRED:
        assert isinstance(x, Value)
        fn = {Fn.OR: Fn.MAXIMUM, Fn.AND: Fn.MINIMUM, Fn.XOR: Fn.XOR}[integers.LOGIC.get(op.fn, op.fn)]
        return Value(Node(replace(op, fn=fn), (x.at(shape),), node.shape, U8), ranges.LIMITS[DType.PRED])
    known = reduced_range(node, x.range)
    if op.fn in (Fn.AND, Fn.OR, Fn.XOR):
        words = storage.parts(x, node.dtype, known, shape)
        return storage.assembled([Node(op, (word,), node.shape, word.dtype) for word in words], node.dtype, known)
    if not (known.small and isinstance(x, Value)):
        return limbs.expand_reduction(node, x.range)
    dtype = x.dtype if ranges.fits(known, x.dtype) else S32
    return integers.convert(Value(Node(op, (x.at(shape),), node.shape, dtype), known), node.dtype)


def contraction(node: Node, args: Sequence[Lowered]) -> Lowered | Node:
    """As in XLA, operands of another kind than the result are first converted to its type."""
    source, dtype = node.args[0].dtype, node.dtype
    if dtype is DType.PRED:
        counts = Node(node.op, [build.convert(x, DType.BF16) for x in node.args], node.shape, F32)
        return build.convert(counts, dtype)
    if source is not dtype and not (source.is_float and dtype.is_float):
        return Node(node.op, [build.convert(x, dtype) for x in node.args], node.shape, dtype)
    left, right = args
    if dtype.is_integer:
        return limbs.expand_contraction(node, left.range, right.range)
    assert isinstance(left, Value) and isinstance(right, Value)
    known = ANYTHING
    if left.range is not ANYTHING and right.range is not ANYTHING:
        known = ranges.rounded(_sum_range(ranges.multiply(left.range, right.range), limbs.terms(node)), STORAGE[dtype])
    shared = floats.common_type((left, right), STORAGE[source])
    operands = cast(left, shared).at(node.args[0].shape), cast(right, shared).at(node.args[1].shape)
    return Value(Node(node.op, operands, node.shape, STORAGE[dtype]), known)


def softmax(node: Node, x: Value) -> Value:
    assert isinstance(node.op, ops.Softmax)
    shape, last, dtype = node.shape, node.rank - 1, STORAGE[node.dtype]
    along_rows = ops.Broadcast(tuple(range(last)))

    def per_row(fn: Fn, value: Value, dtype: DType) -> Value:
        return Value(Node(ops.Reduce(fn, (last,)), (value.at(shape),), shape[:last], dtype), ANYTHING)

    top = per_row(Fn.MAXIMUM, x, x.dtype if x.dtype.is_float else F32)
    if node.op.zero_masked_rows:
        top = maximum(top, -ranges.LARGEST)
    weights = native(Chip.EXP, dtype if dtype.bits > 8 else F32, x - view(top, along_rows, shape))
    total = per_row(Fn.ADD, weights, F32)
    if node.op.zero_masked_rows:
        total = maximum(total, 0.5)  # A row with anything in it adds up to 1 or more.
    result = cast(weights * view(reciprocal(total), along_rows, shape), dtype)
    return result.within(Range(0, 1.25, nan=True))
