"""PyTorch's OpInfo database in float32, on the simulator, with no CPU fallback. Each gap must still be a refusal."""

import pytest

from ranvier import InputError
from tests.pytorch import opinfo
from tests.pytorch.opinfo import ARBITRARY_VALUES, WITHOUT_A_REFERENCE, names

pytestmark = pytest.mark.slow

PARTS = 16
FEWEST_PASSING = 600

GAPS = {
    "a shape or a Python value depends on the data": """
        allclose cov equal item linalg.lstsq linalg.lstsq.grad_oriented nn.functional.ctc_loss repeat_interleave
        tensor_split
    """,
    "float64, which has to be allowed": """
        float_power log_softmax.with_dtype nn.functional.softmin.with_dtype softmax.with_dtype
    """,
    "sparse tensors": "sparse.mm.reduce sparse.sampled_addmm to_sparse",
    "vectors whose sign is arbitrary": "linalg.eig linalg.eigh linalg.svd pca_lowrank svd svd_lowrank",
    "not written": "hash_tensor histogramdd linalg.eigvals linalg.ldl_factor linalg.ldl_factor_ex linalg.ldl_solve",
}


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
                opinfo.check(entry)
