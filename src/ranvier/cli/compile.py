"""`ranvier compile`, which takes the command lines of `neuronx-cc compile`."""

import argparse
from pathlib import Path

from ranvier import flags
from ranvier.base import files
from ranvier.base.units import counted, size
from ranvier.cli import overwriting
from ranvier.cli.common import add_model
from ranvier.errors import notify, printable


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="the package (default: MODEL's name, .rvr)")
    parser.add_argument(
        "--weights",
        type=Path,
        metavar="FILE",
        help="a safetensors file or folder, or a .npz file, with the parameters to pack, by name or position",
    )
    flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    settings = flags.settings_from(args)
    output = args.output or Path(f"{args.model.resolve().name.split('.')[0] or 'model'}.rvr")
    files.require_folder(output)
    overwriting.refuse(argparse.Namespace(**vars(args) | {"output": output}))
    from ranvier import api

    package = api.build(args.model, settings, weights=args.weights)
    package.save(output)
    if output.suffix == ".neff":
        message = f"{output} is a Ranvier package, not a NEFF: the vendor's runtime cannot load it. Use `ranvier run`."
        notify(message)
    program, options = package.program, package.options
    counts = f"{counted(program.kernels, 'kernel')} in {counted(len(program.launches), 'launch', 'distinct launches')}"
    print(
        printable(f"{output}: {options.target}, lnc {options.lnc}, {counts}, peak HBM {size(program.hbm_peak_bytes)}")
    )
    print("Compiler status PASS")  # Build scripts written for the vendor's compiler look for this line.
    return 0
