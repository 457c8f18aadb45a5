"""Budgets SBUF over the tensors' lifetimes. What is left at each kernel is that kernel's to work in."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from ranvier.base.affine import Affine
from ranvier.kernel.canonical import merge_axes
from ranvier.kernel.ir import Kernel, Kind, Load, Operand
from ranvier.kernel.steps import Run, Tensor
from ranvier.place.borders import border_of, with_border
from ranvier.place.digits import Half, cut_at_rows, halve, in_hbm, own_half, space_of, with_splits
from ranvier.place.instances import as_instances
from ranvier.schedule.attention import plans as attention
from ranvier.schedule.plan import Budget
from ranvier.schedule.seats import home_bytes, home_columns, seat_of, sent_part
from ranvier.target import PARTITIONS, PATTERN_STRIDE_MAX

HOME_BYTES_MAX = 64 << 10
"""Of each partition, for one tensor."""
WORKING_BYTES_MIN = 72 << 10
STRAND_BYTES_MIN = 48 << 10
"""The same in a strand, where homes count twice and so are seldom all there at once."""
HOST_BYTES = 24 << 10
"""What a product in a strand leaves for a kernel that may run beside it."""
WORKING_BYTES_STEP = 8 << 10
"""A kernel's room is rounded down to this, so that equal layers stay equal."""
BLOCKS_AT_ONCE = 4
BLOCKS_SHARE = 0.765
HINDERED = 2
"""A kernel that its homes slow by more than this does without them."""
HINDERED_NS_MIN = 100_000


class _Home(NamedTuple):
    half: Half | None
    """The part that each core holds, or None if each holds all."""
    border: int
    bytes: int
    life: range
    is_private: bool
    """Whether just one strand uses it."""

    @property
    def kept(self) -> Half | int:
        return self.half or self.border


def is_seated(kernel: Kernel, operand: int) -> bool:
    """Whether every load and store of an operand in SBUF is a plain pattern there."""
    sent = [sent_part(kernel, store) for store in kernel.stores if store.operand == operand]
    return all(each and seat_of(kernel, each) for each in (*kernel.references[operand], *sent))


class Memory:
    def __init__(
        self, budget: Budget, sketch_ns: Callable[[Kernel], float], planned_ns: Callable[[Run], float]
    ) -> None:
        self._budget, self._sketch_ns, self._planned_ns = budget, sketch_ns, planned_ns
        self._settled, self._held, self._border = cache(_settled), cache(_held), cache(border_of)
        self._working = cache(self._working_bytes)

    def settle(self, runs: Sequence[Run]) -> list[Run]:
        """As a register allocator does, this spills what is in the way of a kernel, and goes round."""
        wanted = self._wanted(runs)
        limits = [self._budget.sbuf_bytes - self._working(run.kernel, run.strand is not None) for run in runs]
        while True:
            homes = _admit(wanted, limits)
            kernels = [
                self._settled(run.kernel, tuple(homes[t].kept if t in homes else None for t in run.tensors))
                for run in runs
            ]
            shared = as_instances(kernels)
            instances, kernels = [shared[kernel][1] for kernel in kernels], [shared[kernel][0] for kernel in kernels]
            rooms = map(self._room, runs, _taken(homes.values(), runs))
            least: dict[Kernel, int] = {}
            for kernel, room in zip(kernels, rooms, strict=True):
                least[kernel] = min(least.get(kernel, room), room)
            roomed = {kernel: kernel.changed(sbuf_bytes=room) for kernel, room in least.items()}
            settled = [
                Run(roomed[kernel], run.tensors, run.sources, run.strand, instance)
                for run, kernel, instance in zip(runs, kernels, instances, strict=True)
            ]
            spilled: set[Tensor] = set()
            for place, run in enumerate(settled):
                if self._is_hindered(run):
                    own = [tensor for tensor in run.tensors if tensor in homes]
                    spilled.update(own or (tensor for tensor, home in homes.items() if place in home.life))
            if not spilled:
                return settled
            wanted = {tensor: home for tensor, home in wanted.items() if tensor not in spilled}

    def _is_hindered(self, run: Run) -> bool:
        """Layouts are chosen as if a kernel had room for everything. In the room that it has, they may leave it with
        no plan, or with one that handles a whole tile of a home for each row of it."""
        time = self._planned_ns(run)
        if time == math.inf:
            return True
        if time < HINDERED_NS_MIN or not any(operand.home for operand in run.kernel.operands):
            return False
        homeless = self._settled(run.kernel, (None,) * len(run.tensors))
        if time < HINDERED * self._sketch_ns(homeless):
            return False
        return time > HINDERED * self._planned_ns(run.with_kernel(homeless))

    def _working_bytes(self, kernel: Kernel, in_strand: bool) -> int:
        return max(STRAND_BYTES_MIN if in_strand else WORKING_BYTES_MIN, _needed_bytes(kernel, self._budget))

    def _room(self, run: Run, taken: int) -> int:
        room = self._budget.sbuf_bytes - (taken + -taken % WORKING_BYTES_STEP)
        may_be_guest = run.strand and run.kernel.kind in (Kind.MATMUL, Kind.CONVOLUTION)
        leaves_enough = room - HOST_BYTES >= self._working(run.kernel, False)
        return room - HOST_BYTES if may_be_guest and leaves_enough else room

    def _wanted(self, runs: Sequence[Run]) -> dict[Tensor, _Home]:
        chains = _chains(runs)
        users: dict[Tensor, list[tuple[int, int]]] = defaultdict(list)
        for place, run in enumerate(runs):
            for number, (tensor, operand) in enumerate(zip(run.tensors, run.kernel.operands, strict=True)):
                if operand.home:
                    users[tensor].append((place, number))
        homes = {}
        for tensor, uses in users.items():
            half, *others = {own_half(runs[place].kernel, number) for place, number in uses}
            half = None if others else half
            held = [self._held(runs[place].kernel, number, half) for place, number in uses]
            if not (all(held) and held[0]):
                continue
            if home_columns(held[0]) <= PATTERN_STRIDE_MAX and home_bytes(held[0]) <= HOME_BYTES_MAX:
                border = 0 if half else self._border(tuple((runs[place].kernel, number) for place, number in uses))
                (strand, *more), first, last = {runs[place].strand for place, _ in uses}, uses[0][0], uses[-1][0]
                is_private = strand is not None and not more
                life = range(first, last + 1) if is_private else range(chains[first].start, chains[last].stop)
                homes[tensor] = _Home(half, border, home_bytes(held[0]), life, is_private)
        return homes


