"""Writing HLO text in tests, and comparing what Ranvier makes of it with XLA's CPU back end."""

import importlib.util

import numpy as np

from ranvier.base.dtypes import DType
from ranvier.frontends import hlo
from ranvier.frontends.hlo.oracle import Oracle
from ranvier.graph.interpret import evaluate
from tests.support.run import assert_close, simulate


def braces(numbers):
    return "{" + ",".join(map(str, numbers)) + "}"


def typed(dtype, shape):
    return f"{dtype}[{','.join(map(str, shape))}]"


def type_of(array):
    return typed(DType(array.dtype.name), array.shape)


def module(arrays, body, *computations):
    """A module whose parameters `p0`, `p1`... have the types of `arrays`. The last line of `body` is the root."""
    parameters = [f"p{index} = {type_of(array)} parameter({index})" for index, array in enumerate(arrays)]
    return "\n".join(["HloModule test", *computations, "ENTRY main {", *parameters, body, "}", ""])


def scalar_computation(name, dtypes, body):
    """Its parameters are `a`, `b`, `c`..."""
    parameters = [f"{'abcdefgh'[index]} = {dtype}[] parameter({index})" for index, dtype in enumerate(dtypes)]
    return "\n".join([f"{name} {{", *parameters, body, "}"])


def interpreted(text, *arrays):
    return evaluate(hlo.read(text).graph, arrays)


def simulated(text, *arrays, **options):
    return simulate(hlo.read(text), *arrays, **options)


def assert_matches_xla(text, *arrays, run=interpreted, tolerance=1e-5):
    for actual, expected in zip(run(text, *arrays), Oracle(text)(*arrays), strict=True):
        assert_close(actual, expected, tolerance)


def numbers(shape, dtype="f32", seed=0, spread=None):
    """Seeded values: whole numbers from 0 up to `spread` if that is given, so that ties are common."""
    rng, dtype = np.random.default_rng(seed), DType[dtype.upper()]
    if spread:
        return np.asarray(rng.integers(spread, size=shape)).astype(dtype.numpy)
    if dtype.is_integer:
        limits = np.iinfo(dtype.numpy)
        return np.asarray(rng.integers(limits.min, limits.max, shape, dtype.numpy, endpoint=True))
    values = np.asarray(rng.standard_normal(shape))
    return np.asarray(values > 0) if dtype is DType.PRED else values.astype(dtype.numpy)


def shared_module(path):
    """Imports one of the Python files that lie beside the reference models."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded
