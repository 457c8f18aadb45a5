"""Triangular solves and Cholesky factors, over any leading batch axes. Only one triangle of a matrix is read."""

import math

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph.ir import Node
from ranvier.graph.library.common import not_, pad_axis, ramp, widened
from ranvier.graph.library.gathers import take
from ranvier.graph.library.scatters import dynamic_update_slice
from ranvier.graph.ops import Fn

_BLOCK = 128


def triangular_solve(
    a: Node, rhs: Node, *, left: bool = True, lower: bool = True, transpose: bool = False, unit_diagonal: bool = False
) -> Node:
    """Solves `a @ x = rhs`, or `x @ a = rhs` if not `left`."""
    _require_square(a)
    fits = rhs.dtype is a.dtype and rhs.rank == a.rank and rhs.shape[:-2] == a.shape[:-2]
    b.require(fits and rhs.shape[-2 if left else -1] == a.shape[-1], "the right-hand side does not fit", a, rhs)
    if rhs.size == 0:
        return rhs
    matrix, columns = _batched(a), _batched(rhs)
    if transpose == left:
        matrix, lower = _transposed(matrix), not lower
    if not left:
        columns = _transposed(columns)
    if not lower:
        matrix, columns = b.reverse(matrix, [1, 2]), b.reverse(columns, [1])
    solved = b.reverse(_solve_in_order(matrix, columns, unit_diagonal), [] if lower else [1])
    return b.convert(b.reshape(solved if left else _transposed(solved), rhs.shape), rhs.dtype)


def cholesky(a: Node, *, lower: bool = True, partial: bool = False) -> Node:
    """The other triangle of the result is zero.

    A matrix that is not positive definite gives all NaN, as in XLA, or if `partial` zeros from where that shows.
    """
    _require_square(a)
    if a.size == 0:
        return a
    matrix = _transposed(_batched(a)) if lower else _batched(a)
    count, n, _ = matrix.shape

    def eliminate(step: Node, failed: Node, work: Node) -> list[Node]:
        """Rows above `step` are finished rows of the upper factor."""
        step = b.clamp(step, 0, n)
        rows, columns = ramp(3, 1, n), ramp(3, 2, n)
        row = b.reshape(take(work, step, 1), [count, 1, n])
        pivot = b.reduce(Fn.ADD, b.select(b.equal(columns, step), row, 0), [2], keep_axes=True)
        failed = b.or_(failed, not_(b.greater(pivot, 0)))
        row = b.select(b.or_(failed, b.less(columns, step)), 0, row)
        row = b.multiply(row, b.apply(Fn.RSQRT, b.select(failed, 1, pivot)))
        rest = b.subtract(work, b.multiply(_transposed(row), row))
        return [b.add(step, 1), failed, b.select(b.equal(rows, step), row, rest)]

    upper = b.select(b.less_equal(ramp(3, 1, n), ramp(3, 2, n)), matrix, 0)
    carried = [b.scalar(0, DType.S32), b.full([count, 1, 1], 0, DType.PRED), upper]
    _, failed, upper = b.repeat(n, b.function(carried, eliminate), carried)
    factor = _transposed(upper) if lower else upper
    factor = factor if partial else b.select(failed, math.nan, factor)
    return b.convert(b.reshape(factor, a.shape), a.dtype)


def _require_square(a: Node) -> None:
    b.require(a.dtype.is_float and a.rank >= 2 and a.shape[-1] == a.shape[-2], "expected square float matrices", a)


def _batched(x: Node) -> Node:
    return b.reshape(widened(x), [math.prod(x.shape[:-2]), *x.shape[-2:]])


def _transposed(x: Node) -> Node:
    return b.transpose(x, [0, 2, 1])


def _solve_in_order(a: Node, rhs: Node, unit_diagonal: bool) -> Node:
    """An Inf or a NaN on the right spoils the rows from its own on. The zeros of a matmul would spread it upwards."""
    finite = b.less(b.apply(Fn.ABS, rhs), math.inf)
    solved = _solve_lower(a, b.select(finite, rhs, 0), unit_diagonal)
    n = a.shape[1]
    rows = ramp(3, 1, n)
    first_spoiled = b.reduce(Fn.MINIMUM, b.select(finite, n, rows), [1], keep_axes=True)
    flipped = b.less(b.strided(a, [a.shape[0], n, 1], [n * n, n + 1, 0]), 0)
    own = rhs if unit_diagonal else b.select(flipped, b.apply(Fn.NEGATE, rhs), rhs)
    return b.select(b.less(rows, first_spoiled), solved, b.select(b.equal(rows, first_spoiled), own, math.nan))


def _solve_lower(a: Node, rhs: Node, unit_diagonal: bool) -> Node:
    """Forward substitution by blocks, whose diagonal blocks are inverted all at once."""
    count, n, width = rhs.shape
    blocks = ceil_div(n, _BLOCK)
    size = ceil_div(n, blocks)
    padded = blocks * size
    a, rhs = b.pad(a, 0, [0, 0, 0], [0, padded - n, padded - n]), pad_axis(rhs, 1, padded, 0)
    rows, columns = ramp(3, 1, padded), ramp(3, 2, padded)
    is_one = b.and_(b.equal(rows, columns), b.greater_equal(rows, 0 if unit_diagonal else n))
    a = b.select(is_one, 1, b.select(b.greater_equal(rows, columns), a, 0))
    if blocks == 1:
        return b.dot(_inverted(a), rhs)
    diagonal = b.strided(a, [count, blocks, size, size], [padded * padded, size * (padded + 1), padded, 1])
    inverses = b.reshape(_inverted(b.reshape(diagonal, [count * blocks, size, size])), diagonal.shape)

    def substitute(block: Node, bands: Node, inverses: Node, sides: Node, solved: Node) -> list[Node]:
        residue = b.subtract(take(sides, block, 1), b.dot(take(bands, block, 1), solved))
        part = b.reshape(b.dot(take(inverses, block, 1), residue), [count, 1, size, width])
        updated = dynamic_update_slice(b.reshape(solved, sides.shape), part, [0, block, 0, 0])
        return [b.add(block, 1), bands, inverses, sides, b.reshape(updated, solved.shape)]

    bands, sides = b.reshape(a, [count, blocks, size, padded]), b.reshape(rhs, [count, blocks, size, width])
    carried = [b.scalar(0, DType.S32), bands, inverses, sides, b.full(rhs.shape, 0, rhs.dtype)]
    return b.slice_axis(b.repeat(blocks, b.function(carried, substitute), carried)[-1], 1, 0, n)


def _inverted(a: Node) -> Node:
    """Inverts the diagonal, then diagonal blocks of twice the size until one is left.

    With X the inverse of the smaller blocks and C what joins them in pairs, the next inverse is X - X C X.
    """
    n = a.shape[1]

    def double(size: Node, a: Node, inverse: Node) -> list[Node]:
        apart, doubled = b.xor(ramp(3, 1, n), ramp(3, 2, n)), b.apply(Fn.SHIFT_LEFT, size, 1)
        joins = b.select(b.and_(b.greater_equal(apart, size), b.less(apart, doubled)), a, 0)
        return [doubled, a, b.subtract(inverse, b.dot(b.dot(inverse, joins), inverse))]

    on_diagonal = b.equal(ramp(3, 1, n), ramp(3, 2, n))
    carried = [b.scalar(1, DType.S32), a, b.select(on_diagonal, b.divide(1, b.select(on_diagonal, a, 1)), 0)]
    return b.repeat((n - 1).bit_length(), b.function(carried, double), carried)[-1]
