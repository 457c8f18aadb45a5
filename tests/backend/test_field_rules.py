"""For each rule from real chips, the verifier refuses a program that breaks it and passes its twin."""

from dataclasses import replace

import pytest

from ranvier.base.affine import ZERO, Affine, Var
from ranvier.base.dtypes import DType
from ranvier.machine import ir
from ranvier.machine.code import Invoke, LaunchCode
from ranvier.machine.ir import Buffer, Engine, Memory, Stage, whole
from ranvier.machine.verify import verify, verify_launch
from ranvier.target import TARGETS
from tests.backend.test_verifier import (
    COLUMN,
    HBM,
    PSUM,
    REGISTER,
    SQUARE,
    STEP,
    WORDS,
    A,
    B,
    block,
    copy,
    device,
    function,
    load,
    part,
    tile,
)

VECTOR, SCALAR, DMA = Engine.VECTOR, Engine.SCALAR, Engine.DMA
TWICE, MASK = Var("twice", 2), tile("mask", dtype=DType.U8)
SHORT = tile("short", partitions=64)


def scratch(name, size=HBM.size, private=False):
    return whole(Buffer(name, Memory.HBM, DType.F32, 0, size, private=private))


def summed(dst):
    return ir.Loop(STEP, (ir.Matmul(Engine.TENSOR, dst, SQUARE, part(A, *dst.dims), Affine.of(STEP)),))


def half(offset):
    return part(PSUM, (1, 256), offset=offset)


def all_reduce(private):
    return ir.Exchange(
        DMA, scratch("a", private=private), scratch("b", private=private), "all_reduce", ((0, 1),), "add"
    )


def halves(first_partition):
    return part(A, partitions=64), part(B, partitions=64, first_partition=Affine(first_partition))


def plus(left, right):
    return ir.TensorTensor(VECTOR, part(A, partitions=64), "add", left, right)


PAIRS = {
    "R1": ([ir.Activation(SCALAR, A, "copy", B, bias=COLUMN)], [ir.Activation(SCALAR, A, "relu", B, bias=COLUMN)]),
    "R2": ([ir.Dma(DMA, scratch("s"), scratch("s"))], [ir.Dma(DMA, scratch("s"), scratch("t"))]),
    "R3": ([copy(PSUM, A), device(copy(A, B)), copy(A, PSUM)], [copy(PSUM, A), copy(A, PSUM), device(copy(A, B))]),
    "R4": (
        [ir.Loop(TWICE, (summed(half(Affine.of(TWICE, 256))),))],
        [ir.Loop(TWICE, (ir.Matmul(Engine.TENSOR, half(Affine.of(TWICE, 256)), SQUARE, part(A, (1, 256)), ZERO),))],
    ),
    "R5": ([ir.Loop(TWICE, (summed(PSUM),))], [summed(PSUM)]),
    "R6 R8": ([load(block(shift=part(WORDS, (1, 1), partitions=1)))], [load(block(shift=REGISTER))]),
    "R7": ([load(block(Affine(1), shift=REGISTER))], [load(block(shift=REGISTER, shift_value=Affine(1)))]),
    "R9": ([device(load(block()))], [device(load(block(shift=REGISTER)))]),
    "R10": ([ir.CopyWhere(VECTOR, A, 1.0, MASK)], [ir.CopyWhere(VECTOR, A, B, MASK)]),
    "R11": (
        [ir.TensorScalar(VECTOR, WORDS, WORDS, (Stage("multiply", 3.0),))],
        [ir.TensorTensor(Engine.GPSIMD, WORDS, "multiply", WORDS, WORDS)],
    ),
    "R13": ([all_reduce(private=False)], [all_reduce(private=True)]),
    "R14": ([ir.Dma(DMA, block(), A, scratch("s", 8, True))], [ir.Dma(DMA, block(), A, scratch("s", 65536, True))]),
    "R15": ([ir.Loop(Var("once", 1), (copy(A, B),), on_device=True)], [device(copy(A, B))]),
    "R16": ([plus(*halves(64))], [plus(*halves(0))]),
    "R16 ": ([plus(part(A, partitions=64), SHORT)], [plus(*halves(0))]),
    "function": ([ir.TensorTensor(VECTOR, A, "divide", A, B)], [ir.TensorTensor(VECTOR, A, "multiply", A, B)]),
    "function ": (
        [ir.TensorTensor(Engine.GPSIMD, WORDS, "maximum", WORDS, WORDS)],
        [ir.TensorTensor(VECTOR, WORDS, "maximum", WORDS, WORDS)],
    ),
}


def broken_rules(code):
    return {fault.rule for fault in verify(code, TARGETS["trn1"], cores=1)}


@pytest.mark.parametrize("rules", PAIRS)
def test_a_rule_refuses_its_form_and_passes_the_twin(rules):
    broken, legal = PAIRS[rules]
    assert broken_rules(function(*broken)) == set(rules.split())
    assert broken_rules(function(*legal)) == set()


def test_a_tensor_must_be_addressable():
    sizes = 2**31 - 1, 2**31
    assert [broken_rules(replace(function(), operands=(replace(HBM, size=size),))) for size in sizes] == [
        set(),
        {"R17"},
    ]


def launch_rules(functions, arguments=1):
    code = function(*(ir.Activation(SCALAR, A, name, B) for name in functions))
    launch = LaunchCode(((HBM.size, HBM.dtype),), arguments, (Invoke(code, (0,)),), ())
    return {fault.rule for fault in verify_launch(launch, 1000, TARGETS["trn2"])}


def test_a_launch_holds_at_most_eight_table_sets():
    eight = ["exp", "log", "tanh", "erf", "sigmoid", "silu", "gelu", "gelu_apprx_tanh", "sqrt", "rsqrt", "reciprocal"]
    assert (launch_rules(eight), launch_rules([*eight, "softplus"])) == (set(), {"R12"})


def test_a_launch_takes_a_tensor():
    assert launch_rules([], arguments=0) == {"arguments"}
