"""Traces an index back to the elements of the model's inputs that it is a copy of, which the host can check."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.interpret import evaluate_node
from ranvier.graph.ir import Node, Shape, ordered
from ranvier.graph.optimize.placement import progression

_MOST_ELEMENTS = 1 << 22
"""Tracing numbers every element on the way."""


class Elements(NamedTuple):
    """A strided part of one input."""

    input: Node
    offset: int
    shape: Shape
    strides: tuple[int, ...]


def _copies(node: Node) -> bool:
    """A 64-bit input is refused unless it fits 32 bits, so a conversion to those changes no value that gets here."""
    if isinstance(node.op, ops.Convert):
        source, target = node.args[0].dtype, node.dtype
        keeps_values = np.can_cast(source.numpy, target.numpy) or (source, target) == (DType.S64, DType.S32)
        return source.is_integer and target.is_integer and keeps_values
    return isinstance(node.op, ops.View | ops.Pad | ops.Concatenate)


def origins(index: Node, inputs: Collection[Node]) -> tuple[list[Elements], list[Node]] | None:
    """The parts of `inputs` that `index` holds, and the other values that it may hold. `None` if that is unclear."""
    cone = ordered([index], lambda node: node.args if _copies(node) else ())
    leaves = [node for node in cone if not _copies(node)]
    others = [leaf for leaf in leaves if leaf not in inputs]
    if len(others) == len(leaves):
        return None
    if all(isinstance(node.op, ops.Reshape | ops.Transpose | ops.Broadcast | ops.Convert) for node in cone[1:]):
        return [Elements(leaves[0], 0, (leaves[0].size,), (1,))], []
    if max(node.size for node in cone) > _MOST_ELEMENTS:
        return None
    parts = []
    for leaf in leaves:
        if leaf in inputs and (places := _places_read(cone, leaf)).size:
            if (walk := progression(places)) is None:
                return None
            shape, strides = tuple(count for _, count in walk), tuple(stride for stride, _ in walk)
            parts.append(Elements(leaf, int(places[0]), shape, strides))
    return parts, others


def _places_read(cone: list[Node], leaf: Node) -> np.ndarray:
    """Moves each element's own position through `cone`, and sees which arrive."""
    places = {leaf: np.arange(leaf.size, dtype=np.int32).reshape(leaf.shape)}
    for node in cone:
        if isinstance(node.op, ops.Convert) and _copies(node):
            places[node] = places[node.args[0]]
        elif _copies(node):
            like = [build.parameter(0, arg.shape, DType.S32) for arg in node.args]
            places[node] = evaluate_node(Node(node.op, like, node.shape, DType.S32), [places[x] for x in node.args])
        elif node is not leaf:
            places[node] = np.full(node.shape, -1, np.int32)
    arrived = np.unique(places[cone[-1]])
    return arrived[arrived >= 0]
