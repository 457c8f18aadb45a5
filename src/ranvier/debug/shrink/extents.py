"""Shrinks one extent throughout a module, and works out the shapes that follow from it."""

import copy
import math
from collections.abc import Sequence

from ranvier.debug.shrink.surgery import entry_of, resize, tidied
from ranvier.errors import Error
from ranvier.frontends.hlo import loading, lowering
from ranvier.frontends.hlo.schema import Proto

_SELF_SIZED = ("parameter", "iota", "broadcast")
_LIKE_FIRST_OPERAND = ("scatter", "dynamic-update-slice", "select-and-scatter", "batch-norm-inference", "reverse")


def free_extents(module: Proto) -> list[int]:
    """The extents that are not worked out from others, largest first."""
    sized = [i for i in entry_of(module).instructions if i.opcode in _SELF_SIZED]
    shapes = [shape for instruction in sized for shape in (instruction.shape, *instruction.shape.tuple_shapes)]
    return sorted({extent for shape in shapes for extent in shape.dimensions if extent > 1}, reverse=True)


def with_extent(module: Proto, old: int, new: int) -> Proto | None:
    """`None` if the result is not a valid module that the front end can vouch for."""
    changed = copy.deepcopy(module)
    try:
        for before, computation in zip(module.computations, changed.computations, strict=True):
            old_shapes = {instruction.id: instruction.shape for instruction in before.instructions}
            shapes: dict[int, Proto] = {}
            for instruction in computation.instructions:
                operands = [shapes[operand] for operand in instruction.operand_ids]
                _infer(instruction, operands, [old_shapes[operand] for operand in instruction.operand_ids], old, new)
                shapes[instruction.id] = instruction.shape
        changed = tidied(changed)
        lowering.lower(loading.Module(changed, "the model"))
    except (Error, LookupError, ValueError, ArithmeticError):
        return None
    return changed


def _infer(instruction: Proto, operands: Sequence[Proto], old_operands: Sequence[Proto], old: int, new: int) -> None:
    shape = instruction.shape
    if instruction.opcode == "tuple":
        shape.ClearField("tuple_shapes")
        shape.tuple_shapes.extend(operands)
    elif instruction.opcode == "get-tuple-element":
        shape.CopyFrom(operands[0].tuple_shapes[instruction.tuple_index])
    elif instruction.opcode != "constant":
        for sizes in instruction.dynamic_slice_sizes, instruction.gather_slice_sizes:
            sizes[:] = (
                [min(size, extent) for size, extent in zip(sizes, operands[0].dimensions, strict=True)] if sizes else []
            )
        for array in shape.tuple_shapes or [shape]:
            guess = [new if extent == old else extent for extent in array.dimensions]
            twins = [now for now, was in zip(operands, old_operands, strict=True) if was.dimensions == array.dimensions]
            extents = _extents(instruction, [list(operand.dimensions) for operand in operands], guess)
            extents = extents if extents is not None else list(twins[0].dimensions) if twins else guess
            if 0 in extents and 0 not in array.dimensions:
                raise ValueError("a tensor became empty")
            if extents:
                resize(array, extents)


def _extents(instruction: Proto, operands: Sequence[list[int]], guess: list[int]) -> list[int] | None:
    """For the ops that change a shape. `guess` is the old result with the extent replaced."""
    x, axes = operands[0] if operands else [], list(instruction.dimensions)
    match instruction.opcode:
        case "broadcast":
            return [x[axes.index(axis)] if axis in axes else extent for axis, extent in enumerate(guess)]
        case "transpose":
            return [x[axis] for axis in axes]
        case "reduce":
            return _others(x, axes)
        case "reshape":
            return _refactored(guess, math.prod(x))
        case "concatenate":
            return [*x[: axes[0]], sum(operand[axes[0]] for operand in operands), *x[axes[0] + 1 :]]
        case "slice":
            for bounds, extent in zip(instruction.slice_dimensions, x, strict=True):
                length, bounds.limit = bounds.limit - bounds.start, min(bounds.limit, extent)
                bounds.start = max(0, bounds.limit - length)
            return [len(range(bounds.start, bounds.limit, bounds.stride)) for bounds in instruction.slice_dimensions]
        case "pad":
            sides = zip(instruction.padding_config.dimensions, x, strict=True)
            return [p.edge_padding_low + p.edge_padding_high + n + (n - 1) * p.interior_padding for p, n in sides]
        case "dynamic-slice":
            return list(instruction.dynamic_slice_sizes)
        case "reduce-window":
            return list(map(_positions, instruction.window.dimensions, x))
        case "dot":
            roles = instruction.dot_dimension_numbers
            left = _others(x, [*roles.lhs_batch_dimensions, *roles.lhs_contracting_dimensions])
            right = _others(operands[1], [*roles.rhs_batch_dimensions, *roles.rhs_contracting_dimensions])
            return [x[axis] for axis in roles.lhs_batch_dimensions] + left + right
        case "convolution":
            roles = instruction.convolution_dimension_numbers
            guess[roles.output_batch_dimension] = x[roles.input_batch_dimension] // (instruction.batch_group_count or 1)
            guess[roles.output_feature_dimension] = operands[1][roles.kernel_output_feature_dimension]
            space = instruction.window.dimensions, roles.input_spatial_dimensions, roles.output_spatial_dimensions
            for window, source, target in zip(*space, strict=True):
                guess[target] = _positions(window, x[source])
            return guess
    return x if instruction.opcode in _LIKE_FIRST_OPERAND else None


def _others(extents: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [extent for axis, extent in enumerate(extents) if axis not in axes]


def _positions(window: Proto, extent: int) -> int:
    padded = (extent - 1) * window.base_dilation + 1 + window.padding_low + window.padding_high
    return int(max(0, (padded - (window.size - 1) * window.window_dilation - 1) // window.stride + 1))


def _refactored(wanted: list[int], size: int) -> list[int]:
    """A shape of that size which keeps as many of the wanted extents as it can, from the last."""
    if size == 0 or math.prod(wanted) == size:
        return wanted
    extents = []
    for extent in reversed(wanted[1:]):
        extents.append(math.gcd(extent, size))
        size //= extents[-1]
    return [size, *reversed(extents)]
