"""`NkiTensor`: the views that a kernel takes of its storage."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Sequence
from enum import Enum
from math import prod
from typing import Any

from ranvier.sim.dtypes import ITEM_BYTES
from ranvier.sim.faults import KernelError, here
from ranvier.sim.geometry import Shape, reshaped_strides, row_major
from ranvier.sim.indexing import (
    check_in_hbm,
    check_on_chip,
    dtype_name,
    fill_in,
    refuse,
    resolve_index,
    scalar_source,
    vector_source,
    whole_number,
)
from ranvier.sim.objects import NKIObject
from ranvier.sim.trace import Access, Register, Shift, Storage
from ranvier.sim.tracer import tracer

RANK_MAX = 5


class MemoryRegion(Enum):
    sbuf = "sbuf"
    psum = "psum"
    private_hbm = "private_hbm"
    shared_hbm = "shared_hbm"


sbuf = MemoryRegion.sbuf


def make_view(
    storage: Storage, dtype: str, shape: Shape, strides: Shape, offset: int, shift: Shift | None = None
) -> NkiTensor:
    view = object.__new__(NkiTensor)
    view.storage = storage
    view.dtype = dtype
    view.shape = shape
    view.strides = strides
    view.offset = offset
    view.size = prod(shape)
    view.shift = shift
    return view


def whole(storage: Storage) -> NkiTensor:
    return make_view(storage, storage.dtype, storage.shape, row_major(storage.shape), 0)


class NkiTensor(Access, NKIObject):
    """A view of a tile or of an HBM tensor. Every method gives another view of the same storage."""

    __slots__ = ()

    def __init__(self, shape: Shape, dtype: str, storage: Any, buffer: Any = sbuf, name: str = "") -> None:
        if not isinstance(storage, Storage) or prod(shape) * ITEM_BYTES[dtype_name(dtype)] != storage.nbytes:
            refuse("`storage` must be another tensor's, of the same size in bytes; allocate with `nl.ndarray`")
        self.storage, self.dtype, self.shape = storage, dtype_name(dtype), tuple(shape)
        self.strides, self.offset, self.size, self.shift = row_major(self.shape), 0, prod(shape), None

    def __repr__(self) -> str:
        return f"NkiTensor({self.dtype}{list(self.shape)} in {self.storage.memory})"

    @property
    def name(self) -> str:
        return self.storage.name

    @property
    def buffer(self) -> MemoryRegion:
        return MemoryRegion(self.storage.memory)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def is_contiguous(self) -> bool:
        first = 1 if self.storage.on_chip else 0
        axes = zip(self.shape[first:], self.strides[first:], row_major(self.shape)[first:], strict=True)
        return all(count == 1 or stride == dense for count, stride, dense in axes)

    def get_pattern(self) -> list[list[int]]:
        return [[stride, count] for stride, count in zip(self.strides, self.shape, strict=True)]

    def is_indirect(self) -> bool:
        return self.shift is not None

    def __getitem__(self, key: Any) -> NkiTensor:
        view = None
        # The common case, two plain slices of a two-dimensional tensor, skips the general loop.
        if type(key) is tuple and len(key) == 2 and len(self.shape) == 2 and self.shift is None:
            rows, columns = key
            if type(rows) is slice and type(columns) is slice and rows.step is None and columns.step is None:
                height, width = self.shape
                top, left = rows.start or 0, columns.start or 0
                bottom = height if rows.stop is None else rows.stop
                right = width if columns.stop is None else columns.stop
                plain = type(top) is type(left) is type(bottom) is type(right) is int
                if plain and 0 <= top < bottom <= height and 0 <= left < right <= width:
                    offset = self.offset + top * self.strides[0] + left * self.strides[1]
                    view = make_view(self.storage, self.dtype, (bottom - top, right - left), self.strides, offset)
        if view is None:
            view = self._index(key if isinstance(key, tuple) else (key,))
        if view.size == 1:
            tracer().spellings[view] = "slice"
        return view

    def __setitem__(self, key: Any, value: Any) -> None:
        from ranvier.sim.nki.language.creation import assign  # The instructions are built on this class.

        assign(self[key], value)

    def slice(self, dim: int, start: int, end: int, step: int = 1) -> NkiTensor:
        if whole_number(start) < 0 or whole_number(end) < 0:
            refuse(f"a slice needs 0 <= start < end, but it is {start}:{end}")
        return self._index((builtins.slice(None),) * self._axis(dim) + (builtins.slice(start, end, step),))

    def select(self, dim: int, index: Any) -> NkiTensor:
        return self._index((builtins.slice(None),) * self._axis(dim) + (index,))

    def vector_select(self, dim: int, vector_offset: NkiTensor) -> NkiTensor:
        shift = self._shift(vector_source(vector_offset, self, dim), dim, per_row=True)
        shape = (vector_offset.shape[0], *self.shape[1:])
        return make_view(self.storage, self.dtype, shape, self.strides, self.offset, shift)

    def permute(self, dims: Sequence[int]) -> NkiTensor:
        if sorted(dims) != list(range(self.ndim)):
            refuse(f"{tuple(dims)} is not a permutation of the {self.ndim} axes")
        if dims[0]:
            self._free_axis(0)
        return self._with(tuple(self.shape[dim] for dim in dims), tuple(self.strides[dim] for dim in dims))

    def broadcast(self, dim: int, size: int) -> NkiTensor:
        dim = self._free_axis(self._unit_axis(dim))
        return self._replace_axes(dim, dim + 1, (whole_number(size),), (0,))

    def expand_dim(self, dim: int) -> NkiTensor:
        dim = self._free_axis(self._axis(dim, self.ndim + 1))
        return self._replace_axes(dim, dim, (1,), (self.shape[dim] * self.strides[dim] if dim < self.ndim else 1,))

    def squeeze_dim(self, dim: int) -> NkiTensor:
        dim = self._free_axis(self._unit_axis(dim))
        return self._replace_axes(dim, dim + 1, (), ())

    def reshape_dim(self, dim: int, shape: Sequence[int]) -> NkiTensor:
        dim = self._axis(dim)
        parts = fill_in(shape, self.shape[dim])
        if len(parts) > 1:
            self._free_axis(dim)
        return self._replace_axes(dim, dim + 1, parts, tuple(each * self.strides[dim] for each in row_major(parts)))

    def flatten_dims(self, start_dim: int, end_dim: int) -> NkiTensor:
        start, end = self._free_axis(self._axis(start_dim)), self._axis(end_dim) + 1
        return self.reshape((*self.shape[:start], prod(self.shape[start:end]), *self.shape[end:]))

    def reshape(self, shape: Sequence[int]) -> NkiTensor:
        shape = fill_in(shape, self.size)
        fixed = 1 if self._first_axis_is_fixed() else 0
        if shape[:fixed] != self.shape[:fixed]:
            self._free_axis(0)
        strides = reshaped_strides(self.shape[fixed:], self.strides[fixed:], shape[fixed:])
        if strides is None:
            refuse(f"shape {self.shape} with strides {self.strides} cannot be viewed as {shape} without a copy")
        return self._with(shape, self.strides[:fixed] + strides)

    def rearrange(
        self, src_pattern: Sequence[Any], dst_pattern: Sequence[Any], fixed_sizes: dict[str, int] | None = None
    ) -> NkiTensor:
        sources, targets = ([(e,) if isinstance(e, str) else tuple(e) for e in p] for p in (src_pattern, dst_pattern))
        names, order = ([name for group in groups for name in group] for groups in (sources, targets))
        if len(sources) != self.ndim or sorted(names) != sorted(order):
            refuse(f"{src_pattern} must name the {self.ndim} axes, and {dst_pattern} must use the same names")
        axes: dict[str, tuple[int, int]] = {}
        for group, count, stride in zip(sources, self.shape, self.strides, strict=True):
            parts = fill_in([(fixed_sizes or {}).get(name, -1) for name in group], count)
            axes |= {name: (n, each * stride) for name, n, each in zip(group, parts, row_major(parts), strict=True)}
        if targets[0] != sources[0]:
            self._free_axis(0)
        shape, strides = zip(*(axes[name] for name in order), strict=True)
        split = make_view(self.storage, self.dtype, shape, strides, self.offset, self.shift)
        return split.reshape([prod(axes[name][0] for name in group) for group in targets])

    def view(self, dtype: str) -> NkiTensor:
        dtype = dtype_name(dtype)
        old, new = ITEM_BYTES[self.dtype], ITEM_BYTES[dtype]
        if self.shift:
            refuse("a view with a run-time offset cannot change its type")
        if old == new:
            return make_view(self.storage, dtype, self.shape, self.strides, self.offset)
        if self.strides[-1] != 1 and self.shape[-1] > 1:
            refuse(f"the last axis must be contiguous to change the element size, but its stride is {self.strides[-1]}")
        if any(each * old % new for each in (self.shape[-1], self.offset, *self.strides[:-1])):
            refuse(f"{self} at offset {self.offset} is not made of whole {dtype} elements")
        strides = (*(stride * old // new for stride in self.strides[:-1]), 1)
        shape = (*self.shape[:-1], self.shape[-1] * old // new)
        return make_view(self.storage, dtype, shape, strides, self.offset * old // new)

    reinterpret_cast = view

    def ap(
        self,
        pattern: Sequence[Sequence[int]],
        offset: int | None = None,
        scalar_offset: Any = None,
        vector_offset: NkiTensor | None = None,
        indirect_dim: int = 0,
        dtype: str | None = None,
    ) -> NkiTensor:
        try:
            strides, shape = zip(*pattern, strict=True)
            strides, shape = tuple(map(operator.index, strides)), tuple(map(operator.index, shape))
        except (TypeError, ValueError):
            refuse(f"a pattern is a list of [stride, count] pairs of integers, but this is {pattern}")
        if len(shape) > RANK_MAX or min(shape) < 1:
            refuse(f"a pattern has at most {RANK_MAX} pairs, each with a count of 1 or more, but this is {pattern}")
        if min(strides) < 0:
            tracer().undocumented("negative strides")
        shift = self.shift
        if scalar_offset is not None and vector_offset is not None:
            refuse("`scalar_offset` and `vector_offset` exclude each other")
        if scalar_offset is not None:
            shift = self._shift(scalar_source(scalar_offset), indirect_dim, per_row=False)
        elif vector_offset is not None:
            shift = self._shift(vector_source(vector_offset, self, indirect_dim), 0, per_row=True)
        if self.storage.row_bytes and self.free_size == strides[0] != self.strides[0] and self.is_contiguous():
            # NKI 0.3 took a pattern to address the view's own elements, and the vendor's library relies on that.
            tracer().undocumented("a pattern that counts a view's own elements, as it did in NKI 0.3")
            rows, column = divmod(offset or 0, strides[0])
            strides, offset = (self.strides[0], *strides[1:]), rows * self.strides[0] + column
        start = self.offset
        if start and offset is not None:
            tracer().undocumented("whether `offset` replaces or adds to the offset of a view; here it adds")
        if dtype is None:
            dtype = self.dtype
        else:
            dtype = dtype_name(dtype)
            start = start * self.itemsize // ITEM_BYTES[dtype]
            shift = shift and shift._replace(stride=shift.stride * self.itemsize // ITEM_BYTES[dtype])
        if offset is not None:
            start += offset if type(offset) is int else whole_number(offset)
        view = make_view(self.storage, dtype, shape, strides, start, shift)
        if self.storage.row_bytes:
            check_on_chip(view)
            view = view._with(shape, strides)
            if view.size == 1:
                tracer().spellings[view] = "pattern"
            return view
        check_in_hbm(view)
        return view

    def indirect(self, index: NkiTensor, num_elem: int | None = None) -> NkiTensor:
        raise KernelError("nki-target", here("`indirect` needs NeuronCore-v4, and is not simulated there either"))

    def _index(self, key: tuple[Any, ...]) -> NkiTensor:
        given = sum(index is not Ellipsis for index in key)
        if given > self.ndim or len(key) > given + 1:
            refuse(f"{len(key)} indices are too many for {self}")
        gap = next((place for place, index in enumerate(key) if index is Ellipsis), given)
        key = key[:gap] + (builtins.slice(None),) * (self.ndim - given) + key[gap + 1 :]
        shape, strides, offset, shift = [], [], self.offset, self.shift
        for dim, (index, size, stride) in enumerate(zip(key, self.shape, self.strides, strict=True)):
            source, start, count, step = resolve_index(index, size, dim)
            if source is not None:
                shift = make_view(self.storage, self.dtype, self.shape, self.strides, 0, shift)._shift(
                    source, dim, False
                )
            if dim == 0 and self.shift and self.shift.per_row and count != size:
                refuse("the gathered axis of an indirect view cannot be sliced")
            if dim == 0 and self.storage.on_chip:
                if step > 1 and count and count > 1:
                    raise KernelError("nki-partition", here(f"partitions are consecutive, but the step is {step}"))
                count, step = count or 1, 1
            offset += start * stride
            if count is not None:
                shape.append(count)
                strides.append(stride * step)
        return make_view(self.storage, self.dtype, self.shape, self.strides, offset, shift)._with(
            tuple(shape), tuple(strides)
        )

    def _shift(self, source: Access | Register, dim: int, per_row: bool) -> Shift:
        if self.shift:
            refuse("a view can have only one run-time offset")
        dim = self._axis(dim)
        if dim == 0 and self.storage.row_bytes:
            raise KernelError("nki-partition", here("on chip, a run-time offset can move only along a free axis"))
        return Shift(source, self.strides[dim], per_row)

    def _with(self, shape: Shape, strides: Shape) -> NkiTensor:
        if len(shape) > RANK_MAX or min(shape, default=1) < 1:
            refuse(f"a view has at most {RANK_MAX} axes, each of size 1 or more, but this is {shape}")
        padding = (1,) * ((2 if self.storage.row_bytes else 1) - len(shape))
        return make_view(self.storage, self.dtype, shape + padding, strides + padding, self.offset, self.shift)

    def _replace_axes(self, start: int, end: int, shape: Shape, strides: Shape) -> NkiTensor:
        new_strides = self.strides[:start] + strides + self.strides[end:]
        return self._with(self.shape[:start] + shape + self.shape[end:], new_strides)

    def _axis(self, dim: int, rank: int | None = None) -> int:
        rank = rank or len(self.shape)
        if not -rank <= dim < rank:
            refuse(f"{self} has no axis {dim}")
        return dim % rank

    def _unit_axis(self, dim: int) -> int:
        dim = self._axis(dim)
        if self.shape[dim] != 1:
            refuse(f"axis {dim} of {self} must have size 1")
        return dim

    def _first_axis_is_fixed(self) -> bool:
        return self.storage.row_bytes > 0 or (self.shift is not None and self.shift.per_row)

    def _free_axis(self, dim: int) -> int:
        if dim == 0 and self._first_axis_is_fixed():
            kind = "partition" if self.storage.on_chip else "gathered"
            raise KernelError("nki-partition", here(f"no view can change the {kind} axis of {self}"))
        return dim
