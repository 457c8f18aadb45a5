"""Which of a model's operators compile."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from ranvier import __version__
from ranvier.base.dtypes import DType
from ranvier.errors import UnsupportedError
from ranvier.frontends.torch import Captured, Lowering, Value, is_operator, is_static, leaf, needed, op_name, source_of
from ranvier.graph import build
from ranvier.graph.ir import SEED_SHAPE
from ranvier.torch.calling.arguments import split_example
from ranvier.torch.capture import capture


def _stand_in(example: Any) -> Value:
    if isinstance(example, torch.Tensor):
        return leaf(example, partial(build.parameter, 0)) if is_static(example) else None
    symbols = {torch.SymInt: DType.S64, torch.SymFloat: DType.F32, torch.SymBool: DType.PRED}
    return build.parameter(0, (), symbols[type(example)]) if type(example) in symbols else example


def unsupported(captured: Captured) -> dict[fx.Node, UnsupportedError]:
    """Tries each operator on its own, so that one failure hides no other."""
    lowering = Lowering(partial(build.parameter, 0, SEED_SHAPE, DType.U32), captured.root)
    values: dict[fx.Node, Value] = {}
    failures = {}
    for node in needed(captured.module.graph):
        try:
            for operand in node.all_input_nodes:
                if operand not in values:
                    values[operand] = pytree.tree_map(_stand_in, operand.meta.get("val"))
            values[node] = lowering.call(node, values)
        except UnsupportedError as error:
            failures[node] = error
    return failures


def analyze(
    func: Callable[..., Any],
    example_inputs: Any,
    compiler_workdir: Any = None,
    additional_ignored_ops: Collection[str] = (),
    max_workers: int = 4,
    is_hf_transformers: bool = False,
    cleanup: bool = False,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Reports the operators that compile, and those that do not. It writes no files and needs no workers."""
    return report(capture(func, *split_example(func, example_inputs, example_kwargs)).graph, additional_ignored_ops)


def report(captured: Captured, ignored: Collection[str] = ()) -> dict[str, Any]:
    operators = [node for node in needed(captured.module.graph) if is_operator(node)]
    operators = [node for node in operators if op_name(node.target) not in ignored]
    failures = unsupported(captured)
    supported = Counter(op_name(node.target) for node in operators if node not in failures)
    return {
        "torch_neuronx_version": f"ranvier {__version__}",
        "neuronx_cc_version": f"ranvier {__version__}",
        "support_percentage": f"{supported.total() / len(operators) if operators else 1:.2%}",
        "supported_operators": dict(supported),
        "unsupported_operators": [
            {
                "kind": op_name(node.target),
                "failureAt": "Lowering to HLO",
                "call": str(source_of(node, captured.root)),
                "opGraph": node.format_node(),
                "reason": failures[node].message,
            }
            for node in operators
            if node in failures
        ],
    }
