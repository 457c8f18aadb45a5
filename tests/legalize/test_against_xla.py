"""The corners that HLO leaves to the implementation, as XLA's CPU back end decides them."""

import jax
import numpy as np
import pytest
from jax import lax

from ranvier.base.dtypes import DType
from ranvier.graph import build
from ranvier.graph.ops import Fn
from tests.support.legal import INTEGERS, edge_floats, edge_integers, every_pair, graph_of

BINARY = {
    Fn.DIVIDE: lax.div,
    Fn.REMAINDER: lax.rem,
    Fn.MULTIPLY: lax.mul,
    Fn.SHIFT_LEFT: lax.shift_left,
    Fn.SHIFT_RIGHT_LOGICAL: lax.shift_right_logical,
    Fn.SHIFT_RIGHT_ARITHMETIC: lax.shift_right_arithmetic,
}


def assert_as_xla(run, ours, theirs, *arrays):
    with jax.enable_x64():
        expected = jax.jit(theirs)(*arrays)
    for actual, wanted in zip(run(graph_of(ours, *arrays), *arrays, native_int64=True), expected, strict=True):
        np.testing.assert_array_equal(actual, np.asarray(wanted), strict=True)


@pytest.mark.parametrize("dtype", [DType.S8, DType.U16, DType.S32, DType.U32, DType.S64, DType.U64], ids=str)
def test_integer_division_and_shifts(run, dtype):
    assert_as_xla(
        run,
        lambda a, b: [build.apply(fn, a, b) for fn in BINARY],
        lambda a, b: [function(a, b) for function in BINARY.values()],
        *every_pair(edge_integers(dtype), edge_integers(dtype)),
    )


def test_conversions_between_floats_and_integers(run):
    assert_as_xla(
        run,
        lambda x, n: [build.convert(n, DType.F32), *(build.convert(x, dtype) for dtype in INTEGERS)],
        lambda x, n: [n.astype(np.float32), *(x.astype(dtype.numpy) for dtype in INTEGERS)],
        edge_floats(),
        edge_integers(DType.S64, 500),
    )
