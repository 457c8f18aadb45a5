"""The outcomes of the self-test, as text to paste into an issue."""

import importlib.metadata
import platform
import textwrap
from collections import Counter
from typing import Literal, NamedTuple

import numpy as np

from ranvier import __version__
from ranvier.errors import printable
from ranvier.selftest.assumptions import UNTESTED
from ranvier.selftest.check import Check
from ranvier.selftest.rules import UNTESTED_RULES

_VENDOR_PACKAGES = ("nki", "neuronx-cc")
_DETAIL_MAX = 300
"""Characters. The report has to fit a comment on an issue."""
_LEGEND = (
    "A risky form is `confirmed` if it was refused or gave wrong values, and `harmless` if it gave the right ones. "
    "Neither is a failure. A small kernel can get away with what a large one does not."
)

Status = Literal["FAILED", "confirmed", "harmless", "passed", "skipped"]


class Outcome(NamedTuple):
    kind: str
    check: Check
    status: Status
    detail: str = ""


def report(outcomes: list[Outcome], device: str, target: str, lnc: int) -> str:
    simulated = " (simulated: this tests Ranvier, and says nothing of a chip)" if device == "sim" else ""
    lines = [
        f"Ranvier {__version__} self-test",
        f"device: {device}{simulated}",
        f"target: {target}, lnc {lnc}",
        f"host: Python {platform.python_version()}, NumPy {np.__version__}, {platform.platform()}",
    ]
    for name in _VENDOR_PACKAGES if device == "neuron" else ():
        lines += [f"{name}: {found.version}" for found in importlib.metadata.distributions(name=name)]
    lines += [f"not tested: {name}, as {why}" for name, why in (UNTESTED | UNTESTED_RULES).items()]
    ordered = sorted(outcomes, key=lambda outcome: (outcome.status != "FAILED", outcome.kind not in ("safe", "risky")))
    lines += [summary(outcomes), "", *textwrap.wrap(_LEGEND, 100), "", *map(describe, ordered)]
    return "\n".join(["```text", *lines, "```", ""])


def summary(outcomes: list[Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    risky = f"risky forms: {counts['confirmed']} confirmed, {counts['harmless']} harmless"
    return f"{counts['passed']} passed, {counts['FAILED']} failed, {counts['skipped']} skipped; {risky}"


def describe(outcome: Outcome) -> str:
    line = f"{outcome.status:10}{outcome.kind:11}{outcome.check.name} [{outcome.check.kernel}]"
    return f"{line}\n{'':21}{_gist(outcome.detail)}" if outcome.detail else line


def _gist(detail: str) -> str:
    """The vendor's compiler prints a long log, in which the lines with its error codes matter most."""
    coded = [line for line in detail.splitlines() if "NCC_" in line or "NRT_" in line]
    return printable(textwrap.shorten(" ".join(coded) or detail, _DETAIL_MAX, placeholder=" ..."))
