"""The ops that the recorder cannot take at their schema's word. A handler may decline with `NotImplemented`."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ranvier.frontends.torch.recording import variants, writes
from ranvier.frontends.torch.recording.geometry import Geometry
from ranvier.frontends.torch.recording.refusals import data_dependent, effect
from ranvier.frontends.torch.recording.values import for_real
from ranvier.frontends.torch.recording.varying import depends_on_data, is_mask

if TYPE_CHECKING:
    from ranvier.frontends.torch.recording.recorder import Recorder

aten = torch.ops.aten

Handler = Callable[..., Any]

SPECIAL: dict[Any, Handler] = {}


def _special(*ops: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        SPECIAL.update(dict.fromkeys(ops, handler))
        return handler

    return register


@_special(aten.lift_fresh.default, aten.lift_fresh_copy.default)
def _made_from_data(recorder: "Recorder", x: Tensor) -> Any:
    view = recorder.constant(x)
    if not x.untyped_storage().resizable():
        with for_real():
            if any(np.may_share_memory(x.numpy(force=True), array) for array in recorder.arrays):
                view.cell.unwritable = "has the memory of a NumPy array"
    return recorder.tensors(view)


@_special(aten._local_scalar_dense.default)
def _item(recorder: "Recorder", x: Tensor) -> Any:
    if (value := recorder.value(x)) is None:
        return recorder.numbers.item(recorder.read(recorder.view_of(x)))
    with for_real():
        return value.item()


@_special(aten._efficientzerotensor.default)
def _absent_tangent(recorder: "Recorder", *args: Any, **kwargs: Any) -> Any:
    """It stays real, since PyTorch leaves out a product with it, even by Inf."""
    with for_real():
        return aten._efficientzerotensor(*args, **kwargs)


@_special(aten.detach.default, aten.alias.default)
def _alias(recorder: "Recorder", x: Tensor) -> Any:
    return recorder.tensors(recorder.view_of(x))


@_special(aten._unsafe_view.default, aten._reshape_alias.default)
def _view(recorder: "Recorder", x: Tensor, shape: Sequence[int], *_: Any) -> Any:
    return recorder.run(aten.view.default, [x, shape], {})


@_special(aten.as_strided.default)
def _as_strided(recorder: "Recorder", x: Tensor, shape: Any, strides: Any, offset: int | None = None) -> Any:
    base = recorder.view_of(x)
    if base.geometry is None:
        return NotImplemented
    start = base.geometry.offset if offset is None else offset
    geometry = Geometry(tuple(map(int, shape)), tuple(map(int, strides)), int(start), x.dtype)
    if len(shape) != len(strides) or min(*geometry.strides, geometry.offset, 0) < 0:
        raise RuntimeError(f"as_strided cannot take the sizes {shape} with the strides {strides} and offset {start}")
    if (geometry.shape, geometry.steps, geometry.offset) != (x.shape, base.geometry.steps, base.geometry.offset):
        if base.cell.is_part or geometry.end > base.cell.storage_bytes:
            raise effect("as_strided may read memory outside its operand", "Call .contiguous() on the operand first.")
        recorder.layouts.rely_on(base, from_start=offset is not None)
    return recorder.tensors(base._replace(geometry=geometry))


@_special(aten.as_strided_copy.default)
def _as_strided_copy(recorder: "Recorder", *args: Any) -> Any:
    return recorder.run(aten.clone.default, [_as_strided(recorder, *args)], {"memory_format": torch.contiguous_format})


@_special(aten.as_strided_scatter.default)
def _as_strided_scatter(recorder: "Recorder", x: Tensor, part: Tensor, *window: Any) -> Any:
    """PyTorch copies the whole storage, and writes to the copy."""
    base = recorder.view_of(x)
    if base.geometry is None:
        return NotImplemented
    flat = _as_strided(recorder, x, [base.cell.storage_bytes // x.itemsize], [1], 0)
    copy = recorder.tensors(
        recorder.apply(aten.clone.default, [recorder.view_of(flat)], {})._replace(geometry=base.geometry)
    )
    _copy(recorder, _as_strided(recorder, copy, *window), part)
    return copy


@_special(aten.select.int)
def _select(recorder: "Recorder", x: Tensor, axis: int, index: Any) -> Any:
    base = recorder.view_of(x)
    if not isinstance(index, torch.SymInt) or base.geometry is None:
        return NotImplemented
    position = recorder.numbers.node(index)
    if isinstance(position, int):
        return recorder.run(aten.select.int, [x, axis, position], {})
    row = recorder.shapes.infer(aten.select.int, [base, axis, 0], {}).results
    node = recorder.tape.shaped(aten.select.int, recorder.read(base), axis % x.ndim, position, shape=row.shape)
    return recorder.tensors(recorder.cells.derived(base, node, Geometry.of(row)._replace(offset=0)))


@_special(aten.narrow.default, aten.narrow.Tensor)
def _narrow(recorder: "Recorder", x: Tensor, axis: int, start: Any, length: Any) -> Any:
    """A window of a fixed length, whose place is computed."""
    base = recorder.view_of(x)
    if isinstance(start, int) or not isinstance(length, int) or base.geometry is None:
        return NotImplemented
    window, extent = recorder.shapes.infer(aten.narrow.default, [base, axis, 0, length], {}).results, x.shape[axis]
    with recorder:
        first = start.long() if isinstance(start, Tensor) else torch.full((), start)
        first = torch.where(first < 0, first + extent, first)
        torch._assert_async((first >= 0) & (first <= extent - length), "the window of narrow is out of range")
        ends = [first.item(), (first + length).item()]
    if isinstance(ends[0], int):
        return recorder.run(aten.slice.Tensor, [x, axis, *ends], {})
    places = map(recorder.numbers.node, ends)
    node = recorder.tape.shaped(aten.slice.Tensor, recorder.read(base), axis, *places, shape=window.shape)
    return recorder.tensors(recorder.cells.derived(base, node, Geometry.of(window)))


@_special(aten.unbind.int)
def _unbind(recorder: "Recorder", x: Tensor, axis: int = 0) -> Any:
    """One view at a time, so that each can be written."""
    if not depends_on_data(x):
        return NotImplemented
    return [recorder.run(aten.select.int, [x, axis, index], {}) for index in range(_fixed(recorder, x.shape[axis]))]


@_special(aten.split.Tensor)
def _split(recorder: "Recorder", x: Tensor, length: Any, axis: int = 0) -> Any:
    if not depends_on_data(x):
        return NotImplemented
    starts = range(0, max(_fixed(recorder, x.shape[axis]), 1), _fixed(recorder, length) or 1)
    return [recorder.run(aten.slice.Tensor, [x, axis, start, start + length], {}) for start in starts]


def _fixed(recorder: "Recorder", size: Any) -> int:
    """`bincount` is taken to give its `minlength`, which is checked when the model runs."""
    if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
        decider: Any = recorder.numbers.deciders.get(size.node.expr)
        is_count = decider is not None and decider.target is aten.bincount.default
        if not (least := is_count and variants.by_name(decider.target, decider.args, decider.kwargs).get("minlength")):
            raise data_dependent()
        torch._check(size == least, lambda: "bincount has more bins than its minlength, and their number must be fixed")
        return int(least)
    return int(size)


@_special(aten.size.default, aten.stride.default, aten.numel.default, aten.storage_offset.default)
def _plain_size(recorder: "Recorder", x: Tensor) -> Any:
    """A kernel of PyTorch's asks for these only if they depend on data, and it cannot take that."""
    raise data_dependent()


