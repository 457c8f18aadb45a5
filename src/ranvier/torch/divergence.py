"""For `verify=True`: finds the first layer that departs from eager PyTorch."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ranvier.base.compare import relative_error
from ranvier.base.dtypes import Array
from ranvier.base.torch_tensors import to_array
from ranvier.debug.divergence import describe_cast_errors, describe_mismatch
from ranvier.debug.divergence.search import Departure
from ranvier.frontends.torch import Captured, to_model
from ranvier.graph import ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ir import Model, Node
from ranvier.runtime.package import Package


def explain(
    captured: Captured,
    package: Package,
    inputs: Mapping[str, Tensor],
    expected: Sequence[Tensor],
    tolerance: float,
    owner: nn.Module | None,
    run_eagerly: Callable[[], object],
) -> str:
    """`package` is the whole of `captured`, and `run_eagerly` calls the model on `inputs`."""
    model = to_model(captured)
    tensors = {captured.names[node]: tensor for node, tensor in captured.state.items()} | dict(inputs)
    arguments = [
        to_array(tensors[node.op.name]) for node in model.graph.parameters if isinstance(node.op, ops.Parameter)
    ]

    def locate() -> Departure | None:
        return _first_wrong_layer(model, arguments, _layer_outputs(owner, run_eagerly), tolerance) if owner else None

    mismatch = describe_mismatch(model, package, arguments, list(map(to_array, expected)), tolerance, locate)
    return "\n".join(filter(None, (mismatch, describe_cast_errors(model, package.options, arguments))))


def _layer_outputs(owner: nn.Module, run_eagerly: Callable[[], object]) -> list[tuple[str, Array]]:
    """Each layer's path and first output, in the order in which they finish."""
    outputs = []

    def note(path: str, layer: nn.Module, given: object, result: object) -> None:
        first = next((leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)), None)
        if first is not None and first.is_floating_point():
            outputs.append((path, to_array(first.detach().clone())))

    hooks = [layer.register_forward_hook(partial(note, path)) for path, layer in owner.named_modules()]
    try:
        run_eagerly()
    finally:
        for hook in hooks:
            hook.remove()
    return outputs


def _first_wrong_layer(
    model: Model, arguments: Sequence[Array], outputs: Sequence[tuple[str, Array]], tolerance: float
) -> Departure | None:
    """A layer is wrong if it computes values of its output's shape, and none of them is that output."""
    calls: defaultdict[tuple[str, tuple[int, ...]], list[int]] = defaultdict(list)
    for index, (path, output) in enumerate(outputs):
        calls[path, output.shape].append(index)
    nearest: dict[int, Departure] = {}

    def compare(node: Node, value: Array) -> None:
        names = node.source.module.split(".")
        for path in {".".join(names[:depth]) for depth in range(len(names) + 1)}:
            for index in calls.get((path, node.shape), ()) if node.args else ():
                error = min(
                    relative_error(value, outputs[index][1]), nearest[index].error if index in nearest else np.inf
                )
                nearest[index] = Departure(node.source, error)

    evaluate(model.graph, arguments, model.weights, watch=compare)
    return next((nearest[index] for index in sorted(nearest) if nearest[index].error > tolerance), None)
