"""Admits a user's kernel to a package. It is linted and traced for the package's chip, but nothing is proved of it."""

import math
import warnings

from ranvier import sim
from ranvier.emit.handwritten import definitions, launch_text
from ranvier.errors import UnsupportedError, notify
from ranvier.graph.handwritten import IMPORTS, Handwritten
from ranvier.lint import lint
from ranvier.options import Options
from ranvier.runtime.program import Launch
from ranvier.sim.trace import Trace, walk


def admit(kernel: Handwritten, name: str, options: Options) -> tuple[Launch, list[str]]:
    """The launch called `name`, and the pieces of source that define it."""
    if kernel.cores > options.lnc:
        raise _refusal(kernel, "is launched on two cores, and the model on one", "Compile with --lnc=2, for trn2.")
    pieces, trace = _traced(kernel, name, options.target, options.lnc)
    lines = (IMPORTS + "".join(pieces)).splitlines()
    # No finding is a refusal, since it may stand in a branch that this call never takes.
    if findings := sorted(lint("\n".join(lines), options.target), key=lambda finding: finding.severity):
        first, more = findings[0], f" There are {len(findings) - 1} more findings." if findings[1:] else ""
        place = f"the rule `{first.rule}` in `{lines[first.line - 1].strip()}`"
        notify(f"the vendor's compiler may refuse {kernel.name}, which breaks {place}: {first.message}.{more}")
    outputs = [(math.prod(output.shape), output.dtype.value) for output in kernel.outputs]
    if [(result.size, result.dtype) for result in trace.results] != outputs:
        advice = f"Set NEURON_PLATFORM_TARGET_OVERRIDE={options.target} before tracing."
        raise _refusal(kernel, f"returns other types on {options.target} than on {kernel.target}", advice)
    if kernel.cores < options.lnc:
        with warnings.catch_warnings(action="ignore", category=sim.KernelWarning):
            alone = _traced(kernel, name, options.target, kernel.cores)[1]
        if _own_steps(trace) != _own_steps(alone) or _shares_memory(trace):
            advice = "Compile with --lnc=1, or write it for two cores and call it as kernel[2](...)."
            raise _refusal(kernel, "is for one core, and cannot run on each of two by itself", advice)
    parameters = tuple((math.prod(shape), dtype) for shape, dtype in kernel.operands)
    return Launch(name, parameters, trace.counts().instructions // options.lnc), pieces


def _refusal(kernel: Handwritten, problem: str, advice: str) -> UnsupportedError:
    return UnsupportedError("unsupported-kernel", f"the kernel {kernel.name} {problem}. {advice}")


def _traced(kernel: Handwritten, name: str, target: str, cores: int) -> tuple[list[str], Trace]:
    text, entry = definitions(kernel, cores)
    pieces = [text, launch_text(kernel, name, entry, cores)]
    launch = getattr(sim.load_module(IMPORTS + "".join(pieces)), name)
    specs = [sim.Spec((math.prod(shape),), dtype.value) for shape, dtype in kernel.operands]
    with sim.configured(target, lnc=cores):
        return pieces, sim.trace_kernel(launch, *specs)


def _own_steps(trace: Trace) -> list[str]:
    """Those of the last core, without the launch's own copies."""
    return [step.op for step, _ in walk(trace.cores[-1].body) if step.call.serial >= 0]


def _shares_memory(trace: Trace) -> bool:
    steps = (step for step, _ in walk(trace.cores[0].body) if step.call.serial >= 0)
    return any(access.storage.memory == "shared_hbm" for step in steps for access in step.writes)
