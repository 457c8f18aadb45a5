"""Where a launch's tiles and HBM tensors live in the host's memory, and NumPy views of them."""

import heapq
from collections import Counter, defaultdict
from functools import lru_cache
from typing import Any

import numpy as np

from ranvier.sim.dtypes import ITEM_BYTES, NUMPY, Array
from ranvier.sim.geometry import Shape, reshaped_strides
from ranvier.sim.replay.workspace import Workspace
from ranvier.sim.trace import Access, CoreTrace, Storage
from ranvier.target import PARTITIONS

_CACHE_LINE = 64


@lru_cache(maxsize=16384)
def _in_bytes(strides: Shape, itemsize: int) -> Shape:
    return tuple(stride * itemsize for stride in strides)


def hbm_view(buffer: Array, access: Access, dtype: np.dtype[Any]) -> Array:
    """`access` laid over `buffer`, with elements of `dtype`."""
    size = dtype.itemsize
    return np.ndarray(access.shape, dtype, buffer, access.offset * size, _in_bytes(access.strides, size))


class Hbm(dict[Storage, Array]):
    """The bytes of each tensor. One that the kernel allocates appears when it is first used."""

    def __missing__(self, storage: Storage) -> Array:
        buffer = self[storage] = np.empty(storage.nbytes, np.uint8)
        return buffer


class Tiles:
    """One core's SBUF and PSUM. Tiles with an address share one block for each memory, so that they can overlap."""

    def __init__(self, core: int, trace: CoreTrace, workspace: Workspace) -> None:
        self._blocks: list[Array] = [workspace.block(core, 0, 0)] * len(trace.tiles)
        self._views: dict[tuple[object, ...], Array | None] = {}
        self._pitches: dict[str, int] = {}
        taken: Counter[int] = Counter()
        self._place_addressed(core, workspace, [tile for tile in trace.tiles if tile.address], taken)
        free: defaultdict[int, list[Array]] = defaultdict(list)
        live: list[tuple[int, int, int]] = []
        for tile in sorted((t for t in trace.tiles if t.first >= 0 and not t.address), key=lambda t: t.first):
            while live and live[0][0] < tile.first:
                _, serial, size_class = heapq.heappop(live)
                free[size_class].append(self._blocks[serial])
            size_class = (tile.nbytes - 1).bit_length()
            if not free[size_class]:
                free[size_class].append(workspace.block(core, size_class, taken[size_class]))
                taken[size_class] += 1
            self._blocks[tile.serial] = free[size_class].pop()
            heapq.heappush(live, (tile.last, tile.serial, size_class))

    def _place_addressed(self, core: int, workspace: Workspace, tiles: list[Storage], taken: Counter[int]) -> None:
        for memory in {tile.memory for tile in tiles}:
            here = [tile for tile in tiles if tile.memory == memory]
            end = max(tile.address[1] + tile.row_bytes for tile in here if tile.address)
            self._pitches[memory] = pitch = -(-end // _CACHE_LINE) * _CACHE_LINE
            size_class = (pitch * PARTITIONS - 1).bit_length()
            block = workspace.block(core, size_class, taken[size_class])[: pitch * PARTITIONS]
            taken[size_class] += 1
            for tile in here:
                self._blocks[tile.serial] = block

    def bytes_of(self, tile: Storage) -> Array:
        """The block that holds `tile`."""
        block = self._blocks[tile.serial]
        return block if tile.address else block[: tile.nbytes]

    def view(self, access: Access, shape: Shape | None = None) -> Array | None:
        """A static access as an array of `shape`, or of its own. None if that would need a copy."""
        tile = access.storage
        block = self._blocks[tile.serial]
        key = (
            id(block),
            tile.row_bytes,
            tile.address,
            access.dtype,
            access.offset,
            access.shape,
            access.strides,
            shape,
        )
        try:
            return self._views[key]
        except KeyError:
            view: Array | None = self.lay_over(block, access, NUMPY[access.dtype])
            if view is not None and shape is not None and shape != view.shape:
                view = view.reshape(shape) if reshaped_strides(view.shape, view.strides, shape) else None
            self._views[key] = view
            return view

    def lay_over(self, block: Array, access: Access, dtype: np.dtype[Any]) -> Array:
        """`access` laid over its tile's block, or over another of the same size."""
        tile, size = access.storage, ITEM_BYTES[access.dtype]
        start, strides = access.offset * size, _in_bytes(access.strides, size)
        if tile.address:
            pitch = self._pitches[tile.memory]
            partition, column = divmod(start, tile.row_bytes)
            start = (tile.address[0] + partition) * pitch + tile.address[1] + column
            strides = (pitch, *strides[1:])
        return np.ndarray(access.shape, dtype, block, start, strides)
