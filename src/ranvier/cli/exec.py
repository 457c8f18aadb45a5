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
from ranvier import sim, timing
from ranvier.base import files, progress
from ranvier.cli import profile, show_warning
from ranvier.cli.common import add_device, add_strict
from ranvier.errors import InputError, UsageError
from ranvier.hooks import aliases
from ranvier.hooks import torch_xla as xla
from ranvier.runtime.adapters import libnrt, machine
from ranvier.target import TARGETS


def configure(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    add_strict(parser)
    parser.add_argument("--target", choices=TARGETS, help="the chip to compile for and simulate (default: as compile)")
    parser.add_argument("--profile", action="store_true", help="afterwards, model the time of the script's launches")
    profile.add_report(parser)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("script", nargs=argparse.PARSER, metavar="SCRIPT.py", help="the script, and its arguments")


def run(args: argparse.Namespace) -> int:
    script, *arguments = args.script[args.script[0] == "--" :]
    if not args.is_module:
        files.read(script)
    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        device = devices.choose(args.device)
    profiling = args.profile or args.json or profile.wants_timeline(args)
    if profiling and device == "neuron":
        raise UsageError("bad-option", "--profile models what the simulator traces. Add --device sim.")
    if device == "neuron" and not libnrt.is_installed():
        devices.require_vendor_nki()
    # Through the environment, the choices hold for each package that the script runs, too.
    os.environ["RANVIER_DEVICE"] = device
    if args.strict:
        os.environ["RANVIER_STRICT"] = "1"
    if args.target:
        os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"] = args.target
    elif device == "sim" and (chip := machine.installed_chip()) and chip in TARGETS:
        os.environ.setdefault("NEURON_PLATFORM_TARGET_OVERRIDE", chip)
    if args.perturb:
        os.environ["RANVIER_PERTURB"] = "1"
    aliases.install(on_device=device == "neuron")
    launches: list[sim.Trace] = []
    with ExitStack() as stack:
        if device == "sim":
            xla.install()
            on_launch = launches.append if profiling else None
            stack.enter_context(sim.simulating(strict=devices.is_strict(), on_launch=on_launch, progress=progress.bar))
        status = _run_script(script, arguments, args.is_module)
    if launches:
        modelled = timing.profile_traces(launches, timeline=profile.wants_timeline(args), reorder=args.reorder)
        profile.report(modelled, Path(script).name, args)
    elif profiling and not status:
        raise InputError("nki-launch", f"{script} launched no kernel, so there is nothing to profile.")
    return status


def _run_script(script: str, arguments: list[str], is_module: bool) -> int:
    """As `python SCRIPT` or `python -m MODULE` would."""
    sys.argv = [script, *arguments]
    sys.path[0] = str(Path.cwd() if is_module else Path(script).resolve().parent)
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0
