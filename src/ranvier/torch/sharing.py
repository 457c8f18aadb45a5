"""Several traced calls of one model, over one copy of its weights and state."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ranvier import flags
from ranvier.base import files
from ranvier.options import Settings
from ranvier.runtime.package import Package
from ranvier.torch.calling.arguments import split_example
from ranvier.torch.capture import owner_of
from ranvier.torch.errors import InputValueError
from ranvier.torch.module import TracedModule
from ranvier.torch.runtime import Runtime
from ranvier.torch.script import is_free
from ranvier.torch.tracing import compile_call, config_of

Maker = Callable[[], tuple[Any, tuple[Sequence[Any], Mapping[str, Any]], Mapping[Tensor, int] | None]]
"""Gives a function, its example arguments and its aliases. It may build a model, which is dropped once compiled."""


class Example:
    """The arguments of one call: `Example("forward", tokens, use_cache=True)` calls that method of the model."""

    def __init__(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        self.method, self.args, self.kwargs = method, args, kwargs


def trace_module(
    model: nn.Module,
    inputs: Mapping[str, Any],
    *,
    compiler_args: str | Sequence[str] | None = None,
    compiler_workdir: files.StrPath | None = None,
) -> TracedModule:
    """Gives a module with one method for each key of `inputs`. They share the weights, and the state on the device.

    A value is the example inputs of the model's method of that name, or an `Example`, which names the method itself.
    Calling the module calls the first.
    """
    if not isinstance(model, nn.Module) or not isinstance(inputs, Mapping) or not inputs:
        raise InputValueError("wrong-inputs", "trace_module takes a module, and a dict of examples by method name.")

    def maker(name: str, given: Any) -> Maker:
        method = given.method if isinstance(given, Example) else name
        function = model if method == "forward" else getattr(model, method, None)
        if name != "forward" and not is_free(name):
            raise InputValueError("wrong-inputs", f"a traced module cannot have a method {name!r}. Use another name.")
        if owner_of(function) is not model:
            problem = f"{type(model).__name__} has no method {method}"
            raise InputValueError("wrong-inputs", f"{problem}. To name one, give Example(method, *arguments).")
        example = (given.args, given.kwargs) if isinstance(given, Example) else split_example(function, given)
        return lambda: (function, example, None)

    makers = {name: maker(name, inputs[name]) for name in sorted(inputs, key=lambda name: name != "forward")}
    runtimes = compile_together(makers, flags.parse(compiler_args), compiler_workdir)
    first, *others = (replace(runtime, name=name) for name, runtime in runtimes.items())
    return TracedModule.of(replace(first, others={other.name: other for other in others}), config_of(model))


def compile_together(
    makers: Mapping[str, Maker], settings: Settings, workdir: files.StrPath | None, *, share_state: bool = True
) -> dict[str, Runtime]:
    """Compiles each call as the entry point of its name.

    A tensor that any call changes is state in all. A call that took one as fixed is compiled again.
    """
    runtimes: dict[str, Runtime] = {}
    fixed: dict[str, set[str]] = {}

    def changed() -> set[str]:
        return {name for runtime in runtimes.values() for name in runtime.plans[0].state_types}

    def compile_one(name: str, shared: Collection[str]) -> None:
        function, example, aliases = makers[name]()
        folder = None if workdir is None else Path(workdir, name.replace("bucket_", "bucket-"))
        runtime = runtimes[name] = compile_call(function, example, settings, aliases, folder, shared=shared)
        owner, plan = owner_of(function), runtime.plans[0]
        buffers = () if owner is None else dict(owner.named_buffers())
        fixed[name] = {*plan.weight_types, *plan.constants, *buffers} - {*plan.state_types, *shared}
        # At once, so that one more copy of the weights is all that is ever held.
        Package.combine({key: each.packages[0] for key, each in runtimes.items()}, share_state=False)

    for name in makers:
        compile_one(name, changed())
    for name in makers:
        if not fixed[name].isdisjoint(changed()):
            compile_one(name, changed())
    Package.combine({name: runtime.packages[0] for name, runtime in runtimes.items()}, share_state=share_state)
    return runtimes
