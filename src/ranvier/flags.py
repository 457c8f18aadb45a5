"""The vendor compiler's flags, as they come from a command line, `compiler_args` or NEURON_CC_FLAGS."""

import argparse
import logging
import os
import re
import shlex
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ranvier.device.chip import default_chip, has_chosen_chip
from ranvier.errors import UsageError, notify
from ranvier.options import AUTO_CAST_TYPES, AUTO_CASTS, OPTLEVELS, Options, Settings
from ranvier.target import TARGETS

__all__ = ["add_arguments", "add_framework", "cache_in_environment", "parse", "parse_with", "settings_from"]

_DEFAULTS = Options()
_LEVELS = ("debug", "info", "warning", "error", "critical")
_MODEL_TYPES = ("generic", "transformer", "transformer-inference", "unet-inference")
_DOWNCAST_MODES = ("default", "all", "none")
_DOWNCAST_OPS = ("dot", "scatter", "all_reduce", "reduce_scatter", "pow")

# The vendor's back end has an open-ended family of undocumented flags.
_INTERNAL = re.compile(r"--(((en|dis)able-)?internal-[\w-]+|(tensorizer|hlo2penguin)-options)(=.*)?", re.DOTALL)
# People also write a flag and its value, or several flags, as one item of a list.
_SEVERAL = re.compile(r"\s*-[\w-]+(\s|=[^-\s]\S*\s+-)")


def _one_of(*choices: str) -> Callable[[str], str]:
    def check(value: str) -> str:
        if value not in choices:
            raise argparse.ArgumentTypeError(f"must be {' or '.join(choices)}, not {value!r}")
        return value

    return check


def _downcasts(value: str) -> str:
    if value not in _DOWNCAST_MODES and not set(value.split(",")) <= set(_DOWNCAST_OPS):
        allowed = f"{', '.join(_DOWNCAST_MODES)} or a list of {','.join(_DOWNCAST_OPS)}"
        raise argparse.ArgumentTypeError(f"must be {allowed}, not {value!r}")
    return value


def _level(value: str) -> int:
    if value.isdecimal():
        return int(value)
    name = "warning" if value.lower() == "warn" else _one_of(*_LEVELS)(value.lower())
    return logging.getLevelNamesMapping()[name.upper()]


# Each flag that changes nothing here: the check of its value, if it takes one, and the reason.
_NO_EFFECT: dict[str, tuple[Callable[[str], object] | None, str]] = {
    "--model-type": (_one_of(*_MODEL_TYPES), "schedules are chosen by cost, for every kind of model"),
    "--distribution-strategy": (_one_of("generic", "llm-training", "NEMO"), "collectives run as the model has them"),
    "--implicit-integer-downcast": (_downcasts, "integer arithmetic never takes a lossy path"),
    "--disable-mixed-precision-accumulation": (None, "sums always accumulate in float32"),
    "--enable-saturate-infinity": (None, "transposes never turn an infinity into a NaN"),
    "--enable-fast-context-switch": (None, "weights are always uploaded at the first run"),
    "--enable-fast-loading-neuron-binaries": (None, "a package is never compressed"),
    "--execute-repetition": (int, "a package runs once for each call"),
    "--retry_failed_compilation": (None, "failures are never cached"),
    "--hbm-scratchpad-page-size": (int, "a launch's scratch memory has the runtime's default pages"),
    "--disable-dge": (None, "each transfer's descriptors are chosen with its kernel"),
    "--compile_workdir": (str, "use --dump-ir to keep each stage"),
    "--temp-dir": (str, "TMPDIR says where temporary files go"),
    "--dump": (str, "use --dump-ir to keep each stage"),
}
_INF1_ONLY: dict[str, str] = {
    "--fast-math": "use --auto-cast and --auto-cast-type",
    "--fp32-cast": "use --auto-cast and --auto-cast-type",
    "--neuroncore-pipeline-cores": "a model runs on one logical core",
    "--pipeline": "use --dump-ir to keep each stage",
}


class _Note(argparse.Action):
    """Records that a flag with no effect was given. `const` holds the reason."""

    def __call__(self, _: argparse.ArgumentParser, args: argparse.Namespace, __: Any, flag: str | None = None) -> None:
        args.no_effect = args.no_effect | {flag: self.const}


