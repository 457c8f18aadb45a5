"""Everything behind a traced module: it binds a call's arguments, keeps the state, and runs a plan."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ranvier.base.dtypes import Array
from ranvier.base.torch_tensors import to_array, to_tensor
from ranvier.errors import InputError
from ranvier.runtime import storage
from ranvier.runtime.failures import reporting
from ranvier.runtime.memory import DeviceArray, Lock
from ranvier.runtime.package import Package
from ranvier.torch import gradients
from ranvier.torch.batching import Batching, run_in_chunks
from ranvier.torch.calling.arguments import Arguments
from ranvier.torch.calling.outputs import Layout
from ranvier.torch.live import LiveTensor, Source, plain
from ranvier.torch.plan import DeviceStep, Plan, Type, as_array, check_type


@dataclass(slots=True)
class Buckets:
    """The vendor's scripted functions that pad the inputs and pick a plan, and that cut shared state to fit it."""

    kernel: Callable[..., Any]
    preprocessor: Callable[..., Any] | None
    shared: list[Tensor]
    state_names: Sequence[Sequence[str]]
    """For each plan, the state that `shared` stands for."""
    shapes: Sequence[Sequence[Sequence[int]]]
    current: int | None = None
    holders: dict[str, int] = field(default_factory=dict)
    """With a preprocessor, the plan that last had each state tensor that is not cut."""


@dataclass(eq=False)
class _Output(Source):
    """The state as one call left it."""

    name: str
    shape: Sequence[int]
    dtype: torch.dtype
    array: DeviceArray
    runtime: "Runtime"

    def read(self) -> Tensor:
        with self.runtime.lock, reporting():
            return to_tensor(self.array.get(), is_complex=self.dtype.is_complex)

    def write(self, value: Tensor) -> None:
        with self.runtime.lock, reporting("wrong-state"):
            self.array.require_value()
            self.array.assign(to_array(value))


