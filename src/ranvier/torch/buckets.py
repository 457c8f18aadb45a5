"""One module that holds a model traced at several shapes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ranvier import flags
from ranvier.base import files
from ranvier.base.torch_tensors import to_array
from ranvier.torch import batching
from ranvier.torch.calling.arguments import split_example
from ranvier.torch.calling.outputs import without_classes
from ranvier.torch.errors import InputTypeError, InputValueError
from ranvier.torch.module import TracedModule
from ranvier.torch.runtime import Buckets, Runtime
from ranvier.torch.sharing import Maker, compile_together
from ranvier.torch.tracing import config_of


class BucketModelConfig:
    """`bucket_kernel()` gives a scripted function from a list of tensors to the padded tensors and a bucket's index.

    State of one name is shared by all buckets. If its shape differs between them, `shared_state_buffer` holds it whole,
    and `shared_state_buffer_preprocessor()` gives a scripted `(shapes, states, index) -> views of the states`.
    """

    def __init__(
        self,
        bucket_kernel: Callable[[], Any],
        *ignored: Any,
        shared_state_buffer: Sequence[Tensor] | None = None,
        shared_state_buffer_preprocessor: Callable[[], Any] | None = None,
        func_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        if ignored:
            raise InputTypeError("bad-option", "BucketModelConfig takes only the kernel by position. Name the rest.")
        self.bucket_kernel = bucket_kernel
        self.shared_state_buffer = shared_state_buffer
        self.shared_state_buffer_preprocessor = shared_state_buffer_preprocessor
        self.func_kwargs = func_kwargs


def _scripted(factory: Callable[[], Any]) -> Any:
    return torch.jit.script(factory())


def _state_in_order(runtime: Runtime) -> dict[str, list[int]]:
    """The shape of each state tensor: aliased ones in the order of their outputs, or else the model's buffers."""
    shapes = {port.name: list(port.shape) for package in runtime.packages for port in package.state}
    return {name: shapes[name] for _, (name, _) in sorted(runtime.plans[0].aliased.items())} or shapes


def bucket_model_trace(
    func: Callable[..., Any],
    example_inputs: Sequence[Any],
    bucket_config: BucketModelConfig,
    compiler_workdir: files.StrPath | None = None,
    compiler_args: str | Sequence[str] | None = None,
) -> TracedModule:
    """`func` makes `(model, input_output_aliases)`, and `example_inputs` has one entry for each bucket."""
    settings, options = flags.parse(compiler_args), bucket_config.func_kwargs or {}
    options = [options] * len(example_inputs) if isinstance(options, Mapping) else options
    if not isinstance(example_inputs, list) or not example_inputs or len(options) != len(example_inputs):
        problem = "example_inputs must be a list with one entry for each bucket"
        raise InputValueError("wrong-inputs", f"{problem}, and so must func_kwargs if it is a list.")
    kernel, configs = _scripted(bucket_config.bucket_kernel), []

    def maker(inputs: Any, keywords: Mapping[str, Any]) -> Maker:
        def make() -> Any:
            made = func(**keywords)
            model, aliases = made if isinstance(made, tuple) else (made, None)
            configs.append(config_of(model))
            return model, split_example(model, inputs), aliases

        return make

    makers = {f"bucket_{index}": maker(*pair) for index, pair in enumerate(zip(example_inputs, options, strict=True))}
    is_cut = bucket_config.shared_state_buffer_preprocessor is not None
    runtimes = list(compile_together(makers, settings, compiler_workdir, share_state=not is_cut).values())
    first = runtimes[0]
    for index, other in enumerate(runtimes):
        if (other.arguments, without_classes(other.layout)) != (first.arguments, without_classes(first.layout)):
            problem = f"bucket {index} takes or returns another structure than bucket 0"
            raise InputValueError("wrong-inputs", f"{problem}. Buckets may differ only in the shapes of their tensors.")
    states = list(map(_state_in_order, runtimes))
    shared = [tensor.detach().clone() for tensor in bucket_config.shared_state_buffer or ()]
    if shared and any(len(state) != len(shared) for state in states):
        problem = f"shared_state_buffer has {len(shared)} tensors, and the buckets have {list(map(len, states))}"
        raise InputValueError("wrong-state", f"{problem}. Give one for each entry of input_output_aliases.")
    factory = bucket_config.shared_state_buffer_preprocessor if states[0] else None
    if factory and not shared:
        problem = "shared_state_buffer_preprocessor has nothing to cut"
        raise InputValueError("wrong-state", f"{problem}. Give the whole state as shared_state_buffer.")
    shapes = [list(state.values()) for state in states]
    buckets = Buckets(
        kernel, factory and _scripted(factory), shared if factory else [], list(map(list, states)), shapes
    )
    plans = [plan for runtime in runtimes for plan in runtime.plans]
    runtime = replace(first, plans=plans, batching=batching.common([x.batching for x in runtimes]), buckets=buckets)
    if shared and not factory:
        for name, tensor in zip(states[0], shared, strict=True):
            plans[0].state[name].write_state({name: to_array(tensor)})
    return TracedModule.of(runtime, configs[-1])
