"""`ranvier compile`, which takes the command lines of `neuronx-cc compile`."""

import argparse
from pathlib import Path

from ranvier import flags
from ranvier.base import files
from ranvier.base.units import counted, size
from ranvier.cli import overwriting
from ranvier.cli.common import add_model, source_and_settings
from ranvier.errors import notify, printable
from ranvier.options import Settings
from ranvier.runtime.adapters import toolchain
from ranvier.runtime.package import Package


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--output", "-o", type=Path, metavar="FILE", help="the package, or a .neff (default: MODEL's name, .rvr)"
    )
    parser.add_argument(
        "--weights",
        type=Path,
        metavar="FILE",
        help="a safetensors file or folder, or a .npz file, with the parameters to pack, by name or position",
    )
    flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    output = args.output or Path(f"{args.model.resolve().name.split('.')[0] or 'model'}.rvr")
    files.require_folder(output)
    overwriting.refuse(argparse.Namespace(**vars(args) | {"output": output}))
    package = _write(output, *source_and_settings(args), args.weights)
    program, options = package.program, package.options
    counts = f"{counted(program.kernels, 'kernel')} in {counted(len(program.launches), 'launch', 'distinct launches')}"
    print(
        printable(f"{output}: {options.target}, lnc {options.lnc}, {counts}, peak HBM {size(program.hbm_peak_bytes)}")
    )
    print("Compiler status PASS")  # Build scripts written for the vendor's compiler look for this line.
    return 0


def _write(output: Path, model: Path | bytes, settings: Settings, weights: Path | None) -> Package:
    from ranvier import api
    from ranvier.api.neff import compile_to_neff

    wants_neff = output.suffix.lower() == ".neff"
    if wants_neff and toolchain.is_installed():
        package, data = compile_to_neff(model, settings, weights)
        with files.replacing(output) as stream:
            stream.write(data)
        return package
    package = api.build(model, settings, weights=weights)
    package.save(output)
    if wants_neff:
        reason = "the vendor's nki and neuronx-cc, which make those, are not installed"
        notify(f"{output} is a Ranvier package, not a NEFF: {reason}. `ranvier run` can load it.")
    return package
