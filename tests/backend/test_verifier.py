"""The verifier is handed a broken program for each of its rules."""

from dataclasses import replace

import pytest

from ranvier import compiler
from ranvier.base.affine import ZERO, Affine, Var
from ranvier.base.dtypes import DType
from ranvier.errors import InternalError
from ranvier.machine import ir
from ranvier.machine.code import Function, Invoke, LaunchCode, Meeting
from ranvier.machine.ir import Access, Buffer, Engine, Memory, Stage, whole
from ranvier.machine.verify import verify, verify_launch
from ranvier.target import TARGETS
from tests.backend import cases


def tile(name, size=512, dtype=DType.F32, memory=Memory.SBUF, partitions=128):
    return whole(Buffer(name, memory, dtype, partitions, size))


HBM = Buffer("input", Memory.HBM, DType.F32, 0, 4 * 128 * 512)
A, B, SQUARE, COLUMN = tile("a"), tile("b"), tile("square", 128), tile("column", 1)
WORDS, HALVES, HALF_COLUMN = tile("words", dtype=DType.S32), tile("halves", dtype=DType.BF16), tile("c", 1, DType.BF16)
PSUM, WIDE_PSUM, WIDE = tile("psum", memory=Memory.PSUM), tile("p", 1024, memory=Memory.PSUM), tile("wide", 40_000)
REGISTER = tile("register", 1, DType.S32, Memory.REGISTER, 1)
STEP = Var("step", 4)
VECTOR, TENSOR = Engine.VECTOR, Engine.TENSOR


def block(offset=ZERO, **changes):
    return Access(HBM, DType.F32, offset, ((512, 128), (1, 512)))._replace(**changes)


def load(source):
    return ir.Dma(Engine.DMA, A, source)


def copy(dst, src, engine=VECTOR):
    return ir.Copy(engine, dst, src)


def part(access, *dims, **changes):
    return access._replace(dims=dims or access.dims, **changes)


def function(*statements, allocate=True):
    used = [access.buffer for step, _ in ir.instructions(statements) for access in ir.accesses(step)]
    tiles = [ir.Allocate(buffer) for buffer in dict.fromkeys(used) if buffer is not HBM and allocate]
    return Function("kernel", (HBM,), (*tiles, *statements))


def broken_rules(code, target="trn2"):
    return {fault.rule for fault in verify(code, TARGETS[target], cores=1)}


def test_a_sound_program_passes():
    matmul = ir.Matmul(TENSOR, PSUM, SQUARE, A, Affine.of(STEP))
    assert not broken_rules(function(ir.Loop(STEP, (load(block(Affine.of(STEP, 65536))), matmul)), copy(B, PSUM)))


def device(*body):
    return ir.Loop(STEP, body, on_device=True)


