"""Legal nodes with their ranges, and the one place where the chip's functions are emitted.

`native` drops whatever the ranges decide, shares repeated work, and computes before a broadcast rather than after.
So an expansion can be written once, for the worst case, and costs only what its operands call for.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.graph import build, ops, ranges
from ranvier.graph.ir import Node, Shape, located
from ranvier.graph.ops import Chip, Fn
from ranvier.graph.ranges import ANYTHING, LIMITS, Range

F32, S32, U32, U8 = DType.F32, DType.S32, DType.U32, DType.U8


class Value:
    """A tensor of a type that the chip has. One of shape `()` stands for itself broadcast to any shape.

    Arithmetic operators and comparisons compute in float32; bitwise operators keep the type.
    """

    __slots__ = ("base", "derived", "dtype", "node", "number", "range", "recipe", "rough", "shape", "step")

    def __init__(self, node: Node, known: Range) -> None:
        self.node = node
        self.dtype = node.dtype
        self.shape = node.shape
        self.range = known
        self.number: float | None = None
        """The value of a constant."""
        self.base: Value | None = None
        """What this is a view of, if the view repeats elements and leaves none out."""
        self.recipe: tuple[Chip, Sequence[Value]] | None = None
        """How to compute this again into another type, while nothing else relies on the node."""
        self.rough: Value | None = None
        """A cheaper stand-in for an integer: the same below 2^24 in magnitude, and at least that far out otherwise."""
        self.step: tuple[Chip, Value, float] | None = None
        """The function of a float32 tensor and a number that gave it."""
        self.derived: dict[object, Value] = {}

    @property
    def low(self) -> float:
        return self.range.low

    @property
    def high(self) -> float:
        return self.range.high

    def at(self, shape: Shape) -> Node:
        """The node, with the given shape."""
        if self.shape == shape:
            return self.node
        if shape not in self.derived:
            with located(self.node.source):
                node = Node(_RESHAPE if math.prod(shape) == 1 else _SPLAT, (self.node,), shape, self.dtype)
            self.derived[shape] = Value(node, self.range)
        return self.derived[shape].node

    def within(self, known: Range) -> Value:
        """Records a fact that holds for every element, even those that a later `select` discards."""
        if self.number is not None:
            return self
        self.range = self.range.meet(known)
        if self.base is not None:
            self.base.within(known)
        return constant(self.low, self.dtype) if self.dtype.is_integer and self.low == self.high else self

    def __add__(self, other: Operand) -> Value:
        return native(Chip.ADD, F32, self, other)

    def __sub__(self, other: Operand) -> Value:
        return native(Chip.SUBTRACT, F32, self, other)

    def __rsub__(self, other: float) -> Value:
        return native(Chip.SUBTRACT, F32, other, self)

    def __mul__(self, other: Operand) -> Value:
        return native(Chip.MULTIPLY, F32, self, other)

    def __neg__(self) -> Value:
        return self * -1

    def __abs__(self) -> Value:
        return self if self.low >= 0 else native(Chip.ABS, F32, self)

    def __lt__(self, other: Operand) -> Value:
        return native(Chip.LESS, U8, self, other)

    def __le__(self, other: Operand) -> Value:
        return native(Chip.LESS_EQUAL, U8, self, other)

    def __gt__(self, other: Operand) -> Value:
        return native(Chip.GREATER, U8, self, other)

    def __ge__(self, other: Operand) -> Value:
        return native(Chip.GREATER_EQUAL, U8, self, other)

    def equals(self, other: Operand) -> Value:
        return native(Chip.EQUAL, U8, self, other)

    def differs(self, other: Operand) -> Value:
        return native(Chip.NOT_EQUAL, U8, self, other)

    def __and__(self, other: Operand) -> Value:
        return exact(Chip.BITWISE_AND, self, other)

    def __or__(self, other: Operand) -> Value:
        return exact(Chip.BITWISE_OR, self, other)

    def __xor__(self, other: Operand) -> Value:
        return exact(Chip.BITWISE_XOR, self, other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        return exact(Chip.LEFT_SHIFT, self, other)

    def __rshift__(self, other: Operand) -> Value:
        return exact(Chip.RIGHT_SHIFT, self, other)


Operand = Value | float

_SPLAT, _RESHAPE, _BITCAST = ops.Broadcast(()), ops.Reshape(), ops.Bitcast()
_NATIVE = {fn: ops.Native(fn) for fn in Chip}
_ONTO = (ops.Reshape, ops.Transpose, ops.Reverse)


@lru_cache(maxsize=4096)
def from_bytes(data: bytes, dtype: DType) -> Value:
    element = np.frombuffer(data, dtype.numpy)[0].item()
    number = float(element) if dtype.is_float else int(element)
    known = Range(number, number, whole=math.isinf(number) or number == int(number)) if number == number else ANYTHING
    with located(Source()):  # Every graph shares the node.
        value = Value(Node(ops.Constant(data), (), (), dtype), known)
    value.number = number
    return value


@lru_cache(maxsize=4096)
def _constant(number: float, sign: float, dtype: DType) -> Value:
    """`sign` keeps the two zeros apart in the cache."""
    return from_bytes(build.constant_value(build.scalar(number, dtype)).tobytes(), dtype)


def constant(number: float, dtype: DType = F32) -> Value:
    """Integers wrap to the type's width."""
    return _constant(number, math.copysign(1, number), dtype)


