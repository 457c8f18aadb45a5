"""Arithmetic on shapes and strides, and exact sets of a tile's bytes."""

from bisect import bisect_left
from functools import lru_cache

import numpy as np

from ranvier.sim.dtypes import ITEM_BYTES, Array
from ranvier.sim.trace import Access

Shape = tuple[int, ...]
_FIRST_BAND = range(1)


@lru_cache(maxsize=4096)
def row_major(shape: Shape) -> Shape:
    strides = [1]
    for count in shape[:0:-1]:
        strides.append(strides[-1] * count)
    return tuple(strides[::-1])


def reach(shape: Shape, strides: Shape, start: int) -> tuple[int, int]:
    """The lowest and highest element that a pattern visits."""
    low = high = start
    for count, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (count - 1) * stride
        else:
            high += (count - 1) * stride
    return low, high


def merge_axes(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """The fewest (count, stride) pairs that visit the same elements in the same order."""
    merged: list[tuple[int, int]] = []
    for count, stride in zip(shape, strides, strict=True):
        if count == 1:
            continue
        if merged and merged[-1][1] == count * stride:
            merged[-1] = (merged[-1][0] * count, stride)
        else:
            merged.append((count, stride))
    return merged


@lru_cache(maxsize=16384)
def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Strides with which `new_shape` visits the same elements in the same order, if there are any."""
    axes = merge_axes(shape, strides)
    result = []
    left, stride = 1, 1
    for count in reversed(new_shape):
        if left == 1 and count > 1:
            left, stride = axes.pop()
        if left % count:
            return None
        result.append(stride)
        left, stride = left // count, stride * count
    return tuple(result[::-1])


@lru_cache(maxsize=4096)
def _pattern_bits(shape: Shape, strides: Shape, itemsize: int) -> int:
    bits = (1 << itemsize) - 1
    for count, stride in zip(shape, strides, strict=True):
        done = 1
        while done < count:
            more = min(done, count - done)
            bits |= bits << (more * abs(stride) * itemsize)
            done += more
    return bits


def footprint(access: Access) -> tuple[int, int, int]:
    """The partitions `[first, end)` of an on-chip access, and a bit for each byte that it may touch in them."""
    if access.shift:
        first, end, _, stop = access.bounds()
        return first, end, (1 << stop) - 1
    return _static_footprint(access.shape, access.strides, access.offset, access.dtype, access.storage.row_bytes)


@lru_cache(maxsize=2048)
def _static_footprint(shape: Shape, strides: Shape, offset: int, dtype: str, row_bytes: int) -> tuple[int, int, int]:
    itemsize = ITEM_BYTES[dtype]
    first, start = divmod(offset * itemsize, row_bytes)
    lowest, _ = reach(shape[1:], strides[1:], 0)
    return first, first + shape[0], _pattern_bits(shape[1:], strides[1:], itemsize) << start + lowest * itemsize


def overlap(one: Access, other: Access) -> bool:
    """Whether two accesses of one tile share a byte."""
    first, end, bits = footprint(one)
    other_first, other_end, other_bits = footprint(other)
    return first < other_end and other_first < end and bits & other_bits != 0


class Region:
    """A set of a tile's bytes, as bands of partitions with a bit for each byte."""

    __slots__ = ("_bits", "_edges")

    def __init__(self, partitions: int) -> None:
        self._edges = [0, partitions]
        self._bits = [0]

    def add(self, access: Access) -> None:
        first, end, bits = footprint(access)
        for band in self._bands(first, end):
            self._bits[band] |= bits

    def remove(self, access: Access) -> None:
        first, end, bits = footprint(access)
        for band in self._bands(first, end):
            self._bits[band] &= ~bits

    def covers(self, access: Access) -> bool:
        first, end, bits = footprint(access)
        if end <= self._edges[1]:
            return self._bits[0] & bits == bits
        return all(self._bits[band] & bits == bits for band in self._bands(first, end))

    def meets(self, access: Access) -> bool:
        first, end, bits = footprint(access)
        return any(self._bits[band] & bits for band in self._bands(first, end))

    def is_whole(self, row_bytes: int) -> bool:
        return self._bits[-1] != 0 and all(bits.bit_count() == row_bytes for bits in self._bits)

    def members(self, access: Access) -> Array:
        """Whether each element of `access` is in the set, as (partitions, elements)."""
        row_bytes = access.storage.row_bytes
        packed = [np.frombuffer(bits.to_bytes(row_bytes // 8 + 1, "little"), np.uint8) for bits in self._bits]
        bands = np.unpackbits(np.stack(packed), axis=1, count=row_bytes, bitorder="little")
        held = np.repeat(bands, np.diff(self._edges), axis=0)
        strides = [stride * access.itemsize for stride in access.strides]
        view: Array = np.ndarray(access.shape, np.bool_, held, access.offset * access.itemsize, strides)
        return view.reshape(access.shape[0], -1).copy()

    def _bands(self, first: int, end: int) -> range:
        if not first and end == self._edges[1]:
            return _FIRST_BAND
        return range(self._split(first), self._split(end))

    def _split(self, partition: int) -> int:
        index = bisect_left(self._edges, partition)
        if self._edges[index] != partition:
            self._edges.insert(index, partition)
            self._bits.insert(index, self._bits[index - 1])
        return index
