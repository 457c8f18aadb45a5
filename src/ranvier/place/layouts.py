"""Chooses the order in which each intermediate tensor lies, and whether it should be in SBUF.

One walk goes from the last tensor to the first. Each layout is priced by the kernels that use it, given the layouts
already chosen; those still to come count as being whatever suits their kernel. A few alternatives are carried along,
since a change of layout may cost once and then gain in every layer.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from ranvier.base.affine import ceil_div
from ranvier.kernel.canonical import merge_axes
from ranvier.kernel.fuse import INTERLEAVED_BYTES
from ranvier.kernel.ir import Axes, Axis, Kernel, Kind, Operand, Reduction, Reference, Store, by_kernel
from ranvier.kernel.steps import Run, Tensor
from ranvier.place.digits import Digit, Front, cut_at_rows, digits_of, reorder, row_length
from ranvier.place.memory import HOME_BYTES_MAX
from ranvier.schedule.cost import round_trip_ns
from ranvier.schedule.plan import Budget
from ranvier.target import PARTITIONS

ALTERNATIVES = 3
CLOSE = 0.5
"""A layout is worth carrying along if it adds less than this share to the time of the kernels that use it."""
NOISE = 0.015
"""An image in HBM keeps its order unless another saves this share of the time, since a sketch ignores its blocks."""
SPILL_RISK = 0.05
"""How likely a large tensor is to lose its home to attention's scores, and lie in HBM in an order chosen for SBUF."""
VALUES_MAX = 36
OPERANDS_MAX = 5
AXES_TRIED = 3
FRONTS_TRIED = 2
SHARED = 3
WORTH_CHANGING = 0.97
WIDELY_USED = 6
"""A tensor with more users, such as a mask, is settled first and for good."""


class Layout(NamedTuple):
    front: Front = ()
    on_chip: bool = False


Choices = tuple[Layout | None, ...]
"""For each operand of a kernel, its layout, or None while that is open."""
Uses = tuple[tuple[Kernel, Choices, int], ...]
"""Each kernel that uses a tensor, and which of its operands that is."""


class _Offer(NamedTuple):
    layout: Layout
    ns: float


class _Walk(NamedTuple):
    ns: float
    recent: dict[Tensor, Layout]
    """The chosen layouts that still bear on an open one."""
    choice: Layout
    before: "_Walk | None"


