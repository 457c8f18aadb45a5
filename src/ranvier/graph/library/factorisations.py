"""Householder reflections, Jacobi rotations and the matrix exponential, over any leading batch axes."""

import math
from collections.abc import Callable

from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph.ir import Node
from ranvier.graph.library.common import pad_axis, ramp, widened
from ranvier.graph.library.gathers import take
from ranvier.graph.library.sorting import sort_with_indices
from ranvier.graph.ops import Fn

Round = Callable[[Node], tuple[Node, Node]]
"""Rotates pairs of rows. Also says, for each pair, whether it was far from done."""

_MOST_SWEEPS = 30
_SETTLED = 1e-5
"""Rotations converge quadratically, so a sweep that starts this close ends within float32's precision."""
_TAYLOR_TERMS = 14
_TAYLOR_NORM = 2
"""Up to this norm, those terms of the exponential's series reach float32's precision."""


def reflections(a: Node) -> tuple[Node, Node]:
    """As LAPACK's `geqrf`: R with the reflectors below its diagonal, and the factor of each reflector."""
    work = _batched(a)
    count, height, width = work.shape
    steps = min(height, width)

    def reflect(step: Node, work: Node, factors: Node) -> list[Node]:
        rows, columns = ramp(3, 1, height), ramp(3, 2, width)
        column = b.reshape(take(work, step, 2), [count, height, 1])
        head, tail = take(column, b.reshape(step, [1]), 1), b.select(b.greater(rows, step), column, 0)
        is_done = b.reduce(Fn.AND, b.equal(tail, 0), [1], keep_axes=True)
        length = _length(b.select(b.equal(rows, step), head, tail))
        corner = b.select(is_done, head, b.select(_is_negative(head), length, b.apply(Fn.NEGATE, length)))
        gap = b.subtract(corner, head)
        factor = b.divide(gap, b.select(is_done, 1, corner))
        vector = b.select(b.equal(rows, step), 1, b.divide(b.apply(Fn.NEGATE, tail), b.select(is_done, 1, gap)))
        stored = b.select(b.equal(rows, step), corner, b.select(b.greater(rows, step), vector, column))
        later = b.select(b.greater(columns, step), _reflected(work, vector, factor), work)
        factors = b.select(b.equal(ramp(3, 2, steps), step), factor, factors)
        return [b.add(step, 1), b.select(b.equal(columns, step), stored, later), factors]

    state = [b.scalar(0, DType.S32), work, b.full([count, 1, steps], 0, work.dtype)]
    _, work, factors = b.repeat(steps, b.function(state, reflect), state) if a.size else state
    return b.reshape(work, a.shape), b.reshape(factors, [*a.shape[:-2], steps])


def apply_reflections(reflectors: Node, factors: Node, x: Node, *, transpose: bool) -> Node:
    """`Q @ x`, or `Q.T @ x`, for the Q that `reflections` describes."""
    if not (x.size and factors.size):
        return x
    steps, work = factors.shape[-1], _batched(x)
    count, height, _ = work.shape

    def reflect(turn: Node, work: Node, reflectors: Node, factors: Node) -> list[Node]:
        step, rows = turn if transpose else b.subtract(steps - 1, turn), ramp(3, 1, height)
        column = b.reshape(take(reflectors, step, 2), [count, height, 1])
        vector = b.select(b.greater(rows, step), column, b.convert(b.equal(rows, step), work.dtype))
        factor = b.reshape(take(factors, step, 1), [count, 1, 1])
        return [b.add(turn, 1), _reflected(work, vector, factor), reflectors, factors]

    state = [b.scalar(0, DType.S32), work, _batched(reflectors), b.reshape(widened(factors), [count, steps])]
    return b.reshape(b.repeat(steps, b.function(state, reflect), state)[1], x.shape)


def singular_values(a: Node) -> Node:
    """From the largest down."""
    unit, scale = _normalised(_wide_side_up(a))
    _, height, width = unit.shape
    lengths = b.apply(Fn.SQRT, _products(*[_with_orthogonal_rows(_even(unit, 1), width)] * 2))
    ordered = b.slice_axis(sort_with_indices(lengths, 1, descending=True)[0], 1, 0, height)
    return b.reshape(b.multiply(ordered, scale), [*a.shape[:-2], height])


