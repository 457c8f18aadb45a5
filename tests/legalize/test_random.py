"""Chains of integer ops on operands of random ranges. A range that is too narrow shows as a wrong value."""

import numpy as np
import pytest

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ops import Fn
from tests.support.legal import INTEGERS, edge_integers, graph_of

UNARY = [Fn.NOT, Fn.NEGATE, Fn.ABS, Fn.SIGN, Fn.POPCOUNT, Fn.COUNT_LEADING_ZEROS]
BINARY = [
    *(Fn.ADD, Fn.SUBTRACT, Fn.MULTIPLY, Fn.DIVIDE, Fn.REMAINDER, Fn.MAXIMUM, Fn.MINIMUM, Fn.AND, Fn.OR, Fn.XOR),
    *(Fn.SHIFT_LEFT, Fn.SHIFT_RIGHT_LOGICAL, Fn.SHIFT_RIGHT_ARITHMETIC),
]
FLOAT = [Fn.ADD, Fn.SUBTRACT, Fn.MULTIPLY, Fn.MAXIMUM, Fn.MINIMUM, Fn.REMAINDER]
ROUNDINGS = [Fn.FLOOR, Fn.CEIL, Fn.ROUND_HALF_EVEN, Fn.ROUND_HALF_AWAY, Fn.ABS, Fn.NEGATE]
SHAPE = (6, 8)


class Chain:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.types = [self.pick(INTEGERS), self.pick([DType.S32, DType.S64, DType.U32, DType.U64])]
        self.arrays = [self.random.choice(edge_integers(dtype, 20, seed), SHAPE) for dtype in self.types]
        self.nodes = []

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def number(self, dtype):
        return int(self.pick(edge_integers(dtype, 2) if self.random.random() < 0.6 else range(dtype.bits + 2)))

    def operand(self, dtype):
        if self.random.random() < 0.25:
            return build.full(SHAPE, self.number(dtype), dtype)
        x = build.convert(self.pick(self.nodes[-4:] + self.nodes), dtype)
        if self.random.random() < 0.3:
            x = build.clamp(x, *sorted([self.number(dtype), self.number(dtype)]))
        return x

    def step(self):
        dtype, kind = self.pick(self.types), self.random.integers(12)
        a, b = self.operand(dtype), self.operand(dtype)
        if kind == 0:
            return build.apply(self.pick(UNARY), a)
        if kind == 1:
            return build.select(build.apply(self.pick(sorted(ops.COMPARISONS)), a, b), self.operand(dtype), a)
        if kind == 2:
            axis = self.pick([0, 1])
            return build.broadcast(build.reduce(self.pick(sorted(ops.REDUCERS)), a, (axis,)), SHAPE, (1 - axis,))
        if kind == 3:
            square = build.dot_general(a, b, ((0,), (0,)))
            return build.slice_axis(square, 0, 0, SHAPE[0])
        if kind == 4:
            a, b = (build.multiply(build.convert(x, DType.F32), self.pick([1, 0.25, -1, 2**70])) for x in (a, b))
            return build.convert(build.apply(self.pick(ROUNDINGS), build.apply(self.pick(FLOAT), a, b)), dtype)
        return build.apply(self.pick(BINARY), a, b)

    def __call__(self, *parameters):
        self.nodes += [*parameters, *(build.iota(SHAPE, axis, self.pick(self.types)) for axis in range(2))]
        for _ in range(8):
            self.nodes.append(self.step())
        return self.nodes[4:]


def check(run, seed):
    chain = Chain(seed)
    graph = graph_of(chain, *chain.arrays)
    results = run(graph, *chain.arrays, native_int64=True)
    for index, (actual, expected) in enumerate(zip(results, evaluate(graph, chain.arrays), strict=True)):
        np.testing.assert_array_equal(actual, expected, err_msg=f"output {index} of seed {seed}", strict=True)


@pytest.mark.parametrize("first", range(0, 200, 20))
def test_random_chains(run, first):
    for seed in range(first, first + 20):
        check(run, seed)
