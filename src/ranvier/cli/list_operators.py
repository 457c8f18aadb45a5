"""`ranvier list-operators`."""

import argparse

from ranvier import flags
from ranvier.errors import UnsupportedError
from ranvier.frontends import hlo


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_framework(parser.add_argument)


def run(args: argparse.Namespace) -> int:
    if args.framework == "TENSORFLOW":
        problem = "TensorFlow's own bridge decides which of its ops become HLO, and compile names any that does not"
        raise UnsupportedError("unsupported-framework", f"{problem}. --framework XLA lists the HLO ops.")
    print("\n".join(hlo.operators()))
    return 0
