"""Rules for a choice between two repeated values, as the gradient of a class's loss is."""

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.rewriter import Facts, fn_of, rule


@rule(ops.Convert)
def convert_the_choices(node: Node, facts: Facts) -> Node | None:
    (chosen,) = node.args
    if fn_of(chosen) is not Fn.SELECT or not (chosen.dtype.is_float and node.dtype.is_float):
        return None
    predicate, *choices = chosen.args
    if not all(isinstance(each.op, ops.Broadcast) for each in choices):
        return None
    return build.select(predicate, *(build.convert(each, node.dtype) for each in choices))


@rule(ops.Reduce)
def sum_one_hot_rows(node: Node, facts: Facts) -> Node | None:
    """Each row has one term that is not zero, or none if its class is out of range."""
    op, (terms,) = node.op, node.args
    assert isinstance(op, ops.Reduce)
    if op.fn is not Fn.ADD or len(op.axes) != 1 or fn_of(terms) is not Fn.SELECT or terms.dtype is not node.dtype:
        return None
    (axis,), (predicate, value, zero) = op.axes, terms.args
    if fn_of(predicate) is not Fn.EQUAL or build.splat_value(zero) != 0 or not _repeats_along(value, axis):
        return None
    for places, classes in predicate.args, predicate.args[::-1]:
        counts = places.op == ops.Broadcast((axis,)) and isinstance(places.args[0].op, ops.Iota)
        if counts and classes.dtype is DType.S32 and _repeats_along(classes, axis):
            classes, value = (build.reshape(build.slice_axis(x, axis, 0, 1), node.shape) for x in (classes, value))
            is_known = build.and_(build.greater_equal(classes, 0), build.less(classes, terms.shape[axis]))
            return build.select(is_known, value, 0)
    return None


def _repeats_along(x: Node, axis: int) -> bool:
    return isinstance(x.op, ops.Broadcast) and axis not in x.op.axes
