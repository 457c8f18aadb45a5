"""A model's inputs and outputs, as the compiler describes them to the run time."""

from dataclasses import dataclass
from enum import StrEnum, auto

from ranvier.base.dtypes import DType


class Encoding(StrEnum):
    """How the host converts a value at the boundary."""

    PLAIN = auto()
    """The same bytes; `bool`, `float8_e4m3fn` and `float8_e8m0fnu` travel as `uint8`."""
    NARROWED = auto()
    """`float64` as `float32`; a 64-bit integer as the 32-bit one of its signedness, checked on the way in."""
    PAIR = auto()
    """A 64-bit integer as two `uint32`, the low word first."""


@dataclass(frozen=True, slots=True)
class Port:
    """An input or output of the model, in the model's own terms."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    encoding: Encoding = Encoding.PLAIN
    is_complex: bool = False
    """If so, the last axis of `shape` holds the two parts, and the caller passes and gets complex arrays."""
