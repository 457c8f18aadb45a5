"""A compiled model in memory."""

import io
import itertools
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import BinaryIO

import numpy as np

from ranvier import device as devices
from ranvier.base import files, progress
from ranvier.base.dtypes import Array, DType
from ranvier.errors import InputError, UsageError
from ranvier.options import Options
from ranvier.runtime import archive, boundary, cores, manifest, runner, saving, storage, unzipped
from ranvier.runtime.adapters import Launch, Neff, dtype_named
from ranvier.runtime.boundary import Json
from ranvier.runtime.code import Code
from ranvier.runtime.entry import Entry, shared_with
from ranvier.runtime.failures import reporting
from ranvier.runtime.memory import DeviceArray, State, Traffic, Weight
from ranvier.runtime.program import Call, If, Port, Program, Repeat, Step, While

Weights = Mapping[str, Array] | files.StrPath
"""Arrays by name, or a safetensors file, or a folder of such files."""

_FACTS = ("name", "format", "compiler", "target", "lnc", "options", "macs", "kernels", "hbm_peak_bytes")


@dataclass(eq=False)
class _Contents:
    """What the entry points of one package have in common."""

    entries: dict[str, Entry]
    attachments: dict[str, Array] = field(default_factory=dict)
    cores: tuple[int, ...] = (0,)


