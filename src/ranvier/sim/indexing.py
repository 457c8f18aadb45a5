"""Checks on the indices, offsets, shapes and types from which views are made."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NoReturn

import numpy as np

from ranvier.sim.dtypes import INTEGERS, ITEM_BYTES, WORDS
from ranvier.sim.faults import KernelError, here
from ranvier.sim.geometry import Shape, reach
from ranvier.sim.trace import Access, Register


@dataclass(frozen=True)
class DynamicSlice:
    """`nl.ds` with a start that is known only at run time."""

    start: Access | Register
    size: int


def refuse(message: str) -> NoReturn:
    raise KernelError("nki-view", here(message))


def whole_number(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise KernelError("nki-operand", here(f"a compile-time integer is needed, but this is {value!r}")) from None


def dtype_name(dtype: Any) -> str:
    """NKI's name for one of its own types, or for the NumPy equivalent."""
    name = dtype if isinstance(dtype, str) or dtype is None else np.dtype(dtype).name
    if name is None or name not in ITEM_BYTES:
        raise KernelError("nki-dtype", here(f"NKI has no type {name}; its types are {', '.join(ITEM_BYTES)}"))
    return name


def scalar_source(source: Any) -> Access | Register:
    if isinstance(source, Register):
        return source
    if isinstance(source, Access) and _is_index_tile(source) and source.size == 1 and source.dtype in INTEGERS:
        return source
    refuse(f"a run-time offset is a register or a (1, 1) integer tile in SBUF, but this is {source!r}")


def vector_source(source: Any, tensor: Access, dim: int) -> Access:
    if tensor.storage.on_chip or dim != 0:
        refuse(f"a vector offset selects along axis 0 of an HBM tensor, but this is axis {dim} of {tensor}")
    if isinstance(source, Access) and _is_index_tile(source) and source.dtype in WORDS:
        return source
    refuse(f"a vector offset is an int32 or uint32 tile in SBUF, but this is {source!r}")


def _is_index_tile(source: Access) -> bool:
    return source.storage.memory == "sbuf" and source.shift is None


def fill_in(shape: Sequence[int], size: int) -> Shape:
    """`shape` with its -1, if it has one, replaced so that it holds `size` elements."""
    counts = tuple(map(whole_number, shape))
    known = -prod(counts)
    if counts.count(-1) == 1 and known:
        counts = tuple(size // known if count == -1 else count for count in counts)
    if prod(counts) != size or min(counts, default=1) < 1:
        refuse(f"{size} elements cannot take the shape {tuple(shape)}")
    return counts


def resolve_index(index: Any, size: int, dim: int) -> tuple[Access | Register | None, int, int | None, int]:
    """One index as (run-time start, constant start, count, step). A count of None drops the axis."""
    source, step = None, 1
    count: int | None
    if isinstance(index, slice):
        start = 0 if index.start is None else whole_number(index.start)
        end = size if index.stop is None else whole_number(index.stop)
        step = 1 if index.step is None else whole_number(index.step)
        if step < 1:
            refuse(f"a slice's step must be 1 or more, but it is {step}")
        start, end = (bound + size if bound < 0 else bound for bound in (start, end))
        count = len(range(start, end, step))
    elif isinstance(index, DynamicSlice):
        source, start, count = scalar_source(index.start), 0, index.size
        end = count
    elif isinstance(index, Access | Register):
        source, start, end, count = scalar_source(index), 0, 1, None
    else:
        start = whole_number(index)
        start += size if start < 0 else 0
        end, count = start + 1, None
    if not 0 <= start < end <= size:
        raise KernelError("nki-bounds", here(f"{start}:{end} is empty or outside axis {dim}, which has size {size}"))
    return source, start, count, step


def check_in_hbm(view: Access) -> None:
    if view.shift is None:
        low, high = reach(view.shape, view.strides, view.offset)
        size = view.storage.nbytes // ITEM_BYTES[view.dtype]
        if low < 0 or high >= size:
            raise KernelError("nki-bounds", here(f"the pattern reaches elements {low} to {high} of a tensor of {size}"))


def check_on_chip(view: Access) -> None:
    width, partitions = view.storage.row_bytes // view.itemsize, view.storage.shape[0]
    if view.strides[0] != width:
        message = f"the first stride must be the tile's {width} elements per partition, but it is {view.strides[0]}"
        raise KernelError("nki-partition", here(message))
    first, column = divmod(view.offset, width)
    low, high = reach(view.shape[1:], view.strides[1:], column)
    if first < 0 or first + view.shape[0] > partitions or low < 0 or high >= width:
        reached = f"partitions {first} to {first + view.shape[0] - 1} and elements {low} to {high}"
        raise KernelError("nki-bounds", here(f"the pattern reaches {reached} of a tile of {partitions} x {width}"))
