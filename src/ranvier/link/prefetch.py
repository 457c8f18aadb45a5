"""Moves each kernel's loads of weights ahead of the kernels before it, so that the stream of weights never stops."""

from collections.abc import Sequence

from ranvier.kernel.steps import Tensor
from ranvier.link.launch import Use
from ranvier.machine.footprint import room
from ranvier.machine.ir import Memory
from ranvier.target import Target

FULL = 0.85
"""The share of SBUF up to which weights are fetched ahead. The rest lets the kernels' own tiles rotate."""


def fetch_ahead(uses: Sequence[Use], target: Target) -> list[Use]:
    """A queue is served in order, so no fetch passes another, or a kernel that has loads of its own."""
    first: dict[Tensor, int] = {}
    last: dict[Tensor, tuple[int, int]] = {}
    for place, use in enumerate(uses):
        for tensor, operand in zip(use.tensors, use.function.operands, strict=True):
            if operand.memory is Memory.SBUF:
                first.setdefault(tensor, place)
                last[tensor] = place, room(operand)[0]
    taken = [use.function.footprint.sbuf_bytes for use in uses]
    for tensor, (end, size) in last.items():
        for place in range(first[tensor], end + 1):
            taken[place] += size

    positions, earliest = [], 0
    for place, use in enumerate(uses):
        position = place
        if use.is_fetch:
            size = sum(last[tensor][1] for tensor in use.written)
            while position > earliest and taken[position - 1] + size <= FULL * target.sbuf_bytes:
                position -= 1
                taken[position] += size
            earliest = position
        elif _loads(use):
            earliest = place + 1
        positions.append((position, not use.is_fetch))
    return [uses[place] for place in sorted(range(len(uses)), key=positions.__getitem__)]


def _loads(use: Use) -> bool:
    function = use.function
    return any(operand.memory is Memory.HBM and operand not in function.written for operand in function.operands)
