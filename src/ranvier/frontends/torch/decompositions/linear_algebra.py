"""Products, solves, inverses and determinants."""

import torch
from torch import Tensor

from ranvier.frontends.torch.registry import aten, decomposition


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
    return cholesky_solve(torch.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


@decomposition(aten.triangular_solve)
def triangular_solve(b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> tuple[Tensor, Tensor]:
    x = torch.linalg.solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unit)
    return x, a.expand(*x.shape[:-2], -1, -1)
