"""What the host does to run a model: a tree of launches over named device tensors.

A device tensor is one-dimensional and never empty. No launch is given the same tensor twice.
"""

from __future__ import annotations

from dataclasses import dataclass

from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.base.ports import Encoding as Encoding
from ranvier.base.ports import Port as Port


@dataclass(frozen=True, slots=True)
class KernelCall:
    """One use of a kernel, which is a function in the NKI source that launches call."""

    function: str
    sources: tuple[Source, ...]


@dataclass(frozen=True, slots=True)
class Call:
    """Runs a launch. It returns every tensor that it writes and that outlives it.

    A name in both `arguments` and `results` is written in place.
    """

    launch: str
    arguments: tuple[str, ...]
    results: tuple[str, ...]
    kernels: tuple[KernelCall, ...]


@dataclass(frozen=True, slots=True)
class Rename:
    """Binds all of `targets` at once to the tensors now under `sources`. No data moves."""

    targets: tuple[str, ...]
    sources: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Release:
    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Repeat:
    count: int
    body: tuple[Step, ...]


@dataclass(frozen=True, slots=True)
class While:
    """Runs `condition`, reads the one-element tensor `predicate`, and unless that is 0 runs `body` and starts over."""

    condition: tuple[Step, ...]
    predicate: str
    body: tuple[Step, ...]


@dataclass(frozen=True, slots=True)
class If:
    predicate: str
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]


Step = Call | Rename | Release | Repeat | While | If


@dataclass(frozen=True, slots=True)
class Launch:
    """One `@nki.jit` function, which returns a tuple. On a device it is one NEFF."""

    name: str
    parameters: tuple[tuple[int, DType], ...]
    """The size and type of each argument."""
    instructions: int
    """Calls of `nki.isa` on one core, after unrolling."""


@dataclass(frozen=True, slots=True)
class Program:
    steps: tuple[Step, ...]
    launches: tuple[Launch, ...]
    inputs: tuple[str | None, ...]
    """The device tensor for each input, or `None` where the input is empty or unused."""
    outputs: tuple[str | None, ...]
    """The device tensor for each output, or `None` where it is empty. Names may repeat, or be inputs or weights."""
    weights: tuple[str, ...]
    """The device tensor for each output of the preparation graph. No launch writes these."""
    kernels: int
    hbm_peak_bytes: int
