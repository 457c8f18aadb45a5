"""Compiling a graph and running it on the strict simulator."""

import numpy as np

from ranvier import api
from ranvier.graph.ir import Model
from ranvier.options import Options, Settings


def compile_graph(graph, **options):
    """The package for a `Graph` or a `Model`. The cache is left out, so that the compiler really runs."""
    model = graph if isinstance(graph, Model) else Model(graph)
    return api.build(model, Settings(Options(**options), cache=False))


def simulate(graph, *arrays, strict=True, **options):
    return compile_graph(graph, **options).run(*arrays, device="sim", strict=strict)


def assert_close(actual, expected, tolerance=1e-3):
    """Floats may be off by `tolerance` of the largest finite reference value. All else must be equal."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)
