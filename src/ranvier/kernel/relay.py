"""Slices consecutive kernels alike, so that each needs only its own slice of what the ones before it wrote."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ranvier.kernel.canonical import number_axes
from ranvier.kernel.ir import Axis, Index, Kernel, Kind, Operand, by_kernel
from ranvier.kernel.slices import WHOLE_ONLY, sliced, turn_length
from ranvier.target import PARTITIONS

ALIGNMENT = 4
ALIGNMENT_OF_BYTES = 16
"""Schedules count on where a home's words start, and for 8-bit floats on its pairs."""

Slicing = tuple[int, ...]
"""The number of slices along each of the outermost free axes."""


class Member(NamedTuple):
    """A kernel of a relay, or its work on the first slice."""

    kernel: Kernel
    handed: tuple[int | None, ...]
    """For each operand that only the relay uses, which of those tensors it is."""
    steps: tuple[tuple[int, ...], ...] = ()
    """For each axis that is sliced, how much further on each further slice lies in each operand's buffer."""


Members = tuple[Member, ...]


def as_member(kernel: Kernel, instance: int, rows: tuple[int, ...]) -> tuple[Kernel, tuple[int, ...]]:
    """The kernel moved back as far as it goes in each buffer, and how far that is.

    `rows` has a length for each operand that is handed on. Those stay where they are, and get a home if they lack one.
    """
    starts = []
    for number, (operand, length) in enumerate(zip(kernel.operands, rows, strict=True)):
        references, called_at = kernel.references[number], instance * operand.instance_step
        start = min((each.index.constant % (operand.home or operand.size) for each in references), default=0)
        if length:
            start = -called_at
        elif operand.packable or not _is_aligned(operand, start):
            start = 0
        starts.append(start + called_at)
        changed = operand._replace(home=length or operand.home, instance_step=0)
        if start or changed != operand:
            changes = {each: (each.index + -start, each.core_step) for each in references}
            kernel = kernel.with_operand(number, changed, changes)
    return kernel.changed(instances=1, sbuf_bytes=0), tuple(starts)


@by_kernel
def row_length(kernel: Kernel, operand: int) -> int:
    """That of a result's home. One in HBM could have a home too, if its free axes lie within all the others."""
    held, (store, *others) = kernel.operands[operand], kernel.references[operand]
    free = [stride for axis, stride in store.index.terms.items() if axis in free_axes(kernel)]
    length = min((stride for axis, stride in store.index.terms.items() if axis not in free_axes(kernel)), default=0)
    could_have_one = not others and length > max(free, default=length) and held.size % length == 0
    return held.home or (length if could_have_one else 0)


@by_kernel
def free_axes(kernel: Kernel) -> list[Axis]:
    """Those of the result that no weight depends on, outermost first. In a home, those along its rows lead.

    Attention has none, since it needs all of PSUM for a pipeline of its own.
    """
    is_indirect = any(each.pitch for references in kernel.references for each in references)
    if kernel.kind in (*WHOLE_ONLY, Kind.ATTENTION) or kernel.updates_in_place or is_indirect:
        return []
    fixed = {*kernel.along, *kernel.window_axes}
    fixed.update(axis for op, _, _ in kernel.values if isinstance(op, Index) for axis in op.index.terms)
    for operand, references in zip(kernel.operands, kernel.references, strict=True):
        fixed.update(axis for each in references if operand.packable for axis in each.index.terms)
    store = kernel.stores[-1]
    strides, home = store.index.terms, kernel.operands[store.operand].home
    axes = [axis for axis in strides if axis not in fixed and strides[axis] > 0]
    return sorted(axes, key=lambda axis: (strides[axis] >= home, -strides[axis]))


def places(members: Members) -> int:
    """How many tokens or pixels they work on."""
    return min(math.prod(axis.extent for axis in {*free_axes(kernel), *kernel.window_axes}) for kernel, *_ in members)


def slicings(members: Members, most: int) -> Iterator[Slicing]:
    """Ever finer ones, with up to `most` slices."""
    axes = [free_axes(member.kernel) for member in members]
    shared = math.gcd(*(some[0].extent for some in axes)) if all(axes) else 1
    counts = [count for count in range(2, min(most, shared) + 1) if shared % count == 0 and _can_slice(members, count)]
    yield from ((count,) for count in counts)
    if shared in counts and 2 * shared <= most:
        yield from ((shared, *finer) for finer in slicings(first_slice(members, (shared,)), most // shared))


def first_slice(members: Members, slicing: Slicing) -> Members:
    for count in slicing:
        members = tuple(_sliced(member, count) for member in members)
    return members


def _sliced(member: Member, count: int) -> Member:
    kernel, handed, steps = member
    further, shrunk = _steps(member, count), tuple(number is not None for number in handed)
    assert further is not None
    return Member(number_axes(sliced(kernel, free_axes(kernel)[0], count, range(1), shrunk)), handed, (*steps, further))


def _can_slice(members: Members, count: int) -> bool:
    """All the users of a tensor that is handed on must agree on the stretches that a slice has of it.

    Those are one core's, so none may start elsewhere on the other.
    """
    lengths: dict[int, int] = {}
    for kernel, handed, _ in members:
        for place, (operand, number) in enumerate(zip(kernel.operands, handed, strict=True)):
            if number is None:
                continue
            length = turn_length(kernel, place, free_axes(kernel)[0], count)
            keeps_rows = length and (length % operand.home == 0 or operand.home % (length * count) == 0)
            is_shared = any(each.core_step for each in kernel.references[place])
            if is_shared or not keeps_rows or lengths.setdefault(number, length) != length:
                return False
    return all(_steps(member, count) for member in members)


def _steps(member: Member, count: int) -> tuple[int, ...] | None:
    kernel, steps = member.kernel, []
    axis = free_axes(kernel)[0]
    for operand, references, number in zip(kernel.operands, kernel.references, member.handed, strict=True):
        stride, *others = {each.index.terms.get(axis, 0) for each in references} or {0}
        step = 0 if number is not None else stride * axis.extent // count
        if others or stride < 0:
            return None
        if operand.home and step:
            slab = PARTITIONS * operand.home
            within_a_row = stride * axis.extent <= operand.home
            if not (within_a_row or step % slab == 0):
                return None
            step = step if within_a_row else step // PARTITIONS
        if not _is_aligned(operand, step):
            return None
        steps.append(step)
    return tuple(steps)


def _is_aligned(operand: Operand, distance: int) -> bool:
    alignment = ALIGNMENT_OF_BYTES if operand.dtype.bytes == 1 else ALIGNMENT
    return not operand.home or distance * operand.dtype.bytes % alignment == 0
