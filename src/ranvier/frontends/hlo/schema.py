"""The parts of XLA's protobuf messages that we read. Other fields survive a parse and a re-serialisation untouched."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Proto = Any
"""A message of one of the classes below, which exist only at run time."""

# Each field is `name:number:type`, and a starred type is repeated. Enums are read as integers.
_MESSAGES = {
    "Layout": "minor_to_major:1:*int64",
    "Shape": "element_type:2:int32 dimensions:3:*int64 tuple_shapes:4:*Shape layout:5:Layout "
    "is_dynamic_dimension:6:*bool",
    "Literal": "shape:1:Shape preds:2:*bool u8s:3:bytes s32s:4:*int32 s64s:5:*int64 u32s:6:*uint32 u64s:7:*uint64 "
    "f32s:8:*fixed32 f64s:9:*fixed64 tuple_literals:10:*Literal f16s:11:bytes bf16s:13:bytes s8s:15:bytes "
    "c64s:12:*fixed32 c128s:18:*fixed64 u16s:16:bytes s16s:17:bytes f8e5m2s:19:bytes f8e4m3s:28:bytes "
    "f8e4m3fns:20:bytes",
    "Metadata": "op_name:2:string source_file:3:string source_line:4:int32 stack_frame_id:15:int32",
    "WindowDimension": "size:1:int64 stride:2:int64 padding_low:3:int64 padding_high:4:int64 window_dilation:5:int64 "
    "base_dilation:6:int64 window_reversal:7:bool",
    "Window": "dimensions:1:*WindowDimension",
    "ConvolutionAxes": "kernel_input_feature_dimension:3:int64 kernel_output_feature_dimension:4:int64 "
    "kernel_spatial_dimensions:6:*int64 input_batch_dimension:7:int64 input_feature_dimension:8:int64 "
    "output_batch_dimension:9:int64 output_feature_dimension:10:int64 input_spatial_dimensions:11:*int64 "
    "output_spatial_dimensions:12:*int64",
    "DotAxes": "lhs_contracting_dimensions:1:*int64 rhs_contracting_dimensions:2:*int64 lhs_batch_dimensions:3:*int64 "
    "rhs_batch_dimensions:4:*int64",
    "GatherAxes": "offset_dims:1:*int64 collapsed_slice_dims:2:*int64 start_index_map:3:*int64 "
    "index_vector_dim:4:int64 operand_batching_dims:5:*int64 start_indices_batching_dims:6:*int64",
    "ScatterAxes": "update_window_dims:1:*int64 inserted_window_dims:2:*int64 scatter_dims_to_operand_dims:3:*int64 "
    "index_vector_dim:4:int64 input_batching_dims:5:*int64 scatter_indices_batching_dims:6:*int64",
    "SliceDimension": "start:1:int64 limit:2:int64 stride:3:int64",
    "PaddingDimension": "edge_padding_low:1:int64 edge_padding_high:2:int64 interior_padding:3:int64",
    "Padding": "dimensions:1:*PaddingDimension",
    "Precision": "operand_precision:1:*int32 algorithm:2:int32",
    "Attribute": "key:1:string value:2:string",
    "FrontendAttributes": "map:1:*Attribute",
    "SolveOptions": "left_side:1:bool lower:2:bool unit_diagonal:3:bool transpose_a:4:int32",
    "CholeskyOptions": "lower:1:bool",
    "Group": "replica_ids:1:*int64",
    "IotaGroups": "num_replica_groups:1:int64 num_devices_per_group:2:int64 iota_reshape_dims:3:*int64 "
    "iota_transpose_perm:4:*int32",
    "DeviceList": "replica_groups:1:*Group iota_replica_group_list:2:IotaGroups",
    "Pair": "source:1:int64 target:2:int64",
    "Instruction": "name:1:string opcode:2:string shape:3:Shape metadata:7:Metadata literal:8:Literal "
    "parameter_number:9:int64 tuple_index:13:int64 dimensions:14:*int64 window:15:Window "
    "convolution_dimension_numbers:16:ConvolutionAxes slice_dimensions:17:*SliceDimension exponent_bits:18:int32 "
    "mantissa_bits:19:int32 dynamic_slice_sizes:20:*int64 padding_config:21:Padding distribution:23:int32 "
    "epsilon:24:float feature_index:25:int64 custom_call_target:28:string dot_dimension_numbers:30:DotAxes "
    "gather_dimension_numbers:33:GatherAxes gather_slice_sizes:34:*int64 id:35:int64 operand_ids:36:*int64 "
    "called_computation_ids:38:*int64 backend_config:43:bytes scatter_dimension_numbers:48:ScatterAxes "
    "feature_group_count:50:int64 batch_group_count:58:int64 triangular_solve_options:59:SolveOptions "
    "cholesky_options:62:CholeskyOptions comparison_direction:63:string custom_call_has_side_effect:65:bool "
    "control_predecessor_ids:37:*int64 precision_config:51:Precision "
    "fft_type:31:int32 fft_length:32:*int64 frontend_attributes:68:FrontendAttributes "
    "channel_id:26:int64 replica_groups:49:*Group source_target_pairs:52:*Pair use_global_device_ids:71:bool "
    "collective_device_list:87:DeviceList iota_collective_device_list:92:IotaGroups "
    "mesh_axes_replica_group_list:93:bytes "
    "unique_indices:69:bool rng_algorithm:70:int32 comparison_type:72:string k:81:int64 largest:85:bool",
    "ProgramShape": "parameters:1:*Shape result:2:Shape parameter_names:3:*string",
    "Computation": "name:1:string instructions:2:*Instruction program_shape:4:ProgramShape id:5:int64 root_id:6:int64",
    "Alias": "output_shape_index:1:*int64 parameter_number:2:int64 parameter_shape_index:3:*int64",
    "Aliases": "entries:1:*Alias",
    "Donor": "parameter_number:1:int64 parameter_shape_index:2:*int64",
    "Donors": "entries:1:*Donor",
    "FileLocation": "file_name_id:1:int32 line:3:int32",
    "StackFrame": "file_location_id:1:int32 parent_frame_id:2:int32",
    "StackFrames": "file_names:1:*string file_locations:3:*FileLocation stack_frames:4:*StackFrame",
    "Module": "name:1:string entry_computation_name:2:string computations:3:*Computation "
    "host_program_shape:4:ProgramShape entry_computation_id:6:int64 input_output_alias:8:Aliases "
    "stack_frame_index:17:StackFrames buffer_donor:18:Donors",
    # A shallow view, which counts instructions without building them. In a wrapper, field 1 is what it wraps.
    "Outline": "first:1:bytes parts:3:*bytes",
    "ComputationOutline": "instructions:2:*bytes",
}


def _classes() -> dict[str, Any]:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="hlo.proto", package="hlo", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, number, kind in (field.split(":") for field in fields.split()):
            label = field_type.LABEL_REPEATED if kind.startswith("*") else field_type.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if (kind := kind.lstrip("*")) in _MESSAGES:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".hlo.{kind}"
            else:
                field.type = field_type.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"hlo.{name}")) for name in _MESSAGES}


_CLASSES = _classes()
Module, Outline, ComputationOutline = (_CLASSES[name] for name in ("Module", "Outline", "ComputationOutline"))


def local_id(identifier: int) -> int:
    """An instruction's number within its computation. Newer XLA keeps the computation's in the upper half."""
    return identifier & 0xFFFFFFFF
