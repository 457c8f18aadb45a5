"""State that stays on the device: the vendor's `input_output_aliases`, and the outputs that stand for it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ranvier.errors import InputError
from ranvier.frontends.torch import Captured, memory_of


class DeviceTensor(Tensor):
    """An output that is aliased to state. It is read from the device each time that it is used, and not before."""

    read: partial[Tensor]

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, read: partial[Tensor]) -> "DeviceTensor":
        tensor: DeviceTensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype)
        tensor.read = read
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) in (Tensor.shape, Tensor.dtype):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = pytree.tree_map_only(cls, lambda tensor: tensor.read(), (args, kwargs or {}))
        return func(*args, **kwargs)


def with_aliases(
    captured: Captured, aliases: Mapping[Tensor, int], inputs: Sequence[Tensor]
) -> tuple[Captured, dict[int, str]]:
    """Makes state of each key, with the output of that index as its new value. Also gives each such output's state."""
    known = {
        **dict(zip(captured.inputs, inputs, strict=True)),
        **captured.weights,
        **captured.constants,
        **captured.state,
    }
    state, updates, aliased = dict(captured.state), dict(captured.updates), {}
    for tensor, index in aliases.items():
        found = [node for node in known if isinstance(tensor, Tensor) and memory_of(known[node]) == memory_of(tensor)]
        if not found:
            problem = "a key of input_output_aliases is neither an example input nor a parameter or buffer of the model"
            raise InputError("wrong-state", f"{problem}. Use the very tensor that the model holds.")
        old = max(found, key=lambda node: (known[node] is tensor, len(node.users)))
        name = captured.names[old]
        if not isinstance(index, int) or not 0 <= index < len(captured.outputs) or index in aliased:
            problem = f"{name} is aliased to output {index!r}, and the model returns {len(captured.outputs)} tensors"
            raise InputError("wrong-state", f"{problem}. Give each state an output of its own, counting from 0.")
        new = captured.outputs[index].meta["val"]
        if (new.shape, new.dtype) != (tensor.shape, tensor.dtype):
            problem = (
                f"{name} is {tensor.dtype}{list(tensor.shape)}, but output {index} is {new.dtype}{list(new.shape)}"
            )
            raise InputError("wrong-state", f"{problem}. State must keep its shape and type.")
        state[old], updates[old], aliased[index] = tensor, captured.outputs[index], name
    changed = replace(
        captured,
        inputs=[node for node in captured.inputs if node not in state],
        outputs=[node for index, node in enumerate(captured.outputs) if index not in aliased],
        weights={node: tensor for node, tensor in captured.weights.items() if node not in state},
        constants={node: tensor for node, tensor in captured.constants.items() if node not in state},
        state=state,
        updates=updates,
    )
    return changed, aliased
