"""Memories, their sizes, and making tensors in them."""

import os
import sys
from math import prod
from typing import Any

import numpy as np

from ranvier.sim import rules
from ranvier.sim.capacity import SBUF_ALIGNMENT
from ranvier.sim.dtypes import ITEM_BYTES
from ranvier.sim.faults import KernelError, caller, here, is_ours
from ranvier.sim.geometry import Shape
from ranvier.sim.indexing import dtype_name, whole_number
from ranvier.sim.objects import NKIObject
from ranvier.sim.settings import current_settings
from ranvier.sim.tensor import RANK_MAX, MemoryRegion, NkiTensor, whole
from ranvier.sim.trace import Site, Storage
from ranvier.sim.tracer import Tracer, tracer
from ranvier.target import BN_STATS_MAX, MATMUL_MOVING_MAX, PARTITIONS, PSUM_BANK_BYTES, PSUM_BANKS

sbuf = MemoryRegion.sbuf
psum = MemoryRegion.psum
shared_hbm = MemoryRegion.shared_hbm
hbm = private_hbm = MemoryRegion.private_hbm


class _TileSize(NKIObject):
    pmax = gemm_stationary_fmax = PARTITIONS
    psum_fmax = psum_bank_fmax = PSUM_BANK_BYTES // 4
    psum_bank_fmax_bytes = PSUM_BANK_BYTES
    psum_num_banks = PSUM_BANKS
    gemm_moving_fmax = MATMUL_MOVING_MAX
    bn_stats_fmax = BN_STATS_MAX
    psum_min_align = sbuf_min_align = SBUF_ALIGNMENT

    @property
    def sbuf_fmax_bytes(self) -> int:
        return current_settings().resolve_target().sbuf_bytes

    total_available_sbuf_size = sbuf_fmax_bytes

    @property
    def sbuf_fmax(self) -> int:
        return self.sbuf_fmax_bytes // 4

    @property
    def sbuf_size_bytes(self) -> int:
        return self.sbuf_fmax_bytes * PARTITIONS


tile_size = _TileSize()


def is_hbm(buffer: Any) -> bool:
    return buffer in (shared_hbm, private_hbm)


def is_on_chip(buffer: Any) -> bool:
    return buffer in (sbuf, psum)


def is_psum(buffer: Any) -> bool:
    return buffer is psum


def is_sbuf(buffer: Any) -> bool:
    return buffer is sbuf


def ndarray(shape: Any, dtype: Any, buffer: Any = sbuf, name: str = "", address: Any = None) -> NkiTensor:
    state = tracer()
    if type(buffer) is not MemoryRegion:
        raise KernelError("nki-operand", here(f"`buffer` is a memory such as nl.sbuf, not {buffer!r}"))
    counts: Shape = tuple(map(whole_number, shape if isinstance(shape, tuple | list) else (shape,)))
    dtype = dtype_name(dtype)
    on_chip = buffer is sbuf or buffer is psum
    if not 1 + on_chip <= len(counts) <= (RANK_MAX if on_chip else len(counts)) or min(counts) < 1:
        ranks = f"2 to {RANK_MAX}" if on_chip else "1 or more"
        raise KernelError("nki-shape", here(f"a tensor in {buffer.name} has {ranks} axes, none empty, not {counts}"))
    frame = sys._getframe(1)
    site = caller()[0] if is_ours(frame) else tuple.__new__(Site, (frame.f_code, frame.f_lasti))
    nbytes = prod(counts) * ITEM_BYTES[dtype]
    storage = Storage(buffer._value_, counts, dtype, name, site, nbytes, nbytes // counts[0] if on_chip else 0)
    if name and state.named.setdefault(name, storage) is not storage:
        raise KernelError("nki-operand", here(f"the tensor made at {state.named[name].site} is named {name!r} too"))
    if on_chip:
        _add_tile(state, storage, address)
    elif address is not None:
        raise KernelError("nki-operand", here("only a tile in SBUF or PSUM can be given an `address`"))
    else:
        rules.within("the size in bytes of an HBM tensor", nbytes, 1, state.target.hbm_bytes)
        if buffer is shared_hbm:
            storage = _share(state, storage)
    return whole(storage)


def shared_constant(constant: Any) -> NkiTensor:
    array = np.load(constant) if isinstance(constant, str | os.PathLike) else np.asarray(constant)
    tensor = ndarray(array.shape, array.dtype, shared_hbm)
    data = np.frombuffer(array.tobytes(), np.uint8)
    if not np.array_equal(tracer().shared.constants.setdefault(tensor.storage, data), data):
        raise KernelError("nki-launch", here("the two cores give this constant different values"))
    return tensor


def _add_tile(state: Tracer, tile: Storage, address: Any) -> None:
    capacity = state.target.sbuf_bytes if tile.memory == "sbuf" else PSUM_BANKS * PSUM_BANK_BYTES
    partition, offset = 0, 0
    if address is not None:
        partition, offset = tile.address = (whole_number(address[0]), whole_number(address[1]))
        rules.within("the partition of `address`", partition, 0, PARTITIONS - 1)
        rules.within("the byte offset of `address`", offset, 0, capacity)
        rules.multiple_of("the byte offset of `address`", offset, ITEM_BYTES[tile.dtype])
        if offset % SBUF_ALIGNMENT:
            state.undocumented(f"an `address` that is not a multiple of {SBUF_ALIGNMENT} bytes")
    if partition + tile.shape[0] > PARTITIONS:
        message = f"the tile reaches partition {partition + tile.shape[0] - 1}, but there are only {PARTITIONS}"
        raise KernelError("nki-partition", here(message))
    if offset + tile.row_bytes > capacity:
        message = f"the tile needs {offset + tile.row_bytes:,} bytes a partition, but {tile.memory} has {capacity:,}"
        raise KernelError("nki-capacity", here(message))
    state.add_tile(tile)


def _share(state: Tracer, storage: Storage) -> Storage:
    """The cores' n-th tensors of one name, shape and type are the same tensor."""
    kind = (storage.name, storage.shape, storage.dtype)
    state.allocated[kind] += 1
    return state.shared.hbm.setdefault((kind, state.allocated[kind]), storage)
