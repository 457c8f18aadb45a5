"""`ranvier lint`."""

import argparse
from pathlib import Path

from ranvier.base import files
from ranvier.cli import EXIT_INPUT
from ranvier.cli.common import add_json, print_json
from ranvier.errors import printable
from ranvier.lint import lint
from ranvier.target import TARGETS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="KERNEL.py")
    parser.add_argument("--strict", action="store_true", help="fail on warnings too")
    parser.add_argument(
        "--target", choices=TARGETS, help="the chip (default: those that a file's docstring names, else all)"
    )
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    found = [(path, finding) for path in args.files for finding in lint(files.read(path), args.target)]
    errors = sum(finding.severity == "error" for _, finding in found)
    if args.json:
        print_json([{"file": str(path), **finding._asdict()} for path, finding in found])
    else:
        for path, finding in found:
            print(printable(f"{path}:{finding}"))
        print(f"errors: {errors}, warnings: {len(found) - errors}")
    return EXIT_INPUT if errors or (args.strict and found) else 0
