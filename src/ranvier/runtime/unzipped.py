"""Opens an unzipped package without Ranvier. It is shipped in every package."""

import functools
import importlib
import importlib.util
import json
import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from .adapters import Adapter, DeviceError, Neff, NumPy, dtype_named, select_chip
from .boundary import Array, Json, state_ports
from .memory import Core, DeviceArray, State, Traffic, Weight
from .runner import Model, launches_of

INDEX = "package.json"
WEIGHTS = "weights.safetensors"
NO_VALUE = "has no value, since the model was compiled without one. Give it with replace_weights or write_state."
TOO_OLD = (
    "this model was compiled by Ranvier 0.1.0, whose kernels hold forms that real chips get wrong. It still runs on "
    "the simulator. For a device, compile or trace it again."
)


def import_kernels(path: Path, owner: object) -> ModuleType:
    """`nki` reads the kernels' source, and may look their module up by name for as long as `owner` lives."""
    spec = importlib.util.spec_from_file_location(f"kernels_{id(owner):x}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    weakref.finalize(owner, sys.modules.pop, spec.name, None)
    spec.loader.exec_module(module)
    return module


def state_of(manifest: Json, keys: dict[str, str], stored: dict[str, Array], traffic: Traffic) -> State:
    """`keys` says where in `stored` each tensor is, if it has a value."""
    arrays = {}
    for name, port in state_ports(manifest).items():
        arrays[name] = DeviceArray(stored[keys[name]] if name in keys else None, port, None, traffic)
        if name not in keys:
            arrays[name].lose(NO_VALUE)
    return State(arrays)


def load(folder: Path, adapter: Callable[..., Adapter], core: int | None = None) -> Model:
    """The first entry point."""
    return next(iter(load_all(folder, adapter, core).values()))


def load_all(folder: Path, adapter: Callable[..., Adapter], core: int | None = None) -> dict[str, Model]:
    """Every entry point, by name. They share their weights and state."""
    index, stored = json.loads((folder / INDEX).read_bytes()), _mapped(folder / WEIGHTS)
    entries = index["entry_points"]
    manifests = [json.loads((folder / entry["folder"] / "manifest.json").read_bytes()) for entry in entries]
    select_chip(manifests[0]["target"], manifests[0]["lnc"])  # The runtime reads these as it starts.
    chosen = Core(adapter(core=core))
    weights: dict[str, Weight] = {}
    states: dict[int, State] = {}
    models = {}
    for entry, manifest in zip(entries, manifests, strict=True):
        if entry["weights"] is None:
            raise DeviceError("wrong-weights", "this package was saved without values for its weights.")
        traffic, resident = Traffic(), {}
        for weight in manifest["weights"]:
            key = entry["weights"][weight["tensor"]]
            weights.setdefault(key, Weight(stored[key].view(dtype_named(weight["dtype"]))))
            resident[weight["tensor"]] = weights[key].on(chosen, traffic)
        own = state_of(manifest, entry["state"], stored, traffic)
        state = states.setdefault(entry["state_group"], own)
        state.arrays = own.arrays | state.arrays
        model = Model(manifest, chosen, {}, resident, state, traffic)
        models[entry["name"]] = _with_launches(model, folder / entry["folder"], entry["neffs"], index["toolchain"])
    return models


def _with_launches(model: Model, folder: Path, bindings: Json, toolchain: dict[str, str]) -> Model:
    if model.manifest["simulator_only"] and not (isinstance(model.core.adapter, NumPy) and _is_simulated()):
        raise DeviceError("compile-again", TOO_OLD)
    neffs = {name: Neff(np.fromfile(folder / f"{name}.neff", np.uint8), x, toolchain) for name, x in bindings.items()}
    module = functools.cache(lambda: import_kernels(folder / "kernels.py", model))

    def kernel(name: str) -> Any:
        return getattr(module(), name)

    source = (folder / "kernels.py").read_bytes().decode()
    return replace(model, launches=launches_of(model.manifest, source, kernel, neffs))


def _is_simulated() -> bool:
    return importlib.import_module("nki").__name__ != "nki"


def _mapped(path: Path) -> dict[str, Array]:
    data = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int(data[:8].view("<u8")[0])
    header = json.loads(data[8:start].tobytes())
    return {name: data[start:][slice(*entry["data_offsets"])] for name, entry in header.items()}
