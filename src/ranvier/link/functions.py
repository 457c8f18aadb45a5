"""Makes each scheduled kernel into functions that fit a launch."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from ranvier.base.affine import ceil_div
from ranvier.kernel.ir import Kernel
from ranvier.kernel.steps import Block, Company, Run, together
from ranvier.kernel.text import kernel_lines
from ranvier.machine import ir
from ranvier.machine.code import Function, KernelCode
from ranvier.machine.cost import descriptors
from ranvier.machine.field_rules import DESCRIPTORS_MAX
from ranvier.machine.footprint import footprint
from ranvier.machine.ir import Body, Buffer, Memory, unrolled_size
from ranvier.machine.order import order
from ranvier.machine.roll import LAUNCH_RESERVE, roll
from ranvier.machine.weave import TURNS_MIN, is_weavable, turns, weave
from ranvier.target import PSUM_BANKS, Target

LAUNCHES_OF_CODE = 4
"""Kernels are unrolled, which is faster, only while all of them would fill this many launches."""
SMALLEST_SHARE = 32
GUEST_BANKS = 2
"""Of PSUM: a guest sums into one while the other is emptied."""


class Functions(NamedTuple):
    """The code of one kernel, or of a pair."""

    ahead: tuple[tuple[Function, ...], ...]
    """For each kernel, what gets its weights ready."""
    parts: tuple[Function, ...]


def bulk(body: Body, budget: int, target: Target) -> int:
    """How much of a launch's budget a body takes: its instructions, or its share of the descriptors if that is more."""
    share = 0 if target.hardware_dge else ceil_div(descriptors(body) * budget, DESCRIPTORS_MAX)
    return max(unrolled_size(body), share)


def _ceiling(sizes: list[int], total: int) -> int:
    """The largest size to which capping `sizes` keeps their sum within `total`."""
    for place, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - place) > total:
            return total // (len(sizes) - place)
        total -= size
    return max(sizes, default=0)


def make_functions(
    block: Block, codes: Mapping[Kernel, KernelCode], first_uses: Mapping[Kernel, Run], budget: int, target: Target
) -> dict[Company, Functions]:
    """For each pair that can be one, and for each kernel that runs alone."""
    maker = _Maker(codes, first_uses, budget, target)
    functions = {}
    for company in dict.fromkeys(map(Company.of, together(block.runs()))):
        if company.guests and (pair := maker.pair(*company)):
            functions[company] = pair
        else:
            functions |= {Company((kernel,)): maker.alone(kernel) for side in company for kernel in side}
    return functions


