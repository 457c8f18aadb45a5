"""Compares the path that a model takes when told that it is compiled with the one that it takes in eager PyTorch.

The two graphs are mostly the same, and running both would cost two calls of a large model on the host. So only the
stretches that differ are run, on random values, and each distinct stretch once.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ranvier.frontends.torch.recording.tape import Digests, cone
from ranvier.frontends.torch.recording.values import evaluate, for_real

aten = torch.ops.aten

_MEETING_POINTS = (aten.linear, aten.addmm, aten.mm, aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d)


@dataclass(frozen=True, slots=True)
class Path:
    results: Sequence[fx.Node]
    values: Mapping[fx.Node, Tensor]
    """Of every placeholder."""
    weights: frozenset[fx.Node]
    bodies: Any


def agree(first: Path, second: Path) -> bool:
    """Whether they give the same results for the example."""
    if len(first.results) != len(second.results):
        return False
    with for_real():
        if _Sweep(first, second).agrees():
            return True
        # Random values may be ones that the model never meets, so only the example's own can settle a difference.
        ours, theirs = (evaluate(path.results, dict(path.values), path.bodies) for path in (first, second))
        return all(map(_are_close, ours, theirs))


def _are_close(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    share = max(1e-4, 4 * torch.finfo(first.dtype).eps)
    scale = float(second.float().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first.float(), second.float(), rtol=0, atol=share * scale, equal_nan=True)


class _Sweep:
    """Goes through the layers that have weights. Once a layer's operands are found equal, so is its result."""

    def __init__(self, first: Path, second: Path) -> None:
        self._paths = first, second
        self._digests = Digests()
        self._nodes = [cone(path.results) for path in self._paths]
        self._weighted: set[fx.Node] = set(first.weights | second.weights)
        self._from_weights_alone = set(self._weighted)
        for node in (*self._nodes[0], *self._nodes[1]):
            operands = node.all_input_nodes
            if not self._weighted.isdisjoint(operands):
                self._weighted.add(node)
            if operands and self._from_weights_alone.issuperset(operands):
                self._from_weights_alone.add(node)
        self._verdicts: dict[tuple[str, ...], bool] = {}

    def agrees(self) -> bool:
        ours, theirs = map(self._meeting_points, self._nodes)
        for key, node in ours.items():
            if key in theirs:
                self._meet(node, theirs[key])
        return all(map(self._are_equal, self._paths[0].results, self._paths[1].results))

    def _meeting_points(self, nodes: Sequence[fx.Node]) -> dict[Any, fx.Node]:
        points: dict[Any, fx.Node] = {}
        for node in nodes:
            if getattr(node.target, "overloadpacket", None) in _MEETING_POINTS:
                weights = [self._digests.of(x) for x in node.all_input_nodes if x in self._from_weights_alone]
                key = (node.target, *weights, str(node.meta.get("nn_module_stack")))
                while key in points:
                    key += ("again",)
                points[key] = node
        return points

    def _meet(self, ours: fx.Node, theirs: fx.Node) -> None:
        for mine, other in zip(ours.all_input_nodes, theirs.all_input_nodes, strict=False):
            if self._are_equal(mine, other):
                self._digests.rename({other: self._digests.of(mine)})

    def _are_equal(self, ours: fx.Node, theirs: fx.Node) -> bool:
        digest = self._digests.of
        if digest(ours) == digest(theirs):
            return True
        shared = self._shared(ours, theirs)
        stretches = [cone([root], shared) for root in (ours, theirs)]
        edges = [x for nodes in stretches for node in nodes for x in node.all_input_nodes if shared(x)]
        edges += filter(shared, (ours, theirs))
        numbers = {text: number for number, text in enumerate(dict.fromkeys(map(digest, edges)))}
        outline = Digests()
        outline.rename({x: f"{numbers[digest(x)]} {x.meta['val']}" for x in edges})
        key = outline.of(ours), outline.of(theirs)
        if key not in self._verdicts:
            samples = {text: _sample(next(x for x in edges if digest(x) == text), n) for text, n in numbers.items()}
            given = {x: samples[digest(x)] for x in edges}
            try:
                mine, other = (
                    evaluate([root], {**path.values, **given}, path.bodies)[0]
                    for root, path in zip((ours, theirs), self._paths, strict=True)
                )
                self._verdicts[key] = _are_close(mine, other) and not other.isnan().any()
            except (RuntimeError, IndexError):
                self._verdicts[key] = False
        return self._verdicts[key]

    def _shared(self, ours: fx.Node, theirs: fx.Node) -> Callable[[fx.Node], bool]:
        """Says which nodes both sides compute alike, and may be given any values."""
        common = set.intersection(*({self._digests.of(x) for x in cone([root])} for root in (ours, theirs)))

        def is_shared(node: fx.Node) -> bool:
            example = node.meta["val"]
            is_float = isinstance(example, Tensor) and example.is_floating_point() and "dynamic" not in node.meta
            return is_float and node in self._weighted and self._digests.of(node) in common

        return is_shared


def _sample(node: fx.Node, seed: int) -> Tensor:
    example = node.meta["val"]
    size, generator = math.prod(example.shape), torch.Generator().manual_seed(seed)
    return (
        torch.randn(size, generator=generator, dtype=torch.float32, device="cpu").to(example.dtype).view(example.shape)
    )
