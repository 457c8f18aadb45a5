"""Reads and writes a strided view of a value, with reshapes and slices where those can say it.

A *memory* is a node whose elements, in row-major order, are those of a whole storage.
"""

import math
from collections.abc import Sequence

import torch
from torch import fx

from ranvier.frontends.torch.recording.geometry import Box, Geometry, Sizes, box_of
from ranvier.frontends.torch.recording.tape import Tape

aten = torch.ops.aten


def _shape(x: fx.Node) -> Sizes:
    return tuple(x.meta["val"].shape)


def _with_extent(shape: Sizes, axis: int, extent: int) -> Sizes:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _reshape(tape: Tape, x: fx.Node, shape: Sequence[int]) -> fx.Node:
    return x if _shape(x) == tuple(shape) else tape.shaped(aten.view.default, x, list(shape), shape=shape)


def _permute(tape: Tape, x: fx.Node, order: list[int]) -> fx.Node:
    if order == sorted(order):
        return x
    return tape.shaped(aten.permute.default, x, order, shape=[_shape(x)[axis] for axis in order])


def _slice(tape: Tape, x: fx.Node, axis: int, kept: range) -> fx.Node:
    shape = _with_extent(_shape(x), axis, len(kept))
    if shape == _shape(x):
        return x
    return tape.shaped(aten.slice.Tensor, x, axis, kept.start, kept.stop, kept.step, shape=shape)


def _flat(tape: Tape, memory: fx.Node) -> fx.Node:
    """Copied, so that on the host too it starts at the start of a storage."""
    shape = [math.prod(_shape(memory))]
    return tape.shaped(aten.clone.default, _reshape(tape, memory, shape), shape=shape)


def zeros(tape: Tape, shape: Sequence[int], dtype: torch.dtype) -> fx.Node:
    example = tape.example(Geometry.dense(shape, dtype))
    return tape.call(aten.zeros.default, [list(shape)], {"dtype": dtype, "device": torch.device("cpu")}, example)


def memory_from(tape: Tape, value: fx.Node, geometry: Geometry, storage_bytes: int) -> fx.Node:
    """The memory in which `value` lies at `geometry`. Any gaps hold zeros."""
    if geometry.covers(storage_bytes):
        return _permute(tape, value, geometry.order)
    return scatter(tape, zeros(tape, [storage_bytes // geometry.dtype.itemsize], geometry.dtype), geometry, value)


def retyped(tape: Tape, memory: fx.Node, dtype: torch.dtype) -> fx.Node:
    """The same bytes as elements of another type."""
    own = memory.meta["val"].dtype
    if own is dtype:
        return memory
    size = math.prod(_shape(memory))
    if own.is_complex:
        pairs = tape.shaped(aten.view_as_real.default, memory, shape=(*_shape(memory), 2), dtype=own.to_real())
        return retyped(tape, pairs, dtype)
    count = size * own.itemsize // dtype.itemsize
    if dtype.is_complex:
        pairs = _reshape(tape, _flat(tape, retyped(tape, memory, dtype.to_real())), [count, 2])
        return tape.shaped(aten.view_as_complex.default, pairs, shape=[count], dtype=dtype)
    return tape.shaped(aten.view.dtype, _flat(tape, memory), dtype, shape=[count], dtype=dtype)


def _distinct(view: Geometry) -> Sizes:
    """The view's shape, without what `expand` has added."""
    return tuple(extent if step else 1 for extent, step in zip(view.shape, view.steps, strict=True))


def gather(tape: Tape, memory: fx.Node, view: Geometry) -> fx.Node:
    box = box_of(view, _shape(memory))
    if box is None:
        window = list(view.shape), list(view.strides), view.offset
        return tape.shaped(aten.as_strided.default, _flat(tape, memory), *window, shape=view.shape)
    x = _reshape(tape, memory, box.extents)
    for axis, kept in enumerate(box.ranges):
        x = _slice(tape, x, axis, kept)
    ordered = sorted(box.axes)
    if ordered != box.axes:
        x = _reshape(tape, x, [len(box.ranges[axis]) for axis in ordered])
        x = _permute(tape, x, [ordered.index(axis) for axis in box.axes])
    x = _reshape(tape, x, _distinct(view))
    return x if _shape(x) == view.shape else tape.shaped(aten.expand.default, x, list(view.shape), shape=view.shape)


def scatter(tape: Tape, memory: fx.Node, view: Geometry, part: fx.Node) -> fx.Node:
    """`memory` with `part` in the view's place. Where the view repeats an element, `part` must too."""
    shape = _distinct(view)
    for axis, extent in enumerate(shape):
        part = _slice(tape, part, axis, range(extent))
    box = box_of(view, _shape(memory))
    if box is None:
        flat = _flat(tape, memory)
        positions = tape.shaped(aten.arange.default, *_shape(flat), shape=_shape(flat), dtype=torch.int64)
        written = gather(tape, positions, view._replace(shape=shape))
        return tape.shaped(aten.index_put.default, flat, [written], part, shape=_shape(flat))
    ordered = sorted(box.axes)
    if ordered != box.axes:
        part = _reshape(tape, part, [len(box.ranges[axis]) for axis in box.axes])
        part = _permute(tape, part, [box.axes.index(axis) for axis in ordered])
    part = _reshape(tape, part, [len(kept) for kept in box.ranges])
    return _put(tape, _reshape(tape, memory, box.extents), box, 0, part)


def _put(tape: Tape, x: fx.Node, box: Box, axis: int, part: fx.Node) -> fx.Node:
    if _shape(x) == _shape(part):
        return part
    kept = box.ranges[axis]
    inner = _put(tape, _slice(tape, x, axis, kept), box, axis + 1, part)
    if _shape(inner) == _shape(x):
        return inner
    return tape.shaped(aten.slice_scatter.default, x, inner, axis, kept.start, kept.stop, kept.step, shape=_shape(x))
