"""Nodes and graphs: immutable, typed, and compared by identity."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Literal

from ranvier.base.dtypes import Array, DType
from ranvier.base.location import Source
from ranvier.graph import ops

Shape = tuple[int, ...]

CONTROL = (ops.Repeat, ops.While, ops.If)

_UNKNOWN = Source()
_source: ContextVar[Source] = ContextVar("source", default=_UNKNOWN)


class located:
    """Credits the nodes made inside the block to `source`."""

    __slots__ = ("_source", "_token")

    def __init__(self, source: Source) -> None:
        self._source = source

    def __enter__(self) -> None:
        self._token = _source.set(self._source)

    def __exit__(self, *_: object) -> None:
        _source.reset(self._token)


credit = _source.set
"""Within a `located` block, changes the source for the rest of it. A pass that visits every node needs one block."""


def current_source() -> Source:
    return _source.get()


class Node:
    """One op applied to its operands. Make nodes with `graph.build`, which checks types."""

    __slots__ = ("args", "depth", "dtype", "op", "shape", "size", "source")

    def __init__(self, op: ops.Op, args: Sequence[Node], shape: Sequence[int], dtype: DType) -> None:
        self.op = op
        self.args = tuple(args)
        self.shape: Shape = tuple(shape)
        self.dtype = dtype
        self.size: int = math.prod(self.shape)
        self.depth = 1
        for arg in self.args:
            if arg.depth >= self.depth:
                self.depth = arg.depth + 1
        self.source = _source.get()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    def __repr__(self) -> str:
        return f"<{type(self.op).__name__} {self.type}>"


_DEPTH = attrgetter("depth")


def _deepest_first(node: Node) -> Sequence[Node]:
    """So that a layer's short side chains stay beside that layer."""
    args = node.args
    if len(args) == 2:
        return args if args[0].depth >= args[1].depth else args[::-1]
    return args if len(args) < 2 else sorted(args, key=_DEPTH, reverse=True)


