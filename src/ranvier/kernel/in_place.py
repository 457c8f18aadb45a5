"""Writes an output into the input that was donated for it, where that slows no kernel."""

import math
from collections.abc import Mapping
from dataclasses import replace

from ranvier.kernel.ir import Kind, Load, Value
from ranvier.kernel.steps import Block, Run, Tensor
from ranvier.target import PARTITIONS

UPDATED_ELEMENTS_MAX = PARTITIONS * 512
"""A kernel that reads what it writes cannot overlap its loads and stores, so it should be a single block."""


def write_in_place(block: Block, donations: Mapping[int, int]) -> Block:
    """`donations` gives the parameter of each such output, by position."""
    runs = [step for step in block.steps if isinstance(step, Run)]
    if len(runs) < len(block.steps):
        return block
    users: dict[Tensor, list[int]] = {}
    for place, run in enumerate(runs):
        for tensor in run.tensors:
            users.setdefault(tensor, []).append(place)
    outputs = list(block.outputs)
    for number, parameter in donations.items():
        new, old = outputs[number], block.parameters[parameter]
        if (
            new in block.parameters
            or old in outputs
            or new not in users
            or (new.size, new.dtype) != (old.size, old.dtype)
        ):
            continue
        first, last_read = users[new][0], users.get(old, [-1])[-1]
        if last_read < first or (last_read == first and _updates(runs[first], old, new)):
            for place in users[new]:
                runs[place] = _renamed(runs[place], new, old)
            outputs = [old if tensor is new else tensor for tensor in outputs]
    return replace(block, steps=tuple(runs), outputs=tuple(outputs))


def _updates(run: Run, old: Tensor, new: Tensor) -> bool:
    """Whether each element is read just where it is written, in a kernel that two cores can halve."""
    kernel = run.kernel
    references = [each for tensor in (old, new) for each in kernel.references[run.tensors.index(tensor)]]
    small = old.size % 2 == 0 and old.size <= UPDATED_ELEMENTS_MAX
    once_each = math.prod(axis.extent for axis in kernel.axes) == old.size
    return kernel.kind is Kind.ELEMENTWISE and small and once_each and len({each.index for each in references}) == 1


def _renamed(run: Run, new: Tensor, old: Tensor) -> Run:
    tensors = tuple(dict.fromkeys(old if tensor is new else tensor for tensor in run.tensors))
    numbers = [tensors.index(old if tensor is new else tensor) for tensor in run.tensors]
    kernel = run.kernel
    values = tuple(
        Value(replace(op, operand=numbers[op.operand]) if isinstance(op, Load) else op, args, dtype)
        for op, args, dtype in kernel.values
    )
    stores = tuple(store._replace(operand=numbers[store.operand]) for store in kernel.stores)
    operands = tuple(kernel.operands[numbers.index(number)] for number in range(len(tensors)))
    return Run(replace(kernel, operands=operands, values=values, stores=stores), tensors, run.sources)
