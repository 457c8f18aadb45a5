"""Makes the function of a relay: plans each kernel for one slice, and puts them all in one pipeline."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ranvier.base.affine import Affine, Var
from ranvier.kernel.relay import Members, Slicing, first_slice
from ranvier.kernel.steps import Run, sources_of
from ranvier.link.functions import loaders, summary_of
from ranvier.link.names import operand_names
from ranvier.machine import ir
from ranvier.machine.code import Function, KernelCode
from ranvier.machine.footprint import footprint
from ranvier.machine.ir import Body, Buffer
from ranvier.machine.order import order
from ranvier.machine.relay import relay_body
from ranvier.machine.weave import is_weavable
from ranvier.schedule.choose import schedule
from ranvier.schedule.plan import Budget
from ranvier.schedule.seats import all_seated
from ranvier.target import PSUM_BANKS


class Course(NamedTuple):
    """All that a relay's code depends on, but for where it starts."""

    members: Members
    rounds: int
    distances: tuple[int, ...]
    """From one round to the next, for each operand of each member."""
    sbuf_bytes: int


class Relay(NamedTuple):
    runs: Sequence[Run]
    """Those of its first round."""
    codes: tuple[KernelCode, ...]
    """For one slice of each. The function takes those of their buffers that are not handed on."""
    ahead: tuple[tuple[Function, ...], ...]
    function: Function


class _Built(NamedTuple):
    codes: tuple[KernelCode, ...]
    own: tuple[Buffer, ...]
    """For each operand of each member."""
    handed: frozenset[Buffer]
    body: Body
    time_ns: float
    summary: tuple[str, ...]


class RelayMaker:
    def __init__(self, budget: Budget) -> None:
        self._budget, self._target = replace(budget, in_a_relay=True), budget.target
        self._built: dict[Course, _Built | None] = {}
        self._made: dict[tuple[Course, tuple[int, ...]], Relay] = {}
        self._ahead: dict[KernelCode, tuple[Function, ...]] = {}
        self._names: Counter[str] = Counter()

    def time_ns(self, course: Course, slicings: Sequence[Slicing], runs: Sequence[Run]) -> float:
        """With the best of these slicings. It is infinite if none fits."""
        if course not in self._built:
            options = (self._build(course, slicing, runs) for slicing in slicings if course.sbuf_bytes > 0)
            self._built[course] = min(filter(None, options), key=lambda built: built.time_ns, default=None)
        built = self._built[course]
        return built.time_ns if built else math.inf

    def relay(self, course: Course, runs: Sequence[Run], name: str, starts: tuple[int, ...]) -> Relay:
        if (course, starts) not in self._made:
            built = self._built[course]
            assert built is not None
            self._names[name] += 1
            name += f"_{self._names[name]}" if self._names[name] > 1 else ""
            self._made[course, starts] = self._make(built, runs, name, starts)
        return self._made[course, starts]._replace(runs=runs)

    def _build(self, course: Course, slicing: Slicing, runs: Sequence[Run]) -> _Built | None:
        members = first_slice(course.members, slicing)
        codes = tuple(self._codes(members, runs, course.sbuf_bytes))
        if len(codes) < len(members):
            return None
        lap, parts = (
            Var("lap", course.rounds),
            [Var("sub" * depth + "part", count) for depth, count in enumerate(slicing)],
        )
        own = tuple(
            buffer for code, run in zip(codes, runs, strict=True) for buffer in list(code.bindings)[: len(run.tensors)]
        )
        steps = (each for member in members for each in zip(*member.steps, strict=True))
        moves = {
            buffer: Affine.combine(zip(map(Affine.of, (lap, *parts)), (distance, *further), strict=True))
            for buffer, distance, further in zip(own, course.distances, steps, strict=True)
        }
        tiles: dict[int, Buffer] = {}
        numbers = zip(own, itertools.chain(*(member.handed for member in members)), strict=True)
        handed = {buffer: tiles.setdefault(number, buffer) for buffer, number in numbers if number is not None}
        bodies = [ir.rebound(ir.moved(code.body, moves), handed) for code in codes]
        body = relay_body(bodies, list(tiles.values()), [lap, *parts] if course.rounds > 1 else parts, self._target)
        room, taken = course.sbuf_bytes - sum(code.fetched_bytes for code in codes), footprint(body)
        is_short = ir.unrolled_size(body) + sum(code.overhead for code in codes) <= self._budget.block_instructions
        if taken.sbuf_bytes > room or taken.psum_banks > PSUM_BANKS or not is_short or not is_weavable(body):
            return None
        lines = [f"Each of {course.rounds * math.prod(slicing)} slices passes through these kernels in turn."]
        for member, code in zip(members, codes, strict=True):
            lines += ["", *summary_of(member.kernel, code)]
        ordered, time_ns = order(body, self._target, room)
        return _Built(codes, own, frozenset(handed), ordered, time_ns, tuple(lines))

    def _codes(self, members: Members, runs: Sequence[Run], sbuf_bytes: int) -> Iterator[KernelCode]:
        """Up to the first member that has no plan."""
        for place, (member, run) in enumerate(zip(members, runs, strict=True)):
            names, kernel = [f"{name}_{place}" for name in operand_names(run)], member.kernel
            code = schedule(kernel.changed(sbuf_bytes=sbuf_bytes), names, self._budget) if all_seated(kernel) else None
            if code is None:
                return
            yield code

    def _make(self, built: _Built, runs: Sequence[Run], name: str, starts: Sequence[int]) -> Relay:
        moves = {buffer: Affine(start) for buffer, start in zip(built.own, starts, strict=True) if start}
        body = ir.moved(built.body, moves)
        used = {buffer for statement in body for buffer in ir.buffers(statement)} - built.handed
        operands = tuple(buffer for code in built.codes for buffer in code.bindings if buffer in used)
        for place, code in enumerate(built.codes):
            if code not in self._ahead:
                self._ahead[code] = loaders(code, f"{name}_part{place}", self._target)
        ahead = tuple(self._ahead[code] for code in built.codes)
        function = Function(name, operands, body, sources_of(runs), built.summary, 1, built.time_ns)
        return Relay(runs, built.codes, ahead, function)
