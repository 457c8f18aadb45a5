"""A traced module has no backward pass. A gradient through it is an error, and is never cut short."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ranvier.torch.errors import InputRuntimeError

_ADVICE = 'For gradients use torch.compile(model, backend="ranvier") or compile_step. Otherwise .detach() the inputs.'


class _Untraceable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, outputs: Sequence[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise InputRuntimeError("no-gradient", f"a gradient cannot pass through a traced module. {_ADVICE}")


def check(tensors: Mapping[str, Tensor], written: Collection[str]) -> None:
    for name, tensor in tensors.items():
        if forward_ad.unpack_dual(tensor).tangent is not None or torch._C._functorch.is_functorch_wrapped_tensor(
            tensor
        ):
            problem = f"the argument {name} is inside a transformation such as grad, jvp or vmap"
        elif name in written and tensor.requires_grad and torch.is_grad_enabled():
            problem = f"the model writes the argument {name}, which requires a gradient"
        else:
            continue
        raise InputRuntimeError("no-gradient", f"{problem}, and a traced module has none. {_ADVICE}")


def guarded(outputs: list[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """`outputs`, which require a gradient if an input does, as they would in eager PyTorch."""
    needing = [tensor for tensor in inputs if tensor.requires_grad]
    if not (outputs and needing and torch.is_grad_enabled()):
        return outputs
    # An output that is a view could not be written in place afterwards.
    own = [x.clone() if x._is_view() else x for x in outputs]
    return list(_Untraceable.apply(own, *needing))  # type: ignore[no-untyped-call]
