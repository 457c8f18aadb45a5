"""Lowers a functional FX graph of ATen ops to graph nodes."""

import operator
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from ranvier.base.dtypes import DType
from ranvier.base.torch_tensors import element_type, to_array
from ranvier.errors import InputError, InternalError, UnsupportedError
from ranvier.frontends.torch import rules  # noqa: F401  (registers them)
from ranvier.frontends.torch.bounded import lowering as bounded
from ranvier.frontends.torch.captured import is_static, needed
from ranvier.frontends.torch.decompose import Expander, by_schema
from ranvier.frontends.torch.generator import Generator
from ranvier.frontends.torch.registry import COMPLEX_RULES, RULES, TAKES_COMPUTED_NUMBERS, Call, Complex, converted
from ranvier.frontends.torch.rules.complex_numbers import from_pairs
from ranvier.frontends.torch.sources import source_of
from ranvier.graph import build
from ranvier.graph.checks import Checks
from ranvier.graph.ir import Node, Shape, located

Value = Any
"""A `Node` or `Complex` for a tensor, a scalar `Node` for a number computed from tensors, or a list of values."""

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_FALLBACK = "or run it on the host with trace(..., partitioner_config=PartitionerConfig())"


def leaf(example: torch.Tensor, make: Callable[[Shape, DType], Node]) -> Value:
    """The value of a tensor that enters the graph as `make(shape, dtype)`, in the form that `to_array` gives it."""
    shape, dtype = tuple(map(int, example.shape)), element_type(example.dtype)
    return from_pairs(make((*shape, 2), dtype)) if example.is_complex() else make(shape, dtype)


def constant(tensor: torch.Tensor) -> Value:
    return leaf(tensor, lambda *_: build.constant(to_array(tensor)))


