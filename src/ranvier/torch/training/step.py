"""`compile_step`, and the step that it returns."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import optimizer as optimizers
from torch.utils import _pytree as pytree

from ranvier import api, flags
from ranvier.base.torch_tensors import to_array, to_tensor
from ranvier.errors import InputError, UnsupportedError
from ranvier.frontends.torch import Recording, Snapshot, Subject, has_values, overlap, to_model
from ranvier.options import Settings
from ranvier.runtime.package import Package
from ranvier.torch.calling.arguments import Arguments
from ranvier.torch.calling.outputs import rebuild
from ranvier.torch.capture import Example, require_plain, subject_of
from ranvier.torch.training.gradients import GradientNotKept
from ranvier.torch.training.groups import Group, groups_of
from ranvier.torch.training.mirror import Mirror, checksum, plain_type
from ranvier.torch.training.recording import StepRecorder, with_state


def compile_step(
    function: Callable[..., Any],
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    compiler_args: str | Sequence[str] | None = None,
) -> "CompiledStep":
    """Makes one program of `function`: its forward pass, `loss.backward()` and `optimizer.step()`.

    It is compiled at the first call with each set of shapes. The model's and the optimizer's tensors then stay on the
    device, and each is fetched when it is next used on the host.
    """
    if not (callable(function) and isinstance(model, nn.Module) and isinstance(optimizer, torch.optim.Optimizer)):
        kinds = ", ".join(type(argument).__name__ for argument in (function, model, optimizer))
        raise InputError("wrong-inputs", f"compile_step takes a function, a module and an optimizer, not {kinds}.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        advice = "Give the module inside it, and call torch.distributed.all_reduce on each gradient in the step."
        raise UnsupportedError("unsupported-op", f"DistributedDataParallel reduces on the host. {advice}")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if plain_type(tensor) not in (Tensor, nn.Parameter) or not has_values(tensor):
            advice = 'Load the weights first; for a DTensor, use torch.compile(model, backend="ranvier").'
            raise InputError("wrong-weights", f"{name} is not a plain tensor with values. {advice}")
    groups_of(optimizer, model)
    return CompiledStep(function, model, optimizer, flags.parse(compiler_args))


@dataclass(slots=True)
class _Compiled:
    """After the step's results, the package gives the new value of each written input."""

    package: Package
    packed: Mapping[str, int]
    """The checksum of each weight."""


@dataclass(frozen=True, slots=True)
class _Variant:
    """A recording, which holds for as long as nothing that the step can see has changed."""

    recording: Recording
    recorder: StepRecorder
    seen: Snapshot
    built_in: Hashable

    def is_current(self, groups: Sequence[Group]) -> bool:
        is_same = all(change.key == "grad" for change in self.seen.changes())
        return is_same and self.built_in == _built_in(self.recording, self.recorder, groups)


def _built_in(recording: Recording, recorder: StepRecorder, groups: Sequence[Group]) -> Hashable:
    options = [group.coefficients().tolist() for group in groups] if recorder.reads_options else []
    return repr(options), *map(checksum, recording.consulted)


