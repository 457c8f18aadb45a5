"""`trace(..., verify=True)`: compares two calls of the compiled model with eager PyTorch's, so that state counts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ranvier.base.compare import relative_error, tolerance_for
from ranvier.base.dtypes import DType
from ranvier.base.torch_tensors import element_type, to_array
from ranvier.errors import InputError, InternalError, notify
from ranvier.frontends.torch import Captured, has_values
from ranvier.torch import divergence
from ranvier.torch.calling.outputs import describe
from ranvier.torch.capture import Example, owner_of, subject_of
from ranvier.torch.runtime import Runtime

_CAST_TYPES = {"bf16": DType.BF16, "fp16": DType.F16, "tf32": DType.F16, "fp8_e4m3": DType.F8E4M3}


@contextmanager
def _state_kept(function: Any, example: Example, captured: Captured, runtime: Runtime) -> Iterator[None]:
    """The trial calls must leave no trace, on the device or in the model."""
    on_device = [(package, package.read_state()) for package in runtime.packages]
    snapshot = subject_of(function, example, runtime.arguments).snapshot()
    values = [(tensor, tensor.data, tensor.detach().clone()) for tensor in captured.state.values()]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for package, arrays in on_device:
            package.write_state(arrays)
        snapshot.restore()
        for tensor, memory, value in values:
            tensor.data = memory.copy_(value)


def _tolerance(runtime: Runtime, results: Sequence[Tensor]) -> float:
    types = [element_type(runtime.dtype), *(element_type(tensor.dtype) for tensor in results)]
    for package in runtime.packages:
        types += [dtype for _, dtype in package.weight_types.values()]
        types += [_CAST_TYPES[package.options.auto_cast_type]] if package.options.auto_cast != "none" else []
    return tolerance_for(types)


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, which the model may depend on."""
    is_dense = 0 not in tensor.stride()
    like = (
        torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype) if is_dense else torch.empty_like(tensor)
    )
    return like.copy_(tensor.detach())


def verify(function: Any, example: Example, captured: Captured, runtime: Runtime) -> None:
    if any(package.is_random for package in runtime.packages):
        notify("the model draws random numbers, so verify has nothing to compare it with.")
        return
    tensors = (*captured.weights.values(), *captured.state.values(), *pytree.tree_leaves(example))
    if not all(has_values(tensor) for tensor in tensors if isinstance(tensor, Tensor)):
        raise InputError("wrong-weights", "verify needs values, and the model or its example is on the meta device.")
    plan, arguments = runtime.plans[0], runtime.arguments
    state = {captured.names[node]: tensor for node, tensor in captured.state.items()}

    def fresh_example() -> Any:
        return pytree.tree_map_only(Tensor, _copy, example)

    def run_eagerly() -> list[Tensor]:
        """The outputs, and then the arguments that are written."""
        (args, kwargs), results = fresh_example(), list[Tensor]()
        given = arguments.bind(arguments.by_name(args, kwargs))
        describe(function(*args, **kwargs), results)
        results = [tensor.clone() for tensor in (*results, *(given[name] for name in plan.writes))]
        for index, (name, _) in plan.aliased.items():
            state[name].copy_(results[index])  # An aliased argument is the example's own tensor.
        return results

    def run_compiled(call: Example) -> list[Tensor]:
        given = arguments.by_name(*call)
        tensors, results = arguments.bind(given), replace(runtime).run(given)
        return [tensor.clone() for tensor in (*results, *(tensors[name] for name in plan.writes))]

    trial = partial(_state_kept, function, example, captured, runtime)
    with trial():
        calls = [(run_compiled(fresh_example()), run_eagerly()) for _ in range(2)]
    tolerance = _tolerance(runtime, calls[0][1])
    first, second = ([relative_error(*map(to_array, pair)) for pair in zip(*call, strict=True)] for call in calls)
    if max([*first, *second], default=0) <= tolerance:
        return
    errors, when = (first, "") if max(first) > tolerance else (second, " in the second call")
    lines = [
        f"output {errors.index(max(errors))} differs from eager PyTorch{when} by {max(errors):.3g} of its largest "
        f"value, and at most {tolerance:.3g} is allowed. If the model is not this sensitive to rounding, please "
        "report it."
    ]
    if errors is first and len(plan.steps) == 1 and not plan.writes:
        inputs = arguments.bind(arguments.by_name(*fresh_example()))
        returned = [tensor for index, tensor in enumerate(calls[0][1]) if index not in plan.aliased]
        with trial():
            owner = owner_of(function)
            lines.append(
                divergence.explain(captured, runtime.packages[0], inputs, returned, tolerance, owner, run_eagerly)
            )
    raise InternalError("mismatch", "\n".join(lines))
