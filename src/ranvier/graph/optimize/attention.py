"""Rules that recognise a spelled-out softmax, and a softmax that only weighs values."""

import math
from functools import reduce

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.placement import placement
from ranvier.graph.optimize.rewriter import Facts, fn_of, rule
from ranvier.graph.ranges import LARGEST
from ranvier.target import PARTITIONS

_FEW_QUERIES = 8
_SEVERAL_HEADS = 4
"""Fused, each head of a decoding step would take a pass by itself on a few partitions. Apart, they share one."""
_MANY_KEYS = 1024
_LONGEST_PATH = 16
_SHORT_ROW = 512
"""Too few tiles for a mask to skip many."""


def _beneath_casts(node: Node) -> Node:
    """What `node` holds, but for its shape and its float type."""
    for _ in range(_LONGEST_PATH):
        floats = isinstance(node.op, ops.Convert) and node.dtype.is_float and node.args[0].dtype.is_float
        if not floats and not isinstance(node.op, ops.Reshape):
            break
        node = node.args[0]
    return node


def _row_statistic(spread: Node, fn: Fn, inner: Node | None = None) -> tuple[Node, int] | None:
    """(x, axis), if `spread` repeats along that axis a reduction of `x` over it. `inner` overrides what is spread."""
    if not isinstance(spread.op, ops.Broadcast):
        return None
    reduced = _beneath_casts(inner or spread.args[0])
    if not isinstance(reduced.op, ops.Reduce) or reduced.op.fn is not fn or reduced.args[0].shape != spread.shape:
        return None
    along = [axis for axis in reduced.op.axes if spread.shape[axis] > 1]
    repeated = [axis for axis, extent in enumerate(spread.shape) if extent > 1 and axis not in spread.op.axes]
    return (_beneath_casts(reduced.args[0]), along[0]) if along == repeated and len(along) == 1 else None


@rule(Fn.DIVIDE, Fn.MULTIPLY)
def recognise_softmax(node: Node, facts: Facts) -> Node | None:
    weights, spread = node.args
    if fn_of(weights) is not Fn.EXP or fn_of(weights.args[0]) is not Fn.SUBTRACT or not spread.args:
        return None
    total = spread.args[0]
    if fn_of(node) is Fn.MULTIPLY:
        inverse = _beneath_casts(total)
        if fn_of(inverse) is not Fn.DIVIDE or build.splat_value(inverse.args[0]) != 1:
            return None
        total = inverse.args[1]
    x, highest = weights.args[0].args
    summed = _row_statistic(spread, Fn.ADD, total)
    if summed is None or summed[0] is not weights:
        return None
    return (
        build.softmax(x, summed[1]) if _row_statistic(highest, Fn.MAXIMUM) == (_beneath_casts(x), summed[1]) else None
    )


@rule(Fn.SELECT)
def recognise_masked_rows(node: Node, facts: Facts) -> Node | None:
    """PyTorch's attention gives zeros for a row of scores that are all -inf."""
    predicate, on_true, on_false = node.args
    for softmax, zero, fn, test in (on_false, on_true, Fn.AND, Fn.EQUAL), (on_true, on_false, Fn.OR, Fn.NOT_EQUAL):
        found = _row_statistic(predicate, fn) if isinstance(softmax.op, ops.Softmax) else None
        if found is None or found[1] != node.rank - 1 or build.splat_value(zero) != 0 or fn_of(found[0]) is not test:
            continue
        scores, bound = found[0].args
        if scores is softmax.args[0] and build.splat_value(bound) == -math.inf:
            return build.softmax(scores, node.rank - 1, zero_masked_rows=True)
    return None


@rule(Fn.ADD)
def add_the_known_mask_last(node: Node, facts: Facts) -> Node | None:
    """Causal and padded, say. By itself, the known part takes no pass over the scores, and the rest takes one."""
    scores, mask = node.args
    views: list[Node] = []
    while isinstance(mask.op, ops.View) and len(views) < _LONGEST_PATH:
        views.append(mask)
        mask = mask.args[0]
    if fn_of(mask) is not Fn.SELECT or [build.splat_value(each) for each in mask.args[1:]] != [0, -math.inf]:
        return None
    conditions = _conjuncts(mask.args[0], facts)
    known = [each for each in conditions if each in facts.static]
    if not 0 < len(known) < len(conditions) or not node.rank or node.shape[-1] <= _SHORT_ROW:
        return None
    for some in [each for each in conditions if each not in known], known:
        part = build.select(reduce(build.and_, some), *mask.args[1:])
        for view in reversed(views):
            part = Node(view.op, (part,), view.shape, view.dtype)
        scores = build.add(scores, part)
    return scores


