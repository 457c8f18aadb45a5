"""Finds in attention's scores a mask that keeps a band of keys around each query, as causal and sliding ones do."""

import math
from typing import NamedTuple

from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.conditions import conditions
from ranvier.kernel.ir import Apply, Axis, Kernel, Literal
from ranvier.target import PARTITIONS

LONG_ROW = 2048
ROW_MAX = 4608
"""The most scores of one query that are on chip at once."""
BLOCK = 4096

_LOWEST = -3.38e38
_SCALE_MIN = 2.0**-10
_BOTH = (Apply(Chip.BITWISE_AND), Apply(Chip.MULTIPLY), Apply(Chip.MINIMUM))


class Band(NamedTuple):
    """A query sees no key outside `low <= key - query <= high`."""

    query: Axis
    key: Axis
    low: int
    high: int
    unmasked: int | None
    """The value that the scores have inside the band, unless something else masks them too."""

    def keys(self, first: int, last: int, *, by_all: bool = False) -> range:
        """In whole tiles: the keys that some of the queries from `first` to `last` see, or that all of them do."""
        if by_all:
            start, stop = last + self.low, first + self.high + 1
            start, stop = start + -start % PARTITIONS, stop if stop >= self.key.extent else stop - stop % PARTITIONS
        else:
            start, stop = first + self.low, last + self.high + 1
            start, stop = start - start % PARTITIONS, stop + -stop % PARTITIONS
        return range(max(0, start), min(self.key.extent, stop))

    def rows(self, queries: range | None = None) -> list[range]:
        """The keys of each tile of queries."""
        queries = queries or range(self.query.extent)
        return [self.keys(first, min(queries.stop, first + PARTITIONS) - 1) for first in queries[::PARTITIONS]]

    @property
    def longest(self) -> int:
        return max(map(len, self.rows()))

    @property
    def mean_length(self) -> int:
        lengths = [len(row) for row in self.rows()]
        return sum(lengths) // len(lengths)

    def query_blocks(self) -> list[range]:
        """The queries that are on chip together."""
        count = self.query.extent
        return _cut(range(count), count if count <= 2 * BLOCK and self.longest <= ROW_MAX else BLOCK)

    def key_blocks(self, queries: range) -> list[range]:
        """The keys that are on chip together while those queries are. If there are several, the softmax runs online."""
        seen = self.keys(queries[0], queries[-1])
        return [seen] if max(map(len, self.rows(queries))) <= ROW_MAX else _cut(seen, BLOCK)


def _cut(whole: range, size: int) -> list[range]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def band_of(kernel: Kernel, scores: int, key: Axis) -> Band | None:
    op, args, _ = kernel.values[_beneath_widening(kernel, scores)]
    if op == Apply(Chip.SELECT):
        return _hiding(_band(kernel, args[0], key, args[1]), _number(kernel, args[2]))
    for unmasked, mask in (args, args[::-1]) if op == Apply(Chip.ADD) else ():
        op, choices, _ = kernel.values[_beneath_copies(kernel, mask)]
        if op == Apply(Chip.SELECT) and _number(kernel, choices[1]) == 0:
            return _hiding(_band(kernel, choices[0], key, unmasked), _number(kernel, choices[2]))
    return None


def _hiding(band: Band | None, fill: float | None) -> Band | None:
    """The lowest float hides a key as -inf does, but only from a query that sees some other."""
    if band is None or fill is None or fill > _LOWEST:
        return None
    first, last = max(0, band.low), band.query.extent - 1 + band.low
    sees_a_key = band.unmasked is not None and first <= band.high and last < band.key.extent
    return band if fill == -math.inf or sees_a_key else None


def _beneath_widening(kernel: Kernel, number: int) -> int:
    op, args, dtype = kernel.values[number]
    return (
        args[0] if op == Apply(Chip.COPY) and dtype is DType.F32 and kernel.values[args[0]].dtype.is_float else number
    )


def scale_of(kernel: Kernel, scores: int, product: int) -> float | None:
    """If the scores are just the product times an ordinary positive number, that number."""
    scores = _beneath_copies(kernel, scores)
    op, args, _ = kernel.values[scores]
    if scores == product:
        return 1.0
    if op != Apply(Chip.MULTIPLY) or _beneath_copies(kernel, args[0]) != product:
        return None
    scale = _number(kernel, args[1])
    return scale if scale and _SCALE_MIN <= scale <= 1 else None


def _band(kernel: Kernel, predicate: int, key: Axis, unmasked: int) -> Band | None:
    found = [each for number in _conjuncts(kernel, predicate) for each in conditions(kernel, number)]
    diagonals = [each for each in found if each and abs(each.terms.get(key, 0)) == 1 and len(each.terms) == 2]
    diagonals = [each for each in diagonals if not sum(each.terms.values())]
    queries = {axis for each in diagonals for axis in each.terms} - {key}
    if len(queries) != 1:
        return None
    (query,) = queries
    low = max([-each.constant for each in diagonals if each.terms[key] > 0], default=-query.extent)
    high = min([each.constant for each in diagonals if each.terms[key] < 0], default=key.extent)
    return Band(query, key, low, high, unmasked if len(diagonals) == len(found) else None)


def _conjuncts(kernel: Kernel, number: int) -> list[int]:
    op, args, dtype = kernel.values[number]
    if op in _BOTH and dtype.bytes == 1:
        return [conjunct for arg in args for conjunct in _conjuncts(kernel, arg)]
    return [number]


def _beneath_copies(kernel: Kernel, number: int) -> int:
    while kernel.values[number].op == Apply(Chip.COPY) and kernel.values[number].dtype.bytes > 1:
        (number,) = kernel.values[number].args
    return number


def _number(kernel: Kernel, number: int) -> float | None:
    op = kernel.values[number].op
    return op.number if isinstance(op, Literal) else None
