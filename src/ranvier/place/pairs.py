"""Lines up two strands of kernels, so that the products of one run while the other leaves the Tensor engine idle."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ranvier.kernel.ir import Kernel
from ranvier.kernel.steps import Role, Run
from ranvier.place.digits import cut_at_rows
from ranvier.place.loads import Load, load_of
from ranvier.schedule.cost import Cost

SIDE_MAX = 3
"""The most hosts of a pair, and the most guests."""
LAG_MAX = 16
"""The most kernels by which one strand leads the other."""

Sides = tuple[Load, ...]
"""The loads of the last one, two or three kernels up to some place in a strand."""
Step = tuple[int, int]
"""By how many kernels each strand moves on. If both do, those run at the same time."""


class Lineup(NamedTuple):
    saved_ns: int
    steps: list[Step]


def sides_of(runs: Sequence[Run], loads: Sequence[Load], cores: int) -> tuple[Sides, ...]:
    """On two cores a side's kernels need nothing of each other, since a pair has no room for a barrier."""
    sides: list[Sides] = []
    for place, (run, load) in enumerate(zip(runs, loads, strict=True)):
        longer = []
        for length, earlier in enumerate(sides[-1][: SIDE_MAX - 1] if sides else (), start=1):
            joined = earlier.then(load)
            if not (joined.can_host or joined.can_be_guest) or (
                cores > 1 and _share_a_result(run, runs[place - length])
            ):
                break
            longer.append(joined)
        sides.append((load, *longer))
    return tuple(sides)


def line_up(leader: Sequence[Sides], follower: Sequence[Sides]) -> Lineup:
    """The pairs that save the most. Of equal choices, the strands stay closest, so that layers repeat alike."""
    numbers: dict[Sides, int] = {}
    leading, following = ([numbers.setdefault(sides, len(numbers)) for sides in each] for each in (leader, follower))
    kinds = list(numbers)

    @cache
    def pairs(one: int, other: int) -> list[tuple[int, Step]]:
        options = itertools.product(enumerate(kinds[one], start=1), enumerate(kinds[other], start=1))
        savings = ((max(a.saved_ns(b), b.saved_ns(a)), (led, followed)) for (led, a), (followed, b) in options)
        return [(saved, step) for saved, step in savings if saved]

    best: dict[Step, tuple[int, Step]] = {(0, 0): (0, (0, 0))}
    for led in range(len(leader) + 1):
        most = len(follower) if led == len(leader) else min(led, len(follower))
        for followed in range(min(max(0, led - LAG_MAX), most), most + 1):
            moves = [
                (0, (1, 0)),
                (0, (0, 1)),
                *(pairs(leading[led - 1], following[followed - 1]) if led and followed else ()),
            ]
            options = [
                (before[0] + saved - abs(led - followed) * sum(step), step)
                for saved, step in moves
                if (before := best.get((led - step[0], followed - step[1])))
            ]
            if options:
                best[led, followed] = max(options)
    steps, led, followed = [], len(leader), len(follower)
    while led or followed:
        steps.append(step := best[led, followed][1])
        led, followed = led - step[0], followed - step[1]
    return Lineup(best[len(leader), len(follower)][0], steps[::-1])


def paired(runs: Sequence[Run], cost: Callable[[Kernel], Cost], cores: int) -> list[Run]:
    """The strands of each chain, merged. Guests come right after their hosts."""
    load, lineup = cache(lambda kernel: load_of(kernel, cost(cut_at_rows(kernel)))), cache(line_up)
    merged: list[Run] = []
    for number, group in itertools.groupby(runs, key=lambda run: run.strand and run.strand.chain):
        chain = list(group)
        if number is None:
            merged += chain
            continue
        strands = [[run for run in chain if run.strand and run.strand.follows == follows] for follows in (False, True)]
        sides = [sides_of(strand, [load(run.kernel) for run in strand], cores) for strand in strands]
        merged += _merged(strands, sides, lineup(*sides).steps)
    return merged


def _merged(strands: Sequence[Sequence[Run]], sides: Sequence[Sequence[Sides]], steps: Sequence[Step]) -> Iterator[Run]:
    led = followed = 0
    for leading, following in steps:
        led, followed = led + leading, followed + following
        hosts, guests = strands[0][led - leading : led], strands[1][followed - following : followed]
        if not (hosts and guests) or any(itertools.starmap(_share_a_result, itertools.product(hosts, guests))):
            yield from (*hosts, *guests)
            continue
        one, other = sides[0][led - 1][leading - 1], sides[1][followed - 1][following - 1]
        if one.saved_ns(other) < other.saved_ns(one):
            hosts, guests = guests, hosts
        yield hosts[0]
        yield from (replace(run, role=Role.HOST) for run in hosts[1:])
        yield from (replace(run, role=Role.GUEST) for run in guests)


def _share_a_result(one: Run, other: Run) -> bool:
    """Two slices each have their own stretches of such a tensor, but barriers and homes go by whole tensors."""
    written = {run.tensors[operand] for run in (one, other) for operand in run.kernel.written}
    return any(tensor in written and tensor in other.tensors for tensor in one.tensors)
