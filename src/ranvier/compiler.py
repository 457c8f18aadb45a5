"""The pipeline, top to bottom."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from ranvier.base.gc import collector_paused
from ranvier.base.location import Source
from ranvier.emit.module import body_lines, function_lines, module_text
from ranvier.errors import Error, InternalError
from ranvier.graph.fit import fit_to_chip
from ranvier.graph.ir import Graph, Model
from ranvier.graph.legalize import legalize
from ranvier.graph.optimize import optimize
from ranvier.graph.prepare import fold_weights
from ranvier.graph.text import dump
from ranvier.kernel.fuse import fuse
from ranvier.kernel.ir import Kernel
from ranvier.kernel.steps import Block
from ranvier.link.functions import make_functions
from ranvier.link.hbm import check_addressable, check_fits
from ranvier.link.host import link
from ranvier.machine.code import Function, Invoke, KernelCode, LaunchCode
from ranvier.machine.footprint import SBUF_RESERVE_BYTES
from ranvier.machine.verify import verify, verify_launch
from ranvier.options import Options
from ranvier.runtime.program import Port, Program
from ranvier.schedule.choose import schedule
from ranvier.schedule.plan import Machine
from ranvier.target import TARGETS

T = TypeVar("T")

Observer = Callable[[str, float, Callable[[], str]], None]
"""Told of each finished stage: its name, its seconds, and a function that prints its result."""


@dataclass(frozen=True, slots=True)
class Compiled:
    """Everything about a package but the values of its weights."""

    options: Options
    source: str
    """The NKI module that defines each launch."""
    program: Program
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    preparation: Graph
    """Computes the tensors of `program.weights`, up to their shape, from `Weight` and `Constant` nodes."""


@collector_paused()
def compile_model(model: Model, options: Options, observer: Observer | None = None) -> Compiled:
    def stage(name: str, run: Callable[[], T], show: Callable[[T], str]) -> T:
        start = time.perf_counter()
        result = blaming(f"in pass `{name}`", run)
        if observer:
            observer(name, time.perf_counter() - start, lambda: show(result))
        return result

    optimized = stage("optimize", lambda: optimize(model.graph, options), dump)
    prepared = stage("prepare", lambda: fold_weights(optimized), dump)
    legal, inputs, outputs = stage("legalize", lambda: legalize(prepared, options, model.aliases), lambda r: dump(r[0]))
    fitted = stage("fit", lambda: fit_to_chip(legal, options.lnc), dump)
    block = stage("fuse", lambda: fuse(fitted, model.aliases), str)
    sources = _first_uses(block, options)
    codes = stage("schedule", lambda: _schedule(sources, options), _codes_text)
    by_kernel = stage("roll", lambda: make_functions(codes, sources, options.max_instructions), _functions_text)
    program, launches, preparation = stage("link", lambda: link(block, codes, by_kernel, options), _steps_text)
    called = (step.function for launch in launches for step in launch.steps if isinstance(step, Invoke))
    functions = list(dict.fromkeys(called))
    stage("verify", lambda: _verify(functions, launches, options), lambda _: "verified\n")
    source = stage("emit", lambda: module_text(functions, launches, options.target, options.lnc), str)
    return Compiled(options, source, program, inputs, outputs, preparation)


def blaming(place: str, run: Callable[[], T]) -> T:
    try:
        return run()
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:
        raise InternalError("compiler-crash", f"{place}: {type(error).__name__}: {error}") from error


def _first_uses(block: Block, options: Options) -> dict[Kernel, tuple[Source, ...]]:
    """Each distinct kernel, with its source ops. One whose operands are too large is refused before planning."""
    sources: dict[Kernel, tuple[Source, ...]] = {}
    for run in block.runs():
        if run.kernel not in sources:
            check_fits(run.tensors, TARGETS[options.target])
            check_addressable(run.tensors)
            sources[run.kernel] = run.sources
    return sources


def _origin(sources: tuple[Source, ...]) -> str:
    return f"from {sources[-1]}" if sources else "from no source op"


def _schedule(kernels: Mapping[Kernel, tuple[Source, ...]], options: Options) -> dict[Kernel, KernelCode]:
    target = TARGETS[options.target]
    machine = Machine(
        target,
        options.lnc,
        target.sbuf_bytes - SBUF_RESERVE_BYTES,
        options.max_instructions,
        options.optlevel,
        tfloat=options.auto_cast != "none" and options.auto_cast_type == "tf32",
    )

    def one(kernel: Kernel) -> KernelCode:
        return blaming(f"in pass `schedule`, {_origin(kernels[kernel])}", lambda: schedule(kernel, machine))

    return {kernel: one(kernel) for kernel in kernels}


def _verify(functions: Iterable[Function], launches: Mapping[LaunchCode, str], options: Options) -> None:
    target = TARGETS[options.target]
    faults = [(f"{f.name}, {_origin(f.sources)}", fault) for f in functions for fault in verify(f, target, options.lnc)]
    faults += [
        (name, fault)
        for code, name in launches.items()
        for fault in verify_launch(code, options.max_instructions, target)
    ]
    if faults:
        place, (rule, problem, instruction) = faults[0]
        shown = "".join(f"\n{line}" for line in body_lines((instruction,) if instruction else (), "    "))
        raise InternalError("verifier", f"rule `{rule}` is broken after pass `schedule`, in {place}: {problem}{shown}")


def _codes_text(codes: Mapping[Kernel, KernelCode]) -> str:
    lines = []
    for kernel, code in codes.items():
        lines += [f"# {line}" for line in (f"{code.family} schedule of", *str(kernel).splitlines())]
        lines += [line for piece in code.pieces for line in body_lines(piece.statements(), "")] + [""]
    return "\n".join(lines)


def _functions_text(functions: Mapping[Kernel, list[Function]]) -> str:
    return "\n\n".join("\n".join(function_lines(function)) for parts in functions.values() for function in parts)


def _steps_text(linked: tuple[Program, object, object]) -> str:
    return "".join(f"{step}\n" for step in linked[0].steps)
