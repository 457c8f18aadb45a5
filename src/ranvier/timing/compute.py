"""Cycles that an instruction occupies its engine, by the vendor's published formulas.

Where the vendor publishes none, the formula here is marked as assumed.
"""

from collections.abc import Callable

from ranvier.sim.trace import Access, Instruction
from ranvier.target import (
    DYNAMIC_COPY_CYCLES,
    FP32_MATMUL_FACTOR,
    GPSIMD_CORE_PARTITIONS,
    GPSIMD_START_CYCLES,
    ISSUE_CYCLES,
    OVERHEAD_CYCLES,
    PARTITIONS,
    SHORT_ELEMENTS,
)

_HALF_WIDTH = ("bfloat16", "float16")
_GPSIMD_CORES = PARTITIONS // GPSIMD_CORE_PARTITIONS

Formula = Callable[[Instruction, list[Access], int], float]
"""Takes the instruction, its tensors with the results first, and the elements in a partition."""


def tensor_cycles(instruction: Instruction, generation: int) -> tuple[float, int]:
    """The cycles of a matmul or transpose, and its floating-point operations."""
    stationary = instruction.inputs[0]
    options = instruction.options
    factor = FP32_MATMUL_FACTOR if stationary.dtype == "float32" else 1
    if instruction.op == "nc_transpose" or options.get("is_transpose"):
        if factor > 1 and generation >= 3:
            factor //= 2
        return factor * max(ISSUE_CYCLES, stationary.shape[0]), 0

    moving = instruction.inputs[1]
    if moving.dtype == "float32":
        factor = FP32_MATMUL_FACTOR
    if factor > 1 and options.get("onezero"):
        factor //= 2
    columns = moving.size // moving.shape[0]
    if options.get("double_row"):
        columns //= 2
    return factor * max(ISSUE_CYCLES, columns), 2 * stationary.size * columns


def vector_speedup(instruction: Instruction, tensors: list[Access]) -> int:
    """How much faster than a NeuronCore-v2 the later cores run this, in their automatic 2x and 4x modes."""
    if instruction.op in ("tensor_copy", "tensor_scalar"):
        result, data = tensors[:2]
        if result.dtype not in _HALF_WIDTH or data.dtype not in _HALF_WIDTH:
            return 1
        contiguous = _contiguous(result) and _contiguous(data)
        in_psum = _in_psum(result) + _in_psum(data)
        if not in_psum:
            return 4 if contiguous else 2
        return 2 if contiguous and in_psum == 1 else 1
    if instruction.op == "tensor_tensor" and all(tensor.dtype in _HALF_WIDTH for tensor in tensors):
        return 1 if _in_psum(tensors[1]) or _in_psum(tensors[2]) else 2
    return 1


