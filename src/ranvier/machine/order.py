"""Owns the order of a function's instructions, which real engines keep.

Each loop becomes a pipeline: its body is cut into stages, and each stage runs one iteration behind the one before.
Loads lead, stores trail, and further cuts go where the busiest engine would wait for another, unless the schedule
has asked for its own. All of this is done on rolled loops, so it costs the same at any size.
"""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ranvier.base.dtypes import DType
from ranvier.machine import ir
from ranvier.machine.balance import balance, in_words
from ranvier.machine.cost import busiest_ns
from ranvier.machine.footprint import Footprint, footprint, occupancy
from ranvier.machine.interleave import interleave
from ranvier.machine.ir import Body, Buffer, Engine, Memory
from ranvier.machine.queues import is_load, is_store, with_queues
from ranvier.machine.timeline import Script, Task, Timeline, Unit, task_of
from ranvier.target import PARTITIONS, PSUM_BANKS, Target, cycles, ranges


class _Effort(NamedTuple):
    """How hard to look for the places at which to cut a loop."""

    stages: int
    gain: float
    """A cut must bring the time of the loop down to this share."""
    patience: int
    stalls_tried: int


WORTH_A_STAGE = 0.97
"""Another order must bring the time of a loop down to this share."""
USUAL, THOROUGH = _Effort(8, WORTH_A_STAGE, 2, 3), _Effort(16, 0.99, 4, 6)
LONG_CHAIN = 14
"""A body that changes engines so often has many stalls, and none is a large part of its time."""
STALLS_SEEN = 10
INTERLEAVED_MIN = 6
WORTH_INTERLEAVING = 0.85
WORTH_STAGING = 0.94
WINDOWS = (24, 8)
LONG_LOOP = 8
LONG_WAIT = 0.2
"""As a share of a step."""
SLACK_NS = 500
"""A loop that ends no later than this after its busiest engine could is left as it is."""

_ADDRESSING = {Engine.GPSIMD, Engine.SYNC}


def order(body: Body, target: Target, sbuf_bytes: int, psum_banks: int = PSUM_BANKS) -> tuple[Body, float]:
    """The same work in the order in which it should run, with its tiles in this much room, and about its time."""
    queued = with_queues(_with_tables_ahead(body), target)
    free, balanced = Footprint(sbuf_bytes, psum_banks, 0), balance(queued, target)
    if not target.fast_vector_modes:
        moved = balanced is not queued
        queued = ir.map_instructions(queued, lambda instruction: [in_words(instruction)])
        balanced = ir.map_instructions(balanced, lambda instruction: [in_words(instruction)]) if moved else queued
    best, best_ns = None, math.inf
    # Sharing work with Scalar pays only where it overlaps with Vector's, and not along a chain.
    for version in (
        (balanced, queued) if balanced is not queued and footprint(balanced).sbuf_bytes <= sbuf_bytes else (queued,)
    ):
        if best is None or busiest_ns([ir.Piece((), (), version)], target) < WORTH_INTERLEAVING * best_ns:
            ordering = _Ordering(with_unique_tiles(version, Counter(), {}), target, free, trips=1)
            if (ns := ordering.play(ordering.cuts, 1).done_ns) < best_ns:
                best, best_ns = ordering, ns
    assert best is not None
    return best.laid_out()[0], best_ns


def _with_tables_ahead(body: Body) -> Body:
    """Scalar loads tables when it first needs them. An activation of one number has it do so while it idles."""
    activations = [step for step, _ in ir.instructions(body) if isinstance(step, ir.Activation)]
    fn = next((step.fn for step in activations if ranges.table_sets(step.fn)), None)
    if fn is None or fn == activations[0].fn:
        return body
    one = Buffer("tables", Memory.SBUF, DType.F32, PARTITIONS, 1)
    tile = ir.whole(one)
    return ir.Allocate(one), ir.Memset(Engine.VECTOR, tile, 1.0), ir.Activation(Engine.SCALAR, tile, fn, tile), *body


