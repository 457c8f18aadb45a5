"""A rule for the scores of relative positions, which a model picks one by one from a product with their table."""

import numpy as np

from ranvier.base.affine import coalesce
from ranvier.base.dtypes import Array
from ranvier.graph import build, ops
from ranvier.graph.ir import Node
from ranvier.graph.library.gathers import take
from ranvier.graph.optimize.constants import known_index
from ranvier.graph.optimize.placement import placement
from ranvier.graph.optimize.rewriter import Facts, rule

_WIDER_MAX = 4
"""How many times the product may outgrow both the old one and what is picked from it."""


@rule(ops.Gather)
def shift_instead_of_picking(node: Node, facts: Facts) -> Node | None:
    """If the column depends only on the distance from the diagonal, the table can have a column for each distance.

    Each row of the result is then a stretch of the product's row, which starts one place earlier than the last did.
    """
    (table, index), pattern = node.args, placement(node.args[0])
    stored = pattern.base
    product = stored.args[0] if isinstance(stored.op, ops.Convert) else stored
    if not isinstance(product.op, ops.Dot) or not facts.private(table, stored, product):
        return None
    heads, rows, columns = product.shape
    by_place = tuple(coalesce([(1, rows * columns), (rows * columns, heads)]))
    if pattern.dims != by_place or node.op != ops.Gather(heads) or node.shape[1] != heads or index.size % rows:
        return None
    picked = index.size // rows
    distances = rows + picked - 1
    places = known_index(index, facts) if distances <= _WIDER_MAX * max(picked, columns) else None
    by_distance = None if places is None else _by_distance(places.reshape(rows, picked), columns)
    if by_distance is None:
        return None
    factors = product.args[0], _with_columns(product.args[1], build.constant(by_distance))
    wider = build.convert(Node(product.op, factors, (heads, rows, distances), product.dtype), stored.dtype)
    shifted = build.strided(wider, (rows, picked, heads), (distances - 1, 1, rows * distances), rows - 1)
    return build.reshape(shifted, node.shape)


def _by_distance(places: Array, columns: int) -> Array | None:
    """The column that each diagonal takes, from the lowest on, if every row picks from itself and they all agree."""
    own = places - columns * np.arange(len(places))[:, None]
    if own.min() < 0 or own.max() >= columns or (own[1:, 1:] != own[:-1, :-1]).any():
        return None
    return np.concatenate([own[:0:-1, 0], own[0]]).astype(np.int32)


def _with_columns(table: Node, columns: Node) -> Node:
    """They are taken beneath any repetition for each sequence of a batch, so that a weight is not stored for each."""
    op = table.op
    repeats = isinstance(op, ops.Broadcast) and op.axes[-1:] == (table.rank - 1,)
    if (repeats or isinstance(op, ops.Reshape)) and table.args[0].shape[-1:] == table.shape[-1:]:
        return Node(op, (_with_columns(table.args[0], columns),), (*table.shape[:-1], columns.size), table.dtype)
    return take(table, columns, table.rank - 1)
