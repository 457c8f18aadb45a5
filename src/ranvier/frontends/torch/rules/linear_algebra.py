"""The factorisations and the triangular solve that the rest of linear algebra decomposes into."""

import math
from typing import Any

from ranvier.base.dtypes import DType
from ranvier.errors import UnsupportedError
from ranvier.frontends.torch.registry import Call, as_node, aten, rule, widened
from ranvier.graph import build, library
from ranvier.graph.ir import Node
from ranvier.graph.library import factorisations
from ranvier.graph.library.common import ramp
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


@rule(aten.lu_unpack.default)
def lu_unpack(call: Call, factors: Node, pivots: Node, unpack_data: bool, unpack_pivots: bool) -> list[Node]:
    *batch, height, width = factors.shape
    size = min(height, width)
    lower = build.slice_axis(factors, factors.rank - 1, 0, size)
    upper = build.slice_axis(factors, factors.rank - 2, 0, size)
    rows, columns = ramp(2, 0, height), ramp(2, 1, size)
    lower = build.select(build.greater(rows, columns), lower, build.convert(build.equal(rows, columns), lower.dtype))
    upper = build.select(build.less_equal(ramp(2, 0, size), ramp(2, 1, width)), upper, 0)

    def swap(step: Node, places: Node, pivots: Node) -> list[Node]:
        other = build.subtract(library.take(pivots, build.reshape(step, [1]), pivots.rank - 1), 1)
        moved = build.select(build.equal(places, step), other, build.select(build.equal(places, other), step, places))
        return [build.add(step, 1), moved, pivots]

    state = [build.scalar(0, DType.S32), build.iota([*batch, height], len(batch)), pivots]
    if unpack_pivots and pivots.size:
        call.checks.index(pivots, 1, height, what="a pivot")
        state = build.repeat(size, build.function(state, swap), state)
    return [build.equal(build.reshape(state[1], [*batch, height, 1]), ramp(2, 1, height)), lower, upper]


@rule(aten.geqrf.default)
def reflections(call: Call, a: Node) -> tuple[Node, Node]:
    return factorisations.reflections(a)


@rule(aten.ormqr.default)
def apply_reflections(call: Call, reflectors: Node, factors: Node, x: Node, left: bool, transpose: bool) -> Node:
    if left:
        return factorisations.apply_reflections(reflectors, factors, x, transpose=transpose)
    return _swapped(factorisations.apply_reflections(reflectors, factors, _swapped(x), transpose=not transpose))


@rule(aten.linalg_matrix_exp.default)
def matrix_exponential(call: Call, a: Node) -> Node:
    return factorisations.exponential(a) if a.size else a


def _swapped(x: Node) -> Node:
    return build.move_axis(x, x.rank - 1, x.rank - 2)


def _symmetric(a: Node, *, lower: bool) -> Node:
    rows, columns = ramp(2, 0, a.shape[-1]), ramp(2, 1, a.shape[-1])
    return build.select(build.apply(Fn.GREATER if lower else Fn.LESS, rows, columns), a, _swapped(a))


def _checked_finite(call: Call, a: Node) -> Node:
    finite = build.less(build.apply(Fn.ABS, a), math.inf)
    call.checks.holds(finite, "the matrix holds an infinity or a NaN")
    return build.select(finite, a, 0)


def _without_vectors(call: Call, place: int, values: Node | None) -> list[Node]:
    """The results of a factorisation, of which only the one at `place` may be used."""
    examples = call.node.meta["val"]
    used = {user.args[1] for user in call.node.users if user.users}
    if any(index in used and x.numel() for index, x in enumerate(examples) if index != place):
        problem = "each eigenvector or singular vector has an arbitrary sign, and the chip's would not be the CPU's"
        advice = "The values alone compile, and so does pinv. For the vectors, pass partitioner_config to trace."
        raise UnsupportedError("unsupported-op", f"{problem}. {advice}")
    blanks = [build.full(tuple(map(int, x.shape)), 0, call.dtype) for x in examples]
    return [*blanks[:place], values or blanks[place], *blanks[place + 1 :]]


@rule(aten._linalg_svd.default, aten.linalg_svd.default, aten.svd.default)
def singular_values(call: Call, a: Node, *_: Any, **__: Any) -> list[Node]:
    return _without_vectors(call, 1, factorisations.singular_values(_checked_finite(call, a)) if a.size else None)


@rule(aten._linalg_eigh.default, aten.linalg_eigh.default)
def eigenvalues(call: Call, a: Node, triangle: str, *_: Any) -> list[Node]:
    if not a.size:
        return _without_vectors(call, 0, None)
    whole = _checked_finite(call, _symmetric(a, lower=triangle.upper() == "L"))
    return _without_vectors(call, 0, factorisations.symmetric_eigenvalues(whole))


@rule(aten.linalg_pinv.atol_rtol_tensor, aten.linalg_pinv.atol_rtol_float)
def pseudo_inverse(
    call: Call, a: Node, *, atol: Node | float | None, rtol: Node | float | None, hermitian: bool
) -> Node:
    if not a.size:
        return a
    absolute = as_node(0 if atol is None else atol, a.dtype)
    usual = build.scalar(max(a.shape[-2:]) * 2.0**-23, a.dtype)
    relative = build.select(build.greater(absolute, 0), 0, usual) if rtol is None else as_node(rtol, a.dtype)
    whole = _checked_finite(call, _symmetric(a, lower=True) if hermitian else a)
    return factorisations.pseudo_inverse(whole, absolute, relative)
