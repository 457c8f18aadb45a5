"""The pipeline, top to bottom."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from ranvier.base.gc import collector_paused
from ranvier.base.location import Source
from ranvier.emit.body import body_lines
from ranvier.emit.module import function_lines, module_text
from ranvier.errors import Error, InputError, InternalError, collecting_notices
from ranvier.graph.fit import fit_to_chip
from ranvier.graph.handwritten import Handwritten
from ranvier.graph.ir import Graph, Model
from ranvier.graph.legalize import legalize
from ranvier.graph.optimize import optimize
from ranvier.graph.prepare import fold_weights
from ranvier.graph.text import dump
from ranvier.kernel.fuse import fuse
from ranvier.kernel.hoist import hoist_scatters
from ranvier.kernel.in_place import write_in_place
from ranvier.kernel.ir import Kernel
from ranvier.kernel.steps import Block, Run
from ranvier.kernel.text import block_text, kernel_lines
from ranvier.kernel.verify import verify_kernel
from ranvier.link.functions import Functions, make_functions
from ranvier.link.hbm import check_addressable, check_fits
from ranvier.link.host import link
from ranvier.link.names import operand_names
from ranvier.link.text import steps_text
from ranvier.machine.code import Function, KernelCode, LaunchCode
from ranvier.machine.footprint import SBUF_RESERVE_BYTES
from ranvier.machine.verify import verify, verify_launch
from ranvier.options import Options
from ranvier.place import place
from ranvier.runtime.own_kernels import OWN_KERNELS
from ranvier.runtime.program import Port, Program
from ranvier.schedule.choose import schedule
from ranvier.schedule.plan import Budget
from ranvier.target import TARGETS, Target

T = TypeVar("T")
FAULTS_SHOWN = 5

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


def compile_model(model: Model, options: Options, observer: Observer | None = None) -> Compiled:
    if options.optlevel < 3:
        return _compile(model, options, observer)
    from ranvier.timing import profile  # Only this level needs the simulator to compile.

    # Plans are compared kernel by kernel, without their overlap, so only the whole program can tell which level won.
    searched = _compile(model, options, observer)
    with collecting_notices():
        plain = _compile(model, replace(options, optlevel=2), None)
    if plain.source == searched.source or profile(searched).latency_ns < profile(plain).latency_ns:
        return searched
    return replace(plain, options=options)


@collector_paused()
def _compile(model: Model, options: Options, observer: Observer | None) -> Compiled:
    def stage(name: str, run: Callable[[], T], show: Callable[[T], str]) -> T:
        start = time.perf_counter()
        result = blaming(f"in pass `{name}`", run)
        if observer:
            observer(name, time.perf_counter() - start, lambda: show(result))
        return result

    target = TARGETS[options.target]
    optimized = stage("optimize", lambda: optimize(model.graph, options), dump)
    prepared = stage("prepare", lambda: fold_weights(optimized), dump)
    legal, inputs, outputs = stage("legalize", lambda: legalize(prepared, options, model.aliases), lambda r: dump(r[0]))
    fitted = stage("fit", lambda: fit_to_chip(legal, options.lnc), dump)
    donations = {output: index for output, index in model.aliases.items() if index not in model.state}

    def fuse_and_order() -> Block:
        return hoist_scatters(write_in_place(fuse(fitted, model.aliases), donations))

    fused = stage("fuse", lambda: _checked(fuse_and_order(), "fuse", target), block_text)
    planner = _Planner(options)
    placed = stage(
        "place", lambda: _checked(place(fused, planner.budget, planner.time_ns), "place", target), block_text
    )
    first_uses = _first_uses(placed)
    codes = stage("schedule", lambda: {kernel: planner.code(run) for kernel, run in first_uses.items()}, _codes_text)
    in_strands = {run.kernel for run in placed.runs() if run.strand}
    ordered = stage(
        "order",
        lambda: make_functions(codes, first_uses, in_strands, options.max_instructions, target),
        _functions_text,
    )
    linked = stage(
        "link",
        lambda: link(placed, codes, ordered, options, planner.budget),
        lambda done: steps_text(done.program.steps),
    )
    program, launches, preparation, handwritten = linked
    functions = list(dict.fromkeys(call.function for launch in launches for call in launch.calls))
    stage("verify", lambda: _verify(functions, launches, options), lambda _: "verified\n")
    source = stage("emit", lambda: module_text(functions, launches, options.target, options.lnc), str)
    if handwritten:
        program, source = _joined(program, source, handwritten, options)
    return Compiled(options, source, program, inputs, outputs, preparation)


def _joined(program: Program, source: str, kernels: Mapping[Handwritten, str], options: Options) -> tuple[Program, str]:
    from ranvier.lint.handwritten import admit  # Only such a model needs the simulator to compile.

    launches, pieces = zip(*(admit(kernel, name, options) for kernel, name in kernels.items()), strict=True)
    own = "\n\n".join(dict.fromkeys(piece for each in pieces for piece in each))
    if "ncc." in own and "import nki.collectives" not in source:
        source = source.replace("import nki\n", "import nki\nimport nki.collectives as ncc\n", 1)
    source += f"\n\n{OWN_KERNELS}\n{own}"
    return replace(program, launches=(*program.launches, *launches)), source


def blaming(where: str, run: Callable[[], T]) -> T:
    try:
        return run()
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:
        raise InternalError("compiler-crash", f"{where}: {type(error).__name__}: {error}") from error


def _first_uses(block: Block) -> dict[Kernel, Run]:
    first: dict[Kernel, Run] = {}
    for run in block.runs():
        first.setdefault(run.kernel, run)
    return first


def _checked(block: Block, made_by: str, target: Target) -> Block:
    """A kernel whose operands are too large is refused here, before any planning."""
    for kernel, run in _first_uses(block).items():
        check_fits(run.tensors, target)
        check_addressable(run.tensors)
        if faults := [f"rule `{rule}` is broken: {problem}" for rule, problem in verify_kernel(kernel)]:
            lines = [f"after pass `{made_by}`, in a kernel {_origin(run.sources)}:", *faults, *kernel_lines(kernel)]
            raise InternalError("verifier", "\n".join(lines))
    return block


def _origin(sources: tuple[Source, ...]) -> str:
    return f"from {sources[-1]}" if sources else "from no source op"


class _Planner:
    """Schedules each distinct kernel once. Placement asks first, since it must spill where a kernel has no plan."""

    def __init__(self, options: Options) -> None:
        target = TARGETS[options.target]
        self.budget = Budget(
            target=target,
            cores=options.lnc,
            sbuf_bytes=target.sbuf_bytes - SBUF_RESERVE_BYTES,
            max_instructions=options.max_instructions,
            optlevel=options.optlevel,
            tfloat=options.auto_cast != "none" and options.auto_cast_type == "tf32",
        )
        self._codes: dict[Kernel, KernelCode | None] = {}

    def time_ns(self, run: Run) -> float:
        """The estimate of its best plan, which is infinite if it has none."""
        if run.kernel not in self._codes:
            where = f"in pass `schedule`, {_origin(run.sources)}"
            self._codes[run.kernel] = blaming(where, lambda: schedule(run.kernel, operand_names(run), self.budget))
        code = self._codes[run.kernel]
        return min(code.estimated_ns, sys.float_info.max) if code else math.inf

    def code(self, run: Run) -> KernelCode:
        if code := self._codes[run.kernel]:
            return code
        problem = f"no plan for this kernel fits SBUF and {self.budget.max_instructions} instructions:"
        raise InputError("instruction-limit", "\n".join([problem, *kernel_lines(run.kernel)]))


def _verify(functions: Iterable[Function], launches: Mapping[LaunchCode, str], options: Options) -> None:
    target = TARGETS[options.target]
    members = dict.fromkeys(member for function in functions for member in function.members)
    faults = [(f"{f.name}, {_origin(f.sources)}", fault) for f in members for fault in verify(f, target, options.lnc)]
    for code, name in launches.items():
        faults += [(name, fault) for fault in verify_launch(code, options.max_instructions, target, options.lnc)]
    lines = []
    for where, (rule, problem, instruction) in faults[:FAULTS_SHOWN]:
        lines.append(f"rule `{rule}` is broken in {where}: {problem}")
        lines += body_lines((instruction,) if instruction else (), "    ")
    if lines:
        raise InternalError("verifier", "\n".join(lines))


def _codes_text(codes: Mapping[Kernel, KernelCode]) -> str:
    lines = []
    for kernel, code in codes.items():
        lines += [f"# {line}" for line in (*kernel_lines(kernel), code.plan)]
        lines += body_lines(code.fetch, "")
        lines += [line for piece in code.pieces for line in body_lines(piece.statements(), "")] + [""]
    return "\n".join(lines)


def _functions_text(functions: Mapping[Kernel, Functions]) -> str:
    return "\n\n".join("\n".join(function_lines(part)) for _, parts in functions.values() for part in parts)
