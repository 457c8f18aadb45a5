"""The rules that many instructions share. Each check takes the name of the argument, for its message."""

from collections.abc import Collection
from enum import Enum
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np

from ranvier.sim.faults import KernelError, deprecated, here
from ranvier.sim.geometry import merge_axes
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.trace import Engine
from ranvier.sim.tracer import tracer
from ranvier.target import PATTERN_COUNT_MAX, PATTERN_FREE_DIMS, PATTERN_STRIDE_MAX, PSUM_ELEMENTS_MAX, QUADRANT

GPSIMD_CORE_PARTITIONS = 16
SBUF_ELEMENTS_MAX = 65536


def member(value: Any, kind: type[Enum]) -> str:
    """The name of a member of the enum `kind`."""
    if type(value) is kind:
        return value._name_
    for candidate in kind:
        if isinstance(value, int | str) and (value or None) == (candidate.value or None):
            deprecated(repr(value), f"{kind.__name__}.{candidate.name}")
            return candidate.name
    raise KernelError("nki-operand", here(f"a member of `{kind.__name__}` is needed, but this is {value!r}"))


def choose_engine(asked: str, allowed: tuple[Engine, ...], what: str = "this") -> Engine:
    """The engine asked for, or else the first one `allowed`."""
    if asked == "unknown":
        return allowed[0]
    if asked not in allowed:
        choices = " or ".join(allowed)
        raise KernelError("nki-engine", here(f"on {tracer().target.name}, {what} runs on {choices}, not on {asked}"))
    return asked


def needs_generation(generation: int, what: str = "this") -> None:
    if tracer().generation < generation:
        target = tracer().target
        message = f"{what} needs NeuronCore-v{generation}, but {target.name} is v{target.generation}"
        raise KernelError("nki-target", here(message))


def not_simulated(what: str) -> NoReturn:
    """For what only NeuronCore-v4 has, and the simulator lacks."""
    needs_generation(4, what)
    raise KernelError("nki-target", here(f"{tracer().target.name} has {what}, but the simulator does not"))


def priority(level: int | None) -> None:
    if level is not None:
        needs_generation(4, "`priority`")
        within("`priority`", level, 0, 3)


def tensor(role: str, value: Any) -> None:
    if type(value) is not NkiTensor:
        raise KernelError("nki-operand", here(f"`{role}` must be a tensor, but it is {value!r}"))


def in_memory(memories: Collection[str], reason: str = "", /, **tensors: Any) -> None:
    for role, value in tensors.items():
        if type(value) is NkiTensor and value.storage.memory not in memories:
            message = f"`{role}` must be in {' or '.join(memories)}{reason}, but it is in {value.storage.memory}"
            raise KernelError("nki-memory", here(message))


def for_gpsimd(**tiles: Any) -> None:
    in_memory(("sbuf",), " for the GpSimd engine", **tiles)


def not_both_in_psum(first_role: str, first: Any, second_role: str, second: NkiTensor) -> None:
    if second.storage.memory == "psum" and type(first) is NkiTensor and first.storage.memory == "psum":
        raise KernelError("nki-memory", here(f"`{first_role}` and `{second_role}` cannot both be in PSUM"))


def has_dtype(role: str, value: NkiTensor, allowed: Collection[str]) -> None:
    if value.dtype not in allowed:
        raise KernelError("nki-dtype", here(f"`{role}` is {value.dtype}, but must be {' or '.join(sorted(allowed))}"))


def same_dtype(role: str, value: NkiTensor, dst: NkiTensor) -> None:
    if value.dtype != dst.dtype:
        raise KernelError("nki-dtype", here(f"`{role}` is {value.dtype} and `dst` is {dst.dtype}; they must be equal"))


