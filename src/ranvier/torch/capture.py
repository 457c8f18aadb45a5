"""Runs `torch.export` on a module or function, and explains its failures."""

import functools
import inspect
import logging
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, replace
from io import StringIO
from types import EllipsisType
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound
from torch.jit._fuser import optimized_execution
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ranvier.errors import Error, InputError, Notice, UnsupportedError
from ranvier.frontends.torch.captured import Captured
from ranvier.frontends.torch.decompose import by_schema
from ranvier.frontends.torch.known import KnownNumbers, KnownShapes
from ranvier.frontends.torch.loose import (
    BufferAssignments,
    UndoWrites,
    assignments_undone,
    constants_as_buffers,
    memory_of,
    paths_in,
)
from ranvier.frontends.torch.sources import RecordLines, place_of, source_of
from ranvier.torch.calling.arguments import Arguments
from ranvier.torch.calling.outputs import Layout, describe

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
        owner = owner_of(function)
        # Export cannot enter a TorchScript module, but sees the ops of one that it does not know to be there.
        is_scripted = owner is not None and any(isinstance(x, torch.jit.ScriptModule) for x in owner.modules())
        self.model = None if is_scripted else owner
        leaves, structure = pytree.tree_flatten(example)
        slots = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        frozen = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        is_module = function is self.model
        if isinstance(function, torch.jit.ScriptModule):
            function = function._c._get_method("forward")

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


class _WritesAtComputedPositions(TorchFunctionMode):
    """Export traces `x[i]` for a scalar tensor `i`, but not `x[i] = y`, which is how a cache is written."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling() and func is torch.Tensor.__setitem__:
            x, index, value = args
            items = index if isinstance(index, tuple) else (index,)
            computed = [item for item in items if not isinstance(item, int | slice | EllipsisType | None)]
            if computed and all(map(_is_position, computed)):
                part = x[index]
                return part.copy_(value) if isinstance(value, torch.Tensor) else part.fill_(value)
        return func(*args, **(kwargs or {}))


def _is_position(item: Any) -> bool:
    is_tensor = isinstance(item, torch.Tensor)
    return item.ndim == 0 and item.dtype in (torch.int32, torch.int64) if is_tensor else isinstance(item, torch.SymInt)


def example_tensors(example: Any) -> tuple[torch.Tensor, ...]:
    """Copies, because export would merge two arguments that are the same tensor, and would keep their strides."""
    tensors = [leaf for leaf in pytree.tree_leaves(example) if isinstance(leaf, torch.Tensor)]
    if any(tensor.layout is not torch.strided for tensor in tensors):
        raise UnsupportedError("unsupported-type", "an example input is sparse. Convert it with .to_dense().")
    return tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors)


def _export(
    function: Callable[..., Any], example: Any, numbers: KnownNumbers | None = None
) -> tuple[ExportedProgram, Layout]:
    layouts: list[Layout] = []
    writes = UndoWrites()

    def run(call: Callable[[], Any]) -> list[torch.Tensor]:
        tensors: list[torch.Tensor] = []
        buffers = BufferAssignments(owner_of(function))
        with RecordLines(), writes, _WritesAtComputedPositions(), optimized_execution(False), ExitStack() as stack:
            for mode in (numbers, KnownShapes(numbers)) if numbers else ():
                stack.enter_context(mode)
            layouts.append(describe(call(), tensors))
            return buffers.write_in_place(tensors)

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
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with redirect_stderr(StringIO()), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", r"The tensor attributes? \S+\._flat_weights\[")  # From every nn.RNNBase.
            yield
    finally:
        logging.disable(disabled)
    for warning in {str(warning.message): warning for warning in caught}.values():
        if not issubclass(warning.category, FutureWarning | DeprecationWarning):
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def functional(program: ExportedProgram) -> ExportedProgram:
    """Without in-place ops. Nothing else is decomposed: lowering does that on demand."""
    constants_as_buffers(program)
    with quietly():
        result: ExportedProgram = program.run_decompositions({})
    return result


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


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def explain_failure(error: Exception, function: Any) -> Error:
    file, line = place_of(error)
    place = f"{name_of(function)} at {file}:{line}" if file else name_of(function)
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


def _with_paths(graph: Captured, owner: nn.Module | None) -> Captured:
    """Names by attribute path the tensors that export met without a name. Those in the state dict are weights."""
    stored = {**graph.weights, **graph.constants, **graph.state}
    unnamed = {node: x for node, x in stored.items() if re.search(r"^L__|lifted_tensor_\d+$", graph.names[node])}
    if owner is None or not unnamed:
        return graph
    paths, saved = paths_in(owner), owner.state_dict()
    found = {node: paths[memory_of(tensor)] for node, tensor in unnamed.items() if memory_of(tensor) in paths}
    weights = {node: tensor for node, tensor in graph.constants.items() if found.get(node) in saved}
    constants = {node: tensor for node, tensor in graph.constants.items() if node not in weights}
    return replace(graph, names={**graph.names, **found}, weights={**graph.weights, **weights}, constants=constants)


def capture(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    state: Collection[torch.Tensor] = (),
) -> Capture:
    """Tries non-strict export, and then strict export. If both fail, the first failure is the one explained.

    `state` has the tensors that will change between calls, although the model does not write them.
    """
    if not callable(function):
        raise InputError("trace-failed", f"cannot trace a {type(function).__name__}. Give a module or a function.")
    example = (tuple(args), dict(kwargs or {}))
    arguments, owner = Arguments.of(function, *example), owner_of(function)

    def attempt(export: Callable[..., Any], callee: Callable[..., Any]) -> tuple[ExportedProgram, Capture]:
        with torch.no_grad():
            with assignments_undone(owner), quietly():
                program, layout = export(callee, example)
            graph = Captured.of(functional(program), name_of(function), _ROOT, arguments.tensors)
        return program, Capture(_with_paths(graph, owner), arguments, layout, callee)

    def with_known_numbers(callee: Callable[..., Any]) -> tuple[ExportedProgram, Capture] | None:
        with suppress(Exception):  # The attempt without them says what is wrong.
            numbers = KnownNumbers(owner, state)
            program, result = attempt(functools.partial(_export, numbers=numbers), callee)
            if numbers.read.isdisjoint(result.graph.names[node] for node in result.graph.state):
                return program, result
        return None

    failures: list[Exception] = []
    attempts = [(_export, function), (_export_strictly, function)]
    if any(getattr(leaf, "dtype", None) is torch.float64 for leaf in pytree.tree_leaves(example)):
        attempts.insert(1, (_export, functools.partial(_with_float32_inputs, function)))
    for export, callee in attempts:
        try:
            found = attempt(export, callee)
            reads_numbers = bool(found[0].range_constraints)
        except Error:
            raise
        except Exception as error:
            failures.append(error)
            found, reads_numbers = None, isinstance(error, _NEEDS_VALUES + _NEEDS_SHAPES)
        if reads_numbers and export is _export:
            found = with_known_numbers(callee) or found
        if found:
            warn_of_training_mode(found[0], _ROOT)
            return found[1]
    raise explain_failure(failures[0], function) from failures[0]
