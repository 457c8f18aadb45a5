"""A whole model as one NEFF that the vendor's frameworks can load, for standing in for `neuronx-cc`.

They bind tensors by name, in the model's own types, and give an aliased output the memory of its input. So a small
kernel wraps the model's one launch. It has those names, holds the constants, and never writes an input.
"""

import io
import keyword
import math
from collections.abc import Mapping, Sequence
from typing import NoReturn

import numpy as np

from ranvier.base.dtypes import Array, DType
from ranvier.errors import UnsupportedError
from ranvier.runtime.adapters import DeviceError, toolchain
from ranvier.runtime.package import Package
from ranvier.runtime.program import Call, Encoding, If, Port, Release, Rename, Repeat, While

_FUNCTION = "whole_model"
_CONTROL = {
    Repeat: "it has a loop, which the host drives",
    While: "it has a loop whose end depends on data, which the host must read",
    If: "it has a branch, whose condition the host must read",
}
_COPY_ON_ONE_CORE = """
def copy_whole(dst, src):
    nisa.dma_copy(dst=dst, src=src)
"""
_COPY_ON_TWO_CORES = """
def copy_whole(dst, src):
    core = nl.program_id(0)
    half = src.shape[0] // 2
    if half > 0:
        nisa.dma_copy(dst=dst[core * half : (core + 1) * half], src=src[core * half : (core + 1) * half])
    if src.shape[0] > 2 * half:
        discard = nl.ndarray((1,), dtype=src.dtype, buffer=nl.private_hbm)
        nisa.dma_copy(dst=dst[2 * half :] if core == 0 else discard, src=src[2 * half :])
"""


def build(package: Package, aliases: Mapping[int, int], inputs: Sequence[str], outputs: Sequence[str]) -> bytes:
    """`aliases` gives the input of each aliased output, by position. `inputs` and `outputs` are the NEFF's names."""
    _require_one_launch(package)
    _require_plain_tensors(package, [*inputs, *outputs])
    wrapper = _Wrapper(package, set(aliases.values()), inputs)
    source = package.source + wrapper.text(aliases)
    parameters = [(size, dtype.numpy) for size, dtype in wrapper.parameters.values()]
    chip = package.options.target, package.options.lnc
    data, report = toolchain.assemble(source, _FUNCTION, *chip, parameters, outputs, wrapper.files)
    if not set(report["inputs"]) <= set(inputs) or report["outputs"] != list(outputs):
        problem = f"the toolchain named the tensors {report['inputs'] + report['outputs']}, and not as it was asked"
        raise DeviceError("wrong-toolchain", f"{problem}. {toolchain.INSTALL}")
    return data


def _refuse(reason: str) -> NoReturn:
    advice = "Compile it to a package (.rvr) instead, and give that to `ranvier build` and `ranvier run`."
    raise UnsupportedError("not-one-neff", f"this model cannot be one NEFF: {reason}. {advice}")


def _require_one_launch(package: Package) -> None:
    program, most = package.program, package.options.max_instructions
    for step in program.steps:
        if type(step) in _CONTROL:
            _refuse(f"{_CONTROL[type(step)]}, so it needs several launches")
    sizes = {launch.name: launch.instructions for launch in program.launches}
    calls = [sizes[step.launch] for step in program.steps if isinstance(step, Call)]
    if len(calls) > 1 and sum(calls) > most:
        _refuse(
            f"it needs {len(calls)} launches for its {sum(calls):,} instructions, as --max-instructions is {most:,}"
        )
    if len(calls) > 1:
        _refuse(f"it needs {len(calls)} launches to keep within what the chip allows each, such as activation tables")
    if package.is_random:
        _refuse("it draws random numbers from a seed that the host supplies on each run")
    if package.describe()["checks"] or package.state:
        _refuse("the host keeps its state, or checks its values as it runs")
    if package.describe()["trims_outputs"]:
        _refuse("the host cuts an output to a size that depends on data")


def _require_plain_tensors(package: Package, names: Sequence[str]) -> None:
    for port in (*package.inputs, *package.outputs):
        if port.encoding is Encoding.NARROWED:
            _refuse(f"the host converts {port.name}, which is {port.dtype.value}")
    for port in package.outputs:
        if not math.prod(port.shape):
            _refuse(f"its output {port.name} is empty, and a kernel's tensor cannot be")
    for name in names:
        is_taken = name in ("nki", "nisa", "nl", "copy_whole") or name.startswith(("launch_", "held_"))
        if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name) or is_taken or names.count(name) > 1:
            _refuse(f"{name!r} cannot be the name of a kernel's tensor")


def _on_device(port: Port) -> tuple[int, DType]:
    size = math.prod(port.shape)
    if port.encoding is Encoding.PAIR:
        return 2 * size, DType.U32
    return size, DType.U8 if port.dtype is DType.PRED else port.dtype


