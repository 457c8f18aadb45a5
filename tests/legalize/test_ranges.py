"""Guards are left out on the word of ranges, so every value must lie in the range that is claimed for it."""

import numpy as np
import pytest

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ir import Graph
from ranvier.graph.legalize.lowering import lower
from ranvier.graph.legalize.values import Value
from ranvier.graph.ops import Fn, Window
from ranvier.graph.ranges import ANYTHING
from tests.support.legal import edge_floats, graph_of

BINARY = [Fn.ADD, Fn.SUBTRACT, Fn.MULTIPLY, Fn.DIVIDE, Fn.REMAINDER, Fn.MAXIMUM, Fn.MINIMUM, Fn.POWER, Fn.ATAN2]
UNARY = [Fn.NEGATE, Fn.ABS, Fn.SIGN, *list(Fn)[list(Fn).index(Fn.FLOOR) :]]
TYPES = [DType.F32] * 3 + [DType.BF16, DType.F16, DType.F8E4M3]
NUMBERS = [0, -0.0, 1, -1, 2, 0.5, 3, 10, -7.5, 1e-6, 1e-30, 1e4, 1e30, -1e30, np.inf, -np.inf]
SHAPE = (30, 4)


def random_graph(random, x):
    def pick(choices):
        return choices[random.integers(len(choices))]

    def step(nodes):
        dtype, kind = pick(TYPES), random.integers(14)
        a, b = (build.convert(pick(nodes[-3:] + nodes), dtype) for _ in range(2))
        b = build.full(SHAPE, pick(NUMBERS), dtype) if random.random() < 0.3 else b
        if kind < 2:
            return build.clamp(build.select(build.equal(a, a), a, 1), *sorted([pick(NUMBERS), pick(NUMBERS)]))
        if kind == 2:
            return build.select(build.apply(pick(sorted(ops.COMPARISONS)), a, b), a, b)
        if kind == 3:
            fn = pick([Fn.ADD, Fn.MULTIPLY, Fn.MAXIMUM, Fn.MINIMUM])
            pooled = build.reduce_window(fn, a, [Window(), Window(2, 2, low=pick([1, 2]), high=3)])
            return pick([pooled, build.broadcast(build.reduce(fn, a, (1,)), SHAPE, (0,))])
        if kind == 4:
            return pick([build.softmax(a, 1), build.dot_general(a, build.slice_axis(b, 0, 0, 4), ((1,), (0,)))])
        if kind == 5:
            return build.convert(build.convert(a, pick([DType.S8, DType.S32, DType.U64, DType.PRED])), dtype)
        return build.apply(pick(UNARY), a) if kind < 10 else build.apply(pick(BINARY), *pick([(a, b), (b, a)]))

    def function(x):
        nodes = [x, build.transpose(build.reshape(x, SHAPE[::-1]), (1, 0)), build.iota(SHAPE, 0, DType.F32)]
        for _ in range(12):
            nodes.append(step(nodes))
        return nodes

    return graph_of(function, x)


def check(seed):
    random = np.random.default_rng(seed)
    x = random.choice(edge_floats(100, seed), SHAPE)
    graph = random_graph(random, x)
    values = lower(graph, [Value(graph.parameters[0], ANYTHING)])
    claims = [(node, value) for node, value in values.items() if isinstance(value, Value)]
    results = evaluate(Graph(graph.parameters, tuple(value.node for _, value in claims)), [x], legalized=True)
    for (node, value), result in zip(claims, results, strict=True):
        result = result.astype(np.float64)
        numbers, known, blame = result[~np.isnan(result)], value.range, f"{node.op} {node.type} of seed {seed}"
        assert known.nan or numbers.size == result.size, blame
        assert ((known.low <= numbers) & (numbers <= known.high)).all(), blame
        assert not known.whole or (numbers == np.floor(numbers)).all(), blame


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_floats_lie_in_their_ranges(first):
    for seed in range(first, first + 50):
        check(seed)