class CompiledStep:
    """Call it as the function was called."""

    def __init__(
        self, function: Callable[..., Any], model: nn.Module, optimizer: torch.optim.Optimizer, settings: Settings
    ) -> None:
        self._function, self._model, self._optimizer, self._settings = function, model, optimizer, settings
        self._variants: dict[Hashable, _Variant] = {}
        self._compiled: dict[Hashable, _Compiled] = {}
        self._mirror = Mirror()
        self._spare: dict[str, Tensor] = {}
        """Zeros for the optimizer's state that it has not yet made."""
        self._sent: dict[str, Tensor] = {}
        """The coefficients and step counts that the device has."""

    @property
    def packages(self) -> list[Package]:
        """One for each variant of the step that has been compiled."""
        return [compiled.package for compiled in self._compiled.values()]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        require_plain(inputs)
        arrays = list(map(to_array, inputs))
        with self._mirror.in_use():
            groups = groups_of(self._optimizer, self._model)
            variant, package, used = self._prepare((args, kwargs), groups)
            recording, graph = variant.recording, variant.recording.graph
            self._check_call(variant, inputs, used)
            seed = int(torch.randint(1 << 62, ())) if package.is_random else None
            arrays = list(package.run(*arrays, seed=seed))
            self._mirror.guard(used, {graph.names[node] for node in graph.state})
            self._finish_step(variant, groups)
        written = [(node, tensor) for node, tensor in zip(graph.inputs, inputs, strict=True) if node in graph.updates]
        nodes = [*graph.outputs, *(node for node, _ in written)]
        results = [
            to_tensor(x, is_complex=node.meta["val"].is_complex()) for x, node in zip(arrays, nodes, strict=True)
        ]
        for (_, tensor), value in zip(written, results[len(graph.outputs) :], strict=True):
            tensor.detach().copy_(value)
        for change, value in zip(recording.left, results[len(graph.outputs) - len(recording.left) :], strict=False):
            change.holder.put(change.key, value)
        return rebuild(recording.description, results)

    def compile(self, *args: Any, **kwargs: Any) -> Package:
        """The package that a call with these arguments would run. No step is taken."""
        with self._mirror.in_use():
            return self._prepare((args, kwargs), groups_of(self._optimizer, self._model))[1]

    def read_back(self) -> None:
        """Fetches every tensor from the device now, and not when it is next used."""
        self._mirror.release_all()

    def upload(self) -> None:
        """Sends the state that the host has changed now, and not at the next step."""
        with self._mirror.in_use():
            self._mirror.refresh(self._mirror.linked)

    def _check_call(self, variant: _Variant, inputs: Sequence[Tensor], used: Mapping[str, Tensor]) -> None:
        graph = variant.recording.graph
        written = list(graph.state.values())
        for node, tensor in zip(graph.inputs, inputs, strict=True):
            name, others = graph.names[node], [*inputs, *used.values()] if node in graph.updates else written
            if tensor.requires_grad:
                problem = f"the argument {name} needs a gradient, which cannot leave a compiled step"
                raise InputError("wrong-inputs", f"{problem}. Detach it, or compute it inside the step.")
            if sum(overlap(tensor, other) for other in others) > (node in graph.updates):
                problem = f"the argument {name} shares memory with another tensor, and the step writes one of them"
                raise InputError("wrong-inputs", f"{problem}. Pass a .clone().")
        if not variant.recorder.clears_first:
            for name, parameter in self._model.named_parameters():
                if name in variant.recorder.moved and type(parameter.grad) not in (type(None), GradientNotKept):
                    problem = f"{name} already has a gradient, which the step would add to but cannot see"
                    raise InputError("wrong-state", f"{problem}. Call optimizer.zero_grad() first.")

    def _finish_step(self, variant: _Variant, groups: Sequence[Group]) -> None:
        """The step's effects on Python's objects."""
        for group in groups:
            group.advance(variant.recorder.moved, self._spare)
            self._sent[group.steps_name] = group.steps()
        for change in variant.recording.assigned:
            change.holder.put(change.key, change.new)
        for group in groups:
            for parameter in group.parameters.values():
                parameter.grad = None
        for tensor in variant.recording.with_gradients:
            tensor.grad = GradientNotKept(tensor)
        # A scheduler warns if it is stepped and its optimizer never was.
        vars(self._optimizer)["_opt_called"] = True

    def _prepare(self, example: Example, groups: Sequence[Group]) -> tuple[_Variant, Package, dict[str, Tensor]]:
        """Also gives the user's tensors that the package stands for, whose values it then has."""
        arguments = Arguments.of(self._function, *example)
        own = {name: x for group in groups for name, x in group.own_tensors().items()}
        slots = {name: x for group in groups for name, x in group.slots(self._spare).items()}
        inputs = [leaf for leaf in pytree.tree_leaves(example) if isinstance(leaf, Tensor)]
        key = (
            arguments.tensors,
            *arguments.frozen.items(),
            *((x.shape, x.stride(), x.dtype) for x in inputs),
            *((group.update, *group.parameters) for group in groups),
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        )
        variant = self._variants.get(key)
        if variant is None or not variant.is_current(groups):
            subject = replace(subject_of(self._function, example, arguments), named=own | slots)
            variant = self._variants[key] = self._record(subject, groups)
        graph = variant.recording.graph
        if any(x.storage_offset() for node, x in zip(graph.inputs, inputs, strict=True) if node in graph.from_start):
            raise InputError("wrong-inputs", "the step reads an argument's memory from its start. Pass a .clone().")
        held = {graph.names[node]: tensor for node, tensor in (*graph.weights.items(), *graph.state.items())}
        used = {name: slots.get(name, tensor) for name, tensor in held.items() if name not in own}
        self._forget_other_types(used)
        checksums = self._mirror.refresh(used)
        compiled = self._compiled_for(variant.recording, used | own, checksums)
        if (packed := {name: checksums[name] for name in compiled.packed}) != compiled.packed:
            compiled.package.replace_weights({name: to_array(used[name]) for name in packed})
            compiled.packed = packed
        for name in own.keys() & self._mirror.holders.keys():
            if name not in self._sent or not own[name].equal(self._sent[name]):
                self._mirror.holders[name].write_state({name: to_array(own[name])})
                self._sent[name] = own[name]
        return variant, compiled.package, used

    def _record(self, subject: Subject, groups: Sequence[Group]) -> _Variant:
        optimizer = self._optimizer
        hooks = {
            "the optimizer's hooks": (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks),
            "the global optimizer hooks": (
                optimizers._global_optimizer_pre_hooks,
                optimizers._global_optimizer_post_hooks,
            ),
        }
        changing = [*self._mirror.on_device, *subject.named.values()]
        subject = replace(subject, owner=self._model, others=hooks, changing=changing, is_training=True)
        recorder = StepRecorder(
            replace(subject, others={"optimizer": optimizer, **hooks}), self._model, optimizer, groups
        )
        recording = recorder.record()
        if recording.graph.reshaped:
            problem = f"cannot trace {subject.name}: it changes an argument's shape in place"
            raise UnsupportedError("untraceable-effect", f"{problem}. Use the op's form that gives a new tensor.")
        return _Variant(recording, recorder, subject.snapshot([optimizer]), _built_in(recording, recorder, groups))

    def _forget_other_types(self, used: Mapping[str, Tensor]) -> None:
        """State is shared by name, so if a name has a new shape or type, no package can be kept."""
        if self._mirror.has_other_types(used):
            self._mirror.clear()
            self._compiled.clear()
            self._sent.clear()

    def _compiled_for(
        self, recording: Recording, tensors: Mapping[str, Tensor], checksums: Mapping[str, int]
    ) -> _Compiled:
        if recording.summary in self._compiled:
            return self._compiled[recording.summary]
        holders = self._mirror.holders
        graph = with_state(recording.graph, holders.keys() | (tensors.keys() - checksums.keys()))
        state = [graph.names[node] for node in graph.state]
        first = {name: None if name in holders else to_array(tensors[name]) for name in state}
        package = api.build(to_model(graph), self._settings, first)
        if holders:
            package.share_state(next(iter(holders.values())))
        holders |= dict.fromkeys(state, package)
        self._sent |= {name: tensors[name] for name in state if name not in checksums and first[name] is not None}
        # An earlier variant may have packed, as a fixed weight, a tensor that this one changes.
        self._compiled = {key: x for key, x in self._compiled.items() if x.packed.keys().isdisjoint(state)}
        compiled = _Compiled(package, {name: checksums[name] for name in package.weight_types})
        self._compiled[recording.summary] = compiled
        return compiled
