"""Arguments and output that several commands share."""

import argparse
import json

from rich.console import Console


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=("sim", "neuron"),
        help="where to run (default: RANVIER_DEVICE, else neuron if this machine has a chip and the vendor's nki)",
    )


def add_strict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--strict", action="store_true", default=None, help="turn the simulator's warnings into errors")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def console() -> Console:
    """Prints text as it is: names from a model are never read as markup."""
    return Console(markup=False, emoji=False, highlight=False)
