"""`ranvier cache`."""

import argparse
import itertools
import re
from datetime import UTC, datetime, timedelta
from pathlib import PurePath

from ranvier.base import store
from ranvier.base.units import counted, size
from ranvier.cli.common import add_cache_dir, add_json, chosen_cache, print_json, print_table
from ranvier.errors import UsageError

_SHOWN = 20


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", text.upper())
    if not match:
        raise argparse.ArgumentTypeError(f"must be a size such as 500M or 2G, not {text!r}")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=("show", "prune"),
        default="show",
        help="prune removes what is past the limits below, or every entry if no limit is given",
    )
    parser.add_argument("--older-than", type=float, metavar="DAYS", help="prune entries written longer ago than this")
    parser.add_argument("--max-size", type=_bytes, metavar="SIZE", help="prune the oldest, down to a size such as 2G")
    add_cache_dir(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    limited = args.older_than is not None or args.max_size is not None
    if limited and args.action != "prune":
        raise UsageError("bad-option", "--older-than and --max-size belong to `ranvier cache prune`.")
    url = store.location(chosen_cache(args))
    stored = store.contents(url)
    kept = [entry for entry in stored if not entry.partial]
    if args.action == "prune":
        kept = _within(kept, args.older_than, args.max_size) if limited else []
        store.remove(url, sorted(set(stored) - set(kept), key=lambda entry: entry.path))
    removed = len(stored) - len(kept) if args.action == "prune" else 0
    total = sum(entry.bytes for entry in kept)
    if args.json:
        print_json({"location": url, "entries": len(kept), "bytes": total, "removed": removed})
        return 0
    print(
        f"{url}: {counted(len(kept), 'entry', 'entries')}, {size(total)}"
        + (f"; removed {removed}" if args.action == "prune" else "")
    )
    rows = [(PurePath(e.path).name[:20], size(e.bytes), f"{e.written.astimezone():%Y-%m-%d %H:%M}") for e in kept]
    print_table(["newest entries", "size", "written"], rows[:_SHOWN])
    return 0


def _within(newest_first: list[store.Stored], days: float | None, most: int | None) -> list[store.Stored]:
    now = datetime.now(UTC)
    totals = itertools.accumulate(entry.bytes for entry in newest_first)
    return [
        entry
        for entry, total in zip(newest_first, totals, strict=True)
        if (days is None or (now - entry.written) / timedelta(days=1) <= days) and (most is None or total <= most)
    ]
