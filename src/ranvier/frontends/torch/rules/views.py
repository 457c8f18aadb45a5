"""Ops that only move elements."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from ranvier.base.dtypes import DType
from ranvier.errors import UnsupportedError
from ranvier.frontends.torch.registry import Call, as_node, aten, converted, prims, rule, with_axis
from ranvier.graph import build, library
from ranvier.graph.ir import Node, Shape

RESHAPES = (
    *(aten.alias, aten.clone, aten.contiguous, aten.detach, aten.lift_fresh, aten.lift_fresh_copy, aten._to_copy),
    *(aten.view.default, aten._unsafe_view, aten.reshape, aten._reshape_alias, aten.squeeze, aten.unsqueeze),
    *(prims.convert_element_type, prims.clone, prims.view_of, prims.squeeze, prims.split_dim, prims.collapse_view),
)

_ROLLED_AT_ONCE = 2
"""Each further axis doubles the parts."""


@rule(*RESHAPES)
def reshape(call: Call, x: Node, *_: Any, **__: Any) -> Node:
    """The result's shape and type say all that there is to say."""
    return build.reshape(x, call.shape)


@rule(aten.expand)
def expand(call: Call, x: Node, *_: Any, **__: Any) -> Node:
    return build.broadcast_to(x, call.shape)


@rule(prims.broadcast_in_dim)
def broadcast(call: Call, x: Node, shape: Sequence[int], axes: Sequence[int]) -> Node:
    return build.broadcast(x, call.shape, axes)


@rule(aten.copy.default)
def copy(call: Call, destination: Node, source: Node, non_blocking: bool) -> Node:
    source = build.reshape(source, source.shape[max(source.rank - destination.rank, 0) :])
    return build.broadcast_to(converted(source, call.dtype), call.shape)


@rule(aten.permute, prims.transpose)
def permute(call: Call, x: Node, dims: Sequence[int]) -> Node:
    return build.transpose(x, [dim % x.rank for dim in dims])


@rule(aten.transpose.int, aten.t)
def transpose(call: Call, x: Node, first: int = 0, second: int = -1) -> Node:
    if x.rank < 2:
        return x
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return build.transpose(x, order)


@rule(aten.flip, prims.rev)
def flip(call: Call, x: Node, dims: Sequence[int]) -> Node:
    return build.reverse(x, [dim % x.rank for dim in dims]) if x.rank else x


def _from_start(position: Node | int, extent: int) -> Node | int:
    """A negative position counts from the end."""
    if isinstance(position, int):
        return position + extent if position < 0 else position
    return build.select(build.less(position, 0), build.add(position, extent), position)


def _check_position(call: Call, position: Node | int, extent: int) -> None:
    if isinstance(position, Node):
        call.lowering.checks.index(position, -extent, extent - 1)


def _corner(x: Node, axis: int, position: Node | int) -> list[Node | int]:
    return [_from_start(position, extent) if other == axis else 0 for other, extent in enumerate(x.shape)]


@rule(aten.slice.Tensor)
def slice_(call: Call, x: Node, dim: int, start: int | None, stop: int | None, step: int) -> Node:
    first, last, _ = slice(start, stop).indices(x.shape[dim])
    return build.slice_axis(x, dim % x.rank, first, max(first, last), step)


@rule(aten.select.int, computed_numbers=True)
def select(call: Call, x: Node, dim: int, index: Node | int) -> Node:
    axis = dim % x.rank
    _check_position(call, index, x.shape[axis])
    position = _from_start(index, x.shape[axis])
    if isinstance(position, int):
        return build.slice_axis(x, axis, position, position + 1)
    return library.take(x, position, axis)


