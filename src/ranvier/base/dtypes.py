"""Element types."""

from enum import Enum
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


class DType(Enum):
    """An element type. The value is its NumPy name."""

    PRED = "bool"
    S8 = "int8"
    S16 = "int16"
    S32 = "int32"
    S64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F8E4M3 = "float8_e4m3"
    F8E4M3FN = "float8_e4m3fn"
    F8E5M2 = "float8_e5m2"
    F8E8M0FNU = "float8_e8m0fnu"
    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"

    def __init__(self, numpy_name: str) -> None:
        self.numpy: np.dtype[np.generic] = np.dtype(getattr(ml_dtypes, numpy_name, numpy_name))
        self.bytes: int = self.numpy.itemsize
        self.bits: int = 8 * self.bytes
        self.is_float: bool = "float" in numpy_name
        self.is_integer: bool = "int" in numpy_name
        self.is_signed: bool = numpy_name.startswith("int")

    __hash__ = object.__hash__  # Enum's own hash is written in Python, and types are hashed in every pass.

    def __str__(self) -> str:
        return self.name.lower()
