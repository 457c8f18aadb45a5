"""Gives each tensor a home, by cost and before any kernel is planned.

Some `chains` of kernels are first cut into slices. A home is then three choices, made in turn: the `layouts`, the split
between two `cores`, and the `memory`.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from ranvier.base.gc import dismantle
from ranvier.kernel.ir import Kernel
from ranvier.kernel.steps import Block, Control, Run, Tensor
from ranvier.place.chains import in_slices
from ranvier.place.cores import Splitter
from ranvier.place.instances import from_the_start
from ranvier.place.layouts import Layouts
from ranvier.place.memory import HOME_BYTES_MAX, Memory
from ranvier.schedule.choose import sketch
from ranvier.schedule.cost import Cost
from ranvier.schedule.estimate import roughly
from ranvier.schedule.plan import Budget
from ranvier.target import PARTITIONS


def place(block: Block, budget: Budget, planned_ns: Callable[[Run], float]) -> Block:
    """Kernels come back with their indices in the tensors' new order, and on two cores as one core's share."""
    budgets = {unrolled: replace(budget, fetches_ahead=False, unrolled=unrolled) for unrolled in (False, True)}

    @cache
    def cost(kernel: Kernel) -> Cost:
        """A load that transposes looks free in a sketch, and would draw tensors out of SBUF that could stay there."""
        moved, starts = from_the_start(kernel)
        if any(starts):
            return cost(moved)
        sizes = (operand.size * operand.dtype.bytes for operand in kernel.operands if not operand.packable)
        is_large = max(sizes, default=0) >= budget.cores * PARTITIONS * HOME_BYTES_MAX
        return sketch(kernel, budgets[is_large])

    @cache
    def time_ns(kernel: Kernel) -> float:
        return roughly(cost(kernel))

    layouts, splitter, memory = Layouts(budget, time_ns), Splitter(budget), Memory(budget, time_ns, planned_ns)

    def settled(runs: list[Run]) -> list[Run]:
        if budget.cores == 1:
            return memory.settle(runs)
        halves = memory.settle(splitter.split(runs, may_overlap=True))
        if any(_stores_twice(run.kernel) for run in halves):
            return memory.settle(splitter.split(runs, may_overlap=False))
        return halves

    def sliced(block: Block) -> list[Run]:
        return in_slices(list(block.runs()), block.row_major, budget, cost)

    result = _placed(block, sliced, layouts, settled)
    dismantle(layouts, splitter, memory)
    cost.cache_clear()  # It refers to itself too.
    return result


def _placed(
    block: Block, sliced: Callable[[Block], list[Run]], layouts: Layouts, settled: Callable[[list[Run]], list[Run]]
) -> Block:
    if all(isinstance(step, Run) for step in block.steps):
        block = replace(block, steps=tuple(sliced(block)))
    runs = [step for step in block.steps if isinstance(step, Run)]
    laid = iter(layouts.choose(runs, block.row_major, _across_control(block)))
    steps: list[Run | Control] = []
    for is_run, group in itertools.groupby(block.steps, key=lambda step: isinstance(step, Run)):
        if is_run:
            stretch = [next(laid) for _ in group]
            steps += settled(stretch)
        else:
            for control in (step for step in group if isinstance(step, Control)):
                blocks = tuple(_placed(inner, sliced, layouts, settled) for inner in control.blocks)
                steps.append(replace(control, blocks=blocks))
    return replace(block, steps=tuple(steps))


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