def forget(values: Iterable[Value]) -> None:
    """Drops what was derived from values that are done with. It refers back to them, and would await the collector."""
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.number is None:  # Every graph shares the constants.
            pending += value.derived.values()
            value.derived.clear()


def view(x: Value, op: ops.Op, shape: Shape) -> Value:
    if not x.shape:
        return x
    result = Value(Node(op, (x.node,), shape, x.dtype), x.range)
    if isinstance(op, ops.Broadcast) or (x.base is not None and isinstance(op, _ONTO)):
        result.base = x
    if x.rough is not None:
        result.rough = view(x.rough, op, shape)
    return result


def _before_broadcast(args: Sequence[Value]) -> tuple[list[Value], ops.Op, Shape] | None:
    """Smaller operands, and the view that takes a function of them to the same function of `args`."""
    views = [(arg.node.op, arg.base) for arg in args if arg.shape and arg.base is not None]
    if not views or len(views) != sum(1 for arg in args if arg.shape):
        return None
    shape = max(arg.shape for arg in args)
    first_op, first_base = views[0]
    if all(op == first_op and base.shape == first_base.shape for op, base in views):
        return [arg.base or arg for arg in args], first_op, shape
    kept = sorted(
        {axis for op, _ in views for axis in (op.axes if isinstance(op, ops.Broadcast) else range(len(shape)))}
    )
    smaller = tuple(shape[axis] for axis in kept)
    if math.prod(smaller) == math.prod(shape):
        return None

    def shrunk(arg: Value) -> Value:
        if arg.base is None or arg.base.shape == smaller:
            return arg.base or arg
        assert isinstance(arg.node.op, ops.Broadcast)
        return view(arg.base, ops.Broadcast(tuple(kept.index(axis) for axis in arg.node.op.axes)), smaller)

    return [shrunk(arg) for arg in args], ops.Broadcast(tuple(kept)), shape


def _emit(op: ops.Op, dtype: DType, args: Sequence[Value], known: Range) -> Value:
    if dtype.is_integer and known.low == known.high:
        return constant(known.low, dtype)
    owner = next((arg for arg in args if arg.number is None), None)
    key = (id(op), dtype, *args)
    if owner is not None and key in owner.derived:
        return owner.derived[key].within(known)
    hoisted = _before_broadcast(args) if owner is not None and (owner.base or not owner.shape) else None
    if hoisted is None:
        shape = max([arg.shape for arg in args])
        result = Value(Node(op, [arg.at(shape) for arg in args], shape, dtype), known)
    else:
        smaller, view_op, shape = hoisted
        result = view(_emit(op, dtype, smaller, known), view_op, shape)
    if owner is not None:
        owner.derived[key] = result
    return result


_FOLDED = {
    Chip.COPY: np.positive,
    Chip.ROUND: np.positive,
    Chip.ADD: np.add,
    Chip.SUBTRACT: np.subtract,
    Chip.MULTIPLY: np.multiply,
    Chip.RECIPROCAL: np.reciprocal,
    Chip.ABS: np.abs,
    Chip.SIGN: np.sign,
    Chip.LOG: np.log,
}


def _folded(fn: Chip, dtype: DType, args: Sequence[Value]) -> Value:
    with np.errstate(all="ignore"):
        number = float(_FOLDED[fn](*[np.float32(arg.number) for arg in args]))
    return constant(number if dtype.is_float else ranges.rounded(Range(number, number), dtype).low, dtype)


def _unchanged(fn: Chip, a: Value, b: Value) -> Value | None:
    """The operand that `fn` would return as it is."""
    if fn is Chip.MULTIPLY:
        return a if b.number == 1 else b if a.number == 1 else None
    if fn is Chip.ADD or fn is Chip.SUBTRACT:
        if fn is Chip.SUBTRACT and b.number == 0 and math.copysign(1, b.number) < 0:
            return None  # That is how a program that wants -0 to become 0 is written.
        return a if b.number == 0 else b if a.number == 0 and fn is Chip.ADD else None
    if fn is Chip.MAXIMUM or fn is Chip.MINIMUM:
        for kept, other in ((a, b), (b, a)):
            if not other.range.nan and (kept.low >= other.high if fn is Chip.MAXIMUM else kept.high <= other.low):
                return kept
    return None


