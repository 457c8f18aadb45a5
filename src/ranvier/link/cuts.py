"""Cuts a sequence of kernels into launches where it repeats, so that more layers add calls and not code."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

PERIOD_MAX = 1024
WORTH_A_LAUNCH = 64
"""Repeats are grouped until they take this many times as long as a launch itself."""


class Item(NamedTuple):
    identity: int
    instructions: int
    time: float
    """In units of one launch's overhead."""


def cut(items: Sequence[Item], budget: int) -> list[int]:
    """The number of items in each launch."""
    counts = list(_at_repeats(items, budget))
    fits = sum(item.instructions for item in items) <= budget
    if fits and (len(counts) - 1) * WORTH_A_LAUNCH > sum(item.time for item in items):
        return [len(items)]
    return counts


def _at_repeats(items: Sequence[Item], budget: int) -> Iterator[int]:
    repeat = _best_repeat(items, budget)
    if repeat is None:
        yield from _pack(items, budget)
        return
    start, period, count = repeat
    yield from _at_repeats(items[:start], budget)
    yield from list(_at_repeats(items[start : start + period], budget)) * count
    yield from _at_repeats(items[start + period * count :], budget)


def _best_repeat(items: Sequence[Item], budget: int) -> tuple[int, int, int] | None:
    """The start, period and count of the back-to-back repeats that save the most code."""
    identities = np.array([item.identity for item in items])
    times, sizes = (np.cumsum([0, *values]) for values in ([i.time for i in items], [i.instructions for i in items]))
    best, most = None, 0
    for period in range(1, min(len(items) // 2, PERIOD_MAX) + 1):
        breaks = np.flatnonzero(np.concatenate(([True], identities[period:] != identities[:-period], [True])))
        longest = int(np.argmax(np.diff(breaks)))
        start, length = int(breaks[longest]), int(breaks[longest + 1] - breaks[longest]) - 1 + period
        if length < 2 * period:
            continue
        time, size = times[start + period] - times[start], int(sizes[start + period] - sizes[start])
        together = max(1, min(int(np.ceil(WORTH_A_LAUNCH / max(time, 1e-3))), budget // 4 // size))
        count = length // (period * together)
        saved = (count - 1) * together * size
        if saved > 1.1 * most:
            best, most = (start, period * together, count), saved
    return best


def _pack(items: Sequence[Item], budget: int) -> Iterator[int]:
    count = size = 0
    for item in items:
        if count and size + item.instructions > budget:
            yield count
            count = size = 0
        count, size = count + 1, size + item.instructions
    if count:
        yield count
