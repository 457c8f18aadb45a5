"""The buffers that a kernel's code works on: its own operands, and the packed forms of its weights."""

from collections import Counter
from collections.abc import Hashable

from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Kernel
from ranvier.machine.code import Binding, Packing
from ranvier.machine.ir import Buffer, Memory, Statement
from ranvier.schedule.seats import home_columns
from ranvier.schedule.tiles import Panel
from ranvier.target import PARTITIONS


class Operands:
    def __init__(self, kernel: Kernel, names: list[str]) -> None:
        self.own = [
            Buffer(name, Memory.SBUF, operand.dtype, PARTITIONS, home_columns(operand))
            if operand.home
            else Buffer(name, Memory.HBM, operand.dtype, 0, operand.size)
            for name, operand in zip(names, kernel.operands, strict=True)
        ]
        self.bindings = {buffer: Binding(number) for number, buffer in enumerate(self.own)}
        self.fetch: list[Statement] = []
        """Loads of weights, which may run at any time before the kernel."""
        self.share: list[Statement] = []
        """Exchanges of those between the cores, to run after the loads."""
        self.fetched: dict[Hashable, Panel] = {}
        self._names: Counter[str] = Counter()
        self._packed: dict[Binding, Buffer] = {}

    def fresh_name(self, stem: str) -> str:
        """For a tile or a counter."""
        self._names[stem] += 1
        return f"{stem}{self._names[stem] - 1}"

    def packed(self, operand: int, packing: Packing, size: int) -> Buffer:
        binding = Binding(operand, packing)
        if binding not in self._packed:
            self._packed[binding] = self._add(binding, "packed", Memory.HBM, self.own[operand].dtype, size)
        return self._packed[binding]

    def tile_for(self, operand: int, dtype: DType, size: int) -> Buffer:
        """Room in SBUF into which a weight is fetched."""
        return self._add(Binding(operand, fetched=True), "fetched", Memory.SBUF, dtype, size)

    def _add(self, binding: Binding, suffix: str, memory: Memory, dtype: DType, size: int) -> Buffer:
        stem = f"{self.own[binding.operand].name.removesuffix('_in')}_{suffix}"
        others = sum(buffer.name.startswith(stem) for buffer in self.bindings)
        buffer = Buffer(f"{stem}{others or ''}", memory, dtype, PARTITIONS if memory is Memory.SBUF else 0, size)
        self.bindings[buffer] = binding
        return buffer
