"""Proves, on the rolled loops, that a function obeys the hardware. A failure is a bug in the compiler.

scope            every counter and tile is defined where it is used, and a device loop's counter is never used
bounds           every access stays inside its buffer, for all values of the counters
partitions       an operand starts on a partition that is legal for its height
pattern          an access pattern fits the fields of an instruction
memory           each engine touches only the memories that it can reach
shape            operands agree in partitions and elements
type             operands have types that the instruction takes
matmul           Tensor-engine tiles are within the array and one PSUM bank, and a sum starts by overwriting
capacity         the live tiles fit SBUF and PSUM, with those that are kept between kernels
device-loop      device loops do not nest
pipeline         nothing that outlives an iteration is written in one stage of a loop and used in another
pair             neither side of a pair uses what the other writes, and the guests get all their turns
barrier          a barrier parts any two uses of a tensor in HBM in which the cores could race
instructions     a launch is within its budget

`field_rules` adds what real chips have been seen to refuse or get wrong.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator

from ranvier import target as chip
from ranvier.base.affine import Affine, Var
from ranvier.base.dtypes import DType
from ranvier.machine import ir
from ranvier.machine.code import Function, Invoke, LaunchCode, Pair
from ranvier.machine.fault import Fault
from ranvier.machine.field_rules import function_faults, launch_faults
from ranvier.machine.ir import Access, Body, Buffer, Engine, Memory
from ranvier.machine.operand_rules import operand_faults
from ranvier.machine.weave import given_ticks, is_weavable, ticks_of
from ranvier.target import Target

HBM_DIMS = 5


def verify_launch(code: LaunchCode, budget: int, target: Target, cores: int = 1) -> Iterator[Fault]:
    yield from launch_faults(code, target)
    yield from _pairs(code, target)
    for function, _, instances in code.calls:
        counts = [member.instances for member in function.members if member.instances > 1]
        if len(instances) != len(counts) or not all(map(operator.contains, map(range, counts), instances)):
            yield Fault("bounds", f"{function.name} is called as instance {instances}, and has {counts}")
    if code.tiles:
        yield from _between_kernels(code, target)
    if cores > 1:
        yield from _between_cores(code)
    if code.instructions > budget:
        yield Fault("instructions", f"{code.instructions} instructions after unrolling, and the budget is {budget}")


def _pairs(code: LaunchCode, target: Target) -> Iterator[Fault]:
    """Their members are verified apart, which holds for any alternation of independent ones."""
    for pair, tensors, _ in dict.fromkeys(code.calls):
        if not isinstance(pair, Pair):
            continue
        first_guest = sum(len(host.operands) for host in pair.hosts)
        shared = set(tensors[:first_guest]).intersection(tensors[first_guest:])
        for number, operand in zip(tensors, pair.operands, strict=True):
            if operand in pair.written and number in shared:
                yield Fault("pair", f"{pair.name} writes {operand.name}, which its other side uses")
    for pair in dict.fromkeys(function for function, _, _ in code.calls):
        if not isinstance(pair, Pair):
            continue
        yield from _capacity(pair, target)
        if not is_weavable(pair.body):
            yield Fault("pair", f"{pair.name} holds something that stops all engines")
        if sum(map(given_ticks, pair.paced)) != ticks_of(pair.guests):
            yield Fault("pair", f"{pair.name} does not give its guests all their turns")


def _capacity(function: Function, target: Target) -> Iterator[Fault]:
    sbuf_bytes, psum_banks, _ = function.footprint
    if sbuf_bytes > target.sbuf_bytes:
        yield Fault("capacity", f"{sbuf_bytes} bytes a partition are live in SBUF, which holds {target.sbuf_bytes}")
    if psum_banks > chip.PSUM_BANKS:
        yield Fault("capacity", f"{psum_banks} banks are live in PSUM, which has {chip.PSUM_BANKS}")


def _between_kernels(code: LaunchCode, target: Target) -> Iterator[Fault]:
    last = {number: place for place, call in enumerate(code.calls) for number in call.tensors}
    live: dict[int, int] = {}
    for place, (function, tensors, _) in enumerate(code.calls):
        for number, operand in zip(tensors, function.operands, strict=True):
            if tile := code.tiles.get(number):
                if (operand.memory, operand.size) != (tile.memory, tile.size):
                    yield Fault("memory", f"{function.name} does not take {operand.name} as the tile that it is")
                elif number not in live and operand not in function.written:
                    yield Fault("scope", f"{function.name} reads {operand.name}, which this launch has not written")
                live[number] = tile.size * tile.dtype.bytes
        if (total := function.footprint.sbuf_bytes + sum(live.values())) > target.sbuf_bytes:
            yield Fault("capacity", f"{total} bytes a partition are live in SBUF during {function.name}")
        live = {number: size for number, size in live.items() if last[number] > place}


def _between_cores(code: LaunchCode) -> Iterator[Fault]:
    """Two uses of a tensor are safe if both only read, if a barrier parts them, or if each core keeps to one half."""
    since_barrier: dict[int, set[tuple[bool, int]]] = defaultdict(set)
    for step in code.steps:
        if not isinstance(step, Invoke):
            since_barrier[step.tensor].clear()
            continue
        function = step.function
        for number, operand in zip(step.tensors, function.operands, strict=True):
            if operand in function.halves:
                writes, half = operand in function.written, function.halves[operand]
                if any((writes or wrote) and (not half or half != other) for wrote, other in since_barrier[number]):
                    yield Fault("barrier", f"{function.name} uses {operand.name} while the other core may still")
                since_barrier[number].add((writes, half))


def verify(function: Function, target: Target, cores: int) -> Iterator[Fault]:
    defined: set[Buffer | Var] = {*function.operands, ir.CORE} if cores > 1 else set(function.operands)
    defined.add(ir.instance_of(function.instances))
    yield from _body(function.body, defined, target, None)
    yield from function_faults(function, target, cores)
    yield from _capacity(function, target)
    for store, _ in ir.instructions(function.body) if cores > 1 else ():
        if isinstance(store, ir.Dma) and store.dst.buffer.memory is Memory.HBM and not store.dst.buffer.private:
            apart = store.discard or store.dst.pitch or ir.CORE in (store.dst.offset + store.dst.shift_value).terms
            if not apart:
                yield Fault("barrier", f"both cores write the same elements of {store.dst.buffer.name}", store)


def _pipeline(loop: ir.Loop) -> Iterator[Fault]:
    fresh = {statement.buffer for statement in loop.body if isinstance(statement, ir.Allocate)}
    written = {access.buffer for instruction, _ in ir.instructions(loop.body) for access in ir.results(instruction)}
    seen: set[Buffer] = set()
    for stage in loop.stages:
        used = {buffer for statement in stage for buffer in ir.buffers(statement)}
        for buffer in (used & seen & written) - fresh:
            yield Fault("pipeline", f"two stages of the loop {loop.var.name} use {buffer.name}, which it writes")
        seen |= used


def _body(body: Body, outer: set[Buffer | Var], target: Target, no_device_loop: str | None) -> Iterator[Fault]:
    defined = set(outer)
    for statement in body:
        if isinstance(statement, ir.Allocate):
            defined.add(statement.buffer)
            if statement.buffer.memory is not Memory.HBM and not 0 < statement.buffer.partitions <= chip.PARTITIONS:
                yield Fault("partitions", f"{statement.buffer.name} has {statement.buffer.partitions} partitions")
        elif isinstance(statement, ir.Instruction):
            for rule, problem in _instruction(statement, defined, target):
                yield Fault(rule, problem, statement)
        elif isinstance(statement, ir.GuestTurns):
            yield Fault("scope", f"{statement.guest} is not defined here")
        elif statement.on_device:
            if no_device_loop:
                yield Fault("device-loop", f"the device loop {statement.var.name} {no_device_loop}")
            yield from _body(statement.body, defined, target, "is inside another")
        else:
            yield from _pipeline(statement) if statement.cuts else ()
            yield from _body(statement.body, defined | {statement.var}, target, no_device_loop)


def _instruction(instruction: ir.Instruction, defined: set[Buffer | Var], target: Target) -> Iterator[tuple[str, str]]:
    accesses = ir.accesses(instruction)
    indices: list[Affine] = [index for access in accesses for index in (access.offset, access.first_partition)]
    if isinstance(instruction, (ir.Matmul, ir.Iota)):
        indices.append(instruction.step if isinstance(instruction, ir.Matmul) else instruction.start)
    names: list[Buffer | Var] = [access.buffer for access in accesses]
    for name in names + [var for index in indices for var in index.terms]:
        if name not in defined:
            yield "scope", f"{name.name} is not defined here"
    for access in accesses:
        yield from _bounds(access)
        if access.buffer.memory is not Memory.HBM:
            yield from _on_chip(access, instruction.engine)
    yield from operand_faults(instruction, target)


def _bounds(access: Access) -> Iterator[tuple[str, str]]:
    """The rows of a gather or a scatter are data: the graph keeps them in range, and the DMA engine checks them."""
    buffer = access.buffer
    first, last = (access.offset + access.shift_value).bounds()
    last += sum(stride * (count - 1) for stride, count in access.dims[bool(access.pitch) :])
    if first < 0 or (last + 1) * access.dtype.bytes > buffer.size * buffer.dtype.bytes:
        yield "bounds", f"reaches elements {first} to {last} of {buffer.name}, which holds {buffer.size}"
    if any(stride < 0 or count < 1 for stride, count in access.dims):
        yield "pattern", f"{access.dims} has a negative stride or an empty dimension"
    if buffer.size * buffer.dtype.bytes % access.dtype.bytes or (
        buffer.memory is not Memory.SBUF and access.dtype.bytes != buffer.dtype.bytes
    ):
        yield "type", f"{buffer.name} holds {buffer.dtype}, and is viewed as {access.dtype}"
    if buffer.memory is Memory.HBM and len(access.dims) > HBM_DIMS:
        yield "pattern", f"{len(access.dims)} dimensions, and a view has at most {HBM_DIMS}"
    if access.shift and (buffer.memory is not Memory.HBM or access.shift.dtype is not DType.S32):
        yield "type", "a run-time offset is an int32, and addresses HBM"


def _on_chip(access: Access, engine: Engine) -> Iterator[tuple[str, str]]:
    buffer, start = access.buffer, access.first_partition
    lowest, highest = start.bounds()
    if lowest < 0 or access.partitions < 1 or highest + access.partitions > buffer.partitions:
        yield (
            "bounds",
            f"reaches {highest + access.partitions} partitions of {buffer.name}, which has {buffer.partitions}",
        )
    alignment = 32 if access.partitions <= 32 else 64 if access.partitions <= 64 else chip.PARTITIONS
    if engine is not Engine.DMA and any(part % alignment for part in (start.constant, *start.terms.values())):
        yield "partitions", f"{access.partitions} partitions start at {start}, and not at a multiple of {alignment}"
    if len(access.dims) > chip.PATTERN_FREE_DIMS:
        yield "pattern", f"{len(access.dims)} free dimensions, and an instruction takes {chip.PATTERN_FREE_DIMS}"
    if any(
        count > chip.PATTERN_COUNT_MAX or (count > 1 and stride > chip.PATTERN_STRIDE_MAX)
        for stride, count in access.dims
    ):
        yield "pattern", f"{access.dims} does not fit 16-bit strides and counts"
    if access.count > (chip.PSUM_ELEMENTS_MAX if buffer.memory is Memory.PSUM else chip.PATTERN_COUNT_MAX):
        yield "pattern", f"{access.count} elements a partition of {buffer.memory} are too many for one instruction"
