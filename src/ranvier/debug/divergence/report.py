"""The findings, in words."""

from collections.abc import Callable, Iterator, Sequence

from ranvier.base.dtypes import Array
from ranvier.base.location import Source
from ranvier.debug.divergence.ranking import rank_layers
from ranvier.debug.divergence.search import Departure, first_miscompiled, worst_error
from ranvier.errors import printable
from ranvier.graph import ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ir import Model
from ranvier.graph.optimize.cast import every_node, layer_of
from ranvier.options import Options
from ranvier.runtime import program
from ranvier.runtime.package import Package

Locator = Callable[[], Departure | None]
"""Finds where the graph that the front end read first departs from the framework itself."""

_LAYERS_SHOWN = 8
_SOURCES_SHOWN = 12


def describe_mismatch(
    model: Model,
    package: Package,
    arguments: Sequence[Array],
    expected: Sequence[Array],
    tolerance: float,
    locate_misreading: Locator = lambda: None,
    device: str | None = None,
) -> str:
    """`arguments` are for all the graph's parameters. `expected` are the framework's values of its first outputs."""
    if not _can_interpret(model):
        return "The first wrong op is not looked for in a model that has collectives or kernels of its own."
    if worst_error(evaluate(model.graph, arguments, model.weights)[: len(expected)], expected) > tolerance:
        departure = locate_misreading()
        cause = (
            "The graph that Ranvier read differs there even before it is compiled: the model magnifies rounding, "
            "behaves differently when it is traced, or was misread."
        )
    else:
        departure = first_miscompiled(model, package.options, arguments, tolerance, device)
        cause = "Every value before it is within the tolerance."
    if departure is None:
        return "No single op could be blamed: the model may magnify rounding errors."
    lines = [f"first divergence: {departure.source}, with an error of {departure.error:.3g}"]
    if kernel := _kernel_of(package, departure.source):
        sources = list(dict.fromkeys(map(str, kernel.sources)))
        lines += [f"  in kernel {kernel.function}, which computes:", *(f"    {s}" for s in sources[:_SOURCES_SHOWN])]
        lines += [f"    and {len(sources) - _SOURCES_SHOWN} more"] * (len(sources) > _SOURCES_SHOWN)
    return printable("\n".join([*lines, f"  {cause}"]))


def _can_interpret(model: Model) -> bool:
    return not any(isinstance(node.op, ops.Collective | ops.Custom) for node in every_node(model.graph))


def _kernels(steps: Sequence[program.Step]) -> Iterator[program.KernelCall]:
    for step in steps:
        if isinstance(step, program.Call):
            yield from step.kernels
        for block in ("condition", "body", "then", "otherwise"):
            yield from _kernels(getattr(step, block, ()))


def _kernel_of(package: Package, source: Source) -> program.KernelCall | None:
    """An op that was merged into a neighbour is found through its layer."""
    kernels = list(_kernels(package.program.steps))
    same_op = (kernel for kernel in kernels if source in kernel.sources)
    same_layer = (kernel for kernel in kernels if layer_of(source) in map(layer_of, kernel.sources))
    return next(same_op, None) or next(same_layer, None)


def describe_cast_errors(model: Model, options: Options, arguments: Sequence[Array]) -> str:
    """Empty if auto-cast changes nothing that the interpreter can see."""
    is_ranked = options.auto_cast != "none" and _can_interpret(model)
    ranked = rank_layers(model, options, arguments, _LAYERS_SHOWN) if is_ranked else []
    if not ranked:
        return ""
    lines = [f"layers by the error that casting each alone to {options.auto_cast_type} adds to the outputs:"]
    for source, error in ranked:
        place = f"  ({source.file}:{source.line})" if source.file else ""
        lines.append(f"  {error:9.3g}  {layer_of(source)}{place}")
    return printable(
        "\n".join([*lines, "  To keep some in fp32, give their names to --keep-fp32, separated by commas."])
    )
