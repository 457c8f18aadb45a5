"""PyTorch's functional collectives, which DTensor and a traced `torch.distributed.all_reduce` come down to."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import distributed

from ranvier.base.dtypes import DType
from ranvier.errors import UnsupportedError
from ranvier.frontends.torch.registry import Call, rule, widened
from ranvier.graph import build
from ranvier.graph.ir import Node
from ranvier.graph.ops import Exchange, Fn

Groups = list[list[int]]

_ON_THE_WAY = {"sum": Fn.ADD, "avg": Fn.ADD, "max": Fn.MAXIMUM, "min": Fn.MINIMUM}
_AFTER_GATHERING = {"product": Fn.MULTIPLY, "band": Fn.AND, "bor": Fn.OR, "bxor": Fn.XOR}


def tiling(ranks: Sequence[int], world: int) -> Groups:
    """All the groups that communicate at once. A process knows only its own, and a mesh's others are shifts of it."""
    groups: Groups = []
    for first in range(world):
        if not any(first in group for group in groups):
            groups.append([first + rank - min(ranks) for rank in ranks])
    if list(ranks) not in groups or sorted(rank for group in groups for rank in group) != list(range(world)):
        problem = f"the group {list(ranks)} is not one of equal groups that cover all {world} ranks"
        raise UnsupportedError("unsupported-op", f"{problem}. Use the groups of a mesh from init_device_mesh.")
    return groups


def _groups(group: Any) -> Groups:
    """`group` is a process group or its name."""
    if not distributed.is_initialized():
        raise UnsupportedError("unsupported-op", "it has no process group. Call init_process_group before compiling.")
    if isinstance(group, str):
        group = torch._C._distributed_c10d._resolve_process_group(distributed.distributed_c10d.GroupName(group))
    return tiling(distributed.get_process_group_ranks(getattr(group, "real_obj", group)), distributed.get_world_size())


def _of_each_rank(x: Node, groups: Groups) -> Node:
    """[ranks, *x.shape]."""
    return build.collective(Exchange.ALL_GATHER, build.reshape(x, (1, *x.shape)), groups)


def _reduced(exchange: Exchange, x: Node, reduction: str, groups: Groups) -> Node:
    ranks, reduction = len(groups[0]), reduction.lower()
    if reduction in _ON_THE_WAY:
        x = build.convert(x, DType.S32) if x.dtype is DType.PRED else x
        total = build.collective(exchange, x, groups, _ON_THE_WAY[reduction])
        return build.divide(widened(total), ranks) if reduction == "avg" else total
    if reduction not in _AFTER_GATHERING:
        known = ", ".join([*_ON_THE_WAY, *_AFTER_GATHERING])
        raise UnsupportedError("unsupported-op", f"ranks cannot be reduced by {reduction}. Use one of {known}.")
    if exchange is Exchange.ALL_REDUCE:
        parts = _of_each_rank(x, groups)
    else:
        parts = build.collective(Exchange.ALL_TO_ALL, x, groups)
        parts = build.reshape(parts, (ranks, x.shape[0] // ranks, *x.shape[1:]))
    return build.reduce(_AFTER_GATHERING[reduction], widened(parts), [0])


def all_reduce(call: Call, x: Node, reduction: str, group: Any) -> Node:
    return _reduced(Exchange.ALL_REDUCE, x, reduction, _groups(group))


def reduce_scatter(call: Call, x: Node, reduction: str, ranks: int, group: Any) -> Node:
    return _reduced(Exchange.REDUCE_SCATTER, x, reduction, _groups(group))


def all_gather(call: Call, x: Node, ranks: int, group: Any) -> Node:
    return build.collective(Exchange.ALL_GATHER, x if x.rank else build.reshape(x, [1]), _groups(group))


def broadcast(call: Call, x: Node, source: int, group: Any) -> Node:
    return build.slice_axis(_of_each_rank(x, _groups(group)), 0, source, source + 1)


def all_to_all(call: Call, x: Node, received: Sequence[int], sent: Sequence[int], group: Any) -> Node:
    if len({*received, *sent}) == 1:
        return build.collective(Exchange.ALL_TO_ALL, x, _groups(group))
    if max(received) == sum(received) == max(sent) == sum(sent):
        # This is `permute_tensor`. A rank knows only its own two partners, and a permutation must name them all.
        return broadcast(call, x, list(received).index(max(received)), group)
    problem = f"it sends {list(sent)} rows and receives {list(received)}, and every part must be one size"
    raise UnsupportedError("unsupported-op", f"{problem}. Pad the parts.")


def reshard(call: Call, x: Node, gathered: int, split: int, group: Any) -> Node:
    """From a DTensor's shards along one axis to its shards along another."""
    groups = _groups(group)
    ranks, gathered, split = len(groups[0]), gathered % x.rank, split % x.rank
    parts = build.reshape(x, (*x.shape[:split], ranks, x.shape[split] // ranks, *x.shape[split + 1 :]))
    parts = build.collective(Exchange.ALL_TO_ALL, build.move_axis(parts, split, 0), groups)
    return build.reshape(build.move_axis(parts, 0, gathered), call.shape)


def _for_each(single: Callable[..., Node]) -> Callable[..., list[Node]]:
    return lambda call, tensors, *arguments: [single(call, x, *arguments) for x in tensors]


if distributed.is_available():
    _ops = torch.ops._c10d_functional
    rule(_ops.wait_tensor)(lambda call, x: x)
    rule(_ops.broadcast)(broadcast)
    rule(_ops.all_to_all_single)(all_to_all)
    rule(torch.ops._dtensor.shard_dim_alltoall)(reshard)
    for _rule, _name in (
        (all_reduce, "all_reduce"),
        (all_gather, "all_gather_into_tensor"),
        (reduce_scatter, "reduce_scatter_tensor"),
    ):
        rule(getattr(_ops, _name))(_rule)
        rule(getattr(_ops, f"{_name}_coalesced"))(_for_each(_rule))