def _conjuncts(predicate: Node, facts: Facts, depth: int = 4) -> list[Node]:
    if fn_of(predicate) is not Fn.AND or predicate in facts.static or not depth:
        return [predicate]
    return [each for arg in predicate.args for each in _conjuncts(arg, facts, depth - 1)]


def _scores(probabilities: Node, facts: Facts) -> tuple[Node, bool] | None:
    """If the rows of `probabilities` are those of a softmax that nothing else uses: its input, laid out alike."""
    views, node = [], probabilities
    for _ in range(_LONGEST_PATH):
        if not isinstance(node.op, (ops.View, ops.Convert)) or not node.dtype.is_float or not facts.private(node):
            break
        views += [node] if isinstance(node.op, ops.View) else []
        node = node.args[0]
    if not isinstance(node.op, ops.Softmax) or not facts.private(node):
        return None
    moved, scores = node, node.args[0]
    for view in reversed(views):
        moved, scores = (Node(view.op, (x,), view.shape, x.dtype) for x in (moved, scores))
    pattern, length = placement(moved), node.shape[-1]
    axes = pattern.by_axis(moved.shape)
    if pattern.base is not node or axes is None or axes[2] != [(1, length)]:
        return None
    steps = [pattern.offset, *(stride for axis in axes[:2] for stride, _ in axis)]
    return None if any(step % length for step in steps) else (scores, node.op.zero_masked_rows)


@rule(ops.Dot)
def recognise_attention(node: Node, facts: Facts) -> Node | None:
    assert isinstance(node.op, ops.Dot)
    left, right = node.args
    batch, rows, columns = node.shape
    if not node.dtype.is_float:
        return None
    if min(rows, columns) <= _FEW_QUERIES and batch >= _SEVERAL_HEADS:
        found = _scores(left, facts) if rows <= _FEW_QUERIES else None
        return _over_spread_keys(node, *found) if found else None
    if found := _scores(left, facts):
        return Node(ops.Attend(found[1], node.op.precise), (found[0], right), node.shape, node.dtype)
    if facts.private(right) and (found := _scores(_swapped(right), facts)):
        return _swapped(
            Node(ops.Attend(found[1], node.op.precise), (found[0], _swapped(left)), (batch, columns, rows), node.dtype)
        )
    return None


def _over_spread_keys(product: Node, scores: Node, zero_masked_rows: bool) -> Node | None:
    """A few queries cannot fill the partitions, so a long row of keys is cut up to lie across them."""
    (batch, rows, keys), values = scores.shape, product.args[1]
    parts = next(count for count in range(PARTITIONS, 0, -1) if keys % count == 0)
    if keys < _MANY_KEYS or 2 * parts < PARTITIONS:
        return None

    def per_row(fn: Fn, x: Node) -> Node:
        return build.reduce(fn, build.reduce(fn, x, [3], keep_axes=True), [2], keep_axes=True)

    spread = build.reshape(build.convert(scores, DType.F32), [batch, rows, parts, keys // parts])
    top = per_row(Fn.MAXIMUM, spread)
    top = build.maximum(top, -LARGEST) if zero_masked_rows else top
    weights = build.convert(build.apply(Fn.EXP, build.subtract(spread, top)), values.dtype)
    total = build.reshape(per_row(Fn.ADD, build.convert(weights, DType.F32)), [batch, rows, 1])
    total = build.maximum(total, 0.5) if zero_masked_rows else total  # Any other row adds up to 1 or more.
    mixed = Node(product.op, (build.reshape(weights, scores.shape), values), product.shape, DType.F32)
    return build.convert(build.multiply(mixed, build.apply(Fn.DIVIDE, 1, total)), product.dtype)


def _swapped(x: Node) -> Node:
    return build.transpose(x, (0, 2, 1))