def pseudo_inverse(a: Node, absolute: Node, relative: Node) -> Node:
    """Singular values up to `absolute`, or to `relative` times the largest, count as zero. Both are by matrix."""
    unit, scale = _normalised(_wide_side_up(a))
    count, height, width = unit.shape
    rows = _even(unit, 1)
    # The identity that rides along becomes the product J of the rotations. With W = J A, the inverse is Wᵀ Σ⁻² J.
    riding = b.broadcast_to(_identity(rows.shape[1], height, unit.dtype), [count, rows.shape[1], height])
    both = _with_orthogonal_rows(b.concatenate([rows, riding], 2), width)
    rows, rotations = b.slice_axis(both, 2, 0, width), b.slice_axis(both, 2, width, width + height)
    squares = _products(rows, rows)
    values = b.multiply(b.apply(Fn.SQRT, squares), scale)
    absolute, relative = (b.reshape(b.broadcast_to(x, a.shape[:-2]), [count, 1, 1]) for x in (absolute, relative))
    threshold = b.maximum(absolute, b.multiply(relative, b.reduce(Fn.MAXIMUM, values, [1], keep_axes=True)))
    kept = b.and_(b.greater(values, threshold), b.greater(squares, 0))
    weighted = b.select(kept, b.divide(rows, b.select(kept, squares, 1)), 0)
    inverse = b.divide(b.dot(_transposed(weighted), rotations), scale)
    inverse = inverse if a.shape[-2] <= a.shape[-1] else _transposed(inverse)
    return b.reshape(inverse, [*a.shape[:-2], a.shape[-1], a.shape[-2]])


def symmetric_eigenvalues(a: Node) -> Node:
    """From the smallest up."""
    unit, scale = _normalised(_batched(a))
    count, order, _ = unit.shape
    padded = _even(_even(unit, 1), 2)
    size, half = padded.shape[1], padded.shape[1] // 2

    def diagonal(x: Node, row: int, column: int, length: int) -> Node:
        return b.strided(x, [count, length, 1], [size * size, size + 1, 0], row * size + column)

    def rotate(x: Node) -> tuple[Node, Node]:
        across = diagonal(x, 0, half, half)
        rotation = _rotation(diagonal(x, 0, 0, half), diagonal(x, half, half, half), across)
        x = _rotated(_transposed(_rotated(x, *rotation)), *rotation)
        return x, b.greater(b.apply(Fn.ABS, across), _SETTLED / 16)

    # The padding never mixes with a row of the matrix, and each sweep leaves it where it was.
    values = diagonal(_sweeps(padded, rotate), 0, 0, order)
    return b.reshape(b.multiply(sort_with_indices(values, 1)[0], scale), a.shape[:-1])


def exponential(a: Node) -> Node:
    """The series of a small fraction of the matrix, squared until that fraction is whole."""
    x = _batched(a)
    norm = b.reduce(Fn.MAXIMUM, b.reduce(Fn.ADD, b.apply(Fn.ABS, x), [1], keep_axes=True), [2], keep_axes=True)
    excess = b.select(b.less(norm, math.inf), b.maximum(b.divide(norm, _TAYLOR_NORM), 1), 1)
    halvings = b.apply(Fn.CEIL, b.multiply(b.apply(Fn.LOG, excess), 1 / math.log(2)))
    x = b.multiply(x, b.apply(Fn.POWER, 0.5, halvings))
    identity = _identity(x.shape[1], x.shape[2], x.dtype)
    total = b.add(identity, b.multiply(x, 1 / _TAYLOR_TERMS))
    for term in reversed(range(1, _TAYLOR_TERMS)):
        total = b.add(identity, b.multiply(b.dot(x, total), 1 / term))

    def remains(left: Node, _: Node) -> list[Node]:
        return [b.reduce(Fn.OR, b.greater(left, 0), range(3))]

    def square(left: Node, total: Node) -> list[Node]:
        root = b.select(b.greater(left, 0), total, 0)
        return [b.subtract(left, 1), b.select(b.greater(left, 0), b.dot(root, root), total)]

    state = [halvings, total]
    return b.reshape(b.while_(b.function(state, remains), b.function(state, square), state)[1], a.shape)


def _batched(x: Node) -> Node:
    return b.reshape(widened(x), [math.prod(x.shape[:-2]), *x.shape[-2:]])


def _transposed(x: Node) -> Node:
    return b.transpose(x, [0, 2, 1])


def _wide_side_up(a: Node) -> Node:
    return _batched(a) if a.shape[-2] <= a.shape[-1] else _transposed(_batched(a))


def _even(x: Node, axis: int) -> Node:
    return pad_axis(x, axis, x.shape[axis] + x.shape[axis] % 2, 0)


def _identity(height: int, width: int, dtype: DType) -> Node:
    return b.convert(b.equal(ramp(3, 1, height), ramp(3, 2, width)), dtype)


