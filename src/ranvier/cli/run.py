"""`ranvier run`."""

import argparse
from pathlib import Path

from ranvier.cli import arrays
from ranvier.cli.common import add_device, add_strict
from ranvier.cli.inspect import add_entry_point, chosen
from ranvier.errors import UsageError
from ranvier.runtime.package import load


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", type=Path, metavar="PACKAGE")
    add_entry_point(parser, "the only one")
    arrays.add_inputs(parser)
    parser.add_argument(
        "--outputs", "-o", type=Path, metavar="FILE", help="a .npz, .safetensors or .npy file to hold arr_0, arr_1..."
    )
    add_device(parser)
    add_strict(parser)


def run(args: argparse.Namespace) -> int:
    package = chosen(load(args.package), args.entry_point)
    if args.entry_point is None and len(names := list(package.entry_points)) > 1:
        # The first may be only a part of the model, before an op that runs in PyTorch.
        raise UsageError("bad-option", f"{args.package} has the entry points {names}. Choose one with --entry-point.")
    inputs = arrays.read(args.inputs or [], package.inputs)
    if args.outputs:
        arrays.require_writable(args.outputs, len(package.outputs))
    outputs = package.run(*inputs, device=args.device, strict=args.strict, perturb=args.perturb)
    if args.outputs:
        arrays.write(args.outputs, outputs)
    for index, output in enumerate(outputs):
        print(f"arr_{index}: {output.dtype.name}{list(output.shape)}" + ("" if args.outputs else f"\n{output}"))
    return 0
