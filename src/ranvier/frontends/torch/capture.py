"""Runs `torch.export` on a module or function, and explains its failures."""

import functools
import inspect
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from io import StringIO
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound
from torch.utils import _pytree as pytree

from ranvier.errors import Error, InputError, Notice, UnsupportedError
from ranvier.frontends.torch.arguments import Arguments
from ranvier.frontends.torch.captured import Captured
from ranvier.frontends.torch.decompose import by_schema
from ranvier.frontends.torch.loose import UndoWrites, assignments_undone, constants_as_buffers, paths_in
from ranvier.frontends.torch.outputs import Layout, describe
from ranvier.frontends.torch.sources import RecordLines, place_of, source_of

_ROOT = "model"
_NEEDS_VALUES = (GuardOnDataDependentSymNode, DataDependentOutputException)
_NEEDS_SHAPES = (PendingUnbackedSymbolNotFound, DynamicOutputShapeException)


@dataclass(frozen=True, slots=True)
class Capture:
    graph: Captured
    arguments: Arguments
    layout: Layout
    function: Callable[..., Any]
    """What was exported: the user's function, perhaps behind a conversion of its inputs."""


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


class _Flat(nn.Module):
    """Calls `function` with the example's arguments, in which the tensors are replaced by its own."""

    def __init__(self, function: Callable[..., Any], example: Any, run: Callable[[Any], Any] | None) -> None:
        super().__init__()
        self.model = owner_of(function)
        leaves, structure = pytree.tree_flatten(example)
        slots = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        frozen = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        is_module = function is self.model

        def call(model: Any, tensors: Sequence[torch.Tensor]) -> Any:
            filled = list(frozen)
            for slot, tensor in zip(slots, tensors, strict=True):
                filled[slot] = tensor
            args, kwargs = pytree.tree_unflatten(filled, structure)
            callee = model if is_module else function
            return run(lambda: callee(*args, **kwargs)) if run else callee(*args, **kwargs)

        self.call = call

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.call(self.model, tensors)


def example_tensors(example: Any) -> tuple[torch.Tensor, ...]:
    """Copies, because export would merge two arguments that are the same tensor, and would keep their strides."""
    tensors = [leaf for leaf in pytree.tree_leaves(example) if isinstance(leaf, torch.Tensor)]
    if any(tensor.layout is not torch.strided for tensor in tensors):
        raise UnsupportedError("unsupported-type", "an example input is sparse. Convert it with .to_dense().")
    return tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors)


def _export(function: Callable[..., Any], example: Any) -> tuple[ExportedProgram, Layout]:
    layouts: list[Layout] = []

    writes = UndoWrites()

    def run(call: Callable[[], Any]) -> list[torch.Tensor]:
        tensors: list[torch.Tensor] = []
        with RecordLines(), writes:
            result = call()
        layouts.append(describe(result, tensors))
        return tensors

    try:
        return torch.export.export(_Flat(function, example, run), example_tensors(example), strict=False), layouts[-1]
    finally:
        writes.restore()


def _export_strictly(function: Callable[..., Any], example: Any) -> tuple[ExportedProgram, Layout]:
    """Dynamo drops side effects, so the result's structure is read from the program."""
    program = torch.export.export(_Flat(function, example, None), example_tensors(example), strict=True)
    leaves = [getattr(spec.arg, "value", torch.empty(0)) for spec in program.graph_signature.output_specs]
    return program, describe(pytree.tree_unflatten(leaves, program.call_spec.out_spec), [])


@contextmanager
def quietly() -> Iterator[None]:
    """Export prints whole graphs when it fails, and warns of its own deprecated internals."""
    logger = logging.getLogger("torch")
    disabled = logger.manager.disable
    logging.disable(logging.ERROR)
    try:
        with redirect_stderr(StringIO()), warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=FutureWarning)
            warnings.filterwarnings("ignore", category=DeprecationWarning)
            yield
    finally:
        logging.disable(disabled)


