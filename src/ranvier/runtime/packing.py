"""Computes a package's tensors from the model's weights, a few at a time.

It is imported only to pack, so that loading and running need no graph.
"""

import json
from collections.abc import Iterator, Mapping, Sequence

from ranvier.base.dtypes import Array
from ranvier.graph import interpret, ops, serialize
from ranvier.graph.ir import Graph, Node
from ranvier.runtime import storage

_GROUP_BYTES = 2**25
"""Small tensors are computed together, since they may have work in common."""


def pack(preparation: bytes, weights: Mapping[str, Array]) -> list[Array]:
    """A flat array for each output of the preparation graph. None shares memory with `weights`."""
    outputs = serialize.from_data(json.loads(preparation)).outputs
    packed = storage.keep(_values(outputs, weights), sum(map(_bytes, outputs)))
    storage.require_unchanged(weights.values())
    return [data.view(node.dtype.numpy) for data, node in zip(packed, outputs, strict=True)]


def _bytes(node: Node) -> int:
    return node.size * node.dtype.bytes


def _values(outputs: Sequence[Node], weights: Mapping[str, Array]) -> Iterator[list[Array]]:
    for group in _groups(outputs):
        parts = list(map(_parts, group))
        values = interpret.evaluate(Graph((), tuple(part for each in parts for part in each)), [], weights)[::-1]
        for each in parts:
            yield [values.pop() for _ in each]
        storage.let_go(weights.values())


def _groups(outputs: Sequence[Node]) -> Iterator[list[Node]]:
    group: list[Node] = []
    size = 0
    for node in outputs:
        if group and size + _bytes(node) > _GROUP_BYTES:
            yield group
            group, size = [], 0
        group.append(node)
        size += _bytes(node)
    yield group


def _parts(node: Node) -> list[Node]:
    """Nodes whose elements, one after another, are those of `node`. They are often views, which cost no memory."""
    if isinstance(node.op, ops.Reshape):
        return _parts(node.args[0])
    if isinstance(node.op, ops.Concatenate) and node.op.axis == 0:
        return [part for arg in node.args for part in _parts(arg)]
    return [node]
