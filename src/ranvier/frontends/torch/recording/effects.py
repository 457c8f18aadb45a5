"""Sorts what a call has changed outside tensors' elements into new values of state, and changes to Python values."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, fx

from ranvier.frontends.torch.recording.cells import Cell, View
from ranvier.frontends.torch.recording.geometry import Geometry
from ranvier.frontends.torch.recording.held import Held, is_plain, memory_of, overlap
from ranvier.frontends.torch.recording.recorder import Recorder
from ranvier.frontends.torch.recording.refusals import Refusal, effect
from ranvier.frontends.torch.recording.snapshot import ABSENT, Change, Holder, Scope, Snapshot, is_same, members_of
from ranvier.frontends.torch.recording.tensor import Recorded
from ranvier.frontends.torch.sources import Place, is_users_frame

KEEP_IN_A_BUFFER = "Keep state in a buffer of a fixed shape, made before tracing, and write or assign that."


class Unreproducible(Refusal):
    """`change` is what cannot be reproduced."""

    change: Change | None = None


def refusal(change: Change | None, problem: str, advice: str = KEEP_IN_A_BUFFER, place: Place | None = None) -> Refusal:
    error = Unreproducible("untraceable-effect", effect(problem, advice).message)
    error.change, error.place = change, place
    return error


class Rebinding(NamedTuple):
    """A name that held a real tensor now holds another of the same shape and type."""

    change: Change | None
    name: str
    old: Tensor
    new: View


@dataclass(slots=True)
class Effects:
    updates: dict[Held, fx.Node] = field(default_factory=dict)
    rebound: list[Change] = field(default_factory=list)
    """The changes that `updates` stand for."""
    python: list[Change] = field(default_factory=list)
    with_gradients: list[Tensor] = field(default_factory=list)


def audit(recorder: Recorder, snapshots: Sequence[Snapshot]) -> Effects:
    """The first snapshot is from before any call, and the last from before this one."""
    effects, snapshot = Effects(), snapshots[-1]
    rebindings = [Rebinding(None, recorder.held.name_of(x), x, new) for x, new in recorder.held.assigned.values()]
    for change in snapshot.changes():
        if isinstance(change.holder.container, Tensor) and change.key in ("grad", "requires_grad"):
            effects.with_gradients += [change.holder.container] if isinstance(change.new, Recorded) else []
            if change.key == "grad" or not recorder.is_training:
                continue  # Autograd's notes, which are put back.
        pairs = _paired(snapshot, change.name, change.old, change.new)
        is_own = change.holder.scope is Scope.MODEL or recorder.is_training
        is_state = is_own or any(recorder.held.is_used(old) for _, old, _ in pairs or ())
        if pairs is None or (pairs and not is_state):
            effects.python.append(change)
        else:
            effects.rebound.append(change)
            rebindings += [Rebinding(change, name, old, recorder.view_of(new)) for name, old, new in pairs]
    for held in recorder.held.by_cell.values():
        if held.view.cell.contents.writes:
            effects.updates[held] = recorder.read(held.view)
    _add_rebindings(recorder, snapshots[0], rebindings, effects)
    return effects


def _parts(value: Any, snapshot: Snapshot | None = None) -> dict[Any, Any] | None:
    container = value if isinstance(value, tuple | list | dict) else getattr(value, "__dict__", None)
    if container is None or isinstance(value, Tensor | type) or callable(value):
        return None
    holder = snapshot.by_container.get(id(container)) if snapshot else None
    return holder.before if holder else members_of(container)


def _paired(snapshot: Snapshot, name: str, old: Any, new: Any, depth: int = 4) -> list[tuple[str, Any, Any]] | None:
    """The tensors that have taken the place of like ones, or None if anything else is different."""
    if is_same(old, new):
        return []
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        is_like = is_plain(old) and (old.shape, old.dtype) == (new.shape, new.dtype)
        return [(name, old, new)] if is_like else None
    before, after = _parts(old, snapshot), _parts(new)
    if type(old) is not type(new) or before is None or after is None or before.keys() != after.keys() or not depth:
        return None
    found = [_paired(snapshot, f"{name}.{key}", before[key], after[key], depth - 1) for key in before]
    return None if None in found else [pair for pairs in found for pair in pairs or ()]


def _add_rebindings(recorder: Recorder, snapshot: Snapshot, rebindings: Sequence[Rebinding], effects: Effects) -> None:
    """A rebinding is a write, unless another name keeps the old memory, or shares the new and is written through."""
    rebindings = [x for x in rebindings if x.new[:2] != recorder.held.original(x.old)[:2]]
    by_old: dict[int, list[Rebinding]] = {}
    for rebinding in rebindings:
        by_old.setdefault(id(rebinding.old), []).append(rebinding)
    written = {held.view.cell for held in effects.updates}
    values = {key: recorder.read(each[-1].new) for key, each in by_old.items()}
    bound: dict[Cell, list[Rebinding]] = {}
    for key, each in by_old.items():
        change, name, old, new = each[-1]
        first = recorder.held.original(old)
        if change is not None and not recorder.held.is_used(old) and not _is_kept(recorder, name, new):
            continue
        others = _other_names(recorder, snapshot, old, each)
        if others or any(x.new[:2] != new[:2] for x in each if x.change):
            other = others[0] if others else each[0].name
            problem = f"it assigns to {name}, whose memory {other} shares, and so parts the two"
            raise refusal(change, problem, "Write it in place, with copy_.", recorder.assigned_at.get(new.cell))
        held = recorder.held.by_cell[first.cell]
        if first.cell in recorder.layouts.relied_on and new.geometry and new.geometry.steps != Geometry.of(old).steps:
            raise refusal(
                change, f"it gives {name} other strides, and depends on them", "Write it in place, with copy_."
            )
        recorder.cells.write(first, values[key])
        effects.updates[held] = recorder.cells.read(held.view)
        bound.setdefault(new.cell, []).append(each[-1])
    _check_sharing(recorder, bound, written)


def _is_kept(recorder: Recorder, name: str, new: View) -> bool:
    """An attribute that each call derives from the weights before using it, as `weight_norm` does, is no state."""
    return name in recorder.held.catalogue.saved or recorder.is_training or recorder.varies(new.cell.value)


def _other_names(recorder: Recorder, snapshot: Snapshot, old: Tensor, rebindings: Sequence[Rebinding]) -> list[str]:
    """Of what the function uses, and that goes on showing the memory of `old`."""
    if any(x.change for x in rebindings):
        changed = {x.change.holder for x in rebindings if x.change}
        places = [(x, key) for x in snapshot.places.get(id(old), ()) for key, y in x.read().items() if y is old]
        if kept := [holder.name(key) for holder, key in places if holder.scope is Scope.MODEL or holder in changed]:
            return kept
    whole = recorder.held.by_cell[recorder.held.original(old).cell]
    if memory_of(whole.tensor) != memory_of(old):
        return [whole.name]
    used = (x for x in recorder.held.used() if x is not old and id(x) not in recorder.held.assigned)
    return [recorder.held.name_of(x) for x in used if overlap(old, x)]


def _check_sharing(recorder: Recorder, bound: dict[Cell, list[Rebinding]], written: set[Cell]) -> None:
    """In the next call, names that were given one memory would see each other's writes."""
    rebound = {recorder.held.original(x.old).cell for each in bound.values() for x in each}
    for cell, each in bound.items():
        olds = [recorder.held.original(x.old).cell for x in each]
        stays = cell.outlives_calls and cell not in rebound
        is_shared = len(each) > 1 or stays or cell in recorder.input_cells
        if is_shared and not written.isdisjoint([*olds, *([cell] if stays else [])]):
            problem = f"it makes {each[0].name} share memory with another tensor, and writes one of them in place"
            raise refusal(each[0].change, problem, "Assign a .clone().", recorder.assigned_at.get(cell))


