"""The scalar computations that instructions carry, as functions of whole tensors."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ranvier.base.dtypes import DType
from ranvier.frontends.hlo.rules.registry import Instruction
from ranvier.frontends.hlo.values import Refusal, leaves
from ranvier.graph import build as b
from ranvier.graph import ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ir import Graph, Node, Shape
from ranvier.graph.library import Combiner
from ranvier.graph.ops import Fn

_TRUTH_TABLES = {(0, 0, 0, 1): Fn.AND, (0, 1, 1, 1): Fn.OR, (0, 1, 1, 0): Fn.XOR}


def scalar_graph(instruction: Instruction, which: int, takes: Sequence[DType], gives: Sequence[DType]) -> Graph:
    graph = b.function([b.scalar(0, dtype) for dtype in takes], lambda *xs: leaves(instruction.call(which, *xs)))
    fits = [(output.shape, output.dtype) for output in graph.outputs] == [((), dtype) for dtype in gives]
    b.require(fits, f"its computation must give scalars of {', '.join(map(str, gives))}, not", *graph.outputs)
    return graph


def on_tensors(graph: Graph, *arguments: Node) -> list[Node]:
    """Applies a graph of scalars to each element of `arguments`, which have one shape."""
    b.require(len({argument.shape for argument in arguments}) == 1, "its operands differ in shape", *arguments)
    return _widened(graph, arguments, arguments[0].shape)


def _widened(graph: Graph, arguments: Sequence[Node], shape: Shape) -> list[Node]:
    values = {parameter: [argument] for parameter, argument in zip(graph.parameters, arguments, strict=True)}
    for node in graph.nodes:
        if node in values:
            continue
        op, args = node.op, [values[arg][0] for arg in node.args if values[arg]]
        if isinstance(op, ops.Constant) and node.size == 1:
            values[node] = [b.broadcast_to(b.reshape(node, ()), shape)]
        elif isinstance(op, ops.Reshape):
            values[node] = args
        elif isinstance(op, ops.Elementwise | ops.Convert | ops.Bitcast):
            values[node] = [Node(op, args, shape, node.dtype)]
        elif isinstance(op, ops.If):
            both = zip(_widened(op.then, args[1:], shape), _widened(op.otherwise, args[1:], shape), strict=True)
            values[node] = [b.select(args[0], on_true, on_false) for on_true, on_false in both]
        elif isinstance(op, ops.Result):
            values[node] = [values[node.args[0]][op.index]]
        else:
            what = "a loop or a tensor inside a scalar computation"
            raise Refusal("unsupported-op", what, "Write the computation with element-wise operators.")
    return [values[output][0] for output in graph.outputs]


def combining_graph(instruction: Instruction, which: int, operands: Sequence[Node]) -> Graph:
    dtypes = [operand.dtype for operand in operands]
    return scalar_graph(instruction, which, dtypes * 2, dtypes)


def combiner(graph: Graph) -> Combiner:
    """A plain function if `graph` is one, since those have the fastest forms."""
    (output, *others), parameters = graph.outputs, graph.parameters
    if not others and isinstance(output.op, ops.Elementwise):
        commutes = output.op.fn in ops.REDUCERS
        if output.args == parameters or (commutes and output.args == parameters[::-1]):
            return output.op.fn
    if not others and output.dtype is DType.PRED:
        # torch_xla spells `all` and `any` with comparisons and selects.
        table = on_tensors(graph, *(b.constant(np.array(side, bool)) for side in ([0, 0, 1, 1], [0, 1, 0, 1])))
        if fn := _TRUTH_TABLES.get(tuple(evaluate(Graph((), tuple(table)), [])[0].tolist())):
            return fn
    return partial(on_tensors, graph)


def scatter_combiner(instruction: Instruction, operands: Sequence[Node]) -> Combiner | None:
    graph = combining_graph(instruction, 0, operands)
    return None if graph.outputs == graph.parameters[len(operands) :] else combiner(graph)


def predicate(instruction: Instruction, which: int, operands: Sequence[Node]) -> Callable[..., Node]:
    """A computation that compares two values of each operand."""
    graph = scalar_graph(instruction, which, [x.dtype for x in operands for _ in range(2)], [DType.PRED])
    return lambda *values: on_tensors(graph, *values)[0]


_ORDER_ONLY: dict[Fn, Callable[..., float]] = {
    Fn.EQUAL: operator.eq,
    Fn.NOT_EQUAL: operator.ne,
    Fn.LESS: operator.lt,
    Fn.LESS_EQUAL: operator.le,
    Fn.GREATER: operator.gt,
    Fn.GREATER_EQUAL: operator.ge,
    Fn.AND: operator.and_,
    Fn.OR: operator.or_,
    Fn.NOT: operator.not_,
    Fn.MINIMUM: min,
    Fn.SELECT: lambda chosen, on_true, on_false: on_true if chosen else on_false,
}


def arg_extreme_kind(graph: Graph) -> Fn | None:
    """Whether a combiner of (value, index) pairs keeps the `MAXIMUM` or the `MINIMUM`, with the lower index on a tie.

    A graph that only compares values with values and indices with indices, and selects, sees nothing but their order.
    Trying it on each order therefore proves what it does, however it is spelled.
    """
    if len(graph.outputs) != 2 or not _sees_only_order(graph):
        return None
    orders = list(itertools.product((0.0, 1.0), repeat=4))
    if graph.outputs[0].dtype.is_float:
        orders += [(0.0, 0.0, math.nan, 1.0), (0.0, 1.0, math.nan, 0.0)]
    for fn, sign in ((Fn.MAXIMUM, -1), (Fn.MINIMUM, 1)):
        if all(_keeps_the_better(graph, order, sign) for order in orders):
            return fn
    return None


def _sees_only_order(graph: Graph) -> bool:
    kinds = dict(zip(graph.parameters, ["value", "index"] * 2, strict=True))
    for node in graph.nodes:
        if node in kinds:
            continue
        if not isinstance(node.op, ops.Elementwise) or (fn := node.op.fn) not in _ORDER_ONLY:
            return False
        kind, *others = {kinds[arg] for arg in node.args[fn is Fn.SELECT :]}
        is_logic = fn in (Fn.AND, Fn.OR, Fn.NOT)
        if others or (is_logic and node.dtype is not DType.PRED) or (fn is Fn.MINIMUM and kind != "index"):
            return False
        kinds[node] = "truth" if fn in ops.COMPARISONS else kind
    return [kinds[output] for output in graph.outputs] == ["value", "index"]


def _keeps_the_better(graph: Graph, order: Sequence[float], sign: int) -> bool:
    values = dict(zip(graph.parameters, order, strict=True))
    for node in graph.nodes:
        if isinstance(node.op, ops.Elementwise):
            operands = [bool(values[x]) if x.dtype is DType.PRED else values[x] for x in node.args]
            values[node] = _ORDER_ONLY[node.op.fn](*operands)
    value, index = (values[output] for output in graph.outputs)
    if math.isnan(order[2]):
        return math.isnan(value) and index == order[3]
    return (sign * value, index) == min((sign * order[0], order[1]), (sign * order[2], order[3]))
