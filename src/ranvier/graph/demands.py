"""What the users of a value need of it."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.ir import Graph, Node, beneath_views, nested_graphs
from ranvier.graph.ops import Fn

_JUMPS = ops.COMPARISONS | {Fn.FLOOR, Fn.CEIL, Fn.ROUND_HALF_EVEN, Fn.ROUND_HALF_AWAY, Fn.REMAINDER}
_CORRECTLY_ROUNDED = frozenset(
    {Fn.ADD, Fn.SUBTRACT, Fn.MULTIPLY, Fn.DIVIDE, Fn.NEGATE, Fn.ABS, Fn.MAXIMUM, Fn.MINIMUM, Fn.SELECT, Fn.SIGN}
)
_EXACT_IN_EAGER = frozenset({Fn.DIVIDE, Fn.SQRT, Fn.POWER})
_TESTS = ops.COMPARISONS | {Fn.SIGN}
_SUMS = (Fn.ADD, Fn.SUBTRACT)
_LONG = (DType.S64, DType.U64)
_WIDE_RANGE = (DType.BF16, DType.F32, DType.F64)
_CARRIERS = (*ops.MOVES, ops.Convert)


def _is_sum(node: Node) -> bool:
    return isinstance(node.op, ops.Elementwise) and node.op.fn in _SUMS and node.dtype.is_float


def _added(node: Node) -> list[tuple[Node | float, bool]]:
    """The terms of a sum or difference, each with whether it is taken away. A number is given by its magnitude."""
    terms: list[tuple[Node | float, bool]] = []
    for term, negative in zip(node.args, (False, node.op == ops.Elementwise(Fn.SUBTRACT)), strict=True):
        number = build.splat_value(term)
        terms.append((beneath_views(term), negative) if number is None else (abs(number), negative != (number < 0)))
    return terms


def undoes_a_sum(node: Node) -> bool:
    """Whether `node` is like `(x + c) - c`. That is written to round, or to find the error of a sum as Kahan does."""
    if not (_is_sum(node) and any(_is_sum(beneath_views(term)) for term in node.args)):
        return False
    terms = _added(node)
    for (inner, inner_negative), (other, other_negative) in terms, terms[::-1]:
        if isinstance(inner, Node) and _is_sum(inner) and (other, inner_negative == other_negative) in _added(inner):
            return True
    return False


def _jumps(node: Node) -> bool:
    """Whether the last bit of a float operand can change the result by a whole step."""
    op = node.op
    if isinstance(op, ops.Elementwise):
        if undoes_a_sum(node):
            return True
        if op.fn not in _JUMPS or not node.args[0].dtype.is_float:
            return False
        # Rounding moves no number across zero.
        return op.fn not in ops.COMPARISONS or not any(build.splat_value(arg) == 0 for arg in node.args)
    if isinstance(op, ops.Convert):
        return node.dtype.is_integer and node.args[0].dtype.is_float
    return isinstance(op, ops.Bitcast)


def _tests_finiteness(node: Node) -> bool:
    """A comparison with itself or with an infinity, which only an overflow can change."""
    if not (isinstance(node.op, ops.Elementwise) and node.op.fn in ops.COMPARISONS):
        return False
    return node.args[0] is node.args[1] or any(build.splat_value(arg) in (math.inf, -math.inf) for arg in node.args)


def _last_rounding(x: Node) -> Iterator[Node]:
    """`x`, and what it is a mere copy of."""
    yield x
    if isinstance(x.op, ops.View | ops.Convert) or x.op == ops.Elementwise(Fn.ABS):
        yield from filter(lambda each: each.dtype.is_float, _last_rounding(x.args[0]))


def last_bit_matters(graph: Graph, *, in_outputs: bool = False) -> set[Node]:
    """The floats that reach a discontinuous op through nothing but arithmetic that XLA rounds correctly.

    A loop or branch is among them if any float that enters or leaves it is, and then they all are.
    """
    found = {x for x in graph.outputs if x.dtype.is_float} if in_outputs else set()
    overflows_early = any(node.dtype.is_float and node.dtype not in _WIDE_RANGE for node in graph.nodes)
    tested: set[Node] = set()
    for node in reversed(graph.nodes):
        op = node.op
        if not overflows_early and _tests_finiteness(node):
            tested.update(each for arg in node.args for each in _last_rounding(arg))
            continue
        if nested := nested_graphs(op):
            if any(not last_bit_matters(inner).isdisjoint(inner.parameters) for inner in nested):
                found.add(node)
            carries = node in found
        elif isinstance(op, ops.Result) and node in found:
            found.update(node.args)
            continue
        else:
            rounds_correctly = isinstance(op, ops.Elementwise) and op.fn in _CORRECTLY_ROUNDED
            carries = node in found and (rounds_correctly or isinstance(op, _CARRIERS))
        if carries or _jumps(node):
            found.update(arg for arg in node.args if arg.dtype.is_float)
    return found | {node for node in tested if node.dtype is DType.BF16}


def exact_results(graph: Graph, precise: set[Node]) -> set[Node]:
    """The quotients, roots, powers and activations to correct, so that they are exact wherever float32 holds them.

    `precise` is from `last_bit_matters`. Beyond that, a comparison with zero shows an error, and so does an output.
    But most of a network reaches its outputs, so there only means, and what is itself the output, are corrected.
    """
    decided, shown = set(precise), {x for x in graph.outputs if _is_wide_float(x)}
    given_out = set(shown)
    for node in reversed(graph.nodes):
        fn = node.op.fn if isinstance(node.op, ops.Elementwise) else None
        if not (fn in _TESTS or node in decided or node in shown or node in given_out):
            continue
        floats = [arg for arg in node.args if _is_wide_float(arg)]
        if (fn in ops.COMPARISONS and not _tests_finiteness(node)) or fn is Fn.SIGN:
            decided.update(x for x in floats if fn in (Fn.EQUAL, Fn.NOT_EQUAL) or _is_sum(beneath_views(x)))
        if node in decided and (fn in _CORRECTLY_ROUNDED or _keeps_exactness(node)):
            decided.update(floats)
        if node in shown and _keeps_exactness(node):
            shown.update(floats)
        if node in given_out and isinstance(node.op, _CARRIERS):
            given_out.update(floats)
    means = {x for x in shown if x.op == ops.Elementwise(Fn.DIVIDE) and _is_count(x.args[1])}
    return decided | means | {x for x in given_out if isinstance(x.op, ops.Elementwise) and x.op.fn in _EXACT_IN_EAGER}


def _keeps_exactness(node: Node) -> bool:
    """Whether `node` is one of the steps by which a mean or a variance is worked out and passed on."""
    if not isinstance(node.op, ops.Elementwise):
        return isinstance(node.op, (*_CARRIERS, ops.Reduce, ops.ReduceWindow))
    if node.op.fn in (Fn.MULTIPLY, Fn.DIVIDE):
        return node.args[0] is node.args[1] or any(build.splat_value(arg) is not None for arg in node.args)
    return node.op.fn in _CORRECTLY_ROUNDED or node.op.fn is Fn.SQRT


def _is_count(node: Node) -> bool:
    node = beneath_views(node)
    if isinstance(node.op, ops.Constant):
        values = build.constant_value(node)
        return bool((values == np.rint(values)).all())
    return isinstance(node.op, ops.Convert) and not node.args[0].dtype.is_float


def _is_wide_float(node: Node) -> bool:
    return node.dtype.is_float and node.dtype.bits >= 32


def only_read_narrowed(graph: Graph) -> dict[Node, DType]:
    """The floats whose one use, perhaps through views, is a conversion to a narrower float, with that type."""
    converts = [x for x in graph.nodes if isinstance(x.op, ops.Convert) and _is_narrow(x)]
    if not converts:
        return {}
    uses = Counter([arg for node in graph.nodes for arg in node.args] + list(graph.outputs))
    found = {}
    for convert in converts:
        source = convert.args[0]
        while isinstance(source.op, ops.View) and uses[source] == 1:
            source = source.args[0]
        if uses[source] == 1 and source.dtype.is_float and source.dtype.bits >= 32:
            found[source] = convert.dtype
    return found


def narrowed_for_the_rounding(graph: Graph, narrowed: Mapping[Node, DType]) -> set[Node]:
    """The narrowing conversions that are widened again, and so can have no other purpose than to round.

    Left out are those that end a stretch of float32 arithmetic on narrow data, as each op of a 16-bit model does.
    """
    if not any(isinstance(node.op, ops.Convert) and _is_narrow(node.args[0]) for node in graph.nodes):
        return set()
    found, from_narrow = set(), set()
    for node in graph.nodes:
        if node.dtype.is_float and node.dtype.bits >= 32 and any(x in from_narrow or _is_narrow(x) for x in node.args):
            from_narrow.add(node)
        if isinstance(node.op, ops.Convert) and node.dtype.is_float and _is_narrow(node.args[0]):
            convert = beneath_views(node.args[0])
            if isinstance(convert.op, ops.Convert):
                source = beneath_views(convert.args[0])
                if source not in from_narrow or source not in narrowed:
                    found.add(convert)
    return found


def _is_narrow(node: Node) -> bool:
    return node.dtype.is_float and node.dtype.bits < 32


def _reads_high_word(node: Node) -> bool:
    op = node.op
    if isinstance(op, ops.Elementwise):
        return op.fn in (Fn.SHIFT_RIGHT_LOGICAL, Fn.SHIFT_RIGHT_ARITHMETIC)
    if isinstance(op, ops.Bitcast):
        return node.dtype.is_float
    return any(high_word_matters(graph) for graph in nested_graphs(op))


def high_word_matters(graph: Graph) -> set[Node]:
    """The 64-bit integers that are used as bits, as the seed or state of a random generator is, not as numbers."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.Result):
            found.update(node.args if node in found else ())
        elif (long := [arg for arg in node.args if arg.dtype in _LONG]) and (node in found or _reads_high_word(node)):
            found.update(long)
    return found
