"""The valid range of inputs that are used as indices. A kernel cannot raise an error, so the host checks these."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ranvier.frontends.torch.captured import Captured
from ranvier.frontends.torch.lower import needed
from ranvier.frontends.torch.registry import aten, overloads
from ranvier.frontends.torch.sources import source_of

_KEEP_EVERY_VALUE = frozenset(
    overloads([aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.expand, aten.clone, aten.alias])
)
_ALONG_AN_AXIS = frozenset(
    overloads([aten.index_select, aten.gather, aten.index_copy, aten.index_add, aten.scatter, aten.scatter_add])
)


def _indices(node: fx.Node) -> list[tuple[Any, int, int]]:
    """Each index operand of `node`, with its lowest and highest valid values."""
    args: Any = node.args
    if node.target is aten.embedding.default:
        return [(args[1], 0, args[0].meta["val"].shape[0] - 1)]
    if node.target in _ALONG_AN_AXIS and args[0].meta["val"].ndim:
        return [(args[2], 0, args[0].meta["val"].shape[args[1]] - 1)]
    indices = args[1] if node.target in (aten.index.Tensor, aten.index_put.default) else ()
    if not indices or any(index and index.meta["val"].dtype in (torch.bool, torch.uint8) for index in indices):
        return []
    return [(index, -n, n - 1) for index, n in zip(indices, args[0].meta["val"].shape, strict=False)]


def index_limits(captured: Captured) -> Iterator[tuple[fx.Node, int, int, str]]:
    """An input, its lowest and highest valid values, and the op that sets them."""
    seen = set()
    for node in needed(captured.module.graph):
        for index, lowest, highest in _indices(node):
            while index is not None and index.target in _KEEP_EVERY_VALUE:
                index = index.args[0]
            if index in captured.inputs and isinstance(highest, int) and (index, lowest, highest) not in seen:
                seen.add((index, lowest, highest))
                yield index, lowest, highest, str(source_of(node, captured.root))
