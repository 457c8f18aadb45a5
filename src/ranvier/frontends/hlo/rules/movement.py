"""Opcodes that make, move or regroup elements."""

from ranvier.base.dtypes import DType
from ranvier.frontends.hlo.rules.computations import scatter_combiner
from ranvier.frontends.hlo.rules.registry import Instruction, rule
from ranvier.frontends.hlo.values import Value, describe, literal_value, memory_order
from ranvier.graph import build as b
from ranvier.graph import library
from ranvier.graph.library.common import other_axes, untranspose


@rule("constant", "Constant ConstantLiteral")
def _constant(instruction: Instruction) -> Value:
    return literal_value(instruction.proto.literal)


@rule("iota", "Iota")
def _iota(instruction: Instruction) -> Value:
    shape, dtype = instruction.result
    (axis,) = instruction.proto.dimensions
    other_axes(len(shape), [axis])
    return b.broadcast(b.convert(b.iota([shape[axis]], 0), dtype), shape, [axis])


@rule("tuple", "Tuple", "Parameters and results that are tuples are flattened")
def _tuple(instruction: Instruction) -> Value:
    return instruction.operands


@rule("get-tuple-element", "GetTupleElement")
def _get_tuple_element(instruction: Instruction) -> Value:
    (whole,), index = instruction.operands, int(instruction.proto.tuple_index)
    if not isinstance(whole, list) or not 0 <= index < len(whole):
        raise b.TypeMismatch(f"{describe(whole)} has no element {index}")
    return whole[index]


@rule("parameter", "Parameter")
@rule("copy", "Copy")
@rule("domain", "")
@rule("add-dependency", "")
@rule("set-dimension-size", "SetDimensionSize", "See [bounded shapes](#bounded-shapes)")
@rule("opt-barrier", "OptimizationBarrier", "Has no effect")
def _unchanged(instruction: Instruction) -> Value:
    return instruction.operands[0]


@rule("after-all", "AfterAll CreateToken", "Tokens are left out of the package's inputs and outputs")
def _token(_: Instruction) -> Value:
    return []


@rule("get-dimension-size", "GetDimensionSize")
def _get_dimension_size(instruction: Instruction) -> Value:
    (axis,) = instruction.proto.dimensions
    return b.scalar(instruction.operand.shape[axis], DType.S32)


@rule("reshape", "Reshape Collapse")
def _reshape(instruction: Instruction) -> Value:
    return b.reshape(instruction.operand, instruction.result.shape)


@rule("bitcast", "", "Follows the layouts")
def _bitcast(instruction: Instruction) -> Value:
    shape, dtype = instruction.result
    stored = b.transpose(instruction.operand, memory_order(instruction.operand_protos[0].shape))
    order = memory_order(instruction.proto.shape)
    return untranspose(b.reshape(b.bitcast(stored, dtype), [shape[axis] for axis in order]), order)


@rule("transpose", "Transpose")
def _transpose(instruction: Instruction) -> Value:
    return b.transpose(instruction.operand, list(instruction.proto.dimensions))


@rule("broadcast", "Broadcast BroadcastInDim")
def _broadcast(instruction: Instruction) -> Value:
    return b.broadcast(instruction.operand, instruction.result.shape, list(instruction.proto.dimensions))


@rule("reverse", "Rev")
def _reverse(instruction: Instruction) -> Value:
    return b.reverse(instruction.operand, instruction.proto.dimensions)


@rule("slice", "Slice")
def _slice(instruction: Instruction) -> Value:
    axes = instruction.proto.slice_dimensions
    return b.slice_(instruction.operand, [a.start for a in axes], [a.limit for a in axes], [a.stride for a in axes])


@rule("pad", "Pad", "Negative and interior padding too")
def _pad(instruction: Instruction) -> Value:
    x, fill = instruction.arrays(2)
    axes = instruction.proto.padding_config.dimensions
    low, high = [a.edge_padding_low for a in axes], [a.edge_padding_high for a in axes]
    return b.pad(x, fill, low, high, [a.interior_padding for a in axes])


@rule("concatenate", "ConcatInDim Concatenate")
def _concatenate(instruction: Instruction) -> Value:
    (axis,) = instruction.proto.dimensions
    return b.concatenate(instruction.arrays(), axis)


@rule("dynamic-slice", "DynamicSlice")
def _dynamic_slice(instruction: Instruction) -> Value:
    x, *starts = instruction.arrays()
    return library.dynamic_slice(x, starts, list(instruction.proto.dynamic_slice_sizes))


@rule("dynamic-update-slice", "DynamicUpdateSlice")
def _dynamic_update_slice(instruction: Instruction) -> Value:
    x, update, *starts = instruction.arrays()
    return library.dynamic_update_slice(x, update, starts)


@rule("gather", "Gather", "Every form. Starts are clamped")
def _gather(instruction: Instruction) -> Value:
    x, indices = instruction.arrays(2)
    numbers = instruction.proto.gather_dimension_numbers
    axes = library.GatherAxes(
        tuple(numbers.offset_dims),
        tuple(numbers.collapsed_slice_dims),
        tuple(numbers.start_index_map),
        numbers.index_vector_dim,
        tuple(numbers.operand_batching_dims),
        tuple(numbers.start_indices_batching_dims),
    )
    return library.gather(x, indices, axes, list(instruction.proto.gather_slice_sizes))


@rule("scatter", "Scatter", "Every form and combiner. Windows out of range are dropped; the last duplicate wins")
def _scatter(instruction: Instruction) -> Value:
    arrays = instruction.arrays()
    count = len(arrays) // 2
    operands, indices, updates = arrays[:count], arrays[count], arrays[count + 1 :]
    numbers = instruction.proto.scatter_dimension_numbers
    axes = library.ScatterAxes(
        tuple(numbers.update_window_dims),
        tuple(numbers.inserted_window_dims),
        tuple(numbers.scatter_dims_to_operand_dims),
        numbers.index_vector_dim,
        tuple(numbers.input_batching_dims),
        tuple(numbers.scatter_indices_batching_dims),
    )
    combine = scatter_combiner(instruction, operands)
    results = library.scatter(operands, indices, updates, axes, combine, unique=instruction.proto.unique_indices)
    return results[0] if count == 1 else list(results)
