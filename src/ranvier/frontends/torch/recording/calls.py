"""The function mode, for what PyTorch does in Python or in its bindings, where the recorder would not see it."""

import inspect
import sys
from collections.abc import Callable
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch.autograd_function import custom_function_call
from torch.autograd import forward_ad
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ranvier.frontends.torch.recording import control, packed
from ranvier.frontends.torch.recording.attention import attention_with_dropout
from ranvier.frontends.torch.recording.numbers import SYMBOLS
from ranvier.frontends.torch.recording.recorder import Recorder
from ranvier.frontends.torch.recording.refusals import Refusal, effect
from ranvier.frontends.torch.recording.shapes import leaves
from ranvier.frontends.torch.recording.tensor import Recorded, has_own_dispatch
from ranvier.frontends.torch.recording.varying import is_mask

Function = Callable[..., Any]

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_READS_MEMORY = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__deepcopy__)
_WRITES_MEMORY = (Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.share_memory_)
_VIEW_OR_COPY = (
    *(torch.reshape, Tensor.reshape, Tensor.reshape_as, torch.flatten, Tensor.flatten, torch.ravel, Tensor.ravel),
    Tensor.contiguous,
)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class Calls(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._packing = packed.Packing(recorder)
        self._handlers: dict[Any, Function] = {
            **dict.fromkeys(_BACKWARD, self._with_autograd),
            **dict.fromkeys(_READS_MEMORY, self._read_memory),
            **dict.fromkeys(_WRITES_MEMORY, self._write_memory),
            **dict.fromkeys(_VIEW_OR_COPY, self._view_or_copy),
            **dict.fromkeys(_FROM_DATA, self._from_data),
            **dict.fromkeys(_collectives(), self._collective),
            **dict.fromkeys((functional.dropout, torch.dropout), self._dropout),
            **dict.fromkeys((Tensor.__repr__, Tensor.__format__), self._read_memory),
            **dict.fromkeys(packed.RECURRENT, self._recurrent),
            torch._pack_padded_sequence: lambda _, *args: self._in_python(self._packing.pack, *args),
            torch._pad_packed_sequence: lambda _, *args: self._in_python(self._packing.pad, *args),
            functional.scaled_dot_product_attention: self._attention,
            Tensor.__bool__: self._truth,
            Tensor.__getitem__: self._get_item,
            Tensor.__setitem__: self._set_item,
            Tensor.data.__set__: lambda _, tensor, value: recorder.assign_data(tensor, value),  # type: ignore[attr-defined]
            torch._assert: self._assert,
            functional.interpolate: self._resize,
        }

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)
        if isinstance(func, torch._ops.HigherOrderOperator) and func is not custom_function_call:
            with self:
                return control.run(self._recorder, func, args, kwargs)
        if "memory_format" in kwargs and func is Tensor.to:
            return self._view_or_copy(func, *args, **kwargs)
        return self._handlers.get(func, self._plainly)(func, *args, **kwargs)

    def _plainly(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Autograd takes composite ops apart. Where it has nothing to do, it is left out and they arrive whole."""
        if torch.is_grad_enabled():
            return self._with_autograd(func, *args, **kwargs)
        is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
        if is_transformed or torch.is_autocast_enabled("cpu"):
            return func(*args, **kwargs)
        with torch._C._AutoDispatchBelowAutograd():
            return func(*args, **kwargs)

    def _with_autograd(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        # PyTorch's decompositions in Python choose the fused ops, such as native_dropout.
        with enable_python_dispatcher():
            return func(*args, **kwargs)

    def _resize(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        """The decompositions in Python index each element, and so their gradient would scatter to each."""
        return func(*args, **kwargs) if torch.is_grad_enabled() else self._plainly(func, *args, **kwargs)

    def _in_python(self, function: Function, /, *args: Any) -> Any:
        with self:
            return function(*args)

    def _recurrent(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        is_packed = len(args) > 3 and isinstance(args[3], list | tuple)
        return self._in_python(self._packing.recur, func, *args) if is_packed else self._plainly(func, *args, **kwargs)

    def _dropout(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Inactive dropout gives its very operand, where the decomposition in Python gives a copy."""
        given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
        if given.get("p") == 0 or not given.get("training", given.get("train", True)):
            return given["input"]
        return self._plainly(func, *args, **kwargs)

    def _attention(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        has_subclass = any(isinstance(x, Tensor) and _is_subclass(x) for x in (*args, *kwargs.values()))
        is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
        if torch.is_grad_enabled() and not (has_subclass or is_transformed):
            result = self._with_autograd(attention_with_dropout, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return self._plainly(func, *args, **kwargs)

    def _recorded(self, tensor: Tensor) -> Recorded:
        with torch._C.DisableTorchFunction():
            return Recorded(self._recorder, self._recorder.view_of(tensor))

    def _read_memory(self, func: Function, /, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if _is_subclass(tensor):
            return func(tensor, *args, **kwargs)
        return getattr(self._recorded(tensor), func.__name__)(*args, **kwargs)

    def _write_memory(self, func: Function, /, *_: Any, **__: Any) -> Any:
        raise effect(f"{func.__name__} works on a tensor's memory, and a traced tensor has none", "Use other ops.")

    def _truth(self, func: Function, /, tensor: Tensor) -> Any:
        if _is_subclass(tensor):
            return func(tensor)
        return self._recorder.truth(self._recorded(tensor), sys._getframe(2))

    def _view_or_copy(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        result, operand = self._plainly(func, *args, **kwargs), args[0] if args else kwargs["input"]
        if not isinstance(result, Recorded) or _is_subclass(operand) or torch._C._are_functorch_transforms_active():
            return result
        if result is operand:
            result = self._plainly(torch.ops.aten.alias.default, operand)
            operand.add_twin(result)
        with torch._C.DisableTorchFunction():
            result.seen = self._recorder.layouts.forked(self._recorder.view_of(operand), result.seen)
        return result

    def _from_data(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A list may hold tensors and computed numbers. On the meta device, the data itself would be lost."""
        if func is Tensor.new_tensor:
            func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype} | kwargs
        kwargs |= {"device": "cpu"}
        data = args[0] if args else None
        if isinstance(data, Tensor) or not any(isinstance(x, (Tensor, *SYMBOLS)) for x in leaves(data)):
            return self._plainly(func, *args, **kwargs)

        def build(part: Any) -> Tensor:
            if isinstance(part, list | tuple):
                return torch.stack([build(item) for item in part])
            return part.detach().reshape(()) if isinstance(part, Tensor) else torch.full((), part, device="cpu")

        result = build(data)
        return result.to(kwargs.get("dtype") or result.dtype, copy=True)

    def _assert(self, func: Function, /, condition: Tensor, message: str) -> None:
        torch._assert_async(condition, message)

    def _collective(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        from torch.distributed._functional_collectives import REDUCE_OP_TO_STR

        named = inspect.signature(func).bind(*args, **kwargs).arguments
        if named.get("async_op"):
            raise Refusal("unsupported-op", f"{func.__name__} cannot be traced with async_op. Leave that out.")
        reduction = {"op": REDUCE_OP_TO_STR[named["op"]]} if "op" in named else {}
        self._with_autograd(_collectives()[func], **named | reduction)  # They ask for the Python dispatcher.

    def _get_item(self, func: Function, /, tensor: Tensor, index: Any) -> Any:
        if isinstance(index, int) and index == 0 and (batch := self._packing.batch_of(tensor)):
            return self._plainly(torch.full, (), batch)
        return self._plainly(func, *self._selected(tensor, index))

    def _set_item(self, func: Function, /, tensor: Tensor, index: Any, value: Any) -> Any:
        if isinstance(value, SYMBOLS):
            value = torch.full((), value, dtype=tensor.dtype, device="cpu")  # type: ignore[call-overload]
        return self._plainly(func, *self._selected(tensor, index), value)

    def _selected(self, tensor: Tensor, index: Any) -> tuple[Tensor, Any]:
        """Applies the positions that are computed, which PyTorch's own indexing would ask the value of."""
        if is_mask(index) and index.ndim == 0:
            return tensor[None], index[None]
        items = [_with_numbers(item) for item in (index if isinstance(index, tuple) else [index])]
        if not any(map(_is_position, items)):
            return tensor, tuple(items) if isinstance(index, tuple) else items[0]
        widths = [0 if x is None or isinstance(x, bool | EllipsisType) else x.ndim if is_mask(x) else 1 for x in items]
        widths = [tensor.ndim - sum(widths) if x is ... else width for x, width in zip(items, widths, strict=True)]
        for at in reversed(range(len(items))):
            if _is_position(items[at]):
                position = items.pop(at)
                number: Any = position.item() if isinstance(position, Tensor) else position
                tensor = tensor.select(sum(widths[:at]), number)
        return tensor, tuple(items) or ...


def _is_subclass(tensor: Tensor) -> bool:
    return has_own_dispatch(type(tensor))


def _with_numbers(item: Any) -> Any:
    if not isinstance(item, slice):
        return item
    return slice(
        *(x.item() if isinstance(x, Tensor) and _is_position(x) else x for x in (item.start, item.stop, item.step))
    )


def _is_position(item: Any) -> bool:
    if isinstance(item, Tensor):
        is_batched = torch._C._functorch.is_functorch_wrapped_tensor(item)
        return item.ndim == 0 and not (is_batched or item.is_floating_point() or is_mask(item))
    return isinstance(item, torch.SymInt)


def _collectives() -> dict[Function, Function]:
    """The functional form of each collective of `torch.distributed`."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return {}
    from torch.distributed._functional_collectives import traceable_collective_remaps

    remaps: dict[Any, Any] = traceable_collective_remaps
    return remaps
