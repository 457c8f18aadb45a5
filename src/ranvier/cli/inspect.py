"""`ranvier inspect`."""

import argparse
from pathlib import Path

from ranvier.base.units import size
from ranvier.cli.common import add_json, print_json, print_table
from ranvier.errors import printable
from ranvier.runtime.package import load


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", type=Path, metavar="PACKAGE")
    add_json(parser)
    parser.add_argument("--source", action="store_true", help="print the NKI source")


def run(args: argparse.Namespace) -> int:
    package = load(args.package)
    facts = package.describe()
    if args.source:
        print(printable(package.source), end="")
    elif args.json:
        print_json(facts)
    else:
        options = facts["options"]
        cast = options["auto_cast"] + ("" if options["auto_cast"] == "none" else f", to {options['auto_cast_type']}")
        summary = {
            "target": f"{facts['target']}, lnc {facts['lnc']}",
            "compiler": facts["compiler"],
            "auto-cast": cast,
            "MACs": f"{facts['macs']:,}",
            "kernels": f"{facts['kernels']:,}",
            "launches": f"{facts['launch_count']:,}, of which {len(facts['launches']):,} distinct",
            "weights": size(facts["weight_bytes"]),
            "peak HBM": size(facts["hbm_peak_bytes"]),
        }
        print_table(["model", facts["name"]], list(summary.items()))
        for kind, heading in {"inputs": "input", "state": "state", "outputs": "output"}.items():
            print_table([heading, "type", "shape"], [(p["name"], p["dtype"], p["shape"]) for p in facts[kind]])
        rows = [(launch["name"], launch["instructions"], launch["calls"]) for launch in facts["launches"]]
        print_table(["launch", "instructions", "calls"], rows)
    return 0
