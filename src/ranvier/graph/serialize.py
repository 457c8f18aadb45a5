"""Graphs as JSON data: what a package stores, what the cache hashes and what a bug report holds.

Nodes stand in one flat table, each after all that it refers to, so neither direction recurses.
"""

import base64
import operator
import typing
from collections.abc import Sequence
from dataclasses import astuple, fields
from typing import Any

from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.errors import InputError
from ranvier.graph import ops
from ranvier.graph.handwritten import Handwritten
from ranvier.graph.ir import Graph, Node, located, ordered

Data = dict[str, Any]

_OPS = {name: kind for name, kind in vars(ops).items() if isinstance(kind, type) and issubclass(kind, ops.Op)}
_FIELD_TYPES: dict[type, dict[str, Any]] = {
    kind: typing.get_type_hints(kind, localns={"Graph": Graph, "Node": Node})
    for kind in (*_OPS.values(), ops.Window, Graph)
}


def to_data(graph: Graph, *, sources: bool = True) -> Data:
    """Graphs of the same structure give the same data. No weight's value is in it."""
    numbers: dict[Node, int] = {}
    origins: dict[Source, int] = {}
    table: list[list[object]] = []
    for node in _all_nodes([*graph.parameters, *graph.outputs]):
        numbers[node] = len(table)
        attributes = {name: _encode(getattr(node.op, name), numbers) for name in _FIELD_TYPES[type(node.op)]}
        origin = origins.setdefault(node.source if sources else Source(), len(origins))
        args, shape = [numbers[arg] for arg in node.args], list(map(int, node.shape))
        table.append([type(node.op).__name__, attributes, args, shape, node.dtype.value, origin])
    return {"nodes": table, "sources": [list(astuple(origin)) for origin in origins], **_encode(graph, numbers)}


def from_data(data: Data) -> Graph:
    try:
        origins = [Source(*origin) for origin in data["sources"]]
        nodes: dict[int, Node] = {}
        for name, attributes, args, shape, dtype, origin in data["nodes"]:
            types = _FIELD_TYPES[_OPS[name]]
            op = _OPS[name](**{key: _decode(value, types[key], nodes) for key, value in attributes.items()})
            with located(origins[origin]):
                nodes[len(nodes)] = Node(op, [nodes[arg] for arg in args], [*map(operator.index, shape)], DType(dtype))
        return typing.cast(Graph, _decode(data, Graph, nodes))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        message = f"a stored graph cannot be read ({type(error).__name__}: {error}). Compile the model again."
        raise InputError("damaged-graph", message) from error


def _all_nodes(roots: Sequence[Node]) -> list[Node]:
    """With the nodes of nested graphs and recipes too."""
    return ordered(roots, lambda node: [*node.args, *_held_nodes(node.op)])


def _held_nodes(op: ops.Op) -> list[Node]:
    held: list[Node] = []
    for name, kind in _FIELD_TYPES[type(op)].items():
        if kind is Node:
            held.append(getattr(op, name))
        elif kind is Graph:
            held += [*getattr(op, name).parameters, *getattr(op, name).outputs]
    return held


def _encode(value: Any, numbers: dict[Node, int]) -> Any:
    match value:
        case bool():
            return value
        case str():
            return str(value)
        case tuple():
            return [_encode(item, numbers) for item in value]
        case bytes():
            return base64.b64encode(value).decode()
        case Node():
            return numbers[value]
        case Handwritten():
            return value.key
        case Graph() | ops.Window():
            return {field.name: _encode(getattr(value, field.name), numbers) for field in fields(value)}
    return operator.index(value)


def _decode(value: Any, kind: Any, nodes: dict[int, Node]) -> Any:
    if typing.get_origin(kind) is tuple:
        return tuple(_decode(item, typing.get_args(kind)[0], nodes) for item in value)
    if kind is bytes:
        return base64.b64decode(value, validate=True)
    if kind is Handwritten:
        raise ValueError("it calls a hand-written kernel, whose source it does not hold")
    if kind is Node:
        return nodes[value]
    if kind in (Graph, ops.Window):
        return kind(**{name: _decode(value[name], hint, nodes) for name, hint in _FIELD_TYPES[kind].items()})
    return operator.index(value) if kind is int else kind(value)
