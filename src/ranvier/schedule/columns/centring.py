"""Tensor subtracts each row's mean, by one product with `length` times the identity, less ones.

Those numbers are exact in float16, so a row far from zero loses nothing, and a constant one gives zeros.
"""

import math
from typing import NamedTuple

from ranvier.base.affine import Affine
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Apply, Axis, Kernel, Literal, by_kernel
from ranvier.machine.ir import Engine, Matmul, Memory, whole
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.arithmetic import Arithmetic
from ranvier.schedule.columns.slabs import may_round
from ranvier.schedule.general.moments import Moments, moments_of
from ranvier.schedule.tiles import Frame, Panel, box_of
from ranvier.target import PARTITIONS

CENTRED_SLABS_MAX = 2
"""Each slab of the result takes a matmul for every slab of the row."""
_DOWN, _ALONG = Axis("down", PARTITIONS), Axis("along", PARTITIONS)


class Centred(NamedTuple):
    """The values of one layer norm."""

    length: int
    terms: int
    deviations: int
    squares: int
    normalised: int
    """The deviations, times `statistic`, times `factor`."""
    statistic: int
    factor: float

    @property
    def unit(self) -> float:
        """What stands for one in the matrix. No sum then grows beyond its terms."""
        return 2.0 ** -math.ceil(math.log2(self.length))

    @property
    def correction(self) -> float:
        """The factor that the products lack. Their two uses make up for it at no cost."""
        return 1 / (self.unit * self.length)


@by_kernel
def centred_norms(kernel: Kernel) -> tuple[Centred, ...]:
    return tuple(filter(None, (_centred(kernel, each) for each in moments_of(kernel))))


def _centred(kernel: Kernel, moments: Moments) -> Centred | None:
    deviations = moments.deviations
    is_narrow = kernel.values[moments.terms].dtype.bytes == 2 and may_round(kernel, moments.squares)
    if not (is_narrow and moments.is_mean) or kernel.use_counts[deviations] != 2:
        return None
    for normalised in range(moments.spread, len(kernel.values)):
        rows, scale = _operands(kernel, normalised, Chip.MULTIPLY) or (None, 0)
        if rows == deviations:
            statistic, factor = _with_literal(kernel, scale, Chip.MULTIPLY) or (scale, 1.0)
            if _hides_infinities(kernel, statistic, moments.spread):
                length = moments.column.extent
                return Centred(length, moments.terms, deviations, moments.squares, normalised, statistic, factor)
    return None


def _hides_infinities(kernel: Kernel, statistic: int, spread: int) -> bool:
    """An Inf less its mean is NaN, where the product gives Inf. The guard on a variance makes NaNs of both.

    Only a variance that is known to be finite has no guard.
    """
    if factors := _operands(kernel, statistic, Chip.MULTIPLY):
        return _with_literal(kernel, factors[0], Chip.LESS) == (spread, math.inf)
    if kernel.values[statistic].op != Apply(Chip.RSQRT):
        return False
    (variance,) = kernel.values[statistic].args
    for fn in Chip.ADD, Chip.MULTIPLY:
        variance, _ = _with_literal(kernel, variance, fn) or (variance, 0)
    return variance == spread


def _operands(kernel: Kernel, number: int, fn: Chip) -> tuple[int, ...]:
    op, args, _ = kernel.values[number]
    return args if op == Apply(fn) else ()


def _with_literal(kernel: Kernel, number: int, fn: Chip) -> tuple[int, float] | None:
    """The two operands of a step, if the second is a number."""
    args = _operands(kernel, number, fn)
    op = kernel.values[args[1]].op if args else None
    return (args[0], op.number) if isinstance(op, Literal) else None


def centre(builder: Builder, norm: Centred, rows: list[tuple[Frame, Panel]], results: list[Panel]) -> None:
    """Each list has an entry for each slab of one tile."""
    for (frame, _), result in zip(rows, results, strict=True):
        sums = builder.panel("centred", DType.F32, frame, Memory.PSUM)
        for step, (source, row) in enumerate(rows):
            matrix = _matrix(builder, (norm.length - 1 if source is frame else -1) * norm.unit, -norm.unit)
            stationary = whole(matrix.buffer, source.partitions)._replace(dims=((1, frame.partitions),))
            builder.emit(Matmul(Engine.TENSOR, sums.access(frame), stationary, row.access(source), Affine(step)))
        builder.copy(result, sums, frame.box)


def _matrix(builder: Builder, diagonal: float, elsewhere: float) -> Panel:
    def make() -> Panel:
        frame = Frame(box_of((_DOWN, _ALONG)), {_DOWN: PARTITIONS}, (_ALONG,))
        matrix = builder.panel("centring", DType.F16, frame)
        builder.copy(matrix, diagonal, frame.box)
        for side in (1, -1) if diagonal != elsewhere else ():
            Arithmetic(builder, frame).keep_where(matrix, Affine(0, {_DOWN: side, _ALONG: -side}), elsewhere)
        return matrix

    return builder.once(("centring", diagonal, elsewhere), {}, make)
