"""One call of an NKI kernel that the user wrote, as a graph holds it."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ranvier.base.dtypes import DType

Type = tuple[tuple[int, ...], DType]

NKI_MODULES = {"nki": "nki", "nki.collectives": "ncc", "nki.isa": "nisa", "nki.language": "nl"}
"""The name by which a package's source knows each."""
IMPORTS = "".join(f"import {name} as {alias}\n" for name, alias in NKI_MODULES.items())


class Output(NamedTuple):
    path: str
    """The subscripts that lead to it in what the kernel returns."""
    shape: tuple[int, ...]
    dtype: DType
    operand: int | None = None
    """If it is instead the new value of an operand that the kernel writes."""


@dataclass(frozen=True)
class Handwritten:
    name: str
    text: str = field(repr=False)
    """Python definitions, whose names end in the text's digest."""
    entry: str
    """The function of `text` that takes the operands and makes the call."""
    operands: tuple[Type, ...]
    outputs: tuple[Output, ...]
    cores: int
    target: str
    """The chip for which it was traced, to learn the outputs."""

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(f"{self!r}{self.text}".encode()).hexdigest()

    def __str__(self) -> str:
        return self.name
