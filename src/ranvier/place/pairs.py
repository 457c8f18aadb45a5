"""Lines up two strands of kernels, so that the products of one run while the other leaves the Tensor engine idle."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Apply, Kernel, Kind
from ranvier.kernel.steps import Run
from ranvier.place.digits import cut_at_rows
from ranvier.schedule.cost import VECTOR_SHARE, Cost
from ranvier.target import ranges

GUESTS_MAX = 3
LAG_MAX = 16
"""The most kernels by which one strand leads the other."""
UNHIDDEN = 0.6
"""The share of a host's own products that shows beside its other work."""
RAMP_NS = 3000
"""What the ends of a kernel take, if not its products but their results keep it busy."""
FRICTION = 1.03
WORTH_PAIRING = 0.2
"""The share of the shorter kernel that a pair must hide."""

PRODUCTS = (Kind.MATMUL, Kind.CONVOLUTION)
_HOSTS = (*PRODUCTS, Kind.ATTENTION, Kind.ROWS, Kind.POOL, Kind.ELEMENTWISE)
_TABULATED = frozenset(fn for fn in Chip if fn is not Chip.RECIPROCAL and any(fn in each for each in ranges.TABLE_SETS))


class Load(NamedTuple):
    """What a kernel asks of the engines."""

    kind: Kind
    tensor_ns: float
    vector_ns: float
    dma_ns: float
    tables: frozenset[frozenset[str]] | None
    """The sets that would serve it, or None if any would."""

    @property
    def times(self) -> tuple[float, float, float]:
        return self.tensor_ns, self.vector_ns, self.dma_ns

    @property
    def is_dense(self) -> bool:
        """Whether it is a product that keeps Tensor busy."""
        return self.kind in PRODUCTS and self.tensor_ns == max(self.times)

    @property
    def alone_ns(self) -> float:
        return max(self.tensor_ns, self.dma_ns, self._waiting_ns(self.vector_ns))

    def _waiting_ns(self, vector_ns: float) -> float:
        if self.kind in PRODUCTS:
            return vector_ns
        return vector_ns + UNHIDDEN * self.tensor_ns + RAMP_NS

    def saved_ns(self, guest: "Load") -> int:
        """By running `guest` beside it."""
        takes_turns = guest.kind in PRODUCTS and guest.tensor_ns > guest.vector_ns
        clashes = self.tables is not None and guest.tables is not None and self.tables.isdisjoint(guest.tables)
        if self.kind not in _HOSTS or not takes_turns or clashes:
            return 0
        products, transfers = self.tensor_ns + guest.tensor_ns, self.dma_ns + guest.dma_ns
        together = FRICTION * max(products, transfers, self._waiting_ns(self.vector_ns + guest.vector_ns))
        saved = self.alone_ns + guest.alone_ns - together
        return round(saved) if saved > WORTH_PAIRING * min(self.alone_ns, guest.alone_ns) else 0


def load_of(kernel: Kernel, cost: Cost) -> Load:
    functions = [op.fn for op, _, _ in kernel.values if isinstance(op, Apply) and op.fn in _TABULATED]
    if kernel.kind is Kind.ATTENTION:
        functions.append(Chip.EXP)
    wanted = [sets for function in functions if (sets := ranges.table_sets(function))]
    tables = wanted[0].intersection(*wanted[1:]) if wanted else None
    return Load(kernel.kind, cost.tensor_ns, VECTOR_SHARE * cost.vector_ns, cost.dma_ns, tables)


class Lineup(NamedTuple):
    saved_ns: int
    steps: list[tuple[int, int]]
    """How far each strand moves on at each step: one of them by a kernel, or both."""


