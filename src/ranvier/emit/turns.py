"""A guest's statements, as lines that do any one of its turns. Lists keep its tiles from one turn to the next."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from ranvier.base.affine import ZERO, Affine, Var, row_major
from ranvier.emit.body import INDENT, body_lines, counter_lines, nest_of, stage_bounds
from ranvier.machine import ir
from ranvier.machine.ir import Body, Buffer
from ranvier.machine.weave import loop_turns, turns

TURN = "turn"


class Turns:
    def __init__(self, body: Body) -> None:
        self._uses = _uses(body)
        self._kept: dict[Buffer, Affine] = {}
        """For each tile that outlives a turn, how many were allocated before it."""
        self.lines = list(self._body(body, TURN, ZERO))
        self.lists = [_list(tile) for tile in self._kept]

    def _body(self, body: Body, turn: str, trip: Affine) -> Iterator[str]:
        """`trip` counts the earlier runs of the body."""
        total, first = turns(body), 0
        for is_paced, statements in itertools.groupby(body, key=_is_paced):
            if not is_paced:
                yield from _during(turn, min(first, total - 1), 1, total, self._whole(tuple(statements), trip))
                continue
            for loop in statements:
                assert isinstance(loop, ir.Loop)
                lines = self._loop(loop, f"({turn} - {first})" if first else turn, trip)
                yield from _during(turn, first, loop_turns(loop), total, lines)
                first += loop_turns(loop)

    def _loop(self, loop: ir.Loop, turn: str, outer: Affine) -> Iterator[str]:
        """Turns follow the stage that has the most. The others run whole, with its first turn or with its last."""
        counters, innermost = nest_of(loop)
        stages, name = innermost.stages, innermost.var.name
        trips, last = math.prod(var.extent for var in counters), len(stages) - 1
        main = max(range(len(stages)), key=lambda lag: turns(stages[lag]))
        each, trip = turns(stages[main]), _counted(outer, counters)
        at, within, step = f"{name}_trip" if last or counters[1:] else name, f"{name}_{TURN}", f"{name}_step"

        def others(lags: range, steps: str) -> Iterator[str]:
            yield f"for {step} in range({steps}):"
            for lag in lags:
                yield f"{INDENT}if {stage_bounds(step, lag, last, trips)}:"
                lines = *counter_lines(counters, f"{step} - {lag}" if lag else step), *self._whole(stages[lag], trip)
                yield from (2 * INDENT + line for line in lines)

        if each > 1:
            yield from (f"{at} = {turn} // {each}", f"{within} = {turn} % {each}")
        else:
            yield f"{at} = {turn.strip('()')}"
        now, following = f"{at} + {main}" if main else at, f"{at} + {main + 1}"
        if main:
            yield from _during(within, 0, 1, each, others(range(main), f"{now} if {at} > 0 else 0, {following}"))
        if at != name:
            yield from counter_lines(counters, at)
        yield from self._body(stages[main], within, trip)
        if main < last:
            steps = f"{now}, {following} if {at} < {trips - 1} else {trips + last}"
            yield from _during(within, each - 1, 1, each, others(range(main + 1, last + 1), steps))

    def _whole(self, statements: Body, trip: Affine) -> Iterator[str]:
        uses = _uses(statements)
        yield from (f"{tile.name} = {_list(tile)}[{self._kept[tile]}]" for tile in uses if tile in self._kept)
        yield from body_lines(statements, "")
        for statement in statements:
            if isinstance(statement, ir.Allocate) and uses[statement.buffer] < self._uses[statement.buffer]:
                self._kept[statement.buffer] = trip
                yield f"{_list(statement.buffer)}.append({statement.buffer.name})"


def _is_paced(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.Loop) and loop_turns(statement) > 0


def _uses(body: Body) -> Counter[Buffer]:
    return Counter(access.buffer for step, _ in ir.instructions(body) for access in ir.accesses(step))


def _list(tile: Buffer) -> str:
    return f"{tile.name}_kept"


def _counted(outer: Affine, counters: Sequence[Var]) -> Affine:
    outer_stride, *strides = row_major([1, *(var.extent for var in counters)])
    return Affine.combine([(outer, outer_stride), *zip(map(Affine.of, counters), strides, strict=True)])


def _during(turn: str, first: int, count: int, total: int, lines: Iterator[str]) -> Iterator[str]:
    """The lines, for only `count` of the `total` turns."""
    if count == total:
        yield from lines
        return
    bounds = [f"{turn} >= {first}"] if first else []
    if first + count < total:
        bounds.append(f"{turn} < {first + count}")
    yield f"if {turn} == {first}:" if count == 1 else f"if {' and '.join(bounds)}:"
    yield from (INDENT + line for line in lines)
