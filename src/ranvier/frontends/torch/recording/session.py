"""`record`: chooses what to tell the model, records it, and makes a `Captured` of the result."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from ranvier.base.gc import collector_paused
from ranvier.base.location import Source
from ranvier.errors import notify
from ranvier.frontends.torch.captured import Captured, has_values
from ranvier.frontends.torch.recording import paths
from ranvier.frontends.torch.recording.answers import settings
from ranvier.frontends.torch.recording.effects import Unreproducible, line_that_makes, refusal
from ranvier.frontends.torch.recording.empty_paths import check_empty_paths
from ranvier.frontends.torch.recording.geometry import Geometry
from ranvier.frontends.torch.recording.held import memory_of
from ranvier.frontends.torch.recording.refusals import Refusal, effect, explain
from ranvier.frontends.torch.recording.snapshot import Change
from ranvier.frontends.torch.recording.take import Call, NotConstant, Subject, Take
from ranvier.frontends.torch.recording.tape import cone
from ranvier.frontends.torch.sources import Place

aten = torch.ops.aten


@dataclass(frozen=True, slots=True)
class Recording:
    graph: Captured
    description: Any
    """Of the result, from `Subject.call`."""
    summary: Hashable
    """Equal for two recordings that compute the same from tensors of the same names."""
    in_training_mode: tuple[Source, str] | None
    """The first op that shows it, and what that op does."""
    consulted: Sequence[Tensor]
    """Real tensors whose values were built in."""
    assigned: Sequence[Change]
    """In training, the Python values that each call sets."""
    with_gradients: Sequence[Tensor]
    """Real tensors to which it gives a `.grad`."""
    left: Sequence[Change]
    """In training, the places where each call leaves a new tensor. Those are the graph's last outputs."""

    def notify_of_training_mode(self) -> None:
        if self.in_training_mode:
            source, result = self.in_training_mode
            notify(f"{source} is in training mode, so each call will {result}. For inference, call model.eval() first.")


def record(subject: Subject) -> Recording:
    """Leaves the user's objects as they were, whether it succeeds or not."""
    with settings(), collector_paused():
        try:
            take, call = _choose(subject)
            with torch._C.DisableTorchFunction():
                return _finish(take, call)
        except Exception as error:
            explained = explain(error, subject.name)
            if explained is error:
                raise
            raise explained from (None if isinstance(error, Refusal) else error)


def _run(subject: Subject, asked: list[Place], *, is_compiled: bool, knows_all: bool = False) -> tuple[Take, Call]:
    shared: set[int] = set()
    while True:
        take = Take(subject, set(shared), is_compiled=is_compiled, knows_all=knows_all)
        try:
            call = take.run()
        except NotConstant as found:
            subject = replace(subject, changing=[*subject.changing, *found.tensors])
            continue
        except Unreproducible as error:
            if error.change:
                error.place = _line_of(error.change, Take(subject, shared, is_compiled=is_compiled))
            raise
        finally:
            asked += take.asked
        if not (entangled := take.recorder.held.entangled()):
            check_empty_paths(take, call)
            return take, call
        shared |= entangled


def _line_of(change: Change, take: Take) -> Place | None:
    with take.leaving_no_trace():
        return line_that_makes(change, lambda: take.call([take.before]))


def _choose(subject: Subject) -> tuple[Take, Call]:
    """Eager PyTorch's own path, if that needs no tensor's values. If it does, libraries often have another."""
    asked: list[Place] = []
    eager: tuple[Take, Call] | None = None
    try:
        eager = _run(subject, asked, is_compiled=False)
    except Exception as error:
        if not asked or isinstance(error, Unreproducible):
            raise
    if eager and not (asked and any("dynamic" in node.meta for node in cone(eager[1].results))):
        return eager
    try:
        compiled = _run(subject, [], is_compiled=True)
    except Exception:
        if eager:
            return eager
        raise
    _compare(subject, *compiled, asked[0])
    return compiled


def _compare(subject: Subject, take: Take, call: Call, asked: Place) -> None:
    ours = _path(take, call)
    if not all(map(has_values, ours.values.values())):
        return
    eager_take, eager_call = _run(subject, [], is_compiled=False, knows_all=True)
    if repr(call.description) != repr(eager_call.description) or not paths.agree(ours, _path(eager_take, eager_call)):
        error = Refusal(
            "other-path",
            "eager PyTorch's path there depends on a tensor's values. The model takes another when it is told that it "
            "is being compiled, and for the example the two give different results. Pass arguments that settle the "
            "choice, such as a mask that is already built, or remove the difference.",
        )
        error.place = next(iter(eager_take.recorder.needed_values), asked)
        raise error


def _path(take: Take, call: Call) -> paths.Path:
    recorder = take.recorder
    weights = frozenset(held.node for held in recorder.held.by_cell.values() if held.is_weight or held.is_state)
    return paths.Path(call.results, recorder.placeholders(), weights, recorder.tape.bodies)


def _distinct(take: Take, nodes: Sequence[fx.Node], keys: Sequence[Hashable]) -> list[fx.Node]:
    """Each result gets a node of its own, unless it is the very same tensor as another."""
    tape, chosen, taken = take.recorder.tape, dict[Hashable, fx.Node](), set[fx.Node]()
    for node, key in zip(nodes, keys, strict=True):
        if key not in chosen:
            is_free = node.op != "placeholder" and node not in taken
            chosen[key] = node if is_free else tape.call(aten.clone.default, [node], {}, node.meta["val"])
            taken.add(node)
    return [chosen[key] for key in keys]