BANKS = [tile(f"bank{number}", memory=Memory.PSUM) for number in range(9)]
BROKEN = {
    "scope: a counter outside its loop": [load(block(Affine.of(STEP)))],
    "scope: a device loop's counter": [device(copy(SQUARE, part(A, (1, 128), offset=Affine.of(STEP))))],
    "bounds: past HBM on the last trip": [ir.Loop(STEP, (load(block(Affine.of(STEP, 65537))),))],
    "bounds: before HBM": [load(block(Affine(-1)))],
    "bounds: a run-time offset": [load(block(shift=REGISTER, shift_value=Affine(200_000)))],
    "bounds: past a tile": [copy(A, part(B, offset=Affine(1)))],
    "bounds: past the partitions": [copy(A, part(tile("short", partitions=64), partitions=128))],
    "partitions: too many": [ir.Memset(VECTOR, tile("tall", partitions=129), 0)],
    "partitions: an illegal start": [ir.Memset(VECTOR, part(A, partitions=64, first_partition=Affine(32)), 0)],
    "pattern: four free dimensions": [ir.Memset(VECTOR, part(A, (64, 2), (16, 2), (4, 2), (1, 2)), 0)],
    "pattern: a stride beyond 16 bits": [ir.Memset(VECTOR, part(WIDE, (32768, 2)), 0)],
    "pattern: a negative stride": [copy(A, part(B, (-1, 512), offset=Affine(511)))],
    "pattern: six dimensions in HBM": [load(block(dims=((512, 128), (256, 2), (128, 2), (64, 2), (32, 2), (1, 32))))],
    "memory: DMA from PSUM": [ir.Dma(Engine.DMA, block(), PSUM)],
    "memory: a matmul into SBUF": [ir.Matmul(TENSOR, B, SQUARE, A, ZERO)],
    "memory: GpSimd in PSUM": [ir.Iota(Engine.GPSIMD, PSUM, ZERO, ((1, 512),), 0)],
    "memory: two inputs in PSUM": [ir.TensorTensor(VECTOR, A, "add", PSUM, BANKS[0])],
    "shape: a DMA's totals": [ir.Dma(Engine.DMA, SQUARE, block())],
    "shape: a copy": [copy(A, SQUARE)],
    "shape: an operand that is no column": [ir.TensorScalar(VECTOR, A, B, (Stage("add", SQUARE),))],
    "shape: a matmul's depth": [ir.Matmul(TENSOR, PSUM, part(SQUARE, partitions=64), A, ZERO)],
    "shape: a large transpose on Vector": [ir.Transpose(VECTOR, SQUARE, part(A, (1, 128)))],
    "shape: a reduction": [ir.Reduce(VECTOR, SQUARE, "add", A, 1)],
    "type: integers in a matmul": [ir.Matmul(TENSOR, PSUM, SQUARE, WORDS, ZERO)],
    "type: float32 with bfloat16": [ir.Matmul(TENSOR, PSUM, SQUARE, HALVES, ZERO)],
    "type: bitwise floats": [ir.TensorTensor(VECTOR, A, "bitwise_and", A, B)],
    "type: a narrow column": [ir.TensorScalar(VECTOR, A, B, (Stage("add", HALF_COLUMN),))],
    "type: a float predicate": [ir.CopyWhere(VECTOR, A, B, B)],
    "type: floats on GpSimd": [ir.TensorTensor(Engine.GPSIMD, A, "add", A, B)],
    "matmul: too wide": [ir.Matmul(TENSOR, WIDE_PSUM, SQUARE, part(WIDE, (1, 1024)), ZERO)],
    "matmul: across banks": [ir.Matmul(TENSOR, part(WIDE_PSUM, (1, 512), offset=Affine(1)), SQUARE, A, ZERO)],
    "matmul: deeper than its rows of the array": [ir.Matmul(TENSOR, PSUM, SQUARE, A, ZERO, rows=64)],
    "matmul: beside other rows than its own": [
        ir.Matmul(
            TENSOR, PSUM, *(part(x, partitions=32, first_partition=Affine(32)) for x in (SQUARE, A)), ZERO, rows=64
        )
    ],
    "matmul: no first step": [ir.Matmul(TENSOR, PSUM, SQUARE, A, Affine(-1))],
    "capacity: SBUF": [copy(WIDE, tile("another", 40_000))],
    "capacity: PSUM": [copy(bank, A) for bank in BANKS] + [copy(A, bank) for bank in BANKS],
    "pipeline: a running sum in two stages": [ir.Loop(STEP, (copy(A, B), copy(B, A)), cuts=(1,))],
    "type: Sync converts": [ir.Dma(Engine.DMA, HALVES, block(), issuer=Engine.SYNC)],
    "shape: a swap": [ir.Swap(Engine.DMA, A, SQUARE)],
    "device-loop: nested": [device(device(copy(A, B)))],
}


@pytest.mark.parametrize("name", BROKEN)
def test_each_fault_is_found_under_its_own_rule(name):
    rule = name.partition(":")[0]
    assert broken_rules(function(*BROKEN[name])) == {rule}


def test_a_tile_must_be_allocated():
    assert broken_rules(function(copy(A, B), allocate=False)) == {"scope"}


@pytest.mark.parametrize(
    "instruction", [copy(A, B, Engine.SCALAR), ir.Activation(Engine.SCALAR, A, "exp", B, bias=1.0)]
)
def test_what_only_the_newer_core_can_do(instruction):
    assert [broken_rules(function(instruction), target) for target in ("trn1", "trn2")] == [{"type"}, set()]


