"""Runs a chain of kernels on one slice of its batch, or of its rows, at a time, so that its tensors fit SBUF.

Each slice loads the chain's weights again. A search along the kernels weighs that against the trips to HBM saved.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, compress
from typing import NamedTuple

from ranvier.base.affine import Affine
from ranvier.kernel.canonical import merge_axes
from ranvier.kernel.ir import Axis, Kernel, Kind, Reduction
from ranvier.kernel.steps import Run, Tensor
from ranvier.place.memory import HOME_BYTES_MAX, WORKING_BYTES_MIN
from ranvier.schedule.cost import Cost, pass_ns, round_trip_ns
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import extents, volume
from ranvier.target import DMA_ENGINES, PARTITIONS

SLICES_MAX = 32
KERNEL_NS = 3000
"""What starting and ending one more kernel costs."""
UNHIDDEN = 0.3
"""The share of the shorter of compute and transfers that the longer does not hide."""
FILLED = 0.8
"""The share of their room that homes fill, as their rows seldom come in whole multiples of the partitions."""

_WHOLE_ONLY = (Kind.GATHER, Kind.SCATTER, Kind.SELECTION, Kind.MICROSCALED, Kind.COLLECTIVE)

Marks = tuple[bool, ...]
"""One for each operand of a kernel."""


class _Cut(NamedTuple):
    """One way to slice a kernel."""

    axis: Axis | None
    apart: Marks
    """The operands of which each slice uses just its own stretch."""
    repeated: int
    """The bytes that each slice loads again."""


class _Path(NamedTuple):
    ns: float
    start: int
    """The first kernel of its last chain."""
    slices: int
    before: "_Path | None"
    """The path up to that chain."""


class Slicer:
    def __init__(self, budget: Budget) -> None:
        self._budget, self._target = budget, budget.target
        self._bytes_per_ns = min(
            self._target.hbm_bytes_per_ns, budget.cores * DMA_ENGINES * self._target.dma_engine_bytes_per_ns
        )
        self._cuts, self._time, self._slice = cache(self._cuts_of), cache(self._time_of), cache(_slice)

    def slice(self, runs: Sequence[Run], kept_whole: Collection[Tensor]) -> list[Run]:
        between = {run.tensors[operand] for run in runs for operand in run.kernel.written}.difference(kept_whole)
        inner = [tuple(tensor in between for tensor in run.tensors) for run in runs]
        if all(self._fits(*pair, 1) for pair in {(run.kernel, marks) for run, marks in zip(runs, inner, strict=True)}):
            return list(runs)
        places: dict[Tensor, list[int]] = defaultdict(list)
        for place, run in enumerate(runs):
            for tensor in run.tensors:
                places[tensor].append(place)
        sliced: list[Run] = []
        for start, end, slices in self._chains(runs, inner, places):
            written = {run.tensors[operand] for run in runs[start:end] for operand in run.kernel.written}
            local = {t for t in written if t in between and start <= places[t][0] and places[t][-1] < end}
            sliced += self._unrolled(runs[start:end], slices, local) if slices > 1 else runs[start:end]
        return sliced

    def _chains(
        self, runs: Sequence[Run], inner: Sequence[Marks], places: dict[Tensor, list[int]]
    ) -> list[tuple[int, int, int]]:
        """Where each chain starts and ends, and its number of slices. `inner` marks the operands that could stay."""
        changes = [0] * (len(runs) + 1)
        for tensor in {run.tensors[operand] for run in runs for operand in run.kernel.written}:
            changes[places[tensor][0] + 1] += tensor.bytes
            changes[places[tensor][-1] + 1] -= tensor.bytes
        paths = {1: _Path(0, 0, 1, None)}
        uses: dict[Tensor, list[tuple[int, int]]] = defaultdict(list)
        for place, (run, live) in enumerate(zip(runs, accumulate(changes), strict=False)):
            quickest = min(paths.values(), key=lambda path: path.ns)
            border_ns = round_trip_ns(0, self._target) + 2 * live / self._bytes_per_ns
            longer = {}
            for slices in self._cuts(run.kernel):
                path = paths.get(slices)
                if not path or path.ns > quickest.ns + border_ns or not self._continues(path, runs, place, uses):
                    path = _Path(quickest.ns + border_ns, place, slices, quickest)
                longer[slices] = path._replace(ns=path.ns + self._time(run.kernel, inner[place], slices))
            paths = longer
            for operand, tensor in enumerate(run.tensors):
                uses[tensor].append((place, operand))
        chains, end = [], len(runs)
        last: _Path | None = min(paths.values(), key=lambda path: path.ns)
        while last:
            chains.append((last.start, end, last.slices))
            end, last = last.start, last.before
        return chains[::-1]

    def _continues(
        self, path: _Path, runs: Sequence[Run], place: int, uses: dict[Tensor, list[tuple[int, int]]]
    ) -> bool:
        """Whether a kernel can join a chain: in whatever the chain writes, each slice must keep to its own stretch."""
        for operand, tensor in enumerate(runs[place].tensors):
            within = [(runs[earlier].kernel, number) for earlier, number in uses[tensor] if earlier >= path.start]
            within.append((runs[place].kernel, operand))
            shared = len(within) > 1 and any(number in kernel.written for kernel, number in within)
            if shared and not all(self._cuts(kernel)[path.slices].apart[number] for kernel, number in within):
                return False
        return True

    def _unrolled(self, chain: Sequence[Run], slices: int, local: set[Tensor]) -> Iterator[Run]:
        for run in chain:
            apart = self._cuts(run.kernel)[slices].apart
            local -= {tensor for tensor, is_apart in zip(run.tensors, apart, strict=True) if not is_apart}
        for number in range(slices):
            own = {tensor: replace(tensor, size=tensor.size // slices) for tensor in local}
            for run in chain:
                axis, shrunk = self._cuts(run.kernel)[slices].axis, tuple(tensor in local for tensor in run.tensors)
                assert axis is not None
                kernel = self._slice(run.kernel, axis, slices, number, shrunk)
                yield Run(kernel, tuple(own.get(tensor, tensor) for tensor in run.tensors), run.sources)

    def _cuts_of(self, kernel: Kernel) -> dict[int, _Cut]:
        cuts = {1: _Cut(None, (True,) * len(kernel.operands), 0)}
        terms = kernel.stores[-1].index.terms
        axis = max(terms, key=terms.__getitem__, default=None)
        whole_only = kernel.kind in _WHOLE_ONLY or kernel.updates_in_place
        if whole_only or axis is None or axis in kernel.window_axes or axis in kernel.along:
            return cuts
        repeated = 0
        for operand, references in zip(kernel.operands, kernel.references, strict=True):
            if all(axis not in each.index.terms for each in references):
                repeated += operand.size * operand.dtype.bytes
            elif operand.packable:
                return cuts
        for slices in range(2, SLICES_MAX + 1):
            if axis.extent % slices == 0:
                apart = tuple(_is_apart(kernel, operand, axis, slices) for operand in range(len(kernel.operands)))
                cuts[slices] = _Cut(axis, apart, repeated)
        return cuts

    def _fits(self, kernel: Kernel, inner: Marks, slices: int) -> bool:
        sizes = [size / (FILLED * PARTITIONS * self._budget.cores * slices) for size in compress(_bytes(kernel), inner)]
        return max(sizes, default=0) <= HOME_BYTES_MAX and sum(sizes) <= self._budget.sbuf_bytes - WORKING_BYTES_MIN

    def _time_of(self, kernel: Kernel, inner: Marks, slices: int) -> float:
        """Very roughly."""
        sizes = _bytes(kernel)
        moved = sum(sizes) + (slices - 1) * self._cuts(kernel)[slices].repeated
        if self._fits(kernel, inner, slices):
            moved -= sum(compress(sizes, inner))
        results = volume(extents(kernel.axes))
        work = Cost(vector_ns=pass_ns(results // PARTITIONS, self._target))
        for op, args, _ in kernel.values:
            if isinstance(op, Reduction) and len(args) == 2:
                terms = math.prod(axis.extent for axis in {*op.over, *op.kept})
                work = work.plus(Cost(tensor_ns=terms / PARTITIONS**2 / self._target.tensor_ghz))
        times = moved / self._bytes_per_ns, max(work.tensor_ns, work.vector_ns) / self._budget.cores
        return max(times) + UNHIDDEN * min(times) + slices * KERNEL_NS


def _bytes(kernel: Kernel) -> list[int]:
    """What a kernel touches of each operand."""
    return [
        min(operand.size, sum(volume(extents(each.index.terms)) for each in references)) * operand.dtype.bytes
        for operand, references in zip(kernel.operands, kernel.references, strict=True)
    ]


def _is_apart(kernel: Kernel, operand: int, axis: Axis, slices: int) -> bool:
    length, size = axis.extent // slices, kernel.operands[operand].size
    first = {axis: Affine.of(Axis("within", length))}
    for reference in kernel.references[operand]:
        step = length * reference.index.terms.get(axis, 0)
        if step * slices != size or reference.index.substitute(first).bounds()[1] >= step:
            return False
    return True


def _slice(kernel: Kernel, axis: Axis, slices: int, number: int, shrunk: Marks) -> Kernel:
    """The operands marked in `shrunk` hold only this slice."""
    length = axis.extent // slices
    kernel = kernel.substitute({axis: Affine.of(Axis("within", length)) + number * length})
    for place in [place for place, is_shrunk in enumerate(shrunk) if is_shrunk]:
        operand = kernel.operands[place]
        size = operand.size // slices
        changes = {each: (each.index + -number * size, 0) for each in kernel.references[place]}
        kernel = kernel.with_operand(place, operand._replace(size=size), changes)
    return merge_axes(kernel)
