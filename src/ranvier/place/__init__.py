"""Gives each tensor a home, by cost and before any kernel is planned.

Some `chains` of kernels are first cut into slices. A home is then three choices, made in turn: the `layouts`, the split
between two `cores`, and the `memory`.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from ranvier.base.gc import dismantle
from ranvier.kernel.ir import Kernel
from ranvier.kernel.steps import Block, Control, Run, Tensor
from ranvier.place.chains import in_slices, touched_bytes
from ranvier.place.cores import Splitter
from ranvier.place.instances import from_the_start
from ranvier.place.layouts import WORTH_CHANGING, Layouts
from ranvier.place.memory import HOME_BYTES_MAX, Memory
from ranvier.schedule.choose import sketch
from ranvier.schedule.cost import Cost
from ranvier.schedule.estimate import roughly
from ranvier.schedule.plan import Budget
from ranvier.target import DMA_ENGINES, PARTITIONS

MISJUDGED = 2.5
"""A plan that takes this many times what could be hoped is held back by its layouts."""
WORTH_ANOTHER_ROUND = 0.1
"""The share of a block's time that such a kernel must take."""
WORTH_ANOTHER_ROUND_NS = 50_000


def place(block: Block, budget: Budget, planned_ns: Callable[[Run], float]) -> Block:
    """Kernels come back with their indices in the tensors' new order, and on two cores as one core's share."""
    placer = _Placer(budget, planned_ns)
    result = placer.block(block)
    dismantle(placer.layouts, placer.splitter, placer.memory, placer)
    return result


class _Placer:
    def __init__(self, budget: Budget, planned_ns: Callable[[Run], float]) -> None:
        self._budget, self._planned_ns = budget, planned_ns
        self._budgets = {each: replace(budget, fetches_ahead=False, unrolled=each) for each in (False, True)}
        self._cost, self._time = cache(self._cost_of), cache(self._time_of)
        self.layouts, self.splitter = Layouts(budget, self._time), Splitter(budget)
        self.memory = Memory(budget, self._time, planned_ns)

    def _cost_of(self, kernel: Kernel) -> Cost:
        """A load that transposes looks free in a sketch, and would draw tensors out of SBUF that could stay there."""
        moved, starts = from_the_start(kernel)
        if any(starts):
            return self._cost(moved)
        sizes = (operand.size * operand.dtype.bytes for operand in kernel.operands if not operand.packable)
        is_large = max(sizes, default=0) >= self._budget.cores * PARTITIONS * HOME_BYTES_MAX
        return sketch(kernel, self._budgets[is_large])

    def _time_of(self, kernel: Kernel) -> float:
        return roughly(self._cost(kernel))

    def block(self, block: Block) -> Block:
        if all(isinstance(step, Run) for step in block.steps):
            runs = in_slices(list(block.runs()), block.row_major, self._budget, self._cost)
            return replace(block, steps=tuple(self._straight(runs, block.row_major)))
        runs = [step for step in block.steps if isinstance(step, Run)]
        laid = iter(self.layouts.choose(runs, block.row_major, _across_control(block)))
        steps: list[Run | Control] = []
        for is_run, group in itertools.groupby(block.steps, key=lambda step: isinstance(step, Run)):
            if is_run:
                steps += self._settled([next(laid) for _ in group])
            else:
                for control in (step for step in group if isinstance(step, Control)):
                    steps.append(replace(control, blocks=tuple(map(self.block, control.blocks))))
        return replace(block, steps=tuple(steps))

    def _straight(self, runs: list[Run], row_major: frozenset[Tensor]) -> list[Run]:
        """Where a layout in HBM turns out far worse than it was judged, the tensor's own order is tried too."""
        first = self._settled(self.layouts.choose(runs, row_major, ()))
        doubted = self._misjudged(first) - row_major
        if not doubted:
            return first
        second = self._settled(self.layouts.choose(runs, row_major | doubted, ()))
        first_ns, second_ns = (sum(map(self._planned_ns, settled)) for settled in (first, second))
        return second if second_ns < WORTH_CHANGING * first_ns else first

    def _misjudged(self, runs: list[Run]) -> set[Tensor]:
        """The tensors in HBM of the kernels that are much slower than could be hoped."""
        spent: dict[Kernel, float] = defaultdict(float)
        for run in runs:
            spent[run.kernel] += self._planned_ns(run)
        least_ns = max(WORTH_ANOTHER_ROUND_NS, WORTH_ANOTHER_ROUND * sum(spent.values()))
        found: set[Tensor] = set()
        for run in runs:
            if spent[run.kernel] > least_ns and self._planned_ns(run) > MISJUDGED * self._hoped_ns(run.kernel):
                pairs = zip(run.tensors, run.kernel.operands, strict=True)
                found.update(tensor for tensor, operand in pairs if not operand.home and not tensor.recipe)
        return found

    def _hoped_ns(self, kernel: Kernel) -> float:
        """Its sketch, with transfers at no less than full speed."""
        cost, target = self._cost(kernel), self._budget.target
        moving_ns = sum(touched_bytes(kernel)) / (DMA_ENGINES * target.dma_engine_bytes_per_ns)
        return roughly(replace(cost, dma_ns=min(cost.dma_ns, moving_ns)))

    def _settled(self, runs: list[Run]) -> list[Run]:
        if self._budget.cores == 1:
            return self.memory.settle(runs)
        halves = self.memory.settle(self.splitter.split(runs, may_overlap=True))
        if any(_stores_twice(run.kernel) for run in halves):
            return self.memory.settle(self.splitter.split(runs, may_overlap=False))
        return halves


def _stores_twice(kernel: Kernel) -> bool:
    """For lack of room, what both cores compute has gone to HBM."""
    return kernel.overlapped and not all(kernel.operands[operand].home for operand in kernel.written)


def _across_control(block: Block) -> set[Tensor]:
    """The tensors used on both sides of a loop or a branch, which run on the host."""
    first: dict[Tensor, int] = {}
    crossing: set[Tensor] = set()
    stretch = 0
    for step in block.steps:
        if isinstance(step, Control):
            stretch += 1
        else:
            crossing.update(tensor for tensor in step.tensors if first.setdefault(tensor, stretch) != stretch)
    return crossing