def add_framework(add: Callable[..., object]) -> None:
    def check(value: str) -> str:
        return _one_of("XLA", "TENSORFLOW")(value.upper())

    add("--framework", type=check, metavar="XLA|TENSORFLOW", help="TENSORFLOW reads a frozen GraphDef (default: XLA)")


def add_arguments(parser: argparse.ArgumentParser, *, target: str | None = None) -> None:
    add = parser.add_argument_group("compiler options").add_argument
    add_framework(add)
    add("--io-config", metavar="JSON", help="a TensorFlow model's inputs and outputs: a file, a URL or the JSON itself")
    add(
        "--target",
        default=target,
        metavar="|".join(TARGETS),
        help="the chip (default: NEURON_PLATFORM_TARGET_OVERRIDE, else this machine's, else trn2)",
    )
    add(
        *("--lnc", "-lnc", "--logical-nc-config"),
        type=int,
        metavar="1|2",
        help="cores in a logical core (default: NEURON_LOGICAL_NC_CONFIG, else as many as the chip allows)",
    )
    add("--auto-cast", choices=AUTO_CASTS, default=_DEFAULTS.auto_cast, help="which float32 work to narrow")
    add("--auto-cast-type", choices=AUTO_CAST_TYPES, default=_DEFAULTS.auto_cast_type, help="what to narrow it to")
    add("--keep-fp32", action="append", default=[], metavar="LAYER,...", help="layers that auto-cast leaves alone")
    add(
        "--native-int64",
        choices=("default", "enabled", "disabled"),
        default="default",
        help="enabled keeps all 64 bits of integer inputs and outputs",
    )
    add("--narrow-float64", action="store_true", help="compute float64 in float32, where it is otherwise refused")
    add("--optlevel", "-O", type=int, choices=OPTLEVELS, default=_DEFAULTS.optlevel, help="1 compiles quickest")
    add("--enable-experimental-O1", dest="optlevel", action="store_const", const=1, help=argparse.SUPPRESS)
    add("--enable-mixed-precision-accumulation", action="store_true", help=argparse.SUPPRESS)  # Always so.
    add(
        "--max-instructions",
        type=int,
        default=_DEFAULTS.max_instructions,
        metavar="N",
        help="the most instructions in one launch, after unrolling (default: %(default)s)",
    )
    add(
        *("--verbose", "--log_level"),
        type=_level,
        default=logging.WARNING,
        metavar="LEVEL",
        help=f"{', '.join(_LEVELS)} or a number; info gives the op histogram, the MAC count and each pass's time",
    )
    add("--logfile", type=Path, metavar="FILE", help="write that information to FILE")
    add("--dump-ir", type=Path, metavar="DIR", help="write the result of every stage into DIR")
    add("--cache_dir", "--cache-dir", metavar="URL", help="the compile cache (default: NEURON_COMPILE_CACHE_URL)")
    add("--no_cache", "--no-cache", action="store_true", help="neither read nor write the compile cache")

    ignored = parser.add_argument_group("neuronx-cc's flags that have no effect here").add_argument
    parser.set_defaults(no_effect={})
    for flag, (check, reason) in _NO_EFFECT.items():
        value: dict[str, Any] = {"type": check, "metavar": "X"} if check else {"nargs": 0}
        ignored(flag, action=_Note, const=reason, help=reason, **value)
    for flag, reason in _INF1_ONLY.items():
        count = "+" if flag in ("--fast-math", "--pipeline") else None
        ignored(flag, action=_Note, const=f"it is for Inf1; {reason}", nargs=count, help=argparse.SUPPRESS)


