"""Which chip this machine has, and which one to compile for when nobody says."""

import os
from pathlib import Path

from ranvier.errors import InputError, UsageError
from ranvier.options import require_target
from ranvier.target import TARGETS

__all__ = ["default_chip", "installed_chip", "require_chip"]

OVERRIDE = "NEURON_PLATFORM_TARGET_OVERRIDE"
CORES = "NEURON_LOGICAL_NC_CONFIG"
DRIVER_FOLDER = Path("/sys/devices/virtual/neuron_device")
"""Where the Neuron driver describes each device."""

_WITHOUT_A_CHIP = "trn2"
_GENERATIONS = {"gen2": "trn1", "gen3": "trn2", "gen4": "trn3"}
_DEVICE_NAMES = {
    "Inferentia": "inf1",
    "Inferentia2": "inf2",
    "Trainium1": "trn1",
    "Trainium2": "trn2",
    "Trainium3": "trn3",
}


def default_chip(target: str | None = None, lnc: int | None = None) -> tuple[str, int]:
    """Fills in whichever of the target and the core count is not given.

    The target is NEURON_PLATFORM_TARGET_OVERRIDE, else this machine's chip, else trn2. The count is
    NEURON_LOGICAL_NC_CONFIG, else the whole logical core, which is what the Neuron runtime then uses.
    """
    if target is None:
        target = _overridden() or installed_chip() or _WITHOUT_A_CHIP
    require_target(target)
    return target, _default_lnc(target) if lnc is None else lnc


def installed_chip() -> str | None:
    """The name of this machine's chip, which may be one that Ranvier does not compile for."""
    for path in sorted(DRIVER_FOLDER.glob("neuron*/info/architecture/device_name")):
        name = path.read_text().strip()
        return _DEVICE_NAMES.get(name, name)
    return None


def require_chip(target: str) -> None:
    """Refuses code for `target` if this machine's chip has cores of another generation."""
    found = installed_chip()
    if found is None or (found in TARGETS and TARGETS[found].generation == TARGETS[target].generation):
        return
    advice = f"Compile the model again with --target {found}" if found in TARGETS else "Run it on another instance"
    raise InputError(
        "wrong-chip",
        f"this package is for {target}, but this machine's chip is {found}. {advice}, or choose the device sim.",
    )


def _overridden() -> str | None:
    asked = os.environ.get(OVERRIDE)
    if not asked:
        return None
    target = _GENERATIONS.get(asked, asked)
    if target not in TARGETS and target not in _DEVICE_NAMES.values():
        raise UsageError("bad-option", f"{OVERRIDE} must be {', '.join(TARGETS)}, gen2 or gen3, not {asked!r}.")
    return target


def _default_lnc(target: str) -> int:
    sizes = TARGETS[target].logical_core_sizes
    asked = os.environ.get(CORES, "")
    if asked and asked not in map(str, sizes):
        raise UsageError("bad-option", f"{CORES} must be {' or '.join(map(str, sizes))} on {target}, not {asked!r}.")
    return int(asked) if asked else max(sizes)
