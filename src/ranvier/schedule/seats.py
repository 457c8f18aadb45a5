"""Where the elements that a load or a store touches lie, for a tensor that is at home in SBUF."""

from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from ranvier.base.affine import Affine, ceil_div
from ranvier.kernel.ir import Axis, Kernel, Operand, Reference, Store, by_kernel
from ranvier.machine.ir import CORE, Buffer
from ranvier.schedule.tiles import Box, Lanes, Panel, Sizes, box_of, volume
from ranvier.target import PARTITIONS, PATTERN_FREE_DIMS


class Seat(NamedTuple):
    lanes: Lanes
    """The axes that the home puts across the partitions."""
    first_partition: int
    strides: Sizes
    offset: Affine

    def panel(self, home: Buffer, box: Box) -> Panel:
        whole = Panel(home, home.dtype, box_of(box), self.lanes, self.strides, self.offset, self.first_partition)
        return whole.over(box)

    def is_direct(self, lanes: Lanes) -> bool:
        """Whether instructions over `lanes` can use the home as it is."""
        return not self.first_partition and list(self.lanes.items()) == list(lanes.items())

    def covers_whole_tiles(self, axis: Axis, size: int) -> bool:
        return size == axis.extent or size % self.lanes[axis] == 0


def home_columns(operand: Operand) -> int:
    """The elements that a home takes of each partition. Each further 128 rows lie beside the ones before."""
    return ceil_div(operand.size // operand.home, PARTITIONS) * operand.home


def home_bytes(operand: Operand) -> int:
    size = home_columns(operand) * operand.dtype.bytes
    return size + -size % 4


def seat_of(kernel: Kernel, reference: Reference) -> Seat | None:
    """None for a tensor in HBM, and for a walk that is no plain pattern in the home."""
    length = kernel.operands[reference.operand].home
    seat = _seat(reference.index, reference.core_step, length) if length else None
    if seat and kernel.halos:
        sliding = {*kernel.window_axes, *(inner for halo in kernel.halos for inner, _ in halo.positions)}
        return None if sliding & seat.lanes.keys() else seat
    return seat


@lru_cache(maxsize=4096)
def _seat(index: Affine, core_step: int, length: int) -> Seat | None:
    slab = PARTITIONS * length
    row, column = divmod(index.constant, length)
    slabs, first = divmod(row, PARTITIONS)
    strides: Sizes = {}
    row_strides: Sizes = {}
    last_column = column
    for axis, stride in (index + Affine.of(CORE, core_step)).terms.items():
        if 0 < stride < length:
            strides[axis] = stride
            last_column += stride * (axis.extent - 1)
        elif stride > 0 and stride % slab == 0:
            strides[axis] = stride // PARTITIONS
        elif stride > 0 and stride % length == 0 and axis != CORE:
            row_strides[axis] = stride // length
        else:
            return None
    if last_column >= length:
        return None
    lanes: Lanes = {}
    for axis in sorted(row_strides, key=row_strides.__getitem__):
        below = volume(lanes)
        if row_strides[axis] != below:
            return None
        if first + below * axis.extent <= PARTITIONS:
            lanes[axis] = axis.extent
        elif first or PARTITIONS % below:
            return None
        else:
            lanes[axis], strides[axis] = PARTITIONS // below, length
    offset = Affine.of(CORE, strides.pop(CORE, 0)) + (slabs * length + column)
    return Seat(dict(reversed(lanes.items())), first, strides, offset)


def sent_part(kernel: Kernel, store: Store) -> Store | None:
    """What one core stores and the other lacks, if that is a plain walk. It leaves out a middle that both compute."""
    if not kernel.overlapped or not store.core_step:
        return store
    within = {axis: stride for axis, stride in store.index.terms.items() if stride <= store.core_step}
    axis = max(within, key=within.__getitem__)
    if store.core_step % within[axis]:
        return None
    shorter = Affine.of(Axis(axis.name, store.core_step // within[axis]))
    return store._replace(index=store.index.substitute({axis: shorter}), core_step=within[axis] * axis.extent)


def all_seated(kernel: Kernel) -> bool:
    """Whether every load and store of a home is a plain pattern there."""
    references = chain(*kernel.references)
    return all(seat_of(kernel, each) for each in references if kernel.operands[each.operand].home)


@by_kernel
def seated_lanes(kernel: Kernel) -> list[Lanes]:
    """The lanes over which some operand in SBUF needs no moving, those of the stores first. A DMA can walk each."""
    references = chain(kernel.stores[::-1], *kernel.references)
    seats = [seat_of(kernel, each) for each in references if kernel.operands[each.operand].home]
    distinct = dict.fromkeys(tuple(seat.lanes.items()) for seat in seats if seat)
    return [dict(items) for items in distinct if len(items) <= PATTERN_FREE_DIMS]
