"""Moves scatters up, so that what reads their tables does not wait for the rows to land."""

from dataclasses import replace

from ranvier.kernel.ir import Kind
from ranvier.kernel.steps import Block, Control, Run, Tensor

REACH = 24
"""How many kernels back a scatter looks for the one before it."""


def hoist_scatters(block: Block) -> Block:
    """Each one that soon follows another goes right after that, with all that it needs, as values follow keys."""
    steps, previous = list(block.steps), None
    for place, step in enumerate(block.steps):
        if isinstance(step, Control):
            previous = None
        elif step.kernel.kind is Kind.SCATTER:
            if previous is None or place - previous > REACH:
                previous = place
                continue
            needed, others = _parted([run for run in steps[previous + 1 : place + 1] if isinstance(run, Run)])
            steps[previous + 1 : place + 1] = [*needed, *others]
            previous += len(needed)
    return replace(block, steps=tuple(steps))


def _parted(runs: list[Run]) -> tuple[list[Run], list[Run]]:
    """The last run with those that must come before it, and the rest."""
    needed: list[Run] = []
    others: list[Run] = []
    used: set[Tensor] = set()
    written: set[Tensor] = set()
    for run in reversed(runs):
        writes = {run.tensors[operand] for operand in run.kernel.written}
        if not needed or not used.isdisjoint(writes) or not written.isdisjoint(run.tensors):
            needed.append(run)
            used.update(run.tensors)
            written.update(writes)
        else:
            others.append(run)
    return needed[::-1], others[::-1]
