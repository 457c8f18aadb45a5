"""How many replicas and partitions a module runs on, and which of them each collective joins."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from ranvier.errors import InputError, notify
from ranvier.frontends.hlo import limits
from ranvier.frontends.hlo.schema import Proto
from ranvier.frontends.hlo.values import Refusal
from ranvier.graph import build as b

_GROUPED = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-broadcast")
_WORLD_WIDE = ("collective-permute", "replica-id", "partition-id")


class _Scope(Enum):
    """What the numbers in a collective's groups count: XLA's `CollectiveOpGroupMode`."""

    REPLICAS = auto()
    PARTITIONS = auto()
    REPLICAS_WITH_THEIR_PARTITIONS = auto()
    RANKS = auto()


class Grid(NamedTuple):
    """Partition `p` of replica `r` is rank `r * partitions + p`."""

    replicas: int
    partitions: int

    @property
    def ranks(self) -> int:
        return self.replicas * self.partitions

    def groups(self, proto: Proto) -> list[list[int]]:
        count = {_Scope.PARTITIONS: self.partitions, _Scope.RANKS: self.ranks}.get(_scope(proto), self.replicas)
        groups = self.in_ranks(proto, listed_groups(proto) or [list(range(count))])
        # Native PyTorch compiles a module for each rank, and lists only that rank's own group.
        members = [rank for group in groups for rank in group]
        is_valid = len(set(members)) == len(members) and 0 <= min(members) <= max(members) < self.ranks
        b.require(is_valid, f"its groups must hold each of {self.ranks} ranks once at most")
        if len({len(group) for group in groups}) > 1:
            raise Refusal("unsupported-op", "a collective over groups of different sizes", "Use groups of one size.")
        return groups

    def in_ranks(self, proto: Proto, groups: list[list[int]]) -> list[list[int]]:
        """Groups or pairs as `proto` numbers them, repeated for all the replicas or partitions that they leave open."""
        scope, step = _scope(proto), self.partitions
        if scope is _Scope.REPLICAS:
            return [[r * step + p for r in group] for p in range(self.partitions) for group in groups]
        if scope is _Scope.PARTITIONS:
            return [[r * step + p for p in group] for r in range(self.replicas) for group in groups]
        if scope is _Scope.REPLICAS_WITH_THEIR_PARTITIONS:
            return [[r * step + p for r in group for p in range(self.partitions)] for group in groups]
        return groups


def needs_ranks(proto: Proto) -> bool:
    return proto.opcode in (*_GROUPED, *_WORLD_WIDE)


def infer_grid(instructions: Iterable[Proto], stated: Grid | None) -> Grid:
    """A proto does not hold its grid. Groups that name every rank show it; failing that, torchrun does."""
    grid = stated or _inferred(list(instructions))
    if not 0 < grid.ranks <= limits.RANKS:
        raise limits.exceeded(f"it runs on {grid.ranks:,} ranks", limits.RANKS, "Check its groups and WORLD_SIZE.")
    return grid


def _inferred(instructions: list[Proto]) -> Grid:
    named: defaultdict[_Scope, set[int]] = defaultdict(set)
    for each in instructions:
        for group in listed_groups(each):
            named[_scope(each)].update(group)
    counts = {scope: _count(members, instructions) for scope, members in named.items()}
    replicas = counts.get(_Scope.REPLICAS) or counts.get(_Scope.REPLICAS_WITH_THEIR_PARTITIONS, 0)
    partitions = counts.get(_Scope.PARTITIONS, 0)
    shown = max(replicas, 1) * max(partitions, 1)
    ranks = counts.get(_Scope.RANKS) or (shown if shown > 1 else _launched_ranks(instructions, listed=bool(counts)))
    is_partitioned = any(each.opcode == "partition-id" or _scope(each) is _Scope.PARTITIONS for each in instructions)
    replicas = replicas or (ranks // partitions if partitions else 1 if is_partitioned else ranks)
    return Grid(replicas, partitions or ranks // replicas)


def _count(members: set[int], instructions: list[Proto]) -> int:
    """How many ranks there are. Where groups leave gaps, there may be more past the last that they name."""
    least = max(max(members) + 1, len(members))
    if least == len(members):
        return least
    if (launched := os.environ.get("WORLD_SIZE", "")).isdecimal():
        return int(launched)
    if any(each.opcode in (*_GROUPED, *_WORLD_WIDE) and not listed_groups(each) for each in instructions):
        problem = "the model works with all the ranks, but its replica groups name only some."
        raise InputError("unknown-ranks", f"{problem} Set WORLD_SIZE.")
    return least


def _launched_ranks(instructions: list[Proto], listed: bool) -> int:
    if (launched := os.environ.get("WORLD_SIZE", "")).isdecimal():
        return int(launched)
    ends = [max(pair.source, pair.target) for each in instructions for pair in each.source_target_pairs]
    ranks = max(ends, default=0) + 1
    if listed:
        return ranks
    if any(each.opcode in _GROUPED for each in instructions):
        # A wrong guess would sum over too few ranks, in silence.
        problem = "the model has a collective over all ranks, and does not say how many there are."
        raise InputError("unknown-ranks", f"{problem} Set WORLD_SIZE, or list the replica groups.")
    notify(f"the model does not say how many ranks it runs on, so it is compiled for {ranks}. Set WORLD_SIZE.")
    return ranks


def _scope(proto: Proto) -> _Scope:
    if proto.channel_id <= 0:
        return _Scope.REPLICAS
    if proto.opcode in ("all-to-all", "collective-permute", "collective-broadcast"):
        return _Scope.PARTITIONS
    return _Scope.RANKS if proto.use_global_device_ids else _Scope.REPLICAS_WITH_THEIR_PARTITIONS


def listed_groups(proto: Proto) -> list[list[int]]:
    """XLA has kept the groups in several fields over time."""
    if proto.opcode not in _GROUPED:
        return []
    if proto.mesh_axes_replica_group_list:
        raise Refusal("unsupported-op", "naming groups by mesh axes", "List the ranks of each group.")
    for compact in (proto.iota_collective_device_list, proto.collective_device_list.iota_replica_group_list):
        if compact.num_replica_groups:
            extents = list(compact.iota_reshape_dims)
            b.require(0 < math.prod(extents) <= limits.RANKS, f"its groups cannot be laid out as {extents}")
            ranks = np.arange(math.prod(extents)).reshape(extents).transpose(list(compact.iota_transpose_perm))
            return list(ranks.reshape(compact.num_replica_groups, compact.num_devices_per_group).tolist())
    listed = proto.replica_groups or proto.collective_device_list.replica_groups
    return [list(group.replica_ids) for group in listed if group.replica_ids]
