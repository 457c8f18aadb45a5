"""`ranvier explain`."""

import argparse
import difflib
import textwrap
import tomllib
from importlib.resources import files

from ranvier.errors import InputError


def catalogue() -> dict[str, dict[str, str]]:
    """The `cause` and the `cure` for each code."""
    return tomllib.loads(files("ranvier").joinpath("errors.toml").read_text(encoding="utf-8"))


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("code", nargs="?", metavar="CODE", help="as an error shows it; without one, a table of all")


def run(args: argparse.Namespace) -> int:
    entries = catalogue()
    if args.code is None:
        print("| Code | Cause | Cure |\n|---|---|---|")
        for code, entry in sorted(entries.items()):
            print(f"| `{code}` | {entry['cause']} | {entry['cure']} |")
        return 0
    code = args.code.strip("[] ").lower().replace("_", "-")
    if code not in entries:
        near = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(code, entries, n=1))
        raise InputError("unknown-code", f"no error has the code {args.code!r}.{near} `ranvier explain` lists them.")
    print(code)
    for part in ("cause", "cure"):
        print(textwrap.fill(entries[code][part], 100, initial_indent=f"  {part + ':':7}", subsequent_indent=" " * 9))
    return 0
