"""`trace(..., verify=True)`: compares the compiled model with eager PyTorch."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ranvier.base.compare import relative_error, tolerance_for
from ranvier.base.dtypes import DType
from ranvier.base.torch_tensors import element_type, to_array
from ranvier.errors import InternalError, Notice
from ranvier.frontends.torch import SEED, Captured
from ranvier.torch import divergence
from ranvier.torch.calling.outputs import describe
from ranvier.torch.capture import owner_of
from ranvier.torch.runtime import Runtime

_CAST_TYPES = {"bf16": DType.BF16, "fp16": DType.F16, "tf32": DType.F16, "fp8_e4m3": DType.F8E4M3}


@contextmanager
def _state_kept(owner: nn.Module | None, state: Iterable[Tensor], runtime: Runtime) -> Iterator[None]:
    """The trial call must leave no trace, on the device or in the model."""
    on_device = [(package, package.read_state()) for package in runtime.packages]
    buffers = [(layer, dict(layer._buffers)) for layer in (() if owner is None else owner.modules())]
    values = [(tensor, tensor.detach().clone()) for tensor in state]
    try:
        yield
    finally:
        for package, arrays in on_device:
            package.write_state(arrays)
        for layer, held in buffers:
            layer._buffers.update(held)
        for tensor, value in values:
            tensor.data.copy_(value)


def _tolerance(runtime: Runtime, results: Sequence[Tensor]) -> float:
    types = [element_type(runtime.dtype), *(element_type(tensor.dtype) for tensor in results)]
    for package in runtime.packages:
        types += [dtype for _, dtype in package.weight_types.values()]
        types += [_CAST_TYPES[package.options.auto_cast_type]] if package.options.auto_cast != "none" else []
    return tolerance_for(types)


def verify(
    function: Any, example: tuple[Sequence[Any], Mapping[str, Any]], captured: Captured, runtime: Runtime
) -> None:
    if any(port.name == SEED for package in runtime.packages for port in package.inputs):
        warnings.warn("the model draws random numbers, so verify has nothing to compare it with.", Notice, stacklevel=4)
        return

    def fresh_example() -> Any:
        return pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), example)

    def run_eagerly() -> list[Tensor]:
        (args, kwargs), tensors = fresh_example(), list[Tensor]()
        describe(function(*args, **kwargs), tensors)
        return [tensor.clone() for tensor in tensors]

    owner = owner_of(function)
    trial = partial(_state_kept, owner, captured.state.values(), runtime)
    with trial(), torch.no_grad():
        expected = run_eagerly()
        actual = [tensor.clone() for tensor in replace(runtime).run(runtime.arguments.by_name(*fresh_example()))]
    tolerance = _tolerance(runtime, expected)
    errors = [relative_error(to_array(ours), to_array(theirs)) for ours, theirs in zip(actual, expected, strict=True)]
    if max(errors, default=0) <= tolerance:
        return
    lines = [
        f"output {errors.index(max(errors))} differs from eager PyTorch by {max(errors):.3g} of its largest value, and "
        f"at most {tolerance:.3g} is allowed. If the model is not this sensitive to rounding, please report it."
    ]
    if len(runtime.plans[0].steps) == 1 and not runtime.plans[0].writes:
        inputs = runtime.arguments.bind(runtime.arguments.by_name(*fresh_example()))
        returned = [tensor for index, tensor in enumerate(expected) if index not in runtime.plans[0].aliased]
        with trial(), torch.no_grad():
            lines.append(
                divergence.explain(captured, runtime.packages[0], inputs, returned, tolerance, owner, run_eagerly)
            )
    raise InternalError("mismatch", "\n".join(lines))
