"""PyTorch's OpInfo database in float32, on the simulator, with no CPU fallback. Each gap must still be a refusal."""

import pytest

from ranvier import InputError
from tests.pytorch import opinfo

pytestmark = pytest.mark.slow

PARTS = 16
FEWEST_PASSING = 470

GAPS = {
    "a shape or a Python value depends on the data": """
        allclose argwhere combinations corrcoef cov equal item linalg.lstsq linalg.lstsq.grad_oriented masked_select
        narrow nn.functional.ctc_loss nn.functional.gaussian_nll_loss nonzero repeat_interleave tensor_split unique
        unique_consecutive
    """,
    "float64, which has to be allowed": "float_power",
    "sparse tensors": "sparse.mm.reduce sparse.sampled_addmm to_sparse",
    "eigenvalues and singular values need an iteration that is not written": """
        linalg.cond linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh linalg.matrix_norm linalg.matrix_rank
        linalg.matrix_rank.hermitian linalg.norm linalg.norm.subgradients_at_zero linalg.pinv linalg.pinv.hermitian
        linalg.pinv.singular linalg.svd linalg.svdvals norm.nuc pca_lowrank pinverse svd svd_lowrank
    """,
    "factorisations other than LU and Cholesky, and uses of stored pivots, are not written": """
        geqrf linalg.householder_product linalg.ldl_factor linalg.ldl_factor_ex linalg.ldl_solve linalg.lu
        linalg.lu_solve linalg.qr lu_solve lu_unpack matrix_exp ormqr qr
    """,
    "special functions that are not written": """
        igamma igammac special.airy_ai special.bessel_j0 special.bessel_j1 special.bessel_y0 special.bessel_y1
        special.chebyshev_polynomial_t special.chebyshev_polynomial_u special.chebyshev_polynomial_v
        special.chebyshev_polynomial_w special.hermite_polynomial_h special.hermite_polynomial_he
        special.laguerre_polynomial_l special.legendre_polynomial_p special.modified_bessel_k0
        special.modified_bessel_k1 special.scaled_modified_bessel_k0
        special.scaled_modified_bessel_k1 special.shifted_chebyshev_polynomial_t special.shifted_chebyshev_polynomial_u
        special.shifted_chebyshev_polynomial_v special.shifted_chebyshev_polynomial_w
        special.zeta
    """,
    "rare ops with no decomposition in PyTorch or here": """
        _segment_reduce.lengths _segment_reduce.offsets frexp hash_tensor histogram histogramdd
        nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d
        nn.functional.linear_cross_entropy.chunked nn.functional.linear_cross_entropy.chunked_none resize_as_
    """,
}
WITHOUT_A_REFERENCE = {
    "needs CUDA": """
        jiterator_2inputs_2outputs jiterator_4inputs_with_extra_args jiterator_binary jiterator_binary_return_by_ref
        jiterator_unary
    """,
    "reads memory outside its input": "as_strided.partial_views",
}
ARBITRARY_VALUES = {
    "uninitialised": "empty empty_like empty_permuted empty_strided new_empty new_empty_strided resize_",
    "random in some samples": """
        bernoulli cauchy exponential geometric log_normal multinomial nn.functional.alpha_dropout nn.functional.dropout
        nn.functional.dropout2d nn.functional.dropout3d nn.functional.feature_alpha_dropout.with_train
        nn.functional.multi_head_attention_forward nn.functional.rrelu nn.functional.scaled_dot_product_attention normal
        normal.in_place normal.number_mean rand_like randint randint_like randn randn_like uniform
    """,
}


def names(reasons):
    return {name for listed in reasons.values() for name in listed.split()}


def test_the_lists_name_real_entries_and_leave_enough():
    entries, listed = set(opinfo.entries()), names(GAPS | WITHOUT_A_REFERENCE | ARBITRARY_VALUES)
    assert listed <= entries
    assert len(entries - listed) >= FEWEST_PASSING


@pytest.mark.parametrize("part", range(PARTS))
def test_entries(part, subtests):
    """In parts, because loading the database to name each entry would slow the collection of every test run."""
    for name, entry in list(opinfo.entries().items())[part::PARTS]:
        with subtests.test(name):
            if name in names(GAPS):
                with pytest.raises(InputError):
                    opinfo.check(entry)
            elif name not in names(WITHOUT_A_REFERENCE):
                opinfo.check(entry, values=name not in names(ARBITRARY_VALUES))
