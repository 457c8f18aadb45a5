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


def _is_one_row(node: Node) -> bool:
    return isinstance(node.op, ops.Broadcast) and node.op.axes in ((), (node.rank - 1,))


def _source_of_rows(node: Node) -> Node | None:
    """The operand from one of whose rows each row of `node` is made."""
    if isinstance(node.op, ops.Elementwise | ops.Convert):
        varying = [arg for arg in node.args if not _is_one_row(arg)]
        return varying[0] if len(varying) == 1 else None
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
        with located(step.source):
            args = [_repeated(arg, node) if _is_one_row(arg) else result for arg in step.args]
            result = Node(step.op, args, node.shape, step.dtype)
    return result


def _repeated(row: Node, like: Node) -> Node:
    return build.broadcast(row.args[0], like.shape, [like.rank - 1] * row.args[0].rank)


def _is_by_channel(node: Node) -> bool:
    return isinstance(node.op, ops.Broadcast) and node.op.axes in ((), (1,))


def _before_step(node: Node, facts: Facts) -> Node | None:
    """The one operand of a harmless step that is not a number for each channel, if nothing else uses that."""
    if not node.dtype.is_float or not (fn_of(node) in _HARMLESS or isinstance(node.op, ops.Convert)):
        return None
    varying = [arg for arg in node.args if not _is_by_channel(arg)]
    return varying[0] if len(varying) == 1 and facts.private(*varying) else None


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
        with located(step.source):
            args = [
                Node(arg.op, arg.args, whole.shape, arg.dtype) if _is_by_channel(arg) else whole for arg in step.args
            ]
            whole = Node(step.op, args, whole.shape, step.dtype)
    return Node(crop.op, (whole,), node.shape, node.dtype)