@dataclass(eq=False)
class Runtime:
    """The packages of its plans, and of `others`, are the entry points of one package."""

    arguments: Arguments
    layout: Layout
    plans: Sequence[Plan]
    batching: Batching = field(default_factory=Batching)
    buckets: Buckets | None = None
    dtype: torch.dtype = torch.float32
    name: str = "forward"
    others: Mapping[str, "Runtime"] = field(default_factory=dict)
    """The module's other methods."""

    def __post_init__(self) -> None:
        self.lock = Lock()
        for other in self.others.values():
            other.lock = self.lock
        self.is_stateful = any(plan.state for plan in self.plans)
        self._last: dict[str, tuple[Tensor, Tensor, DeviceArray]] = {}
        """For state that the last call was given as a tensor: that tensor, its value then, and the state it left."""

    @property
    def methods(self) -> dict[str, "Runtime"]:
        return {self.name: self, **self.others}

    @property
    def all_plans(self) -> list[Plan]:
        return [plan for method in self.methods.values() for plan in method.plans]

    @property
    def packages(self) -> list[Package]:
        return [package for plan in self.all_plans for package in plan.packages]

    @property
    def package(self) -> Package:
        """The first entry point, through which all are saved, copied and placed."""
        first, *others = packages = self.packages
        if not all(map(first.is_beside, others)):  # The user has combined some with another package.
            Package.combine({f"part_{index}": each for index, each in enumerate(packages)}, share_state=False)
        return first

    def run(self, given: Mapping[str, Any]) -> list[Tensor]:
        """The tensors of the model's result, in the order of `layout`."""
        tensors = self.arguments.bind({**given, **self._stand_ins(given)})
        with self.lock if self.is_stateful else nullcontext():
            chosen, padded = self.choose(tensors)
            plan = self.plans[chosen]
            inputs = {name: padded[name] for name in plan.inputs if name in padded}
            gradients.check(inputs, plan.writes)
            if plan.aliased:
                plan.check(inputs)  # A call that is refused must leave the state alone.
            uploaded = self._take_state(plan, padded)
            outputs = run_in_chunks(plan, inputs, self.batching) if self.batching.enabled else plan.run(inputs)
            outputs = gradients.guarded(outputs, list(padded.values()))
            left = {name: plan.state[name].state_on_device([name])[name] for name, _ in plan.aliased.values()}
            self._last = {name: (*pair, left[name]) for name, pair in uploaded.items()}
        for index, (name, (shape, dtype)) in sorted(plan.aliased.items()):
            outputs.insert(index, _Output(name, shape, dtype, left[name], self).tensor())
        return outputs

    def _stand_ins(self, given: Mapping[str, Any]) -> dict[str, Tensor]:
        """For placeholders, unless the arguments' shapes help to choose a bucket or to cut the batch."""
        types = {} if self.buckets or self.batching.enabled else self.plans[0].inputs
        stand_ins = {}
        for name in (name for name in (*self.arguments.ignored, *self.arguments.thin) if name in types):
            (shape, dtype), value = types[name], given.get(name)
            is_thin = isinstance(value, Tensor) and (value.shape, value.dtype) == ((*shape[:-1], 1), dtype)
            if name in self.arguments.ignored or is_thin:
                stand_ins[name] = torch.zeros(shape, dtype=dtype)
        return stand_ins

    def _take_state(self, plan: Plan, tensors: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
        """An argument that is state replaces it. The last call's own argument, unchanged, stands for what it left."""
        given = {name: expected for name, expected in plan.aliased.values() if name in tensors}
        new: dict[str, Array | DeviceArray] = {}
        uploaded = {}
        for name, expected in given.items():
            tensor = tensors[name]
            check_type(name, tensor, expected)
            if isinstance(tensor, LiveTensor):
                source = tensor.source
                is_own = isinstance(source, _Output) and source.runtime is self and tensor.is_whole
                new[name] = source.array if isinstance(source, _Output) and is_own else to_array(plain(tensor))
                continue
            last, value, left = self._last.get(name, (None, tensor, None))
            if not (tensor is last and plan.state[name].state_on_device([name])[name] is left and tensor.equal(value)):
                new[name], value = to_array(tensor), tensor.detach().clone()
            uploaded[name] = tensor, value
        for package in {plan.state[name] for name in new}:  # Together, since they may be swapped.
            package.write_state({name: value for name, value in new.items() if plan.state[name] is package})
        return uploaded

    def choose(self, tensors: Mapping[str, Tensor]) -> tuple[int, Mapping[str, Tensor]]:
        """The plan for these arguments, and the arguments as it takes them."""
        if (buckets := self.buckets) is None:
            return 0, tensors
        paths = [path for path in self.arguments.tensors if path in tensors]
        given = [tensors[path] for path in paths]
        padded, index = buckets.kernel(given)
        chosen = int(index)
        if not 0 <= chosen < len(self.plans) or len(padded) != len(paths):
            problem = f"the bucket kernel chose bucket {chosen} of {len(self.plans)}, and gave {len(padded)} tensors"
            raise InputError("wrong-inputs", f"{problem}. It must give a traced bucket and {len(paths)} tensors.")
        for path, before, after in zip(paths, given, padded, strict=True):
            if path in self.plans[chosen].changed_inputs and not _is_alias(before, after):
                problem = f"the model writes the argument {path}, and the bucket kernel gave it a copy"
                raise InputError("wrong-inputs", f"{problem}. Pad that argument before the call.")
        if buckets.preprocessor and chosen != buckets.current:
            self.collect_shared_state()
            for name, view in self._shared_views(buckets, chosen).items():
                self.plans[chosen].state[name].write_state({name: to_array(view)})
            for name, package in self.plans[chosen].state.items():
                last = self.plans[buckets.holders.setdefault(name, chosen)]
                if name not in self._cut_state() and last.state_types[name] == self.plans[chosen].state_types[name]:
                    package.write_state(last.state[name].read_state([name]))
                    buckets.holders[name] = chosen
            buckets.current = chosen
        return chosen, dict(zip(paths, padded, strict=True))

    @staticmethod
    def _shared_views(buckets: Buckets, plan: int) -> dict[str, Tensor]:
        assert buckets.preprocessor
        views = buckets.preprocessor(buckets.shapes, buckets.shared, torch.tensor(plan))
        if not all(map(_is_alias, views, buckets.shared)):
            problem = "shared_state_buffer_preprocessor returned a copy, so changes to the state would be lost"
            raise InputError("wrong-state", f"{problem}. Return views, such as slices.")
        return dict(zip(buckets.state_names[plan], views, strict=True))

    def collect_shared_state(self) -> None:
        if (buckets := self.buckets) and buckets.current is not None:
            for name, view in self._shared_views(buckets, buckets.current).items():
                array = self.plans[buckets.current].state[name].read_state([name])[name]
                view.copy_(to_tensor(array, is_complex=view.is_complex()))

    def _cut_state(self) -> dict[str, Tensor]:
        """The whole of each state tensor of which a bucket holds a part."""
        if self.buckets is None or self.buckets.preprocessor is None:
            return {}
        return dict(zip(self.buckets.state_names[0], self.buckets.shared, strict=True))

    @property
    def state_types(self) -> dict[str, Type]:
        """Aliased state comes first, in the order of its outputs."""
        types = dict(pair for plan in self.all_plans for _, pair in sorted(plan.aliased.items()))
        types |= {name: plan.state_types[name] for plan in self.all_plans for name in plan.state}
        return types | {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in self._cut_state().items()}

    def _holder(self, name: str) -> Package:
        number = next(number for number, plan in enumerate(self.all_plans) if name in plan.state)
        return self.all_plans[self.buckets.holders.setdefault(name, number) if self.buckets else number].state[name]

    def read_state(self, name: str, dtype: torch.dtype) -> Tensor:
        with self.lock:
            if name in self._cut_state():
                self.collect_shared_state()
                return self._cut_state()[name].clone(memory_format=torch.contiguous_format)
            return to_tensor(self._holder(name).read_state([name])[name], is_complex=dtype.is_complex)

    def write_state(self, name: str, value: Tensor) -> None:
        with self.lock:
            if self.buckets and name in self._cut_state():
                self.collect_shared_state()
                self._cut_state()[name].copy_(value.detach())
                self.buckets.current = None
            else:
                self._holder(name).write_state({name: to_array(value)})

    def replace_weights(self, weights: Mapping[str, Tensor | Array] | str | os.PathLike[str]) -> None:
        given = storage.read_safetensors(weights) if isinstance(weights, str | os.PathLike) else weights
        arrays = {name: array for plan in self.all_plans for name, array in plan.checked_weights(given).items()}
        state = {name: array for name in self.state_types if (array := as_array(given.get(name))) is not None}
        with self.lock:
            self.package.replace_weights(state | arrays)
            for plan in self.all_plans:
                plan.replace_host_weights(arrays)

    def twin(self) -> "Runtime":
        """A copy with its own state. It shares the packed weights, until either is given new ones."""
        with self.lock:
            packages = copy.deepcopy(self.package).entry_points
            return self._with(packages, {name: other._with(packages, {}) for name, other in self.others.items()})

    def _with(self, packages: Mapping[str, Package], others: Mapping[str, "Runtime"]) -> "Runtime":
        def moved(plan: Plan) -> Plan:
            steps = [
                replace(step, package=packages[step.package.entry_point]) if isinstance(step, DeviceStep) else step
                for step in plan.steps
            ]
            return replace(plan, steps=steps, host_weights=dict(plan.host_weights))

        if buckets := self.buckets:
            buckets = replace(buckets, shared=[x.clone() for x in buckets.shared], holders=dict(buckets.holders))
        plans = list(map(moved, self.plans))
        return replace(self, plans=plans, batching=replace(self.batching), buckets=buckets, others=others)


def _is_alias(first: Tensor, second: Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]
