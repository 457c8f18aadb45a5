"""Rewrites a kernel's indices for where its tensors lie.

A flat index is a number of several *digits*, each a range of strides. A layout moves some digits to the front.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from ranvier.base.affine import Affine, Dim, row_major
from ranvier.kernel.canonical import number_axes
from ranvier.kernel.ir import Axis, Kernel
from ranvier.kernel.space import Space
from ranvier.machine.cores import stays_below


class Digit(NamedTuple):
    """The strides from `low` up to `high`."""

    low: int
    high: int


Front = tuple[Digit, ...]
"""The digits that number a tensor's rows, outermost first. In SBUF the rows lie across the partitions."""


def digits_of(index: Affine, axes: Iterable[Axis]) -> Front:
    """The digits that `axes` take up in `index`."""
    front: list[Digit] = []
    for stride, extent in sorted(((index.terms.get(axis, 0), axis.extent) for axis in axes), reverse=True):
        if stride > 0:
            joins = front and front[-1].low == stride * extent
            front.append(Digit(stride, front.pop().high if joins else stride * extent))
    return tuple(front)


def row_length(front: Front, size: int) -> int:
    return size // math.prod(high // low for low, high in front)


@lru_cache(maxsize=4096)
def _walk(front: Front, size: int) -> list[Dim] | None:
    """Where each digit of a row-major index lands, or None if `front` does not divide the tensor."""
    cuts = sorted({1, size, *(cut for digit in front for cut in digit)})
    digits = [Digit(low, high) for low, high in pairwise(cuts)][::-1]
    if cuts[-1] > size or any(high % low for low, high in digits) or len(set(front) & set(digits)) < len(front):
        return None
    order = [*front, *(digit for digit in digits if digit not in front)]
    strides = dict(zip(order, row_major(high // low for low, high in order), strict=True))
    return [(strides[digit], digit.high // digit.low) for digit in digits]


def space_of(kernel: Kernel) -> Space:
    """In which to split the kernel's axes. Those of a halo stay whole."""
    space = Space()
    space.rigid.update(kernel.window_axes, (inner for halo in kernel.halos for inner, _ in halo.positions))
    return space


def with_splits(kernel: Kernel, space: Space) -> Kernel:
    return number_axes(kernel.substitute(space.splits)) if space.splits else kernel


def reorder(kernel: Kernel, operand: int, front: Front) -> Kernel | None:
    """The kernel for when `front` leads in one of its operands, unless that would need a div or a mod."""
    dims = _walk(front, kernel.operands[operand].size)
    if dims is None:
        return None
    space, changes = space_of(kernel), {}
    for reference in kernel.references[operand]:
        index = space.walk(reference.index, dims)
        if index is None:
            return None
        changes[reference] = index, 0
    return with_splits(kernel.with_operand(operand, kernel.operands[operand], changes), space)


def cut_at_rows(kernel: Kernel) -> Kernel:
    """Splits the axes that run on from one row of a tensor in SBUF into the next."""
    space = space_of(kernel)
    for operand, references in zip(kernel.operands, kernel.references, strict=True):
        for reference in references if operand.home else ():
            space.divmod(reference.index, operand.home)
    return with_splits(kernel, space)


class Half(NamedTuple):
    """In each stretch of `period` elements, the second core's part runs from `step` to the end.

    Where the cores split an odd axis, `step` is under half of `period`, and both hold the middle.
    """

    step: int
    period: int

    @property
    def length(self) -> int:
        return self.period - self.step


def own_half(kernel: Kernel, operand: int) -> Half | None:
    """The part of an operand to which each core keeps, if it does."""
    size, home = kernel.operands[operand].size, kernel.operands[operand].home or 1
    references = kernel.references[operand]
    step, *others = {reference.core_step for reference in references}
    if others or step <= 0:
        return None
    period = 2 * step
    if kernel.overlapped:
        reaches = [stride * axis.extent for axis, stride in references[0].index.terms.items() if stride <= step]
        period = step + max(reaches, default=0)
    half = Half(step, period)
    if half.length < step or size % period or ((step % home or period % home) and home % period):
        return None
    return half if all(stays_below(each.index, (), half.length, period) for each in references) else None


def halve(kernel: Kernel, operand: int, half: Half) -> Kernel:
    """The kernel for when each core holds only its own part of an operand in SBUF."""

    def closed_up(place: int) -> int:
        above, below = divmod(place, half.period)
        return above * half.length + below

    def moved(index: Affine) -> Affine:
        terms = {axis: stride if stride % half.period else closed_up(stride) for axis, stride in index.terms.items()}
        return Affine(closed_up(index.constant), terms)

    old = kernel.operands[operand]
    new = old._replace(size=closed_up(old.size), home=closed_up(old.home) if half.step < old.home else old.home)
    return kernel.with_operand(operand, new, {each: (moved(each.index), 0) for each in kernel.references[operand]})


def in_hbm(kernel: Kernel, operand: int) -> Kernel:
    return kernel.with_operand(operand, kernel.operands[operand]._replace(home=0), {})
