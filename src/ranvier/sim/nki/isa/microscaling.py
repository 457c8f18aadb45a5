"""NeuronCore-v4's instructions on MX data: packed elements, of which each 8 partitions by 4 share a scale."""

from typing import Any

from ranvier.sim import rules
from ranvier.sim.dtypes import PACKED
from ranvier.sim.faults import KernelError, here
from ranvier.sim.nki.isa.matmul import array_tile, begin_product, check_sizes
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.tracer import NkiInstruction, tracer
from ranvier.target import MX_PACKING, MX_SCALES_PER_QUADRANT, PARTITIONS, QUADRANT

_SCALE_TYPES = ("float8_e8m0fnu", "uint8")
_SCALE_STARTS = (0, 4, 8, 12)


def nc_matmul_mx(
    dst: NkiTensor,
    stationary: NkiTensor,
    moving: NkiTensor,
    stationary_scale: NkiTensor,
    moving_scale: NkiTensor,
    tile_position: Any = None,
    tile_size: Any = None,
    accumulate: bool | None = None,
    name: Any = None,
) -> NkiInstruction:
    rules.needs_generation(4)
    rules.same_start(rules.tile("stationary", stationary), rules.tile("moving", moving))
    rules.in_memory(("sbuf",), stationary=stationary, moving=moving)
    rules.has_dtype("stationary", stationary, PACKED)
    rules.has_dtype("moving", moving, PACKED)
    size = array_tile(tile_position, tile_size)
    rules.within("the number of columns in `tile_size`", size[1], PARTITIONS, PARTITIONS)
    rules.multiple_of("the free size of `stationary`", stationary.free_size, 2)
    check_sizes(dst, stationary, moving, size)
    scales = _scales("stationary_scale", stationary_scale, stationary) + _scales("moving_scale", moving_scale, moving)
    options = begin_product(dst, accumulate, size, tile_position) | {"types": (stationary.dtype, moving.dtype)}
    return tracer().record("nc_matmul_mx", "tensor", (dst,), (stationary, moving, *scales), options)


def quantize_mx(dst: NkiTensor, src: NkiTensor, dst_scale: NkiTensor, name: Any = None) -> NkiInstruction:
    rules.needs_generation(4)
    rules.tile("src", src)
    rules.has_dtype("src", src, ("bfloat16", "float16"))
    rules.multiple_of("the free size of `src`", src.free_size, MX_PACKING)
    rules.sized("dst", dst, src.shape[0], src.free_size // MX_PACKING)
    rules.has_dtype("dst", dst, PACKED - {"float4_e2m1fn_x4"})
    rules.in_memory(("sbuf",), src=src, dst=dst)
    outputs = dst, *_scales("dst_scale", dst_scale, dst)
    return tracer().record("quantize_mx", "vector", outputs, (src,), {"type": dst.dtype})


def _scales(role: str, scale: NkiTensor, data: NkiTensor) -> list[NkiTensor]:
    """The scales of each quadrant of `data`, which lie in that quadrant. The partitions between are not touched."""
    rules.tensor(role, scale)
    rules.in_memory(("sbuf",), **{role: scale})
    rules.has_dtype(role, scale, _SCALE_TYPES)
    rules.multiple_of("the number of partitions of MX data", data.shape[0], QUADRANT)
    rules.within(f"the free size of `{role}`", scale.free_size, data.free_size, data.free_size)
    reached = data.shape[0] - QUADRANT + MX_SCALES_PER_QUADRANT
    rules.within(f"the number of partitions of `{role}`", scale.shape[0], reached, PARTITIONS)
    first, data_first = scale.first_partition, data.first_partition
    if first - data_first not in _SCALE_STARTS:
        legal = ", ".join(str(data_first + start) for start in _SCALE_STARTS)
        raise KernelError("nki-partition", here(f"`{role}` starts at partition {first}, but must start at {legal}"))
    return [scale[start : start + MX_SCALES_PER_QUADRANT] for start in range(0, data.shape[0], QUADRANT)]