class _Maker:
    def __init__(
        self, codes: Mapping[Kernel, KernelCode], first_uses: Mapping[Kernel, Run], budget: int, target: Target
    ) -> None:
        self._codes, self._first_uses, self._budget, self._target = codes, first_uses, budget, target
        self._names = {kernel: f"{kernel.kind}_{number}" for number, kernel in enumerate(codes)}
        sizes = [unrolled_size(piece.statements()) for code in codes.values() for piece in code.pieces]
        wanted = max(budget // SMALLEST_SHARE, _ceiling(sizes, LAUNCHES_OF_CODE * budget))
        self._bodies = {kernel: _bodies(code, wanted, budget, target) for kernel, code in codes.items()}
        self._ahead, self._parts = cache(self._ahead_of), cache(self._parts_of)

    def alone(self, kernel: Kernel) -> Functions:
        return Functions((self._ahead(kernel),), self._parts(kernel, PSUM_BANKS))

    def pair(self, hosts: tuple[Kernel, ...], guests: tuple[Kernel, ...]) -> Functions | None:
        kernels = *hosts, *guests
        bodies = [body for kernel in kernels for body in self._bodies[kernel]]
        if len(bodies) > len(kernels) or not all(map(is_weavable, bodies)):
            return None
        size = sum(bulk(body, self._budget, self._target) for body in bodies)
        if size + sum(self._codes[kernel].overhead for kernel in kernels) > self._budget // 2:
            return None
        banks = [footprint(body).psum_banks for body in bodies]
        host_banks = PSUM_BANKS - max(GUEST_BANKS, *banks[len(hosts) :])
        if max(banks[: len(hosts)]) > host_banks:
            return None
        taking = [
            self._parts(guest, max(GUEST_BANKS, count))[0]
            for guest, count in zip(guests, banks[len(hosts) :], strict=True)
        ]
        if min(turns(guest.body) for guest in taking) < TURNS_MIN:
            return None
        pair = weave([self._parts(host, host_banks)[0] for host in hosts], taking, self._target)
        fetched = sum(self._codes[kernel].fetched_bytes for kernel in kernels)
        room = sum(max(kernel.sbuf_bytes for kernel in side) for side in (hosts, guests))
        return (
            Functions(tuple(map(self._ahead, kernels)), (pair,))
            if pair.footprint.sbuf_bytes + fetched <= room
            else None
        )

    def _parts_of(self, kernel: Kernel, psum_banks: int) -> tuple[Function, ...]:
        code, name, bodies = self._codes[kernel], self._names[kernel], self._bodies[kernel]
        sources, summary = self._first_uses[kernel].sources, _summary(kernel, code)
        parts = []
        for part, body in enumerate(bodies):
            body = order(body, self._target, kernel.sbuf_bytes - code.fetched_bytes, psum_banks)
            own_name = f"{name}_part{part}" if bodies[1:] else name
            parts.append(Function(own_name, _operands(code, body), body, sources, summary, kernel.instances))
        return tuple(parts)

    def _ahead_of(self, kernel: Kernel) -> tuple[Function, ...]:
        code, name = self._codes[kernel], self._names[kernel]
        return tuple(
            Function(f"{name}_{suffix}", _operands(code, body), order(body, self._target, 0), (), (purpose,))
            for suffix, body, purpose in (
                ("weights", code.fetch, f"Loads the weights of {name}."),
                ("halves", code.share, "Each core sends the other the half that it loaded."),
            )
            if body
        )


def _bodies(code: KernelCode, wanted: int, budget: int, target: Target) -> list[Body]:
    if code.writes_on_chip:
        return [tuple(statement for piece in code.pieces for statement in piece.statements())]
    bodies: list[Body] = []
    room, taken = budget - code.overhead, 0
    for piece in code.pieces:
        whole = piece.statements()
        allowed = room * unrolled_size(whole) // max(1, bulk(whole, budget, target))
        for body in roll(piece, min(wanted, allowed), max(allowed, room // SMALLEST_SHARE) if allowed < room else room):
            size = bulk(body, budget, target)
            if bodies and taken + size <= room - LAUNCH_RESERVE:
                bodies[-1], taken = (*bodies[-1], *body), taken + size
            else:
                bodies.append(body)
                taken = size
    return bodies


def _operands(code: KernelCode, body: Body) -> tuple[Buffer, ...]:
    """Inputs before outputs."""
    used = {buffer for statement in body for buffer in ir.buffers(statement)}
    return tuple(sorted((buffer for buffer in code.bindings if buffer in used), key=lambda each: each in code.written))


def _summary(kernel: Kernel, code: KernelCode) -> tuple[str, ...]:
    own = list(code.bindings)[: len(kernel.operands)]
    lines = [*kernel_lines(kernel, [buffer.name for buffer in own]), ""]
    for buffer, operand in zip(own, kernel.operands, strict=True):
        if buffer.memory is Memory.SBUF:
            place = f"[{operand.size // operand.home}, {operand.home}], rows across the partitions of SBUF"
        else:
            place = f"[{operand.size}], {'a packed weight' if operand.packable else 'in HBM'}"
        step = f"; each instance is {operand.instance_step} further on" if operand.instance_step else ""
        lines.append(f"{buffer.name}: {operand.dtype}{place}{step}")
    return (*lines, "", code.plan)
