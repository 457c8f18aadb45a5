"""`nki.collectives`: communication between ranks."""

import operator
from collections.abc import Sequence
from enum import Enum
from typing import Any

from ranvier.sim import rules
from ranvier.sim.faults import KernelError, here
from ranvier.sim.nki.isa.control import VirtualRegister
from ranvier.sim.nki.isa.dma import HBM
from ranvier.sim.objects import NKIObject
from ranvier.sim.operators import operator_name
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.tracer import tracer

__all__ = [
    "ReplicaGroup",
    "all_gather",
    "all_gather_v",
    "all_reduce",
    "all_to_all",
    "all_to_all_v",
    "collective_permute",
    "collective_permute_implicit",
    "collective_permute_implicit_current_processing_rank_id",
    "collective_permute_implicit_reduce",
    "rank_id",
    "reduce_scatter",
    "rg_partition_op",
]

Tensors = Sequence[NkiTensor]
CHANNELS_MAX = 4
_OPERATORS = frozenset({"add", "minimum", "maximum"})
_FIRST_CHANNEL = [0]
_PARTITIONS = {"div": operator.floordiv, "mod": operator.mod, "bitwise_and": operator.and_}


class rg_partition_op(Enum):
    div = "div"
    mod = "mod"
    bitwise_and = "bitwise_and"


class ReplicaGroup(NKIObject):
    """Disjoint lists of ranks, of one length. Each list communicates on its own."""

    def __init__(self, value: Sequence[Sequence[int]]) -> None:
        self.value = tuple(tuple(rules.integer("a rank", rank) for rank in group) for group in value)
        ranks = [rank for group in self.value for rank in group]
        if not ranks or min(ranks) < 0 or len(set(ranks)) < len(ranks) or len(set(map(len, self.value))) > 1:
            raise KernelError("nki-collective", here(f"{value} is not disjoint lists of ranks, all of one length"))

    @staticmethod
    def from_partition_op(world_size: int, op: rg_partition_op, operand: int) -> "ReplicaGroup":
        key = _PARTITIONS[rules.member(op, rg_partition_op)]
        if op is not rg_partition_op.bitwise_and:
            rules.within("`operand`", operand, 1, world_size)
        groups: dict[int, list[int]] = {}
        for rank in range(world_size):
            groups.setdefault(key(rank, operand), []).append(rank)
        return ReplicaGroup(list(groups.values()))


def all_reduce(
    srcs: Tensors, dsts: Tensors, replica_group: ReplicaGroup, op: Any, priority: Any = None, name: Any = None
) -> None:
    _check_pairs(srcs, dsts, priority, on_chip=True)
    _record("all_reduce", srcs, dsts, replica_group, op=operator_name(op, _OPERATORS))


def all_gather(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    collective_dim: int,
    priority: Any = None,
    name: Any = None,
) -> None:
    _check_pairs(srcs, dsts, priority, on_chip=True, dim=collective_dim, grows=_size(replica_group))
    rules.within("`collective_dim`", collective_dim, 0, 1 if srcs[0].storage.on_chip else 0)
    _record("all_gather", srcs, dsts, replica_group, collective_dim=collective_dim)


def reduce_scatter(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    collective_dim: int,
    op: Any,
    priority: Any = None,
    name: Any = None,
) -> None:
    rules.within("`collective_dim`", collective_dim, 0, 0)
    _check_pairs(srcs, dsts, priority, on_chip=True, shrinks=_size(replica_group))
    _record("reduce_scatter", srcs, dsts, replica_group, op=operator_name(op, _OPERATORS))


def all_to_all(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    collective_dim: int,
    priority: Any = None,
    name: Any = None,
) -> None:
    rules.within("`collective_dim`", collective_dim, 0, 0)
    _check_pairs(srcs, dsts, priority, grows=_size(replica_group), shrinks=_size(replica_group))
    _record("all_to_all", srcs, dsts, replica_group)


def all_gather_v(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    metadata_tensor: NkiTensor,
    recv_counts_known: bool = False,
    has_rdispls: bool = False,
    priority: Any = None,
    name: Any = None,
) -> None:
    rules.within("the number of cores", tracer().shared.lnc, 2, 2)
    rules.within("the number of ranks in a group", _size(replica_group), 4, 4)
    _ragged("all_gather_v", srcs, dsts, replica_group, metadata_tensor, recv_counts_known, has_rdispls, priority)


def all_to_all_v(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    metadata_tensor: NkiTensor,
    recv_counts_known: bool = False,
    has_rdispls: bool = False,
    priority: Any = None,
    name: Any = None,
) -> None:
    _ragged("all_to_all_v", srcs, dsts, replica_group, metadata_tensor, recv_counts_known, has_rdispls, priority)


def collective_permute(
    srcs: Tensors, dsts: Tensors, source_target_pairs: Any, priority: Any = None, name: Any = None
) -> None:
    _check_pairs(srcs, dsts, priority)
    rules.within("the number of `srcs`", len(srcs), 1, 1)
    pairs = tuple((int(source), int(target)) for source, target in source_target_pairs)
    if not pairs or any(len(set(ends)) < len(pairs) for ends in zip(*pairs, strict=True)):
        raise KernelError("nki-collective", here(f"each rank is a source and a target at most once, unlike {pairs}"))
    tracer().record("collective_permute", "dma", tuple(dsts), tuple(srcs), {"pairs": pairs}, partial=True)


