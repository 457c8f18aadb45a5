"""Bounded dynamic dimensions. A tensor is held at its bound, and the true size of each such axis travels beside it.

What lies past a true size is arbitrary, so an op that combines along that axis first fills it with what does no harm.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

from ranvier.frontends.hlo.rules import Instruction, elementwise
from ranvier.frontends.hlo.rules.computations import predicate
from ranvier.frontends.hlo.values import Refusal, Value
from ranvier.graph import build as b
from ranvier.graph import library
from ranvier.graph.ir import Node
from ranvier.graph.library.common import not_, other_axes, pad_axis, ramp
from ranvier.graph.ops import Fn

Lengths: TypeAlias = dict[int, Node]
"""By axis, a true size as an s32 scalar."""
Sizes: TypeAlias = "Lengths | list[Sizes]"
"""In the tuples that the value has. An empty dict stands for any value that is all static."""
Lower: TypeAlias = Callable[[Instruction], Value]


class Bounded(NamedTuple):
    value: Value
    sizes: Sizes


def varies(sizes: Sizes) -> bool:
    return any(map(varies, sizes)) if isinstance(sizes, list) else bool(sizes)


def lengths_of(value: Value, sizes: Sizes) -> list[Lengths]:
    """For each array of `value`."""
    if isinstance(value, Node):
        assert isinstance(sizes, dict)
        return [sizes]
    each = sizes if isinstance(sizes, list) else [sizes] * len(value)
    return [lengths for pair in zip(value, each, strict=True) for lengths in lengths_of(*pair)]


def lower_bounded(instruction: Instruction, sizes: Sequence[Sizes], lower: Lower) -> Bounded:
    """`sizes` are the operands'. `lower` is the instruction's rule for static shapes."""
    opcode = instruction.proto.opcode
    if opcode == "tuple":
        return Bounded(lower(instruction), list(sizes))
    if opcode == "get-tuple-element":
        value, whole = lower(instruction), sizes[0]
        return Bounded(value, whole[instruction.proto.tuple_index] if isinstance(whole, list) else {})
    if opcode in ("copy", "opt-barrier", "add-dependency", "domain"):
        return Bounded(lower(instruction), sizes[0])
    lengths = [each for each in sizes if isinstance(each, dict)]
    rule = _pointwise if opcode in elementwise.OPCODES or opcode == "map" else _RULES.get(opcode)
    is_plain = len(lengths) == len(sizes) and all(isinstance(x, Node) for x in instruction.operands)
    result = rule(instruction, lengths, lower) if rule and is_plain else None
    if result is None or (rule is _pointwise and not isinstance(result.value, Node)):
        raise refusal(f"this {opcode} of a dynamic shape")
    return result


def refusal(what: str) -> Refusal:
    return Refusal("dynamic-shape", what, "Work at the full size with a mask, and set the size afterwards.")


def _inside(x: Node, lengths: Mapping[int, Node]) -> Node:
    return reduce(b.and_, [b.less(ramp(x.rank, axis, x.shape[axis]), size) for axis, size in lengths.items()])


def _filled(x: Node, lengths: Lengths, axes: Sequence[int], fill: Node | float) -> Node:
    padded = {axis: size for axis, size in lengths.items() if axis in axes}
    return b.select(_inside(x, padded), x, fill) if padded else x


def _merged(lengths: Sequence[Lengths]) -> Lengths:
    return {axis: size for each in lengths for axis, size in each.items()}


def _taken(lengths: Lengths, axes: Sequence[int]) -> Lengths:
    """For a result whose axes are these of the operand."""
    return {place: lengths[axis] for place, axis in enumerate(axes) if axis in lengths}


def _for_each(value: Value, lengths: Lengths) -> Bounded:
    return Bounded(value, [lengths] * len(value) if isinstance(value, list) else lengths)


def _pointwise(instruction: Instruction, lengths: Sequence[Lengths], lower: Lower) -> Bounded:
    return Bounded(lower(instruction), _merged(lengths))


def _set_size(instruction: Instruction, lengths: Sequence[Lengths], lower: Lower) -> Bounded:
    (x, size), (axis,) = instruction.arrays(2), instruction.proto.dimensions
    b.require(size.type == "s32[]" and 0 <= axis < x.rank, "it needs an axis of its operand and an s32 scalar", x, size)
    others = {each: length for each, length in lengths[0].items() if each != axis}
    is_whole = b.splat_value(size) == x.shape[axis]
    return Bounded(x, others if is_whole else others | {axis: b.clamp(size, 0, x.shape[axis])})


def _get_size(instruction: Instruction, lengths: Sequence[Lengths], lower: Lower) -> Bounded:
    return Bounded(lengths[0].get(instruction.proto.dimensions[0]) or lower(instruction), {})


def _broadcast(instruction: Instruction, lengths: Sequence[Lengths], lower: Lower) -> Bounded:
    return Bounded(lower(instruction), {instruction.proto.dimensions[axis]: n for axis, n in lengths[0].items()})


def _transpose(instruction: Instruction, lengths: Sequence[Lengths], lower: Lower) -> Bounded:
    return Bounded(lower(instruction), _taken(lengths[0], instruction.proto.dimensions))


def _reshape(instruction: Instruction, lengths: Sequence[Lengths], lower: Lower) -> Bounded | None:
    """The padding stays at the end if a dynamic axis is the outermost of those that it merges with or splits into."""
    old, new, result = instruction.operand.shape, instruction.result.shape, {}
    marked = [axis for axis, is_dynamic in enumerate(instruction.proto.shape.is_dynamic_dimension) if is_dynamic]
    for axis, size in lengths[0].items():
        places = [place for place in marked if math.prod(new[:place]) == math.prod(old[:axis]) and place not in result]
        if not places or 0 in old:
            return None
        elements = b.multiply(size, math.prod(old[axis + 1 :]))
        result[places[0]] = b.divide(elements, math.prod(new[places[0] + 1 :]))
    return Bounded(lower(instruction), result)


def _slice(instruction: Instruction, lengths: Sequence[Lengths], lower: Lower) -> Bounded:
    result = {}
    for axis, size in lengths[0].items():
        cut = instruction.proto.slice_dimensions[axis]
        if True in instruction.proto.shape.is_dynamic_dimension[axis : axis + 1]:
            reach = b.maximum(b.subtract(b.minimum(size, cut.limit), cut.start), 0)
            result[axis] = b.divide(b.add(reach, cut.stride - 1), cut.stride)
    return Bounded(lower(instruction), result)


def _concatenate(instruction: Instruction, lengths: Sequence[Lengths], lower: Lower) -> Bounded:
    (first, *others), (axis,) = instruction.arrays(), instruction.proto.dimensions
    joined, merged = lower(instruction), _merged(lengths)
    if axis not in merged:
        return Bounded(joined, merged)
    joined = pad_axis(first, axis, instruction.result.shape[axis], 0)
    end = lengths[0].get(axis) or b.scalar(first.shape[axis], merged[axis].dtype)
    for part, own in zip(others, lengths[1:], strict=True):
        joined = library.dynamic_update_slice(joined, part, [end if each == axis else 0 for each in range(part.rank)])
        end = b.add(end, own.get(axis, part.shape[axis]))
    return Bounded(joined, merged | {axis: end})


def _reduce(instruction: Instruction, lengths: Sequence[Lengths], lower: Lower) -> Bounded:
    arrays, axes, merged = instruction.arrays(), list(instruction.proto.dimensions), _merged(lengths)
    operands, initials = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    filled = [_filled(x, merged, axes, b.convert(first, x.dtype)) for x, first in zip(operands, initials, strict=True)]
    instruction.operands = [*filled, *initials]
    return _for_each(lower(instruction), _taken(merged, other_axes(operands[0].rank, axes)))


def _dot(instruction: Instruction, lengths: Sequence[Lengths], lower: Lower) -> Bounded:
    numbers, operands = instruction.proto.dot_dimension_numbers, instruction.arrays(2)
    summed = list(numbers.lhs_contracting_dimensions), list(numbers.rhs_contracting_dimensions)
    batch = list(numbers.lhs_batch_dimensions), list(numbers.rhs_batch_dimensions)
    depths, result = _merged(list(map(_taken, lengths, summed))), _merged(list(map(_taken, lengths, batch)))
    place, instruction.operands = len(batch[0]), []
    for side, x in enumerate(operands):
        instruction.operands.append(_filled(x, {summed[side][at]: n for at, n in depths.items()}, summed[side], 0))
        free = other_axes(x.rank, [*summed[side], *batch[side]])
        result |= {place + at: size for at, size in _taken(lengths[side], free).items()}
        place += len(free)
    return Bounded(lower(instruction), result)


def _gather(instruction: Instruction, lengths: Sequence[Lengths], lower: Lower) -> Bounded | None:
    numbers, (_, indices) = instruction.proto.gather_dimension_numbers, instruction.arrays(2)
    if lengths[0] or numbers.index_vector_dim in lengths[1]:
        return None
    batch = [axis for axis in range(indices.rank) if axis != numbers.index_vector_dim]
    places = other_axes(len(instruction.result.shape), list(numbers.offset_dims))
    return Bounded(lower(instruction), {places[at]: size for at, size in _taken(lengths[1], batch).items()})


def _sort(instruction: Instruction, lengths: Sequence[Lengths], lower: Lower) -> Bounded:
    operands, (axis,), merged = instruction.arrays(), instruction.proto.dimensions, _merged(lengths)
    if axis not in merged:
        return _for_each(lower(instruction), merged)
    before = predicate(instruction, 0, operands)

    def padding_last(left_is_real: Node, right_is_real: Node, *values: Node) -> Node:
        return b.and_(left_is_real, b.apply(Fn.OR, not_(right_is_real), before(*values)))

    is_real = b.broadcast_to(_inside(operands[0], {axis: merged[axis]}), operands[0].shape)
    _, *results = library.sort([is_real, *operands], axis, padding_last)
    return _for_each(list(results) if results[1:] else results[0], merged)


_RULES: dict[str, Callable[[Instruction, Sequence[Lengths], Lower], Bounded | None]] = {
    "set-dimension-size": _set_size,
    "get-dimension-size": _get_size,
    "broadcast": _broadcast,
    "transpose": _transpose,
    "reshape": _reshape,
    "slice": _slice,
    "concatenate": _concatenate,
    "reduce": _reduce,
    "dot": _dot,
    "gather": _gather,
    "sort": _sort,
}
