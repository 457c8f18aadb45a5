"""Builds the task graph of one core: what each instruction waits for."""

from __future__ import annotations

from collections import defaultdict
from functools import cache, partial

from ranvier.sim.trace import Access, Call, CoreTrace, Instruction, Loop, Register, Storage
from ranvier.target import PARTITIONS_PER_DMA_ENGINE, PSUM_BANK_BYTES, PSUM_BANKS, Target
from ranvier.timing.engines import Engines, Span
from ranvier.timing.memory import Pool, sink_loads
from ranvier.timing.regions import Cell, Space, Spaces
from ranvier.timing.tasks import LONGEST_LIST, Repetition, Tasks

_MEETINGS = ("core_barrier", "sendrecv")
_COLLECTIVES = ("all_", "reduce_scatter", "collective_permute")

Operands = dict[Instruction, tuple[list[Cell], list[Cell], list[Register]]]
"""The cells that each instruction reads and writes, and the registers that it uses."""


class CoreGraph:
    """Adds the tasks of one core to `tasks`."""

    def __init__(self, tasks: Tasks, trace: CoreTrace, target: Target, core: int, hbm_sharers: int) -> None:
        self.spans: list[Span] = []
        self.meetings: dict[str, list[tuple[int, int]]] = {op: [] for op in _MEETINGS}
        """For each barrier and exchange, the task at which this core arrives and the one with which it goes on."""
        self.notes: dict[str, None] = {}
        self._tasks, self._core = tasks, core
        self._registers: dict[Register, int] = {}
        self._drained: int | None = None
        self._first_task = len(tasks)

        overflows = trace.peak_sbuf_bytes > target.sbuf_bytes
        body = sink_loads(trace.body) if overflows else trace.body
        spaces = Spaces()
        self._operands = _find_cells(body, spaces)
        spaces.link()
        self._engines = Engines(tasks, target, core, list(self._operands), hbm_sharers)
        move, uses = self._engines.move, cache(partial(_uses, self._operands))
        headroom = _bytes_in_flight(target) if overflows else 0
        self.pools = {
            "sbuf": Pool(tasks, target.sbuf_bytes, move, uses, headroom=headroom),
            "psum": Pool(tasks, PSUM_BANKS * PSUM_BANK_BYTES, move, uses, granule=PSUM_BANK_BYTES),
        }
        self._add_body(body, 1)
        for pool in self.pools.values():
            pool.release(trace.length + 1)
        if self._drained is not None:
            self._drain()
        spaces.unlink()
        self.task_numbers = range(self._first_task, len(tasks))

    def _begin_span(self, call: Call, times: int) -> Span:
        self._engines.span = Span(len(self._tasks), self._core, call, times)
        self.spans.append(self._engines.span)
        return self._engines.span

    def _add_body(self, body: list[Instruction | Loop], times: int) -> None:
        span = None
        for item in body:
            if isinstance(item, Loop):
                self._add_loop(item, times)
                span = None
                continue
            # The wait at a barrier counts towards the kernel before it.
            call = self.spans[-1].call if item.op == "core_barrier" and self.spans else item.call
            if span is None or call != span.call:
                span = self._begin_span(call, times)
            span.instructions += 1
            self._add_instruction(item)

    def _add_loop(self, loop: Loop, times: int) -> None:
        """All engines drain around each trip, so the trips are alike and one is scheduled."""
        trips = loop.trips
        if trips is None:
            trips = 1
            self.notes["A device loop whose trip count depends on data is counted as one trip."] = None
        if trips:
            begin = self._drain()
            self._add_body(loop.body, times * trips)
            self._begin_span(loop.call, times)
            self._tasks.repetitions[self._drain()] = Repetition(begin, trips - 1)

    def _drain(self) -> int:
        tasks = self._tasks
        if self._drained is None:
            since = range(self._first_task, len(tasks))
        else:
            since = range(self._drained, len(tasks))
            for task in since[1:]:
                tasks.order(self._drained, task)
        self._drained = tasks.join(since)
        return self._drained

    def _add_instruction(self, instruction: Instruction) -> None:
        reads, writes, registers = self._operands[instruction]
        join = self._tasks.join
        after: list[int] = []
        for cell in reads + writes:
            space = cell.space
            if not space.present:
                self.pools[space.storage.memory].admit(space, instruction.position)
            if len(cell.writers) > LONGEST_LIST:
                cell.writers = [join(cell.writers)]
            after += cell.writers
        for cell in writes:
            after += cell.readers
            for other in cell.overlaps:
                if len(other.readers) > LONGEST_LIST:
                    other.readers = [join(other.readers)]
                after += other.readers
        if registers:
            after += [self._registers[register] for register in registers if register in self._registers]

        op = instruction.op
        if op in _MEETINGS:
            task = self._meet(instruction, after)
        elif op.startswith(_COLLECTIVES):
            self.notes[f"The time of the collective {op} is not modelled: the vendor publishes none."] = None
            task = join(after)
        else:
            task = self._engines.issue(instruction, after)

        for cell in reads:
            cell.readers.append(task)
        for cell in writes:
            cell.writers, cell.readers = [task], []
            for other in cell.overlaps:
                other.writers.append(task)
        if registers:
            self._registers.update((output, task) for output in instruction.outputs if isinstance(output, Register))

    def _meet(self, instruction: Instruction, after: list[int]) -> int:
        arrival = self._tasks.join(after)
        departure = self._tasks.join([arrival])
        self.meetings[instruction.op].append((arrival, departure))
        return self._engines.issue(instruction, [departure]) if instruction.op == "sendrecv" else departure


def _bytes_in_flight(target: Target) -> int:
    """What DMA could move for each partition during the latencies of one spill and one reload."""
    return round(2 * target.dma_latency_ns * target.dma_engine_bytes_per_ns / PARTITIONS_PER_DMA_ENGINE)


def _uses(operands: Operands) -> dict[Space, list[int]]:
    uses = defaultdict(list)
    for instruction, (reads, writes, _) in operands.items():
        for cell in reads + writes:
            uses[cell.space].append(instruction.position)
    return uses


def _find_cells(body: list[Instruction | Loop], spaces: Spaces) -> Operands:
    cell_of = spaces.cell
    found: Operands = {}
    for instruction in body:
        if isinstance(instruction, Loop):
            if instruction.trips != 0:
                spaces.drain()
                found |= _find_cells(instruction.body, spaces)
                spaces.drain()
            continue
        reads: list[Cell] = []
        writes: list[Cell] = []
        registers: list[Register] = []
        if instruction.op == "core_barrier":  # It orders all accesses to its tensor, as a write would.
            writes.append(cell_of(_whole(instruction.options["data"])))
        for operands, cells in (instruction.inputs, reads), (instruction.outputs, writes):
            for operand in operands:
                if isinstance(operand, Access):
                    cells.append(cell_of(operand))
                    if operand.shift is None:
                        continue
                    operand = operand.shift.source
                    if isinstance(operand, Access):
                        reads.append(cell_of(operand))
                if type(operand) is Register:
                    registers.append(operand)
        for cell in writes:
            cell.written = True
        found[instruction] = reads, writes, registers
    return found


def _whole(tensor: Storage) -> Access:
    access = Access()
    access.storage, access.dtype, access.offset, access.shift = tensor, "uint8", 0, None
    access.shape, access.strides, access.size = (tensor.nbytes,), (1,), tensor.nbytes
    return access