def _finish(take: Take, call: Call) -> Recording:
    recorder, subject = take.recorder, take.subject
    state = {held.node: new for held, new in call.effects.updates.items()}
    changed = call.written_inputs | state
    returned = [*call.outputs, *call.left.values()]
    keys: list[Hashable] = [*(view[:2] for view in call.owners), *map(id, call.left), *changed]
    results = _distinct(take, [*returned, *changed.values()], keys)
    used = {node for node in cone([*results, *call.assertions]) if node.op == "placeholder"} | set(state)
    # A tensor that the caller has named as changing must be there, even if no op reads it.
    for tensor in subject.changing if not subject.is_training else ():
        if isinstance(tensor, Tensor) and memory_of(tensor) in recorder.held.names:
            used.add(recorder.held.by_cell[recorder.held.original(tensor).cell].node)
    held = [each for each in recorder.held.by_cell.values() if each.node in used]
    constants = {node: tensor for node, tensor in recorder.constants.items() if node in used}
    module, copies = recorder.tape.cut(
        [*recorder.inputs, *(each.node for each in held), *constants], results, call.assertions
    )
    names = dict(zip(recorder.inputs, subject.inputs, strict=True)) | {each.node: each.name for each in held}
    names |= {node: f"constant {index}" for index, node in enumerate(constants)}
    stored: dict[str, Any] = {"weights": {}, "constants": {}, "state": {}}
    for each in held:
        is_weight = each.is_weight or (subject.is_training and each.is_named)
        stored["state" if each.node in state else "weights" if is_weight else "constants"][copies[each.node]] = (
            each.tensor
        )
    stored["constants"] |= {copies[node]: tensor for node, tensor in constants.items()}
    saved = recorder.held.catalogue.saved
    strides, from_start = _layout_contract(take)
    graph = Captured(
        module,
        [copies[node] for node in recorder.inputs],
        [copies[node] for node in results[: len(returned)]],
        {copies[node]: name for node, name in names.items()},
        updates={copies[old]: copies[new] for old, new in zip(changed, results[len(returned) :], strict=True)},
        name=subject.name,
        tied={x: each.name for each in held for x in recorder.held.names[memory_of(each.tensor)][1:] if x in saved},
        strides={copies[node]: steps for node, steps in strides.items()},
        from_start=frozenset(copies[node] for node in from_start),
        reshaped={copies[node]: axes for node, axes in _reshaped_inputs(take, call).items()},
        **stored,
    )
    types = tuple((name, *Geometry.of(copies[node].meta["val"])) for node, name in names.items())
    summary = call.work(take.digests), types, *map(take.digests.of, call.left.values()), *strides.values()
    consulted = [each.tensor for each in recorder.held.by_cell.values() if each.node in recorder.consulted]
    assigned = [change for change in call.effects.python if change not in call.left]
    return Recording(
        graph,
        call.description,
        summary,
        recorder.in_training_mode,
        consulted,
        assigned,
        call.effects.with_gradients,
        list(call.left),
    )


def _layout_contract(take: Take) -> tuple[dict[fx.Node, tuple[int, ...]], list[fx.Node]]:
    layouts, strides, from_start = take.recorder.layouts, {}, []
    for (node, view), (name, example) in zip(take.input_views.items(), take.subject.inputs.items(), strict=True):
        assert view.geometry
        if view.cell in layouts.relied_on:
            strides[node] = view.geometry.strides
            is_moved = view.cell in layouts.from_start and example.storage_offset()
            if is_moved or Geometry.of(example).steps != view.geometry.steps:
                problem = f"its result depends on how {name} lies in memory, and that is a view of another tensor"
                raise effect(problem, "Pass a .clone().")
            from_start += [node] if view.cell in layouts.from_start else []
    return strides, from_start


def _reshaped_inputs(take: Take, call: Call) -> Mapping[fx.Node, tuple[int | None, ...]]:
    reshaped = {}
    for (node, first), last, name in zip(take.input_views.items(), call.final_inputs, take.subject.inputs, strict=True):
        if last[:2] != first[:2]:
            axes = (
                _axes(first.geometry, last.geometry)
                if last.cell is first.cell and first.geometry and last.geometry
                else None
            )
            if axes is None:
                problem, advice = (
                    f"it gives the argument {name} other memory",
                    "Write it with copy_, or use a new name.",
                )
                raise refusal(None, problem, advice, take.recorder.assigned_at.get(last.cell))
            reshaped[node] = axes
    return reshaped


def _axes(old: Geometry, new: Geometry) -> tuple[int | None, ...] | None:
    """For each new axis, the old one that it is, or None if it has one element. None if that does not say it all."""
    known = {(extent, old.strides[axis]): axis for axis, extent in enumerate(old.shape) if extent != 1}
    wanted = [(extent, stride) for extent, stride in zip(new.shape, new.strides, strict=True) if extent != 1]
    if sorted(wanted) != sorted(known) or (old.offset, old.dtype) != (new.offset, new.dtype):
        return None
    return tuple(known.get(pair) for pair in zip(new.shape, new.strides, strict=True))
