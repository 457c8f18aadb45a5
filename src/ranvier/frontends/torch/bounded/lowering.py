"""Lowers an op whose shapes depend on data, by recording its handler. It keeps the value and bound of each size."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ranvier.base.dtypes import DType
from ranvier.errors import UnsupportedError
from ranvier.frontends.torch.bounded import handler_of
from ranvier.frontends.torch.bounded.padded import STATE_A_BOUND, Padded, Size, Use, check, fitted
from ranvier.frontends.torch.decompose import by_schema
from ranvier.frontends.torch.recording.expansion import record_function
from ranvier.frontends.torch.registry import Call, Complex, as_node, aten
from ranvier.graph import build
from ranvier.graph.checks import Checks
from ranvier.graph.ir import Node

_LARGEST_BYTES = 1 << 31
"""Padding may not make a result larger than this, and larger than every operand too."""

_UNLIMITED = 1 << 62
_CANNOT_PAD = "a shape there depends on a tensor's values, and Ranvier cannot pad this op's operands"
_UNKNOWN_SIZE = "a size there is decided outside the branch or loop that uses it, or by an op that does not compile"
_NUMBER_TYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float32, torch.SymBool: torch.bool}
_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "FloorDiv": lambda left, right: left // right.masked_fill(right == 0, 1),
    "CleanDiv": lambda left, right: left // right.masked_fill(right == 0, 1),
    "Mod": operator.mod,
    "PythonMod": operator.mod,
}
"""By the name of SymPy's class."""


def _refusal(problem: str, advice: str = "Keep the full size and mask with torch.where") -> UnsupportedError:
    fallback = "or run it on the host with trace(..., partitioner_config=PartitionerConfig())"
    return UnsupportedError("dynamic-shape", f"{problem}. {advice}, {fallback}.")


def _expression(extent: Any) -> Any:
    """As it was when its op was recorded, unless the model has since asserted that it is a constant."""
    if isinstance(extent, int):
        return sympy.Integer(extent)
    return extent.node._expr if extent.node.expr.free_symbols else extent.node.expr


def _stated(number: torch.SymInt) -> Any:
    """The range that the model's assertions, which are all checked when it runs, leave to a symbol."""
    symbols = number.node.shape_env
    return symbols.var_to_range[number.node._expr] & symbols.bound_sympy(number.node.expr)


def _computed(expression: Any, symbols: dict[Any, Tensor]) -> Tensor:
    if expression.is_Integer:
        return torch.full((), int(expression))
    if expression.is_Symbol:
        return symbols[expression]
    kind, parts = type(expression).__name__, expression.args
    if kind == "Pow" and parts[1].is_Integer and parts[1] > 0:
        kind, parts = "Mul", [parts[0]] * int(parts[1])
    if kind not in _ARITHMETIC:
        raise _refusal(f"a size there is computed with {kind}", "Compute it with integers")
    return reduce(_ARITHMETIC[kind], [_computed(part, symbols) for part in parts])


