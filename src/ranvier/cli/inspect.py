"""`ranvier inspect`."""

import argparse
from pathlib import Path

from ranvier.base.units import size
from ranvier.cli.common import add_json, print_json, print_table
from ranvier.errors import UsageError, printable
from ranvier.runtime.package import Package, load


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", type=Path, metavar="PACKAGE", help="a .rvr file, or a saved PyTorch module")
    add_entry_point(parser, "all of them, but the first for --json and --source")
    add_json(parser)
    parser.add_argument("--source", action="store_true", help="print the NKI source")


def add_entry_point(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--entry-point", metavar="NAME", help=f"which, if there are several (default: {default})")


def chosen(package: Package, name: str | None) -> Package:
    entries = package.entry_points
    if name is not None and name not in entries:
        raise UsageError("bad-option", f"there is no entry point {name!r}. Choose from {list(entries)}.")
    return package if name is None else entries[name]


def run(args: argparse.Namespace) -> int:
    package = chosen(load(args.package), args.entry_point)
    if args.source:
        print(printable(package.source), end="")
    elif args.json:
        print_json(package.describe())
    else:
        for each in [package] if args.entry_point else package.entry_points.values():
            _print_facts(each)
    return 0


def _print_facts(package: Package) -> None:
    facts = package.describe()
    options = facts["options"]
    cast = options["auto_cast"] + ("" if options["auto_cast"] == "none" else f", to {options['auto_cast_type']}")
    summary = {
        "target": f"{facts['target']}, lnc {facts['lnc']}",
        "compiler": facts["compiler"],
        "auto-cast": cast,
        "MACs": f"{facts['macs']:,}",
        "kernels": f"{facts['kernels']:,}",
        "launches": f"{facts['launch_count']:,}, of which {len(facts['launches']):,} distinct",
        "weights": size(facts["weight_bytes"]) + ("" if facts["has_weights"] else ", without values"),
        "peak HBM": size(facts["hbm_peak_bytes"]),
    }
    if (count := len(facts["entry_points"])) > 1:
        shared = size(facts["stored_weight_bytes"])
        summary["entry point"] = f"{facts['entry_point']}, one of {count} that hold {shared} of weights in all"
    if facts["toolchain"]:
        summary["NEFFs"] = ", ".join(f"{tool} {version}" for tool, version in facts["toolchain"].items())
    if facts["simulator_only"]:
        summary["runs on"] = "the simulator only. For a device, compile it again"
    print_table(["model", facts["name"]], list(summary.items()))
    for kind, heading in {"inputs": "input", "state": "state", "outputs": "output"}.items():
        rows = [(p["name"], p["dtype"] + (" complex" if "complex" in p else ""), p["shape"]) for p in facts[kind]]
        print_table([heading, "type", "shape"], rows)
    launches = [(launch["name"], launch["instructions"], launch["calls"]) for launch in facts["launches"]]
    print_table(["launch", "instructions", "calls"], launches)
