"""Applies rules to a graph in one walk, merging equal nodes and dropping dead ones on the way."""

import typing
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

from ranvier.base.dtypes import Array, DType
from ranvier.graph import build, demands, ops
from ranvier.graph.ir import Graph, Node, Shape, credit, current_source, located, map_nested
from ranvier.graph.ops import Fn

Kind = type[ops.Op] | Fn


@dataclass
class Facts:
    """What a rule may ask about a node and its operands. Uses bear on profit, never on correctness."""

    uses: Counter[Node] = field(default_factory=Counter)
    exact: set[Node] = field(default_factory=set)
    """Values whose last bit may decide something, such as a quotient that is then floored."""
    static: set[Node] = field(default_factory=set)
    """Values that depend on no input."""
    indices: dict[Node, Array | None] = field(default_factory=dict)
    """Those that a rule has tried to work out, since every layer may have the same."""

    def private(self, *nodes: Node) -> bool:
        return all(self.uses[node] <= 1 for node in nodes)


@dataclass(frozen=True)
class Rule:
    """Gives a cheaper node of the same type and value, or `None`. What it gives is rewritten in turn."""

    kinds: tuple[Kind, ...]
    apply: Callable[[Node, Facts], Node | None]


def rule(*kinds: Kind) -> Callable[[Callable[[Node, Facts], Node | None]], Rule]:
    return lambda function: Rule(kinds, function)


def fn_of(node: Node) -> Fn | None:
    return node.op.fn if type(node.op) is ops.Elementwise else None


def remade(node: Node, args: Sequence[Node], op: ops.Op | None = None, dtype: DType | None = None) -> Node:
    """`node` with other operands, and perhaps another op or type, still credited to its own source."""
    op, dtype = op or node.op, dtype or node.dtype
    if op is node.op and dtype is node.dtype and tuple(args) == node.args:
        return node
    copy = Node(op, args, node.shape, dtype)
    copy.source = node.source
    return copy


def apply_rules(graph: Graph, rules: Sequence[Rule], tidying: Sequence[Rule] = (), *, once: bool = False) -> Graph:
    """Offers `rules` every node, nested ones too, and `tidying` only the nodes that a rule makes.

    With `once`, those go to `tidying` alone.
    """
    for_old, for_new = _chooser(tuple(rules)), _chooser(tuple(tidying) if once else (*tidying, *rules))

    @cache
    def nested(inner: Graph) -> Graph:
        return _Walk(inner, for_old, for_new, nested, outermost=False).result()

    return _Walk(graph, for_old, for_new, nested, outermost=True).result()


@cache
def _chooser(rules: tuple[Rule, ...]) -> Callable[[Kind], list[Rule]]:
    @cache
    def rules_for(kind: Kind) -> list[Rule]:
        wanted = {kind, ops.Elementwise, ops.Op} if isinstance(kind, Fn) else set(kind.__mro__)
        return [candidate for candidate in rules if wanted.intersection(candidate.kinds)]

    return typing.cast(Callable[[Kind], list[Rule]], rules_for)


class _Walk:
    def __init__(
        self,
        graph: Graph,
        for_old: Callable[[Kind], list[Rule]],
        for_new: Callable[[Kind], list[Rule]],
        nested: Callable[[Graph], Graph],
        outermost: bool,
    ) -> None:
        self.graph, self.for_old, self.for_new, self.nested = graph, for_old, for_new, nested
        self.exact = _exact_values(graph, outermost)
        self.facts = Facts()
        self.final = {parameter: parameter for parameter in graph.parameters}
        self.seen: dict[tuple[ops.Op, tuple[Node, ...], Shape, DType], Node] = {}
        """Each node offered so far, by its structure, to what became of it."""

    def result(self) -> Graph:
        uses = Counter([arg for node in self.graph.nodes for arg in node.args] + list(self.graph.outputs))
        final, final_uses = self.final, self.facts.uses
        with located(current_source()):
            for node in self.graph.nodes:
                if node not in final:
                    credit(node.source)
                    self._settle(node)
                final_uses[final[node]] = final_uses.get(final[node], 0) + uses[node]
        return self.graph.with_outputs([self.final[output] for output in self.graph.outputs])

    def _settle(self, old: Node) -> None:
        """Its operands are settled already."""
        final, exact = self.final, old in self.exact
        replacement = self._offer(old, self.for_old, exact)
        if replacement in final:
            final[old] = final[replacement]
            return
        replacements, stack = {old: replacement}, [old, replacement]
        while stack:
            node = stack[-1]
            if node in replacements:
                final[node] = final[replacements[node]]
            elif unsettled := [arg for arg in node.args if arg not in final]:
                stack += unsettled
                continue
            elif node not in final:
                replacement = self._offer(node, self.for_new, exact)
                if replacement not in final:
                    replacements[node] = replacement
                    stack.append(replacement)
                    continue
                final[node] = final[replacement]
            stack.pop()

    def _offer(self, node: Node, rules_for: Callable[[Kind], list[Rule]], exact: bool) -> Node:
        op = map_nested(node.op, self.nested)
        args = tuple(map(self.final.__getitem__, node.args))
        key = (op, args, node.shape, node.dtype)
        if known := self.seen.get(key):
            return known
        if op is not node.op or args != node.args:
            node = remade(node, args, op)
        if exact:
            self.facts.exact.add(node)
        if self.facts.static.issuperset(args) and not isinstance(op, (ops.Collective, ops.Custom)):
            self.facts.static.add(node)
        for candidate in rules_for(op.fn if type(op) is ops.Elementwise else type(op)):
            if replacement := candidate.apply(node, self.facts):
                same_type = replacement.shape == node.shape and replacement.dtype is node.dtype
                if not same_type:
                    build.require(same_type, f"the rule {candidate.apply.__name__} changed a type", node, replacement)
                self.seen[key] = replacement
                return replacement
        self.seen[key] = self.final[node] = node
        return node


_DECIDING = ops.COMPARISONS | {Fn.FLOOR, Fn.CEIL, Fn.ROUND_HALF_EVEN, Fn.ROUND_HALF_AWAY, Fn.REMAINDER, Fn.SIGN}
_BLURRING = (ops.Dot, ops.Conv, ops.Softmax, ops.Attend)


def decides(node: Node) -> bool:
    """Whether the last bit of an operand can change `node` by much."""
    op = node.op
    return not node.dtype.is_float or (
        type(op) is ops.Elementwise and (op.fn in _DECIDING or demands.undoes_a_sum(node))
    )


def _exact_values(graph: Graph, outermost: bool) -> set[Node]:
    exact = set() if outermost else set(graph.outputs)
    for node in reversed(graph.nodes):
        if decides(node) or (node in exact and not isinstance(node.op, _BLURRING)):
            exact.update(node.args)
    return exact | demands.exact_results(graph, set())
