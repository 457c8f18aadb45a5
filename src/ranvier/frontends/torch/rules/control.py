"""Branches and loops that the user wrote with `torch.cond` and `torch.while_loop`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ranvier.base.dtypes import DType
from ranvier.errors import UnsupportedError
from ranvier.frontends.torch.registry import Call, as_node, rule
from ranvier.graph import build
from ranvier.graph.ir import Node


def _require_tensors(values: Sequence[Any]) -> None:
    if not all(isinstance(value, Node) for value in values):
        raise UnsupportedError("unsupported-op", "only real tensors can pass through it. Make each operand a tensor.")


def _run(call: Call, module: fx.GraphModule, operands: Sequence[Node]) -> list[Node]:
    results = call.lowering.nested().graph(module, operands)
    _require_tensors(results)
    return results


def _predicate(x: Node | bool) -> Node:
    return build.reshape(as_node(x, DType.PRED), ())


@rule(torch.ops.higher_order.cond, computed_numbers=True)
def branch(
    call: Call, predicate: Node | bool, then: fx.GraphModule, otherwise: fx.GraphModule, operands: Sequence[Node]
) -> list[Node]:
    _require_tensors(operands)
    return call.lowering.checks.branch(
        _predicate(predicate),
        lambda *values: _run(call, then, values),
        lambda *values: _run(call, otherwise, values),
        operands,
    )


@rule(torch.ops.higher_order.while_loop)
def loop(
    call: Call, condition: fx.GraphModule, body: fx.GraphModule, carried: Sequence[Node], fixed: Sequence[Node]
) -> list[Node]:
    operands = [*carried, *fixed]
    _require_tensors(operands)
    results = call.lowering.checks.loop(
        lambda *values: [_predicate(_run(call, condition, values)[0])],
        lambda *values: [*_run(call, body, values), *values[len(carried) :]],
        operands,
    )
    return results[: len(carried)]
