"""What the user asked of one compilation."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from ranvier.errors import UnsupportedError, UsageError
from ranvier.target import TARGETS

AUTO_CASTS = ("none", "matmult", "all")
AUTO_CAST_TYPES = ("bf16", "fp16", "tf32", "fp8_e4m3")
OPTLEVELS = (1, 2, 3)
FEWEST_INSTRUCTIONS = 1000

_REFUSED_TARGETS = {
    "inf1": "Inf1's cores cannot run NKI, which is the only public way onto a Neuron chip. "
    "Compile for inf2 instead, or keep using the vendor's neuron-cc for Inf1.",
}


@dataclass(frozen=True, slots=True)
class Options:
    """Everything, besides the model, that decides the generated code."""

    target: str = "trn2"
    lnc: int = 1
    auto_cast: str = "none"
    auto_cast_type: str = "bf16"
    keep_fp32: tuple[str, ...] = ()
    """Layers, by module path or source name, that auto-cast leaves alone."""
    native_int64: bool = False
    narrow_float64: bool = False
    """Whether float64 work may be done in float32. The chip has no float64."""
    optlevel: int = 2
    max_instructions: int = 100_000

    def __post_init__(self) -> None:
        require_target(self.target)
        _require(f"lnc on {self.target}", self.lnc, TARGETS[self.target].logical_core_sizes)
        _require("auto-cast", self.auto_cast, AUTO_CASTS)
        _require("auto-cast-type", self.auto_cast_type, AUTO_CAST_TYPES)
        _require("native-int64", self.native_int64, (False, True))
        _require("narrow-float64", self.narrow_float64, (False, True))
        _require("optlevel", self.optlevel, OPTLEVELS)
        if not isinstance(self.max_instructions, int) or self.max_instructions < FEWEST_INSTRUCTIONS:
            problem = f"must be a whole number, at least {FEWEST_INSTRUCTIONS}, not {self.max_instructions!r}"
            raise UsageError("bad-option", f"max-instructions {problem}.")


@dataclass(frozen=True, slots=True)
class Settings:
    """The options, and what a compilation should do on the side."""

    options: Options = field(default_factory=Options)
    cache: bool | str = True
    """A folder or URL; `True` for the default one."""
    dump_ir: Path | None = None
    verbose: int = logging.WARNING
    logfile: Path | None = None


def require_target(name: str) -> None:
    if name in _REFUSED_TARGETS:
        raise UnsupportedError("unsupported-target", f"{name} is not a target: {_REFUSED_TARGETS[name]}")
    _require("target", name, TARGETS)


def _require(option: str, value: object, choices: Collection[object]) -> None:
    if not any(value == choice and type(value) is type(choice) for choice in choices):
        allowed = " or ".join(map(str, choices))
        raise UsageError("bad-option", f"{option} must be {allowed}, not {value!r}.")
