"""Which elements of a storage a tensor shows."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

Sizes = tuple[int, ...]


def row_major(shape: Sequence[int]) -> Sizes:
    return tuple(math.prod(max(extent, 1) for extent in shape[axis + 1 :]) for axis in range(len(shape)))


class Geometry(NamedTuple):
    shape: Sizes
    strides: Sizes
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Geometry":
        shape, strides = tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride()))
        return Geometry(shape, strides, int(tensor.storage_offset()), tensor.dtype)

    @staticmethod
    def dense(shape: Sequence[int], dtype: torch.dtype) -> "Geometry":
        return Geometry(tuple(shape), row_major(shape), 0, dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        """The bytes that a storage needs in order to hold it."""
        reach = sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))
        return (self.offset + reach + 1) * self.dtype.itemsize if self.size else 0

    @property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def steps(self) -> Sizes:
        """The strides that matter, which are those of the axes with more than one element."""
        return tuple(stride if extent > 1 else 0 for extent, stride in zip(self.shape, self.strides, strict=True))

    @property
    def repeats(self) -> bool:
        """Whether two of its elements are one in memory."""
        reach = 0
        for axis in reversed(self.order):
            if self.size and self.shape[axis] > 1:
                if self.strides[axis] <= reach:
                    return self.strides[axis] == 0 or len(np.unique(self._positions())) < self.size
                reach += (self.shape[axis] - 1) * self.strides[axis]
        return False

    def covers(self, storage_bytes: int) -> bool:
        """Whether it shows each element of the storage, once."""
        return self.size * self.dtype.itemsize == storage_bytes == self.end and not self.repeats

    def overlaps(self, other: "Geometry", address: int = 0, other_address: int = 0) -> bool:
        """Whether the two have an element in common, if their storages start at those addresses."""
        return bool(np.shares_memory(self._phantom(address), other._phantom(other_address)))

    def _positions(self) -> np.ndarray:
        grids = np.indices(self.shape, sparse=True)
        return np.asarray(sum(grid * stride for grid, stride in zip(grids, self.strides, strict=True)))

    def _phantom(self, address: int) -> np.ndarray:
        """An array at that place, for NumPy to reason about. It must never be read."""
        width = self.dtype.itemsize
        interface = {
            "version": 3,
            "shape": self.shape,
            "strides": tuple(stride * width for stride in self.strides),
            "typestr": f"|V{width}",
            "data": (1 + address + self.offset * width, True),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


class Box(NamedTuple):
    """A view as slices of its storage, once that is reshaped to `extents`."""

    extents: Sizes
    ranges: Sequence[range]
    axes: Sequence[int]
    """For each of the view's axes that steps through memory, the axis of `extents` that it runs along."""


def box_of(view: Geometry, memory: Sizes) -> Box | None:
    """`memory` is a shape for the whole storage. Its axes are kept where they can be, since that fuses best."""
    for extents in _reshapings(view, memory):
        if box := _box_in(view, extents):
            return box
    return None


def _reshapings(view: Geometry, memory: Sizes) -> Iterator[Sizes]:
    yield memory
    own = {1, math.prod(memory), *filter(None, view.steps)}
    for cuts in own | set(row_major(memory)), own:
        ordered = sorted(cuts, reverse=True)
        pairs = list(pairwise(ordered))
        if all(outer % inner == 0 for outer, inner in pairs):
            yield tuple(outer // inner for outer, inner in pairs)


def _box_in(view: Geometry, extents: Sizes) -> Box | None:
    pitches = row_major(extents)
    starts = [view.offset // pitch % extent for pitch, extent in zip(pitches, extents, strict=True)]
    ranges = [range(start, start + 1) for start in starts]
    axes: list[int] = []
    for count, stride in zip(view.shape, view.steps, strict=True):
        if stride:
            axis = next(axis for axis, pitch in enumerate(pitches) if pitch <= stride and extents[axis] > 1)
            step, rest = divmod(stride, pitches[axis])
            last = starts[axis] + (count - 1) * step
            if rest or axis in axes or last >= extents[axis]:
                return None
            ranges[axis] = range(starts[axis], last + 1, step)
            axes.append(axis)
    return Box(extents, ranges, axes)