def line_up(leader: Sequence[Load], follower: Sequence[Load]) -> Lineup:
    """The pairs that save the most. Of equal choices, the strands stay closest, so that layers repeat alike."""
    loads = list(dict.fromkeys((*leader, *follower)))
    table = [[max(one.saved_ns(other), other.saved_ns(one)) for other in loads] for one in loads]
    numbers = {load: number for number, load in enumerate(loads)}
    columns = [numbers[load] for load in follower]
    best: list[dict[int, tuple[int, tuple[int, int]]]] = []
    for led in range(len(leader) + 1):
        savings, row = table[numbers[leader[led - 1]]], {0: (0, (0, 0))} if led == 0 else {}
        earlier = best[-1] if led else {}
        most = len(follower) if led == len(leader) else min(led, len(follower))
        for followed in range(min(max(0, led - LAG_MAX), most), most + 1):
            options = []
            if followed in earlier:
                options.append((earlier[followed][0], (1, 0)))
            if followed - 1 in row:
                options.append((row[followed - 1][0], (0, 1)))
            if followed - 1 in earlier and (saved := savings[columns[followed - 1]]):
                options.append((earlier[followed - 1][0] + saved, (1, 1)))
            if options:
                score, step = max(options)
                row[followed] = score - abs(led - followed), step
        best.append(row)
    steps, led, followed = [], len(leader), len(follower)
    while led or followed:
        steps.append(step := best[led][followed][1])
        led, followed = led - step[0], followed - step[1]
    return Lineup(best[-1][len(follower)][0], steps[::-1])


def paired(runs: Sequence[Run], cost: Callable[[Kernel], Cost]) -> list[Run]:
    """The strands of each chain, merged. Guests come right after their host."""
    load = cache(lambda kernel: load_of(kernel, cost(cut_at_rows(kernel))))
    merged: list[Run] = []
    for strand, group in itertools.groupby(runs, key=lambda run: run.strand and run.strand.chain):
        chain = list(group)
        merged += chain if strand is None else _merged(chain, load)
    return merged


class Item(NamedTuple):
    """What a strand offers for pairing: a kernel, or a few products that need nothing of each other."""

    runs: tuple[Run, ...]
    load: Load


def items_of(runs: Iterable[Run], loads: Iterable[Load]) -> list[Item]:
    items: list[Item] = []
    for run, load in zip(runs, loads, strict=True):
        if items and (joined := _joined(items[-1], run, load)):
            items[-1] = joined
        else:
            items.append(Item((run,), load))
    return items


def _joined(item: Item, run: Run, load: Load) -> Item | None:
    """Such as the three projections before an attention, none of which would outlast a host by itself."""
    if len(item.runs) == GUESTS_MAX or any(_share_a_result(run, other) for other in item.runs):
        return None
    if not all(each.is_dense and each.tables is None for each in (item.load, load)):
        return None
    tensor_ns, vector_ns, dma_ns = map(sum, zip(item.load.times, load.times, strict=True))
    return Item((*item.runs, run), Load(load.kind, tensor_ns, vector_ns, dma_ns, None))


def _merged(chain: Sequence[Run], load: Callable[[Kernel], Load]) -> Iterator[Run]:
    sides = [[run for run in chain if run.strand and run.strand.follows == follows] for follows in (False, True)]
    strands = [items_of(runs, (load(run.kernel) for run in runs)) for runs in sides]
    waiting = [iter(strand) for strand in strands]
    for step in line_up(*([item.load for item in strand] for strand in strands)).steps:
        items = [next(strand) for strand in itertools.compress(waiting, step)]
        if items[1:] and items[0].load.saved_ns(items[1].load) < items[1].load.saved_ns(items[0].load):
            items.reverse()
        first, *others = (run for item in items for run in item.runs)
        can_host = items[1:] and not items[0].runs[1:] and not any(_share_a_result(first, run) for run in others)
        yield first
        yield from (replace(run, is_guest=True) for run in others) if can_host else others


def _share_a_result(one: Run, other: Run) -> bool:
    """Each has a stretch of its own in such a tensor, but barriers and homes go by whole tensors."""
    written = {run.tensors[operand] for run in (one, other) for operand in run.kernel.written}
    return any(tensor in written and tensor in other.tensors for tensor in one.tensors)