class Symbols:
    """The integers of one graph that depend on data."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self.values: dict[Any, Node] = {}
        self._ranges: dict[Any, Any] = {}

    def add(self, number: torch.SymInt, value: Node, bound: int | None = None) -> None:
        symbol = number.node._expr
        if symbol.is_Symbol and symbol not in self.values:
            known = self._checks.bounds.of(value)
            low, high = (int(known.low), int(known.high)) if bound is None else (0, bound)
            stated = _stated(number)
            self.values[symbol] = value
            # Where the two ranges do not meet, an assertion fails on every run.
            self._ranges[symbol] = ValueRanges(min(max(low, stated.lower), high), max(min(high, stated.upper), low))

    def knows(self, extent: Any) -> bool:
        return bool(_expression(extent).free_symbols <= self.values.keys())

    def bound(self, extent: Any) -> int:
        """At least 1, unless the size is fixed, so that there is always an element to gather."""
        expression = _expression(extent)
        if expression.is_Integer:
            return int(expression)
        ranges = {symbol: self._ranges[symbol] for symbol in expression.free_symbols}
        return int(max(min(bound_sympy(expression, ranges).upper, sympy.Integer(_UNLIMITED)), 1))


class _Expansion:
    """One op, as a function of its padded operands and of the symbols in its shapes."""

    def __init__(self, call: Call, symbols: Symbols) -> None:
        self._call, self._symbols = call, symbols
        self._operands = call.node.all_input_nodes
        self.results = pytree.tree_leaves(call.node.meta["val"])
        given = [extent for node in self._operands for extent in _extents(node.meta["val"])]
        if not all(map(symbols.knows, given)) or any(call.values[node] is None for node in self._operands):
            raise _refusal(_UNKNOWN_SIZE)
        extents = [extent for result in self.results for extent in _extents(result) if not isinstance(extent, int)]
        self.decided = {
            x.node._expr: x for x in extents if x.node._expr.is_Symbol and x.node._expr not in symbols.values
        }
        used = {symbol for extent in (*given, *extents) for symbol in _expression(extent).free_symbols}
        self._used = sorted(used & symbols.values.keys(), key=str)
        self.bounds: dict[Any, int] = {}
        self._sizes: dict[Any, Size] = {}
        self._tensors: dict[Any, Tensor] = {}

    @property
    def inputs(self) -> list[tuple[Any, Tensor]]:
        """The value of each tensor that the function takes, and one of its shape and type."""
        pairs = [(self._call.values[node], node.meta["val"]) for node in self._operands]
        types = [x.dtype if isinstance(x, Tensor) else _NUMBER_TYPES[type(x)] for _, x in pairs]
        values = [as_node(value, DType.S64) if isinstance(x, torch.SymInt) else value for value, x in pairs]
        values += [self._symbols.values[symbol] for symbol in self._used]
        types += [torch.int64] * len(self._used)
        shapes = [(value.real if isinstance(value, Complex) else value).shape for value in values]
        examples = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in zip(shapes, types, strict=True)]
        return list(zip(values, examples, strict=True))

    def __call__(self, *tensors: Tensor) -> list[Any]:
        """Gives the op's results, and then the value of each size that it decides."""
        node = self._call.node
        self._tensors = dict(zip((*self._operands, *self._used), tensors, strict=True))
        args, kwargs = by_schema(node.target, *fx.map_arg((node.args, node.kwargs), self._argument))
        self._check_room(tensors)
        handler = handler_of(node.target)
        found = handler(self._use(), *args, **kwargs) if handler else NotImplemented
        if found is NotImplemented:
            raise _refusal(_CANNOT_PAD)
        counts: dict[Any, Tensor] = {}
        found = list(found) if isinstance(found, list | tuple) else [found]
        results = [self._result(value, example, counts) for value, example in zip(found, self.results, strict=True)]
        return [*results, *(counts[symbol] for symbol in self.decided)]

    def _size(self, extent: Any) -> Size:
        expression = _expression(extent)
        if expression.is_Integer:
            return Size.of(int(expression))
        if expression not in self._sizes:
            value = _computed(expression, self._tensors)
            self._sizes[expression] = Size(value, self._symbols.bound(extent), expression)
        return self._sizes[expression]

    def _argument(self, node: fx.Node) -> Any:
        example, tensor = node.meta["val"], self._tensors[node]
        if isinstance(example, torch.SymInt):
            bound = self._symbols.bound(example) if self._symbols.knows(example) else _UNLIMITED
            return Size(tensor, bound, example.node._expr) if example.node.expr.free_symbols else int(example)
        if not isinstance(example, Tensor):
            return tensor
        operand = Padded(tensor, list(map(self._size, example.shape)), partial(self._highest, self._call.values[node]))
        return operand.never_empty() if self._call.node.meta.get("unused_if_empty") else operand

    def _highest(self, value: Any) -> int | None:
        return None if value.dtype.is_float else int(self._call.checks.bounds.of(value).high)

    def _use(self) -> Use:
        first = next((result for result in self.results if isinstance(result, Tensor)), torch.empty(()))
        sizes = [] if self.decided else list(map(self._size, first.shape))
        highest = [_stated(number).upper for number in self.decided.values()]
        stated = max(int(highest[0]), 1) if highest and highest[0] < _UNLIMITED else None
        return Use(self._call.node.target, sizes, first.dtype, stated)

    def _check_room(self, operands: Sequence[Tensor]) -> None:
        room = max([_LARGEST_BYTES, *(x.numel() * x.itemsize for x in operands)])
        for result in self.results:
            if isinstance(result, Tensor) and all(map(self._symbols.knows, result.shape)):
                shape = list(map(self._symbols.bound, result.shape))
                if math.prod(shape) * result.itemsize > room:
                    problem = f"the shape of its result depends on data, and could be as large as {shape}"
                    raise _refusal(problem, STATE_A_BOUND)

    def _result(self, value: Any, example: Any, counts: dict[Any, Tensor]) -> Any:
        if not isinstance(example, Tensor) or value is None:
            return None
        if any(isinstance(extent, int) and extent == 0 for extent in example.shape) and example.ndim == 1:
            return torch.zeros(0, dtype=example.dtype)  # A result that was not asked for.
        shape = []
        for axis, extent in enumerate(example.shape):
            own = value.sizes[axis] if isinstance(value, Padded) else None
            if own and not isinstance(extent, int) and (symbol := extent.node._expr) in self.decided:
                if symbol not in counts:
                    problem = f"a size that depends on data is more than {own.bound}"
                    check(own.value <= own.bound, f"{problem}, which the model has stated as its bound")
                    counts[symbol], self.bounds[symbol] = torch.as_tensor(own.value), own.bound
                shape.append(own.bound if _expression(extent).free_symbols else int(extent))
                continue
            if not self._symbols.knows(extent):
                raise _refusal("a shape there depends on a tensor's values in a way that Ranvier cannot follow")
            size = self._size(extent)
            if own and not own.is_same(size):
                check(own.value == size.value, "a size that depends on data is not what PyTorch took it to be")
            shape.append(size.bound)
        return fitted(value.values if isinstance(value, Padded) else value, shape).to(example.dtype)


