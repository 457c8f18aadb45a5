"""Walks a graph, and gives each node a value on the chip."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ranvier.base.dtypes import DType
from ranvier.graph import build, demands, ops, ranges
from ranvier.graph.ir import Graph, Node, beneath_views, credit, current_source, located
from ranvier.graph.legalize import (
    collectives,
    control,
    conversions,
    floats,
    integers,
    leaves,
    limbs,
    pairs,
    reductions,
    storage,
    values,
)
from ranvier.graph.legalize.integers import STORAGE, Lowered, Wide
from ranvier.graph.legalize.values import Value
from ranvier.graph.ops import Chip, Fn
from ranvier.graph.ranges import LIMITS


def lower(graph: Graph, arguments: Sequence[Lowered], *, precise_outputs: bool = False) -> dict[Node, Lowered]:
    """The value of each node, given those of the parameters."""
    lowering = _Lowering(graph, arguments, precise_outputs)
    with located(current_source()):
        for node in graph.nodes:
            if node not in lowering.values:
                credit(node.source)
                lowering.visit(node)
    return lowering.values


def _narrow(args: Sequence[Lowered]) -> list[Value]:
    narrow = [x for x in args if isinstance(x, Value)]
    assert len(narrow) == len(args)
    return narrow


def _wrapped_index(node: Node) -> tuple[Node, int] | None:
    """The index and the extent, if the `select` is how frameworks count a negative index from the end."""
    test, on_true, on_false = node.args
    if test.op == ops.Elementwise(Fn.GREATER_EQUAL):
        on_true, on_false = on_false, on_true
    elif test.op != ops.Elementwise(Fn.LESS):
        return None
    if test.args[0] is not on_false or build.splat_value(test.args[1]) != 0:
        return None
    if on_true.op != ops.Elementwise(Fn.ADD) or on_false not in on_true.args:
        return None
    extent = build.splat_value(on_true.args[on_true.args[0] is on_false])
    return (on_false, int(extent)) if extent is not None and extent > 0 else None


class _Lowering:
    def __init__(self, graph: Graph, arguments: Sequence[Lowered], precise_outputs: bool) -> None:
        self.values: dict[Node, Lowered] = dict(zip(graph.parameters, arguments, strict=True))
        self.results: dict[Node, list[Lowered]] = {}
        self.precise = demands.last_bit_matters(graph, in_outputs=precise_outputs)
        self.exact = demands.exact_results(graph, self.precise)
        self.narrowed = demands.only_read_narrowed(graph)
        self.rounded = self.precise | demands.narrowed_for_the_rounding(graph, self.narrowed)

    def visit(self, node: Node) -> None:
        op = node.op
        if isinstance(op, ops.Result):
            self.values[node] = self.results[node.args[0]][op.index]
            return
        args = [self.values[arg] for arg in node.args]
        if isinstance(op, (ops.Repeat, ops.While, ops.If)):
            inner = partial(lower, precise_outputs=node in self.precise)
            self.results[node] = (control.branch if isinstance(op, ops.If) else control.loop)(inner, node, args)
            return
        if isinstance(op, ops.Custom):
            self.results[node] = control.custom(node, args)
            return
        value = self._lowered(node, args) if node.size else values.constant(0, STORAGE[node.dtype])
        if isinstance(value, Value):
            if node in self.narrowed:
                value = _written_as(value, self.narrowed[node])
            if node in self.rounded or (node.dtype.bits == 8 and isinstance(op, ops.Convert)):
                value = _rounded(value)
            value.recipe = None
        self.values[node] = value

    def _lowered(self, node: Node, args: list[Lowered]) -> Lowered:
        op = node.op
        if isinstance(op, ops.View):
            return _view(node, args[0])
        if isinstance(op, ops.Elementwise):
            return self._elementwise(node, op.fn, args)
        if isinstance(op, ops.Constant):
            return leaves.constant(node)
        if isinstance(op, (ops.Prepared, ops.Weight)):
            return leaves.prepared(node, _prepared_range(node))
        if isinstance(op, ops.Convert):
            return conversions.convert(args[0], node.args[0].dtype, node.dtype)
        if isinstance(op, ops.Bitcast):
            return conversions.bitcast(args[0], node.args[0].dtype, node.dtype)
        if isinstance(op, ops.Iota):
            return leaves.iota(node)
        if isinstance(op, ops.Softmax):
            return reductions.softmax(node, *_narrow(args))
        if isinstance(op, (ops.Reduce, ops.ReduceWindow)):
            return self._expanded(reductions.reduction(node, args[0]))
        if isinstance(op, (ops.Dot, ops.Conv)):
            result = self._expanded(reductions.contraction(node, args))
            if node.dtype.is_integer and node.args[0].dtype is node.dtype:
                known = ranges.total(ranges.multiply(args[0].range, args[1].range), limbs.terms(node))
                return integers.within(result, node.dtype, ranges.wrapped(known, node.dtype))
            return result
        if isinstance(op, (ops.Pad, ops.Concatenate, ops.Largest)):
            return storage.moved(node, args)
        if isinstance(op, (ops.Gather, ops.Scatter, ops.Pick)):
            return storage.moved(node, args, index_position=1)
        if isinstance(op, ops.Collective):
            return self._expanded(collectives.collective(node, args[0]))
        assert isinstance(op, (ops.Attend, ops.ScaledDot, ops.Scan, ops.Native)), op
        operands = [storage.parts(x, old.dtype, x.range, old.shape)[0] for x, old in zip(args, node.args, strict=True)]
        return Value(Node(op, operands, node.shape, STORAGE[node.dtype]), LIMITS[node.dtype])

    def _expanded(self, result: Lowered | Node) -> Lowered:
        """Lowers the new nodes of an expansion, which are built on nodes that have their values."""
        if not isinstance(result, Node):
            return result
        pending = [result]
        while pending:
            missing = [arg for arg in pending[-1].args if arg not in self.values]
            if missing:
                pending += missing
            elif (node := pending.pop()) not in self.values:
                self.visit(node)
        return self.values[result]

    def _elementwise(self, node: Node, fn: Fn, args: list[Lowered]) -> Lowered:
        dtype = node.args[-1].dtype
        if fn is Fn.SELECT:
            if dtype.is_signed and (index := _wrapped_index(node)):
                return integers.wrap_negative(self.values[index[0]], index[1], dtype)
            (predicate,) = _narrow(args[:1])
            if not dtype.is_float:
                return integers.select(predicate, args[1], args[2], dtype)
            a, b = _narrow(args[1:])
            return values.select(predicate, a, b, floats.common_type((a, b), STORAGE[dtype]))
        if dtype.is_float:
            return floats.apply(fn, STORAGE[node.dtype], _narrow(args), exact=node in self.exact)
        return integers.apply_to_predicates(fn, args) if dtype is DType.PRED else integers.apply(fn, dtype, args)


_ACCUMULATING = (ops.Reduce, ops.ReduceWindow, ops.Dot, ops.Conv, ops.Attend)


def _written_as(x: Value, dtype: DType) -> Value:
    """Has the instruction that computes `x` round it to `dtype`, where that saves a copy."""
    if x.dtype is DType.F32 and isinstance(x.node.op, _ACCUMULATING):
        return Value(Node(x.node.op, x.node.args, x.shape, dtype), ranges.rounded(x.range, dtype))
    return x if x.recipe is None else values.cast(x, dtype)


def _rounded(x: Value) -> Value:
    """`x` with no more precision than its type, where the chip could keep a float32."""
    producer = beneath_views(x.node)
    computed = isinstance(producer.op, (ops.Native, *_ACCUMULATING))
    if not computed or not x.dtype.is_float or x.dtype.bits == 32 or producer.op == ops.Native(Chip.ROUND):
        return x
    if x.node.op == ops.Native(Chip.COPY):
        return Value(Node(ops.Native(Chip.ROUND), x.node.args, x.shape, x.dtype), x.range)
    return values.native(Chip.ROUND, x.dtype, x)


def _view(node: Node, x: Lowered) -> Lowered:
    if isinstance(x, Value):
        return values.view(x, node.op, node.shape)
    pair = pairs.wordwise(lambda word: values.view(word, node.op, node.shape), x.pair)
    return Wide(pair, x.range, x.rough and values.view(x.rough, node.op, node.shape))


def _prepared_range(node: Node) -> ranges.Range:
    """An integer recipe may bound its result whatever the weights are, as one built on an iota does."""
    if not (isinstance(node.op, ops.Prepared) and node.dtype.is_integer):
        return LIMITS[node.dtype]
    return lower(Graph((), (node.op.recipe,)), ())[node.op.recipe].range