@_special(aten.take_along_dim.default)
def _take_along(recorder: "Recorder", x: Tensor, index: Tensor, axis: int | None = None) -> Any:
    if axis is None or not depends_on_data([x, index]):
        return NotImplemented

    def spread(own: Tensor, other: Tensor) -> Tensor:
        is_one = [isinstance(size, int) and size == 1 and at != axis % own.ndim for at, size in enumerate(own.shape)]
        return own.expand([size if widens else -1 for size, widens in zip(other.shape, is_one, strict=True)])

    with recorder:
        return spread(x, index).gather(axis, spread(index, x))


@_special(aten.pad_sequence.default)
def _pad_sequences(recorder: "Recorder", parts: Sequence[Tensor], *settings: Any) -> Any:
    batch_first, value, side = *settings, *(False, 0.0, "right")[len(settings) :]
    if side != "right" or not depends_on_data(parts):
        return NotImplemented
    longest = reduce(torch.sym_max, [x.shape[0] for x in parts])
    with recorder:
        padded = [aten.constant_pad_nd(x, [0] * (2 * x.ndim - 1) + [longest - x.shape[0]], value) for x in parts]
        return torch.stack(padded, 0 if batch_first else 1)


@_special(aten.nonzero.default)
def _nonzero(recorder: "Recorder", x: Tensor) -> Any:
    return recorder.varying.nonzero(x)


