"""Auto-cast: float32 work in a narrower type.

`matmult` narrows the operands of matrix products and convolutions. `all` also stores the tensors between ops narrow.
The arithmetic itself stays in float32, as it is on the chip, so constants, biases and statistics are never rounded.
"""

from collections import Counter
from collections.abc import Callable
from difflib import get_close_matches
from functools import cache

import ml_dtypes

from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.errors import notify
from ranvier.graph import build, ops
from ranvier.graph.ir import CONTROL, Graph, Node, beneath_views, map_nested, nested_graphs, replaced
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.biases import sums_of
from ranvier.graph.optimize.rewriter import decides, fn_of, remade
from ranvier.options import Options

_TYPES = {"bf16": DType.BF16, "fp16": DType.F16, "fp8_e4m3": DType.F8E4M3}
_PRODUCTS = (ops.Dot, ops.Conv, ops.Attend)
_PERIODIC = (Fn.SIN, Fn.COS, Fn.TAN)
_MOVES = (ops.View, ops.Pad, ops.Concatenate)
_WIDE_BROADCAST = 16
"""A value that is repeated this often is a statistic or a mask: cheap to keep, and costly to round."""


def layer_of(source: Source) -> str:
    """The name by which `Options.keep_fp32` can refer to an op. It has no comma, since those separate names."""
    return (source.module or source.name).replace(",", ";")


def _is_within(source: Source, layer: str) -> bool:
    path, layer = source.module.replace(",", ";"), layer.replace(",", ";")
    return layer in (source.name, path) or path.startswith((layer + ".", layer + "/"))


def is_kept(source: Source, options: Options) -> bool:
    return any(_is_within(source, layer) for layer in options.keep_fp32)


def every_node(graph: Graph) -> list[Node]:
    """Those of nested graphs too."""
    nested = (inner for node in graph.nodes if isinstance(node.op, CONTROL) for inner in nested_graphs(node.op))
    return [*graph.nodes, *(node for inner in nested for node in every_node(inner))]


def check_kept_layers(graph: Graph, options: Options) -> None:
    """Only a notice, since the graph may be one part of a model."""
    sources = {node.source for node in every_node(graph)} if options.keep_fp32 else set()
    for layer in options.keep_fp32:
        if not any(_is_within(source, layer) for source in sources):
            similar = get_close_matches(layer, sorted({layer_of(source) for source in sources}), cutoff=0)
            notify(f"no layer or op here is named {layer!r}, to keep in fp32. The nearest names are {similar}.")


def auto_cast(graph: Graph, options: Options, kept: Callable[[Source], bool]) -> Graph:
    """Inputs, outputs and the values that loops carry keep their types. tf32 is a matter for the back end."""
    if options.auto_cast == "none" or options.auto_cast_type not in _TYPES:
        return graph

    @cache
    def cast(inner: Graph) -> Graph:
        return _Caster(inner, options, kept, cast).result()

    return cast(graph)


def _picks(node: Node) -> bool:
    """Whether rounding before an op gives just what rounding after it does."""
    return isinstance(node.op, _MOVES) or (isinstance(node.op, ops.ReduceWindow) and node.op.fn is Fn.MAXIMUM)