def with_unique_tiles(body: Body, seen: Counter[str], outer: Mapping[Buffer, Buffer]) -> Body:
    """Parts of one piece allocate the same tiles. Moving one part's statements must not mix them up."""
    fresh = dict(outer)
    statements: list[ir.Statement] = []
    for statement in body:
        if isinstance(statement, ir.Allocate):
            buffer = statement.buffer
            if seen[buffer.name]:
                fresh[buffer] = replace(buffer, name=f"{buffer.name}_{seen[buffer.name]}")
            seen[buffer.name] += 1
            statements.append(replace(statement, buffer=fresh.get(buffer, buffer)))
        elif isinstance(statement, ir.Loop):
            statements.append(replace(statement, body=with_unique_tiles(statement.body, seen, fresh)))
        else:
            statements += ir.rebound((statement,), fresh) if fresh else [statement]
    return tuple(statements)


def _asked_cuts(body: Body) -> list[int]:
    """Counted in statements that do work."""
    places, place = [], 0
    for statement in body:
        if not isinstance(statement, ir.Allocate):
            place += 1
        elif statement.starts_stage:
            places.append(place)
    return places


class _Ordering:
    """Orders one body, which runs `trips` times in a row."""

    def __init__(self, body: Body, target: Target, free: Footprint, trips: int) -> None:
        self.target, self.free = target, free
        self.local = {statement.buffer for statement in body if isinstance(statement, ir.Allocate)}
        work = tuple(statement for statement in body if not isinstance(statement, ir.Allocate))
        self.tasks = self._tasks(work, trips)
        tiles = {buffer for buffer in self.local if buffer.memory in (Memory.SBUF, Memory.PSUM)}
        self._lasting = frozenset().union(*[task.writes for task in self.tasks]) - tiles
        self.cuts: list[int] = []
        # For each order of the tasks that has been tried:
        self._scripts: dict[tuple[int, ...], Script] = {}
        self._lives_in: dict[tuple[int, ...], list[tuple[Buffer, int, int]]] = {}
        if len(self.tasks) < 2:
            return
        changes = sum(one.holds.keys() != other.holds.keys() for one, other in itertools.pairwise(self.tasks))
        self.effort = THOROUGH if changes >= LONG_CHAIN else USUAL
        asked = [self.tasks[place] for place in _asked_cuts(body)]
        self._gather_tables()
        loads = self._hoist_loads()
        if trips > 1 and self._cut_as_asked(asked, loads):
            return
        self._pipeline(loads, trips)
        self._try_interleaving(loads, trips)
        if trips > 1:
            self._try_staging_first(loads, trips)
        if trips >= LONG_LOOP:
            self._loosen(trips)

    def _cut_as_asked(self, asked: Sequence[Task], loads: int) -> bool:
        """The timeline knows nothing of waits for a bank of PSUM, so a schedule that is short of banks knows better."""
        places = [place for place, task in enumerate(self.tasks) if any(task is each for each in asked)]
        if not places or len(places) + 2 >= USUAL.stages:
            return False
        for place in (loads, *places, self._first_trailing_store()):
            self._try_cut(place)
        return not set(places).isdisjoint(self.cuts)

    def _pipeline(self, loads: int, trips: int, given: Sequence[int] = ()) -> None:
        self.cuts = list(given)
        if trips > 1:
            self._try_cut(loads)
            self._try_cut(self._first_trailing_store())
            self._cut_at_stalls(trips)

    def _try_interleaving(self, loads: int, trips: int) -> None:
        """For a body that holds several independent chains, as the edges and the remainder of a loop are."""
        tasks, cuts = self.tasks, self.cuts
        if len(tasks) - loads < INTERLEAVED_MIN or any(_holds_device_loop(task.statement) for task in tasks):
            return
        before_ns = self.play(cuts, trips).done_ns
        if WORTH_INTERLEAVING * before_ns < trips * max(self.busy_ns().values()) + SLACK_NS:
            return
        for window in WINDOWS:
            moved = [*tasks[:loads], *interleave(tasks[loads:], window, _uses_tables)]
            if all(new is old for new, old in zip(moved, tasks, strict=True)):
                return
            if self._fits(moved, ()):
                self.tasks = moved
                self._pipeline(loads, trips)
                if self.play(self.cuts, trips).done_ns > WORTH_A_STAGE * before_ns:
                    self.tasks, self.cuts = tasks, cuts
                return

    def _try_staging_first(self, loads: int, trips: int) -> None:
        """Copies that prepare the matmuls' operands would otherwise wait behind those that take results away."""
        tasks, cuts, before_ns = self.tasks, self.cuts, self.play(self.cuts, trips).done_ns
        busy = self.busy_ns()
        if Engine.TENSOR not in busy or WORTH_INTERLEAVING * before_ns < trips * max(busy.values()) + SLACK_NS:
            return
        staging = [n for n, task in enumerate(tasks) if Engine.TENSOR not in task.holds and task.writes <= self.local]
        early, late = self._parted({*range(loads), *staging})
        moved = [*early, *late]
        if any(new is not old for new, old in zip(moved, tasks, strict=True)) and self._fits(moved, ()):
            self.tasks, self.cuts = moved, []
            self._try_cut(len(early))
            self._pipeline(loads, trips, self.cuts)
            if self.play(self.cuts, trips).done_ns > WORTH_STAGING * before_ns:
                self.tasks, self.cuts = tasks, cuts

    def _parted(self, wanted: Collection[int]) -> tuple[list[Task], list[Task]]:
        """The tasks at the wanted places that can go before all the others, and those others."""
        early: list[Task] = []
        late: list[Task] = []
        used_late: set[Buffer] = set()
        written_late: set[Buffer] = set()
        for place, task in enumerate(self.tasks):
            if place in wanted and task.writes.isdisjoint(used_late) and task.uses.isdisjoint(written_late):
                early.append(task)
            else:
                late.append(task)
                used_late |= task.uses
                written_late |= task.writes
        return early, late

    def _tasks(self, work: Body, trips: int) -> list[Task]:
        if not any(isinstance(statement, ir.Loop) for statement in work):
            return [task_of(each, self.target) for each in work if isinstance(each, ir.Instruction)]
        sbuf, psum = occupancy(self._lives([ir.buffers(statement) for statement in work]), len(work), ())
        tasks = []
        for place, statement in enumerate(work):
            if isinstance(statement, ir.Loop):
                free = Footprint(self.free.sbuf_bytes - sbuf[place], self.free.psum_banks - psum[place], 0)
                runs_on = len(work) == 1 and not self.local
                tasks.append(self._loop(statement, free, trips if runs_on else 1))
            elif isinstance(statement, ir.Instruction):
                tasks.append(task_of(statement, self.target))
        return tasks

    def _loop(self, loop: ir.Loop, free: Footprint, outer_trips: int) -> Task:
        """A loop that is all of an outer one keeps its pipeline running from one of those trips to the next."""
        if task := _products_task(loop, self.target):
            return task
        inner = _Ordering(loop.body, self.target, free, 1 if loop.on_device else loop.var.extent * outer_trips)
        played, busy = inner.play(inner.cuts, loop.var.extent), inner.busy_ns()
        body, cuts = inner.laid_out()
        return Task(
            replace(loop, body=body, cuts=cuts),
            frozenset().union(*(task.uses for task in inner.tasks)) - inner.local,
            frozenset().union(*(task.writes for task in inner.tasks)) - inner.local,
            played.holds,
            played.done_ns,
            {engine: loop.var.extent * ns for engine, ns in busy.items()},
            inner.peak(inner.tasks, inner.cuts),
        )

    def _lives(self, used: Sequence[Collection[Buffer]]) -> list[tuple[Buffer, int, int]]:
        first: dict[Buffer, int] = {}
        last: dict[Buffer, int] = {}
        for place, buffers in enumerate(used):
            for buffer in self.local.intersection(buffers):
                first.setdefault(buffer, place)
                last[buffer] = place
        return list(zip(first, first.values(), last.values(), strict=True))

    def peak(self, tasks: Sequence[Task], cuts: Sequence[int]) -> Footprint:
        key = tuple(map(id, tasks))
        if key not in self._lives_in:
            self._lives_in[key] = self._lives([task.uses for task in tasks])
        sbuf, psum = occupancy(self._lives_in[key], len(tasks), cuts)
        for place, task in enumerate(tasks):
            sbuf[place] += task.inner.sbuf_bytes
            psum[place] += task.inner.psum_banks
        return Footprint(max(sbuf, default=0), max(psum, default=0), 0)

    def _fits(self, tasks: Sequence[Task], cuts: Sequence[int]) -> bool:
        peak = self.peak(tasks, cuts)
        return peak.sbuf_bytes <= self.free.sbuf_bytes and peak.psum_banks <= self.free.psum_banks

    def play(self, cuts: Sequence[int], trips: int) -> Timeline:
        key = tuple(map(id, self.tasks))
        if key not in self._scripts:
            self._scripts[key] = Script(self.tasks, self.local)
        return self._scripts[key].play(cuts, trips)

    def busy_ns(self) -> dict[Unit, float]:
        busy: dict[Unit, float] = defaultdict(float)
        for task in self.tasks:
            for engine, ns in task.busy_ns.items():
                busy[engine] += ns
        return busy

    def _gather_tables(self) -> None:
        """Moves an activation up to the last one that shares its tables, if another set would be loaded between."""
        sets = {id(task): _table_sets(task) for task in self.tasks}
        for task in [task for task in self.tasks if sets[id(task)]]:
            place = next(number for number, other in enumerate(self.tasks) if other is task)
            between = False
            for earlier in range(place - 1, -1, -1):
                other = self.tasks[earlier]
                if between and sets[id(other)] & sets[id(task)]:
                    moved = [
                        *self.tasks[: earlier + 1],
                        task,
                        *self.tasks[earlier + 1 : place],
                        *self.tasks[place + 1 :],
                    ]
                    self.tasks = moved if self._fits(moved, ()) else self.tasks
                if other.conflicts(task) or sets[id(other)] & sets[id(task)]:
                    break
                between = between or bool(sets[id(other)])

    def _hoist_loads(self) -> int:
        """Moves loads to the top, with whatever computes their addresses. Says how many statements that is."""
        wanted: set[int] = set()
        needed: set[Buffer] = set()
        for place, task in reversed(list(enumerate(self.tasks))):
            addresses = task.holds.keys() <= _ADDRESSING and not task.writes.isdisjoint(needed)
            if task.writes <= self.local and (addresses or self._all(task, is_load)):
                wanted.add(place)
                needed |= task.uses - task.writes
        early, late = self._parted(wanted)
        if early and self._fits([*early, *late], ()):
            self.tasks = [*early, *late]
            return len(early)
        return 0

    @staticmethod
    def _all(task: Task, holds: Callable[[ir.Instruction], bool]) -> bool:
        return all(holds(instruction) for instruction, _ in ir.instructions((task.statement,)))

    def _first_trailing_store(self) -> int:
        place = len(self.tasks)
        while place and self._all(self.tasks[place - 1], is_store):
            place -= 1
        return place

    def _can_cut(self, place: int) -> bool:
        """Iterations overlap at a cut, so nothing that outlives one and is written may be used on both sides."""
        if not 0 < place < len(self.tasks) or place in self.cuts:
            return False
        for buffer in self._lasting:
            places = [number for number, task in enumerate(self.tasks) if buffer in task.uses]
            if places[0] < place <= places[-1]:
                return False
        return self._fits(self.tasks, [*self.cuts, place])

    def _try_cut(self, place: int) -> None:
        if self._can_cut(place):
            self.cuts = sorted([*self.cuts, place])

    def _cut_at_stalls(self, trips: int) -> None:
        """One cut may gain nothing until another is made, so the search goes on past it and keeps the best."""
        floor = trips * max(self.busy_ns().values(), default=0)
        played, effort = self.play(self.cuts, trips), self.effort
        best, best_ns, patience = self.cuts, played.done_ns, effort.patience
        while patience and len(self.cuts) + 1 < effort.stages and WORTH_A_STAGE * best_ns > floor + SLACK_NS:
            longest = heapq.nlargest(STALLS_SEEN, played.stalls)
            places = filter(self._can_cut, (self._start_of_sum(place) for ns, place in longest if ns > 0))
            options = [sorted([*self.cuts, place]) for place in itertools.islice(places, effort.stalls_tried)]
            if not options:
                break
            played, self.cuts = min(
                ((self.play(cuts, trips), cuts) for cuts in options), key=lambda pair: pair[0].done_ns
            )
            patience -= 1
            if played.done_ns < effort.gain * best_ns:
                best, best_ns, patience = self.cuts, played.done_ns, effort.patience
        self.cuts = best

    def _start_of_sum(self, place: int) -> int:
        """A cut within a sum would hold its bank for a whole step more."""
        task = self.tasks[place]
        while place and task.holds.keys() == self.tasks[place - 1].holds.keys() == {Engine.TENSOR}:
            if not self.tasks[place - 1].writes <= task.writes:
                break
            place -= 1
        return place

    def _loosen(self, trips: int) -> None:
        """An engine that waits long within a step holds up its later work, and with that the tiles that others need."""
        played = self.play(self.cuts, trips)
        for ns, place in heapq.nlargest(STALLS_SEEN, played.stalls):
            long_wait = ns > max(SLACK_NS, LONG_WAIT * played.done_ns / trips)
            if long_wait and place in played.tight and len(self.cuts) + 1 < self.effort.stages:
                self._try_cut(self._start_of_sum(place))

    def laid_out(self) -> tuple[Body, tuple[int, ...]]:
        """The statements, each tile allocated where it is first used, and the places of the cuts among them."""
        statements: list[ir.Statement] = []
        cuts, pending = [], set(self.local)
        for place, task in enumerate(self.tasks):
            if place in self.cuts:
                cuts.append(len(statements))
            fresh = sorted(task.uses & pending, key=lambda buffer: buffer.name)
            pending.difference_update(fresh)
            statements += [*map(ir.Allocate, fresh), task.statement]
        return tuple(statements), tuple(cuts)


