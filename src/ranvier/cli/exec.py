"""`ranvier exec`: runs a script that was written for the vendor's packages."""

import argparse
import os
import runpy
import sys
import traceback
import warnings
from contextlib import ExitStack
from pathlib import Path

from ranvier import device as devices
from ranvier import files, sim, torch_aliases
from ranvier.cli import show_warning
from ranvier.cli.common import add_device, add_strict
from ranvier.target import TARGETS


def configure(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    add_strict(parser)
    parser.add_argument(
        "--target", choices=TARGETS, help="the chip to simulate (default: NEURON_PLATFORM_TARGET_OVERRIDE, else trn2)"
    )
    parser.add_argument("script", nargs=argparse.PARSER, metavar="SCRIPT.py", help="the script, and its arguments")


def run(args: argparse.Namespace) -> int:
    script, *arguments = args.script[args.script[0] == "--" :]
    files.read(script)
    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        device = devices.choose(args.device)
    # Through the environment, the choices hold for each package that the script runs, too.
    os.environ["RANVIER_DEVICE"] = device
    if args.strict:
        os.environ["RANVIER_STRICT"] = "1"
    if args.target:
        os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"] = args.target
    torch_aliases.install()
    with ExitStack() as stack:
        if device == "neuron":
            devices.require_vendor_nki()
        else:
            stack.enter_context(sim.simulating(strict=devices.is_strict()))
        return _run_script(script, arguments)


def _run_script(script: str, arguments: list[str]) -> int:
    """As `python SCRIPT` would."""
    sys.argv = [script, *arguments]
    sys.path[0] = str(Path(script).resolve().parent)
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0
