"""Collectives along any axis and with any combiner. `groups` are of one size, and hold every rank once."""

from collections.abc import Sequence

import numpy as np

from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph.ir import Node
from ranvier.graph.library.combiners import Combiner, reducer
from ranvier.graph.library.common import other_axes, with_extent
from ranvier.graph.library.reductions import fold
from ranvier.graph.ops import Exchange, Fn

Groups = Sequence[Sequence[int]]

_IN_THE_NETWORK = (Fn.ADD, Fn.MAXIMUM, Fn.MINIMUM)


def all_reduce(x: Node, groups: Groups, combine: Combiner) -> Node:
    if fn := _network_fn(combine, x):
        return _exchanged(Exchange.ALL_REDUCE, x, groups, fn)
    return _combined_parts(_exchanged(Exchange.ALL_GATHER, b.reshape(x, [1, *x.shape]), groups), combine)


def reduce_scatter(x: Node, axis: int, groups: Groups, combine: Combiner) -> Node:
    parts = _parts(x, axis, len(groups[0]))
    if fn := _network_fn(combine, x):
        return b.reshape(_exchanged(Exchange.REDUCE_SCATTER, parts, groups, fn), parts.shape[1:])
    return _combined_parts(_exchanged(Exchange.ALL_TO_ALL, parts, groups), combine)


def all_gather(x: Node, axis: int, groups: Groups) -> Node:
    return _joined(_exchanged(Exchange.ALL_GATHER, b.reshape(x, [1, *x.shape]), groups), axis)


def all_to_all(x: Node, split_axis: int, join_axis: int, groups: Groups) -> Node:
    return _joined(_exchanged(Exchange.ALL_TO_ALL, _parts(x, split_axis, len(groups[0])), groups), join_axis)


def permute(x: Node, pairs: Sequence[tuple[int, int]], ranks: int) -> Node:
    """Sends `x` along (source, target) `pairs`. A rank that is no target gets zeros."""
    idle_sources = sorted(set(range(ranks)) - {source for source, _ in pairs})
    idle_targets = sorted(set(range(ranks)) - {target for _, target in pairs})
    fits = len(idle_sources) == len(idle_targets) == ranks - len(pairs)
    b.require(fits, f"each source and each target must be a different one of {ranks} ranks", x)
    everyone = [*pairs, *zip(idle_sources, idle_targets, strict=True)]
    moved = b.collective(Exchange.COLLECTIVE_PERMUTE, x, everyone) if ranks > 1 else x
    if not idle_targets:
        return moved
    is_idle = b.reduce(Fn.OR, b.equal(b.constant(np.array(idle_targets, np.int32)), own_rank(ranks)), [0])
    return b.select(is_idle, 0, moved)


def own_rank(ranks: int) -> Node:
    return b.rank(ranks) if ranks > 1 else b.scalar(0, DType.S32)


def _network_fn(combine: Combiner, x: Node) -> Fn | None:
    fn = reducer(combine, x.dtype)
    return fn if fn in _IN_THE_NETWORK else None


def _exchanged(exchange: Exchange, x: Node, groups: Groups, fn: Fn = Fn.ADD) -> Node:
    return b.collective(exchange, x, groups, fn) if len(groups[0]) > 1 else x


def _combined_parts(parts: Node, combine: Combiner) -> Node:
    fn = reducer(combine, parts.dtype)
    return b.reduce(fn, parts, [0]) if fn else fold([parts], [0], combine)[0]


def _parts(x: Node, axis: int, count: int) -> Node:
    """[count, ...]: equal slices of `axis`."""
    b.require(0 <= axis < x.rank and x.shape[axis] % count == 0, f"axis {axis} does not make {count} parts", x)
    return b.move_axis(b.reshape(x, with_extent(x.shape, axis, count, x.shape[axis] // count)), axis, 0)


def _joined(parts: Node, axis: int) -> Node:
    count, *shape = parts.shape
    other_axes(len(shape), [axis])
    return b.reshape(b.move_axis(parts, 0, axis), with_extent(shape, axis, count * shape[axis]))
