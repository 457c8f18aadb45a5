"""Rules that move a crop: ahead of a linear layer, or behind the steps that follow a transposed convolution."""

from ranvier.graph import build, ops
from ranvier.graph.ir import Node, beneath_reshapes, located
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.rewriter import Facts, fn_of, rule

_LONGEST_PATH = 12
_KEPT_MIN = 0.75
_HARMLESS = (Fn.ADD, Fn.SUBTRACT, Fn.MULTIPLY, Fn.MAXIMUM, Fn.MINIMUM, Fn.TANH, Fn.SIGMOID, Fn.SILU, Fn.GELU)
"""These make no NaN of the finite values that are cropped away."""


def _moves_whole_rows(view: Node) -> bool:
    op, source = view.op, view.args[0]
    if not isinstance(op, ops.Reshape | ops.Transpose | ops.Slice) or not view.rank:
        return False
    stays_last = not isinstance(op, ops.Transpose) or op.permutation[-1] == view.rank - 1
    return stays_last and view.shape[-1:] == source.shape[-1:]


def _varies_only_along(node: Node, axis: int) -> bool:
    return isinstance(node.op, ops.Broadcast) and node.op.axes in ((), (axis,))


def _main_operand(step: Node, axis: int) -> Node | None:
    """The one operand that is more than a number for each place along `axis`."""
    varying = [arg for arg in step.args if not _varies_only_along(arg, axis)]
    return varying[0] if len(varying) == 1 else None


def _redone(step: Node, axis: int, operand: Node, new_axis: int) -> Node:
    """`step` on another main operand, in which `axis` has become `new_axis`."""
    with located(step.source):
        args = [
            build.broadcast(arg.args[0], operand.shape, [new_axis] * arg.args[0].rank)
            if _varies_only_along(arg, axis)
            else operand
            for arg in step.args
        ]
        return Node(step.op, args, operand.shape, step.dtype)


def _source_of_rows(node: Node) -> Node | None:
    """The operand from one of whose rows each row of `node` is made."""
    if isinstance(node.op, ops.Elementwise | ops.Convert):
        return _main_operand(node, node.rank - 1)
    return node.args[0] if isinstance(node.op, ops.View) and _moves_whole_rows(node) else None


@rule(ops.Slice)
def multiply_only_the_rows_kept(node: Node, facts: Facts) -> Node | None:
    path: list[Node] = []
    product = node
    while not isinstance(product.op, ops.Dot):
        source = _source_of_rows(product)
        if source is None or not facts.private(source) or len(path) == _LONGEST_PATH:
            return None
        path.append(product)
        product = source
    if product.shape[0] > 1:
        return None
    rows, weights = product.args
    depth = rows.shape[-1]
    for view in (step for step in reversed(path) if isinstance(step.op, ops.View)):
        rows = Node(view.op, (rows,), (*view.shape[:-1], depth), rows.dtype)
    with located(product.source):
        rows = build.reshape(rows, (1, rows.size // depth, depth))
        result = build.reshape(
            Node(product.op, (rows, weights), (*rows.shape[:2], node.shape[-1]), product.dtype), node.shape
        )
    for step in (step for step in reversed(path) if not isinstance(step.op, ops.View)):
        result = _redone(step, step.rank - 1, result, node.rank - 1)
    return result


def _before_step(node: Node, facts: Facts) -> Node | None:
    """The one operand of a harmless step that is not a number for each channel, if nothing else uses that."""
    if not node.dtype.is_float or not (fn_of(node) in _HARMLESS or isinstance(node.op, ops.Convert)):
        return None
    source = _main_operand(node, 1)
    return source if source and facts.private(source) else None


def _is_interleaved_product(node: Node, facts: Facts) -> bool:
    for _ in range(2 * _LONGEST_PATH):
        if isinstance(node.op, ops.Transpose):
            return isinstance(beneath_reshapes(node.args[0]).op, ops.Conv)
        source = node.args[0] if isinstance(node.op, ops.Reshape) else _before_step(node, facts)
        if source is None:
            break
        node = source
    return False


@rule(ops.Convert, *_HARMLESS)
def crop_last(node: Node, facts: Facts) -> Node | None:
    """The steps can then join the kernel that stores the image, which is stored in their narrower type."""
    path: list[Node] = []
    crop = node
    while not isinstance(crop.op, ops.Slice):
        source = _before_step(crop, facts)
        if source is None or len(path) == _LONGEST_PATH:
            return None
        path.append(crop)
        crop = source
    (whole,) = crop.args
    is_trimmed = crop.shape[:2] == whole.shape[:2] and crop.size >= _KEPT_MIN * whole.size
    if (
        not is_trimmed
        or node.dtype.bytes > whole.dtype.bytes
        or not facts.private(whole)
        or not _is_interleaved_product(whole, facts)
    ):
        return None
    for step in reversed(path):
        whole = _redone(step, 1, whole, 1)
    return Node(crop.op, (whole,), node.shape, node.dtype)