class _Caster:
    def __init__(
        self, graph: Graph, options: Options, kept: Callable[[Source], bool], nested: Callable[[Graph], Graph]
    ) -> None:
        self.graph, self.nested, self.kept = graph, nested, kept
        self.operand_type = _TYPES[options.auto_cast_type]
        self.stored_type = self.operand_type if self.operand_type.bits == 16 else DType.BF16
        self.narrowed = self._worth_narrowing() if options.auto_cast == "all" else self._rounded_anyway()
        self.conversions: dict[tuple[Node, DType], Node] = {}

    def result(self) -> Graph:
        outputs = replaced(self.graph.outputs, lambda node, new: self._cast(node, [new[arg] for arg in node.args]))
        restored = (self._as(x, old.dtype) for x, old in zip(outputs, self.graph.outputs, strict=True))
        return Graph(self.graph.parameters, tuple(restored))

    def _is_exempt(self, node: Node) -> bool:
        return self.kept(node.source) or (isinstance(node.op, _PRODUCTS) and node.op.precise)

    def _rounded_anyway(self) -> set[Node]:
        """The computed tensors that only products read, after steps that merely pick among their elements."""
        wanted_wide, picked = set(self.graph.outputs), set[Node]()
        for node in reversed(self.graph.nodes):
            if isinstance(node.op, _PRODUCTS) and not self._is_exempt(node):
                wanted_wide.update(node.args[:1] if isinstance(node.op, ops.Attend) else ())
            elif node not in wanted_wide and _picks(node) and not self._is_exempt(node):
                picked.update((node, *node.args))
            else:
                wanted_wide.update(node.args)
        varying = self._varying() if self.operand_type.bits == 16 else set()
        return {node for node in (picked & varying) - wanted_wide if node.dtype is DType.F32}

    def _varying(self) -> set[Node]:
        varying = set(self.graph.parameters)
        for node in self.graph.nodes:
            if not varying.isdisjoint(node.args):
                varying.add(node)
        return varying

    def _worth_narrowing(self) -> set[Node]:
        """The computed tensors that something other than a statistic needs, and that nothing delicate depends on."""
        delicate = {node for node in self.graph.nodes if isinstance(node.op, ops.Attend) and node.op.log_sums}
        needed: set[Node] = set()
        whole: set[Node] = set()
        outputs = set(self.graph.outputs)
        for node in reversed(self.graph.nodes):
            if isinstance(node.op, _PRODUCTS) and self._is_exempt(node):
                whole.update(map(beneath_views, node.args))
                needed.update(node.args)
            elif isinstance(node.op, _PRODUCTS):
                needed.update(node.args[1:] if isinstance(node.op, ops.Attend) else node.args)
            elif not isinstance(node.op, ops.Reduce | ops.Softmax):
                repeats = isinstance(node.op, ops.Broadcast) and node.size >= _WIDE_BROADCAST * node.args[0].size
                if repeats or node in delicate or decides(node) or fn_of(node) in _PERIODIC:
                    delicate.update(node.args)
                if node in needed or (node in outputs and not isinstance(node.op, _MOVES)):
                    needed.update(node.args)
                elif node in outputs:
                    outputs.update(node.args)
        narrowed = ((needed - delicate | self._products_as_biases()) & self._varying()) - outputs - whole
        return {node for node in narrowed if node.dtype is DType.F32 and not self._is_exempt(node)}

    def _products_as_biases(self) -> set[Node]:
        """Such as relative positions, which attention can add on the Tensor engine once they are narrow."""
        attends = (node for node in self.graph.nodes if isinstance(node.op, ops.Attend) and not self._is_exempt(node))
        users = Counter(arg for node in self.graph.nodes for arg in node.args)
        found = set()
        for scores in (node.args[0] for node in attends):
            for term in (term for each in sums_of(scores) for term in each.args):
                while isinstance(term.op, ops.View) and users[term] == 1:
                    term = term.args[0]
                if isinstance(term.op, ops.Dot) and term.size < scores.size and users[term] == 1:
                    found.add(term)
        return found

    def _cast(self, node: Node, args: list[Node]) -> Node:
        dtype = self.stored_type if node in self.narrowed else node.dtype
        if isinstance(node.op, _PRODUCTS) and node.args[1].dtype is DType.F32 and not self._is_exempt(node):
            first = self._as(args[0], node.args[0].dtype) if isinstance(node.op, ops.Attend) else self._operand(args[0])
            return remade(node, (first, self._operand(args[1])), dtype=dtype)
        if isinstance(node.op, ops.View):
            return remade(node, args, dtype=args[0].dtype)
        if node in self.narrowed and self._works_narrow(node, args):
            return remade(node, [self._as(x, dtype) if x.dtype is DType.F32 else x for x in args], dtype=dtype)
        wide = [self._as(x, old.dtype) for x, old in zip(args, node.args, strict=True)]
        result = remade(node, wide, map_nested(node.op, self.nested))
        return self._as(result, dtype) if isinstance(node.op, ops.Elementwise | ops.Softmax) else result

    def _works_narrow(self, node: Node, args: list[Node]) -> bool:
        """Whether narrow operands give what float32 ones would, once the result is rounded."""
        if isinstance(node.op, ops.ReduceWindow):
            return args[0].dtype is self.stored_type
        if isinstance(node.op, ops.Elementwise):
            return all(x.dtype is not DType.F32 or self._is_exact_splat(x) for x in args)
        return isinstance(node.op, ops.Pad | ops.Concatenate) and any(x.dtype is self.stored_type for x in args)

    def _is_exact_splat(self, node: Node) -> bool:
        value = build.splat_value(node)
        return value is not None and build.splat_value(build.scalar(value, self.stored_type)) == value

    def _operand(self, x: Node) -> Node:
        """Narrows beneath the views of a computed tensor, so that its producer can store it narrow."""
        views: list[Node] = []
        base = x
        while isinstance(base.op, ops.View):
            views.append(base)
            base = base.args[0]
        if not base.args and not any(isinstance(view.op, ops.Broadcast) for view in views):
            return self._as(x, self.operand_type)
        narrow = self._as(base, self.operand_type)
        for view in reversed(views):
            narrow = self.conversions.setdefault((view, narrow.dtype), remade(view, [narrow], dtype=narrow.dtype))
        return narrow

    def _as(self, x: Node, dtype: DType) -> Node:
        if x.dtype is dtype:
            return x
        if (x, dtype) not in self.conversions:
            if (value := build.splat_value(x)) is not None and dtype.bits > 8:
                converted = build.full(x.shape, value, dtype)
            elif dtype.bits == 8:
                # The range of fp8 is so small that ordinary activations would otherwise become infinite.
                largest = float(ml_dtypes.finfo(dtype.numpy).max)
                converted = build.convert(build.clamp(x, -largest, largest), dtype)
            else:
                converted = build.convert(x, dtype)
            self.conversions[x, dtype] = converted
        return self.conversions[x, dtype]
