"""Arguments and output that several commands share."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from ranvier.device import DEVICES
from ranvier.errors import printable
from ranvier.options import Settings


def add_model(parser: argparse.ArgumentParser) -> None:
    what = "an HLO proto, HLO text, StableHLO, a folder that holds one of those, a .pt2 file, or a TensorFlow model"
    parser.add_argument("model", type=Path, metavar="MODEL", help=what)


def source_and_settings(args: argparse.Namespace) -> tuple[Path | bytes, Settings]:
    """MODEL and the compiler's flags. A TensorFlow model is given as the HLO that TensorFlow makes of it."""
    from ranvier import flags
    from ranvier.frontends import tensorflow

    is_tensorflow = args.framework == "TENSORFLOW" or tensorflow.is_saved_model(args.model)
    settings = flags.settings_from(args, reads_tensorflow=is_tensorflow)
    return tensorflow.to_hlo(args.model, args.io_config) if is_tensorflow else args.model, settings


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=DEVICES,
        help="where to run (default: RANVIER_DEVICE, else neuron if this machine has a chip and its runtime)",
    )


def add_strict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--strict", action="store_true", default=None, help="turn the simulator's warnings into errors")
    parser.add_argument(
        "--perturb", action="store_true", default=None, help="give simulated activations the error that chips show"
    )


def add_cache_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache_dir", "--cache-dir", metavar="URL", help="the cache (default: as for compile)")


def chosen_cache(args: argparse.Namespace) -> bool | str:
    """For a command that takes none of the compiler's other flags."""
    from ranvier import flags

    return args.cache_dir or flags.cache_in_environment()


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def console() -> Console:
    """Prints text as it is: names from a model are never read as markup."""
    return Console(markup=False, emoji=False, highlight=False)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Prints nothing if there are no rows. Columns of integers are set to the right."""
    if not rows:
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading, cell in zip(headings, rows[0], strict=True):
        table.add_column(printable(heading), justify="right" if isinstance(cell, int) else "left", overflow="fold")
    for row in rows:
        table.add_row(*(f"{cell:,}" if isinstance(cell, int) else printable(str(cell)) for cell in row))
    console().print(table, "")
