import warnings

import pytest

from ranvier.errors import Notice
from tests.support.legal import interpreted
from tests.support.run import simulate


def _simulated(target):
    def run(graph, *arrays, **options):
        with warnings.catch_warnings(action="ignore", category=Notice):
            return simulate(graph, *arrays, target=target, **options)

    return run


@pytest.fixture(
    params=[
        pytest.param(interpreted, id="interpreter"),
        *(pytest.param(_simulated(target), id=target, marks=pytest.mark.slow) for target in ("trn1", "trn2")),
    ]
)
def run(request):
    """Runs a graph with the chip's arithmetic."""
    return request.param
