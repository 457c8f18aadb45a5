import warnings

import numpy as np
import pytest

from ranvier.errors import Notice
from ranvier.graph.interpret import evaluate
from ranvier.sim import KernelWarning
from tests.support.legal import interpreted
from tests.support.run import simulate


def _simulated(target):
    def run(graph, *arrays, **options):
        """Strict, except that a graph with NaNs among its right results may make NaNs."""
        with warnings.catch_warnings(action="ignore", category=Notice), np.errstate(all="ignore"):
            warnings.simplefilter("error", KernelWarning)
            if any((x != x).any() for x in evaluate(graph, arrays)):
                warnings.filterwarnings("ignore", r"\[nki-nan\]", KernelWarning)
            return simulate(graph, *arrays, target=target, strict=False, **options)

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
