"""Integer affine expressions over bounded variables: all the algebra that static shapes need."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Var(NamedTuple):
    """An integer in [0, extent): an axis of a kernel, or the counter of a loop."""

    name: str
    extent: int


class Affine:
    """`constant + sum(coefficient * variable)`. Immutable; no coefficient is 0."""

    __slots__ = ("_hash", "constant", "terms")

    def __init__(self, constant: int = 0, terms: dict[Var, int] | None = None) -> None:
        self.constant = constant
        self.terms = terms or {}
        self._hash: int | None = None

    @staticmethod
    def of(var: Var, coefficient: int = 1) -> Affine:
        return Affine(0, {var: coefficient} if coefficient and var.extent > 1 else None)

    @staticmethod
    def combine(parts: Iterable[tuple[Affine, int]], constant: int = 0) -> Affine:
        """`constant + sum(part * factor)`."""
        terms: dict[Var, int] = {}
        for part, factor in parts:
            constant += part.constant * factor
            for var, coefficient in part.terms.items():
                terms[var] = terms.get(var, 0) + coefficient * factor
        return Affine(constant, terms if all(terms.values()) else {var: c for var, c in terms.items() if c})

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.constant + other, self.terms)
        if not other.terms:
            return Affine(self.constant + other.constant, self.terms)
        return Affine.combine(((self, 1), (other, 1)))

    def __sub__(self, other: Affine) -> Affine:
        return Affine.combine(((self, 1), (other, -1)))

    def __mul__(self, factor: int) -> Affine:
        return Affine(self.constant * factor, {var: c * factor for var, c in self.terms.items()} if factor else None)

    def is_multiple_of(self, divisor: int) -> bool:
        return self.constant % divisor == 0 and all(c % divisor == 0 for c in self.terms.values())

    def exactly_over(self, divisor: int) -> Affine:
        assert self.is_multiple_of(divisor), (self, divisor)
        return Affine(self.constant // divisor, {var: c // divisor for var, c in self.terms.items()})

    def substitute(self, values: Mapping[Var, Affine]) -> Affine:
        if values.keys().isdisjoint(self.terms):
            return self
        constant = self.constant
        terms: dict[Var, int] = {}
        for var, coefficient in self.terms.items():
            value = values.get(var)
            if value is None:
                terms[var] = terms.get(var, 0) + coefficient
                continue
            constant += value.constant * coefficient
            for inner, factor in value.terms.items():
                terms[inner] = terms.get(inner, 0) + factor * coefficient
        return Affine(constant, terms if all(terms.values()) else {var: c for var, c in terms.items() if c})

    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value."""
        low = high = self.constant
        for var, coefficient in self.terms.items():
            if coefficient < 0:
                low += coefficient * (var.extent - 1)
            else:
                high += coefficient * (var.extent - 1)
        return low, high

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Affine) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.constant, frozenset(self.terms.items())))
        return self._hash

    def __repr__(self) -> str:
        parts = [var.name if c == 1 else f"{c} * {var.name}" for var, c in self.terms.items()]
        if self.constant or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")


ZERO = Affine()

Dim = tuple[int, int]
"""(stride, count): one level of a strided walk through memory."""


def coalesce(dims: Iterable[Dim]) -> list[Dim]:
    """The same walk, outermost level first, in as few levels as possible."""
    merged: list[Dim] = []
    for stride, count in dims:
        if count == 1:
            continue
        if merged and merged[-1][0] == stride * count:
            count *= merged.pop()[1]
        merged.append((stride, count))
    return merged


def row_major(shape: Iterable[int]) -> list[int]:
    strides = [1]
    for extent in reversed(list(shape)):
        strides.append(strides[-1] * extent)
    return strides[-2::-1]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
