"""Which checks reach the device, which the host makes, and which need not be made."""

import numpy as np
import pytest

from ranvier.base.dtypes import DType
from ranvier.graph import build, library, ops
from ranvier.graph.checks import Checks
from ranvier.graph.interpret import evaluate
from ranvier.graph.ir import Graph, Model
from ranvier.graph.ops import Fn

IDS = build.parameter(0, (4, 6), DType.S64)
SCORES = build.parameter(1, (4, 10), DType.F32)


def checked(*indices):
    checks = Checks()
    for index in indices:
        checks.index(index, 0, 9)
    return checks.finish(Model(Graph((IDS, SCORES), indices)))


@pytest.mark.parametrize(
    "index",
    [
        build.iota([10], 0),
        build.clamp(IDS, 0, 9),
        build.and_(IDS, 7),
        library.arg_extreme(Fn.MAXIMUM, SCORES, 1)[1],
        build.reduce(Fn.ADD, build.convert(build.greater(IDS, 0), DType.S64), [1]),
    ],
)
def test_a_check_that_cannot_fail_is_dropped(index):
    model = checked(index)
    assert (model.limits, model.checks, len(model.graph.outputs)) == ((), (), 1)


@pytest.mark.parametrize(
    "move",
    [
        lambda x: build.convert(build.transpose(x, (1, 0)), DType.S32),
        lambda x: build.slice_axis(x, 1, 5, 6),
        lambda x: build.slice_(x, (0, 0), (2, 6)),
        lambda x: build.slice_(x, (3, 2), (4, 3)),
        lambda x: build.reverse(build.pad(x, 3, (0, -1), (0, 1)), [0]),
    ],
)
def test_the_host_checks_just_the_elements_of_an_input_that_are_used(move):
    model = checked(move(IDS))
    (limit,), places = model.limits, np.arange(100, 124)
    seen = np.lib.stride_tricks.as_strided(places[limit.offset :], limit.shape, [8 * s for s in limit.strides])
    (used,) = evaluate(model.graph, [places.reshape(4, 6), np.zeros((4, 10), np.float32)])
    assert not model.checks
    assert set(seen.ravel()) == set(used.ravel()) - {3}


def test_a_limit_on_an_input_bounds_what_is_computed_from_it():
    assert not checked(IDS, build.subtract(9, IDS)).checks
    assert len(checked(IDS, build.subtract(10, IDS), build.convert(IDS, DType.S8)).checks) == 1


def test_guarding_a_cache_does_not_copy_it():
    cache, position = build.parameter(0, (8, 4), DType.F32), build.parameter(1, (1,), DType.S32)
    checks, index = Checks(), build.add(position, 1)
    checks.index(index, 0, 3)
    written = library.put_points(cache, [index], [0], build.full((1, 4), 1, DType.F32))
    graph = checks.finish(Model(Graph((cache, position), (written,)), aliases={0: 0}, state=frozenset({0}))).graph
    assert [type(node.op) for node in graph.nodes if node.size == 32 and node.args] == [ops.Scatter]
    for at, rows, status in (2, 1, 0), (5, 0, 1):
        new, failed = evaluate(graph, [np.zeros((8, 4), np.float32), np.int32([at])])
        assert (new.sum() / 4, failed) == (rows, status)
