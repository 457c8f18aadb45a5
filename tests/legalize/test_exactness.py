"""What is promised exact stays so, and the documented errors hold, with activations as rough as real chips have."""

import numpy as np
import pytest

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.ops import Chip, Fn
from tests.support.legal import edge_floats, every_pair, graph_of, interpreted

UNMEASURED = (Chip.LOG, Chip.SIN, Chip.ARCTAN, Chip.TANH, Chip.ERF, Chip.SIGMOID)
ERRORS = {Chip.EXP: 1.5e-5, Chip.SQRT: 3.5e-6, Chip.RSQRT: 4.4e-5} | dict.fromkeys(UNMEASURED, 1.5e-5)

either_way = pytest.mark.parametrize("direction", [1, -1])


def rough(direction, function, *arrays):
    def watch(node, value):
        error = ERRORS.get(node.op.fn) if isinstance(node.op, ops.Native) else None
        return error and (value.astype(np.float64) * (1 + direction * error)).astype(value.dtype)

    return interpreted(graph_of(function, *arrays), *arrays, watch=watch)[0]


@either_way
def test_roots_of_squares_and_their_neighbours(direction):
    roots = np.arange(1, 4096, dtype=np.float32)
    squares = np.concatenate([roots**2 - 1, roots**2, roots**2 + 1, (roots * 2**-30) ** 2, (roots * 2**40) ** 2])
    np.testing.assert_array_equal(rough(direction, lambda x: build.apply(Fn.SQRT, x), squares), np.sqrt(squares))
    cubes = rough(direction, lambda x: build.convert(build.apply(Fn.CBRT, x), DType.S32), roots[:255] ** 3)
    np.testing.assert_array_equal(cubes, roots[:255])


@either_way
def test_whole_powers(direction):
    x, y = every_pair(np.float32([-7, -2, -1, -0.5, 0, 1, 1.5, 2, 3, 10]), np.arange(-8, 40, dtype=np.float32))
    with np.errstate(all="ignore"):
        true = x.astype(np.float64) ** y
        held = true.astype(np.float32) == true
    actual = rough(direction, lambda x, y: build.apply(Fn.POWER, x, y), x, y)
    np.testing.assert_array_equal(actual[held], true[held])
    exponents = np.arange(-149, 128, dtype=np.float32)
    np.testing.assert_array_equal(rough(direction, lambda y: build.apply(Fn.POWER, 2, y), exponents), 2**exponents)


@either_way
@pytest.mark.parametrize(
    ("fn", "reference", "bound"),
    [
        (Fn.EXPM1, np.expm1, 4e-5),
        (Fn.LOG, np.log, 4e-5),
        (Fn.LOG1P, np.log1p, 4e-5),
        (Fn.TAN, np.tan, 4e-5),
        (Fn.RSQRT, lambda x: x**-0.5, 5e-5),
        (Fn.CBRT, np.cbrt, 7e-4),
    ],
)
def test_the_documented_errors(direction, fn, reference, bound):
    x = edge_floats(500)
    with np.errstate(all="ignore"):
        expected = reference(x.astype(np.float64) + 0).astype(np.float32)
    usual = np.isfinite(expected) & np.isfinite(x)
    np.testing.assert_allclose(rough(direction, lambda x: build.apply(fn, x), x)[usual], expected[usual], bound, 1e-37)
