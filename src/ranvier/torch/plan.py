"""What runs for one set of input shapes: a package, or with CPU fallback several, with PyTorch's ops between them."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ranvier.base.torch_tensors import to_array, to_tensor
from ranvier.errors import InputError
from ranvier.frontends.torch import SEED
from ranvier.graph.ir import SEED_SHAPE
from ranvier.runtime.package import Package
from ranvier.torch.errors import InputIndexError, InputValueError

Data = dict[str, Any]
"""What `torch.load` reads without running code: numbers, text, containers, tensors and their types."""

Type = tuple[tuple[int, ...], torch.dtype]

HOST_NAMESPACES = {"ops": torch.ops, "operator": operator, "torch": torch}


@dataclass(frozen=True, slots=True)
class DeviceStep:
    package: Package
    inputs: Sequence[str]
    outputs: Sequence[str]
    complex_outputs: Sequence[str]

    def run(self, values: dict[str, Any]) -> None:
        arrays = [to_array(values[name]) for name in self.inputs]
        if self.package.inputs and self.package.inputs[-1].name == SEED:
            # Drawn from PyTorch's generator, so that torch.manual_seed makes a run repeatable.
            arrays.append(torch.randint(1 << 32, SEED_SHAPE).numpy().astype("uint32"))
        for name, array in zip(self.outputs, self.package.run(*arrays), strict=True):
            values[name] = to_tensor(array, is_complex=name in self.complex_outputs)


@dataclass(frozen=True, slots=True)
class HostStep:
    """Among the arguments, `{"name": name}` stands for an earlier value."""

    namespace: str
    function: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    output: str

    def run(self, values: dict[str, Any]) -> None:
        def resolve(argument: Any) -> Any:
            return pytree.tree_map_only(dict, lambda x: values[x["name"]], argument, lambda x: isinstance(x, dict))

        function = operator.attrgetter(self.function)(HOST_NAMESPACES[self.namespace])
        keywords = {name: resolve(value) for name, value in self.kwargs.items()}
        with torch.no_grad():
            values[self.output] = function(*map(resolve, self.args), **keywords)


def _spell(shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def check_type(name: str, tensor: Tensor, expected: Type) -> None:
    shape, dtype = expected
    if tuple(tensor.shape) != shape:
        advice = (
            "Shapes are fixed when tracing: pad the input, trace again, or use dynamic_batch or bucket_model_trace."
        )
    elif tensor.dtype != dtype:
        advice = f"Convert it with .to({dtype}), or trace again."
    else:
        return
    problem = f"the argument {name} is {_spell(tensor.shape, tensor.dtype)}, but was traced as {_spell(shape, dtype)}"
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
    """Inputs that serve as indices, with their lowest and highest valid values and the op that they index."""
    aliased: Mapping[int, tuple[str, Type]] = field(default_factory=dict)
    """The model's outputs that stand for state, and so are not among `outputs`."""

    def __post_init__(self) -> None:
        share_state(self.packages)

    @property
    def packages(self) -> list[Package]:
        return [step.package for step in self.steps if isinstance(step, DeviceStep)]

    @property
    def state(self) -> dict[str, Package]:
        """For each state tensor, a package that holds it."""
        return {port["name"]: package for package in self.packages for port in package.describe()["state"]}

    def run(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        for name, expected in self.inputs.items():
            if name not in tensors:
                problem = f"the argument {name} is missing. The model was traced with {', '.join(self.inputs)}."
                raise InputError("wrong-inputs", problem)
            check_type(name, tensors[name], expected)
        for name, lowest, highest, source in self.limits:
            if (outside := tensors[name][(tensors[name] < lowest) | (tensors[name] > highest)]).numel():
                problem = f"the argument {name} holds {int(outside[0])}, and {source} takes {lowest} to {highest}"
                raise InputIndexError("wrong-inputs", f"{problem}. Check how the indices were made.")
        values = {**self.host_constants, **self.host_weights}
        values |= {name: tensors[name].detach().contiguous() for name in self.inputs}
        for step in self.steps:
            step.run(values)
        with torch.no_grad():
            for name, new in self.writes.items():
                tensors[name].copy_(values[new])
        return [values[name] for name in self.outputs]

    def check_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Before any is replaced, so that a refusal leaves the model whole."""
        expected = {name[1:]: to_array(tensor) for name, tensor in self.host_weights.items()}
        types = {name: (array.shape, array.dtype.name) for name, array in expected.items()}
        for package in self.packages:
            types |= {name: (shape, dtype.value) for name, (shape, dtype) in package.weight_types.items()}
        for name, (shape, dtype) in types.items():
            array = to_array(weights[name]) if isinstance(weights.get(name), Tensor) else None
            if array is None or (array.shape, array.dtype.name) != (shape, dtype):
                found = "missing" if array is None else f"{array.dtype.name}{list(array.shape)}"
                problem = f"the weight {name} is {found}, but was traced as {dtype}{list(shape)}"
                raise InputValueError("wrong-weights", f"{problem}. Give the weights of a model like the traced one.")

    def replace_weights(self, weights: Mapping[str, Tensor]) -> None:
        for package in self.packages:
            package.replace_weights({name: to_array(weights[name]) for name in package.weight_types})
        self.host_weights.update({name: weights[name[1:]].detach().clone() for name in self.host_weights})

    def to_data(self) -> Data:
        def step_data(step: DeviceStep | HostStep) -> Data:
            if isinstance(step, HostStep):
                return fields_of(step)
            return fields_of(step) | {"package": bytes_to_tensor(step.package.to_bytes())}

        return fields_of(self) | {"steps": list(map(step_data, self.steps))}

    @staticmethod
    def from_data(data: Data) -> "Plan":
        def step(data: Data) -> DeviceStep | HostStep:
            if "package" not in data:
                return HostStep(**data)
            return replace(DeviceStep(**data), package=Package.from_bytes(data["package"].numpy().tobytes()))

        steps = list(map(step, data["steps"]))
        return Plan(steps=steps, **{name: value for name, value in data.items() if name != "steps"})


def share_state(packages: Sequence[Package]) -> None:
    """State of one name becomes one tensor, with the value that it has in the first package to hold it."""
    for package in packages[1:]:
        package.share_state(packages[0])


def fields_of(record: Any) -> Data:
    return {name: getattr(record, name) for name in record.__slots__}


def bytes_to_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
