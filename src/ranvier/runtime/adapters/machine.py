"""What local files and the environment say about this machine's chips, and about this process's share of them."""

import os
import re
import sys
from pathlib import Path

from .base import DeviceError

TARGET_VARIABLE = "NEURON_PLATFORM_TARGET_OVERRIDE"
LNC_VARIABLE = "NEURON_LOGICAL_NC_CONFIG"
CORES_VARIABLE = "NEURON_RT_VISIBLE_CORES"
COUNT_VARIABLE = "NEURON_RT_NUM_CORES"

DEVICE_FOLDER = Path("/dev")
DRIVER_FOLDER = Path("/sys/devices/virtual/neuron_device")
"""Where the Neuron driver describes each device."""

CHIP_NAMES = {
    "Inferentia": "inf1",
    "Inferentia2": "inf2",
    "Trainium1": "trn1",
    "Trainium2": "trn2",
    "Trainium3": "trn3",
}
_SAME_CORES = {"inf2": "trn1", "trn1n": "trn1"}
_ROOT_PORT_OFFSET = 1000


def has_chip() -> bool:
    return any(DEVICE_FOLDER.glob("neuron[0-9]*"))


def is_simulated() -> bool:
    """Whether Ranvier's simulator stands in for `nki`."""
    return getattr(sys.modules.get("nki"), "__name__", "nki") != "nki"


def installed_chip() -> str | None:
    """The name of this machine's chip, which may be one that Ranvier does not compile for."""
    for path in sorted(DRIVER_FOLDER.glob("neuron*/info/architecture/device_name")):
        name = path.read_text().strip()
        return CHIP_NAMES.get(name, name)
    return None


def core_design(target: str) -> str:
    """Chips with the same design of core run the same NEFFs."""
    return _SAME_CORES.get(target, target)


def require_chip(target: str) -> None:
    found = installed_chip()
    if found is not None and core_design(found) != core_design(target):
        raise DeviceError(
            "wrong-chip",
            f"this model was compiled for {target}, but this machine's chip is {found}. "
            f"Compile it again with --target {found}, or run it on a {target} instance or on the device sim.",
        )


def select_chip(target: str, lnc: int) -> None:
    """Tells `nki` and the runtime what the kernels were written for."""
    if not is_simulated():
        require_chip(target)
    os.environ[TARGET_VARIABLE] = target.replace("trn1n", "trn1")
    os.environ[LNC_VARIABLE] = str(lnc)


def listed_cores() -> list[int]:
    """The cores that NEURON_RT_VISIBLE_CORES names, if it is set."""
    text = os.environ.get(CORES_VARIABLE, "")
    cores: list[int] = []
    for item in text.split(",") if text else ():
        span = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", item)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise DeviceError("bad-option", f"{CORES_VARIABLE} must be a core or a range such as 0-3, not {text!r}.")
        cores += range(int(span[1]), int(span[2] or span[1]) + 1)
    return cores


def number_in(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    if text and not text.isdecimal():
        raise DeviceError("bad-option", f"{variable} must be a whole number, not {text!r}.")
    return int(text) if text else default


def rank_and_count() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return number_in("RANK", 0), number_in("WORLD_SIZE", 1)


def rank_settings() -> dict[str, str]:
    """The runtime's variables that one of several ranks needs, where its launcher has not set them.

    A process claims every core that it sees, so each rank on a machine must see only its own.
    """
    settings = {}
    if rank_and_count()[1] > 1 and "NEURON_RT_ROOT_COMM_ID" not in os.environ and "MASTER_ADDR" in os.environ:
        port = number_in("MASTER_PORT", 29500) + _ROOT_PORT_OFFSET
        settings["NEURON_RT_ROOT_COMM_ID"] = f"{os.environ['MASTER_ADDR']}:{port}"
    ranks, rank, listed = number_in("LOCAL_WORLD_SIZE", 1), number_in("LOCAL_RANK", 0), listed_cores()
    already_apart = len(listed) == 1 or (not listed and number_in(COUNT_VARIABLE, 0) > 0)
    if ranks > 1 and not already_apart:
        cores = listed or range(ranks)
        if len(cores) < ranks:
            problem = f"{CORES_VARIABLE} names {len(cores)} cores, but this machine has {ranks} ranks"
            raise DeviceError("no-such-core", f"{problem}. Name one core for each.")
        settings[CORES_VARIABLE] = str(cores[rank])
    return settings
