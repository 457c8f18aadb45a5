"""Loops, and the launch's cores."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ranvier.sim import rules
from ranvier.sim.faults import KernelError, caller, here
from ranvier.sim.indexing import DynamicSlice, whole_number
from ranvier.sim.nki.isa.control import VirtualRegister, register_move
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.trace import Access, Register
from ranvier.sim.tracer import tracer


def ds(start: Any, size: int) -> slice | DynamicSlice:
    if isinstance(start, Register | Access):
        return DynamicSlice(start, whole_number(size))
    if start < 0:
        raise KernelError("nki-bounds", here(f"the start is {start}, but cannot be negative"))
    return slice(start, start + size)


def static_range(start: int, stop: int | None = None, step: int = 1) -> range:
    return range(0, start, step) if stop is None else range(start, stop, step)


affine_range = sequential_range = static_range


def dynamic_range(start: Any, stop: Any = None, step: int = 1) -> Iterator[VirtualRegister]:
    yield _open_counted(0, start, step) if stop is None else _open_counted(start, stop, step)
    tracer().close_loop()


def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Any], Any], step: int = 1) -> None:
    if body_fun(_open_counted(lower, upper, step)) is not None:
        raise KernelError("nki-loop", here("the body must return nothing; carry state in a tile made before the loop"))
    tracer().close_loop()


def _open_counted(lower: Any, upper: Any, step: int) -> VirtualRegister:
    if rules.integer("step", step) < 1:
        raise KernelError("nki-loop", here(f"`step` is {step}, but must be positive"))
    counter = VirtualRegister(frozen=True)
    start, stop = (each if isinstance(each, Register) else rules.integer("a bound", each) for each in (lower, upper))
    tracer().open_loop(counter, start, stop, step)
    return counter


def while_loop(init: VirtualRegister, body_fun: Callable[[Any], Any]) -> None:
    condition = VirtualRegister()
    register_move(condition, init)
    tracer().open_loop(condition, 0, None, 0)
    following = body_fun(condition)
    if not isinstance(following, Register):
        raise KernelError("nki-loop", here(f"the body must return the next condition's register, not {following!r}"))
    if following is not condition:
        register_move(condition, following)
    tracer().close_loop()


@contextmanager
def no_reorder() -> Iterator[None]:
    state = tracer()
    outer, state.ordered = state.ordered, True
    yield
    state.ordered = outer


def profiler_region_open(label: str, color: str = "") -> None:
    tracer().open_regions.append(caller()[0])


def profiler_region_close() -> None:
    if not tracer().open_regions:
        raise KernelError("nki-operand", here("no profiler region is open"))
    tracer().open_regions.pop()


def program_id(axis: int = 0) -> int:
    rules.within("`axis`", axis, 0, 0)
    return tracer().core


def num_programs(axes: int = 0) -> int:
    return tracer().shared.lnc


def program_ndim() -> int:
    return 1


def device_print(print_prefix: str, tensor: NkiTensor) -> None:
    rules.tensor("tensor", tensor)
    tracer().record("device_print", "sync", (), (tensor,), {"prefix": print_prefix})
