"""Runs a launch's cores in turn, each until it has to wait for the other."""

from collections import Counter, defaultdict
from functools import partial

import numpy as np

from ranvier.sim.dtypes import NUMPY, Array
from ranvier.sim.faults import KernelError, report
from ranvier.sim.replay import accuracy, ranks
from ranvier.sim.replay.alerts import THREAD, Fault, note_invalid_operation
from ranvier.sim.replay.core import Core, Step
from ranvier.sim.replay.ledger import Ledger, Place
from ranvier.sim.replay.memory import Hbm, Tiles
from ranvier.sim.replay.transfers import Transfers
from ranvier.sim.replay.workspace import SERIAL_BLAS, Workspace
from ranvier.sim.settings import Advance, Settings
from ranvier.sim.trace import Doubt, Instruction, Site, Storage, Trace


class Replay:
    def __init__(self, trace: Trace, workspace: Workspace) -> None:
        self._trace = trace
        self._hbm = Hbm()
        self._ledger = Ledger(trace)
        self.written = frozenset(self._ledger.writers)
        self._strict = False
        self._reported: set[tuple[str, Site]] = set()
        self._users: Counter[Storage] = Counter()
        self._cores = [self._bind_core(index, workspace) for index in range(len(trace.cores))]

    def _bind_core(self, index: int, workspace: Workspace) -> Core:
        program = self._trace.cores[index]
        kept = {result.storage for result in self._trace.results}
        releases: defaultdict[int, list[Step]] = defaultdict(list)
        for storage, position in self._ledger.last_uses[index].items():
            if storage not in kept:
                releases[position].append(partial(self._release, storage))
        tiles = Tiles(index, program, workspace)
        return Core(program, Transfers(index, tiles, self._hbm, self._ledger, self._doubt), releases)

    def run(self, arguments: dict[Storage, Array], settings: Settings, advance: Advance | None) -> dict[Storage, Array]:
        """Run on the bytes of the arguments, and give the bytes of the tensors returned."""
        self._strict = settings.strict
        activations = accuracy.activations(settings.device_rules, settings.resolve_perturb())
        self._reported.clear()
        self._users = Counter(storage for uses in self._ledger.last_uses for storage in uses)
        self._hbm.update(arguments)
        self._hbm.update({storage: data.copy() for storage, data in self._trace.constants.items()})
        self._ledger.begin(arguments)
        THREAD.alerts.clear()
        try:
            with SERIAL_BLAS, np.errstate(all="ignore", invalid="call", call=note_invalid_operation):
                programs = [core.run(activations, advance) for core in self._cores]
                while any(waiting := [next(program, None) for program in programs]):
                    self._meet(waiting)
            self._check_trips()
            results = {result.storage: self._hbm[result.storage] for result in self._trace.results}
            self._ledger.end(results, any(core.trips for core in self._cores))
            return results
        finally:
            self._hbm.clear()

    def _doubt(self, doubt: Doubt) -> None:
        if (doubt.code, doubt.site) not in self._reported:
            self._reported.add((doubt.code, doubt.site))
            report(doubt, self._strict)

    def _release(self, storage: Storage) -> None:
        self._users[storage] -= 1
        if not self._users[storage]:
            self._ledger.release(storage)
            self._hbm.pop(storage, None)

    def _check_trips(self) -> None:
        for (loop, first), (_, second) in zip(self._cores[0].trips, self._cores[-1].trips, strict=False):
            if first != second:
                counts = f"core 0 loops {first} times and core 1 {second} times"
                raise KernelError(
                    "nki-loop", f"{loop.site}: R15: both cores must follow the same control flow, but {counts}"
                )

    def _meet(self, waiting: list[Instruction | None]) -> None:
        present = [instruction for instruction in waiting if instruction]
        first, last = present[0], present[-1]
        if len(present) < len(waiting) or _purpose(first) != _purpose(last):
            self._check_trips()
            other = f"waits for something else at {last.site}" if last is not first else "has finished"
            raise KernelError("nki-race", f"{first.site}: a core waits at this {first.op}, but the other {other}")
        try:
            if first.op == "core_barrier":
                self._ledger.settle(first.options["data"])
            elif first.op == "sendrecv":
                self._exchange(present)
            else:
                ranks.communicate(present, [core.memory for core in self._cores])
        except Fault as fault:
            raise KernelError(fault.code, f"{first.site}: {first.op}: {fault.message}") from None
        THREAD.alerts.clear()

    def _exchange(self, instructions: list[Instruction]) -> None:
        memories = [core.memory for core in self._cores]
        sent = []
        for instruction, memory in zip(instructions, memories, strict=True):
            values, marks = memory.fetch(instruction, Place(memory.static(instruction, instruction.inputs[0])))
            sent.append((values.copy(), marks))
        for core, (instruction, memory) in enumerate(zip(instructions, memories, strict=True)):
            sender, dst = instruction.options["recv_from_rank"], instruction.dst
            values, marks = sent[sender]
            if instructions[sender].options["send_to_rank"] != core:
                raise Fault("nki-race", f"core {core} receives from core {sender}, which does not send to it")
            if (len(values), values.size, values.dtype) != (dst.shape[0], dst.size, NUMPY[dst.dtype]):
                given, wanted = f"{values.dtype}{list(values.shape)}", f"{dst.dtype}{list(dst.shape)}"
                raise Fault("nki-shape", f"core {sender} sends {given}, but core {core} expects {wanted}")
            marks = marks if marks is None else memory.poison.adopt(marks, memories[sender].poison)
            if op := instruction.options.get("reduce_op"):
                own, own_marks = sent[core]
                values = ranks.combine(op, [own, values.reshape(own.shape)])
                marks = own_marks if marks is None else np.maximum(marks, 0 if own_marks is None else own_marks)
            memory.deliver(instruction, Place(memory.static(instruction, dst)), values, marks)


def _purpose(instruction: Instruction) -> tuple[object, ...]:
    return instruction.op, instruction.options.get("data"), instruction.options.get("pipe_id")
