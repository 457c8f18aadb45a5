"""The factorisations and the triangular solve that the rest of linear algebra decomposes into."""

from typing import Any

from ranvier.base.dtypes import DType
from ranvier.frontends.torch.registry import Call, aten, rule, widened
from ranvier.graph import build, library
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn


@rule(aten.linalg_solve_triangular)
def solve_triangular(call: Call, a: Node, b: Node, *, upper: bool, left: bool, unitriangular: bool) -> Node:
    a, b = (build.broadcast_to(widened(x), call.shape[:-2] + x.shape[-2:]) for x in (a, b))
    return library.triangular_solve(a, b, left=left, lower=not upper, unit_diagonal=unitriangular)


def _first_on_diagonal(failed: Node) -> Node:
    """As LAPACK's `info`: the first place on the diagonal that is true, counting from 1, or else 0."""
    rows, columns = build.iota(failed.shape[-2:], 0), build.iota(failed.shape[-2:], 1)
    beyond = failed.shape[-1] + 1
    places = build.select(build.and_(failed, build.equal(rows, columns)), build.add(columns, 1), beyond)
    first = build.reduce(Fn.MINIMUM, places, [failed.rank - 2, failed.rank - 1])
    return build.select(build.greater_equal(first, beyond), 0, first)


@rule(aten.linalg_cholesky_ex)
def cholesky(call: Call, a: Node, *, upper: bool, check_errors: bool) -> tuple[Node, Node]:
    factor = library.cholesky(a, lower=not upper, partial=True)
    info = _first_on_diagonal(build.apply(Fn.NOT, build.greater(factor, 0)))
    if check_errors:
        call.checks.holds(build.equal(info, 0), "the matrix is not positive definite")
    return factor, info


def _eliminate(matrix: Node, pivots: Node, step: Node) -> list[Node]:
    """One column of Gaussian elimination with partial pivoting. Masks keep every step the same shape."""
    down, across = matrix.rank - 2, matrix.rank - 1
    rows, columns = build.iota(matrix.shape, down), build.iota(matrix.shape, across)

    def line(x: Node, chosen: Node, axis: int) -> Node:
        return build.reduce(Fn.ADD, build.select(chosen, x, 0), [axis], keep_axes=True)

    in_row, in_column = build.equal(rows, step), build.equal(columns, step)
    sizes = build.apply(Fn.ABS, line(matrix, in_column, across))
    _, pivot = library.arg_extreme(
        Fn.MAXIMUM, build.select(build.less(build.iota(sizes.shape, down), step), -1, sizes), down
    )
    in_pivot_row = build.equal(rows, build.reshape(pivot, (*pivot.shape, 1)))
    top = line(matrix, in_pivot_row, down)
    swapped = build.select(in_row, top, build.select(in_pivot_row, line(matrix, in_row, down), matrix))
    corner = line(top, build.equal(build.iota(top.shape, across), step), across)
    factors = build.divide(line(swapped, in_column, across), build.select(build.equal(corner, 0), 1, corner))
    reduced = build.select(build.greater(columns, step), build.subtract(swapped, build.multiply(factors, top)), swapped)
    matrix = build.select(build.greater(rows, step), build.select(in_column, factors, reduced), swapped)
    pivots = build.select(build.equal(build.iota(pivots.shape, down), step), build.add(pivot, 1), pivots)
    return [matrix, pivots, build.add(step, 1)]


@rule(aten.linalg_lu_factor_ex)
def lu_factor(call: Call, a: Node, *, pivot: bool, check_errors: bool) -> Any:
    if not pivot:
        return NotImplemented
    steps = min(a.shape[-2:]) if a.size else 0
    state = [widened(a), build.full((*a.shape[:-2], steps), 0, DType.S32), build.scalar(0, DType.S32)]
    factors, pivots, _ = build.repeat(steps, build.function(state, _eliminate), state) if steps else state
    info = _first_on_diagonal(build.equal(factors, 0))
    if check_errors:
        call.checks.holds(build.equal(info, 0), "the matrix is singular")
    return factors, pivots, info
