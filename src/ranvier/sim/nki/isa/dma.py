"""Transfers by the DMA engines."""

from collections.abc import Sequence
from typing import Any

from ranvier.sim import rules
from ranvier.sim.faults import KernelError, here
from ranvier.sim.nki.isa import constants
from ranvier.sim.nki.isa.constants import dge_mode, engine, oob_mode
from ranvier.sim.operators import operator_name
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.trace import Access
from ranvier.sim.tracer import NkiInstruction, tracer
from ranvier.target import PARTITIONS

HBM = ("shared_hbm", "private_hbm")
REACHABLE = ("sbuf", *HBM)
SOURCES_MAX = 16
TRANSPOSE_ROWS = 16
_TRANSPOSED_AXES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}


def dma_copy(
    dst: NkiTensor,
    src: NkiTensor,
    priority: int | None = None,
    oob_mode: Any = oob_mode.error,
    dge_mode: Any = dge_mode.unknown,
    engine: Any = engine.unknown,
    name: Any = None,
) -> NkiInstruction:
    _check_pair(dst, "src", src)
    mode = rules.member(dge_mode, constants.dge_mode)
    if mode != "unknown" or priority is not None:
        _check_descriptors(mode, priority, dst, src)
    trigger = rules.member(engine, constants.engine)
    if trigger != "unknown":
        rules.choose_engine(trigger, ("sync", "scalar"), "descriptor generation")
        if mode != "hwdge":
            raise KernelError("nki-engine", here("`engine` is only for `dge_mode.hwdge`"))
    skip = _may_skip(oob_mode, dst, src)
    options = {"skip": skip, "dge_mode": mode, "engine": trigger}
    return tracer().record("dma_copy", "dma", (dst,), (src,), options, partial=skip)


def dma_transpose(
    dst: NkiTensor,
    src: NkiTensor,
    axes: Sequence[int] | None = None,
    priority: int | None = None,
    dge_mode: Any = dge_mode.unknown,
    oob_mode: Any = oob_mode.error,
    name: Any = None,
) -> NkiInstruction:
    _check_pair(dst, "src", src, several_columns=True)
    rules.in_memory(("sbuf",), dst=dst)
    rules.same_dtype("src", src, dst)
    rules.within("the rank of `src`", src.ndim, 2, 4)
    order = _TRANSPOSED_AXES[src.ndim]
    if axes is not None and tuple(axes) != order:
        raise KernelError("nki-operand", here(f"`axes` is {tuple(axes)}, but at rank {src.ndim} it must be {order}"))
    if dst.shape != (shape := tuple(src.shape[axis] for axis in order)):
        raise KernelError("nki-shape", here(f"`dst` has the shape {dst.shape}, but `src` transposed is {shape}"))
    mode = rules.member(dge_mode, constants.dge_mode)
    _check_descriptors(mode, priority, dst, src)
    if indices := _row_indices(src):
        _check_gathering_transpose(src, indices)
    elif mode == "hwdge":
        _check_hardware_transpose(src)
    elif mode != "unknown":
        raise KernelError("nki-operand", here(f"a direct transpose takes `dge_mode` unknown or hwdge, not {mode}"))
    if tracer().generation < 3 or src.itemsize == 1:
        tracer().undocumented(f"a DMA transpose of {src.dtype} on {tracer().target.name}")
    skip = _must_be_indirect_to_skip(oob_mode, src)
    options = {"skip": skip, "dge_mode": mode, "axes": order}
    return tracer().record("dma_transpose", "dma", (dst,), (src,), options, partial=skip)


def dma_compute(
    dst: NkiTensor,
    srcs: Sequence[NkiTensor],
    reduce_op: Any,
    scales: Sequence[float] | None = None,
    unique_indices: bool = True,
    oob_mode: Any = oob_mode.error,
    name: Any = None,
) -> NkiInstruction:
    operator_name(reduce_op, frozenset({"add"}), "reduce_op")
    rules.within("the number of `srcs`", len(srcs), 1, SOURCES_MAX)
    if scales is not None and list(scales) != [1.0] * len(srcs):
        raise KernelError("nki-operand", here(f"`scales` is {scales}, but must be 1.0 for each of the `srcs`"))
    for role, operand in (("dst", dst), *(("srcs", src) for src in srcs)):
        _check_operand(role, operand)
        rules.within("the size of each of `srcs`", operand.size, dst.size, dst.size)
        if operand.shift and not operand.shift.per_row:
            raise KernelError("nki-operand", here("a `scalar_offset` cannot be used here"))
    if any(operand.shift for operand in (dst, *srcs)):
        in_place = [src for src in srcs if (src.storage, src.offset, src.shift) == (dst.storage, dst.offset, dst.shift)]
        in_place = in_place or [src for src in srcs if dst.shift and src.shift and src.storage is dst.storage]
        if len(srcs) != 2 or not in_place or not unique_indices:
            message = "a `vector_offset` needs `unique_indices` and exactly two `srcs`, one of them `dst` itself"
            raise KernelError("nki-operand", here(message))
    skip = _must_be_indirect_to_skip(oob_mode, *srcs)
    options = {"skip": skip, "dge_mode": "swdge" if any(src.shift for src in srcs) else "none"}
    return tracer().record("dma_compute", "dma", (dst,), tuple(srcs), options, partial=skip)