class Layouts:
    def __init__(self, budget: Budget, cost: Callable[[Kernel], float]) -> None:
        self._budget, self._cost = budget, cost
        self._room_bytes = budget.cores * PARTITIONS * HOME_BYTES_MAX
        self._reordered, self._merged, self._laid = cache(self._reorder), cache(self._merge), cache(self._lay)
        self._time, self._wishes = cache(self._time_of), cache(self._wishes_of)
        self._offers, self._reconsidered = cache(self._offers_for), cache(self._reconsider)

    def choose(self, runs: Sequence[Run], row_major: Collection[Tensor], in_hbm: Collection[Tensor]) -> list[Run]:
        users: dict[Tensor, list[tuple[Run, int]]] = defaultdict(list)
        for run in runs:
            for operand, tensor in enumerate(run.tensors):
                users[tensor].append((run, operand))
        written = (run.tensors[store.operand] for run in reversed(runs) for store in reversed(run.kernel.stores))
        unlaid = dict.fromkeys(tensor for tensor in written if tensor not in row_major)
        widely_used_first = sorted(unlaid, key=lambda tensor: len(users[tensor]) <= WIDELY_USED)
        order = {tensor: turn for turn, tensor in enumerate(widely_used_first)}
        last_turns = {id(run): max(order.get(tensor, 0) for tensor in run.tensors) for run in runs}
        expiry = {tensor: max(last_turns[id(run)] for run, _ in users[tensor]) for tensor in order}

        def choices(run: Run, chosen: Mapping[Tensor, Layout]) -> Choices:
            return tuple(chosen.get(tensor) if tensor in order else Layout() for tensor in run.tensors)

        walks = [_Walk(0, {}, Layout(), None)]
        for tensor, turn in order.items():
            longer = []
            if any(_is_intricate(run.kernel) for run, _ in users[tensor]):
                walks = walks[:1]
            for walk in walks:
                uses = tuple((run.kernel, choices(run, walk.recent), operand) for run, operand in users[tensor])
                for layout, ns in self._offers(uses, tensor not in in_hbm):
                    recent = {
                        each: old for each, old in (*walk.recent.items(), (tensor, layout)) if expiry[each] > turn
                    }
                    longer.append(_Walk(walk.ns + ns, recent, layout, walk))
            walks = _most_promising(longer)[: 1 if len(users[tensor]) > WIDELY_USED else ALTERNATIVES]
        chosen: dict[Tensor, Layout] = {}
        walk = walks[0]
        for tensor in reversed(order):
            assert walk.before
            chosen[tensor], walk = walk.choice, walk.before
        for tensor in order:
            unsliced = len({run.sources for run, _ in users[tensor]})
            is_shared = len(users[tensor]) >= SHARED and unsliced <= WIDELY_USED
            if is_shared and not any(_is_intricate(run.kernel) for run, _ in users[tensor]):
                others = {each: chosen[each] for run, _ in users[tensor] for each in run.tensors if each in chosen}
                del others[tensor]
                uses = tuple((run.kernel, choices(run, others), operand) for run, operand in users[tensor])
                chosen[tensor] = self._reconsidered(uses, chosen[tensor], tensor not in in_hbm)
        return [run.with_kernel(self._laid(run.kernel, choices(run, chosen))) for run in runs]

    def _reconsider(self, uses: Uses, first: Layout, may_be_on_chip: bool) -> Layout:
        """A tensor's layout was chosen as if its writer could give any. Now the writer's own operands are settled."""
        second = self._offers(uses, may_be_on_chip)[0].layout
        return second if self._total_ns(uses, second) < WORTH_CHANGING * self._total_ns(uses, first) else first

    def _total_ns(self, uses: Uses, layout: Layout) -> float:
        return sum(self._time(kernel, (*some[:at], layout, *some[at + 1 :])) for kernel, some, at in uses)

    def _offers_for(self, uses: Uses, may_be_on_chip: bool) -> list[_Offer]:
        """The layouts worth trying for one tensor, and the time that each adds.

        Sliding windows leave little choice, and intricate kernels are slow to price, so there only the best counts.
        """
        if may_be_on_chip and (layout := self._as_its_siblings(uses)):
            return [_Offer(layout, 0)]
        fronts = dict.fromkeys([(), *(front for use in uses for front in self._wishes(*use))])
        has_windows = any(kernel.kind in (Kind.CONVOLUTION, Kind.POOL) for kernel, _, _ in uses)
        only_best = has_windows or any(_is_intricate(kernel) for kernel, _, _ in uses)
        if any(_is_intricate(kernel) for kernel, _, _ in uses):
            fronts = dict.fromkeys([(), *list(fronts)[-FRONTS_TRIED:]])
        tensor = uses[0][0].operands[uses[0][2]]
        is_large = 2 * tensor.size * tensor.dtype.bytes >= self._room_bytes
        is_at_risk = is_large and any(kernel.kind is Kind.ATTENTION for kernel, _, _ in uses)
        before = sum(min(self._time(kernel, choices), sys.maxsize) for kernel, choices, _ in uses)
        offers: dict[float, Layout] = {}
        for front in reversed(fronts):
            for layout in self._homes(tensor, front, may_be_on_chip):
                ns: float = 0 if layout.on_chip else round(round_trip_ns(0, self._budget.target))
                if has_windows and front and not layout.on_chip:
                    ns += round(NOISE * before)
                lost_at = min(offers, default=math.inf) + (0 if only_best else CLOSE * before)
                for kernel, choices, operand in uses:
                    if ns <= lost_at:
                        ns += self._time(kernel, (*choices[:operand], layout, *choices[operand + 1 :]))
                if layout.on_chip and ns <= lost_at and is_at_risk:
                    ns += round(SPILL_RISK * min(sys.maxsize, max(0, self._total_ns(uses, Layout(front)) - ns)))
                offers[ns] = layout
                if ns < math.inf and front:
                    break
        best, *others = (_Offer(offers[ns], ns - before) for ns in sorted(offers))
        close = [offer for offer in others[:1] if offer.layout.on_chip and offer.ns - best.ns < CLOSE * before]
        return [best] if only_best else [best, *close]

    def _as_its_siblings(self, uses: Uses) -> Layout | None:
        """A long chain of element-wise steps is cut into kernels, between which many tensors pass alike."""
        if not all(kernel.kind is Kind.ELEMENTWISE and _is_intricate(kernel) for kernel, _, _ in uses):
            return None
        for kernel, choices, operand in uses:
            alike = [
                (tensor.size, some[0].index) for tensor, some in zip(kernel.operands, kernel.references, strict=True)
            ]
            for layout, place in zip(choices, alike, strict=True):
                if layout and layout.on_chip and place == alike[operand]:
                    laid = (self._moved(user, (*some[:at], layout, *some[at + 1 :])) for user, some, at in uses)
                    return next(self._homes(kernel.operands[operand], layout.front, True)) if all(laid) else None
        return None

    def _homes(self, tensor: Operand, front: Front, may_be_on_chip: bool) -> Iterator[Layout]:
        length = row_length(front, tensor.size)
        if may_be_on_chip and length:
            columns = ceil_div(tensor.size // length, PARTITIONS) * length
            if columns * tensor.dtype.bytes <= self._budget.cores * HOME_BYTES_MAX:
                yield Layout(front, on_chip=True)
        yield Layout(front)

    def _reorder(self, kernel: Kernel, fronts: tuple[Front, ...]) -> Kernel | None:
        """`fronts` are those of the first few operands."""
        if not fronts:
            return kernel
        earlier = self._reordered(kernel, fronts[:-1])
        return reorder(earlier, len(fronts) - 1, fronts[-1]) if earlier and fronts[-1] else earlier

    def _moved(self, kernel: Kernel, choices: Choices) -> Kernel | None:
        return self._reordered(kernel, _fronts(choices))

    def _merge(self, kernel: Kernel, fronts: tuple[Front, ...]) -> Kernel:
        moved = self._reordered(kernel, fronts)
        assert moved is not None
        return merge_axes(moved)

    def _lay(self, kernel: Kernel, choices: Choices) -> Kernel:
        """An operand whose layout is open is marked as packable: it lies in whatever order is best."""
        merged = self._merged(kernel, _fronts(choices))
        operands = []
        for operand, layout in zip(kernel.operands, choices, strict=True):
            if layout is None:
                operand = operand._replace(packable=True)
            elif layout.on_chip:
                operand = operand._replace(home=row_length(layout.front, operand.size))
            operands.append(operand)
        return merged.with_operands(operands)

    def _time_of(self, kernel: Kernel, choices: Choices) -> float:
        if self._moved(kernel, choices) is None:
            return math.inf
        time = self._cost(cut_at_rows(self._laid(kernel, choices)))
        return round(time) if time < math.inf else time

    def _wishes_of(self, kernel: Kernel, choices: Choices, operand: int) -> list[Front]:
        """The fronts that would put on the partitions what the kernel might."""
        moved = self._moved(kernel, choices)
        assert moved is not None
        groups = _axes_by_role(moved)
        groups += [moved.along[-1:]] if moved.kind is Kind.ROWS and moved.along[1:] else []
        for number, layout in enumerate(choices):
            if layout and layout.front:
                length = row_length(layout.front, moved.operands[number].size)
                index = moved.references[number][0].index
                groups.append(tuple(axis for axis, stride in index.terms.items() if stride >= length))
        reference = moved.references[operand][0]
        fronts = [digits_of(reference.index, axes) for axes in groups]
        return [*fronts, *_apart(reference, moved.operands[operand].dtype.bytes)]


def _fronts(choices: Choices) -> tuple[Front, ...]:
    """Up to the last operand that is reordered."""
    fronts = [layout.front if layout else () for layout in choices]
    while fronts and not fronts[-1]:
        fronts.pop()
    return tuple(fronts)


@by_kernel
def _is_intricate(kernel: Kernel) -> bool:
    return len(kernel.values) > VALUES_MAX or sum(not operand.packable for operand in kernel.operands) > OPERANDS_MAX


def _most_promising(walks: Iterable[_Walk]) -> list[_Walk]:
    """Of those that agree on all that still matters, only the quickest."""
    distinct: dict[tuple[Layout, ...], _Walk] = {}
    for walk in sorted(walks, key=lambda walk: walk.ns):
        distinct.setdefault(tuple(walk.recent.values()), walk)
    return list(distinct.values())


def _axes_by_role(kernel: Kernel) -> list[Axes]:
    """A kernel's axes, grouped by whether they are reduced and by which arguments of its reductions they move."""
    roles: dict[Axis, list[bool]] = defaultdict(list)
    centres = [value for value in kernel.values if isinstance(value.op, Reduction)]
    reduced = [axis for op, _, _ in centres if isinstance(op, Reduction) for axis in op.over]
    for axis in dict.fromkeys((*kernel.axes, *reduced)):
        if axis not in kernel.window_axes:
            roles[axis] += [axis in reduced, axis in kernel.along]
            roles[axis] += [axis in kernel.axes_of[arg] for _, args, _ in centres for arg in args]
    groups: dict[tuple[bool, ...], list[Axis]] = defaultdict(list)
    for axis, role in roles.items():
        groups[tuple(role)].append(axis)
    if len(groups) == 1:
        return [(axis,) for axis in sorted(roles, key=lambda axis: -axis.extent)[:AXES_TRIED]]
    return [tuple(axes) for axes in groups.values()]


def _apart(reference: Reference, item_bytes: int) -> list[Front]:
    """For one part of a fine concatenation, the digit along which the parts alternate."""
    run = 1
    for stride, extent in sorted((stride, axis.extent) for axis, stride in reference.index.terms.items()):
        if stride > run:
            fine = isinstance(reference, Store) and stride * item_bytes <= INTERLEAVED_BYTES
            return [(Digit(1, stride),)] if fine else []
        run *= extent
    return []
