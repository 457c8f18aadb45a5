"""Merges the layers that project one input, as for queries, keys and values, into one product.

That saves starting a kernel for each. It pays only while the input has few rows, as in decoding.
"""

from collections import defaultdict
from collections.abc import Mapping

from ranvier.graph import build, ops
from ranvier.graph.ir import Graph, Node, located, replaced
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.rewriter import fn_of
from ranvier.target import PARTITIONS

_LONGEST_PROJECTION = 8
_FEW_ROWS = 4 * PARTITIONS

Projection = list[Node]
"""A product with weights, then the reshapes, conversions and bias that it alone feeds."""


def merge_projections(graph: Graph) -> Graph:
    groups = [group for group in _sibling_projections(graph) if len(group) > 1]
    if not groups:
        return graph
    waiting = {projection[-1]: group for group in groups for projection in group}
    parts: dict[Node, Node] = {}

    def merge(old: Node, new: Mapping[Node, Node]) -> Node | None:
        if old in waiting and old not in parts:
            first_product = waiting[old][0][0]
            parts.update(_merged(waiting[old], new[first_product.args[0]]))
        return parts.get(old)

    return Graph(graph.parameters, tuple(replaced(graph.outputs, merge)))


def _sibling_projections(graph: Graph) -> list[list[Projection]]:
    products = [x for x in graph.nodes if isinstance(x.op, ops.Dot) and x.shape[0] == 1 and x.shape[1] <= _FEW_ROWS]
    if len({product.args[0] for product in products}) == len(products):
        return []
    static: set[Node] = set()
    users: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if static.issuperset(node.args) and not isinstance(node.op, ops.Parameter | ops.Collective | ops.Result):
            static.add(node)
        for arg in node.args:
            users[arg].append(node)
    outputs = set(graph.outputs)
    groups: defaultdict[object, list[Projection]] = defaultdict(list)
    for product in products:
        if product in static or product.args[1] not in static:
            continue
        steps = [product]
        while len(steps) < _LONGEST_PROJECTION and steps[-1] not in outputs and len(following := users[steps[-1]]) == 1:
            if not _continues(steps[-1], following[0], static):
                break
            steps += following
        # An activation or a residual would have fused with the product, and could not with a part of one.
        if all(isinstance(user.op, ops.View) for user in users[steps[-1]]):
            groups[product.args[0], *((step.op, step.dtype, step.shape[:-1]) for step in steps)].append(steps)
    return list(groups.values())


def _continues(last: Node, node: Node, static: set[Node]) -> bool:
    if fn_of(node) is Fn.ADD:
        return node.args[0] is last and node.args[1] in static and node.args[1].op == ops.Broadcast((node.rank - 1,))
    return isinstance(node.op, ops.Reshape | ops.Convert) and node.shape[-1:] == last.shape[-1:]


def _merged(group: list[Projection], x: Node) -> dict[Node, Node]:
    """What stands for the end of each projection."""
    products, *later = zip(*group, strict=True)
    with located(products[0].source):
        weights = build.concatenate([product.args[1] for product in products], 2)
        whole = Node(products[0].op, (x, weights), (*x.shape[:2], weights.shape[2]), products[0].dtype)
    for steps in later:
        if fn_of(steps[0]) is Fn.ADD:
            whole = build.add(whole, build.concatenate([step.args[1].args[0] for step in steps], 0))
        else:
            whole = build.convert(build.reshape(whole, (*steps[0].shape[:-1], whole.shape[-1])), steps[0].dtype)
    parts, start = {}, 0
    for *_, end in group:
        parts[end] = build.slice_axis(whole, whole.rank - 1, start, start + end.shape[-1])
        start += end.shape[-1]
    return parts
