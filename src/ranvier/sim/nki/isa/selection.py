"""Instructions that choose or rearrange elements without computing on them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ranvier.sim import rules
from ranvier.sim.dtypes import FLOATS, NUMPY, WORDS
from ranvier.sim.faults import KernelError, here
from ranvier.sim.nki.isa import constants
from ranvier.sim.nki.isa.constants import reduce_cmd
from ranvier.sim.nki.isa.elementwise import FLOAT32_ONLY, affine_options, fill_value
from ranvier.sim.nki.operators import equal, maximum
from ranvier.sim.operators import COMPARISONS, operator_name
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.tracer import NkiInstruction, tracer
from ranvier.target import QUADRANT

FLOAT32_LOWEST = float(np.finfo(np.float32).min)
KEEP_ROW = 255
LOCAL_INDICES_MAX = 4096
EXACT_INTEGER_MAX = 2**24
_MAXIMUM_ONLY = frozenset({"maximum"})


def tensor_copy_predicated(
    dst: NkiTensor, src: Any, predicate: NkiTensor, reverse_pred: bool = False, name: Any = None
) -> NkiInstruction:
    first = rules.elementwise(dst, "predicate", predicate)
    rules.has_dtype("predicate", predicate, ("uint8", "uint16", "uint32"))
    if type(src) is NkiTensor:
        rules.beside("src", src, predicate, first)
        rules.same_dtype("src", src, dst)
        rules.not_both_in_psum("src", src, "predicate", predicate)
    else:
        src = fill_value("src", src, dst) if isinstance(src, int) else rules.constant("src", src)
    options = {"reverse_pred": reverse_pred}
    return tracer().record("tensor_copy_predicated", "vector", (dst,), (src, predicate), options, partial=True)


def select_reduce(
    dst: NkiTensor,
    predicate: NkiTensor,
    on_true: NkiTensor,
    on_false: Any,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: Any = reduce_cmd.idle,
    reduce_op: Any = maximum,
    reverse_pred: bool = False,
    name: Any = None,
) -> NkiInstruction:
    first = rules.elementwise(dst, "on_true", on_true)
    rules.beside("predicate", predicate, on_true, first)
    rules.has_dtype("predicate", predicate, ("int8", "uint8", "int16", "uint16"))
    rules.has_dtype("on_true", on_true, frozenset(NUMPY) - WORDS - {"tfloat32"})
    rules.not_both_in_psum("on_true", on_true, "predicate", predicate)
    inputs = (predicate, on_true, rules.column("on_false", on_false, on_true, first))
    options = {"reverse_pred": reverse_pred, "reduce_cmd": _running_maximum(reduce_op, reduce_cmd, reduce_res, dst)}
    return tracer().record("select_reduce", "vector", (dst, reduce_res), inputs, options)


def affine_select(
    dst: NkiTensor,
    pattern: Any,
    channel_multiplier: int,
    on_true_tile: NkiTensor,
    on_false_value: float,
    cmp_op: Any = equal,
    offset: Any = 0,
    name: Any = None,
) -> NkiInstruction:
    rules.elementwise(dst, "on_true_tile", on_true_tile)
    rules.for_gpsimd(dst=dst, on_true_tile=on_true_tile)
    options = affine_options(dst, pattern, offset, channel_multiplier)
    options["cmp_op"] = operator_name(cmp_op, COMPARISONS, "cmp_op")
    inputs = (on_true_tile, rules.constant("on_false_value", on_false_value))
    return tracer().record("affine_select", "gpsimd", (dst,), inputs, options)


def range_select(
    dst: NkiTensor,
    on_true_tile: NkiTensor,
    comp_op0: Any,
    comp_op1: Any,
    bound0: NkiTensor,
    bound1: NkiTensor,
    reduce_cmd: Any = reduce_cmd.reset_reduce,
    reduce_res: NkiTensor | None = None,
    reduce_op: Any = maximum,
    range_start: int = 0,
    on_false_value: float = FLOAT32_LOWEST,
    name: Any = None,
) -> NkiInstruction:
    rules.needs_generation(3)
    first = rules.elementwise(dst, "on_true_tile", on_true_tile)
    rules.has_dtype("on_true_tile", on_true_tile, FLOATS)
    for role, bound in (("bound0", bound0), ("bound1", bound1)):
        rules.tensor(role, bound)
        rules.column(role, bound, on_true_tile, first, FLOAT32_ONLY)
    rules.within("the last index", range_start + dst.free_size - 1, -EXACT_INTEGER_MAX, EXACT_INTEGER_MAX)
    if abs(rules.constant("on_false_value", on_false_value) / FLOAT32_LOWEST - 1) > 2**-25:
        raise KernelError("nki-operand", here(f"`on_false_value` is {on_false_value}, but must be -3.4028235e38"))
    options = {
        "comp_op0": operator_name(comp_op0, COMPARISONS - {"not_equal"}, "comp_op0"),
        "comp_op1": operator_name(comp_op1, COMPARISONS - {"not_equal"}, "comp_op1"),
        "range_start": rules.integer("range_start", range_start),
        "reduce_cmd": _running_maximum(reduce_op, reduce_cmd, reduce_res, dst),
    }
    inputs = (on_true_tile, bound0, bound1, FLOAT32_LOWEST)
    return tracer().record("range_select", "vector", (dst, reduce_res), inputs, options)


def _running_maximum(op: Any, command: Any, result: NkiTensor | None, dst: NkiTensor) -> str:
    operator_name(op, _MAXIMUM_ONLY, "reduce_op")
    chosen = rules.member(command, constants.reduce_cmd)
    if chosen == "load_reduce":
        raise KernelError("nki-operand", here("there is no value for `reduce_cmd.load_reduce` to load"))
    rules.accumulator("vector", chosen, result, dst)
    if result is not None:
        rules.has_dtype("reduce_res", result, FLOATS)
    return chosen


def nc_n_gather(dst: NkiTensor, data: NkiTensor, indices: NkiTensor, name: Any = None) -> NkiInstruction:
    rules.same_start(rules.elementwise(dst, "indices", indices), rules.tile("data", data))
    rules.for_gpsimd(dst=dst, data=data, indices=indices)
    rules.within("the number of partitions of `data`", data.shape[0], dst.shape[0], dst.shape[0])
    rules.has_dtype("indices", indices, ("uint32",))
    rules.same_dtype("data", data, dst)
    return tracer().record("nc_n_gather", "gpsimd", (dst,), (data, indices))


def local_gather(
    dst: NkiTensor,
    src_buffer: NkiTensor,
    index: NkiTensor,
    num_elem_per_idx: int = 1,
    num_valid_indices: int | None = None,
    name: Any = None,
) -> NkiInstruction:
    rules.same_start(rules.tile("src_buffer", src_buffer), rules.tile("index", index))
    partitions, available = src_buffer.shape[0], index.free_size * rules.GPSIMD_CORE_PARTITIONS
    count = available if num_valid_indices is None else num_valid_indices
    rules.multiple_of("the number of partitions", partitions, rules.GPSIMD_CORE_PARTITIONS)
    rules.within("the number of partitions of `index`", index.shape[0], partitions, partitions)
    rules.within("the number of indices for each core", count, 1, min(available, LOCAL_INDICES_MAX))
    if num_elem_per_idx not in (1, 2, 4, 8, 16, 32):
        raise KernelError("nki-shape", here(f"`num_elem_per_idx` is 1, 2, 4, 8, 16 or 32, not {num_elem_per_idx}"))
    rules.sized("dst", dst, partitions, count * num_elem_per_idx)
    rules.for_gpsimd(dst=dst, src_buffer=src_buffer, index=index)
    rules.has_dtype("index", index, ("uint16",))
    rules.same_dtype("src_buffer", src_buffer, dst)
    options = {"num_elem_per_idx": num_elem_per_idx, "num_valid_indices": count}
    return tracer().record("local_gather", "gpsimd", (dst,), (src_buffer, index), options)


def nc_stream_shuffle(dst: NkiTensor, src: NkiTensor, shuffle_mask: Sequence[int], name: Any = None) -> NkiInstruction:
    rules.tensor("dst", dst)
    rules.tensor("src", src)
    partitions = max(dst.shape[0], src.shape[0])
    rules.tile("dst", dst, partitions)
    rules.tile("src", src, partitions)
    rules.same_dtype("src", src, dst)
    rules.within("the number of elements in each partition of `src`", src.free_size, dst.free_size, dst.free_size)
    rules.within("the length of `shuffle_mask`", len(shuffle_mask), QUADRANT, QUADRANT)
    moves = {}
    for row in range(dst.shape[0]):
        choice = shuffle_mask[row % QUADRANT]
        if choice != KEEP_ROW:
            rules.within("an entry of `shuffle_mask` other than 255", choice, 0, QUADRANT - 1)
            moves[row] = row - row % QUADRANT + choice
    options = {"rows": np.array(list(moves), np.intp), "sources": np.array(list(moves.values()), np.intp)}
    return tracer().record("nc_stream_shuffle", "vector", (dst,), (src,), options, partial=len(moves) < dst.shape[0])
