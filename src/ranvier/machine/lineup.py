"""Lines up two strands of kernels, so that the products of one run while the other leaves the Tensor engine idle."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce
from typing import NamedTuple

from ranvier.target import PSUM_BANKS, ranges

SIDE_MAX = 3
"""The most hosts of a pair, and the most guests."""
LAG_MAX = 16
"""The most kernels by which one strand leads the other."""
OVERLAP = 8
"""The power of the norm by which the engines' times combine."""
WORTH_PAIRING = 0.1
"""The share of its shorter side that a pair must hide."""

Tables = frozenset[frozenset[str]] | None
"""The sets that would serve some activations, or None if any would."""


class Load(NamedTuple):
    """What one kernel asks of the chip, or a few in a row."""

    alone_ns: float
    tensor_ns: float
    vector_ns: float
    scalar_ns: float
    dma_ns: float
    tables: Tables
    can_host: bool
    can_be_guest: bool
    psum_banks: int = 0
    uses: int = 0
    writes: int = 0
    """A bit for each tensor that both strands use, and that some kernel of theirs writes."""

    def then(self, other: Load) -> Load:
        return Load(
            self.alone_ns + other.alone_ns,
            self.tensor_ns + other.tensor_ns,
            self.vector_ns + other.vector_ns,
            self.scalar_ns + other.scalar_ns,
            self.dma_ns + other.dma_ns,
            _serving_both(self.tables, other.tables),
            self.can_host and other.can_host,
            self.can_be_guest and other.can_be_guest,
            max(self.psum_banks, other.psum_banks),
            self.uses | other.uses,
            self.writes | other.writes,
        )

    def can_take(self, guest: Load) -> bool:
        """Two that need different tables would load them again and again.

        Each slice has its own stretches of a shared tensor, but barriers and dependencies go by whole tensors.
        """
        clashes = self.tables is not None and guest.tables is not None and self.tables.isdisjoint(guest.tables)
        shares = self.writes & guest.uses or self.uses & guest.writes
        fits = self.psum_banks + guest.psum_banks <= PSUM_BANKS
        return self.can_host and guest.can_be_guest and fits and not (clashes or shares)

    def saved_ns(self, guest: Load) -> int:
        """By running `guest` beside it. The host's Vector and Scalar still wait for whatever they waited for."""
        if not self.can_take(guest):
            return 0
        both = self.then(guest)
        stalled_ns = self.alone_ns - max(self.vector_ns, self.scalar_ns)
        times = both.tensor_ns, both.dma_ns, max(both.vector_ns, both.scalar_ns) + stalled_ns
        saved = both.alone_ns - overlapped(*times)
        return round(saved) if saved > WORTH_PAIRING * min(self.alone_ns, guest.alone_ns) else 0


def overlapped(*times: float) -> float:
    return float(sum(time**OVERLAP for time in times) ** (1 / OVERLAP))


def tables_for(functions: Iterable[str]) -> Tables:
    return reduce(_serving_both, map(ranges.table_sets, functions), None)


def _serving_both(one: Tables, other: Tables) -> Tables:
    if one is None or other is None:
        return other if one is None else one
    return one & other


Sides = tuple[Load, ...]
"""The loads of the last one, two or three kernels up to some place in a strand."""
Step = tuple[int, int]
"""By how many kernels each strand moves on. If both do, those run at the same time."""


class Lineup(NamedTuple):
    saved_ns: int
    steps: list[Step]


def sides_of(loads: Sequence[Load], may_follow: Callable[[int, int], bool]) -> tuple[Sides, ...]:
    """`may_follow` says whether the kernels at two places can be on one side."""
    sides: list[Sides] = []
    for place, load in enumerate(loads):
        longer = []
        for length, earlier in enumerate(sides[-1][: SIDE_MAX - 1] if sides else (), start=1):
            joined = earlier.then(load)
            if not (joined.can_host or joined.can_be_guest) or not may_follow(place - length, place):
                break
            longer.append(joined)
        sides.append((load, *longer))
    return tuple(sides)


def line_up(
    leader: Sequence[Sides], follower: Sequence[Sides], has_room: Callable[[int, int, Step], bool] | None = None
) -> Lineup:
    """The pairs that save the most. Of equal choices, the strands stay closest, so that layers repeat alike.

    `has_room` says whether a pair fits SBUF, given the places in each strand at which it ends.
    """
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
            moves = [(0, (1, 0)), (0, (0, 1))]
            if led and followed:
                moves += pairs(leading[led - 1], following[followed - 1])
            for saved, step in moves:
                if before := best.get((led - step[0], followed - step[1])):
                    option = before[0] + saved - (led - followed) * (step[0] + step[1]), step
                    is_better = (led, followed) not in best or option > best[led, followed]
                    if is_better and (not saved or has_room is None or has_room(led, followed, step)):
                        best[led, followed] = option
    steps, led, followed = [], len(leader), len(follower)
    while led or followed:
        steps.append(step := best[led, followed][1])
        led, followed = led - step[0], followed - step[1]
    return Lineup(best[len(leader), len(follower)][0], steps[::-1])
