"""Keeps in bfloat16 those of attention's biases that lose nothing by it, since the Tensor engine can add only such."""

import math
from collections.abc import Iterator, Mapping
from functools import cache

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.ir import Graph, Node, located, replaced
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.rewriter import fn_of, remade

_LONGEST_PATH = 8


def keep_biases_narrow(graph: Graph) -> Graph:
    attends = (node for node in graph.nodes if isinstance(node.op, ops.Attend) and node.args[1].dtype is DType.BF16)
    sums = {each for node in attends for each in sums_of(node.args[0])}
    if not sums:
        return graph

    @cache
    def narrowed(node: Node, depth: int) -> Node | None:
        if isinstance(node.op, ops.Convert):
            return node.args[0] if node.args[0].dtype is DType.BF16 else None
        if fn_of(node) is Fn.SELECT and [build.splat_value(arg) for arg in node.args[1:]] == [0, -math.inf]:
            with located(node.source):
                return build.select(node.args[0], build.scalar(0, DType.BF16), -math.inf)
        inner = narrowed(node.args[0], depth - 1) if depth and isinstance(node.op, ops.View) else None
        return inner and remade(node, [inner], dtype=DType.BF16)

    def change(old: Node, new: Mapping[Node, Node]) -> Node | None:
        if old not in sums:
            return None
        with located(old.source):
            terms = ((new[arg], narrowed(new[arg], _LONGEST_PATH)) for arg in old.args)
            return remade(old, [build.convert(narrow, DType.F32) if narrow else term for term, narrow in terms])

    return Graph(graph.parameters, tuple(replaced(graph.outputs, change)))


def sums_of(scores: Node, depth: int = _LONGEST_PATH) -> Iterator[Node]:
    """The additions in float32 that make up attention's scores."""
    is_sum = fn_of(scores) is Fn.ADD and scores.dtype is DType.F32
    if is_sum:
        yield scores
    if depth and (is_sum or isinstance(scores.op, ops.Reshape | ops.Transpose)):
        for arg in scores.args:
            yield from sums_of(arg, depth - 1)
