"""The `nki.isa` call for each instruction."""

import math

import numpy as np

from ranvier.base.affine import Affine
from ranvier.base.dtypes import DType
from ranvier.machine import ir
from ranvier.machine.ir import Access, Memory, Scalar, Stage
from ranvier.target import PARTITIONS

Call = tuple[str, dict[str, str]]

_SIGNED_MAX = 2**31 - 1


def type_name(dtype: DType) -> str:
    return f"nl.{dtype.value}"


def _number(value: float) -> str:
    if not math.isfinite(value):
        return f'float("{value}")'
    divisor = round(1 / value) if 1 / _SIGNED_MAX < abs(value) < 1 else 0
    is_reciprocal = divisor and float(np.float32(1 / divisor)) == value and len(str(divisor)) + 4 < len(repr(value))
    return f"1 / {divisor}" if is_reciprocal else repr(value)


def _range(start: Affine, count: int) -> str:
    return f"nl.ds({start}, {count})" if start.terms else f"{start.constant}:{start.constant + count}"


def _pattern(dims: tuple[tuple[int, int], ...]) -> str:
    return str([list(dim) for dim in dims])


def _access(access: Access) -> str:
    buffer, name = access.buffer, access.buffer.name
    if buffer.memory is Memory.REGISTER:
        return name
    if buffer.memory is Memory.HBM:
        arguments = f"{_pattern(access.dims)}, offset={access.offset}"
        if access.shift and access.pitch:
            name += f".reshape(({buffer.size // access.pitch}, {access.pitch}))"
        if access.shift:
            arguments += f", {'vector' if access.pitch else 'scalar'}_offset={_access(access.shift)}, indirect_dim=0"
        return f"{name}.ap({arguments})"
    (stride, count), *others = access.dims
    size = buffer.size * buffer.dtype.bytes // access.dtype.bytes
    if others or (stride != 1 and count > 1):
        pattern = _pattern(((size, access.partitions), *access.dims))
        retyped = "" if access.dtype is buffer.dtype else f", dtype={type_name(access.dtype)}"
        return f"{name}.ap({pattern}, offset={access.first_partition * size + access.offset}{retyped})"
    if access.dtype is not buffer.dtype:
        name += f".view({type_name(access.dtype)})"
    rows = ":" if access.partitions == buffer.partitions else _range(access.first_partition, access.partitions)
    columns = ":" if count == size else _range(access.offset, count)
    return name if rows == columns == ":" else f"{name}[{rows}, {columns}]"


def _scalar(operand: Scalar) -> str:
    return _access(operand) if isinstance(operand, Access) else _number(operand)


def _stages(stages: tuple[Stage, ...]) -> dict[str, str]:
    arguments: dict[str, str] = {}
    for number, stage in enumerate(stages):
        arguments |= {f"op{number}": f"nl.{stage.fn}", f"operand{number}": _scalar(stage.operand)}
        if stage.reversed:
            arguments[f"reverse{number}"] = "True"
    return arguments


def _in_signed_range(instruction: ir.Instruction) -> ir.Instruction:
    """NKI's integers are signed, so a larger constant goes in as the same bits, through a signed view."""

    def signed(value: Scalar) -> Scalar:
        return value - 2**32 if isinstance(value, int) and value > _SIGNED_MAX else value

    dst = instruction.dst._replace(dtype=DType.S32)
    if isinstance(instruction, ir.Memset) and instruction.value > _SIGNED_MAX:
        return ir.Memset(instruction.engine, dst, int(instruction.value) - 2**32)
    if isinstance(instruction, ir.TensorScalar):
        stages = tuple(stage._replace(operand=signed(stage.operand)) for stage in instruction.stages)
        if stages != instruction.stages:
            return ir.TensorScalar(instruction.engine, dst, instruction.src._replace(dtype=DType.S32), stages)
    return instruction