@rule(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes)
def split(call: Call, x: Node, sizes: int | Sequence[int], dim: int) -> list[Node]:
    stops = list(accumulate(int(part.shape[dim]) for part in call.node.meta["val"]))
    return [build.slice_axis(x, dim % x.rank, start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


@rule(aten.unbind.int)
def unbind(call: Call, x: Node, dim: int) -> list[Node]:
    return [build.slice_axis(x, dim % x.rank, index, index + 1) for index in range(x.shape[dim])]


@rule(aten.repeat)
def repeat(call: Call, x: Node, counts: Sequence[int]) -> Node:
    x = build.reshape(x, (1,) * (len(counts) - x.rank) + x.shape)
    spread = [extent for pair in zip(counts, x.shape, strict=True) for extent in pair]
    return build.reshape(build.broadcast(x, spread, range(1, len(spread), 2)), call.shape)


@rule(aten.cat, prims.cat)
def concatenate(call: Call, tensors: Sequence[Node], dim: int) -> Node:
    parts = [build.convert(part, call.dtype) for part in tensors if part.size]
    if not parts:
        return tensors[0]
    axis = dim % len(call.shape)
    if len(parts) > 2 and all(part is parts[0] for part in parts):
        return repeat(call, parts[0], [len(parts) if other == axis else 1 for other in range(parts[0].rank)])
    return build.concatenate(parts, axis)


@rule(aten.roll)
def roll(call: Call, x: Node, shifts: Sequence[int], dims: Sequence[int] | None) -> Node:
    if not (dims and x.rank):
        x, dims = build.reshape(x, [x.size]), [0] * len(shifts)
    cuts: dict[int, int] = {}
    for shift, dim in zip(shifts, dims, strict=True) if x.size else ():
        axis = dim % x.rank
        cuts[axis] = (cuts.get(axis, 0) - shift) % x.shape[axis]
    moves = [(axis, cut) for axis, cut in sorted(cuts.items()) if cut]
    for first in range(0, len(moves), _ROLLED_AT_ONCE):
        x = _rolled(x, moves[first : first + _ROLLED_AT_ONCE])
    return build.reshape(x, call.shape)


def _rolled(x: Node, cuts: Sequence[tuple[int, int]]) -> Node:
    """It is cut along all the axes before any part is joined, so that each element moves once."""
    if not cuts:
        return x
    (axis, cut), *others = cuts
    parts = build.slice_axis(x, axis, cut, x.shape[axis]), build.slice_axis(x, axis, 0, cut)
    return build.concatenate([_rolled(part, others) for part in parts], axis)


@rule(aten.constant_pad_nd)
def pad(call: Call, x: Node, amounts: Sequence[int], fill: float) -> Node:
    untouched = [0] * (x.rank - len(amounts) // 2)
    return build.pad(x, fill, untouched + list(amounts[::2])[::-1], untouched + list(amounts[1::2])[::-1])


def _pad_edges(x: Node, amounts: Sequence[int], *, mirror: bool) -> Node:
    for axis, low, high in zip(reversed(range(x.rank)), amounts[::2], amounts[1::2], strict=False):
        extent, before, after = x.shape[axis], max(low, 0), max(high, 0)
        if mirror:
            edges = [
                build.slice_axis(x, axis, 1, 1 + before),
                build.slice_axis(x, axis, extent - 1 - after, extent - 1),
            ]
            first, last = (build.reverse(edge, [axis]) for edge in edges)
        else:
            first, last = (
                build.broadcast_to(
                    build.slice_axis(x, axis, at, at + 1), (*x.shape[:axis], count, *x.shape[axis + 1 :])
                )
                for at, count in ((0, before), (extent - 1, after))
            )
        x = build.concatenate([first, x, last], axis)
        x = build.slice_axis(x, axis, before - low, x.shape[axis] - (after - high))
    return x


@rule(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(call: Call, x: Node, amounts: Sequence[int]) -> Node:
    return _pad_edges(x, amounts, mirror=True)


@rule(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(call: Call, x: Node, amounts: Sequence[int]) -> Node:
    return _pad_edges(x, amounts, mirror=False)


@rule(aten.slice_scatter)
def slice_scatter(call: Call, x: Node, part: Node, dim: int, start: int | None, stop: int | None, step: int) -> Node:
    axis, part = dim % x.rank, build.convert(part, x.dtype)
    positions = range(x.shape[axis])[start:stop:step]
    if not positions:
        return x
    if step == 1 or len(positions) == 1:
        before = build.slice_axis(x, axis, 0, positions[0])
        return build.concatenate([before, part, build.slice_axis(x, axis, positions[-1] + 1, x.shape[axis])], axis)
    if len(positions) * step == x.shape[axis]:
        outer, inner = x.shape[:axis], x.shape[axis + 1 :]
        groups, one = (build.reshape(y, (*outer, len(positions), n, *inner)) for y, n in ((x, step), (part, 1)))
        return build.reshape(slice_scatter(call, groups, one, axis + 1, positions[0], positions[0] + 1, 1), x.shape)
    low, high, gaps = ([0] * x.rank for _ in range(3))
    low[axis], high[axis], gaps[axis] = positions[0], x.shape[axis] - 1 - positions[-1], step - 1
    written = build.pad(build.full([len(positions)], 1, DType.PRED), 0, [low[axis]], [high[axis]], [step - 1])
    return build.select(build.broadcast(written, x.shape, [axis]), build.pad(part, 0, low, high, gaps), x)


@rule(aten.select_scatter, computed_numbers=True)
def select_scatter(call: Call, x: Node, part: Node, dim: int, index: Node | int) -> Node:
    axis = dim % x.rank
    _check_position(call, index, x.shape[axis])
    part = build.reshape(as_node(part, x.dtype), (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return library.dynamic_update_slice(x, part, _corner(x, axis, index))


def _row_major_strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


@rule(aten.unfold)
def unfold(call: Call, x: Node, dim: int, size: int, step: int) -> Node:
    if x.rank == 0:
        return x
    strides = _row_major_strides(x.shape)
    within = strides[dim]
    strides[dim] *= step
    return build.strided(x, call.shape, [*strides, within])


@rule(aten.diagonal.default)
def diagonal(call: Call, x: Node, offset: int, first: int, second: int) -> Node:
    strides = _row_major_strides(x.shape)
    others = [stride for axis, stride in enumerate(strides) if axis not in (first % x.rank, second % x.rank)]
    start = offset * strides[second] if offset > 0 else -offset * strides[first]
    return build.strided(x, call.shape, [*others, strides[first] + strides[second]], start)


def _memory_order(example: torch.Tensor) -> list[int] | None:
    """The axes from the outermost in memory to the innermost, if the tensor has neither gaps nor overlaps."""
    order = sorted(range(example.ndim), key=lambda axis: -example.stride()[axis])
    dense = _row_major_strides(tuple(example.shape[axis] for axis in order))
    fits = all(
        example.shape[axis] == 1 or example.stride(axis) == step for axis, step in zip(order, dense, strict=True)
    )
    return order if fits else None


def _memory(call: Call, size: Sequence[int], strides: Sequence[int], offset: int | None) -> tuple[Node, int]:
    """The first operand, or the tensor that it is a view of, in memory order; and where the window starts in that."""
    holder: Any = call.node.args[0]
    storage = StorageWeakRef(holder.meta["val"].untyped_storage())
    offset = holder.meta["val"].storage_offset() if offset is None else offset
    reach = sum((extent - 1) * stride for extent, stride in zip(size, strides, strict=True))
    while isinstance(holder, fx.Node) and holder in call.values:
        example = holder.meta["val"]
        if isinstance(example, torch.Tensor):
            if StorageWeakRef(example.untyped_storage()) != storage:
                break
            start, order = offset - int(example.storage_offset()), _memory_order(example)
            if order is not None and 0 <= start <= start + reach < example.numel():
                return build.transpose(call.values[holder], order), start
        holder = holder.args[0] if holder.args else None
    raise UnsupportedError("unsupported-op", "it reads memory outside its operand. Call .contiguous() on that first.")


@rule(aten.as_strided, aten.as_strided_copy, prims.as_strided)
def as_strided(call: Call, x: Node, size: Sequence[int], strides: Sequence[int], offset: int | None) -> Node:
    if 0 in size:
        return x
    memory, start = _memory(call, size, strides, offset)
    return build.strided(memory, size, strides, start)


@rule(aten.as_strided_scatter, prims.as_strided_scatter)
def as_strided_scatter(
    call: Call, x: Node, part: Node, size: Sequence[int], strides: Sequence[int], offset: int | None
) -> Node:
    if 0 in size:
        return x
    memory, start = _memory(call, size, strides, offset)
    flat, _ = with_axis(memory, None)
    positions = build.strided(build.iota(flat.shape, 0), size, strides, start)
    written = library.put_points(flat, [positions], [0], build.convert(part, x.dtype))
    example = call.operands[0]
    shift = example.storage_offset() - (example.storage_offset() if offset is None else offset)
    return build.strided(written, x.shape, example.stride(), start + shift)
