"""Chooses which kernels to run in slices, and in how many.

Slices let a chain's tensors fit SBUF, and two of them give each other independent work. Each loads the chain's weights
again. A search along the kernels weighs that against the trips to HBM saved, and then against the overlap gained.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, compress
from typing import NamedTuple

from ranvier.base.gc import dismantle
from ranvier.graph.ops import Chip
from ranvier.kernel.canonical import merge_axes
from ranvier.kernel.ir import Apply, Kernel, Kind, Reduction
from ranvier.kernel.slices import Marks
from ranvier.kernel.steps import Run, Tensor, are_independent, marked
from ranvier.machine.lineup import Load, Sides, line_up, overlapped, sides_of, tables_for
from ranvier.place.digits import cut_at_rows
from ranvier.place.memory import HOME_BYTES_MAX, STRAND_BYTES_MIN, WORKING_BYTES_MIN
from ranvier.place.slices import SLICES_MAX, Chain, Slicer
from ranvier.schedule.cost import VECTOR_SHARE, Cost, pass_ns, round_trip_ns
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import extents, volume
from ranvier.target import DMA_ENGINES, PARTITIONS, ranges

KERNEL_NS = 3000
"""What starting and ending one more kernel costs."""
UNHIDDEN = 0.3
"""The share of the shorter of compute and transfers that the longer does not hide."""
FILLED = 0.8
"""The share of their room that homes fill, as their rows seldom come in whole multiples of the partitions."""
DOUBT = 0.08
"""Strands must save this share of a chain's estimate, since sketches overrate what can be hidden."""
DOUBT_OF_HOSTS, DOUBT_MIN = 0.25, 0.01
"""Where little is to hide, this share of that is enough, with this share of the whole."""
WORTH_FINER = 0.98
STRANDED_SLICES_MAX = 8
"""Unless the chain needs more than half as many for its room."""
START_NS = 1000
OWN_PRODUCTS_UNHIDDEN = 0.6
"""The share of a norm's or an attention's own products that shows beside its other work."""

_PRODUCTS = (Kind.MATMUL, Kind.CONVOLUTION)
_TABULATED = frozenset(fn for fn in Chip if fn is not Chip.RECIPROCAL and any(fn in each for each in ranges.TABLE_SETS))


class _Path(NamedTuple):
    ns: float
    start: int
    """The first kernel of its last chain."""
    slices: int
    before: "_Path | None"
    """The path up to that chain."""


def in_slices(
    runs: Sequence[Run], kept_whole: Collection[Tensor], budget: Budget, cost: Callable[[Kernel], Cost]
) -> list[Run]:
    slicer = Slicer(runs, kept_whole)
    search = _Search(slicer, budget, cost)
    chains = [part for chain in search.for_room() for part in search.for_overlap(chain)]
    dismantle(search)
    return [run for chain in chains for run in slicer.unrolled(chain)]