def call(instruction: ir.Instruction) -> Call:
    if isinstance(instruction, ir.Exchange):
        return _exchange(instruction)
    if isinstance(instruction, ir.Barrier):
        return "nisa.core_barrier", {"data": instruction.dst.buffer.name, "cores": "(0, 1)"}
    if instruction.dst.dtype is DType.U32:
        instruction = _in_signed_range(instruction)
    name, arguments = _call(instruction, {"engine": f"nisa.engine.{instruction.engine}"})
    dst = _access(instruction.dst)
    if isinstance(instruction, ir.Dma) and instruction.discard:
        dst += f" if {ir.CORE.name} == 0 else {_access(instruction.discard)}"
    return f"nisa.{name}", {"dst": dst} | arguments


def _exchange(exchange: ir.Exchange) -> Call:
    arguments = {"srcs": f"[{exchange.src.buffer.name}]", "dsts": f"[{exchange.dst.buffer.name}]"}
    if exchange.kind == "collective_permute":
        arguments["source_target_pairs"] = str(list(exchange.groups))
    else:
        arguments["replica_group"] = f"ncc.ReplicaGroup({[list(group) for group in exchange.groups]})"
    if exchange.kind in ("all_gather", "reduce_scatter", "all_to_all"):
        arguments["collective_dim"] = "0"
    if exchange.kind in ("all_reduce", "reduce_scatter"):
        arguments["op"] = f"nl.{exchange.fn}"
    return f"ncc.{exchange.kind}", arguments


def _call(instruction: ir.Instruction, engine: dict[str, str]) -> Call:
    match instruction:
        case ir.OwnPart(src=src):
            parts = f"{src.buffer.name}.reshape(({src.buffer.size // src.count}, {src.count}))"
            return "dma_copy", {
                "src": f"{parts}.ap([[1, {src.count}]], offset=0, scalar_offset=ncc.rank_id(), indirect_dim=0)"
            }
        case ir.TurningDma(src=src):
            return "dma_transpose", {"src": _access(src)}
        case ir.Swap(src=src):
            other = f"1 - {ir.CORE.name}"
            arguments = {"src": _access(src), "send_to_rank": other, "recv_from_rank": other, "pipe_id": "0"}
            return "sendrecv", arguments | (
                {"dma_engine": "nisa.dma_engine.gpsimd_dma"} if instruction.is_small else {}
            )
        case ir.Dma(src=src, issuer=ir.Engine.SYNC | ir.Engine.SCALAR as issuer):
            return "dma_copy", {
                "src": _access(src),
                "dge_mode": "nisa.dge_mode.hwdge",
                "engine": f"nisa.engine.{issuer}",
            }
        case ir.Dma(dst=dst, src=src):
            return "dma_copy", {"src": _access(src)} | ({"oob_mode": "nisa.oob_mode.skip"} if dst.pitch else {})
        case ir.LoadRegister(src=src):
            return "register_load", {"src": _access(src)}
        case ir.ScaledMatmul():
            return "nc_matmul_mx", _scaled_matmul(instruction)
        case ir.Matmul():
            return "nc_matmul", _matmul(instruction)
        case ir.Transpose(src=src):
            return "nc_transpose", {"data": _access(src)} | engine
        case ir.Copy(src=src):
            return "tensor_copy", {"src": _access(src)} | engine
        case ir.CopyWhere(src=chosen, predicate=predicate):
            return "tensor_copy_predicated", {"src": _access(chosen), "predicate": _access(predicate)}
        case ir.Pick(src=src, indices=indices):
            return "nc_n_gather", {"data": _access(src), "indices": _access(indices)}
        case ir.Scan(fn=fn, src=src, ones=ones, first=first):
            tiles = {"data0": _access(ones), "data1": _access(src), "initial": _number(first)}
            return "tensor_tensor_scan", tiles | {"op0": "nl.multiply", "op1": f"nl.{fn}"}
        case ir.PartialMoments(src=src):
            return "bn_stats", {"data": _access(src)}
        case ir.MeanAndVariance(src=src):
            return "bn_aggr", {"data": _access(src)}
        case ir.LargestEight(src=src):
            return "max8", {"src": _access(src)}
        case ir.StrikeOut(src=src, found=found):
            return "nc_match_replace8", {"data": _access(src), "vals": _access(found), "imm": "0.0"}
        case ir.Memset(dst=dst, value=value):
            return "memset", {"value": _number(float(value) if dst.dtype.is_float else int(value))} | engine
        case ir.AffineSelect(src=src, fill=fill):
            choice = {"on_true_tile": _access(src), "on_false_value": _number(fill), "cmp_op": "nl.greater_equal"}
            return "affine_select", _count(instruction) | choice
        case ir.RangeSelect():
            return "range_select", _selected_range(instruction)
        case ir.Iota():
            return "iota", _count(instruction)
        case ir.TensorTensor(fn=fn, left=left, right=right):
            return "tensor_tensor", {"data1": _access(left), "data2": _access(right), "op": f"nl.{fn}"} | engine
        case ir.TensorScalar(src=src, stages=stages, maximum=maximum):
            arguments = {"data": _access(src)} | _stages(stages)
            if maximum:
                return "tensor_scalar_reduce", arguments | {"reduce_op": "nl.maximum", "reduce_res": _access(maximum)}
            return "tensor_scalar", arguments | engine
        case ir.ScalarTensorTensor(src=src, stages=stages):
            return "scalar_tensor_tensor", {"data": _access(src)} | _stages(stages)
        case ir.Activation():
            return "activation", _activation(instruction)
        case ir.Reciprocal(src=src):
            return "reciprocal", {"data": _access(src)}
    assert isinstance(instruction, ir.Reduce)
    rank = 1 + len(instruction.src.dims)
    axis = tuple(range(rank - instruction.trailing, rank))
    arguments = {"op": f"nl.{instruction.fn}", "data": _access(instruction.src), "axis": str(axis)}
    return "tensor_reduce", arguments | ({"negate": "True"} if instruction.negated else {})


