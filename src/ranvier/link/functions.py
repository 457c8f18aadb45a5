"""Makes each scheduled kernel into functions that fit a launch."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ranvier.base.affine import ceil_div
from ranvier.kernel.ir import Kernel
from ranvier.kernel.steps import Run
from ranvier.kernel.text import kernel_lines
from ranvier.machine import ir
from ranvier.machine.code import Function, KernelCode
from ranvier.machine.cost import busy_ns, descriptors
from ranvier.machine.field_rules import DESCRIPTORS_MAX
from ranvier.machine.footprint import footprint
from ranvier.machine.ir import Body, Buffer, Engine, Memory, unrolled_size
from ranvier.machine.order import order
from ranvier.machine.roll import LAUNCH_RESERVE, roll
from ranvier.target import PSUM_BANKS, Target

LAUNCHES_OF_CODE = 4
"""Kernels are unrolled, which is faster, only while all of them would fill this many launches."""
SMALLEST_SHARE = 32
GUEST_BANKS = 2
"""Of PSUM: a guest sums into one while the other is emptied."""


class Functions(NamedTuple):
    """The code of one kernel."""

    ahead: tuple[Function, ...]
    """What gets its weights ready."""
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
    codes: Mapping[Kernel, KernelCode],
    first_uses: Mapping[Kernel, Run],
    in_strands: Collection[Kernel],
    budget: int,
    target: Target,
) -> dict[Kernel, Functions]:
    sizes = [unrolled_size(piece.statements()) for code in codes.values() for piece in code.pieces]
    wanted = max(budget // SMALLEST_SHARE, _ceiling(sizes, LAUNCHES_OF_CODE * budget))
    functions = {}
    for number, (kernel, code) in enumerate(codes.items()):
        name, sources = f"{kernel.kind}_{number}", first_uses[kernel].sources
        summary = summary_of(kernel, code)
        bodies = _bodies(code, wanted, budget, target)
        parts = []
        for part, body in enumerate(bodies):
            banks = _paired_banks(body, target) if kernel in in_strands else PSUM_BANKS
            body, time_ns = order(body, target, kernel.sbuf_bytes - code.fetched_bytes, banks)
            own_name = f"{name}_part{part}" if bodies[1:] else name
            parts.append(Function(own_name, _operands(code, body), body, sources, summary, kernel.instances, time_ns))
        functions[kernel] = Functions(loaders(code, name, target), tuple(parts))
    return functions


def loaders(code: KernelCode, name: str, target: Target) -> tuple[Function, ...]:
    steps = (
        ("weights", code.fetch, f"Loads the weights of {name}."),
        ("halves", code.share, "Each core sends the other the half that it loaded."),
    )
    return tuple(
        Function(f"{name}_{suffix}", _operands(code, body), order(body, target, 0)[0], (), (purpose,))
        for suffix, body, purpose in steps
        if body
    )


def _paired_banks(body: Body, target: Target) -> int:
    """The PSUM that a kernel may use, as the guest or the host that it is likely to be."""
    busy = busy_ns([ir.Piece((), (), body)], target)
    is_dense = busy[Engine.TENSOR] > max(busy[Engine.VECTOR], busy[Engine.SCALAR])
    return max(footprint(body).psum_banks, GUEST_BANKS if is_dense else PSUM_BANKS - GUEST_BANKS)


def _bodies(code: KernelCode, wanted: int, budget: int, target: Target) -> list[Body]:
    if code.writes_on_chip:
        return [code.body]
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


def summary_of(kernel: Kernel, code: KernelCode) -> tuple[str, ...]:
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
