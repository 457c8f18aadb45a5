"""What the chip makes of a kernel's steps. Instruction selection and its estimates both go by this."""

from collections.abc import Callable
from typing import NamedTuple

from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Apply, Kernel, Literal, Load, Op, Reduction
from ranvier.schedule.builder.arithmetic import ARITHMETIC, BITWISE

_COPY = Apply(Chip.COPY)


def as_load(kernel: Kernel, number: int) -> Load | None:
    """The load that gives a value with no help from any engine. DMA narrows floats on the way."""
    op, args, dtype = kernel.values[number]
    if isinstance(op, Load):
        return op
    if dtype in (DType.BF16, DType.F16) and op == _COPY and kernel.use_counts[args[0]] == 1:
        op, args, source = kernel.values[args[0]]
        return op if isinstance(op, Load) and not args and source is DType.F32 else None
    return None


def _widens(source: DType, result: DType) -> bool:
    if result.is_float:
        return source is result or (result is DType.F32 and (source.is_float or source.bits <= 16))
    return source is result


def skip_copies(kernel: Kernel, number: int) -> int:
    """Arithmetic reads any type, so a widening copy is left out, as is one that would only round a sum in PSUM."""
    values = kernel.values
    while values[number].op == _COPY and not as_load(kernel, number):
        (source,), dtype = values[number].args, values[number].dtype
        unrounded = isinstance(values[source].op, Reduction) and values[source].dtype.is_float and dtype.bits >= 16
        if not (_widens(values[source].dtype, dtype) or (unrounded and dtype.is_float)):
            break
        number = source
    return number


class Peeled(NamedTuple):
    """A value as `fn(data, operand)`, where the operand is the same all along each partition."""

    data: int
    fn: Chip
    operand: int
    reversed: bool


def peel(kernel: Kernel, number: int, is_column: Callable[[int], bool]) -> Peeled | None:
    op, args, _ = kernel.values[number]
    if not isinstance(op, Apply) or op.fn not in ARITHMETIC | BITWISE:
        return None
    left, right = (skip_copies(kernel, arg) for arg in args)
    for data, operand, flipped in (left, right, False), (right, left, True):
        if isinstance(kernel.values[operand].op, Literal):
            return Peeled(data, op.fn, operand, flipped)
    for data, operand, flipped in (left, right, False), (right, left, True):
        if op.fn in ARITHMETIC and is_column(operand):
            return Peeled(data, op.fn, operand, flipped)
    return None


def is_activation(op: Op, args: tuple[int, ...]) -> bool:
    if not isinstance(op, Apply) or op.fn in (Chip.COPY, Chip.ROUND, Chip.RECIPROCAL):
        return False
    return len(args) == 1 or (op.fn is Chip.MULTIPLY and args[0] == args[1])