def within(what: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        expected = f"{low}" if low == high else f"between {low} and {high}"
        raise KernelError("nki-shape", here(f"{what} is {value}, but must be {expected}"))


def multiple_of(what: str, value: int, factor: int) -> None:
    if value % factor:
        raise KernelError("nki-shape", here(f"{what} is {value}, but must be a multiple of {factor}"))


def tile(role: str, value: Any, partitions: int = 0, psum_max: int = PSUM_ELEMENTS_MAX) -> int:
    """Check an operand of a compute engine, and give its first partition.

    `partitions` is how many the instruction spans, where that is more than the operand's own.
    """
    if type(value) is not NkiTensor or not value.storage.row_bytes:
        tensor(role, value)
        in_memory(("sbuf", "psum"), **{role: value})
    shape = value.shape
    if len(shape) != 2 or shape[1] > PSUM_ELEMENTS_MAX or value.strides[1] != 1:
        _check_pattern(role, value, psum_max)
    first: int = value.first_partition
    if first:
        _check_first_partition(role, first, partitions or shape[0])
    return first


def sized(role: str, value: Any, partitions: int, elements: int) -> int:
    """Check an operand that must have this many partitions, and elements in each."""
    first = tile(role, value)
    if value.shape[0] != partitions or value.size != partitions * elements:
        message = f"`{role}` has the shape {value.shape}, but needs {partitions} partitions of {elements} elements"
        raise KernelError("nki-shape", here(message))
    return first


def elementwise(dst: Any, role: str, data: Any) -> int:
    """Check a destination and an input of the same size, and give the input's first partition."""
    first = tile(role, data)
    sized("dst", dst, data.shape[0], data.size // data.shape[0])
    return first


def beside(role: str, value: Any, data: NkiTensor, first: int) -> None:
    """Check a second input of the size of `data`, which starts at partition `first`."""
    same_start(sized(role, value, data.shape[0], data.size // data.shape[0]), first)


def same_start(one: int, other: int) -> None:
    if one != other:
        tracer().undocumented(f"inputs that start at different partitions, here {one} and {other}")


def constant(role: str, value: Any) -> float:
    if type(value) is float:
        return value
    if not isinstance(value, Real | np.bool_):
        raise KernelError("nki-operand", here(f"`{role}` must be a number, but it is {value!r}"))
    return float(value)


def integer(role: str, value: Any) -> int:
    """A constant that fits 32 bits, signed or not."""
    if not isinstance(value, Integral) or not -(2**31) <= int(value) < 2**32:
        raise KernelError("nki-operand", here(f"`{role}` must be a 32-bit integer, but it is {value!r}"))
    return int(value)


def column(role: str, value: Any, data: NkiTensor, first: int, dtypes: Collection[str] | None = None) -> Any:
    """A constant, or a tile with one element for each partition of `data`."""
    if type(value) is not NkiTensor:
        return constant(role, value)
    same_start(sized(role, value, data.shape[0], 1), first)
    if dtypes:
        has_dtype(role, value, dtypes)
    return value


def accumulator(engine: Engine, command: str, result: Any, data: NkiTensor) -> None:
    """Check a use of an engine's reduction registers, and note whether they hold a defined value afterwards."""
    state = tracer()
    if result is not None:
        sized("reduce_res", result, data.shape[0], 1)
    if command == "idle" and engine == "vector":
        state.accumulating.discard(engine)
    if command in ("reset", "reset_reduce", "load_reduce"):
        state.accumulating.add(engine)
    elif (command == "reduce" or result is not None) and engine not in state.accumulating:
        state.undocumented(f"what the {engine} engine's reduction registers hold without a reset")


def _check_first_partition(role: str, first: int, partitions: int) -> None:
    step = QUADRANT if partitions <= QUADRANT else 2 * QUADRANT if partitions <= 2 * QUADRANT else 4 * QUADRANT
    if first % step:
        legal = ", ".join(map(str, range(0, 4 * QUADRANT, step)))
        message = f"`{role}` starts at partition {first}, but an operand of {partitions} partitions starts at {legal}"
        raise KernelError("nki-partition", here(message))


def _check_pattern(role: str, value: NkiTensor, psum_max: int) -> None:
    limit = psum_max if value.storage.memory == "psum" else SBUF_ELEMENTS_MAX
    within(f"the number of elements in each partition of `{role}`", value.free_size, 1, limit)
    for count, stride in zip(value.shape[1:], value.strides[1:], strict=True):
        within(f"a count of `{role}`", count, 1, PATTERN_COUNT_MAX)
        if count > 1:
            within(f"a stride of `{role}`", stride, -PATTERN_STRIDE_MAX - 1, PATTERN_STRIDE_MAX)
    if len(value.shape) > PATTERN_FREE_DIMS + 1:
        axes = len(merge_axes(value.shape[1:], value.strides[1:]))
        if axes > PATTERN_FREE_DIMS:
            tracer().undocumented(f"which instructions take {axes} free axes")
    if role == "dst":
        check_distinct(value)


def check_distinct(dst: NkiTensor) -> None:
    if any(count > 1 and not stride for count, stride in zip(dst.shape, dst.strides, strict=True)):
        tracer().undocumented("which write wins when a destination has a stride of 0")
