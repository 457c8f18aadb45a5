"""Makes one kernel of those that differ only in where they start in their tensors in HBM, as slices do.

It is planned and emitted once, and each call says which instance it is.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ranvier.kernel.ir import Kernel

Starts = tuple[int, ...]
"""One for each operand."""


def from_the_start(kernel: Kernel) -> tuple[Kernel, Starts]:
    """The kernel moved back as far as it goes in each tensor in HBM, and how far that is."""
    if not any(index.constant for index in kernel.indices()):
        return kernel, (0,) * len(kernel.operands)
    starts = tuple(
        0 if operand.home or operand.packable else min((each.index.constant for each in references), default=0)
        for operand, references in zip(kernel.operands, kernel.references, strict=True)
    )
    for number, start in enumerate(starts):
        if start:
            changes = {each: (each.index + -start, each.core_step) for each in kernel.references[number]}
            kernel = kernel.with_operand(number, kernel.operands[number], changes)
    return kernel, starts


def as_instances(kernels: Iterable[Kernel]) -> dict[Kernel, tuple[Kernel, int]]:
    """For each kernel, the one that stands for it, and which instance of that it is."""
    families: dict[Kernel, dict[Starts, Kernel]] = defaultdict(dict)
    for kernel in dict.fromkeys(kernels):
        moved, starts = from_the_start(kernel)
        families[moved][starts] = kernel
    return dict(pair for family in families.values() for pair in _shared(family))


def _shared(family: dict[Starts, Kernel]) -> Iterator[tuple[Kernel, tuple[Kernel, int]]]:
    """Only if all of them lie on one line, at whole steps from the first."""
    first = min(family)
    distances = {starts: [start - base for start, base in zip(starts, first, strict=True)] for starts in family}
    lengths = {starts: math.gcd(*distance) for starts, distance in distances.items()}
    unit, last = math.gcd(*lengths.values()), max(family)
    numbers = {starts: length // unit if unit else 0 for starts, length in lengths.items()}
    steps = [distance // max(1, numbers[last]) for distance in distances[last]]
    if not unit or any(distances[starts] != [number * step for step in steps] for starts, number in numbers.items()):
        yield from ((kernel, (kernel, 0)) for kernel in family.values())
        return
    pairs = zip(family[first].operands, steps, strict=True)
    operands = tuple(operand._replace(instance_step=step) for operand, step in pairs)
    shared = replace(family[first], operands=operands, instances=numbers[last] + 1)
    yield from ((kernel, (shared, numbers[starts])) for starts, kernel in family.items())
