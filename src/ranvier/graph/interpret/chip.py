"""Element-wise functions as the chip computes them. What the chip leaves undefined raises."""

from collections.abc import Callable

import numpy as np

from ranvier.base.dtypes import Array, DType
from ranvier.errors import InternalError
from ranvier.graph.interpret import arithmetic
from ranvier.graph.ir import Node
from ranvier.graph.ops import Chip, Fn
from ranvier.target.ranges import VALID_INPUTS


class ContractViolation(InternalError):
    """An op was given values for which its result is undefined."""

    def __init__(self, node: Node, problem: str) -> None:
        place = f", from {node.source}" if str(node.source) else ""
        super().__init__("op-contract", f"{problem} in {node.op} of type {node.type}{place}")


_BITWISE: dict[Chip, Callable[..., Array]] = {
    Chip.BITWISE_AND: np.bitwise_and,
    Chip.BITWISE_OR: np.bitwise_or,
    Chip.BITWISE_XOR: np.bitwise_xor,
    Chip.LEFT_SHIFT: arithmetic.shift_left,
    Chip.RIGHT_SHIFT: arithmetic.shift_right_logical,
}

_FLOAT32: dict[Chip, Callable[..., Array]] = {
    **{Chip[fn.name]: function for fn, function in arithmetic.FLOAT_FUNCTIONS.items() if fn.name in Chip.__members__},
    Chip.COPY: np.asarray,
    Chip.ROUND: np.asarray,
    Chip.RECIPROCAL: np.reciprocal,
    Chip.SIGN: np.sign,
    Chip.ARCTAN: np.arctan,
    Chip.GELU_APPRX_TANH: arithmetic.FLOAT_FUNCTIONS[Fn.GELU_TANH],
    Chip.GELU_DX: arithmetic.FLOAT_FUNCTIONS[Fn.GELU_GRADIENT],
}


def apply(fn: Chip, node: Node, *operands: Array) -> Array:
    if fn is Chip.SELECT:
        return np.where(operands[0] != 0, operands[1], operands[2])
    if fn in (Chip.EXACT_ADD, Chip.EXACT_MULTIPLY):
        return _exact(np.add if fn is Chip.EXACT_ADD else np.multiply, node, *operands)
    if fn in (Chip.LEFT_SHIFT, Chip.RIGHT_SHIFT) and (arithmetic.unsigned(operands[1]) >= node.dtype.bits).any():
        raise ContractViolation(node, "a shift by the type's width or more")
    if fn in _BITWISE:
        return _BITWISE[fn](*operands)
    floats = [x.astype(np.float32, copy=False) for x in operands]
    if fn in VALID_INPUTS and fn is not Chip.RECIPROCAL:  # Ours is the Vector engine's.
        low, high = VALID_INPUTS[fn]
        outside = floats[0][(floats[0] < np.float32(low)) | (floats[0] > np.float32(high))]
        if outside.size:
            raise ContractViolation(node, f"the input {outside[0]} is outside [{low:g}, {high:g}]")
    return stored(np.asarray(_FLOAT32[fn](*floats), np.float32), node)


def stored(x: Array, node: Node) -> Array:
    """Float32 results as an engine writes them to a tile of the node's type."""
    if not node.dtype.is_integer:
        return x.astype(node.dtype.numpy, copy=False)
    if np.isnan(x).any():
        raise ContractViolation(node, "a NaN is converted to an integer")
    return arithmetic.saturated(np.rint(x.astype(np.float64)), node.dtype)


def _exact(function: np.ufunc, node: Node, x: Array, y: Array) -> Array:
    if node.dtype not in (DType.S32, DType.U32):
        raise ContractViolation(node, "exact arithmetic needs 32-bit integers")
    wide = np.asarray(function(x, y, dtype=np.int64 if node.dtype.is_signed else np.uint64))
    result = wide.astype(node.dtype.numpy)
    if (result != wide).any():
        raise ContractViolation(node, f"the result {wide[result != wide][0]} overflows")
    return result