def native(fn: Chip, dtype: DType, *operands: Operand) -> Value:
    """A function that the chip computes in float32. A float32 result may come in any type that holds it."""
    args = [x if isinstance(x, Value) else constant(x) for x in operands]
    a, b = args[0], args[-1]
    if a.number is not None and b.number is not None and fn in _FOLDED:
        return _folded(fn, dtype, args)
    same = _unchanged(fn, a, b) if len(args) == 2 else None
    if same is not None:
        return same if dtype is F32 and (same.dtype.is_float or same.range.small) else cast(same, dtype)
    known = [x.range if x.dtype.is_float or x.range.small else ranges.rounded(x.range, F32) for x in args]
    if a is b and fn is Chip.MULTIPLY:
        known = [ranges.absolute(known[0])] * 2
    result_range = ranges.ARITHMETIC[fn](*known)
    if result_range.low == result_range.high and result_range.whole and not result_range.nan and not a.dtype.is_float:
        return cast(constant(result_range.low), dtype)
    result = _emit(_NATIVE[fn], dtype, args, ranges.rounded(result_range, dtype))
    if dtype is F32 and fn is not Chip.ROUND and result.number is None:
        result.recipe = fn, args
        result.step = (fn, a, b.number) if a.dtype is F32 and b.number is not None else None
    return result


def cast(x: Value, dtype: DType) -> Value:
    """The chip's conversion: through float32, to nearest even, saturating."""
    if x.dtype is dtype:
        return x
    if x.recipe is None:
        return native(Chip.COPY, dtype, x)
    fn, args = x.recipe
    return native(fn, dtype, *args).within(ranges.rounded(x.range, dtype))


_MEANING = {
    Chip.EXACT_ADD: Fn.ADD,
    Chip.EXACT_MULTIPLY: Fn.MULTIPLY,
    Chip.BITWISE_AND: Fn.AND,
    Chip.BITWISE_OR: Fn.OR,
    Chip.BITWISE_XOR: Fn.XOR,
    Chip.LEFT_SHIFT: Fn.SHIFT_LEFT,
    Chip.RIGHT_SHIFT: Fn.SHIFT_RIGHT_LOGICAL,
}


def exact(fn: Chip, a: Value, other: Operand) -> Value:
    """A function of integers of one type that does not pass through float32."""
    dtype = a.dtype
    b = other if isinstance(other, Value) else constant(other, dtype)
    assert b.dtype is dtype and dtype.is_integer
    if a.number is not None and b.number is None and fn not in (Chip.LEFT_SHIFT, Chip.RIGHT_SHIFT):
        a, b = b, a
    if b.number is not None:
        if fn is Chip.BITWISE_AND:
            used = int(ranges.same_width(a.range).high) if a.low >= 0 else -1
            if int(b.number) & used == used:
                return a
        elif b.number == (1 if fn is Chip.EXACT_MULTIPLY else 0):
            return a
    known = ranges.wrapped(ranges.of_integer(_MEANING[fn], dtype, (a.range, b.range)), dtype)
    return _emit(_NATIVE[fn], dtype, (a, b), known)


def bitcast(x: Value, dtype: DType) -> Value:
    if x.dtype is dtype:
        return x
    if x.number is not None:
        assert isinstance(x.node.op, ops.Constant)
        return from_bytes(x.node.op.data, dtype)
    known = ranges.wrapped(x.range, dtype) if x.dtype.is_integer and dtype.is_integer else LIMITS[dtype]
    result = _emit(_BITCAST, dtype, (x,), known)
    if result.number is None:
        result.derived[id(_BITCAST), x.dtype, result] = x
    return result


def select(predicate: Value, on_true: Operand, on_false: Operand, dtype: DType = F32) -> Value:
    """Chooses between values that `dtype` holds, or that may be rounded to it."""
    a, b = (cast(x, dtype) if isinstance(x, Value) else constant(x, dtype) for x in (on_true, on_false))
    if predicate.number is not None or a is b:
        return a if predicate.number else b
    known = a.range.join(b.range)
    if (a.number is None) != (b.number is None):
        fill, kept = (a, b) if b.number is None else (b, a)
        known = kept.range._replace(nan=True) if fill.range.nan else known
    return _emit(_NATIVE[Chip.SELECT], dtype, (predicate, a, b), known)


def maximum(a: Value, b: Operand) -> Value:
    return native(Chip.MAXIMUM, F32, a, b)


def minimum(a: Value, b: Operand) -> Value:
    return native(Chip.MINIMUM, F32, a, b)


def clamp(x: Value, low: float, high: float) -> Value:
    return minimum(maximum(x, low), high)