def _is_negative(x: Node) -> Node:
    """True of -0 too."""
    return b.less(b.bitcast(b.convert(x, DType.F32), DType.S32), 0)


def _normalised(x: Node) -> tuple[Node, Node]:
    """Each matrix over its largest magnitude, so that no square overflows; and that magnitude."""
    largest = b.reduce(Fn.MAXIMUM, b.apply(Fn.ABS, x), [1, 2], keep_axes=True)
    scale = b.maximum(largest, 2.0**-126)
    return b.divide(x, scale), scale


def _length(column: Node) -> Node:
    unit, scale = _normalised(column)
    return b.multiply(b.apply(Fn.SQRT, b.reduce(Fn.ADD, b.multiply(unit, unit), [1], keep_axes=True)), scale)


def _reflected(x: Node, vector: Node, factor: Node) -> Node:
    return b.subtract(x, b.multiply(b.multiply(vector, factor), b.dot(_transposed(vector), x)))


def _products(first: Node, second: Node) -> Node:
    return b.reduce(Fn.ADD, b.multiply(first, second), [2], keep_axes=True)


def _halves(x: Node) -> tuple[Node, Node]:
    return b.slice_axis(x, 1, 0, x.shape[1] // 2), b.slice_axis(x, 1, x.shape[1] // 2, x.shape[1])


def _with_orthogonal_rows(x: Node, width: int) -> Node:
    """Hestenes's method. Only the first `width` columns count."""

    def rotate(x: Node) -> tuple[Node, Node]:
        top, bottom = _halves(b.slice_axis(x, 2, 0, width))
        first, second, across = _products(top, top), _products(bottom, bottom), _products(top, bottom)
        bound = b.multiply(b.multiply(first, second), _SETTLED**2)
        return _rotated(x, *_rotation(first, second, across)), b.greater(b.multiply(across, across), bound)

    return _sweeps(x, rotate)


def _rotation(first: Node, second: Node, across: Node) -> tuple[Node, Node]:
    """The cosine and sine that make the symmetric 2 by 2 matrix diagonal.

    Both come from the tangent of half the angle, so that the rough roots cannot change a row's length.
    """
    gap, twice = b.subtract(second, first), b.multiply(across, 2)
    size = b.maximum(b.maximum(b.apply(Fn.ABS, gap), b.apply(Fn.ABS, twice)), 2.0**-126)
    gap, twice = b.divide(gap, size), b.divide(twice, size)
    reach = b.add(b.apply(Fn.ABS, gap), b.apply(Fn.SQRT, b.add(b.multiply(gap, gap), b.multiply(twice, twice))))
    tangent = b.divide(b.select(b.less(gap, 0), b.apply(Fn.NEGATE, twice), twice), b.maximum(reach, 1))
    half = b.divide(tangent, b.add(b.apply(Fn.SQRT, b.add(b.multiply(tangent, tangent), 1)), 1))
    sine = b.divide(b.multiply(half, 2), b.add(b.multiply(half, half), 1))
    return b.subtract(1, b.multiply(half, sine)), sine


def _rotated(x: Node, cosine: Node, sine: Node) -> Node:
    """Rotates each row of the top half with its like in the bottom half. Then all but the first move on one seat."""
    top, bottom = _halves(x)
    upper = b.subtract(b.multiply(cosine, top), b.multiply(sine, bottom))
    lower = b.add(b.multiply(sine, top), b.multiply(cosine, bottom))
    half = top.shape[1]
    if half == 1:
        return b.concatenate([upper, lower], 1)
    seats = (upper, 0, 1), (lower, 0, 1), (upper, 1, half - 1), (lower, 1, half), (upper, half - 1, half)
    return b.concatenate([b.slice_axis(rows, 1, start, stop) for rows, start, stop in seats], 1)


def _sweeps(x: Node, rotate: Round) -> Node:
    """In a sweep every row meets every other, as in a round-robin tournament."""

    def play(unsettled: Node, x: Node) -> list[Node]:
        x, far = rotate(x)
        return [b.or_(unsettled, b.reduce(Fn.OR, far, range(3))), x]

    def sweep(done: Node, _: Node, x: Node) -> list[Node]:
        state = [b.scalar(0, DType.PRED), x]
        return [b.add(done, 1), *b.repeat(x.shape[1] - 1, b.function(state, play), state)]

    def goes_on(done: Node, unsettled: Node, _: Node) -> list[Node]:
        return [b.and_(unsettled, b.less(done, _MOST_SWEEPS))]

    state = [b.scalar(0, DType.S32), b.scalar(1, DType.PRED), x]
    return b.while_(b.function(state, goes_on), b.function(state, sweep), state)[-1]