def functional(program: ExportedProgram) -> ExportedProgram:
    """Without in-place ops. Nothing else is decomposed: lowering does that on demand."""
    constants_as_buffers(program)
    with quietly():
        return program.run_decompositions({})


def warn_of_training_mode(program: ExportedProgram, root: str = "") -> None:
    for node in program.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if schema is None:
            continue
        positional, _ = by_schema(node.target, node.args, dict(node.kwargs))
        given = {argument.name: value for argument, value in zip(schema.arguments, positional, strict=False)}
        drops = given.get("dropout_p") or (given.get("train") and (given.get("p") or given.get("dropout")))
        if drops or (given.get("training") and given.get("running_mean")):
            effect = "drop values at random" if drops else "use the batch's own statistics"
            message = f"{source_of(node, root)} is in training mode, so each call will {effect}."
            warnings.warn(f"{message} For inference, call model.eval() first.", Notice, stacklevel=4)
            return


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _explain(error: Exception, function: Any) -> Error:
    file, line = place_of(error)
    place = f"{_name(function)} at {file}:{line}" if file else _name(function)
    if isinstance(error, _NEEDS_VALUES) or ".numpy()" in str(error):
        return UnsupportedError(
            "data-dependent",
            f"cannot trace {place}: a branch, loop or shape there depends on a tensor's values, which are not known "
            "when tracing. Use torch.where, torch.cond or torch.while_loop, or move that step out of the model.",
        )
    if isinstance(error, _NEEDS_SHAPES):
        return UnsupportedError(
            "dynamic-shape",
            f"cannot trace {place}: a shape or position depends on a tensor's values, and every shape must be known "
            "when tracing. Keep the full size and mask with torch.where, or move that step out of the model.",
        )
    cause = str(error).strip().partition("\n")[0]
    return InputError(
        "trace-failed",
        f"cannot trace {place}: {type(error).__name__}: {cause}\n"
        "Check that the model runs on the example inputs, and that torch.export.export accepts it.",
    )


def _with_float32_inputs(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """NumPy and many preprocessors make float64, which a float32 model refuses. The chip narrows it in any case."""
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda x: x.float() if x.dtype is torch.float64 else x, (args, kwargs)
    )
    return function(*args, **kwargs)


def _with_paths(graph: Captured, function: Any) -> Captured:
    stored = {**graph.weights, **graph.state}
    unnamed = {
        node: tensor for node, tensor in stored.items() if re.search(r"^L__|lifted_tensor_\d+$", graph.names[node])
    }
    paths = paths_in(owner_of(function)) if unnamed else {}
    return replace(graph, names={**graph.names, **{n: paths.get(id(x), graph.names[n]) for n, x in unnamed.items()}})


def capture(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Capture:
    """Tries non-strict export, and then strict export. If both fail, the first failure is the one explained."""
    if not callable(function):
        raise InputError("trace-failed", f"cannot trace a {type(function).__name__}. Give a module or a function.")
    example = (tuple(args), dict(kwargs or {}))
    arguments = Arguments.of(function.forward if isinstance(function, nn.Module) else function, *example)
    failures: list[Exception] = []
    attempts = [(_export, function), (_export_strictly, function)]
    if any(getattr(leaf, "dtype", None) is torch.float64 for leaf in pytree.tree_leaves(example)):
        attempts.insert(1, (_export, functools.partial(_with_float32_inputs, function)))
    for export, callee in attempts:
        try:
            with torch.no_grad():
                with assignments_undone(owner_of(function)), quietly():
                    program, layout = export(callee, example)
                graph = Captured.of(functional(program), _name(function), _ROOT, arguments.tensors)
        except Error:
            raise
        except Exception as error:
            failures.append(error)
        else:
            warn_of_training_mode(program, _ROOT)
            return Capture(_with_paths(graph, function), arguments, layout, callee)
    raise _explain(failures[0], function) from failures[0]
