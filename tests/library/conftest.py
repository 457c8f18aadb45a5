from functools import partial

import numpy as np
import pytest

from tests.support import xla

CHIPS = {"trn1": {"target": "trn1"}, "trn2-lnc2": {"target": "trn2", "lnc": 2}}


@pytest.fixture(scope="session", params=["interpreter", *(pytest.param(c, marks=pytest.mark.slow) for c in CHIPS)])
def check(request):
    """Compares a module with XLA's CPU back end, as a graph or compiled all the way."""

    def simulated(text, *arrays):
        is_finite = all(np.isfinite(array.astype(np.float64)).all() for array in arrays)
        return xla.simulated(text, *arrays, strict=is_finite, **CHIPS[request.param])

    return partial(xla.assert_matches_xla, run=simulated if request.param in CHIPS else xla.interpreted)
