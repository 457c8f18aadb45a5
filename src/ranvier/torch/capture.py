"""Hands a call of a module or function to the recorder, as flat tensors."""

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ranvier.errors import InputError, UnsupportedError
from ranvier.frontends.torch import Captured, Subject, record
from ranvier.torch.calling.arguments import Arguments
from ranvier.torch.calling.outputs import Layout, describe

Example = tuple[Sequence[Any], Mapping[str, Any]]

_PLACEHOLDERS_TRIED = 4
"""Each costs up to two more recordings."""


@dataclass(frozen=True, slots=True)
class Capture:
    graph: Captured
    arguments: Arguments
    layout: Layout
    function: Callable[..., Any]
    """What was recorded: the user's function, perhaps behind a conversion of its inputs."""
    work: Hashable
    """Equal for two captures that compute and return the same."""


def owner_of(function: Any) -> nn.Module | None:
    """The module that holds the weights of `function`: itself, its `self`, or the modules that it refers to."""
    if isinstance(function, nn.Module):
        return function
    if isinstance(function, functools.partial):
        scope = {"function": owner_of(function.func), **function.keywords}
        scope |= {f"argument_{index}": value for index, value in enumerate(function.args)}
        scope = {name: owner_of(value) if inspect.isroutine(value) else value for name, value in scope.items()}
    elif inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        scope = {**variables.globals, **variables.nonlocals}
    else:
        holder = getattr(function, "__self__", function)
        scope = {"self": holder} if isinstance(holder, nn.Module) else dict(getattr(holder, "__dict__", {}))
    modules = {name: value for name, value in scope.items() if isinstance(value, nn.Module)}
    if len(modules) <= 1:
        return next(iter(modules.values()), None)
    holder = nn.Module()
    holder._modules.update(modules)
    return holder


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def require_plain(tensors: Sequence[Tensor]) -> None:
    if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in tensors):
        raise UnsupportedError("unsupported-type", "an input is sparse or nested. Make it a plain tensor.")


def subject_of(function: Callable[..., Any], example: Example, arguments: Arguments) -> Subject:
    """Its description of a result is a `Layout`."""
    given = arguments.by_name(*example)
    paths, structure = pytree.tree_flatten_with_path(given)
    leaves = [leaf for _, leaf in paths]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    require_plain(tensors)

    def call(stand_ins: list[Tensor]) -> tuple[list[Tensor], Layout]:
        supply = iter(stand_ins)
        filled = structure.unflatten([next(supply) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
        before = {name: pytree.tree_flatten(value) for name, value in filled.items()}
        values = list(filled.values())
        result = function(*values[: len(example[0])], **{name: filled[name] for name in example[1]})
        for name, value in filled.items():
            if value is not result and not _is_unchanged(value, *before[name]):
                problem = f"cannot trace {name_of(function)}: it changes the items of its argument {name}"
                raise UnsupportedError("untraceable-effect", f"{problem}. Pass it a copy, or return the argument.")
        results: list[Tensor] = []
        return results, describe(result, results)

    others = {str(path[0].key) + pytree.keystr(path[1:]): leaf for path, leaf in paths if not isinstance(leaf, Tensor)}  # type: ignore[attr-defined]
    return Subject(
        name=name_of(function),
        call=call,
        inputs=dict(zip(arguments.tensors, tensors, strict=True)),
        function=function,
        owner=owner_of(function),
        arguments=others,
    )


def _is_unchanged(value: Any, leaves: Sequence[Any], structure: pytree.TreeSpec) -> bool:
    now, shape = pytree.tree_flatten(value)
    return shape == structure and all(new is old for new, old in zip(now, leaves, strict=True))


def _with_float32_inputs(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """NumPy and many preprocessors make float64, which a float32 model refuses."""
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.float() if x.dtype is torch.float64 else x, (args, kwargs))
    return function(*args, **kwargs)


def capture(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    state: Collection[Tensor] = (),
) -> Capture:
    """`state` has the tensors that will change between calls, although the model does not write them."""
    if not callable(function):
        raise InputError("trace-failed", f"cannot trace a {type(function).__name__}. Give a module or a function.")
    example = (tuple(args), dict(kwargs or {}))
    arguments = Arguments.of(function, *example)
    subject, callee = replace(subject_of(function, example, arguments), changing=state), function
    with torch.no_grad():
        try:
            recording = record(subject)
        except InputError as error:
            if error.code != "trace-failed" or all(x.dtype is not torch.float64 for x in subject.inputs.values()):
                raise
            callee = functools.partial(_with_float32_inputs, function)
            recording = record(replace(subject, call=subject_of(callee, example, arguments).call))
    recording.notify_of_training_mode()
    return Capture(recording.graph, arguments, recording.description, callee, _work(recording))


def _work(recording: Any) -> Hashable:
    return recording.summary[0], repr(recording.description)


def with_placeholders(call: Capture, example: Example, state: Collection[Tensor]) -> Arguments:
    """Finds what may stand for the arguments whose values no op reads.

    Their shapes may still count, so the model is recorded again with each placeholder, and must do the same work.
    """
    given = call.arguments.by_name(*example)
    changed = {*call.graph.updates, *call.graph.reshaped}
    never_read = {call.graph.names[node] for node in call.graph.inputs if not node.users and node not in changed}
    unread = [name for name, x in given.items() if name in never_read and not any(x is each for each in state)]

    def does_the_same(placeholders: Mapping[str, Tensor | None]) -> bool:
        values = list({**given, **placeholders}.values())
        other = values[: len(example[0])], dict(zip(example[1], values[len(example[0]) :], strict=True))
        subject = subject_of(call.function, other, Arguments.of(call.function, *other))
        try:
            with torch.no_grad():
                return _work(record(replace(subject, changing=state))) == call.work
        except InputError:
            return False

    if not unread or does_the_same(dict.fromkeys(unread)):
        return replace(call.arguments, ignored=tuple(unread))
    found: dict[str, Tensor | None] = {}
    for name in unread[:_PLACEHOLDERS_TRIED]:
        if len(unread) > 1 and does_the_same(found | {name: None}):
            found[name] = None
        elif given[name].ndim > 1 and does_the_same(found | {name: (thin := given[name][..., :1].clone())}):
            found[name] = thin
    ignored = tuple(name for name, placeholder in found.items() if placeholder is None)
    return replace(call.arguments, ignored=ignored, thin=tuple(name for name in found if name not in ignored))
