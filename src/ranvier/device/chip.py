"""Which chip to compile for when nobody says."""

import os

from ranvier.errors import UsageError
from ranvier.options import require_target
from ranvier.runtime.adapters.machine import CHIP_NAMES, LNC_VARIABLE, TARGET_VARIABLE, installed_chip
from ranvier.target import TARGETS

__all__ = ["default_chip", "has_chosen_chip"]

_WITHOUT_A_CHIP = "trn2"
_GENERATIONS = {"gen2": "trn1", "gen3": "trn2", "gen4": "trn3"}


def default_chip(target: str | None = None, lnc: int | None = None) -> tuple[str, int]:
    """Fills in whichever of the target and the core count is not given.

    The target is NEURON_PLATFORM_TARGET_OVERRIDE, else this machine's chip, else trn2. The count is
    NEURON_LOGICAL_NC_CONFIG, else the whole logical core, which is what the Neuron runtime then uses.
    """
    if target is None:
        target = _overridden() or installed_chip() or _WITHOUT_A_CHIP
    require_target(target)
    return target, _default_lnc(target) if lnc is None else lnc


def has_chosen_chip() -> bool:
    """Whether the environment or the machine names a chip that Ranvier compiles for."""
    return (_overridden() or installed_chip()) in TARGETS


def _overridden() -> str | None:
    asked = os.environ.get(TARGET_VARIABLE)
    if not asked:
        return None
    target = _GENERATIONS.get(asked, asked)
    if target not in TARGETS and target not in CHIP_NAMES.values():
        raise UsageError(
            "bad-option", f"{TARGET_VARIABLE} must be {', '.join(TARGETS)}, gen2, gen3 or gen4, not {asked!r}."
        )
    return target


def _default_lnc(target: str) -> int:
    sizes = TARGETS[target].logical_core_sizes
    asked = os.environ.get(LNC_VARIABLE, "")
    if asked and asked not in map(str, sizes):
        allowed = " or ".join(map(str, sizes))
        raise UsageError("bad-option", f"{LNC_VARIABLE} must be {allowed} on {target}, not {asked!r}.")
    return int(asked) if asked else max(sizes)
