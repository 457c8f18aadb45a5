"""Small kernels that show whether a device does what the compiler and the simulator take it to do."""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np

from ranvier import sim
from ranvier.base.compare import relative_error
from ranvier.device import nki_for
from ranvier.selftest.assumptions import assumptions
from ranvier.selftest.check import Array, Check
from ranvier.selftest.forms import forms
from ranvier.selftest.isolation import isolated
from ranvier.selftest.report import Outcome, Status, describe, report, summary
from ranvier.selftest.rules import rules
from ranvier.target import TARGETS

__all__ = ["KERNELS", "checks", "describe", "report", "run", "summary"]

KERNELS = Path(__file__).with_name("kernels.py")
_VALUES_SHOWN = 4


def checks() -> list[tuple[str, Check]]:
    """The risky forms come last, in case one leaves the device unusable."""
    plain = [("form", check) for check in forms()] + [("assumption", check) for check in assumptions()]
    return plain + sorted(rules(), key=lambda pair: pair[0] == "risky")


def run(device: str, target: str, lnc: int, advance: Callable[[], object] = lambda: None) -> list[Outcome]:
    planned = [(kind, check, _reason_to_skip(check, target, lnc)) for kind, check in checks()]
    outcomes = []
    with sim.configured(cautious=True), nki_for(device, target, lnc, strict=True):
        modules = {source: _load(source) for source in {check.source for _, check, _ in planned}}
        jobs = [partial(_try, modules[check.source], lnc, check) for _, check, skip in planned if not skip]
        problems = isolated(jobs) if device == "neuron" else (job() for job in jobs)
        for kind, check, skip in planned:
            detail = skip or next(problems)
            outcomes.append(Outcome(kind, check, "skipped" if skip else _status(kind, detail), detail))
            advance()
    return outcomes


def _reason_to_skip(check: Check, target: str, lnc: int) -> str:
    if TARGETS[target].generation not in check.generations:
        return f"does not apply to {target}"
    return "" if check.cores in (None, lnc) else f"needs --lnc {check.cores}"


def _status(kind: str, problem: str) -> Status:
    if kind == "risky":
        return "confirmed" if problem else "harmless"
    return "FAILED" if problem else "passed"


def _load(source: str) -> ModuleType:
    """Afresh, with whichever `nki` is installed now. The vendor's may look the module up by name."""
    spec = importlib.util.spec_from_file_location(f"ranvier_selftest_{source}", KERNELS.with_stem(source))
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _try(module: ModuleType, lnc: int, check: Check) -> str:
    arguments = [each.copy() if isinstance(each, np.ndarray) else each for each in check.arguments]
    try:
        actual = np.asarray(getattr(module, check.kernel)[lnc](*arguments))
    except Exception as error:  # Whatever the vendor's compiler or runtime raises is the result of the check.
        return f"{type(error).__name__}: {error}"
    if actual.shape != check.expected.shape:
        return f"the result has the shape {actual.shape}, not {check.expected.shape}"
    if relative_error(actual, check.expected) <= check.tolerance:
        return ""
    return _largest_differences(actual, check.expected)


def _largest_differences(actual: Array, expected: Array) -> str:
    ours, theirs = expected.astype(np.float64).ravel(), actual.astype(np.float64).ravel()
    differing = np.flatnonzero((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs)))
    gaps = np.nan_to_num(np.abs(ours[differing] - theirs[differing]), nan=np.inf)
    worst = differing[np.argsort(-gaps, kind="stable")[:_VALUES_SHOWN]]
    values = "; ".join(f"element {index} is {theirs[index]:.10g}, not {ours[index]:.10g}" for index in worst)
    return f"{len(differing)} of {ours.size} elements differ: {values}"
