"""Puts the code of several kernels, each for one slice of its rows, into one loop over the slices.

`order` then makes a pipeline of that loop, so one kernel works on a slice while the one before it starts the next.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from ranvier.base.affine import Affine, Var
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.machine import ir
from ranvier.machine.ir import Body, Buffer, Engine, Memory
from ranvier.machine.lineup import tables_for
from ranvier.machine.order import with_unique_tiles
from ranvier.target import PARTITIONS, Target

UNROLLED_MAX = 4
SHORT_ROOT = 64
"""GpSimd takes four times as long as Scalar for each element."""


def relay_body(bodies: Sequence[Body], handed: Collection[Buffer], counters: Sequence[Var], target: Target) -> Body:
    """Each slice has its own of the `handed` tiles. What is the same for all slices is done once."""
    seen: Counter[str] = Counter()
    body = tuple(statement for each in bodies for statement in with_unique_tiles(_spelt_out(each), seen, {}))
    if not shares_tables(ir.activation_functions(body)):
        body = ir.map_instructions(body, lambda instruction: _without_tables(instruction, target))
    varying = _varying(body, handed, counters)
    before, within = list[ir.Statement](), list[ir.Statement](map(ir.Allocate, handed))
    for statement in body:
        used = {statement.buffer} if isinstance(statement, ir.Allocate) else ir.buffers(statement)
        (before if varying.isdisjoint(used) else within).append(statement)
    return *before, *ir.nest(counters, tuple(within))


def tabulated(body: Body, target: Target) -> set[str]:
    """The functions that only Scalar can do."""
    return ir.activation_functions(ir.map_instructions(body, lambda step: _without_tables(step, target)))


def shares_tables(functions: Iterable[str]) -> bool:
    return tables_for(functions) != frozenset()


def _spelt_out(body: Body) -> Body:
    """`order` can move the steps of a short loop apart only once it is unrolled."""
    statements: list[ir.Statement] = []
    for statement in body:
        if isinstance(statement, ir.Loop) and _is_short(statement):
            inner, var = _spelt_out(statement.body), statement.var
            statements += (each for trip in range(var.extent) for each in ir.substitute(inner, {var: Affine(trip)}))
        else:
            statements.append(statement)
    return tuple(statements)


def _is_short(loop: ir.Loop) -> bool:
    steps = ir.instructions((loop,))
    others = sum(times for step, times in steps if step.engine is not Engine.TENSOR)
    on_fixed_partitions = not any(each.first_partition.terms for step, _ in steps for each in ir.accesses(step))
    return len({step.engine for step, _ in steps}) > 1 and others <= UNROLLED_MAX and on_fixed_partitions


def _without_tables(step: ir.Instruction, target: Target) -> list[ir.Statement]:
    """A norm's few roots go to GpSimd, so that Scalar can keep the tables of the activation that follows."""
    if not (isinstance(step, ir.Activation) and step.fn == Chip.RSQRT and target.gpsimd_rsqrt):
        return [step]
    if step.total or step.dst.count > SHORT_ROOT or step.dst.buffer.memory is not Memory.SBUF:
        return [step]
    if step.dst.first_partition != step.src.first_partition or step.dst.first_partition.constant:
        return [step]
    buffer = Buffer(f"{step.dst.buffer.name}_square", Memory.SBUF, DType.F32, PARTITIONS, step.dst.count)
    square = ir.whole(buffer, step.dst.partitions)
    scaling = ir.Stage(Chip.MULTIPLY, 1.0 if step.scale is None else step.scale)
    stages = (scaling,) if step.bias is None else (scaling, ir.Stage(Chip.ADD, step.bias))
    return [
        ir.Allocate(buffer),
        ir.TensorScalar(Engine.VECTOR, square, step.src, stages),
        ir.TensorScalar(Engine.GPSIMD, step.dst, square, (ir.Stage(Chip.RSQRT, 0.0),)),
    ]


def _varying(body: Body, handed: Collection[Buffer], counters: Sequence[Var]) -> set[Buffer]:
    """The buffers whose every use must stay in the loop."""
    tiles = {each.buffer for each in body if isinstance(each, ir.Allocate) and each.buffer.memory is Memory.SBUF}
    found, written = set(handed), []
    for statement in body:
        steps = [step for step, _ in ir.instructions((statement,))]
        written.append({access.buffer for step in steps for access in ir.results(step)})
        accesses = (access for step in steps for access in ir.accesses(step))
        found |= {access.buffer for access in accesses if not access.offset.terms.keys().isdisjoint(counters)}
        found |= written[-1] - tiles
    while True:
        count, read = len(found), set[Buffer]()
        for statement, results in zip(body, written, strict=True):
            if not found.isdisjoint(ir.buffers(statement)):
                found |= results
                read |= ir.buffers(statement)
            else:  # A tile that changes after the loop has read it must be made anew for each slice.
                found |= results & read
        if len(found) == count:
            return found
