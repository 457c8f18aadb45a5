"""A rule that spares a linear layer the rows that are cropped from its result, such as the padding of windows."""

from ranvier.graph import build, ops
from ranvier.graph.ir import Node, located
from ranvier.graph.optimize.rewriter import Facts, rule

_LONGEST_PATH = 12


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