def _check_operand(role: str, operand: NkiTensor, several_columns: bool = False) -> None:
    if type(operand) is not NkiTensor or operand.storage.memory == "psum":
        rules.tensor(role, operand)
        rules.in_memory(REACHABLE, **{role: operand})
    if operand.shift and (indices := _row_indices(operand)) and not several_columns:
        rows = operand.shape[0]
        if indices.shape[0] != rows or indices.size != rows:
            message = f"`{role}` has {rows} rows, so its `vector_offset` must be ({rows}, 1), not {indices.shape}"
            raise KernelError("nki-shape", here(message))


def _check_pair(dst: NkiTensor, role: str, src: NkiTensor, several_columns: bool = False) -> None:
    _check_operand("dst", dst)
    _check_operand(role, src, several_columns)
    if dst.size != src.size:
        message = f"`dst` {dst.shape} has {dst.size} elements and `{role}` {src.shape} has {src.size}; they must match"
        raise KernelError("nki-shape", here(message))
    if 0 in dst.strides and not _row_indices(dst):
        rules.check_distinct(dst)
    if dst.shift and src.shift:
        if dst.shift.per_row and src.shift.per_row:
            raise KernelError("nki-operand", here("one transfer cannot both gather and scatter"))
        tracer().undocumented("a transfer with a run-time offset on both sides")


def _row_indices(operand: NkiTensor) -> Access | None:
    shift = operand.shift
    return shift.source if shift and shift.per_row and isinstance(shift.source, Access) else None


def _may_skip(mode: Any, *operands: NkiTensor) -> bool:
    return rules.member(mode, oob_mode) == "skip" and any(operand.shift for operand in operands)


def _must_be_indirect_to_skip(mode: Any, *sources: NkiTensor) -> bool:
    skip = rules.member(mode, oob_mode) == "skip"
    if skip and not any(source.shift for source in sources):
        raise KernelError("nki-operand", here("`oob_mode.skip` needs a source with a run-time offset"))
    return skip


def _check_descriptors(mode: str, priority: int | None, dst: NkiTensor, src: NkiTensor) -> None:
    rules.priority(priority)
    if mode == "hwdge":
        rules.needs_generation(3, "`dge_mode.hwdge`")
        rules.same_dtype("src", src, dst)
    if mode in ("hwdge", "none") and (_row_indices(dst) or _row_indices(src)):
        raise KernelError("nki-operand", here(f"a `vector_offset` needs `dge_mode` swdge or unknown, not {mode}"))
    if mode == "none" and (dst.shift or src.shift):
        tracer().undocumented("a run-time offset with `dge_mode.none`")


def _check_narrow_rows(src: NkiTensor) -> None:
    rules.within("the size in bytes of an element of `src`", src.itemsize, 2, 2)
    rules.within("the last axis of `src`", src.shape[-1], 1, PARTITIONS)


def _check_hardware_transpose(src: NkiTensor) -> None:
    _check_narrow_rows(src)
    if src.ndim == 2:
        rules.within("with `hwdge`, axis 0 of `src`", src.shape[0], TRANSPOSE_ROWS, TRANSPOSE_ROWS)
        return
    if TRANSPOSE_ROWS % src.shape[0]:
        raise KernelError("nki-shape", here(f"with `hwdge`, axis 0 of `src` is 1, 2, 4, 8 or 16, not {src.shape[0]}"))
    rules.multiple_of("with `hwdge`, `src.shape[0] * src.shape[-2]`", src.shape[0] * src.shape[-2], TRANSPOSE_ROWS)


def _check_gathering_transpose(src: NkiTensor, indices: Access) -> None:
    rules.needs_generation(3, "a gathering transpose")
    _check_narrow_rows(src)
    rules.multiple_of("the number of rows gathered", src.shape[0], TRANSPOSE_ROWS)
    rules.within("the number of rows gathered", src.shape[0], 1, indices.size)
    rules.multiple_of("the number of partitions of the indices", indices.shape[0], TRANSPOSE_ROWS)
    if indices.free_size > 1:
        rules.within("the number of partitions of several columns of indices", indices.shape[0], PARTITIONS, PARTITIONS)
    if src.ndim == 4:
        rules.within("the smaller of axes 1 and 2 of `src`", min(src.shape[1:3]), 1, 1)
    if indices.dtype != "uint32":
        raise KernelError("nki-dtype", here(f"the indices are {indices.dtype}, but must be uint32"))
