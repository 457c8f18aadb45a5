"""Cuts a chain of kernels into slices of its batch, or of its rows, which run one after another."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ranvier.base.affine import ceil_div
from ranvier.kernel.canonical import merge_axes
from ranvier.kernel.ir import Axis, Kernel
from ranvier.kernel.slices import WHOLE_ONLY, Marks, sliced, turn_length
from ranvier.kernel.steps import Run, Strand, Tensor

SLICES_MAX = 32


class Cut(NamedTuple):
    """One way to slice a kernel."""

    axis: Axis | None
    steps: tuple[int, ...]
    """For each operand, the length of the stretches that one slice has to itself, or 0 if they are not its own."""
    repeated: int
    """The bytes that each slice loads again."""


class Chain(NamedTuple):
    start: int
    end: int
    slices: int
    in_strands: bool = False
    """Whether two slices run at once."""
    halved: bool = False
    """Whether an odd number of slices is joined into two, of which the first is one longer."""

    @property
    def parts(self) -> list[range]:
        """The slices that run as one."""
        if self.halved:
            return [range(ceil_div(self.slices, 2)), range(ceil_div(self.slices, 2), self.slices)]
        return [range(number, number + 1) for number in range(self.slices)]


class Slicer:
    def __init__(self, runs: Sequence[Run], kept_whole: Collection[Tensor]) -> None:
        self.runs = runs
        self._between = {tensor for run in runs for tensor in run.written}.difference(kept_whole)
        self.inner = [tuple(tensor in self._between for tensor in run.tensors) for run in runs]
        """For each kernel, the operands that could stay in SBUF."""
        self.uses: dict[Tensor, list[tuple[int, int]]] = defaultdict(list)
        """The place of each kernel that uses a tensor, and which of its operands that is."""
        for place, run in enumerate(runs):
            for operand, tensor in enumerate(run.tensors):
                self.uses[tensor].append((place, operand))
        self.cuts, self.slice = cache(_cuts), cache(_slice)
        self.borders: set[int] = set()
        """The kernels that only fill the border of a new tensor. They run whole, ahead of any chain around them."""
        for place, run in enumerate(runs):
            if not run.kernel.skeleton.loads and not any(
                any(cut.steps) for cut in self.cuts(run.kernel).values() if cut.axis
            ):
                earlier = (at for tensor in run.tensors for at, _ in self.uses[tensor] if at < place)
                self.borders.update([place] if self.borders.issuperset(earlier) else ())

    def continues(self, start: int, place: int, slices: int) -> bool:
        """Whether a kernel can join a chain: in what the chain writes, each slice must keep to its own stretches."""
        if place in self.borders:
            return True
        if slices not in self.cuts(self.runs[place].kernel):
            return False
        for tensor in self.runs[place].tensors:
            if len(uses := self.uses[tensor]) == 1 or tensor.recipe:
                continue
            within = [
                (self.runs[at].kernel, number) for at, number in uses if start <= at <= place and at not in self.borders
            ]
            shared = len(within) > 1 and any(number in kernel.written for kernel, number in within)
            steps = {self.cuts(kernel)[slices].steps[number] for kernel, number in within} if shared else {1}
            if len(steps) > 1 or 0 in steps:
                return False
        return True

    def end_of_chain(self, start: int, limit: int, slices: int) -> int:
        return next((place for place in range(start, limit) if not self.continues(start, place, slices)), limit)

    def sliced(self, chain: Chain) -> list[int]:
        return [place for place in range(chain.start, chain.end) if place not in self.borders]

    def local(self, chain: Chain) -> set[Tensor]:
        """The tensors of which each slice has one of its own."""
        places = self.sliced(chain)
        within = set(places)

        def is_local(tensor: Tensor) -> bool:
            uses = self.uses[tensor]
            return all(
                at in within and self.cuts(self.runs[at].kernel)[chain.slices].steps[number] for at, number in uses
            )

        return set(
            filter(is_local, self._between.intersection(tensor for at in places for tensor in self.runs[at].written))
        )

    def unrolled(self, chain: Chain) -> Iterator[Run]:
        start, end, slices, in_strands, _ = chain
        if slices == 1:
            yield from self.runs[start:end]
            return
        yield from (self.runs[place] for place in range(start, end) if place in self.borders)
        runs, local = [self.runs[place] for place in self.sliced(chain)], self.local(chain)
        cuts = [self.cuts(run.kernel)[slices] for run in runs]
        for number, part in enumerate(chain.parts):
            own = {tensor: replace(tensor, size=tensor.size // slices * len(part)) for tensor in local}
            strand = Strand(start, follows=number % 2 == 1) if in_strands else None
            for run, cut in zip(runs, cuts, strict=True):
                assert cut.axis is not None
                shrunk = tuple(tensor in local for tensor in run.tensors)
                kernel = self.slice(run.kernel, cut.axis, slices, part, shrunk)
                yield Run(kernel, tuple(own.get(tensor, tensor) for tensor in run.tensors), run.sources, strand)


def _cuts(kernel: Kernel) -> dict[int, Cut]:
    cuts = {1: Cut(None, tuple(operand.size for operand in kernel.operands), 0)}
    axis = _sliced_axis(kernel)
    whole_only = kernel.kind in WHOLE_ONLY or kernel.updates_in_place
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
            steps = tuple(turn_length(kernel, operand, axis, slices) for operand in range(len(kernel.operands)))
            cuts[slices] = Cut(axis, steps, repeated)
    return cuts


def _sliced_axis(kernel: Kernel) -> Axis | None:
    """The result's outermost, unless that only moves within the outermost of an input, as after a transposition."""
    stored = kernel.stores[-1].index.terms
    axis = max(stored, key=stored.__getitem__, default=None)
    pairs = zip(kernel.operands, kernel.references, strict=True)
    largest, references = max(pairs, key=lambda pair: 0 if pair[0].packable else pair[0].size)
    if references and largest.size > kernel.operands[kernel.stores[-1].operand].size:
        loaded = references[0].index.terms
        outermost = max(loaded, key=loaded.__getitem__, default=None)
        if axis in loaded and outermost in stored:
            return outermost
    return axis


def _slice(kernel: Kernel, axis: Axis, slices: int, part: range, shrunk: Marks) -> Kernel:
    return merge_axes(sliced(kernel, axis, slices, part, shrunk))