class _Search:
    def __init__(self, slicer: Slicer, budget: Budget, cost: Callable[[Kernel], Cost]) -> None:
        self._slicer, self._budget, self._target, self._cost = slicer, budget, budget.target, cost
        self._bytes_per_ns = min(
            self._target.hbm_bytes_per_ns, budget.cores * DMA_ENGINES * self._target.dma_engine_bytes_per_ns
        )
        self._kernels = [(run.kernel, inner) for run, inner in zip(slicer.runs, slicer.inner, strict=True)]
        self._time, self._load, self._line_up = cache(self._time_of), cache(self._load_of), cache(line_up)

    def for_room(self) -> list[Chain]:
        slicer, length = self._slicer, len(self._kernels)
        if all(self._fits(kernel, inner, 1) for kernel, inner in set(self._kernels)):
            return [Chain(0, length, 1)]
        changes = [0] * (length + 1)
        for tensor in {tensor for run in slicer.runs for tensor in run.written}:
            changes[slicer.uses[tensor][0][0] + 1] += tensor.bytes
            changes[slicer.uses[tensor][-1][0] + 1] -= tensor.bytes
        paths = {1: _Path(0, 0, 1, None)}
        for place, ((kernel, inner), live) in enumerate(zip(self._kernels, accumulate(changes), strict=False)):
            quickest = min(paths.values(), key=lambda path: path.ns)
            border_ns = round_trip_ns(0, self._target) + 2 * live / self._bytes_per_ns
            longer = {}
            for slices in slicer.cuts(kernel):
                path = paths.get(slices)
                if not path or path.ns > quickest.ns + border_ns or not slicer.continues(path.start, place, slices):
                    path = _Path(quickest.ns + border_ns, place, slices, quickest)
                longer[slices] = path._replace(ns=path.ns + self._time(kernel, inner, slices))
            paths = longer
        chains, end = [], length
        last: _Path | None = min(paths.values(), key=lambda path: path.ns)
        while last:
            chains.append(Chain(last.start, end, last.slices))
            end, last = last.start, last.before
        return chains[::-1]

    def for_overlap(self, chain: Chain) -> Iterator[Chain]:
        """The chain in strands where that pays. One that was whole may be cut, in as long parts as can be."""
        start = chain.start
        while start < chain.end:
            ends = self._ends(chain._replace(start=start))
            options = self._in_strands(start, ends, chain.slices)
            saved_ns, part = max(((self._saved_ns(each, chain.slices), each) for each in options), default=(0, chain))
            if saved_ns <= 0:
                part = Chain(start, max(ends, default=start + 1) if chain.slices == 1 else chain.end, chain.slices)
            yield part
            start = part.end

    def _ends(self, chain: Chain) -> dict[int, list[int]]:
        """How far each number of slices reaches from the chain's start. Two cores halve each slice again."""
        start, limit, fewest, *_ = chain
        ends: dict[int, list[int]] = defaultdict(list)
        counts = [*range(max(2, fewest), max(2 * fewest, STRANDED_SLICES_MAX) + 1)]
        if self._may_halve(fewest):
            counts += range(STRANDED_SLICES_MAX + 1, SLICES_MAX, 2)
        for slices in counts:
            end = self._slicer.end_of_chain(start, limit, slices * self._budget.cores)
            end = self._slicer.end_of_chain(start, end, slices) if self._budget.cores > 1 else end
            if end - start > 1 and (fewest == 1 or end == limit):
                ends[end].append(slices)
        return ends

    def _may_halve(self, slices_before: int) -> bool:
        """Two cores could not share an odd half evenly."""
        return slices_before == self._budget.cores == 1

    def _in_strands(self, start: int, ends: Mapping[int, list[int]], fewest: int) -> Iterator[Chain]:
        """For each end, the fewest slices that spill no more than `fewest` do, doubled for as long as that gains."""
        for end, counts in ends.items():
            kernels = set(self._kernels[start:end])
            if not any(kernel.kind in _PRODUCTS for kernel, _ in kernels):
                continue
            staying = [(kernel, inner) for kernel, inner in kernels if self._fits(kernel, inner, fewest)]
            if self._may_halve(fewest) and all(slices % 2 for slices in counts):
                halves = Chain(start, end, counts[-1], in_strands=True, halved=True)
                if all(self._fits(*each, halves.slices / len(halves.parts[0]), 2) for each in staying):
                    yield halves
            few = (slices for slices in counts if slices <= max(2 * fewest, STRANDED_SLICES_MAX))
            if roomy := [slices for slices in few if all(self._fits(*each, slices, 2) for each in staying)]:
                best = Chain(start, end, roomy[0], in_strands=True)
                while (finer := best._replace(slices=2 * best.slices)).slices in counts:
                    if self._chain_ns(finer) > WORTH_FINER * self._chain_ns(best):
                        break
                    best = finer
                yield best

    def _saved_ns(self, stranded: Chain, slices_before: int) -> float:
        before = Chain(stranded.start, stranded.end, slices_before)
        ends_ns = self._crossing_bytes(stranded) / self._bytes_per_ns if slices_before == 1 else 0
        before_ns, loads = self._chain_ns(before), self._loads(before, 1)
        hidden_ns = slices_before * sum(load.alone_ns for load in loads if load.can_host)
        doubt_ns = min(DOUBT * before_ns, DOUBT_OF_HOSTS * hidden_ns + DOUBT_MIN * before_ns)
        return before_ns - self._chain_ns(stranded) - ends_ns - doubt_ns

    def _crossing_bytes(self, chain: Chain) -> int:
        """A tensor that enters or leaves a chain must suit its slices, and often loses its home or its best order."""
        places = self._slicer.sliced(chain)
        pairs = ((self._slicer.runs[place].tensors, self._slicer.inner[place]) for place in places)
        free = {tensor for tensors, inner in pairs for tensor in compress(tensors, inner)}
        sizes = (tensor.bytes for tensor in free - self._slicer.local(chain))
        return sum(size for size in sizes if size <= self._budget.cores * PARTITIONS * HOME_BYTES_MAX)

    def _loads(self, chain: Chain, width: int) -> list[Load]:
        kernels = (self._kernels[place] for place in self._slicer.sliced(chain))
        return [self._load(*kernel, chain.slices, width, 1 + chain.in_strands) for kernel in kernels]

    def _chain_ns(self, chain: Chain) -> float:
        places, widths = self._slicer.sliced(chain), [len(part) for part in chain.parts]
        loads = {width: self._loads(chain, width) for width in set(widths)}
        apart_ns = sum(load.alone_ns for width in widths for load in loads[width])
        if not chain.in_strands:
            return apart_ns
        runs, local = [self._slicer.runs[place] for place in places], self._slicer.local(chain)
        marks = list(marked(runs, (tensor for run in runs for tensor in run.written if tensor not in local)))

        def may_follow(one: int, other: int) -> bool:
            return self._budget.cores == 1 or are_independent(runs[one % len(runs)], runs[other % len(runs)])

        @cache
        def strand(*own: int) -> tuple[Sides, ...]:
            pairs = (pair for width in own for pair in zip(loads[width], marks, strict=True))
            return sides_of([load._replace(uses=uses, writes=writes) for load, (uses, writes) in pairs], may_follow)

        return apart_ns - self._line_up(strand(*widths[::2]), strand(*widths[1::2])).saved_ns

    def _fits(self, kernel: Kernel, inner: Marks, slices: float, at_once: int = 1) -> bool:
        sizes = [
            size / (FILLED * PARTITIONS * self._budget.cores * slices)
            for size in compress(touched_bytes(kernel), inner)
        ]
        room = self._budget.sbuf_bytes - (WORKING_BYTES_MIN if at_once == 1 else STRAND_BYTES_MIN)
        return max(sizes, default=0) <= HOME_BYTES_MAX and at_once * sum(sizes) <= room

    def _moving_ns(self, kernel: Kernel, inner: Marks, slices: float, repeated: int, at_once: int) -> float:
        """For the transfers of all the slices."""
        sizes = touched_bytes(kernel)
        moved = sum(sizes) + (slices - 1) * repeated
        if self._fits(kernel, inner, slices, at_once):
            moved -= sum(compress(sizes, inner))
        return moved / self._bytes_per_ns

    def _time_of(self, kernel: Kernel, inner: Marks, slices: int) -> float:
        """Very roughly."""
        results = volume(extents(kernel.axes))
        work = Cost(vector_ns=pass_ns(results // PARTITIONS, self._target))
        for op, args, _ in kernel.values:
            if isinstance(op, Reduction) and len(args) == 2:
                terms = math.prod(axis.extent for axis in {*op.over, *op.kept})
                work = work.plus(Cost(tensor_ns=terms / PARTITIONS**2 / self._target.tensor_ghz))
        moving_ns = self._moving_ns(kernel, inner, slices, self._slicer.cuts(kernel)[slices].repeated, 1)
        times = moving_ns, max(work.tensor_ns, work.vector_ns) / self._budget.cores
        return max(times) + UNHIDDEN * min(times) + slices * KERNEL_NS

    def _load_of(self, kernel: Kernel, inner: Marks, slices: int, width: int, at_once: int) -> Load:
        """Of `width` slices that run as one, on one core."""
        repeated, cores, parts = self._slicer.cuts(kernel)[slices].repeated, self._budget.cores, slices / width
        dma_ns = self._moving_ns(kernel, inner, parts, repeated, at_once) / parts
        dma_ns += (cores - 1) * repeated / self._bytes_per_ns
        # A slice is no more efficient than the whole, though its sketch may come upon a better arrangement.
        part, whole = self._sketch(kernel, inner, slices, width), self._sketch(kernel, inner, 1, 1)
        tensor_ns = max(part.tensor_ns, whole.tensor_ns / parts)
        vector_ns = max(part.vector_ns, whole.vector_ns / parts)
        return _load(kernel, tensor_ns / cores, VECTOR_SHARE * vector_ns / cores, dma_ns)

    def _sketch(self, kernel: Kernel, inner: Marks, slices: int, width: int) -> Cost:
        """Of the first `width` slices, were their tensors to lie as suits them."""
        cut = self._slicer.cuts(kernel)[slices]
        if cut.axis:
            shrunk = tuple(is_free and step > 0 for is_free, step in zip(inner, cut.steps, strict=True))
            kernel = self._slicer.slice(kernel, cut.axis, slices, range(width), shrunk)
        pairs = zip(kernel.operands, inner, strict=True)
        operands = (operand._replace(packable=operand.packable or is_free) for operand, is_free in pairs)
        return self._cost(cut_at_rows(merge_axes(kernel.with_operands(operands))))


def _load(kernel: Kernel, tensor_ns: float, vector_ns: float, dma_ns: float) -> Load:
    is_product = kernel.kind in _PRODUCTS
    stalled_ns = 0 if is_product else OWN_PRODUCTS_UNHIDDEN * tensor_ns + KERNEL_NS
    functions = [op.fn for op, _, _ in kernel.values if isinstance(op, Apply) and op.fn in _TABULATED]
    tables = tables_for([*functions, Chip.EXP] if kernel.kind is Kind.ATTENTION else functions)
    is_dense = is_product and tensor_ns > vector_ns
    alone_ns = START_NS + overlapped(tensor_ns, dma_ns, vector_ns + stalled_ns)
    return Load(alone_ns, tensor_ns, vector_ns, 0, dma_ns, tables, can_host=not is_dense, can_be_guest=is_dense)


def touched_bytes(kernel: Kernel) -> list[int]:
    """What a kernel touches of each operand."""
    return [
        min(operand.size, sum(volume(extents(each.index.terms)) for each in references)) * operand.dtype.bytes
        for operand, references in zip(kernel.operands, kernel.references, strict=True)
    ]