@_special(aten.index.Tensor)
def _index(recorder: "Recorder", x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    positions = recorder.varying.without_masks(x, indices)
    return recorder.tensors(recorder.apply(aten.index.Tensor, recorder.views([x, positions]), {}))


@_special(aten.index_put.default)
def _index_put(recorder: "Recorder", x: Tensor, indices: Sequence[Tensor | None], values: Tensor, *rest: Any) -> Any:
    """A mask stays a mask where the write is a select."""
    given = [index for index in indices if index is not None]
    if not any(map(is_mask, given)):
        return NotImplemented
    if not depends_on_data([x, given, values]):
        many = [index for index in given if is_mask(index) or index.numel() != 1]
        if len(given) == 1 or values.numel() == len(many) == 1:
            return NotImplemented
    return recorder.run(aten.index_put.default, [x, recorder.varying.without_masks(x, indices), values, *rest], {})


@_special(aten.masked_select.default)
def _masked_select(recorder: "Recorder", x: Tensor, mask: Tensor) -> Any:
    if mask.dtype is not torch.bool:
        return NotImplemented
    with recorder:
        x, mask = torch.broadcast_tensors(x, mask)
        return aten.index.Tensor(x, [mask]) if mask.ndim else aten.index.Tensor(x[None], [mask[None]])


@_special(aten.scaled_dot_product_attention.default)
def _attention(recorder: "Recorder", *args: Any, **kwargs: Any) -> Any:
    """PyTorch chooses among its kernels by the sizes."""
    if not depends_on_data(args):
        return NotImplemented
    with recorder:
        operands = list(args)
        if len(args) > 3 and args[3] is not None and args[3].dtype is torch.bool:
            operands[3] = torch.where(args[3], 0.0, -math.inf).to(args[0].dtype)
        return aten._scaled_dot_product_attention_math(*operands, **kwargs)[0]


@_special(aten.copy_.default)
def _copy(recorder: "Recorder", x: Tensor, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(source, Tensor):
        return recorder.run(aten.fill_.Scalar, [x, source], {})
    target, value = recorder.view_of(x), recorder.view_of(source)
    if target[:2] != value[:2]:
        recorder.shapes.infer(aten.expand.default, [value, list(x.shape)], {})
        writes.assign(recorder, aten.copy_.default, target, value, [value])
    return x


@_special(aten.resize_.default)
def _resize(recorder: "Recorder", x: Tensor, shape: Sequence[int], *, memory_format: Any = None) -> Any:
    return writes.resize(recorder, x, shape, memory_format)


@_special(aten.resize_as_.default)
def _resize_as(recorder: "Recorder", x: Tensor, other: Tensor, *, memory_format: Any = None) -> Any:
    return writes.resize(recorder, x, other.shape, memory_format)


@_special(aten.set_.source_Tensor)
def _set(recorder: "Recorder", x: Tensor, source: Tensor) -> Any:
    recorder.assign_data(x, source)
    return x


@_special(aten.set_.source_Storage, aten.set_.source_Storage_storage_offset, aten.is_set_to.default)
def _storage(recorder: "Recorder", *_: Any) -> Any:
    raise effect("it works on a tensor's storage, and a traced tensor has none", "Use views there.")


def _lazily(physical: Any) -> Handler:
    """PyTorch conjugates and negates by marking a view. Here they make a copy, so neither tensor may change."""

    def handler(recorder: "Recorder", x: Tensor) -> Any:
        base = recorder.view_of(x)
        result = recorder.apply(physical, [base], {})
        base.cell.unwritable = result.cell.unwritable = "has a view made by conj()"
        return recorder.tensors(result)

    return handler


_special(aten._conj.default)(_lazily(aten._conj_physical.default))
_special(aten._neg_view.default)(_lazily(aten.neg.default))


@_special(aten._assert_scalar.default)
def _assert_scalar(recorder: "Recorder", condition: Any, message: str) -> None:
    torch._check(condition, lambda: message)


@_special(aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
def _hint(recorder: "Recorder", *_: Any, **__: Any) -> None:
    """Export leaves these in its graphs, to guard what is fixed here."""


@_special(aten.dropout.default)
def _dropout(recorder: "Recorder", x: Tensor, p: float, train: bool) -> Any:
    return recorder.run(aten.native_dropout.default, [x, p, True], {})[0] if train and 0 < p < 1 else NotImplemented


@_special(aten.native_batch_norm.default)
def _batch_norm(recorder: "Recorder", x: Tensor, *args: Any) -> Any:
    """Its schema does not say that it writes the running statistics."""
    weight, bias, mean, variance, training, momentum, epsilon = args
    if mean is None:
        op, args = aten._native_batch_norm_legit.no_stats, (weight, bias, training, momentum, epsilon)
    elif training:
        op = aten._native_batch_norm_legit.default
    else:
        op, args = aten._native_batch_norm_legit_no_training.default, (weight, bias, mean, variance, momentum, epsilon)
    return recorder.run(op, [x, *args], {})


if torch.distributed.is_available() and hasattr(torch.ops._c10d_functional, "_wrap_tensor_autograd"):
    _special(torch.ops._c10d_functional._wrap_tensor_autograd.default)(_alias)
