"""The values of the instructions that choose, rearrange and search. They are called as those in `arithmetic` are."""

from typing import Any

import numpy as np

from ranvier.sim.dtypes import BITS, FLOAT32, Array
from ranvier.sim.replay.alerts import Fault, taint
from ranvier.sim.replay.arithmetic import affine_values
from ranvier.sim.replay.convert import as_element, copy, store, widen
from ranvier.sim.replay.engines import Engine
from ranvier.sim.replay.functions import UFUNCS
from ranvier.sim.rules import GPSIMD_CORE_PARTITIONS as GROUP


def chosen(predicate: Array, reverse: bool) -> Array:
    mask: Array = predicate == 0 if reverse else predicate != 0
    return mask


def tensor_copy_predicated(dst: Array, src: Any, predicate: Array, reverse: bool) -> None:
    unsigned = BITS[dst.itemsize]
    target = dst.view(unsigned)
    source = (src if type(src) is np.ndarray else as_element(src, dst.dtype)).view(unsigned)
    # Blending the bits has no branch to mispredict, which makes it several times faster than a masked copy.
    change = target ^ source
    change *= chosen(predicate, reverse)
    target ^= change


def select_reduce(
    engine: Engine,
    dst: Array,
    top: Array | None,
    predicate: Array,
    on_true: Array,
    on_false: Any,
    reverse: bool,
    command: str,
) -> None:
    _select_with_maximum(engine, dst, top, chosen(predicate, reverse), on_true, widen(on_false), command)


def in_range(width: int, bound0: Array, bound1: Array, op0: str, op1: str, start: int) -> Array:
    indices = np.arange(start, start + width).astype(FLOAT32)
    mask: Array = UFUNCS[op0](indices, bound0) & UFUNCS[op1](indices, bound1)
    return mask


def range_select(
    engine: Engine,
    dst: Array,
    top: Array | None,
    on_true: Array,
    bound0: Array,
    bound1: Array,
    on_false: float,
    op0: str,
    op1: str,
    start: int,
    command: str,
) -> None:
    mask = in_range(dst.shape[1], bound0, bound1, op0, op1, start)
    _select_with_maximum(engine, dst, top, mask, on_true, on_false, command)


def _select_with_maximum(
    engine: Engine, dst: Array, top: Array | None, mask: Array, on_true: Array, on_false: Any, command: str
) -> None:
    values = np.where(mask, widen(on_true), on_false)
    store(dst, values)
    engine.reduce("maximum", command, values, top)


def affine_mask(partitions: int, pattern: Any, offset: int, multiplier: int, op: str) -> Array:
    mask: Array = UFUNCS[op](affine_values(partitions, pattern, offset, multiplier), 0)
    return mask


def affine_select(dst: Array, on_true: Array, on_false: float, *condition: Any) -> None:
    values = np.empty_like(dst) if dst.dtype is not on_true.dtype else on_true
    if values is not on_true:
        copy(values, on_true)
    dst[...] = np.where(affine_mask(len(dst), *condition), values, as_element(on_false, dst.dtype))


def nc_n_gather(dst: Array, data: Array, indices: Array) -> None:
    if (largest := int(indices.max())) >= data.shape[1]:
        raise Fault("nki-bounds", f"the index {largest} is outside `data`, which has {data.shape[1]} in each partition")
    dst[...] = np.take_along_axis(data, indices, 1)


def local_gather(dst: Array, src: Array, index: Array, run: int, count: int) -> None:
    groups = index.reshape(-1, GROUP, index.shape[1]).transpose(0, 2, 1).reshape(len(index) // GROUP, -1)
    starts = groups[:, :count].astype(np.intp) * run
    nc_n_gather(dst, src, (starts[:, :, None] + np.arange(run)).reshape(len(groups), -1).repeat(GROUP, 0))


def nc_stream_shuffle(dst: Array, src: Array, rows: Array, sources: Array) -> None:
    dst[rows] = src.take(sources, 0, mode="clip")
    if sources.size and sources.max() >= len(src):
        outside = np.zeros(dst.shape, np.bool_)
        outside[rows[sources >= len(src)]] = True
        taint(outside, f"a shuffle from beyond the {len(src)} partitions of `src`", invalid=True)


def max8(dst: Array, src: Array) -> None:
    store(dst, np.sort(widen(src), 1)[:, :-9:-1])


def _match(data: Array, vals: Array, order: range) -> Array:
    """For each of `vals`, taken in `order`, the first position in `data` that holds it and is not taken; or -1."""
    free, positions = np.ones(data.shape, np.bool_), np.empty(vals.shape, np.int64)
    for column in order:
        matches = (data == vals[:, column, None]) & free
        found, first = matches.any(1), matches.argmax(1)
        positions[:, column] = np.where(found, first, -1)
        free[found, first[found]] = False
    return positions


def nc_find_index8(dst: Array, data: Array, vals: Array) -> None:
    dst[...] = _match(widen(data), widen(vals), range(8))


def nc_match_replace8(dst: Array, indices: Array | None, data: Array, vals: Array, replacement: float) -> None:
    values = widen(data).copy()
    positions = _match(values, widen(vals), range(7, -1, -1))
    rows, columns = np.nonzero(positions >= 0)
    values[rows, positions[rows, columns]] = replacement
    store(dst, values)
    if indices is not None:
        indices[...] = positions


def topk(values: Array, indices: Array, src: Array, length: int, descending: bool) -> None:
    snakes = widen(src).reshape(-1, GROUP, src.shape[1]).transpose(0, 2, 1).reshape(len(src) // GROUP, -1)[:, :length]
    best = np.argsort(snakes, 1, kind="stable")[:, -values.shape[1] :]
    if descending:
        best = best[:, ::-1]
    store(values, np.take_along_axis(snakes, best, 1).repeat(GROUP, 0))
    indices[...] = best.repeat(GROUP, 0)


def nonzero_with_count(dst: Array, src: Array, offset: int, padding: int) -> None:
    for row in range(0, len(src), GROUP):
        found = np.flatnonzero(src[row])
        dst[row] = np.concatenate([found + offset, np.full(src.shape[1] - len(found), padding), [len(found)]])


def sequence_bounds(dst: Array, segment_ids: Array) -> None:
    ids = segment_ids[0]
    edges = np.concatenate([[0], np.flatnonzero(ids[1:] != ids[:-1]) + 1, [len(ids)]])
    starts, ends = edges[:-1].repeat(np.diff(edges)), edges[1:].repeat(np.diff(edges))
    dst[0] = np.concatenate([np.where(ids == 0, len(ids), starts), np.where(ids == 0, -1, ends)])
