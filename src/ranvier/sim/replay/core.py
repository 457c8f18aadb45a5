"""One core's program, bound once to NumPy views and then run as often as the launch is called."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ranvier.sim.dtypes import FLOATS, Array
from ranvier.sim.faults import KernelError
from ranvier.sim.replay import arithmetic, engines, microscaling, selection
from ranvier.sim.replay.alerts import THREAD, Fault, Taint
from ranvier.sim.replay.convert import widen
from ranvier.sim.replay.functions import Function
from ranvier.sim.replay.poison import Origin
from ranvier.sim.replay.spread import spread
from ranvier.sim.replay.transfers import Transfers
from ranvier.sim.trace import Access, CoreTrace, Doubt, Instruction, Loop, Register, Storage
from ranvier.target import MX_GROUP_PARTITIONS, PARTITIONS

Step = Callable[[], None]

TRANSFERS = frozenset(
    {"dma_copy", "dma_transpose", "dma_compute", "register_move", "register_load", "register_store", "device_print"}
    | {"scalar_alu"}
)
_STATEFUL = frozenset(
    {
        "activation",
        "exponential",
        "scalar_tensor_tensor",
        "tensor_scalar_reduce",
        "tensor_scalar_cumulative",
        "select_reduce",
        "range_select",
    }
    | {"rng", "rand2", "dropout", "set_rng_seed", "rand_set_state", "rand_get_state"}
)
_EVALUATORS: dict[str, Callable[..., None]] = {
    **vars(engines),
    **vars(selection),
    **vars(microscaling),
    **vars(arithmetic),
}
_NEVER_MAKE_NAN = frozenset(
    {"dma_copy", "dma_transpose", "tensor_copy", "memset", "tensor_copy_predicated", "affine_select"}
)
_STRETCH_MAX = 1024
"""Progress is reported after this many instructions at most."""
_CLEAN = np.zeros((1, 1), np.uint8)


@dataclass(slots=True)
class _Stretch:
    instructions: list[Instruction] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)


@dataclass(slots=True)
class _Repeat:
    loop: Loop
    body: "list[_Part]"


_Part = _Stretch | _Repeat | Instruction | Step
"""A bare instruction waits for the other core or for other ranks. A bare step is housekeeping."""


class Core:
    def __init__(self, trace: CoreTrace, memory: Transfers, releases: dict[int, list[Step]]) -> None:
        """`releases` holds what to do once the instruction at each position has run for the last time."""
        self.memory = memory
        self.poison = memory.poison
        self.trips: list[tuple[Loop, int]] = []
        """How often each loop that depends on data has run."""
        self._engines = {name: engines.Engine() for name in ("vector", "scalar", "gpsimd")}
        self._births: defaultdict[int, list[Storage]] = defaultdict(list)
        for tile in trace.unproven:
            self._births[0 if tile.address else tile.first].append(tile)
        self._releases = releases
        self._parts = self._bind_body(trace.body, outermost=True)

    def _bind_body(self, body: list[Instruction | Loop], outermost: bool = False) -> list[_Part]:
        parts: list[_Part] = []
        stretch = None
        for item in body:
            if item.position in self._births:
                owners = {tile.memory if tile.address else tile: tile for tile in self._births[item.position]}
                parts += [partial(self.poison.unwritten, tile) for tile in owners.values()]
            if isinstance(item, Loop):
                parts.append(_Repeat(item, self._bind_body(item.body)))
                ended = [step for at in self._releases if item.position < at < item.end for step in self._releases[at]]
                parts += ended if outermost else []
                continue
            if item.op in TRANSFERS or item.op in _EVALUATORS:
                if stretch is None or parts[-1] is not stretch or len(stretch.steps) == _STRETCH_MAX:
                    parts.append(stretch := _Stretch())
                stretch.instructions.append(item)
                stretch.steps.append(self._bind(item))
            else:
                parts.append(item)
            if outermost and item.position in self._releases:
                parts += self._releases[item.position]
        return parts

    def _bind(self, instruction: Instruction) -> Step:
        if instruction.op in TRANSFERS:
            return partial(getattr(self.memory, instruction.op), instruction)
        if isinstance(instruction.options.get("offset"), Register):
            return partial(self._evaluate_staged, instruction)
        view = self.memory.tiles.view
        arguments: list[Any] = [self._engines[instruction.engine]] if instruction.op in _STATEFUL else []
        for operand in instruction.outputs + instruction.inputs:
            if isinstance(operand, Access):
                shape = operand.shape
                flat = None if len(shape) == 2 else (shape[0], operand.size // shape[0])
                if (
                    operand.shift
                    or (0 in operand.strides and operand in instruction.outputs)
                    or (operand := view(operand, flat)) is None
                ):
                    return partial(self._evaluate_staged, instruction)
            arguments.append(operand)
        return partial(_EVALUATORS[instruction.op], *arguments, *instruction.options.values())

    def _evaluate_staged(self, instruction: Instruction) -> None:
        """Run an instruction whose operands have run-time offsets, or need a copy to be flat and distinct."""
        targets = [self._array(instruction, each) for each in instruction.outputs]
        outputs = [_flat(each.copy() if each is not None and 0 in each.strides else each) for each in targets]
        inputs = [_flat(self._array(instruction, each)) for each in instruction.inputs]
        state = [self._engines[instruction.engine]] if instruction.op in _STATEFUL else []
        _EVALUATORS[instruction.op](*state, *outputs, *inputs, *self._settled(instruction).options.values())
        for target, output in zip(targets, outputs, strict=True):
            if target is not None:
                target[...] = output.reshape(target.shape)

    def _settled(self, instruction: Instruction) -> Instruction:
        """The instruction with its `offset`, if that is a register, replaced by the register's value."""
        offset = instruction.options.get("offset")
        if not isinstance(offset, Register):
            return instruction
        return replace(instruction, options={**instruction.options, "offset": self.memory.number(offset)})

    def _array(self, instruction: Instruction, operand: Any) -> Any:
        return self.memory.array(self.memory.static(instruction, operand)) if isinstance(operand, Access) else operand

    def run(self, activations: dict[str, Function], progress: Callable[[int], object] | None) -> Iterator[Instruction]:
        """Run the program, pausing at each instruction that needs another core."""
        self.poison.shadows.clear()
        self.memory.registers.clear()
        self.trips.clear()
        for engine in self._engines.values():
            engine.activations = activations
            engine.seeds[...] = self.memory.core
        return self._run_parts(self._parts, progress)

    def _run_parts(self, parts: list[_Part], progress: Callable[[int], object] | None) -> Iterator[Instruction]:
        for part in parts:
            if isinstance(part, _Stretch):
                self._run_stretch(part)
                if progress:
                    progress(len(part.steps))
            elif isinstance(part, _Repeat):
                for _ in self._passes(part.loop):
                    yield from self._run_parts(part.body, progress)
                self.poison.forget_dead(part.loop.end)
            elif isinstance(part, Instruction):
                yield part
                if progress:
                    progress(1)
            else:
                part()

    def _passes(self, loop: Loop) -> Iterator[None]:
        number, passes = self.memory.number, 0
        try:
            if loop.upper is None:
                while number(loop.counter):
                    passes += 1
                    yield
            else:
                for value in range(number(loop.lower), number(loop.upper), loop.step):
                    self.memory.registers[loop.counter] = value
                    passes += 1
                    yield
        except Fault as fault:
            raise KernelError(fault.code, f"{loop.site}: {fault.message}") from None
        if loop.trips is None:
            self.trips.append((loop, passes))

    def _run_stretch(self, stretch: _Stretch) -> None:
        shadows, alerts = self.poison.shadows, THREAD.alerts
        try:
            for instruction, step in zip(stretch.instructions, stretch.steps, strict=True):
                if shadows:
                    self._run_with_poison(instruction, step)
                else:
                    step()
                if alerts:
                    self._attend(instruction)
        except Fault as fault:
            raise KernelError(fault.code, f"{instruction.site}: {instruction.op}: {fault.message}") from None

    def _run_with_poison(self, instruction: Instruction, step: Step) -> None:
        if instruction.op in TRANSFERS or not self.poison.concerns(instruction):
            step()
        elif not instruction.outputs:
            self.poison.escape(self.poison.marks(instruction.inputs[0]), instruction.site, "used as a seed")
            step()
        else:
            self._spread(instruction, step)
        if THREAD.alerts:
            self._attend(instruction)
        self.poison.forget_dead(instruction.position)

    def _spread(self, instruction: Instruction, step: Step) -> None:
        dst, *others = (self.memory.static(instruction, each) for each in instruction.writes)
        marks = [self._marks(instruction, each) for each in instruction.inputs]
        values = [_flat(self._array(instruction, each)) for each in instruction.inputs]
        result = spread(self._settled(instruction), marks, values, self._marks(instruction, dst).copy())
        rows = self._reduce_marks(instruction, result)
        if instruction.op == "tensor_scalar_cumulative" and instruction.options["reduce_cmd"] == "reduce":
            result = np.maximum(result, rows)
        step()
        self.poison.set(dst, result)
        if instruction.op == "quantize_mx":
            further = np.split(result[::MX_GROUP_PARTITIONS], len(others))
        else:
            further = [np.broadcast_to(rows, (other.shape[0], other.free_size)) for other in others]
        for other, its_marks in zip(others, further, strict=True):
            self.poison.set(other, its_marks)

    def _marks(self, instruction: Instruction, operand: Any) -> Array:
        if not isinstance(operand, Access):
            return _CLEAN
        marks = self.poison.marks(self.memory.static(instruction, operand))
        shape = (operand.shape[0], operand.free_size)
        return np.broadcast_to(_CLEAN, shape) if marks is None else marks.reshape(shape)

    def _reduce_marks(self, instruction: Instruction, result: Array) -> Array:
        """The marks of each row's reduction, kept in step with the engine's registers where it uses them."""
        rows: Array = result.max(1, keepdims=True)
        command = instruction.options.get("reduce_cmd")
        if command is None:
            return rows
        shadow = self.poison.shadows.pop(instruction.engine, np.zeros((PARTITIONS, 1), np.uint8))
        lanes = shadow[: len(rows)]
        if command not in ("idle", "reduce"):
            shadow[...] = 0
        if command not in ("idle", "reset"):
            np.maximum(lanes, rows, out=lanes)
        if shadow.any():
            self.poison.shadows[instruction.engine] = shadow
        return lanes

    def _attend(self, instruction: Instruction) -> None:
        alerts = THREAD.alerts.copy()
        for alert in alerts:
            if alert is not None:
                self._taint(instruction, alert)
        if None in alerts and instruction.op not in _NEVER_MAKE_NAN and self._made_nan(instruction):
            message = f"{instruction.op} makes a NaN from data that has none; the runtime reports that as status 1003"
            self.memory.doubt(Doubt("nki-nan", message, instruction.site))
        THREAD.alerts.clear()

    def _taint(self, instruction: Instruction, taint: Taint) -> None:
        origin = Origin("nki-poison" if taint.invalid else "nki-undocumented", f"{taint.cause}, at {instruction.site}")
        mark = self.poison.mark_for(origin, taint.invalid)
        for index, output in enumerate(instruction.writes):
            if not output.storage.on_chip:
                self.poison.escape(taint.where * np.uint8(mark), instruction.site, "written to HBM")
            elif output.size == taint.where.size:
                self.poison.add(self.memory.static(instruction, output), taint.where, mark)
            elif index or instruction.op in TRANSFERS:
                rows = taint.where.any(1, keepdims=True) if index else np.True_
                where = np.broadcast_to(rows, (output.shape[0], output.free_size))
                self.poison.add(self.memory.static(instruction, output), where, mark)
        if "reduce_cmd" in instruction.options and instruction.options["reduce_cmd"] not in ("idle", "reset"):
            shadow = self.poison.shadows.setdefault(instruction.engine, np.zeros((PARTITIONS, 1), np.uint8))
            shadow[: len(taint.where)][taint.where.any(1)] = mark

    def _made_nan(self, instruction: Instruction) -> bool:
        """Given that the processor flagged an invalid operation, whether it left a NaN that is not poison anyway."""
        for output in instruction.writes:
            if output.dtype not in FLOATS:
                continue
            if not output.storage.on_chip:
                return True
            unknown = np.isnan(widen(_flat(self._array(instruction, output))))
            if (unknown & (self._marks(instruction, output) == 0) & ~self._given_nan(instruction, output)).any():
                return True
        return False

    def _given_nan(self, instruction: Instruction, output: Access) -> Any:
        """The elements of `output` whose inputs were NaN already. A signalling NaN raises the same flag."""
        given: Any = np.False_
        for operand in instruction.inputs if instruction.engine not in ("tensor", "dma") else ():
            if isinstance(operand, Access) and operand.dtype in FLOATS and operand.storage is not output.storage:
                unknown = np.isnan(widen(_flat(self._array(instruction, operand))))
                if len(unknown) == output.shape[0]:
                    given = given | (unknown if unknown.size == output.size else unknown.any(1, keepdims=True))
        return given


def _flat(operand: Any) -> Any:
    return operand.reshape(len(operand), -1) if isinstance(operand, np.ndarray) else operand
