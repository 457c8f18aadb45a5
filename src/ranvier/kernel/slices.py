"""A slice of a kernel: its work on a part of one axis."""

from ranvier.base.affine import Affine
from ranvier.kernel.ir import Axis, Kernel, Kind

WHOLE_ONLY = (Kind.GATHER, Kind.SCATTER, Kind.SELECTION, Kind.MICROSCALED, Kind.COLLECTIVE)

Marks = tuple[bool, ...]
"""One for each operand of a kernel."""


def turn_length(kernel: Kernel, operand: int, axis: Axis, slices: int) -> int:
    """If slices take turns along an operand and never meet, the length of a turn. Otherwise 0."""
    length, size = axis.extent // slices, kernel.operands[operand].size
    step, *others = {length * each.index.terms.get(axis, 0) for each in kernel.references[operand]} or {0}
    if others or step <= 0 or size % (step * slices):
        return 0
    for reference in kernel.references[operand]:
        index = reference.index.substitute({axis: Affine.of(Axis("within", length))})
        low, high = _within_a_round(index, step * slices).bounds()
        if low < 0 or high >= step:
            return 0
    return step


def _within_a_round(index: Affine, length: int) -> Affine:
    """The part of an index that does not move by whole rounds, in which each slice has one turn."""
    return Affine(index.constant % length, {axis: stride for axis, stride in index.terms.items() if stride % length})


def sliced(kernel: Kernel, axis: Axis, slices: int, part: range, shrunk: Marks) -> Kernel:
    """The operands marked in `shrunk` hold only the slices of `part`."""
    length = axis.extent // slices
    steps = {place: turn_length(kernel, place, axis, slices) for place, is_shrunk in enumerate(shrunk) if is_shrunk}
    kernel = kernel.substitute({axis: Affine.of(Axis("within", length * len(part))) + part.start * length})
    for place, step in steps.items():
        operand, changes = kernel.operands[place], {}
        for reference in kernel.references[place]:
            assert not reference.core_step, "a slice cannot hold the other core's part"
            index = reference.index + -part.start * step
            within = _within_a_round(index, step * slices)
            changes[reference] = (index - within).exactly_over(slices) * len(part) + within, 0
        size = operand.size // slices * len(part)
        home = operand.home // slices * len(part) if step < operand.home else operand.home
        kernel = kernel.with_operand(place, operand._replace(size=size, home=home), changes)
    return kernel
