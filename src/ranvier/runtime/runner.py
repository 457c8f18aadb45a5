"""Runs a model through an adapter. This file is shipped in every package, so it imports nothing of Ranvier."""

import functools
import importlib.util
import json
import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from .adapters import Adapter, Launch, dtype_named, select_chip
from .adapters import ArgumentError as ArgumentError

Array = npt.NDArray[Any]
Json = dict[str, Any]
Tensor = Any
"""A flat tensor on the device, in whatever form the adapter holds it."""

STATE_PREFIX = "state/"
_NARROW_TYPES = {"float64": "float32", "int64": "int32", "uint64": "uint32"}


class IntegerRangeError(ArgumentError):
    """A 64-bit integer would be changed by narrowing."""


def device_dtype(port: Json) -> np.dtype[Any]:
    if port["encoding"] == "pair":
        return np.dtype(np.uint32)
    if port["encoding"] == "narrowed":
        return np.dtype(_NARROW_TYPES[port["dtype"]])
    return dtype_named("uint8" if port["dtype"] == "bool" else port["dtype"])


def spell(port: Json) -> str:
    return f"{port['name']}: {port['dtype']}{port['shape']}"


def miscount(ports: Sequence[Json], given: int) -> str:
    listed = ", ".join(map(spell, ports[:8])) + (", ..." if len(ports) > 8 else "")
    return f"the model takes {len(ports)} input{'s' * (len(ports) != 1)} ({listed}), but got {given}."


def checked(value: object, port: Json) -> Array:
    """`value` as an array of exactly the port's shape and type. Only Python's own numbers are converted."""
    dtype = dtype_named(port["dtype"])
    try:
        array = np.asarray(value)
        if not hasattr(value, "dtype") and array.dtype.kind in ("b" if dtype.kind == "b" else "biuf"):
            array = array if array.dtype.kind == "f" and dtype.kind in "iu" else np.asarray(value, dtype)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise ArgumentError(f"the value for {spell(port)} is not such an array: {error}") from None
    if list(array.shape) != port["shape"]:
        advice = "Shapes are fixed at compile time: compile again for this one."
    elif array.dtype.name != dtype.name:
        advice = f"Convert it with .astype({dtype.name!r})."
    else:
        return array.astype(dtype, copy=False)  # Settles the byte order.
    raise ArgumentError(f"expected {spell(port)}, but got {array.dtype.name}{list(array.shape)}. {advice}")


def encode(array: Array, port: Json) -> Array:
    """The flat tensor that stands for `array` on the device. It may share the array's memory."""
    flat = np.require(array, requirements=["C", "A"]).reshape(-1)
    dtype = device_dtype(port)
    if port["encoding"] != "narrowed":
        return flat.view(dtype)
    with np.errstate(over="ignore"):
        narrowed = flat.astype(dtype)
    if dtype.kind != "f" and (lost := flat[narrowed != flat]).size:
        raise IntegerRangeError(
            f"{spell(port)} holds {lost[0]}, which does not fit the chip's 32-bit integers. "
            "Compile with --native-int64 enabled to keep all 64 bits."
        )
    return narrowed


def decode(flat: Array, port: Json) -> Array:
    dtype = dtype_named(port["dtype"])
    flat = flat.view(device_dtype(port))
    converts = port["encoding"] == "narrowed" or dtype.kind == "b"
    return (flat.astype(dtype) if converts else flat.view(dtype)).reshape(port["shape"])


class Held(NamedTuple):
    """A state tensor between runs: on the adapter's device, or on the host if there is no adapter."""

    tensor: Tensor
    port: Json
    adapter: Adapter | None = None

    def read(self, traffic: "Traffic") -> Array:
        flat = self.tensor if self.adapter is None else traffic.download(self.adapter, self.tensor)
        return decode(flat, self.port).copy()