def _chains(runs: Sequence[Run]) -> list[range]:
    """For each kernel, the places among which it may move when strands are merged."""
    chains: list[range] = []
    for number, group in itertools.groupby(runs, key=lambda run: run.strand and run.strand.chain):
        places = range(len(chains), len(chains) + len(list(group)))
        chains += (range(place, place + 1) if number is None else places for place in places)
    return chains


def _admit(wanted: dict[Tensor, _Home], limits: Sequence[int]) -> dict[Tensor, _Home]:
    """Those that fit. The shortest lives come first, and one strand leaves the other as much as it takes."""
    homes, taken = {}, [0] * len(limits)
    for tensor, home in sorted(wanted.items(), key=lambda pair: len(pair[1].life)):
        size = 2 * home.bytes if home.is_private else home.bytes
        if all(taken[place] + size <= limits[place] for place in home.life):
            homes[tensor] = home
            for place in home.life:
                taken[place] += size
    return homes


def _taken(homes: Iterable[_Home], runs: Sequence[Run]) -> list[int]:
    """The bytes of the homes at each kernel. The other strand may be at its fullest."""
    taken, private, chains = [0] * len(runs), [0] * len(runs), _chains(runs)
    for home in homes:
        for place in home.life:
            taken[place] += home.bytes
            private[place] += home.bytes if home.is_private else 0
    fullest = {chain: max(private[chain.start : chain.stop]) for chain in set(chains)}
    return [size + fullest[chain] for size, chain in zip(taken, chains, strict=True)]


def _needed_bytes(kernel: Kernel, budget: Budget) -> int:
    """A product of two large tensors, neither of them packed, needs room for large blocks."""
    needed = 0
    if kernel.kind is Kind.ATTENTION:
        needed = attention.working_bytes(kernel) + WORKING_BYTES_STEP
    elif kernel.kind is Kind.MATMUL:
        sides = [_streamed_bytes(kernel, number) for number in kernel.values[kernel.reductions[0]].args]
        needed = min(BLOCKS_AT_ONCE * min(sides) // PARTITIONS, int(BLOCKS_SHARE * budget.sbuf_bytes))
    return needed


def _streamed_bytes(kernel: Kernel, number: int) -> int:
    """Of the tensors beneath a value that are not laid out at compile time."""
    ops = (kernel.values[source].op for source in kernel.reach(number))
    operands = (kernel.operands[op.operand] for op in ops if isinstance(op, Load) and not op.pitch)
    return sum(operand.size * operand.dtype.bytes for operand in operands if not operand.packable)


def _held(kernel: Kernel, operand: int, half: Half | None) -> Operand | None:
    """The operand as one core would hold it, if the kernel can use it so."""
    kernel = cut_at_rows(merge_axes(halve(kernel, operand, half)) if half else kernel)
    return kernel.operands[operand] if is_seated(kernel, operand) else None


def _settled(kernel: Kernel, kept: tuple[Half | int | None, ...]) -> Kernel:
    """For each operand that stays in SBUF, `kept` has a core's half, or else the border that the cores exchange."""
    for operand, part in enumerate(kept):
        if isinstance(part, Half):
            kernel = halve(kernel, operand, part)
        elif part:
            kernel = with_border(kernel, operand, part)
        elif part is None and kernel.operands[operand].home:
            kernel = in_hbm(kernel, operand)
    return _in_strips(cut_at_rows(merge_axes(kernel)))


def _in_strips(kernel: Kernel) -> Kernel:
    """Cuts a contraction's weight into strips of 128 features. Packed strip by strip, it suits blocks of any size."""
    if kernel.kind not in (Kind.MATMUL, Kind.CONVOLUTION):
        return kernel
    space, args = space_of(kernel), kernel.values[kernel.reductions[0]].args
    for weight, other in args, args[::-1]:
        op = kernel.values[weight].op
        if isinstance(op, Load) and kernel.operands[op.operand].packable:
            for axis in op.index.terms:
                if axis in kernel.axes and axis not in kernel.axes_of[other] and axis.extent % PARTITIONS == 0:
                    space.divmod(Affine.of(axis), PARTITIONS)
    return with_splits(kernel, space)