def _selected_range(select: ir.RangeSelect) -> dict[str, str]:
    return {
        "on_true_tile": _access(select.src),
        "comp_op0": "nl.greater_equal",
        "comp_op1": "nl.less_equal",
        "bound0": _access(select.low),
        "bound1": _access(select.high),
        "reduce_cmd": "nisa.reduce_cmd.reset_reduce",
        "reduce_res": _access(select.maximum),
        "reduce_op": "nl.maximum",
        "range_start": str(select.start),
        "on_false_value": "-3.4028235e38",
    }


def _count(iota: ir.Iota) -> dict[str, str]:
    return {"pattern": _pattern(iota.steps), "offset": str(iota.start), "channel_multiplier": str(iota.partition_step)}


def _matmul(matmul: ir.Matmul) -> dict[str, str]:
    step = matmul.step
    arguments = {
        "stationary": _access(matmul.stationary),
        "moving": _access(matmul.moving),
        "accumulate": str(step.constant > 0) if step.constant or not step.terms else f"{step} > 0",
    }
    if matmul.by_ones:
        arguments["is_stationary_onezero"] = "True"
    if matmul.in_pairs:
        arguments["perf_mode"] = "nisa.matmul_perf_mode.double_row"
    if matmul.rows or matmul.columns:
        arguments["tile_position"] = f"({matmul.stationary.first_partition}, {matmul.dst.first_partition})"
        arguments["tile_size"] = f"({matmul.rows or PARTITIONS}, {matmul.columns or PARTITIONS})"
    return arguments


def _scaled_matmul(matmul: ir.ScaledMatmul) -> dict[str, str]:
    arguments, scales = _matmul(matmul), (matmul.stationary_scale, matmul.moving_scale)
    for side, dtype, scale in zip(("stationary", "moving"), matmul.formats, scales, strict=True):
        assert scale is not None
        arguments[side] += f".view(nl.{dtype.value}_x4)"
        arguments[f"{side}_scale"] = _access(scale)
    return arguments


def _activation(instruction: ir.Activation) -> dict[str, str]:
    arguments = {"op": f"nl.{instruction.fn}", "data": _access(instruction.src)}
    for name, term in ("scale", instruction.scale), ("bias", instruction.bias):
        if term is not None:
            arguments[name] = _scalar(term)
    if instruction.total:
        arguments |= {
            "reduce_op": "nl.add",
            "reduce_res": _access(instruction.total),
            "reduce_cmd": "nisa.reduce_cmd.reset_reduce",
        }
    return arguments
