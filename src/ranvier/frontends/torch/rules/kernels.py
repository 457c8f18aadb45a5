"""Hand-written NKI kernels. While a model is recorded, the call of one is the op `ranvier::kernel`."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ranvier.base.torch_tensors import element_type, to_array, to_tensor
from ranvier.errors import UnsupportedError
from ranvier.frontends.torch.registry import Call, require, rule
from ranvier.graph import build
from ranvier.graph.handwritten import Handwritten
from ranvier.graph.ir import Node

_ENTERS_AS = {torch.int64: torch.int32, torch.bool: torch.uint8}


def _known(key: str) -> Handwritten:
    from ranvier.frontends import nki

    return nki.known(key)


def _simulate(operands: Sequence[Tensor], key: str) -> list[Tensor]:
    from ranvier.frontends import nki

    return [to_tensor(x) for x in nki.simulate(_known(key), [to_array(x) for x in operands])]


def _examples(operands: Sequence[Tensor], key: str) -> list[Tensor]:
    return [operands[0].new_empty(x.shape, dtype=getattr(torch, x.dtype.value)) for x in _known(key).outputs]


def _refuse_gradient(context: Any, *_: Any) -> None:
    advice = "Call it from a torch.autograd.Function that has a backward, or detach its operands."
    raise UnsupportedError("no-gradient", f"an NKI kernel has no gradient of its own. {advice}")


_LIBRARY = torch.library.Library("ranvier", "FRAGMENT")
_LIBRARY.define("kernel(Tensor[] operands, str key) -> Tensor[]")
_LIBRARY.impl("kernel", _simulate, "CPU")
_LIBRARY.impl("kernel", _examples, "Meta")
torch.library.register_autograd("ranvier::kernel", _refuse_gradient, lib=_LIBRARY)


@rule(torch.ops.ranvier.kernel.default)
def kernel(call: Call, operands: Sequence[Node], key: str) -> list[Node]:
    return build.custom(_known(key), operands)


def recording_kernels() -> AbstractContextManager[None]:
    if not {"nki", "ranvier.sim.kernel"} & sys.modules.keys():
        return nullcontext()
    from ranvier.frontends import nki

    return nki.intercepting(_record)


def _record(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    from ranvier.frontends import nki

    def type_of(x: Tensor | np.ndarray[Any, Any]) -> Any:
        dtype = (x if isinstance(x, Tensor) else to_tensor(x)).dtype
        return tuple(x.shape), element_type(_ENTERS_AS.get(dtype, dtype))

    read, given = nki.read_call(function, args, kwargs, lambda x: isinstance(x, Tensor | np.ndarray), type_of)
    if read is None or not any(isinstance(x, Tensor) for x in given):
        return NotImplemented
    tensors = [x if isinstance(x, Tensor) else to_tensor(x) for x in given]
    outputs = torch.ops.ranvier.kernel(list(map(_entering, tensors)), read.kernel.key) if read.kernel.outputs else []
    for output, value in zip(read.kernel.outputs, outputs, strict=True):
        if output.operand is not None:
            tensors[output.operand].copy_(value)
    return read.deliver([*tensors, *outputs])


def _entering(x: Tensor) -> Tensor:
    if x.dtype is torch.int64:
        require(x == x.int(), "an int64 tensor enters a kernel as int32, and this one does not fit")
    return x.to(_ENTERS_AS.get(x.dtype, x.dtype))