def _extents(example: Any) -> list[Any]:
    return list(example.shape) if isinstance(example, Tensor) else []


def true_size(extent: torch.SymInt, symbols: Symbols, call_graph: Callable[..., list[Any]]) -> Node:
    """`call_graph` lowers a recorded function."""
    expression = extent.node._expr
    used = sorted(expression.free_symbols, key=str)
    if not expression.free_symbols <= symbols.values.keys():
        raise _refusal(_UNKNOWN_SIZE)
    if expression.is_Symbol:
        return symbols.values[expression]
    examples = [torch.empty((), dtype=torch.int64, device="meta")] * len(used)
    graph = record_function(lambda *values: [_computed(expression, dict(zip(used, values, strict=True)))], examples)
    return build.convert(call_graph(graph, [symbols.values[symbol] for symbol in used])[0], DType.S64)


def lower(call: Call, symbols: Symbols, call_graph: Callable[..., list[Any]]) -> Any:
    node = call.node
    if node.target is aten.sym_size.int:
        return true_size(call.operands[0].shape[call.operands[1]], symbols, call_graph)
    if handler_of(node.target) is None:
        raise _refusal(_CANNOT_PAD)
    expansion = _Expansion(call, symbols)
    inputs = expansion.inputs
    outputs = call_graph(record_function(expansion, [example for _, example in inputs]), [value for value, _ in inputs])
    results, counts = outputs[: len(expansion.results)], outputs[len(expansion.results) :]
    for (symbol, number), count in zip(expansion.decided.items(), counts, strict=True):
        symbols.add(number, count, expansion.bounds[symbol])
    return results if isinstance(node.meta["val"], list | tuple) else results[0]
