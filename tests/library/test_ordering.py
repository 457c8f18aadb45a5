"""Sorting, top-k and arg-max."""

import numpy as np
import pytest

from ranvier.frontends import hlo
from ranvier.graph import build, library, ops
from ranvier.graph import build as b
from ranvier.graph.interpret import evaluate
from ranvier.graph.library import reductions
from tests.support.legal import graph_of
from tests.support.xla import interpreted, module, numbers, scalar_computation, typed

SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]


def with_specials(shape):
    x = numbers(shape, spread=40) - 20
    x.flat[numbers([12], "s32", spread=x.size)] = SPECIAL * 2
    return x


@pytest.mark.parametrize(
    ("shape", "axis"), [([1], 0), ([7, 3], 0), ([2, 129], 1), ([2100], 0), ([50, 300], 1), ([0, 4], 1)]
)
def test_sort_is_stable_and_carries_payloads(check, shape, axis):
    arrays = numbers(shape, spread=9), numbers(shape, "s32")
    before = scalar_computation("f", ["f32", "f32", "s32", "s32"], "r = pred[] compare(a, b), direction=GT")
    result = f"({typed('f32', shape)}, {typed('s32', shape)})"
    check(
        module(arrays, f"r = {result} sort(p0, p1), dimensions={{{axis}}}, is_stable=true, to_apply=f", before), *arrays
    )


@pytest.mark.parametrize("length", [30, 2100])
def test_sort_with_no_true_ordering_loses_no_element(length):
    x = with_specials([length])
    before = scalar_computation("f", ["f32"] * 2, "r = pred[] compare(a, b), direction=LT")
    (result,) = interpreted(module([x], f"r = f32[{length}] sort(p0), dimensions={{0}}, to_apply=f", before), x)
    assert sorted(result.view(np.uint32)) == sorted(x.view(np.uint32))


@pytest.mark.parametrize(("length", "k"), [(20, 1), (20, 20), (700, 5), (700, 9), (3000, 128), (2100, 200)])
@pytest.mark.parametrize("largest", ["true", "false"])
def test_top_k_is_in_total_order(check, length, k, largest):
    x = with_specials([2, length])
    check(module([x], f"r = (f32[2,{k}], s32[2,{k}]) topk(p0), k={k}, largest={largest}"), x)


@pytest.mark.parametrize(("length", "k"), [(9, 1), (300, 300), (300, 120), (2100, 2100)])
def test_the_smallest_k_are_as_numpy_sorts_them(length, k):
    x = with_specials([length, 2])
    graph = b.function([b.constant(x)], lambda x: library.top_k(x, k, 0, largest=False))
    values, positions = evaluate(graph, [x])
    np.testing.assert_array_equal(positions, np.argsort(x, 0, kind="stable")[:k])
    np.testing.assert_array_equal(values, np.sort(x, 0)[:k])


def arg_reduction(x, direction, tie):
    choose = f"""better = pred[] compare(a, c), direction={direction}
        odd = pred[] compare(a, a), direction=NE
        wins = pred[] or(better, odd)
        same = pred[] compare(a, c), direction=EQ
        earlier = pred[] compare(b, d), direction={tie}
        tie = pred[] and(same, earlier)
        keeps = pred[] or(wins, tie)
        v = f32[] select(wins, a, c)
        i = s32[] select(keeps, b, d)
        r = (f32[], s32[]) tuple(v, i)"""
    body = f"""at = {typed("s32", x.shape)} iota(), iota_dimension=1
        worst = f32[] constant({"-inf" if direction == "GT" else "inf"})
        zero = s32[] constant(0)
        r = (f32[20], s32[20]) reduce(p0, at, worst, zero), dimensions={{1}}, to_apply=f"""
    return module([x], body, scalar_computation("f", ["f32", "s32"] * 2, choose))


@pytest.mark.parametrize("direction", ["GT", "LT"])
@pytest.mark.parametrize(("tie", "is_arg_max"), [("LT", True), ("GT", False)])
def test_only_a_true_arg_max_becomes_two_plain_reductions(check, direction, tie, is_arg_max):
    x = with_specials([20, 77])
    text = arg_reduction(x, direction, tie)
    check(text, x)
    assert sum(isinstance(node.op, ops.Reduce) for node in hlo.read(text).graph.nodes) == 2 * is_arg_max


@pytest.mark.parametrize("extent", [17, 64, 99])
def test_a_large_scan_keeps_its_order_with_linear_work(monkeypatch, extent):
    def then(scale, shift, next_scale, next_shift):
        return [build.multiply(scale, next_scale), build.add(build.multiply(shift, next_scale), next_shift)]

    scales, shifts = numbers((2, extent, 1), "u32") | 1, numbers((2, extent, 1), "u32", seed=1)
    monkeypatch.setattr(reductions, "_LARGEST_DOUBLED", 0)
    expected = shifts.copy()
    for step in range(1, extent):
        expected[:, step] += expected[:, step - 1] * scales[:, step]
    graph = graph_of(lambda *maps: library.scan(maps, 1, then), scales, shifts)
    np.testing.assert_array_equal(evaluate(graph, [scales, shifts])[1], expected)
