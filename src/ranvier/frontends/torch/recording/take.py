"""One recording of a function: a call, and a second that shows any state which no audit can reach."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from ranvier.frontends.torch.recording.answers import answering, encoders_as_in_eager
from ranvier.frontends.torch.recording.calls import Calls
from ranvier.frontends.torch.recording.cells import Cell, View
from ranvier.frontends.torch.recording.effects import Effects, Sealed, Used, audit, refusal, tensors_in
from ranvier.frontends.torch.recording.held import Catalogue, is_plain, memory_of, new_cell
from ranvier.frontends.torch.recording.recorder import Recorder
from ranvier.frontends.torch.recording.refusals import effect
from ranvier.frontends.torch.recording.snapshot import Change, Scope, Snapshot, global_generators
from ranvier.frontends.torch.recording.tape import Digests
from ranvier.frontends.torch.recording.tensor import Recorded
from ranvier.frontends.torch.rules.kernels import recording_kernels
from ranvier.frontends.torch.sources import Place


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What is to be recorded."""

    name: str
    call: Callable[[list[Tensor]], tuple[list[Tensor], Any]]
    """From stand-ins for `inputs` to the result's tensors, and a description of the rest of the result."""
    inputs: Mapping[str, Tensor]
    function: Any
    """The user's own, from which whatever `call` may change can be reached."""
    owner: nn.Module | None = None
    """The model, whose state dict names the weights."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The arguments that are not tensors."""
    others: Mapping[str, Any] = field(default_factory=dict)
    """Further objects to audit, by name."""
    named: Mapping[str, Tensor] = field(default_factory=dict)
    """Tensors that are to have these names."""
    changing: Collection[Tensor] = ()
    """Tensors that will change between calls, although the function may not write them."""
    is_training: bool = False
    """Whether the user's own objects are to show every effect, as opposed to a traced module's copy of them."""

    def snapshot(self, ignored: Sequence[Any] = (), *, with_generators: bool = False) -> Snapshot:
        roots = [("", self.owner, Scope.MODEL), ("", self.function, Scope.FUNCTION)]
        roots += [(name, value, Scope.FUNCTION) for name, value in self.others.items()]
        roots += [(name, value, Scope.ARGUMENT) for name, value in self.arguments.items()]
        hooks = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
        roots += [("the global hooks", hooks, Scope.ELSEWHERE), *(global_generators() if with_generators else ())]
        return Snapshot(roots, {id(value): value for value in ignored})


