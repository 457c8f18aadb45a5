"""The tensors that a model is given while it is recorded."""

import operator
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ranvier.frontends.torch.recording.cells import View
from ranvier.frontends.torch.recording.refusals import effect
from ranvier.frontends.torch.recording.values import for_real

if TYPE_CHECKING:
    from ranvier.frontends.torch.recording.recorder import Recorder

Result = TypeVar("Result")

_CPU = torch.device("cpu")


class Recorded(Tensor):
    """Has a shape, strides and a type, but no memory. Nothing tells it from a real tensor but asking for its values.

    One that outlives its recording, in a cache that no audit can reach, has the values that the example gives it.
    """

    recorder: "Recorder"
    seen: View
    twins: "list[weakref.ref[Recorded]] | None" = None
    """The objects, this among them, that are one object in eager PyTorch."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, recorder: "Recorder", view: View) -> "Recorded":
        if torch.is_inference_mode_enabled():  # A view of a weight must be able to share its version counter.
            with torch.inference_mode(False):
                return Recorded(recorder, view)
        strides: Any
        if view.geometry:
            shape, strides, offset, dtype = view.geometry
        else:
            example = view.cell.value.meta["val"]
            shape, offset, dtype = example.shape, 0, example.dtype
            strides = example.stride() if example.layout is torch.strided else None
        tensor: Recorded = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=_CPU)
        torch._C._set_throw_on_mutable_data_ptr(tensor)
        tensor.recorder, tensor.seen = recorder, view
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(map(has_own_dispatch, types)):
            return NotImplemented  # Or the subclass would be handed the example's values, as constants.
        args, kwargs = pytree.tree_map_only(cls, _value_unrecorded, (args, kwargs or {}))
        return func(*args, **kwargs)

    def add_twin(self, other: "Recorded") -> None:
        self.twins = other.twins = self.twins or [weakref.ref(self)]
        self.twins.append(weakref.ref(other))

    def show(self, view: View) -> None:
        """Makes this very object another view, as `unsqueeze_` and an assignment to `.data` do."""
        if self.twins and view[:2] != self.seen[:2]:
            self.recorder.layouts.rely_on(self.seen)  # With other strides, they would not be one.
            for twin in (reference() for reference in self.twins):
                if twin is not None:
                    twin._show(view._replace(side=twin.seen.side))
        self._show(view)

    def _show(self, view: View) -> None:
        if view.geometry != self.seen.geometry or view.geometry is None:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                Tensor.data.__set__(self, Recorded(self.recorder, view))  # type: ignore[attr-defined]
        self.seen = view

    @property
    def data(self) -> Tensor:
        data: Tensor = Tensor.data.__get__(self)  # type: ignore[attr-defined]
        return data

    @data.setter
    def data(self, value: Tensor) -> None:
        self.recorder.assign_data(self, value)

    # PyTorch would look for the values in memory, sometimes with dispatch turned off.

    def tolist(self) -> Any:
        return self.recorder.to_list(self)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self.converted(lambda value: value.numpy(force=True).copy())
        array.flags.writeable = False  # A write would not reach the tensor.
        return array

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __bool__(self) -> bool:
        return self.recorder.truth(self, sys._getframe(1))

    def __int__(self) -> int:
        return self.converted(int)

    def __float__(self) -> float:
        return self.converted(float)

    def __complex__(self) -> complex:
        return self.converted(complex)

    def __index__(self) -> int:
        return self.converted(operator.index)

    def converted(self, convert: Callable[[Tensor], Result]) -> Result:
        value = self.recorder.required_value(self)
        with for_real():
            return convert(value)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<a {self.dtype} tensor of shape {list(self.shape)} that is being traced>"

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def data_ptr(self) -> Any:
        raise effect("it asks for a tensor's memory, and a traced tensor has none", "Use PyTorch's ops there.")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.data_ptr()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise effect("it saves a tensor, whose values are not known when tracing", "Return the tensor, and save that.")


def has_own_dispatch(kind: type[Tensor]) -> bool:
    return kind is not Recorded and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _value_unrecorded(tensor: Recorded) -> Any:
    """For an op that the recorder does not see. During a recording, its result would become a constant."""
    recorder = tensor.recorder
    if recorder.is_recording and recorder.value(tensor) is None:
        problem = "it computes where tracing cannot follow, as in another thread or with dispatch modes turned off"
        raise effect(problem, "Do that work in the thread that calls the model.")
    return recorder.example_value(tensor)
