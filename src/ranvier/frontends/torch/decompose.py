"""Expands an op that has no rule into a graph of simpler ops.

Expanding on demand, and not over the whole graph beforehand, keeps the user's op names for messages, leaves whole the
ops that have a rule, and traces each distinct call only once.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions, decomposition_table
from torch.utils import _pytree as pytree

from ranvier.errors import UnsupportedError
from ranvier.frontends.torch import decompositions  # noqa: F401  (registers them)
from ranvier.frontends.torch.recording.expansion import record_function
from ranvier.frontends.torch.registry import DECOMPOSITIONS

_PLACEMENT = frozenset({"layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"})


class Declined(Exception):
    """A decomposition does not cover these arguments."""


def by_schema(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments as rules and our decompositions take them: complete, and silent on where tensors are kept."""
    if not hasattr(op, "_schema"):
        return list(args), kwargs
    positional, keywords = list(args), {}
    for argument in op._schema.arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if not argument.kwarg_only:
            positional.append(value)
        elif argument.name not in _PLACEMENT:
            keywords[argument.name] = value
    return positional, keywords


@cache
def _default_table() -> dict[Any, Callable[..., Any]]:
    table = core_aten_decompositions()
    return dict(table.decomp_table)


def _candidates(op: Any) -> Iterator[Callable[..., Any]]:
    if written := DECOMPOSITIONS.get(op) or DECOMPOSITIONS.get(op.name()):

        def ours(*args: Any, **kwargs: Any) -> Any:
            positional, keywords = by_schema(op, args, kwargs)
            return written(*positional, **keywords)

        yield ours
    if op._can_decompose():

        def composite(*args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():  # Or the recorder would be handed `op` itself again.
                return op.decompose(*args, **kwargs)

        yield composite
    for table in _default_table(), decomposition_table:
        if op in table:
            yield table[op]
    if hasattr(op, "impl_aten"):
        yield op.impl_aten


def _signature(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return tuple(map(int, leaf.shape)), leaf.dtype
    return repr(leaf)  # Unlike ==, this tells 1 from 1.0 and 0.0 from -0.0.


class Expander:
    """Traces decompositions, and remembers them."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, fx.GraphModule | None] = {}

    def expansions(self, node: fx.Node) -> Iterator[fx.GraphModule]:
        """Graphs from the tensors among the node's arguments to its flattened results, the best first."""
        if not isinstance(node.target, torch._ops.OpOverload):
            return
        examples = fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
        leaves, structure = pytree.tree_flatten(examples)
        signature = (node.target, structure, *map(_signature, leaves))
        for rank, function in enumerate(_candidates(node.target)):
            if (rank, signature) not in self._graphs:
                self._graphs[rank, signature] = self._trace(function, leaves, structure)
            if (graph := self._graphs[rank, signature]) is not None:
                yield graph

    def _trace(
        self, function: Callable[..., Any], leaves: list[Any], structure: pytree.TreeSpec
    ) -> fx.GraphModule | None:
        def flat(*tensors: torch.Tensor) -> list[Any]:
            supply = iter(tensors)
            filled = [next(supply) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            args, kwargs = structure.unflatten(filled)
            args = [list(arg) if isinstance(arg, list) else arg for arg in args]  # FX's own lists are read-only.
            result = function(*args, **kwargs)
            if result is NotImplemented:
                raise Declined
            return pytree.tree_leaves(result)

        try:
            return record_function(flat, [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)])
        except (Declined, UnsupportedError, RuntimeError, AssertionError, ValueError):
            # PyTorch's decompositions refuse in all these ways, for example when they need a tensor's values.
            return None
