"""`ranvier profile`, and the report that `ranvier exec --profile` shares with it."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from ranvier import timing
from ranvier.base import files, progress
from ranvier.base.units import duration, share, size
from ranvier.cli.common import add_json, print_json, print_table
from ranvier.errors import InputError, UsageError, printable
from ranvier.runtime.package import load
from ranvier.timing import page, perfetto

_KERNELS_SHOWN = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", type=Path, help="a .rvr file, a saved PyTorch module, or a pipeline's folder")
    parser.add_argument(
        "--entry-point", metavar="NAME", help="which to profile, if there are several (default: the first)"
    )
    add_report(parser)


def add_report(parser: argparse.ArgumentParser) -> None:
    add_json(parser)
    parser.add_argument("--trace", type=Path, metavar="OUT.json", help="write a timeline that Perfetto opens")
    parser.add_argument("--html", type=Path, metavar="OUT.html", help="write a report as one self-contained page")
    parser.add_argument(
        "--reorder",
        action=argparse.BooleanOptionalAction,
        help="model a back end that reorders instructions (default: only for kernels that place their own tiles)",
    )


def run(args: argparse.Namespace) -> int:
    if (args.package / "model_index.json").is_file():
        return _profile_pipeline(args)
    package = load(args.package)
    entries = package.entry_points
    if args.entry_point is not None:
        if args.entry_point not in entries:
            raise UsageError(
                "bad-option", f"there is no entry point {args.entry_point!r}. Choose from {list(entries)}."
            )
        package = entries[args.entry_point]
    with progress.bar("modelling", len(package.program.launches)) as advance:
        profile = timing.profile(package, timeline=wants_timeline(args), reorder=args.reorder, advance=advance)
    if others := [name for name in entries if name != package.entry_point]:
        note = f"This is the entry point {package.entry_point!r} alone. --entry-point chooses one of {others}."
        profile = replace(profile, notes=(note, *profile.notes))
    report(profile, args.package.name, args)
    return 0


def _profile_pipeline(args: argparse.Namespace) -> int:
    import ranvier.diffusers
    from ranvier.diffusers import saving

    if not (args.package / saving.MANIFEST).is_file():
        raise InputError("not-traced", f"{args.package} is not compiled. Run ranvier export on it first.")
    if args.json or wants_timeline(args) or args.entry_point or args.reorder is not None:
        parts = args.package / saving.FOLDER
        raise UsageError(
            "bad-option", f"a pipeline's profile takes no flags. Give them with one of the files in {parts}."
        )
    print(printable(str(ranvier.diffusers.load(args.package).profile())))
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
    if profile.work.collective_ns:
        print(
            f"Collectives: {duration(profile.work.collective_ns)}, and the ranks' barrier in each launch that has any"
        )
    if host := profile.host:
        copies = f"{size(host.input_bytes)} in and {size(host.output_bytes)} out"
        print(f"Host traffic: {copies}, which take {duration(host.time_ns)} more")
    print(f"HBM traffic: {size(profile.hbm_bytes)}; instructions: {profile.work.instructions:,}\n")
    print_table(["engine", "busy", "share"], [[name, *time(busy)] for name, busy in profile.engine_busy_ns.items()])
    print()
    shown, rest = profile.kernels[:_KERNELS_SHOWN], profile.kernels[_KERNELS_SHOWN:]
    rows = []
    for each in shown:
        work = each.work
        busiest = f"{work.limiting_engine} {work.busy_share:.0%}"
        rows.append([each.name, each.calls, *time(work.time_ns), busiest, work.waited_for, each.caption])
    if rest:
        calls, time_ns = sum(each.calls for each in rest), sum(each.work.time_ns for each in rest)
        rows.append([f"{len(rest)} others", calls, *time(time_ns), "", "", ""])
    print_table(["kernel", "calls", "modelled", "share", "busiest", "waits for", "source ops"], rows)
    if advice := profile.advice:
        print("\nWhat would help most:")
        for line in advice:
            print(printable(f"  {line}"))
    for note in profile.notes:
        print(printable(f"Note: {note}"))
