"""Computes recorded nodes in eager PyTorch."""

import operator
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from ranvier.frontends.torch.recording.tape import cone

aten = torch.ops.aten


@contextmanager
def for_real() -> Iterator[None]:
    """Inside, ops are computed and not recorded."""
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch._C._DisableFuncTorch(),
        torch.no_grad(),
        torch._C._DisableAutocast(),
    ):
        yield


def evaluate(
    roots: Sequence[fx.Node], values: MutableMapping[fx.Node, Any], bodies: Any, kept: Collection[fx.Node] = ()
) -> list[Any]:
    """`values` must reach every placeholder. It gains the roots, and those of `kept` that were needed."""
    nodes = cone(roots, values.__contains__)
    readers = Counter(operand for node in nodes for operand in node.all_input_nodes)
    passing = set(nodes).difference(roots, kept)
    for node in nodes:
        values[node] = _compute(node, values, bodies)
        for operand in node.all_input_nodes:
            readers[operand] -= 1
            if not readers[operand] and operand in passing:
                del values[operand]
    return [values[node] for node in roots]


def _compute(node: fx.Node, values: Mapping[fx.Node, Any], bodies: Any) -> Any:
    if node.op == "get_attr":
        module = operator.attrgetter(str(node.target))(bodies)
        return lambda *operands: _run(module, operands)
    args: Any = fx.map_arg(node.args, values.__getitem__)
    kwargs: Any = fx.map_arg(node.kwargs, values.__getitem__)
    target: Any = node.target
    if target is torch.ops.higher_order.cond:
        return args[1 if args[0] else 2](*args[3])
    if target is torch.ops.higher_order.while_loop:
        holds, step, carried, fixed = args
        while holds(*carried, *fixed)[0]:
            carried = step(*carried, *fixed)
        return carried
    if "draw" in node.meta:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(node.meta["draw"].number)
            return target(*args, **kwargs)
    # A node stands for values alone, so its operand may have other strides than the model's had.
    return (aten.reshape.default if target is aten.view.default else target)(*args, **kwargs)


def _run(module: fx.GraphModule, operands: Sequence[Any]) -> list[Any]:
    values = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
    outputs: Any = module.graph.output_node().args[0]
    return evaluate(outputs, values, module)