def ordered(outputs: Sequence[Node], needs: Callable[[Node], Sequence[Node]] = _deepest_first) -> list[Node]:
    """The nodes that `outputs` need, operands first."""
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    pending = [iter(outputs)]
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                pending.append(iter(needs(node)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


@dataclass(frozen=True, eq=False)
class Graph:
    """A closed function: a graph nested in a control-flow op captures nothing from the one around it."""

    parameters: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        return ordered(self.outputs)

    def with_outputs(self, outputs: Sequence[Node]) -> Graph:
        """A pass that changes nothing gives back the graph, whose nodes are in order already."""
        return self if tuple(outputs) == self.outputs else Graph(self.parameters, tuple(outputs))


@dataclass(frozen=True, slots=True)
class Check:
    """Something that the model's framework tests as it runs, and raises an error for."""

    kind: Literal["index", "division", "assertion"]
    message: str
    """Says what went wrong, without the place. It may hold the user's text."""
    source: Source


@dataclass(frozen=True, slots=True)
class Limit:
    """A check that the host makes before a run: some elements of an input lie in [low, high], or equal `ignored`."""

    check: Check
    parameter: int
    low: int
    high: int
    ignored: int | None
    offset: int
    shape: Shape
    strides: tuple[int, ...]
    """The elements are those at `offset + dot(i, strides)` in the row-major input, for each `i` within `shape`."""


SEED_SHAPE = (2, 2)
"""Of the uint32 input that random ops draw from."""


@dataclass(frozen=True, eq=False)
class Model:
    """What a front end hands over."""

    graph: Graph
    name: str = "model"
    weights: Mapping[str, Array] = field(default_factory=dict)
    aliases: Mapping[int, int] = field(default_factory=dict)
    """Output index to the index of the parameter whose storage it may take."""
    state: frozenset[int] = frozenset()
    """Aliased parameters that stay on the device between runs."""
    macs: int = 0
    histogram: Mapping[str, int] = field(default_factory=dict)
    """How often each op occurs in the source, under the source's own names."""
    limits: tuple[Limit, ...] = ()
    checks: tuple[Check, ...] = ()
    """If there are any, the graph's last output is an int32 scalar, the status, which the caller never sees.

    It is 0, or `n` if `checks[n - 1]` was the first to fail. A run that fails leaves the state as it was.
    """
    seed: int | None = None
    """A parameter, uint32 of `SEED_SHAPE`, that the caller never sees. The host draws fresh bits for each run."""
    lengths: tuple[tuple[int, int], ...] = ()
    """Each output and axis that is padded at its end. Their true lengths are one int32 output, before any status."""
    output_names: tuple[str, ...] = ()
    """What the source calls its outputs, if it names them all."""
    complex_inputs: frozenset[int] = frozenset()
    complex_outputs: frozenset[int] = frozenset()
    """Those that are complex to the caller. The graph has their real and imaginary parts along a last axis."""


def nested_graphs(op: ops.Op) -> tuple[Graph, ...]:
    if type(op) not in CONTROL:
        return ()
    if isinstance(op, ops.While):
        return op.condition, op.body
    if isinstance(op, ops.If):
        return op.then, op.otherwise
    return (op.body,) if isinstance(op, ops.Repeat) else ()


def beneath_reshapes(node: Node) -> Node:
    while isinstance(node.op, ops.Reshape):
        node = node.args[0]
    return node


def beneath_views(node: Node) -> Node:
    while isinstance(node.op, ops.View):
        node = node.args[0]
    return node


def replaced(
    outputs: Sequence[Node],
    choose: Callable[[Node, Mapping[Node, Node]], Node | None],
    needs: Callable[[Node], Sequence[Node]] = _deepest_first,
    order: Sequence[Node] | None = None,
) -> list[Node]:
    """The one walk that rebuilds a graph, operands first. What depends on no change is not copied.

    `choose` is given each node and what the earlier ones became. `None` keeps the node, on its new operands.
    `order` has the nodes, if they are known.
    """
    new: dict[Node, Node] = {}
    token = _source.set(_UNKNOWN)
    try:
        for node in ordered(outputs, needs) if order is None else order:
            _source.set(node.source)
            new[node] = choose(node, new) or rebuilt(node, node.op, new)
    finally:
        _source.reset(token)
    return [new[output] for output in outputs]


def rebuilt(node: Node, op: ops.Op, new: Mapping[Node, Node]) -> Node:
    """`node` with `op`, on what its operands became."""
    args = tuple(map(new.__getitem__, node.args))
    return node if op is node.op and args == node.args else Node(op, args, node.shape, node.dtype)


def substituted(outputs: Sequence[Node], given: Mapping[Node, Node]) -> list[Node]:
    """`outputs`, computed from the values of `given` in place of its keys."""
    return replaced(outputs, lambda node, _: given.get(node), lambda node: () if node in given else node.args)


def map_nested(op: ops.Op, change: Callable[[Graph], Graph]) -> ops.Op:
    """`op` with `change` applied to each graph nested in it."""
    if type(op) not in CONTROL:
        return op
    if isinstance(op, ops.Repeat):
        return replace(op, body=change(op.body))
    if isinstance(op, ops.While):
        return ops.While(change(op.condition), change(op.body))
    if isinstance(op, ops.If):
        return ops.If(change(op.then), change(op.otherwise))
    return op


def rewrite(graph: Graph, rule: Callable[[Node], Node | None]) -> Graph:
    """Offers `rule` each node, nested ones too, with its operands already rewritten. `None` keeps the node."""
    parameters = set(graph.parameters)

    def choose(node: Node, new: Mapping[Node, Node]) -> Node:
        if node in parameters:
            return node
        op = map_nested(node.op, lambda nested: rewrite(nested, rule)) if isinstance(node.op, CONTROL) else node.op
        current = rebuilt(node, op, new)
        return rule(current) or current

    return graph.with_outputs(replaced(graph.outputs, choose, order=graph.nodes))
