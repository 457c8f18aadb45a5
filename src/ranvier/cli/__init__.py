"""The `ranvier` command. Each command is a module here with `configure(parser)` and `run(args) -> int`."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import FrameType

from ranvier import __version__
from ranvier.base import files
from ranvier.cli import overwriting
from ranvier.errors import Error, InputError, InternalError, Notice, UsageError, printable

__all__ = ["main"]

COMMANDS = {
    "compile": "compile a model into a package",
    "export": "compile a Hugging Face model or pipeline into a folder",
    "build": "have the vendor's toolchain make a package's NEFFs, ahead of time",
    "run": "run a package",
    "check": "compile a model, run it, and compare with the framework's own result",
    "inspect": "show what a package holds",
    "profile": "model where a package's time goes",
    "exec": "run a Python script with nki and torch_neuronx importable",
    "lint": "check an NKI kernel without running it",
    "reduce": "shrink a model while a command keeps failing on it",
    "selftest": "run one small kernel for each instruction form and assumption",
    "list-operators": "list the supported operators",
    "explain": "give the cause and cure of an error code",
    "cache": "show or prune the compile cache",
}

EXIT_INPUT = 1
EXIT_USAGE = 2
EXIT_BUG = os.EX_SOFTWARE


def main(argv: Sequence[str] | None = None) -> int:
    command, words = _split(sys.argv[1:] if argv is None else argv)
    if command == "exec":  # What the script raises, and how it shows warnings, is the script's own business.
        return _report_errors(command, words, own=Error)
    with warnings.catch_warnings():
        warnings.simplefilter("default", Notice)
        warnings.showwarning = show_warning
        previous = signal.signal(signal.SIGTERM, _terminate)
        try:
            return _report_errors(command, words, own=Exception)
        finally:
            signal.signal(signal.SIGTERM, previous)


def _split(words: Sequence[str]) -> tuple[str, list[str]]:
    """The command and its arguments. As with `neuronx-cc`, flags may come before `compile`."""
    if words and words[0] in COMMANDS:
        return words[0], list(words[1:])
    for command in ("compile", "list-operators"):
        if command in words and words[0].startswith("-"):
            at = words.index(command)
            return command, [*words[:at], *words[at + 1 :]]
    parser = argparse.ArgumentParser(
        prog="ranvier",
        description="An open compiler for AWS Trainium and Inferentia2.",
        epilog="commands:\n" + "\n".join(f"  {name:16}{summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", "-V", action="version", version=f"ranvier {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see `ranvier COMMAND --help`")
    if not words:
        parser.exit(EXIT_USAGE, f"{parser.format_help()}\nranvier: error: give a command\n")
    return parser.parse_args(words[:1]).command, list(words[1:])


def _report_errors(command: str, words: list[str], own: type[Exception]) -> int:
    try:
        module = import_module(f"{__name__}.{command.replace('-', '_')}")
        parser = argparse.ArgumentParser(prog=f"ranvier {command}", description=COMMANDS[command], allow_abbrev=False)
        module.configure(parser)
        args = _parse(parser, words)
        overwriting.refuse(args)
        status: int = module.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        return 128 + signal.SIGPIPE
    except own as error:
        return _report(error)
    return status


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    if parser.get_default("intermixed"):
        return parser.parse_intermixed_args(words)
    if parser.get_default("no_effect") is None:
        return parser.parse_args(words)
    from ranvier import flags  # The command takes the compiler's flags, which the environment adds to.

    return flags.parse_with(parser, words)


def _report(error: Exception) -> int:
    if os.environ.get("RANVIER_TRACEBACK"):
        raise error
    if full := _full_disk_behind(error):
        error = files.unwritable(full.filename or "a file", full)
    elif isinstance(error, MemoryError):
        error = Error("host-memory", "this machine ran out of memory. Use a smaller batch, or a larger machine.")
    elif not isinstance(error, Error):
        advice = "This is a bug in Ranvier. Please report it; RANVIER_TRACEBACK=1 shows where it arose."
        error = InternalError("internal", f"{type(error).__name__}: {error}\n{advice}")
    bug = isinstance(error, InternalError)
    print(f"{'internal error' if bug else 'error'} {printable(str(error))}", file=sys.stderr)
    return EXIT_BUG if bug else EXIT_USAGE if isinstance(error, UsageError) else EXIT_INPUT


def _full_disk_behind(error: BaseException | None) -> OSError | None:
    """A disk can fill up under any write, a library's too, and that is nobody's bug."""
    while error is not None and not isinstance(error, InputError):
        if isinstance(error, OSError) and files.is_out_of_space(error):
            return error
        error = error.__cause__ or error.__context__
    return None


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)


def _terminate(number: int, _: FrameType | None) -> None:
    """Unwinds the stack, so that half-written files are removed."""
    sys.exit(128 + number)
