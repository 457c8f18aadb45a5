"""Turns one instruction into tasks on the engines of its core."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import product
from math import ceil
from typing import Any

from ranvier.sim.trace import Access, Call, Instruction, Storage
from ranvier.target import DMA_ENGINES, MX_PACKING, PARTITIONS, PARTITIONS_PER_DMA_ENGINE, Target, cycles
from ranvier.target.ranges import IN_EVERY_TABLE_SET, Tables
from ranvier.timing import describe
from ranvier.timing.tasks import NO_ENGINE, Account, Flow, Tasks

ENGINES = ("tensor", "vector", "scalar", "gpsimd", "sync", "dma")
ISSUING, TABLES = "issuing transfers", "loading tables"
OTHER_CORE, DEVICE_LOOP, COLLECTIVE = "the other core", "a device loop", "a collective"
THROTTLE = "its throttle"

TRANSFERS = frozenset({"dma_copy", "dma_transpose", "dma_compute", "sendrecv"})
_ISSUERS = ("gpsimd", "sync", "scalar")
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
    loads: int = 0

    @property
    def only_loads(self) -> bool:
        return 0 < self.loads == self.instructions


class Engines:
    """The engines of one core. Work is counted into `span`, which the caller keeps current."""

    span: Span

    def __init__(self, tasks: Tasks, target: Target, core: int) -> None:
        self.tables = Tables()
        self.numbers = {engine: tasks.new_engine() for engine in (*ENGINES[:-1], "scalar's generator")}
        tasks.tensor_engines.add(self.numbers["tensor"])
        self._tasks, self._target, self._core = tasks, target, core
        self._own = {engine: self.account(engine) for engine in ENGINES}
        self._issuing = {engine: self.account(engine, ISSUING) for engine in _ISSUERS}
        self._queues = {engine: self.account("dma", f"from {engine}") for engine in _ISSUERS}
        self._latency = {engine: cycles.latency_ns(engine, target) for engine in ENGINES}
        self._products: dict[Hashable, tuple[float, int]] = {}
        self._streams: dict[Hashable, float] = {}
        self._moves: dict[Hashable, describe.Move] = {}
        self._array: dict[tuple[int, int], int] = {}
        """For each cell of the array, the last matmul there that used only a part of the array."""
        self._ports: dict[tuple[Hashable, str], int] = {}
        """The last task of each engine at each port that two engines share."""
        self._generating: list[int] = []
        self._loading_table: list[int] = []
        self._table_users: list[int] = []

    def account(self, engine: str, activity: str = "") -> int:
        return self._tasks.account_number(Account(self._core, engine, activity))

    def matmul(self, instruction: Instruction, after: list[int], sums: int) -> int:
        """`sums` matmuls have gone into the same tile since it was last read."""
        options, inputs = instruction.options, instruction.inputs[:2]
        modes = instruction.op, options.get("is_transpose"), options.get("double_row"), options.get("onezero")
        key = inputs[0].shape, inputs[0].dtype, inputs[-1].shape, inputs[-1].dtype, modes
        known = self._products.get(key)
        if known is None:
            work = describe.product(instruction)
            flops = 0 if work.transpose else 2 * inputs[0].size * work.columns
            flops *= MX_PACKING if instruction.op == "nc_matmul_mx" else 1
            known = self._products[key] = cycles.product_ns(work, self._target), flops
        duration, flops = known
        self.span.flops += flops
        if sums >= cycles.PSUM_SUMS_MAX:
            duration += cycles.DEEP_SUM_NS
        engine, account = self.numbers["tensor"], self._own["tensor"]
        rows, columns = size = options.get("tile_size", _WHOLE_ARRAY)
        if size == _WHOLE_ARRAY:
            if self._array:
                after += self._array.values()
                self._array.clear()
            return self._tasks.add(engine, account, duration, self._latency["tensor"], instruction.op, after)

        # The engine goes on to the next matmul early, but this one's cells are taken until its result is ready.
        row, column = options["tile_position"]
        cells = list(product(range(row, row + rows, _ARRAY_CELL), range(column, column + columns, _ARRAY_CELL)))
        after += {self._array[cell] for cell in cells if cell in self._array}
        held = duration * rows * columns / PARTITIONS**2
        task = self._tasks.add(engine, account, held, duration - held, instruction.op, after)
        self._array.update(dict.fromkeys(cells, task))
        return task

    def stream(self, instruction: Instruction, after: list[int]) -> int:
        engine, op = instruction.engine, instruction.op
        key: list[Hashable] = [op, engine, *map(instruction.options.get, ("op", "op0", "op1"))]
        in_psum: list[Hashable] = []
        for operand in instruction.outputs + instruction.inputs:
            if isinstance(operand, Access):
                key += operand.shape, operand.strides, operand.dtype, operand.storage.memory, not operand.shift
                if operand.storage.memory == "psum":
                    in_psum.append(operand.storage)
            else:
                key.append(op == "memset" and operand == 0)
        duration = self._streams.get(geometry := tuple(key))
        if duration is None:
            duration = self._streams[geometry] = cycles.stream_ns(describe.stream(instruction), self._target)
        needs_table = op == "activation" and instruction.options["op"] not in IN_EVERY_TABLE_SET
        if needs_table:
            after += self._table_load(instruction.options["op"])

        # Each is a port, and the other engine that uses it.
        ports: list[tuple[Hashable, str]] = []
        if not self._target.separate_ports:
            in_psum = ["psum"] if in_psum else []
            if engine != "scalar":
                ports.append(("sbuf", "vector" if engine == "gpsimd" else "gpsimd"))
        ports += [(tile, "vector" if engine == "scalar" else "scalar") for tile in in_psum]
        after += [~self._ports[port] for port in ports if port in self._ports]
        task = self._tasks.add(self.numbers[engine], self._own[engine], duration, self._latency[engine], op, after)
        for port, _ in ports:
            self._ports[port, engine] = task
        if needs_table:
            self._table_users.append(~task)
        return task

    def _table_load(self, function: str) -> list[int]:
        """What an activation waits for. Even with reordering, a set is loaded after the last use of the old one."""
        if self.tables.must_load(function):
            load = self.occupy("scalar", TABLES, self._target.costs.table_load_ns, "table load", self._table_users)
            self._loading_table, self._table_users = [~load], []
        return self._loading_table

    def on_registers(self, instruction: Instruction, after: list[int]) -> int:
        """Assumed: it takes one issue interval, or a transfer's latency if it goes to HBM."""
        in_hbm = any(not tensor.storage.on_chip for tensor in instruction.reads + instruction.writes)
        duration = self._target.dma_latency_ns if in_hbm else cycles.sequencer_ns(self._target)
        return self.occupy("sync", "", duration, instruction.op, after)

    def occupy(self, engine: str, activity: str, duration: float, label: str, after: list[int]) -> int:
        return self._tasks.add(self.numbers[engine], self.account(engine, activity), duration, 0.0, label, after)

    def wait(self, reason: str, duration: float, label: str, after: list[int]) -> int:
        """Time in which no engine of this core works."""
        return self._tasks.add(NO_ENGINE, self.account("", reason), duration, 0.0, label, after)

    def describe_move(self, instruction: Instruction) -> describe.Move:
        options = instruction.options
        key: list[Hashable] = [instruction.op, options.get("dge_mode"), options.get("engine")]
        tensors: tuple[Any, ...] = instruction.outputs + instruction.inputs
        for tensor in tensors:
            partition = tensor.first_partition if tensor.storage.row_bytes else None
            key += tensor.shape, tensor.strides, tensor.dtype, partition, tensor.shift and tensor.shift.per_row
        move = self._moves.get(geometry := tuple(key))
        if move is None:
            move = self._moves[geometry] = describe.move(instruction, self._target)
        return move

    def transfer(self, move: describe.Move, label: str, after: list[int]) -> int:
        """The issuing engine waits for all that the transfer needs, but not for the data to arrive."""
        tasks, issuer = self._tasks, move.issuer
        self.span.hbm_bytes += move.hbm_bytes
        engine, account = self.numbers[issuer], self._issuing[issuer]
        if issuer == "scalar":
            trigger = tasks.add(
                engine, account, cycles.sequencer_ns(self._target), 0.0, label, after + self._generating
            )
            engine, account, after = self.numbers["scalar's generator"], self.account("", ISSUING), [trigger]
        delay = cycles.after_issue_ns(move.issue_ns, self._target)
        issued = tasks.add(engine, account, move.issue_ns, delay, label, after)
        if issuer == "scalar":
            self._generating = [~issued]
        queue = self._queues[issuer]
        task = tasks.add(NO_ENGINE, queue, move.occupancy.ns(), 0.0, label, [issued])
        tasks.flows[task] = Flow(queue, move.engines << DMA_ENGINES * self._core, *move.occupancy)
        return task

    def spill(self, tile: Storage, label: str, after: list[int]) -> int:
        """Spills or reloads a whole tile: between PSUM and SBUF with Vector, or between SBUF and HBM."""
        target, partitions = self._target, tile.shape[0]
        self.span.spilled_bytes += tile.nbytes
        if tile.memory == "psum":
            tiles = cycles.Tile("float32"), cycles.Tile("float32", in_psum=True)
            duration = cycles.stream_ns(cycles.Stream("tensor_copy", "vector", tile.row_bytes // 4, tiles), target)
            return self.occupy("vector", "", duration, label, after)
        copy = cycles.Transfer(partitions, 1, tile.row_bytes, reads_hbm=label == "reload", writes_hbm=label == "spill")
        engines = describe.engine_bits(0, ceil(partitions / PARTITIONS_PER_DMA_ENGINE))
        move = describe.Move("sync", target.dma_issue_ns, engines, cycles.transfer_occupancy(copy, target), tile.nbytes)
        return self.transfer(move, label, after)
