"""What a step leaves in `.grad`. The gradients themselves last only while the device runs the step."""

from typing import Any

import torch
from torch import Tensor

from ranvier.errors import InputError

aten = torch.ops.aten


class GradientNotKept(Tensor):
    """It can be cleared, as by `zero_grad`. Any other use is an error, where `None` would pass for no gradient."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, like: Tensor) -> "GradientNotKept":
        cpu = torch.device("cpu")
        tensor: GradientNotKept = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=cpu)
        torch._C._set_throw_on_mutable_data_ptr(tensor)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is aten.zero_.default:
            return args[0]
        if func is aten.detach.default:
            return GradientNotKept(args[0])
        raise InputError(
            "wrong-state",
            "a compiled step's gradients do not leave the device. Use them inside the step, or return them from it. "
            "Before using the model in another way, call model.zero_grad().",
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<a gradient that the compiled step did not keep>"
