"""`ranvier build`."""

import argparse
import os
import zipfile
from pathlib import Path

from ranvier import device
from ranvier.base import files, progress
from ranvier.base.units import counted, size
from ranvier.cli.common import add_cache_dir, chosen_cache
from ranvier.device import neffs
from ranvier.errors import UsageError, printable, require_extra
from ranvier.runtime.adapters import toolchain
from ranvier.runtime.code import MANIFEST
from ranvier.runtime.package import Package, load

_MOST_JOBS = 4
"""By default. Each compiler can take gigabytes."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", type=Path, metavar="PACKAGE", help="a package, or a saved PyTorch module")
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="the result (default: PACKAGE gains them)")
    jobs = min(_MOST_JOBS, os.cpu_count() or 1)
    parser.add_argument("--jobs", "-j", type=int, default=jobs, metavar="N", help="launches to compile at once")
    add_cache_dir(parser)
    parser.add_argument("--no_cache", "--no-cache", action="store_true", help="neither read nor write the cache")


def run(args: argparse.Namespace) -> int:
    if args.jobs < 1:
        raise UsageError("bad-option", f"--jobs must be at least 1, not {args.jobs}.")
    output = args.output or args.package
    files.require_folder(output)
    package = load(args.package)
    if _is_package(args.package):
        summary = _build(package, args)
        package.save(output)
    else:
        require_extra("torch", f"saving the module {args.package} again")
        from ranvier.torch import load as load_module

        module = load_module(args.package)
        summary = _build(module.package, args)
        module.save(output)
    print(printable(f"{output}: {summary}"))
    return 0


def _is_package(path: Path) -> bool:
    with files.reading(path) as stream, zipfile.ZipFile(stream) as members:
        return MANIFEST in members.namelist()


def _build(package: Package, args: argparse.Namespace) -> str:
    launches = package.launches()
    with device.reporting(), progress.bar("building", len(launches)) as advance:
        tools = " and ".join(f"{tool} {version}" for tool, version in toolchain.versions().items())
        built = neffs.build_all(launches, False if args.no_cache else chosen_cache(args), args.jobs, advance)
    package.set_neffs(built)
    total = size(sum(neff.data.nbytes for neff in built.values()))
    return f"{counted(len(built), 'NEFF')} for {package.options.target}, {total}, built by {tools}"
