"""Runs a network's calls on the device, compiling each kind of call when it is first met."""

import hashlib
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from diffusers.models.modeling_utils import ModelMixin
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ranvier.diffusers import networks
from ranvier.errors import InputError, notify
from ranvier.options import Settings
from ranvier.torch import TracedModule, replace_weights
from ranvier.torch.calling.arguments import Arguments
from ranvier.torch.calling.outputs import rebuild
from ranvier.torch.module import runtime_of
from ranvier.torch.plan import DeviceStep
from ranvier.torch.tracing import compile_call, module_for

_SPARE_BYTES = 4 << 30
"""Each program holds its own packed weights. Those of a part that are not in use may hold this much."""


@dataclass(slots=True)
class Program:
    traced: TracedModule
    weights: str
    """Tells the weights that it has packed from any others."""


@dataclass(slots=True)
class Run:
    """One call of a pipeline."""

    is_rehearsal: bool = False
    """If so, the parts are compiled, and give zeros without running."""
    calls: Counter[tuple["Part", str]] = field(default_factory=Counter)
    checksums: dict[Any, tuple[int, int]] = field(default_factory=dict)


_run: ContextVar[Run | None] = ContextVar("run", default=None)


@contextmanager
def running(run: Run) -> Iterator[Run]:
    token = _run.set(run)
    try:
        yield run
    finally:
        _run.reset(token)


class Part(networks.StandIn):
    """Takes the place of one network's `forward`. The network keeps its weights, which stay the ones that count."""

    def __init__(self, name: str, network: nn.Module, settings: Settings) -> None:
        self.name, self.network, self.settings = name, network, settings
        self.programs: dict[str, Program] = {}
        """The one that was used last is last."""
        self.is_split = False
        """Whether its own `forward` runs on the host, around its compiled children."""

    @property
    def __signature__(self) -> inspect.Signature:
        """Some pipelines read it, to choose what to pass."""
        return inspect.signature(self._own_forward)

    @property
    def _own_forward(self) -> Callable[..., Any]:
        return MethodType(type(self.network).forward, self.network)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_split:
            run = _run.get() or Run()
            scale, others = _without_lora_scale(kwargs) if isinstance(self.network, ModelMixin) else (1.0, kwargs)
            if traced := self._ready(run, scale, args, others):
                return _zeros_from(traced) if run.is_rehearsal else traced(*args, **others)
        return self._own_forward(*args, **kwargs)

    def _ready(self, run: Run, scale: float, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TracedModule | None:
        structure, adapters = networks.structure(self.network), networks.adapters(self.network, scale)
        # Reading every weight takes longer than a step, so that is done once in a run.
        if (moment := (self, structure, adapters)) not in run.checksums:
            run.checksums[moment] = networks.checksums(self.network)
        values, constants = run.checksums[moment]
        weights = f"{values} {adapters}"
        key = hashlib.sha256(f"{structure} {constants} {self._signature(args, kwargs)}".encode()).hexdigest()[:16]
        if (program := self.programs.pop(key, None)) is None:
            self._make_room(run)
            if (traced := self._compile(run, scale, args, kwargs)) is None:
                return None
            program = Program(traced, weights)
        self.programs[key] = program
        if program.weights != weights:
            replace_weights(program.traced, networks.plain(self.network, scale))
            program.weights = weights
        run.calls[self, key] += 1
        return program.traced

    def _signature(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        arguments = Arguments.of(self._own_forward, args, kwargs)
        tensors = arguments.bind(arguments.by_name(args, kwargs))
        types = {path: (tuple(tensor.shape), tensor.dtype) for path, tensor in tensors.items()}
        return repr(sorted({**arguments.frozen, **types}.items()))

    def _make_room(self, run: Run) -> None:
        spare = 0
        for key, program in reversed(list(self.programs.items())):
            if (self, key) not in run.calls:
                spare += program.traced.package.describe()["weight_bytes"]
                if spare > _SPARE_BYTES:
                    del self.programs[key]

    def _compile(self, run: Run, scale: float, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TracedModule | None:
        if not run.is_rehearsal:
            shapes = [list(x.shape) for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            notify(f"compiling {self.name} for inputs of {shapes}, since it has not been called in this way before.")
        elif sys.stderr.isatty():
            print(f"Compiling {self.name}", file=sys.stderr)
        network = networks.plain(self.network, scale)
        example = (args, kwargs)
        if any(weight.is_meta for weight in network.parameters()):
            example = pytree.tree_map_only(Tensor, lambda x: x.to("meta"), example)
        try:
            return module_for(network, compile_call(network, example, self.settings))
        except InputError as error:
            if error.code != "data-dependent" or not any(map(part_of, self.network.children())):
                raise
            self.is_split = True
            reason = error.message.partition(": ")[0]
            notify(f"{self.name} reads a tensor's values ({reason}), so it runs on the host, with its layers compiled.")
            return None


def part_of(network: nn.Module) -> Part | None:
    return forward if isinstance(forward := vars(network).get("forward"), Part) else None


def parts_in(component: nn.Module) -> list[Part]:
    return [part for layer in component.modules() if (part := part_of(layer))]


def attach(name: str, component: nn.Module, settings: Settings) -> None:
    """A pipeline calls a component, or else a method such as `decode`, which calls the component's children."""
    children = {f"{name}.{own}": child for own, child in component.named_children()}
    for path, network in {name: component, **children}.items():
        networks.require_own_forward(network, path)
        if network is component or next(network.parameters(), None) is not None:
            vars(network)["forward"] = Part(path, network, settings)


def _without_lora_scale(kwargs: Mapping[str, Any]) -> tuple[float, dict[str, Any]]:
    """diffusers passes the adapters' strength as `scale`, in `cross_attention_kwargs` or its like."""
    scale, others = 1.0, dict(kwargs)
    for name, value in kwargs.items():
        if name.endswith("attention_kwargs") and isinstance(value, dict):
            scale = value.get("scale", scale)
            others[name] = {key: item for key, item in value.items() if key != "scale"} or None
    return scale, others


def _zeros_from(traced: TracedModule) -> Any:
    runtime = runtime_of(traced)
    (plan,) = runtime.plans
    (step,) = plan.steps
    assert isinstance(step, DeviceStep)
    zeros = {}
    for name, port in zip(step.outputs, step.package.outputs, strict=True):
        blank = torch.zeros(port.shape, dtype=getattr(torch, port.dtype.value))
        zeros[name] = torch.view_as_complex(blank) if name in step.complex_outputs else blank
    return rebuild(runtime.layout, [zeros[name] for name in plan.outputs])
