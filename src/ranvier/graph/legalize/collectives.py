"""Exchanges between ranks. Each rank may have compiled a graph of its own, so no range crosses between them."""

from ranvier.graph import build, ops
from ranvier.graph.ir import Node
from ranvier.graph.legalize import storage
from ranvier.graph.legalize.integers import Lowered
from ranvier.graph.ops import Exchange
from ranvier.graph.ranges import LIMITS


def collective(node: Node, x: Lowered) -> Lowered | Node:
    op, (operand,), dtype = node.op, node.args, node.dtype
    assert isinstance(op, ops.Collective)
    if op.exchange is Exchange.OWN_PART:
        return storage.moved(node, [x])
    if op.exchange in (Exchange.ALL_REDUCE, Exchange.REDUCE_SCATTER) and not dtype.is_float:
        # The device would reduce in float32, so the terms travel and are reduced here.
        if op.exchange is Exchange.ALL_REDUCE:
            terms = build.collective(Exchange.ALL_GATHER, build.reshape(operand, (1, *node.shape)), op.groups)
        else:
            terms = build.collective(Exchange.ALL_TO_ALL, operand, op.groups)
        return build.reduce(op.fn, build.reshape(terms, (len(op.groups[0]), *node.shape)), (0,))
    words = storage.parts(x, dtype, LIMITS[dtype], operand.shape)
    return storage.assembled([Node(op, (word,), node.shape, word.dtype) for word in words], dtype, LIMITS[dtype])
