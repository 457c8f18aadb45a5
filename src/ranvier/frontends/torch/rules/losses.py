"""The negative log likelihood."""

from ranvier.base.dtypes import DType
from ranvier.frontends.torch.registry import Call, along, aten, rule, widened
from ranvier.graph import build, library
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn

_NONE, _MEAN = 0, 1
_COMPARED_CLASSES_MAX = 2048
"""Comparing each class with the target fuses with the softmax. Among more classes, a gather is quicker."""


def _axes(x: Node) -> tuple[int, list[int]]:
    """The axis of the classes, and those of the target."""
    axis = min(x.rank - 1, 1)
    return axis, [other for other in range(x.rank) if other != axis]


def _at_target(x: Node, target: Node, weight: Node | None, ignored: int) -> Node:
    """`x` times the class's weight where the class is the target, and zero elsewhere."""
    axis, others = _axes(x)
    target = build.reshape(target, [x.shape[other] for other in others])
    classes = build.select(build.equal(target, ignored), -1, build.clamp(target, -1, x.shape[axis]))
    chosen = build.equal(build.iota(x.shape, axis), build.broadcast(build.convert(classes, DType.S32), x.shape, others))
    return build.select(chosen, x if weight is None else build.multiply(x, along(weight, x, axis)), 0)


def _of_target(x: Node, target: Node, weight: Node | None, ignored: int) -> Node:
    """The sums of `_at_target` over the classes."""
    axis, others = _axes(x)
    if x.shape[axis] <= _COMPARED_CLASSES_MAX or x.size == 0:
        return build.reduce(Fn.ADD, _at_target(widened(x), target, weight, ignored), [axis])
    target = build.reshape(target, [x.shape[other] for other in others])
    places = build.reshape(target, [1 if each == axis else extent for each, extent in enumerate(x.shape)])
    found = widened(build.reshape(library.take_along(x, places, axis), target.shape))
    if weight is not None:
        found = build.multiply(found, build.convert(library.take(weight, target, 0), found.dtype))
    return build.select(build.equal(target, ignored), 0, found)


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def likelihood_loss(
    call: Call, x: Node, target: Node, weight: Node | None, reduction: int, ignored: int
) -> tuple[Node, Node]:
    axis = _axes(x)[0]
    call.checks.index(target, 0, x.shape[axis] - 1, ignored=ignored, what="a class label")
    losses = build.apply(Fn.NEGATE, _of_target(x, target, weight, ignored))
    x = widened(x)
    if weight is None:
        shares = build.convert(build.not_equal(target, ignored), x.dtype)
    else:
        shares = _of_target(along(weight, x, axis), target, None, ignored)
    if reduction == _NONE and x.rank > 1:
        return losses, build.scalar(0, x.dtype)
    loss, total = (build.reduce(Fn.ADD, each, range(each.rank)) for each in (losses, shares))
    return build.divide(loss, total) if reduction == _MEAN else loss, total


@rule(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def likelihood_loss_backward(
    call: Call, gradient: Node, x: Node, target: Node, weight: Node | None, reduction: int, ignored: int, total: Node
) -> Node:
    gradient = build.apply(Fn.NEGATE, widened(gradient))
    if reduction == _MEAN:
        total = build.convert(total, gradient.dtype)
        gradient = build.divide(gradient, build.select(build.equal(total, 0), 1, total))
    spread = build.broadcast(gradient, x.shape, _axes(x)[1] if gradient.rank else ())
    return _at_target(spread, target, weight, ignored)
