"""`trace`: from a model and example inputs to a module that runs its package."""

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from ranvier import flags
from ranvier.base import files
from ranvier.errors import notify
from ranvier.frontends.torch import Captured
from ranvier.options import Settings
from ranvier.torch import partition, verification
from ranvier.torch.batching import batching_for
from ranvier.torch.calling.arguments import Arguments, split_example
from ranvier.torch.capture import capture, owner_of, with_placeholders
from ranvier.torch.errors import InputTypeError
from ranvier.torch.module import TracedModule
from ranvier.torch.outline import Outline
from ranvier.torch.partition import PartitionerConfig
from ranvier.torch.runtime import Runtime
from ranvier.torch.state import held_by, with_aliases, with_shared

Placer = Callable[[Captured], Mapping[fx.Node, int]]
"""Gives each call its turn, as `partition.phases` does."""

_WITHOUT_EFFECT = frozenset({"strict", "check_trace", "check_tolerance", "verbose"})
"""Keywords that scripts bring along from `torch.jit.trace` and Inf1. None can change a result."""


def trace(
    func: Callable[..., Any] | None = None,
    example_inputs: Any = (),
    *ignored: Any,
    example_kwargs: Mapping[str, Any] | None = None,
    input_output_aliases: Mapping[Tensor, int] | None = None,
    compiler_workdir: files.StrPath | None = None,
    compiler_args: str | Sequence[str] | None = None,
    partitioner_config: PartitionerConfig | None = None,
    inline_weights_to_neff: bool = True,
    cpu_backend: bool = False,
    verify: bool = False,
    **unknown: Any,
) -> TracedModule:
    """Compiles a module or function for the shapes and types of the example inputs.

    Arguments that are not tensors are frozen. Buffers that the model changes stay on the device between calls. With
    `verify`, the result is compared with eager PyTorch's on the example. `inline_weights_to_neff` and `cpu_backend`
    change nothing, because weights can always be replaced and compiling never needs a device.
    """
    func = unknown.pop("model", None) if func is None else func
    check_unused(ignored, unknown, _WITHOUT_EFFECT)
    place: Placer | None = None
    if config := partitioner_config:
        more = dict(config.trace_kwargs or {})
        compiler_args = more.pop("compiler_args", compiler_args)
        compiler_workdir = more.pop("compiler_workdir", compiler_workdir)
        check_unused((), more, {*_WITHOUT_EFFECT, "inline_weights_to_neff", "cpu_backend"})

        def place(captured: Captured) -> Mapping[fx.Node, int]:
            phase = partition.phases(captured, partition.host_ops(captured, config))
            partition.check_limits(phase, config)
            return phase

    example = split_example(func, example_inputs, example_kwargs)
    if ignored and func and Arguments.of(func, *example).positional > len(example[0]):
        problem = f"the model could take {ignored[0]!r}, but it is not among the example inputs"
        raise InputTypeError("bad-option", f"{problem}. Put the example inputs in one tuple, and name the options.")
    settings = flags.parse(compiler_args)
    return module_for(
        func, compile_call(func, example, settings, input_output_aliases, compiler_workdir, place, verify)
    )


def check_unused(positional: Sequence[Any], keywords: Collection[str], harmless: Collection[str]) -> None:
    """The vendor's `trace` drops what it does not know. A dropped input or option would change the result."""
    if not all(isinstance(value, str | None) for value in positional):
        problem = f"trace takes two positional arguments, and got {2 + len(positional)}"
        raise InputTypeError("bad-option", f"{problem}. Put the example inputs in one tuple, and name the options.")
    if unknown := [name for name in keywords if name not in harmless]:
        similar = difflib.get_close_matches(unknown[0], inspect.signature(trace).parameters, 1)
        advice = f" Did you mean {similar[0]}?" if similar else ""
        raise InputTypeError("bad-option", f"trace has no argument {unknown[0]}.{advice}")
    if any(isinstance(value, str) and value.startswith("-") for value in positional):
        raise InputTypeError("bad-option", "trace takes the compiler's flags only by name, as compiler_args.")
    if positional:
        notify(f"trace takes two positional arguments, and ignores the other {len(positional)}. Pass options by name.")
    if keywords:
        notify(f"these arguments of trace have no effect: {', '.join(keywords)}.")


def compile_call(
    function: Any,
    example: tuple[Sequence[Any], Mapping[str, Any]],
    settings: Settings,
    aliases: Mapping[Tensor, int] | None = None,
    workdir: files.StrPath | None = None,
    place: Placer | None = None,
    verify: bool = False,
    shared: Collection[str] = (),
) -> Runtime:
    """`shared` names the tensors that other calls of the model change."""
    changing = [tensor for name in shared if isinstance(tensor := held_by(owner_of(function), name), Tensor)]
    call = capture(function, *example, state=[*(aliases or ()), *changing])
    inputs = [leaf for leaf in pytree.tree_leaves(example) if isinstance(leaf, Tensor)]
    captured, aliased = with_aliases(call.graph, aliases or {}, inputs)
    captured = with_shared(captured, shared)
    phase = place(captured) if place else {}
    partition.announce(captured, phase)
    if workdir is not None:
        with files.writing(workdir):
            Path(workdir).mkdir(parents=True, exist_ok=True)
        settings = replace(settings, logfile=settings.logfile or Path(workdir, "log-neuron-cc.txt"))
    plan = partition.compile_plan(captured, settings, phase)
    for index, package in enumerate(plan.packages if workdir is not None else ()):
        package.save(Path(workdir or "", f"graph-{index}.rvr" if index else "graph.rvr"))
    types = [(tuple(node.meta["val"].shape), node.meta["val"].dtype) for node in call.graph.outputs]
    floats = [x.dtype for x in (*captured.weights.values(), *inputs) if x.is_floating_point()]
    own_type = getattr(owner_of(function), "dtype", None)
    runtime = Runtime(
        with_placeholders(call, example, [*(aliases or ()), *changing]),
        call.layout,
        [replace(plan, aliased={index: (name, types[index]) for index, name in aliased.items()})],
        batching_for(captured, call.function, example),
        dtype=own_type if isinstance(own_type, torch.dtype) else next(iter(floats), torch.float32),
    )
    if verify:
        verification.verify(call.function, example, captured, runtime)
    return runtime


def module_for(function: Any, runtime: Runtime) -> TracedModule:
    outline = Outline(function) if isinstance(function, torch.nn.Module) else None
    return TracedModule.of(runtime, config_of(function), outline)


def config_of(function: Any) -> Any:
    return getattr(owner_of(function), "config", None)