def tensors_in(value: Any, depth: int = 4) -> Iterator[Recorded]:
    if isinstance(value, Recorded):
        yield value
    elif depth:
        for part in (_parts(value) or {}).values():
            yield from tensors_in(part, depth - 1)


class Used(BaseException):
    """A `Sealed` number was looked at. The model's own `except` must not catch this."""


class Sealed:
    """Stands for a number, to prove that a call does not depend on it. A `tally` may still be added to."""

    def __init__(self, *, tally: bool = False) -> None:
        self._is_tally = tally

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Used

    def __add__(self, other: Any) -> "Sealed":
        return self if self._is_tally and isinstance(other, int | float) else self._refuse()

    __radd__ = __sub__ = __add__
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __hash__ = __repr__ = __format__ = _refuse
    __int__ = __float__ = __index__ = __neg__ = __abs__ = __round__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __pow__ = __rpow__ = __getitem__ = __iter__ = _refuse


def line_that_makes(change: Change, run: Callable[[], Any]) -> Place | None:
    """Calls `run` again, a line at a time, until the member changes."""
    holder: Holder = change.holder

    def present() -> Any:
        members = holder.read()
        return tuple(members.values()) if change.name == holder.path else members.get(change.key, ABSENT)

    before = present()
    found: list[Place] = []
    last: list[Place] = []

    def step(frame: FrameType, event: str, _: Any) -> Any:
        if found or not is_users_frame(frame):
            return None
        if last and not is_same(before, present()):
            found.append(last[0])
        # After a return, the caller's line goes on.
        running = frame.f_back if event == "return" and frame.f_back and is_users_frame(frame.f_back) else frame
        last[:] = [(running.f_code.co_filename, running.f_lineno)]
        return step

    debugger = sys.gettrace()
    sys.settrace(step)
    try:
        run()
    except Exception:  # The refusal says what is wrong, with a line or without.
        pass
    finally:
        sys.settrace(debugger)
    return found[0] if found else None