def _products_task(loop: ir.Loop, target: Target) -> Task | None:
    """A nest of nothing but the Tensor engine's instructions has no order to choose."""
    body = loop.body
    while len(body) == 1 and isinstance(body[0], ir.Loop) and not body[0].on_device:
        body = body[0].body
    if loop.on_device or not all(isinstance(step, ir.Instruction) and step.engine is Engine.TENSOR for step in body):
        return None
    steps = [(task_of(step, target), times) for step, times in ir.instructions((loop,))]
    busy = sum(times * task.busy_ns[Engine.TENSOR] for task, times in steps)
    uses, writes = (frozenset().union(*sets) for sets in zip(*((t.uses, t.writes) for t, _ in steps), strict=True))
    done = busy + cycles.latency_ns(Engine.TENSOR, target)
    return Task(loop, uses, writes, {Engine.TENSOR: (0, busy)}, done, {Engine.TENSOR: busy})


def _holds_device_loop(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.Loop) and (statement.on_device or any(map(_holds_device_loop, statement.body)))


def _uses_tables(task: Task) -> bool:
    steps = (instruction for instruction, _ in ir.instructions((task.statement,)))
    return any(isinstance(step, ir.Activation) and ranges.table_sets(step.fn) for step in steps)


def _table_sets(task: Task) -> frozenset[frozenset[str]]:
    statement = task.statement
    return (isinstance(statement, ir.Activation) and ranges.table_sets(statement.fn)) or frozenset()
