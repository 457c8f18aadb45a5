"""The ops that the recorder cannot take at their schema's word. A handler may decline with `NotImplemented`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ranvier.errors import notify
from ranvier.frontends.torch.recording import writes
from ranvier.frontends.torch.recording.geometry import Geometry
from ranvier.frontends.torch.recording.refusals import effect
from ranvier.frontends.torch.recording.values import for_real

if TYPE_CHECKING:
    from ranvier.frontends.torch.recording.recorder import Recorder

aten = torch.ops.aten

Handler = Callable[..., Any]

SPECIAL: dict[Any, Handler] = {}


def special(*ops: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        SPECIAL.update(dict.fromkeys(ops, handler))
        return handler

    return register


@special(aten.lift_fresh.default, aten.lift_fresh_copy.default)
def _made_from_data(recorder: "Recorder", x: Tensor) -> Any:
    view = recorder.constant(x)
    if not x.untyped_storage().resizable():
        with for_real():
            if any(np.may_share_memory(x.numpy(force=True), array) for array in recorder.arrays):
                view.cell.unwritable = "has the memory of a NumPy array"
    return recorder.tensors(view)


@special(aten._local_scalar_dense.default)
def _item(recorder: "Recorder", x: Tensor) -> Any:
    if (value := recorder.value(x)) is None:
        return recorder.numbers.item(recorder.read(recorder.view_of(x)))
    with for_real():
        return value.item()


@special(aten._efficientzerotensor.default)
def _absent_tangent(recorder: "Recorder", *args: Any, **kwargs: Any) -> Any:
    """It stays real, since PyTorch leaves out a product with it, even by Inf."""
    with for_real():
        return aten._efficientzerotensor(*args, **kwargs)


@special(aten.detach.default, aten.alias.default)
def _alias(recorder: "Recorder", x: Tensor) -> Any:
    return recorder.tensors(recorder.view_of(x))


@special(aten._unsafe_view.default, aten._reshape_alias.default)
def _view(recorder: "Recorder", x: Tensor, shape: Sequence[int], *_: Any) -> Any:
    return recorder.run(aten.view.default, [x, shape], {})


@special(aten.as_strided.default)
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


@special(aten.as_strided_copy.default)
def _as_strided_copy(recorder: "Recorder", *args: Any) -> Any:
    return recorder.run(aten.clone.default, [_as_strided(recorder, *args)], {"memory_format": torch.contiguous_format})


@special(aten.as_strided_scatter.default)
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


def _determinant(op: Any, recorder: "Recorder", a: Tensor) -> Any:
    """Eager factorises the transpose of a contiguous real matrix, and the backward pass counts on that."""
    is_transposed = a.ndim >= 2 and a.is_contiguous() and not a.is_complex()
    operand = recorder.run(aten.transpose.int, [a, -2, -1], {}) if is_transposed else a
    return recorder.tensors(recorder.apply(op, recorder.views([operand]), {}))


SPECIAL |= {op: partial(_determinant, op) for op in (aten._linalg_det.default, aten._linalg_slogdet.default)}


@special(aten.copy_.default)
def _copy(recorder: "Recorder", x: Tensor, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(source, Tensor):
        return recorder.run(aten.fill_.Scalar, [x, source], {})
    target, value = recorder.view_of(x), recorder.view_of(source)
    if target[:2] != value[:2]:
        recorder.shapes.infer(aten.expand.default, [value, list(x.shape)], {})
        writes.assign(recorder, aten.copy_.default, target, value, [value])
    return x


@special(aten.resize_.default)
def _resize(recorder: "Recorder", x: Tensor, shape: Sequence[int], *, memory_format: Any = None) -> Any:
    return writes.resize(recorder, x, shape, memory_format)


@special(aten.resize_as_.default)
def _resize_as(recorder: "Recorder", x: Tensor, other: Tensor, *, memory_format: Any = None) -> Any:
    return writes.resize(recorder, x, other.shape, memory_format)


@special(aten.set_.source_Tensor)
def _set(recorder: "Recorder", x: Tensor, source: Tensor) -> Any:
    recorder.assign_data(x, source)
    return x


@special(aten.set_.source_Storage, aten.set_.source_Storage_storage_offset, aten.is_set_to.default)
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


special(aten._conj.default)(_lazily(aten._conj_physical.default))
special(aten._neg_view.default)(_lazily(aten.neg.default))


@special(aten._assert_scalar.default)
def _assert_scalar(recorder: "Recorder", condition: Any, message: str) -> None:
    torch._check(condition, lambda: message)


@special(aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
def _hint(recorder: "Recorder", *_: Any, **__: Any) -> None:
    """Export leaves these in its graphs, to guard what is fixed here."""


@special(aten.dropout.default)
def _dropout(recorder: "Recorder", x: Tensor, p: float, train: bool) -> Any:
    return recorder.run(aten.native_dropout.default, [x, p, True], {})[0] if train and 0 < p < 1 else NotImplemented


@special(torch.ops.quantized.linear_dynamic.default)
def _dynamic_linear(recorder: "Recorder", x: Tensor, packed: Any, reduce_range: bool = False) -> Any:
    """The weights are in an object of the CPU's own library, so they become constants."""
    notify("dynamically quantised layers keep their int8 weights, but their inputs are not rounded as on the CPU.")
    with for_real():
        weight, bias = torch.ops.quantized.linear_unpack(packed)
        if weight.qscheme() is torch.per_tensor_affine:
            scale, zero = torch.tensor([weight.q_scale()]), torch.tensor([weight.q_zero_point()])
        else:
            scale, zero = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
        parts: list[Any] = [weight.int_repr(), scale.float(), zero.float() if zero.any() else None, bias]
    parts = [part if part is None else recorder.tensors(recorder.constant(part)) for part in parts]
    whole, step, shift, bias = parts
    with recorder:
        y = x @ (whole.float() if shift is None else whole.float() - shift[:, None]).T * step
        return y if bias is None else y + bias


@special(aten.native_batch_norm.default)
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
    special(torch.ops._c10d_functional._wrap_tensor_autograd.default)(_alias)
