"""Conversions between element types. As on the chip, each passes through float32."""

from functools import cache
from typing import Any

import numpy as np

from ranvier.sim.dtypes import BITS, FLOAT32, NUMPY, TFLOAT32, Array
from ranvier.sim.replay.alerts import taint

_BFLOAT16 = NUMPY["bfloat16"]
_UINT16, _UINT32 = BITS[2], BITS[4]
_SMALL = 2048
"""Below this many elements, one plain cast beats several vectorised passes."""
_TFLOAT32_DROPPED_BITS = 13
_LIMITS = {dtype: (np.iinfo(dtype).min, np.iinfo(dtype).max) for dtype in NUMPY.values() if dtype.kind in "iu"}

lowest = np.minimum.reduce
highest = np.maximum.reduce


def has_nan(values: Array) -> bool:
    top = highest(values, None)
    return bool(top != top)


def widen(value: Any) -> Any:
    """An operand as float32. A constant stays as it is."""
    if type(value) is not np.ndarray:
        return value
    dtype = value.dtype
    if dtype is FLOAT32:
        return value
    if value.size < _SMALL or dtype.kind in "iub" or dtype.itemsize == 4:
        return value.astype(FLOAT32)
    if dtype == _BFLOAT16:
        wide = value.view(_UINT16).astype(_UINT32)
        wide <<= 16
        return wide.view(FLOAT32)
    return _values_of(dtype).take(value.view(BITS[dtype.itemsize]), mode="wrap")


@cache
def _values_of(dtype: np.dtype[Any]) -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(256**dtype.itemsize, dtype=BITS[dtype.itemsize]).view(dtype).astype(FLOAT32)


def store(dst: Array, values: Array) -> None:
    """Write float32 `values`, rounded to the nearest with ties to even. Integers saturate."""
    dtype = dst.dtype
    if dtype is FLOAT32:
        if values is not dst:
            dst[...] = values
    elif dtype.kind in "iu":
        _store_integers(dst, values)
    elif dtype is TFLOAT32:
        rounded = _rounded_bits(values, _TFLOAT32_DROPPED_BITS)
        dst[...] = truncate_to_tfloat32(rounded.view(FLOAT32))
        if has_nan(values):
            np.copyto(dst, np.nan, where=np.isnan(values))
    elif dtype is _BFLOAT16 and values.size >= _SMALL and not has_nan(values):
        rounded = _rounded_bits(values, 16)
        rounded >>= 16
        dst.view(_UINT16)[...] = rounded
    else:
        dst[...] = values


def _rounded_bits(values: Array, dropped: int) -> Array:
    """The bits of `values`, such that clearing the lowest `dropped` rounds to the nearest, ties to even."""
    bits = values.view(_UINT32)
    rounded: Array = bits >> dropped
    rounded &= 1
    rounded += bits
    rounded += (1 << dropped - 1) - 1
    return rounded


def truncate_to_tfloat32(values: Array) -> Array:
    kept: Array = values.view(_UINT32) & (2**32 - (1 << _TFLOAT32_DROPPED_BITS))
    return kept.view(FLOAT32)


def _store_integers(dst: Array, values: Array) -> None:
    low, high = _LIMITS[dst.dtype]
    rounded = np.rint(values)
    if not (low <= float(lowest(rounded, None)) and float(highest(rounded, None)) <= high):
        unknown = np.isnan(rounded)
        taint(unknown, "converting NaN to an integer")
        rounded = np.where(unknown, 0, rounded).astype(np.float64).clip(low, high)
    dst[...] = rounded


def copy(dst: Array, src: Array) -> None:
    """Bit for bit if the types are the same."""
    if dst.dtype is src.dtype:
        dst[...] = src
    else:
        store(dst, widen(src))


def as_element(value: float, dtype: np.dtype[Any]) -> Array:
    """A constant as one element of `dtype`. An integer keeps its bits in an integer type."""
    if isinstance(value, int) and dtype.kind in "iub":
        return np.array([value], np.int64).astype(dtype)
    element = np.empty(1, dtype)
    store(element, np.array([value], FLOAT32))
    return element


def bits(value: Any, itemsize: int) -> Any:
    """An integer tile or constant as an unsigned bit pattern of this size."""
    unsigned = BITS[itemsize]
    if type(value) is not np.ndarray:
        return value if value is None else unsigned.type(value % 256**itemsize)
    return value.view(unsigned) if value.itemsize == itemsize else value.view(BITS[value.itemsize]).astype(unsigned)
