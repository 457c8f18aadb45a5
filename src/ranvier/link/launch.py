"""Wires a run of kernels into one launch."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.kernel.steps import Tensor
from ranvier.machine.code import Barrier, Function, Invoke, LaunchCode

REUSED_BYTES_MIN = 1 << 24
"""Reusing scratch makes one kernel wait for another, which small tensors are not worth."""


class Use(NamedTuple):
    function: Function
    tensors: tuple[Tensor, ...]
    sources: tuple[Source, ...]

    @property
    def written(self) -> list[Tensor]:
        return [self.tensors[operand] for operand in sorted(self.function.written)]


class Wiring(NamedTuple):
    code: LaunchCode
    arguments: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    allocated: tuple[Tensor, ...]
    """In HBM."""


def wire(
    uses: Sequence[Use], existing: Collection[Tensor], needed_later: Collection[Tensor], cores: int, token: Tensor
) -> Wiring:
    """Tensors in `existing` were there before the launch, as are those that it only reads.

    NKI picks its framework by a launch's arguments, so one that needs none takes `token`.
    """
    written = dict.fromkeys(tensor for use in uses for tensor in use.written)
    last_use = {tensor: place for place, use in enumerate(uses) for tensor in use.tensors}
    arguments = [tensor for tensor in last_use if tensor in existing or tensor not in written] or [token]
    results = [tensor for tensor in written if tensor in existing or tensor in needed_later]
    numbers = {tensor: number for number, tensor in enumerate(arguments)}
    storage = list(arguments)
    free: dict[tuple[int, DType], list[int]] = defaultdict(list)
    was_written: dict[int, bool] = {}
    """The tensors that either core has touched since their last barrier."""
    steps: list[Invoke | Barrier] = []
    for place, use in enumerate(uses):
        for operand, tensor in enumerate(use.tensors):
            if tensor not in numbers:
                spare = free[tensor.size, tensor.dtype]
                numbers[tensor] = spare.pop(0) if spare else len(storage)
                storage += [tensor] * (numbers[tensor] == len(storage))
            number, writing = numbers[tensor], operand in use.function.written
            if cores > 1 and number in was_written and (writing or was_written[number]):
                steps.append(Barrier(number))
            was_written[number] = writing
        steps.append(Invoke(use.function, tuple(numbers[tensor] for tensor in use.tensors)))
        for tensor in use.tensors:
            scratch = tensor in written and tensor not in results
            if scratch and last_use[tensor] == place and tensor.bytes >= REUSED_BYTES_MIN:
                free[tensor.size, tensor.dtype].append(numbers[tensor])
    types = tuple((tensor.size, tensor.dtype) for tensor in storage)
    code = LaunchCode(types, len(arguments), tuple(steps), tuple(numbers[tensor] for tensor in results))
    allocated = [tensor for number, tensor in enumerate(storage) if number not in code.tiles][len(arguments) :]
    return Wiring(code, tuple(arguments), tuple(results), tuple(allocated))
