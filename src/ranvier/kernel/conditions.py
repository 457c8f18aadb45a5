"""Reads a comparison of indices as one affine expression."""

from ranvier.base.affine import Affine
from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Apply, Index, Kernel, Literal

_EXACT_MAX = 1 << 24
_MARGINS = {Chip.GREATER_EQUAL: (1, 0), Chip.GREATER: (1, -1), Chip.LESS_EQUAL: (-1, 0), Chip.LESS: (-1, -1)}
"""A comparison holds where `sign * (left - right) + margin` is not negative."""


def condition(kernel: Kernel, number: int) -> Affine | None:
    """An expression that is negative just where a comparison fails."""
    op, args, _ = kernel.values[number]
    if not isinstance(op, Apply) or op.fn not in _MARGINS:
        return None
    left, right = (_as_affine(kernel, arg) for arg in args)
    sign, margin = _MARGINS[op.fn]
    return None if left is None or right is None else (left - right) * sign + margin


def conditions(kernel: Kernel, number: int) -> list[Affine | None]:
    """As `condition`, but a bound on a distance gives one for each side."""
    op, args, _ = kernel.values[number]
    if op in (Apply(Chip.LESS), Apply(Chip.LESS_EQUAL)) and kernel.values[args[0]].op == Apply(Chip.ABS):
        distance, bound = _as_affine(kernel, kernel.values[args[0]].args[0]), _as_affine(kernel, args[1])
        if distance is not None and bound is not None:
            return [bound + distance * sign + -(op == Apply(Chip.LESS)) for sign in (1, -1)]
    return [condition(kernel, number)]


def _as_affine(kernel: Kernel, number: int) -> Affine | None:
    op, args, dtype = kernel.values[number]
    result = None
    if isinstance(op, Index) and not op.core_step:
        result = op.index
    elif isinstance(op, Literal) and float(op.number).is_integer():
        result = Affine(int(op.number))
    elif op in (Apply(Chip.ADD), Apply(Chip.SUBTRACT)):
        left, right = (_as_affine(kernel, arg) for arg in args)
        if left is not None and right is not None:
            result = left + right if op == Apply(Chip.ADD) else left - right
    if result is None or dtype.bytes < 4:
        return None
    least, greatest = result.bounds()
    return result if max(-least, greatest) < _EXACT_MAX and (least >= 0 or dtype.numpy.kind != "u") else None