def streaming_cycles(instruction: Instruction, tensors: list[Access], speedup: int = 1) -> float:
    """The cycles of a Vector or Scalar instruction."""
    elements, dynamic = 0, False
    for tensor in tensors:
        elements = max(elements, tensor.size // tensor.shape[0])
        dynamic = dynamic or tensor.shift is not None
    formula = _STREAMING.get(instruction.op)
    cycles = formula(instruction, tensors, elements) if formula else elements
    if any(map(_widely_strided, tensors)):
        cycles *= 2
    cycles = max(DYNAMIC_COPY_CYCLES if dynamic else ISSUE_CYCLES, cycles / speedup)
    if elements < SHORT_ELEMENTS:
        # The vendor adds the overhead "far below" 128 elements and not at 128. In between, it fades.
        cycles += OVERHEAD_CYCLES * (1 - elements / SHORT_ELEMENTS)
    if instruction.op == "tensor_scalar_reduce" or (instruction.op == "activation" and len(instruction.writes) > 1):
        cycles += ISSUE_CYCLES
    return cycles


def gpsimd_cycles(instruction: Instruction, tensors: list[Access]) -> float:
    elements = max(tensor.size // tensor.shape[0] for tensor in tensors)
    formula = _GPSIMD.get(instruction.op)
    return GPSIMD_START_CYCLES + (formula(instruction, tensors, elements) if formula else elements)


def _in_psum(tensor: Access) -> bool:
    return tensor.storage.memory == "psum"


def _innermost_stride(tensor: Access) -> int:
    shape = tensor.shape
    for axis in range(len(shape) - 1, 0, -1):
        if shape[axis] > 1:
            return abs(tensor.strides[axis])
    return 1


def _contiguous(tensor: Access) -> bool:
    return _innermost_stride(tensor) == 1


def _widely_strided(tensor: Access) -> bool:
    """An innermost stride of 16 bytes or more halves bandwidth. The vendor leaves exactly 16 open."""
    if tensor.strides[-1] == 1 and tensor.shape[-1] > 1:
        return False
    return _innermost_stride(tensor) * tensor.itemsize >= 16


def _all_bf16(tensors: list[Access]) -> bool:
    return all(tensor.dtype == "bfloat16" for tensor in tensors)


def _two_inputs(instruction: Instruction, tensors: list[Access], elements: int) -> float:
    """Two inputs share one port, unless one of them is in PSUM."""
    inputs = [operand for operand in instruction.inputs if isinstance(operand, Access)]
    return elements if len(inputs) < 2 or any(map(_in_psum, inputs[:2])) else 2 * elements


def _tensor_tensor(instruction: Instruction, tensors: list[Access], elements: int) -> float:
    _, left, right = tensors
    if _in_psum(left) or _in_psum(right):
        return elements
    simple = instruction.options["op"] in ("add", "subtract", "multiply")
    return elements if simple and _all_bf16(tensors) and _contiguous(left) and _contiguous(right) else 2 * elements


def _scalar_tensor_tensor(instruction: Instruction, tensors: list[Access], elements: int) -> float:
    operators = instruction.options["op0"], instruction.options["op1"]
    fast = operators == ("subtract", "multiply") and _all_bf16([tensors[1], tensors[-1]]) and elements % 2 == 0
    return elements if fast else 2 * elements


def _tensor_reduce(instruction: Instruction, tensors: list[Access], elements: int) -> float:
    return elements / 2 if instruction.options["op"] in ("add", "maximum") and _all_bf16(tensors) else elements


def _memset(instruction: Instruction, tensors: list[Access], elements: int) -> float:
    return elements / 2 if tensors[0].dtype in _HALF_WIDTH and instruction.inputs[0] == 0 else elements


def _per_element(cycles: float) -> Formula:
    return lambda instruction, tensors, elements: cycles * elements


_STREAMING: dict[str, Formula] = {
    "tensor_tensor": _tensor_tensor,
    "scalar_tensor_tensor": _scalar_tensor_tensor,
    "tensor_reduce": _tensor_reduce,
    "tensor_tensor_scan": _per_element(2),
    "tensor_copy_predicated": _two_inputs,
    "select_reduce": _two_inputs,  # assumed
    "reciprocal": _per_element(8),
    "memset": _memset,
    "bn_aggr": _per_element(13 / 3),
}


def _gpsimd_tensor_tensor(instruction: Instruction, tensors: list[Access], elements: int) -> float:
    """Assumed: Vector's cost for two inputs, and for a power that of Vector's slowest instruction."""
    return 8 * elements if instruction.options["op"] == "power" else 2 * elements


def _gpsimd_tensor_scalar(instruction: Instruction, tensors: list[Access], elements: int) -> float:
    return 4 * elements if instruction.options["op0"] == "rsqrt" else elements


def _across_partitions(instruction: Instruction, tensors: list[Access], elements: int) -> float:
    """Assumed: each GpSimd core handles one element in a cycle."""
    return max(tensor.size for tensor in tensors) / _GPSIMD_CORES


def _gather(instruction: Instruction, tensors: list[Access], elements: int) -> float:
    """Assumed: as above, for each element of the result."""
    return tensors[0].size / _GPSIMD_CORES


_GPSIMD: dict[str, Formula] = {
    "tensor_tensor": _gpsimd_tensor_tensor,
    "tensor_scalar": _gpsimd_tensor_scalar,
    "tensor_partition_reduce": _across_partitions,
    "nc_n_gather": _gather,
    "local_gather": _gather,
    "topk": lambda instruction, tensors, elements: 4 * instruction.options["n"] + tensors[0].free_size,
}
