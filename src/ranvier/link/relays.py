"""Chooses the runs of kernels that go as relays, by what each kernel takes of the engines by itself."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from ranvier.kernel.ir import Kernel, Kind
from ranvier.kernel.relay import Member, Members, Slicing, as_member, free_axes, places, row_length, slicings
from ranvier.kernel.steps import Block, Run, Tensor
from ranvier.link.functions import Functions
from ranvier.link.homes import Lives
from ranvier.link.relay_code import Course, Relay, RelayMaker
from ranvier.machine import ir
from ranvier.machine.cost import busy_ns
from ranvier.machine.ir import Engine, Piece
from ranvier.machine.relay import shares_tables, tabulated
from ranvier.machine.weave import is_weavable
from ranvier.schedule.cost import UNEVEN
from ranvier.schedule.plan import Budget
from ranvier.target import MATMUL_MOVING_MAX

MEMBERS_MAX = 8
SLICES_MIN, SLICES_MAX = 3, 64
WIDTHS = (2 * MATMUL_MOVING_MAX, MATMUL_MOVING_MAX)
"""The slices that are tried have nearly so many tokens or pixels."""
WIDTH_MIN = 192
FILLING = 1.6
"""So many slices pass before the kernels overlap."""
WORTH_TRYING = 0.12
"""The share of the kernels' time for which their busiest engine must idle."""
WORTH_KEEPING = 0.97
ROOM_STEP = 16 << 10
"""A relay's room is rounded down to this, so that equal layers stay equal."""


class _Load(NamedTuple):
    """What a kernel takes by itself."""

    time_ns: float
    busy_ns: Mapping[Engine, float]
    tabulated: set[str]


class _Group(NamedTuple):
    places: range
    members: Members
    tensors: tuple[Tensor, ...]
    """Those that are not handed on."""
    starts: tuple[int, ...]
    """For each operand of each member."""


