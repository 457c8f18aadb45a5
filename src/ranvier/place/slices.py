"""Cuts a chain of kernels into slices of its batch, or of its rows, which run one after another."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ranvier.base.affine import Affine
from ranvier.kernel.canonical import merge_axes
from ranvier.kernel.ir import Axis, Kernel, Kind
from ranvier.kernel.steps import Run, Strand, Tensor

SLICES_MAX = 32

_WHOLE_ONLY = (Kind.GATHER, Kind.SCATTER, Kind.SELECTION, Kind.MICROSCALED, Kind.COLLECTIVE)

Marks = tuple[bool, ...]
"""One for each operand of a kernel."""


class Cut(NamedTuple):
    """One way to slice a kernel."""

    axis: Axis | None
    apart: Marks
    """The operands of which each slice uses just its own stretch."""
    repeated: int
    """The bytes that each slice loads again."""


class Chain(NamedTuple):
    start: int
    end: int
    slices: int
    in_strands: bool = False
    """Whether two slices run at once."""


class Slicer:
    def __init__(self, runs: Sequence[Run], kept_whole: Collection[Tensor]) -> None:
        self.runs = runs
        self._between = {run.tensors[operand] for run in runs for operand in run.kernel.written}.difference(kept_whole)
        self.inner = [tuple(tensor in self._between for tensor in run.tensors) for run in runs]
        """For each kernel, the operands that could stay in SBUF."""
        self.uses: dict[Tensor, list[tuple[int, int]]] = defaultdict(list)
        """The place of each kernel that uses a tensor, and which of its operands that is."""
        for place, run in enumerate(runs):
            for operand, tensor in enumerate(run.tensors):
                self.uses[tensor].append((place, operand))
        self.cuts, self.slice = cache(_cuts), cache(_slice)

    def continues(self, start: int, place: int, slices: int) -> bool:
        """Whether a kernel can join a chain: in whatever the chain writes, each slice must keep to its own stretch."""
        if slices not in self.cuts(self.runs[place].kernel):
            return False
        for tensor in self.runs[place].tensors:
            if len(uses := self.uses[tensor]) == 1 or tensor.recipe:
                continue
            within = [(self.runs[at].kernel, number) for at, number in uses if start <= at <= place]
            shared = len(within) > 1 and any(number in kernel.written for kernel, number in within)
            if shared and not all(self.cuts(kernel)[slices].apart[number] for kernel, number in within):
                return False
        return True

    def end_of_chain(self, start: int, limit: int, slices: int) -> int:
        return next((place for place in range(start, limit) if not self.continues(start, place, slices)), limit)

    def unrolled(self, chain: Chain) -> Iterator[Run]:
        start, end, slices, in_strands = chain
        runs = self.runs[start:end]
        if slices == 1:
            yield from runs
            return
        written = {run.tensors[operand] for run in runs for operand in run.kernel.written} & self._between
        local = {tensor for tensor in written if start <= self.uses[tensor][0][0] and self.uses[tensor][-1][0] < end}
        cuts = [self.cuts(run.kernel)[slices] for run in runs]
        for run, cut in zip(runs, cuts, strict=True):
            local -= {tensor for tensor, is_apart in zip(run.tensors, cut.apart, strict=True) if not is_apart}
        for number in range(slices):
            own = {tensor: replace(tensor, size=tensor.size // slices) for tensor in local}
            strand = Strand(start, follows=number % 2 == 1) if in_strands else None
            for run, cut in zip(runs, cuts, strict=True):
                assert cut.axis is not None
                shrunk = tuple(tensor in local for tensor in run.tensors)
                kernel = self.slice(run.kernel, cut.axis, slices, number, shrunk)
                yield Run(kernel, tuple(own.get(tensor, tensor) for tensor in run.tensors), run.sources, strand)


def _cuts(kernel: Kernel) -> dict[int, Cut]:
    cuts = {1: Cut(None, (True,) * len(kernel.operands), 0)}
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
            cuts[slices] = Cut(axis, apart, repeated)
    return cuts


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