def parse_with(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Parses NEURON_CC_FLAGS and then `words`, so that the right-most of competing flags wins.

    The variable is shared with the vendor's compiler, so a flag in it that Ranvier does not know is only noted.
    """
    args, unknown, internal = _inherited(parser.get_default("target"))
    words, more_internal = _without_internal(words)
    args, left = parser.parse_known_args(words, args)
    if mistakes := [word for word in left if word not in unknown]:  # The frameworks repeat the variable here.
        parser.error(f"unrecognized arguments: {' '.join(mistakes)}")
    reasons = dict.fromkeys(internal + more_internal, "it is for the vendor's own passes")
    strangers = [word for word in unknown if word.startswith("-")] or unknown
    reasons |= dict.fromkeys(strangers, "it is in NEURON_CC_FLAGS, and Ranvier does not know it")
    args.no_effect = args.no_effect | {word.partition("=")[0]: reason for word, reason in reasons.items()}
    return args


def cache_in_environment() -> bool | str:
    """What NEURON_CC_FLAGS says of the cache, as `Settings.cache` has it."""
    return _cache(_inherited(None)[0])


def _cache(args: argparse.Namespace) -> bool | str:
    return False if args.no_cache else args.cache_dir or True


def _inherited(target: str | None) -> tuple[argparse.Namespace, list[str], list[str]]:
    """NEURON_CC_FLAGS as parsed, its unknown words, and its internal flags."""
    parser = _Parser(prog="NEURON_CC_FLAGS", add_help=False, allow_abbrev=False)
    add_arguments(parser, target=target)
    words, internal = _without_internal(_split(os.environ.get("NEURON_CC_FLAGS", "")))
    return *parser.parse_known_args(words), internal


def _without_internal(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The other words, and the internal flags. Such a flag takes the next word, unless that is a flag or a file."""
    kept: list[str] = []
    internal: list[str] = []
    remaining = deque(words)
    while remaining and remaining[0] != "--":
        word = remaining.popleft()
        if not _INTERNAL.fullmatch(word):
            kept.append(word)
            continue
        internal.append(word)
        if remaining and "=" not in word:
            stands_alone = remaining[0].startswith("-") or os.path.exists(remaining[0])
            if word.endswith("-options") or not stands_alone:
                remaining.popleft()
    return [*kept, *remaining], internal


def settings_from(args: argparse.Namespace, *, reads_tensorflow: bool = False) -> Settings:
    """`--framework TENSORFLOW` marks a command line for Inf1, whose nearest relative is inf2."""
    is_for_inf1 = args.framework == "TENSORFLOW" and args.target is None
    target, lnc = default_chip("inf2" if is_for_inf1 and not has_chosen_chip() else args.target, args.lnc)
    if is_for_inf1:
        notify(f"Inf1 cannot run NKI, so --framework TENSORFLOW compiles for {target}. --target chooses another chip.")
    if args.io_config is not None and not reads_tensorflow:
        notify("--io-config has no effect here: it is for TensorFlow models.")
    options = Options(
        target=target,
        lnc=lnc,
        auto_cast=args.auto_cast,
        auto_cast_type=args.auto_cast_type,
        keep_fp32=tuple(layer for layers in args.keep_fp32 for layer in layers.split(",") if layer),
        native_int64=args.native_int64 == "enabled",
        narrow_float64=args.narrow_float64,
        optlevel=args.optlevel,
        max_instructions=args.max_instructions,
    )
    for flag, reason in args.no_effect.items():
        notify(f"{flag} has no effect here: {reason}.")
    return Settings(options, _cache(args), args.dump_ir, args.verbose, args.logfile)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        origin = f" (in {self.prog})" if self.prog == "NEURON_CC_FLAGS" else ""
        raise UsageError("bad-option", f"{message}{origin}. `ranvier compile --help` lists the compiler's flags.")


def parse(compiler_args: str | Sequence[str] | None, *, target: str | None = None) -> Settings:
    """Reads `compiler_args` as the vendor's `trace` does.

    Unless a flag names the target, it is `target`, or else `default_chip`'s.
    """
    parser = _Parser(add_help=False, allow_abbrev=False)
    add_arguments(parser, target=target)
    if isinstance(compiler_args, str):
        return settings_from(parse_with(parser, _split(compiler_args)))
    items = [str(item) for item in compiler_args or () if item != ""]
    words = [word for item in items for word in (_split(item) if _SEVERAL.match(item) else [item])]
    return settings_from(parse_with(parser, words))


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError("bad-option", f"cannot split the flags {text!r}: {error}.") from None