class Relays:
    def __init__(self, block: Block, functions: Mapping[Kernel, Functions], budget: Budget) -> None:
        self._functions, self._budget, self._maker = functions, budget, RelayMaker(budget)
        self._uses = Counter(tensor for run in block.runs() for tensor in run.tensors)
        self._uses.update(tensor for each in block.nest() for tensor in each.row_major)
        self._load, self._idle_ns = cache(self._load_of), cache(self._idle_ns_of)
        self._slicings, self._member = cache(_slicings), cache(as_member)

    def among(self, runs: Sequence[Run], some: range, lives: Lives, refused: Members = ()) -> Iterator[Run | Relay]:
        """The runs at `some` places, with some joined. Where a group gains nothing, its parts get one more try."""
        done = some.start
        for rounds in _in_rounds(self._promising(runs, some, refused)):
            spanned = range(rounds[0].places.start, rounds[-1].places.stop)
            yield from runs[done : spanned.start]
            if relay := self._relay(runs, rounds, lives):
                yield relay
            elif refused:
                yield from runs[spanned.start : spanned.stop]
            else:
                yield from self.among(runs, spanned, lives, rounds[0].members)
            done = spanned.stop
        yield from runs[done : some.stop]

    def _promising(self, runs: Sequence[Run], some: range, refused: Members) -> list[_Group]:
        """The groups that together could save the most."""
        best: dict[int, tuple[float, _Group | None]] = {some.start: (0, None)}
        for end in range(some.start + 1, some.stop + 1):
            best[end] = best[end - 1][0], None
            for start in range(max(some.start, end - MEMBERS_MAX), end - 1):
                idle_ns = self._idle_ns(*(run.kernel for run in runs[start:end]))
                group = self._group(runs, range(start, end)) if idle_ns else None
                if group and group.members != refused and (tried := self._slicings(group.members)):
                    saved_ns = best[start][0] + idle_ns * (1 - FILLING / math.prod(tried[-1]))
                    best[end] = (saved_ns, group) if saved_ns > best[end][0] else best[end]
        groups, end = [], some.stop
        while end > some.start:
            _, group = best[end]
            groups += [group] if group else []
            end = group.places.start if group else end - 1
        return groups[::-1]

    def _load_of(self, kernel: Kernel) -> _Load | None:
        """None for a kernel that cannot be in a relay."""
        function, *others = self._functions[kernel].parts
        if others or not free_axes(kernel) or not is_weavable(function.body):
            return None
        if any(isinstance(step, ir.Swap) for step, _ in ir.instructions(function.body)):
            return None
        busy = busy_ns([Piece((), (), function.body)], self._budget.target, self._budget.cores)
        return _Load(max(function.time_ns, *busy.values()), busy, tabulated(function.body, self._budget.target))

    def _idle_ns_of(self, *kernels: Kernel) -> float:
        """The most that a relay of them could save, or 0 if that is little."""
        loads = [load for kernel in kernels if (load := self._load(kernel))]
        if len(loads) < len(kernels) or not shares_tables(fn for load in loads for fn in load.tabulated):
            return 0
        busy = {engine: sum(load.busy_ns[engine] for load in loads) for engine in Engine}
        shared_ns = UNEVEN * (busy.pop(Engine.VECTOR) + busy.pop(Engine.SCALAR)) / 2
        apart_ns = sum(load.time_ns for load in loads)
        idle_ns = apart_ns - max(shared_ns, *busy.values())
        return idle_ns if idle_ns >= WORTH_TRYING * apart_ns else 0

    def _group(self, runs: Sequence[Run], some: range) -> _Group | None:
        """Whatever one of them writes and another uses must be theirs alone."""
        own = runs[some.start : some.stop]
        uses = Counter(tensor for run in own for tensor in run.tensors)
        written = ((run.tensors[number], run.kernel, number) for run in own for number in run.kernel.written)
        rows = {tensor: row_length(kernel, number) for tensor, kernel, number in written if uses[tensor] > 1}
        if not all(length and uses[tensor] == self._uses[tensor] for tensor, length in rows.items()):
            return None
        if not all(_are_joined(own[:place], own[place:], rows) for place in range(1, len(own))):
            return None
        numbers = {tensor: number for number, tensor in enumerate(rows)}
        members, starts = [], list[int]()
        for run in own:
            kernel, moved = self._member(run.kernel, run.instance, tuple(rows.get(each, 0) for each in run.tensors))
            members.append(Member(kernel, tuple(map(numbers.get, run.tensors))))
            starts += moved
        others = tuple(tensor for run in own for tensor in run.tensors if tensor not in numbers)
        return _Group(some, tuple(members), others, tuple(starts))

    def _relay(self, runs: Sequence[Run], rounds: Sequence[_Group], lives: Lives) -> Relay | None:
        first, start, end = rounds[0], rounds[0].places.start, rounds[-1].places.stop
        own, homes = runs[start : first.places.stop], filter(None, map(lives.homes.get, set(first.tensors)))
        room = (
            self._budget.sbuf_bytes - lives.held_bytes[start] - sum(each.size for each in homes if each.first >= start)
        )
        distances = _distances(first, rounds[len(rounds) > 1])
        course = Course(first.members, len(rounds), distances, room - room % ROOM_STEP)
        tried = [each for each in self._slicings(first.members) if math.prod(each) * len(rounds) >= SLICES_MIN]
        apart_ns = sum(load.time_ns for run in runs[start:end] if (load := self._load(run.kernel)))
        name = "_to_".join(self._functions[run.kernel].parts[0].name for run in (own[0], own[-1]))
        if self._maker.time_ns(course, tried, own) > WORTH_KEEPING * apart_ns:
            return None
        return self._maker.relay(course, own, name, first.starts)


def _are_joined(before: Sequence[Run], after: Sequence[Run], handed: Collection[Tensor]) -> bool:
    """By a tensor that is handed on, or as two products of one input are."""
    one, other = before[-1], after[0]
    if one.kernel.kind is other.kernel.kind is Kind.MATMUL and one.tensors[0] is other.tensors[0]:
        return True
    earlier = {tensor for run in before for tensor in run.written if tensor in handed}
    return any(not earlier.isdisjoint(run.tensors) for run in after)


def _in_rounds(groups: Sequence[_Group]) -> Iterator[list[_Group]]:
    """The slices of a chain repeat a group, each time the same distance further on. One relay takes them all."""
    rounds: list[_Group] = []
    for group in groups:
        if rounds and not _goes_on(rounds, group):
            yield rounds
            rounds = []
        rounds.append(group)
    yield from [rounds] if rounds else []


def _goes_on(rounds: Sequence[_Group], group: _Group) -> bool:
    last = rounds[-1]
    if (group.places.start, group.members, group.tensors) != (last.places.stop, last.members, last.tensors):
        return False
    return len(rounds) == 1 or _distances(last, group) == _distances(rounds[-2], last)


def _distances(one: _Group, other: _Group) -> tuple[int, ...]:
    return tuple(later - earlier for earlier, later in zip(one.starts, other.starts, strict=True))


def _slicings(members: Members) -> list[Slicing]:
    """Those that are worth trying, the finest last."""
    count = places(members)
    possible = list(slicings(members, min(SLICES_MAX, count // WIDTH_MIN)))
    fine_enough = ([each for each in possible if count <= math.prod(each) * width] for width in WIDTHS)
    return list(dict.fromkeys(some[0] for some in fine_enough if some))