def collective_permute_implicit(
    srcs_by_channel: Sequence[Tensors],
    dsts_by_channel: Sequence[Tensors],
    replica_group: ReplicaGroup,
    channel_ids: list[int] = _FIRST_CHANNEL,
    priority: Any = None,
    name: Any = None,
) -> None:
    srcs, dsts = _channels(srcs_by_channel, channel_ids), _channels(dsts_by_channel, channel_ids)
    for src, dst in zip(srcs, dsts, strict=True):
        _check_pairs([src], [dst], priority, on_chip=True)
    _record("collective_permute_implicit", srcs, dsts, replica_group)


def collective_permute_implicit_reduce(
    srcs0_by_channel: Sequence[Tensors],
    srcs1_by_channel: Sequence[Tensors],
    dsts_by_channel: Sequence[Tensors],
    replica_group: ReplicaGroup,
    op: Any,
    channel_ids: list[int] = _FIRST_CHANNEL,
    priority: Any = None,
    name: Any = None,
) -> None:
    srcs = _channels(srcs0_by_channel, channel_ids) + _channels(srcs1_by_channel, channel_ids)
    dsts = _channels(dsts_by_channel, channel_ids)
    for src, dst in zip(srcs, dsts * 2, strict=True):
        _check_pairs([src], [dst], priority, on_chip=True)
    _record("collective_permute_implicit_reduce", srcs, dsts, replica_group, op=operator_name(op, _OPERATORS))


def collective_permute_implicit_current_processing_rank_id(
    iteration_id: int, replica_group: ReplicaGroup, channel_id: int = 0, name: Any = None
) -> VirtualRegister:
    register = VirtualRegister()
    options = {"groups": _groups(replica_group), "iteration_id": rules.integer("iteration_id", iteration_id)}
    tracer().record("collective_permute_implicit_current_processing_rank_id", "sync", (register,), (), options)
    return register


def rank_id(name: Any = None) -> VirtualRegister:
    register = VirtualRegister()
    tracer().record("rank_id", "sync", (register,), ())
    return register


def _groups(replica_group: ReplicaGroup) -> tuple[tuple[int, ...], ...]:
    if not isinstance(replica_group, ReplicaGroup):
        raise KernelError("nki-operand", here(f"`replica_group` must be a ReplicaGroup, but it is {replica_group!r}"))
    return replica_group.value


def _size(replica_group: ReplicaGroup) -> int:
    return len(_groups(replica_group)[0])


def _record(call: str, srcs: Tensors, dsts: Tensors, replica_group: ReplicaGroup, **options: Any) -> None:
    tracer().record(call, "dma", tuple(dsts), tuple(srcs), {"groups": _groups(replica_group), **options})


def _check_lists(srcs: Tensors, dsts: Tensors, priority: Any, on_chip: bool) -> None:
    rules.priority(priority)
    if not isinstance(srcs, list | tuple) or not isinstance(dsts, list | tuple) or not 0 < len(srcs) == len(dsts):
        raise KernelError("nki-operand", here("`srcs` and `dsts` must be lists of tensors, of one length"))
    for src, dst in zip(srcs, dsts, strict=True):
        rules.tensor("srcs", src)
        rules.tensor("dsts", dst)
        in_sbuf = on_chip and len(srcs) == 1 and src.storage.memory == "sbuf"
        rules.in_memory(("sbuf",) if in_sbuf else HBM, srcs=src, dsts=dst)
        rules.same_dtype("srcs", src, dst)


def _check_pairs(
    srcs: Tensors, dsts: Tensors, priority: Any, on_chip: bool = False, dim: int = 0, grows: int = 1, shrinks: int = 1
) -> None:
    """Each destination has its source's shape, with axis `dim` longer by `grows` and shorter by `shrinks`."""
    _check_lists(srcs, dsts, priority, on_chip)
    for src, dst in zip(srcs, dsts, strict=True):
        rules.within("`collective_dim`", dim, 0, src.ndim - 1)
        rules.multiple_of(f"axis {dim} of a source", src.shape[dim], shrinks)
        shape = (*src.shape[:dim], src.shape[dim] * grows // shrinks, *src.shape[dim + 1 :])
        if dst.shape != shape:
            raise KernelError("nki-shape", here(f"a source of {src.shape} needs a result of {shape}, not {dst.shape}"))


def _channels(tensors: Sequence[Tensors], channel_ids: list[int]) -> list[NkiTensor]:
    rules.within("the number of channels", len(tensors), 1, CHANNELS_MAX)
    if list(channel_ids) != list(range(len(tensors))) or any(len(channel) != 1 for channel in tensors):
        raise KernelError("nki-operand", here("channels are numbered from 0, and each carries exactly one tensor"))
    return [channel[0] for channel in tensors]


def _ragged(
    call: str,
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    metadata: NkiTensor,
    counts_known: bool,
    has_displacements: bool,
    priority: Any,
) -> None:
    _check_lists(srcs, dsts, priority, on_chip=False)
    rules.within("the number of `srcs`", len(srcs), 1, 1)
    if not dsts[0].is_contiguous():
        raise KernelError("nki-view", here("the destination is a flat buffer, so it must be contiguous"))
    if has_displacements:
        rules.not_simulated("`has_rdispls`")
    rules.tensor("metadata_tensor", metadata)
    rules.has_dtype("metadata_tensor", metadata, ("uint32",))
    rules.within("the last axis of `metadata_tensor`", metadata.shape[-1], _size(replica_group), _size(replica_group))
    rules.within("the number of rows of `metadata_tensor`", metadata.size // metadata.shape[-1], 3, 4)
    outputs = [dsts[0]] if counts_known else [dsts[0], metadata[..., 2, :]]
    _record(call, [srcs[0], metadata], outputs, replica_group)
