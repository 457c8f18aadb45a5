"""The sum of a long row and of its squared deviations, shared between Vector and Scalar.

`bn_stats` gives both in one pass of Vector, where Scalar takes two. So Vector takes the longer part of the row.
"""

from ranvier.base.affine import Affine
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip, Fn
from ranvier.kernel.ir import Apply, Axis, Fold
from ranvier.machine.ir import Engine, MeanAndVariance, PartialMoments
from ranvier.schedule.builder.arithmetic import Arithmetic, Step
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.tiles import Frame, Panel, Span, box_of
from ranvier.target import BN_STATS_MAX

ROW_MIN = 3072
"""On a shorter row, joining the two parts takes more than is saved."""
VECTOR_SHARE = 0.55
_PARTIALS, _MOMENTS = Axis("partials", 6), Axis("moments", 2)


def centre_of(evaluator: Evaluator) -> int | None:
    """If a kernel only sums one long row, and then the squares of its deviations from some number: that number."""
    kernel = evaluator.kernel

    def operands(number: int, fn: Chip) -> list[int]:
        op, args, dtype = kernel.values[number]
        return [evaluator.skip_copies(arg) for arg in args] if op == Apply(fn) and dtype is DType.F32 else []

    if len(kernel.reductions) != 2:
        return None
    first, second = (kernel.values[number] for number in kernel.reductions)
    if not isinstance(first.op, Fold) or first.op.fn is not Fn.ADD or second.op != first.op:
        return None
    (column, *others), terms = first.op.over, evaluator.skip_copies(first.args[0])
    if others or column.extent < ROW_MIN or any(column in store.index.terms for store in kernel.stores):
        return None
    factors = operands(second.args[0], Chip.MULTIPLY)
    deviation = operands(factors[0], Chip.SUBTRACT) if len(set(factors)) == 1 else []
    if deviation[:1] != [terms] or not kernel.values[terms].dtype.is_float:
        return None
    is_a_row = set(kernel.axes_of[terms]) == {*kernel.axes, column}
    return deviation[1] if is_a_row and column not in kernel.axes_of[deviation[1]] else None


def bind_moments(evaluator: Evaluator, rows: Frame, column: Axis, centre: int) -> None:
    builder, kernel = evaluator.builder, evaluator.kernel
    first, second = kernel.reductions
    (terms,), (squares,) = (kernel.values[number].args for number in kernel.reductions)
    length = round(VECTOR_SHARE * column.extent / BN_STATS_MAX) * BN_STATS_MAX
    head, tail = (
        Frame(rows.box | {column: span}, rows.lanes, (column,))
        for span in (Span(Affine(), length), Span(Affine(length), column.extent - length))
    )
    mean, variance = _by_vector(evaluator, terms, rows, head)
    rest, total, distance, far, spread = (
        builder.panel(name, DType.F32, rows) for name in ("rest", "total", "distance", "far", "spread")
    )
    emit = Arithmetic(builder, rows)
    Arithmetic(builder, tail).sum_each_row(rest, evaluator.value(terms, tail), 1)
    emit.with_scalars(total, mean, [Step(Chip.MULTIPLY, float(length)), Step(Chip.ADD, rest)])
    evaluator.bind(first, rows, total)
    evaluator.total(squares, tail, far)
    emit.binary(distance, Chip.SUBTRACT, mean, evaluator.value(centre, rows))
    emit.with_scalars(spread, distance, [Step(Chip.MULTIPLY, distance), Step(Chip.ADD, variance)])
    emit.with_scalars(spread, spread, [Step(Chip.MULTIPLY, float(length)), Step(Chip.ADD, far)])
    evaluator.bind(second, rows, spread)


def _by_vector(evaluator: Evaluator, number: int, rows: Frame, part: Frame) -> tuple[Panel, Panel]:
    """The mean and the variance of that part of each row."""
    builder, (column,) = evaluator.builder, part.free
    terms, pieces = evaluator.value(number, part), Axis("pieces", part.box[column].size // BN_STATS_MAX)
    assert isinstance(terms, Panel)
    each = Frame(rows.box | box_of([pieces, _PARTIALS]), rows.lanes, (pieces, _PARTIALS))
    partials = builder.panel("partials", DType.F32, each)
    for box in builder.cover(each.box, {pieces: 1}):
        piece = part._replace(box=part.box | {column: Span(box[pieces].start * BN_STATS_MAX, BN_STATS_MAX)})
        builder.emit(PartialMoments(Engine.VECTOR, partials.access(each._replace(box=box)), terms.access(piece)))
    both = Frame(rows.box | box_of([_MOMENTS]), rows.lanes, (_MOMENTS,))
    moments = builder.panel("moments", DType.F32, both)
    builder.emit(MeanAndVariance(Engine.VECTOR, moments.access(both), partials.access(each)))
    mean = moments._replace(strides={}, box=rows.box)
    return mean, mean._replace(offset=Affine(1))
