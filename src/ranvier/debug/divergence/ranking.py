"""Ranks layers by the error that auto-casting each one alone adds to the model's outputs."""

import heapq
import math
from collections.abc import Sequence

from ranvier.base.dtypes import Array, DType
from ranvier.base.location import Source
from ranvier.debug.divergence.search import worst_error
from ranvier.graph import ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ir import Model
from ranvier.graph.optimize import simplify
from ranvier.graph.optimize.cast import auto_cast, every_node, is_kept, layer_of
from ranvier.options import Options


def rank_layers(model: Model, options: Options, arguments: Sequence[Array], count: int) -> list[tuple[Source, float]]:
    """Up to `count` layers, worst first, each as one of its ops.

    Each measurement interprets the whole model, so layers are cast in groups, and only the worst groups are split.
    """
    graph = simplify(model.graph)
    reference = evaluate(graph, arguments, model.weights)
    layers: dict[str, Source] = {}
    for node in every_node(graph):
        is_product = isinstance(node.op, ops.Dot | ops.Conv | ops.Attend)
        is_stored = options.auto_cast == "all" and node.dtype is DType.F32 and node.args
        if (is_product or is_stored) and not is_kept(node.source, options):
            layers[layer_of(node.source)] = (
                node.source if is_product else layers.get(layer_of(node.source), node.source)
            )

    groups: list[tuple[float, list[str], float]] = []

    def measure(group: list[str]) -> None:
        chosen = set(group)
        cast = auto_cast(graph, options, lambda source: layer_of(source) not in chosen or is_kept(source, options))
        if error := worst_error(evaluate(cast, arguments, model.weights), reference):
            # Independent errors add in quadrature, so this is the error of the group's typical layer.
            heapq.heappush(groups, (-error / math.sqrt(len(group)), group, error))

    ranked: list[tuple[Source, float]] = []
    if layers:
        measure(list(layers))
    while groups and len(ranked) < count:
        _, group, error = heapq.heappop(groups)
        if len(group) == 1:
            ranked.append((layers[group[0]], error))
        else:
            measure(group[: len(group) // 2])
            measure(group[len(group) // 2 :])
    return sorted(ranked, key=lambda entry: -entry[1])
