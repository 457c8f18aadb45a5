"""Products, solves, inverses and determinants."""

from typing import Any

import torch
from torch import Tensor

from ranvier.frontends.torch.registry import aten, decomposition, require


@decomposition(aten.addbmm)
def add_summed_matmuls(bias: Tensor, left: Tensor, right: Tensor, *, beta: float, alpha: float) -> Tensor:
    return torch.addmm(bias, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha)


@decomposition(aten.bilinear)
def bilinear(first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = torch.einsum("...i,oij,...j->...o", first, weight, second)
    return product if bias is None else product + bias


@decomposition(aten._linalg_solve_ex)
def solve(a: Tensor, b: Tensor, *, left: bool, check_errors: bool) -> tuple[Tensor, ...]:
    """Eliminating [a | b] leaves a triangular system. The factors and pivots are those of `a`."""
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    b = b.unsqueeze(-1) if is_vector else b
    matrix, b = (a, b) if left else (a.mT, b.mT)
    batch, size = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-1]
    factors = torch.linalg.lu_factor_ex(torch.cat([x.expand(*batch, size, -1) for x in (matrix, b)], -1)).LU
    x = torch.linalg.solve_triangular(factors[..., :size], factors[..., size:], upper=True)
    return x if left else x.mT, *torch.linalg.lu_factor_ex(a, check_errors=check_errors)


@decomposition(aten.linalg_inv_ex)
def inverse(a: Tensor, *, check_errors: bool) -> tuple[Tensor, Tensor]:
    x, _, _, info = solve(
        a, torch.eye(a.shape[-1], dtype=a.dtype).expand(a.shape), left=True, check_errors=check_errors
    )
    return x, info


def _signed_diagonal(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Numbers whose product is the determinant, and the factors and pivots."""
    factors, pivots, _ = torch.linalg.lu_factor_ex(a)
    diagonal = factors.diagonal(0, -2, -1)
    return torch.where(pivots == torch.arange(1, a.shape[-1] + 1), diagonal, -diagonal), factors, pivots


@decomposition(aten._linalg_det)
def determinant(a: Tensor) -> tuple[Tensor, ...]:
    diagonal, factors, pivots = _signed_diagonal(a)
    return diagonal.prod(-1), factors, pivots


@decomposition(aten._linalg_slogdet)
def sign_and_log_determinant(a: Tensor) -> tuple[Tensor, ...]:
    diagonal, factors, pivots = _signed_diagonal(a)
    return diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), factors, pivots


@decomposition(aten.cholesky)
def cholesky(a: Tensor, upper: bool) -> Tensor:
    factor: Tensor = torch.linalg.cholesky_ex(a, upper=upper, check_errors=True).L
    return factor


@decomposition(aten.cholesky_solve)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = factor.mT if upper else factor
    x: Tensor = torch.linalg.solve_triangular(
        lower.mT, torch.linalg.solve_triangular(lower, b, upper=False), upper=True
    )
    return x


@decomposition(aten.cholesky_inverse)
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    require(factor.diagonal(0, -2, -1) != 0, "the matrix is singular")
    return cholesky_solve(torch.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


@decomposition(aten.triangular_solve)
def triangular_solve(b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> tuple[Tensor, Tensor]:
    x = torch.linalg.solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unit)
    return x, a.expand(*x.shape[:-2], -1, -1)


@decomposition(aten.linalg_lu.default)
def lu(a: Tensor, *, pivot: bool) -> Any:
    return torch.lu_unpack(*torch.linalg.lu_factor_ex(a)[:2]) if pivot else NotImplemented


@decomposition(aten.linalg_lu_solve.default)
def lu_solve(factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool, adjoint: bool) -> Tensor:
    if not left:
        return lu_solve(factors, pivots, b.mT, left=True, adjoint=not adjoint).mT
    if not (factors.numel() and b.numel()):
        return b.expand(*torch.broadcast_shapes(factors.shape[:-2], b.shape[:-2]), -1, -1)
    permutation = torch.lu_unpack(factors, pivots, unpack_data=False)[0]
    solve = torch.linalg.solve_triangular
    if adjoint:
        x = solve(factors.mT, solve(factors.mT, b, upper=False), upper=True, unitriangular=True)
        return _rows(x, permutation.argmax(-1))
    x = solve(factors, _rows(b, permutation.argmax(-2)), upper=False, unitriangular=True)
    solution: Tensor = solve(factors, x, upper=True)
    return solution


def _rows(x: Tensor, order: Tensor) -> Tensor:
    x, index = torch.broadcast_tensors(x, order[..., None])
    return x.gather(-2, index)


@decomposition(aten.linalg_householder_product.default)
def householder_product(reflectors: Tensor, factors: Tensor) -> Tensor:
    identity = torch.eye(*reflectors.shape[-2:], dtype=reflectors.dtype)
    return torch.ormqr(reflectors, factors, identity.expand(reflectors.shape))


@decomposition(aten.linalg_qr.default)
def qr(a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    reflectors, factors = torch.geqrf(a)
    height = a.shape[-2]
    size = height if mode == "complete" else min(a.shape[-2:])
    identity = torch.eye(height, size, dtype=a.dtype).expand(*a.shape[:-2], -1, -1)
    return torch.ormqr(reflectors, factors, identity), reflectors[..., :size, :].triu()


@decomposition(aten.linalg_matrix_rank.atol_rtol_float, aten.linalg_matrix_rank.atol_rtol_tensor)
def rank(a: Tensor, *, atol: Tensor | float | None, rtol: Tensor | float | None, hermitian: bool) -> Tensor:
    """PyTorch's own keeps the tolerances in float64."""
    if not a.numel():
        return torch.zeros(a.shape[:-2], dtype=torch.int64)
    values: Tensor = torch.linalg.eigvalsh(a).abs() if hermitian else torch.linalg.svdvals(a)
    absolute = torch.as_tensor(0 if atol is None else atol).to(values.dtype)
    usual = torch.where(absolute > 0, 0, max(a.shape[-2:]) * torch.finfo(values.dtype).eps)
    relative = usual if rtol is None else torch.as_tensor(rtol).to(values.dtype)
    return (values > torch.maximum(absolute, relative * values.amax(-1))[..., None]).sum(-1)


@decomposition(aten.linalg_matrix_rank.default, aten.linalg_matrix_rank.tol_tensor)
def rank_above(a: Tensor, tolerance: Tensor | float, hermitian: bool) -> Tensor:
    return rank(a, atol=tolerance, rtol=0, hermitian=hermitian)
