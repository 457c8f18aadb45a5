from functools import partial

import pytest

from tests.support import xla


@pytest.fixture(scope="session", params=["interpreter", pytest.param("simulator", marks=pytest.mark.slow)])
def check(request):
    """Compares a module with XLA's CPU back end, as a graph or compiled all the way."""
    run = xla.interpreted if request.param == "interpreter" else partial(xla.simulated, strict=False)
    return partial(xla.assert_matches_xla, run=run)
