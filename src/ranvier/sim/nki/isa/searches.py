"""Instructions that find values or positions within each partition."""

from typing import Any

from ranvier.sim import rules
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.tracer import NkiInstruction, tracer

SEARCH_MAX = 16384
SORTED_MAX = 8192
_INDEX_TYPES = ("uint16", "uint32")
_WORD_TYPES = ("float32", "int32")


def max8(dst: NkiTensor, src: NkiTensor, name: Any = None) -> NkiInstruction:
    _check_searched("src", src)
    rules.sized("dst", dst, src.shape[0], 8)
    return tracer().record("max8", "vector", (dst,), (src,))


def nc_find_index8(dst: NkiTensor, data: NkiTensor, vals: NkiTensor, name: Any = None) -> NkiInstruction:
    rules.same_start(_check_searched("data", data), rules.sized("vals", vals, data.shape[0], 8))
    rules.sized("dst", dst, data.shape[0], 8)
    rules.has_dtype("dst", dst, _INDEX_TYPES)
    return tracer().record("nc_find_index8", "vector", (dst,), (data, vals))


def nc_match_replace8(
    dst: NkiTensor, data: NkiTensor, vals: NkiTensor, imm: float, dst_idx: NkiTensor | None = None, name: Any = None
) -> NkiInstruction:
    rules.same_start(rules.elementwise(dst, "data", data), rules.sized("vals", vals, data.shape[0], 8))
    if dst_idx is not None:
        rules.sized("dst_idx", dst_idx, data.shape[0], 8)
        rules.has_dtype("dst_idx", dst_idx, _INDEX_TYPES)
    return tracer().record("nc_match_replace8", "vector", (dst, dst_idx), (data, vals, rules.constant("imm", imm)))


def _check_searched(role: str, data: NkiTensor) -> int:
    first = rules.tile(role, data)
    rules.within(f"the number of elements in each partition of `{role}`", data.free_size, 8, SEARCH_MAX)
    rules.within(f"the rank of `{role}`", data.ndim, 2, 3)
    return first


def topk(
    val_dst: NkiTensor, idx_dst: NkiTensor, src: NkiTensor, n: int, name: Any = None, *, sorted: bool = False
) -> NkiInstruction:
    rules.needs_generation(3)
    rules.tile("src", src)
    rules.tensor("val_dst", val_dst)
    partitions, count = src.shape[0], val_dst.free_size
    rules.sized("val_dst", val_dst, partitions, count)
    rules.sized("idx_dst", idx_dst, partitions, count)
    rules.for_gpsimd(val_dst=val_dst, idx_dst=idx_dst, src=src)
    rules.has_dtype("src", src, ("bfloat16",))
    rules.has_dtype("val_dst", val_dst, ("bfloat16",))
    rules.has_dtype("idx_dst", idx_dst, ("uint32",))
    rules.multiple_of("the number of partitions", partitions, rules.GPSIMD_CORE_PARTITIONS)
    rules.within("`n`", n, 8, min(2**16 - 1, src.free_size * rules.GPSIMD_CORE_PARTITIONS))
    rules.within("the number of values kept", count, 1, min(SORTED_MAX if sorted else 2**15 - 1, n))
    tracer().undocumented("how `topk` lays out its results; here each partition of a group of 16 gets them all")
    return tracer().record("topk", "gpsimd", (val_dst, idx_dst), (src,), {"n": n, "sorted": sorted})


def nonzero_with_count(
    dst: NkiTensor, src: NkiTensor, index_offset: int = 0, padding_val: int = -1, name: Any = None
) -> NkiInstruction:
    rules.needs_generation(3)
    rules.tile("src", src)
    rules.sized("dst", dst, src.shape[0], src.free_size + 1)
    rules.for_gpsimd(dst=dst, src=src)
    rules.has_dtype("src", src, _WORD_TYPES)
    rules.has_dtype("dst", dst, ("int32",))
    inputs = (src, rules.integer("index_offset", index_offset), rules.integer("padding_val", padding_val))
    return tracer().record("nonzero_with_count", "gpsimd", (dst,), inputs, partial=src.shape[0] > 1)


def sequence_bounds(dst: NkiTensor, segment_ids: NkiTensor, name: Any = None) -> NkiInstruction:
    rules.tile("segment_ids", segment_ids)
    rules.within("the number of partitions", segment_ids.shape[0], 1, 1)
    rules.sized("dst", dst, 1, 2 * segment_ids.size)
    rules.for_gpsimd(dst=dst, segment_ids=segment_ids)
    rules.has_dtype("segment_ids", segment_ids, _WORD_TYPES)
    rules.has_dtype("dst", dst, _WORD_TYPES)
    return tracer().record("sequence_bounds", "gpsimd", (dst,), (segment_ids,))