class Package:
    """A compiled model. Get one from `ranvier.compile` or `ranvier.load`.

    A package may have several entry points over one store of weights and state. This object runs one of them.
    """

    def __init__(self, contents: _Contents, entry_point: str) -> None:
        self._contents, self._entry = contents, contents.entries[entry_point]
        self._manifest = described = self._entry.code.manifest
        self._turns = itertools.count()
        self.entry_point = entry_point
        self.name: str = described["name"]
        self.macs: int = described["macs"]
        self.source: str = self._entry.code.source
        self.options: Options = manifest.read_options(described)
        self.program: Program = manifest.read_program(described)
        self.inputs: tuple[Port, ...] = tuple(map(manifest.read_port, boundary.arguments(described)))
        self.outputs: tuple[Port, ...] = tuple(map(manifest.read_port, boundary.results(described)))
        self.state: tuple[Port, ...] = tuple(map(manifest.read_port, self._state_ports.values()))
        self.weight_types: dict[str, tuple[tuple[int, ...], DType]] = {
            entry["name"]: (tuple(entry["shape"]), DType(entry["dtype"])) for entry in described["model_weights"]
        }
        self.is_random = any(port.get("role") == "seed" for port in described["inputs"])
        self.traffic = self._entry.traffic
        self._calls = _count_calls(self.program.steps)

    @staticmethod
    def assemble(code: Code, weights: Mapping[str, Array], state: Mapping[str, Array | None]) -> "Package":
        """Packs the weights, unless one has no value.

        State starts from `state`, else from the weight of its name, else as zeros. It has no value where `state` has
        `None`, and in place of those zeros if the weights have none either.
        """
        described, traffic = code.manifest, Traffic()
        has_values = all(weight["name"] in weights for weight in described["model_weights"])
        packed = _pack(code, weights) if has_values else None
        ports = boundary.state_ports(described)
        given = {name: weights[name] for name in ports if name in weights} | dict(state)
        blank = [name for name in ports if name not in given and has_values]
        zeros = {name: np.zeros(boundary.device_bytes(ports[name]), np.uint8) for name in blank}
        initial = unzipped.state_of(described, {name: name for name in zeros}, zeros, traffic)
        entry = Entry(code if described["model_weights"] else replace(code, preparation=None), packed, initial, traffic)
        package = Package(_Contents({saving.MAIN: entry}), saving.MAIN)
        package.write_state({name: value for name, value in given.items() if value is not None})
        return package

    @staticmethod
    def combine(packages: Mapping[str, "Package"], *, share_state: bool = True) -> "Package":
        """Makes these the entry points of one package, under these names, and gives the first.

        Equal weights are then held once. State of one name becomes one tensor, with the first value that it has.
        """
        listed = list(packages.values())
        if not listed or len({id(package._entry) for package in listed}) < len(listed):
            raise UsageError("bad-option", "combine takes at least one package, and each only once.")
        if len(chips := {f"{x.options.target} with lnc {x.options.lnc}" for x in listed}) > 1:
            raise UsageError("bad-option", f"one package cannot hold code for {' and '.join(sorted(chips))}.")
        for package in listed[1:] if share_state else ():
            package.share_state(listed[0])
        _share_weights([package._entry for package in listed])
        contents = _Contents({name: package._entry for name, package in packages.items()}, cores=listed[0].cores)
        for name, package in packages.items():
            package._contents, package.entry_point = contents, name
        return listed[0]

    @property
    def entry_points(self) -> dict[str, "Package"]:
        """Every entry point of the package, by name."""
        entries = self._contents.entries
        return {
            name: self if entry is self._entry else Package(self._contents, name) for name, entry in entries.items()
        }

    def is_beside(self, other: "Package") -> bool:
        """Whether the two are entry points of one package."""
        return self._contents is other._contents

    def __repr__(self) -> str:
        counts = f"{len(self.inputs)} inputs, {len(self.outputs)} outputs, {len(self.program.launches)} launches"
        return f"<Package {self.name!r} for {self.options.target}: {counts}>"

    def run(
        self,
        *arrays: object,
        device: str | None = None,
        core: int | None = None,
        seed: int | None = None,
        strict: bool | None = None,
        perturb: bool | None = None,
    ) -> tuple[Array, ...]:
        """The model's outputs, in its own types and shapes. `strict` turns the simulator's warnings into errors."""
        with self._running(device, core, arrays, strict, perturb) as model:
            return model.run(*arrays, seed=seed)

    def execute(
        self,
        *arrays: object,
        device: str | None = None,
        core: int | None = None,
        seed: int | None = None,
        strict: bool | None = None,
        perturb: bool | None = None,
    ) -> tuple[DeviceArray, ...]:
        """As `run`, but the outputs stay on the device, where they can be the inputs of another run."""
        with self._running(device, core, arrays, strict, perturb) as model:
            return model.execute(*arrays, seed=seed)

    def put(self, *arrays: object, device: str | None = None, core: int | None = None) -> tuple[DeviceArray, ...]:
        """Copies one array for each input to the device, for any number of runs."""
        with self._running(device, core, arrays, None, None) as model:
            return model.put(*arrays)

    @contextmanager
    def _running(
        self, device: str | None, core: int | None, arrays: Sequence[object], strict: bool | None, perturb: bool | None
    ) -> Iterator[runner.Model]:
        device, entry = devices.choose(device), self._entry
        if device != "sim":
            self._require_fit_for_a_chip()
        if entry.weights is None:
            problem = "the model was compiled without values for its weights"
            raise InputError("wrong-weights", f"{problem}. Give them with replace_weights.")
        cost = {launch.name: launch.instructions + 1 for launch in self.program.launches}
        total = sum(cost[name] * count for name, count in self._calls.items())
        with (
            reporting(source=self.source),
            self._simulating(strict, perturb) if device == "sim" else nullcontext(),
            progress.bar("simulating", total) if device == "sim" else nullcontext(_ignore) as advance,
        ):
            launches = entry.launches(device)
            built = len(entry.neffs) == len(launches)
            index = self._next_core(arrays) if core is None else core
            chosen = cores.core(
                device, self.options.target, self.options.lnc, index, built=built, in_use=entry.resident
            )
            weights = entry.weights_on(chosen)
            yield runner.Model(
                self._manifest, chosen, launches, weights, entry.state, self.traffic, lambda name: advance(cost[name])
            )

    def _simulating(self, strict: bool | None, perturb: bool | None) -> AbstractContextManager[None]:
        from ranvier import sim

        return sim.configured(
            self.options.target,
            lnc=self.options.lnc,
            strict=devices.is_strict(strict),
            device_rules=not self._manifest["simulator_only"],
            perturb=perturb,
        )

    def _require_fit_for_a_chip(self) -> None:
        if self._manifest["simulator_only"]:
            raise InputError("compile-again", unzipped.TOO_OLD)

    @property
    def cores(self) -> tuple[int, ...]:
        """The logical cores that runs take in turn."""
        return self._contents.cores

    def place(self, cores: Iterable[int], *, device: str | None = None) -> None:
        """Moves every entry point to these logical cores, counted from 0 among those that the process sees."""
        chosen = tuple(cores)
        count = devices.core_count(devices.choose(device), self.options.target, self.options.lnc)
        if not chosen or not all(isinstance(index, int) and 0 <= index < count for index in chosen):
            problem = f"cannot run on the cores {list(chosen)}: this process has {count}, counted from 0"
            raise InputError("no-such-core", f"{problem}. NEURON_RT_VISIBLE_CORES says which it may use.")
        if len(chosen) > 1 and any(entry.state.arrays for entry in self._contents.entries.values()):
            problem = "the model keeps state, which can be on only one core"
            raise InputError("wrong-state", f"{problem}. Place one copy of it on each core.")
        if not set(self.cores) <= set(chosen):
            for entry in self._contents.entries.values():
                entry.unload()
        self._contents.cores = chosen

    def _next_core(self, arrays: Sequence[object]) -> int:
        """Where an argument already is, if the package may run there, else the next in turn."""
        for array in arrays:
            if isinstance(array, DeviceArray) and array.core and (index := array.core.adapter.core or 0) in self.cores:
                return index
        return self.cores[next(self._turns) % len(self.cores)]

    def launches(self) -> dict[str, Launch]:
        """What the vendor's toolchain must compile: each launch of each entry point, as `ENTRY_POINT/LAUNCH`."""
        launches: dict[str, Launch] = {}
        for name, package in self.entry_points.items():
            package._require_fit_for_a_chip()
            launches |= {f"{name}/{key}": launch for key, launch in package._entry.launches("neuron").items()}
        return launches

    def set_neffs(self, neffs: Mapping[str, Neff]) -> None:
        """Takes a NEFF for each of `launches()`. `save` stores them."""
        for name, entry in self._contents.entries.items():
            entry.set_neffs({launch: neffs[f"{name}/{launch}"] for launch in entry.launches("neuron")})

    @property
    def toolchain(self) -> dict[str, str] | None:
        """The versions of the tools that made the package's NEFFs, if it has any."""
        neffs = (neff for entry in self._contents.entries.values() for neff in entry.neffs.values())
        return next((dict(neff.toolchain) for neff in neffs), None)

    def describe(self) -> Json:
        """The facts of this entry point, as `ranvier inspect --json` prints them."""
        entries = self._contents.entries
        stored = {weight for entry in entries.values() for weight in (entry.weights or {}).values()}

        def ports(chosen: Iterable[Json]) -> list[Json]:
            shown = ("name", "shape", "dtype", "encoding", "complex")
            return [{key: value for key, value in port.items() if key in shown} for port in chosen]

        return {key: self._manifest[key] for key in _FACTS} | {
            "entry_point": self.entry_point,
            "entry_points": list(entries),
            "simulator_only": self._manifest["simulator_only"],
            "has_weights": self._entry.weights is not None,
            "weight_bytes": sum(_sizes(self._entry)),
            "stored_weight_bytes": sum(weight.data.nbytes for weight in stored),
            "toolchain": self.toolchain,
            "inputs": ports(boundary.arguments(self._manifest)),
            "outputs": ports(boundary.results(self._manifest)),
            "state": ports(self._state_ports.values()),
            "checks": len(self._manifest["checks"]) + len(self._manifest["limits"]),
            "trims_outputs": any("padded" in port for port in self._manifest["outputs"]),
            "launch_count": self._calls.total(),
            "launches": [
                {"name": launch.name, "instructions": launch.instructions, "calls": self._calls[launch.name]}
                for launch in self.program.launches
            ],
        }

    def replace_weights(self, weights: Weights) -> None:
        """Packs new values for all the weights of every entry point, without compiling again.

        Another entry point, of whose weights none is given, keeps its own. State that has no value yet takes the one of
        its name. Other names are ignored.
        """
        arrays = storage.read_safetensors(weights) if isinstance(weights, str | os.PathLike) else weights
        entries = [
            package._entry
            for package in self.entry_points.values()
            if package.weight_types and (package is self or not package.weight_types.keys().isdisjoint(arrays))
        ]
        values = [_checked_weights(entry.code.manifest, arrays) for entry in entries]
        packed: list[dict[str, Weight]] = []
        for entry, own in zip(entries, values, strict=True):
            packed.append(shared_with(_pack(entry.code, own), packed))
        for package in self.entry_points.values():
            held = package._entry.state.arrays
            blank = [name for name in package._state_ports if held[name].lost == unzipped.NO_VALUE]
            package.write_state({name: arrays[name] for name in blank if name in arrays})
        for entry, new in zip(entries, packed, strict=True):
            entry.set_weights(new)

    def packed_weights(self) -> list[Array]:
        """This entry point's weights and constants as the device holds them. They must not be written."""
        if self._entry.weights is None:
            raise InputError("wrong-weights", "the model was compiled without values for its weights.")
        storage.require_unchanged(self._entry.stored())
        return [weight.data for weight in self._entry.weights.values()]

    def set_packed_weights(self, data: Array) -> None:
        """Takes the bytes of the `packed_weights()` of a package with the same code, one after another."""
        sizes, others = _sizes(self._entry), [x.weights or {} for x in self._contents.entries.values()]
        parts = np.split(data, np.cumsum(sizes))[:-1]
        weights = {
            weight["tensor"]: Weight(part.view(dtype_named(weight["dtype"])))
            for weight, part in zip(self._manifest["weights"], storage.keep(zip(parts), len(data)), strict=True)
        }
        self._entry.set_weights(shared_with(weights, others))

    @property
    def packing(self) -> bytes:
        """Equal for two entry points whose packed weights mean the same."""
        return self._entry.code.preparation or b""

    @property
    def _state_ports(self) -> dict[str, Json]:
        return boundary.state_ports(self._manifest)

    def _require_state(self, names: Iterable[str]) -> None:
        ports = self._state_ports
        if unknown := [name for name in names if name not in ports]:
            raise InputError("wrong-state", f"the model has no state named {unknown[0]!r}. It has {list(ports)}.")

    def state_on_device(self, names: Collection[str] | None = None) -> dict[str, DeviceArray]:
        """The state where it lies. `write_state` takes it back, until a run that starts from it has written over it."""
        self._require_state(names or ())
        with self._entry.state:
            return {name: self._entry.state.arrays[name] for name in (self._state_ports if names is None else names)}

    def read_state(self, names: Collection[str] | None = None) -> dict[str, Array]:
        """A copy of each tensor that stays on the device between runs, or of those that are named."""
        with self._entry.state, reporting():
            arrays = self.state_on_device(names)
            storage.require_unchanged(array.buffer for array in arrays.values() if array.core is None)
            return {name: array.get() for name, array in arrays.items()}

    def write_state(self, values: Mapping[str, Array | DeviceArray]) -> None:
        """An array is copied. A `DeviceArray` itself becomes the state, so the next run may write over it."""
        self._require_state(values)
        ports, state = self._state_ports, self._entry.state
        with reporting("wrong-state"), state:
            checked = {name: runner.checked_argument(value, ports[name]) for name, value in values.items()}
            taken = {array for name, array in state.arrays.items() if name not in values}
            new, on_host = {}, {}
            for name, value in checked.items():
                if isinstance(value, DeviceArray) and value not in taken:
                    value.require_value()
                    new[name] = value
                    taken.add(value)
                else:
                    on_host[name] = np.asarray(value)
            flat = ([boundary.encode(value, ports[name])] for name, value in on_host.items())
            copies = storage.keep(flat, sum(value.nbytes for value in on_host.values()))
            for name, copy in zip(on_host, copies, strict=True):
                new[name] = DeviceArray(copy, ports[name], None, self.traffic)
            state.arrays.update(new)

    def share_state(self, other: "Package") -> None:
        """From now on, uses the same device tensor as `other` for each state that has the same name in both."""
        ours, theirs = self._entry.state, other._entry.state
        for name in ours.arrays.keys() & theirs.arrays.keys():
            own, shared = ours.arrays[name], theirs.arrays[name]
            if (own.shape, own.dtype) != (shared.shape, shared.dtype):
                problem = f"{boundary.spell(own.port)} cannot share {shared.dtype.name}{list(shared.shape)}"
                raise InputError("wrong-state", f"{problem}. Compile both models with the same state.")
        with theirs:
            theirs.arrays.update(ours.arrays | theirs.arrays)
        for entry in self._contents.entries.values():
            if entry.state is ours:
                entry.state = theirs

    @property
    def attachments(self) -> dict[str, Array]:
        """Bytes that a front end keeps in the package's file, by name."""
        return self._contents.attachments

    def save(self, path: files.StrPath) -> None:
        """Writes every entry point, and the state as it now stands. A failure leaves an existing file whole."""
        with files.replacing(path) as stream:
            self.write(stream)

    def write(self, stream: BinaryIO, attachments: Mapping[str, Array] | None = None) -> None:
        """This entry point comes first, and so is the one that `load` gives."""
        entries = {self.entry_point: self._entry} | self._contents.entries
        with reporting(), self._all_state():
            saving.write(stream, entries, self.attachments if attachments is None else attachments)

    def _all_state(self) -> ExitStack:
        stack = ExitStack()
        for state in sorted({entry.state for entry in self._contents.entries.values()}, key=id):
            stack.enter_context(state)
        return stack

    def to_bytes(self) -> bytes:
        stream = io.BytesIO()
        self.write(stream)
        return stream.getvalue()

    @staticmethod
    def from_bytes(data: bytes) -> "Package":
        return read(np.frombuffer(bytes(data), np.uint8), "the data")

    def __reduce__(self) -> tuple[Callable[[bytes], "Package"], tuple[bytes]]:
        return Package.from_bytes, (self.to_bytes(),)

    def __deepcopy__(self, memo: object) -> "Package":
        """The copy has its own state. It shares the weights, which nothing writes."""
        states: dict[State, State] = {}
        entries = {}
        with reporting(), self._all_state():
            for name, entry in self._contents.entries.items():
                traffic = Traffic()
                if entry.state not in states:
                    states[entry.state] = State({key: x.copy(traffic) for key, x in entry.state.arrays.items()})
                entries[name] = Entry(entry.code, entry.weights, states[entry.state], traffic, entry.neffs)
        return Package(_Contents(entries, dict(self.attachments), self.cores), self.entry_point)


