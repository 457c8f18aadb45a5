"""`ranvier selftest`."""

import argparse
from pathlib import Path

from ranvier import device, selftest
from ranvier.base import files, progress
from ranvier.cli import EXIT_INPUT
from ranvier.cli.common import add_device
from ranvier.device.chip import default_chip
from ranvier.options import Options
from ranvier.target import TARGETS


def configure(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument("--target", choices=TARGETS, help="the chip (default: this machine's, else trn2)")
    parser.add_argument("--lnc", type=int, choices=(1, 2), help="cores in a logical core (default: the most there are)")
    parser.add_argument(
        "--output", type=Path, default=Path("ranvier-selftest.txt"), help="the report (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    options = Options(*default_chip(args.target, args.lnc))
    setup = device.choose(args.device), options.target, options.lnc
    # Opened first, so that a bad path is known before a device has compiled every kernel.
    with files.replacing(args.output) as stream:
        with progress.bar("testing", len(selftest.checks())) as advance:
            outcomes = selftest.run(*setup, advance)
        stream.write(selftest.report(outcomes, *setup).encode())
    failures = [outcome for outcome in outcomes if outcome.status == "FAILED"]
    for failure in failures:
        print(selftest.describe(failure))
    print(f"On {setup[0]}, for {options.target}: {selftest.summary(outcomes)}. The report is in {args.output}.")
    return EXIT_INPUT if failures else 0
