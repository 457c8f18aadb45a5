"""NKI's element types, which are strings, and how NumPy holds each."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

FLOAT32 = np.dtype(np.float32)
TFLOAT32 = np.dtype(np.float32, metadata={"nki": "tfloat32"})
"""Equal to float32 but not the same object, so `is` tells the two apart."""

NUMPY: dict[str, np.dtype[Any]] = {
    "bool": np.dtype(np.bool_),
    "int8": np.dtype(np.int8),
    "int16": np.dtype(np.int16),
    "int32": np.dtype(np.int32),
    "uint8": np.dtype(np.uint8),
    "uint16": np.dtype(np.uint16),
    "uint32": np.dtype(np.uint32),
    "float16": np.dtype(np.float16),
    "float32": FLOAT32,
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "tfloat32": TFLOAT32,
    "float8_e4m3": np.dtype(ml_dtypes.float8_e4m3),
    "float8_e4m3fn": np.dtype(ml_dtypes.float8_e4m3fn),
    "float8_e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "float8_e8m0fnu": np.dtype(ml_dtypes.float8_e8m0fnu),
    # Four elements in one, the first in the lowest bits. Only the MX instructions look inside.
    "float8_e5m2_x4": np.dtype(np.uint32),
    "float8_e4m3fn_x4": np.dtype(np.uint32),
    "float4_e2m1fn_x4": np.dtype(np.uint16),
}
ITEM_BYTES = {name: dtype.itemsize for name, dtype in NUMPY.items()}
INTEGERS = frozenset(name for name in NUMPY if "int" in name) | {"bool"}
PACKED = frozenset(name for name in NUMPY if name.endswith("_x4"))
FLOATS = frozenset(NUMPY) - INTEGERS - PACKED
WORDS = frozenset({"int32", "uint32"})
BITS: dict[int, np.dtype[Any]] = {1: NUMPY["uint8"], 2: NUMPY["uint16"], 4: NUMPY["uint32"]}
"""The unsigned type of each size in bytes."""
