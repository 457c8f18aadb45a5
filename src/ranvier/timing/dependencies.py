"""Builds the task graph of one core: what each instruction waits for."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import cache, partial

from ranvier.sim.trace import Access, Call, CoreTrace, Instruction, Loop, Register, walk
from ranvier.target import PARTITIONS_PER_DMA_ENGINE, PSUM_BANK_BYTES, PSUM_BANKS, Target, overheads
from ranvier.timing.back_end import sink_loads, without_dead_zeroing
from ranvier.timing.describe import NARROW_RUN_BYTES
from ranvier.timing.engines import COLLECTIVE, DEVICE_LOOP, ISSUING, OTHER_CORE, TRANSFERS, Engines, Span
from ranvier.timing.memory import Pool
from ranvier.timing.regions import Cell, Space, Spaces
from ranvier.timing.tasks import NO_ENGINE, Repetition, Tasks

_MEETINGS = ("core_barrier", "sendrecv")
_LONGEST_LIST = 8
"""More tasks to wait for are replaced by their join, so that edges stay linear in number."""
_NARROW_STORE = (
    f"Some stores write runs of at most {NARROW_RUN_BYTES} bytes. On trn2 such a store was measured to complete "
    "2 to 20 us later than modelled here; write longer runs if anything waits for it."
)

Operands = dict[Instruction, tuple[list[Cell], list[Cell], list[Register]]]
"""The cells that each instruction reads and writes, and the registers that it uses."""


class CoreGraph:
    """Adds the tasks of one core to `tasks`."""

    def __init__(self, tasks: Tasks, trace: CoreTrace, target: Target, core: int) -> None:
        self.spans: list[Span] = []
        self.meetings: dict[str, list[tuple[int, int]]] = {op: [] for op in _MEETINGS}
        """For each barrier and exchange, the task at which this core arrives and the one with which it goes on."""
        self.notes: dict[str, None] = {}
        self.ranks = 1
        """The size of the largest group of a collective."""
        self._tasks, self._target, self._core = tasks, target, core
        self._working_call: Call | None = None
        """The last call that did more than load."""
        self._registers: dict[Register, int] = {}
        self._first_task = self._drained = len(tasks)

        overflows = trace.peak_sbuf_bytes > target.sbuf_bytes
        body = without_dead_zeroing(sink_loads(trace.body) if overflows else trace.body)
        spaces = Spaces(by_bytes=tasks.reorder)
        self._operands = _find_cells(body, spaces)
        spaces.link()
        self._calls = _number_calls(list(self._operands))
        self._engines = Engines(tasks, target, core)
        spill, uses = self._engines.spill, cache(partial(_uses, self._operands))
        headroom = _bytes_in_flight(target) if overflows else 0
        self.pools = {
            "sbuf": Pool(tasks, target.sbuf_bytes, spill, uses, headroom=headroom),
            "psum": Pool(tasks, PSUM_BANKS * PSUM_BANK_BYTES, spill, uses, granule=PSUM_BANK_BYTES),
        }
        self._add_body(body, 1)
        for pool in self.pools.values():
            pool.release(trace.length + 1)
        spaces.unlink()
        self.task_numbers = range(self._first_task, len(tasks))

    def _begin_span(self, call: Call, times: int) -> Span:
        """What the entry point issues itself, such as a barrier, counts towards the call before it."""
        if self.spans and not self.spans[-1].only_loads:
            self._working_call = self.spans[-1].call
        if call.serial >= 0:
            call = self._calls.get(call, call)
        else:
            call = self._working_call or next(iter(self._calls.values()), call)
        self._engines.span = Span(len(self._tasks), self._core, call, times)
        self.spans.append(self._engines.span)
        return self._engines.span

    def _add_body(self, body: list[Instruction | Loop], times: int) -> None:
        call = None
        for item in body:
            if isinstance(item, Loop):
                self._add_loop(item, times)
                call = None
                continue
            if item.call != call:
                call = item.call
                span = self._begin_span(call, times)
            span.instructions += 1
            self._add_instruction(item)

    def _add_loop(self, loop: Loop, times: int) -> None:
        """All engines drain around each trip, so the trips are alike and one is scheduled."""
        trips, costs = loop.trips, self._target.costs
        if trips is None:
            trips = 1
            self.notes["A device loop whose trip count depends on data is counted as one trip."] = None
        if not trips:
            return
        self._begin_span(loop.call, times)
        begin = self._drain(DEVICE_LOOP, costs.loop_entry_ns, "loop entry")
        if trips > 1:  # A trip starts with the tables that the one before it left.
            for instruction, _ in walk(loop.body):
                if instruction.op == "activation":
                    self._engines.tables.must_load(instruction.options["op"])
        self._add_body(loop.body, times * trips)
        self._begin_span(loop.call, times * trips)
        self._drain(DEVICE_LOOP, costs.loop_trip_ns, "next trip")
        self._begin_span(loop.call, times)
        self._tasks.repetitions[self._drain(DEVICE_LOOP, 0.0, "")] = Repetition(begin, trips - 1)

    def _drain(self, reason: str, duration: float, label: str) -> int:
        """Adds a wait that follows all earlier tasks, and that all later ones follow."""
        tasks = self._tasks
        earlier = tasks.join(range(self._drained, len(tasks)))
        self._drained = self._engines.wait(reason, duration, label, [earlier])
        for engine in self._engines.numbers.values():
            tasks.last[engine] = self._drained
        return self._drained

    def _add_instruction(self, instruction: Instruction) -> None:
        reads, writes, registers = self._operands[instruction]
        tasks, engines, op = self._tasks, self._engines, instruction.op
        for cell in reads + writes:
            if not cell.space.present:
                self.pools[cell.space.storage.memory].admit(cell.space, instruction.position)

        move = engines.describe_move(instruction) if op in TRANSFERS else None
        engine = engines.numbers.get(instruction.engine, NO_ENGINE)
        after: list[int] = []
        for cell in reads:
            after += cell.writers.values()
            cell.space.sums = 0
        for cell in writes:
            earlier = [*cell.readers.values()]
            for other in cell.overlaps:
                earlier += other.readers.values()
            if move is None or cell.space.storage.on_chip:
                earlier += cell.writers.values()
            # An engine need not wait for its own results before it overwrites something.
            after += [~task if tasks.engine[task] == engine != NO_ENGINE else task for task in earlier]
        if registers:
            after += [self._registers[register] for register in registers if register in self._registers]

        if instruction.engine == "tensor" and op != "core_barrier":
            space = writes[0].space
            task = engines.matmul(instruction, after, space.sums if space.storage.address is None else 0)
            space.sums += 1
        elif op in _MEETINGS:
            task = self._meet(instruction, after)
        elif move:
            task = engines.transfer(move, op, after)
            engines.span.loads += writes[0].space.storage.on_chip and not reads[0].space.storage.on_chip
            if move.is_narrow_store:
                self.notes[_NARROW_STORE] = None
        elif instruction.engine == "dma":
            task = self._collective(instruction)
        elif instruction.engine == "sync":
            task = engines.on_registers(instruction, after)
        else:
            task = engines.stream(instruction, after)

        # In source order, an engine's or a queue's task stands for all its earlier ones.
        key = ~task if tasks.reorder else tasks.account[task]
        for cell in reads:
            self._note(cell.readers, key, task)
        for cell in writes:
            if move is None or cell.space.storage.on_chip:
                cell.writers, cell.readers = {key: task}, {}
            else:
                self._note(cell.writers, key, task)
            for other in cell.overlaps:
                self._note(other.writers, key, task)
        if registers:
            self._registers.update((output, task) for output in instruction.outputs if isinstance(output, Register))

    def _note(self, users: dict[int, int], key: int, task: int) -> None:
        if len(users) >= _LONGEST_LIST:
            earlier = self._tasks.join(users.values())
            users.clear()
            users[~earlier] = earlier
        users[key] = task

    def _meet(self, instruction: Instruction, after: list[int]) -> int:
        """The engine that issues a barrier or an exchange stands still until the other core's has come as far."""
        engines, costs, op = self._engines, self._target.costs, instruction.op
        engine = instruction.engine if op == "core_barrier" else "gpsimd"
        arrival = engines.occupy(engine, "", 0.0, op, after)
        by_gpsimd = instruction.options.get("dma_engine") == "gpsimd_dma"
        handshake_ns = 0.0 if by_gpsimd else costs.exchange_handshake_ns
        met = engines.wait(OTHER_CORE, costs.core_barrier_ns if op == "core_barrier" else handshake_ns, op, [arrival])
        self.meetings[op].append((arrival, met))
        if op == "core_barrier":
            engines.occupy(engine, "", 0.0, op, [met])
            return met
        if by_gpsimd:
            duration = costs.gpsimd_exchange_ns + instruction.inputs[0].nbytes / costs.gpsimd_dma_bytes_per_ns
            return engines.occupy(engine, ISSUING, duration, op, [met])
        return engines.transfer(engines.describe_move(instruction), op, [met])

    def _collective(self, instruction: Instruction) -> int:
        options = instruction.options
        groups = options.get("groups") or [{rank for pair in options["pairs"] for rank in pair}]
        ranks = max(map(len, groups))
        self.ranks = max(self.ranks, ranks)
        nbytes = max(sum(tensor.nbytes for tensor in side) for side in (instruction.reads, instruction.writes))
        in_sbuf = instruction.reads[0].storage.on_chip
        duration = overheads.collective_ns(instruction.op, nbytes, ranks, self._target, in_sbuf=in_sbuf)
        return self._drain(COLLECTIVE, duration, instruction.op)


def _number_calls(instructions: list[Instruction]) -> dict[Call, Call]:
    """Numbers the calls of each function apart, so that two cores agree even if one of them skips other functions."""
    made: Counter[str] = Counter()
    numbered = {}
    for call in dict.fromkeys(instruction.call for instruction in instructions):
        if call.serial >= 0:
            numbered[call] = Call(call.function, made[call.function])
            made[call.function] += 1
    return numbered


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
                found |= _find_cells(instruction.body, spaces)
            continue
        reads: list[Cell] = []
        writes: list[Cell] = []
        registers: list[Register] = []
        if instruction.op == "core_barrier":  # It orders all accesses to its tensor, as a write would.
            writes.append(spaces.whole(instruction.options["data"]))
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
