"""Checks a kernel before it is planned, so that a fault of fusion or placement is caught where it is made.

order    a value's arguments come before it, and are as many as its op takes
axes     a stored value varies only along axes that its store covers
bounds   every index stays inside its operand, on each core
type     loads and stores have their operand's type
stores   a store writes no element twice, nor one that the other core writes, and is read only where it is written
centre   the kernel's reductions are those of its kind
home     a tensor in SBUF is whole rows, and is never a weight or a gather's table
"""

from collections.abc import Iterator

from ranvier.graph.ops import Collective
from ranvier.kernel.ir import (
    Apply,
    Attend,
    Contract,
    Fold,
    Halo,
    Index,
    Kernel,
    Kind,
    Largest,
    Literal,
    Load,
    Pick,
    Reinterpret,
    ScaledContract,
    Scan,
    Store,
)

Faults = Iterator[tuple[str, str]]

_ARGUMENTS = {
    Load: (0, 1),
    Index: (0,),
    Literal: (0,),
    Apply: (1, 2, 3),
    Reinterpret: (1,),
    Halo: (1,),
    Fold: (1,),
    Contract: (2,),
    ScaledContract: (4,),
    Attend: (2,),
    Largest: (1,),
    Pick: (2,),
    Scan: (1,),
    Collective: (1,),
}
_CENTRES: dict[Kind, list[list[type]]] = {
    Kind.SELECTION: [[Largest], [Pick], [Scan]],
    Kind.MICROSCALED: [[ScaledContract]],
    Kind.POOL: [[Fold]],
    Kind.MATMUL: [[Contract]],
    Kind.CONVOLUTION: [[Contract], [Contract, Fold]],
    Kind.ATTENTION: [[Attend], [Contract, Attend]],
}


def verify_kernel(kernel: Kernel) -> Faults:
    for number, (op, args, dtype) in enumerate(kernel.values):
        if any(arg >= number for arg in args) or len(args) not in _ARGUMENTS[type(op)]:
            yield "order", f"v{number} takes {args}"
            return
        if isinstance(op, Load) and dtype is not kernel.operands[op.operand].dtype:
            yield "type", f"v{number} loads {kernel.operands[op.operand].dtype} as {dtype}"
    centres = [type(kernel.values[number].op) for number in kernel.reductions]
    allowed = [[Fold] * len(centres)] if kernel.kind is Kind.ROWS else _CENTRES.get(kernel.kind, [[]])
    if centres not in allowed:
        yield "centre", f"a kernel of kind {kernel.kind} holds {[centre.__name__ for centre in centres]}"
    if kernel.kind is not Kind.COLLECTIVE:
        yield from _operands(kernel)
        for store in kernel.stores:
            yield from _store(kernel, store)


def _operands(kernel: Kernel) -> Faults:
    for number, (operand, references) in enumerate(zip(kernel.operands, kernel.references, strict=True)):
        for reference in references:
            low, high = reference.index.bounds()
            low, high = low + min(0, reference.core_step), high + max(0, reference.core_step)
            moved = (kernel.instances - 1) * operand.instance_step
            low, high = low + min(0, moved), high + max(0, moved)
            if low < 0 or high >= operand.size:
                yield "bounds", f"reaches elements {low} to {high} of t{number}, which holds {operand.size}"
        in_place = kernel.kind is Kind.ELEMENTWISE and not kernel.replicated
        places = {(reference.index, reference.core_step) for reference in references}
        if number in kernel.written and len(references) > 1 and not (in_place and len(places) == 1):
            yield "stores", f"t{number} is written, and used elsewhere too"
        indirect = any(reference.pitch for reference in references)
        if operand.home and (operand.size % operand.home or operand.packable or indirect):
            yield "home", f"t{number} cannot lie in SBUF in rows of {operand.home}"


def _store(kernel: Kernel, store: Store) -> Faults:
    covered = {*store.index.terms, *(kernel.axes if store.row is not None else ())}
    for axis in kernel.axes_of[store.value]:
        if axis not in covered:
            yield "axes", f"v{store.value} varies along {axis.name}, which its store does not cover"
    if kernel.values[store.value].dtype is not kernel.operands[store.operand].dtype:
        yield "type", f"v{store.value} is stored to {kernel.operands[store.operand].dtype}"
    steps = [(abs(stride), axis.extent) for axis, stride in store.index.terms.items()]
    if store.core_step and not (kernel.overlapped and kernel.operands[store.operand].home):
        steps.append((abs(store.core_step), 2))
    reach = 0
    for stride, extent in sorted(steps):
        if stride <= reach:
            yield "stores", f"elements of t{store.operand} may be written twice"
        reach += stride * (extent - 1)
