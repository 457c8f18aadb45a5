"""Makes each scheduled kernel into functions that fit a launch."""

from collections.abc import Mapping

from ranvier.base.location import Source
from ranvier.kernel.ir import Attend, Contract, Kernel
from ranvier.machine.code import Function, KernelCode
from ranvier.machine.ir import Body, unrolled_size
from ranvier.machine.roll import LAUNCH_RESERVE, roll

LAUNCHES_OF_CODE = 2
"""Kernels are unrolled, which is a little faster, only while all of them would fill this many launches."""
SMALLEST_SHARE = 32


def _purpose(kernel: Kernel, family: str) -> str:
    if family == "collective":
        return family
    if family == "indirect":
        return "gather" if kernel.stores[0].row is None else "scatter"
    if not kernel.reductions:
        return "elementwise"
    centre = kernel.values[kernel.reductions[-1]].op
    if isinstance(centre, Contract):
        return "convolution" if kernel.halos or len(centre.over) > 2 else "matmul"
    return "attention" if isinstance(centre, Attend) else "pool" if kernel.halos else "rows"


def _ceiling(sizes: list[int], total: int) -> int:
    """The largest size to which capping `sizes` keeps their sum within `total`."""
    for place, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - place) > total:
            return total // (len(sizes) - place)
        total -= size
    return max(sizes, default=0)


def make_functions(
    codes: Mapping[Kernel, KernelCode], sources: Mapping[Kernel, tuple[Source, ...]], budget: int
) -> dict[Kernel, list[Function]]:
    sizes = {kernel: [unrolled_size(piece.statements()) for piece in code.pieces] for kernel, code in codes.items()}
    wanted = _ceiling([size for pieces in sizes.values() for size in pieces], LAUNCHES_OF_CODE * budget)
    wanted = max(budget // SMALLEST_SHARE, wanted)
    functions = {}
    for number, (kernel, code) in enumerate(codes.items()):
        parts: list[tuple[Body, int]] = []
        for body in (body for piece in code.pieces for body in roll(piece, wanted, budget)):
            size = unrolled_size(body)
            if parts and parts[-1][1] + size <= budget - LAUNCH_RESERVE:
                earlier, earlier_size = parts.pop()
                body, size = (*earlier, *body), earlier_size + size
            parts.append((body, size))
        name = f"{_purpose(kernel, code.family)}_{number}"
        functions[kernel] = [
            Function(
                name if len(parts) == 1 else f"{name}_part{part}", code.operands, code.written, *body, sources[kernel]
            )
            for part, body in enumerate(parts)
        ]
    return functions