def test_tiles_kept_between_kernels_count_against_sbuf():
    def call(*numbers, size=30_000, memory=Memory.SBUF):
        operands = tuple(Buffer(f"t{number}", memory, DType.F32, 128, size) for number in numbers)
        fills = tuple(ir.Memset(VECTOR, whole(operand), 0) for operand in operands)
        return Invoke(Function("kernel", operands, fills), numbers)

    def faults(*calls):
        launch = LaunchCode(((1, DType.F32),) * 2, 1, calls, ())
        return {fault.rule for fault in verify_launch(launch, 1000, TARGETS["trn2"])}

    assert faults(call(0), call(0), call(1), call(1)) == set()
    assert faults(call(0), call(1), call(0)) == {"capacity"}
    assert faults(call(0, memory=Memory.HBM), call(0)) == faults(call(0, size=8), call(0)) == {"memory"}


def test_a_home_is_written_before_it_is_read():
    reader = Function("reader", (B.buffer,), (ir.Allocate(A.buffer), copy(A, B)))
    launch = LaunchCode(((1, DType.F32),) * 2, 1, (Invoke(reader, (1,)),), ())
    assert [fault.rule for fault in verify_launch(launch, 1000, TARGETS["trn2"])] == ["scope"]


def test_two_cores_need_a_barrier_unless_each_keeps_to_one_half():
    def faults(*steps):
        launch = LaunchCode(((HBM.size, HBM.dtype),), 1, steps, ())
        return [fault.rule for fault in verify_launch(launch, 1000, TARGETS["trn2"], cores=2)]

    def reads(offset):
        return Invoke(function(load(block(offset))), (0,))

    halves, quarters = Affine.of(ir.CORE, HBM.size // 2), Affine.of(ir.CORE, HBM.size // 4)
    writes = Invoke(function(ir.Dma(Engine.DMA, block(halves), A)), (0,))
    assert faults(writes, reads(halves)) == faults(reads(ZERO), reads(quarters)) == []
    assert faults(writes, reads(quarters)) == faults(writes, reads(ZERO)) == faults(reads(ZERO), writes) == ["barrier"]
    assert faults(writes, Meeting(0), reads(ZERO)) == []


def test_two_cores_never_store_the_same_elements():
    def rules(offset):
        return [fault.rule for fault in verify(function(ir.Dma(Engine.DMA, block(offset), A)), TARGETS["trn2"], 2)]

    assert (rules(ZERO), rules(Affine.of(ir.CORE, 65536))) == (["barrier"], [])


def test_the_budget_counts_unrolled_loops_and_not_device_loops():
    def faults(on_device):
        code = function(ir.Loop(Var("i", 1001), (copy(A, B),), on_device))
        launch = LaunchCode(((HBM.size, HBM.dtype),), 1, (Invoke(code, (0,)),), ())
        return [fault.rule for fault in verify_launch(launch, 1000, TARGETS["trn2"])]

    assert (faults(on_device=False), faults(on_device=True)) == (["instructions"], [])


def test_a_broken_schedule_stops_the_compiler(monkeypatch):
    def shrunk(*arguments):
        code = schedule(*arguments)
        return replace(code, pieces=(ir.Piece((), (), (ir.Allocate(A.buffer), ir.Dma(Engine.DMA, A, whole(HBM)))),))

    schedule = compiler.schedule
    monkeypatch.setattr(compiler, "schedule", shrunk)
    with pytest.raises(InternalError, match=r"(?s)rule `scope` is broken in rows_0.*nisa.dma_copy"):
        cases.compiled(cases.softmax, [4, 4])


def test_every_instance_stays_in_bounds_and_a_call_names_one_of_them():
    def reader(instances):
        return replace(function(load(block(Affine.of(ir.instance_of(instances), 65536)))), instances=instances)

    def faults(*instances):
        launch = LaunchCode(((HBM.size, HBM.dtype),), 1, (Invoke(reader(4), (0,), instances),), ())
        return [fault.rule for fault in verify_launch(launch, 1000, TARGETS["trn2"])]

    assert (broken_rules(reader(4)), broken_rules(reader(5))) == (set(), {"bounds"})
    assert (faults(3), faults(4), faults()) == ([], ["bounds"], ["bounds"])