class Traffic:
    """Counts what crosses between the host and the device."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.uploads = self.uploaded_bytes = self.downloads = self.downloaded_bytes = self.launches = 0

    def upload(self, adapter: Adapter, array: Array) -> Tensor:
        self.uploads += 1
        self.uploaded_bytes += array.nbytes
        return adapter.put(array)

    def download(self, adapter: Adapter, tensor: Tensor) -> Array:
        array = adapter.get(tensor)
        self.downloads += 1
        self.downloaded_bytes += array.nbytes
        return array

    def __repr__(self) -> str:
        return f"Traffic({vars(self)})"


def arguments(manifest: Json) -> list[Json]:
    """The inputs that the caller passes. The others are state."""
    return [port for port in manifest["inputs"] if "state" not in port]


def results(manifest: Json) -> list[Json]:
    return [port for port in manifest["outputs"] if "state" not in port]


def initial_state(manifest: Json, stored: Mapping[str, Array]) -> dict[str, Held]:
    ports = [port for port in manifest["inputs"] if "state" in port]
    return {port["state"]: Held(stored[STATE_PREFIX + port["state"]].view(device_dtype(port)), port) for port in ports}


class Model:
    """A package made ready to run through one adapter."""

    def __init__(self, manifest: Json, kernels: Path, stored: Mapping[str, Array], adapter: Adapter) -> None:
        select_chip(manifest["target"], manifest["lnc"])
        self.manifest = manifest
        self.adapter = adapter
        self.stored = stored
        self.state: dict[str, Held] = {}
        self.traffic = Traffic()
        self.source = kernels.read_bytes().decode()
        self._launches: dict[str, Launch] = {}
        self.after_launch: Callable[[str], None] = lambda name: None
        spec = importlib.util.spec_from_file_location(f"kernels_{id(self):x}", kernels)
        assert spec is not None and spec.loader is not None
        # `nki` reads the kernels' source, and may look their module up by name.
        self.kernels = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        weakref.finalize(self, sys.modules.pop, spec.name, None)
        spec.loader.exec_module(self.kernels)

    @functools.cached_property
    def weights(self) -> dict[str, Tensor]:
        flat = {w["tensor"]: self.stored[w["tensor"]].view(dtype_named(w["dtype"])) for w in self.manifest["weights"]}
        return {name: self.traffic.upload(self.adapter, array) for name, array in flat.items()}

    def run(self, *arrays: object) -> tuple[Array, ...]:
        """The model's outputs, in its own types and shapes. The caller's arrays are never written."""
        ports = arguments(self.manifest)
        if len(arrays) != len(ports):
            raise ArgumentError(miscount(ports, len(arrays)))
        given = [(port, checked(array, port)) for port, array in zip(ports, arrays, strict=True)]
        flat = {port["tensor"]: encode(array, port) for port, array in given if port["tensor"]}

        select_chip(self.manifest["target"], self.manifest["lnc"])
        tensors = {name: self.traffic.upload(self.adapter, array) for name, array in flat.items()}
        lent = [*self.weights.values(), *(tensors.values() if self.adapter.shares_memory else ())]
        tensors |= self.weights
        updated = {port["state"] for port in self.manifest["outputs"] if "state" in port}
        for port in self.manifest["inputs"]:
            if "state" in port and port["tensor"]:
                tensors[port["tensor"]] = self._on_device(port)
                lent += [] if port["state"] in updated else [tensors[port["tensor"]]]
        # Tensors that belong to someone else, by identity. They are copied before they are written or handed out.
        borrowed = {id(tensor): tensor for tensor in lent}
        self._execute(self.manifest["steps"], tensors, borrowed)
        return self._collect(tensors, borrowed)

    def _on_device(self, port: Json) -> Tensor:
        held = self.state[port["state"]]
        if type(held.adapter) is not type(self.adapter) or held.port["encoding"] != port["encoding"]:
            tensor = self.traffic.upload(self.adapter, encode(held.read(self.traffic), port))
            held = self.state[port["state"]] = Held(tensor, port, self.adapter)
        return held.tensor

    def _execute(self, steps: Sequence[Json], tensors: dict[str, Tensor], borrowed: Mapping[int, Tensor]) -> None:
        def holds(name: str) -> bool:
            return bool(self.traffic.download(self.adapter, tensors[name])[0])

        for step in steps:
            if "call" in step:
                self._call(step, tensors, borrowed)
            elif "rename" in step:
                tensors.update(zip(step["to"], [tensors[name] for name in step["rename"]], strict=True))
            elif "release" in step:
                for name in step["release"]:
                    tensors.pop(name, None)
            elif "repeat" in step:
                for _ in range(step["repeat"]):
                    self._execute(step["body"], tensors, borrowed)
            elif "if" in step:
                self._execute(step["then" if holds(step["if"]) else "otherwise"], tensors, borrowed)
            else:
                self._execute(step["condition"], tensors, borrowed)
                while holds(step["while"]):
                    self._execute([*step["body"], *step["condition"]], tensors, borrowed)

    def _call(self, step: Json, tensors: dict[str, Tensor], borrowed: Mapping[int, Tensor]) -> None:
        given = [tensors[name] for name in step["arguments"]]
        written = tuple(index for index, name in enumerate(step["arguments"]) if name in step["results"])
        for index in written:
            if id(given[index]) in borrowed:
                given[index] = self.adapter.copy(given[index])
        made = self.adapter.launch(self._launch(step), given)
        tensors.update(zip(step["results"], made, strict=True))
        self.traffic.launches += 1
        self.after_launch(step["call"])

    def _launch(self, step: Json) -> Launch:
        name, names = step["call"], step["arguments"]
        if name not in self._launches:
            entry = next(launch for launch in self.manifest["launches"] if launch["name"] == name)
            self._launches[name] = Launch(
                name,
                self.manifest["target"],
                self.manifest["lnc"],
                tuple((size, dtype_named(dtype)) for size, dtype in entry["parameters"]),
                tuple(names.index(result) if result in names else None for result in step["results"]),
                self.source,
                functools.partial(getattr, self.kernels, name),
            )
        return self._launches[name]

    def _collect(self, tensors: Mapping[str, Tensor], borrowed: Mapping[int, Tensor]) -> tuple[Array, ...]:
        uses = Counter(id(tensors[port["tensor"]]) for port in self.manifest["outputs"] if port["tensor"])
        outputs = []
        for port in self.manifest["outputs"]:
            if not port["tensor"]:
                assert math.prod(port["shape"]) == 0
                outputs += [] if "state" in port else [np.empty(port["shape"], dtype_named(port["dtype"]))]
                continue
            tensor = tensors[port["tensor"]]
            shared = id(tensor) in borrowed or uses[id(tensor)] > 1
            if shared and ("state" in port or self.adapter.shares_memory):
                tensor = self.adapter.copy(tensor)
            if "state" in port:
                self.state[port["state"]] = Held(tensor, port, self.adapter)
            else:
                outputs.append(decode(self.traffic.download(self.adapter, tensor), port))
        return tuple(outputs)


def load(folder: Path, adapter: Callable[..., Adapter], core: int | None) -> Model:
    from safetensors.numpy import load_file

    manifest = json.loads((folder / "manifest.json").read_bytes())
    stored = load_file(folder / "weights.safetensors")
    select_chip(manifest["target"], manifest["lnc"])  # The runtime reads these as it starts.
    model = Model(manifest, folder / "kernels.py", stored, adapter(core=core))
    model.state = initial_state(manifest, stored)
    return model
