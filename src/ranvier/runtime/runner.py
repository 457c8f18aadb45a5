"""Runs the steps of one entry point on one core. It is shipped in every package."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np

from .adapters import ArgumentError as ArgumentError
from .adapters import Buffer, Launch, Neff, dtype_named
from .boundary import Array as Array
from .boundary import (
    CheckError,
    Json,
    arguments,
    check_limit,
    decode,
    device_dtype,
    encode,
    explain,
    spell,
    state_ports,
)
from .boundary import checked as checked
from .boundary import miscount as miscount
from .memory import Core, DeviceArray, State, Traffic

_SPENT = "is state from before a later run, which wrote over it. Copy it before that run, to keep it."


def launches_of(
    manifest: Json, source: str, kernel: Callable[[str], object], neffs: Mapping[str, Neff]
) -> dict[str, Launch]:
    """Each launch that a step calls. `kernel` gives a function of `source` by its name."""
    declared = {launch["name"]: launch["parameters"] for launch in manifest["launches"]}
    launches = {}
    for step in _calls(manifest["steps"]):
        name, given = step["call"], step["arguments"]
        launches[name] = Launch(
            name=name,
            target=manifest["target"],
            lnc=manifest["lnc"],
            parameters=tuple((size, dtype_named(dtype)) for size, dtype in declared[name]),
            in_place=tuple(given.index(result) if result in given else None for result in step["results"]),
            source=source,
            kernel=functools.partial(kernel, name),
            neff=neffs.get(name),
        )
    return launches


def _calls(steps: Sequence[Json]) -> Iterator[Json]:
    for step in steps:
        if "call" in step:
            yield step
        for block in "condition", "body", "then", "otherwise":
            yield from _calls(step.get(block, ()))


@dataclass(frozen=True)
class Model:
    """An entry point, with its weights on a core."""

    manifest: Json
    core: Core
    launches: Mapping[str, Launch]
    weights: Mapping[str, DeviceArray]
    state: State
    traffic: Traffic = field(default_factory=Traffic)
    after_launch: Callable[[str], object] = lambda name: None

    def put(self, *arrays: object) -> tuple[DeviceArray, ...]:
        """Copies one array for each input to the core."""
        copies = []
        for port, value in self._bound(arrays):
            copy = DeviceArray(encode(checked(value, port), port), port, None, self.traffic)
            copy.move(self.core, port, self.traffic)
            copies.append(copy)
        return tuple(copies)

    def execute(self, *values: object, seed: int | None = None) -> tuple[DeviceArray, ...]:
        """Queues a run, and gives its outputs on the core. It waits only for a value that the host must test."""
        return self._run(values, seed, stay=True)

    def run(self, *values: object, seed: int | None = None) -> tuple[Array, ...]:
        """The model's outputs, in its own types and shapes. The caller's arrays are never written."""
        outputs = self._run(values, seed, stay=False)
        self.core.wait()
        return tuple(decode(output.flat(), output.port) for output in outputs)

    def _bound(self, values: Sequence[object]) -> Iterator[tuple[Json, object]]:
        ports = arguments(self.manifest)
        if len(values) != len(ports):
            raise ArgumentError(miscount(ports, len(values)))
        return zip(ports, values, strict=True)

    def _run(self, values: Sequence[object], seed: int | None, stay: bool) -> tuple[DeviceArray, ...]:
        given = {id(port): checked_argument(value, port) for port, value in self._bound(values)}
        for limit in self.manifest["limits"]:
            check_limit(self.manifest, limit, np.asarray(given[id(self.manifest["inputs"][limit["input"]])]))
        run = _Run(self)
        with self.state if state_ports(self.manifest) else nullcontext():
            for port in self.manifest["inputs"]:
                if port.get("role") == "seed":
                    run.bind(port, np.random.default_rng(seed).integers(2**32, size=port["shape"], dtype=np.uint32))
                elif "state" not in port:
                    run.bind(port, given[id(port)])
            return run.finish(stay)


def checked_argument(value: object, port: Json) -> Array | DeviceArray:
    if not isinstance(value, DeviceArray):
        return checked(value, port)
    if (list(value.shape), value.dtype.name) != (port["shape"], port["dtype"]):
        raise ArgumentError(f"expected {spell(port)}, but got {value.dtype.name}{list(value.shape)}.")
    return value


class _Run:
    """The tensors of one run. They are told apart by identity, since a step may give one several names."""

    def __init__(self, model: Model) -> None:
        self.model, self.core, self.traffic = model, model.core, model.traffic
        self.tensors = {name: weight.buffer for name, weight in model.weights.items()}
        self.borrowed = {id(tensor): tensor for tensor in self.tensors.values()}
        """Someone else's tensors. They are copied before they are written or handed out."""
        self.owners: dict[int, DeviceArray] = {}
        """The state that each tensor holds, of those that this run may write in place."""
        self.written: list[DeviceArray] = []

    def bind(self, port: Json, value: Array | DeviceArray) -> None:
        if not port["tensor"]:
            return
        if isinstance(value, DeviceArray):
            tensor = value.move(self.core, port, self.traffic)
            if id(tensor) in self.borrowed or any(value is array for array in self.model.state.arrays.values()):
                tensor = self.core.copy(tensor)  # No launch may be given one tensor twice.
        else:
            tensor = self.core.put(encode(value, port), self.traffic)
        if isinstance(value, DeviceArray) or self.core.adapter.shares_memory:
            self.borrowed[id(tensor)] = tensor
        self.tensors[port["tensor"]] = tensor

    def finish(self, stay: bool) -> tuple[DeviceArray, ...]:
        manifest, state = self.model.manifest, self.model.state
        updated = {port["state"] for port in manifest["outputs"] if "state" in port}
        for name, port in state_ports(manifest).items():
            if port["tensor"]:
                tensor = self.tensors[port["tensor"]] = state.arrays[name].move(self.core, port, self.traffic)
                if name in updated:
                    self.owners[id(tensor)] = state.arrays[name]
                else:
                    self.borrowed[id(tensor)] = tensor
        if self.owners:
            state.changing = list(self.owners.values())
        try:
            self._execute(manifest["steps"])
            outputs = self._collect(stay)
        finally:
            if self.owners:
                state.changing = []
        if manifest["checks"] and (failed := int(outputs.pop().get())):
            check = manifest["checks"][failed - 1]
            raise CheckError(check["kind"], explain(manifest, check))
        if any("padded" in output.port for output in outputs):
            lengths = iter(outputs.pop().get().tolist())
            outputs = [self._trimmed(output, lengths) if "padded" in output.port else output for output in outputs]
        return tuple(outputs)

    def _trimmed(self, output: DeviceArray, lengths: Iterator[int]) -> DeviceArray:
        """Without its padding, and so on the host."""
        port = output.port
        shape = [next(lengths) if axis in port["padded"] else extent for axis, extent in enumerate(port["shape"])]
        kept = output.flat().reshape(*port["shape"], 2 if port["encoding"] == "pair" else 1)[tuple(map(slice, shape))]
        return DeviceArray(kept.flatten(), port | {"shape": shape}, None, self.traffic)

    def _execute(self, steps: Sequence[Json]) -> None:
        tensors = self.tensors
        for step in steps:
            if "call" in step:
                self._call(step)
            elif "rename" in step:
                tensors.update(zip(step["to"], [tensors[name] for name in step["rename"]], strict=True))
            elif "release" in step:
                for name in step["release"]:
                    tensors.pop(name, None)
            elif "repeat" in step:
                for _ in range(step["repeat"]):
                    self._execute(step["body"])
            elif "if" in step:
                self._execute(step["then" if self._holds(step["if"]) else "otherwise"])
            else:
                self._execute(step["condition"])
                while self._holds(step["while"]):
                    self._execute([*step["body"], *step["condition"]])

    def _holds(self, name: str) -> bool:
        return bool(self.core.get(self.tensors[name], self.traffic).any())

    def _call(self, step: Json) -> None:
        launch = self.model.launches[step["call"]]
        given = [self.tensors[name] for name in step["arguments"]]
        for index in launch.written:
            if id(given[index]) in self.borrowed:
                given[index] = self.core.copy(given[index])
        made = self.core.launch(launch, given, self.traffic)
        for argument, tensor in zip(launch.in_place, made, strict=True):
            if argument is not None and (owner := self.owners.pop(id(given[argument]), None)):
                # If the run stops early, the state is what has been written so far, as it is in eager PyTorch.
                owner.buffer, self.owners[id(tensor)] = tensor, owner
                self.written.append(owner)
        self.tensors.update(zip(step["results"], made, strict=True))
        self.model.after_launch(step["call"])

    def _collect(self, stay: bool) -> list[DeviceArray]:
        """Replaces the state, and gives the other outputs. No two of those that live on share a tensor."""
        state, spent = self.model.state.arrays, set(self.written)
        taken = set(self.borrowed) | {key for key, owner in self.owners.items() if owner not in spent}
        outputs, new_state = [], {}
        for port in sorted(self.model.manifest["outputs"], key=lambda port: "state" not in port):
            if not port["tensor"]:
                assert math.prod(port["shape"]) == 0
                array = DeviceArray(np.empty(0, device_dtype(port)), port, None, self.traffic)
            else:
                tensor: Buffer = self.tensors[port["tensor"]]
                owner = self.owners.get(id(tensor))
                if "state" in port and owner is state[port["state"]] and owner not in spent:
                    continue
                if id(tensor) in taken and (stay or "state" in port or self.core.adapter.shares_memory):
                    tensor = self.core.copy(tensor)
                taken.add(id(tensor))
                array = DeviceArray(tensor, port, self.core, self.traffic)
            if "state" in port:
                new_state[port["state"]] = array
            else:
                outputs.append(array)
        state.update(new_state)
        for owner in spent:
            owner.lose(_SPENT)
        return outputs
