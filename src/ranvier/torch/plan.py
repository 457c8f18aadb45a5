"""What runs for one set of input shapes: an entry point, or with CPU fallback several, with PyTorch's ops between."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ranvier.base.dtypes import Array
from ranvier.base.torch_tensors import element_type, to_array, to_tensor
from ranvier.errors import InputError
from ranvier.frontends.torch import SEED
from ranvier.graph.ir import SEED_SHAPE
from ranvier.runtime import storage
from ranvier.runtime.failures import FailedIndex
from ranvier.runtime.package import Package
from ranvier.torch.errors import InputValueError

Type = tuple[tuple[int, ...], torch.dtype]

HOST_NAMESPACES = {"ops": torch.ops, "operator": operator, "torch": torch}


@dataclass(frozen=True, slots=True)
class DeviceStep:
    package: Package
    inputs: Sequence[str]
    outputs: Sequence[str]
    complex_outputs: Sequence[str]

    def run(self, values: dict[str, Any], core: int | None) -> None:
        arrays = [to_array(values[name]) for name in self.inputs]
        options: dict[str, Any] = {} if core is None else {"core": core}
        # Drawn from PyTorch's generator, so that torch.manual_seed makes a run repeatable.
        if self.package.is_random:
            options["seed"] = int(torch.randint(2**62, ()))
        elif len(self.package.inputs) > len(arrays) and self.package.inputs[-1].name == SEED:
            arrays.append(torch.randint(1 << 32, SEED_SHAPE).numpy().astype("uint32"))
        for name, array in zip(self.outputs, self.package.run(*arrays, **options), strict=True):
            values[name] = to_tensor(array, is_complex=name in self.complex_outputs)


@dataclass(frozen=True, slots=True)
class HostStep:
    """Among the arguments, `{"name": name}` stands for an earlier value."""

    namespace: str
    function: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    output: str

    def run(self, values: dict[str, Any], core: int | None) -> None:
        def resolve(argument: Any) -> Any:
            return pytree.tree_map_only(dict, lambda x: values[x["name"]], argument, lambda x: isinstance(x, dict))

        function = operator.attrgetter(self.function)(HOST_NAMESPACES[self.namespace])
        keywords = {name: resolve(value) for name, value in self.kwargs.items()}
        with torch.no_grad():
            values[self.output] = function(*map(resolve, self.args), **keywords)


def _spell(shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def check_type(name: str, tensor: Tensor, expected: Type, kind: str = "the argument") -> None:
    shape, dtype = expected
    if tuple(tensor.shape) != shape:
        advice = (
            "Shapes are fixed when tracing: pad the input, trace again, or use dynamic_batch or bucket_model_trace."
        )
    elif tensor.dtype != dtype:
        advice = f"Convert it with .to({dtype}), or trace again."
    else:
        return
    problem = f"{kind} {name} is {_spell(tensor.shape, tensor.dtype)}, but was traced as {_spell(shape, dtype)}"
    raise InputValueError("wrong-inputs", f"{problem}. {advice}")


@dataclass(frozen=True, slots=True)
class Plan:
    """A value is named by its argument's path, by `.` and its key in the state dict, or by `%` and its FX node."""

    inputs: Mapping[str, Type]
    steps: Sequence[DeviceStep | HostStep]
    outputs: Sequence[str]
    writes: Mapping[str, str] = field(default_factory=dict)
    """The new value of each input that the model changes in place."""
    host_weights: dict[str, Tensor] = field(default_factory=dict)
    host_constants: Mapping[str, Tensor] = field(default_factory=dict)
    limits: Sequence[tuple[str, int, int, str]] = ()
    """From format 1: inputs that serve as indices, their lowest and highest valid values, and the op they index."""
    aliased: Mapping[int, tuple[str, Type]] = field(default_factory=dict)
    """The model's outputs that stand for state, and so are not among `outputs`."""
    state_types: Mapping[str, Type] = field(default_factory=dict)
    strides: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Of each input whose layout in memory decides the result."""
    from_start: Collection[str] = ()
    """Inputs whose place in their storage decides it too."""
    tied: Mapping[str, str] = field(default_factory=dict)
    """Keys of the state dict that were one tensor with a weight, and that weight."""
    constants: Mapping[str, bytes] = field(default_factory=dict)
    """The digest of each tensor that the model holds outside its state dict, and that is compiled in."""
    reshaped: Mapping[str, Sequence[int | None]] = field(default_factory=dict)
    """Inputs whose shape the model changes in place. Each new axis is that old one, or if None has one element."""

    @property
    def changed_inputs(self) -> list[str]:
        return list(dict.fromkeys([*self.writes, *self.reshaped]))

    @property
    def packages(self) -> list[Package]:
        return [step.package for step in self.steps if isinstance(step, DeviceStep)]

    @property
    def state(self) -> dict[str, Package]:
        """For each state tensor, a package that holds it."""
        return {port.name: package for package in self.packages for port in package.state}

    def run(self, tensors: Mapping[str, Tensor], core: int | None = None) -> list[Tensor]:
        self.check(tensors)
        values = {**self.host_constants, **self.host_weights}
        values |= {name: tensors[name].detach().contiguous() for name in self.inputs}
        for step in self.steps:
            step.run(values, core)
        with torch.no_grad():
            for name, new in self.writes.items():
                tensors[name].copy_(values[new])
            for name, axes in self.reshaped.items():
                _reshape_in_place(tensors[name], axes)
        return [values[name] if name.startswith("%") else values[name].clone() for name in self.outputs]

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        for name, expected in self.inputs.items():
            if name not in tensors:
                problem = f"the argument {name} is missing. The model was traced with {', '.join(self.inputs)}."
                raise InputError("wrong-inputs", problem)
            if tensors[name].is_meta:
                raise InputValueError("wrong-inputs", f"the argument {name} is on the meta device, and has no values.")
            check_type(name, tensors[name], expected)
        for name, strides in self.strides.items():
            _check_layout(name, tensors[name], strides, name in self.from_start)
        for name in self.changed_inputs:
            if others := [x for x in self.inputs if x != name and _overlap(tensors[name], tensors[x])]:
                problem = f"the model writes the argument {name}, which shares its memory with {others[0]}"
                raise InputValueError("wrong-inputs", f"{problem}. Pass a .clone() for one of them.")
        for name, lowest, highest, source in self.limits:
            if (outside := tensors[name][(tensors[name] < lowest) | (tensors[name] > highest)]).numel():
                problem = f"the argument {name} holds {int(outside[0])}, and {source} takes {lowest} to {highest}"
                raise FailedIndex("wrong-inputs", f"{problem}. Check how the indices were made.")
        if any(tensor.is_meta for tensor in self.host_weights.values()):
            problem = "the model was traced without values for its weights"
            raise InputValueError("wrong-weights", f"{problem}. Give them with replace_weights.")

    @property
    def weight_types(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """As arrays hold them."""
        types = {name[1:]: array_type(tensor) for name, tensor in self.host_weights.items()}
        for package in self.packages:
            types |= {name: (shape, dtype.value) for name, (shape, dtype) in package.weight_types.items()}
        return types

    def checked_weights(self, weights: Mapping[str, Tensor | Array]) -> dict[str, Array]:
        """The weights that this plan reads. It refuses before any is replaced, so that the model stays whole."""
        given = {weight: weights[other] for other, weight in self.tied.items() if other in weights} | dict(weights)
        arrays = {}
        for name, (shape, dtype) in self.weight_types.items():
            array = as_array(given.get(name))
            if array is None or (array.shape, array.dtype.name) != (shape, dtype):
                found = "missing" if array is None else f"{array.dtype.name}{list(array.shape)}"
                problem = f"the weight {name} is {found}, but was traced as {dtype}{list(shape)}"
                raise InputValueError("wrong-weights", f"{problem}. Give the weights of a model like the traced one.")
            arrays[name] = array
        for other, name in self.tied.items():
            twin = as_array(weights.get(other))
            if name in arrays and twin is not None and not _equal(twin, arrays[name]):
                problem = f"{other} and {name} were one tensor when the model was traced, and now differ"
                raise InputValueError("wrong-weights", f"{problem}. Trace a model in which they are not tied.")
        for name, digest in self.constants.items():
            if (array := as_array(weights.get(name))) is not None and storage.digest(array) != digest:
                problem = f"{name} has other values now. It is in no state dict, so the old ones were compiled in"
                raise InputValueError("wrong-weights", f"{problem}. Trace the new model.")
        return arrays

    def replace_weights(self, weights: Mapping[str, Tensor | Array]) -> None:
        arrays = self.checked_weights(weights)
        if self.packages:
            self.packages[0].replace_weights(arrays)
        self.replace_host_weights(arrays)

    def replace_host_weights(self, arrays: Mapping[str, Array]) -> None:
        for name, old in self.host_weights.items():
            self.host_weights[name] = to_tensor(arrays[name[1:]], is_complex=old.is_complex())


def as_array(value: object) -> Array | None:
    if isinstance(value, Tensor):
        return None if value.is_meta else to_array(value)
    return value if isinstance(value, np.ndarray) else None


def array_type(tensor: Tensor) -> tuple[tuple[int, ...], str]:
    pairs = (2,) if tensor.is_complex() else ()
    return (*tensor.shape, *pairs), element_type(tensor.dtype).value


def _equal(first: Array, second: Array) -> bool:
    if first.__array_interface__ == second.__array_interface__:
        return True
    return first.shape == second.shape and storage.digest(first) == storage.digest(second)


def _overlap(first: Tensor, second: Tensor) -> bool:
    def memory(tensor: Tensor) -> Array:
        return to_array(tensor.conj() if tensor.is_conj() else tensor)

    return bool(np.shares_memory(memory(first), memory(second)))


def _reshape_in_place(tensor: Tensor, axes: Sequence[int | None]) -> None:
    shape = [1 if axis is None else tensor.shape[axis] for axis in axes]
    tensor.as_strided_(shape, [1 if axis is None else tensor.stride(axis) for axis in axes])


def _check_layout(name: str, tensor: Tensor, strides: Sequence[int], from_start: bool) -> None:
    if any(n > 1 and a != b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        problem = f"the argument {name} has the strides {list(tensor.stride())}, but was traced with {list(strides)}"
    elif from_start and tensor.storage_offset():
        problem = f"the argument {name} starts in the middle of its storage"
    else:
        return
    advice = "The model's result depends on that, so pass a tensor that is laid out as the example was."
    raise InputValueError("wrong-inputs", f"{problem}. {advice}")
