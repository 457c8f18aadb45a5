"""Shares each kernel between two cores, which run the same instructions on different halves of one axis.

Where a tensor's writer and reader take the same half, the cores never meet. Elsewhere they exchange their halves, or
wait at a barrier. A beam search along the kernels weighs those meetings against the time of each split.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ranvier.base.affine import Affine
from ranvier.kernel.canonical import merge_axes
from ranvier.kernel.ir import Axis, Halo, Index, Kernel, Kind, Load, Op, Value
from ranvier.kernel.steps import Run, Tensor
from ranvier.place.digits import cut_at_rows, halve, in_hbm, own_half
from ranvier.place.memory import is_seated
from ranvier.schedule.cost import barrier_ns, exchange_ns, round_trip_ns
from ranvier.schedule.plan import Budget

LOADED_TWICE = 3
"""The weight given to the time for which a weight that both cores load holds HBM, which all else must share."""


class Split(NamedTuple):
    """The cores take turns along `axis`, `length` places at a time."""

    axis: Axis
    length: int


class Share(NamedTuple):
    """What one core touches of a tensor."""

    half: int
    """The stride of the digit that tells its own half, or 0 if it touches more."""
    split: bool
    can_be_whole: bool
    """Whether it could work on a whole copy in each core's SBUF."""


class Option(NamedTuple):
    parts: tuple[Kernel, ...]
    """One core's share, and then what an odd extent leaves over."""
    ns: int
    shares: tuple[Share, ...]


class _Path(NamedTuple):
    ns: float
    option: Option | None
    before: "_Path | None"
    halves: dict[Tensor, Share]
    """How each tensor that is still needed was written."""


_ON_BOTH = Share(0, split=False, can_be_whole=True)


class Splitter:
    def __init__(self, budget: Budget, cost: Callable[[Kernel], float]) -> None:
        self._target, self._cost = budget.target, cost
        self._option, self._options = cache(self._option_of), cache(self._options_of)

    def split(self, runs: Sequence[Run]) -> list[Run]:
        halves: dict[Tensor, set[int]] = defaultdict(set)
        for run in runs:
            for option in self._options(run.kernel, ()):
                for tensor, share in zip(run.tensors, option.shares, strict=True):
                    if share.half and not tensor.recipe:
                        halves[tensor].add(share.half)
        last = {tensor: place for place, run in enumerate(runs) for tensor in run.tensors}
        paths = [_Path(0, None, None, {})]
        for place, run in enumerate(runs):
            hints = tuple(
                (operand, low) for operand, tensor in enumerate(run.tensors) for low in sorted(halves[tensor])
            )
            done = [tensor for tensor in run.tensors if last[tensor] == place]
            paths = [self._extend(paths, run, option, done) for option in self._options(run.kernel, hints)]
        chosen = []
        path: _Path | None = min(paths, key=lambda path: path.ns)
        while path and path.option:
            chosen.append(path.option)
            path = path.before
        return [
            replace(run, kernel=part) for run, option in zip(runs, chosen[::-1], strict=True) for part in option.parts
        ]

    def _extend(self, paths: Sequence[_Path], run: Run, option: Option, done: Sequence[Tensor]) -> _Path:
        """The quickest path that ends with `option`."""

        def meetings(path: _Path) -> Iterator[tuple[Tensor, float]]:
            for tensor, operand, share in zip(run.tensors, run.kernel.operands, option.shares, strict=True):
                written = path.halves.get(tensor)
                if written and not (share.half and share.half == written.half):
                    if not operand.home:
                        yield tensor, barrier_ns(self._target)
                    elif not (written.can_be_whole and share.can_be_whole):
                        yield tensor, barrier_ns(self._target) + round_trip_ns(tensor.bytes // 2, self._target)
                    elif written.split:
                        yield tensor, exchange_ns(tensor.bytes // 2, self._target)

        times = [path.ns + round(sum(ns for _, ns in meetings(path))) for path in paths]
        best = paths[times.index(min(times))]
        halves = best.halves | {tensor: _ON_BOTH for tensor, _ in meetings(best)}
        halves |= {run.tensors[operand]: option.shares[operand] for operand in run.kernel.written}
        for tensor in done:
            halves.pop(tensor, None)
        return _Path(min(times) + option.ns, option, best, halves)

    def _options_of(self, kernel: Kernel, hints: tuple[tuple[int, int], ...]) -> list[Option]:
        """Each hint is an operand, and a digit by which some other kernel could halve it."""
        if kernel.kind is Kind.COLLECTIVE:
            return [Option((replace(kernel, replicated=True),), 0, (_ON_BOTH,) * len(kernel.operands))]
        axes = [axis for axis in kernel.axes if axis not in kernel.along]
        splits = [Split(axis, axis.extent // 2) for axis in axes]
        for operand, low in hints:
            for axis, stride in kernel.references[operand][0].index.terms.items():
                divides = stride > 0 and low % stride == 0 and axis.extent % (2 * low // stride) == 0
                if divides and axis in axes and axis not in kernel.window_axes:
                    splits.append(Split(axis, low // stride))
        return [self._option(kernel, split) for split in dict.fromkeys([*splits, None])]

    def _option_of(self, kernel: Kernel, split: Split | None) -> Option:
        mine = _one_core(kernel, split) if split else replace(kernel, replicated=True)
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
        if ns == math.inf:
            ns = self._cost(replace(mine, operands=tuple(operand._replace(home=0) for operand in mine.operands)))
        twice = sum(
            operand.size * operand.dtype.bytes
            for operand, references in zip(mine.operands, mine.references, strict=True)
            if operand.packable and not references[0].core_step
        )
        ns += LOADED_TWICE * twice / self._target.hbm_bytes_per_ns
        if split is None or split.axis.extent % 2 == 0:
            return Option((mine,), round(ns), tuple(shares))
        last = merge_axes(kernel.substitute({split.axis: Affine(split.axis.extent - 1)}))
        longest = max(
            (axis for axis in last.axes if axis not in last.along),
            key=lambda a: (a.extent % 2 == 0, a.extent),
            default=None,
        )
        rest = self._option(last, None)
        if longest:
            rest = min(rest, self._option(last, Split(longest, longest.extent // 2)), key=lambda option: option.ns)
        return Option((mine, *rest.parts), round(ns + rest.ns + barrier_ns(self._target)), tuple(shares))


def _one_core(kernel: Kernel, split: Split) -> Kernel:
    """One core's share. The last place of an odd axis is left out."""
    axis, length = split

    def step(index: Affine) -> int:
        return index.terms.get(axis, 0) * length

    def shifted(op: Op) -> Op:
        if isinstance(op, Load | Index):
            return replace(op, core_step=step(op.index))
        if isinstance(op, Halo):
            return replace(op, core_steps=tuple(step(position) for _, position in op.positions))
        return op

    values = tuple(Value(shifted(op), args, dtype) for op, args, dtype in kernel.values)
    stores = tuple(store._replace(core_step=step(store.index)) for store in kernel.stores)
    turns, within = Axis("turn", axis.extent // (2 * length)), Axis("within", length)
    share = Affine.of(turns, 2 * length) + Affine.of(within)
    return merge_axes(replace(kernel, values=values, stores=stores).substitute({axis: share}))
