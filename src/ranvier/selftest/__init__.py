"""Small kernels that show whether a device does what the compiler and the simulator take it to do."""

import importlib.metadata
import platform
import runpy
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ranvier import __version__
from ranvier.base.compare import relative_error
from ranvier.device import nki_for
from ranvier.selftest.assumptions import UNTESTED, assumptions
from ranvier.selftest.check import Array, Check
from ranvier.selftest.forms import forms
from ranvier.target import TARGETS

KERNELS = Path(__file__).with_name("kernels.py")
_VENDOR_PACKAGES = ("nki", "neuronx-cc")
_VALUES_SHOWN = 4


class Outcome(NamedTuple):
    kind: str
    check: Check
    status: Literal["passed", "FAILED", "skipped"]
    detail: str = ""


def checks() -> list[tuple[str, Check]]:
    return [("form", check) for check in forms()] + [("assumption", check) for check in assumptions()]


def run(device: str, target: str, lnc: int, advance: Callable[[], object] = lambda: None) -> list[Outcome]:
    outcomes = []
    with nki_for(device, target, lnc, strict=True):
        kernels = runpy.run_path(str(KERNELS))
        for kind, check in checks():
            if TARGETS[target].generation not in check.generations:
                outcomes.append(Outcome(kind, check, "skipped", f"does not apply to {target}"))
            elif check.cores > lnc:
                outcomes.append(Outcome(kind, check, "skipped", f"needs --lnc {check.cores}"))
            else:
                problem = _try(kernels[check.kernel][lnc], check)
                outcomes.append(Outcome(kind, check, "FAILED" if problem else "passed", problem))
            advance()
    return outcomes


def _try(kernel: Callable[..., Any], check: Check) -> str:
    arguments = [each.copy() if isinstance(each, np.ndarray) else each for each in check.arguments]
    try:
        actual = np.asarray(kernel(*arguments))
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


def report(outcomes: list[Outcome], device: str, target: str, lnc: int) -> str:
    """Plain text to attach to a bug."""
    simulated = " (simulated: this tests Ranvier, and says nothing of a chip)" if device == "sim" else ""
    lines = [
        f"Ranvier {__version__} self-test",
        f"device: {device}{simulated}",
        f"target: {target}, lnc {lnc}",
        f"host: Python {platform.python_version()}, NumPy {np.__version__}, {platform.platform()}",
    ]
    for name in _VENDOR_PACKAGES if device == "neuron" else ():
        lines += [f"{name}: {found.version}" for found in importlib.metadata.distributions(name=name)]
    lines += [f"not tested: {name}, as {reason}" for name, reason in UNTESTED.items()]
    return "\n".join([*lines, summary(outcomes), "", *map(describe, outcomes), ""])


def summary(outcomes: list[Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    return f"{counts['passed']} passed, {counts['FAILED']} failed, {counts['skipped']} skipped"


def describe(outcome: Outcome) -> str:
    line = f"{outcome.status:8}{outcome.kind:11}{outcome.check.name} [{outcome.check.kernel}]"
    return line + "".join(f"\n{'':19}{detail}" for detail in outcome.detail.splitlines())
