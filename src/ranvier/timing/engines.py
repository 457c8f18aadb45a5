"""Turns one instruction into tasks on the engines and ports of its core."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import product

from ranvier.sim.trace import Access, Call, Instruction, Storage
from ranvier.target import (
    DMA_ENGINES,
    ISSUE_CYCLES,
    OVERHEAD_CYCLES,
    PARTITIONS,
    PARTITIONS_PER_DMA_ENGINE,
    PSUM_BANK_BYTES,
    Target,
)
from ranvier.timing.compute import gpsimd_cycles, streaming_cycles, tensor_cycles, vector_speedup
from ranvier.timing.tasks import Hold, Resource, Tasks
from ranvier.timing.transfers import Transfer, transfers

ENGINES = ("tensor", "vector", "scalar", "gpsimd", "sync", "dma")

_WHOLE_ARRAY = (PARTITIONS, PARTITIONS)
_ARRAY_CELL = 32
"""The side of the smallest part of the systolic array that can run a matmul of its own."""


@dataclass(slots=True)
class Span:
    """Consecutive tasks of one core that belong to one call and run equally often."""

    first_task: int
    core: int
    call: Call
    times: int
    instructions: int = 0
    flops: int = 0
    hbm_bytes: int = 0
    spilled_bytes: int = 0


class Engines:
    """The engines of one core. Work is counted into `span`, which the caller keeps current."""

    span: Span

    def __init__(
        self, tasks: Tasks, target: Target, core: int, instructions: list[Instruction], hbm_sharers: int
    ) -> None:
        self._tasks, self._target, self._core = tasks, target, core
        self._unit = {engine: tasks.resource_number(Resource(core, engine)) for engine in ENGINES}
        self._hbm_rate = min(target.dma_engine_bytes_per_ns, target.hbm_bytes_per_ns / hbm_sharers / DMA_ENGINES)
        self._transfers = transfers(instructions, target)
        # Two transfers share a DMA engine only if they share the first engine of one of them, so only those matter.
        firsts = {work.engines.start for work in self._transfers.values()}
        self._dma_units = {first: tasks.resource_number(Resource(core, "dma", first)) for first in sorted({0} | firsts)}
        self._tiles_array = any(each.options.get("tile_size", _WHOLE_ARRAY) != _WHOLE_ARRAY for each in instructions)
        self._uses_gpsimd = any(each.engine == "gpsimd" for each in instructions)

    def issue(self, instruction: Instruction, after: list[int]) -> int:
        """Adds the instruction's tasks and returns the one that completes it."""
        engine = instruction.engine
        if engine == "tensor":
            return self._matmul(instruction, after)
        if work := self._transfers.get(instruction):
            return self._transfer(work, self._descriptor_generator(instruction, work), instruction.op, after)
        tensors = [operand for operand in instruction.outputs + instruction.inputs if isinstance(operand, Access)]
        if engine == "sync" or not tensors:
            return self._tasks.add(self._unit["sync"], self._sequencer_ns(tensors), 0.0, instruction.op, after)
        if engine == "gpsimd":
            duration = gpsimd_cycles(instruction, tensors) / self._target.gpsimd_ghz
            task = self._tasks.add(self._unit[engine], duration, 0.0, instruction.op, after)
            self._tasks.holds[task] = Hold(((self._core, "sbuf"),), duration)
            return task
        return self._streaming(instruction, tensors, after)

    def move(self, tile: Storage, label: str, after: list[int]) -> int:
        """Spills or reloads a whole tile: between PSUM and SBUF with Vector, or between SBUF and HBM."""
        self.span.spilled_bytes += tile.nbytes
        if tile.memory == "psum":
            cycles = max(ISSUE_CYCLES, tile.row_bytes / 4)
            return self._tasks.add(self._unit["vector"], cycles / self._target.vector_ghz, 0.0, label, after)
        partitions = tile.shape[0]
        busy_bytes = min(partitions, PARTITIONS_PER_DMA_ENGINE) * max(tile.row_bytes, self._target.dma_min_run_bytes)
        engines = range(-(-partitions // PARTITIONS_PER_DMA_ENGINE))
        return self._transfer(Transfer(engines, busy_bytes, tile.nbytes), self._unit["sync"], label, after)

    def _sequencer_ns(self, tensors: list[Access]) -> float:
        """Assumed: a register instruction takes one issue interval, or a transfer's latency if it goes to HBM."""
        if any(not tensor.storage.on_chip for tensor in tensors):
            return self._target.dma_latency_ns
        return ISSUE_CYCLES / self._target.scalar_ghz

    def _descriptor_generator(self, instruction: Instruction, work: Transfer) -> int:
        mode = instruction.options.get("dge_mode")
        if mode == "swdge" or work.indexed:
            return self._unit["gpsimd"]
        if mode == "hwdge" and instruction.options.get("engine") == "scalar":
            return self._tasks.resource_number(Resource(self._core, "sync", 1))
        return self._unit["sync"]

    def _transfer(self, work: Transfer, generator: int, label: str, after: list[int]) -> int:
        tasks, target = self._tasks, self._target
        self.span.hbm_bytes += work.hbm_bytes
        issued = [tasks.add(generator, target.dma_issue_ns, 0.0, label, after)]
        duration = work.busy_bytes / (self._hbm_rate if work.hbm_bytes else target.dma_engine_bytes_per_ns)
        delay = target.dma_latency_ns - target.dma_issue_ns
        units = [unit for engine, unit in self._dma_units.items() if engine in work.engines]
        parts = [tasks.add(unit, duration, delay, label, issued) for unit in units]
        return parts[0] if len(parts) == 1 else tasks.join(parts)

    def _matmul(self, instruction: Instruction, after: list[int]) -> int:
        cycles, flops = tensor_cycles(instruction, self._target.generation)
        self.span.flops += flops
        duration = cycles / self._target.tensor_ghz
        if not self._tiles_array:
            return self._tasks.add(self._unit["tensor"], duration, 0.0, instruction.op, after)
        rows, columns = instruction.options.get("tile_size", _WHOLE_ARRAY)
        row, column = instruction.options.get("tile_position") or (0, 0)
        cells = product([self._core], range(row, row + rows, _ARRAY_CELL), range(column, column + columns, _ARRAY_CELL))
        share = rows * columns / PARTITIONS**2
        task = self._tasks.add(self._unit["tensor"], duration * share, 0.0, instruction.op, after)
        self._tasks.holds[task] = Hold(tuple(cells), duration)
        return task

    def _streaming(self, instruction: Instruction, tensors: list[Access], after: list[int]) -> int:
        target, is_vector = self._target, instruction.engine == "vector"
        is_v2 = target.generation == 2
        ghz = target.vector_ghz if is_vector else target.scalar_ghz
        speedup = vector_speedup(instruction, tensors) if is_vector and not is_v2 else 1
        duration = streaming_cycles(instruction, tensors, speedup) / ghz
        task = self._tasks.add(self._unit[instruction.engine], duration, OVERHEAD_CYCLES / ghz, instruction.op, after)

        ports: list[Hashable] = []
        if is_vector and self._uses_gpsimd and (is_v2 or speedup > 1):
            ports.append((self._core, "sbuf"))
        for tensor in tensors:
            if tensor.storage.memory == "psum":
                ports += [(self._core, "psum")] if is_v2 else self._banks(tensor)
        if ports:
            self._tasks.holds[task] = Hold(tuple(ports), duration)
        return task

    def _banks(self, tensor: Access) -> list[Hashable]:
        storage = tensor.storage
        if storage.address is None and storage.row_bytes <= PSUM_BANK_BYTES:
            return [storage]
        _, _, low, high = tensor.bounds()
        base = storage.address[1] if storage.address else 0
        banks = range((base + low) // PSUM_BANK_BYTES, (base + high - 1) // PSUM_BANK_BYTES + 1)
        return [(self._core if storage.address else storage, bank) for bank in banks]
