"""The range of each integer in a graph that is not yet legalised: enough to tell that a check cannot fail."""

import math
from functools import reduce

import numpy as np

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops, ranges
from ranvier.graph.ir import Node, ordered
from ranvier.graph.ops import Chip, Fn
from ranvier.graph.ranges import LIMITS, Range

_MOVES = (ops.View, ops.Pad, ops.Concatenate, ops.Gather, ops.Pick)
_FOLLOWED = (*_MOVES, ops.Scatter, ops.Elementwise, ops.Convert, ops.Bitcast, ops.Reduce, ops.ReduceWindow)
_ROUNDINGS = (Fn.FLOOR, Fn.CEIL, Fn.ROUND_HALF_EVEN)
_DEEPEST_CLAMP = 6


class Bounds:
    def __init__(self) -> None:
        self._known: dict[Node, Range] = {}
        self._assumed: dict[Node, Range] = {}
        self.distinct: set[Node] = set()
        """Vectors that the caller knows to hold no value twice, and none below 0."""

    def assume(self, node: Node, low: int, high: int) -> None:
        """Records what the caller knows of `node`. Values that were asked about earlier gain only once forgotten."""
        self._known[node] = self._assumed[node] = self.of(node).meet(ranges.integers(low, high))

    def is_distinct(self, node: Node) -> bool:
        while isinstance(node.op, ops.Reshape) or (isinstance(node.op, ops.Convert) and node.dtype is DType.S64):
            node = node.args[0]
        return node in self.distinct

    def forget_derived(self) -> None:
        self._known = dict(self._assumed)

    def of(self, node: Node) -> Range:
        for each in ordered([node], self._needs):
            if each not in self._known:
                self._known[each] = self._derived(each, [self._known[arg] for arg in self._needs(each)])
        return self._known[node]

    def _needs(self, node: Node) -> tuple[Node, ...]:
        if node in self._known or not isinstance(node.op, _FOLLOWED):
            return ()
        return () if any(x.dtype.is_float for x in (node, *node.args)) else node.args

    def _derived(self, node: Node, args: list[Range]) -> Range:
        op = node.op
        if node.dtype.is_float or node.size == 0:
            return LIMITS[node.dtype]
        if isinstance(op, ops.Constant):
            values = build.constant_value(node)
            return ranges.integers(int(values.min()), int(values.max()))
        if isinstance(op, ops.Iota):
            return _wrapped(ranges.integers(0, node.shape[op.axis] - 1), node.dtype)
        if isinstance(op, ops.Convert) and node.args[0].dtype.is_float and node.dtype is not DType.PRED:
            (low, high), limits = _clamps(node.args[0]), LIMITS[node.dtype]  # It saturates, and NaN gives 0.
            return ranges.integers(int(min(max(low, limits.low), 0)), int(max(min(high, limits.high), 0)))
        if not args:
            return LIMITS[node.dtype]
        if isinstance(op, ops.Elementwise):
            return _elementwise(op.fn, node.dtype, args)
        if isinstance(op, ops.Reduce):
            return _reduced(op.fn, node, args[0])
        if isinstance(op, ops.ReduceWindow):
            total = ranges.total(args[0], math.prod(window.size for window in op.windows))
            return _wrapped(total, node.dtype) if op.fn is Fn.ADD else LIMITS[node.dtype]
        if isinstance(op, ops.Convert) or (isinstance(op, ops.Bitcast) and node.dtype is not DType.PRED):
            return _wrapped(args[0], node.dtype)
        if isinstance(op, ops.Bitcast):
            return LIMITS[node.dtype]
        if isinstance(op, ops.Scatter):
            return args[0].join(args[2])
        return reduce(Range.join, args) if isinstance(op, ops.Pad | ops.Concatenate) else args[0]


def _clamps(x: Node, depth: int = _DEEPEST_CLAMP) -> tuple[float, float]:
    """What the clamps that a float has just passed through leave of it, in whole numbers."""
    if isinstance(x.op, ops.Constant) and x.size:
        values = build.constant_value(x).astype(np.float64)
        if np.isfinite(values).all():
            return math.floor(values.min()), math.ceil(values.max())
    fn = x.op.fn if isinstance(x.op, ops.Elementwise) else None
    if depth and fn in (Fn.MINIMUM, Fn.MAXIMUM):
        choose = min if fn is Fn.MINIMUM else max
        lows, highs = zip(*(_clamps(arg, depth - 1) for arg in x.args), strict=True)
        return choose(lows), choose(highs)
    if depth and (fn in _ROUNDINGS or isinstance(x.op, ops.View)):
        return _clamps(x.args[0], depth - 1)
    return -math.inf, math.inf


def _wrapped(known: Range, dtype: DType) -> Range:
    if dtype is DType.PRED:
        return ranges.ARITHMETIC[Chip.NOT_EQUAL](known, ranges.integers(0, 0))
    return ranges.wrapped(known, dtype)


def _elementwise(fn: Fn, dtype: DType, args: list[Range]) -> Range:
    if fn in ops.COMPARISONS:
        return ranges.ARITHMETIC[Chip(fn)](*args)
    if fn is Fn.SELECT:
        test, on_true, on_false = args
        return on_true if test.low == 1 else on_false if test.high == 0 else on_true.join(on_false)
    if dtype is not DType.PRED:
        return ranges.wrapped(ranges.of_integer(fn, dtype, args), dtype)
    if fn is Fn.NOT:
        return ranges.subtract(ranges.integers(1, 1), args[0])
    if fn in (Fn.AND, Fn.OR):
        return ranges.minimum(*args) if fn is Fn.AND else ranges.maximum(*args)
    return LIMITS[dtype]


def _reduced(fn: Fn, node: Node, element: Range) -> Range:
    assert isinstance(node.op, ops.Reduce)
    if fn in (Fn.MAXIMUM, Fn.MINIMUM) or (node.dtype is DType.PRED and fn in (Fn.AND, Fn.OR)):
        return element
    if fn is Fn.ADD:
        return _wrapped(ranges.total(element, math.prod(node.args[0].shape[a] for a in node.op.axes)), node.dtype)
    return LIMITS[node.dtype]
