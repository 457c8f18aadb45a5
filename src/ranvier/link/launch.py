"""Wires a run of kernels into one launch."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.kernel.steps import Tensor
from ranvier.link.names import label, layer_of
from ranvier.machine.code import Function, Invoke, LaunchCode, Meeting
from ranvier.machine.ir import Memory

REUSED_BYTES_MIN = 1 << 20
REUSED_AT_ONCE_BYTES = 1 << 24
RESTING_KERNELS = 8
"""Reusing scratch makes one kernel wait for another, so all but the largest tensors rest for this many first."""


class Use(NamedTuple):
    function: Function
    tensors: tuple[Tensor, ...]
    sources: tuple[Source, ...]
    is_fetch: bool = False
    instances: tuple[int, ...] = ()

    @property
    def written(self) -> list[Tensor]:
        pairs = zip(self.tensors, self.function.operands, strict=True)
        return [tensor for tensor, operand in pairs if operand in self.function.written]


class _Touch(NamedTuple):
    writes: bool
    half: int

    def races(self, other: "_Touch") -> bool:
        return (self.writes or other.writes) and not (self.half and self.half == other.half)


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
    free: dict[tuple[int, DType], list[tuple[int, int]]] = defaultdict(list)
    """From which use on each spare tensor may serve again, and its number."""
    touches: dict[int, list[_Touch]] = defaultdict(list)
    """What the cores have done with each tensor since its last barrier."""
    steps: list[Invoke | Meeting] = []
    layers: list[str] = []
    for place, use in enumerate(uses):
        function = use.function
        in_hbm = []
        for tensor, operand in zip(use.tensors, function.operands, strict=True):
            if tensor not in numbers:
                spare = free[tensor.size, tensor.dtype] if operand.memory is Memory.HBM else None
                numbers[tensor] = spare.pop(0)[1] if spare and spare[0][0] <= place else len(storage)
                if numbers[tensor] == len(storage):
                    storage.append(tensor)
            if operand.memory is Memory.HBM:
                in_hbm.append(tensor)
                touch, earlier = _Touch(operand in function.written, function.halves[operand]), touches[numbers[tensor]]
                if cores > 1 and any(map(touch.races, earlier)):
                    steps.append(Meeting(numbers[tensor]))
                    layers.append("")
                    earlier.clear()
                if touch not in earlier:
                    earlier.append(touch)
        steps.append(Invoke(function, tuple(numbers[tensor] for tensor in use.tensors), use.instances))
        layers.append(layer_of(use.sources))
        for tensor in dict.fromkeys(in_hbm):  # Several members of a pair may use one.
            scratch = tensor in written and tensor not in results
            if scratch and last_use[tensor] == place and tensor.bytes >= REUSED_BYTES_MIN:
                rest = 0 if tensor.bytes >= REUSED_AT_ONCE_BYTES else RESTING_KERNELS
                free[tensor.size, tensor.dtype].append((place + rest, numbers[tensor]))
    code = LaunchCode(
        tensors=tuple((tensor.size, tensor.dtype) for tensor in storage),
        arguments=len(arguments),
        steps=tuple(steps),
        results=tuple(numbers[tensor] for tensor in results),
        names=tuple(f"t{number}_{label(tensor, parts=3)}" for number, tensor in enumerate(storage)),
        layers=tuple(layers),
    )
    allocated = [tensor for number, tensor in enumerate(storage) if number not in code.tiles][len(arguments) :]
    return Wiring(code, tuple(arguments), tuple(results), tuple(allocated))
