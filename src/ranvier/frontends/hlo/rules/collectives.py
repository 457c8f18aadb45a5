"""Opcodes that pass tensors between ranks, or ask which rank this is."""

from collections.abc import Callable

from ranvier.frontends.hlo.rules.computations import combiner, combining_graph
from ranvier.frontends.hlo.rules.registry import Instruction, rule
from ranvier.frontends.hlo.values import Value
from ranvier.graph import build as b
from ranvier.graph.ir import Node
from ranvier.graph.library import Combiner, collectives
from ranvier.graph.library.common import element
from ranvier.graph.ops import Fn


def _for_each(instruction: Instruction, exchange: Callable[[Node], Node]) -> Value:
    """torch_xla orders its collectives by passing a token along with the tensors."""
    if not isinstance(instruction.type, list):
        return exchange(instruction.operand)
    return [exchange(operand) if isinstance(operand, Node) else operand for operand in instruction.operands]


def _along_an_axis(instruction: Instruction, exchange: Callable[[Node], Node]) -> Value:
    """The token may also be a scalar, which has no axis to gather or scatter."""
    return _for_each(instruction, lambda x: x if x.rank == 0 and len(instruction.operands) > 1 else exchange(x))


def _combiner(instruction: Instruction, x: Node) -> Combiner:
    return combiner(combining_graph(instruction, 0, [x]))


def _groups(instruction: Instruction) -> list[list[int]]:
    return instruction.context.grid.groups(instruction.proto)


@rule("all-reduce", "AllReduce CrossReplicaSum", "Any computation")
def _all_reduce(instruction: Instruction) -> Value:
    groups = _groups(instruction)
    return _for_each(instruction, lambda x: collectives.all_reduce(x, groups, _combiner(instruction, x)))


@rule("reduce-scatter", "ReduceScatter", "Any computation")
def _reduce_scatter(instruction: Instruction) -> Value:
    groups, (axis,) = _groups(instruction), instruction.proto.dimensions
    return _along_an_axis(instruction, lambda x: collectives.reduce_scatter(x, axis, groups, _combiner(instruction, x)))


@rule("all-gather", "AllGather")
def _all_gather(instruction: Instruction) -> Value:
    groups, (axis,) = _groups(instruction), instruction.proto.dimensions
    return _along_an_axis(instruction, lambda x: collectives.all_gather(x, axis, groups))


@rule("all-to-all", "AllToAll AllToAllTuple")
def _all_to_all(instruction: Instruction) -> Value:
    groups = _groups(instruction)
    if not isinstance(instruction.type, list):
        (axis,) = instruction.proto.dimensions
        return collectives.all_to_all(instruction.operand, axis, axis, groups)
    parts = instruction.arrays(len(groups[0]))
    received = collectives.all_to_all(b.concatenate([b.reshape(x, [1, *x.shape]) for x in parts], 0), 0, 0, groups)
    return [element(received, 0, index) for index in range(len(parts))]


@rule("collective-broadcast", "CollectiveBroadcast", "From the first rank of each group")
def _collective_broadcast(instruction: Instruction) -> Value:
    groups = _groups(instruction)

    def from_the_first(x: Node) -> Node:
        return element(collectives.all_gather(b.reshape(x, [1, *x.shape]), 0, groups), 0, 0)

    return _for_each(instruction, from_the_first)


@rule("collective-permute", "CollectivePermute", "A rank that is no target gets zeros")
def _collective_permute(instruction: Instruction) -> Value:
    grid, proto = instruction.context.grid, instruction.proto
    listed = grid.in_ranks(proto, [[pair.source, pair.target] for pair in proto.source_target_pairs])
    pairs = [(source, target) for source, target in listed]
    return _for_each(instruction, lambda x: collectives.permute(x, pairs, grid.ranks))


@rule("replica-id", "ReplicaId")
@rule("partition-id", "PartitionId")
def _position(instruction: Instruction) -> Value:
    grid, fn = instruction.context.grid, Fn.DIVIDE if instruction.proto.opcode == "replica-id" else Fn.REMAINDER
    return b.convert(b.apply(fn, collectives.own_rank(grid.ranks), grid.partitions), instruction.result.dtype)
