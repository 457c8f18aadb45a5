"""The one choice between the simulator and a Neuron device, which every entry point that runs a model shares."""

import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

from ranvier.errors import InputError, UsageError, notify
from ranvier.runtime import adapters
from ranvier.runtime.adapters import Adapter, DeviceError, libnrt, machine

DEVICES = ("sim", "neuron")
ADAPTERS = {"neuron": "Neuron", "torch_xla": "TorchXla", "torch": "Torch", "jax": "Jax", "numpy": "NumPy"}
"""The values of RANVIER_ADAPTER, and the class of each."""

_CORES_OF_A_CHIP = {"trn1": 2, "trn2": 8, "trn3": 8}


def choose(device: str | None = None) -> str:
    chosen = device or os.environ.get("RANVIER_DEVICE") or _default()
    if chosen not in DEVICES:
        raise UsageError("bad-option", f"the device must be sim or neuron, not {chosen!r}.")
    return chosen


@functools.cache
def _default() -> str:
    if machine.has_chip() and libnrt.is_installed():
        return "neuron"
    reason = "the Neuron runtime is not installed" if machine.has_chip() else "this machine has no Neuron device"
    notify(f"running on the simulator, as {reason}. Wall times say nothing of the chip's speed.")
    return "sim"


def is_strict(strict: bool | None = None) -> bool:
    return os.environ.get("RANVIER_STRICT", "") not in ("", "0") if strict is None else strict


@contextmanager
def reporting() -> Iterator[None]:
    """The adapters know nothing of Ranvier, so they have an error of their own."""
    try:
        yield
    except DeviceError as error:
        raise (UsageError if error.code == "bad-option" else InputError)(error.code, error.message) from None


def require_vendor_nki() -> None:
    try:
        importlib.import_module("nki.isa")
    except ImportError as error:
        raise InputError(
            "no-device",
            f"this needs the vendor's nki package ({error}). On an Inf2 or Trn instance, install nki and "
            "neuronx-cc from the Neuron SDK's own package index, as its setup guide says; the packages of those names "
            "on PyPI are placeholders. To simulate instead, choose the device sim.",
        ) from None


@contextmanager
def nki_for(
    device: str | None, target: str, lnc: int, strict: bool | None = None, *, perturb: bool | None = None
) -> Iterator[None]:
    """Inside the block, `import nki` gives the chosen device's, set up for `target` and `lnc`."""
    if choose(device) == "neuron":
        with reporting():
            machine.select_chip(target, lnc)
        require_vendor_nki()
        yield
    else:
        from ranvier import sim

        with sim.simulating(target, lnc=lnc, strict=is_strict(strict), perturb=perturb):
            yield


def adapter_name(device: str) -> str:
    if device == "sim":
        return "NumPy"
    asked = os.environ.get("RANVIER_ADAPTER") or "neuron"
    if asked not in ADAPTERS:
        raise UsageError("bad-option", f"RANVIER_ADAPTER must be {' or '.join(ADAPTERS)}, not {asked!r}.")
    return ADAPTERS[asked]


def make_adapter(device: str, *, target: str, lnc: int, core: int | None = None, built: bool = False) -> Adapter:
    """An adapter for code of this chip, on that logical core. `built` says that the code has its NEFFs already."""
    count = core_count(device, target, lnc) if core else 1
    if not 0 <= (core or 0) < count:
        problem = f"there is no core {core}: this process has {count}, counted from 0"
        raise InputError("no-such-core", f"{problem}. {machine.CORES_VARIABLE} says which it may use.")
    if device == "sim":
        return adapters.NumPy(core)
    with reporting():
        adapter = _on_chip(target, lnc, core)
        if isinstance(adapter, adapters.Neuron) and not built:
            adapters.toolchain.versions()  # Better now than once the weights are uploaded.
        return adapter


def _on_chip(target: str, lnc: int, core: int | None) -> Adapter:
    name = adapter_name("neuron")
    machine.require_chip(target)
    libnrt.require_lnc(lnc)
    machine.select_chip(target, lnc)
    if name == "Neuron":
        from ranvier.device import neffs

        return adapters.Neuron(core, neffs.build)
    require_vendor_nki()
    try:
        adapter: Adapter = getattr(adapters, name)(core=core)
    except ImportError as error:
        raise InputError("no-device", f"RANVIER_ADAPTER asks for {name}, but: {error}. Unset it.") from None
    return adapter


def core_count(device: str, target: str, lnc: int) -> int:
    """The logical cores that this process sees. The simulator has those of one chip, unless the variables say more."""
    with reporting():
        if device == "neuron":
            return _on_chip(target, lnc, None).core_count()
        asked = len(machine.listed_cores()) or machine.number_in(machine.COUNT_VARIABLE, 0)
        return asked or _CORES_OF_A_CHIP[machine.core_design(target)] // lnc
