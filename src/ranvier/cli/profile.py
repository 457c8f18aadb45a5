"""`ranvier profile`, and the report that `ranvier exec --profile` shares with it."""

import argparse
import json
from pathlib import Path

from ranvier import timing
from ranvier.base import files, progress
from ranvier.base.units import duration, share, size
from ranvier.cli.common import add_json, print_json, print_table
from ranvier.errors import printable
from ranvier.runtime.package import load
from ranvier.timing import page, perfetto

_KERNELS_SHOWN = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", type=Path, help="a .rvr file")
    add_report(parser)


def add_report(parser: argparse.ArgumentParser) -> None:
    add_json(parser)
    parser.add_argument("--trace", type=Path, metavar="OUT.json", help="write a timeline that Perfetto opens")
    parser.add_argument("--html", type=Path, metavar="OUT.html", help="write a report as one self-contained page")


def run(args: argparse.Namespace) -> int:
    package = load(args.package)
    with progress.bar("modelling", len(package.program.launches)) as advance:
        profile = timing.profile(package, timeline=wants_timeline(args), advance=advance)
    report(profile, args.package.name, args)
    return 0


def wants_timeline(args: argparse.Namespace) -> bool:
    return bool(args.trace or args.html)


def report(profile: timing.Profile, title: str, args: argparse.Namespace) -> None:
    if args.trace:
        with files.replacing(args.trace) as stream:
            stream.write(json.dumps(perfetto.trace_events(profile), separators=(",", ":")).encode())
    if args.html:
        with files.replacing(args.html) as stream:
            stream.write(page.render(profile, title).encode(errors="replace"))
    if args.json:
        print_json(profile.to_json())
    else:
        print_profile(profile)


def print_profile(profile: timing.Profile) -> None:
    def time(ns: float) -> list[str]:
        return [f"{duration(ns):>9}", f"{share(ns, profile.latency_ns):>5}"]

    print(f"Modelled latency: {duration(profile.latency_ns)} on {profile.chip} (not measured on a device)")
    print(f"Launches: {profile.launch_count:,}, which take {duration(profile.launch_overhead_ns)}")
    print(f"HBM traffic: {size(profile.hbm_bytes)}; instructions: {profile.work.instructions:,}\n")
    print_table(["engine", "busy", "share"], [[name, *time(busy)] for name, busy in profile.engine_busy_ns.items()])
    print()
    shown, rest = profile.kernels[:_KERNELS_SHOWN], profile.kernels[_KERNELS_SHOWN:]
    rows = [
        [each.name, each.calls, *time(each.work.time_ns), each.work.limiting_engine, each.caption] for each in shown
    ]
    if rest:
        calls, time_ns = sum(each.calls for each in rest), sum(each.work.time_ns for each in rest)
        rows.append([f"{len(rest)} others", calls, *time(time_ns), "", ""])
    print_table(["kernel", "calls", "modelled", "share", "limit", "source ops"], rows)
    for note in profile.notes:
        print(printable(f"Note: {note}"))
