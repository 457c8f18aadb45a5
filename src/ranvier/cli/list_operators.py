"""`ranvier list-operators`."""

import argparse

from ranvier import flags
from ranvier.frontends import hlo


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--framework", default="XLA", metavar="XLA", help="accepted for neuronx-cc's sake")


def run(args: argparse.Namespace) -> int:
    flags.require_framework(args.framework)
    print("\n".join(hlo.operators()))
    return 0
