"""The one choice between the simulator and a Neuron device, which every entry point that runs a model shares."""

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ranvier.errors import InputError, UsageError, notify

DEVICES = ("sim", "neuron")
ADAPTERS = {"torch_xla": "TorchXla", "torch": "Torch", "jax": "Jax", "numpy": "NumPy"}
"""The values of RANVIER_ADAPTER, and the runner's class for each."""

_CHIP_VARIABLES = ("NEURON_PLATFORM_TARGET_OVERRIDE", "NEURON_LOGICAL_NC_CONFIG")


def choose(device: str | None = None) -> str:
    chosen = device or os.environ.get("RANVIER_DEVICE") or _default()
    if chosen not in DEVICES:
        raise UsageError("bad-option", f"the device must be sim or neuron, not {chosen!r}.")
    return chosen


@functools.cache
def _default() -> str:
    if has_chip() and _findable("nki"):
        return "neuron"
    reason = "the vendor's nki is not installed" if has_chip() else "this machine has no Neuron device"
    message = f"running on the simulator, as {reason}. Wall times say nothing of the chip's speed."
    notify(message)
    return "sim"


def has_chip() -> bool:
    return any(Path("/dev").glob("neuron[0-9]*"))


def _findable(module: str) -> bool:
    return sys.modules[module] is not None if module in sys.modules else importlib.util.find_spec(module) is not None


def is_strict(strict: bool | None = None) -> bool:
    return os.environ.get("RANVIER_STRICT", "") not in ("", "0") if strict is None else strict


def require_vendor_nki() -> None:
    try:
        importlib.import_module("nki.isa")
    except ImportError as error:
        raise InputError(
            "no-device",
            f"the device neuron needs the vendor's nki package ({error}). On an Inf2 or Trn instance, install nki and "
            "neuronx-cc from the Neuron SDK's own package index, as its setup guide says; the packages of those names "
            "on PyPI are placeholders. To simulate instead, choose the device sim.",
        ) from None


@contextmanager
def nki_for(device: str | None, target: str, lnc: int, strict: bool | None = None) -> Iterator[None]:
    """Inside the block, `import nki` gives the chosen device's, set up for `target` and `lnc`."""
    if choose(device) == "neuron":
        from ranvier.runtime.adapters import select_chip

        select_chip(target, lnc)
        require_vendor_nki()
        yield
        return
    from ranvier import sim

    before = {name: os.environ[name] for name in _CHIP_VARIABLES if name in os.environ}
    try:
        with sim.simulating(target, lnc=lnc, strict=is_strict(strict)):
            yield
    finally:  # The runner sets these, and a simulated run must not change the next compilation's defaults.
        for name in _CHIP_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(before)


def adapter_name(device: str) -> str:
    """The name of the runner's adapter: on a device, the first that can keep tensors there."""
    if device == "sim":
        return "NumPy"
    if asked := os.environ.get("RANVIER_ADAPTER"):
        if asked not in ADAPTERS:
            raise UsageError("bad-option", f"RANVIER_ADAPTER must be {' or '.join(ADAPTERS)}, not {asked!r}.")
        return ADAPTERS[asked]
    if _findable("torch_xla"):
        return "TorchXla"
    if any(importlib.metadata.distributions(name="torch-neuronx")):  # Under `exec`, the module of that name is ours.
        return "Torch"
    if _findable("libneuronxla") and _findable("jax"):
        return "Jax"
    message = "no framework for Neuron is installed, so every tensor, weights too, crosses to the host at each launch."
    notify(message)
    return "NumPy"
