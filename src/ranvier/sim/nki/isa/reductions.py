"""Reductions and scans."""

from math import prod
from typing import Any

from ranvier.sim import rules
from ranvier.sim.dtypes import NUMPY, WORDS
from ranvier.sim.faults import KernelError, here
from ranvier.sim.nki.isa import constants
from ranvier.sim.nki.isa.constants import reduce_cmd
from ranvier.sim.nki.isa.elementwise import FLOAT32_ONLY, check_bitwise, scalar_operand, two_steps
from ranvier.sim.operators import ARITHMETIC, BITWISE, REDUCTIONS, UNARY, operator_name
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.tracer import NkiInstruction, tracer
from ranvier.target import BN_STATS_MAX

_RUNNING = frozenset({"add", "multiply", "maximum", "minimum"})
_ACROSS_PARTITIONS = frozenset({"add", "average", "maximum", "bitwise_or", "bitwise_and"})
_BEFORE_REDUCING = ARITHMETIC | (UNARY - {"rsqrt"})


def tensor_reduce(
    dst: NkiTensor,
    op: Any,
    data: NkiTensor,
    axis: Any,
    negate: bool = False,
    keepdims: bool = False,
    name: Any = None,
) -> NkiInstruction:
    rules.tile("data", data)
    operation = operator_name(op, REDUCTIONS)
    rules.sized("dst", dst, data.shape[0], prod(data.shape[1 : first_reduced_axis(data, axis)]))
    if operation in BITWISE:
        check_bitwise(dst, data=data)
        if negate:
            raise KernelError("nki-operator", here(f"`negate` is for arithmetic operators, not {operation}"))
    return tracer().record("tensor_reduce", "vector", (dst,), (data,), {"op": operation, "negate": negate})


def first_reduced_axis(data: NkiTensor, axis: Any) -> int:
    rank = data.ndim
    axes = sorted(each + rank if each < 0 else each for each in (axis if isinstance(axis, tuple | list) else (axis,)))
    if not axes or axes[0] < 1 or axes != list(range(axes[0], rank)):
        raise KernelError("nki-shape", here(f"`axis` is {axis}, but only the last free axes of {data} can be reduced"))
    return int(axes[0])


def tensor_partition_reduce(dst: NkiTensor, op: Any, data: NkiTensor, name: Any = None) -> NkiInstruction:
    rules.tile("data", data)
    rules.sized("dst", dst, 1, data.free_size)
    rules.for_gpsimd(dst=dst, data=data)
    operation = operator_name(op, _ACROSS_PARTITIONS)
    if operation in BITWISE:
        check_bitwise(dst, data=data)
    return tracer().record("tensor_partition_reduce", "gpsimd", (dst,), (data,), {"op": operation})


def tensor_scalar_reduce(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Any,
    operand0: Any,
    reduce_op: Any,
    reduce_res: NkiTensor | None = None,
    reverse0: bool = False,
    reduce_cmd: Any = reduce_cmd.reset_reduce,
    reduce_init: Any = None,
    reduce_res_negate: bool = False,
    name: Any = None,
) -> NkiInstruction:
    first = rules.elementwise(dst, "data", data)
    operation = operator_name(op0, _BEFORE_REDUCING, "op0")
    if reverse0:
        raise KernelError("nki-operand", here("`reverse0` is not supported"))
    command, initial = _start(reduce_cmd, "reduce_init", reduce_init, data, first)
    rules.accumulator("vector", command, reduce_res, data)
    options = {
        "op0": operation,
        "reduce_op": operator_name(reduce_op, _RUNNING, "reduce_op"),
        "negate": reduce_res_negate,
        "reduce_cmd": command,
    }
    inputs = (data, scalar_operand("operand0", operand0, operation, data, first), initial)
    return tracer().record("tensor_scalar_reduce", "vector", (dst, reduce_res), inputs, options)


def tensor_scalar_cumulative(
    dst: NkiTensor,
    src: NkiTensor,
    op0: Any,
    op1: Any,
    imm0: Any,
    imm1: Any = None,
    reduce_cmd: Any = reduce_cmd.reset_reduce,
    name: Any = None,
) -> NkiInstruction:
    first = rules.elementwise(dst, "src", src)
    for role, operand in (("dst", dst), ("src", src)):
        rules.has_dtype(role, operand, frozenset(NUMPY) - WORDS)
    command, initial = _start(reduce_cmd, "imm1", imm1, src, first)
    rules.accumulator("vector", command, None, src)
    options = {
        "op0": operator_name(op0, ARITHMETIC, "op0"),
        "op1": operator_name(op1, _RUNNING | {"subtract"}, "op1"),
        "reduce_cmd": command,
    }
    inputs = (src, rules.column("imm0", imm0, src, first, FLOAT32_ONLY), initial)
    return tracer().record("tensor_scalar_cumulative", "vector", (dst,), inputs, options)


def _start(command: Any, role: str, initial: Any, data: NkiTensor, first: int) -> tuple[str, Any]:
    chosen = rules.member(command, constants.reduce_cmd)
    if chosen in ("idle", "reset"):
        raise KernelError("nki-operand", here(f"`reduce_cmd` is reset_reduce, reduce or load_reduce, not {chosen}"))
    if (chosen == "load_reduce") != (initial is not None):
        raise KernelError("nki-operand", here(f"`{role}` goes with `reduce_cmd.load_reduce`, and only with it"))
    return chosen, None if initial is None else rules.column(role, initial, data, first, FLOAT32_ONLY)


def tensor_tensor_scan(
    dst: NkiTensor,
    data0: NkiTensor,
    data1: NkiTensor,
    initial: Any,
    op0: Any,
    op1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
    name: Any = None,
) -> NkiInstruction:
    first = rules.elementwise(dst, "data0", data0)
    rules.beside("data1", data1, data0, first)
    rules.not_both_in_psum("data0", data0, "data1", data1)
    inputs = (data0, data1, rules.column("initial", initial, data0, first))
    return tracer().record("tensor_tensor_scan", "vector", (dst,), inputs, two_steps(op0, reverse0, op1, reverse1))


def bn_stats(dst: NkiTensor, data: NkiTensor, name: Any = None) -> NkiInstruction:
    rules.tile("data", data)
    rules.within("the number of elements in each partition of `data`", data.free_size, 1, BN_STATS_MAX)
    rules.sized("dst", dst, data.shape[0], 6)
    return tracer().record("bn_stats", "vector", (dst,), (data,))


def bn_aggr(dst: NkiTensor, data: NkiTensor, name: Any = None) -> NkiInstruction:
    rules.tile("data", data)
    rules.multiple_of("the number of elements in each partition of `data`", data.free_size, 3)
    rules.sized("dst", dst, data.shape[0], 2)
    return tracer().record("bn_aggr", "vector", (dst,), (data,))
