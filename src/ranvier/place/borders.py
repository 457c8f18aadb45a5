"""Finds the tensors of which each core reads its own half and a few rows of the other's, as a sliding window does."""

from collections.abc import Sequence
from dataclasses import replace

from ranvier.kernel.ir import Halo, Kernel, Load
from ranvier.place.digits import Half, own_half
from ranvier.target import PARTITIONS


def border_of(uses: Sequence[tuple[Kernel, int]]) -> int:
    """How many elements the cores must exchange where their halves meet, or 0 for the whole halves.

    `uses` are kernels and their operands, the writer first.
    """
    (writer, written), *readers = uses
    half, operand = own_half(writer, written), writer.operands[written]
    rows = operand.size // operand.home
    if not half or half.length != half.step or operand.home % half.period or (rows > PARTITIONS and rows % PARTITIONS):
        return 0
    widths = [0 if own_half(kernel, number) == half else _reach(kernel, number, half) for kernel, number in readers]
    others_write = any(number in kernel.written for kernel, number in readers)
    return 0 if others_write or max(widths, default=half.step) >= half.step else max(widths)


def _reach(kernel: Kernel, operand: int, half: Half) -> int:
    """How far past its own half a core loads."""
    load, *others = kernel.references[operand]
    for op, args, _ in kernel.values:
        beneath = [kernel.values[source].op for source in kernel.reach(*args)] if isinstance(op, Halo) else []
        if others or load.core_step or not isinstance(op, Halo) or not isinstance(load, Load) or load not in beneath:
            continue
        for (inner, position), core_step in zip(op.positions, op.core_steps, strict=True):
            pitch = load.index.terms.get(inner, 0)
            within = sum(stride * (axis.extent - 1) for axis, stride in load.index.terms.items() if stride < pitch)
            in_rows = pitch * inner.extent == half.period and within + load.index.constant % half.period < pitch
            apart = all(0 < stride <= pitch or stride % half.period == 0 for stride in load.index.terms.values())
            if core_step and in_rows and apart and inner.extent % 2 == 0:
                first, last = position.bounds()
                middle = inner.extent // 2
                # Both cores load as many rows, so each may take as many more as the other has of padding.
                padding = max(0, -first, last + core_step - inner.extent + 1)
                return pitch * (max(0, last + 1 - middle, middle - first - core_step) + padding)
    return half.step


def with_border(kernel: Kernel, operand: int, border: int) -> Kernel:
    stores = tuple(store._replace(border=border) if store.operand == operand else store for store in kernel.stores)
    return replace(kernel, stores=stores)
