"""Registers, the target's version, and what passes between the two cores."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from ranvier.sim import rules
from ranvier.sim.faults import KernelError, deprecated, here
from ranvier.sim.nki.isa import constants
from ranvier.sim.nki.isa.constants import dma_engine, engine, nc_version
from ranvier.sim.nki.isa.dma import REACHABLE
from ranvier.sim.objects import NKIObject
from ranvier.sim.operators import operator_name
from ranvier.sim.settings import current_settings
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.trace import Register
from ranvier.sim.tracer import NkiInstruction, tracer

GPSIMD_DMA_ELEMENTS_MAX = 256


class VirtualRegister(Register, NKIObject):
    def __init__(self, state: Any = None, frozen: bool = False) -> None:
        self.frozen = frozen

    def __repr__(self) -> str:
        return "a register"

    def __bool__(self) -> bool:
        """`while register:` asks twice from one line. The first answer opens a device loop and the second closes it."""
        state, line = tracer(), sys._getframe(1).f_lineno
        loops = state.scope.handle
        if loops and loops[-1].counter is self and loops[-1].upper is None and loops[-1].site.line == line:
            state.close_loop()
            return False
        deprecated("`while register:`", "`nl.while_loop`")
        state.open_loop(self, 0, None, 0)
        return True

    def _refuse(self, *operands: object) -> NoReturn:
        message = "a register has no value while the kernel is traced; `register_store` it in a tile and compute there"
        raise KernelError("nki-loop", here(message))

    __add__: Callable[..., Any] = _refuse
    __index__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __mod__ = __neg__ = __add__
    __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __eq__(self, other: object) -> bool:
        return self._refuse() if isinstance(other, int) else self is other

    __hash__ = object.__hash__


def get_nc_version() -> nc_version:
    return nc_version(current_settings().resolve_target().generation)


def get_nc_sub_version() -> int:
    return 0


def register_alloc(x: int | None = None) -> VirtualRegister:
    register = VirtualRegister()
    if x is not None:
        register_move(register, x)
    return register


def register_move(dst: VirtualRegister, src: Any) -> NkiInstruction:
    _check_writable(dst)
    value = src if isinstance(src, Register) else rules.integer("src", src)
    return tracer().record("register_move", "sync", (dst,), (value,))


def register_load(dst: VirtualRegister, src: NkiTensor) -> NkiInstruction:
    _check_writable(dst)
    _check_scalar("src", src)
    return tracer().record("register_load", "sync", (dst,), (src,))


def register_store(dst: NkiTensor, src: VirtualRegister) -> NkiInstruction:
    _check_register("src", src)
    _check_scalar("dst", dst)
    return tracer().record("register_store", "sync", (dst,), (src,))


def _check_register(role: str, value: Any) -> None:
    if not isinstance(value, Register):
        raise KernelError("nki-operand", here(f"`{role}` must be a register, but it is {value!r}"))


def _check_writable(dst: VirtualRegister) -> None:
    _check_register("dst", dst)
    if dst.frozen:
        raise KernelError("nki-loop", here("a loop's counter is read-only"))


def _check_scalar(role: str, value: NkiTensor) -> None:
    rules.tensor(role, value)
    rules.in_memory(REACHABLE, **{role: value})
    rules.within(f"the size of `{role}`", value.size, 1, 1)
    if value.dtype not in ("int32", "uint32"):
        tracer().undocumented(f"how a register converts to or from {value.dtype}")


def core_barrier(data: NkiTensor, cores: Any, engine: Any = engine.gpsimd, name: Any = None) -> NkiInstruction:
    _needs_two_cores()
    rules.tensor("data", data)
    rules.in_memory(("shared_hbm",), data=data)
    if tuple(cores) != (0, 1):
        raise KernelError("nki-operand", here(f"`cores` must be (0, 1), but it is {cores}"))
    asked = rules.member(engine, constants.engine)
    chosen = rules.choose_engine(asked, ("gpsimd", "vector", "scalar", "tensor", "sync"))
    return tracer().record("core_barrier", chosen, (), (data,), {"data": data.storage})


def sendrecv(
    src: NkiTensor,
    dst: NkiTensor,
    send_to_rank: int,
    recv_from_rank: int,
    pipe_id: int,
    dma_engine: Any = dma_engine.dma,
    name: Any = None,
) -> NkiInstruction:
    _check_exchange(src, dst, send_to_rank, recv_from_rank, ("sbuf",))
    mover = rules.member(dma_engine, constants.dma_engine)
    if mover == "gpsimd_dma":
        rules.within("with `gpsimd_dma`, the number of elements a partition", src.free_size, 1, GPSIMD_DMA_ELEMENTS_MAX)
    options = {"send_to_rank": send_to_rank, "recv_from_rank": recv_from_rank, "pipe_id": pipe_id, "dma_engine": mover}
    return tracer().record("sendrecv", "dma", (dst,), (src,), options)


def sendrecv_compute(
    src: NkiTensor, dst: NkiTensor, send_to_rank: int, recv_from_rank: int, reduce_op: Any, name: Any = None
) -> NkiInstruction:
    _check_exchange(src, dst, send_to_rank, recv_from_rank, ("sbuf", "private_hbm"))
    rules.in_memory((src.storage.memory,), ", as `src` is", dst=dst)
    options = {
        "send_to_rank": send_to_rank,
        "recv_from_rank": recv_from_rank,
        "pipe_id": None,
        "dma_engine": "dma",
        "reduce_op": operator_name(reduce_op, frozenset({"add", "maximum", "minimum"}), "reduce_op"),
    }
    return tracer().record("sendrecv", "dma", (dst,), (src,), options)


def _check_exchange(src: NkiTensor, dst: NkiTensor, receiver: int, sender: int, memories: tuple[str, ...]) -> None:
    _needs_two_cores()
    rules.tensor("src", src)
    rules.tensor("dst", dst)
    rules.in_memory(memories, src=src, dst=dst)
    rules.same_dtype("src", src, dst)
    rules.within("the number of partitions of `dst`", dst.shape[0], src.shape[0], src.shape[0])
    rules.within("the size of `dst`", dst.size, src.size, src.size)
    rules.within("`send_to_rank`", receiver, 0, 1)
    rules.within("`recv_from_rank`", sender, 0, 1)


def _needs_two_cores() -> None:
    rules.needs_generation(3)
    if tracer().shared.lnc != 2:
        raise KernelError("nki-launch", here("this needs both cores; launch the kernel as `kernel[2](...)`"))
