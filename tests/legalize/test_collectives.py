"""Collectives as rank 0 sees them when all three ranks hold the same values."""

import numpy as np
import pytest

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ir import rewrite
from ranvier.graph.legalize import legalize
from ranvier.graph.ops import Exchange, Fn
from ranvier.options import Options
from tests.support.legal import graph_of

GROUPS = [(0, 1, 2)]


def as_rank_0(node):
    if not isinstance(node.op, ops.Collective):
        return None
    (x,), exchange = node.args, node.op.exchange
    assert exchange in (Exchange.ALL_GATHER, Exchange.ALL_TO_ALL), "the device reduces in float32"
    return build.concatenate(
        [x if exchange is Exchange.ALL_GATHER else build.slice_axis(x, 0, 0, x.shape[0] // 3)] * 3, 0
    )


def test_integers_are_reduced_exactly():
    x = np.int32([2**31 - 1, -(2**30) - 1, 5, 7, 11, 13])

    def function(x):
        return [
            build.collective(Exchange.ALL_REDUCE, x, GROUPS),
            build.collective(Exchange.REDUCE_SCATTER, x, GROUPS, Fn.MAXIMUM),
            build.convert(build.collective(Exchange.ALL_REDUCE, build.convert(x, DType.S64), GROUPS), DType.F32),
        ]

    legal = rewrite(legalize(graph_of(function, x), Options())[0], as_rank_0)
    expected = [x * 3, x[:2], (x.astype(np.int64) * 3).astype(np.float32)]
    for actual, wanted in zip(evaluate(legal, [x], legalized=True), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


@pytest.mark.parametrize(("dtype", "parts"), [(DType.S64, ["u32[18]"] * 2), (DType.F32, ["f32[18]"])], ids=str)
def test_what_travels_depends_on_the_type_alone(dtype, parts):
    graph = graph_of(
        lambda x: build.collective(Exchange.ALL_GATHER, build.convert(x, dtype), GROUPS), np.zeros(6, "i1")
    )
    assert [x.type for x in legalize(graph, Options())[0].nodes if isinstance(x.op, ops.Collective)] == parts