class NotConstant(Exception):
    """The model was told the values of these tensors, which have then turned out to be state."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors


@dataclass(slots=True)
class Call:
    outputs: list[fx.Node]
    owners: list[View]
    """The view that each output is."""
    description: Any
    written_inputs: dict[fx.Node, fx.Node]
    final_inputs: list[View]
    assertions: list[fx.Node]
    effects: Effects
    tests: dict[fx.Node, Place]
    """The selections that it has tested for being empty."""
    left: dict[Change, fx.Node] = field(default_factory=dict)

    @property
    def results(self) -> list[fx.Node]:
        updates = sorted(self.effects.updates.items(), key=lambda item: item[0].name)
        return [*self.outputs, *self.written_inputs.values(), *(node for _, node in updates)]

    def summary(self, digests: Digests) -> Hashable:
        """Equal for two calls that do the same."""
        return repr(self.description), self.work(digests)

    def work(self, digests: Digests) -> Hashable:
        written = [*self.written_inputs, *(held.node for held in sorted(self.effects.updates, key=lambda x: x.name))]
        return tuple(map(digests.of, (*self.results, *written, *self.assertions)))


def catalogue_of(subject: Subject, snapshot: Snapshot, shared: set[int]) -> Catalogue:
    owner = subject.owner or nn.Module()
    registered = [*owner.named_parameters(remove_duplicate=False), *owner.named_buffers(remove_duplicate=False)]
    unsaved = {
        f"{path}.{name}".lstrip(".")
        for path, layer in owner.named_modules(remove_duplicate=False)
        for name in getattr(layer, "_non_persistent_buffers_set", ())
    }
    named = {**dict(registered), **subject.named}
    saved = named.keys() - unsaved
    known = set(map(id, named.values()))
    for path, tensor, _ in snapshot.tensors:
        if id(tensor) not in known and not isinstance(tensor, Recorded):
            is_part = path in saved and not is_plain(named[path])  # Such as a DTensor's own shard.
            if (whole := path.rpartition(".")[0]) in saved and not is_plain(named[whole]):
                saved.add(path)  # Such as a quantised weight's codes and scales.
            while path in subject.inputs or (path in named and not is_part):
                path += "'"
            named[path] = tensor
    changing = {memory_of(tensor) for tensor in subject.changing if isinstance(tensor, Tensor)}
    return Catalogue({name: x for name, x in named.items() if not isinstance(x, Recorded)}, saved, changing, shared)


class Take:
    """`is_compiled` is what the model is told if it asks."""

    def __init__(self, subject: Subject, shared: set[int], *, is_compiled: bool, knows_all: bool = False) -> None:
        self.subject, self.is_compiled = subject, is_compiled
        self.asked: list[Place] = []
        self.before = subject.snapshot(with_generators=True)
        paths = {key: path for key, (path, _) in self.before.layers.items()}
        self.recorder = Recorder(catalogue_of(subject, self.before, shared), paths, knows_all=knows_all)
        self.recorder.arrays, self.recorder.is_training = self.before.arrays, subject.is_training
        self.digests = Digests()
        self.input_views: dict[fx.Node, View] = {}
        for name, tensor in subject.inputs.items():
            _, node = new_cell(self.recorder.tape, self.recorder.cells, tensor, known=knows_all)
            node.meta["digest"] = f"input {name}"
            self.recorder.inputs[node] = tensor

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        tensors = [x for _, x, _ in self.before.tensors if is_plain(x) and not x.is_inference()]
        with torch._C.DisableTorchFunction():
            versions = [tensor._version for tensor in tensors]
        try:
            yield
        finally:
            self.before.restore()
            self.recorder.draws.restore()
            with torch._C.DisableTorchFunction():
                torch._C._autograd._unsafe_set_version_counter(tensors, versions)  # type: ignore[arg-type]

    def run(self) -> Call:
        """The first call, once it is known that every later one does the same."""
        with self.leaving_no_trace():
            first = self.call([self.before])
            self._check_reach(first)
            if not (self.recorder.held.entangled() or self.recorder.knows_all):
                self._check_repeats(first)
            return first

    def call(self, snapshots: Sequence[Snapshot]) -> Call:
        recorder = self.recorder
        recorder.begin_call()
        views = {
            x: new_cell(recorder.tape, recorder.cells, y, known=False, node=x)[0] for x, y in recorder.inputs.items()
        }
        recorder.input_cells = {view.cell for view in views.values()}
        self.input_views = self.input_views or views
        inputs = [Recorded(recorder, view) for view in views.values()]
        layers = (layer for _, layer in self.before.layers.values())
        answers = answering(self.is_compiled, self.asked)
        with recording_kernels(), recorder.active(), answers, encoders_as_in_eager(layers), Calls(recorder):
            results, description = self.subject.call(list(inputs))
            results = list(map(_awaited, results))
        with torch._C.DisableTorchFunction():
            if odd := [type(x).__name__ for x in results if not isinstance(x, Recorded) and not _is_ordinary(x)]:
                raise effect(f"it returns a {odd[0]}", "Return plain tensors; a DTensor has to_local().")
            owners = list(map(recorder.view_of, results))
            outputs = list(map(recorder.read, owners))
            written = {node: recorder.read(view) for node, view in views.items() if view.cell.contents.writes}
            effects = audit(recorder, snapshots)
            for held in effects.updates:
                held.is_state = True
            self._check_consulted()
            final = [tensor.seen for tensor in inputs]
            return Call(
                outputs,
                owners,
                description,
                written,
                final,
                recorder.tape.assertions,
                effects,
                recorder.numbers.tests.made,
            )

    def _check_consulted(self) -> None:
        recorder = self.recorder
        found = [
            held.tensor for held in recorder.held.by_cell.values() if held.is_state and held.node in recorder.consulted
        ]
        if found and not recorder.knows_all:
            raise NotConstant(found)

    def _check_reach(self, call: Call) -> None:
        """Effects that are meant for the caller to see."""
        recorder = self.recorder
        for path, tensor, scope in self.before.tensors:
            if scope is Scope.ARGUMENT and recorder.held.is_used(tensor):
                problem = f"it uses {path}, a tensor inside an argument that is no tuple, list or dict"
                raise effect(problem, "Pass the tensor itself, or keep the object in the model, as state.")
        for change in call.effects.python:
            scope, left = change.holder.scope, list(tensors_in(change.new))
            varies = any(x.recorder is recorder and recorder.varies(x.seen.cell.value) for x in left)
            # A compiled step sets the user's objects after each call, which it can do for attributes and variables.
            is_in_sequence = isinstance(change.holder.container, list | deque | set)
            if self.subject.is_training and is_in_sequence:
                raise refusal(
                    change, f"it changes {change.holder.path}, and compiled code runs no Python", "Do that outside."
                )
            if self.subject.is_training and isinstance(change.new, Recorded):
                with torch._C.DisableTorchFunction():
                    call.left[change] = recorder.read(change.new.seen)
            elif scope is Scope.ARGUMENT or (varies and (scope is Scope.ELSEWHERE or self.subject.is_training)):
                problem = f"it sets {change.name}, which compiled code cannot do, as it runs no Python"
                raise refusal(change, problem, "Return the value.")

    def _check_repeats(self, first: Call) -> None:
        """A second call must do what the first did, and leave Python's values as it found them."""
        blamed = first.effects.python[0] if first.effects.python else None
        self.recorder.cells.on_leftover = lambda cell, writes: self._check_leftover(first, cell, writes)
        second = self._again(first)
        moving = [change for change in second.effects.python if not self._is_settled(change)]
        if second.summary(self.digests) != first.summary(self.digests):
            change = moving[0] if moving else blamed
            cause = f"it changes {change.name}" if change else "it has state that is hidden in Python"
            advice = "If that happens only once, call the model once before tracing. Otherwise keep it in a buffer."
            raise refusal(change, f"{cause}, and so its next call does other work than this one", advice)
        if moving and not self._only_counts(first, second, moving):
            advice = "Keep it in a buffer and use PyTorch's ops on that, or change it between calls."
            advice += " Call scheduler.step() there too." if self.subject.is_training else ""
            raise refusal(moving[0], f"each call changes {moving[0].name}, and compiled code runs no Python", advice)

    def _again(self, last: Call) -> Call:
        for change in last.effects.rebound:
            change.holder.put(change.key, change.old)
        for holder in self.before.holders:
            if isinstance(holder.container, Tensor):
                holder.restore()
        return self.call([self.before, self.subject.snapshot(with_generators=True)])

    def _is_settled(self, change: Change) -> bool:
        """Whether the call has only put there again what the last call did."""
        old, new = (list(tensors_in(value)) for value in (change.old, change.new))
        if type(change.old) is not type(change.new) or not new or len(old) != len(new):
            return False
        return [self.digests.of(x.seen.cell.value) for x in old] == [self.digests.of(x.seen.cell.value) for x in new]

    def _only_counts(self, first: Call, last: Call, moving: Sequence[Change]) -> bool:
        """Whether the numbers are the model's own tallies, which nothing reads."""
        are_numbers = all(type(x.new) in (int, float) and x.holder.scope is Scope.MODEL for x in moving)
        if self.subject.is_training or not are_numbers:
            return False
        for change in moving:
            change.holder.put(change.key, Sealed(tally=True))
        try:
            third = self._again(last)
            is_still = all(map(self._is_settled, third.effects.python))
            return is_still and third.summary(self.digests) == first.summary(self.digests)
        except (Used, Exception):
            return False

    def _check_leftover(self, first: Call, cell: Cell, writes: bool) -> None:
        if writes or self.recorder.varies(cell.value):
            found = [x for x in first.effects.python if any(y.seen.cell is cell for y in tensors_in(x.new))]
            change = found[0] if found else None
            where = f"in {change.name}" if change else "in a cache"
            raise refusal(change, f"it leaves a tensor {where} for its next call, where there was none like it")


def _awaited(tensor: Any) -> Any:
    """A collective gives a subclass that stands for its result."""
    return tensor.wait() if hasattr(tensor, "trigger_wait") else tensor


def _is_ordinary(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
