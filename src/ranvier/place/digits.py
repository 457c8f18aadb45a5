"""Rewrites a kernel's indices for where its tensors lie.

A flat index is a number of several *digits*, each a range of strides. A layout moves some digits to the front.
"""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from ranvier.base.affine import Affine, Dim, row_major
from ranvier.kernel.canonical import number_axes
from ranvier.kernel.ir import Axis, Kernel, Reference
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


def own_half(kernel: Kernel, operand: int) -> int:
    """If each core uses only its own half of an operand, the stride of the digit that tells the halves apart."""
    size, home = kernel.operands[operand].size, kernel.operands[operand].home or 1
    low, *others = {reference.core_step for reference in kernel.references[operand]}
    if others or low <= 0 or size % (2 * low) or (low % home and home % (2 * low)):
        return 0
    return low if all(stays_below(reference.index, (), low) for reference in kernel.references[operand]) else 0


def halve(kernel: Kernel, operand: int, low: int) -> Kernel:
    """The kernel for when each core holds only its own half of an operand in SBUF."""

    def closed_up(reference: Reference) -> Affine:
        index = reference.index
        terms = {axis: stride if stride % (2 * low) else stride // 2 for axis, stride in index.terms.items()}
        above, below = divmod(index.constant, 2 * low)
        return Affine(above * low + below, terms)

    old = kernel.operands[operand]
    new = old._replace(size=old.size // 2, home=old.home // 2 if low < old.home else old.home)
    return kernel.with_operand(operand, new, {each: (closed_up(each), 0) for each in kernel.references[operand]})


def in_hbm(kernel: Kernel, operand: int) -> Kernel:
    return kernel.with_operand(operand, kernel.operands[operand]._replace(home=0), {})