class _Wrapper:
    def __init__(self, package: Package, aliased: set[int], names: Sequence[str]) -> None:
        self._package, self._names = package, names
        self._lines: list[str] = []
        self._count = 0
        self._unsettled: set[str] = set()
        """The variables that either core has used since their last barrier."""
        self.files: dict[str, bytes] = {}
        given = dict(zip(names, map(_on_device, package.inputs), strict=True))
        self.parameters = {name: kind for name, kind in given.items() if kind[0]}
        self._borrowed = set(self.parameters)
        """The variables that nothing may write."""
        tensors = package.program.inputs
        # An aliased input is read once, at the start, since its memory is also an output's.
        self._snapshots = {place: self._copy_of(names[place]) for place in sorted(aliased) if tensors[place]}
        self._variables = {x: self._snapshots.get(place, names[place]) for place, x in enumerate(tensors) if x}
        for tensor, values in zip(package.program.weights, package.packed_weights(), strict=True):
            self._variables[tensor] = self._constant(values)
            self._borrowed.add(self._variables[tensor])

    def text(self, aliases: Mapping[int, int]) -> str:
        for step in self._package.program.steps:
            if isinstance(step, Call):
                self._call(step)
            elif isinstance(step, Rename):
                self._variables.update(zip(step.targets, [self._variables[x] for x in step.sources], strict=True))
            else:
                assert isinstance(step, Release)
        results = self._results(aliases)
        body = "".join(f"    {line}\n" for line in [*self._lines, f"return ({', '.join(results)},)"])
        copy = _COPY_ON_ONE_CORE if self._package.options.lnc == 1 else _COPY_ON_TWO_CORES
        return f"\n{copy}\n\n@nki.jit\ndef {_FUNCTION}({', '.join(self.parameters)}):\n{body}"

    def _call(self, step: Call) -> None:
        arguments = [self._variables[name] for name in step.arguments]
        for place, name in enumerate(step.arguments):
            if name in step.results and arguments[place] in self._borrowed:
                arguments[place] = self._copy_of(arguments[place])
        self._settle(*arguments)
        made = self._assign(f"{step.launch}({', '.join(arguments)})")
        for place, name in enumerate(step.results):
            in_place = name in step.arguments
            variable = arguments[step.arguments.index(name)] if in_place else self._assign(f"{made}[{place}]")
            self._variables[name] = variable
        self._unsettled |= {*arguments, *(self._variables[name] for name in step.results)} - self._borrowed

    def _results(self, aliases: Mapping[int, int]) -> list[str]:
        """Each is a tensor of its own. An aliased one passes through its input's snapshot, to come after that read."""
        values = [self._variables[tensor] for tensor in self._package.program.outputs if tensor]
        through = {place: self._snapshots[source] for place, source in aliases.items() if source in self._snapshots}
        taken = self._borrowed | set(self._snapshots.values())
        results = []
        for place, value in enumerate(values):
            results.append(self._copy_of(value) if value in taken and value != through.get(place) else value)
            taken.add(value)
        for place, snapshot in through.items():
            if results[place] != snapshot:
                self._copy(snapshot, results[place])
            results[place] = self._copy_of(snapshot)
        return results

    def _constant(self, values: Array) -> str:
        """NumPy's files have no name for some types, and those go in as their bits."""
        is_named = values.dtype.isbuiltin == 1
        name, stream = f"constant_{len(self.files)}.npy", io.BytesIO()
        np.save(stream, values if is_named else values.view(f"u{values.itemsize}"))
        self.files[name] = stream.getvalue()
        view = "" if is_named else f".view(nl.{values.dtype.name})"
        return self._assign(f'nl.shared_constant("{name}"){view}')

    def _assign(self, expression: str) -> str:
        self._count += 1
        self._lines.append(f"held_{self._count} = {expression}")
        return f"held_{self._count}"

    def _copy_of(self, source: str) -> str:
        # The two cores share a tensor only if it has a name.
        memory = f'buffer=nl.shared_hbm, name="copy_{self._count}"'
        copy = self._assign(f"nl.ndarray({source}.shape, dtype={source}.dtype, {memory})")
        self._copy(copy, source)
        return copy

    def _copy(self, target: str, source: str) -> None:
        self._settle(target, source)
        self._lines.append(f"copy_whole({target}, {source})")
        self._unsettled |= {target, source} - self._borrowed

    def _settle(self, *variables: str) -> None:
        for variable in variables:
            if variable in self._unsettled and self._package.options.lnc > 1:
                self._lines.append(f"nisa.core_barrier(data={variable}, cores=(0, 1))")
            self._unsettled.discard(variable)
