"""Shares each kernel between two cores, which run the same instructions on different halves of one axis.

Where a tensor's writer and reader take the same half, the cores never meet. Elsewhere they exchange their halves, or
wait at a barrier. A beam search along the kernels weighs those meetings against the time of each split.

Splitting the rows needs the fewest meetings, but then each core needs all the weights. Those stream in beside the
kernels, so the search is made at a few prices for that stream, and the split whose slower side is quickest wins.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ranvier.base.affine import Affine
from ranvier.kernel.canonical import merge_axes
from ranvier.kernel.ir import Axis, Halo, Index, Kernel, Kind, Load, Op, Value
from ranvier.kernel.steps import Run, Tensor
from ranvier.place.digits import Half, cut_at_rows, halve, in_hbm, own_half
from ranvier.place.instances import from_the_start
from ranvier.place.memory import is_seated
from ranvier.schedule.choose import sketch_ns
from ranvier.schedule.cost import barrier_ns, meeting_ns
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import extents, volume
from ranvier.target import DMA_ENGINES, PARTITIONS

STREAM_PRICES = (0.1, 0.5, 2)
WAITING = 1.3
"""How much longer small kernels take than their sketches say, since each engine waits for the one before."""
SMALL_KERNEL_NS = 20_000
"""Only a shorter kernel may be better left whole, or split unevenly, to save a meeting."""
FINE_RUN_BYTES, FINE_RUNS_MIN = 32, 256
OVERLAP = 4
"""The power of the norm by which the times of the kernels and of the stream combine."""


class Split(NamedTuple):
    """The cores take turns along `axis`, `length` places at a time."""

    axis: Axis
    length: int
    overlapped: bool = False


class Share(NamedTuple):
    """What one core touches of a tensor."""

    half: Half | None
    """None if it touches more."""
    split: bool
    can_be_whole: bool
    """Whether it could work on a whole copy in each core's SBUF."""


class Option(NamedTuple):
    parts: tuple[Kernel, ...]
    """One core's share, and then what an odd extent leaves over."""
    ns: float
    stream_ns: int
    """For each core to get the weights that are loaded ahead."""
    shares: tuple[Share, ...]


class _Path(NamedTuple):
    ns: float
    option: Option | None
    before: "_Path | None"
    halves: dict[Tensor, Share]
    """How each tensor that is still needed was written."""


_ON_BOTH = Share(None, split=False, can_be_whole=True)


