"""How far a result lies from its reference, and how far it may."""

from collections.abc import Iterable

import ml_dtypes
import numpy as np

from ranvier.base.dtypes import Array, DType

FLOAT32_TOLERANCE = 1e-3
_ROUNDINGS_ALLOWED = 4


def tolerance_for(types: Iterable[DType]) -> float:
    """The largest `relative_error` to accept from a model that computes in `types`."""
    steps = [float(ml_dtypes.finfo(dtype.numpy).eps) for dtype in set(types) if dtype.is_float]
    return min(max(FLOAT32_TOLERANCE, _ROUNDINGS_ALLOWED * max(steps, default=0)), 0.25)


def relative_error(actual: Array, expected: Array) -> float:
    """The largest error over the largest finite reference value.

    It is infinite if integers or booleans differ at all, or if NaNs and infinities are not in the same places.
    """
    if actual.shape != expected.shape:
        return np.inf
    if expected.dtype.kind in "biu":
        return 0.0 if np.array_equal(actual, expected) else np.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True) or not np.isfinite(actual[finite]).all():
        return np.inf
    error = float(np.abs(actual[finite] - expected[finite]).max(initial=0))
    return error / (float(np.abs(expected[finite]).max(initial=0)) or 1.0)
