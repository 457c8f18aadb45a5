"""The timing model beside times that were measured on real chips, as the Markdown tables of docs/timing.md.

Single instructions and transfers need nothing more. Whole kernels come from whichever checkouts are named:

RANVIER_NKI_LIBRARY        aws-neuron/nki-library at tag 2.29
RANVIER_NKI_LIBRARY_LATER  the same at e9ef98fc
RANVIER_NKI_AUTOTUNE       awslabs/nki-autotune at d57bcc3b
RANVIER_NEURON_SDK         aws-neuron/aws-neuron-sdk at Neuron 2.32
"""

import argparse
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

if not __package__:
    sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.measured import autotune, library, probes, recurrent, tutorials
from benchmarks.measured.case import HELD_OUT, Case
from ranvier import sim, timing
from ranvier.base.gc import collector_paused

CHECKOUTS = {
    "RANVIER_NKI_LIBRARY": (library.cases, library.long_attention, library.short_norms),
    "RANVIER_NKI_LIBRARY_LATER": (recurrent.cases,),
    "RANVIER_NKI_AUTOTUNE": (autotune.cases,),
    "RANVIER_NEURON_SDK": (tutorials.cases,),
}


class Result(NamedTuple):
    """Modelled times over the measured one."""

    ratio: float
    in_source_order: float


def cases() -> Iterator[Case]:
    for variable, readers in CHECKOUTS.items():
        if checkout := os.environ.get(variable):
            for read in readers:
                yield from read(Path(checkout))
        else:
            print(f"calibration: {variable} is not set, so its kernels are skipped", file=sys.stderr)


@collector_paused()
def predict(case: Case) -> Result:
    trace = case.trace()

    def ratio(reorder: bool | None) -> float:
        profile = timing.profile_traces([trace], reorder=reorder)
        return (profile.latency_ns - (0 if case.with_launch else profile.launch_overhead_ns)) / 1e3 / case.measured_us

    return Result(ratio(case.reordered), ratio(False))


def summary(results: list[Result]) -> tuple[float, float]:
    """The median ratio, and the median error."""
    return median(result.ratio for result in results), median(abs(result.ratio - 1) for result in results)


def print_probes() -> None:
    print("| Chip | What | Source | Measured | Modelled | Error |\n|---|---|---|--:|--:|--:|")
    for probe in probes.probes():
        modelled = probe.model()
        measured = " to ".join(f"{figure:,.5g}" for figure in probe.measured)
        figures = f"{measured} {probe.unit} | {float(f'{modelled:.3g}'):,g} | {probe.error(modelled):+.0%}"
        print(f"| {probe.target} | {probe.name} | {probe.source} | {figures} |")


def print_families(chosen: Iterable[Case], each: bool) -> None:
    families: dict[str, list[Result]] = defaultdict(list)
    for case in chosen:
        try:
            result = predict(case)
        except sim.KernelError as error:
            print(f"calibration: the simulator refuses {case.family}, {case.name}: {error}", file=sys.stderr)
            continue
        families[case.family].append(result)
        if each:
            figures = f"{case.measured_us:.1f} us | {result.ratio:.3f} | {result.in_source_order:.3f}"
            print(f"| {case.family} | {case.name} | {figures} |", flush=True)

    print("\n| Family | Cases | Median ratio | Median error | Range of ratios | Median ratio in source order |")
    print("|---|--:|--:|--:|--:|--:|")
    rows = {family: results for family, results in families.items() if family not in HELD_OUT}
    held_out = {f"Held out: {family}": results for family, results in families.items() if family in HELD_OUT}
    if held_out:
        rows |= held_out | {"Held out: all": [result for results in held_out.values() for result in results]}
    for family, results in rows.items():
        ratio, error = summary(results)
        ratios, ordered = zip(*results, strict=True)
        figures = f"{ratio:.2f} | {error:.1%} | {min(ratios):.2f} to {max(ratios):.2f} | {median(ordered):.2f}"
        print(f"| {family} | {len(results)} | {figures} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", help="only the families with these names")
    parser.add_argument("--up-to", type=float, default=float("inf"), metavar="US", help="skip longer kernels")
    parser.add_argument("--each", action="store_true", help="also print every kernel's ratios")
    args = parser.parse_args()
    if not args.families:
        print_probes()
    wanted = [case for case in cases() if not args.families or case.family in args.families]
    print_families((case for case in wanted if case.measured_us <= args.up_to), args.each)


if __name__ == "__main__":
    main()