class Splitter:
    def __init__(self, budget: Budget) -> None:
        self._budget, self._target, self._cost = budget, budget.target, cache(self._cost_of)
        self._option, self._options = cache(self._option_of), cache(self._options_of)

    def _cost_of(self, kernel: Kernel) -> float:
        moved, starts = from_the_start(kernel)
        return self._cost(moved) if any(starts) else sketch_ns(kernel, self._budget)

    def split(self, runs: Sequence[Run], *, may_overlap: bool) -> list[Run]:
        steps: dict[Tensor, set[int]] = defaultdict(set)
        for run in runs:
            for option in self._options(run.kernel, (), False):
                for tensor, share in zip(run.tensors, option.shares, strict=True):
                    if share.half and not tensor.recipe:
                        steps[tensor].add(share.half.step)
        options = []
        for run in runs:
            hints = tuple(
                (operand, step) for operand, tensor in enumerate(run.tensors) for step in sorted(steps[tensor])
            )
            options.append(self._options(run.kernel, hints, may_overlap))
        tried = []
        for price in STREAM_PRICES:
            priced_ns, chosen = self._search(runs, options, price)
            stream_ns = sum(option.stream_ns for option in chosen)
            kernels_ns = WAITING * (priced_ns - price * stream_ns)
            tried.append((kernels_ns**OVERLAP + stream_ns**OVERLAP, chosen))
            if 2 * stream_ns < kernels_ns:
                break
        _, chosen = min(tried, key=lambda pair: pair[0])
        return [run.with_kernel(part) for run, option in zip(runs, chosen, strict=True) for part in option.parts]

    def _search(self, runs: Sequence[Run], options: Sequence[list[Option]], price: float) -> tuple[float, list[Option]]:
        last = {tensor: place for place, run in enumerate(runs) for tensor in run.tensors}
        paths = [_Path(0, None, None, {})]
        for place, run in enumerate(runs):
            done = [tensor for tensor in run.tensors if last[tensor] == place]
            paths = [self._extend(paths, run, option, done, price) for option in options[place]]
        quickest = min(paths, key=lambda path: path.ns)
        chosen = []
        path: _Path | None = quickest
        while path and path.option:
            chosen.append(path.option)
            path = path.before
        return quickest.ns, chosen[::-1]

    def _extend(self, paths: Sequence[_Path], run: Run, option: Option, done: Sequence[Tensor], price: float) -> _Path:
        """The quickest path that ends with `option`."""

        operands = list(zip(run.tensors, run.kernel.operands, option.shares, strict=True))

        def meetings(path: _Path) -> Iterator[tuple[Tensor, float]]:
            for tensor, operand, share in operands:
                written = path.halves.get(tensor)
                if written and not (share.half and share.half == written.half):
                    if not operand.home:
                        yield tensor, barrier_ns(self._target)
                    elif not (written.can_be_whole and share.can_be_whole):
                        yield tensor, barrier_ns(self._target) + 2 * meeting_ns(tensor.bytes // 2, self._target)
                    elif written.split:
                        yield tensor, meeting_ns(tensor.bytes // 2, self._target)

        best, best_ns = paths[0], math.inf
        met: list[tuple[Tensor, float]] = []
        for path in paths:
            if path is paths[0] or path.ns < best_ns:  # Meetings only add.
                found = list(meetings(path))
                if (ns := path.ns + round(sum([ns for _, ns in found]))) < best_ns or path is paths[0]:
                    best, best_ns, met = path, ns, found
        halves = best.halves | {tensor: _ON_BOTH for tensor, _ in met}
        halves |= {run.tensors[operand]: option.shares[operand] for operand in run.kernel.written}
        for tensor in done:
            halves.pop(tensor, None)
        return _Path(best_ns + option.ns + round(price * option.stream_ns), option, best, halves)

    def _options_of(self, kernel: Kernel, hints: tuple[tuple[int, int], ...], may_overlap: bool) -> list[Option]:
        """Each hint is an operand, and a digit by which some other kernel could halve it."""
        if kernel.kind is Kind.COLLECTIVE:
            return [Option((kernel.changed(replicated=True),), 0, 0, (_ON_BOTH,) * len(kernel.operands))]
        axes = [axis for axis in kernel.axes if axis not in kernel.along]
        splits = [Split(axis, axis.extent // 2) for axis in axes]
        for operand, low in hints:
            for axis, stride in kernel.references[operand][0].index.terms.items():
                divides = stride > 0 and low % stride == 0 and axis.extent % (2 * low // stride) == 0
                if divides and axis in axes and axis not in kernel.window_axes:
                    splits.append(Split(axis, low // stride))
        splits = [split for split in splits if not _alternates_finely(kernel, split)] or splits
        options = [self._option(kernel, split) for split in dict.fromkeys(splits) if split.axis.extent % 2 == 0]
        if kernel.updates_in_place:  # Neither core may read what the other overwrites.
            return options
        if min((option.ns for option in options), default=math.inf) == math.inf or options[0].ns < SMALL_KERNEL_NS:
            uneven = [split for split in dict.fromkeys(splits) if split.axis.extent % 2]
            options += [self._option(kernel, split) for split in (*uneven, None)]
        if may_overlap and all(kernel.operands[operand].home for operand in kernel.written):
            odd = [axis for axis in axes if axis.extent % 2 and axis.extent > 1]
            options += [self._option(kernel, Split(axis, axis.extent // 2, overlapped=True)) for axis in odd]
        return [option for option in options if option.ns < math.inf] or options

    def _option_of(self, kernel: Kernel, split: Split | None) -> Option:
        mine = _one_core(kernel, split) if split else kernel.changed(replicated=True)
        shares, local = [], mine
        whole = cut_at_rows(mine)
        for number, operand in enumerate(mine.operands):
            share = Share(own_half(mine, number), split is not None, bool(operand.home) and is_seated(whole, number))
            shares.append(share)
            if operand.home and share.half:
                local = halve(local, number, share.half)
            elif operand.home and not share.can_be_whole:
                local = in_hbm(local, number)
        ns = self._cost(cut_at_rows(merge_axes(local)))
        if mine.overlapped and not all(local.operands[operand].home for operand in mine.written):
            ns = math.inf
        elif ns == math.inf and not mine.overlapped:
            ns = self._cost(mine.with_operands(operand._replace(home=0) for operand in mine.operands))
        ns, stream_ns = round(ns, 0), round(self._stream_ns(mine))
        if split is None or split.overlapped or split.axis.extent % 2 == 0:
            return Option((mine,), ns, stream_ns, tuple(shares))
        last = merge_axes(kernel.substitute({split.axis: Affine(split.axis.extent - 1)}))
        longest = max(
            (axis for axis in last.axes if axis not in last.along),
            key=lambda a: (a.extent % 2 == 0, a.extent),
            default=None,
        )
        rest = self._option(last, None)
        if longest:
            rest = min(rest, self._option(last, Split(longest, longest.extent // 2)), key=lambda option: option.ns)
        ns += rest.ns + barrier_ns(self._target)
        return Option((mine, *rest.parts), ns, stream_ns + rest.stream_ns, tuple(shares))

    def _stream_ns(self, kernel: Kernel) -> float:
        """A larger weight is loaded by its kernel, whose own time includes that."""
        total = 0
        for operand, references in zip(kernel.operands, kernel.references, strict=True):
            size = volume(extents(references[0].index.terms)) * operand.dtype.bytes
            if operand.packable and size <= PARTITIONS * self._budget.fetch_bytes:
                total += size
        return total / (DMA_ENGINES * self._target.dma_engine_bytes_per_ns)


def _alternates_finely(kernel: Kernel, split: Split) -> bool:
    """Whether the cores would exchange a home in many runs of a few bytes."""
    for store in kernel.stores:
        operand, run = kernel.operands[store.operand], store.index.terms.get(split.axis, 0) * split.length
        if 0 < run * operand.dtype.bytes < FINE_RUN_BYTES and operand.home >= FINE_RUNS_MIN * run:
            return True
    return False


def _one_core(kernel: Kernel, split: Split) -> Kernel:
    """One core's share. Unless the shares overlap, the last place of an odd axis is left out."""
    axis, length, overlapped = split

    def step(index: Affine) -> int:
        return index.terms.get(axis, 0) * length

    def shifted(op: Op) -> Op:
        if isinstance(op, Load):
            return Load(op.operand, op.index, op.pitch, step(op.index))
        if isinstance(op, Index):
            return Index(op.index, step(op.index))
        if isinstance(op, Halo):
            return replace(op, core_steps=tuple(step(position) for _, position in op.positions))
        return op

    values = list(kernel.values)
    for number in kernel.skeleton.indexed:
        op, args, dtype = values[number]
        values[number] = Value(shifted(op), args, dtype)
    stores = tuple(store._replace(core_step=step(store.index)) for store in kernel.stores)
    turns, within = Axis("turn", axis.extent // (2 * length)), Axis("within", length)
    share = Affine.of(Axis("within", length + 1)) if overlapped else Affine.of(turns, 2 * length) + Affine.of(within)
    return merge_axes(
        kernel.changed(values=tuple(values), stores=stores, overlapped=overlapped).substitute({axis: share})
    )
