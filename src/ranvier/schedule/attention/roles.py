"""Tells an attention's axes apart: heads, queries, keys, and the width of its values."""

from collections.abc import Iterator
from typing import NamedTuple

from ranvier.base.affine import Affine
from ranvier.kernel.ir import Attend, Axes, Contract, Kernel
from ranvier.schedule.contraction.tiles import main_index
from ranvier.schedule.estimate import fetched
from ranvier.schedule.seats import seated_lanes
from ranvier.schedule.tiles import Lanes, Sizes, by_stride, extents, fill, ladder, pick_lanes, volume
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS


class Scoring(NamedTuple):
    """The dot from which scores are made."""

    product: int
    queries: int
    keys: int
    summed: Axes
    depth: Lanes


def _scoring(kernel: Kernel, over: Axes) -> Scoring | None:
    op, args, _ = kernel.values[kernel.reductions[0]]
    if not isinstance(op, Contract):
        return None
    queries, keys = sorted(args, key=lambda arg: volume(extents(axis for axis in over if axis in kernel.axes_of[arg])))
    order = by_stride(op.over, main_index(kernel, keys) or Affine())
    return Scoring(kernel.reductions[0], queries, keys, op.over, pick_lanes(order, extents(order)))


class Roles:
    """Each list of axes has the innermost in memory first."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, axes_of = kernel, kernel.axes_of
        op, (self.scores, self.values), _ = kernel.values[kernel.reductions[-1]]
        assert isinstance(op, Attend)
        self.op = op
        self.scoring = scoring = _scoring(kernel, op.over)
        output, values = kernel.stores[-1].index, main_index(kernel, self.values) or Affine()
        keyed = {*axes_of[self.values], *(axes_of[scoring.keys] if scoring else ())}
        self.queries = by_stride([axis for axis in kernel.axes if axis not in keyed], output)
        self.lanes = pick_lanes(self.queries, extents(self.queries))
        wide = by_stride([axis for axis in kernel.axes if axis in keyed and axis not in axes_of[self.scores]], output)
        self.width = fill(wide, extents(wide), MATMUL_MOVING_MAX)
        self.heads = by_stride([axis for axis in kernel.axes if axis in keyed and axis not in self.width], values)
        self.keys = by_stride(op.over, values)
        self.key_lanes = fill(self.keys, extents(self.keys), PARTITIONS, balanced=False)
        self.matched = [axis for axis in self.keys if not scoring or axis not in axes_of[scoring.queries]]
        """The keys that one matmul can take together."""
        self.result_loads = fetched(kernel, [store.value for store in kernel.stores])

    def seated_heads(self) -> Sizes:
        """Heads that share the partitions of a home are fetched together, whether or not a block wants them all."""
        return {axis: size for lanes in seated_lanes(self.kernel) for axis, size in lanes.items() if axis in self.heads}

    def blocks(self, least_heads: Sizes) -> Iterator[Sizes]:
        """Ever larger ones, outermost axis first: more queries, and then more heads."""
        fewest, *more = ladder(self.heads, least_heads)
        blocks = [fewest | queries for queries in ladder(self.queries, self.lanes)]
        for block in (*blocks, *(heads | extents(self.queries) for heads in more)):
            yield dict(reversed((self.width | {axis: block[axis] for axis in (*self.queries, *self.heads)}).items()))
