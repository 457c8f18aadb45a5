"""The mean of a row and the sum of its squared deviations, shared between Vector and Scalar.

`bn_stats` gives both in one pass of Vector, where Scalar takes two. So Vector takes as much of the row as it has the
time for, and all of a short one. Or else Tensor finds the mean, by `turned_sums`.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ranvier.base.affine import Affine, ceil_div
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip, Fn
from ranvier.kernel.ir import Apply, Axis, Fold, Kernel, Literal, by_kernel
from ranvier.machine import ir
from ranvier.machine.ir import Engine
from ranvier.schedule.builder.arithmetic import Arithmetic, Step
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.steps import is_activation, skip_copies
from ranvier.schedule.cost import VECTOR_SHARE, activation_ns, combining_ns, pass_ns
from ranvier.schedule.estimate import combines_tiles
from ranvier.schedule.general.turned_sums import has_exact_turns, turning_ns
from ranvier.schedule.tiles import Frame, Panel, Span, box_of, even, extents, sizes_of, tile_count, volume
from ranvier.target import BN_STATS_MAX, Target
from ranvier.target.cycles import latency_ns

SUMMED_ROUGHLY_MIN = 3072
"""The sum of a shorter row may be wanted exactly, so it is not made from the mean."""
TURNED_ROWS_MIN = 2048
"""With fewer rows, the longer pipeline of a sum on Tensor takes back its gain."""
JOINING_STEPS = 5
BOOKKEEPING_STEPS = 3
SHARES_TRIED = 32
TIE_BREAK = 0.1
_PARTIALS, _MOMENTS = Axis("partials", 6), Axis("moments", 2)
"""The partials are a count, a mean and a sum of squared deviations, for each of two halves."""


class Moments(NamedTuple):
    """The values of a kernel that are found together."""

    column: Axis
    terms: int
    total: int
    centre: int
    deviations: int
    squares: int
    spread: int
    is_mean: bool
    """Whether the centre is just the total times its share."""


@by_kernel
def moments_of(kernel: Kernel) -> tuple[Moments, ...]:
    pairs = zip(kernel.reductions, kernel.reductions[1:], strict=False)
    return tuple(filter(None, (_moments(kernel, *pair) for pair in pairs)))


def _moments(kernel: Kernel, total: int, spread: int) -> Moments | None:
    def operands(number: int, fn: Chip) -> list[int]:
        op, args, dtype = kernel.values[number]
        return [skip_copies(kernel, arg) for arg in args] if op == Apply(fn) and dtype is DType.F32 else []

    first, second = kernel.values[total], kernel.values[spread]
    if not isinstance(first.op, Fold) or first.op.fn is not Fn.ADD or second.op != first.op or len(first.op.over) != 1:
        return None
    (column,), terms = first.op.over, skip_copies(kernel, first.args[0])
    factors = operands(second.args[0], Chip.MULTIPLY)
    sides = operands(factors[0], Chip.SUBTRACT) if len(set(factors)) == 1 else []
    if sides[:1] != [terms] or column in kernel.axes_of[sides[1]]:
        return None
    scaled = [operands(part, Chip.MULTIPLY) for part in operands(sides[1], Chip.ADD) or sides[1:]]
    factors_of_total = (kernel.values[each[1]].op for each in scaled if each[:1] == [total])
    shares = [op.number for op in factors_of_total if isinstance(op, Literal)]
    is_mean = len(shares) == len(scaled) and abs(sum(shares) * column.extent - 1) < 1e-7
    is_a_row = kernel.values[terms].dtype.is_float and set(kernel.axes_of[terms]) == {*kernel.axes, column}
    is_a_norm = is_mean and kernel.use_counts[total] == len(shares) and kernel.use_counts[factors[0]] > 1
    if not is_a_row or not (is_a_norm or column.extent >= SUMMED_ROUGHLY_MIN):
        return None
    return Moments(column, terms, total, sides[1], factors[0], second.args[0], spread, is_mean)


class Share(NamedTuple):
    length: int
    """The part of each row that Vector takes."""
    vector_ns: float
    scalar_ns: float
    is_turned: bool = False
    """Whether Tensor finds the sum, and Scalar all of the variance."""


def share_of(kernel: Kernel, rows: int, target: Target) -> Share:
    """For each of `rows` that lie side by side."""
    found = moments_of(kernel)
    other_work, may_turn = _other_work(kernel, rows, target), _may_turn(kernel, target)
    return _best_share(found[0].column.extent, rows, len(found), other_work, may_turn, target)


def _may_turn(kernel: Kernel, target: Target) -> bool:
    """A norm between homes in SBUF is likely to run beside a product, which needs the Tensor engine."""
    found = moments_of(kernel)
    in_pairs = all(kernel.values[each.terms].dtype is DType.BF16 and each.column.extent % 2 == 0 for each in found)
    is_long = volume(extents(kernel.axes)) >= TURNED_ROWS_MIN * found[0].column.extent
    return in_pairs and is_long and has_exact_turns(target) and not any(operand.home for operand in kernel.operands)


@lru_cache(maxsize=256)
def _best_share(
    length: int, rows: int, norms: int, other_work: tuple[float, float, int], may_turn: bool, target: Target
) -> Share:
    vector_ns, scalar_ns, movable = other_work

    def time_ns(share: Share) -> float:
        here, there = vector_ns + norms * share.vector_ns, scalar_ns + norms * share.scalar_ns
        kept = here + movable * (pass_ns(length, target, narrow=True) + latency_ns("vector", target) / rows), there
        moved = here, there + movable * activation_ns(length, target, reads_column=True)
        return min(max(times) + TIE_BREAK * sum(times) for times in (kept, moved))

    steps = {*(length * part // SHARES_TRIED for part in range(SHARES_TRIED)), *range(0, length, BN_STATS_MAX)}
    sizes = {0, length, *(next((n for n in range(step, 1, -1) if _divides_well(length - n)), 0) for step in steps)}
    shares = [_share(size, length, rows, target) for size in sorted(sizes)]
    return min([*shares, _turned_share(length, rows, target)] if may_turn else shares, key=time_ns)


def _turned_share(length: int, rows: int, target: Target) -> Share:
    squaring_ns = activation_ns(length, target, reads_column=True) + target.costs.scalar_readout_ns
    return Share(0, pass_ns(1, target) * (1 + 1 / rows), turning_ns(length, target) + squaring_ns, is_turned=True)


def _divides_well(count: int) -> bool:
    """Whether the sum of so many equal numbers, times the reciprocal, is that number again."""
    return abs(float(np.float32(1 / count)) * count - 1) <= 2.0**-25


def _share(size: int, length: int, rows: int, target: Target) -> Share:
    pieces, small = ceil_div(size, BN_STATS_MAX), pass_ns(1, target)
    vector_ns = (size + pieces * target.costs.vector_start_cycles) / target.vector_ghz
    vector_ns += small * (JOINING_STEPS / rows if _joins_all_rows(size, length, rows) else 1 if size else 1 / rows)
    if 0 < size < length:
        vector_ns += small * (1 if _gpsimd_is_free(target) else BOOKKEEPING_STEPS) / rows
    scalar_ns = 2 * (activation_ns(length - size, target) + target.costs.scalar_readout_ns) if size < length else 0
    return Share(size, vector_ns, scalar_ns)


def _gpsimd_is_free(target: Target) -> bool:
    """Otherwise it issues the loads, which would wait behind its other work."""
    return target.hardware_dge


def _joins_all_rows(size: int, length: int, rows: int) -> bool:
    """`bn_aggr` takes one row at a time. Plain arithmetic takes several steps, but all rows."""
    return size == length <= BN_STATS_MAX and rows > JOINING_STEPS


def _other_work(kernel: Kernel, rows: int, target: Target) -> tuple[float, float, int]:
    """What the rest of a row takes of Vector and of Scalar, and its passes that either could do."""
    column = moments_of(kernel)[0].column
    inner = {number for each in moments_of(kernel) for number in (each.centre, each.deviations, each.squares)}
    vector_ns, scalar_ns, movable = 0.0, 0.0, 0
    for number, (op, args, dtype) in enumerate(kernel.values):
        if not isinstance(op, Apply) or number in inner or skip_copies(kernel, number) != number:
            continue
        is_wide = column in kernel.axes_of[number]
        elements = rows * (column.extent if is_wide else 1)
        if is_activation(op, args):
            scalar_ns += activation_ns(elements, target) / rows
        elif not is_wide:  # An instruction does about two steps.
            vector_ns += pass_ns(elements, target) / rows / 2
        elif combines_tiles(kernel, number, [column]):
            vector_ns += (VECTOR_SHARE * combining_ns(elements, dtype, target) + latency_ns("vector", target)) / rows
        else:
            movable += 1
    return vector_ns, scalar_ns, movable


def bind_moments(evaluator: Evaluator, rows: Frame, moments: Moments, size: int) -> None:
    """Vector takes the first `size` elements of each row."""
    builder, column = evaluator.builder, moments.column
    terms = evaluator.value(moments.terms, Frame(rows.box | box_of([column]), rows.lanes, (*rows.free, column)))
    assert isinstance(terms, Panel)
    count, tile = ceil_div(size, BN_STATS_MAX), even(size, BN_STATS_MAX)
    pieces, one_row = Axis("pieces", count + (size < column.extent)), {a: rows.lanes.get(a, 1) for a in rows.box}
    everything = Frame(rows.box | box_of([pieces, _PARTIALS]), rows.lanes, (pieces, _PARTIALS))
    partials = builder.panel("partials", DType.F32, everything)

    def part(place: int) -> Panel:
        return partials._replace(
            strides={a: s for a, s in partials.strides.items() if a in rows.box}, offset=Affine(place)
        )

    for box in builder.cover(rows.box | {column: Span(Affine(), size)}, one_row | {column: tile}):
        dst = part(0)._replace(offset=box[column].start.exactly_over(tile) * _PARTIALS.extent)
        row = Frame(box, rows.lanes, (column,))
        builder.emit(ir.PartialMoments(Engine.VECTOR, dst.access(row, [(1, _PARTIALS.extent)]), terms.access(row)))
    if size < column.extent:
        tail = Frame(rows.box | {column: Span(Affine(size), column.extent - size)}, rows.lanes, (*rows.free, column))
        _by_scalar(
            Arithmetic(builder, tail), terms, [part(count * _PARTIALS.extent + n) for n in range(_PARTIALS.extent)]
        )
    emit, whole_row = Arithmetic(builder, rows), Step(Chip.MULTIPLY, column.extent)
    is_joined = _joins_all_rows(size, column.extent, tile_count(sizes_of(rows.box), one_row))
    if is_joined:
        mean, spread = _joined(emit, [part(n) for n in range(_PARTIALS.extent)], size)
    else:
        mean, spread = _aggregated(emit, partials, everything)
    evaluator.bind(moments.total, rows, mean, whole_row)
    if moments.is_mean:
        evaluator.bind(moments.centre, rows, mean)
    else:
        gap, between = (builder.panel(name, DType.F32, rows) for name in ("gap", "between"))
        emit.binary(gap, Chip.SUBTRACT, mean, evaluator.value(moments.centre, rows))
        emit.binary(between, Chip.MULTIPLY, gap, gap)
        emit.binary(spread, Chip.ADD, between, spread, whole_row if is_joined else None)
    evaluator.bind(moments.spread, rows, spread, None if is_joined else whole_row)


def _aggregated(emit: Arithmetic, partials: Panel, everything: Frame) -> tuple[Panel, Panel]:
    """The mean and the variance of each row."""
    builder, rows = emit.builder, emit.frame
    both = builder.panel("moments", DType.F32, Frame(rows.box | box_of([_MOMENTS]), rows.lanes, (_MOMENTS,)))
    for box in builder.cover(everything.box | both.box, {axis: rows.lanes.get(axis, 1) for axis in rows.box}):
        dst, src = both.access(Frame(box, rows.lanes, (_MOMENTS,))), partials.access(everything._replace(box=box))
        builder.emit(ir.MeanAndVariance(Engine.VECTOR, dst, src))
    mean = both._replace(strides={a: s for a, s in both.strides.items() if a != _MOMENTS}, box=rows.box)
    return mean, mean._replace(offset=Affine(1))


def _by_scalar(emit: Arithmetic, terms: Panel, partials: list[Panel]) -> None:
    """Writes what `bn_stats` would for two halves that have one mean."""
    builder, frame = emit.builder, emit.frame
    column = frame.free[-1]
    rows, length = frame.narrow(tuple(axis for axis in frame.box if axis != column)), frame.box[column].size
    count, mean, spread, _, _, other_spread = partials
    halves = Axis("halves", 2)
    both = Frame(rows.box | box_of([halves]), rows.lanes, (*rows.free, halves))
    counts, means = (
        each._replace(box=each.box | box_of([halves]), strides=each.strides | {halves: len(partials) // 2})
        for each in (count, mean)
    )
    engine = Engine.GPSIMD if _gpsimd_is_free(builder.target) else Engine.VECTOR
    builder.emit(ir.Memset(engine, counts.access(both), length / 2))
    builder.emit(ir.Memset(engine, other_spread.access(rows), 0.0))
    total = builder.panel("total", DType.F32, rows)
    emit.activate(builder.panel("terms", terms.dtype, frame), Chip.COPY, terms, total=total)
    Arithmetic(builder, both).with_scalars(means, total, [Step(Chip.MULTIPLY, 1 / length)])
    emit.activate(builder.panel("squares", DType.F32, frame), "square", terms, -1.0, mean, spread)


def _joined(emit: Arithmetic, partials: list[Panel], length: int) -> tuple[Panel, Panel]:
    """The mean and the squared deviations of each row, from those of its even and its odd elements."""
    _, even_mean, even_spread, _, odd_mean, odd_spread = partials
    evens, odds = ceil_div(length, 2), length // 2
    gap, mean, between, within, spread = (
        emit.builder.panel(name, DType.F32, emit.frame) for name in ("gap", "mean", "between", "within", "spread")
    )
    emit.binary(gap, Chip.SUBTRACT, even_mean, odd_mean)
    emit.binary(within, Chip.ADD, even_spread, odd_spread)
    emit.binary(between, Chip.MULTIPLY, gap, gap)
    emit.binary(mean, Chip.ADD, gap, odd_mean, Step(Chip.MULTIPLY, evens / length))
    emit.binary(spread, Chip.ADD, between, within, Step(Chip.MULTIPLY, evens * odds / length))
    return mean, spread