def load(path: files.StrPath) -> Package:
    """Reads a package, or the one inside a saved PyTorch module. A large file is mapped, and not copied.

    It holds Python source that `run` executes, so load only what you would trust as a script.
    """
    with files.reading(path) as stream:
        data = storage.content(stream, str(path))
    return read(data, str(path))


def read(data: Array, origin: str) -> Package:
    """The package keeps `data`, which nothing may write from now on."""
    with archive.opened(data, partial(saving.damaged, origin)) as reader:
        entries, attachments = saving.read(reader, origin)
        first = Package(_Contents(entries, attachments), next(iter(entries)))
        for package in first.entry_points.values():  # A manifest that lacks anything is refused now.
            package.describe()
            package._entry.launches("sim")
        return first


def _ignore(amount: int) -> None:
    """On a device, starting a progress bar would take longer than a short run."""


def _pack(code: Code, weights: Mapping[str, Array]) -> dict[str, Weight]:
    from ranvier.runtime import packing

    assert code.preparation is not None
    packed = packing.pack(code.preparation, weights)
    return {weight["tensor"]: Weight(data) for weight, data in zip(code.manifest["weights"], packed, strict=True)}


def _share_weights(entries: Sequence[Entry]) -> None:
    for count, entry in enumerate(entries):
        if count and entry.weights:
            shared = shared_with(entry.weights, [other.weights or {} for other in entries[:count]])
            if shared != entry.weights:
                entry.set_weights(shared)


def _sizes(entry: Entry) -> list[int]:
    return [weight["size"] * DType(weight["dtype"]).bytes for weight in entry.code.manifest["weights"]]


def _checked_weights(described: Json, weights: Mapping[str, Array]) -> dict[str, Array]:
    ports = {entry["name"]: entry for entry in described["model_weights"]}
    if missing := [name for name in ports if name not in weights]:
        listed = ", ".join(missing[:5]) + (f" and {len(missing) - 5} more" if len(missing) > 5 else "")
        raise InputError("wrong-weights", f"no value was given for {listed}. Give all the model's weights.")
    with reporting("wrong-weights"):
        return {name: boundary.checked(weights[name], port | {"complex": True}) for name, port in ports.items()}


def _count_calls(steps: Sequence[Step], times: int = 1) -> Counter[str]:
    """How often each launch runs. Where that depends on data, each branch and loop body counts once."""
    calls: Counter[str] = Counter()
    for step in steps:
        match step:
            case Call(launch):
                calls[launch] += times
            case Repeat(count, body):
                calls += _count_calls(body, times * count)
            case While(first, _, second) | If(_, first, second):
                calls += _count_calls([*first, *second], times)
    return calls
