"""The values of the instructions on MX data. Scales arrive as one array for each quadrant of partitions."""

from typing import Any

import ml_dtypes
import numpy as np

from ranvier.sim.dtypes import FLOAT32, Array
from ranvier.sim.replay.arithmetic import write_product
from ranvier.sim.replay.convert import widen
from ranvier.target import MX_GROUP_PARTITIONS, MX_PACKING, QUADRANT

_SCALE_BIAS, _SCALE_OF_NAN = 127, 255


def nc_matmul_mx(dst: Array, stationary: Array, moving: Array, *rest: Any) -> None:
    quadrants = len(stationary) // QUADRANT
    accumulate, fresh, *_, types = rest[2 * quadrants :]
    left = _dequantized(stationary, rest[:quadrants], types[0])
    right = _dequantized(moving, rest[quadrants : 2 * quadrants], types[1])
    write_product(dst, np.matmul(left.T, right).astype(FLOAT32), accumulate, fresh)


def quantize_mx(dst: Array, *rest: Any) -> None:
    *scales, src, packed_type = rest
    element = _element_type(packed_type)
    groups = widen(src).reshape(-1, MX_GROUP_PARTITIONS, dst.shape[1], MX_PACKING)
    largest = np.abs(groups).max((1, 3), keepdims=True)
    # The scale is twice the standard's, so that rounding never overflows.
    exponents = np.frexp(largest)[1] - 1 - (ml_dtypes.finfo(element).maxexp - 2)
    exponents = np.where(largest == 0, -_SCALE_BIAS, np.maximum(exponents, -_SCALE_BIAS))
    finite = np.isfinite(largest)
    elements = np.ldexp(np.where(finite, groups, 0), -exponents).astype(element)
    dst[...] = elements.reshape(len(dst), -1).view(dst.dtype)
    codes = np.where(finite, exponents + _SCALE_BIAS, _SCALE_OF_NAN).reshape(len(scales), -1, dst.shape[1])
    for scale, quadrant in zip(scales, codes, strict=True):
        scale.view(np.uint8)[...] = quadrant


def _element_type(packed_type: str) -> np.dtype[Any]:
    element: type[np.generic] = getattr(ml_dtypes, packed_type.removesuffix("_x4"))
    return np.dtype(element)


def _dequantized(packed: Array, scales: tuple[Array, ...], packed_type: str) -> Array:
    """In float64, since only a product need fit float32. Each partition becomes four rows."""
    bits = 8 * packed.itemsize // MX_PACKING
    codes = (packed[:, None, :] >> bits * np.arange(MX_PACKING)[:, None]) & (2**bits - 1)
    values = codes.astype(np.uint8).view(_element_type(packed_type)).astype(np.float64)
    factors = np.concatenate(scales).view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    scaled: Array = values * factors.repeat(MX_GROUP_PARTITIONS, 0)[:, None, :]
    return scaled.reshape(-1, packed.shape[1])
