"""`ranvier reduce`: shrinks an HLO module while a command keeps failing on it in the same way."""

import argparse
import contextlib
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ranvier.base import files
from ranvier.debug.shrink import reduce, size_of
from ranvier.errors import InputError, UsageError, notify, printable
from ranvier.frontends.hlo import loading
from ranvier.frontends.hlo.schema import Proto

_PLACEHOLDER = "{}"
_SHOWN_CHARACTERS = 600


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --output FILE [--match REGEX] [--timeout SECONDS] -- COMMAND ... {} ..."
    parser.add_argument("model", type=Path, metavar="MODEL", help="HLO or StableHLO, or a folder that holds it")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="the smallest HLO proto so far")
    parser.add_argument("--match", metavar="REGEX", help="what the command's output must go on containing")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="stop each run of the command after this long")
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="run with a candidate's path in place of {}")


@dataclass(frozen=True)
class _Outcome:
    status: int | None
    """`None` if the command ran out of time."""
    output: str

    def __str__(self) -> str:
        if self.status is None:
            return "runs out of time"
        return f"exits with status {self.status}" if self.status >= 0 else f"is ended by signal {-self.status}"


class _Command:
    def __init__(self, words: Sequence[str], timeout: float | None, folder: Path) -> None:
        self.path, self.timeout, self.runs = folder / "model.pb", timeout, 0
        self.words = [word.replace(_PLACEHOLDER, str(self.path)) for word in words]

    def __call__(self, module: Proto) -> _Outcome:
        self.runs += 1
        with files.replacing(self.path) as stream:
            stream.write(module.SerializeToString())
        # A file, since a pipe would stay open for as long as any process that the command left behind.
        with tempfile.TemporaryFile() as log:
            try:
                process = subprocess.Popen(
                    self.words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
            except OSError as error:
                message = f"cannot run {shlex.quote(self.words[0])}: {error.strerror}. Check the words after --."
                raise UsageError("bad-option", message) from None
            try:
                status: int | None = process.wait(self.timeout)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(0)
            return _Outcome(status, log.read().decode(errors="replace"))


def run(args: argparse.Namespace) -> int:
    pattern = _checked(args)
    module = loading.load(args.model).proto
    with tempfile.TemporaryDirectory(prefix="ranvier-") as folder:
        command = _Command(args.command, args.timeout, Path(folder))
        first = command(module)
        _require_failure(first, pattern, args.model)
        print(f"{size_of(module).instructions:,} instructions: the command {first}", file=sys.stderr)

        def fails(candidate: Proto) -> bool:
            outcome = command(candidate)
            return outcome.status == first.status and bool(pattern.search(outcome.output))

        def save(best: Proto) -> None:
            with files.replacing(args.output) as stream:
                stream.write(best.SerializeToString())
            size = size_of(best)
            print(
                f"run {command.runs}: {size.instructions:,} instructions, {size.elements:,} elements", file=sys.stderr
            )

        best = reduce(module, fails, save)
    if best is module:
        problem = "the failure went away as soon as dead code, aliases and the schedule were removed"
        raise InputError("not-reproduced", f"{problem}. Check that the command fails on every run.")
    size = size_of(best)
    if size.weights:
        notify(
            f"the failure needs the values of {size.weights} constants, so they stay. Look before you share the file."
        )
    print(printable(f"{args.output}: {size.instructions:,} instructions remain, after {command.runs} runs"))
    return 0


def _checked(args: argparse.Namespace) -> re.Pattern[str]:
    if not any(_PLACEHOLDER in word for word in args.command):
        raise UsageError("bad-option", "the command must have {} where the model's path goes.")
    if args.timeout is not None and not 0 < args.timeout < math.inf:
        raise UsageError("bad-option", "--timeout must be a positive number of seconds.")
    if args.output.exists() and args.model.exists() and args.output.samefile(args.model):
        raise UsageError("bad-option", "--output is the model itself, which would be lost. Name another file.")
    try:
        return re.compile(args.match or "", re.MULTILINE)
    except re.error as error:
        raise UsageError("bad-option", f"--match is not a regular expression: {error}.") from None


def _require_failure(outcome: _Outcome, pattern: re.Pattern[str], model: Path) -> None:
    ending = f" Its output ends:\n{outcome.output[-_SHOWN_CHARACTERS:]}" if outcome.output.strip() else ""
    if not pattern.search(outcome.output):
        problem = f"on {model} the command {outcome}, and prints nothing that fits --match."
        raise InputError("not-reproduced", problem + ending)
    if outcome.status == 0 and not pattern.pattern:
        problem = f"the command succeeds on {model}. If only its output shows the failure, give --match."
        raise InputError("not-reproduced", problem + ending)
