"""The graph that a recording grows, and the ways to cut a finished graph out of it."""

import hashlib
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule

from ranvier.frontends.torch.recording.geometry import Geometry
from ranvier.frontends.torch.sources import credit

_KEPT = ("val", "place", "nn_module_stack", "draw", "dynamic", "digest", "asserts", "unused_if_empty", "again")


class Tape:
    """Every node has an example in `meta["val"]`, and says in `meta["known"]` whether no call could change it."""

    def __init__(self, mode: FakeTensorMode, paths: Mapping[int, str] | None) -> None:
        """`paths` has the path of each of the model's layers, by its id. Without it, nodes get no credit."""
        self.graph, self.mode, self._paths = fx.Graph(), mode, paths
        self.bodies = nn.Module()
        """The graphs of branches and loops."""
        self.assertions: list[fx.Node] = []
        self.length = 0
        self.credit: dict[str, Any] = {}
        self._examples: dict[Geometry, FakeTensor] = {}

    def locate(self) -> None:
        """Credits the next nodes to the line and the layer that are now running."""
        self.credit = {"place": ("", 0)} if self._paths is None else credit(self._paths)

    def example(self, geometry: Geometry) -> FakeTensor:
        """A fake tensor of that shape, strides and type, which nobody may change."""
        key = geometry._replace(offset=0)
        if key not in self._examples:
            with torch._C._DisableTorchDispatch(), torch.inference_mode(False):
                meta = torch.empty_strided(key.shape, key.strides, dtype=key.dtype, device="meta")
                self._examples[key] = FakeTensor(self.mode, meta, torch.device("cpu"))
        return self._examples[key]

    def placeholder(self, example: Any, *, known: bool = False) -> fx.Node:
        return self._add(self.graph.placeholder(f"held_{self.length}"), example, known)

    def call(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], example: Any) -> fx.Node:
        return self.adopt(self.graph.call_function(op, tuple(args), dict(kwargs)), example)

    def adopt(self, node: fx.Node, example: Any) -> fx.Node:
        """Completes a call that was added to `graph` directly."""
        return self._add(node, example, all(operand.meta["known"] for operand in node.all_input_nodes))

    def item(self, results: fx.Node, index: int) -> fx.Node:
        """One of an op's several results."""
        return self.call(operator.getitem, [results, index], {}, results.meta["val"][index])

    def shaped(self, op: Any, *args: Any, shape: Sequence[int], dtype: torch.dtype | None = None) -> fx.Node:
        """A call whose result has that shape, and by default the type of its first operand."""
        return self.call(op, args, {}, self.example(Geometry.dense(shape, dtype or args[0].meta["val"].dtype)))

    def body(self, module: fx.GraphModule) -> fx.Node:
        name = f"body_{self.length}"
        self.bodies.add_module(name, module)
        node = self._add(self.graph.get_attr(name), None, True)
        digests = Digests()
        digests.rename({x: str(index) for index, x in enumerate(module.graph.find_nodes(op="placeholder"))})
        node.meta["digest"] = str([digests.of(x) for x in module.graph.nodes])
        return node

    def cut(
        self,
        parameters: Sequence[fx.Node],
        outputs: Sequence[Any],
        assertions: Sequence[fx.Node],
        constants: Mapping[fx.Node, torch.Tensor] | None = None,
    ) -> tuple[fx.GraphModule, dict[fx.Node, fx.Node]]:
        """The graph that computes `outputs` from `parameters`, and the copy of each node in it."""
        graph, copies = fx.Graph(), {}
        for index, node in enumerate(parameters):
            copies[node] = graph.placeholder(f"operand_{index}")
        for node in cone([*(x for x in outputs if isinstance(x, fx.Node)), *assertions], copies.__contains__):
            if constants and node in constants:
                setattr(self.bodies, node.name, constants[node])
                copies[node] = graph.get_attr(node.name)
                continue
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
        for node, copy in copies.items():
            copy.meta = {key: node.meta[key] for key in _KEPT if key in node.meta}
        graph.output(fx.map_arg(tuple(outputs), copies.__getitem__))
        # The lazy kind writes no Python for the graph unless it is called.
        return _LazyGraphModule(self.bodies, graph), copies

    def _add(self, node: fx.Node, example: Any, known: bool) -> fx.Node:
        node.meta.update(self.credit, val=example, known=known, order=self.length)
        self.length += 1
        return node


def cone(roots: Iterable[fx.Node], is_given: Callable[[fx.Node], bool] = lambda _: False) -> list[fx.Node]:
    """`roots` and all that they are computed from, in order, short of the nodes that are given."""
    found: set[fx.Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in found and not is_given(node):
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def digest_of(tensor: torch.Tensor) -> str:
    """Of a real tensor's type and values."""
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    flat = dense.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype}{list(tensor.shape)}{hashlib.sha256(np.ascontiguousarray(flat).data).hexdigest()}"


class Digests:
    """Gives equal texts to nodes that compute the same thing in the same way, in one graph or in several."""

    def __init__(self) -> None:
        self._texts: dict[fx.Node, str] = {}

    def rename(self, texts: Mapping[fx.Node, str]) -> None:
        """Every placeholder must be given a text, unless it has one in `meta["digest"]`."""
        self._texts.update(texts)

    def of(self, root: fx.Node) -> str:
        for node in cone([root], self._texts.__contains__):
            self._texts[node] = self._text(node)
        return self._texts[root]

    def _text(self, node: fx.Node) -> str:
        """Its operands have theirs."""
        operands = fx.map_arg((node.args, node.kwargs), self._texts.__getitem__)
        return self._hashed(node.meta.get("digest") or f"{node.target}{operands}{node.meta.get('draw')}")

    @staticmethod
    def _hashed(text: str) -> str:
        return hashlib.sha256(text.encode()).hexdigest()
