"""Norms whose rows run down the partitions, as a matmul leaves them and as the next one wants them.

The Tensor engine sums each row. Nothing of a row's length is transposed, and a scale or an offset for each feature is
one number to a partition. Statistics are `broad`, with a copy in every partition, or `compact`.
"""

from collections.abc import Iterator

from ranvier.kernel.ir import Kernel
from ranvier.schedule.columns import broad, compact_plans
from ranvier.schedule.columns.slabs import arrangements
from ranvier.schedule.cost import Cost
from ranvier.schedule.plan import Budget, Plan


def sketches(kernel: Kernel, budget: Budget) -> Iterator[Cost]:
    for slabs in arrangements(kernel):
        yield compact_plans.sketch(slabs, budget) or broad.sketch(slabs, budget)


def propose(kernel: Kernel, budget: Budget) -> Iterator[Plan]:
    for slabs in arrangements(kernel):
        yield broad.plan(slabs, budget)
        yield from compact_plans.propose(slabs, budget)
