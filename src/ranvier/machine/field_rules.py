"""Forms that the vendor's documents allow, but that real chips refuse or get wrong. docs/simulator.md has the reports.

R1   a tile as the bias of `copy`                R10  a number as the source of a predicated copy
R2   shared scratch without a name of its own    R11  `tensor_scalar` that multiplies 32-bit integers
R3   PSUM that outlives a device loop's trip     R12  more table sets than a launch may hold
R4   several sums in one tile of PSUM            R13  a collective on shared scratch, on one core
R5   a tile of PSUM used for a second sum        R14  cores that run different instructions
R6   a DMA's scalar offset in SBUF               R15  a device loop of fewer than two trips
R7   a static offset beside a scalar one         R16  inputs that may start on different partitions
R8   a scalar offset given as a tile             R17  a tensor past NKI's 32-bit addresses
R9   a static load inside a device loop
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator

from ranvier.base.affine import ZERO, Var
from ranvier.base.dtypes import DType
from ranvier.machine import ir
from ranvier.machine.code import Function, LaunchCode
from ranvier.machine.cost import descriptors
from ranvier.machine.fault import Fault
from ranvier.machine.footprint import live_in_psum
from ranvier.machine.ir import Access, Body, Buffer, Engine, Memory
from ranvier.target import PARTITIONS, Target, ranges

ELEMENTS_MAX = 2**31 - 1
DESCRIPTORS_MAX = 16_777_200
_GPSIMD_FUNCTIONS = ("add", "subtract", "multiply")
_ABSENT_FUNCTIONS = ("divide", "mod", "fmod", "power")


def launch_faults(code: LaunchCode, target: Target) -> Iterator[Fault]:
    if not code.arguments:
        yield Fault("arguments", "a launch takes no tensor, so NKI could not tell which framework calls it")
    functions = Counter(call.function for call in code.calls)
    runs = (
        0 if target.hardware_dge else sum(descriptors(function.body) * calls for function, calls in functions.items())
    )
    if runs > DESCRIPTORS_MAX:
        yield Fault(
            "descriptors", f"static transfers have {runs} runs, and a launch with over {DESCRIPTORS_MAX} may not load"
        )
    used = {fn for function in functions for fn in ir.activation_functions(function.body)}
    if (sets := _table_sets(used)) > ranges.TABLE_SETS_MAX:
        yield Fault("R12", f"{', '.join(sorted(used))} need {sets} table sets, and a launch may hold 8")


def _table_sets(functions: set[str]) -> int:
    """The fewest that hold all of `functions`."""
    choices = [sets for function in functions if (sets := ranges.table_sets(function))]
    return min(len(set(chosen)) for chosen in itertools.product(*choices))


def function_faults(function: Function, target: Target, cores: int) -> Iterator[Fault]:
    for operand in function.operands:
        if operand.size > ELEMENTS_MAX:
            yield Fault("R17", f"{operand.name} has {operand.size} elements")
    shared = Counter(each.name for each in _allocated(function.body) if each.memory is Memory.HBM and not each.private)
    for name, count in shared.items():
        if count > 1:
            yield Fault("R2", f"{count} shared tensors are named {name}")
    for instruction, _ in ir.instructions(function.body):
        for rule, problem in _instruction(instruction, target, cores, function.operands):
            yield Fault(rule, problem, instruction)
    yield from _loops(function.body, set())
    yield from _sums(function.body, target)


def _allocated(body: Body, times: int = 1) -> Iterator[Buffer]:
    """A buffer that a loop allocates is given twice."""
    for statement in body:
        if isinstance(statement, ir.Allocate):
            yield from itertools.repeat(statement.buffer, times)
        elif isinstance(statement, ir.Loop):
            yield from _allocated(statement.body, 2)


def _instruction(
    instruction: ir.Instruction, target: Target, cores: int, operands: tuple[Buffer, ...]
) -> Iterator[tuple[str, str]]:
    match instruction:
        case ir.Activation(fn="copy", bias=Access()) if not target.copy_takes_tile_bias:
            yield "R1", f"on {target.name}, `copy` refuses or drops a tile as its bias"
        case ir.CopyWhere(src=src) if not isinstance(src, Access):
            yield "R10", "the source of a predicated copy must be a tile"
        case ir.TensorScalar(src=src, stages=stages) | ir.ScalarTensorTensor(src=src, stages=stages):
            scales = any(stage.fn == "multiply" for stage in stages[: 1 + isinstance(instruction, ir.TensorScalar)])
            if scales and src.dtype in (DType.S32, DType.U32) and not target.integer_tensor_scalar_multiply:
                yield "R11", f"on {target.name}, 32-bit integers are multiplied by `tensor_tensor` on GpSimd"
            functions = [stage.fn for stage in stages]
            on_gpsimd = functions == ["rsqrt"] and target.gpsimd_rsqrt
            if (instruction.engine is Engine.GPSIMD) != on_gpsimd or any(fn in _ABSENT_FUNCTIONS for fn in functions):
                yield "function", f"{instruction.engine} does not run {' and '.join(functions)}"
        case ir.TensorTensor(fn=fn, engine=engine):
            if fn in _ABSENT_FUNCTIONS or (engine is Engine.GPSIMD and fn not in _GPSIMD_FUNCTIONS):
                yield "function", f"{engine} does not run {fn}"
        case ir.Exchange(dst=dst, src=src):
            if dst.buffer in operands or src.buffer in operands:
                yield "collective", "a collective touches an operand, and not scratch of its own"
            elif cores == 1 and not (dst.buffer.private and src.buffer.private):
                yield "R13", "on one core, a collective's buffers are private"
        case ir.Matmul(step=step) if ir.CORE in step.terms:
            yield "R14", "only one core starts a sum here"
        case ir.Dma(dst=dst, discard=discard):
            if discard and discard.count != dst.count:
                yield "R14", f"one core moves {dst.count} elements, and the other {discard.count}"
            yield from _offsets(instruction)
    if instruction.engine not in (Engine.DMA, Engine.SYNC):
        inputs = [each for each in ir.accesses(instruction)[1:] if each.buffer.memory is Memory.SBUF]
        if len(inputs) > 1 and any(each.buffer.partitions < PARTITIONS for each in inputs):
            yield "R16", "two inputs in SBUF may start on different partitions"
        if len({each.first_partition for each in ir.accesses(instruction)[1:]}) > 1:
            yield "R16", "two inputs start on different partitions"


def _offsets(dma: ir.Dma) -> Iterator[tuple[str, str]]:
    for access in dma.dst, dma.src:
        if access.shift and not access.pitch:
            if access.shift.buffer.memory is not Memory.REGISTER:
                yield "R6", "a DMA may read an offset in SBUF before it is written"
                yield "R8", "a scalar offset is given as a tile, and not as a register"
            if access.offset != ZERO:
                yield "R7", f"the static offset {access.offset} stands beside a run-time one"


def _loops(body: Body, outer_psum: set[Buffer]) -> Iterator[Fault]:
    for statement, psum in zip(body, live_in_psum(body), strict=True):
        if not isinstance(statement, ir.Loop):
            continue
        name = statement.var.name
        if statement.on_device:
            for tile in psum | outer_psum:
                yield Fault("R3", f"{tile.name} is live in PSUM across the device loop {name}")
            if statement.var.extent < 2:
                yield Fault("R15", f"the device loop {name} has {statement.var.extent} trips")
            for dma, _ in ir.instructions(statement.body):
                if isinstance(dma, ir.Dma) and dma.src.buffer.memory is Memory.HBM and not dma.src.shift:
                    yield Fault("R9", f"the device loop {name} holds a static load", dma)
        yield from _loops(statement.body, psum | outer_psum)


def _sums(body: Body, target: Target) -> Iterator[Fault]:
    """Each tile of PSUM that `body` allocates holds one sum of several steps, or any number of single products."""
    for place, statement in enumerate(body):
        if isinstance(statement, ir.Loop):
            yield from _sums(statement.body, target)
        elif isinstance(statement, ir.Allocate) and statement.buffer.memory is Memory.PSUM:
            matmuls = list(_matmuls(ir.scope_of(body, place), statement.buffer, ()))
            if all(matmul.step == ZERO for matmul, _ in matmuls):
                continue
            first = matmuls[0][0]
            in_parts = any(matmul.dst != first.dst for matmul, _ in matmuls) or any(
                var in matmul.dst.offset.terms for matmul, loops in matmuls for var in loops
            )
            starts = sum(
                math.prod(var.extent for var in loops if var not in matmul.step.terms)
                for matmul, loops in matmuls
                if matmul.step.bounds()[0] == 0
            )
            if in_parts and not target.psum_holds_several_sums:
                yield Fault("R4", f"parts of {statement.buffer.name} hold separate sums", first)
            elif starts > 1:
                yield Fault("R5", f"{statement.buffer.name} holds {starts} sums", first)


def _matmuls(body: Body, tile: Buffer, loops: tuple[Var, ...]) -> Iterator[tuple[ir.Matmul, tuple[Var, ...]]]:
    for statement in body:
        if isinstance(statement, ir.Loop):
            yield from _matmuls(statement.body, tile, (*loops, statement.var))
        elif isinstance(statement, ir.Matmul) and statement.dst.buffer is tile:
            yield statement, loops
