"""How each instruction carries poison from its inputs to its first output.

A rule takes the instruction, the marks of its inputs, their values, and the output's old marks, all as
(partitions, elements) arrays, and gives the output's new marks. Of two marks, the larger wins.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from ranvier.sim.dtypes import Array
from ranvier.sim.replay import selection
from ranvier.sim.rules import GPSIMD_CORE_PARTITIONS as GROUP
from ranvier.sim.trace import Instruction
from ranvier.target import MX_GROUP_PARTITIONS, MX_PACKING

Rule = Callable[[Instruction, list[Array], list[Any], Array], Array]


def _worst(*marks: Any) -> Array:
    return np.asarray(reduce(np.maximum, marks, np.zeros((1, 1), np.uint8)))


def _rows(marks: Array) -> Array:
    return np.asarray(marks.max(1, keepdims=True))


def _groups(marks: Array) -> Array:
    return np.asarray(marks.reshape(len(marks) // GROUP, -1).max(1).repeat(GROUP)[:, None])


def _elementwise(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    return _worst(*marks)


def _whole_rows(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    return _worst(*map(_rows, marks))


def _scan(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    return np.maximum.accumulate(_worst(*marks), 1)


def _reduce(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    return np.asarray(marks[0].reshape(*old.shape, -1).max(2))


def _partition_reduce(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    return np.asarray(marks[0].max(0))


def _matmul(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    options = instruction.options
    stationary = marks[0].reshape(-1, len(old))
    moving = marks[1].reshape(-1, old.shape[1])
    if options.get("exact") and stationary.T.shape == old.shape:
        return _worst(stationary.T, moving.max(0))
    kept = old if options["fresh"] is None else old * ~options["fresh"]
    return _worst(stationary.max(0)[:, None], moving.max(0), kept * options["accumulate"])


def _matmul_mx(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    stationary, moving, *scales = marks
    half = len(scales) // 2
    sides = [np.concatenate([stationary, *scales[:half]]), np.concatenate([moving, *scales[half:]])]
    return _matmul(instruction, sides, values, old)


def _quantize_mx(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    groups = marks[0].reshape(-1, MX_GROUP_PARTITIONS, old.shape[1], MX_PACKING)
    return np.asarray(groups.max((1, 3)).repeat(MX_GROUP_PARTITIONS, 0))


def _transpose(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    return marks[0].T if instruction.options["exact"] else _rows(marks[0].T)


def _predicated(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    taken = selection.chosen(values[1], instruction.options["reverse_pred"])
    return _worst(np.where(taken, marks[0], old), marks[1])


def _select(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    taken = selection.chosen(values[0], instruction.options["reverse_pred"])
    return _worst(np.where(taken, marks[1], marks[2]), marks[0])


def _affine_select(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    return marks[0] * selection.affine_mask(len(old), *instruction.options.values())


def _range_select(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    op0, op1, start, _ = instruction.options.values()
    return _worst(marks[0] * selection.in_range(old.shape[1], values[1], values[2], op0, op1, start), *marks[1:])


def _gather(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    selection.nc_n_gather(old, marks[0], values[1] * (marks[1] == 0))
    return _worst(old, marks[1])


def _local_gather(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    selection.local_gather(old, marks[0], values[1] * (marks[1] == 0), *instruction.options.values())
    used = np.arange(marks[1].shape[1]) * GROUP + np.arange(len(old))[:, None] % GROUP
    return _worst(old, _groups(marks[1] * (used < instruction.options["num_valid_indices"])))


def _shuffle(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    old[instruction.options["rows"]] = marks[0].take(instruction.options["sources"], 0, mode="clip")
    return old


def _match_replace(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    return _worst(marks[0], _rows(marks[1]))


def _topk(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    order = np.arange(marks[0].shape[1]) * GROUP + np.arange(len(old))[:, None] % GROUP
    return _groups(marks[0] * (order < instruction.options["n"]))


def _nonzero(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    old[::GROUP] = _rows(marks[0])[::GROUP]
    return old


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("bn_stats", "bn_aggr", "max8", "nc_find_index8", "sequence_bounds"), _whole_rows),
    **dict.fromkeys(("tensor_tensor_scan", "tensor_scalar_cumulative"), _scan),
    "tensor_reduce": _reduce,
    "tensor_partition_reduce": _partition_reduce,
    "nc_matmul": _matmul,
    "nc_matmul_mx": _matmul_mx,
    "quantize_mx": _quantize_mx,
    "nc_transpose": _transpose,
    "tensor_copy_predicated": _predicated,
    "select_reduce": _select,
    "affine_select": _affine_select,
    "range_select": _range_select,
    "nc_n_gather": _gather,
    "local_gather": _local_gather,
    "nc_stream_shuffle": _shuffle,
    "nc_match_replace8": _match_replace,
    "topk": _topk,
    "nonzero_with_count": _nonzero,
}


def spread(instruction: Instruction, marks: list[Array], values: list[Any], old: Array) -> Array:
    return np.broadcast_to(_RULES.get(instruction.op, _elementwise)(instruction, marks, values, old), old.shape)
