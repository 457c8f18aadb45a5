"""The functions of `nki.language` that make a tile and fill it, written in `nki.isa`."""

from typing import Any, NoReturn

import numpy as np

from ranvier.sim import rules
from ranvier.sim.dtypes import INTEGERS, NUMPY
from ranvier.sim.faults import KernelError, here
from ranvier.sim.indexing import dtype_name
from ranvier.sim.nki import isa
from ranvier.sim.nki.isa.dma import HBM
from ranvier.sim.nki.language.allocation import ndarray, psum, sbuf, shared_constant
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.tracer import tracer
from ranvier.target import MATMUL_MOVING_MAX, QUADRANT

uint8 = "uint8"


def full(shape: Any, fill_value: Any, dtype: Any, buffer: Any = sbuf, name: str = "") -> NkiTensor:
    result = ndarray(shape, dtype, buffer, name)
    isa.memset(result, int(fill_value) if result.dtype in INTEGERS else fill_value)
    return result


def zeros(shape: Any, dtype: Any, buffer: Any = sbuf, name: str = "") -> NkiTensor:
    return full(shape, 0, dtype, buffer, name)


def ones(shape: Any, dtype: Any, buffer: Any = sbuf, name: str = "") -> NkiTensor:
    return full(shape, 1, dtype, buffer, name)


def zeros_like(x: NkiTensor, dtype: Any = None, buffer: Any = None, name: str = "") -> NkiTensor:
    return zeros(x.shape, dtype or x.dtype, buffer or x.buffer, name)


def empty_like(
    x: NkiTensor, dtype: Any = None, buffer: Any = None, name: str = "", transpose_axes: Any = None, address: Any = None
) -> NkiTensor:
    shape = x.shape if transpose_axes is None else tuple(x.shape[axis] for axis in transpose_axes)
    return ndarray(shape, dtype or x.dtype, buffer or x.buffer, name, address)


def _grid(*args: Any, **kwargs: Any) -> NoReturn:
    raise KernelError("nki-view", here("the simulator has no tile or block grids of NKI 0.7; slice the tensor instead"))


tiles = blocks = alloc_tiles = alloc_blocks = _grid


def shared_identity_matrix(n: int, dtype: Any = uint8, dst: NkiTensor | None = None) -> NkiTensor:
    dtype = dtype_name(dtype)
    result = ndarray((n, n), dtype) if dst is None else dst
    isa.dma_copy(result, shared_constant(np.eye(n, dtype=NUMPY[dtype])))
    return result


def load(src: NkiTensor, dtype: Any = None) -> NkiTensor:
    rules.tensor("src", src)
    rules.in_memory(HBM, src=src)
    result = ndarray(src.shape if src.ndim > 1 else (src.size, 1), dtype or src.dtype)
    isa.dma_copy(result, src)
    return result


def store(dst: NkiTensor, value: NkiTensor) -> None:
    rules.in_memory(HBM, dst=dst)
    rules.in_memory(("sbuf",), value=value)
    isa.dma_copy(dst, value)


def assign(dst: NkiTensor, value: Any) -> None:
    """`dst[...] = value`."""
    if not isinstance(value, NkiTensor):
        isa.memset(dst, value)
    elif dst.storage.on_chip and value.storage.on_chip:
        isa.tensor_copy(dst, value)
    else:
        isa.dma_copy(dst, value)


def converted(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """A copy in SBUF."""
    result = ndarray(x.shape, dtype or x.dtype)
    isa.tensor_copy(result, x)
    return result


def load_transpose2d(src: NkiTensor, dtype: Any = None) -> NkiTensor:
    rules.within("the rank of `src`", src.ndim, 2, 2)
    return load(src.permute((1, 0)), dtype)


def transpose(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    rules.within("the rank of `x`", x.ndim, 2, 2)
    result = ndarray(x.shape[::-1], x.dtype if tracer().generation >= 3 else "float32", psum)
    isa.nc_transpose(result, x)
    return result if result.dtype == dtype_name(dtype or x.dtype) else converted(result, dtype or x.dtype)


def matmul(x: NkiTensor, y: NkiTensor, transpose_x: bool = False) -> NkiTensor:
    if not transpose_x:
        tracer().undocumented("whether nl.matmul works without `transpose_x`; its release notes say that it does not")
    stationary = x if transpose_x else converted(transpose(x))
    result = ndarray((stationary.free_size, y.free_size), "float32", psum)
    isa.nc_matmul(result, stationary, y, accumulate=False)
    return result


def expand_dims(x: NkiTensor, axis: int) -> NkiTensor:
    return x.expand_dim(axis)


def broadcast_to(x: NkiTensor, shape: Any, dtype: Any = None) -> NkiTensor:
    if len(shape) != x.ndim or any(have not in (1, want) for have, want in zip(x.shape, shape, strict=True)):
        raise KernelError("nki-shape", here(f"{x.shape} cannot be broadcast to {tuple(shape)}"))
    if x.shape[0] != shape[0]:
        x = _spread_partition(x, shape[0])
    for dim in range(1, x.ndim):
        if x.shape[dim] != shape[dim]:
            x = x.broadcast(dim, shape[dim])
    return x if dtype is None or dtype_name(dtype) == x.dtype else converted(x, dtype)


def _spread_partition(x: NkiTensor, partitions: int) -> NkiTensor:
    """Copy one partition to many. Floats go through a matmul with ones, as the vendor's tutorial says they do."""
    shape = (partitions, *x.shape[1:])
    if x.dtype in INTEGERS:
        result = ndarray(shape, x.dtype)
        for first in range(0, partitions, QUADRANT):
            isa.nc_stream_shuffle(result[first : min(first + QUADRANT, partitions)], x, [0] * QUADRANT)
        return result
    row = (x if x.buffer is sbuf and x.is_contiguous() else converted(x)).reshape((1, x.size))
    spreader = ones((1, partitions), x.dtype)
    stays_in_psum = x.dtype == "float32" and x.size <= MATMUL_MOVING_MAX
    if stays_in_psum:
        return _times_ones(spreader, row).reshape(shape)
    result = ndarray((partitions, x.size), x.dtype)
    for start in range(0, x.size, MATMUL_MOVING_MAX):
        columns = slice(start, min(start + MATMUL_MOVING_MAX, x.size))
        isa.tensor_copy(result[:, columns], _times_ones(spreader, row[:, columns]))
    return result.reshape(shape)


def _times_ones(spreader: NkiTensor, row: NkiTensor) -> NkiTensor:
    product = ndarray((spreader.size, row.size), "float32", psum)
    isa.nc_matmul(product, spreader, row, is_stationary_onezero=True, accumulate=False)
    return product


def gather_flattened(data: NkiTensor, indices: NkiTensor, axis: int = 0, dtype: Any = None) -> NkiTensor:
    result = ndarray(indices.shape, data.dtype)
    isa.nc_n_gather(result, data, indices)
    return result if dtype is None else converted(result, dtype)
