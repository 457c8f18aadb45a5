"""A compiled model in memory."""

import io
import math
import shutil
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ranvier import device as devices
from ranvier.base import files, progress
from ranvier.base.dtypes import DType
from ranvier.errors import InputError, InternalError
from ranvier.options import Options
from ranvier.runtime import adapters, archive, manifest, runner
from ranvier.runtime.code import KERNELS, Code
from ranvier.runtime.program import Call, If, Port, Program, Repeat, Step, While
from ranvier.runtime.runner import Array, Held, Json

RUNNER = "model.py"
WEIGHTS = "weights.safetensors"

# A run sets `sys.modules` and the environment, which belong to the whole process.
_running = threading.RLock()
# The simulator's complaints that the user's data or set-up can cause. The verifier should have prevented the others.
_NOT_OUR_FAULT = ("nki-nan", "nki-collective")


class Package:
    """A compiled model. Get one from `ranvier.compile` or `ranvier.load`."""

    def __init__(self, code: Code, stored: Mapping[str, Array]) -> None:
        self._code = code
        self._manifest = code.manifest
        self._weights = {entry["tensor"]: stored[entry["tensor"]] for entry in self._manifest["weights"]}
        self._state = runner.initial_state(self._manifest, stored)
        self._models: dict[str, runner.Model] = {}
        self.name: str = self._manifest["name"]
        self._compiler: str = self._manifest["compiler"]
        self.macs: int = self._manifest["macs"]
        self.source: str = code.source
        self.options: Options = manifest.read_options(self._manifest)
        self.program: Program = manifest.read_program(self._manifest)
        self.inputs: tuple[Port, ...] = tuple(map(manifest.read_port, runner.arguments(self._manifest)))
        self.outputs: tuple[Port, ...] = tuple(map(manifest.read_port, runner.results(self._manifest)))
        self.weight_types: dict[str, tuple[tuple[int, ...], DType]] = {
            entry["name"]: (tuple(entry["shape"]), DType(entry["dtype"])) for entry in self._manifest["model_weights"]
        }
        self.metadata: Json = dict(self._manifest["metadata"])
        self.traffic = runner.Traffic()

    @staticmethod
    def assemble(code: Code, weights: Mapping[str, Array], state: Mapping[str, Array]) -> "Package":
        """Packs the weights. State starts from `state`, else from the weight of its name, else as zeros."""
        stored = code.prepare(weights)
        stored |= {name: np.zeros(size, np.uint8) for name, size in _state_bytes(code.manifest).items()}
        package = Package(code if code.manifest["model_weights"] else replace(code, preparation=None), stored)
        package.write_state({name: weights[name] for name in package._state_ports if name in weights} | dict(state))
        return package

    def __repr__(self) -> str:
        counts = f"{len(self.inputs)} inputs, {len(self.outputs)} outputs, {len(self.program.launches)} launches"
        return f"<Package {self.name!r} for {self.options.target}: {counts}>"

    def run(self, *arrays: object, device: str | None = None, strict: bool | None = None) -> tuple[Array, ...]:
        """The model's outputs, in its own types and shapes. `strict` turns the simulator's warnings into errors."""
        chosen = devices.choose(device)
        cost = {launch.name: launch.instructions + 1 for launch in self.program.launches}
        total = sum(cost[name] * count for name, count in self._calls.items())
        with (
            _running,
            _reporting_arguments(),
            _blaming_the_compiler(),
            devices.nki_for(chosen, self.options.target, self.options.lnc, strict),
            progress.bar("simulating" if chosen == "sim" else "running", total) as advance,
        ):
            if chosen not in self._models:
                adapter = getattr(adapters, devices.adapter_name(chosen))()
                self._models[chosen] = runner.Model(self._manifest, self.kernels_file, self._weights, adapter)
            model = self._models[chosen]
            model.state, model.traffic = self._state, self.traffic
            model.after_launch = lambda name: advance(cost[name])
            return model.run(*arrays)

    @cached_property
    def kernels_file(self) -> Path:
        """The source as a real file, which `nki` needs. It lasts as long as the package does."""
        folder = Path(tempfile.mkdtemp(prefix="ranvier-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        (folder / KERNELS).write_bytes(self.source.encode())
        return folder / KERNELS

    @cached_property
    def _calls(self) -> Counter[str]:
        return _count_calls(self.program.steps)

    def describe(self) -> Json:
        """The package's facts, as `ranvier inspect --json` prints them."""
        kept = ("name", "format", "target", "lnc", "options", "macs", "kernels", "hbm_peak_bytes")

        def ports(chosen: Sequence[Json]) -> list[Json]:
            return [{key: port[key] for key in ("name", "shape", "dtype", "encoding")} for port in chosen]

        return {key: self._manifest[key] for key in kept} | {
            "compiler": self._compiler,
            "weight_bytes": sum(tensor.nbytes for tensor in self._weights.values()),
            "inputs": ports(runner.arguments(self._manifest)),
            "outputs": ports(runner.results(self._manifest)),
            "state": ports(list(self._state_ports.values())),
            "launch_count": self._calls.total(),
            "launches": [
                {"name": launch.name, "instructions": launch.instructions, "calls": self._calls[launch.name]}
                for launch in self.program.launches
            ],
        }

    def replace_weights(self, weights: Mapping[str, Array]) -> None:
        """Packs new values for all the model's weights, without compiling again. Other names are ignored."""
        ports = {entry["name"]: entry for entry in self._manifest["model_weights"]}
        if missing := [name for name in ports if name not in weights]:
            listed = ", ".join(missing[:5]) + (f" and {len(missing) - 5} more" if len(missing) > 5 else "")
            raise InputError("wrong-weights", f"no value was given for {listed}. Give all the model's weights.")
        with _reporting_arguments(code="wrong-weights"):
            values = {name: runner.checked(weights[name], port) for name, port in ports.items()}
        if values:
            self._weights = self._code.prepare(values)
            self._models = {}

    @property
    def _state_ports(self) -> dict[str, Json]:
        return {port["state"]: port for port in self._manifest["inputs"] if "state" in port}

    def read_state(self) -> dict[str, Array]:
        """A copy of each tensor that stays on the device between runs."""
        return {name: self._state[name].read(self.traffic) for name in self._state_ports}

    def write_state(self, values: Mapping[str, Array]) -> None:
        ports = self._state_ports
        if unknown := [name for name in values if name not in ports]:
            raise InputError("wrong-state", f"the model has no state named {unknown[0]!r}. It has {list(ports)}.")
        with _reporting_arguments(code="wrong-state"):
            flat = {name: runner.encode(runner.checked(values[name], ports[name]), ports[name]) for name in values}
        self._state.update({name: Held(tensor.copy(), ports[name]) for name, tensor in flat.items()})

    def share_state(self, other: "Package") -> None:
        """From now on, uses the same device tensor as `other` for each state that has the same name in both."""
        for name, port in self._state_ports.items():
            theirs = other._state[name].port if name in other._state else port
            if (theirs["shape"], theirs["dtype"]) != (port["shape"], port["dtype"]):
                problem = f"{runner.spell(port)} cannot share {theirs['dtype']}{theirs['shape']}"
                raise InputError("wrong-state", f"{problem}. Compile both models with the same state.")
        for name, held in self._state.items():
            other._state.setdefault(name, held)
        self._state = other._state

    def save(self, path: files.StrPath) -> None:
        """Writes the package, with its state as it now stands. A failure leaves an existing file whole."""
        with files.replacing(path) as stream:
            self._write(stream)

    def to_bytes(self) -> bytes:
        stream = io.BytesIO()
        self._write(stream)
        return stream.getvalue()

    @staticmethod
    def from_bytes(data: bytes) -> "Package":
        return _read(io.BytesIO(data), "the data")

    def __reduce__(self) -> tuple[Callable[[bytes], "Package"], tuple[bytes]]:
        return Package.from_bytes, (self.to_bytes(),)

    def _write(self, stream: BinaryIO) -> None:
        ports = self._state_ports
        with _reporting_arguments():
            state = {runner.STATE_PREFIX + name: runner.encode(x, ports[name]) for name, x in self.read_state().items()}
        members = replace(self._code, manifest=self._manifest | {"metadata": self.metadata}).members()
        here = Path(__file__).parent
        members[RUNNER] = [(here / "model.py.txt").read_bytes()]
        for path in [here / "__init__.py", here / "runner.py", *sorted(here.glob("adapters/*.py"))]:
            members[f"model_runtime/{path.relative_to(here).as_posix()}"] = [path.read_bytes()]
        members[WEIGHTS] = archive.tensor_file(self._weights | state)
        archive.write(stream, members)


def load(path: files.StrPath) -> Package:
    """Reads a package. It holds Python source that `run` executes, so load only what you would trust as a script."""
    with files.reading(path) as stream:
        return _read(stream, str(path))


def _read(stream: BinaryIO, origin: str) -> Package:
    def refuse(problem: str) -> InputError:
        advice = "Copy it again, or make it with `ranvier compile`. A NEFF from the vendor's compiler cannot be read."
        return InputError("damaged-package", f"{origin} is damaged, or is not a package ({problem}). {advice}")

    with archive.opened(stream, refuse) as reader:
        code = Code.read(reader, origin)
        for name in {RUNNER, *reader.listed()} - {WEIGHTS}:
            reader.read(name)
        sizes = {entry["tensor"]: entry["size"] * DType(entry["dtype"]).bytes for entry in code.manifest["weights"]}
        return Package(code, reader.tensors(WEIGHTS, sizes | _state_bytes(code.manifest)))


def _state_bytes(described: Json) -> dict[str, int]:
    def size(port: Json) -> int:
        words = 2 if port["encoding"] == "pair" else 1
        return math.prod(manifest.read_port(port).shape) * words * runner.device_dtype(port).itemsize

    return {runner.STATE_PREFIX + port["state"]: size(port) for port in described["inputs"] if "state" in port}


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


@contextmanager
def _reporting_arguments(code: str = "wrong-inputs") -> Iterator[None]:
    """The runner knows nothing of Ranvier, so it has errors of its own."""
    try:
        yield
    except runner.IntegerRangeError as error:
        raise InputError("integer-range", str(error)) from None
    except runner.ArgumentError as error:
        raise InputError(code, str(error)) from None


@contextmanager
def _blaming_the_compiler() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not error.code.startswith("nki-") or error.code in _NOT_OUR_FAULT:
            raise
        advice = "This is a bug in Ranvier. Please report it with the output of `ranvier inspect PACKAGE --source`."
        raise InternalError(error.code, f"a generated kernel breaks a rule: {error.message}\n{advice}") from error
