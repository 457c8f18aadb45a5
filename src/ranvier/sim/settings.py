"""The settings under which kernels are simulated."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from ranvier.errors import InputError, UnsupportedError
from ranvier.sim.trace import Trace
from ranvier.target import TARGETS, Target

PERTURB_VARIABLE = "RANVIER_PERTURB"
CAUTIOUS_VARIABLE = "RANVIER_CAUTIOUS"
_TARGET_VARIABLE = "NEURON_PLATFORM_TARGET_OVERRIDE"
_LNC_VARIABLE = "NEURON_LOGICAL_NC_CONFIG"
_GENERATIONS = {"gen2": "trn1", "gen3": "trn2", "gen4": "trn3"}

Advance = Callable[[int], object]
Progress = Callable[[str, int], AbstractContextManager[Advance]]


@dataclass(frozen=True, eq=False)
class Settings:
    target: Target | str | None = None
    lnc: int | None = None
    strict: bool = False
    device_rules: bool = True
    cautious: bool = False
    perturb: bool | None = None
    on_launch: Callable[[Trace], object] | None = None
    progress: Progress | None = None

    def resolve_target(self) -> Target:
        if isinstance(self.target, Target):
            return self.target
        name = self.target or os.environ.get(_TARGET_VARIABLE) or "trn2"
        if target := TARGETS.get(_GENERATIONS.get(name, name)):
            return target
        origin = "" if self.target else f" (from {_TARGET_VARIABLE})"
        choices = ", ".join([*TARGETS, *_GENERATIONS])
        raise UnsupportedError("nki-target", f"cannot simulate the target {name!r}{origin}; choose one of {choices}")

    def resolve_lnc(self) -> int | None:
        """The logical core size that the runtime is set to, if it is set."""
        text = os.environ.get(_LNC_VARIABLE)
        if self.lnc or not text:
            return self.lnc
        if text not in ("1", "2"):
            raise InputError("nki-launch", f"{_LNC_VARIABLE} is {text!r}; set it to 1 or 2")
        return int(text)

    def resolve_perturb(self) -> bool:
        return _is_set(PERTURB_VARIABLE) if self.perturb is None else self.perturb

    def resolve_cautious(self) -> bool:
        return self.cautious or _is_set(CAUTIOUS_VARIABLE)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")


_DEFAULT = Settings()
_own: ContextVar[Settings | None] = ContextVar("settings", default=None)
process_wide: list[Settings] = []
"""Those of each open `simulating` block, oldest first."""


def current_settings() -> Settings:
    """This thread's settings. A thread without any of its own follows the newest `simulating` block."""
    return _own.get() or next(reversed(process_wide), _DEFAULT)


@contextmanager
def configured(
    target: Target | str | None = None,
    *,
    lnc: int | None = None,
    strict: bool = False,
    device_rules: bool = True,
    cautious: bool = False,
    perturb: bool | None = None,
    on_launch: Callable[[Trace], object] | None = None,
    progress: Progress | None = None,
) -> Iterator[None]:
    """Run this thread's kernels with these settings. Nothing outside the thread changes.

    `target`, `lnc` and `perturb` default to their environment variables, read at each launch. `strict` turns warnings
    into errors. Without `device_rules`, the chip is as the vendor documents it, not as others have found it.
    `cautious` widens those rules to forms that some kernels are known to get away with. `perturb` gives each activation
    its reported error. `on_launch` is given each launch's trace before it runs. A long launch runs inside
    `progress(name, instructions)`. An enclosing block's settings still hold, but for `target`, `lnc` and `progress`.
    """
    outer = current_settings()
    settings = Settings(
        target=target,
        lnc=lnc,
        strict=strict or outer.strict,
        device_rules=device_rules and outer.device_rules,
        cautious=cautious or outer.cautious,
        perturb=outer.perturb if perturb is None else perturb,
        on_launch=on_launch or outer.on_launch,
        progress=progress,
    )
    token = _own.set(settings)
    try:
        yield
    finally:
        _own.reset(token)
