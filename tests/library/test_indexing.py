"""Gathers, scatters and dynamic slices."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph import library, ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ops import Fn
from tests.support.xla import braces, module, numbers, scalar_computation, type_of, typed

COMBINERS = {
    "set": "r = T[] copy(b)",
    "add": "r = T[] add(a, b)",
    "subtract": "r = T[] subtract(a, b)",
    "multiply": "r = T[] multiply(b, a)",
    "maximum": "r = T[] maximum(a, b)",
    "not associative": "r = T[] subtract(b, a)",
}


def combiner(name, dtype):
    return scalar_computation("f", [dtype] * 2, COMBINERS[name].replace("T[]", f"{dtype}[]"))


@st.composite
def indexings(draw):
    """A table's shape, a window's sizes, the shape of the windows' tensor, indices, and dimension numbers."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 40]), min_size=1, max_size=3))
    axes = draw(st.permutations(range(len(shape))))
    mapped = axes[: draw(st.integers(1, len(shape)))]
    batching = sorted(axes[len(mapped) :][: draw(st.integers(0, 2))])
    sizes = [1 if a in batching else draw(st.sampled_from([1, n, -(-n // 2)])) for a, n in enumerate(shape)]
    collapsed = [a for a, size in enumerate(sizes) if size == 1 and a not in batching and draw(st.booleans())]
    free = [(None, n) for n in draw(st.lists(st.integers(1, 6), max_size=2))]
    batch = draw(st.permutations(free + [(axis, shape[axis]) for axis in batching]))
    vector_axis = draw(st.integers(0, len(batch)))
    index_axes = [*batch[:vector_axis], (None, len(mapped)), *batch[vector_axis:]]
    followed = [index_axes.index((axis, shape[axis])) for axis in batching]
    window = [size for a, size in enumerate(sizes) if a not in collapsed + batching]
    offsets = sorted(draw(st.permutations(range(len(batch) + len(window))))[: len(window)])
    extents = [n for _, n in batch]
    whole = [(window if a in offsets else extents).pop(0) for a in range(len(batch) + len(window))]
    indices = numbers([n for _, n in index_axes], "s32", draw(st.integers(0, 9)), spread=5) - 1
    indices = indices.astype(draw(st.sampled_from(["int32", "int64", "int8", "uint8"])))
    lists = [braces(each) for each in (offsets, collapsed, mapped, batching, followed)]
    return shape, sizes, whole, indices, [*lists, vector_axis]


@given(indexings(), st.sampled_from(["f32", "s8", "pred"]))
def test_gather(check, indexing, dtype):
    shape, sizes, whole, indices, axes = indexing
    names = "offset_dims collapsed_slice_dims start_index_map operand_batching_dims start_indices_batching_dims"
    given_axes = ", ".join(map("{}={}".format, [*names.split(), "index_vector_dim"], axes))
    arrays = numbers(shape, dtype), indices
    check(
        module(arrays, f"r = {typed(dtype, whole)} gather(p0, p1), {given_axes}, slice_sizes={braces(sizes)}"), *arrays
    )


@pytest.mark.parametrize("name", COMBINERS)
@settings(max_examples=10)
@given(indexing=indexings(), dtype=st.sampled_from(["f32", "s32"]))
def test_scatter(check, name, indexing, dtype):
    shape, _, whole, indices, axes = indexing
    names = "update_window_dims inserted_window_dims scatter_dims_to_operand_dims input_batching_dims"
    given_axes = ", ".join(
        map("{}={}".format, [*names.split(), "scatter_indices_batching_dims", "index_vector_dim"], axes)
    )
    arrays = numbers(shape, dtype), indices, numbers(whole, dtype, seed=1)
    body = f"r = {typed(dtype, shape)} scatter(p0, p1, p2), {given_axes}, to_apply=f"
    check(module(arrays, body, combiner(name, dtype)), *arrays)


ROW_AXES = "update_window_dims={1}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1"


@pytest.mark.parametrize(
    ("name", "rows", "count", "length"),
    [
        ("add", 1000, 200, 64),
        ("add", 30, 900, 64),
        ("maximum", 7, 3000, 1),
        ("maximum", 300, 200, 64),
        ("add", 2500, 2100, 2),
        ("set", 2500, 2100, 1),
        ("not associative", 400, 600, 2),
    ],
)
def test_scatter_of_many_colliding_rows_keeps_inf_and_nan_in_their_rows(check, name, rows, count, length):
    updates = numbers([count, length], seed=1)
    updates[[3, 5, 8], 0] = np.inf, -np.inf, np.nan
    arrays = numbers([rows, length]), numbers([count], "s32", spread=min(rows, 150) + 2) - 1, updates
    body = f"r = f32[{rows},{length}] scatter(p0, p1, p2), {ROW_AXES}, to_apply=f"
    check(module(arrays, body, combiner(name, "f32")), *arrays)


def test_scatter_of_two_operands(check):
    arrays = numbers([6, 3]), numbers([6, 3], "s32"), numbers([9], "s32", spread=7)
    arrays += numbers([9, 3], seed=1), numbers([9, 3], "s32", seed=1)
    keep = "w = pred[] compare(c, a), direction=GT\nv = f32[] select(w, c, a)\ni = s32[] select(w, d, b)\n"
    keep = scalar_computation("f", ["f32", "s32"] * 2, keep + "r = (f32[], s32[]) tuple(v, i)")
    body = f"r = (f32[6,3], s32[6,3]) scatter(p0, p1, p2, p3, p4), {ROW_AXES}, to_apply=f"
    check(module(arrays, body, keep), *arrays)


@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3), st.integers(-2, 5), st.booleans()), min_size=1, max_size=3)
)
def test_dynamic_slice_and_update(check, axes):
    sizes, shape = [size for size, *_ in axes], [size + spare for size, spare, *_ in axes]
    arrays = numbers(shape), numbers(sizes, seed=1), *(np.array(start, np.int32) for _, _, start, _ in axes)
    constants = "".join(f"c{i} = s32[] constant({start})\n" for i, (_, _, start, _) in enumerate(axes))
    starts = ", ".join(f"c{i}" if is_known else f"p{i + 2}" for i, (*_, is_known) in enumerate(axes))
    whole, part = map(type_of, arrays[:2])
    body = f"""{constants}s = {part} dynamic-slice(p0, {starts}), dynamic_slice_sizes={braces(sizes)}
        u = {whole} dynamic-update-slice(p0, p1, {starts})
        r = ({part}, {whole}) tuple(s, u)"""
    check(module(arrays, body), *arrays)


@pytest.mark.parametrize("start", [1, 700, 5000])
def test_long_rows_move_in_pieces(check, start):
    arrays = numbers([9000]), np.array([start], np.int32), numbers([6000], seed=1)
    axes = "update_window_dims={0}, inserted_window_dims={}, scatter_dims_to_operand_dims={0}, index_vector_dim=0"
    check(module(arrays, f"r = f32[9000] scatter(p0, p1, p2), {axes}, to_apply=f", combiner("add", "f32")), *arrays)


def traced(function, *arrays):
    return b.function([b.constant(array) for array in arrays], lambda *nodes: [function(*nodes)])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_numpy_style_indexing(axis):
    x, index = numbers([4, 5, 6]), numbers([4, 5, 6], "s64", spread=4)

    def run(function, *arrays):
        return evaluate(traced(function, *arrays), arrays)[0]

    np.testing.assert_array_equal(run(lambda x, i: library.take(x, i, axis), x, index[0]), np.take(x, index[0], axis))
    np.testing.assert_array_equal(
        run(lambda x, i: library.take_along(x, i, axis), x, index), np.take_along_axis(x, index, axis)
    )
    repeated = np.broadcast_to(index[:, :, :1], x.shape)
    places = list(np.indices(x.shape))
    places[axis] = repeated
    expected = x.copy()
    np.add.at(expected, tuple(places), x)
    added = run(lambda x, i: library.put_along(x, b.broadcast_to(i, x.shape), x, axis, Fn.ADD), x, index[:, :, :1])
    np.testing.assert_allclose(added, expected, atol=1e-5)
    taken = run(lambda x, i: library.take_along(x, b.broadcast_to(i, x.shape), axis), x, index[:, :, :1])
    np.testing.assert_array_equal(taken, x[tuple(places)])


def graph_of(function, *types):
    return b.function([b.parameter(0, shape, dtype) for shape, dtype in types], lambda *nodes: [function(*nodes)])


def test_an_embedding_lookup_reads_only_its_rows():
    graph = graph_of(lambda x, i: library.take(x, i, 0), ([50_000, 768], DType.F32), ([4, 128], DType.S64))
    (gather,) = [node for node in graph.nodes if isinstance(node.op, ops.Gather)]
    assert (gather.args[0], gather.shape) == (graph.parameters[0], (512, 768))


def test_a_cache_update_writes_only_its_rows():
    types = ([2, 8, 4096, 64], DType.BF16), ([2, 8, 1, 64], DType.BF16), ([], DType.S32)
    graph = graph_of(lambda cache, new, at: library.dynamic_update_slice(cache, new, [0, 0, at, 0]), *types)
    (scatter,) = graph.outputs
    assert (scatter.args[0], scatter.args[2].shape) == (graph.parameters[0], (16, 64))


def test_a_large_scatter_add_does_linear_work():
    def cost(count):
        types = ([10**7, 64], DType.F32), ([count], DType.S32), ([count, 64], DType.F32)
        graph = graph_of(lambda x, i, u: library.put_points(x, [i], [0], u, Fn.ADD), *types)
        sizes = [x.size for x in graph.nodes if x.shape != (10**7, 64) and not isinstance(x.op, ops.View)]
        return len(graph.nodes), sum(sizes), max(sizes)

    (few_nodes, little_work, _), (nodes, work, largest) = cost(10**6), cost(4 * 10**6)
    assert nodes <= few_nodes + 2 * 60  # Each doubling adds one level to the scan.
    assert work <= 4 * little_work
    assert largest == 64 * 4 * 10**6