class Lowering:
    """Lowers the calls of one model. `seed` makes the input for random ops, and is called at most once."""

    def __init__(
        self,
        seed: Callable[[], Node] | None = None,
        root: str = "",
        expander: Expander | None = None,
        checks: Checks | None = None,
    ) -> None:
        self.checks = checks or Checks()
        self.random, self._root = Generator(seed), root
        self._expander = expander or Expander()
        self._expanding: list[fx.GraphModule | None] = []
        self._symbols: dict[fx.Graph, bounded.Symbols] = {}

    def graph(self, module: fx.GraphModule, inputs: Sequence[Value]) -> list[Value]:
        """The flattened outputs of `module`, whose nodes have example values in `meta["val"]`."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        self._symbols.pop(module.graph, None)
        for node in needed(module.graph):
            values[node] = self.call(node, values)
        return pytree.tree_leaves(fx.map_arg(module.graph.output_node().args[0], values.__getitem__))

    def call(self, node: fx.Node, values: dict[fx.Node, Value]) -> Value:
        """The value of one node, given those of its operands."""
        if node.op == "get_attr":
            attribute = operator.attrgetter(str(node.target))(node.graph.owning_module)
            return constant(attribute) if isinstance(attribute, torch.Tensor) else attribute
        if node.target is operator.getitem:
            return values[node.all_input_nodes[0]][node.args[1]]
        if self._expanding:
            return self._lower(Call(node, self, values))
        source = source_of(node, self._root)
        self.random.begin(node.meta.get("draw"))
        try:
            with located(source):
                return self._lower(Call(node, self, _afresh(node, values) if node.meta.get("again") else values))
        except UnsupportedError as error:
            error.message = f"cannot compile {source}: {error.message}"
            raise error.with_traceback(None) from None
        except build.TypeMismatch as error:
            types = {x.dtype for each in node.all_input_nodes if isinstance(x := each.meta.get("val"), torch.Tensor)}
            if len(floats := sorted(str(dtype) for dtype in types if dtype.is_floating_point)) > 1:
                problem = f"cannot compile {source}: its operands are {' and '.join(floats)}"  # Tracing does not check.
                raise InputError(
                    "trace-failed", f"{problem}. Check that the model runs on the example inputs."
                ) from None
            raise InternalError("internal", f"the rule for {source} built an ill-typed graph: {error}") from error

    def true_size(self, node: fx.Node, axis: int) -> Node:
        """Of a node that has been lowered, and whose value is padded along `axis`."""
        return bounded.true_size(node.meta["val"].shape[axis], self._symbols[node.graph], self._inner_graph)

    def nested(self) -> "Lowering":
        """A lowering for the body of a branch or loop, which cannot reach the seed."""
        return Lowering(None, self._root, self._expander, self.checks)

    def _lower(self, call: Call) -> Value:
        node, example = call.node, call.node.meta.get("val")
        operands = [arg.meta.get("val") for arg in node.all_input_nodes]
        if isinstance(example, int | float) and not any(isinstance(x, _SYMBOLS) for x in operands):
            return example
        computed_numbers = any(isinstance(x, _SYMBOLS) for x in operands)
        is_dynamic = node.meta.get("dynamic") or not is_static([example, operands])
        tensors = [x for x in pytree.tree_leaves([example, operands]) if isinstance(x, torch.Tensor)]
        if any(x.layout is not torch.strided for x in tensors):
            raise UnsupportedError("unsupported-type", "the chip has no sparse tensors. Use .to_dense() beforehand.")
        symbols = self._symbols.setdefault(node.graph, bounded.Symbols(self.checks))
        if is_dynamic or (computed_numbers and node.target not in TAKES_COMPUTED_NUMBERS):
            return bounded.lower(call, symbols, self._inner_graph)
        args, kwargs = fx.map_arg((node.args, node.kwargs), call.values.__getitem__)
        table = COMPLEX_RULES if any(x.is_complex() for x in tensors) else RULES
        result = NotImplemented
        if node.target in table:
            positional, keywords = by_schema(node.target, args, kwargs)
            result = table[node.target](call, *positional, **keywords)
        if result is NotImplemented:
            result = self._expand(
                node, [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Node | Complex)]
            )
        if isinstance(example, torch.SymInt):
            symbols.add(example, result)
        return _conform(result, example)

    def _inner_graph(self, module: fx.GraphModule, inputs: Sequence[Value]) -> list[Value]:
        """Its nodes are credited to the op that is being lowered."""
        self._expanding.append(None)
        try:
            return self.graph(module, inputs)
        finally:
            self._expanding.pop()

    def _expand(self, node: fx.Node, operands: list[Value]) -> Value:
        failure = UnsupportedError(
            "unsupported-op", f"Ranvier has no {node.target}. Write it with other ops, {_FALLBACK}."
        )
        self._expanding.append(None)
        try:
            for graph in self._expander.expansions(node):
                if graph in self._expanding:  # PyTorch's tables hold cycles, such as from an op to its primitive.
                    continue
                self._expanding[-1] = graph
                try:
                    results = self.graph(graph, operands)
                except UnsupportedError as error:
                    failure = error
                else:
                    return results if isinstance(node.meta.get("val"), list | tuple) else results[0]
            raise failure
        finally:
            self._expanding.pop()


def _afresh(node: fx.Node, values: dict[fx.Node, Value]) -> Mapping[fx.Node, Value]:
    """The values as an op sees them that a checkpoint runs again."""
    operands = {}
    for arg in node.all_input_nodes:
        value = values[arg]
        if isinstance(value, Node) and value.dtype.is_float and value.rank and not arg.meta.get("again"):
            operands[arg] = build.afresh(value)
    return ChainMap(operands, values)


def _conform(value: Value, example: Any) -> Value:
    """`value` with the type and the axes of extent 1 that PyTorch gives the result."""
    if isinstance(example, list | tuple):
        return [_conform(part, like) for part, like in zip(value, example, strict=True)]
    if value is None or not isinstance(example, torch.Tensor):
        return value
    if isinstance(value, Complex):
        return Complex(_conform_part(value.real, example), _conform_part(value.imag, example))
    return _conform_part(value, example)


def _conform_part(x: Node, example: torch.Tensor) -> Node:
    shape, dtype = tuple(map(int, example.shape)), element_type(example.dtype)
    if 0 in shape:
        return build.full(shape, 0, dtype)
    fits = [extent for extent in x.shape if extent != 1] == [extent for extent in shape if extent != 1]
    build.require(fits, f"the result should have the shape {list(shape)}", x)
    return converted(build.reshape(x, shape), dtype)
