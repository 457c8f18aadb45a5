"""How the heads of an attention over short rows share the partitions and the banks of PSUM."""

from __future__ import annotations

import itertools
import sys
from dataclasses import dataclass

from ranvier.base.affine import ZERO, ceil_div, coalesce
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Kernel, Load
from ranvier.machine import ir
from ranvier.machine.ir import Access, Engine, whole
from ranvier.schedule.attention.biases import Linear
from ranvier.schedule.attention.roles import Roles
from ranvier.schedule.builder import Builder
from ranvier.schedule.seats import seat_of
from ranvier.schedule.tiles import (
    Box,
    Lanes,
    Panel,
    Sizes,
    even,
    extents,
    sizes_of,
    tile_count,
    volume,
)
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, PATTERN_FREE_DIMS

STOREY = PARTITIONS // 2
"""The partition at which the keys of a second window start."""


@dataclass(frozen=True)
class Packing:
    """What lies on the partitions."""

    roles: Roles
    form: Linear
    layers: Lanes
    """The heads that lie one above another in the queries and the keys. Each has its own rows of the array."""
    slots: Lanes
    """The heads that lie one above another in the scores. Each has its own columns of the array."""
    queries: Lanes
    """Those in one slot."""
    centres: bool = False
    """Whether Vector subtracts the maxima. Scalar then exponentiates many rows at once, as they are transposed."""
    upright: bool = False
    """Whether results have their layers and their width across the partitions, as the next matmul wants them."""

    @property
    def depth(self) -> Lanes:
        assert self.roles.scoring is not None
        return self.layers | self.roles.scoring.depth

    @property
    def result_lanes(self) -> Lanes:
        return self.layers | self.roles.width if self.upright else self.roles.lanes

    @property
    def length(self) -> int:
        return volume(extents(self.roles.keys))

    @property
    def slot_height(self) -> int:
        return PARTITIONS // volume(self.slots)

    @property
    def has_gaps(self) -> bool:
        """Whether some slot has fewer queries than partitions."""
        return bool(self.slots) and volume(extents(self.queries)) % self.slot_height > 0

    @property
    def windows(self) -> Sizes:
        """One tile of the axes that number a layer's windows, outermost first. The axis of the slots is the last."""
        axes = [axis for axis in self.rows({}) if axis not in self.layers | self.queries | self.slots]
        return dict.fromkeys(axes, 1) | self.slots

    @property
    def storeys(self) -> int:
        """How many windows' keys lie one above another, if results are upright."""
        return 2 if self.length <= STOREY else 1

    @property
    def turns_values(self) -> bool:
        """Whether their home lies as the results do, so that each group transposes its own."""
        kernel = self.roles.kernel
        op = kernel.values[self.roles.values].op
        seat = seat_of(kernel, op) if isinstance(op, Load) else None
        if not (self.upright and seat and seat.is_direct(self.result_lanes)):
            return False
        walk = coalesce((seat.strides.get(axis, 0), axis.extent) for axis in reversed(self.roles.keys))
        return walk == [(1, self.length)]

    def rows(self, tile: Lanes) -> Sizes:
        """`tile`, and one of every other head and query. Outermost first."""
        return {axis: tile.get(axis, 1) for axis in reversed((*self.roles.queries, *self.roles.heads))}

    def pitch(self, sizes: Sizes) -> int:
        """The room that one head's queries take once they are transposed. Each starts on a word."""
        queries = {axis: sizes[axis] for axis in self.queries}
        return self.slot_height * tile_count(queries, self.queries) if self.slots else 2 * ceil_div(volume(queries), 2)


def in_a_bank(sizes: Sizes, tile: Sizes, length: int, dims: int = 1) -> Sizes:
    """The whole tiles, of `length` elements in `dims` dimensions, that share a bank so that `sizes` take the fewest."""
    counts = {axis: sizes[axis] // size for axis, size in tile.items() if sizes[axis] >= 2 * size}
    options = []
    for axes in itertools.permutations(counts, min(len(counts), PATTERN_FREE_DIMS - dims)):
        bank, room = dict(tile), MATMUL_MOVING_MAX // length
        for axis in axes:
            bank[axis] *= even(counts[axis], room)
            room //= bank[axis] // tile[axis]
        options.append(bank)
    return min(reversed(options), key=lambda bank: tile_count({axis: sizes[axis] for axis in tile}, bank))


def turned_from(kernel: Kernel, number: int, sizes: Sizes, lanes: Lanes) -> Lanes | None:
    """The lanes of a value's home, if a block of it is transposed straight from there."""
    op = kernel.values[number].op
    seat = seat_of(kernel, op) if isinstance(op, Load) else None
    if not seat or not seat.lanes or seat.first_partition or not seat.lanes.keys().isdisjoint(lanes):
        return None
    return seat.lanes if all(seat.covers_whole_tiles(axis, sizes[axis]) for axis in seat.lanes) else None


def banks_of(builder: Builder, group: Box, tile: Sizes, length: int, dims: int = 1) -> list[Box]:
    bank = in_a_bank(sizes_of(group), tile, length, dims)
    return list(builder.cover(group, bank, units=tile, unroll=sys.maxsize))


def start_sums(builder: Builder, dst: Access) -> None:
    """A tile of PSUM may hold only one sum, so one product clears it all, and the others add to its parts."""

    def make() -> Panel:
        row = builder.buffer("zeros", DType.BF16, MATMUL_MOVING_MAX)
        builder.emit(ir.Memset(Engine.VECTOR, whole(row, 1), 0.0))
        return Panel(row, DType.BF16, {}, {}, {})

    zeros = whole(builder.once("zeros", {}, make).buffer, 1)
    stationary, moving = (zeros._replace(dims=((1, count),)) for count in (dst.partitions, dst.count))
    builder.emit(ir.Matmul(Engine.TENSOR, dst, stationary, moving, ZERO))
