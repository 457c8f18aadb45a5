"""Everything behind a traced module: it binds a call's arguments, runs a plan, and can be saved."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ranvier.base.torch_tensors import to_array, to_tensor
from ranvier.errors import InputError
from ranvier.runtime.package import Package
from ranvier.torch.batching import Batching, run_in_chunks
from ranvier.torch.calling.arguments import Arguments
from ranvier.torch.calling.outputs import Layout, without_classes
from ranvier.torch.plan import Data, Plan, bytes_to_tensor, check_type, fields_of, share_state
from ranvier.torch.state import DeviceTensor

_FORMAT = 1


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


@dataclass(eq=False)
class Runtime:
    arguments: Arguments
    layout: Layout
    plans: Sequence[Plan]
    batching: Batching = field(default_factory=Batching)
    buckets: Buckets | None = None
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        self._uploaded: dict[str, tuple[Tensor, Tensor]] = {}
        self._state = [plan.state for plan in self.plans]
        if self.buckets is None or self.buckets.preprocessor is None:
            share_state(self.packages)

    @property
    def packages(self) -> list[Package]:
        return [package for plan in self.plans for package in plan.packages]

    @property
    def is_stateful(self) -> bool:
        return any(self._state)

    def run(self, given: Mapping[str, Any]) -> list[Tensor]:
        """The tensors of the model's result, in the order of `layout`."""
        tensors, chosen = self.arguments.bind(given), 0
        if self.buckets:
            tensors, chosen = self._choose_bucket(self.buckets, tensors)
        plan = self.plans[chosen]
        for name, expected in plan.aliased.values():
            if name in tensors:
                check_type(name, tensors[name], expected)
                self.upload(chosen, name, tensors[name])
        outputs = run_in_chunks(plan, tensors, self.batching) if self.batching.enabled else plan.run(tensors)
        for index, (name, (shape, dtype)) in sorted(plan.aliased.items()):
            outputs.insert(index, DeviceTensor(shape, dtype, partial(self._read, chosen, name, dtype.is_complex)))
        return outputs

    def _read(self, plan: int, name: str, is_complex: bool = False) -> Tensor:
        return to_tensor(self._state[plan][name].read_state()[name], is_complex=is_complex)

    def upload(self, plan: int, name: str, tensor: Tensor) -> None:
        """An argument that is state replaces it, unless it already stands for it, as an output or the last argument."""
        if isinstance(tensor, DeviceTensor):
            if tensor.read.func == self._read and tensor.read.args[1] == name:
                return
            tensor = tensor.read()
        last, value = self._uploaded.get(name, (None, tensor))
        if tensor is not last or not torch.equal(tensor, value):
            self._state[plan][name].write_state({name: to_array(tensor)})
            self._uploaded[name] = tensor, tensor.detach().clone()

    def _choose_bucket(self, buckets: Buckets, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], int]:
        paths = [path for path in self.arguments.tensors if path in tensors]
        padded, index = buckets.kernel([tensors[path] for path in paths])
        chosen = int(index)
        if not 0 <= chosen < len(self.plans) or len(padded) != len(paths):
            problem = f"the bucket kernel chose bucket {chosen} of {len(self.plans)}, and gave {len(padded)} tensors"
            raise InputError("wrong-inputs", f"{problem}. It must give a traced bucket and {len(paths)} tensors.")
        if buckets.preprocessor and chosen != buckets.current:
            self._collect_shared_state(buckets)
            for name, view in self._shared_views(buckets, chosen).items():
                self._state[chosen][name].write_state({name: to_array(view)})
            buckets.current = chosen
        return dict(zip(paths, padded, strict=True)), chosen

    @staticmethod
    def _shared_views(buckets: Buckets, plan: int) -> dict[str, Tensor]:
        assert buckets.preprocessor
        views = buckets.preprocessor(buckets.shapes, buckets.shared, torch.tensor(plan))
        if not all(map(torch._C._is_alias_of, views, buckets.shared)):  # type: ignore[attr-defined]
            problem = "shared_state_buffer_preprocessor returned a copy, so changes to the state would be lost"
            raise InputError("wrong-state", f"{problem}. Return views, such as slices.")
        return dict(zip(buckets.state_names[plan], views, strict=True))

    def _collect_shared_state(self, buckets: Buckets) -> None:
        if buckets.current is not None:
            for name, view in self._shared_views(buckets, buckets.current).items():
                view.copy_(self._read(buckets.current, name))

    def replace_weights(self, weights: Mapping[str, Tensor]) -> None:
        for plan in self.plans:
            plan.check_weights(weights)
        for plan in self.plans:
            plan.replace_weights(weights)

    def to_archive(self) -> Tensor:
        data: Data = {
            "format": _FORMAT,
            "arguments": fields_of(self.arguments),
            "layout": without_classes(self.layout),
            "plans": [plan.to_data() for plan in self.plans],
            "batching": {"enabled": self.batching.enabled, "axes": self.batching.axes},
            "dtype": self.dtype,
        }
        if self.buckets:
            scripts = {name: _saved(getattr(self.buckets, name)) for name in ("kernel", "preprocessor")}
            data["buckets"] = fields_of(self.buckets) | scripts
        stream = io.BytesIO()
        torch.save(data, stream)
        return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)

    @staticmethod
    def from_archive(archive: Tensor) -> "Runtime":
        if archive.numel() == 0:
            problem = "this module was saved without its package"
            raise InputError("damaged-package", f"{problem}. Save it with torch.jit.save, or with its .save method.")
        data = torch.load(io.BytesIO(archive.numpy().data), weights_only=True)
        if data["format"] > _FORMAT:
            raise InputError("damaged-package", "this module was saved by a newer Ranvier. Upgrade, or trace again.")
        buckets = None
        if saved := data.get("buckets"):
            buckets = Buckets(**saved | {name: _loaded(saved[name]) for name in ("kernel", "preprocessor")})
        plans = list(map(Plan.from_data, data["plans"]))
        arguments, batching = Arguments(**data["arguments"]), Batching(**data["batching"])
        return Runtime(arguments, data["layout"], plans, batching, buckets, data["dtype"])


def _saved(script: Any) -> Tensor | None:
    return None if script is None else bytes_to_tensor(script.save_to_buffer())


def _loaded(saved: Tensor | None) -> Any:
    return None if saved is None else torch.jit.load(io.BytesIO(saved.numpy().data))
